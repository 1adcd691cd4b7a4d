"""A warp's tensor-core product: a 16×8 accumulator gains A (16×k) times B (k×8)."""

from __future__ import annotations

from functools import cache

from looptir.intrin.ptx.define import REGISTER_WORD, asm, device_function, operands, slots
from looptir.intrin.ptx.tensor_types import Accumulator, ProductTypes
from looptir.ir.dtype import FLOAT32, DType
from looptir.ir.helper import Helper

__all__ = ["mma"]


@cache
def mma(a: DType, b: DType, out: DType) -> Helper:
    """Called as `(acc, a, b)`, with 4 elements, 4 words and 2 words. float32 inputs mean tf32."""
    types = ProductTypes(a, b, out)
    types.check("mma", fp8_outputs=(FLOAT32,))
    a_name, b_name, out_name = types.ptx_names
    shape = f"m16n8k{types.k}"
    instruction = f"mma.sync.aligned.{shape}.row.col.{out_name}.{a_name}.{b_name}.{out_name}"

    acc = Accumulator(out, 4)
    d_slots = slots(range(acc.words))
    a_slots = slots(range(acc.words, acc.words + 4))
    b_slots = slots(range(acc.words + 4, acc.words + 6))
    statement = asm(
        f"{instruction} {d_slots}, {a_slots}, {b_slots}, {d_slots};",
        acc.outputs,
        operands("r", "x", 4) + operands("r", "y", 2),
        memory=False,
    )
    inputs = "const register_word *x = (const register_word*)a, *y = (const register_word*)b;"
    return device_function(
        f"mma_{shape}_{a_name}_{b_name}_{out_name}",
        f"{acc.parameter}, const void* a, const void* b",
        f"{acc.declaration}\n{inputs}\n{statement}",
        f"__sim::mma({types.for_twin}, {acc.for_twin},\n"
        "           __sim::sized(a, 16, line), __sim::sized(b, 8, line), line);",
        needs=(REGISTER_WORD,),
        min_arch=89 if a.is_fp8 else 80,
        feature="fp8 mma" if a.is_fp8 else f"{a} mma",
        tensor_core=instruction,
    )
