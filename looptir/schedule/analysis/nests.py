"""What the loop primitives share: checks on a nest, and replacing its variables."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, uses_any
from looptir.ir.arith import Ranges, Sum, normalize, simplify_condition, to_expr
from looptir.ir.arith.normal import Atom
from looptir.ir.dtype import INT32, INT64, DType
from looptir.ir.expr import FALSE, TRUE, Cast, Expr, Load, Var
from looptir.ir.stmt import (
    NOTHING,
    Axis,
    AxisKind,
    Block,
    For,
    If,
    LoopKind,
    Stmt,
    Store,
    new_block_uid,
    statements,
)
from looptir.schedule.analysis.locate import Located, Path, Refusal, own_nest

_LONGEST_NAME = 64


def require_plain(loop: For) -> None:
    """A loop that is replaced must have no binding or annotation to lose."""
    name = loop.var.name
    if loop.kind is not LoopKind.SERIAL:
        why = f"loop {name} is already {describe_kind(loop)}"
        raise Refusal(loop, why, "reshape loops first, and bind, vectorize or unroll them last")
    if loop.annotations:
        why = f"loop {name} has the annotation {loop.annotations[0][0]!r}, which would be lost"
        raise Refusal(loop, why, "reshape loops first, and annotate them last")


def describe_kind(loop: For) -> str:
    return f"bound to {loop.thread}" if loop.thread else loop.kind.name.lower()


def require_steady_extent(loop: For, within: Stmt) -> None:
    """An extent that will be evaluated at other times must not depend on when."""
    written = visit.buffers_written(within) if visit.loads(loop.extent) else []
    for load in visit.loads(loop.extent):
        if load.buffer in written:
            why = f"the extent of {loop.var.name} reads {load.buffer.name}, which the nest writes"
            raise Refusal(loop, why, "copy the extent to a variable outside the nest")


def require_rectangular(loops: Sequence[For]) -> None:
    """No loop's extent may involve another's variable, or memory that they write."""
    for loop in loops:
        require_steady_extent(loop, loops[0])
        for other in loops:
            if other.var in visit.variables(loop.extent):
                why = f"the extent of {loop.var.name} depends on {other.var.name}"
                raise Refusal(loop, why, "give it a fixed extent, and its block a T.where")


def require_fusable(loops: Sequence[For]) -> None:
    for outer, inner in itertools.pairwise(loops):
        if outer.body is not inner:
            why = f"loop {inner.var.name} is not the only statement directly in {outer.var.name}"
            instead = "name directly nested loops, outermost first; reorder can bring them together"
            raise Refusal(inner, why, instead)
    require_rectangular(loops)
    for loop in loops:
        require_plain(loop)


def perfect_nest(stmt: Stmt) -> list[For]:
    """`stmt` if it is a loop, and each loop that is the only statement in the one before."""
    return [stmt, *perfect_nest(stmt.body)] if isinstance(stmt, For) else []


def nested(loops: Sequence[For], body: Stmt) -> Stmt:
    """`body` inside the headers of `loops`."""
    for loop in reversed(loops):
        body = replace(loop, body=body)
    return body


def whole_nest(found: Located[Block]) -> Path:
    """The path to the block's nest, which must be a plain one at the top of the function."""
    block, path = found.node, own_nest(found.path)
    loops = {loop.var: loop.extent for loop in perfect_nest(path[-1])}
    if (
        not any(path[-1] is nest for nest in statements(found.func.body.body))
        or block.predicate != TRUE
        or len(loops) != len(block.axes)
        or loops != {axis.value: axis.extent for axis in block.axes}
        or not found.info.outer_variables.isdisjoint(loops)
    ):
        why = f'"{block.name}" is not alone in a nest with one whole loop for each axis'
        raise Refusal(block, why, "take this step before splitting, fusing or moving blocks")
    return path


