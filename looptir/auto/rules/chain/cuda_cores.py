"""A chain on CUDA cores, for the types that no tensor core takes.

Threads form a square, and each keeps its part of a tile in registers. What a reduction reads goes
through shared memory, where a thread takes a row.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from looptir.auto.diagnostics.tensor_cores import chain_obstacles
from looptir.auto.patterns.chain import WIDEST, Chain, Scores
from looptir.auto.patterns.operator import ceil_div, estimate
from looptir.auto.rules.chain.fuse import Fused, Tiling, fuse, load_operand, own_loops
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import Option, State, accepted
from looptir.ir import visit
from looptir.ir.expr import Buffer
from looptir.schedule import BlockRV, LoopRV

_SIDE = 16  # threads
_TILES = ((64, 64), (64, 32), (32, 32), (16, 32), (16, 16))  # rows and keys
_CHUNK = 32  # of a depth that is too long to stay in shared memory
_ACCUMULATOR_BYTES = 384  # in a thread
_SHORTEST_PART = 512  # keys
_MOST_PARTS = 64


def cuda_core_chain_options(state: State, chain: Chain) -> Iterator[Option]:
    # The GEMMs' own tiles are faster, unless the scores cost more than they do.
    is_long = chain.gemm_sinks and chain.size(chain.key) >= 8 * (chain.depth + chain.width)
    if not chain_obstacles(state, chain) or not (chain.has_exponential or is_long):
        return
    folds, size = chain.can_fold_group, chain.op.output.dtype.bytes
    count = chain.size(chain.row, *chain.group * folds)
    batch = chain.size(*chain.batch, *chain.group * (not folds))
    why = "no tensor core takes these types, and a tile of scores never leaves the SM"
    usable = [
        (rows, keys)
        for rows, keys in _TILES
        if rows == _SIDE or rows < 2 * count
        if rows * chain.width * size <= _ACCUMULATOR_BYTES * _SIDE**2
        if _shared_bytes(chain, rows, keys) <= state.limits.shared_per_block
    ]
    # With two thread blocks on an SM, one computes while the other loads.
    usable.sort(key=lambda tile: 2 * _shared_bytes(chain, *tile) > state.limits.shared_per_sm)
    for rank, (rows, keys) in enumerate(usable):
        idle = state.limits.sm_count // (batch * ceil_div(count, rows))
        parts = max(min(idle, chain.size(chain.key) // _SHORTEST_PART, _MOST_PARTS), 1)
        parts = 1 if chain.outer_keys else parts
        depth = _CHUNK if any(map(_is_deep, chain.scores)) else 4
        stagings = dict.fromkeys(
            (x for s in chain.scores for x in (s.resident, s.streamed)), Staging(True)
        )
        stagings |= {x.streamed: Staging(False) for x in chain.sinks if x.streamed}
        tiling = Tiling(
            (rows,), keys, depth, _SIDE, folds_group=folds, parts=parts, stagings=stagings
        )
        text = f"fused on CUDA cores, {rows} rows by {keys} keys" + f", in {parts} parts" * (
            parts > 1
        )
        apply = partial(_schedule, chain=chain, tiling=tiling)
        yield Option(
            text, text, why, apply, 1 + rank / 10, rule="chain on CUDA cores", levels=(4096, 256)
        )


def _is_deep(scores: Scores) -> bool:
    return estimate(scores.depth) > WIDEST


def _shared_bytes(chain: Chain, rows: int, keys: int) -> int:
    depth = sum(_CHUNK if _is_deep(each) else estimate(each.depth) for each in chain.scores)
    operands = (rows + keys) * (depth + 8) + keys * (chain.width + _SIDE)
    scores = len(chain.sinks) * rows * (keys + 1) + 8 * rows
    return (
        operands * max(x.dtype.bytes for x in chain.operands) + scores * chain.op.output.dtype.bytes
    )


def _schedule(state: State, chain: Chain, tiling: Tiling) -> BlockRV:
    sch, f = state.sch, fuse(state, chain, tiling)
    assert f.step is not None
    loops = {each.block: own_loops(state, f, each.block) for each in f.scores}
    chunks = {}
    for each, (block, (row, key, depth)) in zip(chain.scores, loops.items(), strict=True):
        if _is_deep(each):
            chunks[block], loops[block][-1] = sch.split(depth, [None, _CHUNK])
            sch.reorder(chunks[block], row, key)
    for operands, loop in ((f.resident, f.rows[-1]), (f.streamed, f.step)):
        for operand, gemms in operands.items():
            _load(state, f, gemms, operand, chunks.get(gemms[0], loop))
    for block, own in loops.items():
        init = sch.decompose_reduction(block, chunks.get(block, own[0]))
        _tiled(state, *sch.get_loops(init)[-2:])
        _tiled(state, *own)
    for sink in f.sinks:
        _tiled(state, *own_loops(state, f, sink.block))
    for block in (*f.inits, *f.stages, *f.reductions, *f.finals):
        own = own_loops(state, f, block)
        if len(own) == 2 and block not in f.reductions:
            _tiled(state, *own)
        else:
            sch.bind(sch.split(own[0], [None, _SIDE**2])[1], "threadIdx.x")
    _set_scopes(state, f)
    if chain.may_skip_keys and chain.size(chain.key) > tiling.keys:
        accepted(sch.narrow, f.step)
    sch.bind(state.fuse([*filter(None, [f.part]), *f.batch, *f.rows]), "blockIdx.x")
    return f.scores[0].block


def _load(state: State, fused: Fused, gemms: list[BlockRV], operand: Buffer, loop: LoopRV) -> None:
    copy = load_operand(state, fused, gemms, operand, "shared", loop)
    size = operand.dtype.bytes
    state.sch.storage_align(copy, 0, axis=-2, factor=max(32 // size, 2), offset=max(16 // size, 1))
    state.sch.distribute(state.sch.get_loops(copy)[-2])


def _tiled(state: State, rows: LoopRV, columns: LoopRV, depth: LoopRV | None = None) -> None:
    """A thread takes every 16th row and column."""
    sch = state.sch
    (i, down), (j, across) = (sch.split(loop, [None, _SIDE]) for loop in (rows, columns))
    terms = sch.split(depth, [None, 4]) if depth else []
    sch.reorder(down, across, *terms, i, j)
    sch.bind(sch.fuse(down, across), "threadIdx.x")
    for loop in (*terms[1:], i, j):
        sch.unroll(loop)


def _set_scopes(state: State, fused: Fused) -> None:
    reducers = (*fused.reductions, *(sink.block for sink in fused.sinks))
    passed = {
        x
        for block in reducers
        for x in visit.buffers_read(state.node(block))
        if x is not state.output(block)
    }
    for block in fused.private:
        buffer = state.output(block)
        is_tile = len(buffer.shape) > len(fused.batch) + 1 + bool(fused.part)
        state.sch.set_scope(block, 0, "local" if is_tile and buffer not in passed else "shared")
        if is_tile and buffer in passed:
            state.sch.storage_align(block, 0, axis=-2, factor=2, offset=1)
