"""Which neighbours share a kernel: operators over the same rows, epilogues and prologues."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

from looptir.auto.patterns.contraction import Contraction, read_contraction
from looptir.auto.patterns.operator import Operator
from looptir.auto.state import State, accepted
from looptir.ir import visit
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.stmt import Stmt
from looptir.schedule import BlockRV, LoopRV

_MOST_MEMBERS = 16


@dataclass(frozen=True)
class Member:
    op: Operator
    rows: tuple[Var, ...]  # its axes for the group's rows, in the group's order

    @property
    def columns(self) -> tuple[Var, ...]:
        others = (*self.op.spatial, *self.op.reduced)
        return tuple(axis for axis in others if axis not in self.rows)

    @property
    def accesses(self) -> tuple[Load, ...]:
        return (*self.op.elements, *self.op.loads)

    def places(self, access: Load) -> tuple[int, ...] | None:
        """The dimension that each row axis indexes, if each is a bare index."""
        if all(row in access.indices for row in self.rows):
            return tuple(access.indices.index(row) for row in self.rows)
        return None


def gather(state: State, anchor: Operator, admits: Callable[[Member], bool]) -> list[Member]:
    """The operators around `anchor`, in order, that touch its rows one at a time."""
    members = [Member(anchor, anchor.spatial)]
    nests = state.nests()
    place = next(n for n, nest in enumerate(nests) if nest is state.nest_of(anchor.block))
    later = _grow(state, members, nests[place + 1 :], admits)
    earlier = _grow(state, [*members, *later], nests[:place][::-1], admits)
    return [*earlier[::-1], *members, *later]


def _grow(
    state: State, members: list[Member], nests: Iterable[Stmt], admits: Callable[[Member], bool]
) -> list[Member]:
    added: list[Member] = []
    passed: list[Stmt] = []
    for nest in nests:
        group = [*members, *added]
        op = state.open_operator(nest)
        member = _as_member(op, group) if op and not read_contraction(op) else None
        if member and admits(member) and not any(_depend(nest, other) for other in passed):
            added.append(member)
        elif any(_depend(nest, each.op.block) for each in group):
            break
        else:
            passed.append(nest)
        if len(group) >= _MOST_MEMBERS:
            break
    return added


def _depend(a: Stmt, b: Stmt) -> bool:
    written_a, written_b = set(visit.buffers_written(a)), set(visit.buffers_written(b))
    touched_b = written_b.union(visit.buffers_read(b))
    return bool(written_a & touched_b or written_b.intersection(visit.buffers_read(a)))


def _as_member(op: Operator, group: Sequence[Member]) -> Member | None:
    """It must share a buffer with the group, and keep to its own row of each that is written."""
    extents = [group[0].op.extents[row] for row in group[0].rows]
    for access in (op.element, *op.loads):
        for places in _places_of(access.buffer, group):
            rows = _as_rows(op, [access.indices[place] for place in places or ()], extents)
            if rows is not None and _keeps_to_rows([*group, Member(op, rows)]):
                return Member(op, rows)
    return None


def _as_rows(op: Operator, indices: list[Expr], extents: list[Expr]) -> tuple[Var, ...] | None:
    rows = tuple(dict.fromkeys(i for i in indices if isinstance(i, Var) and i in op.spatial))
    return rows if [op.extents[row] for row in rows] == extents else None


def _places_of(buffer: Buffer, group: Sequence[Member]) -> list[tuple[int, ...] | None]:
    found = (m.places(access) for m in group for access in m.accesses if access.buffer is buffer)
    return list(dict.fromkeys(found))


def _keeps_to_rows(group: Sequence[Member]) -> bool:
    for element in (element for member in group for element in member.op.elements):
        places = _places_of(element.buffer, group)
        if len(places) > 1 or None in places:
            return False
    return True


def is_private(state: State, buffer: Buffer, group: Sequence[Member]) -> bool:
    """Whether only the group uses the buffer."""
    own = {id(state.nest_of(member.op.block)) for member in group}
    users = (*state.readers(buffer), *state.writers(buffer))
    return not state.is_parameter(buffer) and all(id(nest) in own for nest in users)


def merge_rows(state: State, group: Sequence[Member]) -> tuple[list[LoopRV], list[list[LoopRV]]]:
    """Bring the group under one nest of row loops. Returns those, and each member's own loops."""
    rows, columns = [], []
    for member in group:
        loops = state.loops(member.op, [*member.rows, *member.columns])
        count = len(member.rows)
        rows.append(loops[:count] or [state.unit_loop(state.handle(member.op.block))])
        columns.append(loops[count:])
    if len(group) == 1:
        return rows[0], columns
    state.sch.merge(*(loops[-1] for loops in rows))
    return state.sch.get_loops(state.handle(group[0].op.block))[: len(rows[0])], columns


