// Integer types, and how a fault leaves the engine.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "../device.h"

namespace __sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = unsigned long long;
using i64 = long long;
using std::string;
using std::vector;

__attribute__((format(printf, 1, 2))) inline string format(const char* pattern, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

// A place in the kernel: a line of the source, or an offset in the compiled code.
enum Site : u32 {};
constexpr u32 CODE_OFFSET = 1u << 31;

// faults.py replaces these markers with line numbers, and quotes the lines.
inline string describe(Site site) {
  return format(site & CODE_OFFSET ? "{code:%u}" : "{line:%u}", site & ~CODE_OFFSET);
}

// A read of memory that nothing wrote. It is held back, because a write that comes later shows it
// to be a race, which is the more useful thing to report.
inline string unwritten_read;

[[noreturn]] inline void report(const char* kind, const string& message) {
  printf("fault %s: %s\n", kind, message.c_str());
  fflush(stdout);
  _exit(0);
}

inline void report_unwritten_read() {
  if (!unwritten_read.empty()) report("uninitialised read", unwritten_read);
}

// Poison from an unwritten read may be what led here, so that read goes first.
[[noreturn]] inline void fail(const char* kind, const string& message) {
  report_unwritten_read();
  report(kind, message);
}

// For failures of the host, which are no fault of the kernel's.
[[noreturn]] inline void give_up(const char* action) {
  perror(action);
  _exit(1);
}

}  // namespace __sim
