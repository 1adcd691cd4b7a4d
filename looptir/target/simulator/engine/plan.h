// The launch, as plan.py writes it, and the address space that the kernel sees.
//
// Each buffer is mapped into a 64 GiB slot of its own. So an address names its buffer, and an index
// that leaves one buffer cannot land in another, even where the two share memory.
#pragma once

#include <sys/mman.h>

#include "base.h"

namespace __sim {

constexpr u64 FIRST_SLOT = 1ull << 44, SLOT_BYTES = 1ull << 36;
constexpr u64 BLOCK_PITCH = 1 << 20;  // between one shared buffer's mappings for a cluster's blocks
constexpr u32 SHARED_ORIGIN = 1024;   // the shared address of the dynamic part
constexpr u8 POISON = 0xff;           // a NaN in every float type

struct Buffer {
  string name;
  u32 id;
  bool shared, fresh;
  bool read_only;  // nothing in the launch can write these bytes, under any name
  u64 offset;      // in the global file, or in a block's shared memory
  u64 size, element_bytes;
  u8* start;
};

struct TensorMap {
  const Buffer* origin;
  int rank, swizzle;
  bool im2col;
  i64 shape[5], stride[5], step[5], box[5];
  i64 lower[5], upper[5];  // im2col's corners, in dimensions 1 to rank - 2
};

struct alignas(64) Argument { u8 bytes[128]; };

struct Plan {
  Index grid, block;
  u32 cluster_blocks, block_threads;
  u64 global_bytes, shared_bytes;
  bool dependent_launch, profile;
  vector<Buffer> buffers;
  vector<TensorMap> maps;
  vector<Argument> arguments;
  u8* shared_memory;  // of the whole cluster, BLOCK_PITCH apart
};

inline Plan plan;

// Zeroed memory that costs nothing until it is touched.
inline void* reserve(u64 bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) give_up("cannot reserve memory");
  return memory;
}

void read_plan();

}  // namespace __sim
