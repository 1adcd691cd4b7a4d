"""What two accesses must agree on when data chooses their element.

The algebra knows nothing of a load. Here each load that keeps its value through the nest gets a
variable, and what is known of the data adds equations between those. As with sizes, arithmetic on
such an index is taken not to wrap. No bounds check rests on any of this.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, common_loops
from looptir.ir.arith import Agreement, Ranges, Sum, assume, normalize, to_expr
from looptir.ir.arith.normal import Mod
from looptir.ir.atomics import fetched_from
from looptir.ir.expr import Binary, Buffer, Call, Expr, Load, Var
from looptir.ir.stmt import Block, For, Let, Store

Equation = tuple[Sum, Sum]


def forced_by_data(
    a: Access, b: Access, same: Collection[Var], constant: Collection[Buffer]
) -> frozenset[Var]:
    """The loops that must be in one iteration if both touch one element, `same` among them."""
    forced = _forced(_Names(a, b, constant), a, b, same)
    loops = common_loops([a, b])
    moving = next((loop for loop in loops if loop.var not in forced), None)
    if moving is None or moving is loops[0]:
        return forced
    names = _Names(a, b, constant)
    return _forced(names, a, b, forced) if names.narrow_to(moving, loops[0], a, b) else forced


def _forced(names: _Names, a: Access, b: Access, same: Collection[Var]) -> frozenset[Var]:
    left, right = names.side(a), names.side(b)
    if not names.loads:
        return frozenset(same)
    equations = dict.fromkeys(zip(left.indices, right.indices, strict=True))
    equal = set(same)
    while True:
        ours, theirs = zip(*equations, strict=True)
        known = Agreement(ours, theirs, (left.ranges, right.ranges), equal, names.loads)
        before = len(equations), len(equal)
        equal.update(filter(known.forces, a.site.loop_vars))
        for var, load in names.loads.items():
            if all(map(known.equal, left.places[var], right.places[var])):
                if load.buffer not in names.counters:
                    equal.add(var)
                elif known.equal(Sum.of(var), Sum.of(var)):
                    equal.update(names.counters[load.buffer])
        for rule in (_by_elements, _by_guards, _by_order):
            equations |= dict.fromkeys(rule(known, left, right))
        if before == (len(equations), len(equal)):
            return frozenset(equal.difference(names.loads))


@dataclass(frozen=True)
class _Side:
    """An access, with variables in place of loads."""

    indices: list[Sum]
    ranges: Ranges
    guards: list[Equation]
    loads: dict[Var, Load]  # of both sides

    @property
    def places(self) -> dict[Var, list[Sum]]:
        """Where each variable was loaded from."""
        return {
            var: [normalize(index, self.ranges) for index in load.indices]
            for var, load in self.loads.items()
        }

    def is_natural(self, var: Var) -> bool:
        """An access that a negative value would take out of bounds does not happen."""
        negative = self.ranges.with_facts([-Sum.of(var) - 1])
        return self.ranges.proves(Sum.of(var)) or any(negative.proves(-x - 1) for x in self.indices)

    def segments(self, axis: int) -> Iterator[tuple[Var, int]]:
        """The offsets between which and the next one the index lies, each with its scale."""
        index, places = self.indices[axis], self.places
        for start, end in itertools.permutations(self.loads, 2):
            buffer, scale = self.loads[start].buffer, index.terms.get(start, 0)
            if "sorted" not in buffer.facts or self.loads[end].buffer is not buffer or scale <= 0:
                continue
            *row, place = places[start]
            is_next = places[end] == [*row, place + 1]
            low, high = Sum({start: scale}), Sum({end: scale})
            if is_next and self.ranges.proves_within(index - low, high - low):
                yield start, scale


class _Names:
    """A variable for each element that is loaded, if the nest leaves it as it is."""

    def __init__(self, a: Access, b: Access, constant: Collection[Buffer]) -> None:
        self._constant = constant
        self.loads: dict[Var, Load] = {}
        self._by_element: dict[tuple[Buffer, tuple[Sum, ...]], Var] = {}
        nest, self._changing = _nest_around(a, b), changing_between(a, b)
        self._inner = _defined_in(nest) if nest else set()
        stale = _loaded_early(a, b, self._inner)
        self.counters = {x: loops for x, loops in _counters(nest) if x not in stale} if nest else {}

    def narrow_to(self, nest: For, outermost: For, a: Access, b: Access) -> bool:
        """Both runs are in one execution of `nest`. Returns whether that steadies more loads.

        A buffer that changes around it is steady if all loads of it there are made at one time:
        in `nest`, which leaves it alone, or by one name outside.
        """
        if not self._changing:
            return False
        inner = _defined_in(nest)
        outer = {*a.site.bindings, *b.site.bindings} - inner
        times = Counter(visit.buffers_read(nest))
        for stmt in visit.walk(outermost):
            names = stmt.axes if isinstance(stmt, Block) else [stmt] * isinstance(stmt, Let)
            if any(name.var in outer for name in names):  # type: ignore[union-attr]
                times.update({load.buffer for load in visit.loads(*visit.own_exprs(stmt))})
        once = {buffer for buffer, count in times.items() if count == 1}
        once.difference_update(visit.buffers_written(nest), _loaded_early(a, b, self._inner))
        gained = once & self._changing
        self._inner, self._changing, self.counters = inner, self._changing - once, {}
        return bool(gained)

    def side(self, access: Access) -> _Side:
        site, plain = access.site, access.site.loop_ranges

        def named(expr: Expr) -> Expr:
            new = visit.with_operands(expr, [named(part) for part in visit.operands(expr)])
            if not isinstance(new, Load) or not self._is_steady(new):
                return new
            element = new.buffer, tuple(normalize(index, plain) for index in visit.operands(expr))
            var = self._by_element.setdefault(element, Var(new.buffer.name, new.dtype))
            self.loads.setdefault(var, new)
            return var

        def is_fresh(expr: Expr) -> bool:
            """What was tested before the nest may be out of date."""
            return all(self._is_constant(load.buffer) for load in visit.loads(expr))

        extents = {var: to_expr(extent, plain) for var, extent in plain.extents.items()}
        extents |= {v: named(x) for v, x in extents.items() if v in self._inner or is_fresh(x)}
        tests = [
            named(x) for x in site.conditions if visit.variables(x) & self._inner or is_fresh(x)
        ]
        indices = [named(index) for index in access.exprs]
        unsigned = (var for var in self.loads if var.dtype.kind == "uint")
        ranges = Ranges.of_sizes(plain.sizes)
        ranges = ranges.with_loops({var: Sum.of(1 << var.dtype.bits) for var in unsigned})
        for var, extent in extents.items():
            ranges = ranges.with_loops({var: normalize(extent, ranges)})
        guards = [
            (normalize(x.a, ranges), normalize(x.b, ranges))
            for x in tests
            if isinstance(x, Binary) and x.op == "==" and x.a.dtype.is_integer
        ]
        sums = [normalize(index, ranges) for index in indices]
        return _Side(sums, assume(ranges, tests), guards, self.loads)

    def _is_constant(self, buffer: Buffer) -> bool:
        return bool(buffer.facts) or buffer in self._constant

    def _is_steady(self, load: Load) -> bool:
        buffer = load.buffer
        is_kept = self._changing is not None and buffer not in self._changing
        is_known = is_kept or self._is_constant(buffer) or buffer in self.counters
        floats = (var.dtype.is_float for var in visit.variables(load))
        return (
            load.dtype.is_integer
            and is_known
            and not visit.loads(*load.indices)
            and not any(floats)
        )


def changing_between(a: Access, b: Access) -> set[Buffer] | None:
    """The buffers whose loads may give the two accesses different values. None if any may."""
    if (nest := _nest_around(a, b)) is None:
        return None
    return _loaded_early(a, b, _defined_in(nest)).union(visit.buffers_written(nest))


def _nest_around(a: Access, b: Access) -> For | None:
    for nest in common_loops([a, b])[:1]:
        if all(any(stmt is access.stmt for stmt in visit.walk(nest)) for access in (a, b)):
            return nest
    return None


def _defined_in(nest: For) -> set[Var]:
    axes = (axis.var for x in visit.walk(nest) if isinstance(x, Block) for axis in x.axes)
    return {x.var for x in visit.walk(nest) if isinstance(x, For | Let)}.union(axes)


def _loaded_early(a: Access, b: Access, inner: Collection[Var]) -> set[Buffer]:
    bindings = (*a.site.bindings.items(), *b.site.bindings.items())
    return {x.buffer for x in visit.loads(*(value for var, value in bindings if var not in inner))}


def _counters(nest: For) -> Iterator[tuple[Buffer, list[Var]]]:
    """The buffers that only hand out numbers, which never repeat, and the loops around that."""
    for stmt in visit.walk(nest):
        match fetched_from(stmt):
            case Store(buffer, _, Call("atomic_add", (_, step))) if make.constant_of(step):
                reads = sum(load.buffer is buffer for load in visit.mentions_in(nest))
                writes = (
                    x for x in visit.walk(nest) if isinstance(x, Store) and x.buffer is buffer
                )
                if reads == 2 and len(list(writes)) == 1 and buffer.dtype.bits >= 32:
                    path = visit.path_to(nest, lambda node, wanted=stmt: node is wanted)  # type: ignore[misc]
                    yield buffer, [node.var for node in path if isinstance(node, For)]


def _by_elements(known: Agreement, left: _Side, right: _Side) -> Iterator[Equation]:
    """Equal values of a distinct buffer come from one element."""
    ours, theirs = left.places, right.places
    for (v, first), (w, second) in itertools.product(left.loads.items(), repeat=2):
        facts = first.buffer.facts if first.buffer is second.buffer else ()
        pairs = list(zip(ours[v], theirs[w], strict=False))
        in_one_row = "distinct_rows" in facts and all(known.equal(*pair) for pair in pairs[:-1])
        is_unique = ("distinct" in facts or in_one_row) and known.equal(Sum.of(v), Sum.of(w))
        if is_unique and left.is_natural(v):
            yield from pairs


def _by_guards(known: Agreement, left: _Side, right: _Side) -> Iterator[Equation]:
    """Under `x == y` on both sides, they agree on one if they do on the other."""
    for guard in (guard for guard in left.guards if guard in right.guards):
        for x, y in (guard, guard[::-1]):
            atom = x.atom
            is_digit = isinstance(atom, Mod) and not atom.divisor.terms
            if known.equal(x, x) or (is_digit and known.equal(atom.source, atom.source)):  # type: ignore[union-attr]
                yield y, y


def _by_order(known: Agreement, left: _Side, right: _Side) -> Iterator[Equation]:
    """Offsets that never fall cut a dimension into segments that do not overlap."""
    for axis in range(len(left.indices)):
        for (v, scale), (w, other) in itertools.product(left.segments(axis), right.segments(axis)):
            pairs = list(zip(left.places[v], right.places[w], strict=False))
            is_alike = left.loads[v].buffer is right.loads[w].buffer and scale == other
            if is_alike and all(known.equal(*pair) for pair in pairs[:-1]):
                yield pairs[-1]
