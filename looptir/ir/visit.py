"""Walking and rewriting the IR. A rewrite returns the same object where nothing changed."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, assert_never

from looptir.ir import make
from looptir.ir.expr import Address, Binary, Buffer, Call, Cast, Const, Expr, Load, Select, Var
from looptir.ir.memo import by_identity
from looptir.ir.stmt import (
    Acquire,
    Assert,
    Async,
    Axis,
    Barrier,
    Block,
    Comment,
    Declare,
    Fence,
    For,
    If,
    Invoke,
    Let,
    Print,
    Release,
    Seq,
    Stmt,
    Store,
    Wait,
    seq,
)

Item = TypeVar("Item")
Indices = tuple[Expr, ...]
_LEAVES = (Var, Const)
_VALUE, _EXTENT = operator.attrgetter("value"), operator.attrgetter("extent")


def _same(old: Sequence[Item], new: Sequence[Item]) -> bool:
    assert len(old) == len(new)
    return all(map(operator.is_, old, new))


def operands(expr: Expr) -> tuple[Expr, ...]:
    # Here and in the other functions that every walk calls, `match` would be too slow.
    if isinstance(expr, _LEAVES):
        return ()
    if isinstance(expr, Binary):
        return (expr.a, expr.b)
    if isinstance(expr, (Load, Address)):
        return expr.indices
    if isinstance(expr, Cast):
        return (expr.value,)
    if isinstance(expr, Select):
        return (expr.condition, expr.if_true, expr.if_false)
    if isinstance(expr, Call):
        return expr.args
    assert_never(expr)


def with_operands(expr: Expr, new: Sequence[Expr]) -> Expr:
    """Rebuild through the checked constructors, so the result is what parsing its text gives."""
    if _same(operands(expr), new):
        return expr
    if isinstance(expr, Binary):
        return make.binary(expr.op, *new)
    if isinstance(expr, (Load, Address)):
        return type(expr)(expr.buffer, tuple(new))
    match expr:
        case Cast(dtype):
            return make.cast(dtype, new[0])
        case Select():
            return make.select(*new)
        case Call("neg"):
            return make.negate(new[0])
        case Call("not"):
            return make.logical_not(new[0])
    assert isinstance(expr, Call)  # `operands` gives no other node any.
    return replace(expr, args=tuple(new))


def children(stmt: Stmt) -> tuple[Stmt, ...]:
    """The statements directly inside, in the order they run."""
    if isinstance(stmt, (For, Let, Declare, Async)):
        return (stmt.body,)
    if isinstance(stmt, Block):
        return (stmt.body,) if stmt.init is None else (stmt.init, stmt.body)
    if isinstance(stmt, Seq):
        return stmt.stmts
    if isinstance(stmt, If):
        return (stmt.then,) if stmt.otherwise is None else (stmt.then, stmt.otherwise)
    if isinstance(
        stmt, (Store, Assert, Print, Invoke, Comment, Acquire, Release, Wait, Barrier, Fence)
    ):
        return ()
    assert_never(stmt)


def with_children(stmt: Stmt, new: Sequence[Stmt]) -> Stmt:
    if _same(children(stmt), new):
        return stmt
    match stmt:
        case For() if type(stmt) is For:  # `replace` is slow for something so common.
            return For(stmt.var, stmt.extent, new[0], stmt.kind, stmt.thread, stmt.annotations)
        case For() | Let() | Declare() | Async():
            return replace(stmt, body=new[0])
        case Block():
            return replace(stmt, init=new[0] if len(new) == 2 else None, body=new[-1])
        case If(condition):
            return If(condition, *new)
    assert isinstance(stmt, Seq)  # `children` gives no other node any.
    return seq(new)


def map_children(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    if isinstance(stmt, For):
        body = change(stmt.body)
        return stmt if body is stmt.body else with_children(stmt, (body,))
    old = children(stmt)
    return with_children(stmt, [change(child) for child in old]) if old else stmt


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions of this statement itself, not of those inside it."""
    if isinstance(stmt, For):
        return (stmt.extent,)
    if isinstance(stmt, Store):
        return (*stmt.indices, stmt.value)
    if isinstance(stmt, Block):
        return (stmt.predicate, *map(_VALUE, stmt.axes), *map(_EXTENT, stmt.axes))
    if isinstance(stmt, (If, Assert)):
        return (stmt.condition,)
    if isinstance(stmt, Let):
        return (stmt.value,)
    if isinstance(stmt, (Seq, Declare, Comment, Async, Wait, Barrier, Fence)):
        return ()
    if isinstance(stmt, Invoke):
        return stmt.args
    if isinstance(stmt, Print):
        return stmt.values
    if isinstance(stmt, Release):
        return (stmt.stage,)
    if isinstance(stmt, Acquire):
        return (stmt.stage, stmt.phase)
    assert_never(stmt)


