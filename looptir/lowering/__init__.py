"""From a scheduled function to flat kernels and their launch plan."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from looptir.ir import stmt
from looptir.ir.errors import BuildError
from looptir.ir.function import PrimFunc
from looptir.ir.lowered.foreign import refuse_escapes
from looptir.ir.lowered.kernel import Assumption, Needs, Program
from looptir.ir.lowered.limits import Limits
from looptir.ir.stmt import Stmt
from looptir.lowering.fast_math import sink_scales
from looptir.lowering.finalize.launch_plan import close_kernel, close_program, with_overwritten
from looptir.lowering.finalize.quotients import name_quotients
from looptir.lowering.finalize.raster import name_raster_coordinates
from looptir.lowering.finalize.unroll import unroll_in_source
from looptir.lowering.instructions.cpu_vectors import peel_whole_vectors
from looptir.lowering.instructions.custom_calls import call_custom_intrinsics, keep_operand_scopes
from looptir.lowering.instructions.distribute import distribute_nests
from looptir.lowering.instructions.emit import emit_instructions, emit_synchronization
from looptir.lowering.instructions.fast_paths import add_fast_paths
from looptir.lowering.instructions.fragment_reductions import reduce_fragments
from looptir.lowering.instructions.vectorize import vectorize_loops
from looptir.lowering.instructions.whole_tiles import unguard_whole_tiles
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.mapping.all_reduce import expand_all_reduces
from looptir.lowering.mapping.guards import hoist_guards
from looptir.lowering.mapping.kernels import start_kernels
from looptir.lowering.mapping.leader_election import elect_threads
from looptir.lowering.mapping.prefixes import Prefixes, expand_prefixes
from looptir.lowering.mapping.sum_in_levels import sum_in_levels
from looptir.lowering.mapping.virtual_threads import sink_virtual_threads
from looptir.lowering.memory.assertions import check_assertions
from looptir.lowering.memory.bounds_checks import check_bounds, check_tile_bounds, doubtful_buffers
from looptir.lowering.memory.compact import compact_buffers
from looptir.lowering.memory.cpu_scratch import reuse_workspace
from looptir.lowering.memory.flatten import declare_locals, flatten_buffers
from looptir.lowering.memory.fragment_layouts import lay_out_fragments
from looptir.lowering.memory.shared_plan import plan_shared_memory
from looptir.lowering.pipeline.mbarriers import expand_producer_pipelines, place_acquire_release
from looptir.lowering.pipeline.ping_pong import take_turns
from looptir.lowering.pipeline.plan import plan_pipelines
from looptir.lowering.pipeline.rotation import rotate_consumers
from looptir.lowering.simplify import simplify_indices
from looptir.lowering.sync.async_ops import group_async_ops
from looptir.lowering.sync.barriers import insert_barriers
from looptir.lowering.sync.converge import converge_at_barriers
from looptir.lowering.sync.fences import insert_fences
from looptir.lowering.sync.waits import place_waits
from looptir.lowering.verify import verify as verify_kernel

__all__ = ["check_lowers", "lower"]

Observer = Callable[[str, Stmt], None]


class Pass(NamedTuple):
    run: Callable[[KernelIR], KernelIR]
    removes: tuple[type[Stmt], ...] = ()  # the nodes that are gone from then on


GPU_PASSES = (
    Pass(hoist_guards),  # so that later passes see whole tiles
    Pass(sum_in_levels),
    Pass(keep_operand_scopes),
    Pass(compact_buffers),  # every later size depends on it
    Pass(sink_virtual_threads),  # each has its own copy of a buffer by now
    Pass(expand_prefixes, (Prefixes,)),
    Pass(expand_all_reduces, (stmt.AllReduce,)),
    Pass(lay_out_fragments),  # a layout covers the compacted buffer
    Pass(sink_scales),
    Pass(reduce_fragments),  # the layouts say which lanes meet
    Pass(elect_threads),  # compaction shows which threads own a copy of a buffer
    Pass(plan_pipelines, (stmt.Pipeline,)),  # multiplies the compacted sizes
    Pass(group_async_ops),
    Pass(place_acquire_release),
    Pass(rotate_consumers, (stmt.PipelinePart,)),
    Pass(place_waits),  # a release is a use too
    Pass(plan_shared_memory),  # a buffer lives until its wait
    Pass(insert_fences),  # they follow waits, and come before barriers
    Pass(insert_barriers),  # reused storage adds hazards, so it follows the plan
    Pass(converge_at_barriers),
    Pass(check_tile_bounds),
    Pass(call_custom_intrinsics),
    Pass(emit_instructions),  # from here on, accesses are no longer all visible
    Pass(take_turns),  # no barrier may come inside a turn
    Pass(add_fast_paths),
    Pass(distribute_nests, (stmt.Distributed,)),
    Pass(
        expand_producer_pipelines, (stmt.TileOp, stmt.ProducerConsumer, stmt.Acquire, stmt.Release)
    ),
    Pass(unguard_whole_tiles),  # both copies have the same barriers and storage
    Pass(check_bounds),  # barriers stay outside its branches, and a vector shares one check
    Pass(vectorize_loops),  # also turns asynchronous copies into cp.async
    Pass(emit_synchronization, (stmt.Async, stmt.Wait, stmt.Barrier, stmt.Fence)),
    Pass(check_assertions, (stmt.Assert,)),
    Pass(declare_locals),
    Pass(name_raster_coordinates),  # every analysis before this needs them as a pair
    Pass(flatten_buffers),
    Pass(unroll_in_source),
    Pass(simplify_indices),
    Pass(name_quotients),  # equal indices are now spelled alike
)
CPU_PASSES = (
    Pass(hoist_guards),
    Pass(sum_in_levels),
    Pass(compact_buffers),
    Pass(check_tile_bounds),
    Pass(reuse_workspace),
    Pass(call_custom_intrinsics, (stmt.TileOp,)),
    Pass(peel_whole_vectors),
    Pass(check_bounds),
    Pass(check_assertions, (stmt.Assert,)),
    Pass(declare_locals),
    Pass(name_raster_coordinates),
    Pass(flatten_buffers),
    Pass(unroll_in_source),
    Pass(simplify_indices),
)
_ONLY_SPELLING = (simplify_indices, name_quotients)  # They refuse nothing, and assume nothing.


def lower(
    func: PrimFunc,
    limits: Limits | None,
    *,
    dependent_launch: bool = False,
    observe: Observer | None = None,
) -> Program:
    """`limits` is None for the CPU. `observe` sees each pass's name and the body that it leaves."""
    if dependent_launch and (limits is None or not limits.has_dependent_launch):
        raise BuildError("dependent launch needs sm_90 or newer; leave dependent_launch out")
    return (_lowered.__wrapped__ if observe else _lowered)(func, limits, dependent_launch, observe)


