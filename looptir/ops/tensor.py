"""Tensors with arithmetic, and what every operator does with them."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NoReturn

import numpy as np

from looptir import te
from looptir.ir import make
from looptir.ir.builder.operators import Symbolic, describe, to_expr
from looptir.ir.dtype import BOOL, FLOAT32, INT32, INT64, DType
from looptir.ir.errors import ScriptError
from looptir.ir.function import PrimFunc
from looptir.ops import sizes
from looptir.ops.sizes import Shape, Size, broadcast, known
from looptir.te.reduction import ReduceAxis
from looptir.te.tensor import Computed

Index = Sequence[Any]
_KEEP_BOOLS = ("add", "multiply", "maximum", "minimum", "clip")


def _operator(name: str, formula: Callable[[Any, Any], Any]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: arithmetic(name, formula, self, other)


def true_divide(a: Any, b: Any) -> Any:
    """Integers divide as float32."""
    if to_expr(a).dtype.is_float or to_expr(b).dtype.is_float:
        return a / b
    return te.const(a, FLOAT32) / b


class Tensor(te.Tensor):
    """A `te.Tensor` with NumPy's arithmetic. An index for each axis gives an element."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `numpy_scalar * tensor` come here.

    # movement.py and contraction.py, which import this class, attach these three.
    T: Tensor
    """`ops.transpose`: the axes in reverse order."""
    reshape: ClassVar[Callable[..., Tensor]]
    """`ops.reshape`, with the sizes one by one or in a tuple."""
    __matmul__: ClassVar[Callable[[Tensor, te.Tensor], Tensor]]

    __add__ = _operator("add", operator.add)
    __radd__ = _operator("add", lambda a, b: b + a)
    __sub__ = _operator("subtract", operator.sub)
    __rsub__ = _operator("subtract", lambda a, b: b - a)
    __mul__ = _operator("multiply", operator.mul)
    __rmul__ = _operator("multiply", lambda a, b: b * a)
    __truediv__ = _operator("divide", true_divide)
    __rtruediv__ = _operator("divide", lambda a, b: true_divide(b, a))
    __floordiv__ = _operator("floor_divide", operator.floordiv)
    __rfloordiv__ = _operator("floor_divide", lambda a, b: b // a)
    __mod__ = _operator("remainder", operator.mod)
    __rmod__ = _operator("remainder", lambda a, b: b % a)
    __pow__ = _operator("power", operator.pow)
    __rpow__ = _operator("power", lambda a, b: b**a)
    __and__ = __rand__ = _operator("bitwise_and", operator.and_)
    __or__ = __ror__ = _operator("bitwise_or", operator.or_)
    __xor__ = __rxor__ = _operator("bitwise_xor", operator.xor)
    __lshift__ = _operator("left_shift", operator.lshift)
    __rlshift__ = _operator("left_shift", lambda a, b: b << a)
    __rshift__ = _operator("right_shift", operator.rshift)
    __rrshift__ = _operator("right_shift", lambda a, b: b >> a)
    __eq__ = _operator("equal", operator.eq)  # type: ignore[assignment]
    __ne__ = _operator("not_equal", operator.ne)  # type: ignore[assignment]
    __hash__ = te.Tensor.__hash__
    __lt__ = _operator("less", operator.lt)
    __le__ = _operator("less_equal", operator.le)
    __gt__ = _operator("greater", operator.gt)
    __ge__ = _operator("greater_equal", operator.ge)

    def __getitem__(self, key: object) -> Any:
        keys = key if isinstance(key, tuple | list) else [key]
        if any(part is None or part is ... or isinstance(part, slice) for part in keys):
            return sliced(self, keys)
        return super().__getitem__(key)

    def astype(self, dtype: Any) -> Tensor:
        """`ops.cast`."""
        return cast(self, dtype)

    def __neg__(self) -> Tensor:
        return elementwise("negative", operator.neg, self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", operator.abs, self)

    def __invert__(self) -> Tensor:
        return elementwise("invert", operator.invert, self)

    def __rmatmul__(self, other: te.Tensor) -> Tensor:
        return as_tensor("matmul", other) @ self

    def __bool__(self) -> NoReturn:
        raise ScriptError(f"{self.name} has no values yet, so Python cannot branch; use ops.where")


Operand = te.Tensor | Symbolic | float


def placeholder(
    shape: Size | Sequence[Size],
    dtype: Any = "float32",
    name: str = "input",
    *,
    strides: Sequence[Size] | None = None,
    distinct: bool = False,
    distinct_rows: bool = False,
    sorted: bool = False,
) -> Tensor:
    """An input. A size may be a `te.var`, which each call reads off its arrays."""
    facts = {"distinct": distinct, "distinct_rows": distinct_rows, "sorted": sorted}
    return Tensor(te.placeholder(shape, dtype, name, strides=strides, **facts).buffer)


def function(
    inputs: Sequence[te.Tensor | Symbolic],
    outputs: te.Tensor | Sequence[te.Tensor],
    name: str = "main",
) -> PrimFunc:
    """The function that takes the inputs and then the outputs, which it writes in place.

    An output that updates an input, as `inplace=True` gives, is no further parameter.
    """
    if not isinstance(inputs, tuple | list):
        raise ScriptError(f"function: the inputs are a list, not {describe(inputs)}")
    if not isinstance(name, str) or not name.isidentifier():
        raise ScriptError(f"function: the name must be an identifier, not {describe(name)}")
    for given in inputs:
        if isinstance(given, te.Tensor) and isinstance(given.buffer, Computed):
            raise ScriptError(f"function: {given.name} is computed, so it cannot be an input")
    results: list[Tensor] = []
    for output in outputs if isinstance(outputs, tuple | list) else [outputs]:
        result = as_tensor("function", output)
        repeated = any(result.buffer is earlier.buffer for earlier in results)
        if repeated or not isinstance(result.buffer, Computed):  # Each needs memory of its own.
            result = elementwise("copy", lambda value: value, result)
        results.append(result)
    if not results:
        raise ScriptError("function: there is no output")
    return replace(te.create_prim_func([*inputs, *results]), name=name)


def as_tensor(op: str, value: object, wanted: str = "a tensor") -> Tensor:
    if not isinstance(value, te.Tensor):
        advice = "; make an input with ops.placeholder, and pass arrays to the compiled function"
        is_data = isinstance(value, list | tuple) or hasattr(value, "__dlpack__")
        raise ScriptError(f"{op} takes {wanted}, not {describe(value)}{advice if is_data else ''}")
    return Tensor(value.buffer)


def checked_flag(op: str, role: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_):
        raise ScriptError(f"{op}: {role} is True or False, not {describe(value)}")
    return bool(value)


def checked_number(op: str, role: str, value: Any) -> float:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    plain = value.item() if isinstance(value, np.generic) else value
    if not is_number or isinstance(value, bool) or not abs(plain) <= sys.float_info.max:
        raise ScriptError(f"{op}: {role} must be a finite number, not {describe(value)}")
    return float(value)


def define(
    name: str, shape: Shape, formula: Callable[[Index], Any], indices: Sequence[str] | None = None
) -> Tensor:
    """`te.compute`, for a formula that takes its indices as one tuple. `indices` names them."""

    def spread(*index: Symbolic) -> Any:
        try:
            return formula(index)
        except ScriptError as error:
            raise ScriptError(f"{name}: {error}") from None

    if indices is not None:
        named = [inspect.Parameter(index, inspect.Parameter.POSITIONAL_ONLY) for index in indices]
        vars(spread)["__signature__"] = inspect.Signature(named)
    return Tensor(te.compute(shape, spread, name).buffer)


def element(operand: Operand, index: Index) -> Any:
    """What an operand holds at an index of the shape that it is broadcast to."""
    if not isinstance(operand, te.Tensor):
        return operand
    pairs = zip(operand.shape, index[len(index) - operand.ndim :], strict=True)
    return operand[[0 if known(size) == 1 else position for size, position in pairs]]


def elementwise(name: str, formula: Callable[..., Any], *operands: Operand) -> Tensor:
    """`formula` of the operands' elements, with broadcasting."""
    scalars = Symbolic | int | float | np.generic
    values = [x.item() if isinstance(x, np.generic) else x for x in operands]
    wanted = "tensors and numbers"
    tensors = [as_tensor(name, x, wanted) for x in values if not isinstance(x, scalars)]
    shape = broadcast(name, *(x.shape for x in tensors or [as_tensor(name, values[0])]))
    return define(name, shape, lambda index: formula(*(element(x, index) for x in values)))


def arithmetic(
    name: str, formula: Callable[..., Any], *operands: Operand, first: int = 0
) -> Tensor:
    """`elementwise`, with PyTorch's promotion among the operands from `first` on."""

    def promoted(*values: Any) -> Any:
        places = range(first, len(values))
        tensors = [n for n in places if isinstance(operands[n], te.Tensor)]
        dtype = functools.reduce(make.common_dtype, (values[n].dtype for n in tensors), BOOL)
        kinds = {to_expr(values[n]).dtype.kind for n in places} if dtype == BOOL else set()
        if kinds - {"bool"} == {"int"}:
            dtype, tensors = INT64, list(places)
        changed = {n for n in tensors if getattr(values[n], "dtype", None) != dtype}
        result = formula(*(te.const(x, dtype) if n in changed else x for n, x in enumerate(values)))
        return result.astype(BOOL) if kinds == {"bool"} and name in _KEEP_BOOLS else result

    return elementwise(name, promoted, *operands)


def cast(x: te.Tensor, dtype: Any) -> Tensor:
    """Convert each element: floats round to nearest even, integers wrap, and fp8 saturates."""
    converted = elementwise("cast", lambda value: value.astype(dtype), as_tensor("cast", x))
    settled = getattr(x.buffer, "double", None) is None
    return Tensor(x.buffer) if converted.dtype == x.dtype and settled else converted


def reduced(reducer: Callable[..., Any], value: Symbolic, axes: Sequence[ReduceAxis]) -> Any:
    """`value` reduced over any number of axes."""
    return reducer(value, axes) if axes else value


def wide(dtype: DType) -> DType:
    """The dtype that sums of `dtype` are kept in."""
    return dtype if dtype.bits >= 32 else FLOAT32 if dtype.is_float else INT32


def float_dtypes(dtype: DType) -> tuple[DType, DType]:
    """For a function of real numbers: the dtype to work in, and that of the result."""
    return (wide(dtype), dtype) if dtype.is_float else (FLOAT32, FLOAT32)


def sliced(x: Tensor, keys: Sequence[Any]) -> Tensor:
    """NumPy's basic indexing: integers, slices, `...` and `None`."""
    shape: list[Size] = []
    sources: list[tuple[int, int, int | None]] = []  # start, step, and the result's axis
    for key in _spelled_out(x, keys):
        if key is None:
            shape.append(1)
        elif isinstance(key, slice):
            start, step, count = _span(x, len(sources), key)
            sources.append((start, step, len(shape)))
            shape.append(count)
        else:
            sources.append((_position(x, len(sources), key), 0, None))

    def formula(index: Index) -> Any:
        return x[[start + (0 if n is None else step * index[n]) for start, step, n in sources]]

    return define("slice", tuple(shape), formula)


def _spelled_out(x: Tensor, keys: Sequence[Any]) -> list[Any]:
    dots = [position for position, key in enumerate(keys) if key is ...]
    missing = x.ndim - sum(key is not None and key is not ... for key in keys)
    if missing < 0 or len(dots) > 1:
        raise ScriptError(f"slice: {x.name} takes up to {x.ndim} index(es), and one `...`")
    at = dots[0] if dots else len(keys)
    return [*keys[:at], *[slice(None)] * missing, *keys[at + 1 :]]


def _span(x: Tensor, axis: int, key: slice) -> tuple[int, int, Size]:
    given = [part for part in (key.start, key.stop, key.step) if part is not None]
    if not sizes.integers("slice", "a start, a stop and a step", given):
        return 0, 1, x.shape[axis]
    if key.step == 0:
        raise ScriptError("slice: a step cannot be zero")
    taken = range(_length(x, axis))[key]
    return taken.start, taken.step, len(taken)


def _position(x: Tensor, axis: int, key: object) -> int:
    (position,), length = sizes.integers("slice", "an index", [key]), _length(x, axis)
    if not -length <= position < length:
        raise ScriptError(f"slice: axis {axis} of {x.name} has {length} elements, so no {position}")
    return position % length


def _length(x: Tensor, axis: int) -> int:
    if (length := known(x.shape[axis])) is None:
        raise ScriptError(
            f"slice: axis {axis} of {x.name} has the symbolic size {x.shape[axis]}, which a call "
            "may make too short; take it whole with `:`, or write the formula with te.compute"
        )
    return length
