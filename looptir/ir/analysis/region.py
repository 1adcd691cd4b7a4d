"""The elements that an access touches while some loops run, and the loops that reach an element."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.empty import needed_guards
from looptir.ir.arith import (
    ONE,
    Domain,
    Ranges,
    Sum,
    as_facts,
    atom_variables,
    floordiv,
    floormod,
    normalize,
    substitute_sum,
    to_expr,
)
from looptir.ir.arith.normal import Apply, Atom, Div, Mod, Product, depends_on_data, monomial
from looptir.ir.expr import Buffer, Expr, Var
from looptir.ir.visit import substitute_expr, variables

_ANY_DATA = 1 << 30  # So large an extent only reflects the dtype of some data.


@dataclass(frozen=True, slots=True)
class Span:
    """`range(start, start + extent)`. It may stick out of its buffer."""

    start: Sum
    extent: Sum


Box = tuple[Span, ...]


def whole(buffer: Buffer, ranges: Ranges) -> Box:
    return tuple(Span(Sum(), normalize(extent, ranges)) for extent in buffer.shape)


def bounding_box(found: Sequence[Access], running: Collection[Var]) -> Box:
    """A box around what the accesses to one buffer touch while the loops `running` run.

    Starts speak of the other loops. Extents speak of none.
    """
    ranges = found[0].site.loop_ranges
    limits = whole(found[0].buffer, ranges)
    each = [bounding_spans(access.indices, access.site, running) for access in found]
    return tuple(
        hull([spans[axis] for spans in each], limit, ranges) for axis, limit in enumerate(limits)
    )


def bounding_spans(
    values: Sequence[Sum], site: Site, running: Collection[Var]
) -> list[Span | None]:
    """A span for each value, or None where there is no bound."""
    loops = [var for var in site.loop_vars if var in running]
    # A guard only narrows. One that mentions other loops would make the box ragged anyway.
    fixed = {var for var in site.loop_vars if var not in running}
    guards = [guard for guard in site.guards[0] if guard.variables.isdisjoint(fixed)]
    domain = Domain.of(loops, values, guards, site.loop_ranges)
    if guards or any(not isinstance(atom, Var) for value in values for atom in value.terms):
        domain = domain.canonical()
    return [_span(value, frozenset(domain.loops), domain.ranges) for value in domain.values]


def span_of(value: Sum, running: Collection[Var], ranges: Ranges) -> Span | None:
    """A span around `value` while the loops `running` run, whatever the guards say."""
    return _span(value, frozenset(running), ranges)


def hull(spans: Sequence[Span | None], limit: Span, ranges: Ranges) -> Span:
    """One span around all of them; `limit` if that is no larger, or if there is none."""
    known = [span for span in spans if span is not None]
    gaps = [(span.start - known[0].start).constant for span in known]
    if len(known) < len(spans) or None in gaps:
        return limit
    start = known[0].start + min(gap or 0 for gap in gaps)
    needed = [span.start + span.extent - start for span in known]
    for extent in needed:
        if all(ranges.proves(extent - other) for other in needed):
            is_unbounded = limit.extent.terms and (extent.constant or 0) >= _ANY_DATA
            return (
                limit
                if is_unbounded or ranges.proves(extent - limit.extent)
                else Span(start, extent)
            )
    return limit


def _span(value: Sum, running: frozenset[Var], ranges: Ranges) -> Span | None:
    start, width = Sum.of(value.const), Sum()
    for atom, coefficient in value.terms.items():
        span = _atom_span(atom, running, ranges)
        if span is None:
            return None
        end = span.start + span.extent - 1
        start += (span.start if coefficient > 0 else end) * coefficient
        width += (span.extent - 1) * abs(coefficient)
    return Span(start, width + 1)


def _atom_span(atom: Atom, running: frozenset[Var], ranges: Ranges) -> Span | None:
    if atom_variables(atom).isdisjoint(running) and not Sum.of(atom).reads_memory:
        return Span(Sum.of(atom), ONE)
    match atom:
        case Var() if _is_invariant(ranges.extents[atom], ranges):
            return Span(Sum(), ranges.extents[atom])
        case Mod(_, divisor) if divisor.terms and _is_invariant(divisor, ranges):
            return Span(Sum(), divisor)
        case Apply() if atom.coordinates and atom.tile_count.variables.isdisjoint(running):
            return Span(Sum(), atom.coordinates[atom])
        case Div(source, divisor) if not divisor.terms:
            if inner := _span(source, running, ranges):
                return _divided(inner, divisor.const, ranges)
        case Div(source, divisor) if _is_invariant(divisor, ranges):
            inner = _span(source, running, ranges)
            if inner and inner.start == 0 and inner.extent.split(divisor)[1] == 0:
                return Span(Sum(), inner.extent.split(divisor)[0])
        case Product(factors):
            moving = [f for f in factors if not _is_invariant(Sum.of(f), ranges)]
            scale = monomial(tuple(f for f in factors if f not in moving))
            inner = _atom_span(moving[0], running, ranges) if len(moving) == 1 else None
            if inner and ranges.proves(scale):
                return Span(inner.start * scale, (inner.extent - 1) * scale + 1)
    low, high = ranges.atom_interval(atom)
    if isinstance(low, int) and isinstance(high, int):
        return Span(Sum.of(low), Sum.of(high - low + 1))
    return None


def _is_invariant(value: Sum, ranges: Ranges) -> bool:
    return value.variables.isdisjoint(ranges.extents) and not value.reads_memory


def _divided(span: Span, step: int, ranges: Ranges) -> Span:
    _, rest = span.start.split(step)
    # The worst alignment of the start decides how many multiples of `step` the span meets.
    worst = step - 1 if rest.terms else rest.const
    extent = floordiv(span.extent - 1 + worst, step, ranges) + 1
    return Span(floordiv(span.start, step, ranges), extent)


@dataclass(frozen=True, slots=True)
class Image:
    """An exact set: the points `start + offset` of a box at which every condition holds."""

    box: Box
    offsets: tuple[Var, ...]
    guards: tuple[Sum, ...]  # each `>= 0`, over the offsets and the loops that do not run
    others: tuple[Expr, ...]  # conditions that are no facts, over the same variables
    once: bool  # whether each point is reached a single time

    def contains(self, point: Sequence[Sum], site: Site, facts: Iterable[Sum] = ()) -> bool:
        """Whether `point` is certainly in the set at `site`, where `facts` hold too."""
        ranges = site.ranges.with_facts(facts)
        offsets = {
            var: index - span.start
            for var, index, span in zip(self.offsets, point, self.box, strict=True)
        }
        for var, span in zip(self.offsets, self.box, strict=True):
            if not ranges.proves_within(offsets[var], span.extent):
                return False
        if not all(ranges.proves(substitute_sum(g, offsets, ranges)) for g in self.guards):
            return False
        exprs = {var: to_expr(offset, ranges) for var, offset in offsets.items()}
        return all(substitute_expr(other, exprs) in site.conditions for other in self.others)


@lru_cache(128)  # Each read of a buffer asks about the same writes.
def _canonical(
    loops: tuple[Var, ...], values: tuple[Sum, ...], guards: tuple[Sum, ...], ranges: Ranges
) -> Domain:
    return Domain.of(loops, values, guards, ranges).canonical()


def exact_image(values: Sequence[Sum], site: Site, running: Collection[Var]) -> Image | None:
    """Exactly the points that `values` reach at `site` while `running` run; None if unknown."""
    guards, others = site.guards
    if any(value.reads_memory for value in (*values, *guards)) or depends_on_data(*others):
        return None
    loops = [var for var in site.loop_vars if var in running]
    domain = _canonical(tuple(loops), tuple(values), tuple(guards), site.loop_ranges)
    if not all(_is_invariant(domain.extent(loop), domain.ranges) for loop in domain.loops):
        return None
    offsets = tuple(Var(f"ax{axis}") for axis in range(len(values)))
    box: list[Span] = []
    solved: dict[Var, Sum] = {}
    tangled: set[Var] = set()  # loops that overlap in one index, so that no offset gives them
    for value, offset in zip(domain.values, offsets, strict=True):
        moving, start = value.partition(lambda atom: atom_variables(atom) & set(domain.loops))
        if not moving.variables.isdisjoint([*solved, *tangled]):
            return None
        span = _dense_span(moving, domain)
        if span is None:
            return None
        box.append(Span(start + span.start, span.extent))
        if len(moving.terms) == 1:
            [(loop, sign)] = moving.terms.items()
            assert isinstance(loop, Var)
            solved[loop] = (span.start + offset) * sign
        else:
            tangled |= moving.variables

    ranges = domain.ranges.with_loops({v: s.extent for v, s in zip(offsets, box, strict=True)})
    idle = [loop for loop in domain.loops if loop not in solved and loop not in tangled]
    conditions = _conditions(domain, others, loops, solved, idle, ranges)
    if conditions is None:
        return None
    facts = needed_guards(conditions[0], site)
    return Image(tuple(box), offsets, facts, conditions[1], once=not idle and not tangled)


def _dense_span(moving: Sum, domain: Domain) -> Span | None:
    """The values of a sum of loops, if they leave no gap."""
    start, extent = Sum(), ONE
    for loop, step in sorted(moving.terms.items(), key=lambda term: abs(term[1])):
        if not isinstance(loop, Var) or not domain.ranges.proves(extent - abs(step)):
            return None
        reach = (domain.extent(loop) - 1) * abs(step)
        extent += reach
        if step < 0:
            start -= reach
    return Span(start, extent)


def _conditions(
    domain: Domain,
    others: Sequence[Expr],
    first_loops: Sequence[Var],
    solved: dict[Var, Sum],
    idle: Sequence[Var],
    ranges: Ranges,
) -> tuple[tuple[Sum, ...], tuple[Expr, ...]] | None:
    """The domain's conditions in terms of the offsets, if they can be put so."""
    # A loop that no index shows only has to run once, and its first iteration is the likeliest.
    for loop in idle:
        for guard in domain.guards:
            slope = guard.coefficient(loop)
            if slope is None or not ranges.proves(-slope):
                return None
    chosen = {**solved, **dict.fromkeys(idle, Sum())}
    guards = [substitute_sum(guard, chosen, ranges) for guard in domain.guards]
    guards += [domain.extent(loop) - 1 for loop in idle]
    mentioned = variables(*others)
    originals = {
        var: to_expr(substitute_sum(value, solved, ranges), ranges)
        for var, value in domain.originals.items()
        if var in mentioned
    }
    facts, rest = as_facts([substitute_expr(other, originals) for other in others], ranges)
    kept = tuple(guard for guard in (*guards, *facts) if not ranges.proves(guard))
    left = variables(*rest).union(*(guard.variables for guard in kept))
    return (kept, tuple(rest)) if left.isdisjoint([*domain.loops, *first_loops]) else None


