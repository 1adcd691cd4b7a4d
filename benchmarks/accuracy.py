"""How far a result is from the exact one."""

from __future__ import annotations

import torch


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """‖result − exact‖ / ‖exact‖, in the precision of `exact`. A NaN in the result gives NaN."""
    return float((result.to(exact.dtype) - exact).norm() / exact.norm())
