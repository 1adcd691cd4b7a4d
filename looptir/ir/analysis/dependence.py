"""Whether a loop's iterations touch the same elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from looptir.ir.analysis.access import Access, init_condition
from looptir.ir.analysis.indirect import forced_by_data
from looptir.ir.analysis.instances import Instances, element_ids, instances
from looptir.ir.analysis.verdict import PROVED, Proved, Refuted, Unknown, Verdict, all_proved
from looptir.ir.arith import Agreement, Sum, as_facts, substitute_sum
from looptir.ir.expr import Binary, Buffer, Var
from looptir.ir.make import conjuncts
from looptir.ir.stmt import AxisKind
from looptir.ir.visit import loads, variables


def agreement(
    a: Access, b: Access, same: Iterable[Var] = (), constant: Collection[Buffer] = ()
) -> Agreement:
    """What follows from `a` and `b` touching one element in one iteration of the loops `same`.

    Nothing changes the buffers `constant`, which matters where no loop holds both accesses.
    """
    if all(any(index.reads_memory for index in access.indices) for access in (a, b)):
        same = forced_by_data(a, b, frozenset(same), constant)
    return _agreement(a.indices, b.indices, (a.site.ranges, b.site.ranges), frozenset(same))


_agreement = functools.lru_cache(256)(Agreement)  # Later steps prove the same loops legal again.


def conflicts(found: Sequence[Access]) -> Iterator[tuple[Access, Access]]:
    """The pairs of accesses to one buffer of which the first is a write, each pair once."""
    writes = [access for access in found if access.is_write]
    yield from itertools.combinations_with_replacement(writes, 2)
    yield from itertools.product(writes, (access for access in found if not access.is_write))


def outer_loops(access: Access, loop: Var) -> tuple[Var, ...]:
    loops = access.site.loop_vars
    return loops[: loops.index(loop)]


def prove_disjoint(
    found: Sequence[Access], loop: Var, same: Collection[Var] | None = None
) -> Verdict:
    """No iteration of `loop` touches an element that another one writes.

    `found` are the accesses to one buffer under the loop. The iterations compared agree on the
    loops `same`, which by default are all that are outside it.
    """
    fixed = tuple(outer_loops(found[0], loop) if same is None else same)
    return all_proved(prove_pair_disjoint(*pair, loop, fixed) for pair in conflicts(found))


def prove_pair_disjoint(write: Access, other: Access, loop: Var, same: Sequence[Var]) -> Verdict:
    if agreement(write, other, same).forces(loop):
        return PROVED
    # Where both run only if `i == n - 1`, they agree on that as they do on an index.
    if pinned := tuple(x for x in _equalities(write) if x in _equalities(other)):
        ranges = (write.site.ranges, other.site.ranges)
        known = _agreement(write.indices + pinned, other.indices + pinned, ranges, frozenset(same))
        if known.forces(loop):
            return PROVED
    # An outer loop that neither access mentions cannot tell two executions apart.
    relevant = [var for var in same if var in write.variables or var in other.variables]
    a, b = instances(write, [*relevant, loop]), instances(other, [*relevant, loop])
    name = write.buffer.name
    if a is None or b is None:
        return Unknown(
            f"which elements of {name} an iteration touches depends on data, "
            f"so only a run can tell whether two iterations collide{_missing_fact(write, loop)}"
        )
    if rows := _collision(a, b, loop, relevant):
        first, second = rows
        where = f"at {a.at(first, relevant)}, " if relevant else ""
        one, two = a.at(first, [loop]), b.at(second, [loop])
        element = a.element(first, name)
        if other.is_write:
            one, two = sorted([one, two], key=lambda text: (len(text), text))
            return Refuted(f"{where}iterations {one} and {two} both write {element}")
        return Refuted(f"{where}iteration {one} writes {element}, which iteration {two} reads")
    if a.complete and b.complete:
        return PROVED
    return Unknown(f"the indices of {name} are too irregular to show that iterations never collide")


def _equalities(access: Access) -> list[Sum]:
    """What its conditions hold at zero."""
    site = access.site
    tests = (x for x in site.conditions if isinstance(x, Binary) and x.op == "==")
    gaps = (site.normalize(x.a) - site.normalize(x.b) for x in tests if x.a.dtype.is_integer)
    return [gap for gap in gaps if not gap.reads_memory]


def _missing_fact(write: Access, loop: Var) -> str:
    sources = [load for load in loads(*write.exprs) if loop in variables(load)]
    if not sources or not sources[0].dtype.is_integer or sources[0].buffer.facts:
        return ""
    buffer = sources[0].buffer
    bounds = loads(*(write.site.resolve(around.extent) for around in write.site.loops))
    if any(load.buffer is buffer for load in bounds):
        return f" (if {buffer.name} never falls, declare it with sorted=True)"
    return f" (if no value of {buffer.name} repeats, declare it with distinct=True)"


def _collision(
    a: Instances, b: Instances, loop: Var, same: Sequence[Var]
) -> tuple[int, int] | None:
    """A row of each that agrees on the element and on `same`, but not on `loop`."""
    if not a.count or not b.count:
        return None
    a_ids, b_ids = element_ids(a, b, same)
    rows = a.count + b.count
    earliest, latest = np.full(rows, np.iinfo(np.int64).max), np.full(rows, -1)
    np.minimum.at(earliest, b_ids, b.loops[loop])
    np.maximum.at(latest, b_ids, b.loops[loop])
    mine = a.loops[loop]
    clash = (latest[a_ids] >= 0) & ((earliest[a_ids] != mine) | (latest[a_ids] != mine))
    if not clash.any():
        return None
    row = int(clash.argmax())
    return row, int(((b_ids == a_ids[row]) & (b.loops[loop] != mine[row])).argmax())


def init_comes_first(init: Access) -> bool:
    """Whether every element that the block updates meets its init before any update.

    That is so if the reduce axes are zero where their loops are, those loops choose no element,
    and no condition rules out their first iteration but lets a later one through.
    """
    site = init.site
    axes = [site.normalize(a.var) for a in init.block.axes if a.kind is AxisKind.REDUCE]
    feeding = {var for axis in axes for var in axis.variables}
    zeros = dict.fromkeys(feeding, Sum())
    starts = conjuncts(site.resolve(init_condition(init.block)))
    facts, others = as_facts([c for c in site.conditions if c not in starts], site.loop_ranges)
    if any(not index.variables.isdisjoint(feeding) for index in init.indices):
        return False
    if variables(*others) & feeding or not feeding <= set(site.loop_vars):
        return False
    ranges = site.loop_ranges.with_facts(facts)
    return all(substitute_sum(axis, zeros, ranges) == 0 for axis in axes) and all(
        ranges.proves(substitute_sum(fact, zeros, ranges)) for fact in facts
    )


def prove_once(access: Access, depth: int) -> Verdict:
    """In one iteration of `depth` outer loops, it reaches no element twice."""
    loops = access.site.loop_vars
    known = agreement(access, access, loops[:depth])
    for position, loop in enumerate(loops[depth:], depth):
        if not known.forces(loop):
            verdict = prove_pair_disjoint(access, access, loop, loops[:position])
            if not isinstance(verdict, Proved):
                return verdict
    return PROVED
