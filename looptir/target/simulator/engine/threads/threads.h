// The threads of the cluster that is running, and how they are grouped.
#pragma once

#include <csetjmp>
#include <map>
#include <memory>

#include "plan.h"

namespace __sim {

struct Thread;
struct Barrier;
struct Arrivals;

// Order is kept with vector clocks. An *agent* has a clock: each thread, each warpgroup (it counts
// retired wgmma groups) and each mbarrier (it counts phases).
struct Epoch { u32 agent, clock; };

struct Clocks {
  vector<u32> seen;    // by agent: the last epoch known to be over
  vector<u32> fenced;  // by thread: the last epoch that a proxy fence is known to follow
};

// Never changed once made, so that the threads which leave a barrier share one copy.
using Knowledge = std::shared_ptr<const Clocks>;

// Threads that wait for each other.
struct Meeting {
  vector<Thread*> present;
  u32 expected;
  u32 passed;  // those that arrived and went on
  std::shared_ptr<Arrivals> from_passed;
};

// One thread's asynchronous operations, in groups that end in order.
struct Groups {
  u32 open = 0;           // an index in `cluster.endings`, or 0 while the group is empty
  vector<u32> committed;  // oldest first
};

// What wgmma needs to know of 32 bits of a local array.
struct Register {
  u32 group = 0;  // of the last wgmma to use it
  Site wgmma_site{};
  u32 shape = 0;       // tells accumulators apart; 0 for an A operand
  u32 touched_at = 0;  // the thread's count of wgmma fences when other code last used it
  Site touch_site{};
};

enum class Kind : u8 {
  none,
  store, atomic, barrier_init, cp_async_write, tma_load_write, tma_store_write,
  load, barrier_use, cp_async_read, tma_load_read, tma_store_read, wgmma_read,
};

struct Access {
  u32 clock;  // the thread's; the group for wgmma; an index in `cluster.endings` for other async
  Site site;
  u32 cluster;
  u32 thread : 15;
  Kind kind : 5;
  u32 buffer : 12;
};

struct Warp {
  Thread* lanes;
  u32 size, running;
  Meeting meeting;
};

struct Warpgroup {
  Thread* threads;
  u32 agent;
  u32 committed, retired;  // wgmma groups, which count from 1
  u32 last_used_group;
  Site last_wgmma;
  u32 max_registers;
  Meeting meeting;
};

struct Block {
  Thread* threads;
  u32 rank, running;
  Index index;
  vector<Epoch> grid_waits;  // when its threads called grid_dependency_wait
  u32 spare_registers;       // for each thread of one warpgroup
  vector<Thread*> register_waiters;
  Meeting barriers[16];
  bool voting = false, voted = false;  // the `sync_threads_or` under way, and the last one
  std::map<u64, std::shared_ptr<Barrier>> mbarriers;  // by offset
  // Accesses to its shared memory that it must outlive: the latest of each kind from each agent.
  std::map<std::pair<Kind, u32>, Access> visitors;
};

struct Thread {
  u32 id;  // in the cluster; also its agent
  u32 lane;
  Index index;
  Warp* warp;
  Warpgroup* warpgroup;
  Block* block;
  u8* stack_top;

  u32 clock;
  Knowledge knows;
  u32 fence_clock;  // `clock` and `knows` at its last proxy fence
  Knowledge knew_at_fence;
  u32 global_fence_clock;  // likewise for global memory
  Knowledge knew_at_global_fence;
  u32 met_clock;  // `clock` at the last cluster_meet
  bool waited_for_grid;

  const char* waits_at;  // null once it has exited
  int wait_line;
  const Barrier* waits_on;
  void* operands;  // what it brings to a meeting

  Groups cp_async, store_reads, store_writes;
  u32 wgmma_fences;
  vector<Register> registers;  // by depth in the stack
  vector<bool> declared;       // by buffer

  jmp_buf context;
};

struct Cluster {
  u32 number;
  vector<Thread> threads;
  vector<Warp> warps;
  vector<Warpgroup> warpgroups;
  vector<Block> blocks;
  Meeting meeting;
  u32 agents;
  vector<Epoch> endings;  // when each asynchronous operation ended
};

inline Cluster cluster;
inline Thread* current;

inline Index block_index_of(u64 cluster_number, u32 rank) {
  const u64 number = cluster_number * plan.cluster_blocks + rank, rows = number / plan.grid.x;
  return {u32(number % plan.grid.x), u32(rows % plan.grid.y), u32(rows / plan.grid.y)};
}

inline string describe(Index index, Index shape) {
  if (shape.z > 1) return format("(%u, %u, %u)", index.x, index.y, index.z);
  return shape.y > 1 ? format("(%u, %u)", index.x, index.y) : format("%u", index.x);
}

inline string describe(const Block& block) { return "block " + describe(block.index, plan.grid); }

inline string describe(const Thread& thread) {
  return "thread " + describe(thread.index, plan.block) + " of " + describe(*thread.block);
}

// A fault of the running thread.
[[noreturn]] inline void fail_at(const char* kind, Site site, const string& what) {
  fail(kind, describe(*current) + " at " + describe(site) + " " + what);
}

}  // namespace __sim
