"""Checking the indices that only a call can tell: those from data, scalars or unrelated sizes.

A failed check leaves its number and the index in the error word, for the caller to raise. The
statement then yields zero; or it is skipped, if it updates its element or that is outside.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from looptir.intrin.staging import is_producer_load
from looptir.ir import make
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.arith import (
    Ranges,
    Sum,
    as_facts,
    atom_variables,
    fact_to_expr,
    negated,
    substitute_sum,
    to_expr,
)
from looptir.ir.arith.conditions import tighten
from looptir.ir.arith.normal import Div, Mod, depends_on_data
from looptir.ir.dtype import INT64
from looptir.ir.expr import TRUE, Const, Expr, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    NOTHING,
    Assert,
    For,
    If,
    Let,
    LoopKind,
    Print,
    Stmt,
    Store,
    TileOp,
    while_condition,
    while_loop,
)
from looptir.ir.visit import (
    buffers_read,
    exprs_in,
    loads,
    map_children,
    mentions_in,
    own_exprs,
    substitute,
    substitute_expr,
    variables,
    walk,
    with_own_exprs,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import when

_MOST_SPELLED = 256  # checks of one index in a tile: as many as TMA has rows in a box


def doubtful_buffers(func: PrimFunc) -> frozenset[str]:
    """The names of the buffers that an access might leave, given some call's values."""
    site = Site.of(func).given(*func.assumptions)
    values = site.loop_ranges.sizes.union(p for p in func.params if isinstance(p, Var))
    if not values and not _is_steered_by_data(func.body):
        return frozenset()

    def is_doubtful(access: Access) -> bool:
        extents = (access.site.resolve(loop.extent) for loop in access.site.loops)
        exprs = (*access.exprs, *access.site.conditions, *extents, *access.buffer.shape)
        varies = depends_on_data(*exprs) or not values.isdisjoint(variables(*exprs))
        return varies and not _is_inside(access)

    return frozenset(a.buffer.name for a in accesses(func.body, site) if is_doubtful(a))


def _is_inside(access: Access) -> bool:
    limits = map(access.site.normalize, access.buffer.shape)
    return all(map(partial(_is_within, access.site), access.indices, limits))


def _is_within(site: Site, index: Sum, extent: Sum) -> bool:
    """The algebra takes `x % n` to be below `n`, so where `n` is zero nothing may get here."""
    divisors = (x.divisor for x in index.all_atoms() if isinstance(x, Div | Mod))
    running = (*site.ranges.facts, *(each - 1 for each in site.ranges.extents.values()))
    for size in {var for divisor in divisors for var in divisor.variables}:
        if_zero = (substitute_sum(fact, {size: Sum()}, site.loop_ranges) for fact in running)
        if not site.ranges.proves(Sum.of(size) - 1) and not any(
            site.loop_ranges.interval(fact)[1] < 0 for fact in if_zero
        ):
            return False
    counts = (each.atom for each in site.ranges.extents.values())  # A loop over tiles has one.
    known = site.ranges.with_facts(x.source - x.divisor for x in counts if isinstance(x, Div))
    while not site.ranges.proves_within(index, extent) and not known.proves_within(index, extent):
        if not isinstance(quotient := index.atom, Div):
            return False
        index, extent = quotient.source, extent * quotient.divisor  # as a fused loop counts
    return True


def _is_steered_by_data(body: Stmt) -> bool:
    exprs = [index for access in mentions_in(body) for index in access.indices]
    for node in walk(body):
        exprs += node.indices if isinstance(node, Store) else own_exprs(node)
    return bool(loads(*exprs, *(x.condition for x in exprs_in(body) if isinstance(x, Select))))


def check_tile_bounds(kernel: KernelIR) -> KernelIR:
    """An instruction takes a whole tile, so the tile's corners are checked."""

    def visit(stmt: Stmt, site: Site) -> Stmt:
        if not isinstance(stmt, TileOp):
            return map_children(stmt, lambda child: visit(child, _inside(site, stmt, child)))
        # A producer's load loses the guards around it, so its check repeats them.
        given = 0 if is_producer_load(stmt) else len(site.conditions)
        safe = _Checks(kernel, site, given).of(accesses(stmt, site))
        if safe is None:
            why = f"the bounds of {stmt.intrinsic}'s tile depend on the call, and cannot be checked"
            raise kernel.error(stmt, why, "tensorize only loops that sweep a box of each buffer")
        return stmt if safe == TRUE else If(safe, stmt)

    return kernel.with_body(visit(kernel.body, kernel.site)) if kernel.needs.doubtful else kernel


def check_bounds(kernel: KernelIR) -> KernelIR:
    """Instructions are passed over, as `check_tile_bounds` has covered their operands."""

    def visit(stmt: Stmt, site: Site) -> Stmt:
        checks = _Checks(kernel, site, len(site.conditions))
        new = map_children(stmt, lambda child: visit(child, _inside(site, stmt, child)))
        match stmt:
            case For(_, Const(), Store(), LoopKind.VECTORIZED) if not kernel.limits:
                # The CPU's vector code has no branches, so the test goes around it.
                whole = checks.of(accesses(stmt, site))
                return new if whole is None else when(whole, stmt, _serial(new))
        if not isinstance(new, Store | If | For | Let | Assert | Print):
            return new
        condition = while_condition(new)
        hollow = If(condition, NOTHING) if condition else map_children(stmt, lambda _: NOTHING)
        found = accesses(hollow, site)
        safe = checks.of(found)
        if safe is None or safe == TRUE:
            return new
        if isinstance(new, If | Assert):
            return replace(new, condition=make.binary("and", safe, new.condition))
        if isinstance(new, Print):
            return If(safe, new)
        if isinstance(new, For) and condition:
            return while_loop(make.binary("and", safe, condition), new.body)
        *indices, value = own_exprs(new)
        if isinstance(new, Store):
            in_target = checks.of(accesses(replace(new, value=Const(0)), site))
            if in_target != TRUE or new.buffer in buffers_read(new):
                return If(safe, new)
        return with_own_exprs(new, [*indices, make.or_zero(safe, value)])

    return kernel.with_body(visit(kernel.body, kernel.site)) if kernel.needs.doubtful else kernel


