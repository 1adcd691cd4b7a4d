"""Expressions and buffers as a user's Python sees them: with operators."""

from __future__ import annotations

import contextlib
import functools
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import numpy as np

from looptir.ir import make, visit
from looptir.ir.arith.widths import widened
from looptir.ir.dtype import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HANDLE,
    INT32,
    INT64,
    DType,
    Number,
    as_dtype,
)
from looptir.ir.errors import ArgumentError, ScriptError
from looptir.ir.expr import FACTS, Binary, BinaryOp, Buffer, Const, Expr, Load, Var
from looptir.ir.make import Operand
from looptir.ir.scalar import evaluate

_MAX_INTEGER_POWER = 8
_MAX_LANES = 64


def describe(value: object) -> str:
    """A short account of any value, for a message."""
    if isinstance(value, Symbolic | Expr):
        text = str(value)
        return f"`{text if len(text) <= 60 else text[:57] + '...'}` ({value.dtype})"
    if isinstance(value, BufferView):
        return f"the buffer {value.name}"
    if value is None or isinstance(value, int | float | str | tuple | list | dict):
        return reprlib.repr(value)
    return f"a {type(value).__name__}"


def to_operand(value: object) -> Operand:
    """What a user's value means in arithmetic. A Python number stays one, so that it can adapt."""
    if isinstance(value, Symbolic):
        if value.expr.dtype == HANDLE:
            raise ScriptError(f"`{value}` is a handle; give it to T.match_buffer to get a buffer")
        return value.expr
    if isinstance(value, np.generic) and value.dtype.kind in "biufV":
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, int | float):  # Subclasses, such as enums, would print as themselves.
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Expr):
        return value
    if isinstance(value, Region):
        return value.vector()
    if isinstance(value, BufferView):
        raise ScriptError(f"{describe(value)} is not a number; index it to get an element")
    if isinstance(usage := getattr(type(value), "usage", None), str):
        raise ScriptError(f"expected a number or an expression; this belongs in `{usage}`")
    raise ScriptError(f"expected a number or an expression, not {describe(value)}")


def to_expr(value: object) -> Expr:
    return make.as_expr(to_operand(value))


def to_dtype(dtype: DType, value: object) -> Expr:
    """A user's value, converted."""
    if isinstance(value, Symbolic) and value.double is not None and _is_wider(dtype, value.dtype):
        return make.cast(dtype, value.double)
    return make.cast(dtype, to_operand(value))


def _is_wider(a: DType, b: DType) -> bool:
    return a.is_float and a.bits > b.bits


def _is_unrounded(value: object) -> TypeGuard[Symbolic]:
    """Whether it is a result of `choose` that keeps a number which its dtype cannot hold."""
    return isinstance(value, Symbolic) and value.double is not None and value.dtype.bits < 32


def choose(build: Callable[..., Expr], *values: object) -> Symbolic:
    """`calculate`, where the result is one of `values`: a minimum, a maximum or a selection."""
    result = calculate(build, *values)
    if result.dtype.is_float and result.dtype.bits < 32:
        numbers = (x for x in map(to_operand, values) if isinstance(x, int | float))
        loses = any(make.is_lost_in(result.dtype, number) for number in numbers)
        if loses or any(map(_is_unrounded, values)):
            return Symbolic(result.expr, build(*(to_dtype(FLOAT32, value) for value in values)))
    return result


def calculate(build: Callable[..., Expr], *values: object) -> Symbolic:
    """`build` of a user's values. A float that no operand gave a dtype can still become float64."""
    operands = [to_operand(value) for value in values]
    if any(isinstance(x, float) or (isinstance(x, Expr) and x.dtype.is_float) for x in operands):
        values = tuple(map(_unwrapped, values))
        if any(isinstance(x, Expr) and _is_wider(x.dtype, FLOAT16) for x in operands):
            values = tuple(x.astype(FLOAT32) if _is_unrounded(x) else x for x in values)
        operands = [to_operand(value) for value in values]
    typed = [
        operand.dtype
        for value, operand in zip(values, operands, strict=True)
        if not isinstance(operand, int | float)
        and operand.dtype.is_float
        and not (isinstance(value, Symbolic) and value.double and operand.dtype == FLOAT32)
    ]
    if FLOAT64 not in typed:
        expr = build(*operands)
        if typed or expr.dtype != FLOAT32:
            return Symbolic(expr)
    double = build(*(to_dtype(FLOAT64, value) for value in values))
    return Symbolic(double) if typed else Symbolic(expr, double)


