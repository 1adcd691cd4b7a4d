"""Which of a function's outermost nests mention what, so that a step need not walk the others."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable

from looptir.ir import visit
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, Stmt, statements

Key = Var | int | str | Buffer  # a loop's variable, a block's uid or name, or a buffer
Outline = tuple[tuple[Stmt, ...], list[frozenset[Key]]]  # the nests, and the keys of each

# A step leaves most nests as they were, so the last function's entries serve the next. Every
# step scans all nests, so those scans use `map` and `compress`, which stay out of Python code.
_last: Outline = ((), [])


def _outline(func: PrimFunc) -> Outline:
    global _last
    (old, keys), nests = _last, statements(func.body.body)
    if old is nests:
        return nests, keys
    if len(old) == len(nests):
        keys = keys.copy()
        for place in _differences(old, nests):
            keys[place] = _keys(nests[place])
    else:
        known = dict(zip(map(id, old), keys, strict=True))
        keys = [known.get(id(nest)) or _keys(nest) for nest in nests]
    _last = (nests, keys)
    return nests, keys


def _differences(old: Iterable[Stmt], new: Iterable[Stmt]) -> Iterable[int]:
    return itertools.compress(itertools.count(), map(operator.is_not, old, new))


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
    nests, keys = _outline(func)
    missing = map(frozenset(wanted).isdisjoint, keys)
    return list(itertools.compress(nests, map(operator.not_, missing)))


def changed_nests(old: PrimFunc, new: PrimFunc) -> list[Stmt]:
    before, after = statements(old.body.body), statements(new.body.body)
    if len(before) == len(after):
        places = list(_differences(before, after))
        before, after = (tuple(nests[place] for place in places) for nests in (before, after))
    untouched = set(map(id, before))
    return [nest for nest in after if id(nest) not in untouched]


def accesses_to(func: PrimFunc, buffers: Iterable[Buffer]) -> list[Access]:
    """Every access to these buffers, in program order."""
    wanted = set(buffers)
    site = Site.of(func).inside(func.body)
    found = (access for nest in nests_with(func, *wanted) for access in accesses(nest, site))
    return [access for access in found if access.buffer in wanted]
