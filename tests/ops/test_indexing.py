"""The operators that follow indices, against NumPy and PyTorch."""

import numpy as np
import pytest

import looptir as lt
from looptir import ops, te
from looptir.torch import custom_op
from tests.parser.test_run_time import run
from tests.support.backends import ALL_TARGETS

every_target = pytest.mark.parametrize("target", ALL_TARGETS)


def numbers(*shape, dtype="float32", low=-9, high=10):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scheduled(define, target, arrays, shapes=None):
    pairs = zip(shapes or [array.shape for array in arrays], arrays, strict=True)
    inputs = [ops.placeholder(shape, array.dtype) for shape, array in pairs]
    return lt.auto_schedule(ops.function(inputs, define(*inputs)), target).func


def check(define, expected, target, *arrays):
    expected = np.asarray(expected)
    run(scheduled(define, target, arrays), target, *arrays, out := np.ones_like(expected))
    np.testing.assert_array_equal(out, expected)


@every_target
@pytest.mark.parametrize("axis, dtype", [(None, "int64"), (1, "int8"), (-1, "uint32")])
def test_take(axis, dtype, target):
    x, indices = numbers(3, 4, 5), numbers(2, 3, dtype=dtype, low=0 if "u" in dtype else -4, high=4)
    check(lambda *a: ops.take(*a, axis), np.take(x, indices, axis), target, x, indices)


@every_target
def test_gather(target):
    torch = pytest.importorskip("torch")
    x, index = numbers(4, 6), numbers(3, 9, dtype="int64", low=0, high=6)
    expected = torch.gather(torch.tensor(x), 1, torch.tensor(index))
    check(lambda x, index: ops.gather(x, -1, index), expected, target, x, index)


@every_target
@pytest.mark.parametrize("dim, reduce", [(0, None), (0, "add"), (1, "max")])
def test_scatter(dim, reduce, target):
    torch = pytest.importorskip("torch")
    arrays = numbers(5, 6), numbers(5, 4, dtype="int64", low=0, high=5), numbers(7, 6)
    x, index, src = map(torch.tensor, arrays)
    name = {"add": "sum", "max": "amax"}.get(reduce)
    expected = x.scatter_reduce(dim, index, src, name) if name else x.scatter(dim, index, src)
    check(lambda x, i, s: ops.scatter(x, dim, i, s, reduce=reduce), expected, target, *arrays)


def test_scatter_of_a_number_into_bools():
    x, index = np.zeros((3, 5), bool), np.int64([[4], [0], [2]])
    check(lambda x, i: ops.scatter(x, 1, i, True), np.eye(5, dtype=bool)[[4, 0, 2]], "c", x, index)


@every_target
@pytest.mark.parametrize("dim, dtype", [(1, "int64"), (2, "float16")])
def test_index_add(dim, dtype, target):
    torch = pytest.importorskip("torch")
    shape = [9 if axis == dim else size for axis, size in enumerate((3, 4, 8))]
    index = numbers(9, dtype="int64", low=0, high=4)
    arrays = numbers(3, 4, 8, dtype=dtype), index, numbers(*shape, dtype=dtype)
    x, index, source = map(torch.tensor, arrays)
    expected = x.index_add(dim, index, source, alpha=-2)
    check(lambda x, i, s: ops.index_add(x, dim, i, s, alpha=-2), expected, target, *arrays)


@every_target
def test_an_index_out_of_range_touches_nothing_else(target):
    def define(x, index, source):
        return ops.index_add(x, 0, index, source, inplace=True)

    room, source = np.zeros((6, 8), "float32"), np.ones((3, 8), "float32")
    arrays, n = [room[1:5], np.int32([1, 4, -1]), source], te.var("n")
    func = scheduled(define, target, arrays, [(4, 8), (n,), (n, 8)])
    with pytest.raises(lt.BoundsError, match="out of bounds"):
        run(func, target, *arrays)
    assert not room[[0, 5]].any()
    room[:] = 0
    run(func, target, room[1:5], np.int32([]), source[:0])
    run(func, target, room[1:5], np.int32([3, 0, 3]), source)
    assert room[:, 0].tolist() == [0, 1, 0, 0, 2, 0]
    x, low = numbers(4), np.int64([-5])
    with pytest.raises(lt.BoundsError, match="index -5 is"):
        run(scheduled(ops.take, target, [x, low]), target, x, low, numbers(1))