def _unwrapped(value: object) -> object:
    """Beside a float, a product of sizes, as in `total / (m * n)`, is exact as in Python."""
    match value:
        case Symbolic(expr=Binary("*") as product) if product.dtype == INT32:
            if len(visit.variables(product)) > 1 and not visit.loads(product):
                return Symbolic(widened(product))
    return value


def operate(op: BinaryOp, a: object, b: object) -> Symbolic:
    return (choose if op in ("min", "max") else calculate)(functools.partial(make.binary, op), a, b)


def to_integer(value: object, role: str) -> Expr:
    """An integer expression; `role` says what it is for, as in "an index"."""
    expr = to_expr(value)
    if not expr.dtype.is_integer:
        raise ScriptError(f"{role} must be an integer, not {describe(value)}")
    return expr


def checked_facts(
    name: str, dtype: DType, rank: int, options: Mapping[str, object]
) -> tuple[str, ...]:
    """The facts that are set among a buffer's options."""
    facts = tuple(fact for fact in FACTS if options.get(fact, False) is not False)
    for fact in facts:
        if options[fact] is not True:
            raise ScriptError(f"{fact}= is True or False, not {describe(options[fact])}")
        if not dtype.is_integer or not rank:
            raise ScriptError(f"{fact}=True is for an array of integers, and {name} is none")
    return facts


def to_shape(value: object, role: str = "a size") -> tuple[Expr, ...]:
    """A sequence of sizes, or one alone, as a tuple of expressions."""
    sizes = value if isinstance(value, tuple | list) else (value,)
    shape = tuple(to_integer(size, role) for size in sizes)
    for size in shape:
        if (make.constant_of(size) or 0) < 0:
            raise ScriptError(f"{role} cannot be negative, but one is {size}")
    return shape


def from_expr(expr: Expr) -> Symbolic | int:
    """A size or an index for Python to use: a plain integer where that loses nothing."""
    return int(expr) if isinstance(expr, Const) and expr.dtype == INT32 else Symbolic(expr)


def counter_dtype(extent: Expr) -> DType:
    """The dtype of a loop variable or an axis that counts up to `extent`."""
    return INT64 if extent.dtype.bits == 64 else INT32


def difference(stop: Expr, start: Expr) -> Expr:
    """`stop - start`, with the terms that both have cancelled."""
    if make.constant_of(start) == 0:
        return stop
    stop, start = make.unify(stop, start)
    dtype = stop.dtype
    one = Const(1, dtype)
    terms: dict[Expr, int] = {}
    pending = [(start, -1), (stop, 1)]
    while pending:
        expr, scale = pending.pop()
        match expr:
            case Binary("+" | "-" as op, a, b):
                pending += [(b, scale if op == "+" else -scale), (a, scale)]
            case Binary("*", a, Const(factor)) | Binary("*", Const(factor), a):
                pending.append((a, scale * int(factor)))
            case Const(value):
                terms[one] = terms.get(one, 0) + scale * int(value)
            case _:
                terms[expr] = terms.get(expr, 0) + scale
    result: Expr = Const(0, dtype)
    for term, scale in sorted(terms.items(), key=lambda pair: (pair[1] < 0, pair[0] == one)):
        if scale:
            scaled = make.mul(term, make.cast(dtype, abs(scale)))
            result = make.add(result, scaled) if scale > 0 else make.sub(result, scaled)
    return result