@dataclass(frozen=True, slots=True)
class Inverse:
    """The loops that an element determines. At an element that is never reached, it gives junk."""

    element: tuple[Var, ...]
    loops: Mapping[Var, Sum]  # in terms of `element`

    def at(self, indices: Sequence[Sum], ranges: Ranges) -> dict[Var, Sum]:
        point = dict(zip(self.element, indices, strict=True))
        return {var: substitute_sum(value, point, ranges) for var, value in self.loops.items()}


def invert(access: Access, running: Collection[Var]) -> Inverse:
    """Solve the indices of `access` for the loops `running`, as far as they determine them."""
    loops = [var for var in access.site.loop_vars if var in running]
    domain = Domain.of(loops, access.indices, (), access.site.loop_ranges).canonical()
    element = tuple(Var(f"index{axis}") for axis in range(len(access.indices)))
    solved: dict[Var, Sum] = {}
    while True:
        before = len(solved)
        for value, index in zip(domain.values, element, strict=True):
            unknown = set(domain.loops).difference(solved)
            moving, known = _unknown_terms(value, unknown)
            if moving.terms and not value.reads_memory:
                rest = Sum.of(index) - substitute_sum(known, solved, domain.ranges)
                solved |= _digits(rest, moving, domain)
        if len(solved) == before:
            break
    values = {v: substitute_sum(old, solved, domain.ranges) for v, old in domain.originals.items()}
    determined = {
        v: value for v, value in values.items() if value.variables.isdisjoint(domain.loops)
    }
    return Inverse(element, determined)


def _unknown_terms(value: Sum, unknown: set[Var]) -> tuple[Sum, Sum]:
    return value.partition(lambda atom: atom_variables(atom) & unknown)


def _digits(total: Sum, moving: Sum, domain: Domain) -> dict[Var, Sum]:
    """The loops in `moving == total`, if each step is longer than the reach of all smaller ones."""
    steps: list[tuple[Var, int]] = []
    reach = Sum()
    for loop, step in sorted(moving.terms.items(), key=lambda term: abs(term[1])):
        if not isinstance(loop, Var) or not domain.ranges.proves(abs(step) - 1 - reach):
            return {}
        last = domain.extent(loop) - 1
        if not last.variables.isdisjoint(domain.loops) and step < 0:
            return {}
        reach += last * abs(step)
        total -= last * min(step, 0)  # A falling loop is counted from its end.
        steps.append((loop, step))
    digits: dict[Var, Sum] = {}
    for loop, step in reversed(steps):
        digit = floordiv(total, abs(step), domain.ranges)
        digits[loop] = digit if step > 0 else domain.extent(loop) - 1 - digit
        total = floormod(total, abs(step), domain.ranges)
    return digits
