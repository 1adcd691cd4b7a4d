"""Rows too long for registers, whose sums depend on a maximum or a mean: one pass finds them all.

A thread block holds a tile of the row in registers, and takes each reduction over that. With many
rows it then goes on to the next tile, by `rolling_update`. With few, each tile has a thread block,
by `split_k_update`, and a later kernel merges them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from looptir.auto.patterns.operator import ASSUMED_SIZE, Operator, blocks_in, ceil_div
from looptir.auto.rules.fusion import Member, is_private
from looptir.auto.rules.reduction import rows
from looptir.auto.state import Option, State, accepted
from looptir.ir import visit
from looptir.ir.expr import Buffer
from looptir.ir.stmt import AxisKind, Stmt
from looptir.schedule import BlockRV, LoopRV

_THREADS = 256
_ELEMENTS = 32  # that a thread holds. With more, too few thread blocks fit to hide the barriers.
_MOST_TILES = 64  # of a row of known length. Their sums are added one by one, which rounds.
_BLOCKS_PER_SM = 2
# By what factor a term may pass 1 before its sum is repaired. Each repair then shrinks what came
# before, so roundings do not add up along a rising row.
_HEADROOM = 2


def one_pass_options(state: State, op: Operator, group: Sequence[Member]) -> Iterator[Option]:
    length, is_known = op.size(op.reduced), op.is_constant(op.reduced)
    is_long = length > rows.LONGEST_IN_REGISTERS if is_known else length >= ASSUMED_SIZE // 4
    if not is_long or len(op.reduced) != 1 or not _followers(op, group):
        return
    lanes, count = rows.term_lanes(op), op.size(op.spatial)
    enough = state.limits.sm_count * _BLOCKS_PER_SM
    vectors = max(_ELEMENTS // lanes, 2) if is_known else 4  # Short rows must not idle much.
    best = 2 * _THREADS if is_known else min(max(ASSUMED_SIZE // (4 * lanes), 128), _THREADS)
    is_few = count < enough if is_known else count <= rows.FEW_ROWS
    is_many = is_known and length > _MOST_TILES * best * vectors * lanes

    rolling = []
    why = "a tile stays in registers for all its reductions, so they read the row once"
    for threads in (best, best // 2, best * 2):
        apply = partial(_rolling, op=op, group=group, shape=(vectors, threads, lanes))
        text = f"{threads} threads take each row in one pass, {vectors * lanes} elements at a time"
        rolling.append(("rows in one pass", text, why, apply))

    parts, share = [], vectors * lanes
    why = "there are too few rows to fill the GPU, or too many tiles to add one by one"
    while is_known and share > 2 * lanes and count * ceil_div(length, share * _THREADS) < enough:
        share //= 2
    for each in (share, share * 2):
        apply = partial(_in_parts, op=op, group=group, shape=(each // lanes, _THREADS, lanes))
        text = f"each row in one pass, in parts of {each * _THREADS}"
        parts.append(("parts in one pass", text, why, apply))

    for rank, fields in enumerate([*parts, *rolling] if is_few or is_many else [*rolling, *parts]):
        yield Option(*fields, cost=1 + rank / 50)


def _followers(op: Operator, group: Sequence[Member]) -> list[Operator]:
    """The later reductions along the same rows, if any of them waits for `op`."""
    place = next(n for n, member in enumerate(group) if member.op is op)
    late, found, waits = {op.output}, [], False
    for other in (member.op for member in group[place + 1 :]):
        is_late = any(load.buffer in late for load in other.loads)
        late.update([other.output] * is_late)
        if [other.extents[x] for x in other.reduced] == [op.extents[op.reduced[0]]]:
            found.append(other)
            waits |= is_late
    return found if waits and not any(x.further for x in (op, *found)) else []


def _prepared(state: State, op: Operator, group: Sequence[Member], tile: int) -> list[LoopRV]:
    """The loops over rows, and then that over tiles. No row of values is stored on the way."""
    wide = (member.op for member in group if member.op.is_map and member.columns)
    for stage in [stage for stage in wide if is_private(state, stage.output, group)]:
        if accepted(state.sch.compute_inline, state.handle(stage.block)):
            state.fused += (stage.name,)
    *outer, terms = state.loops(state.operator(op.block), [*op.spatial, *op.reduced])
    return [*outer, state.sch.split(terms, [None, tile])[0]]


def _in_parts(
    state: State, op: Operator, group: Sequence[Member], shape: tuple[int, int, int]
) -> BlockRV:
    sch, (vectors, threads, lanes) = state.sch, shape
    *outer, part = _prepared(state, op, group, vectors * threads * lanes)
    first = state.adopt(sch.rfactor(part, len(op.output.shape)))
    grid = sch.get_loops(first)[: len(outer) + 1]
    for other in _followers(op, group):
        state.adopt(sch.split_k_update(state.handle(other.block), grid[-1]))
    shares, moves = _in_registers(state, first, grid[-1], shape)
    _keep_in_registers(state, state.nest_of(first))
    rows.vectorize_and_bind(state, grid, threads, shares, moves)
    return first


def _rolling(
    state: State, op: Operator, group: Sequence[Member], shape: tuple[int, int, int]
) -> BlockRV:
    sch, first, (vectors, threads, lanes) = state.sch, state.handle(op.block), shape
    step = _prepared(state, op, group, vectors * threads * lanes)[-1]
    count, followers = len(op.spatial), _followers(op, group)
    if not count:
        state.unit_loop(first)
    sch.decompose_reduction(first, step)
    finals = [sch.rolling_update(state.handle(x.block), step, _HEADROOM) for x in followers]
    shares, moves = _in_registers(state, first, step, shape)

    # What is left of the group joins the same rows, and streams their columns.
    present, tops, rest = state.uids(), [], []
    final_of = {x.block.uid: state.adopt(y) for x, y in zip(followers, finals, strict=True)}
    for member in (member for member in group if member.op.block.uid in present):
        block = final_of.get(member.op.block.uid) or state.handle(member.op.block)
        if member.op is op or member.op in followers:
            loops = sch.get_loops(block)
        else:
            member = Member(state.operator(block), member.rows)
            loops = state.loops(member.op, [*member.rows, *member.columns])
            rest.append((member, loops[count:]))
        tops.append(
            loops[max(count - 1, 0)] if count or member.op is op else state.unit_loop(block)
        )
    sch.merge(*tops)
    nest = state.nest_of(first)
    more = rows.stream(state, rest, visit.buffers_written(nest), threads, lanes)
    wide = [member.op.output for member, columns in rest if columns and member.op.is_map]
    _keep_in_registers(state, state.nest_of(first), wide)
    outer = sch.get_loops(first)[: max(count, 1)]
    rows.vectorize_and_bind(state, outer, threads, shares + more[0], moves + more[1])
    return first


def _in_registers(
    state: State, first: BlockRV, loop: LoopRV, shape: tuple[int, int, int]
) -> tuple[list[LoopRV], list[LoopRV]]:
    """Each thread loads its share of the tile once. Returns the loops for threads and vectors."""
    sch, (_, threads, lanes) = state.sch, shape
    depth = [each.var for each in sch.get_loops(first)].index(loop.var) + 1
    blocks = [state.handle(block) for block in blocks_in(sch.get(loop))]
    wide = [block for block in blocks if _tile_loops(state, block, depth)]
    for block in [block for block in wide if not _reduces(state, block)]:
        sch.compute_inline(block)
        wide.remove(block)
    own = visit.buffers_written(state.nest_of(first))
    copies = []
    for buffer in _along_terms(state, first):
        readers = [x for x in wide if buffer in visit.buffers_read(state.node(x))]
        if buffer not in own:
            copies.append(state.cache_read(readers, buffer, "local"))
            sch.compute_at(copies[-1], loop)
    shares, moves = [], []
    for block in (*copies, *wide):
        columns = state.fuse(_tile_loops(state, block, depth))
        vector, thread, lane = sch.split(columns, [None, threads, lanes])
        shares.append(thread)
        sch.unroll(vector)
        if block in copies:
            moves.append(lane)
        else:
            sch.unroll(lane)
    return shares, moves


def _tile_loops(state: State, block: BlockRV, depth: int) -> list[LoopRV]:
    return [x for x in state.sch.get_loops(block)[depth:] if state.sch.get(x).extent != 1]


def _reduces(state: State, block: BlockRV) -> bool:
    return any(axis.kind is AxisKind.REDUCE for axis in state.node(block).axes)


def _along_terms(state: State, block: BlockRV) -> list[Buffer]:
    """The buffers of which it reads one element for each term, the next in memory."""
    node = state.node(block)
    steps = {axis.var for axis in node.axes if axis.kind is AxisKind.REDUCE}
    loads = list(dict.fromkeys(visit.mentions_in(node.body)))
    buffers = [load.buffer for load in loads]
    plain = (x for x in loads if not visit.loads(*x.indices))
    along = (x.buffer for x in plain if visit.variables(*x.indices[-1:]) & steps)
    return [buffer for buffer in along if buffers.count(buffer) == 1]


def _keep_in_registers(state: State, nest: Stmt, spared: Sequence[Buffer] = ()) -> None:
    """Every thread has its own copy of a row's values that no other kernel needs."""
    for block in blocks_in(nest):
        for index, buffer in enumerate(visit.block_writes(block)):
            users = (*state.readers(buffer), *state.writers(buffer))
            is_free = buffer.scope == "global" and not state.is_parameter(buffer)
            if is_free and buffer not in spared and users and all(x is users[0] for x in users):
                state.sch.set_scope(state.handle(block), index, "local")
