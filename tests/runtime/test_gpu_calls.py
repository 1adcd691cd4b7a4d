"""What a call asks of the driver, seen through a pretend one."""

import threading

import numpy as np
import pytest

import looptir as lt
from tests.support.backends import has_gpu
from tests.support.fake_gpu import CupyArray, Tensor, fake_gpu
from tests.support.programs import axpy_program, build_program, strided_copy_program, tma_program

STREAM = 0x7F00_1234_5678  # It does not fit a C int.


@pytest.fixture
def gpu(monkeypatch):
    if has_gpu():
        pytest.skip("a real driver is loaded")
    with fake_gpu(monkeypatch) as fake:
        yield fake


def axpy(gpu, **options):
    gpu.executes(axpy_program("c"))
    return build_program(axpy_program("cuda", **options), "cuda")


def vectors(size=100):
    return np.arange(size, dtype="float32"), np.ones(size, "float32")


def test_the_default_target_takes_the_present_gpus_figures(gpu):
    assert str(lt.Target()) == "cuda -arch=sm_90a -sm_count=114"
    assert lt.Target("cuda -arch=sm_90").sm_count == 114
    assert lt.Target("cuda-sim").sm_count == lt.Target("nvidia/nvidia-h100").sm_count == 132
    assert [lt.cuda(index).exist for index in range(3)] == [True, True, False]


def test_numpy_arrays_are_copied_in_and_out_and_nothing_leaks(gpu):
    mod, (x, y) = axpy(gpu), vectors()
    mod(2.0, x[::-1], y)
    held = gpu.count("live_allocations")
    mod(2.0, x[::-1], y)
    np.testing.assert_array_equal(y, 1 + 4 * x[::-1])
    assert gpu.count("live_allocations") == held
    shapes = [(launch.entry, launch.grid, launch.block) for launch in gpu.launches[:2]]
    assert shapes == [(name, [2, 1, 1], [64, 1, 1]) for name in ("scale_kernel", "add_kernel")]


def test_copying_back_a_strided_output_leaves_its_gaps_alone(gpu):
    gpu.executes(strided_copy_program("c"))
    a, whole = np.arange(12, dtype="int16").reshape(4, 3), np.full((4, 6), -1, "int16")
    build_program(strided_copy_program("cuda"), "cuda")(a, whole[:, ::2])
    np.testing.assert_array_equal(whole, np.stack([a, np.full_like(a, -1)], -1).reshape(4, 6))


@pytest.mark.parametrize("wrap", [CupyArray, Tensor])
def test_a_repeated_call_only_launches(gpu, wrap):
    mod, (x, y) = axpy(gpu), vectors()
    gpu.cupy_stream, gpu.torch_stream = STREAM, STREAM + 1
    mod(2.0, wrap(x), wrap(y))
    before = [gpu.count(name) for name in ("allocations", "waits")]
    mod(2.0, wrap(x), wrap(y))
    assert [gpu.count(name) for name in ("allocations", "waits")] == before
    assert {launch.stream for launch in gpu.launches} == {STREAM + (wrap is Tensor)}
    np.testing.assert_array_equal(y, 1 + 4 * x)


@pytest.mark.parametrize("wrap", [CupyArray, Tensor])
def test_a_remembered_call_is_not_mistaken_for_another(gpu, wrap):
    mod, (x, y) = axpy(gpu), vectors()
    mod(1.0, wrap(x[:10]), wrap(y[:10]))
    mod(1.0, wrap(x), wrap(y))
    np.testing.assert_array_equal(y, 1 + x + np.where(x < 10, x, 0))
    for wrong in (x[:20:2], x[:10].view("int32")):
        with pytest.raises(lt.ArgumentError, match="argument X"):
            mod(1.0, wrap(wrong), wrap(y[:10]))
    for zero in (0.0, -0.0):
        y[:] = -0.0
        mod(zero, wrap(x), wrap(y))
        assert np.signbit(y[1]) == np.signbit(zero)


