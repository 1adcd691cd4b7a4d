"""Intervals of integer values. They let the printer use a plain operator where C++'s is right."""

from __future__ import annotations

from typing import NamedTuple

from looptir.ir.dtype import DType


class Range(NamedTuple):
    low: int
    high: int  # inclusive

    def fits(self, dtype: DType) -> bool:
        return dtype.lowest <= self.low and self.high <= dtype.highest


def whole_range(dtype: DType) -> Range:
    return Range(int(dtype.lowest), int(dtype.highest))


def hull(*values: int) -> Range:
    return Range(min(values), max(values))


def exact_range(op: str, a: Range, b: Range, bits: int) -> Range | None:
    """What `a op b` could be if nothing wrapped; None if that is not known."""
    match op:
        case "+":
            return Range(a.low + b.low, a.high + b.high)
        case "-":
            return Range(a.low - b.high, a.high - b.low)
        case "*":
            return hull(*(x * y for x in a for y in b))
        case "min":
            return Range(min(a.low, b.low), min(a.high, b.high))
        case "max":
            return Range(max(a.low, b.low), max(a.high, b.high))
        case "//" if b.low > 0:
            return hull(*(x // y for x in a for y in b))
        case "truncdiv" if b.low > 0:
            return hull(*(x // y if x >= 0 else -(-x // y) for x in a for y in b))
        case "%" if b.low > 0:
            return Range(0, b.high - 1)
        case "truncmod" if b.low > 0:
            return Range(0 if a.low >= 0 else 1 - b.high, b.high - 1)
        case "<<" if b.low >= 0 and b.high < bits:
            return hull(*(x << y for x in a for y in b))
        case ">>" if b.low >= 0 and b.high < bits:
            return hull(*(x >> y for x in a for y in b))
        case "&" if a.low >= 0 or b.low >= 0:
            return Range(0, min(side.high for side in (a, b) if side.low >= 0))
        case "|" | "^" if a.low >= 0 and b.low >= 0:
            return Range(0, (1 << max(a.high, b.high).bit_length()) - 1)
    return None
