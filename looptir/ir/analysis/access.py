"""The loop context, and every read and write of a statement with the context that it runs in.

`Site` is the one thing that says what is known at a place in a program. Analyses, schedule
primitives and lowering all walk down with `Site.inside`, or with `Site.opened` to make new code.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from looptir.ir import make
from looptir.ir.arith import (
    ONE,
    ZERO,
    Ranges,
    Sum,
    as_facts,
    assume,
    fact_to_expr,
    negated,
    normalize,
    simplify_condition,
)
from looptir.ir.arith.convert import map_atoms
from looptir.ir.arith.normal import Apply, Atom, Div, Mod, Product, atom_variables
from looptir.ir.expr import TRUE, Binary, Buffer, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.memo import by_identities
from looptir.ir.stmt import (
    NOTHING,
    Axis,
    AxisKind,
    Block,
    For,
    If,
    Let,
    Stmt,
    Store,
    while_condition,
)
from looptir.ir.visit import (
    children,
    mentions,
    operands,
    own_exprs,
    substitute_expr,
    variables,
    walk,
)


def size_variables(func: PrimFunc) -> frozenset[Var]:
    """The variables that a call binds to a size or a stride, so that none is negative."""
    return _sizes_of(func.params)


@lru_cache(4)
def _sizes_of(params: tuple[Buffer | Var, ...]) -> frozenset[Var]:
    buffers = (param for param in params if isinstance(param, Buffer))
    extents = (e for buffer in buffers for e in (*buffer.shape, *(buffer.strides or ())))
    return frozenset(extent for extent in extents if isinstance(extent, Var))


# A step leaves most blocks alone, and they then get the very same bindings and indices again.
# Without either table, scheduling and lowering a GEMM makes about 4% more calls.
Bindings = Mapping[Var, Expr]
_UNBOUND: Bindings = {}
_resolved = by_identities(substitute_expr)


@by_identities
def _with_axes(axes: tuple[Axis, ...], outer: Bindings) -> Bindings:
    return {**outer, **{axis.var: substitute_expr(axis.value, outer) for axis in axes}}


@lru_cache(1024)
def _guards(conditions: tuple[Expr, ...], loops: Ranges) -> tuple[list[Sum], list[Expr]]:
    return as_facts(conditions, loops)


@lru_cache(2)  # A step checks its result, and the next one analyses it.
def _outermost(func: PrimFunc) -> Site:
    return Site(Ranges.of_sizes(size_variables(func)))


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the program: the loops, conditions and blocks around it."""

    loop_ranges: Ranges
    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()  # all hold here; axes and bindings are substituted away
    blocks: tuple[Block, ...] = ()
    in_init: bool = False
    bindings: Bindings = field(default_factory=lambda: _UNBOUND)
    allocated: Mapping[Buffer, int] = field(default_factory=dict)  # to the loops outside its block

    @staticmethod
    def of(func: PrimFunc, path: Sequence[Stmt] = ()) -> Site:
        """Where the last statement of `path`, which starts at the root block, stands."""
        return _outermost(func).along(path)

    @staticmethod
    def opened_at(func: PrimFunc, path: Sequence[Stmt]) -> Site:
        """Like `of`, but with each block on the way `opened`."""
        site = _outermost(func)
        for parent, child in itertools.pairwise(path):
            site = site.opened(parent, child)
        return site

    def along(self, path: Sequence[Stmt]) -> Site:
        """The site of the last statement of `path`, given that the first stands here."""
        site = self
        for parent, child in itertools.pairwise(path):
            site = site.inside(parent, child)
        return site

    def resolve(self, expr: Expr) -> Expr:
        """`expr` with block axes and integer bindings replaced by their values."""
        if isinstance(expr, Const) or not self.bindings:
            return expr
        return _resolved(expr, self.bindings)

    def normalize(self, expr: Expr) -> Sum:
        return normalize(self.resolve(expr), self.loop_ranges)

    def given(self, *conditions: Expr) -> Site:
        more = tuple(part for c in conditions for part in make.conjuncts(self.resolve(c)))
        return replace(self, conditions=self.conditions + more) if more else self

    def opened(self, parent: Stmt, child: Stmt | None = None) -> Site:
        """Like `inside`, but a block's axes become loops, which new code can name."""
        if not isinstance(parent, Block):
            return self.inside(parent, child)
        site = self
        for axis in parent.axes:
            site = site.inside(For(axis.var, axis.extent, NOTHING))
        site = site._in_block(replace(parent, axes=()) if parent.axes else parent)
        return site.given(init_condition(parent)) if child is parent.init is not None else site

    def inside(self, parent: Stmt, child: Stmt | None = None) -> Site:
        """The site of `child`, by default the body, given that `parent` stands here."""
        if isinstance(parent, For):
            ranges = self.loop_ranges.with_loops({parent.var: self.normalize(parent.extent)})
            return Site(ranges, (*self.loops, parent), *self._rest)
        if isinstance(parent, Block):
            site = self._in_block(parent)
            return site._in_init(parent) if child is parent.init is not None else site
        if isinstance(parent, If):
            is_else = child is not None and child is not parent.then
            return self.given(negated(parent.condition) if is_else else parent.condition)
        if isinstance(parent, Let) and not parent.var.dtype.is_float:
            if parent.var in self.loop_ranges.extents:  # Its range says more than its value would.
                return self
            return replace(self, bindings={**self.bindings, parent.var: self.resolve(parent.value)})
        return self

    def _in_init(self, block: Block) -> Site:
        """From the site of a block's body, where its init runs: with a term or without one."""
        conditions = self.given(init_condition(block)).conditions
        if self.conditions and (terms := Terms.of(block, self)).exist != TRUE:
            conditions = tuple(c for c in conditions if c not in terms.bounds)
        ranges = self.loop_ranges
        if ZERO in ranges.extents.values():  # No proof may take the init for dead code.
            feeding = (loop.var for loop in reduce_loops(block, self)[0])
            ranges = ranges.with_loops({var: ONE for var in feeding if ranges.extents[var] == 0})
        return replace(self, loop_ranges=ranges, conditions=conditions, in_init=True)

    def _in_block(self, block: Block) -> Site:
        allocated = self.allocated
        if block.allocs:
            allocated = {**allocated, **dict.fromkeys(block.allocs, len(self.loops))}
        return Site(
            self.loop_ranges,
            self.loops,
            self.conditions + make.conjuncts(self.resolve(block.predicate)),
            (*self.blocks, block),
            self.in_init,
            _with_axes(block.axes, self.bindings) if block.axes else self.bindings,
            allocated,
        )

    @property
    def _rest(self) -> tuple[Any, ...]:
        """The fields after `loops`. `replace` is slow for something done at every loop."""
        return self.conditions, self.blocks, self.in_init, self.bindings, self.allocated

    @cached_property
    def loop_vars(self) -> tuple[Var, ...]:
        return tuple(loop.var for loop in self.loops)

    @cached_property
    def guards(self) -> tuple[list[Sum], list[Expr]]:
        """The conditions as facts, and those that are no facts."""
        return _guards(self.conditions, self.loop_ranges)

    @cached_property
    def ranges(self) -> Ranges:
        """Everything known here, the conditions included."""
        return self.loop_ranges.with_facts(self.guards[0])


