"""Indices that are digits of one position, as `fuse` leaves them: `(p // n, p % n)`.

A run of positions is no box of elements, least of all when `n` is symbolic. Indexed by the position
itself, it is one.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from looptir.ir.analysis.access import Access
from looptir.ir.arith import Ranges, Sum, atom_variables, to_expr
from looptir.ir.arith.normal import Atom, Div, Mod
from looptir.ir.dtype import INT64
from looptir.ir.expr import Const, Var

_POSITION = Sum.of(Var("position", INT64))
_UNLIMITED = Const(1 << 62, INT64)


@dataclass(frozen=True, slots=True)
class _Digits:
    pattern: tuple[Sum, ...]  # the part of each index that is digits, over `_POSITION`
    indices: tuple[Sum, ...]  # the other parts, with the position at `axis`
    axis: int  # a new last one, if no dimension has room


def by_position(found: Sequence[Access], running: Collection[Var]) -> list[Access] | None:
    """The accesses to one buffer, with the position that `running` move in place of its digits.

    None unless they all cut a position in the same way. Equal new indices mean one element; but
    one element has several positions if a digit is missing, as in a broadcast.
    """
    each = [_digits(access.indices, running, access.site.loop_ranges) for access in found]
    cuts = [digits for digits in each if digits is not None]
    if len(cuts) < len(each) or any(
        (d.pattern, d.axis) != (cuts[0].pattern, cuts[0].axis) for d in cuts
    ):
        return None
    shape = list(found[0].buffer.shape)
    shape[cuts[0].axis : cuts[0].axis + 1] = [_UNLIMITED]
    buffer = replace(found[0].buffer, shape=tuple(shape))
    renumbered = []
    for access, digits in zip(found, cuts, strict=True):
        indices = tuple(to_expr(index, access.site.loop_ranges) for index in digits.indices)
        renumbered.append(replace(access, buffer=buffer, written_indices=indices))
    return by_position(renumbered, running) or renumbered


def _digits(indices: Sequence[Sum], running: Collection[Var], ranges: Ranges) -> _Digits | None:
    position = _position(indices, running)
    if position is None or position.reads_memory or ranges.interval(position)[0] < 0:
        return None
    pattern, rests = [], []
    for index in indices:
        digits, rest = index.partition(lambda atom: _abstracted(atom, position))
        if digits.terms and (min(digits.terms.values()) < 0 or ranges.interval(rest)[0] < 0):
            return None
        terms = (Sum.of(_abstracted(atom, position) or 0) * c for atom, c in digits.terms.items())
        pattern.append(sum(terms, Sum()))
        rests.append(rest)
    if not (cut := [axis for axis, digits in enumerate(pattern) if digits.terms]):
        return None
    # The normal form may have taken a low digit out, as in `p % 25 * 4 + lane`.
    axis = next((axis for axis in cut if rests[axis] != 0), cut[-1])
    step = min(pattern[axis].terms.values())
    if not ranges.proves_within(rests[axis], step):
        return _Digits(tuple(pattern), (*rests, position), len(rests))
    rests[axis] += position * step
    return _Digits(tuple(pattern), tuple(rests), axis)


def _position(indices: Sequence[Sum], running: Collection[Var]) -> Sum | None:
    """The innermost dividend that changes as the loops run."""
    for atom in (atom for index in indices for atom in index.terms):
        if isinstance(atom, Div | Mod) and not atom_variables(atom).isdisjoint(running):
            inner = atom.source.atom
            if isinstance(inner, Div | Mod):
                return _position([atom.source], running)
            return atom.source
    return None


def _abstracted(atom: Atom | None, position: Sum) -> Atom | None:
    """A digit of `position` as the same digit of `_POSITION`; None for any other atom."""
    if not isinstance(atom, Div | Mod):
        return None
    if atom.source == position:
        return type(atom)(_POSITION, atom.divisor)
    inner = _abstracted(atom.source.atom, position)
    return None if inner is None else type(atom)(Sum.of(inner), atom.divisor)
