"""Reductions that threads share, with the operators around them: sums, softmax and norms."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from looptir.auto.patterns.operator import (
    ASSUMED_SIZE,
    VECTOR_BYTES,
    Operator,
    ceil_div,
    power_of_two_above,
)
from looptir.auto.rules.fusion import Member, gather, is_private, merge_rows
from looptir.auto.state import Option, State
from looptir.ir.analysis.reducers import Reducer, block_reducers
from looptir.ir.expr import Binary, Buffer, Expr, Var
from looptir.ir.stmt import NOTHING
from looptir.ir.visit import block_writes, buffers_read
from looptir.ir.visit import loads as loads_in
from looptir.schedule import BlockRV, LoopRV

_BLOCK_THREADS = 128  # Short rows share a thread block, up to this many threads.
_IN_ONE_THREAD = 32  # elements of a row
LONGEST_IN_REGISTERS = 32768
_LOADS_IN_FLIGHT = 4
_LONGER_MEMBER = 4
_MANY_ROWS = 1 << 16
FEW_ROWS = 16  # With these, a symbolic length is taken to be long. A short one pays in launches.
_LONGEST_ON_ONE_CORE = 1 << 18


def reducers_of(op: Operator) -> tuple[Reducer, ...]:
    """None, unless threads can share its terms."""
    found = block_reducers(op.block) if op.reduced else ()
    return found if isinstance(found, tuple) else ()


def reorders(op: Operator) -> bool:
    """Whether its reduce loops may change places."""
    return all(reducer.reorders for reducer in reducers_of(op))


def needs_runs(op: Operator) -> bool:
    """Whether threads must join their results whenever each has taken a run of terms."""
    return any(not x.combiner.commutes and not x.combiner.choice for x in reducers_of(op))


def row_group(state: State, op: Operator) -> list[Member]:
    """Elementwise operators, and reductions with one result a row."""
    # A row gets threads for this operator's terms. Those that add up a few parts of a long row
    # would be far too few to go over that row again.
    longest = _LONGER_MEMBER * op.size(op.reduced)
    if state.target.limits is None:
        longest = max(longest, _LONGEST_ON_ONE_CORE)

    def admits(member: Member) -> bool:
        own = member.op
        if own.size(member.columns) > longest:
            return False
        return own.is_map or (member.columns == own.reduced and bool(reducers_of(own)))

    return gather(state, op, admits)


def row_options(op: Operator, group: Sequence[Member]) -> Iterator[Option]:
    """For terms that are neighbours in memory."""
    length, lanes = op.size(op.reduced), term_lanes(op)
    if not op.is_constant(op.reduced) and op.size(op.spatial) <= FEW_ROWS:
        length = max(length, ASSUMED_SIZE)  # It may count the parts of a long row.
    wide = [member for member in group if member.columns]
    shapes = {tuple(m.op.extents[axis] for axis in m.columns) for m in wide}
    is_uniform = len(shapes) == 1 and op.is_constant(op.reduced)
    if len(wide) > 1 and is_uniform and length <= LONGEST_IN_REGISTERS:
        why = "a row fits in its threads' registers, so it is read once and written once"
        for rank, threads in enumerate(_thread_counts(length, lanes, _IN_ONE_THREAD)):
            apply = partial(_in_registers, group=group, threads=threads, lanes=lanes)
            text = f"{threads} threads hold each row in registers"
            yield Option("rows in registers", text, why, apply, 1 + rank / 50)
    why = "the terms of a result are neighbours, so its threads read them together"
    counts = list(enumerate(_thread_counts(length, lanes, lanes * _LOADS_IN_FLIGHT)))
    few = max(power_of_two_above(ceil_div(length, lanes * _LOADS_IN_FLIGHT)), 2)
    if len(wide) == 1 and is_uniform and few < counts[0][1] and op.size(op.spatial) >= _MANY_ROWS:
        counts.insert(0, (0, few))  # With a load for each thread, thread blocks start too slowly.
    for rank, threads in enumerate(dict.fromkeys(min(count, 256 << n) for n, count in counts)):
        apply = partial(_streamed, group=group, threads=threads, lanes=lanes)
        fused = ", for all its stages" * (len(group) > 1)
        text = f"{threads} threads stream each row{fused}"
        family = f"streamed rows{fused}"
        yield Option(family, text, why, apply, 1 + rank / 50 + (len(wide) > 1) / 4)


def term_lanes(op: Operator) -> int:
    load = op.heaviest_load
    if load is None or op.reduced[-1] not in op.fastest_axes(load):
        return 1
    lanes = VECTOR_BYTES // load.dtype.bytes
    if op.is_constant(op.reduced[-1:]):
        while op.size(op.reduced[-1:]) % lanes:
            lanes //= 2
    return lanes


def _thread_counts(length: int, lanes: int, share: int) -> list[int]:
    """For one row: a warp if it has a vector for each thread, and more as the shares fill."""
    enough = power_of_two_above(ceil_div(length, lanes))
    best = min(max(power_of_two_above(ceil_div(length, share)), min(enough, 32)), 1024)
    others = (count for count in (best * 2, best // 2, best * 4) if 32 <= count <= 1024)
    return [best, *(count for count in others if count <= enough)]


def row_bindings(
    state: State, rows: list[LoopRV], threads: int, least: int = _BLOCK_THREADS
) -> list[tuple[LoopRV, str]]:
    row = state.fuse(rows)
    if threads >= least:
        return [(row, "blockIdx.x")]
    grid, row = state.sch.split(row, [None, least // threads])
    return [(row, "threadIdx.y"), (grid, "blockIdx.x")]


def vectorize_and_bind(
    state: State, rows: list[LoopRV], threads: int, shares: list[LoopRV], vectors: list[LoopRV]
) -> None:
    """These steps come last, since every later step would prove them legal again."""
    bindings = [*((loop, "threadIdx.x") for loop in shares), *row_bindings(state, rows, threads)]
    for loop in vectors:
        state.sch.vectorize(loop)
    for loop, axis in bindings:
        state.sch.bind(loop, axis)


def keep_results_in_registers(state: State, group: Sequence[Member], whole_rows: bool) -> None:
    """Every thread of a row has its reductions' results; with `whole_rows`, its columns too."""
    outputs = {x.buffer: member for member in group for x in member.op.elements}
    for buffer, member in outputs.items():
        is_scalar = all(column in member.op.reduced for column in member.columns)
        fits = is_scalar or (whole_rows and _stays_with_thread(buffer, group))
        if fits and is_private(state, buffer, group):
            block = state.handle(member.op.block)
            state.sch.set_scope(block, block_writes(state.node(block)).index(buffer), "local")