def init_condition(block: Block) -> Expr:
    reduce_axes = (axis for axis in block.axes if axis.kind is AxisKind.REDUCE)
    return make.all_of(make.equal(axis.var, 0) for axis in reduce_axes)


@dataclass(frozen=True)
class Terms:
    """What decides whether the elements of a block with an init get any term."""

    block: Block
    inside: Site  # of the block's body
    depth: int  # how many loops are outside the first that feeds a reduce axis
    zeros: dict[Var, Expr]  # the loops that choose only the term, at their first iteration
    # A loop that chooses the element too is empty with the reduction. With these sizes, it is not.
    sizes: dict[Var, Expr]
    bounds: tuple[Expr, ...]  # the conditions that only cut off the later terms
    exist: Expr  # holds where there is a first term

    @staticmethod
    def of(block: Block, inside: Site) -> Terms:
        ranges = inside.loop_ranges
        extents = [inside.resolve(a.extent) for a in block.axes if a.kind is AxisKind.REDUCE]
        feeding, own = reduce_loops(block, inside)
        zeros: dict[Var, Expr] = {loop.var: Const(0, loop.var.dtype) for loop in own}
        exist = [make.less(0, substitute_expr(inside.resolve(x.extent), zeros)) for x in own]
        sizes: dict[Var, Expr] = {}
        if len(own) < len(feeding):
            exist += (make.less(0, extent) for extent in extents)
            sizes = {n: make.binary("max", n, 1) for n in variables(*extents) & ranges.sizes}
        steps = {*zeros, *reduce_digits(block, inside)}
        bounds = []
        for condition in inside.conditions:
            facts, others = as_facts([condition], ranges)
            first = [map_atoms(f, lambda a: ZERO if a in steps else None, ranges) for f in facts]
            falls = all(ranges.proves(a - b) for a, b in zip(first, facts, strict=True))
            if not others and falls and (first != facts or uses_any(condition, zeros)):
                bounds.append(condition)
                exist += (fact_to_expr(fact, ranges) for fact in first)
        known = ranges.with_loops(dict.fromkeys(zeros, ONE))  # They may not be taken to run.
        rest = [c for c in inside.conditions if c not in bounds and not uses_any(c, zeros)]
        proved = simplify_condition(make.all_of(exist), known if sizes else assume(known, rest))
        depth = inside.loop_vars.index(feeding[0].var) if feeding else len(inside.loops)
        return Terms(block, inside, depth, zeros, sizes, tuple(bounds), proved)

    def grown(self, expr: Expr) -> Expr:
        return substitute_expr(expr, self.sizes)

    def init_guards(self) -> list[Expr]:
        """What is left of the block's predicate for an init that runs on its own."""
        inside, conditions = self.inside, make.conjuncts(self.block.predicate)
        if self.exist == TRUE or not (self.bounds or self.sizes):
            return list(conditions)
        kept = [self.grown(c) for c in conditions if inside.resolve(c) not in self.bounds]
        # A bound on the term may also have been what kept the element in range.
        known = assume(inside.loop_ranges, map(inside.resolve, kept))
        for axis in (axis for axis in self.block.axes if axis.kind is not AxisKind.REDUCE):
            value = self.grown(axis.value)
            if self.sizes.keys().isdisjoint(variables(axis.extent)):
                loops = variables(inside.resolve(value))
                is_inside = known.proves_within(*map(inside.normalize, (value, axis.extent)))
                if is_inside or not any(uses_any(bound, loops) for bound in self.bounds):
                    continue
            kept += (make.less(-1, value), make.less(value, axis.extent))
        return kept


