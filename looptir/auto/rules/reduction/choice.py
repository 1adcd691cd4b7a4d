"""Choosing how to share out a reduction: by result, along rows, down columns, or in two kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from looptir.auto.patterns.operator import VECTOR_BYTES, Operator, ceil_div, power_of_two_above
from looptir.auto.rules.conv.depthwise import window_options
from looptir.auto.rules.elementwise import per_result_options
from looptir.auto.rules.fallback import gpu_fallbacks
from looptir.auto.rules.fusion import Member, merge_rows
from looptir.auto.rules.reduction import rows
from looptir.auto.rules.reduction.one_pass import one_pass_options
from looptir.auto.state import Option, State
from looptir.schedule import BlockRV, LoopRV

_FEW_TERMS = 8
_TERMS_OF_A_PART = 8192  # along a row; fewer do not pay for a second kernel
_BLOCKS_PER_SM = 4
# With so few results, a symbolic length is taken to be long: that costs a short one a launch.
_FEW_COLUMNS = 1024
_MANY_TERMS = 1 << 21


def reduction_options(state: State, op: Operator) -> Iterator[Option]:
    if not op.reduced:
        return
    by_result = list(per_result_options(state, op))
    if op.further:  # Those would keep only one of its outputs in registers, and fuse by that.
        by_result = [replace(next(gpu_fallbacks(state, state.nest_of(op.block))), cost=1)]
    if not rows.reducers_of(op):  # Its terms must keep their order.
        yield from by_result
        return
    alone, group = [Member(op, op.spatial)], rows.row_group(state, op)
    results, terms = op.size(op.spatial), op.size(op.reduced)
    normalises = sum(bool(member.columns) for member in group) > 1
    filling = state.limits.sm_count * _BLOCKS_PER_SM
    if op.runs_along_terms:
        if not op.is_constant(op.reduced) and results <= rows.FEW_ROWS and not normalises:
            terms = _MANY_TERMS
        parts = min(filling * 2 // results, terms // _TERMS_OF_A_PART)
        shared = [*_split_rows(op, parts), *rows.row_options(op, group)]
        shared += rows.row_options(op, alone) if len(group) > 1 else ()
        if once := list(one_pass_options(state, op, group)):
            shared = [*once, *(replace(option, cost=option.cost + 0.25) for option in shared)]
        prefers_results = terms <= _FEW_TERMS and not normalises
    else:
        shared = list(_column_options(state, op))
        if normalises and results >= 32 * state.limits.sm_count // 4:
            why = "neighbouring threads take neighbouring results, and the cache keeps their terms"
            down = min(power_of_two_above(ceil_div(terms, 4)), 16)  # No thread is without a term.
            across = max(128 // down, 32)
            apply = partial(_fused_columns, group=group, down=down, across=across)
            text = f"{across} results a block, fused"
            shared.insert(0, Option("fused columns", text, why, apply))
        busy = results >= filling * 128
        prefers_results = not normalises and (terms <= 4 * _FEW_TERMS or busy)
        prefers_results |= rows.needs_runs(op)
    prefers_results |= any(window_options(state, op))  # Those come first, and are of this kind.
    first, second = (by_result, shared) if prefers_results else (shared, by_result)
    yield from first
    yield from (replace(option, cost=option.cost + 1) for option in second)


def _split_rows(op: Operator, most: int) -> Iterator[Option]:
    why = "there are too few results to fill the GPU, so a second kernel combines parts of each"
    best = power_of_two_above(most + 1) // 2
    for rank, parts in enumerate(count for count in (best, best // 2) if count >= 2):
        apply = partial(_in_parts, op=op, parts=parts)
        yield Option("rows in parts", f"each row in {parts} parts", why, apply, 1 + rank / 50)


def _in_parts(state: State, op: Operator, parts: int) -> BlockRV:
    sch, lanes = state.sch, rows.term_lanes(op)
    threads, loads = 256, 4
    if not op.is_constant(op.reduced[1:]):
        lanes = 1  # A vector might straddle two rows.
    loops = state.loops(op, [*op.spatial, *op.reduced])
    terms = state.fuse(loops[len(op.spatial) :])
    if is_constant := op.is_constant(op.reduced):
        batches = ceil_div(op.size(op.reduced), parts * loads * threads * lanes)
        part = sch.split(terms, [None, batches, loads, threads, lanes])[0]
    else:  # Parts take batches in turn, so their work follows the length and vectors stay aligned.
        part = sch.split(terms, [None, parts, loads, threads, lanes])[1]
    block = state.adopt(sch.rfactor(part, len(op.output.shape)))
    *outer, part, batch, load, thread, lane = sch.get_loops(block)
    if not is_constant:
        part, batch = batch, part
    inner = [thread, batch, load] if rows.reorders(op) else [batch, load, thread]
    sch.reorder(part, *inner)
    state.bind_grid(state.fuse([*outer, part]), thread)
    if lanes > 1:
        rows.load_vectors(state, block, rows.vector_inputs(op, op.reduced[-1]), inner[-1])
    sch.unroll(load)
    sch.unroll(lane)
    return block


def _column_options(state: State, op: Operator) -> Iterator[Option]:
    load, last = op.heaviest_load, op.spatial[-1]
    assert load is not None
    lanes = VECTOR_BYTES // load.dtype.bytes if last in op.fastest_axes(load) else 1
    results, terms = op.size(op.spatial), op.size(op.reduced)
    if not op.is_constant(op.reduced) and results <= _FEW_COLUMNS:
        terms = _MANY_TERMS
    if op.is_constant([last]):
        lanes = math.gcd(lanes, op.size([last]))
    if results * terms < 1 << 20:
        lanes = 1  # More threads hide more latency.
    across = min(power_of_two_above(ceil_div(op.size([last]), lanes)), 32)
    down = min(256 // across, power_of_two_above(terms))
    tiles = ceil_div(results, across * lanes)
    most = min(state.limits.sm_count * _BLOCKS_PER_SM // tiles, terms // (down * 32))
    best = power_of_two_above(most + 1) // 2 if results * terms >= 1 << 20 else 1
    why = "neighbouring threads take neighbouring results, and others share their terms"
    for rank, parts in enumerate(dict.fromkeys([max(best, 1), best * 2, max(best // 2, 1)])):
        if parts <= terms:
            bands = f", in {parts} bands that a second kernel combines" * (parts > 1)
            apply = partial(_down_columns, op=op, parts=parts, shape=(down, across, lanes))
            text = f"{down}×{across} threads down the columns{bands}"
            yield Option("down the columns", text, why, apply, 1 + rank / 50)


def _down_columns(state: State, op: Operator, parts: int, shape: tuple[int, int, int]) -> BlockRV:
    sch, (down, across, lanes) = state.sch, shape
    block, count = state.handle(op.block), len(op.spatial)
    loops = state.loops(op, [*op.spatial, *op.reduced])
    terms = state.fuse(loops[count:])
    part: list[LoopRV] = []
    if parts > 1:
        block = state.adopt(sch.rfactor(sch.split(terms, [parts, None])[0], 0))
        loops = sch.get_loops(block)
        part, terms = loops[count:-1], loops[-1]
    loads = min(8, ceil_div(op.size(op.reduced), parts * down))
    tile, x, lane = sch.split(loops[count - 1], [None, across, lanes])
    batch, load, y = sch.split(terms, [None, loads, down])
    grid = [*part, *loops[: count - 1], tile]
    inner = [y, x, batch, load] if rows.reorders(op) else [batch, load, y, x]
    sch.reorder(*grid, *inner, lane)
    sch.bind(state.fuse(grid), "blockIdx.x")
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")
    if lanes > 1:
        rows.load_vectors(state, block, rows.vector_inputs(op, op.spatial[-1]), inner[-1])
    sch.unroll(load)
    sch.unroll(lane)
    return block


def _fused_columns(state: State, group: Sequence[Member], down: int, across: int) -> BlockRV:
    sch = state.sch
    rows.keep_results_in_registers(state, group, whole_rows=False)
    shared, columns = merge_rows(state, group)
    state.bind_grid(*sch.split(state.fuse(shared), [None, across]))
    for loops in filter(None, columns):
        _, load, y = sch.split(state.fuse(loops), [None, 4, down])
        sch.bind(y, "threadIdx.y")
        sch.unroll(load)
    return state.handle(group[0].op.block)
