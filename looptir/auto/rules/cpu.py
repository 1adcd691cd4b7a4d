"""The rules for the CPU: threads, vectors, and tiles that fit its caches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from looptir.auto.patterns.contraction import OperandMapping, mappings_of, read_contraction
from looptir.auto.patterns.operator import (
    Operator,
    ceil_div,
    estimate,
    loops_in,
    power_of_two_above,
)
from looptir.auto.rules.fallback import as_it_is, independent_loops
from looptir.auto.rules.fusion import Member, fold_prologue, gather
from looptir.auto.rules.gemm.steps import Staging, canonical, load_tile
from looptir.auto.rules.reduction import rows
from looptir.auto.state import Option, State, accepted
from looptir.ir import make, visit
from looptir.ir.analysis.reducers import block_updates
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Const
from looptir.ir.stmt import Block, For, Stmt
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.locate import top_blocks
from looptir.target.host_compiler import vector_bytes

_WORTH_THREADS = 1 << 15  # iterations; fewer take less time than waking the threads
_STRIP = 1024  # elements that a group's operators pass on, which stay in L1
_PARTIAL_RESULTS = 16
_TILE = 32
_ENOUGH_TASKS = 8
_MOST_PARTS = 64
_SHORTEST_PART = 1 << 16  # iterations
_PANEL = 64  # columns of B that one CPU thread packs, so that they stay in L2
_GEMM_TASKS = 16
_BAND = 256  # rows of A
_FEWEST_STEPS = 16
_LEVELS = (512, 256)  # about the depth of a BLAS's panels


def run_in_parallel(state: State, loops: Sequence[LoopRV], count: int) -> None:
    """`count` is of all the iterations under `loops`."""
    if loops and is_worth_threads([state.sch.get(loop) for loop in loops], count):
        state.sch.parallel(state.fuse(loops))


def is_worth_threads(loops: Sequence[For], count: int) -> bool:
    return count >= _WORTH_THREADS or _is_symbolic(loops)


def _is_symbolic(loops: Sequence[For]) -> bool:
    return not all(isinstance(loop.extent, Const) for loop in loops)


def cut_long_reductions(state: State) -> State:
    """Where there are too few results for threads to share, they share parts of each."""
    for op in state.open_operators():
        if not rows.reducers_of(op) or read_contraction(op):
            continue
        tasks = op.size(op.spatial)
        if not op.runs_along_terms:
            tasks = op.size(op.spatial[:-1]) * ceil_div(op.size(op.spatial[-1:]), _STRIP)
        parts = min(_MOST_PARTS, op.size(op.extents) // (tasks * _SHORTEST_PART))
        long = [axis for axis in op.reduced if op.size([axis]) >= 16 * parts]
        if op.is_constant(op.spatial) and tasks < _ENOUGH_TASKS <= parts and long:
            trial = state.fork()
            order = [*op.spatial, *op.reduced]
            loop = trial.loops(op, order)[order.index(long[0])]
            with contextlib.suppress(ScheduleError):
                trial.sch.rfactor(trial.sch.split(loop, [parts, None])[0], 0)
                state = trial
    return state


def loop_options(state: State, op: Operator) -> Iterator[Option]:
    alone = [Member(op, op.spatial)]
    if op.transposed_loads:
        why = "an input runs across the output's rows, and a tile of both stays in L1"
        yield Option("tiles", f"{_TILE}×{_TILE} tiles", why, partial(_tiled, op=op))
    if op.reduced and op.runs_along_terms and block_updates(op.block):
        why = "a row stays in the cache between operators, and vectors hold partial results"
        group = rows.row_group(state, op)
        yield Option("rows", "a row at a time", why, partial(_by_rows, group=group))
    if not op.spatial or (op.further and op.runs_along_terms):
        return
    why = "the innermost loop runs along the output, as vectors"
    if op.is_map:
        group = gather(state, op, lambda member: member.op.is_map and not member.columns)
        if len(group) > 1:
            yield Option("fused strips", "fused strips", why, partial(_in_strips, group=group))
    yield Option("strips", "strips", why, partial(_in_strips, group=alone), 1.1)


def fallbacks(state: State, nest: Stmt) -> Iterator[Option]:
    if _iterations(nest) >= _WORTH_THREADS or _is_symbolic(loops_in(nest)[:1]):
        apply = partial(_outer_loops, first=top_blocks(nest)[0])
        text = "threads share the independent loops"
        yield Option(text, text, "no faster rule fits this nest", apply, 2)
    # Its cost keeps the tuner from timing a large nest unscheduled.
    yield replace(as_it_is(nest, "it is short, or no loop is provably independent"), cost=8)


def _iterations(stmt: Stmt) -> int:
    inside = sum(map(_iterations, visit.children(stmt))) or 1
    return inside * estimate(stmt.extent) if isinstance(stmt, For) else inside


def _outer_loops(state: State, first: Block) -> BlockRV:
    block = state.handle(first)
    loops = independent_loops(state, block)
    if not loops:
        raise ScheduleError("no outer loop has iterations that are provably independent")
    tasks = math.prod(estimate(state.sch.get(loop).extent) for loop in loops[:-1])
    state.sch.parallel(state.fuse(loops[:-1] if tasks >= _ENOUGH_TASKS else loops))
    return block


def _tiled(state: State, op: Operator) -> BlockRV:
    sch, crossing = state.sch, op.transposed_loads
    assert crossing is not None
    sides = (crossing[0], *op.fastest_axes(op.element))
    *outer, j, i = state.loops(op, [*(a for a in op.spatial if a not in sides), *sides])
    (down, j), (right, i) = sch.split(j, [None, _TILE]), sch.split(i, [None, _TILE])
    sch.reorder(down, right, j, i)
    run_in_parallel(state, [*outer, down, right], op.size(op.spatial))
    return state.handle(op.block)


def _in_strips(state: State, group: Sequence[Member]) -> BlockRV:
    sch, first = state.sch, group[0].op
    cuts = first.size(group[0].rows[-1:]) > _STRIP
    shared, inner = [], []
    for member in group:
        op, count = member.op, len(member.rows)
        loops = state.loops(op, [*member.rows, *op.reduced])
        outer, last = loops[: count - 1], loops[count - 1]
        if cuts or not outer:
            strip, last = sch.split(last, [None, min(_STRIP, op.size(member.rows[-1:]))])
            outer.append(strip)
        if op.reduced:
            sch.reorder(*loops[count:], last)
            if op.block.init is not None:
                sch.decompose_reduction(state.handle(op.block), loops[count])
        shared.append(outer)
        inner.append(last)
    block, outer = state.handle(first.block), shared[0]
    if len(group) > 1:
        sch.merge(*(loops[-1] for loops in shared))
        outer = sch.get_loops(block)[: len(outer)]
    run_in_parallel(state, outer, first.size(first.extents))
    for loop in inner:
        sch.vectorize(loop)
    return block


def _by_rows(state: State, group: Sequence[Member]) -> BlockRV:
    sch = state.sch
    total = sum(member.op.size(member.op.extents) for member in group)
    tops, vectors, inits = [], [], []
    for member in group:
        op, block, count = member.op, state.handle(member.op.block), len(member.rows)
        loops = state.loops(op, [*member.rows, *member.columns])
        blocks = [block]
        if op.is_map and member.columns:
            vectors.append(loops[-1])
        elif op.reduced and op.size(member.columns[-1:]) >= 4 * _PARTIAL_RESULTS:
            # The compiler may not reassociate, so the schedule does.
            lane = sch.split(loops[-1], [None, _PARTIAL_RESULTS])[1]
            blocks.insert(0, sch.rfactor(lane, len(op.output.shape)))
            own = sch.get_loops(blocks[0])
            vectors.append(own[-1])
            inits.append((blocks[0], own[count]))
        for each in blocks:
            own = sch.get_loops(each)
            tops.append(own[count - 1] if count else state.unit_loop(each))
    if len(tops) > 1:
        sch.merge(*tops)
    block = state.handle(group[0].op.block)
    run_in_parallel(state, sch.get_loops(block)[: len(group[0].rows)], total)
    for partial_results, loop in inits:
        sch.decompose_reduction(partial_results, loop)
    for loop in vectors:
        accepted(sch.vectorize, loop)
    return block


def gemm_options(state: State, op: Operator) -> Iterator[Option]:
    if (contraction := read_contraction(op)) is None:
        return
    # Fused, the taps of a window would take divisions in the loops that pack it.
    mapping = mappings_of(contraction)[-1 if any(x.is_window for x in contraction.factors) else 0]
    # AVX-512 has 32 registers. Narrower x86 has 16, and needs 12 to keep its FMAs busy.
    vector, rows = vector_bytes(), op.size(mapping.m)
    width = (4 if vector == 64 else 2) * vector // op.output.dtype.bytes
    height = 6 if vector < 64 and rows > 16 else 4  # Of few rows, padding takes too many.
    height, width = min(height, rows), min(width, power_of_two_above(op.size(mapping.n)))
    why = "the accumulator takes half of the vector registers, and a packed panel stays in L2"
    tiles = [(height, width), (height * 2, max(width // 2, 1)), (height + height // 2, width)]
    for rank, tile in enumerate(dict.fromkeys(tiles)):
        text = "{}×{} register tiles on packed panels".format(*tile)
        apply = partial(_register_tiles, mapping=mapping, tile=tile)
        yield Option("register tiles", text, why, apply, 1 + rank / 50, tier="CPU", levels=_LEVELS)


def _register_tiles(state: State, mapping: OperandMapping, tile: tuple[int, int]) -> BlockRV:
    sch, op, (height, width) = state.sch, mapping.op, tile
    a, rows = mapping.contraction.a, op.size(mapping.m)
    # The inner loop reads A where it lies, so anything but a plain, whole matrix is stored first.
    is_plain = a.value is a.load and rows % height == 0 and op.is_constant(mapping.m)
    is_stored = not is_plain or (mapping.is_fused and a.is_window)
    stagings = [Staging(is_stored or mapping.runs_along_k(a), is_stored), Staging(along_k=False)]
    p = canonical(state, mapping, (height, width, 1), stagings, "local")
    strips = max(min(_PANEL, op.size(mapping.n)) // width, 1)
    tasks = op.size(mapping.outer) * ceil_div(op.size(mapping.n), strips * width)
    least = _BAND if tasks > 1 else _BAND // 4  # Each band packs the panel again.
    if op.is_constant(mapping.m):
        bands = max(min(_GEMM_TASKS // tasks, rows // least), 1)
        band, io, i = sch.split(p.i, [bands, None, height])
    else:
        factors = [1, None] if tasks >= _GEMM_TASKS else [None, _BAND // height]
        band, io, i = sch.split(p.i, [*factors, height])
    panel, strip, j = sch.split(p.j, [None, strips, width])
    ko, k = sch.split(
        p.k, [None, 2 if op.is_constant(mapping.k) and op.size(mapping.k) % 2 == 0 else 1]
    )
    # Levels are carried between the iterations of a loop, which had better not be the innermost.
    count = make.constant_of(sch.get(ko).extent) or 1
    steps = max(n for n in range(1, _LEVELS[1] // 2 + 1) if count % n == 0)
    is_cut = op.size(mapping.k) > _LEVELS[0] and steps >= _FEWEST_STEPS
    depth = [*p.outer_k, *(sch.split(ko, [None, steps]) if is_cut else [ko])]
    sch.reorder(band, panel, io, strip, *depth, k, i, j)

    packed = load_tile(state, [p], 1, "global", panel, keeps_loops=True)
    sch.transform_layout(
        packed, ("write", 0), lambda *x: (*x[:-2], x[-1] // width, x[-2], x[-1] % width)
    )
    accepted(sch.vectorize, sch.split(sch.get_loops(packed)[-1], [None, width])[1])
    fold_prologue(state, p.block, p.helpers)
    sch.reverse_compute_at(p.out, strip, preserve_unit_loops=True)
    init = sch.decompose_reduction(p.block, depth[0])
    run_in_parallel(state, [*p.outer, band, panel], op.size(op.extents))
    sch.unroll(k)
    for each in (init, p.block, p.out):
        row, column = sch.get_loops(each)[-2:]
        sch.unroll(row)
        accepted(sch.vectorize, column)
    return p.block