def uses_any(expr: Expr, loops: Collection[Var]) -> bool:
    return not variables(expr).isdisjoint(loops)


def reduce_loops(block: Block, inside: Site) -> tuple[list[For], list[For]]:
    """The loops that feed a reduce axis, and those of them that choose no element."""
    first: dict[Var, Expr] = {a.var: Const(0) for a in block.axes if a.kind is AxisKind.REDUCE}
    stores = (node for node in walk(block.init or block) if isinstance(node, Store))
    indices = (substitute_expr(index, first) for store in stores for index in store.indices)
    places = (*(axis.var for axis in block.axes if axis.var not in first), *indices)
    choosing = variables(*map(inside.resolve, places))
    for loop in reversed(inside.loops):
        if loop.var in choosing:
            choosing |= variables(inside.resolve(loop.extent))
    steps = variables(*map(inside.resolve, first))
    feeding = [loop for loop in inside.loops if loop.var in steps]
    return feeding, [loop for loop in feeding if loop.var not in choosing]


def reduce_digits(block: Block, inside: Site) -> set[Atom]:
    """In a loop that chooses the element too, the digits that choose only the term."""
    values = {axis: inside.normalize(axis.var) for axis in block.axes}
    atoms = (a for axis in values if axis.kind is AxisKind.REDUCE for a in values[axis].terms)
    factors = (f for a in atoms for f in (a.factors if isinstance(a, Product) else (a,)))
    digits: set[Atom] = {f for f in factors if isinstance(f, Div | Mod | Apply)}
    others = (values[axis].all_atoms() for axis in values if axis.kind is not AxisKind.REDUCE)
    moving = {digit for digit in digits if not atom_variables(digit).isdisjoint(inside.loop_vars)}
    return moving.difference(*others)


