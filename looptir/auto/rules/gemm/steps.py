"""The steps that GEMM schedules share: padding to tiles, loading tiles, and storing results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from looptir.auto.patterns.contraction import OperandMapping, has_aligned_rows
from looptir.auto.patterns.operator import Operator, blocks_in, estimate
from looptir.auto.rules.fusion import fold_epilogue, fold_prologue
from looptir.auto.rules.gemm.grouped import row_scatter
from looptir.auto.state import State
from looptir.ir import make, visit
from looptir.ir.analysis.gemm import factors_of
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.index_map import IndexMap
from looptir.ir.stmt import Store
from looptir.schedule import BlockRV, LoopRV


@dataclass(frozen=True)
class Staging:
    """How an operand reaches the GEMM."""

    along_k: bool  # whether k is the last dimension of its tiles
    is_stored: bool = False  # whether a kernel of its own lays it out in memory first


@dataclass(frozen=True)
class Canonical:
    """`acc[..., i, j] += a * b` on whole tiles, with a copy of `acc` that is the epilogue."""

    block: BlockRV
    out: BlockRV
    outer: list[LoopRV]
    i: LoopRV
    j: LoopRV
    outer_k: list[LoopRV]
    k: LoopRV
    operands: tuple[Buffer, Buffer]
    helpers: set[int]  # the blocks that stand between the program's inputs and the operands


def canonical(
    state: State,
    mapping: OperandMapping,
    tile: tuple[int, int, int],
    stagings: Sequence[Staging],
    scope: str,
    splits: int = 1,
    lines: int = 1,
) -> Canonical:
    """With `splits`, the sum of the parts is left as a nest of its own, with the epilogue.

    A tile also spans `lines` values of the last outer axis.
    """
    sch, block = state.sch, state.handle(mapping.op.block)
    before = state.uids()
    outer, m, n, outer_k, k = _fuse_axes(state, mapping)
    for factor, free, staging in zip(mapping.contraction.factors, (m, n), stagings, strict=True):
        last = (free, k) if staging.along_k else (k, free)
        _index_by_axes(state, block, factor.position, [*outer, *outer_k], last, staging.is_stored)
    op = state.operator(block)
    if not _is_indexed_by(op, op.element, (m, n)):
        dimensions = (*outer, m, n)
        sch.reindex_cache_write(block, 0, "global", lambda *axes: [axes[d] for d in dimensions])
    multiples = {m: tile[0], n: tile[1], k: tile[2] * splits} | dict.fromkeys(outer[-1:], lines)
    sch.pad_einsum(block, [multiples.get(position, 1) for position in range(len(op.extents))])

    op = state.operator(block)
    values = factors_of(op.block)
    assert values is not None
    a, b = (
        visit.loads(values[factor.position])[0].buffer for factor in mapping.contraction.factors
    )
    helpers = state.uids() - before
    for buffer, staging in zip((a, b), stagings, strict=True):
        if staging.is_stored:
            writer = state.producer(buffer)
            helpers.remove(writer.uid)
            fold_prologue(state, writer, helpers)
    fold_prologue(state, block, helpers, spared=(a, b))  # what the init reads

    axes = list(op.extents)
    loops = state.loops(state.operator(block), [axes[p] for p in (*outer, m, n, *outer_k, k)])
    count = len(outer)
    if splits > 1:
        block = state.adopt(sch.rfactor(sch.split(loops[-1], [splits, None])[0], 0))
        *loops, part, inner = sch.get_loops(block)
        sch.reorder(part, *loops[count:])
        loops, count = [*loops[:count], part, *loops[count:], inner], count + 1
        out = state.adopt(sch.cache_write(block, 0, scope))
    else:
        out = copy_of_results(state, block, mapping.op.output, scope)
        fold_epilogue(state, out)
    i, j, *outer_loops, inner = loops[count:]
    return Canonical(block, out, loops[:count], i, j, outer_loops, inner, (a, b), helpers)


def copy_of_results(state: State, block: BlockRV, output: Buffer, scope: str) -> BlockRV:
    """Sum in `scope`. Where padding or a new layout made a copy to `output`, that one serves."""
    if (written := state.output(block)) is output:
        return state.adopt(state.sch.cache_write(block, 0, scope))
    copy = state.handle(blocks_in(state.readers(written)[-1])[0])
    state.sch.set_scope(block, 0, scope)
    return copy


def _fuse_axes(state: State, mapping: OperandMapping) -> tuple[list[int], int, int, list[int], int]:
    """The positions, among the block's axes, of the outer ones, m, n, the outer k and k."""
    axes, extents = list(mapping.op.extents), mapping.op.extents
    groups = [*zip(mapping.outer), mapping.m, mapping.n, *zip(mapping.outer_k), mapping.k]
    positions = [axes.index(group[0]) for group in groups]
    if mapping.is_fused:
        inputs = {axis: Var(axis.name, axis.dtype) for axis in axes}
        outputs = []
        for first, *rest in groups:
            fused: Expr = inputs[first]
            for axis in rest:
                fused = make.add(make.mul(fused, extents[axis]), inputs[axis])
            outputs.append(fused)
        index_map = IndexMap(tuple(inputs.values()), tuple(outputs))
        state.sch.transform_block_layout(state.handle(mapping.op.block), index_map)
        positions = list(range(len(groups)))
    m, n, *outer_k, k = positions[len(mapping.outer) :]
    return positions[: len(mapping.outer)], m, n, outer_k, k