def with_own_exprs(stmt: Stmt, new: Sequence[Expr]) -> Stmt:
    if _same(own_exprs(stmt), new):
        return stmt
    match stmt:
        case Store(buffer):
            return Store(buffer, tuple(new[:-1]), new[-1])
        case For():
            return replace(stmt, extent=new[0])
        case Let():
            return replace(stmt, value=new[0])
        case If() | Assert():
            return replace(stmt, condition=new[0])
        case Print(texts):
            return Print(texts, tuple(new))
        case Block(axes=axes):
            values, extents = new[1 : 1 + len(axes)], new[1 + len(axes) :]
            rebound = tuple(
                Axis(axis.var, axis.kind, extent, value)
                for axis, value, extent in zip(axes, values, extents, strict=True)
            )
            return replace(stmt, predicate=new[0], axes=rebound)
        case Release():
            return replace(stmt, stage=new[0])
        case Acquire():
            return replace(stmt, stage=new[0], phase=new[1])
    assert isinstance(stmt, Invoke)  # `own_exprs` gives no other node any.
    return replace(stmt, args=tuple(new))


def walk_expr(expr: Expr) -> Iterator[Expr]:
    """Every subexpression, parents first and then left to right."""
    stack = [expr]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, Binary):
            stack += (node.b, node.a)
        elif not isinstance(node, _LEAVES):
            stack += operands(node)[::-1]


def walk(stmt: Stmt) -> Iterator[Stmt]:
    """Every statement, parents first and then in program order."""
    return iter(_statements(stmt))


@by_identity  # Without it, compiling a wgmma GEMM makes 7% more calls.
def _statements(stmt: Stmt) -> list[Stmt]:
    found, stack = [], [stmt]
    while stack:
        found.append(node := stack.pop())
        if isinstance(node, For):
            stack.append(node.body)
        else:
            stack += children(node)[::-1]
    return found


def exprs_in(stmt: Stmt) -> Iterator[Expr]:
    """Every subexpression of every statement."""
    for node in walk(stmt):
        for expr in own_exprs(node):
            yield from walk_expr(expr)


def variables(*exprs: Expr) -> set[Var]:
    return set[Var]().union(*map(_variables, exprs))


@by_identity  # 3% more calls without it
def _variables(expr: Expr) -> tuple[Var, ...]:
    return tuple(node for node in walk_expr(expr) if isinstance(node, Var))


def variables_in(stmt: Stmt) -> set[Var]:
    """The variables that any expression in `stmt` mentions."""
    return variables(*(expr for node in walk(stmt) for expr in own_exprs(node)))


def loads(*exprs: Expr) -> list[Load]:
    return [node for expr in exprs for node in mentions(expr) if isinstance(node, Load)]


def mentions(expr: Expr) -> tuple[Load | Address, ...]:
    """The subexpressions that name a buffer, in the order of `walk_expr`."""
    return () if isinstance(expr, _LEAVES) else _mentions(expr)


@by_identity  # 17% more calls without it
def _mentions(expr: Expr) -> tuple[Load | Address, ...]:
    return tuple(node for node in walk_expr(expr) if isinstance(node, (Load, Address)))


@by_identity  # 3% more calls without it, for an attention layer
def mentions_in(stmt: Stmt) -> tuple[Load | Address, ...]:
    """`mentions`, of every expression of every statement."""
    found: list[Load | Address] = []
    for node in walk(stmt):
        for expr in own_exprs(node):
            if not isinstance(expr, _LEAVES):
                found += _mentions(expr)
    return tuple(found)


def buffers_read(stmt: Stmt) -> list[Buffer]:
    """In order of first use."""
    return list(dict.fromkeys([x.buffer for x in mentions_in(stmt) if isinstance(x, Load)]))


