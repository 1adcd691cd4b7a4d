"""What only an intrinsic's `impl` may use: pointers, packed loads, extern calls and inline PTX."""

from __future__ import annotations

import functools
import re
from typing import Any

from looptir.ir import make
from looptir.ir.builder import maths
from looptir.ir.builder.operators import (
    Alias,
    BufferView,
    Symbolic,
    describe,
    element_dtype,
    to_expr,
    to_integer,
)
from looptir.ir.dtype import BOOL, FLOAT32, FLOAT64, HANDLE, INT32, DType, as_dtype
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Address, Call, Const, Expr, Load, Var
from looptir.ir.lowered.foreign import DATA, ELEM_OFFSET, EXTERN, PTX, VLOAD, VOID_PTX, has_effects
from looptir.ir.visit import rewrite_expr, walk_expr
from looptir.parser.constructs import Construct, Evaluation
from looptir.parser.state import spelled_out

POINTER_ATTRIBUTES = ("access_ptr", "data", "elem_offset", "vload")


def pointer_attribute(view: BufferView, name: str) -> object:
    if name in ("access_ptr", "vload"):
        return functools.partial(_access_ptr if name == "access_ptr" else _vload, view)
    if name == "elem_offset" and isinstance(view, Alias):
        return Symbolic(view.offset)
    corner = (Address(view.buffer, view.origin),)
    return Symbolic(
        Call(DATA, corner, HANDLE) if name == "data" else Call(ELEM_OFFSET, corner, INT32)
    )


def pointed_at(data: object) -> Address | None:
    """The first element of the view whose `.data` this is."""
    match data:
        case Symbolic(expr=Call(op, (Address() as corner,))) if op == DATA:
            return corner
    return None


def without_offsets(expr: Expr, corner: Address) -> Expr:
    """`expr`, counted from the view that starts at `corner`."""
    offset = Call(ELEM_OFFSET, (corner,), INT32)
    if offset not in walk_expr(expr) and any(start != 0 for start in corner.indices):
        raise ScriptError(f"a place in a tile of {corner.buffer.name} starts at its elem_offset")
    return rewrite_expr(expr, lambda part: Const(0) if part == offset else part)


def tvm_access_ptr(
    ptype: object, data: object, offset: Any, extent: Any, rw_mask: Any, *, dtype: Any = None
) -> Symbolic:
    """`access_ptr`, as TVM prints it."""
    if (corner := pointed_at(data)) is None:
        raise ScriptError(f"T.tvm_access_ptr takes a matched buffer's .data, not {describe(data)}")
    rest = without_offsets(to_integer(offset, "an offset"), corner)
    return _access_ptr(BufferView(corner.buffer, origin=corner.indices), offset=Symbolic(rest))


def _access_ptr(
    view: BufferView,
    access_mask: object = "rw",
    ptr_type: object = "handle",
    content_lanes: object = 1,
    offset: object = 0,
    extent: object = None,
) -> Symbolic:
    """A pointer `offset` elements past the first. `desc` says what is read and written."""
    if access_mask not in ("r", "w", "rw", "wr", 1, 2, 3):
        raise ScriptError(f'an access mask is "r", "w" or "rw", not {describe(access_mask)}')
    if ptr_type != "handle" or content_lanes != 1:
        raise ScriptError("access_ptr gives a pointer to elements; cast it in the extern function")
    offset, last = to_integer(offset, "an offset"), view.origin[-1:]
    if make.constant_of(offset) != 0 and not last:
        raise ScriptError(f"{view.name} has one element, so its pointer takes no offset")
    indices = (*view.origin[:-1], *(make.add(start, offset) for start in last))
    return Symbolic(Address(view.buffer, indices))


def _vload(view: BufferView, begin: object, dtype: object = None) -> Symbolic:
    """Neighbours along the last dimension, packed in one integer with the first lowest."""
    element = view[begin]
    if not isinstance(element, Symbolic) or not isinstance(element.expr, Load):
        raise ScriptError("vload takes the indices of the first element, not slices")
    if dtype is None or dtype == view.dtype:
        return element
    spelled = re.fullmatch(r"(\w+)x(\d{1,2})", dtype) if isinstance(dtype, str) else None
    if not spelled or as_dtype(spelled[1]) != view.dtype or view.dtype == BOOL or not view.ndim:
        example = f"{view.dtype}x{max(4 // view.dtype.bytes, 2)}"
        raise ScriptError(f'a vector of {view.name} is like "{example}", not {describe(dtype)}')
    bits = view.dtype.bits * int(spelled[2])
    if bits not in (16, 32, 64):
        raise ScriptError(
            f"vload packs 16, 32 or 64 bits, and {dtype} has {bits}; for more, pass access_ptr "
            "to an extern function"
        )
    packed = as_dtype(f"{'int' if view.dtype.kind == 'int' else 'uint'}{bits}")
    first = Address(view.buffer, element.expr.indices)
    return Symbolic(Call(f"{VLOAD}{view.dtype}x{int(spelled[2])}", (first,), packed))


