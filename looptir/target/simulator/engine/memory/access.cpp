// The kernel is compiled with the thread and bounds sanitizers, but without their libraries: the
// functions that they call are defined here.

#include "memory/access.h"

namespace __sim {

void report_out_of_bounds(Place place, u64 bytes, const Access& access) {
  const Buffer& buffer = *place.buffer;
  fail("out of bounds", describe(place) + ": " + describe(access) +
                            format(" takes %llu bytes, and ", bytes) + buffer.name +
                            format(" has %llu elements", buffer.size / buffer.element_bytes));
}

void report_misaligned(Place place, u64 alignment, const Access& access) {
  const u64 excess = (place.buffer->offset + place.offset) % alignment;
  fail("misaligned", describe(place) + ": " + describe(access) +
                         format(" needs a multiple of %llu bytes, and the address is %llu past one",
                                alignment, excess));
}

void report_early_access(Place place, const Access& access) {
  fail("missing wait", describe(place) + ": " + describe(access) +
                           " comes before grid_dependency_wait, so the previous kernel may still "
                           "be using global memory");
}

void local_overrun(int bytes, int room, int line) {
  fail_at("out of bounds", Site(line),
          format("uses %d bytes of a local array, which has %d left from there", bytes, room));
}

void atomic(void* pointer, int bytes, int line) {
  check_generic_access(pointer, bytes, Kind::atomic, Site(line), true);
}

void check_generic_access(const void* pointer, u64 bytes, Kind kind, Site site, bool aligned) {
  Thread& thread = *current;
  if (is_local(thread, pointer)) return touch_registers(thread, pointer, bytes, site);
  const Place place = locate(pointer, thread.block);
  if (!place.buffer) {
    if (is_write(kind)) fail_at("out of bounds", site, "writes outside every buffer");
    last_stray_access = {static_cast<const u8*>(pointer), site};
  } else if (aligned) {
    check_lane_access(thread, place, bytes, kind, site, thread.clock);
  } else {
    check_access(place, bytes, make_access(thread, kind, site, place, thread.clock), {thread});
  }
}

}  // namespace __sim

using namespace __sim;

// The byte before the return address is in the call, and so on the caller's line.
#define CALLER Site(CODE_OFFSET | (u64(__builtin_return_address(0)) - 1 - code_start))

#define DEFINE_HOOK(name, bytes, kind) \
  void name(void* pointer) { check_generic_access(pointer, bytes, kind, CALLER, true); }
#define DEFINE_HOOKS(bytes)                                     \
  DEFINE_HOOK(__tsan_read##bytes, bytes, Kind::load)            \
  DEFINE_HOOK(__tsan_write##bytes, bytes, Kind::store)          \
  DEFINE_HOOK(__tsan_unaligned_read##bytes, bytes, Kind::load)  \
  DEFINE_HOOK(__tsan_unaligned_write##bytes, bytes, Kind::store)

extern "C" {

DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)

void __tsan_read_range(void* pointer, unsigned long bytes) {
  check_generic_access(pointer, bytes, Kind::load, CALLER, false);
}

void __tsan_write_range(void* pointer, unsigned long bytes) {
  check_generic_access(pointer, bytes, Kind::store, CALLER, false);
}

// Clang copies and clears structs through these.
void* __tsan_memmove(void* dst, const void* src, unsigned long bytes) {
  check_generic_access(src, bytes, Kind::load, CALLER, false);
  check_generic_access(dst, bytes, Kind::store, CALLER, false);
  return memmove(dst, src, bytes);
}

void* __tsan_memcpy(void*, const void*, unsigned long) __attribute__((alias("__tsan_memmove")));

void* __tsan_memset(void* dst, int value, unsigned long bytes) {
  check_generic_access(dst, bytes, Kind::store, CALLER, false);
  return memset(dst, value, bytes);
}

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

struct SanitizerLocation { const char* file; u32 line, column; };
struct SanitizerType { u16 kind, info; char name[1]; };  // info: log2 of the bits, then a sign bit
struct BoundsCheck { SanitizerLocation at; const SanitizerType *array, *index; };

void __ubsan_handle_out_of_bounds(const BoundsCheck* check, u64 index_bits) {
  const int spare_bits = check->index->info & 1 ? 64 - (1 << (check->index->info >> 1)) : 0;
  const i64 index = i64(index_bits << spare_bits) >> spare_bits;
  fail("out of bounds", format("{array:%u:%u}[%lld]: ", check->at.line, check->at.column, index) +
                            describe(*current) + " at " + describe(Site(check->at.line)) +
                            " leaves a local array of type " + (const char*)check->array->name);
}

void __ubsan_handle_divrem_overflow(const SanitizerLocation* at, u64, u64) {
  fail_at("division by zero", Site(at->line), "divides an integer by 0");
}

}  // extern "C"
