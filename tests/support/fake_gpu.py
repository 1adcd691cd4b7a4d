"""A pretend GPU, for testing what the runtime asks of the driver, CuPy and PyTorch."""

import contextlib
import ctypes
import gc
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from looptir.ir.expr import Buffer
from looptir.ir.scalar import decoder
from looptir.runtime.context import context_of
from looptir.runtime.host import CpuLibrary
from looptir.target import cuda_driver
from looptir.target.cache import cached_file
from looptir.target.cpu_compiler import compile_cpu
from looptir.target.emit import emit_cpu, kernel_symbols
from looptir.target.host_compiler import find_compiler, run_compiler
from looptir.target.launch import Launch, Pointer, Scalar

Words = ctypes.POINTER(ctypes.c_uint64)
OnLaunch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(Words), Words)


class FakeGpu:
    def __init__(self, library):
        self.launches = []
        self.entries = [None]  # A function's handle is its place here.
        self.cupy_stream = self.torch_stream = self.status = 0
        self._library, self._cpu, self._kernels = library, None, {}
        self._callback = OnLaunch(self._on_launch)
        self.set("on_launch", ctypes.cast(self._callback, ctypes.c_void_p).value, ctypes.c_void_p)

    def count(self, name):
        return ctypes.c_int.in_dll(self._library, name).value

    def set(self, name, value, kind=ctypes.c_int):
        kind.in_dll(self._library, name).value = value

    def executes(self, cpu_program):
        """Launches now run the kernels of the same names in this program, on the CPU."""
        self._cpu = CpuLibrary(compile_cpu(emit_cpu(cpu_program).text))
        symbols = kernel_symbols(cpu_program.kernels)
        self._kernels = dict(zip(symbols, cpu_program.kernels, strict=True))

    def _on_launch(self, function, slots, figures):
        entry = self.entries[function]
        shared_bytes, stream, dependent, gpu = figures[6:10]
        self.launches.append(
            SimpleNamespace(
                entry=entry,
                grid=figures[:3],
                block=figures[3:6],
                shared_bytes=shared_bytes,
                stream=stream,
                dependent=bool(dependent),
                gpu=gpu,
                first_argument=slots[0][:16],
            )
        )
        if entry in self._kernels:
            arguments = tuple(
                Pointer(param.name, slots[n][0], 0, param.dtype)
                if isinstance(param, Buffer)
                else Scalar(
                    decoder(param.dtype)(slots[n][0] % (1 << param.dtype.bits)), param.dtype
                )
                for n, param in enumerate(self._kernels[entry].params)
            )
            self._cpu.prepare(Launch(entry, arguments, (1, 1, 1), (1, 1, 1)))()
        return self.status


class CupyArray:
    """Shows a NumPy array's memory as CuPy would."""

    def __init__(self, array, gpu=0):
        self.array, self.data = array, SimpleNamespace(ptr=array.ctypes.data, device_id=gpu)
        self.shape, self.strides = array.shape, array.strides
        self.dtype, self.itemsize = array.dtype, array.itemsize


class Tensor:
    """Shows a NumPy array's memory as PyTorch would."""

    def __init__(self, array, gpu=0):
        self.array, self.shape, self.dtype = array, array.shape, f"torch.{array.dtype.name}"
        self.device = SimpleNamespace(type="cpu" if gpu < 0 else "cuda")
        self.get_device = lambda: gpu
        self.data_ptr = lambda: array.ctypes.data
        self.element_size = lambda: array.itemsize
        self.stride = lambda: tuple((np.array(array.strides) // array.itemsize).tolist())


def _driver_path():
    text = Path(__file__).with_name("fake_cuda_driver.cpp").read_text()

    def produce(path):
        options = ["-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", str(path)]
        run_compiler(find_compiler("c++"), options, text)

    return cached_file([text], ".so", produce)


def _fake_cupy(gpu):
    def load(path):
        cubin = Path(path).read_bytes()

        def get_function(name):
            assert cubin.startswith(b"\x7fELF") and name.encode() in cubin
            gpu.entries.append(name)
            return SimpleNamespace(kernel=SimpleNamespace(ptr=len(gpu.entries) - 1))

        return SimpleNamespace(get_function=get_function)

    class Device(contextlib.nullcontext):
        id = 0

    def get_current_stream(index):
        return SimpleNamespace(ptr=gpu.cupy_stream)

    cuda = SimpleNamespace(Device=Device, get_current_stream=get_current_stream)
    return SimpleNamespace(ndarray=CupyArray, RawModule=load, cuda=cuda)


def _forget_driver():
    gc.collect()  # Memory must be freed by the driver that allocated it.
    for remembered in (cuda_driver.library, cuda_driver._probe, context_of):
        remembered.cache_clear()


@contextlib.contextmanager
def fake_gpu(monkeypatch):
    _forget_driver()
    with monkeypatch.context() as patch:
        patch.delenv("LOOPTIR_SIMULATE", raising=False)
        patch.setattr(cuda_driver, "_LIBRARY", str(_driver_path()))
        gpu = FakeGpu(cuda_driver.library())
        gpu.set("capturing", 0)
        internals = SimpleNamespace(_cuda_getCurrentRawStream=lambda index: gpu.torch_stream)
        patch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, _C=internals))
        patch.setitem(sys.modules, "cupy", _fake_cupy(gpu))
        try:
            yield gpu
        finally:
            _forget_driver()
