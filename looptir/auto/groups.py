"""Finding the neighbouring stages that can share a kernel, because rows do not mix in them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from looptir.auto.products.analysis import read_contraction
from looptir.auto.stages import Stage
from looptir.auto.work import Work
from looptir.ir import visit
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.stmt import Stmt
from looptir.schedule import LoopRV

_MOST_MEMBERS = 16


@dataclass(frozen=True)
class Member:
    stage: Stage
    rows: tuple[Var, ...]  # its axes for the group's rows, in the group's order

    @property
    def columns(self) -> tuple[Var, ...]:
        others = (*self.stage.spatial, *self.stage.reduced)
        return tuple(axis for axis in others if axis not in self.rows)

    @property
    def accesses(self) -> tuple[Load, ...]:
        return (self.stage.target, *self.stage.loads)

    def places(self, access: Load) -> tuple[int, ...] | None:
        """The dimension that each row axis indexes, if each is a bare index."""
        if all(row in access.indices for row in self.rows):
            return tuple(access.indices.index(row) for row in self.rows)
        return None


def gather(work: Work, anchor: Stage, admits: Callable[[Member], bool]) -> list[Member]:
    """The stages around `anchor`, in order, that touch its rows one at a time."""
    members = [Member(anchor, anchor.spatial)]
    nests = work.nests()
    place = next(n for n, nest in enumerate(nests) if nest is work.nest_of(anchor.block))
    later = _grow(work, members, nests[place + 1 :], admits)
    earlier = _grow(work, [*members, *later], nests[:place][::-1], admits)
    return [*earlier[::-1], *members, *later]


def _grow(
    work: Work, members: list[Member], nests: Iterable[Stmt], admits: Callable[[Member], bool]
) -> list[Member]:
    added: list[Member] = []
    passed: list[Stmt] = []
    for nest in nests:
        group = [*members, *added]
        stage = work.open_stage(nest)
        member = _as_member(stage, group) if stage and not read_contraction(stage) else None
        if member and admits(member) and not any(_depend(nest, other) for other in passed):
            added.append(member)
        elif any(_depend(nest, each.stage.block) for each in group):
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


def _as_member(stage: Stage, group: Sequence[Member]) -> Member | None:
    """It must share a buffer with the group, and keep to its own row of each that is written."""
    extents = [group[0].stage.extents[row] for row in group[0].rows]
    for access in (stage.target, *stage.loads):
        for places in _places_of(access.buffer, group):
            rows = _as_rows(stage, [access.indices[place] for place in places or ()], extents)
            if rows is not None and _keeps_to_rows([*group, Member(stage, rows)]):
                return Member(stage, rows)
    return None


def _as_rows(stage: Stage, indices: list[Expr], extents: list[Expr]) -> tuple[Var, ...] | None:
    rows = tuple(dict.fromkeys(i for i in indices if isinstance(i, Var) and i in stage.spatial))
    return rows if [stage.extents[row] for row in rows] == extents else None


def _places_of(buffer: Buffer, group: Sequence[Member]) -> list[tuple[int, ...] | None]:
    found = (m.places(access) for m in group for access in m.accesses if access.buffer is buffer)
    return list(dict.fromkeys(found))


def _keeps_to_rows(group: Sequence[Member]) -> bool:
    for member in group:
        places = _places_of(member.stage.output, group)
        if len(places) > 1 or None in places:
            return False
    return True


def is_private(work: Work, buffer: Buffer, group: Sequence[Member]) -> bool:
    """Whether only the group uses the buffer."""
    own = {id(work.nest_of(member.stage.block)) for member in group}
    users = (*work.readers(buffer), *work.writers(buffer))
    return not work.is_parameter(buffer) and all(id(nest) in own for nest in users)


def merge_rows(work: Work, group: Sequence[Member]) -> tuple[list[LoopRV], list[list[LoopRV]]]:
    """Bring the group under one nest of row loops. Returns those, and each member's own loops."""
    rows, columns = [], []
    for member in group:
        loops = work.loops(member.stage, [*member.rows, *member.columns])
        count = len(member.rows)
        rows.append(loops[:count] or [work.unit_loop(work.handle(member.stage.block))])
        columns.append(loops[count:])
    if len(group) == 1:
        return rows[0], columns
    work.sch.merge(*(loops[-1] for loops in rows))
    return work.sch.get_loops(work.handle(group[0].stage.block))[: len(rows[0])], columns
