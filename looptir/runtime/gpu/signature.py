"""Reading a call's arguments quickly, each as a word and a layout.

A word is what may change from call to call at little cost: an array's address, or the bits of a
scalar that only the kernels read. A layout is all else that the checks and the launches depend on.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

from looptir.ir.expr import Expr, Var
from looptir.ir.lowered.kernel import Argument, Program, TensorMap
from looptir.ir.scalar import encoder, rounder
from looptir.ir.visit import variables
from looptir.runtime.binding import Binding, library_of, scalar_value
from looptir.runtime.views import View, check_storage, check_writable, span

Words = list[int]  # one for each argument
Reader = Callable[[Sequence[object]], tuple[Words, Hashable]]
_Known = tuple[Callable[..., bool], object, list[int]]
REMEMBERED_LAYOUTS = 1024

# What reading raises for arguments that need the full checks, which then say what is wrong.
# PyTorch raises RuntimeError for a tensor without storage.
UNREADABLE = (KeyError, TypeError, ValueError, RuntimeError)

# An array's address, then its layout. A NumPy array is not here, as every call copies it afresh.
_ATTRIBUTES: dict[str | None, Sequence[str]] = {
    "torch": ("data_ptr()",),  # `_TensorLayouts` reads the rest
    "cupy": ("data.ptr", "shape", "strides", "dtype", "data.device_id"),
    "looptir": ("data_ptr()", "shape", "dtype", "device.kind", "device.index", "_is_borrowed"),
    "view": ("address", "shape", "byte_strides", "dtype", "device", "writable"),
}


def read_nothing(args: Sequence[object]) -> tuple[Words, Hashable]:
    raise TypeError


def reader_for(program: Program, kinds: Sequence[type]) -> Reader:
    """Reads arguments of just these types. Both it and this function may raise an `UNREADABLE`.

    It is compiled from straight-line text, into which goes nothing that a user wrote. Reading
    the attributes of three PyTorch tensors so saves 0.6 µs over a chain of closures, and 0.8 µs
    over a loop (the least of 300 runs, Python 3.11 on a 2.4 GHz EPYC).
    """
    planned = variables(*_plan_exprs(program))
    scope: dict[str, Any] = {"check_storage": check_storage, "check_writable": check_writable}
    lines = [f"[{', '.join(f'arg{n}' for n in range(len(kinds)))}] = args"]
    styles, words, layout, tensors = [], [], [], list[int]()
    for n, (argument, kind) in enumerate(zip(program.arguments, kinds, strict=True)):
        scope[f"kind{n}"] = kind
        lines.append(f"if type(arg{n}) is not kind{n}: raise TypeError")
        if isinstance(argument.param, Var):
            scope[f"bits_of{n}"] = _scalar_reader(argument, kind)
            lines.append(f"bits{n} = bits_of{n}(arg{n})")
            words.append(f"bits{n}")
            if argument.param in planned:
                layout.append(f"bits{n}")
        else:
            styles.append("view" if kind is View else library_of(kind))
            address, *rest = (f"arg{n}.{attribute}" for attribute in _ATTRIBUTES[styles[-1]])
            tensors += [n] * (styles[-1] == "torch")
            words.append(address)
            layout += rest
    if tensors:
        scope["layouts"] = _TensorLayouts(len(tensors))
        lines += _tensor_lines(program, tensors)
        layout.append("layout")
    # The styles lead, so that the layouts of two libraries never pass for each other.
    lines.append(f"return [{', '.join(words)}], ({str(styles)!r}, {', '.join(layout)})")
    exec("\n    ".join(["def read(args):", *lines]), scope)
    reader: Reader = scope.pop("read")
    return reader


def _tensor_lines(program: Program, places: Sequence[int]) -> Iterator[str]:
    """Reads the PyTorch tensors' layout, and checks what can change while that stays the same."""
    tensors = ", ".join(f"arg{n}" for n in places)
    known = f"guard, layout, [{', '.join(f'span{n}' for n in places)}]"
    yield f"{known} = layouts.latest"
    yield f"if not guard({tensors}): {known} = layouts.read({tensors})"
    for n in places:
        end = f"(arg{n}.storage_offset() + span{n}) * {program.arguments[n].dtype.bytes}"
        yield f"if {end} > len(arg{n}.untyped_storage()): check_storage(arg{n})"
        if program.arguments[n].written:
            yield f"if arg{n}.requires_grad: check_writable(arg{n})"


def _guard(tensors: Sequence[object]) -> Callable[..., bool]:
    """It is no public part of PyTorch. Without it, every call reads the layouts in Python."""
    if guards := getattr(sys.modules["torch"]._C._dynamo.guards, "TensorGuards", None):
        fixed = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return cast(Callable[..., bool], fixed.check)
    return lambda *_: False


@functools.lru_cache(REMEMBERED_LAYOUTS)
def _name_of(layout: Hashable) -> object:
    return object()


class _TensorLayouts:
    """Dynamo's guard compares three tensors with the latest in 0.3 µs. Python takes 1.7 µs."""

    def __init__(self, count: int) -> None:
        # A guard, a name for the layout that is quick to hash, and the elements that each spans.
        self.latest: _Known = (lambda *_: False, None, [0] * count)
        self._known: dict[Hashable, _Known] = {}

    def read(self, *tensors: Any) -> _Known:
        key = tuple([(x.shape, x.stride(), x.dtype, x.device, x.is_neg()) for x in tensors])
        known = self._known.get(key)
        if known is None or not known[0](*tensors):  # A guard also tests autograd's state.
            if len(self._known) > REMEMBERED_LAYOUTS:
                self._known.clear()
            known = self._known[key] = (_guard(tensors), _name_of(key), [span(*x[:2]) for x in key])
        self.latest = known
        return known


def words_of(program: Program, binding: Binding, addresses: Sequence[int]) -> Words:
    """What the readers would give for a checked call, whose arrays are at `addresses`."""
    arrays, values = iter(addresses), binding.values
    return [
        encoder(param.dtype)(values[param]) if isinstance(param, Var) else next(arrays)
        for param in (argument.param for argument in program.arguments)
    ]


def _plan_exprs(program: Program) -> Iterator[Expr]:
    for argument in program.arguments:
        yield from (*(argument.shape or ()), *(argument.strides or ()))
    for buffer in program.workspace:
        yield from buffer.shape
    for assumption in program.assumptions:
        yield assumption.condition
    for kernel in program.kernels:
        yield from kernel.grid
        yield from (extent for _, extent in kernel.repeats)
        for param in kernel.params:
            if isinstance(param, TensorMap):
                yield from (*param.shape, *param.strides)


def _scalar_reader(argument: Argument, kind: type) -> Callable[[Any], int]:
    """The usual types of value skip the general checks."""
    dtype = argument.dtype
    encode, lowest, highest = encoder(dtype), dtype.lowest, dtype.highest
    if kind is float and dtype.is_float:
        rounded = rounder(dtype)
        return lambda value: encode(rounded(value))
    if kind is int and not dtype.is_float:
        return lambda n: encode(n if lowest <= n <= highest else scalar_value(argument, n))
    return lambda value: encode(scalar_value(argument, value))