def _serial(loop: Stmt) -> For:
    assert isinstance(loop, For)
    var = Var(loop.var.name, loop.var.dtype)
    return For(var, loop.extent, substitute(loop.body, {loop.var: var}))


def _inside(site: Site, parent: Stmt, child: Stmt) -> Site:
    """A name stays a name: memory may have changed since it was bound."""
    return site if isinstance(parent, Let) else site.inside(parent, child)


@dataclass(frozen=True)
class _Checks:
    """Conditions to evaluate at `site`, for accesses there or further in."""

    kernel: KernelIR
    site: Site
    given: int  # how many of the site's conditions need no repeating

    def of(self, found: Iterable[Access]) -> Expr | None:
        """In the order of evaluation, so that an index is read only once it is safe to.

        None if the loops inside `site` take some index to too many scattered values.
        """
        conditions = []
        for access in found:
            if access.buffer.name in self.kernel.needs.doubtful and not access.buffer.is_fragment:
                conditions += [self._axis(access, axis) for axis in range(len(access.indices))]
        known = [condition for condition in conditions if condition is not None]
        return make.all_of(dict.fromkeys(known)) if len(known) == len(conditions) else None

    def _is_tested(self, site: Site, fact: Sum) -> bool:
        """Whether a condition around the access says so, of data that the kernel cannot change."""
        ranges = site.loop_ranges
        if not fact.reads_memory or not self.kernel.leaves_alone(to_expr(fact, ranges)):
            return False
        return tighten(fact, ranges) in site.guards[0]

    def _axis(self, access: Access, axis: int) -> Expr | None:
        site, index, buffer = access.site, access.indices[axis], access.buffer
        extent, ranges = site.normalize(buffer.shape[axis]), site.loop_ranges
        if _is_within(site.given(*self.kernel.func.assumptions), index, extent):
            return TRUE
        is_natural = ranges.proves(index) or self._is_tested(site, index)
        if is_natural and self._is_tested(site, extent - 1 - index):
            return TRUE
        loops, conditions = site.loop_vars[len(self.site.loops) :], site.conditions[self.given :]
        subject = f"the scratch buffer {buffer.name}"  # Lowering has reshaped it.
        if buffer in self.kernel.func.params:
            subject = f"axis {axis} of {buffer.name}, whose extent is {buffer.shape[axis]}"
        limit, needs = to_expr(extent, ranges, INT64), self.kernel.needs

        def check(ends: Sequence[Expr], guards: Sequence[Expr]) -> Expr:
            inside = make.all_of(needs.check(end, limit, subject) for end in ends)
            return reduce(lambda b, a: make.binary("or", negated(a), b), guards[::-1], inside)

        if swept := _sweep(index, conditions, loops, ranges):
            return check(*swept)
        return _for_each(check([to_expr(index, ranges, INT64)], conditions), loops, ranges)


def _for_each(condition: Expr, loops: Sequence[Var], ranges: Ranges) -> Expr | None:
    """Spelled out for every iteration, if there are few."""
    used = [loop for loop in loops if loop in variables(condition)]
    counts = [ranges.extents[loop].constant or _MOST_SPELLED + 1 for loop in used]
    if math.prod(counts) > _MOST_SPELLED:
        return None
    parts = [
        substitute_expr(condition, dict(zip(used, map(Const, point), strict=True)))
        for point in itertools.product(*map(range, counts))
    ]
    while len(parts) > 1:  # In a tree, since a chain would be too deep to recurse through.
        parts = [make.all_of(parts[n : n + 2]) for n in range(0, len(parts), 2)]
    return parts[0]


def _sweep(
    index: Sum, conditions: Sequence[Expr], loops: Sequence[Var], ranges: Ranges
) -> tuple[list[Expr], list[Expr]] | None:
    """The lowest and highest index while `loops` run, and the conditions for there being any."""

    def ends(value: Sum) -> tuple[Sum, Sum] | None:
        moving, fixed = value.partition(lambda atom: atom_variables(atom).intersection(loops))
        low, high = ranges.interval(moving)
        apart = len(moving.variables) == len(moving.terms)  # Otherwise the bounds are not reached.
        if moving.reads_memory or not (apart and isinstance(low, int) and isinstance(high, int)):
            return None
        return fixed + low, fixed + high

    steady = [condition for condition in conditions if variables(condition).isdisjoint(loops)]
    clips, others = as_facts([c for c in conditions if c not in steady], ranges)
    if others or not (whole := ends(index)):
        return None
    low, high = (to_expr(end, ranges, INT64) for end in whole)
    for clip in clips:
        if not (reach := ends(clip)):
            return None
        steady.append(fact_to_expr(reach[1], ranges))
        if clip.variables.intersection(loops).isdisjoint(index.variables):
            continue
        if (index + clip).variables.isdisjoint(loops):
            high = make.binary("min", high, to_expr(index + clip, ranges, INT64))
        elif (index - clip).variables.isdisjoint(loops):
            low = make.binary("max", low, to_expr(index - clip, ranges, INT64))
        else:
            return None
    return list(dict.fromkeys([low, high])), steady
