"""Reading a ragged sum: groups of rows between offsets, as in a grouped GEMM.

    for g:
        for row in range(Offsets[g], Offsets[g + 1]):
            for j:
                sum = ...                      # optional
                for k: sum += ...              # or into Y[row, j] itself
                Y[row, j] = f(sum)             # optional

The loops inside `g` may come in any order, and each of the three stores may have its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, sites
from looptir.ir.analysis.gemm import inline_lets, unwidened
from looptir.ir.analysis.reducers import as_update
from looptir.ir.arith import Sum, as_facts, simplify_condition, to_expr
from looptir.ir.expr import TRUE, Binary, Buffer, Cast, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Assert, For, Print, Stmt, Store, is_marked, while_condition
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nest_index import nests_with

_FORM = (
    "under a loop over groups and one over range(Offsets[g], Offsets[g + 1]), "
    "start a sum, add its terms, and store it to that row"
)


@dataclass(frozen=True)
class RaggedSum:
    """Its expressions use `group`, `row`, `columns` and `depth`; `result` also uses `total`."""

    group: For
    start: Expr
    stop: Expr
    checks: tuple[Assert, ...]  # of each group
    row: Var
    columns: tuple[For, ...]
    depth: tuple[For, ...]
    total: Load
    init: Expr
    term: Expr
    result: Store

    @property
    def rows(self) -> Expr:
        return self.result.buffer.shape[self.result.indices.index(self.row)]


@dataclass(frozen=True)
class _Placed:
    """A store in terms of its loops, with the row in place of the ragged one's variable."""

    store: Store
    loops: Mapping[Var, For]  # but for the groups'; the ragged one is under the row
    conditions: tuple[Expr, ...]

    @property
    def element(self) -> Load:
        return Load(self.store.buffer, self.store.indices)


