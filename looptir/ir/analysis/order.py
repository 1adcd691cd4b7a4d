"""Which of two accesses reaches an element first, and whether a new loop order keeps that."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from looptir.ir.analysis.access import Access, common_loops
from looptir.ir.analysis.accumulation import are_atomic
from looptir.ir.analysis.dependence import agreement, conflicts
from looptir.ir.analysis.instances import (
    Instances,
    Points,
    element_ids,
    instances,
    number_rows,
    relevant_loops,
)
from looptir.ir.analysis.reducers import commute, zero_atoms
from looptir.ir.analysis.verdict import PROVED, Refuted, Unknown, Verdict, all_proved
from looptir.ir.arith import Agreement, Sum, floordiv
from looptir.ir.arith.normal import Mod
from looptir.ir.expr import Var

# Executions sort by these keys, most significant first. None stands for the place in the text.
Order = Sequence[Var | None]
Signs = frozenset[int]


def prove_permutable(
    found: Sequence[Access], same: Sequence[Var], old: Order, new: Order
) -> Verdict:
    """The accesses to one buffer do the same in the order `new`, within the loops `same`."""
    return all_proved(prove_order_kept(*pair, same, old, new) for pair in conflicts(found))


def prove_order_kept(a: Access, b: Access, same: Sequence[Var], old: Order, new: Order) -> Verdict:
    """Where `a` and `b` touch one element, the same one comes first in both orders.

    If the orders include the text, `a` stands earlier in it.
    """
    if commute(a, b) or are_atomic(a, b):
        return PROVED
    loops = [key for key in old if key is not None]
    signs: dict[Var | None, Signs] = {None: frozenset([1])}
    signs.update(directions(a, b, same, loops).items())
    if not _may_swap(signs, old, new):
        return PROVED
    moving = [key for key in old if signs[key] != {0}]
    return _search(a, b, same, moving, [key for key in new if key in moving])


def directions(a: Access, b: Access, same: Sequence[Var], loops: Sequence[Var]) -> dict[Var, Signs]:
    """For each loop, the signs that `b`'s iteration minus `a`'s can have at one element."""
    known = agreement(a, b, same)
    distances = {loop: known.distance(loop) for loop in loops}
    a_first, b_first = (_at_start(x, known) if None in distances.values() else () for x in (a, b))
    signs: dict[Var, Signs] = {}
    for loop, distance in distances.items():
        if distance is not None:
            signs[loop] = frozenset([(distance > 0) - (distance < 0)])
        else:
            signs[loop] = frozenset([0, int(loop not in b_first), -int(loop not in a_first)])
    return signs


def _at_start(access: Access, known: Agreement) -> list[Var]:
    """The loops in which `access` happens at the first iteration that can reach its element."""
    loops = []
    for atom in zero_atoms(access.site):
        if isinstance(atom, Var):
            loops.append(atom)
        elif isinstance(atom, Mod) and isinstance(loop := atom.source.atom, Var):
            high = floordiv(Sum.of(loop), atom.divisor, access.site.loop_ranges)
            if atom.divisor.variables <= access.site.loop_ranges.sizes and known.equal(high, high):
                loops.append(loop)
    return loops


def _may_swap(signs: Mapping[Var | None, Signs], old: Order, new: Order) -> bool:
    """Whether the first key that differs can point one way in `old` and the other in `new`."""
    for (p, before), (q, after) in itertools.product(enumerate(old), enumerate(new)):
        equal = {*old[:p], *new[:q]}
        if before is after or before in equal or after in equal:
            continue
        opposed = any(sign and -sign in signs[after] for sign in signs[before])
        if opposed and all(0 in signs[key] for key in equal):
            return True
    return False


def _search(a: Access, b: Access, same: Sequence[Var], old: Order, new: Order) -> Verdict:
    relevant = [var for var in same if var in a.variables or var in b.variables]
    loops = [key for key in old if key is not None]
    name = a.buffer.name
    first, second = instances(a, relevant + loops), instances(b, relevant + loops)
    if first is None or second is None:
        return Unknown(
            f"which elements of {name} an iteration touches depends on data, "
            "so only a run can tell whether their order matters"
        )
    if rows := _swapped_rows(first, second, relevant, old, new):
        steps = []
        for row in rows:
            access, listed = (a, first) if row < first.count else (b, second)
            at = row if row < first.count else row - first.count
            shown = [var for var in access.site.loop_vars if var in listed.loops]
            verb = "writes" if access.is_write else "reads"
            steps.append(f"({listed.at(at, shown)}) {verb} {listed.element(at, name)}")
        return Refuted(f"{steps[0]} and then {steps[1]}; they would run the other way round")
    if first.complete and second.complete:
        return PROVED
    return Unknown(f"iterations that may touch one element of {name} could change places")


def _swapped_rows(
    a: Instances, b: Instances, same: Sequence[Var], old: Order, new: Order
) -> tuple[int, int] | None:
    """Two rows, one of each and numbered through both, whose order `new` reverses."""
    if not a.count or not b.count:
        return None
    side = np.repeat([0, 1], (a.count, b.count))

    def rank(order: Order) -> Points:
        columns = [
            side if key is None else np.concatenate([a.loops[key], b.loops[key]]) for key in order
        ]
        return np.ravel_multi_index(columns, [int(column.max()) + 1 for column in columns])

    element = np.concatenate(element_ids(a, b, same))
    rows = np.lexsort((rank(old), element))
    new_rank = rank(new)
    # Keys grow from element to element, so one running maximum serves them all.
    keys = (element * (int(new_rank.max()) + 1) + new_rank)[rows]
    for earlier in (0, 1):
        candidates = np.where(side[rows] == earlier, keys, -1)
        overtaken = (np.maximum.accumulate(candidates) > keys) & (side[rows] != earlier)
        if overtaken.any():
            later = int(overtaken.argmax())
            return int(rows[candidates[:later].argmax()]), int(rows[later])
    return None


def prove_before(first: Access, second: Access, depth: int, *, in_text: bool) -> Verdict:
    """In one iteration of `depth` outer loops, `first` is done with an element before `second`.

    `in_text` says whether `first` stands earlier in the text.
    """
    loops = [loop.var for loop in common_loops([first, second])]
    known = agreement(first, second, loops[:depth])
    starts = Sum()  # of the loops so far in which `first` happens only at the first iteration
    for position, loop in enumerate(loops[depth:], depth):
        if known.forces(loop):
            continue
        last = second.site.loop_ranges.extents[loop] - 1
        if first.site.ranges.proves(-Sum.of(loop)):
            starts += loop
            if second.site.ranges.proves(starts - 1):
                return PROVED
        elif not second.site.ranges.proves(-last + loop):
            break
        known = agreement(first, second, loops[: position + 1])
    else:
        if in_text or known.impossible:
            return PROVED
    return _before_by_listing(first, second, loops[:depth], loops[depth:], in_text)


def _before_by_listing(
    first: Access, second: Access, outer: Sequence[Var], inner: Sequence[Var], in_text: bool
) -> Verdict:
    same = relevant_loops(outer, first, second)
    a, b = instances(first, [*same, *inner]), instances(second, [*same, *inner])
    name = first.buffer.name
    if a is None or b is None:
        return Unknown(f"which elements of {name} are touched depends on data")
    if a.count and b.count:
        a_ids, b_ids = element_ids(a, b, same)
        columns = [a.loops[var] for var in inner], [b.loops[var] for var in inner]
        times = number_rows(*columns, (a.count, b.count))
        a_times, b_times = times[: a.count], times[a.count :]
        latest = np.full(len(times), -1)
        np.maximum.at(latest, a_ids, a_times)
        early = latest[b_ids] > b_times if in_text else latest[b_ids] >= b_times
        if early.any():
            row = int(early.argmax())
            other = int(((a_ids == b_ids[row]) & (a_times == latest[b_ids[row]])).argmax())
            return Refuted(
                f"{_event(second, b, row, inner, b.element(row, name))} before "
                f"{_event(first, a, other, inner, 'it')}"
            )
    if a.complete and b.complete:
        return PROVED
    return Unknown(f"the indices of {name} are too irregular to show which access comes first")


def _event(access: Access, listed: Instances, row: int, loops: Sequence[Var], what: str) -> str:
    when = f" at {listed.at(row, loops)}" if loops else ""
    return f'"{access.block.name}" {"writes" if access.is_write else "reads"} {what}{when}'
