"""The axes of a block that wraps a nest: everything that the nest takes from outer loops."""

from __future__ import annotations

import math
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.analysis.region import Span, span_of
from looptir.ir.analysis.verdict import Unknown
from looptir.ir.arith import Ranges, Sum, atom_variables, floordiv, normalize, to_expr
from looptir.ir.arith.normal import Div, Mod
from looptir.ir.expr import COMPARISONS, Binary, Const, Expr, Var
from looptir.ir.stmt import Axis, AxisKind, Block, Stmt
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import Refusal


@dataclass(frozen=True, slots=True)
class AxisParts:
    """An axis's value as `origin + offset`."""

    origin: Expr  # in terms of the outer block's axes
    offset: Expr | None  # in terms of the inner loops; None if none feeds the axis
    extent: Expr  # of the offset
    shifted: bool  # whether the origin is more than a multiple of one outer axis


def _inseparable(block: Block, axis: Axis) -> Refusal:
    why = f"`{axis.value}` is not the sum of a part outside the tile and a part inside it"
    instead = "split the loop first, so that the tile is a box or a run of a fused loop"
    return Refusal(block, f"axis {axis.var.name} = {why}", instead)


class TileAxes:
    """Collects the outer block's axes. `ranges` hold where that block will stand."""

    def __init__(self, ranges: Ranges, keep_units: bool) -> None:
        self.ranges = ranges
        self.axes: list[Axis] = []
        self._keep_units = keep_units
        self._values: dict[Var, Sum] = {}

    def with_axes(self, ranges: Ranges) -> Ranges:
        return ranges.with_loops({a.var: normalize(a.extent, ranges) for a in self.axes})

    def is_outer(self, condition: Expr, ranges: Ranges) -> bool:
        """Whether a condition can be tested once for the whole tile."""
        inner = self._inner_loops(ranges)
        return not visit.loads(condition) and visit.variables(condition).isdisjoint(inner)

    def _inner_loops(self, ranges: Ranges) -> set[Var]:
        return ranges.extents.keys() - self.ranges.extents.keys()

    def divide(self, block: Block, axis: Axis, ranges: Ranges, share: bool) -> AxisParts:
        """Separate the value of an axis of `block`, around which `ranges` hold."""
        loops, dtype = self._inner_loops(ranges), axis.var.dtype
        value = normalize(axis.value, ranges)
        inner, outer = value.partition(lambda atom: atom_variables(atom) & loops)
        if not inner.variables <= loops | ranges.sizes and not value.reads_memory:
            # The tile is a run of a fused loop, and no box: the axis keeps its whole range.
            digit = self._with_runs(block, axis, value, ranges)
            offset = to_expr(digit, self.with_axes(ranges), dtype)
            return AxisParts(Const(0, dtype), offset, axis.extent, shifted=True)
        span = span_of(inner, loops, ranges)
        if span is None or value.reads_memory:
            raise _inseparable(block, axis)
        inner, outer = inner - span.start, outer + span.start
        stride, count, base = self._strided(outer, span.extent)
        units = nests.unit_terms(axis.value, ranges) if self._keep_units else Sum()
        inner_units, outer_units = units.partition(lambda atom: atom in loops)

        found = self._find(count, axis.kind) if share else None
        if found is None:
            bounds = self._bounds(count, block)
            count, base = count - bounds.start, base + bounds.start * stride
            tiles = floordiv(normalize(axis.extent, ranges) + stride - 1, stride, ranges)
            fits = ranges.proves(tiles - bounds.extent)
            # One tile as long as a symbolic axis is one tile, not `(m + m - 1) // m` of them.
            extent = tiles if fits and (count.terms or not tiles.terms) else bounds.extent
            step = stride.constant or 1
            shown = Sum({var: max(c // step, 1) for var, c in outer_units.terms.items()})
            found = self._add(Var(f"{axis.var.name}_o", dtype), axis.kind, extent, count, shown)
        inside = self.with_axes(ranges)
        within = inner + inner_units
        return AxisParts(
            to_expr(stride * found + base, inside, dtype),
            to_expr(within, ranges, dtype) if within.terms else None,
            to_expr(span.extent, ranges, dtype),
            shifted=base != 0,
        )

    def _with_runs(self, block: Block, axis: Axis, value: Sum, ranges: Ranges) -> Sum:
        """`value`, with an axis for what the outer loops add to it and to each of its dividends."""
        loops = self._inner_loops(ranges)
        inner, outer = value.partition(lambda atom: atom_variables(atom) & loops)
        total = outer
        if outer.variables - ranges.sizes:
            stride, count, base = self._strided(outer, Sum())
            if not self.ranges.proves(count):
                raise _inseparable(block, axis)
            if (run := self._find(count, axis.kind)) is None:
                run = Var(f"{axis.var.name}_o", to_expr(count, self.ranges).dtype)
                self._add(run, axis.kind, self._bounds(count, block).extent, count, Sum())
            total = stride * run + base
        for atom, coefficient in inner.terms.items():
            if isinstance(atom, Div | Mod) and atom.divisor.variables <= ranges.sizes:
                atom = type(atom)(self._with_runs(block, axis, atom.source, ranges), atom.divisor)
            elif not atom_variables(atom) <= loops | ranges.sizes:
                raise _inseparable(block, axis)
            total += Sum({atom: coefficient})
        return total

    def _strided(self, outer: Sum, tile: Sum) -> tuple[Sum, Sum, Sum]:
        """`(stride, count, base)` with `outer == count * stride + base`, and no loop in `base`."""
        moving, base = outer.partition(lambda atom: atom_variables(atom) - self.ranges.sizes)
        stride = tile
        if self.ranges.interval(tile)[1] < 1 or moving.split(tile)[1] != 0:
            stride = Sum.of(math.gcd(*moving.terms.values()) or 1)
        whole, rest = base.split(stride)
        return stride, moving.split(stride)[0] + whole, rest

    def _bounds(self, value: Sum, at: Stmt | None) -> Span:
        """A span around `value` that starts at zero unless `value` can be negative."""
        span = span_of(value, self.ranges.extents, self.ranges) or self._undivided_span(value)
        if span is None or not value.variables <= self.ranges.extents.keys() | self.ranges.sizes:
            why = Unknown(f"`{to_expr(value, self.ranges)}` has no bounds for an axis to take")
            raise Refusal(at, why, "blockize a loop further out")
        return Span(Sum(), span.start + span.extent) if self.ranges.proves(span.start) else span

    def _undivided_span(self, value: Sum) -> Span | None:
        """A loose span for quotients by a symbolic size: none is larger than its dividend."""
        span = span_of(self._undivided(value), self.ranges.extents, self.ranges)
        return Span(Sum(), span.start + span.extent) if span and self.ranges.proves(value) else None

    def _undivided(self, value: Sum) -> Sum:
        """An upper bound, with no such quotient, nor any quotient of one."""
        most = value
        for atom, coefficient in value.terms.items():
            if isinstance(atom, Div) and coefficient > 0 and self.ranges.proves(atom.source):
                dividend = self._undivided(atom.source)
                if atom.divisor.terms or dividend != atom.source:
                    most += (dividend - atom) * coefficient
        return most

    def _find(self, value: Sum, kind: AxisKind) -> Var | None:
        same = (a.var for a in self.axes if a.kind is kind and self._values[a.var] == value)
        return next(same, None)

    def _add(self, var: Var, kind: AxisKind, extent: Sum, value: Sum, units: Sum) -> Var:
        self._values[var] = value
        exprs = (to_expr(part, self.ranges, var.dtype) for part in (extent, value + units))
        self.axes.append(Axis(var, kind, *exprs))
        return var

    def condition(self, conjunct: Expr, ranges: Ranges) -> Expr:
        """A comparison with the outer loops put in terms of the axes, as far as they can be."""
        if not isinstance(conjunct, Binary) or conjunct.op not in COMPARISONS:
            return conjunct
        if not conjunct.a.dtype.is_integer or visit.loads(conjunct):
            return conjunct
        a, b = (self._through_axes(side, ranges) for side in (conjunct.a, conjunct.b))
        return make.binary(conjunct.op, a, b)

    def _through_axes(self, expr: Expr, ranges: Ranges) -> Expr:
        value = normalize(expr, ranges)
        for var, given in self._values.items():
            if not given.terms:
                continue
            lead, step = next(iter(given.terms.items()))
            times = value.terms.get(lead, 0) // step
            if times and all(value.terms.get(a) == c * times for a, c in given.terms.items()):
                value += (Sum.of(var) - given) * times
        return to_expr(value, self.with_axes(ranges), expr.dtype)

    def closed(self, stmt: Stmt) -> Stmt:
        """`stmt`, with an axis in the place of each outer loop that it still mentions."""
        mentioned = visit.variables_in(stmt)
        values: dict[Var, Expr] = {}
        for loop in (var for var in self.ranges.extents if var in mentioned):
            value = Sum.of(loop)
            known = next((var for var, given in self._values.items() if given == value), None)
            var = known or Var(f"v_{loop.name}", loop.dtype)
            if known is None:
                extent = self.ranges.extents[loop]
                if not extent.variables.isdisjoint(self.ranges.extents):  # An axis's is fixed.
                    extent = self._bounds(value, None).extent
                self._add(var, AxisKind.OPAQUE, extent, value, Sum())
            values[loop] = var
        return visit.substitute(stmt, values)
