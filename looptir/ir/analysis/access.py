"""Every read and write of a statement, with its indices in terms of the loops around it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from looptir.ir import make
from looptir.ir.arith import Ranges, Sum, as_facts, negated, normalize
from looptir.ir.expr import Binary, Buffer, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import AxisKind, Block, For, If, Let, Stmt, Store
from looptir.ir.visit import children, operands, own_exprs, substitute_expr, variables


def size_variables(func: PrimFunc) -> frozenset[Var]:
    """The variables that a call binds to a size or a stride, so that none is negative."""
    extents = (e for buffer in func.buffers for e in (*buffer.shape, *(buffer.strides or ())))
    return frozenset(extent for extent in extents if isinstance(extent, Var))


# Most steps leave most loops alone. Sites under the same loops share one `Ranges`, so what was
# worked out there for one step serves the next.
_REMEMBERED = 1024
_normalized = lru_cache(_REMEMBERED)(normalize)


@lru_cache(_REMEMBERED)
def _outermost(sizes: frozenset[Var]) -> Ranges:
    return Ranges(sizes=sizes)


@lru_cache(_REMEMBERED)
def _in_loop(outside: Ranges, var: Var, extent: Expr) -> Ranges:
    return outside.with_loops({var: normalize(extent, outside)})


@lru_cache(_REMEMBERED)
def _under(loops: Ranges, conditions: tuple[Expr, ...]) -> Ranges:
    return loops.with_facts(as_facts(conditions, loops)[0])


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the program: the loops, conditions and blocks around it."""

    loop_ranges: Ranges
    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()  # all hold here; axes and bindings are substituted away
    blocks: tuple[Block, ...] = ()
    in_init: bool = False
    bindings: Mapping[Var, Expr] = field(default_factory=dict)
    allocated: Mapping[Buffer, int] = field(default_factory=dict)  # to the loops outside its block

    @staticmethod
    def of(func: PrimFunc, path: Sequence[Stmt] = ()) -> Site:
        """Where the last statement of `path`, which starts at the root block, stands."""
        site = Site(_outermost(size_variables(func)))
        for parent, child in itertools.pairwise(path):
            site = site.inside(parent, child)
        return site

    def resolve(self, expr: Expr) -> Expr:
        """`expr` with block axes and integer bindings replaced by their values."""
        return substitute_expr(expr, self.bindings) if self.bindings else expr

    def normalize(self, expr: Expr) -> Sum:
        return _normalized(self.resolve(expr), self.loop_ranges)

    def given(self, *conditions: Expr) -> Site:
        more = tuple(part for c in conditions for part in make.conjuncts(self.resolve(c)))
        return replace(self, conditions=self.conditions + more) if more else self

    def inside(self, parent: Stmt, child: Stmt | None = None) -> Site:
        """The site of `child`, by default the body, given that `parent` stands here."""
        match parent:
            case For(var, extent):
                ranges = _in_loop(self.loop_ranges, var, self.resolve(extent))
                return Site(ranges, (*self.loops, parent), *self._rest)
            case If(condition, then):
                return self.given(
                    condition if child is None or child is then else negated(condition)
                )
            case Let(var, value) if not var.dtype.is_float:
                return replace(self, bindings={**self.bindings, var: self.resolve(value)})
            case Block(axes=axes):
                values = {axis.var: self.resolve(axis.value) for axis in axes}
                site = self.given(parent.predicate)
                bindings = {**self.bindings, **values}
                site = replace(site, blocks=(*self.blocks, parent), bindings=bindings)
                if parent.allocs:
                    depths = dict.fromkeys(parent.allocs, len(self.loops))
                    site = replace(site, allocated={**self.allocated, **depths})
                if child is not None and child is parent.init:
                    return replace(site.given(init_condition(parent)), in_init=True)
                return site
        return self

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
        return as_facts(self.conditions, self.loop_ranges)

    @cached_property
    def ranges(self) -> Ranges:
        """Everything known here, the conditions included."""
        return _under(self.loop_ranges, self.conditions)


def init_condition(block: Block) -> Expr:
    reduce_axes = (axis for axis in block.axes if axis.kind is AxisKind.REDUCE)
    return make.all_of(make.equal(axis.var, 0) for axis in reduce_axes)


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
        return tuple(_normalized(expr, self.site.loop_ranges) for expr in self.exprs)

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
        for expr in own_exprs(node):
            found += _reads(expr, node, where)
        if isinstance(node, Store):
            found.append(Access(node.buffer, node.indices, True, node, where))
    return found


def sites(stmt: Stmt, site: Site) -> Iterator[tuple[Stmt, Site]]:
    """Every statement with its site, in program order."""
    yield stmt, site
    for child in children(stmt):
        yield from sites(child, site.inside(stmt, child))


def _reads(expr: Expr, stmt: Stmt, site: Site) -> Iterator[Access]:
    match expr:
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
            if isinstance(expr, Load):
                yield Access(expr.buffer, expr.indices, False, stmt, site)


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
