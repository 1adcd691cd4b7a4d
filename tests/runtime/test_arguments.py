from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import looptir as lt
from looptir.ir import make
from looptir.ir.dtype import ELEMENT_TYPES, INT8
from looptir.ir.expr import Const, Var
from looptir.ir.stmt import Store, seq
from tests.support.backends import ALL_TARGETS, has_gpu
from tests.support.programs import (
    ONE,
    axpy_program,
    build_program,
    flat,
    for_each,
    program_of,
    strided_copy_program,
    tma_program,
)

every_target = pytest.mark.parametrize("target", ALL_TARGETS)


def floats(size):
    return np.arange(size, dtype="float32")


def read_only(array):
    array.flags.writeable = False
    return array


@every_target
@pytest.mark.parametrize("size", [0, 2, 130])
def test_sizes_are_bound_and_kernels_run_in_order(size, target):
    x, y = read_only(floats(size)), np.ones(size, "float32")
    build_program(axpy_program(target), target)(2.5, x, y)
    assert_array_equal(y, 1 + 2.5 * x)


@every_target
def test_numpy_arrays_of_any_layout_work(target):
    mod = build_program(axpy_program(target, alignment=16), target)
    misaligned = np.zeros(41, "uint8")[1:].view("float32")
    mod(1, floats(10)[::-1], misaligned)
    assert_array_equal(misaligned, floats(10)[::-1])
    interleaved = floats(20)
    mod(1, interleaved[::2], interleaved[1::2])
    assert_array_equal(interleaved.reshape(10, 2), np.c_[2 * floats(10), 4 * floats(10) + 1])


@every_target
def test_strides_are_bound(target):
    mod = build_program(strided_copy_program(target), target)
    whole = np.arange(60, dtype="int16").reshape(5, 12)
    for a in (whole[:, 2:11:4], whole[::-1, :3], np.broadcast_to(whole[0, :3], (5, 3))):
        b = np.full((4, 5), -1, "int16")
        mod(a, b[:3].T)
        assert_array_equal(b, [*a.T, [-1] * 5])


@every_target
def test_scalars_of_every_dtype(target):
    scalars = [Var("value", dtype) for dtype in ELEMENT_TYPES]
    buffers = [flat("out", 1, dtype) for dtype in ELEMENT_TYPES]
    stores = seq(Store(b, (Const(0),), s) for b, s in zip(buffers, scalars, strict=True))
    params = [*scalars, *buffers]
    mod = build_program(program_of(params, for_each(params, 1, lambda _: stores, target)), target)
    values = [-1.5 if d.is_float else d.lowest or d.highest for d in ELEMENT_TYPES]
    outputs = [np.zeros(1, dtype.to_numpy()) for dtype in ELEMENT_TYPES]
    mod(*values, *outputs)
    assert [output.item() for output in outputs] == values


SHARED = floats(12)
REFUSALS = {
    r"main\(a, X, Y\) takes 3 argument\(s\), not 2": (floats(4), floats(4)),
    "a must be a number": ("2", floats(4), floats(4)),
    "X must be a NumPy, CuPy, PyTorch, DLPack or lt.nd array, not list": (1, [0.0] * 4, floats(4)),
    "X must have dtype float32, not float64": (1, np.zeros(4), floats(4)),
    "not byte-swapped float32": (1, floats(4).astype(">f4"), floats(4)),
    r"X must have shape \(n,\), not \(2, 2\)": (1, floats(4).reshape(2, 2), floats(4)),
    r"Y must have shape \(n,\), not \(6,\); here n = 4": (1, floats(4), floats(6)),
    "Y is written, but the array is read-only": (1, floats(4), read_only(floats(4))),
    "Y is written, and overlaps X": (1, SHARED[:8], SHARED[4:]),
    "elements share memory": (1, floats(4), np.lib.stride_tricks.as_strided(SHARED, [4], [0])),
    r"assuming `n % 2 == 0` \(the loop is split by 2\); here n = 3": (1, floats(3), floats(3)),
    "makes n 2147483648, too much for int32": (1, np.broadcast_to(SHARED[0], 1 << 31), floats(4)),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize("target", ["c", "cuda"])
def test_wrong_arguments_are_refused_before_anything_runs(message, target):
    before = REFUSALS[message][-1].copy()
    with pytest.raises(lt.ArgumentError, match=message):
        build_program(axpy_program(target), target)(*REFUSALS[message])
    assert_array_equal(REFUSALS[message][-1], before)


@pytest.mark.parametrize("value", [128, 1.0, np.float32(1)])
def test_an_integer_argument_is_never_rounded_or_wrapped(value):
    with pytest.raises(lt.ArgumentError, match="must be an integer that fits int8"):
        build_program(program_of([Var("k", INT8)]), "c")(value)


def test_a_declared_stride_is_checked():
    program = strided_copy_program("c")
    a, b = program.arguments
    same_columns = replace(b, strides=(b.strides[0], a.strides[1]))
    mod = build_program(replace(program, arguments=(a, same_columns)), "c")
    with pytest.raises(lt.ArgumentError, match=r"B must have strides \(b0, a1\).*a1 = 1"):
        mod(np.zeros((4, 3), "int16"), np.zeros((3, 4), "int16").T)


def test_too_large_a_grid_is_refused():
    program = axpy_program("cuda-sim")
    tall = replace(
        program.kernels[1], grid=(ONE, make.mul(program.kernels[1].params[2], 1000), ONE)
    )
    mod = build_program(replace(program, kernels=(program.kernels[0], tall)), "cuda-sim")
    with pytest.raises(lt.ArgumentError, match=r"66000 blocks along blockIdx\.y.*limit is 65535"):
        mod(1, floats(66), floats(66))


@pytest.mark.parametrize("dependent_launch", [False, True])
def test_a_tensor_map_follows_the_arguments(dependent_launch, target):
    mod = build_program(tma_program(dependent_launch=dependent_launch), target)
    a, b = floats(60).reshape(5, 12), np.ones((8, 16), "float32")
    mod(a, b)
    assert_array_equal(b, np.pad(a, [(0, 3), (0, 4)]))
    with pytest.raises(lt.ArgumentError, match=r"A is copied by TMA.*multiples of 16.*cp\.async"):
        mod(a.reshape(6, 10), b)


@pytest.mark.parametrize("shape", [(0, 12), (5, 0), (0, 0)])
def test_tma_reads_an_empty_array_as_zeros(shape, target):
    b = np.ones((8, 16), "float32")
    build_program(tma_program(), target)(np.zeros(shape, "float32"), b)
    assert not b.any()


def test_the_simulator_sees_a_workspace_that_nothing_wrote():
    program = axpy_program("cuda-sim")
    mod = build_program(replace(program, kernels=program.kernels[1:]), "cuda-sim")
    with pytest.raises(lt.SimulationError, match="scaled"):
        mod(1, floats(4), floats(4))


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_cuda_builds_without_a_gpu_and_calling_it_names_the_simulator(monkeypatch):
    monkeypatch.delenv("LOOPTIR_SIMULATE", raising=False)
    mod = build_program(axpy_program("cuda"), "cuda")
    assert ".entry scale_kernel" in mod.get_source("ptx")
    with pytest.raises(lt.DeviceError, match="cuda-sim"):
        mod(1, floats(4), floats(4))
    with pytest.raises(lt.DeviceError, match="LOOPTIR_SIMULATE"):
        lt.nd.empty(4, device=lt.cuda(0))