def power(base: Operand, exponent: Operand) -> Expr:
    """`base ** exponent`: a product for an integer base, so that it stays an integer."""
    if make.as_expr(base).dtype.is_float or make.as_expr(exponent).dtype.is_float:
        return make.call("pow", base, exponent)
    count = make.constant_of(make.as_expr(exponent))
    if count is None or not 0 <= count <= _MAX_INTEGER_POWER:
        raise ScriptError(
            f"`**` on integers needs a constant exponent from 0 to {_MAX_INTEGER_POWER}; "
            "cast to a float, or use `<<` for a power of two"
        )
    result = make.cast(make.as_expr(base).dtype, 1)
    for _ in range(count):
        result = make.mul(result, base)
    return result


def _operator(op: BinaryOp, reflected: bool = False) -> Callable[[Symbolic, object], Symbolic]:
    def apply(self: Symbolic, other: object) -> Symbolic:
        return operate(op, other, self) if reflected else operate(op, self, other)

    return apply


class Symbolic:
    """A value that is known only when the program runs. Operators on it build expressions.

    A float made only of Python numbers and integers, such as `1.0 / n`, is a float32. It keeps in
    `double` how to work it out in float64, for when it meets one. Likewise a narrow float such as
    `T.max(h, 1e-10)` keeps a float32 there.
    """

    __slots__ = ("double", "expr")
    __array_ufunc__ = None  # Makes `numpy_scalar * symbolic` come here.

    def __init__(self, expr: Expr, double: Expr | None = None) -> None:
        self.expr, self.double = expr, double

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def astype(self, dtype: object) -> Symbolic:
        return Symbolic(to_dtype(element_dtype(without_lanes(dtype)[0]), self))

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")

    def __eq__(self, other: object) -> Symbolic:  # type: ignore[override]
        return _operator("==")(self, other)

    def __ne__(self, other: object) -> Symbolic:  # type: ignore[override]
        return _operator("!=")(self, other)

    def __hash__(self) -> int:
        if isinstance(self.expr, Var) and self.dtype.is_float:  # a key that `tir.Let` will bind
            return hash(self.expr)
        advice = "compare it with ==, or keep the table in a buffer"
        return hash(self._known("a set or a dict cannot look it up", advice))

    def __divmod__(self, other: object) -> tuple[Symbolic, Symbolic]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Symbolic, Symbolic]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __pow__(self, other: object) -> Symbolic:
        return calculate(power, self, other)

    def __rpow__(self, other: object) -> Symbolic:
        return calculate(power, other, self)

    def __pos__(self) -> Symbolic:
        return self

    def __neg__(self) -> Symbolic:
        return calculate(make.negate, self)

    def __abs__(self) -> Symbolic:
        return calculate(functools.partial(make.call, "abs"), self)

    def __invert__(self) -> Symbolic:
        if self.dtype == BOOL:
            return Symbolic(make.logical_not(self.expr))
        return Symbolic(make.call("~", to_operand(self)))

    def __bool__(self) -> bool:
        advice = "use T.if_then_else, T.min or T.max, and `&`, `|` and `~` between conditions"
        return bool(self._known("Python cannot branch on it", advice))

    def __index__(self) -> int:
        advice = "write the loop in the script, or cast with .astype()"
        value = self._known("Python cannot use it as an integer", advice)
        if isinstance(value, float):
            raise ScriptError(f"{value} is not an integer")
        return int(value)

    def __float__(self) -> float:
        advice = "use T.exp, T.sqrt and the like, or cast with .astype()"
        return float(self._known("Python cannot use it as a float", advice))

    def _known(self, problem: str, advice: str) -> Number:
        with contextlib.suppress(ArgumentError):  # It has a variable or a load.
            return evaluate(self.double or self.expr, {})
        raise ScriptError(f"{describe(self)} is known only at run time, so {problem}; {advice}")

    def __repr__(self) -> str:
        return str(self.expr)


def element_dtype(spelling: object) -> DType:
    """The dtype that a user means by a name, a NumPy dtype or a type such as `T.float32`."""
    named = getattr(spelling, "element_type", None)
    dtype = as_dtype(named if isinstance(named, DType) else spelling)
    if dtype == HANDLE:
        raise ScriptError("a handle is not an element type")
    return dtype


