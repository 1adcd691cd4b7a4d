"""argmax, argmin, cumsum, sort and topk, against PyTorch."""

import math

import pytest

import looptir as lt
from looptir import ops, te
from looptir.ops import sorting, sorting_network
from tests.support.torch_arrays import dtype_of, interpret

torch = pytest.importorskip("torch")
DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"]


def data(shape, dtype="float32"):
    """Many ties, with each dtype's odd values among them."""
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    x = torch.randint(-4, 5, shape).to(dtype)
    odd = [True]
    if dtype.is_floating_point:
        odd = [math.nan, -math.nan, math.inf, -math.inf, -0.0, 1e-40, torch.finfo(dtype).max]
    elif dtype != torch.bool:
        odd = [torch.iinfo(dtype).min, torch.iinfo(dtype).max] * 2
    places = torch.randint(max(x.numel(), 1), (len(odd),))
    if x.numel():
        x.view(-1)[places] = torch.tensor(odd, dtype=dtype)
    return x


def results(define, x, wanted, target=None, shape=None):
    given = ops.placeholder(shape or tuple(x.shape), dtype_of(x))
    func, found = (
        ops.function([given], define(given)),
        [torch.ones(w.shape, dtype=w.dtype) for w in wanted],
    )
    if target is None:
        interpret(func, x, *found)
        return found
    arrays = [each.cuda() if target == "cuda" else each for each in (x, *found)]
    lt.compile(func, target)(*arrays)
    return [each.cpu() for each in arrays[1:]]


def check(define, x, *wanted, **options):
    for found, expected in zip(results(define, x, wanted, **options), wanted, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.signbit() & (found == 0), expected.signbit() & (expected == 0))


def check_order(x, k, descending, axis=-1, **options):
    wanted = [
        w.narrow(axis, 0, k or x.shape[axis])
        for w in x.sort(stable=True, dim=axis, descending=descending)
    ]
    if k is None:
        check(lambda x: ops.sort(x, axis, descending), x, *wanted, **options)
    else:
        check(lambda x: ops.topk(x, k, axis, descending), x, *wanted, **options)


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_positions(name, dtype):
    x = data((4, 5, 3), dtype)
    for axis, keep in ((None, False), (1, False), (-1, True)):
        wanted = getattr(x, name)(axis, keep)
        check(lambda x: getattr(ops, name)(x, axis, keep), x, wanted)  # noqa: B023


@pytest.mark.parametrize("dtype, axis", [("float32", 1), ("float64", 1), ("float16", None)])
def test_positions_across_threads(dtype, axis, target):
    x = data((5, 17000), dtype)
    x[3], x[4] = -math.inf, 0
    shape = (5, 17000) if axis else (te.var("m"), te.var("n"))
    wanted = x.argmax(axis), x.argmin(axis)
    check(
        lambda x: [ops.argmax(x, axis), ops.argmin(x, axis)], x, *wanted, target=target, shape=shape
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_cumsum(dtype):
    x = torch.arange(24).reshape(2, 3, 4).remainder(5).to(getattr(torch, dtype))
    for axis in (0, 1, -1):
        check(lambda x: ops.cumsum(x, axis), x, x.cumsum(axis))  # noqa: B023
    check(lambda x: ops.cumsum(x, 1, "float64"), x, x.cumsum(1, dtype=torch.float64))


@pytest.mark.parametrize("dtype", ["bfloat16", "bool"])
def test_cumsum_does_not_add_in_a_narrow_dtype(dtype, target):
    x = torch.ones(20001, dtype=getattr(torch, dtype))
    wanted = torch.arange(1, 20002).to(x.cumsum(0).dtype)
    check(ops.cumsum, x, wanted, target=target, shape=(te.var("n"),))


def test_a_long_cumsum_on_the_cpu_keeps_its_digits():
    x = torch.rand(1 << 20)
    (found,) = results(ops.cumsum, x, [x], "c")
    torch.testing.assert_close(found.double(), x.double().cumsum(0), rtol=3e-6, atol=0)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_tensors(shape, target):
    x = torch.zeros(shape)
    check(ops.cumsum, x, x, target=target, shape=(te.var("m"), te.var("n")))
    check_order(x, None, False, target=target, shape=(te.var("m"), shape[1]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sort_and_topk_of_each_dtype(dtype):
    check_order(data((2, 7, 2), dtype), None, False, axis=1)
    check_order(data((13,), dtype), 5, True)


@pytest.mark.parametrize("length", [1, 16, 17, 33, 48, 80, 131])
def test_merges_of_small_tiles(length, monkeypatch):
    for module in (sorting, sorting_network):
        monkeypatch.setattr(module, "TILE", 16)
    check_order(data((2, length), "float64" if length % 2 else "float32"), None, length > 40)
    check_order(data((1, length)), min(length, 20), True)
    check_order(data((2, 3 * length)), 2, False)


@pytest.mark.parametrize(
    "shape, dtype, k",
    [((3, 100), "int64", None), ((2, 4500), "float16", None), ((3, 2001), "float32", 8)],
)
def test_by_the_rules(shape, dtype, k, target):
    check_order(data(shape, dtype), k, True, target=target, shape=(te.var("m"), shape[1]))


def test_on_the_cpu():
    check_order(data((40, 300)), 4, True, target="c")


def test_bad_input():
    x, n = ops.placeholder((3, 4)), te.var("n")
    for make, why in [
        (lambda: ops.topk(x, 5), "k must be from 0 to 4"),
        (lambda: ops.topk(x, 1.5), "k must be"),
        (lambda: ops.topk(x, [1, 2]), "k must be"),
        (lambda: ops.sort(x, 2), "no axis 2"),
        (lambda: ops.sort(x, descending="yes"), "True or False"),
        (lambda: ops.sort(ops.placeholder((3, n))), "needs a constant length"),
        (lambda: ops.cumsum(x, None), "one integer"),
        (lambda: ops.cumsum(x, dtype="bool"), "cannot hold a sum"),
        (lambda: ops.argmax(x, (0, 1)), "one integer"),
        (lambda: ops.argmin(ops.placeholder((3, 0)), 1), "no element to choose"),
    ]:
        with pytest.raises(lt.ScriptError, match=why):
            make()
    for dtype in ("float32", "float64"):
        with pytest.raises(lt.ArgumentError, match="no terms"):
            check(ops.argmax, data((0,), dtype), torch.tensor(0), shape=(n,))
