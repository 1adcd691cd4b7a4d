// Barriers and shuffles: the simulated bodies of intrin/ptx/sync.py.

#include "memory/access.h"
#include "threads/scheduler.h"

namespace __sim {
namespace {

// Everything that a thread did before the barrier precedes everything that any does after it.
void share_knowledge(Meeting& meeting) {
  Arrivals arrivals = meeting.passed ? *meeting.from_passed : Arrivals{};
  meeting.passed = 0;
  for (Thread* thread : meeting.present) arrivals.add(*thread);
  const Knowledge all = std::make_shared<Clocks>(std::move(arrivals.clocks));
  for (Thread* thread : meeting.present) thread->knows = all;
}

void leave_barrier(Meeting& meeting) {
  share_knowledge(meeting);
  adjourn(meeting);
}

Meeting& barrier_numbered(int id, int line) {
  if (id < 0 || id >= 16)
    fail_at("out of bounds", Site(line), format("uses barrier %d, and there are 16", id));
  return current->block->barriers[id];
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

void check_register_count(bool legal, const char* change, int count, int line) {
  if (!legal)
    fail_at("invalid operand", Site(line),
            format("%s its registers from %u to %d", change, current->warpgroup->max_registers,
                   count));
}

}  // namespace

void sync_threads(int line) {
  Meeting& meeting = current->block->barriers[0];
  if (meet(meeting, plan.block_threads, "sync_threads", line)) leave_barrier(meeting);
}

bool sync_threads_or(bool holds, int line) {
  Block& block = *current->block;
  block.voting |= holds;
  if (meet(block.barriers[0], plan.block_threads, "sync_threads_or", line)) {
    block.voted = block.voting;
    block.voting = false;
    leave_barrier(block.barriers[0]);
  }
  return block.voted;
}

void sync_warp(int line) {
  Warp& warp = *current->warp;
  if (meet(warp.meeting, warp.size, "sync_warp", line, any_line)) leave_barrier(warp.meeting);
}

void named_barrier(int id, int threads, int line) {
  Meeting& meeting = barrier_numbered(id, line);
  if (!meet(meeting, threads, "named_barrier", line, any_line)) return;
  check_whole_warps(meeting, line);
  leave_barrier(meeting);
}

void named_barrier_arrive(int id, int threads, int line) {
  warp_collective("named_barrier_arrive", line, 32, nullptr, [](Thread*) {});
  Meeting& meeting = barrier_numbered(id, line);
  if (!meeting.passed++) meeting.from_passed = std::make_shared<Arrivals>();
  meeting.from_passed->add(*current);
  if (meeting.present.size() + meeting.passed < u32(threads)) return;
  check_whole_warps(meeting, line);
  share_knowledge(meeting);
  for (Thread* thread : meeting.present) wake(*thread);
  meeting.present.clear();
}

void cluster_sync(int line) {
  if (meet(cluster.meeting, cluster.threads.size(), "cluster_sync", line, any_line))
    leave_barrier(cluster.meeting);
}

// It orders only what was done to mbarriers: see `Observer::follows`.
void cluster_meet(int line) {
  if (!meet(cluster.meeting, cluster.threads.size(), "cluster_meet", line, any_line)) return;
  for (Thread& thread : cluster.threads) thread.met_clock = thread.clock++;
  adjourn(cluster.meeting);
}

void shuffle_xor(void* out, const void* in, int bytes, int lane_mask, int line) {
  shuffle("shuffle_xor", out, in, bytes, (current->lane ^ lane_mask) % 32, line);
}

void warp_uniform(int* value, int line) {
  shuffle("warp_uniform", value, value, sizeof *value, 0, line);
}

int warp_gather(const char* name, void* all, const void* mine, int bytes, int line) {
  struct Gather { u8* all; const void* mine; } own{static_cast<u8*>(all), mine};
  const u32 lanes = current->warp->size;
  check_generic_access(mine, bytes, Kind::load, Site(line), false);
  check_generic_access(all, lanes * bytes, Kind::store, Site(line), false);
  warp_collective(name, line, lanes, &own, [&](Thread* threads) {
    for (u32 to = 0; to < lanes; ++to)
      for (u32 from = 0; from < lanes; ++from)
        memcpy(operands_of<Gather>(threads[to]).all + from * bytes,
               operands_of<Gather>(threads[from]).mine, bytes);
  });
  return lanes;
}

bool elect_one(int line) {
  warp_collective("elect_one", line, current->warp->size, nullptr, [](Thread*) {});
  return current->lane == 0;
}

// Warpgroups trade registers through a pool of their block's, which starts empty.
void set_max_registers_down(int count, int line) {
  warpgroup_collective("set_max_registers_down", line, nullptr, [&](Warpgroup& warpgroup) {
    Block& block = *current->block;
    check_register_count(u32(count) <= warpgroup.max_registers, "lowers", count, line);
    block.spare_registers += warpgroup.max_registers - count;
    warpgroup.max_registers = count;
    for (Thread* waiter : block.register_waiters) wake(*waiter);
    block.register_waiters.clear();
  });
}

void set_max_registers_up(int count, int line) {
  warpgroup_collective("set_max_registers_up", line, nullptr, [&](Warpgroup& warpgroup) {
    Block& block = *current->block;
    check_register_count(u32(count) >= warpgroup.max_registers, "raises", count, line);
    const u32 wanted = count - warpgroup.max_registers;
    while (block.spare_registers < wanted) {
      block.register_waiters.push_back(current);
      suspend("set_max_registers_up", line);
    }
    block.spare_registers -= wanted;
    warpgroup.max_registers = count;
  });
}

void grid_dependency_wait() {
  current->waited_for_grid = true;
  current->block->grid_waits.push_back({current->id, current->clock});
}

}  // namespace __sim