def address_of(element: object) -> Symbolic:
    """A pointer to an element. Only an intrinsic's `impl` may use it."""
    load = to_expr(spelled_out(element))
    if not isinstance(load, Load):
        raise ScriptError(f"T.address_of takes an element such as A[0], not {describe(element)}")
    return Symbolic(Address(load.buffer, load.indices))


_C_NAMES = {"fmod": "truncmod", "fabs": "abs", "rint": "round", "nearbyint": "round"}
_NOT_AS_IN_C = ("round", "sigmoid", "floordiv", "floormod", "truncmod")
_NO_RESULT = ("", "void", "handle")


def _argument(value: object) -> Expr:
    is_pointer = isinstance(value, Symbolic) and value.dtype == HANDLE
    return value.expr if isinstance(value, Symbolic) and is_pointer else to_expr(value)


def _result_type(spelling: object) -> DType | None:
    if isinstance(spelling, str) and spelling in _NO_RESULT:
        return None
    return element_dtype(spelling)


def call_extern(*args: object, dtype: object = None) -> Any:
    """`T.call_extern(dtype, name, *args)` calls a C function. "void" is for `T.evaluate` alone."""
    if dtype is None and args:
        dtype, args = args[0], args[1:]
    name = args[0] if args else None
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(::\w+)*", name, re.ASCII):
        raise ScriptError(
            f'T.call_extern takes a dtype and then a C name, as in ("int32", "f"), not '
            f"{describe(name)}"
        )
    arguments = tuple(map(_argument, args[1:]))
    return Symbolic(Call(EXTERN + name, arguments, _result_type(dtype) or HANDLE))


def call_pure_extern(*args: Any, dtype: object = None) -> Any:
    """A function of the C maths library, such as "expf". For any other name, `T.call_extern`."""
    given: tuple[Any, ...] = args if dtype is None else (dtype, *args)
    result, name, values = given[:1], given[1] if given[1:] else None, given[2:]
    for spelled, precision in ((str(name), FLOAT64), (str(name).removesuffix("f"), FLOAT32)):
        op = _C_NAMES.get(spelled, spelled)
        if (op in make.FLOAT_FUNCTIONS and spelled not in _NOT_AS_IN_C) or op in (
            "abs",
            "fmin",
            "fmax",
        ):
            operands = [maths.Cast(precision, value) for value in values]
            return maths.Cast(result[0], _c_function(op, operands))
    return call_extern(*args, dtype=dtype)


def _c_function(op: str, operands: list[Symbolic]) -> Symbolic:
    if op in ("fmin", "fmax"):  # They pass over a NaN.
        a, b = operands
        return maths.if_then_else((b != b) | (a < b if op == "fmin" else a > b), a, b)
    return maths.Function(op)(*operands)


def ptx(dtype: object, text: str, *args: object) -> Any:
    """Inline PTX. `%0` is the result, unless `dtype` is "void"; the arguments come after it."""
    result = _result_type(dtype)
    if not isinstance(text, str) or not text.strip() or not text.isascii():
        raise ScriptError(f"T.ptx takes a dtype and then ASCII text, not {describe(text)}")
    arguments = tuple(map(_argument, args))
    for operand in (result or INT32, *(argument.dtype for argument in arguments)):
        if operand.bits < 16 or operand == BOOL:
            raise ScriptError(f"PTX operands have 16, 32 or 64 bits; cast the {operand}, or vload")
    count = len(arguments) + (result is not None)
    for number in re.findall(r"%(\d+)", text.replace("%%", "")):
        if len(number) > 3 or int(number) >= count:
            raise ScriptError(f"the PTX names %{number}, but it has {count} operand(s), from %0")
    return Symbolic(Call((PTX if result else VOID_PTX) + text, arguments, result or HANDLE))


def evaluate(value: object) -> Construct | None:
    """Run a call for its effects. Of anything that has none, it does nothing."""
    if isinstance(value, Construct):
        return value
    expr = _argument(value)
    return Evaluation(expr) if any(map(has_effects, walk_expr(expr))) else None


def reinterpret(*args: Any, dtype: Any = None, value: Any = None) -> Symbolic:
    """`T.reinterpret(dtype, value)`: the same bits as another dtype of the same width."""
    given = [*([] if dtype is None else [dtype]), *args, *([] if value is None else [value])]
    if len(given) != 2:
        raise ScriptError("T.reinterpret takes a dtype and a value")
    if isinstance(given[0], str) and given[0] == "handle":  # the null pointer of a "reduce_scope"
        return Symbolic(Var("null", HANDLE))
    return maths.reinterpret(*given)
