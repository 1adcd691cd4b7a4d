"""Proving that some iterations of a loop change nothing, by evaluating its body symbolically.

The proof is an induction over the stores of one iteration. Suppose that those to carried buffers,
and the updates of private ones, all store what their element already holds. A load of a carried
buffer then has one value throughout, and a load of a private one has that of the other stores that
reach it. What remains is to check each supposed store with those values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site, common_loops
from looptir.ir.analysis.coverage import covers
from looptir.ir.analysis.empty import with_or_without_terms
from looptir.ir.analysis.independence import is_private
from looptir.ir.analysis.region import invert
from looptir.ir.arith import negated, to_expr
from looptir.ir.dtype import BOOL
from looptir.ir.expr import FALSE, TRUE, Buffer, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, If, Let, Stmt, Store, statements
from looptir.schedule.analysis.identities import UNKNOWN, Value, either, folded, same
from looptir.schedule.analysis.masks import Cut, Masks
from looptir.schedule.analysis.nest_index import accesses_to


@dataclass(frozen=True, eq=False)
class Place:
    """A statement under the loop."""

    stmt: Stmt
    site: Site
    position: int  # in the text
    guards: tuple[tuple[Expr, Place], ...]  # those that read memory, each with where it is tested


class Body:
    """What the proofs about one loop share."""

    def __init__(self, func: PrimFunc, loop: For, outside: Site, uniform: Sequence[Var]) -> None:
        """No proof will rest on the value of a variable in `uniform`."""
        self.func, self.loop, self.site = func, loop, outside.inside(loop)
        self.places: list[Place] = []
        self._collect(loop.body, self.site, ())
        self.lets = {p.stmt.var: p for p in self.places if isinstance(p.stmt, Let)}
        self.inner = {p.stmt.var for p in self.places if isinstance(p.stmt, For | Let)}
        # What an earlier nest has left is as steady as a parameter.
        nest = next((x for x in statements(func.body.body) if loop.var in _loop_vars(x)), func.body)
        self.written = set(visit.buffers_written(nest))
        self.masks = Masks(loop.var, {*self.inner, *uniform}, self.written)
        self.writes = {
            p: with_or_without_terms(Access(p.stmt.buffer, p.stmt.indices, True, p.stmt, p.site))
            for p in self.places
            if isinstance(p.stmt, Store)
        }
        self._private: dict[Buffer, bool] = {}

    def _collect(self, stmt: Stmt, site: Site, guards: tuple[tuple[Expr, Place], ...]) -> None:
        self.places.append(place := Place(stmt, site, len(self.places), guards))
        for child in visit.children(stmt):
            own: Expr = stmt.predicate if isinstance(stmt, Block) else TRUE
            if isinstance(stmt, If):
                own = stmt.condition if child is stmt.then else negated(stmt.condition)
            more = () if _is_index(site.resolve(own)) else ((own, place),)
            self._collect(child, site.inside(stmt, child), guards + more)

    def is_private(self, buffer: Buffer) -> bool:
        if buffer not in self._private:
            found = accesses_to(self.func, [buffer])
            self._private[buffer] = is_private(self.func, found, self.loop.var)
        return self._private[buffer]

    def conditions(self, write: Access) -> list[Expr]:
        """Without any one of these, the store does not run."""
        loops = write.site.loops[len(self.site.loops) :]
        extents = (write.site.loop_ranges.extents[loop.var] for loop in loops)
        ranges = write.site.loop_ranges
        running = (make.less(0, to_expr(e, ranges)) for e in extents if e.terms)
        return [*write.site.conditions[len(self.site.conditions) :], *running]

    def likely_cuts(self) -> Iterator[Cut]:
        """Where a store does not run, or a condition in an expression is settled."""
        for write in (write for write in self.writes.values() if not write.site.in_init):
            for condition in self.conditions(write):
                yield from self.masks.cuts(condition, write.site.loop_ranges)
        for place in self.places:
            values = (place.stmt.value,) if isinstance(place.stmt, Store | Let) else ()
            for test in (test for value in values for test in _tests(value)):
                for side in (test := place.site.resolve(test), negated(test)):
                    yield from self.masks.cuts(side, place.site.loop_ranges)

    def first_change(self, cut: Cut) -> Place | None:
        """A store that may have an effect in the iterations of `cut`; None if there is none."""
        return _Proof(self, cut).first_change()


def _loop_vars(nest: Stmt) -> list[Var]:
    return [node.var for node in visit.walk(nest) if isinstance(node, For)]


def _is_index(expr: Expr) -> bool:
    return not any(isinstance(e, Load) or e.dtype.is_float for e in visit.walk_expr(expr))


def _tests(expr: Expr) -> Iterator[Expr]:
    if expr.dtype == BOOL:
        yield expr
    if not _is_index(expr):
        for part in visit.operands(expr):
            yield from _tests(part)


class _Proof:
    def __init__(self, body: Body, cut: Cut) -> None:
        self._body, self._cut = body, cut
        self._ranges = body.site.ranges.with_facts(cut)
        self._stores = {
            place: write
            for place, write in body.writes.items()
            if not any(self._is_false(c, write.site) for c in body.conditions(write))
        }
        self._supposed = {
            place
            for place, write in self._stores.items()
            if not body.is_private(write.buffer)
            or Load(write.buffer, write.written_indices) in visit.loads(_value_of(place))
        }
        self._assumed: set[Buffer] = set()  # private ones that keep their value only by assumption
        self._values: dict[Place, Value] = {}

    def first_change(self) -> Place | None:
        while True:
            before = len(self._supposed), len(self._assumed)
            for place in [place for place in self._stores if place in self._supposed]:
                write = self._stores[place]
                if not place.site.in_init and self._is_skipped(place):
                    continue
                new = self._stored(place)
                old = self._evaluate(Load(write.buffer, write.written_indices), place, write.site)
                is_kept = same(old.expr, new.expr, write.site.loop_ranges)
                if not self._body.is_private(write.buffer):
                    if not is_kept:
                        return place
                elif not is_kept:
                    self._supposed.remove(place)
                    self._values.clear()
                elif new.assumed and write.buffer not in self._assumed:
                    self._assumed.add(write.buffer)
                    self._values.clear()
            if before == (len(self._supposed), len(self._assumed)):
                return None

    def _is_false(self, condition: Expr, site: Site) -> bool:
        cuts = self._body.masks.cuts(condition, site.loop_ranges)
        return any(all(f in self._cut or self._ranges.proves(f) for f in cut) for cut in cuts)

    def _is_skipped(self, place: Place) -> bool:
        return any(self._evaluate(test, at, at.site).expr == FALSE for test, at in place.guards)

    def _stored(self, place: Place) -> Value:
        if place not in self._values:
            self._values[place] = UNKNOWN  # for a value that depends on itself
            site = self._stores[place].site if place in self._stores else place.site
            self._values[place] = self._evaluate(_value_of(place), place, site)
        return self._values[place]

    def _evaluate(self, expr: Expr, place: Place, site: Site) -> Value:
        """In terms of loop variables, and of what memory holds as the iteration starts."""
        if isinstance(expr, Const):
            return Value(expr)
        resolved = site.resolve(expr)
        if expr.dtype == BOOL:
            for answer, opposite in ((FALSE, resolved), (TRUE, negated(resolved))):
                if self._is_false(opposite, site):
                    return Value(answer)
        if not expr.dtype.is_float and _is_index(resolved):
            return Value(resolved)
        if isinstance(expr, Var):
            if expr in self._body.lets:
                return self._stored(self._body.lets[expr])
            return UNKNOWN if self._reads_what_changes(resolved) else Value(resolved)
        if isinstance(expr, Load) and self._is_temporary(expr.buffer):
            value = self._loaded(Access(expr.buffer, expr.indices, False, place.stmt, site), place)
            return Value(value.expr, value.assumed or expr.buffer in self._assumed)
        if isinstance(expr, Select):
            test = self._evaluate(expr.condition, place, site)
            if isinstance(test.expr, Const):
                return self._evaluate(expr.if_true if test.number else expr.if_false, place, site)
            if_true = self._evaluate(expr.if_true, place, site.given(expr.condition))
            if_false = self._evaluate(expr.if_false, place, site.given(negated(expr.condition)))
            return folded(expr, [test, if_true, if_false], site.loop_ranges)
        parts = [self._evaluate(part, place, site) for part in visit.operands(expr)]
        return folded(expr, parts, site.loop_ranges)

    def _reads_what_changes(self, expr: Expr) -> bool:
        is_named = not visit.variables(expr).isdisjoint(self._body.lets)
        return is_named or any(load.buffer in self._body.written for load in visit.loads(expr))

    def _is_temporary(self, buffer: Buffer) -> bool:
        is_written = any(write.buffer is buffer for write in self._body.writes.values())
        return is_written and self._body.is_private(buffer)

    def _loaded(self, read: Access, place: Place) -> Value:
        if any(index.reads_memory for index in read.indices):
            return UNKNOWN
        values = []
        for source, depth in self._sources(read, place):
            write, value = self._stores[source], self._stored(source)
            if value.expr is None:
                return UNKNOWN
            running = write.site.loop_vars[depth:]
            if needed := visit.variables(value.expr).intersection(running):
                ranges = read.site.loop_ranges
                solved = invert(write, running).at(read.indices, ranges)
                if not needed <= solved.keys():
                    return UNKNOWN
                exprs = {var: to_expr(solved[var], ranges) for var in needed}
                value = Value(visit.substitute_expr(value.expr, exprs), value.assumed)
            values.append(value)
        return either(values, read.site.loop_ranges)

    def _sources(self, read: Access, place: Place) -> list[tuple[Place, int]]:
        """The stores that a load may get, each with how many loops are in the load's iteration."""
        others = {
            source: write
            for source, write in self._stores.items()
            if write.buffer is read.buffer and source not in self._supposed
        }
        for last, write in reversed(others.items()):
            depth = len(common_loops([write, read]))
            if last.position < place.position and covers(write, read, depth):
                # Another store comes between the two in the text, or shares a loop with one.
                return [
                    (source, depth)
                    for source, other in others.items()
                    if last.position <= source.position < place.position
                    or any(len(common_loops([other, end])) > depth for end in (write, read))
                ]
        return [(source, len(self._body.site.loops)) for source in others]


def _value_of(place: Place) -> Expr:
    assert isinstance(place.stmt, Store | Let)
    return place.stmt.value
