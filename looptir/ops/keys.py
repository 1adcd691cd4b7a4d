"""Unsigned integers that order as values do. Nothing here branches, so loads stay in flight."""

from __future__ import annotations

from typing import Any

from looptir import te
from looptir.ir.builder.maths import reinterpret
from looptir.ir.dtype import UINT32, UINT64, DType
from looptir.ops.tensor import wide


def where(condition: Any, bits: Any) -> Any:
    return te.if_then_else(condition, bits, 0)


class Keys:
    """The keys of one dtype's values. The zeros share a key, and the NaNs share the greatest."""

    def __init__(self, values: DType) -> None:
        self.values, self.bits = values, 8 * values.bytes
        self.dtype = UINT64 if self.bits > 32 else UINT32
        self.sign = te.const(1 << self.bits - 1, self.dtype)
        self.ones = te.const((1 << self.bits) - 1, self.dtype)

    def of(self, value: Any, negated: bool = False) -> Any:
        """`negated` reverses the order of the numbers."""
        if self.values.is_float:
            bits = reinterpret(f"uint{self.bits}", value).astype(self.dtype)
            value = value.astype(wide(self.values))
            key = (bits | self.sign) ^ where(value < 0, self.ones)
        else:
            key = value.astype(self.dtype)
            key = (key & self.ones) ^ self.sign if self.values.kind == "int" else key
        key = key ^ self.ones if negated else key
        return key | where(te.isnan(value), self.ones) if self.values.is_float else key

    def value(self, key: Any, original: Any) -> Any:
        """The inverse of `of`. Only for a zero or a NaN does it evaluate `original`."""
        if not self.values.is_float:
            return (key ^ self.sign if self.values.kind == "int" else key).astype(self.values)
        bits = key ^ te.if_then_else(key < self.sign, self.ones, self.sign)
        decoded = reinterpret(self.values, bits.astype(f"uint{self.bits}"))
        return te.if_then_else((key == self.sign) | (key == self.ones), original, decoded)
