"""Whether two programs are the same but for their names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from looptir.ir import make, visit
from looptir.ir.builder.operators import Symbolic, describe
from looptir.ir.errors import ArgumentError, LooptirError
from looptir.ir.expr import Address, Binary, Buffer, Call, Const, Expr, Load, Var
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.index_map import IndexMap
from looptir.ir.stmt import (
    Assert,
    Block,
    Declare,
    For,
    If,
    Invoke,
    Let,
    Print,
    Seq,
    Stmt,
    Store,
    statements,
)
from looptir.ir.text.excerpt import excerpt
from looptir.ir.text.printer import annotations_text, declarable

# The first is the function's name again, and the second holds for every function.
_IGNORED_ATTRS = ("global_symbol", "tir.noalias", "tirx.noalias")


class NotEqualError(LooptirError, ValueError):
    """`assert_structural_equal` found a difference."""


def structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> bool:
    """Compare modules, functions, statements, expressions or index maps.

    The names of functions, variables and buffers do not count; those of blocks do. A variable or
    buffer that neither side defines must be the same object on both, unless `map_free_vars` is set.
    """
    try:
        _Comparison(map_free_vars).compare(lhs, rhs)
    except _Difference:
        return False
    return True


def assert_structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> None:
    """Like `structural_equal`, but raise an error that shows the first difference."""
    comparison = _Comparison(map_free_vars)
    try:
        comparison.compare(lhs, rhs)
    except _Difference as difference:
        what, left, right = difference.args
        lines = [f"the two differ in {what}: {left} against {right}"]
        if comparison.functions and comparison.stmts:
            places = zip(("left", "right"), comparison.functions, comparison.stmts, strict=True)
            lines += [f"  {side}:\n{excerpt(func, stmt)}" for side, func, stmt in places]
        raise NotEqualError("\n".join(lines)) from None


class _Difference(Exception):
    """Carries what differs, and the two values."""


def _same(what: str, a: object, b: object) -> None:
    if a != b:
        raise _Difference(what, a, b)


class _Comparison:
    def __init__(self, map_free: bool) -> None:
        self.functions: tuple[PrimFunc, PrimFunc] | None = None
        self.stmts: tuple[Stmt, Stmt] | None = None
        self._map_free = map_free
        self._right_of: dict[Var | Buffer, Var | Buffer] = {}
        self._left_of: dict[Var | Buffer, Var | Buffer] = {}

    def compare(self, a: Any, b: Any) -> None:
        a, b = (side.expr if isinstance(side, Symbolic) else side for side in (a, b))
        for side in (a, b):
            if not isinstance(side, IRModule | PrimFunc | Stmt | Expr | IndexMap):
                raise ArgumentError(f"only parts of the IR can be compared, not {describe(side)}")
        if isinstance(a, Stmt) and isinstance(b, Stmt):
            self._body(a, b)
            return
        _same("kind", type(a).__name__, type(b).__name__)
        if isinstance(a, IRModule):
            _same("their functions' names", sorted(a), sorted(b))
            for name in a:
                self._function(a[name], b[name])
        elif isinstance(a, PrimFunc):
            self._function(a, b)
        elif isinstance(a, IndexMap):
            self._define_all("the number of inputs", a.inputs, b.inputs)
            self._exprs("the number of outputs", a.outputs, b.outputs)
        else:
            self._expr(a, b)

    def _function(self, a: PrimFunc, b: PrimFunc) -> None:
        self.functions, self.stmts = (a, b), None
        self._right_of.clear()
        self._left_of.clear()
        attrs = (tuple(p for p in func.attrs if p[0] not in _IGNORED_ATTRS) for func in (a, b))
        _same("attributes", *map(annotations_text, attrs))
        map_free, self._map_free = self._map_free, True  # The signature defines the sizes.
        _same("the number of parameters", len(a.params), len(b.params))
        for left, right in zip(a.params, b.params, strict=True):
            self._mention(left, right)
        self._map_free = map_free
        self._exprs("the number of assumptions", a.assumptions, b.assumptions)
        _same("their messages", *(list(func.reasons.values()) for func in (a, b)))
        self._body(a.body, b.body)

    def _define(self, a: Any, b: Any) -> None:
        _same(f"what {a.name} is", type(a).__name__, type(b).__name__)
        _same(f"the dtype of {a.name}", a.dtype, b.dtype)
        if isinstance(a, Buffer):
            for field in ("scope", "layout", "axis_aligns", "facts"):
                _same(f"the {field} of {a.name}", getattr(a, field), getattr(b, field))
            try:
                self._exprs("rank", a.shape, b.shape)
                self._exprs("the number of strides", a.strides or (), b.strides or ())
            except _Difference as difference:
                what, *values = difference.args
                raise _Difference(f"{what}, in the shape or strides of {a.name}", *values) from None
        self._right_of[a], self._left_of[b] = b, a

    def _define_all(self, what: str, a: Sequence[Var | Buffer], b: Sequence[Var | Buffer]) -> None:
        _same(what, len(a), len(b))
        for left, right in zip(a, b, strict=True):
            self._define(left, right)

    def _mention(self, a: Var | Buffer, b: Var | Buffer) -> None:
        if self._right_of.get(a) is b and self._left_of.get(b) is a:
            return
        free = a not in self._right_of and b not in self._left_of
        if free and self._map_free:
            self._define(a, b)
        elif not (free and a is b):
            raise _Difference(f"which {type(a).__name__.lower()} is meant", a.name, b.name)

    def _exprs(self, what: str, a: Sequence[Expr], b: Sequence[Expr]) -> None:
        _same(what, len(a), len(b))
        for left, right in zip(a, b, strict=True):
            self._expr(left, right)

    def _expr(self, a: Expr, b: Any) -> None:
        same_kind: bool = a.__class__ is b.__class__
        if (
            not same_kind
            or (isinstance(a, Binary | Call) and a.op != b.op)
            or (not isinstance(a, Binary) and a.dtype != b.dtype)
            or (isinstance(a, Const) and a != b)
        ):
            raise _Difference("an expression", describe(a), describe(b))
        if isinstance(a, Var):
            self._mention(a, b)
        elif isinstance(a, Load | Address):
            self._mention(a.buffer, b.buffer)
        self._exprs("the number of operands", visit.operands(a), visit.operands(b))

    def _body(self, a: Stmt, b: Stmt) -> None:
        around = self.stmts
        for left, right in zip(statements(a), statements(b), strict=False):
            self.stmts = (left, right)
            self._stmt(left, right)
        self.stmts = around
        _same("the number of statements", len(statements(a)), len(statements(b)))

    def _stmt(self, a: Stmt, b: Any) -> None:
        _same("the kind of a statement", type(a).__name__, type(b).__name__)
        if isinstance(a, Block):
            self._block(a, b)
            return
        self._exprs("the number of operands", visit.own_exprs(a), visit.own_exprs(b))
        match a:
            case Store():
                self._mention(a.buffer, b.buffer)
            case If():
                _same("whether there is an else", a.otherwise is not None, b.otherwise is not None)
            case For():
                _same("a loop's kind", a.thread or a.kind.value, b.thread or b.kind.value)
                _same("annotations", *map(annotations_text, (a.annotations, b.annotations)))
                self._define(a.var, b.var)
            case Let():
                self._define(a.var, b.var)
            case Declare():
                self._define(a.buffer, b.buffer)
            case Seq():
                _same("the number of statements", len(a.stmts), len(b.stmts))
            case Assert():
                _same("a message", repr(a.message), repr(b.message))
            case Print():
                _same("what is printed", a.texts, b.texts)
            case Invoke():
                _same("a helper", (a.helper.name, a.template), (b.helper.name, b.template))
            case _:  # A comment, or lowering's synchronisation, says all in its text.
                _same("a statement", str(a), str(b))
        for left, right in zip(visit.children(a), visit.children(b), strict=True):
            self._body(left, right)

    def _block(self, a: Block, b: Block) -> None:
        _same("a block's name", repr(a.name), repr(b.name))
        _same("a block's axes", *([axis.kind.value for axis in side.axes] for side in (a, b)))
        _same("annotations", *map(annotations_text, (a.annotations, b.annotations)))
        self._expr(a.predicate, b.predicate)
        for left, right in zip(a.axes, b.axes, strict=True):
            self._expr(left.extent, right.extent)
            self._expr(*(make.cast(axis.var.dtype, axis.value) for axis in (left, right)))
            self._define(left.var, right.var)
        self._define_all("the number of buffers allocated", a.allocs, b.allocs)
        _same("whether there is an init", a.init is not None, b.init is not None)
        for mine, theirs in zip(visit.children(a), visit.children(b), strict=True):
            self._body(mine, theirs)
        if a.read_order or b.read_order:
            self._order("the order of reads", a, b, visit.block_reads)
        if a.write_order or b.write_order:
            self._order("the order of writes", a, b, visit.block_writes)

    def _order(
        self, what: str, left: Block, right: Block, numbered: Callable[[Block], list[Buffer]]
    ) -> None:
        a, b = declarable(left, numbered), declarable(right, numbered)
        if [self._right_of.get(buffer, buffer) for buffer in a] != b:
            raise _Difference(what, *([buffer.name for buffer in side] for side in (a, b)))
