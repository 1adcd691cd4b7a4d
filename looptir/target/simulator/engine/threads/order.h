// Happens-before: what a thread knows to be over, and how barriers pass that on.
#pragma once

#include "threads/threads.h"

namespace __sim {

constexpr u32 NOBODY = ~0u;

inline u32 clock_of(const vector<u32>& clocks, u32 agent) {
  return agent < clocks.size() ? clocks[agent] : 0;
}

inline void raise_clock(vector<u32>& clocks, Epoch epoch) {
  if (!epoch.clock) return;
  if (epoch.agent >= clocks.size()) clocks.resize(cluster.agents);
  clocks[epoch.agent] = std::max(clocks[epoch.agent], epoch.clock);
}

inline void join(vector<u32>& into, const vector<u32>& from) {
  if (into.size() < from.size()) into.resize(from.size());
  for (size_t agent = 0; agent < from.size(); ++agent)
    into[agent] = std::max(into[agent], from[agent]);
}

inline void join(Clocks& into, const Clocks& from) {
  join(into.seen, from.seen);
  join(into.fenced, from.fenced);
}

// Collects what the threads that arrive at a barrier have done and seen.
struct Arrivals {
  Clocks clocks;
  Knowledge last_joined, last_fence_joined;  // Neighbours mostly know the same.

  void add(Thread& thread) {
    if (thread.knows != last_joined) join(clocks, *(last_joined = thread.knows));
    if (thread.knew_at_fence && thread.knew_at_fence != last_fence_joined)
      join(clocks.fenced, (last_fence_joined = thread.knew_at_fence)->seen);
    raise_clock(clocks.seen, {thread.id, thread.clock++});
    raise_clock(clocks.seen, {thread.warpgroup->agent, thread.warpgroup->retired});
    raise_clock(clocks.fenced, {thread.id, thread.fence_clock});
  }

  // Without a release, another block learns only which wgmmas and TMA loads have finished.
  void add_async_only(const Thread& thread) {
    const vector<u32>& seen = thread.knows->seen;
    for (u32 agent = cluster.threads.size(); agent < seen.size(); ++agent)
      raise_clock(clocks.seen, {agent, seen[agent]});
    raise_clock(clocks.seen, {thread.warpgroup->agent, thread.warpgroup->retired});
  }
};

inline bool is_write(Kind kind) { return kind != Kind::none && kind < Kind::load; }

inline bool is_on_barrier(Kind kind) {
  return kind == Kind::barrier_init || kind == Kind::barrier_use;
}

inline bool is_async(Kind kind) {
  return kind != Kind::load && kind != Kind::store && kind != Kind::atomic && !is_on_barrier(kind);
}

inline bool uses_async_proxy(Kind kind) {
  return is_async(kind) && kind != Kind::cp_async_read && kind != Kind::cp_async_write;
}

// For an access by this cluster.
inline Epoch ending_of(const Access& access) {
  if (!is_async(access.kind)) return {access.thread, access.clock};
  if (access.kind != Kind::wgmma_read) return cluster.endings[access.clock];
  const Warpgroup& warpgroup = *cluster.threads[access.thread].warpgroup;
  return {access.clock <= warpgroup.retired ? warpgroup.agent : NOBODY, access.clock};
}

inline bool in_flight(const Access& access) {
  return access.cluster == cluster.number && ending_of(access).agent == NOBODY;
}

// Whoever makes an access.
struct Observer {
  const Thread& thread;
  bool alone = true;  // An instruction of a whole warpgroup cannot rely on one thread's own order.

  bool follows(const Access& access) const {
    if (access.cluster != cluster.number) return false;
    const Epoch end = ending_of(access);
    return (alone && end.agent == thread.id) || end.agent == thread.warpgroup->agent ||
           end.clock <= clock_of(thread.knows->seen, end.agent) ||
           (is_on_barrier(access.kind) && end.clock <= cluster.threads[end.agent].met_clock);
  }

  bool follows_previous_kernel() const {
    if (thread.waited_for_grid) return true;
    const vector<Epoch>& waits = thread.block->grid_waits;
    return std::any_of(waits.begin(), waits.end(), [&](Epoch wait) {
      return wait.clock <= clock_of(thread.knows->seen, wait.agent);
    });
  }

  // Whether a proxy fence lies between the access and now. For the shared memory of `owner`, any of
  // its threads on the way may have made it; for global memory, only this thread.
  bool follows_fenced(const Access& access, const Block* owner) const {
    const Epoch end = ending_of(access);
    const auto covers = [&](u32 clock, const Knowledge& knew) {
      return (alone && end.agent == thread.id && end.clock <= clock) ||
             (knew && end.clock <= clock_of(knew->seen, end.agent));
    };
    if (!owner) return covers(thread.global_fence_clock, thread.knew_at_global_fence);
    return end.clock <= clock_of(thread.knows->fenced, end.agent) ||
           (owner == thread.block && covers(thread.fence_clock, thread.knew_at_fence));
  }
};

// Data moves when an operation is issued. That cannot be observed, because it counts as an access
// until a wait gives it an ending.
inline u32 begin_operation() {
  cluster.endings.push_back({NOBODY, 1});
  return cluster.endings.size() - 1;
}

inline u32 open_group(Groups& groups) {
  if (!groups.open) groups.open = begin_operation();
  return groups.open;
}

inline void commit_group(Groups& groups) {
  groups.committed.push_back(groups.open);
  groups.open = 0;
}

inline void wait_for_groups(Groups& groups, size_t pending) {
  vector<u32>& committed = groups.committed;
  if (committed.size() <= pending) return;
  const auto first_pending = committed.end() - pending;
  for (auto group = committed.begin(); group != first_pending; ++group)
    cluster.endings[*group] = {current->id, current->clock};
  committed.erase(committed.begin(), first_pending);
}

}  // namespace __sim
