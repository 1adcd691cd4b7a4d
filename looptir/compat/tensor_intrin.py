"""The contents of TVM's `tir.tensor_intrin.cuda`: the groups, the maps and the names' constants."""

from __future__ import annotations

import itertools

from looptir.intrin import groups
from looptir.intrin.groups import (
    get_mma_intrin_group,
    shared_16x16_to_ldmatrix_32x8_layout,
    shared_16x32_to_ldmatrix_32x16_layout,
    shared_32x16_to_ldmatrix_32x16_layout,
)
from looptir.ir.dtype import E4M3
from looptir.ir.expr import SHARED_SCOPES

# Scripts that import this module go on to use NumPy's fp8 names, which this registers.
E4M3.to_numpy()


def _constants() -> dict[str, str]:
    short = groups.SHORT_NAMES
    names = {}
    flags = (False, True)
    for dtypes, trans_a, trans_b in itertools.product(groups.PRODUCTS, flags, flags):
        types = "".join(short[dtype] for dtype in dtypes)
        key = f"MMA_{types}{'_TRANS_A' * trans_a}{'_TRANS_B' * trans_b}_INTRIN"
        names[key] = groups.compute_name(dtypes, trans_a, trans_b)
    for dtype, _, out in groups.PRODUCTS:
        for operand, transposed, scope in itertools.product("ab", flags, SHARED_SCOPES):
            suffix = "_TRANS" * transposed + "_DYN" * (scope == "shared.dyn")
            key = f"LDMATRIX_{short[dtype]}_{operand.upper()}{suffix}_INTRIN"
            names[key] = groups.load_name(dtype, operand, transposed, scope)
        names[f"MMA_fill_16x16_{short[out]}_INTRIN"] = groups.fill_name(out)
        for scope, simple in itertools.product(groups.STORE_SCOPES, flags):
            place = scope.replace(".", "_")
            key = f"MMA_store_16x16_{short[out]}_{place}_INTRIN{'_SIMPLE' * simple}"
            names[key] = groups.store_name(out, scope, simple)
    return names


_CONSTANTS = _constants()
globals().update(_CONSTANTS)

__all__ = [
    "get_mma_intrin_group",
    "shared_16x16_to_ldmatrix_32x8_layout",
    "shared_16x32_to_ldmatrix_32x16_layout",
    "shared_32x16_to_ldmatrix_32x16_layout",
]
__all__ += list(_CONSTANTS)
