"""The members of `T` that make statements: functions, buffers, blocks and loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, overload

import numpy as np

from looptir.ir import expr, make
from looptir.ir.annotations import to_annotations
from looptir.ir.atomics import atomic_store, misfit
from looptir.ir.builder.operators import (
    BufferView,
    Region,
    Symbolic,
    describe,
    element_dtype,
    lanes_of,
    to_dtype,
    to_expr,
    to_operand,
    to_shape,
    without_lanes,
)
from looptir.ir.dtype import HANDLE, DType
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Address, Const, Load
from looptir.ir.function import PrimFunc
from looptir.ir.scalar import COMPARE_AND_SWAP
from looptir.ir.stmt import LoopKind
from looptir.parser import constructs
from looptir.parser.constructs import BufferSpec, Loops, LoopSpec, Macro, loop_bounds
from looptir.parser.function import parse_function, parse_macro
from looptir.parser.state import spelled_out
from looptir.parser.threads import checked_axis

Index = Symbolic | int
Shape = Index | str | Sequence[Index | str]
Body = Callable[..., object]


@overload
def prim_func(func: Body, /) -> PrimFunc: ...
@overload
def prim_func(
    *,
    private: bool = False,
    check_well_formed: bool = True,
    s_tir: bool = True,
    name: str | None = None,
) -> Callable[[Body], PrimFunc]: ...
def prim_func(
    func: Body | None = None,
    /,
    *,
    private: bool = False,
    check_well_formed: bool = True,
    s_tir: bool = True,
    name: str | None = None,
) -> PrimFunc | Callable[[Body], PrimFunc]:
    """Read a Python function as a loop nest. Python never runs its body.

    `check_well_formed=False` skips the search for indices out of bounds and for wrong claims about
    axes and regions, and runs an init only where every reduce axis is zero and `T.where` holds.
    `private` and `s_tir` have no effect.
    """

    def decorate(function: Body) -> PrimFunc:
        try:
            return parse_function(function, name, check_well_formed)
        except ScriptError as error:
            error.__traceback__ = None  # It names its own place; the parser's frames would bury it.
            raise

    return decorate if func is None else decorate(func)


@overload
def macro(func: Body, /) -> Macro: ...
@overload
def macro(*, hygienic: bool = True) -> Callable[[Body], Macro]: ...
def macro(func: Body | None = None, /, *, hygienic: bool = True) -> Macro | Callable[[Body], Macro]:
    """Statements to inline at each call. Unless `hygienic`, they also see the caller's names."""

    def decorate(function: Body) -> Macro:
        return parse_macro(function, hygienic)

    return decorate if func is None else decorate(func)


class BufferType:
    """`T.Buffer(shape, dtype)`: a parameter's annotation. Options are as for `alloc_buffer`."""

    def __call__(self, shape: Shape, dtype: Any = "float32", **options: object) -> Any:
        return BufferSpec(shape, dtype, options)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str):
            return self(*key)
        return self(key)

    def __iter__(self) -> NoReturn:  # Python would otherwise index it for ever.
        raise ScriptError("T.Buffer is not a sequence; call it with a shape")


def alloc_buffer(shape: Shape, dtype: Any = "float32", **options: object) -> Any:
    """A buffer that lives as long as the block, and whose contents start undefined.

    The options are `scope`, `strides`, `layout` and `storage_align`.
    """
    return constructs.Allocation(BufferSpec(shape, dtype, options))


def decl_buffer(shape: Shape, dtype: Any = "float32", data: Any = None, **options: object) -> Any:
    """A name and a shape for the memory at `data`; without that, for new memory."""
    return constructs.Allocation(BufferSpec(shape, dtype, {**options, "data": data}), in_place=True)


def allocate(
    extents: Shape,
    dtype: Any,
    scope: str = "global",
    condition: Any = True,
    annotations: Any = None,
) -> Any:
    """Memory for `T.decl_buffer`, which lives to the end of the body that it is in."""
    element, lanes = without_lanes(dtype)
    size = Symbolic(functools.reduce(make.mul, to_shape(extents), make.as_expr(lanes)))
    spec = BufferSpec(size, element, {"scope": scope or "global"})
    return constructs.Allocation(spec, in_place=True)


def allocate_const(data: Any, dtype: Any, extents: Shape, annotations: Any = None) -> Any:
    """`T.allocate`, of a table that holds the numbers `data`."""
    return replace(allocate(extents, dtype), values=tuple(np.asarray(data, object).flat))


def Var(name: str, dtype: Any = "int32") -> Symbolic:
    """`T.int32()` and its like. The variable takes the name that it is assigned to."""
    return constructs.ScalarType(element_dtype(dtype))()


def match_buffer(
    param: Any, shape: Shape | None = None, dtype: Any = None, **options: object
) -> Any:
    """Describe a `T.handle` parameter (float32 by default), or name a region of a buffer."""
    spec = BufferSpec(shape, dtype, options)
    if isinstance(param, Symbolic) and isinstance(param.expr, expr.Var) and param.dtype == HANDLE:
        return constructs.Match(param.expr, spec)
    return constructs.Match(_region(param, "a handle or a region"), spec)


def _region(value: object, expected: str) -> Region:
    value = spelled_out(value)
    if isinstance(value, Region):
        return value
    if isinstance(value, BufferView):
        return value.whole()
    if isinstance(value, Symbolic) and isinstance(load := value.expr, Load):
        if lanes_of(load) > 1:
            return BufferView(load.buffer).whole()
        return Region(load.buffer, load.indices, (Const(1),) * len(load.indices))
    raise ScriptError(f"expected {expected} such as A[i, 0:16], not {describe(value)}")


