"""An exported .cu file, built by nvcc."""

import ctypes
import re
import shutil
import subprocess
from ctypes import c_float, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import looptir as lt
from examples.gemm.program import Problem
from examples.gemm.with_wgmma import WgmmaConfig, schedule_wgmma
from looptir import te
from looptir.runtime.views import allocate
from looptir.script import tir as T
from looptir.target.launch import TensorMapValue
from looptir.target.nvrtc import compile_cuda
from tests.support import fake_gpu
from tests.support.exports import every_kind_of_plan, example_arguments
from tests.support.gemms import gemm_arguments
from tests.support.programs import axpy_program, build_program

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
STREAM = 0x7F00_1234_5678
CALLER = r"""
#include <cstdio>
#include "gemm.h"

static short host[256 * 256];

void* load(const char* path) {
  void* memory = nullptr;
  if (!fread(host, sizeof host, 1, fopen(path, "rb"))) return nullptr;
  cudaMalloc(&memory, sizeof host);
  cudaMemcpy(memory, host, sizeof host, cudaMemcpyHostToDevice);
  return memory;
}

int main() {
  void *a = load("a"), *b = load("b"), *c = load("c"), *workspace = nullptr;
  cudaMalloc(&workspace, gemm_workspace_bytes());
  if (const char* why = gemm_launch(a, b, a, c, workspace, nullptr)) return puts(why), 1;
  if (cudaMemcpy(host, c, sizeof host, cudaMemcpyDeviceToHost)) return 2;
  fwrite(host, sizeof host, 1, fopen("result", "wb"));
}
"""