TABLE = np.int32([[5, 2, 0], [7, 0, 0], [1, 6, 3], [4, 0, 0]])


def appended(cache, values, lengths, offsets):
    cache = cache.copy()
    for b, length in enumerate(lengths):
        for n, token in enumerate(values[offsets[b] : offsets[b + 1]], length):
            cache[TABLE[b, n // 4], n % 4] = token
    return cache


@every_target
def test_paged_append_of_one_token_each(target):
    arrays = [numbers(8, 4, 2, 16), numbers(4, 2, 16), TABLE, np.int32([4, 0, 11, 3])]
    expected = appended(arrays[0], arrays[1], arrays[3], range(5))
    run(func := scheduled(ops.paged_append, target, arrays), target, *arrays)
    np.testing.assert_array_equal(arrays[0], expected)
    arrays[3][2] = 12
    with pytest.raises(lt.BoundsError, match="out of bounds"):
        run(func, target, *arrays)
    np.testing.assert_array_equal(arrays[0], expected)


@every_target
def test_paged_append_of_a_ragged_batch(target):
    cache, values, lengths = numbers(8, 4, 3), numbers(16, 3), np.int32([2, 1, 3, 0])
    offsets, (tokens, batch, ends) = np.int32([0, 5, 5, 13, 14]), map(te.var, "tbe")
    shapes = [cache.shape, (tokens, 3), (batch, 3), (batch,), (ends,)]
    func = scheduled(ops.paged_append, target, [cache, values, TABLE, lengths, offsets], shapes)
    expected = appended(cache, values, lengths, offsets)
    run(func, target, cache, values, TABLE, lengths, offsets)
    np.testing.assert_array_equal(cache, expected)
    for wrong in ([0, 5, 4, 13, 14], [1, 5, 5, 13, 14], [0, 5, 5, 13, 17], [0, 5]):
        with pytest.raises(lt.CheckError, match="never go backwards"):
            run(func, target, cache, -values, TABLE, lengths, np.int32(wrong))
        np.testing.assert_array_equal(cache, expected)
    with pytest.raises(lt.CheckError, match="outgrows its page table"):
        run(func, target, cache, values, TABLE, np.int32([2, 1, 5, 0]), offsets)


def test_a_pytorch_operator_takes_the_cache_that_it_appends_to():
    torch = pytest.importorskip("torch")
    arrays = [numbers(8, 4, 2), numbers(4, 2), TABLE, np.int32([4, 0, 11, 3])]
    func = scheduled(ops.paged_append, "c", arrays)
    custom_op(lt.build(func, "c"))(*(tensors := list(map(torch.tensor, arrays))))
    np.testing.assert_array_equal(tensors[0], appended(*arrays[:2], arrays[3], range(5)))


def test_an_update_in_place_is_seen_by_what_follows_it():
    x, index = ops.placeholder((4,), name="x"), ops.placeholder((2,), "int32", distinct=True)
    after = ops.scatter(x, 0, index, 7.0, inplace=True)
    func = ops.function([x, index], [x + 1, after * 2])
    lt.compile(func, "c")(a := np.zeros(4, "float32"), np.int32([3, 1]), *(out := numbers(2, 4)))
    assert [a.tolist(), *out.tolist()] == [[0, 7, 0, 7], [1, 1, 1, 1], [0, 14, 0, 14]]
    for stale in (after + x, ops.scatter(x, 0, index, x, inplace=True)):
        with pytest.raises(lt.ScriptError, match="as it was before"):
            ops.function([x, index], stale)
    with pytest.raises(lt.ScriptError, match="only an input"):
        ops.function([x, index], ops.scatter(x + 1, 0, index, 7.0, inplace=True))


@pytest.mark.parametrize(
    "define, message",
    [
        (lambda x, i: ops.take(x, x), "must hold integers"),
        (lambda x, i: ops.gather(x, 0, i), "must have the dimensions"),
        (lambda x, i: ops.gather(x, 2, i), "no axis 2"),
        (lambda x, i: ops.index_add(x, 0, i, x), r"must have the shape \(5, 4\)"),
        (lambda x, i: ops.scatter(i, 0, i, x), "cast it"),
        (lambda x, i: ops.scatter(i, 0, i, 1, reduce="mean"), "reduce is None"),
    ],
)
def test_mistakes(define, message):
    with pytest.raises(lt.ScriptError, match=message):
        define(ops.placeholder((3, 4)), ops.placeholder((5,), "int32"))
