"""A warp's tensor-core product: a 16×8 accumulator gains A (16×k) times B (k×8)."""

from __future__ import annotations

from functools import cache

from looptir.intrin.ptx.define import REGISTER_WORD, asm, device_function, operands, slots
from looptir.intrin.ptx.tensor_types import Accumulator, ProductTypes
from looptir.ir.dtype import FLOAT32, DType
from looptir.ir.errors import BuildError
from looptir.ir.helper import Helper

__all__ = ["mma"]


@cache
def mma(a: DType, b: DType, out: DType, k: int | None = None) -> Helper:
    """Called as `(acc, a, b)`, with 4 elements, 4 words and 2 words. float32 inputs mean tf32.

    `k` covers 32 bytes. For 8-bit integers it may be 16, and then `a` and `b` are half as long.
    """
    types = ProductTypes(a, b, out)
    types.check("mma", fp8_outputs=(FLOAT32,))
    a_name, b_name, out_name = types.ptx_names
    k = k or types.k
    if k != types.k and not (k == 16 and a.is_integer):
        raise BuildError(f"mma sums over {types.k} elements of {a}, not {k}")
    b_words = k * a.bytes // 16
    a_words = 2 * b_words
    shape = f"m16n8k{k}"
    instruction = f"mma.sync.aligned.{shape}.row.col.{out_name}.{a_name}.{b_name}.{out_name}"

    acc = Accumulator(out, 4)
    d_slots = slots(range(acc.words))
    a_slots = slots(range(acc.words, acc.words + a_words))
    b_slots = slots(range(acc.words + a_words, acc.words + a_words + b_words))
    statement = asm(
        f"{instruction} {d_slots}, {a_slots}, {b_slots}, {d_slots};",
        acc.outputs,
        operands("r", "x", a_words) + operands("r", "y", b_words),
        memory=False,
    )
    inputs = "const register_word *x = (const register_word*)a, *y = (const register_word*)b;"
    return device_function(
        f"mma_{shape}_{a_name}_{b_name}_{out_name}",
        f"{acc.parameter}, const void* a, const void* b",
        f"{acc.declaration}\n{inputs}\n{statement}",
        f"__sim::mma({types.for_twin}, {b_words}, {acc.for_twin},\n"
        f"           __sim::sized(a, {4 * a_words}, line), __sim::sized(b, {4 * b_words}, line), "
        "line);",
        needs=(REGISTER_WORD,),
        min_arch=89 if a.is_fp8 else 80,
        feature="fp8 mma" if a.is_fp8 else f"{a} mma",
        tensor_core=instruction,
    )