def nvcc(source, *more):
    """Runs the command that the file's second line gives, with more in place of `-c`."""
    command = source.read_text().splitlines()[1].removeprefix("//").split()
    command.remove("-c")
    result = subprocess.run([*command, *more], cwd=source.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def on_the_pretend_driver(mod, folder):
    mod.export(folder / "all.cu")
    (folder / "all.cubin").write_bytes(compile_cuda(mod.get_source(), mod.target.arch).cubin)
    runtime = Path(fake_gpu.__file__).with_name("fake_cuda_runtime.cpp")
    wrapped = ",".join(
        f"--wrap={name}" for name in re.findall(r"__wrap_(\w+)", runtime.read_text())
    )
    options = [
        "-shared",
        "-Xcompiler=-fPIC",
        f"-Xlinker={wrapped}",
        f'-DCUBIN="{folder}/all.cubin"',
    ]
    nvcc(folder / "all.cu", *options, runtime, fake_gpu.driver_path(), "-o", "all.so")
    return ctypes.CDLL(str(folder / "all.so"))


def comparable(launch, arrays):
    """Each launcher has its own workspace and its own blanks."""

    def anonymous(value):
        if isinstance(value, TensorMapValue):
            return replace(value, origin=anonymous(value.origin))
        own = getattr(value, "address", None) not in (None, *(a.ctypes.data for a in arrays))
        return replace(value, address=0) if own else value

    return {**vars(launch), "arguments": list(map(anonymous, launch.arguments))}


@needs_nvcc
def test_the_launcher_asks_of_the_driver_what_python_does(gpu, tmp_path):
    mod, examples, gpu.torch_stream = every_kind_of_plan(), example_arguments(), STREAM
    library, workspace = on_the_pretend_driver(mod, tmp_path), allocate([512], np.dtype("uint8"))

    def launch(name, *values):
        function = getattr(library, f"all_{name}_launch")
        function.restype = ctypes.c_char_p
        converted = [c_void_p(v.ctypes.data) if isinstance(v, np.ndarray) else v for v in values]
        return function(*converted, c_void_p(STREAM))

    _, x, y = examples["axpy"]
    tile, nothing = examples["tile"][1], np.zeros((0, 12), "float32")
    calls = [
        ("axpy", examples["axpy"], (c_float(2), x, y, 100, workspace)),
        ("axpy", (2, x[:0], y[:0]), (c_float(2), None, None, 0, None)),
        ("copy", examples["copy"], (*examples["copy"], 5, 12, 4, 1, 5)),
        *((name, examples[name], (*examples[name], 5, 12)) for name in ("tile", "windows")),
        *((name, (nothing, tile), (None, tile, 0, 12)) for name in ("tile", "windows")),
    ]
    for name, in_python, in_c in calls:
        gpu.expects(mod.program(name))
        arrays = [value for value in in_python if isinstance(value, np.ndarray)]
        mod[name](*(fake_gpu.Tensor(v) if isinstance(v, np.ndarray) else v for v in in_python))
        expected, gpu.launches = [comparable(each, arrays) for each in gpu.launches], []
        assert launch(name, *in_c) is None
        assert [comparable(each, arrays) for each in gpu.launches] == expected
        gpu.launches.clear()
    shorts = np.zeros((5, 6), "int16")  # Its halves interleave, and share nothing.
    gpu.expects(mod.program("copy"))
    assert launch("copy", shorts[:, :3], shorts[:, 3:], 5, 6, 1, 6, 1) is None
    gpu.launches.clear()
    assert library.all_axpy_workspace_bytes(100) == 512

    refusals = {
        b"the loop is split by 2": ("axpy", c_float(2), x, y, 99, workspace),
        b"negative": ("axpy", c_float(2), x, y, -2, workspace),
        b"X is null, or not aligned to 16": ("axpy", c_float(2), x[1:], y, 2, workspace),
        b"Y overlaps X": ("axpy", c_float(2), x, x[4:], 6, workspace),
        b"B overlaps A": ("copy", x, x, 5, 12, 4, 1, 5),
        b"workspace is null": ("axpy", c_float(2), x, y, 2, None),
        b"refused a tensor map": ("tile", x, tile, 6, 10),
    }
    for message, call in refusals.items():
        assert message in launch(*call) and not gpu.launches


@needs_nvcc
def test_the_launcher_reports_a_failed_bounds_check(gpu, tmp_path):
    index, table = te.placeholder((4,), "int32", "I"), te.placeholder((4,), name="table")
    func = te.create_prim_func([index, table, te.compute((4,), lambda i: table[index[i]])])
    mod = lt.compile(func, "cuda")
    gpu.expects(mod.program())
    library, arrays = on_the_pretend_driver(mod, tmp_path), np.zeros((3, 4), "float32")
    library.all_launch.restype = library.all_status.restype = ctypes.c_char_p
    arguments = [*(c_void_p(array.ctypes.data) for array in arrays), None]
    assert library.all_launch(*arguments) is None and library.all_status() is None
    word = ctypes.c_int64.from_address(gpu.launches[-1].arguments[-1].address)
    for ask in (library.all_status, lambda: library.all_launch(*arguments)):
        word.value = 1 << 48
        assert b"out of bounds for axis 0 of table" in ask()
    assert library.all_status() is None


@needs_nvcc
@pytest.mark.gpu
def test_a_cpp_program_multiplies(tmp_path):
    problem, config = Problem(256, 256, 256), WgmmaConfig(128, 128, 4, cluster=(2, 1), splits=2)
    mod = lt.build(schedule_wgmma(problem, config, lt.Target("cuda").sm_count), "cuda")
    mod.export(tmp_path / "gemm.cu")
    a, b, _, c = gemm_arguments(problem)
    for name, array in zip("abc", (a, b, c), strict=True):
        array.tofile(tmp_path / name)
    (tmp_path / "caller.cpp").write_text(CALLER)
    nvcc(tmp_path / "gemm.cu", "caller.cpp", "-o", "caller")
    subprocess.run([tmp_path / "caller"], cwd=tmp_path, check=True)
    result = np.fromfile(tmp_path / "result", "float16").reshape(256, 256)
    np.testing.assert_array_equal(result, a[0].astype("float32") @ b[0].T.astype("float32"))


def test_the_header_describes_the_call(tmp_path):
    build_program(axpy_program("cuda-sim", 16), "cuda-sim").export(tmp_path / "my-axpy.cu")
    header = " ".join((tmp_path / "my-axpy.h").read_text().split())
    assert "Y: float32[n], row-major, aligned to 16, written" in header
    assert (
        "const char* my_axpy_launch(float a, const float* X, float* Y, int n, void* workspace, "
        "cudaStream_t stream); size_t my_axpy_workspace_bytes(int n);"
    ) in header
    with pytest.raises(lt.ArgumentError, match="holds GPU kernels"):
        build_program(axpy_program("c"), "c").export(tmp_path / "cpu.cu")


@needs_nvcc
def test_the_launcher_runs_the_loops_of_the_host(gpu, tmp_path):
    @T.prim_func
    def halve(A: T.Buffer((8,)), rounds: T.int32):
        for step in range(rounds):
            for b in T.thread_binding(4 >> step, "blockIdx.x"):
                A[b] += A[b + (4 >> step)]

    mod, a = lt.build(halve, "cuda -arch=sm_90a"), np.zeros(8, "float32")
    library = on_the_pretend_driver(mod, tmp_path)
    gpu.expects(mod.program())
    assert not library.all_launch(c_void_p(a.ctypes.data), 4, c_void_p(STREAM))
    assert [launch.grid[0] for launch in gpu.launches] == [4, 2, 1]