def sole_consumer(state: State, buffer: Buffer) -> Operator | None:
    """The elementwise operator that alone reads a buffer, once all its other inputs are ready."""
    writers = state.writers(buffer)
    readers = [nest for nest in state.readers(buffer) if all(nest is not w for w in writers)]
    if state.is_parameter(buffer) or len(writers) != 1 or len(readers) != 1:
        return None
    consumer = state.open_operator(readers[0])
    if consumer is None or not consumer.is_map:
        return None
    places = [id(nest) for nest in state.nests()]
    between = state.nests()[places.index(id(writers[0])) + 1 : places.index(id(readers[0]))]
    inputs = set(visit.buffers_read(readers[0]))
    return None if any(inputs.intersection(visit.buffers_written(n)) for n in between) else consumer


def epilogue_of(state: State, op: Operator) -> list[Operator]:
    """The operators that will probably be folded into its stores."""
    chain: list[Operator] = []
    while consumer := sole_consumer(state, (chain[-1] if chain else op).output):
        chain.append(consumer)
    return chain


def fold_epilogue(state: State, copy: BlockRV) -> None:
    """Make a copy of results compute, and store, what its elementwise consumers would."""
    while consumer := sole_consumer(state, state.output(copy)):
        if consumer.block.uid in state.kept_apart:
            return
        if not accepted(state.sch.reverse_compute_inline, state.handle(consumer.block)):
            return
        state.fused += (consumer.name,)


def fold_prologue(
    state: State, block: BlockRV, new: Set[int], spared: Sequence[Buffer] = ()
) -> None:
    """Inline into a block those of its producers whose uids are in `new`, and theirs in turn."""
    while True:
        inputs = set(visit.buffers_read(state.node(block))).difference(spared)
        stages = (s for s in state.open_operators() if s.block.uid in new and s.output in inputs)
        producer = next((op for op in stages if op.block.uid != block.uid), None)
        if producer is None:
            return
        state.sch.compute_inline(state.handle(producer.block))


def second_gemm(state: State, first: Contraction) -> Contraction | None:
    """The later GEMM that differs from this one only in its right operand."""
    for op in state.open_operators():
        second = read_contraction(op) if op.block.uid != first.op.block.uid else None
        consumer = sole_consumer(state, op.output) if second else None
        if second is None or consumer is None or not _are_alike(first, second):
            continue
        outputs = (first.op.output, op.output)
        reads = [load for load in consumer.loads if load.buffer in outputs]
        in_step = len(reads) == 2 and reads[0].indices == reads[1].indices
        if in_step and len(state.readers(outputs[0])) == 2 and not state.is_parameter(outputs[0]):
            return second
    return None


def _are_alike(first: Contraction, second: Contraction) -> bool:
    def axes(c: Contraction) -> list[Var]:
        return [*c.batch, *c.rows, *c.columns, *c.depth]

    def extents(c: Contraction) -> list[list[Expr]]:
        groups = (c.batch, c.rows, c.columns, c.depth)
        return [[c.op.extents[axis] for axis in group] for group in groups]

    if extents(first) != extents(second):
        return False
    renamed: dict[Var, Expr] = dict(zip(axes(second), axes(first), strict=True))
    indices = tuple(visit.substitute_expr(index, renamed) for index in second.op.store.indices)
    return (
        visit.substitute_expr(second.a.value, renamed) == first.a.value
        and indices == first.op.store.indices
        and (second.b.dtype, second.op.output.dtype) == (first.b.dtype, first.op.output.dtype)
        and [renamed[axis] for axis in second.b.fastest] == list(first.b.fastest)
    )
