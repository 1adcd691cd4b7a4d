"""Recognising a GEMM. The steps, the intrinsics and the rules all ask here.

`multiply_add` reads the one spelling that can be scheduled, `C[...] += a * b`. `find_gemms` asks
far less, so that a GEMM in any other spelling is still noticed, and warned of.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from looptir.ir import make, visit
from looptir.ir.analysis.reducers import as_update, block_updates
from looptir.ir.dtype import DType
from looptir.ir.expr import TRUE, Binary, Call, Cast, Expr, Load, Select, Var
from looptir.ir.stmt import TENSORIZE, AxisKind, Block, For, If, Let, Stmt, Store, annotation

Digit = tuple[Var, str]  # a variable's quotient ("//") or remainder ("%"); a bare one is both
_LARGEST_EXPRESSION = 100  # nodes; a name that is used twice doubles those of its value


@dataclass(frozen=True, slots=True)
class MultiplyAdd:
    """`old + a * b`, which is stored to the buffer that `old` loads from."""

    old: Load
    a: Expr
    b: Expr

    @property
    def operands(self) -> tuple[Expr, Expr]:
        """The factors, each without the cast to the sum's type."""
        a, b = (x.value if isinstance(x, Cast) else x for x in (self.a, self.b))
        return a, b


def multiply_add(
    stmt: Stmt, *, any_element: bool = False, rounded: bool = False
) -> MultiplyAdd | None:
    """`C[...] += a * b`, with the terms in either order. A minus sign goes to a float factor.

    With `any_element`, the caller sees to it that the load and the store are of one element. With
    `rounded`, `a * b` may be under a cast.
    """
    if not isinstance(stmt, Store) or not isinstance(value := stmt.value, Binary):
        return None
    orders = {"+": [(value.a, value.b), (value.b, value.a)], "-": [(value.a, value.b)]}
    for old, term in orders.get(value.op, ()):
        if not isinstance(old, Load) or old.buffer is not stmt.buffer:
            continue
        if old.indices != stmt.indices and not any_element:
            continue
        term = make.negate(term) if value.op == "-" else term
        match term.value if rounded and isinstance(term, Cast) else term:
            case Call("neg", (Binary("*", a, b),)) if a.dtype.is_float:
                return MultiplyAdd(old, make.negate(a), b)
            case Binary("*", a, b):
                return MultiplyAdd(old, a, b)
    return None


def is_gemm_update(stmt: Stmt) -> bool:
    """Whether it adds a product of two loads, each with a variable that the other lacks."""
    update = multiply_add(stmt)
    if not update or not as_update(stmt) or not visit.loads(update.a) or not visit.loads(update.b):
        return False
    left, right = visit.variables(update.a), visit.variables(update.b)
    return bool(left - right and right - left)


def factors_of(block: Block) -> tuple[Expr, Expr] | None:
    """`a` and `b` of `C[...] += a * b`, each without the casts that only widen it."""
    update = multiply_add(block.body)
    return operands_of(update.a, update.b) if update and block_updates(block) else None


