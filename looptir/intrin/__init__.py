"""The instructions that `tensorize` can put in place of a loop nest."""

# Importing a family registers it.
from looptir.intrin import tma, wgmma  # noqa: F401
from looptir.intrin.base import intrinsic_names
from looptir.intrin.groups import (
    get_mma_intrin_group,
    shared_16x16_to_ldmatrix_32x8_layout,
    shared_16x32_to_ldmatrix_32x16_layout,
    shared_32x16_to_ldmatrix_32x16_layout,
)

__all__ = [
    "get_mma_intrin_group",
    "intrinsic_names",
    "shared_16x16_to_ldmatrix_32x8_layout",
    "shared_16x32_to_ldmatrix_32x16_layout",
    "shared_32x16_to_ldmatrix_32x16_layout",
]
