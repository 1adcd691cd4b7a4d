"""Attention and its gradients, against PyTorch in float64."""

import math

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te
from looptir.script import from_source
from tests.support.torch_arrays import dtype_of, interpret

torch = pytest.importorskip("torch")


def operands(heads=(2, 2, 2), lengths=(5, 5), sizes=(4, 4), dtype="float64"):
    torch.manual_seed(0)
    shapes = zip(heads, (lengths[0], lengths[1], lengths[1]), (sizes[0], *sizes), strict=True)
    return [torch.randn(2, *shape).to(getattr(torch, dtype)) for shape in shapes]


def like(tensor, name="x"):
    return ops.placeholder(tuple(tensor.shape), dtype_of(tensor), name)


def run(inputs, results, arrays, shapes=None):
    func = ops.function(inputs, results)
    lt.ir.assert_structural_equal(from_source(func.script()), func)
    shapes = shapes or [result.shape for result in results]
    outputs = [
        torch.full(shape, 77, dtype=getattr(torch, str(result.dtype)))
        for shape, result in zip(shapes, results, strict=True)
    ]
    interpret(func, *arrays, *outputs)
    return outputs


def both_passes(arrays, grad, mask=None, **options):
    """out, lse, dq, dk and dv."""
    arrays = [*arrays, grad, *([] if mask is None else [mask])]
    q, k, v, grad, *masks = inputs = [like(array) for array in arrays]
    options["mask"] = masks[0] if masks else None
    saved = ops.attention(q, k, v, return_lse=True, **options)
    return run(inputs, [*saved, *ops.attention_backward(q, k, v, *saved, grad, **options)], arrays)


def expected(arrays, grad, causal=False, scale=None, mask=None, window=None):
    q, k, v = leaves = [array.double().requires_grad_() for array in arrays]
    bias = torch.zeros(*q.shape[:3], k.shape[2], dtype=torch.float64)
    if mask is not None:
        bias = bias.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    left, right = window if isinstance(window, tuple) else (window, window)
    seen = torch.ones(bias.shape[2:], dtype=torch.bool).tril(0 if causal else 99)
    seen = seen.triu(-99 if left is None else -left).tril(99 if right is None else right)
    bias = bias.masked_fill(~seen, -math.inf)
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, bias, scale=scale, enable_gqa=True
    )
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    lse = (scores * (q.shape[3] ** -0.5 if scale is None else scale) + bias).logsumexp(-1)
    return [out, lse, *torch.autograd.grad(out, leaves, grad.double())]


def check(arrays, tolerance=1e-12, dtype=None, **options):
    grad = torch.randn(*arrays[0].shape[:3], arrays[2].shape[3]).to(dtype or arrays[0].dtype)
    results = both_passes(arrays, grad, **options)
    for got, wanted in zip(results, expected(arrays, grad, **options), strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=tolerance, atol=tolerance)
    return results


@pytest.mark.parametrize("lengths", [(5, 5), (3, 6), (7, 2), (1, 4)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": 0.3},
        {"window": 1, "scale": -2},
        {"window": 2, "causal": True},
        {"window": (0, None), "scale": 0},
        {"window": (None, 2)},
        {"window": (4, 2**31 - 2)},
    ],
    ids=str,
)
def test_masks_of_the_indices(lengths, options):
    check(operands(lengths=lengths), **options)


def test_causal_is_aligned_as_in_pytorch():
    arrays = operands(lengths=(3, 6))
    wanted = torch.nn.functional.scaled_dot_product_attention(*arrays, is_causal=True)
    torch.testing.assert_close(check(arrays, causal=True)[0], wanted)


@pytest.mark.parametrize("heads", [(4, 2, 2), (3, 1, 1), (4, 2, 1)])
def test_grouped_heads_and_values_of_another_size(heads):
    check(operands(heads, (3, 4), (4, 3)), causal=True)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 1, 1, 5), (2, 3, 1), (2, 2, 3, 5)])
@pytest.mark.parametrize("additive", [False, True])
def test_mask_tensors_broadcast(shape, additive):
    arrays, keep = operands(lengths=(3, 5)), torch.rand(shape) < 0.6
    mask = torch.randn(shape).masked_fill(~keep, -math.inf) if additive else keep
    check(arrays, mask=mask, causal=len(shape) == 2)


