"""Building new loops around a block, and the blocks and loops that are copies."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from looptir.ir import make
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.empty import needed_guards
from looptir.ir.analysis.region import Box, Image, Span
from looptir.ir.arith import Ranges, Sum, as_facts, fact_to_expr, simplify, substitute_sum, to_expr
from looptir.ir.arith.conditions import tighten
from looptir.ir.arith.normal import Apply, depends_on_data
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.stmt import (
    DISTRIBUTE,
    THREAD_AXES,
    TURNS,
    VIRTUAL_AXES,
    Axis,
    AxisKind,
    Block,
    For,
    Stmt,
    Store,
    annotation,
)
from looptir.ir.visit import substitute_expr, variables


def sharing_loops(buffer: Buffer, loops: Iterable[For]) -> set[Var]:
    """The thread loops whose iterations see one and the same copy of the buffer."""
    axes: tuple[str, ...] = ("threadIdx.x",) if buffer.scope == "warp" else ()
    if buffer.is_shared:
        axes = (*THREAD_AXES, *VIRTUAL_AXES)
    return {loop.var for loop in loops if loop.thread in axes and not annotation(loop, TURNS)}


def outer_guards(found: Sequence[Access], running: Collection[Var]) -> list[Sum]:
    """The facts that hold at all of the accesses and mention none of the loops `running`."""
    return [
        guard
        for guard in found[0].site.guards[0]
        if guard.variables.isdisjoint(running)
        and not guard.reads_memory
        and all(guard in access.site.guards[0] for access in found)
    ]


def trimmed(span: Span, limit: Span, ranges: Ranges) -> Span:
    """`span` without the ends that stick out of `limit` by a fixed amount."""
    start, end = span.start, span.start + span.extent
    if ((limit.start - start).constant or 0) > 0:
        start = limit.start
    shorter = limit.start + limit.extent - start
    if shorter.variables <= ranges.sizes and ranges.proves(end - start - shorter):
        end = start + shorter
    # If they do not meet at all, a guard will say so.
    return Span(start, end - start) if ranges.interval(end - start)[1] > 0 else span


@dataclass(frozen=True, slots=True)
class TileNest:
    """New loops at `site`, the point that each iteration stands for, and which of them run."""

    site: Site
    loops: tuple[tuple[Var, Sum], ...]  # with their extents
    point: tuple[Sum, ...]
    guards: tuple[Sum, ...] = ()
    others: tuple[Expr, ...] = ()

    @staticmethod
    def of_box(site: Site, box: Box, keep_unit_loops: bool, kept: Collection[int] = ()) -> TileNest:
        loops: list[tuple[Var, Sum]] = []
        point = []
        for axis, span in enumerate(box):
            if span.extent == 1 and not keep_unit_loops and axis not in kept:
                point.append(span.start)
                continue
            var = Var(f"ax{len(loops)}", to_expr(span.extent, site.loop_ranges).dtype)
            loops.append((var, span.extent))
            point.append(span.start + var)
        return TileNest(site, tuple(loops), tuple(point))

    @staticmethod
    def of_image(site: Site, image: Image, keep_unit_loops: bool) -> TileNest:
        return TileNest.of_box(site, image.box, keep_unit_loops).within_image(image)

    @staticmethod
    def mirroring(site: Site, point: Sequence[Sum], source: Site) -> TileNest | None:
        """Copies of the loops from `site` to `source`: exact, whatever shape the points form."""
        guards, others = source.guards
        if depends_on_data(*others) or any(value.reads_memory for value in (*point, *guards)):
            return None
        ranges = source.loop_ranges
        needed = variables(*others).union(*(value.variables for value in point))
        inner = source.loop_vars[len(site.loops) :]
        for var in reversed(inner):
            # A loop that only has to run once can stay at its first iteration.
            slopes = [guard.coefficient(var) for guard in guards]
            if var in needed or not all(s is not None and ranges.proves(-s) for s in slopes):
                needed.add(var)
            needed |= ranges.extents[var].variables
        copies: dict[Var, Sum] = {}
        loops: list[tuple[Var, Sum]] = []
        for var in inner:
            extent = substitute_sum(ranges.extents[var], copies, ranges)
            if extent.reads_memory:
                return None
            if var in needed and extent != 1:
                loops.append((Var(f"ax{len(loops)}", var.dtype), extent))
                ranges = ranges.with_loops(dict(loops[-1:]))
                copies[var] = Sum.of(loops[-1][0])
            else:
                copies[var] = Sum()
                guards = [*guards, *needed_guards([ranges.extents[var] - 1], source)]
        exprs = {var: to_expr(copy, ranges) for var, copy in copies.items()}
        return TileNest(
            site,
            tuple(loops),
            tuple(substitute_sum(value, copies, ranges) for value in point),
            tuple(substitute_sum(guard, copies, ranges) for guard in guards),
            tuple(substitute_expr(other, exprs) for other in others),
        )

    @property
    def ranges(self) -> Ranges:
        return self.site.ranges.with_loops(dict(self.loops))

    def given(self, guards: Iterable[Sum]) -> TileNest:
        return replace(self, guards=(*self.guards, *guards))

    def within(self, box: Box) -> TileNest:
        offsets = [value - span.start for value, span in zip(self.point, box, strict=True)]
        ends = [span.extent - 1 - offset for span, offset in zip(box, offsets, strict=True)]
        return self.given(itertools.chain.from_iterable(zip(offsets, ends, strict=True)))

    def within_image(self, image: Image) -> TileNest:
        ranges = self.ranges
        starts = (span.start for span in image.box)
        offsets = {v: p - s for v, p, s in zip(image.offsets, self.point, starts, strict=True)}
        exprs = {var: to_expr(offset, ranges) for var, offset in offsets.items()}
        guards = (substitute_sum(guard, offsets, ranges) for guard in image.guards)
        others = (substitute_expr(other, exprs) for other in image.others)
        return replace(self.within(image.box).given(guards), others=(*self.others, *others))

    def ties(self, places: Sequence[int]) -> bool:
        """Whether a guard relates these coordinates of the point to the others."""
        kept = self._loops_of(places)
        used = [*(guard.variables for guard in self.guards), *map(variables, self.others)]
        return any(each & kept and each & (dict(self.loops).keys() - kept) for each in used)

    def _loops_of(self, places: Sequence[int]) -> set[Var]:
        return {
            var
            for place in places
            for var in self.point[place].variables
            if var in dict(self.loops)
        }

    def projected(self, places: Sequence[int]) -> TileNest:
        """A box's tile, for some coordinates only. It forgets the guards that need the others."""
        extents, kept = dict(self.loops), self._loops_of(places)
        order = [var for place in places for var in kept & self.point[place].variables]
        fresh = {var: Var(f"ax{n}", var.dtype) for n, var in enumerate(order)}
        sums, ranges = {var: Sum.of(new) for var, new in fresh.items()}, self.ranges
        ranges = ranges.with_loops({new: extents[var] for var, new in fresh.items()})
        dropped = extents.keys() - kept
        return TileNest(
            self.site,
            tuple((new, extents[var]) for var, new in fresh.items()),
            tuple(substitute_sum(self.point[place], sums, ranges) for place in places),
            tuple(
                substitute_sum(x, sums, ranges) for x in self.guards if not x.variables & dropped
            ),
            tuple(substitute_expr(x, fresh) for x in self.others if not variables(x) & dropped),
        )

    def predicate(self) -> Expr:
        """The conditions that nothing else implies, those on outer loops alone first."""
        ranges = self.ranges
        facts, others = as_facts(self.others, ranges)
        tight = (tighten(g, ranges) for g in (*self._order_guards(), *self.guards, *facts))
        guards = [guard for guard in dict.fromkeys(tight) if not ranges.proves(guard)]
        own = {var for var, _ in self.loops}
        outer = _irredundant([g for g in guards if g.variables.isdisjoint(own)], ranges)
        inner = [guard for guard in guards if not guard.variables.isdisjoint(own)]
        kept = outer + _irredundant(inner, ranges.with_facts(outer))
        fresh = (other for other in dict.fromkeys(others) if other not in self.site.conditions)
        return make.all_of([*(fact_to_expr(guard, ranges) for guard in kept), *fresh])

    def _order_guards(self) -> list[Sum]:
        """A tile order's coordinate has its bounds only while its position is on the grid."""
        atoms = (atom for value in self.point for atom in value.all_atoms())
        orders = (atom for atom in atoms if isinstance(atom, Apply) and atom.coordinates)
        return [order.tile_count - 1 - order.args[0] for order in orders]

    def around(self, block: Block) -> Stmt:
        """The loops around `block`, whose axes are bound to the point."""
        ranges = self.ranges
        axes = tuple(
            replace(axis, value=to_expr(value, ranges, axis.var.dtype))
            for axis, value in zip(block.axes, self.point, strict=True)
        )
        nest: Stmt = replace(block, axes=axes, predicate=self.predicate())
        for var, extent in reversed(self.loops):
            nest = For(var, to_expr(extent, ranges, var.dtype), nest)
        return nest


