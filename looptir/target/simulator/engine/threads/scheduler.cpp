#include "threads/scheduler.h"

#include <ucontext.h>

#include <deque>

#include "memory/access.h"
#include "threads/liveness.h"
#include "instructions/mbarrier.h"

namespace __sim {
namespace {

// Stacks start at different offsets in a page, or their tops would evict each other from the cache.
constexpr u64 STACK_PITCH = STACK_BYTES + 4096 + 320;
constexpr u64 POISONED_STACK_BYTES = 4096;
constexpr u32 REGISTERS_PER_SM = 65536;

Entry kernel_entry;
vector<void*> kernel_arguments;
std::deque<Thread*> ready;
jmp_buf idle_context;

__attribute__((noinline)) void switch_context(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void run_next(jmp_buf from) {
  if (ready.empty()) return switch_context(from, idle_context);
  current = ready.front();
  ready.pop_front();
  switch_context(from, current->context);
}

// Fills the stack where the kernel's local arrays will be, so that a missing init shows as NaN.
__attribute__((noinline)) void poison_stack() {
  u8 frame[POISONED_STACK_BYTES];
  memset(frame, POISON, sizeof frame);
  asm volatile("" ::"r"(frame) : "memory");
}

// A fiber is made once, and serves the same thread of every cluster.
void fiber_main() {
  switch_context(current->context, idle_context);
  poison_stack();
  for (Thread& thread = *current;;) {
    kernel_entry(kernel_arguments.data());
    if (!--thread.warp->running) close_requests(*thread.warp);
    if (!--thread.block->running) check_exit(*thread.block);
    suspend(nullptr, 0);
  }
}

__attribute__((noinline)) void start_fiber(Thread& thread) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack_top - STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  current = &thread;
  if (!_setjmp(idle_context)) setcontext(&context);
}

void reset_cluster(u32 number) {
  static const Knowledge nothing = std::make_shared<Clocks>();
  cluster.number = number;
  cluster.agents = cluster.threads.size() + cluster.warpgroups.size();
  cluster.endings.assign(1, {});
  for (Block& block : cluster.blocks) {
    block.index = block_index_of(number, block.rank);
    block.running = plan.block_threads;
    block.grid_waits.clear();
    block.spare_registers = 0;
    block.mbarriers.clear();
    block.visitors.clear();
  }
  for (Warpgroup& group : cluster.warpgroups) {
    group.committed = group.retired = group.last_used_group = 0;
    // A kernel that trades registers is launched with all that its block can have.
    group.max_registers = std::min(REGISTERS_PER_SM / plan.block_threads / 8 * 8, 256u);
  }
  for (Warp& warp : cluster.warps) warp.running = warp.size;
  for (Thread& thread : cluster.threads) {
    thread.clock = 1;
    thread.knows = nothing;
    thread.fence_clock = thread.global_fence_clock = thread.met_clock = thread.wgmma_fences = 0;
    thread.waited_for_grid = false;
    thread.knew_at_fence.reset();
    thread.knew_at_global_fence.reset();
    thread.cp_async = thread.store_reads = thread.store_writes = {};
    thread.registers.clear();
    thread.declared.clear();
  }
  forget_shared_memory();
}

}  // namespace

void create_threads(Entry entry) {
  kernel_entry = entry;
  for (Argument& argument : plan.arguments) kernel_arguments.push_back(argument.bytes);

  const u32 threads = plan.block_threads, blocks = plan.cluster_blocks;
  const u32 warps = (threads + 31) / 32, warpgroups = (threads + 127) / 128;
  cluster.threads.resize(blocks * threads);
  cluster.warps.resize(blocks * warps);
  cluster.warpgroups.resize(blocks * warpgroups);
  cluster.blocks.resize(blocks);
  u8* stacks = static_cast<u8*>(reserve(blocks * threads * STACK_PITCH));

  for (u32 id = 0; id < cluster.threads.size(); ++id) {
    const u32 rank = id / threads, number = id % threads, rows = number / plan.block.x;
    const u32 warpgroup = rank * warpgroups + number / 128;
    Thread& thread = cluster.threads[id];
    thread.id = id;
    thread.lane = number % 32;
    thread.index = {number % plan.block.x, rows % plan.block.y, rows / plan.block.y};
    thread.warp = &cluster.warps[rank * warps + number / 32];
    thread.warp->lanes = &thread - thread.lane;
    ++thread.warp->size;
    thread.warpgroup = &cluster.warpgroups[warpgroup];
    thread.warpgroup->threads = &thread - number % 128;
    thread.warpgroup->agent = cluster.threads.size() + warpgroup;
    thread.block = &cluster.blocks[rank];
    thread.block->threads = &thread - number;
    thread.block->rank = rank;
    thread.stack_top = stacks + (id + 1) * STACK_PITCH;
    start_fiber(thread);
  }
}

void run_cluster(u32 number) {
  reset_cluster(number);
  for (Thread& thread : cluster.threads) wake(thread);
  // TMA loads land only when nothing else can happen.
  do {
    if (!ready.empty()) run_next(idle_context);
  } while (land_one_load());
  compare_unordered_stores();
  for (const Block& block : cluster.blocks)
    if (block.running) report_deadlock();
}

void suspend(const char* waits_at, int line) {
  current->waits_at = waits_at;
  current->wait_line = line;
  run_next(current->context);
}

void wake(Thread& thread) { ready.push_back(&thread); }

bool meet(Meeting& meeting, u32 expected, const char* name, int line, Lines lines) {
  Thread& thread = *current;
  thread.waits_at = name;
  thread.wait_line = line;
  if (meeting.present.empty()) {
    meeting.expected = expected;
  } else {
    const Thread& first = *meeting.present.front();
    if ((first.waits_at != name && strcmp(first.waits_at, name)) || meeting.expected != expected ||
        (lines == same_line && first.wait_line != line))
      report_divergence(first, thread);
  }
  meeting.present.push_back(&thread);
  if (meeting.present.size() + meeting.passed == expected) return true;
  suspend(name, line);
  return false;
}

void adjourn(Meeting& meeting) {
  if (plan.profile)
    for (const Thread* thread : meeting.present)
      if (thread->lane == 0) close_requests(*thread->warp);
  // They go ahead of the rest, which keeps their stacks in the cache.
  for (size_t index = meeting.present.size() - 1; index--;)
    ready.push_front(meeting.present[index]);
  meeting.present.clear();
}

void report_divergence(const Thread& one, const Thread& other) {
  const auto position = [](const Thread& thread) {
    return describe(thread) + " is at the " + thread.waits_at + " of " +
           describe(Site(thread.wait_line));
  };
  fail("deadlock", "threads that must meet have diverged: " + position(one) + ", but " +
                       position(other));
}

Index thread_index() { return current->index; }
Index block_index() { return current->block->index; }
Index block_shape() { return plan.block; }
Index grid_shape() { return plan.grid; }

}  // namespace __sim
