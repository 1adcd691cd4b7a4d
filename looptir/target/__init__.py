"""What code is built for: targets and their limits, source printers, compilers, the simulator."""

from looptir.target.target import Target

__all__ = ["Target"]
