"""Evaluating a program's launch plan for one call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from looptir.ir.dtype import Number
from looptir.ir.errors import ArgumentError, BoundsError, CheckError
from looptir.ir.expr import Buffer, Expr, Var
from looptir.ir.lowered.kernel import (
    FAILED,
    INDEX_BITS,
    MAX_MAP_EXTENT,
    Corners,
    Kernel,
    Program,
    TensorMap,
)
from looptir.ir.scalar import evaluate
from looptir.runtime.binding import Binding
from looptir.runtime.views import ALLOCATION_ALIGNMENT
from looptir.target.launch import MAX_GRID, Launch, Pointer, Scalar, SharedRange, TensorMapValue

Values = Mapping[Var, Number]
BLANK_BYTES = 16  # the least that a tensor map can span
_MAX_WORKSPACE_BYTES = 1 << 47


@dataclass(frozen=True, slots=True)
class WorkspaceLayout:
    """A call's scratch memory.

    No tensor map can be empty. So that of an empty array points at a blank, a few bytes of zeros:
    loads from it give zeros, just as they do past any array's edge, and stores to it are lost.
    """

    places: Mapping[Buffer | TensorMap, tuple[int, int]]  # offset and size, in bytes
    size: int
    zeroed: int  # The blanks come first, and must be cleared before the kernels run.


def _integers(exprs: Sequence[Expr], values: Values) -> tuple[int, ...]:
    return tuple(int(evaluate(expr, values)) for expr in exprs)


def lay_out_workspace(program: Program, values: Values) -> WorkspaceLayout:
    sizes: dict[Buffer | TensorMap, int] = {
        param: BLANK_BYTES
        for kernel in program.kernels
        for param in kernel.params
        if isinstance(param, TensorMap) and 0 in _integers(param.shape, values)
    }
    zeroed = len(sizes) * ALLOCATION_ALIGNMENT
    for buffer in program.workspace:
        extents = (max(extent, 0) for extent in _integers(buffer.shape, values))
        sizes[buffer] = math.prod(extents) * buffer.dtype.bytes
    places, end = {}, 0
    for owner, size in sizes.items():
        places[owner] = (end, size)
        end += size + -size % ALLOCATION_ALIGNMENT
    if end > _MAX_WORKSPACE_BYTES:
        raise no_workspace(program, end, MemoryError("no machine has so much"))
    return WorkspaceLayout(places, end, zeroed)


def no_workspace(program: Program, size: int, cause: Exception) -> ArgumentError:
    return ArgumentError(
        f"{program.name}: these sizes need a workspace of {size:,} bytes, which cannot be had "
        f"({cause}); shrink its scratch buffers with compute_at or compute_inline"
    )


def bounds_error(program: Program, word: int) -> CheckError:
    """What a call's error word says, given that it is not zero."""
    half = 1 << INDEX_BITS - 1
    index = (word + half) % (2 * half) - half
    subject = dict(enumerate(program.bounds_checks, 1)).get(word >> INDEX_BITS, "a buffer")
    if subject.startswith(FAILED):
        return CheckError(f"{program.name}: {subject}. The call's results are incomplete")
    shown = "an index" if abs(index) == half - 1 else f"index {index}"
    return BoundsError(
        f"{program.name}: {shown} is out of bounds for {subject}. Nothing outside a buffer was "
        "touched, but the call's results are incomplete"
    )


