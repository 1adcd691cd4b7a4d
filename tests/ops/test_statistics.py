"""Log-sum-exp, log-softmax, variance and cross-entropy, against PyTorch in float64."""

import math

import pytest

import looptir as lt
from looptir import ops, te
from tests.support.torch_arrays import dtype_of, interpret

torch = pytest.importorskip("torch")
F = torch.nn.functional


def function_of(define, arrays, shapes=None):
    shapes = shapes or [tuple(array.shape) for array in arrays]
    dtypes = [dtype_of(array) for array in arrays]
    inputs = list(map(ops.placeholder, shapes, dtypes))
    return ops.function(inputs, define(*inputs))


def check(define, wanted, *arrays, shapes=None, tolerance=1e-12):
    got = torch.full(wanted.shape, 77, dtype=arrays[0].dtype)
    interpret(function_of(define, arrays, shapes), *arrays, got)
    torch.testing.assert_close(got.double(), wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def data(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
@pytest.mark.parametrize("keep", [False, True])
def test_reductions_along_axes(axis, keep):
    x, axes = data(2, 3, 4) + 1000, (0, 1, 2) if axis is None else axis
    check(lambda x: ops.logsumexp(x, axis, keep), x.logsumexp(axes, keep), x)
    check(lambda x: ops.var(x, axis, keep), x.var(axes, keepdim=keep), x)


def test_rows_with_infinities_and_nan():
    inf = math.inf
    rows = [[-inf, -inf], [-inf, 2], [inf, 1], [inf, -inf], [math.nan, inf], [-2000, 0]]
    x = torch.tensor(rows, dtype=torch.float64)
    check(lambda x: ops.logsumexp(x, 1), x.logsumexp(1), x)
    check(ops.log_softmax, x.log_softmax(1), x)
    check(lambda x: ops.log_softmax(x, 0), data(3, 2).log_softmax(0), data(3, 2))


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("length", [0, 1, 2, 5])
@pytest.mark.parametrize("symbolic", [False, True])
def test_short_rows(length, symbolic):
    x, shapes = data(2, length), [(2, te.var("n") if symbolic else length)]
    check(lambda x: ops.logsumexp(x, 1), x.logsumexp(1), x, shapes=shapes)
    for correction in (0, 1, 2.5):
        wanted = x.var(1, correction=correction)
        check(lambda x, c=correction: ops.var(x, 1, correction=c), wanted, x, shapes=shapes)


def test_narrow_floats_are_rounded_once():
    x, labels = (data(3, 300) * 20 + 500).half(), torch.tensor([0, 299, 7])
    wide, half_a_place = x.double(), 2**-11
    check(lambda x: ops.logsumexp(x, 1), wide.logsumexp(1), x, tolerance=half_a_place)
    check(lambda x: ops.var(x, 1), wide.var(1), x, tolerance=half_a_place)
    check(ops.log_softmax, wide.log_softmax(1), x, tolerance=half_a_place)
    check(ops.cross_entropy, F.cross_entropy(wide, labels), x, labels, tolerance=half_a_place)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "labels", "ignored"),
    [
        ((4, 5), [0, -100, 4, 2], -100),
        ((4, 5), [0, 2, 4, 2], 2),
        ((2, 5), [-100, -100], -100),
        ((0, 5), [], -100),
        ((5,), 3, -100),
        ((2, 5, 3), [[0, 4, -100], [1, 1, 3]], -100),
    ],
)
def test_cross_entropy(shape, labels, ignored, reduction):
    x, labels = data(*shape) * 500, torch.tensor(labels, dtype=torch.int64)
    options = {"ignore_index": ignored, "reduction": reduction}
    wanted = F.cross_entropy(x, labels, **options)
    check(lambda *inputs: ops.cross_entropy(*inputs, **options), wanted, x, labels)


def test_unsigned_labels_are_not_taken_for_the_ignored_one():
    x, labels = data(2, 200), torch.tensor([156, 3], dtype=torch.uint8)
    check(ops.cross_entropy, F.cross_entropy(x, labels.long()), x, labels)


@pytest.mark.parametrize("backend", ["c", "cuda-sim"])
def test_a_label_out_of_range_fails_the_call(backend):
    x, labels, loss = data(3, 5).float(), torch.tensor([1, -100, 4]), torch.empty(())
    module = lt.compile(function_of(ops.cross_entropy, [x, labels]), backend)
    module(x, labels, loss)
    torch.testing.assert_close(loss, F.cross_entropy(x, labels))
    for bad in (5, -1, 2**32 + 1):
        labels[0] = bad
        with pytest.raises(lt.LooptirError, match=r"outside|bounds"):
            module(x, labels, loss)


def test_mistakes_are_named_at_the_call():
    x, labels = ops.placeholder((4, 5)), ops.placeholder((4,), "int32")
    for call, message in [
        (lambda: ops.cross_entropy(x, x), "integer labels"),
        (lambda: ops.cross_entropy(labels, labels), "float logits"),
        (lambda: ops.cross_entropy(x.T, labels), r"must have shape \(5,\), not \(4,\)"),
        (lambda: ops.cross_entropy(x, labels, reduction="max"), "reduction is"),
        (lambda: ops.cross_entropy(x, labels, ignore_index=None), "ignore_index must be"),
        (lambda: ops.var(x, correction="1"), "correction must be a finite number"),
        (lambda: ops.var(x, 0, "yes"), "keepdims is True or False"),
        (lambda: ops.logsumexp(x, 2), "no axis 2"),
    ]:
        with pytest.raises(lt.ScriptError, match=message):
            call()
