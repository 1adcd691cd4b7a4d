"""Expressions and buffers. Nodes are frozen data; `looptir.ir.make` builds them with checks."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

from looptir.ir.dtype import BOOL, HANDLE, INT32, DType, Number
from looptir.ir.layout import AxisAlign, Layout

SHARED_SCOPES = ("shared", "shared.dyn")
FRAGMENT_SCOPES = ("fragment", "warp", "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
SCOPES = ("global", *SHARED_SCOPES, "local", *FRAGMENT_SCOPES)

# What a caller promises of an array of integers. A row runs along the last dimension.
FACTS = {
    "distinct": "no value repeats, unless it is negative",
    "distinct_rows": "no value repeats within a row, unless it is negative",
    "sorted": "no value is less than the one before it in its row",
}

BinaryOp = Literal[
    "+", "-", "*", "/", "//", "%", "truncdiv", "truncmod", "min", "max",
    "<<", ">>", "&", "|", "^", "<", "<=", ">", ">=", "==", "!=", "and", "or",
]  # fmt: skip
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

MAX_EXPRESSION_DEPTH = 200  # of what a user writes; rewrites recurse through expressions


class Node:
    """Base of every IR node: `str()` shows it as script."""

    __slots__ = ()

    def __str__(self) -> str:
        return node_text(self)


@functools.singledispatch
def node_text(node: Node) -> str:
    """The printer, which imports the nodes. `ir/__init__.py` registers it."""
    raise NotImplementedError


@dataclass(frozen=True, slots=True, eq=False)
class Const(Node):
    """A literal whose value is exactly representable in its dtype."""

    value: Number
    dtype: DType = INT32

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Const):
            if self.dtype != other.dtype:
                return False
            if self.dtype.is_float:  # Unlike `==`, this tells the zeros apart and equates NaNs.
                return repr(self.value) == repr(other.value)
            return self.value == other.value
        return isinstance(other, int | float) and self.value == other

    def __hash__(self) -> int:
        return hash(self.value) if self.value == self.value else 0

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        if isinstance(self.value, float):
            raise TypeError(f"{self.value} is not an integer")
        return int(self.value)


@dataclass(frozen=True, slots=True, eq=False)
class Var(Node):
    """A variable. Compared by identity, so two loops may both be named "i"."""

    name: str
    dtype: DType = INT32
    is_count: bool = False  # a user's loop variable, axis or size, which has no sign to lose


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """An array. Compared by identity."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    scope: str = "global"
    strides: tuple[Expr, ...] | None = None  # in elements; None is row-major and dense
    layout: Layout | None = None
    axis_aligns: tuple[AxisAlign, ...] = ()
    # What an intrinsic asks of the tile that this parameter stands for. Zero asks nothing.
    offset_factor: int = 0
    align: int = 0  # in bytes
    facts: tuple[str, ...] = ()  # of `FACTS`; only a parameter that is never written has any

    @property
    def is_shared(self) -> bool:
        return self.scope in SHARED_SCOPES

    @property
    def is_fragment(self) -> bool:
        return self.scope in FRAGMENT_SCOPES


@dataclass(frozen=True, slots=True)
class Load(Node):
    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, slots=True)
class Cast(Node):
    """Convert as `DType.convert` says."""

    dtype: DType
    value: Expr


@dataclass(frozen=True, slots=True)
class Binary(Node):
    """An operator on two operands of one dtype. `and` and `or` short-circuit."""

    op: BinaryOp
    a: Expr
    b: Expr

    @property
    def dtype(self) -> DType:
        return BOOL if self.op in COMPARISONS else self.a.dtype


@dataclass(frozen=True, slots=True)
class Select(Node):
    """`if_then_else`: only the chosen side is evaluated."""

    condition: Expr
    if_true: Expr
    if_false: Expr

    @property
    def dtype(self) -> DType:
        return self.if_true.dtype


@dataclass(frozen=True, slots=True)
class Call(Node):
    """A pure built-in function; `looptir.ir.make` lists them."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True, slots=True)
class Address(Node):
    """`&buffer[indices]`. Only lowering and an intrinsic's `impl` make these."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return HANDLE


Expr = Const | Var | Load | Cast | Binary | Select | Call | Address
TRUE = Const(True, BOOL)
FALSE = Const(False, BOOL)
