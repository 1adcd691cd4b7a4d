"""Reading a call's arguments quickly, each as a word and a layout.

A word is what may change from call to call at little cost: an array's address, or the bits of a
scalar that only the kernels read. A layout is all else that the checks and the launches depend on.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from looptir.ir.expr import Expr, Var
from looptir.ir.kernel import Argument, Program, TensorMap
from looptir.ir.scalar import encoder, rounder
from looptir.ir.visit import variables
from looptir.runtime.binding import Binding, scalar_value
from looptir.runtime.strided import View
from looptir.runtime.views import library_of

Words = list[int]  # one for each argument
Reader = Callable[[Any], tuple[int, Hashable]]
# What reading raises for an argument that needs the full checks, which then say what is wrong.
# PyTorch raises RuntimeError for a tensor without storage.
UNREADABLE = (KeyError, TypeError, ValueError, RuntimeError)


_STRIDED: dict[str | None, Reader] = {
    "torch": lambda t: (t.data_ptr(), (t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg())),
    "cupy": lambda a: (a.data.ptr, (a.shape, a.strides, a.data.device_id, a.dtype)),
    "looptir": lambda a: (a.data_ptr(), (a.shape, a.device.kind, a.device.index, a.dtype)),
}
_DENSE: dict[str | None, Reader] = {
    **_STRIDED,
    # All that matters of the strides, and quicker to read.
    "torch": lambda t: (
        t.data_ptr(),
        (t.shape, t.is_contiguous(), t.dtype, t.get_device(), t.is_neg()),
    ),
}


class _ArrayReaders(dict[type, Reader]):
    """A NumPy array has no reader, as every call copies it afresh."""

    def __init__(self, by_library: Mapping[str | None, Reader]) -> None:
        self._by_library = by_library
        self[View] = lambda v: (v.address, (v.shape, v.byte_strides, v.dtype, v.device, v.writable))

    def __missing__(self, kind: type) -> Reader:
        self[kind] = self._by_library[library_of(kind)]
        return self[kind]


def readers_of(program: Program) -> list[Mapping[type, Reader]]:
    """For each argument, its reader by the type of the value passed."""
    planned = variables(*_plan_exprs(program))
    return [
        _scalar_readers(argument, argument.param in planned)
        if isinstance(argument.param, Var)
        else _ArrayReaders(_DENSE if argument.strides is None else _STRIDED)
        for argument in program.arguments
    ]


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
        for param in kernel.params:
            if isinstance(param, TensorMap):
                yield from (*param.shape, *param.strides)


def _scalar_readers(argument: Argument, is_planned: bool) -> Mapping[type, Reader]:
    dtype = argument.dtype
    lowest, highest = dtype.lowest, dtype.highest

    def reader(convert: Callable[[Any], object]) -> Reader:
        def read(value: object) -> tuple[int, Hashable]:
            bits = encoder(dtype)(convert(value))
            return bits, bits if is_planned else None

        return read

    def checked(value: object) -> object:
        return scalar_value(argument, value)

    readers: dict[type, Reader] = defaultdict(lambda: reader(checked))
    if dtype.is_float:  # The usual types of value skip the general checks.
        readers[float] = reader(rounder(dtype))
    else:
        readers[int] = reader(lambda n: n if lowest <= n <= highest else checked(n))
    return readers
