"""Which of a function's outermost nests mention what, so that a step need not walk the others."""

from __future__ import annotations

from collections.abc import Iterable

from looptir.ir import visit
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, Stmt, statements

Key = Var | int | str | Buffer  # a loop's variable, a block's uid or name, or a buffer
Outline = dict[int, tuple[Stmt, frozenset[Key]]]  # by id; holding the nest keeps its id its own

# A step leaves most nests as they were, so the last function's entries serve the next.
_last: tuple[PrimFunc | None, Outline] = (None, {})


def _outline(func: PrimFunc) -> Outline:
    global _last
    owner, known = _last
    if owner is not func:
        nests = statements(func.body.body)
        known = {id(nest): known.get(id(nest)) or (nest, _keys(nest)) for nest in nests}
        _last = (func, known)
    return known


def _keys(nest: Stmt) -> frozenset[Key]:
    keys: list[Key] = [*visit.buffers_read(nest), *visit.buffers_written(nest)]
    for stmt in visit.walk(nest):
        if isinstance(stmt, For):
            keys.append(stmt.var)
        elif isinstance(stmt, Block):
            keys += [stmt.uid, stmt.name]
    return frozenset(keys)


def nests_with(func: PrimFunc, *wanted: Key) -> list[Stmt]:
    """The statements of the root block that hold any of these, in order."""
    return [nest for nest, keys in _outline(func).values() if not keys.isdisjoint(wanted)]


def changed_nests(old: PrimFunc, new: PrimFunc) -> list[Stmt]:
    untouched = set(map(id, statements(old.body.body)))
    return [nest for nest in statements(new.body.body) if id(nest) not in untouched]


def accesses_to(func: PrimFunc, buffers: Iterable[Buffer]) -> list[Access]:
    """Every access to these buffers, in program order."""
    wanted = set(buffers)
    site = Site.of(func).inside(func.body)
    found = (access for nest in nests_with(func, *wanted) for access in accesses(nest, site))
    return [access for access in found if access.buffer in wanted]
