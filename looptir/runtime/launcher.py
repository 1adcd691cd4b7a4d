"""Loading a cubin, and packing launches so that repeating one is a single call of the driver."""

from __future__ import annotations

import ctypes
import hashlib
from ctypes import byref, c_int, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from looptir.ir.scalar import encoder
from looptir.runtime.context import context_of, outside_capture
from looptir.runtime.strided import address_of, allocate
from looptir.target.cache import cached_file
from looptir.target.cuda_driver import DeviceError, Gpu, call, failure, library
from looptir.target.launch import Launch, Pointer, Scalar, TensorMapValue
from looptir.target.nvrtc import CudaBinary

_SLOT = 128  # bytes for each argument: a tensor map's size, and enough for its alignment
_DEFAULT_SHARED_BYTES = 48 * 1024
# Values of the driver's enumerations.
_MAX_DYNAMIC_SHARED_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_UNSIGNED_OF_SIZE = {
    1: 0,
    2: 1,
    4: 2,
    8: 4,
}  # TMA only moves bits, so any type of the size will do.
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0


class _Attribute(ctypes.Structure):  # CUlaunchAttribute
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _Config(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f"running on a GPU needs CuPy: `pip install 'looptir[cuda]'` ({error})"
        ) from error
    return cupy


class PackedLaunch:
    """A launch on one stream. Calling it needs the GPU's context to be current."""

    __slots__ = ("_arguments", "_launch_kernel", "_slots")

    def __init__(self, function: int, launch: Launch, stream: int) -> None:
        self._slots = allocate([len(launch.arguments), _SLOT], np.dtype("uint8"))
        addresses = [address_of(slot) for slot in self._slots]
        for argument, address in zip(launch.arguments, addresses, strict=True):
            _pack(argument, address)
        config = _Config(launch.grid, launch.block, launch.shared_bytes, stream)
        if launch.dependent_launch:
            config.attributes = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
            config.attribute_count = 1
        parameters = (c_void_p * len(addresses))(*addresses)
        self._arguments = (byref(config), c_void_p(function), parameters, None)
        self._launch_kernel = library().cuLaunchKernelEx

    def __call__(self) -> None:
        if status := self._launch_kernel(*self._arguments):
            raise failure("cuLaunchKernelEx", status)


def _pack(argument: Pointer | Scalar | TensorMapValue, slot: int) -> None:
    if isinstance(argument, Pointer):
        c_uint64.from_address(slot).value = argument.address
    elif isinstance(argument, Scalar):  # Every host that CUDA supports is little-endian.
        c_uint64.from_address(slot).value = encoder(argument.dtype)(argument.value)
    else:
        rank = len(argument.shape)
        call(
            "cuTensorMapEncodeTiled",
            c_void_p(slot),
            _UNSIGNED_OF_SIZE[argument.origin.dtype.bytes],
            rank,
            c_void_p(argument.origin.address),
            (c_uint64 * rank)(*argument.shape),
            (c_uint64 * rank)(*argument.strides),
            (c_uint32 * rank)(*argument.box),
            (c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            _SWIZZLES[argument.swizzle],
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )


class GpuKernels:
    """The kernels of one cubin, loaded on one GPU."""

    def __init__(self, binary: CudaBinary, index: int = 0) -> None:
        self.context = context_of(index)
        _check_architecture(binary.arch, self.context.gpu)
        self._binary, self._index = binary, index
        self._kernels: dict[str, Any] = {}  # CuPy's objects keep the module loaded.
        self._shared_bytes: dict[str, int] = {}

    def pack(self, launch: Launch, stream: int) -> PackedLaunch:
        function: int = self._kernel(launch.entry).ptr
        with self.context:
            if launch.shared_bytes > self._shared_bytes.get(launch.entry, _DEFAULT_SHARED_BYTES):
                limit = (_MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
                call("cuFuncSetAttribute", c_void_p(function), *limit)
                self._shared_bytes[launch.entry] = launch.shared_bytes
            return PackedLaunch(function, launch, stream)

    def run(self, launch: Launch) -> None:
        """Run to the end, on the default stream. The launch's addresses are the GPU's."""
        packed = self.pack(launch, 0)
        self.context.synchronize()
        with self.context:
            packed()
        self.context.synchronize()

    def _kernel(self, entry: str) -> Any:
        if entry not in self._kernels:
            cupy, cubin = import_cupy(), self._binary.cubin

            def write(path: Path) -> None:
                path.write_bytes(cubin)

            # CuPy keeps a module for every path that it sees, so equal code gets an equal path.
            path = cached_file([hashlib.sha256(cubin).hexdigest()], ".cubin", write)
            with cupy.cuda.Device(self._index), self.context, outside_capture():
                self._kernels[entry] = cupy.RawModule(path=str(path)).get_function(entry).kernel
        return self._kernels[entry]


def _check_architecture(arch: str, gpu: Gpu) -> None:
    """A cubin runs on later GPUs of its own generation, unless its name ends in "a"."""
    version, present = int(arch.removeprefix("sm_").rstrip("af")), gpu.limits.version
    latest = version if arch.endswith("a") else version // 10 * 10 + 9
    if not version <= present <= latest:
        raise DeviceError(
            f"this code was built for {arch}, which the {gpu.name} ({gpu.limits.arch}) cannot "
            f'run; build it with target="cuda -arch={gpu.limits.arch}"'
        )