def read_ragged_sum(func: PrimFunc, nest: Stmt) -> RaggedSum:
    """Raises a `Refusal` that says how the top-level nest differs from one."""
    found = list(sites(inline_lets(nest), Site.of(func).inside(func.body)))
    stores = [(x, site) for x, site in found if isinstance(x, Store)]
    loops = [(x, site) for x, site in found if isinstance(x, For)]
    ragged = [(x, site) for x, site in loops if visit.loads(site.resolve(x.extent))]

    def require(holds: object, why: str, at: Stmt = nest) -> None:
        if not holds:
            raise Refusal(at, why, _FORM)

    require(ragged and stores, "data give the length of no loop here")
    require(not any(is_marked(x) or while_condition(x) for x, _ in loops), "a loop is not plain")
    group, row = loops[0][0], Var("row", ragged[0][0].var.dtype)
    is_outermost = all(site.loop_vars[:1] == (group.var,) for _, site in stores)
    require(is_outermost and make.constant_of(group.extent), "no fixed loop counts the groups")
    checks = []
    for report, site in ((x, site) for x, site in found if isinstance(x, Assert | Print)):
        is_check = isinstance(report, Assert) and site.loop_vars == (group.var,)
        require(is_check and not site.conditions, "this is no assert on each group", report)
        assert isinstance(report, Assert)
        checks.append(Assert(site.resolve(report.condition), report.message))

    asserted = [x for check in checks for x in make.conjuncts(check.condition)]

    # The last store chooses the row.
    last, site = stores[-1]
    own = [x for x, _ in ragged if x.var in site.loop_vars]
    at = [_exact(x, site) for x in last.indices]
    at = [x for x in at if own and own[0].var in x.variables]
    require(len(at) == len(own) == 1, "one index of the result must be the row", last)
    start, length = at[0] - own[0].var, _exact(own[0].extent, site)
    first, stop = (to_expr(x, site.loop_ranges) for x in (start, start + length))
    varying = visit.variables(first, stop) & set(site.loop_vars)
    require(varying == {group.var}, "the rows' bounds must depend on the group alone", own[0])

    def placed(store: Store, site: Site) -> _Placed:
        around: dict[Var, For] = {}
        counter: Var | None = None
        for loop in site.loops[1:]:
            is_rows = _exact(loop.extent, site) == length and counter is None
            is_fixed = visit.variables(loop.extent) <= site.loop_ranges.sizes
            require(is_rows or (is_fixed and not visit.loads(loop.extent)), "it varies", loop)
            counter = loop.var if is_rows else counter
            around[row if is_rows else loop.var] = loop
        require(counter, "this is outside the loop over a group's rows", store)
        assert counter is not None

        def in_rows(expr: Expr) -> Expr:
            if counter not in visit.variables(expr):
                return expr
            if expr.dtype.is_integer and _exact(expr, site) == start + counter:
                return make.cast(expr.dtype, row)
            if expr is counter:
                return make.cast(counter.dtype, make.sub(row, first))
            return visit.with_operands(expr, list(map(in_rows, visit.operands(expr))))

        def bare(expr: Expr) -> Expr:
            if not isinstance(expr, Load):
                return expr
            indices = (row if x == make.cast(x.dtype, row) else x for x in expr.indices)
            return Load(expr.buffer, tuple(indices))

        element, value = (
            visit.rewrite_expr(in_rows(site.resolve(x)), bare)
            for x in (Load(store.buffer, store.indices), store.value)
        )
        assert isinstance(element, Load)
        conditions = tuple(x for x in site.conditions if x not in asserted)
        return _Placed(Store(store.buffer, element.indices, value), around, conditions)

    parts = [placed(store, site) for store, site in stores]
    place = next((n for n, x in enumerate(parts) if as_update(x.store)), 0)
    update, before, after = parts[place], parts[:place], parts[place + 1 :]
    step, total = as_update(update.store), update.element
    require(step and step.op == "+" and len(before) < 2 > len(after), "this is not one sum")
    assert step is not None
    require(not update.conditions, "a condition chooses its terms", stores[place][0])

    def aligned(part: _Placed, element: Load) -> dict[Var, Expr]:
        """The update's loops for those of another store, which touches `element` of the sum."""
        names: dict[Var, Expr] = {v: v for v, x in part.loops.items() if update.loops.get(v) is x}
        for theirs, ours in zip(element.indices, total.indices, strict=True):
            if isinstance(theirs, Var) and isinstance(ours, Var) and theirs in part.loops:
                is_alike = ours in update.loops and (ours is row) == (theirs is row)
                if is_alike and (
                    ours is row or update.loops[ours].extent == part.loops[theirs].extent
                ):
                    names.setdefault(theirs, ours)
        is_same = element.buffer is total.buffer and visit.substitute_expr(element, names) == total
        is_paired = len(set(names.values())) == len(part.loops)
        require(is_same and is_paired, "the stores do not go through the same elements")
        return names

    if after:
        reads = {x for x in visit.loads(after[0].store.value) if x.buffer is total.buffer}
        require(len(reads) == 1 and not after[0].conditions, "it must store each sum", last)
        names = aligned(after[0], reads.pop())
        result = visit.substitute(after[0].store, names)
        assert isinstance(result, Store)
        require(set(names.values()) == set(result.indices), "it overwrites its results", last)
    else:
        result = Store(total.buffer, total.indices, total)
    spatial = [x for x in result.indices if isinstance(x, Var) and x in update.loops]
    is_distinct = len(set(spatial)) == len(result.indices) and row in spatial
    require(is_distinct, "the result's indices must be the row and distinct loops", last)
    depth = [var for var in update.loops if var not in spatial]
    order = list(update.loops)
    reused = [order.index(var) for var in spatial if var not in total.indices]
    is_own = all(isinstance(x, Const) or x in spatial for x in total.indices)
    is_own = is_own and depth != [] and max(reused, default=-1) < order.index(depth[0])
    require(is_own, "results share their sum, or it has no terms", stores[place][0])
    require(not after or not after[0].loops.keys() & depth, "it is inside the sum's loops", last)

    init: Expr = make.cast(total.dtype, 0)
    if before:
        names = aligned(before[0], before[0].element)
        starts = {make.equal(var, 0) for var in depth if var in before[0].loops}
        is_first = set(before[0].conditions) == starts and set(spatial) <= set(names.values())
        is_first = is_first and all(
            make.constant_of(update.loops[v].extent) or stores[0][1].in_init
            for v in depth
            if v in names
        )
        require(is_first, "this does not start each sum once", stores[0][0])
        zeros: dict[Var, Expr] = {var: Const(0, var.dtype) for var in depth}
        init = visit.substitute_expr(before[0].store.value, names | zeros)
    else:
        require(not after, "nothing starts the sum", stores[place][0])
    if result.buffer is not total.buffer:
        is_private = total.buffer not in func.params and len(nests_with(func, total.buffer)) == 1
        require(is_private, f"{total.buffer.name} is also used outside the nest")
    else:
        require(result.indices == total.indices, "it stores to other sums", last)

    own_sum = Load(Buffer("sum", (), total.dtype), ())
    value = visit.rewrite_expr(result.value, lambda x: own_sum if x == total else x)
    value = value if before else make.add(total, own_sum)
    old = Load(result.buffer, result.indices)
    inputs = visit.loads(init, step.operand, first, stop, *(x.condition for x in checks))
    inputs = [*inputs, *(x for x in visit.loads(value) if x != old)]
    is_read = any(x.buffer in (total.buffer, result.buffer) for x in inputs)
    require(not is_read, "it reads what other iterations store")
    known = {row, group.var, *update.loops, *site.loop_ranges.sizes, *func.params}
    is_plain = visit.variables(init, step.operand, value) <= known
    require(is_plain and step.operand.dtype == total.dtype, "its terms are too involved")

    _require_in_order(Site.of(func).inside(group), group, first, stop, asserted)
    columns = tuple(update.loops[var] for var in spatial if var is not row)
    return RaggedSum(
        *(group, first, stop, tuple(checks), row, columns, tuple(update.loops[v] for v in depth)),
        *(own_sum, init, step.operand, Store(result.buffer, result.indices, value)),
    )