def _stays_with_thread(buffer: Buffer, group: Sequence[Member]) -> bool:
    """Whether each access is to the member's own row and column."""
    return all(
        [index for index in access.indices if index not in member.rows] == list(member.columns)
        and access.indices[-1:] == member.columns[-1:]
        for member in group
        for access in member.accesses
        if access.buffer is buffer
    )


def _in_registers(state: State, group: Sequence[Member], threads: int, lanes: int) -> BlockRV:
    sch, handles = state.sch, [state.handle(member.op.block) for member in group]
    written = {x.buffer for member in group for x in member.op.elements}
    keep_results_in_registers(state, group, whole_rows=True)
    rows, columns = merge_rows(state, group)

    # Only a single store to memory becomes a vector, so inputs come through a copy.
    outputs = map(state.output, handles)
    stores = [m.op.is_map and b.scope != "local" for m, b in zip(group, outputs, strict=True)]
    spread = [(loops, store) for loops, store in zip(columns, stores, strict=True) if loops]
    early = (m for m, store in zip(group, stores, strict=True) if m.columns and not store)
    for buffer in dict.fromkeys(load.buffer for m in early for load in m.op.loads):
        if buffer not in written and _stays_with_thread(buffer, group):
            readers = [h for m, h in zip(group, handles, strict=True) if _reads(m, buffer)]
            copy = state.cache_read(readers, buffer, "local")
            sch.compute_at(copy, rows[-1])
            spread.append((sch.get_loops(copy)[len(rows) :], True))

    # With one split for all blocks, a thread only ever reads the columns that it loaded.
    shares, vectors = [], []
    for loops, moves in spread:
        step, thread, lane = sch.split(state.fuse(loops), [None, threads, lanes])
        shares.append(thread)
        sch.unroll(step)
        if moves:
            vectors.append(lane)
        else:
            sch.unroll(lane)
    vectorize_and_bind(state, rows, threads, shares, vectors)
    return handles[0]


