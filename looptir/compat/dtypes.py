"""The names that TVM gave the fp8 types before its version 0.20."""

from looptir.ir.dtype import E4M3, E5M2, add_dtype_alias


def install() -> None:
    add_dtype_alias("e4m3_float8", E4M3)
    add_dtype_alias("e5m2_float8", E5M2)
