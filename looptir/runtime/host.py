"""Calling a function whose memory is the host's: on the CPU, or on the simulator."""

from __future__ import annotations

import ctypes
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from looptir.ir.dtype import FLOAT32, FLOAT64
from looptir.ir.errors import ArgumentError, BuildError, SimulationError
from looptir.ir.lowered.kernel import Program
from looptir.ir.scalar import encoder
from looptir.runtime.binding import BoundArray, bind, refusal, written_tensors
from looptir.runtime.devices import Device
from looptir.runtime.facts import check_facts
from looptir.runtime.plan import bounds_error, lay_out_workspace, no_workspace, plan_launches
from looptir.runtime.timing import Timing, measure
from looptir.runtime.views import (
    ALLOCATION_ALIGNMENT,
    HostArray,
    address_of,
    allocate,
    version_marker,
)
from looptir.target.launch import Launch, Pointer, Scalar, TensorMapValue

Prepare = Callable[[Launch], Callable[[], object]]  # makes a launch ready to run
# OpenMP's idle threads would crash if it were unloaded, so the first library to use it is kept.
_openmp_users: dict[int | None, ctypes.CDLL] = {}
_OMP_PAUSE_SOFT = 1


def _release_openmp_threads() -> None:
    """A forked child has none of them, and would wait for them for ever. They restart on demand."""
    for library in list(_openmp_users.values()):
        if pause := getattr(library, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


if sys.platform != "win32":
    os.register_at_fork(before=_release_openmp_threads)


def staged_copy(array: BoundArray) -> HostArray:
    """The array's values, laid out and aligned as the kernels need them."""
    bits = array.view.as_bits()
    alignment = max(array.argument.alignment, ALLOCATION_ALIGNMENT)
    copy = allocate(bits.shape, bits.dtype, array.strides, alignment)
    copy[...] = bits
    return copy


class HostFunction:
    def __init__(
        self, program: Program, symbols: Sequence[str], device: Device, prepare: Prepare
    ) -> None:
        self._program, self._symbols = program, symbols
        self._device, self._prepare = device, prepare

    def __call__(self, *args: object) -> None:
        self.run(args)

    def run(self, args: Sequence[object]) -> None:
        with self.launches(args) as launches:
            for launch in launches:
                self._prepare(launch)()

    def time(self, args: Sequence[object], number: int, repeat: int, least_ms: float) -> Timing:
        with self.launches(args) as launches:
            steps = [self._prepare(launch) for launch in launches]

            def stopwatch(count: int) -> float:
                start = time.perf_counter()
                for _ in range(count):
                    for step in steps:
                        step()
                return time.perf_counter() - start

            return measure(stopwatch, self._device, number, repeat, least_ms)

    @contextmanager
    def launches(self, args: Sequence[object], copy_all: bool = False) -> Iterator[list[Launch]]:
        """The call's launches. Arrays that had to be copied get their results on leaving.

        With `copy_all`, every array is aligned as a GPU's allocator would align it.
        """
        binding = bind(self._program, args)
        copies: list[tuple[BoundArray, HostArray]] = []
        addresses = []
        for array in binding.arrays:
            self._check_device(array)
            if array.in_place and not copy_all:
                addresses.append(array.view.address)
            else:
                copies.append((array, copy := staged_copy(array)))
                addresses.append(address_of(copy))
        check_facts(self._program, binding)
        program, layout = self._program, lay_out_workspace(self._program, binding.values)
        try:
            workspace = allocate([layout.size], np.dtype("uint8"))
        except ArgumentError as error:
            raise no_workspace(program, layout.size, error) from None
        workspace[: layout.zeroed] = 0
        word = ctypes.c_int64()
        places = (addresses, layout, address_of(workspace), ctypes.addressof(word))
        launches = plan_launches(program, self._symbols, binding, *places)
        for n in written_tensors(program, binding):
            version_marker()(args[n])
        try:
            yield launches
        except SimulationError:
            if not word.value:  # Otherwise the fault only follows from the access that was skipped.
                raise
        if word.value:
            raise bounds_error(program, word.value)
        for array, copy in copies:
            if array.argument.written:
                array.view.as_bits()[...] = copy

    def _check_device(self, array: BoundArray) -> None:
        if array.view.device.kind not in ("cpu", self._device.kind):
            problem = f"is on {array.view.device}, but the function runs on {self._device}"
            raise refusal(self._program, array.argument, f"{problem}; pass a NumPy array")


class CpuLibrary:
    """Kernels compiled for the CPU. They are unloaded once nothing can call them."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"cannot load the compiled code: {error}") from error
        if openmp := getattr(self._library, "omp_get_max_threads", None):
            _openmp_users.setdefault(ctypes.cast(openmp, ctypes.c_void_p).value, self._library)
        if sys.platform != "win32":
            close, handle = ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)
            weakref.finalize(self._library, close, handle).atexit = False

    def prepare(self, launch: Launch) -> Callable[[], object]:
        function = getattr(self._library, launch.entry)
        arguments = [_as_ctypes(argument) for argument in launch.arguments]
        return lambda: function(*arguments)


def _as_ctypes(argument: Pointer | Scalar | TensorMapValue) -> object:
    if isinstance(argument, Pointer):
        return ctypes.c_void_p(argument.address)
    assert isinstance(argument, Scalar)
    dtype, value = argument.dtype, argument.value
    if dtype in (FLOAT32, FLOAT64):
        return (ctypes.c_float if dtype == FLOAT32 else ctypes.c_double)(value)
    # A narrow float is a struct of its bits, which travels as an integer does.
    bits = encoder(dtype)(value) if dtype.is_float else int(value)
    return (ctypes.c_int64 if dtype.bits == 64 else ctypes.c_int32)(bits)
