#include "memory/conflicts.h"

namespace __sim {
namespace {

const char* noun_for(Kind kind) {
  switch (kind) {
    case Kind::store: return "write";
    case Kind::atomic: return "atomic";
    case Kind::barrier_init: return "mbarrier_init";
    case Kind::barrier_use: return "mbarrier operation";
    case Kind::cp_async_read: case Kind::cp_async_write: return "cp_async";
    case Kind::tma_load_read: case Kind::tma_load_write: return "TMA load";
    case Kind::tma_store_read: case Kind::tma_store_write: return "TMA store";
    case Kind::wgmma_read: return "wgmma";
    default: return "read";
  }
}

const char* wait_for(Kind kind) {
  switch (kind) {
    case Kind::cp_async_read: case Kind::cp_async_write: return "cp_async_commit and cp_async_wait";
    case Kind::tma_load_read: case Kind::tma_load_write: return "mbarrier_wait";
    case Kind::tma_store_read: return "tma_store_commit and tma_store_wait_read";
    case Kind::tma_store_write: return "tma_store_commit and tma_store_wait";
    default: return "wgmma_commit and wgmma_wait";
  }
}

}  // namespace

string describe(Place place) {
  const Buffer& buffer = *place.buffer;
  const i64 size = buffer.element_bytes;
  const i64 element = (place.offset - (place.offset < 0 ? size - 1 : 0)) / size;
  return buffer.name + format("[%lld]", element);
}

string describe(const Access& access) {
  const Thread& thread = cluster.threads[access.thread];
  const u32 number = access.thread % plan.block_threads;
  const string who = access.kind == Kind::wgmma_read
                         ? format("warpgroup %u", number / 128)
                         : "thread " + describe(thread.index, plan.block);
  return format("the %s by ", noun_for(access.kind)) + who + " of block " +
         describe(block_index_of(access.cluster, thread.block->rank), plan.grid) + " at " +
         describe(access.site);
}

void report_conflict(Place place, const Access& earlier, const Access& later) {
  string message = describe(place) + ": " + describe(later);
  if (in_flight(earlier))
    message += " comes while " + describe(earlier) + " is in flight, which " +
               wait_for(earlier.kind) + " would end";
  else
    message += " is not ordered with " + describe(earlier);
  if (earlier.buffer != later.buffer)
    message += ", made through " + plan.buffers[earlier.buffer].name + " in the same memory";
  if (later.kind == Kind::tma_load_write || later.kind == Kind::cp_async_write)
    if (place.buffer->shared && !is_write(earlier.kind))
      message += "; either the stage is refilled too early, or the reader did not wait for it";
  report(in_flight(earlier) ? "missing wait" : "race", message);
}

void report_missing_fence(Place place, const Access& earlier, const Access& later) {
  const char* why = place.buffer->shared ? " with no proxy_fence between them"
                                         : " in global memory, with no global_proxy_fence between";
  fail("missing proxy fence",
       describe(place) + ": " + describe(later) + " follows " + describe(earlier) + why);
}

void report_not_a_barrier(Place place, const Access& use) {
  fail("uninitialised barrier",
       describe(place) + ": " + describe(use) + " finds nothing that mbarrier_init set up");
}

void report_barrier_in_use(Place place, const Access& init, const Access& access) {
  fail("barrier in use", describe(place) + ": " + describe(access) +
                             " touches what is still an mbarrier, since " + describe(init));
}

void note_unwritten_read(Place place, const Access& write, const Access& read) {
  if (!unwritten_read.empty()) return;
  unwritten_read = describe(place) + ": " + describe(read) + " finds ";
  if (write.kind == Kind::none)
    unwritten_read += "memory that nothing wrote";
  else
    unwritten_read += "what " + describe(write) + " left in " + plan.buffers[write.buffer].name +
                      ", which has the same memory";
}

}  // namespace __sim