def _reads(member: Member, buffer: Buffer) -> bool:
    return any(load.buffer is buffer for load in member.op.loads)


def _streamed(state: State, group: Sequence[Member], threads: int, lanes: int) -> BlockRV:
    keep_results_in_registers(state, group, whole_rows=False)
    rows, columns = merge_rows(state, group)
    written = {x.buffer for member in group for x in member.op.elements}
    pairs = zip(group, columns, strict=True)
    vectorize_and_bind(state, rows, threads, *stream(state, pairs, written, threads, lanes))
    return state.handle(group[0].op.block)


def stream(
    state: State,
    members: Iterable[tuple[Member, list[LoopRV]]],
    written: Collection[Buffer],
    threads: int,
    lanes: int,
) -> tuple[list[LoopRV], list[LoopRV]]:
    """Share out each member's columns. Returns the loops for threads, and those for vectors."""
    sch, shares, vectors = state.sch, [], []
    for member, loops in members:
        if not loops:
            continue
        op = member.op
        inner = op.size(member.columns[-1:])
        is_short = inner < threads * lanes and op.is_constant(member.columns)
        outer, last = ([], state.fuse(loops)) if is_short else (loops[:-1], loops[-1])
        length = op.size(member.columns) if is_short else inner
        loads = min(_LOADS_IN_FLIGHT, ceil_div(length, threads * lanes))
        if needs_runs(op):
            _, thread, load, lane = sch.split(last, [None, threads, loads, lanes])
            vector = load
        else:
            batch, load, thread, lane = sch.split(last, [None, loads, threads, lanes])
            vector = load if reorders(op) else thread
            if vector is load:
                sch.reorder(thread, *outer, batch, load)
        shares.append(thread)
        if op.is_map:
            vectors.append(lane)
        else:
            if lanes > 1:
                inputs = [x for x in vector_inputs(op, member.columns[-1]) if x not in written]
                load_vectors(state, state.handle(op.block), inputs, vector)
            sch.unroll(lane)
        sch.unroll(load)
    return shares, vectors


def vector_inputs(op: Operator, axis: Var) -> list[Buffer]:
    """The buffers of which it reads one element, which moves along a row with `axis`."""
    buffers = [*(load.buffer for load in op.loads), *buffers_read(op.block.init or NOTHING)]
    plain = (load for load in op.loads if not loads_in(*load.indices))
    along = (load.buffer for load in plain if load.indices and _ends_in(op, load.indices[-1], axis))
    return [buffer for buffer in along if buffers.count(buffer) == 1]


def _ends_in(op: Operator, index: Expr, axis: Var) -> bool:
    """Whether the index is the axis, or goes through chunks that are as long as the axis."""
    match index:
        case Binary("+", Binary("*", chunk, size), last) if chunk in op.spatial:
            return last is axis and size == op.extents[axis]
    return index is axis


def load_vectors(state: State, block: BlockRV, buffers: Sequence[Buffer], loop: LoopRV) -> None:
    """A reduction cannot be vectorized, but a copy of its terms to registers can."""
    for buffer in buffers:
        copy = state.cache_read([block], buffer, "local")
        state.sch.compute_at(copy, loop, preserve_unit_loops=True)
        state.sch.vectorize(state.sch.get_loops(copy)[-1])
