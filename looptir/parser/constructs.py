"""What the statement forms of `T` return. They only describe; the parser acts on them.

The parser goes by these values and never by spelling, so any name for one of `T`'s members works.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from looptir.ir import make
from looptir.ir.analysis.combiner import Combiner
from looptir.ir.builder.operators import (
    Region,
    Symbolic,
    describe,
    to_dtype,
    to_integer,
    to_operand,
)
from looptir.ir.dtype import DType, as_dtype
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Expr, Load, Var
from looptir.ir.stmt import Annotations, AxisKind, Block, LoopKind, Reach, Store
from looptir.parser.source import Source


class Construct:
    """Base of the descriptions. `usage` shows the one place where each belongs."""

    usage: str


def _outside_a_script(construct: Construct) -> NoReturn:
    raise ScriptError(f"`{construct.usage}` works only in a @T.prim_func or a @T.macro")


class _Context(Construct):
    def __enter__(self) -> Any:
        _outside_a_script(self)

    def __exit__(self, *error: object) -> None:
        return None


class NewSize(Symbolic):
    """`T.int32()`: a size, or a variable for `T.Let`. An assignment gives it its name."""

    __slots__ = ()


class Declared(Symbolic):
    """A `NewSize` that has its name."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class ScalarType:
    """`T.float32` and its like: an annotation, and a way to write a literal, a cast or a size."""

    element_type: DType

    def __call__(
        self, value: Symbolic | float | str | None = None, *, is_size_var: bool = False
    ) -> Symbolic:
        dtype = as_dtype(self.element_type)
        if value is None:
            return NewSize(Var("n", dtype))
        if isinstance(value, str) and dtype.is_float:
            try:
                value = float(value)
            except ValueError:
                raise ScriptError(f"{describe(value)} is not a number") from None
        operand = to_operand(value)
        if isinstance(operand, int | float):
            return Symbolic(make.const(operand, dtype))
        return Symbolic(to_dtype(dtype, value))


@dataclass(frozen=True, slots=True)
class HandleType:
    """`T.handle`: a parameter that `T.match_buffer` describes."""

    def __call__(self, dtype: str = "", storage_scope: str = "global") -> HandleType:
        return self


@dataclass(frozen=True, slots=True, eq=False)
class BufferSpec(Construct):
    """A buffer as it was written. It is checked later, when its place in the script is known."""

    usage = "def f(A: T.Buffer(...))"
    shape: object
    dtype: object
    options: Mapping[str, object]


@dataclass(frozen=True, slots=True, eq=False)
class Allocation(_Context):
    usage = "B = T.alloc_buffer(...)"
    spec: BufferSpec
    in_place: bool = False  # it lives to the end of the body that it is in, and not of the block
    values: tuple[object, ...] | None = None  # those of a table of constants


@dataclass(frozen=True, slots=True, eq=False)
class Match(Construct):
    usage = "A = T.match_buffer(...)"
    source: Var | Region
    spec: BufferSpec


@dataclass(frozen=True, slots=True)
class LoopSpec:
    start: Expr
    stop: Expr
    step: int = 1
    kind: LoopKind = LoopKind.SERIAL
    thread: str | None = None
    annotations: Annotations = ()
    dtype: DType | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Loops(Construct):
    usage = "for ... in ...:"
    nest: tuple[LoopSpec, ...]

    def __iter__(self) -> Iterator[Any]:
        _outside_a_script(self)


def loop_bounds(start: object, stop: object, step: object) -> tuple[Expr, Expr, int]:
    """The arguments of `range`, checked."""
    if stop is None:
        start, stop = 0, start
    stride = 1 if step is None else make.constant_of(to_integer(step, "a loop's step"))
    if not stride:
        raise ScriptError(f"a loop's step must be a constant other than 0, not {describe(step)}")
    return to_integer(start, "a loop's start"), to_integer(stop, "a loop's end"), stride


@dataclass(frozen=True, slots=True, eq=False)
class BlockSpec(_Context):
    usage = "with T.block(...):"
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Init(_Context):
    usage = "with T.init():"


@dataclass(frozen=True, slots=True, eq=False)
class ScopedLet(_Context):
    usage = "with T.LetStmt(...) as x:"
    value: Expr
    double: Expr | None = None  # see `Symbolic`