def plan_launches(
    program: Program,
    symbols: Sequence[str],
    binding: Binding,
    addresses: Sequence[int],
    workspace: WorkspaceLayout,
    workspace_address: int,
    error_address: int = 0,
) -> list[Launch]:
    """The launches of a call whose arrays are at `addresses`. Empty ones are left out."""
    places: dict[Buffer | Var | TensorMap, tuple[int, int]] = {
        array.argument.param: (address, array.size)
        for array, address in zip(binding.arrays, addresses, strict=True)
    }
    for owner, (offset, size) in workspace.places.items():
        places[owner] = (workspace_address + offset, size)
    if program.error_word:
        places[program.error_word] = (error_address, program.error_word.dtype.bytes)
    fresh = set(program.workspace)

    def pointer(buffer: Buffer) -> Pointer:
        flags = (buffer in fresh, buffer is program.error_word)
        return Pointer(buffer.name, *places[buffer], buffer.dtype, *flags)

    def argument(
        param: Buffer | Var | TensorMap, values: Values
    ) -> Pointer | Scalar | TensorMapValue:
        if isinstance(param, Buffer):
            return pointer(param)
        if isinstance(param, Var):
            return Scalar(evaluate(param, values), param.dtype)
        if param in places:
            origin = Pointer(param.buffer.name, *places[param], param.buffer.dtype)
            return _blank_map(param, origin)
        return _tensor_map(program, param, pointer(param.buffer), binding.values)

    launches = []
    named = list(zip(program.kernels, symbols, strict=True))
    for kernel, symbol, values in _in_turn(named, binding.values, 0):
        if grid := _grid(program, kernel, values):
            shared = shared_ranges(kernel)
            arguments = tuple(argument(param, values) for param in kernel.params)
            shape = (grid, kernel.block, kernel.cluster)
            launches.append(Launch(symbol, arguments, *shape, shared, kernel.dependent_launch))
            fresh -= {p.buffer if isinstance(p, TensorMap) else p for p in kernel.params}
    return launches


def _in_turn(
    kernels: Sequence[tuple[Kernel, str]], values: Values, depth: int
) -> Iterator[tuple[Kernel, str, Values]]:
    """Each launch of kernels that share `depth` loops of the host, with those loops' values."""
    for loop, group in itertools.groupby(kernels, lambda x: x[0].repeats[depth : depth + 1]):
        inside = list(group)
        if not loop:
            yield from ((kernel, symbol, values) for kernel, symbol in inside)
        for var, extent in loop:
            for index in range(int(evaluate(extent, values))):
                yield from _in_turn(inside, {**values, var: index}, depth + 1)


def shared_ranges(kernel: Kernel) -> tuple[SharedRange, ...]:
    return tuple(
        SharedRange(place.buffer.name, place.offset, place.size, place.buffer.dtype)
        for place in kernel.shared
    )


def _grid(program: Program, kernel: Kernel, values: Values) -> tuple[int, int, int] | None:
    x, y, z = _integers(kernel.grid, values)
    if min(x, y, z) <= 0:
        return None
    for axis, blocks, most in zip("xyz", (x, y, z), MAX_GRID, strict=True):
        if blocks > most:
            raise ArgumentError(
                f"{program.name}: these sizes need {blocks} blocks along blockIdx.{axis}, and the "
                f"limit is {most}; use larger tiles" + ("" if axis == "x" else ", or blockIdx.x")
            )
    return x, y, z


def _tensor_map(
    program: Program, plan: TensorMap, origin: Pointer, values: Values
) -> TensorMapValue:
    shape, strides = _integers(plan.shape, values), _integers(plan.strides, values)
    problem = None
    if origin.address % 16:
        problem = f"an address that is a multiple of 16, not {origin.address:#x}"
    elif not all(0 < extent <= MAX_MAP_EXTENT for extent in shape):
        problem = f"extents from 1 to 2**31, not {shape[::-1]}"
    elif any(stride % 16 or not 0 <= stride < 1 << 40 for stride in strides):
        problem = f"strides that are multiples of 16 bytes and below 2**40, not {strides[::-1]}"
    if problem:
        raise ArgumentError(
            f"{program.name}: {origin.name} is copied by TMA, which needs {problem}; "
            "a schedule that copies with cp.async has no such limit"
        )
    return TensorMapValue(origin, shape, strides, plan.box, plan.swizzle, plan.steps, plan.corners)


def _blank_map(plan: TensorMap, origin: Pointer) -> TensorMapValue:
    outer = len(plan.strides)
    shape = (BLANK_BYTES // origin.dtype.bytes, *[1] * outer)
    blank = TensorMapValue(
        origin, shape, (BLANK_BYTES,) * outer, plan.box, plan.swizzle, plan.steps
    )
    whole = (0,) * (outer - 1)  # The plan's own corners might leave nothing of so small an image.
    return replace(blank, corners=Corners(whole, whole)) if plan.corners else blank
