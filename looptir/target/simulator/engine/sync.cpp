// Barriers and shuffles: the twins of ptx/sync.py.

#include "access.h"
#include "scheduler.h"

namespace __sim {
namespace {

constexpr u32 REGISTERS_PER_SM = 65536;

// Everything that a thread did before the barrier precedes everything that any does after it.
void leave_barrier(Meeting& meeting) {
  Arrivals arrivals;
  for (Thread* thread : meeting.present) arrivals.add(*thread);
  const Knowledge all = std::make_shared<Clocks>(std::move(arrivals.clocks));
  for (Thread* thread : meeting.present) thread->knows = all;
  adjourn(meeting);
}

// Warps may reach a named barrier on different lines, but each must come whole.
void check_whole_warps(const Meeting& meeting, int line) {
  u32 lanes_of_warp[32] = {};
  const Warp* first_warp = current->block->threads->warp;
  for (const Thread* thread : meeting.present) ++lanes_of_warp[thread->warp - first_warp];
  for (const Thread* thread : meeting.present) {
    if (lanes_of_warp[thread->warp - first_warp] != 32)
      fail_at("deadlock", Site(line), "completes a named barrier that only part of a warp is at");
    if (thread->wait_line != thread->warp->lanes->wait_line)
      report_divergence(*thread->warp->lanes, *thread);
  }
}

struct Shuffle { u64 given, taken; u32 source; };

void shuffle(const char* name, void* out, const void* in, int bytes, u32 source, int line) {
  const u32 lanes = current->warp->size;
  if (source >= lanes)
    fail_at("out of bounds", Site(line), format("reads lane %u of a warp of %u", source, lanes));
  Shuffle mine{0, 0, source};
  check_generic_access(in, bytes, Kind::load, Site(line), false);
  memcpy(&mine.given, in, bytes);
  warp_collective(name, line, lanes, &mine, [&](Thread* threads) {
    for (u32 lane = 0; lane < lanes; ++lane) {
      Shuffle& theirs = operands_of<Shuffle>(threads[lane]);
      theirs.taken = operands_of<Shuffle>(threads[theirs.source]).given;
    }
  });
  check_generic_access(out, bytes, Kind::store, Site(line), false);
  memcpy(out, &mine.taken, bytes);
}

}  // namespace

void sync_threads(int line) {
  Meeting& meeting = current->block->barriers[0];
  if (meet(meeting, plan.block_threads, "sync_threads", line)) leave_barrier(meeting);
}

void sync_warp(int line) {
  Warp& warp = *current->warp;
  if (meet(warp.meeting, warp.size, "sync_warp", line, any_line)) leave_barrier(warp.meeting);
}

void named_barrier(int id, int threads, int line) {
  if (id < 0 || id >= 16)
    fail_at("out of bounds", Site(line), format("uses barrier %d, and there are 16", id));
  Meeting& meeting = current->block->barriers[id];
  if (!meet(meeting, threads, "named_barrier", line, any_line)) return;
  check_whole_warps(meeting, line);
  leave_barrier(meeting);
}

void cluster_sync(int line) {
  if (meet(cluster.meeting, cluster.threads.size(), "cluster_sync", line, any_line))
    leave_barrier(cluster.meeting);
}

void shuffle_xor(void* out, const void* in, int bytes, int lane_mask, int line) {
  shuffle("shuffle_xor", out, in, bytes, (current->lane ^ lane_mask) % 32, line);
}

void warp_uniform(int* value, int line) {
  shuffle("warp_uniform", value, value, sizeof *value, 0, line);
}

// Warpgroups trade registers within what the block was launched with. One that asks for more
// waits for ever.
void set_max_registers(int count, int line) {
  warpgroup_collective("set_max_registers", line, nullptr, [&](Warpgroup& warpgroup) {
    warpgroup.max_registers = count;
    u32 wanted = 0;
    for (u32 number = 0; number < plan.block_threads; number += 128)
      wanted += 128 * current->block->threads[number].warpgroup->max_registers;
    const u32 available = REGISTERS_PER_SM / plan.block_threads / 8 * 8 * plan.block_threads;
    if (wanted > available)
      fail_at("deadlock", Site(line),
              format("brings the block to %u registers, and it has at most %u", wanted, available));
  });
}

void grid_dependency_wait() { current->block->waited_for_grid = true; }

}  // namespace __sim