# The rules lower a function of one kernel to check it, and `build` asks next. For attention, that
# is 0.9 s of 2.2.
@functools.lru_cache(1)
def _lowered(
    func: PrimFunc, limits: Limits | None, dependent_launch: bool, observe: Observer | None
) -> Program:
    passes = GPU_PASSES if limits else CPU_PASSES
    return with_overwritten(_run(func, limits, passes, dependent_launch, observe), func)


def check_lowers(func: PrimFunc, limits: Limits | None) -> tuple[Assumption, ...]:
    """Raise what `lower` would, a little sooner. Returns what the program would assume."""
    passes = [p for p in (GPU_PASSES if limits else CPU_PASSES) if p.run not in _ONLY_SPELLING]
    return _run(func, limits, passes).assumptions


def _run(
    func: PrimFunc,
    limits: Limits | None,
    passes: Sequence[Pass],
    dependent_launch: bool = False,
    observe: Observer | None = None,
) -> Program:
    refuse_escapes(func, BuildError)
    needs = Needs(doubtful=doubtful_buffers(func))
    kernels, verifying = [], os.environ.get("LOOPTIR_VERIFY") == "1"
    for kernel in start_kernels(func, limits, needs, dependent_launch):
        gone: set[type] = set()
        for run, removes in passes:
            before, kernel = kernel.body, run(kernel)
            gone.update(removes)
            if verifying and (removes or kernel.body is not before):
                verify_kernel(kernel, gone, run.__name__)
            if observe:
                observe(run.__name__, kernel.body)
        kernels.append(close_kernel(kernel))
    return close_program(func, kernels, needs)
