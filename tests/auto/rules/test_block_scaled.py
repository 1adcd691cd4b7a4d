"""Block-scaled fp8: the quantiser, the GEMM, and `hoist_scales`."""

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te

torch = pytest.importorskip("torch")


def product(m, n, k):
    shapes = [(m, k), (m, -(-k // 128)), (n, k), (-(-n // 128), -(-k // 128))]
    inputs = list(map(ops.placeholder, shapes, ["float8_e4m3fn", "float32"] * 2))
    return ops.function(inputs, ops.block_scaled_dense(*inputs))


def spread(scales, block, shape):
    whole = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return whole[: shape[0], : shape[1]]


def check(mod, m, n, k, device="cpu"):
    """Small integers and powers of two sum exactly in any order."""
    torch.manual_seed(0)
    x, w = (torch.randint(-3, 4, (rows, k)).float() for rows in (m, n))
    sx, sw = (2.0 ** torch.randint(-2, 3, (rows, -(-k // 128))) for rows in (m, -(-n // 128)))
    codes = (x.to(torch.float8_e4m3fn), sx, w.to(torch.float8_e4m3fn), sw)
    y = torch.full((m, n), torch.nan, device=device)
    mod(*(each.to(device) for each in codes), y)
    expected = (x * spread(sx, (1, 128), x.shape)) @ (w * spread(sw, (128, 128), w.shape)).T
    torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=0)


def test_on_wgmma_with_tiles_of_256_rows():
    sch = lt.auto_schedule(product(250, 136, 256), "cuda-sim -arch=sm_90a -sm_count=1")
    assert "wgmma, 256×128" in sch.explanation and "refused:" not in sch.explanation
    check(lt.build(sch, "cuda-sim -arch=sm_90a -sm_count=1"), 250, 136, 256)


def test_on_the_cpu_with_a_short_last_block():
    check(lt.compile(product(5, 130, 200), "c"), 5, 130, 200)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::looptir.TensorCoreWarning")
@pytest.mark.parametrize("m", [7, 1000, 4096])
def test_on_a_gpu(m):
    check(lt.compile(product(m, 2000, 1024), "cuda"), m, 2000, 1024, "cuda")


@pytest.mark.parametrize("block", [(1, 128), (4, 8)])
def test_the_quantiser(block):
    x = ops.placeholder((6, 130))
    mod = lt.compile(ops.function([x], list(ops.quantize_blocks(x, block))), "c")
    values = torch.randn(6, 130, generator=torch.Generator().manual_seed(0))
    values[:4, :128] = 0
    largest = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0]
    codes, scales = torch.empty(6, 130, dtype=torch.float8_e4m3fn), torch.empty_like(largest)
    mod(values, codes, scales)
    torch.testing.assert_close(scales, (largest / 448).clamp(min=2.0**-126), rtol=1e-6, atol=0)
    expected = (values / spread(scales, block, values.shape)).to(codes.dtype)
    assert torch.equal(codes.float(), expected.float())


def test_scales_of_the_wrong_shape_are_refused():
    x, scales = ops.placeholder((4, 256), "float8_e4m3fn"), ops.placeholder((4, 2))
    with pytest.raises(lt.LooptirError, match=r"scales of \(1, 2\)"):
        ops.block_scaled_dense(x, scales, x, scales)


def test_hoist_scales_keeps_the_sum_and_replays():
    A, S, k = te.placeholder((3, 8)), te.placeholder((2,)), te.reduce_axis((0, 8), "k")
    C = te.compute((3,), lambda i: te.sum(S[k // 4] * A[i, k], axis=k), "C")
    sch, again = (lt.Schedule(te.create_prim_func([A, S, C])) for _ in range(2))
    with pytest.raises(lt.ScheduleError, match="share a factor"):
        sch.hoist_scales("C", 8)
    assert sch.get(sch.get_loops(sch.hoist_scales("C", 2))[-1]).extent == 2
    sch.trace.apply_to_schedule(again)
    a, s, c = np.arange(24, dtype="f").reshape(3, 8), np.float32([2, 5]), np.empty(3, "f")
    lt.build(again, "c")(a, s, c)
    np.testing.assert_array_equal(c, a @ s.repeat(4))