@pytest.mark.parametrize("additive", [False, True])
def test_a_row_with_no_keys_gives_zeros(additive):
    keep = torch.ones(5, 5, dtype=torch.bool)
    keep[2] = False
    out, lse, dq, *_ = check(operands(), mask=keep.double().log() if additive else keep)
    assert not out[:, :, 2].any()
    assert not dq[:, :, 2].any()
    assert (lse[:, :, 2] == -math.inf).all()


@pytest.mark.parametrize("bias", [-1e30, torch.finfo(torch.float32).min])
def test_gradients_of_a_row_that_a_finite_bias_hides(bias):
    arrays, mask = operands(dtype="float32"), torch.zeros(5, 5)
    mask[2] = mask[:, 4] = bias
    grad = torch.randn_like(arrays[0])
    q, k, v = leaves = [array.clone().requires_grad_() for array in arrays]
    wanted = torch.autograd.grad((q @ k.mT / 2 + mask).softmax(-1) @ v, leaves, grad)
    torch.testing.assert_close(tuple(both_passes(arrays, grad, mask)[2:]), wanted)


def test_a_nan_is_not_taken_for_an_empty_row():
    arrays = operands()
    arrays[0][:, :, 1] = math.nan
    out, *_ = both_passes(arrays, arrays[0], mask=torch.ones(5, dtype=torch.bool))
    assert out.isnan().all(-1)[0, 0].tolist() == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("dtype", "result", "tolerance"),
    [
        ("float32", torch.float32, 1e-5),
        ("float16", torch.float16, 3e-3),
        ("bfloat16", torch.bfloat16, 2e-2),
        ("float8_e4m3fn", torch.bfloat16, 2e-2),
    ],
)
def test_dtypes(dtype, result, tolerance):
    out, lse, *gradients = check(operands(dtype=dtype), tolerance, result, causal=True)
    assert {x.dtype for x in (out, *gradients)} == {result}
    assert lse.dtype == torch.float32
    assert ops.attention(*map(like, operands(dtype=dtype)), out_dtype="float32").dtype == "float32"


@pytest.mark.parametrize("lengths", [(3, 6), (7, 2), (2, 0), (0, 3)])
def test_symbolic_sizes_and_scale(lengths):
    batch, heads, queries, keys, size = map(te.var, "bhmnd")
    q = ops.placeholder((batch, heads, queries, size), "float64")
    k, v = (ops.placeholder((batch, heads, keys, size), "float64") for _ in "kv")
    scale, arrays = te.var("scale", "float32"), operands(lengths=lengths)
    results = [ops.attention(q, k, v), ops.attention(q, k, v, window=1, scale=scale)]
    outputs = run([q, k, v, scale], results, [*arrays, 0.25], [arrays[0].shape] * 2)
    for got, options in zip(outputs, [{}, {"window": 1, "scale": 0.25}], strict=True):
        torch.testing.assert_close(got, expected(arrays, got, **options)[0])


def test_rows_that_cannot_be_empty_have_no_guard():
    def guards(queries, keys, **options):
        q, k, v = (ops.placeholder((1, 1, length, 4)) for length in (queries, keys, keys))
        return ops.function([q, k, v], ops.attention(q, k, v, **options)).script().count("==")

    n = te.var("n")
    assert guards(n, n, causal=True, window=3) == guards(n, 4) == guards(6, 4, window=2) == 0
    assert guards(7, 4, window=2) == guards(4, n) == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 1}], ids=str)
def test_rolling_update_takes_the_formula(dtype, options):
    arrays = operands((4, 2, 2), (12, 9), dtype=dtype)
    inputs = [like(array) for array in arrays]
    results = ops.attention(*inputs, return_lse=True, **options)
    sch = lt.Schedule(ops.function(inputs, results))
    step, _ = sch.split(sch.get_loops("attention_max")[-1], [None, 4])
    for name in ("attention_sum", "attention_pv"):
        sch.rolling_update(name, step)
    outputs = [torch.empty_like(arrays[0]), torch.empty(2, 4, 12)]
    interpret(sch.func, *arrays, *outputs)
    for got, wanted in zip(outputs, expected(arrays, outputs[0], **options), strict=False):
        torch.testing.assert_close(got.double(), wanted, rtol=2e-3, atol=2e-3)


