"""Barriers, shuffles, register rebalancing and the ordering of dependent launches."""

from __future__ import annotations

from looptir.intrin.ptx.define import asm, device_function
from looptir.ir.lowered.helper import Helper

SYNC_THREADS = device_function("sync_threads", "", "__syncthreads();", "__sim::sync_threads(line);")

SYNC_THREADS_OR = device_function(
    "sync_threads_or",
    "bool* holds",
    "*holds = __syncthreads_or(*holds);",
    "*holds = __sim::sync_threads_or(*holds, line);",
)

SYNC_WARP = device_function("sync_warp", "", "__syncwarp();", "__sim::sync_warp(line);")

# Barrier 0 is the one that `sync_threads` uses; there are 16.
NAMED_BARRIER = device_function(
    "named_barrier",
    "int id",
    asm("bar.sync %0, %1;", inputs=['"r"(id)', '"n"(THREADS)']),
    "static_assert(THREADS > 0 && THREADS % 32 == 0);\n__sim::named_barrier(id, THREADS, line);",
    template="int THREADS",
)

# Counts towards the barrier, and goes on without waiting.
NAMED_BARRIER_ARRIVE = device_function(
    "named_barrier_arrive",
    "int id",
    asm("bar.arrive %0, %1;", inputs=['"r"(id)', '"n"(THREADS)']),
    "static_assert(THREADS > 0 && THREADS % 32 == 0);\n"
    "__sim::named_barrier_arrive(id, THREADS, line);",
    template="int THREADS",
)

CLUSTER_SYNC = device_function(
    "cluster_sync",
    "",
    asm("barrier.cluster.arrive; barrier.cluster.wait;"),
    "__sim::cluster_sync(line);",
    min_arch=90,
    feature="thread block clusters",
)

# Orders no memory, and so skips a fence that costs about a microsecond. It is enough after
# `mbarrier_init_fence`, and to keep a block alive for its partners.
CLUSTER_MEET = device_function(
    "cluster_meet",
    "",
    asm("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"),
    "__sim::cluster_meet(line);",
    min_arch=90,
    feature="thread block clusters",
)

SHUFFLE_XOR = device_function(
    "shuffle_xor",
    "T* value_out, const T* value_in, int lane_mask",
    """\
unsigned words[2] = {};
memcpy(words, value_in, sizeof(T));
words[0] = __shfl_xor_sync(0xffffffff, words[0], lane_mask);
if (sizeof(T) > 4) words[1] = __shfl_xor_sync(0xffffffff, words[1], lane_mask);
memcpy(value_out, words, sizeof(T));""",
    "static_assert(sizeof(T) <= 8);\n"
    "__sim::shuffle_xor(value_out, value_in, sizeof(T), lane_mask, line);",
    template="class T",
)

WARP_ALL = device_function(
    "warp_all",
    "bool* holds",
    "*holds = __all_sync(0xffffffff, *holds);",
    """\
bool all[32];
const int lanes = __sim::warp_gather("warp_all", all, holds, 1, line);
for (int lane = 0; lane < lanes; ++lane) *holds &= all[lane];""",
)

# Tells the compiler that a value is the same across the warp, which frees it from divergence.
WARP_UNIFORM = device_function(
    "warp_uniform",
    "int* value",
    "*value = __shfl_sync(0xffffffff, *value, 0);",
    "__sim::warp_uniform(value, line);",
)

# True on one lane of a warp. Under any other test, ptxas cannot tell that a single thread runs, and
# wraps each TMA instruction in a loop over the active lanes.
ELECT_ONE = device_function(
    "elect_one",
    "bool* elected",
    "unsigned chosen;\n"
    + asm(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }",
        ['"=r"(chosen)'],
        memory=False,
    )
    + "\n*elected = chosen;",
    "*elected = __sim::elect_one(line);",
    min_arch=90,
    feature="elect.sync",
)


def _set_max_registers(direction: str, action: str) -> Helper:
    return device_function(
        f"set_max_registers_{direction}",
        "",
        asm(f"setmaxnreg.{action}.sync.aligned.u32 %0;", inputs=['"n"(COUNT)'], memory=False),
        "static_assert(COUNT >= 24 && COUNT <= 256 && COUNT % 8 == 0);\n"
        f"__sim::set_max_registers_{direction}(COUNT, line);",
        template="int COUNT",
        min_arch=90,
        only_arch="sm_90a",
        feature="register rebalancing (setmaxnreg)",
    )


SET_MAX_REGISTERS_DOWN = _set_max_registers("down", "dec")
SET_MAX_REGISTERS_UP = _set_max_registers("up", "inc")

GRID_DEPENDENCY_WAIT = device_function(
    "grid_dependency_wait",
    "",
    asm("griddepcontrol.wait;"),
    "__sim::grid_dependency_wait();",
    min_arch=90,
    feature="programmatic dependent launch",
)

GRID_DEPENDENCY_LAUNCH = device_function(
    "grid_dependency_launch",
    "",
    asm("griddepcontrol.launch_dependents;"),
    "// Only a hint: the next kernel must still wait for this one.",
    min_arch=90,
    feature="programmatic dependent launch",
)