# A vector is an expression of the variable that counts its lanes, so every operator takes one.
LANES = {count: Var("lane", is_count=True) for count in range(2, _MAX_LANES + 1)}


def lane(count: object) -> Var:
    number = make.constant_of(to_integer(count, "a number of lanes"))
    if number not in LANES:
        raise ScriptError(f"a vector has 2 to {_MAX_LANES} lanes, not {describe(count)}")
    return LANES[number]


def lanes_of(*exprs: Expr) -> int:
    """1 unless they are vectors."""
    names = (var for var in visit.variables(*exprs) if var.name == "lane")
    counts = {count for var in names for count in LANES if LANES[count] is var}
    if len(counts) > 1:
        raise ScriptError(f"this mixes vectors of {' and '.join(map(str, sorted(counts)))} lanes")
    return max(counts, default=1)


def without_lanes(spelling: object) -> tuple[object, int]:
    """("float32", 4) of "float32x4"."""
    found = re.fullmatch(r"(\w+)x([1-9]\d?)", spelling) if isinstance(spelling, str) else None
    return (found[1], int(found[2])) if found else (spelling, 1)


@dataclass(frozen=True, slots=True)
class Region:
    """A box of a buffer's elements: what indexing with slices gives."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    def vector(self) -> Load:
        if sum(extent != 1 for extent in self.extents) > 1:
            raise ScriptError("as a value, a region has one slice; write loops for more")
        steps = (0 if extent == 1 else lane(Symbolic(extent)) for extent in self.extents)
        return Load(self.buffer, tuple(map(make.add, self.starts, steps)))


def _count(sizes: Sequence[Expr]) -> Expr:
    """Their product, in 64 bits if it is a constant that needs them."""
    wide = functools.reduce(make.mul, sizes, make.cast(INT64, 1))
    if (make.constant_of(wide) or 0) > INT32.highest:
        return wide
    return functools.reduce(make.mul, sizes, make.as_expr(1))


def _may_wrap(index: Expr, extent: Expr) -> bool:
    """Whether a valid index may pass 32 bits, in arithmetic that no size makes exact."""
    if isinstance(extent, Const):
        return extent.value > INT32.highest
    if not visit.loads(index):
        return False
    parts = visit.walk_expr(extent)
    return extent.dtype.bits == 64 or any(isinstance(x, Binary) and x.op == "*" for x in parts)


def ramp_of(key: slice) -> slice | Symbolic:
    """A slice with a step is the indices of a vector."""
    step = make.constant_of(to_integer(key.step, "a slice's step"))
    if step == 1:
        return slice(key.start, key.stop)
    start, stop = (
        to_integer(end, "an end of a slice with a step") for end in (key.start, key.stop)
    )
    span = make.constant_of(difference(stop, start))
    if not step or span is None:
        raise ScriptError("a slice with a step has a constant length, and a constant step but 0")
    return Symbolic(make.add(start, make.mul(lane(-(-span // step)), step)))


class BufferView:
    """A buffer, or the part of it that starts at `origin`, which Python can index.

    A view with fewer dimensions than its buffer spans the buffer's last ones.
    """

    __slots__ = ("buffer", "extents", "name", "origin")

    def __init__(
        self,
        buffer: Buffer,
        name: str | None = None,
        origin: tuple[Expr, ...] | None = None,
        extents: tuple[Expr, ...] | None = None,
    ) -> None:
        self.buffer = buffer
        self.name = buffer.name if name is None else name
        self.origin = (Const(0),) * len(buffer.shape) if origin is None else origin
        self.extents = buffer.shape if extents is None else extents

    @property
    def shape(self) -> tuple[Symbolic | int, ...]:
        """A constant size is a Python integer."""
        return tuple(map(from_expr, self.extents))

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.extents)

    @property
    def dtype(self) -> DType:
        """The element type, which compares equal to its name."""
        return self.buffer.dtype

    @property
    def strides(self) -> tuple[Symbolic | int, ...]:
        """In elements."""
        shape = self.buffer.shape
        strides = self.buffer.strides or tuple(
            _count(shape[axis + 1 :]) for axis in range(len(shape))
        )
        return tuple(map(from_expr, strides[len(shape) - self.ndim :]))

    def __getitem__(self, key: object) -> Any:
        """An element as a `Symbolic`, or with slices a `Region`."""
        keys = tuple(key) if isinstance(key, tuple | list) else (key,)
        if len(keys) != self.ndim:
            raise ScriptError(
                f"{self.name} has {self.ndim} dimension(s), but is given {len(keys)} index(es)"
            )
        keys = tuple(ramp_of(x) if isinstance(x, slice) and x.step is not None else x for x in keys)
        if any(isinstance(part, slice) for part in keys):
            return self._region(keys)
        indices = [to_integer(part, "an index") for part in keys]
        return Symbolic(Load(self.buffer, self._in_buffer(indices)))

    def whole(self) -> Region:
        """All of its elements, as a region."""
        return self._region([slice(None)] * self.ndim)

    def _region(self, keys: Sequence[object]) -> Region:
        starts: list[Expr] = []
        extents: list[Expr] = [Const(1)] * (len(self.origin) - self.ndim)
        for key, size in zip(keys, self.extents, strict=True):
            if not isinstance(key, slice):
                starts.append(to_integer(key, "an index"))
                extents.append(Const(1))
                continue
            starts.append(to_integer(0 if key.start is None else key.start, "a slice's start"))
            stop = size if key.stop is None else to_integer(key.stop, "a slice's end")
            extents.append(difference(stop, starts[-1]))
        return Region(self.buffer, self._in_buffer(starts), tuple(extents))

    def _in_buffer(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        fixed = len(self.origin) - len(indices)
        moved = []
        for axis, index in enumerate(indices, fixed):
            if make.constant_of(self.origin[axis]) != 0:
                index = make.add(self.origin[axis], index)
            moved.append(widened(index) if _may_wrap(index, self.buffer.shape[axis]) else index)
        return (*self.origin[:fixed], *moved)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise ScriptError(
            f"a Python helper cannot store to {self.name}; return the value, or make it a @T.macro"
        )

    def __iter__(self) -> NoReturn:
        raise ScriptError(f"cannot iterate over {describe(self)}; loop over its indices")

    def __repr__(self) -> str:
        return self.name


class Alias(BufferView):
    """The elements of a dense buffer in another shape. With `lanes`, each is a vector of them."""

    __slots__ = ("_lanes", "_steps", "offset")

    def __init__(
        self,
        buffer: Buffer,
        name: str,
        shape: tuple[Expr, ...],
        strides: tuple[Expr, ...],
        offset: Expr,
        lanes: int,
    ) -> None:
        super().__init__(buffer, name, None, shape)
        self._steps = strides or tuple(_count(shape[axis + 1 :]) for axis in range(len(shape)))
        self.offset, self._lanes = offset, lanes

    @property
    def strides(self) -> tuple[Symbolic | int, ...]:
        return tuple(map(from_expr, self._steps))

    def _region(self, keys: Sequence[object]) -> Any:
        """A short slice is a vector. Any other stands for the whole buffer, as it is no box."""
        line = Buffer(self.name, self.extents, self.dtype)
        region = BufferView(line)._region(keys)
        counts = [make.constant_of(extent) for extent in region.extents if extent != 1]
        if len(counts) > 1 or not LANES.keys() >= set(counts):
            return BufferView(self.buffer).whole()
        return Symbolic(Load(self.buffer, self._in_buffer(region.vector().indices)))

    def _in_buffer(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        position = functools.reduce(make.add, map(make.mul, indices, self._steps), self.offset)
        if self._lanes > 1:
            position = make.add(make.mul(position, self._lanes), lane(self._lanes))
        digits = []
        for size in self.buffer.shape[:0:-1]:
            digits.append(make.floormod(position, size))
            position = make.floordiv(position, size)
        return (position, *digits[::-1]) if self.buffer.shape else ()