def tensor(*shape, dtype="float16"):
    return ops.placeholder(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": tensor(4, 5, 8)}, r"q must be \[batch, heads, length, size\]"),
        ({"q": np.zeros((2, 4, 5, 8))}, "takes a tensor"),
        ({"k": tensor(1, 2, 6, 8)}, "q and k must have the same batch"),
        ({"v": tensor(te.var("b"), 2, 6, 8)}, "q and v must have the same batch"),
        ({"k": tensor(2, 2, 6, 4)}, "same head size, but 8 is not 4"),
        ({"v": tensor(2, 2, 5, 8)}, "k and v must have the same length"),
        ({"k": tensor(2, 3, 6, 8)}, "3 heads of k must divide the 4"),
        ({"v": tensor(2, 8, 6, 8)}, "8 heads of v must divide the 4"),
        ({"v": tensor(2, 2, 6, 8, dtype="bfloat16")}, "one float dtype"),
        ({"mask": tensor(2, 6, dtype="bool")}, "does not broadcast"),
        ({"mask": tensor(1, 2, 4, 5, 6)}, "does not broadcast"),
        ({"mask": tensor(6, dtype="int32")}, "mask != 0"),
        ({"mask": tensor(6, dtype="float64")}, "cannot hold a float64 mask"),
        ({"mask": True}, "a tensor as its mask"),
        ({"causal": "no"}, "causal is True or False"),
        ({"scale": math.nan}, "scale must be a finite number"),
        ({"scale": "1"}, "scale must be a finite number"),
        ({"window": -1}, "None for no limit"),
        ({"window": (1, 2, 3)}, "None for no limit"),
        ({"window": 1.5}, "window must be given as integers"),
        ({"out_dtype": "int8"}, "out_dtype must be a float"),
    ],
)
def test_mistakes_are_named_at_the_call(changes, message):
    arguments = {"q": tensor(2, 4, 5, 8), "k": tensor(2, 2, 6, 8), "v": tensor(2, 2, 6, 8)}
    saved = {"out": arguments["q"], "grad_out": arguments["q"], "lse": tensor(2, 4, 5)}
    with pytest.raises(lt.ScriptError, match=f"^attention.*{message}"):
        ops.attention(**arguments | changes)
    with pytest.raises(lt.ScriptError, match=f"^attention_backward.*{message}"):
        ops.attention_backward(**arguments | saved | changes)


def test_saved_tensors_are_checked():
    x, lse = tensor(2, 4, 5, 8), tensor(2, 4, 5, dtype="float32")
    for saved, message in [
        ((x, x, x), r"lse must have shape \(2, 4, 5\)"),
        ((x, tensor(2, 4, 5), x), "lse must be float32"),
        ((x, lse, tensor(2, 4, 6, 8)), "grad_out must have shape"),
        ((x.astype("int8"), lse, x), "out must hold floats"),
    ]:
        with pytest.raises(lt.ScriptError, match=message):
            ops.attention_backward(x, x, x, *saved)


def test_autograd_through_custom_operators():
    from looptir.torch import custom_op

    n = te.var("n")
    q, k, v = (ops.placeholder((2, heads, n, 4), "float64") for heads in (4, 2, 2))
    results = ops.attention(q, k, v, causal=True, return_lse=True)
    saved = [ops.placeholder(x.shape, x.dtype) for x in (*results, results[0])]
    gradients = ops.attention_backward(q, k, v, *saved, causal=True)
    forward = custom_op(lt.compile(ops.function([q, k, v], results), "c"))
    backward = custom_op(lt.compile(ops.function([q, k, v, *saved], gradients), "c"))

    def save(ctx, inputs, output):
        ctx.save_for_backward(*inputs, *output)
        ctx.mark_non_differentiable(output[1])

    forward.register_autograd(
        lambda ctx, grad_out, _: backward(*ctx.saved_tensors, grad_out), setup_context=save
    )
    for length in (3, 9):
        leaves = [x.requires_grad_() for x in operands((4, 2, 2), (length, length))]
        out, lse = forward(*leaves)
        got = [out, lse, *torch.autograd.grad(out.sum(), leaves)]
        torch.testing.assert_close(got, expected(leaves, torch.ones_like(out), causal=True))
        assert not lse.requires_grad
