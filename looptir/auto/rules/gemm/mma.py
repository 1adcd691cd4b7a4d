"""A GEMM whose threads copy its tiles to shared memory, in a `cp.async` pipeline. From sm_80.

It multiplies on `mma`, through `ldmatrix`, or on CUDA cores.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from looptir.auto.cost import mma_tiles
from looptir.auto.cost.mma_tiles import TileConfig
from looptir.auto.patterns.operator import Operator
from looptir.auto.rules.gemm import steps
from looptir.auto.rules.gemm.grouped import row_scatter
from looptir.auto.rules.gemm.options import (
    CUDA_CORES,
    Operands,
    gemm_operands,
    operand_choices,
    timed_option,
)
from looptir.auto.state import Option, State, accepted
from looptir.ir.dtype import FLOAT32
from looptir.ir.layout import cyclic, swizzle
from looptir.schedule import BlockRV, LoopRV

_THINNEST_TILED = 8  # With fewer rows or columns, CUDA cores do better to treat it as a reduction.
_COMPUTED_LOAD = 2.5  # as a multiple of a plain load's cost


def mma_options(state: State, op: Operator) -> Iterator[Option]:
    for in_place in gemm_operands(state, op):
        intrinsic = "mma.tf32" if in_place.mapping.contraction.a.dtype == FLOAT32 else "mma"
        yield from _tiled_options(state, in_place, intrinsic)


def cuda_core_options(state: State, op: Operator) -> Iterator[Option]:
    every = gemm_operands(state, op, on_tensor_cores=False)
    wide = [x for x in every if min(x.shape.m, x.shape.n) >= _THINNEST_TILED]
    for in_place in wide[:1] if gemm_operands(state, op) else wide:  # As a fallback, one will do.
        yield from (replace(x, tier=CUDA_CORES) for x in _tiled_options(state, in_place, None))


def _tiled_options(state: State, in_place: Operands, intrinsic: str | None) -> Iterator[Option]:
    mapping, factors = in_place.mapping, in_place.mapping.contraction.factors
    runs = [mapping.run_bytes(factor, state.assumes_aligned) for factor in factors]
    unit, schedule = (intrinsic, _schedule_mma) if intrinsic else ("CUDA cores", _schedule_cores)
    # Between a model that was fitted and one that knows only peaks, a close call goes to the first.
    caution = 1.2 if state.limits.has_wgmma else 1.0
    for operands in operand_choices(in_place, state.limits):
        loads = list(zip(factors, runs, operands.stagings, strict=True))
        if any(staging.is_stored and x.load and run >= 16 for x, run, staging in loads):
            continue  # It already comes in whole vectors.
        a, b = (
            1.0 if staging.is_stored else math.pow(16 / run, 0.8) if x.load else _COMPUTED_LOAD
            for x, run, staging in loads
        )
        # cp.async moves at least four bytes.
        can_pipeline = all(staging.is_stored or not x.load or run >= 4 for x, run, staging in loads)
        # The plain variant asks least of the accesses, so it stands in if the other is refused.
        for is_plain in (False, True):
            pipelined = can_pipeline and not is_plain
            note = ", stored from registers" * bool(intrinsic and is_plain) + operands.note
            for c in mma_tiles.configs(operands.shape, state.limits, intrinsic, pipelined):
                if c.splits > 1 and not mapping.op.is_constant(mapping.k):
                    continue
                c = replace(c, through_shared=not is_plain)
                time = mma_tiles.predicted_microseconds(operands.shape, c, state.limits, (a, b))
                yield timed_option(
                    state,
                    f"{unit}{' plainly' * is_plain}{operands.note}, {c.splits > 1}",
                    f"{unit}, {c}{note}",
                    time * (1 + is_plain / 20) * caution + operands.microseconds,
                    mma_tiles.count_tiles(operands.shape, c),
                    partial(schedule, operands=operands, c=c),
                )


def _schedule_mma(state: State, operands: Operands, c: TileConfig) -> BlockRV:
    sch, mapping, stagings = state.sch, operands.mapping, operands.stagings
    size, step = operands.shape.item_bytes, 32 // operands.shape.item_bytes
    p = steps.canonical(
        state, mapping, (c.rows, c.columns, c.depth), stagings, "fragment", c.splits
    )
    ragged = c.through_shared and row_scatter(state, state.output(p.out)) is not None
    row, wi, ii, i = sch.split(p.i, [None, c.rows // c.own_rows, c.own_rows // 16, 16])
    col, wj, jj, j = sch.split(p.j, [None, c.columns // c.own_columns, c.own_columns // 16, 16])
    ko, ki, k = sch.split(p.k, [None, c.depth // step, step])
    sch.reorder(row, col, wi, wj, *p.outer_k, ko, ki, ii, jj, i, j, k)
    ko = state.fuse([*p.outer_k, ko])
    tile = steps.tile_loop(state, mapping, [*p.outer, row, col], c.group, is_ragged=ragged)
    warp = sch.fuse(wi, wj)
    sch.bind(warp, "warp")

    for operand, (staging, side) in enumerate(zip(stagings, (c.rows, c.columns), strict=True)):
        copy = steps.load_tile(state, [p], operand, "shared", ko)
        span = min((c.depth if staging.along_k else side) * size, 128)
        sch.set_layout(copy, ("write", 0), swizzle(span))
        sch.distribute(sch.get_loops(copy)[-2])
        load = sch.cache_read(p.block, state.read_index(p.block, state.output(copy)), "fragment")
        sch.compute_at(load, ki)
        sch.distribute(sch.get_loops(load)[-2])  # by ldmatrix, where the hardware has a way
    sch.reverse_compute_at(p.out, warp)
    if c.through_shared and steps.can_go_through_shared(state, p.out):
        _store_through_shared(state, p.out, warp, c.own_columns)
    sch.decompose_reduction(p.block, ko)
    assert c.intrinsic is not None
    sch.tensorize(i, c.intrinsic)
    sch.unroll(ki)
    if c.stages > 1:
        sch.pipeline(ko, c.stages)
    sch.bind(tile, "blockIdx.x")
    if ragged:
        sch.hoist_condition(tile)
    return p.block


def _store_through_shared(state: State, out: BlockRV, warp: LoopRV, columns: int) -> None:
    """Straight from a fragment, a warp would write short pieces of eight rows."""
    sch, size = state.sch, state.output(out).dtype.bytes
    store = steps.stage_in_shared(state, out)
    sch.reverse_compute_at(store, warp)
    unit = 8 * min(max(size, 2), 4)  # A thread holds pairs, and four threads share a row.
    layout = swizzle(128, unit) if columns * size % 128 == 0 else cyclic(unit)
    sch.set_layout(out, ("write", 0), layout)
    sch.distribute(sch.get_loops(store)[-2])


def _schedule_cores(state: State, operands: Operands, c: TileConfig) -> BlockRV:
    sch, mapping, stagings = state.sch, operands.mapping, operands.stagings
    size = operands.shape.item_bytes
    p = steps.canonical(state, mapping, (c.rows, c.columns, c.depth), stagings, "local", c.splits)
    # A thread takes runs of neighbours along a tile's rows, and every n-th row across them, so
    # that it loads vectors and its warp covers the banks once.
    parts = []
    sides = ((p.i, c.rows, c.own_rows), (p.j, c.columns, c.own_columns))
    for (loop, extent, own), staging in zip(sides, stagings, strict=True):
        run = 1 if staging.along_k else min(own, 4)
        parts.append(sch.split(loop, [None, own // run, extent // own, run]))
    (row, vi, ti, i), (col, vj, tj, j) = parts
    ko, k = sch.split(p.k, [None, c.depth])
    sch.reorder(row, col, vi, vj, ti, tj, *p.outer_k, ko, k, i, j)
    ko = state.fuse([*p.outer_k, ko])
    sch.bind(steps.tile_loop(state, mapping, [*p.outer, row, col], c.group), "blockIdx.x")
    sch.bind(vi, "vthread.y")
    sch.bind(vj, "vthread.x")
    sch.bind(ti, "threadIdx.y")
    sch.bind(tj, "threadIdx.x")
    for operand, staging in enumerate(stagings):
        copy = steps.load_tile(state, [p], operand, "shared", ko)
        if staging.along_k:
            sch.storage_align(copy, 0, axis=-2, factor=32 // size, offset=16 // size)
        sch.distribute(sch.get_loops(copy)[-2])
    sch.reverse_compute_at(p.out, tj, preserve_unit_loops=True)
    accepted(sch.vectorize, sch.get_loops(p.out)[-1])
    sch.decompose_reduction(p.block, ko)
    for loop in (k, i, j):
        sch.unroll(loop)
    if c.stages > 1:
        sch.pipeline(ko, c.stages)
    return p.block