def _exact(expr: Expr, site: Site) -> Sum:
    """As in every proof about offsets, sums of them are taken not to wrap."""
    match expr := site.resolve(expr):
        case Binary("+" | "-" as op, a, b) if expr.dtype.bits >= 32:
            return _exact(a, site) + _exact(b, site) * (1 if op == "+" else -1)
        case Cast(dtype, value) if value.dtype.is_integer and value.dtype.bits < dtype.bits:
            return _exact(value, site)
    return site.normalize(expr)


def _require_in_order(
    site: Site, group: For, start: Expr, stop: Expr, asserted: list[Expr]
) -> None:
    """Groups that overlapped could need any number of tiles."""
    ranges = site.loop_ranges

    def decided(expr: Expr) -> Expr:
        """Without the choice that spares the first group a load."""
        if isinstance(expr, Load):
            return Load(
                expr.buffer, tuple(to_expr(site.normalize(x), ranges) for x in expr.indices)
            )
        if isinstance(expr, Select):
            for test, side in (
                (expr.condition, expr.if_true),
                (make.logical_not(expr.condition), expr.if_false),
            ):
                if simplify_condition(test, ranges) == TRUE:
                    return side
        return expr

    following = visit.substitute_expr(start, {group.var: make.add(group.var, 1)})
    if len({site.normalize(visit.rewrite_expr(x, decided)) for x in (following, stop)}) > 1:
        raise Refusal(group, "a group does not start where the one before it stops", _FORM)
    end = unwidened(stop)
    is_sorted = (
        isinstance(end, Load)
        and "sorted" in end.buffer.facts
        and site.normalize(end.indices[-1]).coefficient(group.var) == 1
        and group.var not in visit.variables(*end.indices[:-1])
    )
    length: Sum = site.normalize(stop) - site.normalize(start)
    if not is_sorted and length not in as_facts(asserted, ranges)[0]:
        instead = "declare the offsets sorted=True, or assert start <= stop for each group"
        raise Refusal(group, "the offsets may go backwards, so that groups overlap", instead)