def operands_of(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """Two factors in the types that an instruction would take them in."""
    if isinstance(left, Call) and left.op == "neg" and left.dtype.is_float:
        a, b = operands_of(left.args[0], right)
        return make.negate(a), b
    if isinstance(right, Call) and right.op == "neg" and right.dtype.is_float:
        a, b = operands_of(left, right.args[0])
        return a, make.negate(b)
    a, b = _narrowest(left), _narrowest(right)
    return _beside(a, b), _beside(b, a)


def _narrowest(factor: Expr) -> Expr:
    """A cast from fp8 to a 16-bit float stays, since it asks for that type's tensor cores."""
    while isinstance(factor, Cast) and _holds(factor.dtype, factor.value.dtype):
        if factor.dtype.is_float and factor.dtype.bits == 16:
            break
        factor = factor.value
    return factor


def _beside(factor: Expr, other: Expr) -> Expr:
    """A byte takes the 16-bit float type of the other factor, which holds all its values."""
    if not other.dtype.is_float or other.dtype.bits != 16 or factor.dtype == other.dtype:
        return factor
    byte = factor.value if isinstance(factor, Cast) and factor.dtype.bits >= 16 else factor
    return make.cast(other.dtype, byte) if byte.dtype.bits <= 8 else factor


def with_factor(store: Store, position: int, factor: Expr) -> Store:
    """`store`, which is a multiply-add, with one factor replaced."""
    update = multiply_add(store)
    assert update is not None
    factors = [update.a, update.b]
    factors[position] = make.cast(update.a.dtype, factor)
    return replace(store, value=make.add(update.old, make.mul(*factors)))


def unwidened(expr: Expr) -> Expr:
    while isinstance(expr, Cast) and _holds(expr.dtype, expr.value.dtype):
        expr = expr.value
    return expr


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of another of the same kind."""
    if wide.bits <= narrow.bits or wide.is_float != narrow.is_float:
        return False
    return wide.is_float or wide.lowest <= narrow.lowest


def inline_lets(stmt: Stmt, most_nodes: int = 10_000) -> Stmt:
    """With values in place of local names, wherever a value is the same at each use.

    A name that is used twice doubles the nodes of its value, so names stay past `most_nodes`.
    """
    stmt = visit.map_children(stmt, lambda child: inline_lets(child, most_nodes))
    if not isinstance(stmt, Let):
        return stmt
    sources = {load.buffer for load in visit.loads(stmt.value)}
    # A store reads all that it needs before it writes.
    if not isinstance(stmt.body, Store) and sources.intersection(visit.buffers_written(stmt.body)):
        return stmt
    nodes = list(visit.exprs_in(stmt.body))
    growth = sum(node is stmt.var for node in nodes) * len(list(visit.walk_expr(stmt.value)))
    fits = len(nodes) + growth <= most_nodes
    return visit.substitute(stmt.body, {stmt.var: stmt.value}) if fits else stmt


@dataclass(frozen=True)
class Around:
    """What is around a statement.

    A `Site` would not do. It replaces block axes by their loops, which after a fuse no longer tell
    rows from columns, and it sees through neither float names nor temporaries in buffers.
    """

    block: Block | None = None
    extents: tuple[tuple[Var, Expr], ...] = ()  # of the loops and axes, outermost first
    axes: tuple[tuple[Var, Expr], ...] = ()  # the values of the axes that do not reduce
    conditions: tuple[Expr, ...] = ()


Placed = tuple[Store, Around]  # with values in place of the store's names


@dataclass(frozen=True)
class Term:
    """`a * b`, and what else happens to it on its way into a sum."""

    a: Expr
    b: Expr
    scales: tuple[Expr, ...] = ()  # further factors, divisors, and the conditions of selects
    is_rounded: bool = False


@dataclass(frozen=True)
class FoundGemm:
    store: Store
    around: Around
    term: Term
    depth: frozenset[Var]  # the variables that it sums over
    extents: tuple[list[Expr], ...]  # of the loops of its batch, rows, columns and depth


def find_gemms(nest: Stmt) -> list[list[FoundGemm]]:
    """For each store outside tensorized blocks, the GEMMs that it accumulates."""
    places = list(_stores(nest, Around(), {}, {}))
    return [list(_gemms_at(place, places)) for place in places]


def _stores(
    stmt: Stmt, around: Around, names: dict[Var, Expr], temporaries: dict[Expr, Expr]
) -> Iterator[Placed]:
    """`temporaries` has the latest value of each element that is only a temporary."""

    def resolved(expr: Expr) -> Expr:
        named = visit.substitute_expr(expr, names)
        return visit.rewrite_expr(
            named, lambda e: temporaries.get(e, e) if isinstance(e, Load) else e
        )

    match stmt:
        case Store(buffer, indices, value):
            element = Load(buffer, tuple(map(resolved, indices)))
            temporaries.pop(element, None)
            store = Store(buffer, element.indices, resolved(value))
            if buffer not in visit.buffers_read(store) and visit.loads(store.value):
                temporaries[element] = _shortened(store.value)
            yield store, around
            return
        case Let(var, value):
            names = {**names, var: _shortened(resolved(value))}
        case If(condition, then, otherwise):
            for test, side in ((condition, then), (make.logical_not(condition), otherwise)):
                inside = replace(around, conditions=(*around.conditions, resolved(test)))
                yield from _stores(side, inside, names, temporaries) if side else ()
            return
        case For(var, extent):
            around = replace(around, extents=(*around.extents, (var, resolved(extent))))
        case Block() if annotation(stmt, TENSORIZE):
            return
        case Block(axes=axes, predicate=predicate):
            bound = {axis: resolved(axis.value) for axis in axes}
            names = {**names, **{a.var: x for a, x in bound.items() if isinstance(x, Var)}}
            own = [axis for axis in axes if axis.var not in names]
            spatial = ((axis.var, bound[axis]) for axis in own if axis.kind is not AxisKind.REDUCE)
            around = Around(
                stmt,
                (*around.extents, *((axis.var, axis.extent) for axis in own)),
                (*around.axes, *spatial),
                (*around.conditions, *[resolved(predicate)] * (predicate != TRUE)),
            )
            yield from _stores(stmt.body, around, names, temporaries)
            return
    for child in visit.children(stmt):
        yield from _stores(child, around, names, temporaries)


def _shortened(value: Expr) -> Expr:
    """If it is large, each operand gives way to a stand-in that depends on the same things."""

    def stand_in(part: Expr) -> Expr:
        leaves: set[Expr] = {*visit.loads(part), *visit.variables(part)}
        casts = [make.cast(part.dtype, leaf) for leaf in leaves] or [part]
        return functools.reduce(lambda a, b: Binary("max", a, b), casts)

    if len(list(visit.walk_expr(value))) <= _LARGEST_EXPRESSION:
        return value
    return visit.with_operands(value, [stand_in(part) for part in visit.operands(value)])


def _gemms_at(place: Placed, places: Sequence[Placed]) -> Iterator[FoundGemm]:
    store, around = place
    if not _accumulates(store.value, Load(store.buffer, store.indices)):
        return
    moving = {var: extent for var, extent in around.extents if extent != 1}
    results = _digits(*store.indices, *_restarting(place, places))

    def reach(expr: Expr) -> set[Digit]:
        """A copy that the nest made depends on all that its source does."""
        copied = {load.buffer for load in visit.loads(expr)} - {store.buffer}
        sources = (other.value for other, _ in places if other.buffer in copied)
        return {digit for digit in _digits(expr, *sources) if digit[0] in moving}

    for term in _terms(store.value):
        a, b = reach(term.a), reach(term.b)
        rows, columns, depth = (a - b) & results, (b - a) & results, (a & b) - results
        sides = (rows, columns, depth)
        # With a factor that changes along all three, no two matrices would give the terms.
        is_dense = any(all(reach(scale) & side for side in sides) for scale in term.scales)
        if all(sides) and not is_dense:
            extents = tuple([moving[var] for var in dict(x)] for x in (a & b & results, *sides))
            summed = frozenset(var for var, _ in (a | b) - results)
            yield FoundGemm(store, _without_alternatives(place, places), term, summed, extents)


def _without_alternatives(place: Placed, places: Sequence[Placed]) -> Around:
    """A condition leaves nothing out if its other side stores to the sum too, as to start it."""
    store, around = place
    others = {
        test for other, at in places if other.buffer is store.buffer for test in at.conditions
    }
    paired = {x for test in others if (no := make.logical_not(test)) in others for x in (test, no)}
    return replace(around, conditions=tuple(x for x in around.conditions if x not in paired))


def _accumulates(value: Expr, element: Load) -> bool:
    """Whether the element's old value is one of the terms."""
    match value:
        case Binary("+", a, b) | Select(_, a, b):
            return _accumulates(a, element) or _accumulates(b, element)
        case Binary("-", old, _) | Cast(_, old) | Call("fma", (_, _, old)):
            return _accumulates(old, element)
    return value == element


def _restarting(place: Placed, places: Sequence[Placed]) -> set[Var]:
    """The variables for each value of which the sum starts afresh, as in a scalar accumulator."""
    store, around = place
    found: set[Var] = set()
    for start, other in places:
        if start.buffer is store.buffer and start.buffer not in visit.buffers_read(start):
            guards = (test for test in other.conditions if test not in around.conditions)
            found |= (dict(other.extents).keys() & dict(around.extents)) - visit.variables(*guards)
    for axis, value in around.axes:
        if visit.variables(value) & found:
            found.add(axis)
    return found


def _digits(*exprs: Expr) -> set[Digit]:
    found: set[Digit] = set()
    for expr in exprs:
        if isinstance(expr, Var):
            found |= {(expr, "//"), (expr, "%")}
        elif isinstance(expr, Binary) and expr.op in ("//", "%") and isinstance(expr.a, Var):
            found.add((expr.a, expr.op))
        else:
            found |= _digits(*visit.operands(expr))
    return found


def _terms(value: Expr, scales: tuple[Expr, ...] = ()) -> Iterator[Term]:
    """Each product of two loads that the value is linear in."""
    match value:
        case Binary("+" | "-", a, b):
            yield from (*_terms(a, scales), *_terms(b, scales))
        case Select(condition, a, b):
            yield from (term for side in (a, b) for term in _terms(side, (*scales, condition)))
        case Call("neg", (a,)):
            yield from _terms(a, scales)
        case Call("fma", (a, b, old)):
            yield from (*_terms(Binary("*", a, b), scales), *_terms(old, scales))
        case Cast(_, inner):
            is_product = isinstance(inner, Binary) and inner.op == "*"
            for term in _terms(inner, scales):
                yield replace(term, is_rounded=term.is_rounded or is_product)
        case Binary("/", a, divisor):
            yield from _terms(a, (*scales, divisor))
        case Binary("*"):
            factors = multiplicands(value)
            for (m, a), (n, b) in itertools.combinations(enumerate(factors), 2):
                others = (x for place, x in enumerate(factors) if place not in (m, n))
                if visit.loads(a) and visit.loads(b):
                    yield Term(a, b, (*scales, *others))
            for n, factor in enumerate(factors):
                yield from _terms(factor, (*scales, *factors[:n], *factors[n + 1 :]))


def multiplicands(product: Expr) -> list[Expr]:
    if isinstance(product, Binary) and product.op == "*":
        return [*multiplicands(product.a), *multiplicands(product.b)]
    return [product]