def _irredundant(guards: list[Sum], ranges: Ranges) -> list[Sum]:
    kept = list(guards)
    for guard in reversed(guards):
        rest = [other for other in kept if other is not guard]
        if ranges.with_facts(rest).proves(guard):
            kept = rest
    return kept


def element_axes(shape: Sequence[Expr]) -> tuple[Axis, ...]:
    """A spatial axis for each dimension. A tile gives them their values."""
    names = [Var(f"v{axis}", extent.dtype) for axis, extent in enumerate(shape)]
    return tuple(Axis(v, AxisKind.SPATIAL, e, v) for v, e in zip(names, shape, strict=True))


def copy_block(name: str, source: Buffer, target: Buffer) -> Block:
    axes = element_axes(target.shape)
    indices = tuple(axis.var for axis in axes)
    return Block(name, axes, Store(target, indices, Load(source, indices)))


def copied_loops(loops: Sequence[For], values: Mapping[Var, Expr]) -> list[For]:
    """The loops under their new variables, with the annotations that map them to threads."""
    copies = []
    for loop in loops:
        var = values[loop.var]
        assert isinstance(var, Var)
        kept = tuple(pair for pair in loop.annotations if pair[0] in (TURNS, DISTRIBUTE))
        extent = substitute_expr(loop.extent, values)
        copies.append(replace(loop, var=var, extent=extent, annotations=kept))
    return copies


def copied_axis(axis: Axis, values: Mapping[Var, Expr], ranges: Ranges) -> Axis:
    """A copy of the axis for a block in copied loops."""
    value = substitute_expr(axis.value, values)
    if any(not isinstance(values.get(var, var), Var) for var in variables(axis.value)):
        value = simplify(value, ranges)
    extent = substitute_expr(axis.extent, values)
    return Axis(Var(axis.var.name, axis.var.dtype), axis.kind, extent, value)
