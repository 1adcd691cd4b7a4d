"""`cache_term`: a reduction's term is computed ahead, for it and for later blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.reducers import as_update
from looptir.ir.expr import Buffer, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, Block, Stmt, Store, seq, statements
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nest_index import nests_with
from looptir.schedule.primitives.reduction.dependent import unify

Known = frozenset[Expr]  # conditions that hold


def cache_term(func: PrimFunc, block: int) -> tuple[PrimFunc, int]:
    """Store the term for each value of the block's axes, just before its nest."""
    found = locate.open_block(func, block)
    node, name = found.node, f'"{found.node.name}"'
    update = as_update(node.body)
    if update is None:
        why = f"{name} does not combine one element with a term"
        raise Refusal(node, why, "write C[...] = op(C[...], term); for a load, use cache_read")
    top = nests.whole_nest(found)
    locate.check_allocatable(func, [axis.extent for axis in node.axes], node)
    term, stem = update.operand, f"{node.name}_term"
    while nests_with(func, stem):
        stem += "_"
    cache = Buffer(stem, tuple(axis.extent for axis in node.axes), term.dtype)
    element = Load(cache, tuple(axis.var for axis in node.axes))
    fill = nests.fresh_nest(
        Block(stem, nests.as_spatial(node.axes), Store(cache, element.indices, term))
    )

    store = update.store
    body = replace(store, value=make.binary(update.op, Load(store.buffer, store.indices), element))
    own = visit.replace_at(found.path[len(top) - 1 :], replace(node, body=body, read_order=()))
    stmts = list(statements(func.body.body))
    place, inputs = locate.position_of(stmts, top[-1]), {x.buffer for x in visit.loads(term)}
    for later, stmt in enumerate(stmts[place + 1 :], place + 1):
        if not inputs.isdisjoint(visit.buffers_written(stmt)):
            break
        if inputs and inputs <= set(visit.buffers_read(stmt)):
            stmts[later] = visit.rewrite(stmt, lambda x: _reading(x, node.axes, term, cache))
    stmts[place : place + 1] = fill, own
    root = replace(func.body, body=seq(stmts))
    return locate.with_root(func, root, [cache]), locate.top_blocks(fill)[0].uid


def _forms(term: Expr, known: Sequence[Expr] = ()) -> Iterator[tuple[Expr, Sequence[Expr]]]:
    """What equals the term, each with the conditions under which it does."""
    yield term, known
    if isinstance(term, Select) and not isinstance(term.if_true, Const | Var):
        yield from _forms(term.if_true, (*known, *make.conjuncts(term.condition)))


def _reading(block: Stmt, axes: Sequence[Axis], term: Expr, cache: Buffer) -> Stmt:
    """A block with the cache's elements in place of the term, at its own axes."""
    if not isinstance(block, Block) or not isinstance(block.body, Store) or block.annotations:
        return block
    extents: dict[Expr, Expr] = {axis.var: axis.extent for axis in block.axes}
    forms = list(_forms(term))

    def switched(expr: Expr, known: Known) -> Expr:
        for form, conditions in forms:
            found: dict[Var, Expr] = {}
            if type(form) is type(expr):
                unify(form, expr, found)
            values = {
                x.var: found[x.var]
                for x in axes
                if extents.get(found.get(x.var, x.var)) == x.extent
            }
            values |= {x.var: make.const(0) for x in axes if x.extent == 1 and x.var not in values}
            if (
                len(values) == len(axes)
                and visit.substitute_expr(form, values) == expr
                and all(visit.substitute_expr(each, values) in known for each in conditions)
            ):
                return Load(cache, tuple(values[axis.var] for axis in axes))
        if isinstance(expr, Load) or not visit.loads(expr):
            return expr
        parts = visit.operands(expr)
        knowns = [known] * len(parts)
        if isinstance(expr, Select):
            knowns[1] = known.union(make.conjuncts(expr.condition))
        return visit.with_operands(expr, list(map(switched, parts, knowns)))

    value = switched(block.body.value, frozenset())
    if value is block.body.value:
        return block
    return replace(block, body=replace(block.body, value=value), read_order=())
