"""Running a schedule on a back end, and the thread mappings that several tests share."""

import numpy as np

from tests.support.backends import build
from tests.support.block_motion import UNTOUCHED, matmul, nest, numbers, schedule

_SPARE = 64


def check(sch_or_mod, target, inputs, *expected, tolerance=0):
    """The outputs follow the inputs. Nothing may be stored behind them. Returns the module."""
    mod = build(sch_or_mod, target) if target else sch_or_mod
    spaces = [np.full(e.size + _SPARE, UNTOUCHED).astype(e.dtype) for e in expected]
    outputs = [space[: e.size].reshape(e.shape) for space, e in zip(spaces, expected, strict=True)]
    mod(*inputs, *outputs)
    for space, output, wanted in zip(spaces, outputs, expected, strict=True):
        if tolerance:
            np.testing.assert_allclose(output, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(output, wanted)
        assert (space[wanted.size :] == np.array(UNTOUCHED).astype(wanted.dtype)).all()
    return mod


def kernel_text(mod):
    """The source without the helpers that come before the kernels."""
    source = mod.get_source()
    return source[source.index("__global__") :]


def bind(sch, **loops):
    """`bx=i` binds `i` to blockIdx.x; likewise `by`, `tx`, `ty`, `tz`, `vx` and `vy`."""
    families = {"b": "blockIdx", "t": "threadIdx", "v": "vthread"}
    for short, loop in loops.items():
        sch.bind(loop, f"{families[short[0]]}.{short[1]}")


def elementwise(shape, value="A[{}] * 2", dtype="float32", sizes=""):
    """C = value, over one or two dimensions, with its loops."""
    extents = dict(zip("ij", shape, strict=False))
    element = ", ".join(f"v{loop}" for loop in extents)
    block = nest("C", extents, f"C[{element}] = {value.format(element)}")
    sch = schedule({"A": (shape, dtype), "C": (shape, dtype)}, {}, block, sizes=sizes)
    return sch, sch.get_loops("C")


def fetch_together(sch, copy, loops, threads, vector=1):
    """Spread the last `loops` loops of a copy over threadIdx.x."""
    flat = sch.fuse(*sch.get_loops(copy)[-loops:])
    _, thread, lanes = sch.split(flat, [None, threads, vector])
    bind(sch, tx=thread)
    if vector > 1:
        sch.vectorize(lanes)


def tiled_gemm(m, n, k, sizes="", virtual=1, registers=False):
    """The classic SIMT product: 16 threads, each with `virtual`² tiles of 2 × 4.

    Returns the schedule and its two reduce loops.
    """
    sch = matmul(m, n, k, sizes)
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    by, vy, ty, i = sch.split(i, [None, virtual, 4, 2])
    bx, vx, tx, j = sch.split(j, [None, virtual, 4, 4])
    ko, ki = sch.split(k, [None, 4])
    sch.reorder(by, bx, vy, vx, ty, tx, ko, ki, i, j)
    thread = sch.fuse(ty, tx)
    bind(sch, by=by, bx=bx, vy=vy, vx=vx, tx=thread)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), thread)
    for operand in (0, 1):
        copy = sch.cache_read(block, operand, "shared")
        if registers:
            sch.compute_at(sch.cache_read(block, operand, "local"), ki)
        sch.compute_at(copy, ko, preserve_unit_loops=True)
        fetch_together(sch, copy, 2, 16, vector=2)
    sch.decompose_reduction(block, ko)
    return sch, ko, ki


def check_gemm(sch_or_mod, target, m, n, k):
    a, b = numbers(m, k), numbers(k, n) + 1
    return check(sch_or_mod, target, [a, b], a @ b)