def _is_indexed_by(op: Operator, access: Expr, last: tuple[int, int]) -> bool:
    """Whether the indices are distinct axes or constants, and end with these two axes."""
    if not isinstance(access, Load):
        return False
    axes = list(op.extents)
    chosen = [index for index in access.indices if not isinstance(index, Const)]
    is_bare = len(set(chosen)) == len(chosen) and set(chosen) <= set(axes)
    return is_bare and access.indices[-2:] == tuple(axes[position] for position in last)


def _index_by_axes(
    state: State,
    block: BlockRV,
    factor: int,
    others: list[int],
    last: tuple[int, int],
    always: bool,
) -> None:
    """Make a factor a load from a buffer of its own, whose last two dimensions make the tiles."""
    op = state.operator(block)
    values, axes = factors_of(op.block), list(op.extents)
    assert values is not None
    value = values[factor]
    sources = [load.buffer for load in visit.loads(*values)]
    is_alone = isinstance(value, Load) and sources.count(value.buffer) == 1
    if is_alone and _is_indexed_by(op, value, last) and not always:
        return
    used = [position for position in others if axes[position] in op.axes_of(value)]
    state.adopt(state.sch.cache_factor(block, factor, [*used, *last]))


def load_tile(
    state: State,
    gemms: Sequence[Canonical],
    operand: int,
    scope: str,
    loop: LoopRV,
    keeps_loops: bool = False,
) -> BlockRV:
    """Copy an operand's tile in each iteration of `loop`, straight from the program's inputs."""
    first = gemms[0]
    copy = state.cache_read([each.block for each in gemms], first.operands[operand], scope)
    state.sch.compute_at(copy, loop, preserve_unit_loops=keeps_loops)
    fold_prologue(state, copy, first.helpers)
    return copy


def tile_loop(
    state: State,
    mapping: OperandMapping,
    loops: Sequence[LoopRV],
    group: int,
    swapped: bool = False,
    is_ragged: bool = False,
) -> LoopRV:
    """Fuse the outer loops, and those over rows and columns of tiles, in an order that suits L2."""
    sch, (*outer, row, column) = state.sch, loops
    if is_ragged:  # Neighbouring tiles of rows mostly share their right operand.
        return sch.rasterize(sch.fuse(*outer, row), column, group)
    sides = (mapping.n, mapping.m) if swapped else (mapping.m, mapping.n)
    fused_rows, fused_columns = (len(axes) > 1 for axes in sides)
    batches = [axis for axis in mapping.outer if mapping.op.extents[axis] != 1]
    is_symbolic = not mapping.op.is_constant((*mapping.m, *mapping.n))
    if len(batches) > 1 and is_symbolic and mapping.op.is_constant(batches):
        # Digits of a quotient by a symbolic number of tiles would have no known bounds.
        tiles = sch.rasterize(row, column, group)
        sch.reorder(tiles, *outer)
        return sch.fuse(tiles, *outer)
    if mapping.op.size(mapping.outer) == 1 or fused_rows == fused_columns:
        return state.fuse([*outer, sch.rasterize(row, column, group)])
    # The digits of a fused side are only provably distinct if it is a whole raster coordinate.
    if fused_columns:
        return sch.rasterize(sch.fuse(*outer, row), column, group)
    sch.reorder(row, *outer, column)
    return sch.rasterize(row, sch.fuse(*outer, column), group)


def _final_store(state: State, out: BlockRV) -> Store:
    store = state.node(out).body
    assert isinstance(store, Store)
    return store


def _tile_axes(state: State, out: BlockRV) -> tuple[Var, Var]:
    rows, columns = state.node(out).axes[-2:]
    return rows.var, columns.var


def can_go_through_shared(state: State, out: BlockRV) -> bool:
    """Whether rows of the tile are aligned runs of an output that the epilogue does not read."""
    store, (_, columns) = _final_store(state, out), _tile_axes(state, out)
    return row_scatter(state, store.buffer) is not None or (
        bool(store.indices)
        and columns in visit.variables(store.indices[-1])
        and store.buffer not in visit.buffers_read(store)
        and has_aligned_rows(store.buffer, state.assumes_aligned)
    )


def whole_run_bytes(state: State, out: BlockRV) -> int:
    """Where a reshape cuts the tile's rows, the length of the pieces; 0 if nothing does."""
    store = _final_store(state, out)
    if store.indices[-1] is _tile_axes(state, out)[1]:
        return 0
    return estimate(store.buffer.shape[-1]) * store.buffer.dtype.bytes


def stage_in_shared(state: State, out: BlockRV) -> BlockRV:
    """Make `out` store the tile to shared memory as it lies. Returns the copy from there."""
    if scatter := row_scatter(state, state.output(out)):
        state.sch.set_scope(out, 0, "shared")
        return state.handle(scatter)
    if _final_store(state, out).indices[-2:] == _tile_axes(state, out):
        return state.sch.cache_write(out, 0, "shared")
    return state.sch.reindex_cache_write(out, 0, "shared", lambda *axes: axes)


def persistent_count(state: State, tiles: LoopRV, most: int) -> int:
    count = state.sch.get(tiles).extent
    return min(most, estimate(count)) if isinstance(count, Const) else most