@dataclass(frozen=True, slots=True, eq=False)
class Launch(_Context):
    """A bound loop around the rest of the body."""

    usage = "i = T.launch_thread(...)"
    loop: LoopSpec
    index: Var | None = None  # from `T.env_thread`


class ThreadIndex(Symbolic):
    """`T.env_thread(...)`: the index along an axis, under a `T.launch_thread` of it."""

    __slots__ = ("source", "thread")

    def __init__(self, thread: str, source: Var, value: Expr | None = None) -> None:
        super().__init__(value or source)
        self.thread, self.source = thread, source


@dataclass(frozen=True, slots=True, eq=False)
class Note(_Context):
    """`T.attr`. Only a reducer, for the `T.tvm_thread_allreduce` after it, has an effect."""

    usage = "T.attr(...), on a line of its own or in a `with`"
    reducer: Combiner | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Synchronization(Construct):
    usage = "T.tvm_storage_sync(...), on a line of its own"
    reach: Reach


@dataclass(frozen=True, slots=True, eq=False)
class AllReduction(Construct):
    usage = "T.tvm_thread_allreduce(...), on a line of its own"
    values: tuple[Expr, ...]
    condition: Expr
    results: tuple[Load, ...]
    threads: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class TileCall(Construct):
    usage = "a WMMA call, on a line of its own"
    tile: Callable[[Any], Block]  # given what is known of the fragments


@dataclass(frozen=True, slots=True, eq=False)
class AxisSpec(Construct):
    """Without a domain, the axis covers the loop that `value` is the variable of."""

    usage = "vi = T.axis.spatial(...)"
    kind: AxisKind
    value: Expr
    domain: tuple[Expr, Expr] | None = None
    dtype: DType | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Regions(Construct):
    usage = "T.reads(...) or T.writes(...), on a line of its own"
    is_write: bool
    regions: tuple[Region, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Where(Construct):
    usage = "T.where(...), on a line of its own"
    condition: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Assumption(Construct):
    usage = "T.assume(...), on a line of its own"
    condition: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Assertion(_Context):
    usage = "T.Assert(...), on a line of its own or after `with`"
    condition: object
    message: object


@dataclass(frozen=True, slots=True, eq=False)
class AtomicUpdate(Construct):
    usage = "T.atomic_add(...), on a line of its own or as `old = T.atomic_add(...)`"
    store: Store


@dataclass(frozen=True, slots=True, eq=False)
class Text:
    """An f-string with values that only a run can tell."""

    parts: tuple[str | Symbolic, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Printing(Construct):
    usage = "print(...), on a line of its own"
    values: tuple[object, ...]
    sep: object


def printing(*values: object, sep: object = " ") -> Printing:
    """Print a line each time that the function gets here, on any target."""
    return Printing(values, sep)


@dataclass(frozen=True, slots=True, eq=False)
class Evaluation(Construct):
    usage = "T.evaluate(...), on a line of its own"
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Attributes(Construct):
    usage = "T.block_attr(...) or T.func_attr(...), on a line of its own"
    of_function: bool
    annotations: Annotations


@dataclass(frozen=True, slots=True, eq=False)
class MetaValue(Construct):
    usage = "x = T.meta_var(...)"
    value: object

    def __iter__(self) -> Iterator[Any]:
        _outside_a_script(self)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Macro:
    """Statements that are parsed again at each call."""

    definition: ast.FunctionDef
    source: Source
    signature: inspect.Signature
    enclosing: Mapping[str, object]
    trusted: bool
    hygienic: bool

    def __call__(self, *args: object, **kwargs: object) -> MacroCall:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ScriptError(f"in the call of macro {self.definition.name}: {error}") from None
        bound.apply_defaults()
        return MacroCall(self, bound.arguments)


@dataclass(frozen=True, slots=True, eq=False)
class MacroCall(Construct):
    usage = "a macro's call, on a line of its own"
    macro: Macro
    arguments: Mapping[str, object]


@dataclass(frozen=True, slots=True, eq=False)
class Namespace:
    """What text sees in place of a module: these members, and nothing else."""

    name: str
    members: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Decorator:
    """What text sees in place of `T.prim_func`, `T.macro` and `I.ir_module`. It runs nothing."""

    kind: str
