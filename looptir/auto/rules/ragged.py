"""The rule for a ragged batch: thread blocks take sequences, and threads share each one's work."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from looptir.auto.patterns.operator import (
    VECTOR_BYTES,
    blocks_in,
    estimate,
    loops_in,
    power_of_two_above,
)
from looptir.auto.rules.fallback import independent_loops
from looptir.auto.state import Option, State
from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, sites
from looptir.ir.analysis.independence import obstacle
from looptir.ir.errors import ScheduleError
from looptir.ir.stmt import Block, For, Stmt, Store, is_marked, while_condition
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.locate import find_loop, top_blocks

_THREADS = 256
_BLOCKS_FOR_AN_SM = 8
_MOST_PARTS = 64  # thread blocks for one sequence
_USUAL_PARTS = 8


def ragged_options(state: State, nest: Stmt) -> Iterator[Option]:
    loops = ((x, at) for x, at in sites(nest, Site.of(state.sch.func)) if isinstance(x, For))
    lengths = (at.resolve(x.extent) for x, at in loops if not while_condition(x))
    if visit.loads(*lengths) and not any(map(is_marked, loops_in(nest))):
        text, why = "thread blocks for each sequence", "data give the lengths of its inner loops"
        yield Option(text, text, why, partial(_by_sequences, first=top_blocks(nest)[0]), 2)


def _by_sequences(state: State, first: Block) -> BlockRV:
    sch, block = state.sch, state.handle(first)
    outer = independent_loops(state, block)
    count = math.prod(estimate(sch.get(loop).extent) for loop in outer)
    if outer:
        grid = state.fuse(outer)
    for each in top_blocks(state.nest_of(block)):
        if len(blocks_in(each)) == 1 and loops_in(each):
            sch.infer_blocks(state.handle(each), ragged=True)
    leaves = [x for x in blocks_in(state.nest_of(block)) if len(blocks_in(x)) == 1]
    chains = [_free_loops(state, leaf, grid if outer else None) for leaf in leaves]
    shared = list({chain[-1].var: chain for chain in chains if chain}.values())
    if not shared:
        raise ScheduleError("no inner loop has iterations that are provably independent")
    if outer:
        sch.bind(grid, "blockIdx.x")
    if len(leaves) == 1:
        is_known = outer and not visit.variables(sch.get(grid).extent)
        parts = _BLOCKS_FOR_AN_SM * state.limits.sm_count // count if is_known else _USUAL_PARTS
        stores = [node for node in visit.walk(leaves[0]) if isinstance(node, Store)]
        _share_out(state, shared[0], min(max(parts, 1), _MOST_PARTS) if outer else 1, stores)
        return block
    threads = _enough(max(estimate(sch.get(chain[-1]).extent) for chain in shared))
    bound: list[For] = []
    for loop in sorted((sch.get(chain[-1]) for chain in shared), key=lambda x: len(loops_in(x))):
        if not any(node is inner for node in visit.walk(loop) for inner in bound):
            bound.append(loop)
    for handle in (chain[-1] for chain in shared if any(x.var is chain[-1].var for x in bound)):
        sch.bind(sch.split(handle, [None, threads])[1], "threadIdx.x")
    return block


def _enough(count: int) -> int:
    return min(_THREADS, power_of_two_above(max(count, 32)))


def _free_loops(state: State, leaf: Block, grid: LoopRV | None) -> list[LoopRV]:
    """The innermost run of directly nested, independent loops around the block."""
    sch, run = state.sch, list[LoopRV]()
    path = visit.path_to(state.nest_of(leaf), lambda stmt: stmt is leaf)
    handles = {
        x.var: x
        for block in path
        if isinstance(block, Block)
        for x in sch.get_loops(state.handle(block))
    }
    for loop in (x for x in reversed(path) if isinstance(x, For)):
        is_taken = (grid and loop.var is grid.var) or while_condition(loop) or loop.extent == 1
        is_free = not is_taken and obstacle(sch.func, loop, with_atomics=True) is None
        joins = not run or (
            isinstance(loop.body, For)
            and loop.body.var is run[0].var
            and not any(loop.var in visit.variables(sch.get(x).extent) for x in run)
        )
        if is_free and joins:
            run.insert(0, handles[loop.var])
        elif run:
            break
    return run


def _share_out(state: State, loops: list[LoopRV], parts: int, stores: Sequence[Store]) -> None:
    """A row's elements go along threadIdx.x, and rows along threadIdx.y and `parts` blocks."""
    sch, lanes = state.sch, []
    cut = max((n for n, x in enumerate(loops) if _is_ragged(state, x)), default=-1)
    rows, columns = loops[max(cut, 0) : cut + 1], loops[cut + 1 :]
    across = 1
    if columns:
        length = make.constant_of(sch.get(columns[-1]).extent) or 1
        width = math.gcd(length, VECTOR_BYTES // stores[0].buffer.dtype.bytes) if stores else 1
        if rows and len(stores) == 1 and width > 1:
            columns[-1], *lanes = sch.split(columns[-1], [None, width])
        count = math.prod(estimate(sch.get(loop).extent) for loop in columns)
        across = min(_THREADS, power_of_two_above(count)) if rows else _enough(count)
        tile, thread = sch.split(state.fuse(columns), [None, across])
        sch.bind(thread, "threadIdx.x")
        if not rows and parts > 1 and across < count < _THREADS * _MOST_PARTS:
            sch.bind(sch.split(tile, [None, min(parts, -(-count // across))])[1], "blockIdx.y")
    for loop in rows:
        _, part, thread = sch.split(loop, [None, parts, _THREADS // across])
        if parts > 1:
            sch.bind(part, "blockIdx.y")
        sch.bind(thread, "threadIdx.y" if columns else "threadIdx.x")
    for lane in lanes:
        sch.vectorize(lane)


def _is_ragged(state: State, loop: LoopRV) -> bool:
    found = find_loop(state.sch.func, state.sch.get(loop).var)
    return bool(visit.loads(found.site.resolve(found.node.extent)))
