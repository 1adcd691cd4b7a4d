"""The rules for any nest at all. They ask the schedule which loops are independent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from looptir.auto.patterns.operator import blocks_in, estimate, leading_loops, loops_in
from looptir.auto.state import Option, State, accepted
from looptir.ir import visit
from looptir.ir.analysis.independence import obstacle
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Const
from looptir.ir.stmt import DISTRIBUTE, GRID_AXES, THREAD_AXES, Block, LoopKind, Stmt, is_marked
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.locate import top_blocks
from looptir.schedule.analysis.nest_index import accesses_to

_THREADS = 128
_SPREAD = (LoopKind.PARALLEL, LoopKind.THREAD_BINDING)


def is_mapped_to_gpu(nest: Stmt) -> bool:
    return any(
        loop.thread in GRID_AXES + THREAD_AXES or DISTRIBUTE in dict(loop.annotations)
        for loop in loops_in(nest)
    )


def as_it_is(nest: Stmt, why: str) -> Option:
    first = top_blocks(nest)[0]
    return Option("as it is", "left as it is", why, lambda state: state.handle(first))


def gpu_fallbacks(state: State, nest: Stmt) -> Iterator[Option]:
    first = top_blocks(nest)[0]
    rules: tuple[tuple[str, Callable[..., BlockRV]], ...] = (
        ("a thread for each independent iteration", partial(_on_threads, fuses=True)),
        ("a thread for each iteration of one loop", partial(_on_threads, fuses=False)),
        ("one block, whose threads share the inner loops", _in_one_thread_block),
        ("one thread", _on_one_thread),
        ("one thread, with all scratch in global memory", _without_caches),
    )
    for rank, (text, rule) in enumerate(rules):
        why = "no faster rule fits this nest"
        yield Option(text, text, why, partial(rule, first=first), cost=4.0 * (rank + 1))


def _make_serial(state: State, first: Block) -> None:
    """CPU threads mean nothing here, and bindings that did not build are of no use."""
    for block in top_blocks(state.nest_of(first)):
        if any(loop.kind in _SPREAD for loop in loops_in(block)):
            state.sch.serial(state.handle(block))
        if any(loop.kind is not LoopKind.SERIAL for loop in loops_in(state.nest_of(first))):
            outermost = {loop.var for loop in leading_loops(state.nest_of(first))[0]}
            for loop in state.sch.get_loops(state.handle(block)):
                kind = state.sch.get(loop).kind
                if kind in _SPREAD or (kind is not LoopKind.SERIAL and loop.var in outermost):
                    state.sch.serial(loop)


def independent_loops(state: State, block: BlockRV) -> list[LoopRV]:
    """Those of the nest's leading loops that are independent and could be moved to the top."""
    sch = state.sch
    leading, _ = leading_loops(state.nest_of(block))
    handles = sch.get_loops(block)[: len(leading)]
    chosen: list[LoopRV] = []
    passed: list[LoopRV] = []
    for handle in handles:
        loop = sch.get(handle)
        is_steady = visit.variables(loop.extent).isdisjoint(other.var for other in leading)
        is_plain = is_steady and not is_marked(loop) and not visit.loads(loop.extent)
        uses = accesses_to(sch.func, visit.buffers_written(loop))
        with_atomics = state.target.limits is not None
        is_free = is_plain and obstacle(sch.func, loop, uses, with_atomics) is None
        rises = is_free and (not passed or accepted(sch.reorder, handle, *passed))
        (chosen if rises else passed).append(handle)
    return chosen


def _on_threads(state: State, first: Block, fuses: bool) -> BlockRV:
    sch, block = state.sch, state.handle(first)
    _make_serial(state, first)
    loops = independent_loops(state, block)
    if not loops:
        raise ScheduleError("no outer loop has iterations that are provably independent")
    state.bind_grid(*sch.split(state.fuse(loops) if fuses else loops[0], [None, _THREADS]))
    return block


def _in_one_thread_block(state: State, first: Block) -> BlockRV:
    """Outer loops stay in order, and the build puts barriers between their steps."""
    sch, bound = state.sch, False
    _make_serial(state, first)
    for block in top_blocks(state.nest_of(first)):
        for handle in reversed(sch.get_loops(state.handle(block))):
            loop = sch.get(handle)
            if len(top_blocks(loop)) > 1:
                break
            is_long = estimate(loop.extent) > 1 or not isinstance(loop.extent, Const)
            if is_long and not is_marked(loop) and obstacle(sch.func, loop) is None:
                sch.bind(sch.split(handle, [None, _THREADS])[1], "threadIdx.x")
                bound = True
                break
    if not bound:
        raise ScheduleError("no inner loop has iterations that are provably independent")
    return state.handle(first)


def _on_one_thread(state: State, first: Block) -> BlockRV:
    block = state.handle(first)
    _make_serial(state, first)
    state.sch.bind(state.unit_loop(block), "blockIdx.x")
    return block


def _without_caches(state: State, first: Block) -> BlockRV:
    """For a nest whose shared or local buffers are too large, or of no constant size."""
    for block in blocks_in(state.nest_of(first)):
        handle = state.handle(block)
        for index, buffer in enumerate(visit.block_writes(state.node(handle))):
            if buffer.layout is not None:
                state.sch.set_layout(handle, ("write", index), None)
            if buffer.scope != "global":
                state.sch.set_scope(handle, index, "global")
    return _on_one_thread(state, first)