def test_a_graph_can_capture_on_a_stream_that_no_call_has_used(gpu):
    mod, (x, y) = axpy(gpu), vectors()
    mod(1.0, Tensor(x), Tensor(y))
    allocations, gpu.torch_stream = gpu.count("allocations"), STREAM
    gpu.set("capturing", 1)
    mod(1.0, Tensor(x), Tensor(y))
    assert gpu.count("allocations") == allocations + 1  # Streams do not share a workspace.
    assert gpu.launches[-1].stream == STREAM


def test_workspace_stays_bounded_as_sizes_vary(gpu):
    mod, (x, y) = axpy(gpu), vectors(4096)
    before = gpu.count("allocations")
    for size in range(64, 4097, 64):
        mod(1.0, Tensor(x[:size]), Tensor(y[:size]))
    assert gpu.count("allocations") - before == 7
    np.testing.assert_array_equal(y, 1 + x * (64 - x // 64))


def test_calls_run_on_the_arguments_gpu_from_any_thread(gpu):
    mod, (x, y) = axpy(gpu), vectors()
    for index in (0, 1, 1):
        thread = threading.Thread(target=mod, args=(1.0, Tensor(x, index), Tensor(y, index)))
        thread.start()
        thread.join()
    assert [launch.gpu for launch in gpu.launches] == [0, 0, 1, 1, 1, 1]


def test_device_arrays_that_do_not_fit_are_refused(gpu):
    mod, (x, y) = axpy(gpu, alignment=16), vectors()
    cases = [
        (Tensor(x[1:3]), Tensor(y[:2]), "X must be aligned to 16 bytes"),
        (CupyArray(x[::2]), CupyArray(y[:50]), "X must be contiguous"),
        (CupyArray(x[::-1]), CupyArray(y), "X has a stride that is negative"),
        (Tensor(x, gpu=-1), Tensor(y), r"X is on cpu\(0\)"),
        (Tensor(x), Tensor(y, gpu=1), r"Y is on cuda\(1\), but X is on cuda\(0\)"),
        (Tensor(y[:52]), CupyArray(y[48:]), "Y is written, and overlaps X"),
    ]
    for first, second, message in cases:
        with pytest.raises(lt.ArgumentError, match=message):
            mod(1.0, first, second)
    assert not gpu.launches
    with pytest.raises(lt.ArgumentError, match=r"X is on cuda\(0\), but the function runs on cpu"):
        build_program(axpy_program("c"), "c")(1.0, Tensor(x), y)


def test_tensor_maps_are_encoded_once(gpu):
    mod = build_program(tma_program(dependent_launch=True), "cuda")
    a, b = np.zeros((5, 12), "float32"), np.zeros((8, 16), "float32")
    before = gpu.count("maps_encoded")
    for _ in range(2):
        mod(Tensor(a), Tensor(b))
    assert gpu.count("maps_encoded") == before + 1
    launch = gpu.launches[-1]
    assert launch.first_argument[:10] == [a.ctypes.data, 2, 2, 0, 12, 0, 16, 5, 48, 8]
    assert launch.dependent and launch.shared_bytes == (64 << 10) + 512


def test_timing_warms_up_and_uses_events(gpu):
    timing = axpy(gpu).time_evaluator("main", lt.cuda(0), number=3, repeat=2)(1.0, *vectors())
    assert timing.results == pytest.approx((0.0005, 0.0005)) and not timing.simulated
    assert len(gpu.launches) == 2 * (1 + 3 * 2)


def test_nd_arrays_live_on_the_gpu_until_dropped(gpu):
    x, y = (lt.nd.array(vector, lt.cuda(1)) for vector in vectors())
    mod = axpy(gpu)
    mod(3, x, y)
    np.testing.assert_array_equal(y.numpy(), 1 + 3 * x.numpy())
    held = gpu.count("live_allocations")
    del x, y
    assert gpu.count("live_allocations") == held - 2 and gpu.launches[0].gpu == 1


def test_failures_name_their_cause(gpu):
    with pytest.raises(lt.DeviceError, match=r"built for sm_89.*Fake H100 \(sm_90a\)"):
        build_program(axpy_program("cuda"), "cuda -arch=sm_89")(1.0, *vectors())
    gpu.status = 701
    with pytest.raises(lt.DeviceError, match="cuLaunchKernelEx failed with status 701"):
        axpy(gpu)(1.0, *vectors())
