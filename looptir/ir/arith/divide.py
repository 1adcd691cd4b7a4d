"""Floor division and remainder in the normal form, and putting digits back together."""

from __future__ import annotations

import math

from looptir.ir.arith.normal import ZERO, Div, Mod, Sum
from looptir.ir.arith.ranges import Ranges


def floordiv(value: Sum, divisor: Sum | int, ranges: Ranges) -> Sum:
    """`value // divisor`, for a positive divisor."""
    divisor = Sum.of(divisor)
    whole, rest = value.split(divisor)
    if (fixed := _fixed_quotient(rest, divisor, ranges)) is not None:
        return whole + fixed
    if divisor.terms:
        return whole + Div(rest, divisor)
    step = divisor.const
    if digits := _split_low_digit(rest, step, ranges):
        high, _, factor = digits
        return whole + floordiv(high, step // factor, ranges)
    match rest.atom:
        case Mod(source, modulus) if not modulus.terms and modulus.const % step == 0:
            return whole + floormod(floordiv(source, step, ranges), modulus.const // step, ranges)
    for atom, coefficient in rest.terms.items():
        if isinstance(atom, Div) and coefficient == 1 and not atom.divisor.terms:
            undivided = (rest - atom) * atom.divisor + atom.source
            return whole + floordiv(undivided, atom.divisor * step, ranges)
    return whole + Div(rest, divisor)


def floormod(value: Sum, divisor: Sum | int, ranges: Ranges) -> Sum:
    """`value % divisor`, for a positive divisor."""
    divisor = Sum.of(divisor)
    _, rest = value.split(divisor)
    if (fixed := _fixed_quotient(rest, divisor, ranges)) is not None:
        return rest - divisor * fixed
    if divisor.terms:
        return Sum.of(Mod(rest, divisor))
    step = divisor.const
    if digits := _split_low_digit(rest, step, ranges):
        high, low, factor = digits
        return floormod(high, step // factor, ranges) * factor + low
    for atom, coefficient in rest.terms.items():
        if isinstance(atom, Mod) and (atom.divisor * coefficient).split(step)[1] == 0:
            return floormod(rest + (atom.source - atom) * coefficient, step, ranges)
    return Sum.of(Mod(rest, divisor))


def is_multiple(value: Sum, step: int) -> bool:
    return value.split(step)[1] == 0


def _fixed_quotient(value: Sum, divisor: Sum, ranges: Ranges) -> int | None:
    if divisor.terms:
        return 0 if value == 0 or ranges.without_facts().proves_within(value, divisor) else None
    low, high = ranges.interval(value)
    if isinstance(low, int) and isinstance(high, int):
        quotient = low // divisor.const
        return quotient if quotient == high // divisor.const else None
    return None


def _split_low_digit(value: Sum, step: int, ranges: Ranges) -> tuple[Sum, Sum, int] | None:
    """`(high, low, factor)` with `value == high * factor + low`, where `factor` divides `step`."""
    candidates = {math.gcd(coefficient, step) for coefficient in value.terms.values()}
    for factor in sorted(candidates - {1}, reverse=True):
        high, low = value.split(factor)
        carry = _fixed_quotient(low, Sum.of(factor), ranges)
        if carry is not None:
            return high + carry, low - carry * factor, factor
    return None


def recombine(value: Sum, ranges: Ranges) -> Sum:
    """Undo digit splits: `x // 4 * 4 + x % 4` is `x`, and `x // 4 % 2 * 4 + x % 4` is `x % 8`."""
    if len(value.terms) < 2:
        return value
    for atom, coefficient in value.terms.items():
        if not isinstance(atom, Mod):
            continue
        for change in _joins(value, atom, coefficient, ranges):
            joined = value + change * coefficient
            if _size(joined) < _size(value):
                return recombine(joined, ranges)
    return value


def _joins(value: Sum, low: Mod, coefficient: int, ranges: Ranges) -> list[Sum]:
    """Quantities equal to zero that would absorb `low` into a higher digit of `value`."""
    quotient = floordiv(low.source, low.divisor, ranges)
    whole = low.source - quotient * low.divisor - low
    left = (value + whole * coefficient).terms
    # Only if the quotient goes entirely: `x % 4 + x // 4` is better left alone.
    digits = (atom for atom in (quotient * low.divisor).terms if _size(Sum.of(atom)))
    zeros = [] if any(atom in left for atom in digits) else [whole]
    step = low.divisor.constant
    for high, high_coefficient in value.terms.items():
        if step and isinstance(high, Mod) and high_coefficient == coefficient * step:
            source = low.source + (high.source - quotient) * step
            both = floormod(source, high.divisor * step, ranges)
            zeros.append(both - Sum({high: step}) - low)
    return [zero for zero in zeros if zero != ZERO]


def _size(value: Sum) -> int:
    return sum(isinstance(atom, Div | Mod) for atom in value.all_atoms())
