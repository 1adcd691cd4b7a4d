import itertools
import math

import numpy as np
import pytest

from looptir.ir import make
from looptir.ir.dtype import BFLOAT16, E4M3, FLOAT16, FLOAT32, FLOAT64, INT32, as_dtype
from looptir.ir.errors import ArgumentError
from looptir.ir.expr import Var
from looptir.ir.scalar import binary_function, call_function, decoder, encoder, evaluate

ON_INTEGERS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.remainder,
    "truncmod": np.fmod,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "^": np.bitwise_xor,
    "min": np.minimum,
}
ON_FLOATS = {"+": np.add, "*": np.multiply, "/": np.divide, "min": np.minimum, "max": np.maximum}


def table(function, values):
    return [[function(a, b) for b in values] for a in values]


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integer_operators_match_numpy(name):
    dtype = as_dtype(name)
    values = [dtype.convert(v) for v in (0, 1, -1, 2, 7, -7, 64, dtype.lowest, dtype.highest)]
    column = np.array(values, name)[:, None]
    for op, reference in ON_INTEGERS.items():
        with np.errstate(all="ignore"):
            expected = reference(column, column.T).tolist()
        assert table(binary_function(op, dtype), values) == expected, op


def test_truncating_division():
    divide = binary_function("truncdiv", INT32)
    pairs = [(7, 2), (-7, 2), (7, -2), (-7, -2), (1, 0), (-(2**31), -1)]
    assert [divide(a, b) for a, b in pairs] == [3, -3, -3, 3, 0, -(2**31)]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64])
def test_float_operators_match_numpy(dtype):
    special = (0.0, -0.0, 0.1, -3.0, 1e-7, 1e-40, dtype.highest, math.inf, math.nan)
    values = [dtype.convert(value) for value in special]
    column = np.array(values, dtype.to_numpy())[:, None]
    for op, reference in ON_FLOATS.items():
        with np.errstate(all="ignore"):
            expected = reference(column, column.T).astype("float64")
        np.testing.assert_array_equal(table(binary_function(op, dtype), values), expected, op)


def test_fma_rounds_once():
    fma = call_function("fma", FLOAT32, FLOAT32)
    near_one = 1 + 2.0**-12  # Its square is half way between two float32 values.
    assert fma(near_one, near_one, 2.0**-100) == 1 + 2.0**-11 + 2.0**-23
    assert fma(near_one, near_one, -(2.0**-100)) == 1 + 2.0**-11
    assert call_function("fma", FLOAT64, FLOAT64)(1e308, 10.0, -math.inf) == -math.inf


def test_functions_give_special_values_and_never_raise():
    def call(op, *args):
        return call_function(op, FLOAT32, FLOAT32)(*args)

    assert (call("log", 0.0), call("exp", 1e4), call("rsqrt", 0.0)) == (-math.inf, *[math.inf] * 2)
    assert math.isnan(call("sqrt", -1.0)) and math.isnan(call("pow", -2.0, 0.5))
    assert (call("sigmoid", -1e4), call("round", 2.5), call("round", 3.5)) == (0, 2, 4)
    assert call("exp", 1.0) == float(np.float32(math.e))


@pytest.mark.parametrize("dtype", [E4M3, FLOAT16, BFLOAT16])
def test_encoding_inverts_decoding(dtype):
    decode, encode = decoder(dtype), encoder(dtype)
    numbers = [bits for bits in range(1 << dtype.bits) if not math.isnan(decode(bits))]
    assert [encode(decode(bits)) for bits in numbers] == numbers
    assert math.isnan(decode(encode(math.nan)))


def test_raster_visits_each_tile_once_band_by_band():
    position = Var("position")
    row, column = (make.call(op, position, 5, 3, 2) for op in make.RASTER_COORDINATES)
    tiles = [tuple(evaluate(e, {position: p}) for e in (row, column)) for p in range(15)]
    assert sorted(tiles) == list(itertools.product(range(5), range(3)))
    assert tiles[:4] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    assert tiles[-3:] == [(4, 0), (4, 1), (4, 2)]


def test_evaluate_names_a_missing_variable():
    n = Var("n")
    assert evaluate(make.ceildiv(n, 4), {n: 9}) == 3
    with pytest.raises(ArgumentError, match="`n`"):
        evaluate(make.add(n, 1), {})