def as_spatial(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(replace(axis, kind=AxisKind.SPATIAL) for axis in axes)


def fresh_nest(block: Block) -> Stmt:
    """A new block like this one, with axes of its own and a whole loop for each."""
    names = {axis.var: Var(axis.var.name, axis.var.dtype) for axis in block.axes}
    loops = [For(Var(f"ax{n}", x.var.dtype), x.extent, NOTHING) for n, x in enumerate(block.axes)]
    pairs = zip(block.axes, loops, strict=True)
    axes = tuple(replace(axis, var=names[axis.var], value=loop.var) for axis, loop in pairs)
    return nested(loops, visit.substitute(replace(block, axes=axes, uid=new_block_uid()), names))


def counter(name: str, extent: Sum, like: Iterable[DType]) -> Var:
    """A variable that counts to `extent`: 64 bits wide only if it must be, or its source was."""
    wide = INT64 in like or (extent.constant or 0) > INT32.highest
    if len(name) > _LONGEST_NAME:  # Fusing a split doubles a name, so it would grow exponentially.
        name = f"{name[:24].rstrip('_')}_etc_{name[-24:].lstrip('_')}"
    return Var(name, INT64 if wide else INT32)


def ranges_inside(stmt: Stmt, ranges: Ranges) -> Ranges:
    return Site(ranges).opened(stmt).loop_ranges if isinstance(stmt, For | Block) else ranges


def header(name: str, extent: Sum, sources: Sequence[For], ranges: Ranges) -> For:
    """An empty loop that replaces `sources`."""
    var = counter(name, extent, [source.var.dtype for source in sources])
    return For(var, to_expr(extent, ranges, var.dtype), NOTHING)


def unit_terms(expr: Expr, ranges: Ranges) -> Sum:
    """The unit loops in `expr`, which the normal form drops. The sum is always zero."""
    units = {var: Sum.of(2) for var in visit.variables(expr) if ranges.extents.get(var) == 1}
    if not units:
        return Sum()
    loose = normalize(expr, ranges.with_loops(units))
    shown = (var for var in ranges.extents if var in units and var in loose.variables)
    return Sum({var: loose.terms.get(var, 1) for var in shown})


def simplify_index(expr: Expr, ranges: Ranges, keep_units: bool = True) -> Expr:
    """An index in its simplest form. Unit loops stay in it, to show which axis they feed."""
    value = normalize(expr, ranges)
    if keep_units and (units := unit_terms(expr, ranges)).terms:
        order: dict[Atom, int] = {var: position for position, var in enumerate(ranges.extents)}
        outer_first = sorted((value + units).terms.items(), key=lambda term: order.get(term[0], 0))
        value = Sum(dict(outer_first), value.const)
    return to_expr(value, ranges, expr.dtype)


def unwidened(index: Expr) -> Expr:
    """A large buffer's index maps work in 64 bits, but an axis that they pass on stays an axis."""
    match index:
        case Cast(value=Var() as axis) if axis.dtype == INT32 and index.dtype == INT64:
            return axis
    return index


def simplify_conjuncts(condition: Expr, ranges: Ranges, block: Stmt = NOTHING) -> Expr:
    """Each conjunct on its own, so that a whole tile's guard stays beside one that implies it."""
    conjuncts = make.conjuncts(condition)
    parts = dict.fromkeys(unless_bound(block, c, simplify_condition(c, ranges)) for c in conjuncts)
    return FALSE if FALSE in parts else make.all_of(parts)


def unless_bound(block: Stmt, guard: Expr, simpler: Expr) -> Expr:
    """`simpler`, unless it drops the reduce loop from a bound, which would then stop the init."""
    if not isinstance(block, Block) or block.init is None or simpler == TRUE:
        return simpler
    steps = visit.variables(*(axis.value for axis in block.axes if axis.kind is AxisKind.REDUCE))
    return guard if uses_any(guard, steps) and not uses_any(simpler, steps) else simpler


def rebound(
    stmt: Stmt, values: Mapping[Var, Expr], ranges: Ranges, keep_units: bool = True
) -> Stmt:
    """`stmt`, standing where `ranges` hold, with variables replaced and indices simplified."""

    def changed(old: Expr, where: Ranges, is_index: bool) -> Expr:
        # A load's indices are simplified as a store's are, so that an update still looks like one.
        if visit.operands(old) and (not is_index or visit.loads(old)):
            parts = [changed(part, where, isinstance(old, Load)) for part in visit.operands(old)]
            return visit.with_operands(
                old, [*map(unwidened, parts)] if isinstance(old, Load) else parts
            )
        new = visit.substitute_expr(old, values)
        if new is old or not is_index or visit.loads(new):
            return new
        if new.dtype.is_integer:
            return simplify_index(new, where, keep_units)
        return simplify_conjuncts(new, where)

    def rebuilt(node: Stmt, where: Ranges) -> Stmt:
        exprs = visit.own_exprs(node)
        indices = len(exprs) if isinstance(node, Block | For) else 0
        if isinstance(node, Store):
            indices = len(node.indices)
        elif isinstance(node, Block):
            require_fixed_allocations(node, values)
        new = [changed(expr, where, position < indices) for position, expr in enumerate(exprs)]
        if isinstance(node, Store):
            new[:indices] = map(unwidened, new[:indices])
        old, node = node, visit.with_own_exprs(node, new)
        if isinstance(old, Block) and isinstance(node, Block) and old.init is not None:
            guard = visit.substitute_expr(old.predicate, values)
            if guard is not old.predicate and not visit.loads(guard):
                node = replace(node, predicate=simplify_conjuncts(guard, where, node))
        inside = ranges_inside(node, where)
        return visit.map_children(node, lambda child: rebuilt(child, inside))

    return rebuilt(stmt, ranges)


def require_fixed_allocations(block: Block, replaced: Mapping[Var, Expr]) -> None:
    for buffer in block.allocs:
        for var in visit.variables(*buffer.shape, *(buffer.strides or ())) & replaced.keys():
            why = f"the shape of {buffer.name} depends on {var.name}"
            raise Refusal(block, why, f"allocate {buffer.name} at its largest size")


def guarded(stmt: Stmt, guard: Expr, ranges: Ranges) -> Stmt:
    """`stmt`, run only where `guard` holds. Blocks take the guard as part of their predicate."""
    if guard == TRUE:
        return stmt
    if isinstance(stmt, Block):
        # A predicate that reads memory may only be evaluated once the guard has passed.
        first = bool(visit.loads(stmt.predicate))
        both = make.all_of([guard, stmt.predicate] if first else [stmt.predicate, guard])
        return replace(stmt, predicate=simplify_conjuncts(both, ranges, stmt))
    has_blocks = any(isinstance(node, Block) for node in visit.walk(stmt))
    if visit.loads(*visit.own_exprs(stmt)) or not visit.children(stmt):
        return If(guard, stmt)
    if not has_blocks and isinstance(stmt, If) and stmt.otherwise is None:
        return If(make.all_of([stmt.condition, guard]), stmt.then)
    if not has_blocks and not isinstance(stmt, For):
        return If(guard, stmt)
    inside = ranges_inside(stmt, ranges)
    return visit.map_children(stmt, lambda child: guarded(child, guard, inside))
