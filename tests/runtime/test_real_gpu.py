"""Other libraries' arrays, streams and graphs, on a real GPU."""

import threading

import numpy as np
import pytest

import looptir as lt
from looptir.ir import make
from looptir.ir.dtype import BFLOAT16, FLOAT32, INT32
from looptir.runtime.gpu import load_kernels
from looptir.target.emit import emit_cuda
from looptir.target.launch import Launch, Pointer, Scalar
from tests.support.programs import axpy_program, build_program, map_program

pytestmark = pytest.mark.gpu


@pytest.fixture
def axpy():
    return build_program(axpy_program("cuda"), "cuda")


def test_cupy_arrays_on_a_stream_and_from_a_new_thread(axpy):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.arange(1000, dtype="float32"), cupy.ones(1000, "float32")
        axpy(2.0, x, y)
        stream.synchronize()
    thread = threading.Thread(target=axpy, args=(2.0, x, y))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(y.get(), 1 + 4 * np.arange(1000))


def test_pytorch_can_capture_a_call_in_a_graph(axpy):
    torch = pytest.importorskip("torch")
    x, y = torch.arange(1000.0, device="cuda"), torch.zeros(1000, device="cuda")
    axpy(1.0, x, y)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        axpy(1.0, x, y)
    for _ in range(3):
        graph.replay()
    assert torch.equal(y, 4 * x)


def test_pytorch_fp8_and_bfloat16():
    torch = pytest.importorskip("torch")
    sample = np.zeros(64, lt.nd.empty(0, "float8_e4m3fn").dtype.to_numpy())
    mod = build_program(map_program([sample], lambda x: [make.cast(BFLOAT16, x)], "cuda"), "cuda")
    x = torch.randn(64, device="cuda").to(torch.float8_e4m3fn)
    y = torch.zeros(64, device="cuda", dtype=torch.bfloat16)
    mod(x, y)
    assert torch.equal(y.float(), x.float())


def test_a_launch_by_hand():
    limits = lt.Target("cuda").limits
    kernels = load_kernels(emit_cuda(axpy_program("cuda"), limits), limits.arch)
    x, y = (lt.nd.array(np.arange(64, dtype="float32"), lt.cuda(0)) for _ in range(2))
    pointers = [Pointer(name, a.data_ptr(), 256, FLOAT32) for name, a in (("X", x), ("Y", y))]
    kernels.run(Launch("add_kernel", (*pointers, Scalar(64, INT32)), (1, 1, 1), (64, 1, 1)))
    np.testing.assert_array_equal(y.numpy(), 2 * np.arange(64))
