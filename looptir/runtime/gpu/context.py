"""A GPU's primary context, the one that CuPy and PyTorch use: memory, copies and events."""

from __future__ import annotations

import atexit
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from looptir.ir.errors import CheckError
from looptir.target.cuda_driver import DeviceError, call, present_gpus, require_gpu

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_CAPTURE_ACTIVE = 1  # a CUstreamCaptureStatus
_DEVICE_MAP = 2  # CU_MEMHOSTALLOC_DEVICEMAP
_UNLOADED_AT_ONCE = 64


class Context:
    """Makes the GPU current for this thread while in a `with`."""

    def __init__(self, index: int) -> None:
        self.index, self.gpu = index, require_gpu(index)
        self.handle = c_void_p()
        self._retired: deque[tuple[c_void_p, ErrorWord | None]] = deque()
        self.error_words: list[ErrorWord] = []
        call("cuDevicePrimaryCtxRetain", byref(self.handle), self.gpu.handle)

    def __enter__(self) -> None:
        current = c_void_p()
        call("cuCtxGetCurrent", byref(current))
        if self.index == 0 and not current:
            # Leave it current, as CUDA's runtime would: CuPy looks for a context once per thread.
            call("cuCtxSetCurrent", self.handle)
        call("cuCtxPushCurrent_v2", self.handle)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def synchronize(self) -> None:
        """Wait for the work of every stream, and raise if any of it failed a bounds check."""
        with self:
            call("cuCtxSynchronize")
        for word in list(self.error_words):
            word.check()

    def retire(self, module: c_void_p, word: ErrorWord | None) -> None:
        """The garbage collector calls this, perhaps in a capture or while the kernels still run."""
        self._retired.append((module, word))

    def unload_retired(self) -> None:
        """The driver waits for the GPU before it unloads, so that is done in batches.

        A wait of our own would fail a capture in any thread, which the driver's does not.
        """
        if len(self._retired) < _UNLOADED_AT_ONCE:
            return
        with self, outside_capture(), contextlib.suppress(IndexError):
            while True:  # Other threads may be taking them too.
                module, word = self._retired.popleft()
                call("cuModuleUnload", module)
                if word and not word.cell.value:  # Otherwise the next wait has it to report.
                    self.error_words.remove(word)

    def seconds_taken(self, stream: int, enqueue: Callable[[], None]) -> float:
        """The GPU's time between the first and the last of what `enqueue` puts on `stream`."""
        with self, _event() as start, _event() as end:
            call("cuEventRecord", start, c_void_p(stream))
            enqueue()
            call("cuEventRecord", end, c_void_p(stream))
            call("cuEventSynchronize", end)
            milliseconds = c_float()
            call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000


@functools.cache
def context_of(index: int) -> Context:
    return Context(index)


def current_gpu() -> int:
    """The GPU that CuPy or PyTorch has made this thread's own, else the first."""
    context, device = c_void_p(), c_int()
    call("cuCtxGetCurrent", byref(context))
    if not context:
        return 0
    call("cuCtxGetDevice", byref(device))
    return [gpu.handle for gpu in present_gpus()].index(device.value)


class Capture(NamedTuple):
    number: int
    graph: c_void_p


def capture_of(stream: int) -> Capture | None:
    """The capture that is recording this stream into a graph, if any is."""
    if not stream:  # The default stream cannot be captured.
        return None
    status, number, graph = c_int(), c_uint64(), c_void_p()
    wanted = (byref(status), byref(number), byref(graph))
    call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *wanted, None, None)
    return Capture(number.value, graph) if status.value == _CAPTURE_ACTIVE else None


def stream_id(stream: int) -> int | None:
    """A number that no other stream of this process ever has; None for the default stream."""
    if not stream:
        return None
    call("cuStreamGetId", c_void_p(stream), byref(number := c_uint64()))
    return number.value


@contextlib.contextmanager
def _event() -> Iterator[c_void_p]:
    event = c_void_p()
    call("cuEventCreate", byref(event), 0)
    try:
        yield event
    finally:
        with contextlib.suppress(DeviceError):  # After a fault, the first error tells more.
            call("cuEventDestroy_v2", event)


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread allocate or load while a CUDA graph is being captured."""
    mode = c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


class DeviceMemory:
    """Bytes on a GPU, aligned to 256. They are freed with this object."""

    def __init__(self, index: int, size: int) -> None:
        self.size = size
        self._context = context_of(index)
        address = c_uint64()
        with self._context, outside_capture():
            call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        self.address = address.value
        weakref.finalize(self, _free, self._context, "cuMemFree_v2", self.address).atexit = False

    def upload(self, host_address: int) -> None:
        """Fill it from the host. Like `download`, this is ordered with every stream's work."""
        self._copy("cuMemcpyHtoD_v2", c_uint64(self.address), c_void_p(host_address))

    def download(self, host_address: int) -> None:
        self._copy("cuMemcpyDtoH_v2", c_void_p(host_address), c_uint64(self.address))

    def _copy(self, function: str, destination: object, source: object) -> None:
        if self.size:
            with self._context:
                self._context.synchronize()
                call(function, destination, source, c_size_t(self.size))
                call("cuCtxSynchronize")  # An upload may return before it has landed.


class BorrowedMemory(DeviceMemory):
    """Bytes on a GPU that belong to `owner`, however they are aligned."""

    def __init__(self, index: int, size: int, address: int, owner: object) -> None:
        self.size, self.address = size, address
        self._context, self._owner = context_of(index), owner


class ErrorWord:
    """Where kernels report a failed bounds check. It is host memory, so polling never waits."""

    def __init__(self, context: Context, explain: Callable[[int], CheckError]) -> None:
        self._explain, address = explain, c_uint64()
        with context, outside_capture():
            call("cuMemHostAlloc", byref(address), c_size_t(8), _DEVICE_MAP)
        self.address = address.value  # The GPU and the host share one address space.
        self.cell = c_int64.from_address(self.address)
        self.cell.value = 0
        weakref.finalize(self, _free, context, "cuMemFreeHost", self.address).atexit = False
        context.error_words.append(self)
        _report_at_exit(context)

    def check(self) -> None:
        if word := self.cell.value:
            self.cell.value = 0
            raise self._explain(word)


@functools.cache
def _report_at_exit(context: Context) -> None:
    """A program that waits only through another library must still hear of its last call."""

    def report() -> None:
        with contextlib.suppress(DeviceError):
            if context.error_words:
                context.synchronize()

    atexit.register(report)


def _free(context: Context, function: str, address: int) -> None:
    with contextlib.suppress(DeviceError), context, outside_capture():
        call(function, c_uint64(address))
