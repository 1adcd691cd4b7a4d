"""Telling the kernels of a function from the loops around them, which run on the host."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from looptir.ir import make
from looptir.ir.analysis.access import Site, sites
from looptir.ir.expr import TRUE, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    GRID_AXES,
    NOTHING,
    Block,
    For,
    If,
    Let,
    Seq,
    Stmt,
    is_marked,
    statements,
)
from looptir.ir.visit import children, loads, own_exprs, substitute, variables, walk
from looptir.lowering.mapping.sharing import Sharing


class Nest(NamedTuple):
    """What becomes a kernel. The loops around it launch it again and again."""

    body: Stmt
    site: Site


def kernel_nests(func: PrimFunc) -> list[Nest]:
    root = Site.of(func).inside(func.body)
    return [nest for stmt in statements(func.body.body) for nest in _nests(func, stmt, root)]


def _nests(func: PrimFunc, stmt: Stmt, site: Site) -> Iterator[Nest]:
    if isinstance(stmt, Seq):
        yield from (nest for member in stmt.stmts for nest in _nests(func, member, site))
    elif not _runs_on_the_host(func, stmt, site):
        yield Nest(stmt, site)
    elif isinstance(stmt, Let):
        yield from _nests(func, substitute(stmt.body, {stmt.var: stmt.value}), site)
    elif isinstance(stmt, If):  # A side is a loop that runs once, or not at all.
        for side, counts in zip(children(stmt), ((1, 0), (0, 1)), strict=False):
            loop = For(Var("taken"), make.select(stmt.condition, *counts), NOTHING)
            yield from _nests(func, side, site.inside(loop))
    elif isinstance(stmt, Block):
        body = substitute(stmt.body, {axis.var: axis.value for axis in stmt.axes})
        yield from _nests(func, body, site.inside(replace(stmt, axes=())))
    else:
        yield from _nests(func, children(stmt)[0], site.inside(stmt))


def _runs_on_the_host(func: PrimFunc, stmt: Stmt, site: Site) -> bool:
    """Whether it holds thread blocks that must wait for each other, or grids of several sizes."""
    is_plain = isinstance(stmt, Let | If) or (isinstance(stmt, For) and not is_marked(stmt))
    if isinstance(stmt, Block):
        is_plain = stmt.init is None and stmt.predicate == TRUE and not stmt.annotations
    if not is_plain or loads(*own_exprs(stmt)):
        return False
    grid = [x for x in walk(stmt) if isinstance(x, For) and x.thread in GRID_AXES]
    outermost = [x for x in grid if not any(x is node for y in grid for node in walk(y.body))]
    if len(outermost) != 1:
        return bool(outermost)
    around = next(where for node, where in sites(stmt, site) if node is outermost[0])
    serial = set(around.loop_vars).difference(site.loop_vars)
    if not serial:
        return False
    if any(not serial.isdisjoint(variables(around.resolve(x.extent))) for x in grid):
        return True
    sharing = Sharing(replace(func, claims=frozenset()), stmt, site, True, frozenset(func.buffers))
    fixed = [*site.loop_vars, *(loop.var for loop in grid)]
    return any(sharing.obstacle(x, fixed[: fixed.index(x.var)]) for x in grid)