def buffers_written(stmt: Stmt) -> list[Buffer]:
    """In order of first use."""
    return list(dict.fromkeys([node.buffer for node in walk(stmt) if isinstance(node, Store)]))


def block_reads(block: Block) -> list[Buffer]:
    """The buffers that read indices number. What an init stores counts only if it is declared."""
    outputs = buffers_written(block.init) if block.init else ()
    hidden = (*block.allocs, *(buffer for buffer in outputs if buffer not in block.read_order))
    return _numbered(buffers_read(block), block.read_order, hidden)


def block_writes(block: Block) -> list[Buffer]:
    """The buffers that write indices number."""
    return _numbered(buffers_written(block), block.write_order, block.allocs)


def _numbered(
    used: list[Buffer], first: Sequence[Buffer], hidden: Sequence[Buffer]
) -> list[Buffer]:
    ordered = dict.fromkeys([*(buffer for buffer in first if buffer in used), *used])
    return [buffer for buffer in ordered if buffer not in hidden]


def rewrite_expr(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` to every subexpression, children first."""
    if isinstance(expr, _LEAVES):
        return change(expr)
    if isinstance(expr, Binary):
        a, b = rewrite_expr(expr.a, change), rewrite_expr(expr.b, change)
        return change(expr if a is expr.a and b is expr.b else make.binary(expr.op, a, b))
    return change(with_operands(expr, [rewrite_expr(part, change) for part in operands(expr)]))


def rewrite(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    """Apply `change` to every statement, children first."""
    return change(map_children(stmt, lambda child: rewrite(child, change)))


def map_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Apply `change` to each whole expression of every statement."""
    return rewrite(stmt, lambda node: with_own_exprs(node, [change(e) for e in own_exprs(node)]))


def substitute_expr(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replace variables, casting each value to its variable's dtype."""
    if isinstance(expr, Var):
        return make.cast(expr.dtype, values[expr]) if expr in values else expr
    if isinstance(expr, Const):
        return expr
    if isinstance(expr, Binary):
        a, b = substitute_expr(expr.a, values), substitute_expr(expr.b, values)
        return expr if a is expr.a and b is expr.b else make.binary(expr.op, a, b)
    return with_operands(expr, [substitute_expr(part, values) for part in operands(expr)])


def substitute(stmt: Stmt, values: Mapping[Var, Expr]) -> Stmt:
    return map_exprs(stmt, lambda expr: substitute_expr(expr, values)) if values else stmt


def redirect(
    stmt: Stmt, old: Buffer, new: Buffer, reindex: Callable[[Indices], Indices] | None = None
) -> Stmt:
    """Make every mention of `old` a mention of `new`, at the indices that `reindex` gives."""

    def moved(indices: Indices) -> Indices:
        return reindex(indices) if reindex else indices

    def swapped(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple([new if buffer is old else buffer for buffer in buffers])

    def in_expr(expr: Expr) -> Expr:
        if isinstance(expr, (Load, Address)) and expr.buffer is old:
            return type(expr)(new, moved(expr.indices))
        return expr

    def in_stmt(node: Stmt) -> Stmt:
        exprs = own_exprs(node)
        if any(access.buffer is old for expr in exprs for access in mentions(expr)):
            node = with_own_exprs(node, [rewrite_expr(expr, in_expr) for expr in exprs])
        if isinstance(node, Store) and node.buffer is old:
            return Store(new, moved(node.indices), node.value)
        if isinstance(node, Declare) and node.buffer is old:
            return Declare(new, node.body)
        if isinstance(node, Block) and old in node.allocs + node.read_order + node.write_order:
            return replace(
                node,
                allocs=swapped(node.allocs),
                read_order=swapped(node.read_order),
                write_order=swapped(node.write_order),
            )
        return node

    return rewrite(stmt, in_stmt)


def path_to(root: Stmt, wanted: Callable[[Stmt], bool]) -> tuple[Stmt, ...]:
    """The statements from `root` down to the first wanted one, both included; () if none is."""
    if wanted(root):
        return (root,)
    for child in children(root):
        if below := path_to(child, wanted):
            return (root, *below)
    return ()


def replace_at(path: Sequence[Stmt], new: Stmt) -> Stmt:
    """The root of `path`, with the path's last statement replaced by `new`."""
    for parent, old in zip(path[-2::-1], path[:0:-1], strict=True):
        new = with_children(parent, [new if child is old else child for child in children(parent)])
    return new
