"""A chain on the CPU. Vectors run along the rows, so no reduction crosses their lanes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.operator import estimate, power_of_two_above
from looptir.auto.rules.chain.fuse import Fused, Tiling, fuse, load_operand, own_loops
from looptir.auto.rules.cpu import run_in_parallel
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import Option, State, accepted
from looptir.schedule import BlockRV, LoopRV
from looptir.target.host_compiler import vector_bytes

_STRIP = 4  # keys or columns of a register tile
_ROWS, _KEYS = 64, 64
_TASKS = 8  # With fewer tiles of rows, threads share the keys too.
_SHORTEST_PART = 2048  # keys


def chain_options(state: State, chain: Chain) -> Iterator[Option]:
    if not chain.gemm_sinks and not chain.has_exponential:
        return
    folds = chain.can_fold_group
    rows = min(_ROWS, power_of_two_above(chain.size(chain.row, *chain.group * folds)))
    tasks = chain.size(*chain.batch, *chain.group, chain.row) // rows or 1
    parts = (
        1
        if chain.outer_keys
        else max(min(_TASKS // tasks, chain.size(chain.key) // _SHORTEST_PART), 1)
    )
    longest = max(power_of_two_above(chain.size(chain.key)), _STRIP)
    why = "the scores of a tile stay in L1, and vectors run along the rows"
    for rank, keys in enumerate(dict.fromkeys(min(n, longest) for n in (_KEYS, 2 * _KEYS))):
        stagings = {each.resident: Staging(along_k=False) for each in chain.scores}
        tiling = Tiling((rows,), keys, 1, _STRIP, folds_group=folds, parts=parts, stagings=stagings)
        apply = partial(_schedule, chain=chain, tiling=tiling)
        text = f"fused, {rows} rows by {keys} keys at a time" + f", in {parts} parts" * (parts > 1)
        yield Option("chain", text, why, apply, 1 + rank / 50, tier="CPU", levels=(512, 256))


def _schedule(state: State, chain: Chain, tiling: Tiling) -> BlockRV:
    sch, f = state.sch, fuse(state, chain, tiling)
    assert f.step is not None
    tile, count = f.rows[-1], len(f.batch) + bool(f.part)
    for block in f.private:
        sch.set_scope(block, 0, "local")
        rank = len(state.output(block).shape)
        if rank > count + 1:  # The rows become its last dimension.
            sch.transform_layout(block, ("write", 0), lambda *x: (*x[:-2], x[-1], x[-2]))
    for operands, loop in ((f.resident, tile), (f.streamed, f.step)):
        for operand, gemms in operands.items():
            load_operand(state, f, gemms, operand, "local", loop)
    for block in (*(each.block for each in f.scores), *(sink.block for sink in f.sinks)):
        _register_tiles(state, f, block)
    for block in (*f.inits, *f.stages, *f.reductions):
        row, *others = own_loops(state, f, block)
        sch.reorder(*others, row)
        sch.vectorize(row)
    tiles: list[LoopRV] = [*filter(None, [f.part]), *f.batch, tile]
    if chain.may_skip_keys and chain.size(chain.key) > tiling.keys:
        accepted(sch.narrow, f.step)
    run_in_parallel(state, tiles, chain.op.size(chain.op.extents))
    return f.scores[0].block


def _register_tiles(state: State, fused: Fused, gemm: BlockRV) -> None:
    sch = state.sch
    row, column, depth = own_loops(state, fused, gemm)
    strip, column = sch.split(column, [None, _STRIP])
    # AVX-512 has 32 registers, and narrower x86 has 16. The accumulator takes half.
    most = (4 if vector_bytes() == 64 else 2) * vector_bytes() // state.output(gemm).dtype.bytes
    band, row = sch.split(row, [None, min(most, estimate(sch.get(row).extent))])
    sch.reorder(band, strip, depth, column, row)
    if state.node(gemm).init is None:
        # Each tile is summed from zero, so the error of a long sum stays that of a short one.
        sch.blockize(depth)
        tile = state.adopt(sch.rfactor(sch.split(depth, [1, None])[0], 0))
        sch.set_scope(tile, 0, "local")
        out, depth = gemm, sch.get_loops(tile)[-3]
    else:
        tile, out = gemm, sch.cache_write(gemm, 0, "local")
        sch.reverse_compute_at(out, strip, preserve_unit_loops=True)
    for block in (sch.decompose_reduction(tile, depth), tile, out):
        column, row = sch.get_loops(block)[-2:]
        sch.unroll(column)
        sch.vectorize(row)