@dataclass(frozen=True, eq=False)
class Access:
    buffer: Buffer
    written_indices: tuple[Expr, ...]  # as in the script
    is_write: bool
    stmt: Stmt  # the statement whose expression it is in
    site: Site

    @cached_property
    def exprs(self) -> tuple[Expr, ...]:
        """The indices in terms of loop variables."""
        return tuple(map(self.site.resolve, self.written_indices))

    @cached_property
    def indices(self) -> tuple[Sum, ...]:
        return tuple(normalize(expr, self.site.loop_ranges) for expr in self.exprs)

    @cached_property
    def variables(self) -> frozenset[Var]:
        """The variables that decide whether it happens and where."""
        return frozenset(variables(*self.exprs, *self.site.conditions))

    @property
    def block(self) -> Block:
        """The innermost block around it."""
        return self.site.blocks[-1]


def accesses(stmt: Stmt, site: Site) -> list[Access]:
    """In the order that one pass through the text performs them."""
    found: list[Access] = []
    for node, where in sites(stmt, site):
        for expr in filter(mentions, own_exprs(node)):
            found += _reads(expr, node, where)
            if while_condition(node):  # It is tested again after each iteration.
                found += _reads(expr, node, where.inside(node))
        if isinstance(node, Store):
            found.append(Access(node.buffer, node.indices, True, node, where))
    return found


def sites(stmt: Stmt, site: Site) -> Iterator[tuple[Stmt, Site]]:
    """Every statement with its site, in program order."""
    stack = [(stmt, site)]
    while stack:
        node, where = stack.pop()
        yield node, where
        for child in reversed(children(node)):
            stack.append((child, where.inside(node, child)))


def _reads(expr: Expr, stmt: Stmt, site: Site) -> Iterator[Access]:
    match expr:
        case Load(buffer, indices):
            for index in filter(mentions, indices):
                yield from _reads(index, stmt, site)
            yield Access(buffer, indices, False, stmt, site)
        case Select(condition, if_true, if_false):
            yield from _reads(condition, stmt, site)
            yield from _reads(if_true, stmt, site.given(condition))
            yield from _reads(if_false, stmt, site.given(negated(condition)))
        case Binary("and" | "or" as op, a, b):
            yield from _reads(a, stmt, site)
            yield from _reads(b, stmt, site.given(a if op == "and" else negated(a)))
        case _:
            for operand in operands(expr):
                yield from _reads(operand, stmt, site)


def by_buffer(found: Iterable[Access]) -> dict[Buffer, list[Access]]:
    groups: dict[Buffer, list[Access]] = {}
    for access in found:
        groups.setdefault(access.buffer, []).append(access)
    return groups


def common_loops(found: Sequence[Access]) -> tuple[For, ...]:
    """The loops around all of the accesses, outermost first."""
    shared: list[For] = []
    for level in zip(*(access.site.loops for access in found), strict=False):
        if any(loop.var is not level[0].var for loop in level):
            break
        shared.append(level[0])
    return tuple(shared)
