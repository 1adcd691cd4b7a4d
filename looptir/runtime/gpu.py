"""Calling a function on a GPU.

The first call with given arguments checks them and packs its launches. A repeat only looks them
up, so it neither waits nor allocates, and a CUDA graph can capture it.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_void_p
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from looptir.ir.kernel import Program
from looptir.runtime.binding import Binding, bind, refusal
from looptir.runtime.context import DeviceMemory
from looptir.runtime.devices import Device
from looptir.runtime.host import staged_copy
from looptir.runtime.launcher import GpuKernels, PackedLaunch, import_cupy
from looptir.runtime.plan import plan_launches, workspace_bytes
from looptir.runtime.strided import address_of
from looptir.runtime.timing import Timing, measure
from looptir.runtime.views import library_of
from looptir.target.cuda_driver import library, require_gpu
from looptir.target.nvrtc import CudaBinary, compile_cuda
from looptir.target.source import Source

__all__ = ["DeviceMemory", "GpuFunction", "GpuKernels", "load_kernels"]

_REMEMBERED_CALLS = 1024


def load_kernels(source: Source, arch: str, index: int = 0) -> GpuKernels:
    """Compile and load `source`. Its `run(launch)` is the GPU's twin of the simulator's."""
    return GpuKernels(compile_cuda(source.text, arch), index)


def _key(args: Sequence[Any]) -> Hashable:
    """All that the checks and the launches depend on. None if the call must not be remembered."""
    try:
        return tuple([_key_reader(arg.__class__)(arg) for arg in args])
    except (TypeError, RuntimeError):  # PyTorch raises the latter for a tensor without storage.
        return None


@functools.cache
def _key_reader(kind: type) -> Callable[[Any], Hashable]:
    if issubclass(kind, np.generic):
        return lambda number: (number.dtype, number.tobytes())
    if issubclass(kind, float):  # `==` would confuse the zeros, and miss a NaN.
        return float.hex
    if issubclass(kind, int):
        return int
    match library_of(kind):
        case "torch":
            return lambda t: (t.data_ptr(), t.shape, t.stride(), t.dtype, t.get_device())
        case "cupy":
            return lambda a: (a.data.ptr, a.data.device_id, a.shape, a.strides, a.dtype)
        case "looptir":
            return lambda a: (a.data_ptr(), a.shape, a.dtype, a.device.kind, a.device.index)
    raise TypeError("a NumPy array is copied afresh by every call, and the rest are refused")


def _stream_reader(binding: Binding, index: int) -> Callable[[], int]:
    """Reads the caller's current stream: PyTorch's if an argument is a tensor, else CuPy's."""
    if any(array.view.library == "torch" for array in binding.arrays):
        torch = sys.modules["torch"]
        # The public way builds a Stream object, which takes longer than the launch.
        if raw_stream := getattr(torch._C, "_cuda_getCurrentRawStream", None):
            return functools.partial(raw_stream, index)
        return lambda: torch.cuda.current_stream(index).cuda_stream
    current_stream = import_cupy().cuda.get_current_stream
    return lambda: current_stream(index).ptr


@dataclass(slots=True)
class _Call:
    """Arguments that have been checked, and their launches on each stream used so far."""

    binding: Binding
    addresses: list[int]
    index: int  # of the GPU
    kernels: GpuKernels
    current_stream: Callable[[], int]
    launches: dict[int, list[PackedLaunch]] = field(default_factory=dict)


class GpuFunction:
    def __init__(self, program: Program, symbols: Sequence[str], binary: CudaBinary) -> None:
        self._program, self._symbols, self._binary = program, symbols, binary
        self._calls: dict[Hashable, _Call] = {}
        self._kernels: dict[int, GpuKernels] = {}
        self._workspaces: dict[tuple[int, int], list[DeviceMemory]] = {}
        # Two threads on one stream share a workspace, so their kernels must not interleave.
        self._lock = threading.Lock()

    def __call__(self, *args: object) -> None:
        key = _key(args)
        if call := self._calls.get(key):
            self._enqueue(call)
            return
        with self._checked(args) as call:
            self._enqueue(call)
        if key is not None:
            with self._lock:
                if len(self._calls) >= _REMEMBERED_CALLS:
                    del self._calls[next(iter(self._calls))]
                self._calls[key] = call

    def time(self, args: Sequence[object], number: int, repeat: int, least_ms: float) -> Timing:
        with self._checked(args) as call:

            def stopwatch(count: int) -> float:
                stream = call.current_stream()
                return call.kernels.context.seconds_taken(
                    stream, lambda: self._enqueue(call, count)
                )

            return measure(stopwatch, Device("cuda", call.index), number, repeat, least_ms)

    def _enqueue(self, call: _Call, count: int = 1) -> None:
        stream, context, current = call.current_stream(), call.kernels.context, c_void_p()
        library().cuCtxGetCurrent(byref(current))
        with self._lock:
            launches = call.launches.get(stream) or self._pack(call, stream)
            if current.value == context.handle.value and count == 1:
                for launch in launches:
                    launch()
                return
            with context:
                for _ in range(count):
                    for launch in launches:
                        launch()

    @contextmanager
    def _checked(self, args: Sequence[object]) -> Iterator[_Call]:
        """Check the arguments. NumPy arrays are copied in now and, if written, out on leaving."""
        binding = bind(self._program, args)
        require_gpu(0)
        index = self._gpu_of(binding)
        with self._lock:
            if index not in self._kernels:
                self._kernels[index] = GpuKernels(self._binary, index)
        copies = []
        addresses = []
        for array in binding.arrays:
            if array.view.library != "numpy":
                addresses.append(array.view.address)
                continue
            memory, staged = DeviceMemory(index, array.size), staged_copy(array)
            memory.upload(address_of(staged))  # An output too: the kernels may write only a part.
            copies.append((array, staged, memory))
            addresses.append(memory.address)
        kernels = self._kernels[index]
        yield _Call(binding, addresses, index, kernels, _stream_reader(binding, index))
        if copies:
            kernels.context.synchronize()  # The copies' memory is about to be freed.
        for array, staged, memory in copies:
            if array.argument.written:
                memory.download(address_of(staged))
                array.view.as_bits()[...] = staged

    def _gpu_of(self, binding: Binding) -> int:
        """The GPU that the arrays are on; CuPy's current one if all are NumPy's."""
        placed = [array for array in binding.arrays if array.view.library != "numpy"]
        for array in placed:
            device, first = array.view.device, placed[0]
            if device.kind != "cuda":
                problem = f"is on {device}; move it to the GPU, or pass a NumPy array to be copied"
                raise refusal(self._program, array.argument, problem)
            if device != first.view.device:
                problem = f"is on {device}, but {first.argument.name} is on {first.view.device}"
                raise refusal(self._program, array.argument, problem)
        return placed[0].view.device.index if placed else int(import_cupy().cuda.Device().id)

    def _pack(self, call: _Call, stream: int) -> list[PackedLaunch]:
        size = workspace_bytes(self._program, call.binding)
        workspace = self._workspace(call.index, stream, size) if size else 0
        plan = plan_launches(self._program, self._symbols, call.binding, call.addresses, workspace)
        call.launches[stream] = [call.kernels.pack(launch, stream) for launch in plan]
        return call.launches[stream]

    def _workspace(self, index: int, stream: int, size: int) -> int:
        """Outgrown memory is kept, since a captured graph may point there; doubling bounds it."""
        held = self._workspaces.setdefault((index, stream), [])
        if not held or held[-1].size < size:
            held.append(DeviceMemory(index, max(size, 2 * held[-1].size) if held else size))
        return held[-1].address