def _regions(values: Sequence[object]) -> Iterator[Region]:
    for value in values:
        for member in value if isinstance(value, tuple | list) else (value,):
            yield _region(member, "a region")


def block(name: str = "") -> constructs.BlockSpec:
    """`with T.block(name):` is a unit of scheduling."""
    if not isinstance(name, str):
        raise ScriptError(f"a block's name is a string, not {describe(name)}")
    return constructs.BlockSpec(str(name))


def init() -> constructs.Init:
    """`with T.init():` runs first, when every reduce axis is at its first value."""
    return constructs.Init()


def reads(*regions: Any) -> constructs.Regions:
    """What the block reads, in the order that primitives number it. It is checked."""
    return constructs.Regions(False, tuple(_regions(regions)))


def writes(*regions: Any) -> constructs.Regions:
    """What the block writes, in the order that primitives number it. It is checked."""
    return constructs.Regions(True, tuple(_regions(regions)))


def where(predicate: Symbolic | bool) -> constructs.Where:
    """Run the block only where `predicate` holds."""
    return constructs.Where(make.as_condition(to_operand(predicate)))


def assume(cond: Symbolic | bool) -> constructs.Assumption:
    """Refuse any call whose sizes and scalars do not meet the condition."""
    return constructs.Assumption(make.as_condition(to_operand(cond)))


def Assert(condition: Symbolic | bool, message: str | None = None) -> constructs.Assertion:
    """`assert condition, message`, as a call or after `with`."""
    return constructs.Assertion(condition, message)


def block_attr(attrs: Mapping[str, object]) -> constructs.Attributes:
    """Annotate the block."""
    return constructs.Attributes(False, to_annotations(attrs))


def func_attr(attrs: Mapping[str, object]) -> constructs.Attributes:
    """Annotate the function."""
    return constructs.Attributes(True, to_annotations(attrs))


def meta_var(value: object) -> Any:
    """Bind names to values, and leave no statement unless a store may change what they read."""
    return constructs.MetaValue(value)


def LetStmt(value: Symbolic | float) -> constructs.ScopedLet:
    """`with T.LetStmt(value) as x:` is a local binding that ends with the `with`."""
    return constructs.ScopedLet(to_expr(value), getattr(value, "double", None))


class Atomic:
    """`T.atomic_add(A[i], x)` and its like: an update that no other thread can come between.

    Its value, which only `old = ...` can take, is what the element held. `T.atomic_cas(A[i],
    expected, new)` stores only where that is `expected`.
    """

    def __init__(self, op: str) -> None:
        self._op = op

    def __call__(self, element: Symbolic, *operands: Symbolic | float) -> Any:
        op, place = self._op, getattr(spelled_out(element), "expr", None)
        if not isinstance(place, Load | Address):
            raise ScriptError(f"T.{op} takes an element such as A[i], not {describe(element)}")
        dtype, count = place.buffer.dtype, 2 if op == COMPARE_AND_SWAP else 1
        if len(operands) != count:
            raise ScriptError(f"T.{op} takes an element and {count} value(s), not {len(operands)}")
        if problem := misfit(op, dtype):
            raise ScriptError(problem)
        if not dtype.is_float and any(to_expr(x).dtype.is_float for x in operands):
            raise ScriptError(
                f"T.{op} of a float on {dtype} would drop the fraction; use .astype()"
            )
        values = (to_dtype(dtype, operand) for operand in operands)
        return constructs.AtomicUpdate(atomic_store(op, Load(place.buffer, place.indices), *values))


def integer_dtype(spelling: str | None) -> DType | None:
    dtype = None if spelling is None else element_dtype(spelling)
    if dtype is not None and not dtype.is_integer:
        raise ScriptError(f"a loop variable or an axis is an integer, not a {dtype}")
    return dtype


class RangeOfKind:
    """`T.serial`, `T.parallel`, `T.vectorized` or `T.unroll`: `range` with a kind."""

    def __init__(self, kind: LoopKind) -> None:
        self._kind = kind

    def __call__(
        self,
        start: Index,
        stop: Index | None = None,
        step: int | None = None,
        *,
        annotations: Mapping[str, object] | None = None,
        dtype: str | None = None,
    ) -> Loops:
        bounds, pairs = loop_bounds(start, stop, step), to_annotations(annotations)
        return Loops((LoopSpec(*bounds, self._kind, None, pairs, integer_dtype(dtype)),))


serial = RangeOfKind(LoopKind.SERIAL)
parallel = RangeOfKind(LoopKind.PARALLEL)
vectorized = RangeOfKind(LoopKind.VECTORIZED)
unroll = RangeOfKind(LoopKind.UNROLLED)


def thread_binding(
    start: Index,
    stop: Index | str | None = None,
    thread: str | None = None,
    *,
    annotations: Mapping[str, object] | None = None,
    dtype: str | None = None,
) -> Loops:
    """A loop whose iterations are the indices of a hardware axis, such as "threadIdx.x"."""
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    thread = checked_axis(thread)
    bounds, pairs = loop_bounds(start, stop, None), to_annotations(annotations)
    return Loops((LoopSpec(*bounds, LoopKind.THREAD_BINDING, thread, pairs, integer_dtype(dtype)),))


def grid(*extents: Index) -> Loops:
    """Nested serial loops, outermost first."""
    return Loops(tuple(LoopSpec(*loop_bounds(extent, None, None)) for extent in extents))


def target(target_config: Any, host: Any = None) -> str:
    """A target's kind, as a note. `build` is told the target."""
    return str(target_config.get("kind") if isinstance(target_config, dict) else target_config)
