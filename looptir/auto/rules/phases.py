"""Independent tiles that each go through phases, as a sort's or an FFT's do.

A thread block takes a tile. What one phase leaves for the next is in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from looptir.auto.patterns.operator import blocks_in, estimate, leading_loops, power_of_two_above
from looptir.auto.rules.fallback import independent_loops
from looptir.auto.state import Option, State
from looptir.ir import visit
from looptir.ir.analysis.independence import obstacle
from looptir.ir.expr import Buffer, Const
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, Stmt, is_marked, statements
from looptir.schedule import BlockRV
from looptir.schedule.analysis.locate import top_blocks
from looptir.schedule.analysis.nest_index import accesses_to, nests_with

_LEAST_SCRATCH = 128  # elements; one thread's registers hold fewer
_LEAST_WIDTH = 8
_MOST_UNROLLED = 1024  # stores


def phase_options(state: State, nest: Stmt) -> Iterator[Option]:
    func, (loops, tile) = state.sch.func, leading_loops(nest)
    if not isinstance(tile, Block) or tile.init or len(statements(tile.body)) < 2:
        return
    scratch = _passed_on(func, tile)
    sizes = [math.prod(map(estimate, buffer.shape)) for buffer in scratch]
    if sum(sizes) < _LEAST_SCRATCH or any(map(is_marked, loops)):
        return
    widths = list(_widths(func, tile.body))
    if not widths or min(widths) < _LEAST_WIDTH:
        return
    why = "the tiles are independent, and so are the iterations of each of their phases"
    best = min(power_of_two_above(min(widths)), 256)
    for rank, threads in enumerate(count for count in (best, best // 2) if count >= _LEAST_WIDTH):
        apply = partial(_in_phases, tile=tile, scratch=scratch, threads=threads)
        text = f"{threads} threads take each tile through its phases"
        yield Option("phases in shared memory", text, why, apply, 1 + rank / 50)


def _passed_on(func: PrimFunc, tile: Block) -> list[Buffer]:
    """The scratch of constant size that only this nest uses, and no one phase alone."""
    inner = {buffer for block in blocks_in(tile.body) for buffer in block.allocs}
    return [
        buffer
        for buffer in visit.buffers_written(tile)
        if buffer not in inner
        and buffer not in func.params
        and len(nests_with(func, buffer)) == 1
        and all(isinstance(size, Const) for size in buffer.shape)
    ]


def _free_loops(func: PrimFunc, loops: tuple[For, ...]) -> list[For]:
    """The first of the loops that are independent and follow one another."""
    free: list[For] = []
    for loop in loops:
        is_plain = isinstance(loop.extent, Const) and not is_marked(loop)
        if is_plain and not obstacle(func, loop, accesses_to(func, visit.buffers_written(loop))):
            free.append(loop)
        elif free:
            break
    return free


def _widths(func: PrimFunc, body: Stmt) -> Iterator[int]:
    """How many threads could share each phase. A serial loop may go around several."""
    for member in statements(body):
        loops, inside = leading_loops(member)
        inside = inside.body if isinstance(inside, Block) else inside
        if free := _free_loops(func, loops):
            yield math.prod(estimate(loop.extent) for loop in free)
        elif loops and any(isinstance(x, For) for x in statements(inside)):
            yield from _widths(func, inside)
        elif any(isinstance(node, For) for node in visit.walk(member)):
            yield 1


def _in_phases(state: State, tile: Block, scratch: list[Buffer], threads: int) -> BlockRV:
    sch, handle = state.sch, state.handle(tile)
    outer = independent_loops(state, handle) or [state.unit_loop(handle)]
    phases = list(_phases(state, handle))
    for buffer in scratch:
        writer = next(x for x in phases if buffer in visit.block_writes(state.node(x)))
        index = visit.block_writes(state.node(writer)).index(buffer)
        sch.set_scope(writer, index, "shared")
        if len(buffer.shape) > 1 and (length := estimate(buffer.shape[-1])) % 2 == 0:
            # Rows of an odd length put the elements of a column in different banks.
            sch.storage_align(writer, index, axis=-2, factor=length * 2, offset=length + 1)
    shares = []
    for phase in phases:
        handles = sch.get_loops(phase)
        free = {x.var for x in _free_loops(sch.func, tuple(map(sch.get, handles)))}
        if free:
            loop = state.fuse([handle for handle in handles if handle.var in free])
            is_exact = sch.get(loop).extent == threads
            shares.append(loop if is_exact else sch.split(loop, [None, threads])[1])
    for loop in shares:
        sch.bind(loop, "threadIdx.x")
    sch.bind(grid := state.fuse(outer), "blockIdx.x")
    sch.annotate(grid, "pragma_auto_unroll_max_step", _MOST_UNROLLED)
    return handle


def _phases(state: State, scope: BlockRV) -> Iterator[BlockRV]:
    sch = state.sch
    if not all(map(top_blocks, statements(state.node(scope).body))):
        sch.infer_blocks(scope)
    for child in sch.get_child_blocks(scope):
        has_loops = any(isinstance(x, For) for x in statements(state.node(child).body))
        if has_loops and not _free_loops(sch.func, tuple(map(sch.get, sch.get_loops(child)))):
            yield from _phases(state, child)
        else:
            yield child
