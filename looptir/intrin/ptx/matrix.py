"""Moves of 8×8 matrices of 16-bit elements between shared memory and a warp's registers.

Lanes 8m to 8m + 7 give the addresses of matrix m's rows. Word m of a lane holds that matrix's row
`lane // 4`, columns `2 * (lane % 4)` and the next; transposed, rows and columns swap.
"""

from __future__ import annotations

from functools import cache

from looptir.intrin.ptx.define import (
    REGISTER_WORD,
    SHARED_ADDRESS,
    asm,
    device_function,
    operands,
    slots,
)
from looptir.ir.errors import BuildError
from looptir.ir.helper import Helper

__all__ = ["ldmatrix", "stmatrix"]

_ADDRESS = '"r"(shared_address(row_address))'


@cache
def ldmatrix(count: int, transposed: bool) -> Helper:
    """Called as `(registers, row_address)`."""
    name, instruction = _spell("ldmatrix", count, transposed)
    load = asm(
        f"{instruction} {slots(range(count))}, [%{count}];", operands("=r", "r", count), [_ADDRESS]
    )
    return device_function(
        name,
        "void* registers, const void* row_address",
        f"register_word* r = (register_word*)registers;\n{load}",
        _twin("ldmatrix", count, transposed),
        needs=(REGISTER_WORD, SHARED_ADDRESS),
        min_arch=75,
        feature="ldmatrix",
    )


@cache
def stmatrix(count: int, transposed: bool) -> Helper:
    """Called as `(row_address, registers)`."""
    name, instruction = _spell("stmatrix", count, transposed)
    store = asm(
        f"{instruction} [%0], {slots(range(1, count + 1))};",
        inputs=[_ADDRESS, *operands("r", "r", count)],
    )
    return device_function(
        name,
        "void* row_address, const void* registers",
        f"const register_word* r = (const register_word*)registers;\n{store}",
        _twin("stmatrix", count, transposed),
        needs=(REGISTER_WORD, SHARED_ADDRESS),
        min_arch=90,
        feature="stmatrix",
    )


def _spell(opcode: str, count: int, transposed: bool) -> tuple[str, str]:
    """The helper's name and its instruction."""
    if count not in (1, 2, 4):
        raise BuildError(f"{opcode} moves 1, 2 or 4 matrices, not {count}")
    variant = f"x{count}.trans" if transposed else f"x{count}"
    name = f"{opcode}_{variant.replace('.', '_')}"
    return name, f"{opcode}.sync.aligned.m8n8.{variant}.shared.b16"


def _twin(opcode: str, count: int, transposed: bool) -> str:
    registers = f"__sim::sized(registers, {4 * count}, line)"
    return f"__sim::{opcode}({registers}, row_address, {count}, {int(transposed)}, line);"
