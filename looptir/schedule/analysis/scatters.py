"""Reading a scatter: a nest of one block, whose data choose the elements that it stores."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from looptir.ir import make, visit
from looptir.ir.analysis.reducers import as_update
from looptir.ir.expr import Buffer, Const, Expr, Var
from looptir.ir.stmt import (
    Axis,
    AxisKind,
    Block,
    For,
    If,
    Let,
    Seq,
    Stmt,
    Store,
    is_marked,
    seq,
    statements,
)
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import Located, Refusal
from looptir.schedule.analysis.nest_index import buffers_used

_LARGEST = 1000  # nodes; a name that is used twice doubles those of its value
_Around = tuple[For | Let | If, ...]


@dataclass(frozen=True)
class Scatter:
    """Where `conditions` hold, `stores` run. Both speak of the loops, and of no axis or name."""

    loops: tuple[For, ...]
    block: Block
    conditions: tuple[Expr, ...]
    stores: tuple[Store, ...]

    @property
    def outputs(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @property
    def choosing(self) -> list[For]:
        """The loops that some index depends on."""
        used = visit.variables(*(index for store in self.stores for index in store.indices))
        return [loop for loop in self.loops if loop.var in used]

    @property
    def columns(self) -> list[For]:
        """The loops that are one whole index of each store, and steer nothing else."""

        def is_column(var: Var, store: Store) -> bool:
            return [x for x in store.indices if var in visit.variables(x)] == [var]

        free = (loop for loop in self.loops if loop.var not in visit.variables(*self.conditions))
        return [loop for loop in free if all(is_column(loop.var, x) for x in self.stores)]

    def guarded(self, body: Stmt) -> Stmt:
        return If(make.all_of(self.conditions), body) if self.conditions else body


def read_scatter(nest: Stmt) -> Scatter | None:
    loops = nests.perfect_nest(nest)
    block = loops[-1].body if loops else None
    if not isinstance(block, Block) or block.init or block.allocs:
        return None
    extents = [loop.extent for loop in loops]
    if visit.loads(*extents) or visit.variables(*extents) & {loop.var for loop in loops}:
        return None
    values: dict[Var, Expr] = {axis.var: axis.value for axis in block.axes}
    conditions, body, named = list(make.conjuncts(block.predicate)), block.body, []
    while isinstance(body, Let) or (isinstance(body, If) and body.otherwise is None):
        value = visit.substitute_expr(visit.own_exprs(body)[0], values)
        if isinstance(body, If):
            conditions += make.conjuncts(value)
        elif len(list(visit.walk_expr(value))) > _LARGEST:
            return None
        else:
            values[body.var] = value
            named.append(value)
        body = visit.children(body)[0]
    stores = [x for x in statements(visit.substitute(body, values)) if isinstance(x, Store)]
    found = Scatter(tuple(loops), block, tuple(conditions), tuple(stores))
    if not stores or len(stores) < len(statements(body)):
        return None
    is_early = any(load.buffer in found.outputs for load in visit.loads(*named))
    return found if not is_early and all(visit.loads(*x.indices) for x in stores) else None


def plain_scatters(nest: Stmt) -> list[Stmt] | None:
    """Perfect nests, where one without blocks is only scatters that share no array they write."""
    parts: list[Stmt] = []
    is_mixed = False
    for around, body in _branches((), nest):
        loops: list[For] = []
        between: list[Let | If] = []
        for stmt in around:
            if not isinstance(stmt, For):
                between.append(stmt)
            elif is_marked(stmt) or (between and not _is_given(stmt.extent, between)):
                return None
            else:
                loops.append(stmt)
                is_mixed = is_mixed or bool(between)
        for stmt in reversed(between):
            body = replace(stmt, body=body) if isinstance(stmt, Let) else replace(stmt, then=body)
        found = read_scatter(nests.nested(loops, Block("trial", (), body)))
        steering = visit.loads(*(x for stmt in between for x in visit.own_exprs(stmt)))
        if not found or set(visit.buffers_written(nest)) & {load.buffer for load in steering}:
            return None
        if len(found.stores) > 1 and not found.columns and all(map(as_update, found.stores)):
            parts += (nests.nested(loops, found.guarded(store)) for store in found.stores)
        else:
            parts.append(nests.nested(loops, body))
    for part, other in itertools.permutations(parts, 2):
        if buffers_used(other).intersection(visit.buffers_written(part)):
            return None
    return parts if is_mixed or len(parts) > 1 else None


def _branches(around: _Around, stmt: Stmt) -> Iterator[tuple[_Around, Stmt]]:
    if isinstance(stmt, For | Let) or (isinstance(stmt, If) and stmt.otherwise is None):
        yield from _branches((*around, stmt), visit.children(stmt)[0])
    elif isinstance(stmt, Seq) and not all(isinstance(x, Store) for x in stmt.stmts):
        for member in stmt.stmts:
            yield from _branches(around, member)
    else:
        yield around, stmt


def _is_given(extent: Expr, around: Sequence[Let | If]) -> bool:
    is_named = any(isinstance(stmt, Let) and stmt.var is extent for stmt in around)
    return isinstance(extent, Const | Var) and not is_named


def scatter_around(found: Located[For | Block]) -> tuple[Located[Stmt], Scatter]:
    """The top-level nest that holds it, which must be a scatter in plain loops."""
    depth = next(n for n, x in enumerate(found.path[1:], 1) if isinstance(x, For | Block))
    nest = Located(found.func, found.path[depth], found.path[: depth + 1])
    if (scatter := read_scatter(nest.node)) is None:
        why = "this is not one block in a nest of its own, that only stores where its data say"
        raise Refusal(found.node, why, "take this step before moving blocks")
    for loop in scatter.loops:
        nests.require_plain(loop)
    return nest, scatter


def block_in(loops: Sequence[For], name: str, body: Stmt, like: Block | None = None) -> Stmt:
    """A nest around a block of `body`. With `like`, it takes that block's place in `loops`."""
    stores = [node for node in visit.walk(body) if isinstance(node, Store)]
    choosing = visit.variables(*(index for store in stores for index in store.indices))
    headers = [loop if like else replace(loop, var=replace(loop.var)) for loop in loops]
    axes = [
        Axis(
            Var(f"v{loop.var.name}", loop.var.dtype),
            AxisKind.SPATIAL if loop.var in choosing else AxisKind.REDUCE,
            loop.extent,
            header.var,
        )
        for loop, header in zip(loops, headers, strict=True)
    ]
    body = visit.substitute(body, {x.var: axis.var for x, axis in zip(loops, axes, strict=True)})
    block = Block(name, tuple(axes), seq([body]))
    return nests.nested(headers, replace(block, uid=like.uid) if like else block)
