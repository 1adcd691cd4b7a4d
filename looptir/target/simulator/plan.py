"""Writes a launch as the words and numbers that engine/plan.cpp reads.

Buffers are numbered: first the global ones, in the order of the arguments, then the shared ones.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from looptir.target.launch import Launch, Pointer, Scalar, TensorMapValue
from looptir.target.simulator.memory import GlobalMemory, overlap
from looptir.target.simulator.signatures import Signature


def global_buffers(launch: Launch) -> list[Pointer]:
    return [
        argument.origin if isinstance(argument, TensorMapValue) else argument
        for argument in launch.arguments
        if not isinstance(argument, Scalar)
    ]


def write_plan(launch: Launch, signature: Signature, memory: GlobalMemory, profile: bool) -> str:
    header = (
        *launch.grid,
        *launch.block,
        launch.cluster,
        launch.shared_bytes,
        memory.size,
        launch.dependent_launch,
        profile,
        memory.file,
    )
    words = (*header, *_buffers(launch, signature, memory), *_arguments(launch))
    return " ".join(word if isinstance(word, str) else str(int(word)) for word in words)


def _buffers(launch: Launch, signature: Signature, memory: GlobalMemory) -> Iterator[str | int]:
    parameters = [parameter for parameter in signature.parameters if parameter.takes is not Scalar]
    writable = [
        pointer
        for pointer, parameter in zip(memory.pointers, parameters, strict=True)
        if not parameter.points_to_const
    ]
    yield len(memory.pointers) + len(launch.shared)
    for pointer, offset in zip(memory.pointers, memory.offsets, strict=True):
        # What nothing can write needs no race checks, which saves most of their time and memory.
        read_only = not pointer.fresh and not any(overlap(pointer, other) for other in writable)
        yield from (_word(pointer.name), False, pointer.fresh, read_only)
        yield from (offset, pointer.size, pointer.dtype.bytes)
    for place in launch.shared:
        yield from (_word(place.name), True, True, False)
        yield from (place.offset, place.size, place.dtype.bytes)


def _arguments(launch: Launch) -> Iterator[str | int]:
    yield len(launch.arguments)
    buffer = 0
    for argument in launch.arguments:
        match argument:
            case Scalar(value, dtype):
                data = np.array(dtype.convert(value), dtype.to_numpy()).tobytes()
                yield from ("scalar", int.from_bytes(data, "little"))
                continue
            case Pointer():
                yield from ("pointer", buffer)
            case TensorMapValue():
                yield from ("map", buffer)
                yield from _tensor_map(argument)
        buffer += 1


def _tensor_map(value: TensorMapValue) -> Iterator[int]:
    rank = len(value.shape)
    yield from (rank, value.swizzle, value.corners is not None)
    strides = (value.origin.dtype.bytes, *value.strides)
    for axis in zip(value.shape, strides, value.steps or (1,) * rank, strict=True):
        yield from axis
    yield from value.box
    if value.corners:
        for pair in zip(value.corners.lower, value.corners.upper, strict=True):
            yield from pair


def _word(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name)[:60] or "_"
