"""The emitted text: names, layout, and what it leaves out."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import looptir as lt
from looptir.intrin.mma.ptx import mma
from looptir.ir import make
from looptir.ir.dtype import E4M3, FLOAT16, FLOAT32
from looptir.ir.expr import Buffer, Const, Load, Var
from looptir.ir.lowered.helper import Helper
from looptir.ir.stmt import NOTHING, Comment, Declare, For, If, Invoke, Let, LoopKind, Store, seq
from looptir.script import tir as T
from looptir.target.emit import emit_cuda, kernel_symbols
from looptir.target.source import wrap
from tests.support.backends import ALL_TARGETS, build
from tests.support.programs import (
    build_program,
    flat,
    for_each,
    hardware,
    kernel_of,
    map_program,
    program_of,
    tma_program,
)

every_target = pytest.mark.parametrize("target", ALL_TARGETS)
H100 = lt.Target("cuda-sim").limits
ZERO = Const(0)


def test_a_kernel_reads_as_a_person_would_write_it():
    a, c = flat("A", 4096, "float16"), flat("C", 1024, "int32")
    row, k, first, second = Var("row"), Var("k"), Var("k"), Var("k")
    part, count = flat("part", 4), Buffer("count", (), c.dtype)
    index = make.add(make.mul(row, 4), k)
    fill = Store(part, (k,), make.mul(make.cast(FLOAT32, Load(a, (index,))), 0.1))
    choose = If(
        make.less(Load(part, (first,)), 0),
        Store(count, (), make.floordiv(make.sub(row, 3), 2)),
        If(make.less(row, 9), Store(count, (), make.floormod(row, 2)), Store(count, (), second)),
    )
    body = [
        For(k, Const(4), fill, LoopKind.UNROLLED),
        Comment("Choose. \\"),
        Let(first, make.floormod(row, 4), Let(second, make.sub(3, make.sub(first, 1)), choose)),
        Store(c, (row,), make.add(Load(c, (row,)), Load(count, ()))),
    ]
    outer = Let(row, hardware("threadIdx.x"), Declare(part, Declare(count, seq(body))))
    source = emit_cuda(program_of([a, c], kernel_of([a, c], outer, block=(128, 1, 1))), limits=H100)
    assert source.kernels == (
        'extern "C" __global__ void __launch_bounds__(128)\n'
        "main_kernel(const half* __restrict__ A, int* C) {\n"
        "  const int row = threadIdx.x;\n"
        "  alignas(16) float part[4];\n"
        "  int count;\n"
        "  #pragma unroll\n"
        "  for (int k = 0; k < 4; ++k) {\n"
        "    part[k] = to_float(A[row * 4 + k]) * 0.1f;\n"
        "  }\n"
        "  // Choose.\n"
        "  const int k = row % 4;\n"
        "  const int k_1 = 3 - (k - 1);\n"
        "  if (part[k] < 0.0f) {\n"
        "    count = floor_div(row - 3, 2);\n"
        "  } else if (row < 9) {\n"
        "    count = row % 2;\n"
        "  } else {\n"
        "    count = k_1;\n"
        "  }\n"
        "  C[row] = wrapping_add(C[row], count);\n"
        "}\n"
    )
    names = [helper.name for helper in source.helpers]
    assert names == ["half", "to_float", "floor_div", "wrapping_add"]


@every_target
def test_any_name_is_safe(target):
    names = [
        "new",
        "new_",
        "threadIdx",
        "half",
        "expf",
        "maximum",
        "to_float",
        "NULL",
        "__CUDACC__",
    ]
    names += ["linux", "α", "alpha", "变量", "é", "2x", "", "_", "A.dyn", "A_dyn", "i", "i", "a\nb"]
    names += ["cudaStreamLegacy", "main_kernel", "shared_buffer"]
    inputs, out = [flat(name, 1, "float16") for name in names], flat("double", len(names))

    def body_at(i):
        values = (make.cast(FLOAT32, Load(buffer, (i,))) for buffer in inputs)
        largest = (make.binary("max", value, make.call("exp", -200.0)) for value in values)
        return seq(Store(out, (Const(n),), value) for n, value in enumerate(largest))

    params, result = [*inputs, out], np.zeros(len(names), "float32")
    mod = build_program(program_of(params, for_each(params, 1, body_at, target)), target)
    mod(*np.arange(len(names), dtype="float16")[:, None], result)
    assert_array_equal(result, np.arange(len(names)))
    assert mod.get_source().isascii() and "#include" not in mod.get_source()


def test_kernels_get_distinct_symbols():
    kernels = [kernel_of([], NOTHING, name) for name in ("main", "main", "main_kernel", "exp", "π")]
    expected = ("main_kernel", "main_kernel_1", "main_kernel_2", "exp_kernel", "pi_kernel")
    assert kernel_symbols(kernels) == expected


def test_a_long_chain_of_definitions_stays_flat():
    out, chain = flat("out", 1, "int32"), [Var("x") for _ in range(3000)]
    body = Store(out, (ZERO,), chain[-1])
    for var, previous in reversed(list(zip(chain, [ZERO, *chain], strict=False))):
        body = Let(var, make.add(previous, 1), body)
    lines = emit_cuda(program_of([out], kernel_of([out], body)), limits=H100).kernels.splitlines()
    assert lines[-3:] == ["  const int x_2999 = x_2998 + 1;", "  out[0] = x_2999;", "}"]


def test_long_lines_break_outside_brackets_and_lose_nothing():
    code = "C[i] = " + " + ".join(f"A[row * 4096 + column + {n}] * B[{n}]" for n in range(9)) + ";"
    lines = wrap("    ", code)
    assert " ".join(line.strip() for line in lines) == code
    assert all(len(line) <= 100 for line in lines)
    assert all(line.startswith("        + A[") for line in lines[1:]) and len(lines) > 2


@every_target
def test_an_extent_is_read_once(target):
    out, k = flat("out", 1, "int32"), Var("k")
    value = Load(out, (ZERO,))
    loop = For(k, value, Store(out, (ZERO,), make.sub(value, 1)))
    result = np.array([6], "int32")
    build_program(program_of([out], for_each([out], 1, lambda _: loop, target)), target)(result)
    assert result.item() == 0


@every_target
def test_an_index_computed_from_data_wraps(target):
    keys, table, key = flat("keys", 50, "int32"), flat("table", 7, "int32"), Var("key")

    def body_at(i):
        slot = make.floormod(make.floordiv(make.mul(key, 1 << 30), 1 << 10), 7)
        return Let(key, Load(keys, (i,)), Store(keys, (i,), Load(table, (slot,))))

    params, values = [keys, table], np.arange(50, dtype="int32")
    expected = values * np.int32(1 << 30) // (1 << 10) % 7
    mod = build_program(program_of(params, for_each(params, 50, body_at, target)), target)
    mod(values, np.arange(7, dtype="int32"))
    assert_array_equal(values, expected)


@T.prim_func
def best_so_far(X: T.Buffer((2, 4)), Ids: T.Buffer((2, 4), "int32"), Out: T.Buffer((2,), "int32")):
    for i in T.thread_binding(2, "threadIdx.x"):
        Out[i] = -1
        for k in range(4):
            Out[i] = Ids[i, k] if X[i, k] > 0 else Out[i]


def test_a_choice_between_an_input_and_an_output_sees_the_last_store(target):
    module, out = build(best_so_far, target), np.zeros(2, "int32")
    assert "__restrict__ Ids" not in module.get_source()
    x, ids = np.float32([[1, 0, 0, 0], [0, 1, 1, 0]]), np.arange(1, 9, dtype="int32").reshape(2, 4)
    module(x, ids, out)
    assert_array_equal(out, [1, 7])


def test_the_signature_carries_the_launch_attributes():
    text = emit_cuda(tma_program(cluster=2, min_blocks_per_sm=3), limits=H100).kernels
    assert "__launch_bounds__(128, 3) __cluster_dims__(2, 1, 1)\n" in text
    assert "(const __grid_constant__ TensorMap A_map, float* B)" in text
    assert "float* const tile = shared_buffer<float>(65536, 512);" in text
    assert "__restrict__" not in emit_cuda(tma_program(dependent_launch=True), limits=H100).kernels


@pytest.mark.parametrize(
    ("helper", "arch", "message"),
    [
        (
            mma(E4M3, E4M3, FLOAT32),
            "sm_86",
            "fp8 mma needs sm_89 or newer, but the target is sm_86",
        ),
        (Helper("f", "", only_arch="sm_90a", feature="wgmma"), "sm_89", "wgmma needs sm_90a, but"),
    ],
)
def test_what_an_architecture_lacks_is_refused(helper, arch, message):
    with pytest.raises(lt.BuildError, match=message):
        emit_cuda(
            program_of([], kernel_of([], Invoke(helper))),
            limits=lt.Target(f"cuda -arch={arch}").limits,
        )


@pytest.mark.parametrize(("arch", "native"), [("sm_80", False), ("sm_89", True)])
def test_conversions_use_the_hardware_that_there_is(arch, native):
    def compute(x):
        return [make.cast(FLOAT16, x), make.cast(E4M3, x), make.add(make.mul(x, x), x)]

    target = f"cuda -arch={arch}"
    ptx = build_program(map_program([np.zeros(4, "float32")], compute, target), target)
    ptx = ptx.get_source("ptx")
    assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == native
    assert "cvt.rn.f16.f32" in ptx and not re.search(r"\bfma\.|\.ftz", ptx)


def test_cpu_loops_of_every_kind():
    a, (i, j, k) = flat("A", 6 * 3 * 8), map(Var, "ijk")
    index = make.add(make.mul(make.add(make.mul(i, 3), j), 8), k)
    body = Store(a, (index,), make.add(Load(a, (index,)), make.cast(FLOAT32, index)))
    kinds = [(k, 8, LoopKind.VECTORIZED), (j, 3, LoopKind.UNROLLED), (i, 6, LoopKind.PARALLEL)]
    for var, extent, kind in kinds:
        body = For(var, Const(extent), body, kind)
    mod, values = build_program(program_of([a], kernel_of([a], body)), "c"), np.ones(144, "float32")
    mod(values)
    assert_array_equal(values, 1 + np.arange(144))
    pragmas = re.findall(r"#pragma (.*)", mod.get_source())
    assert pragmas == ["omp parallel for", "GCC unroll 3", "omp simd simdlen(8)"]
