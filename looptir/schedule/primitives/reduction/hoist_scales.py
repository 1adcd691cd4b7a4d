"""`hoist_scales`: factors that a run of terms shares multiply the run's sum, and not each term."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from looptir.ir import make, visit
from looptir.ir.analysis.gemm import multiplicands
from looptir.ir.analysis.reducers import as_update
from looptir.ir.expr import TRUE, Binary, Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, AxisKind, Block, For, Store, is_marked, seq
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.locate import Refusal


@dataclass(frozen=True)
class ScaledTerm:
    factors: tuple[Expr, ...]  # those that change within a run
    scales: tuple[Expr, ...]


def scaled_term(block: Block, run: int) -> ScaledTerm | None:
    """Of a sum along one axis, of whole runs, if some of its factors are scales."""
    update = as_update(block.body)
    reduced = [axis for axis in block.axes if axis.kind is AxisKind.REDUCE]
    if not update or update.op != "+" or len(reduced) != 1:
        return None
    k, length = reduced[0].var, make.constant_of(reduced[0].extent)
    parts = multiplicands(update.operand)
    scales = tuple(x for x in parts if k not in visit.variables(_by_runs(x, k, Var("run"), run)))
    factors = tuple(x for x in parts if x not in scales)
    is_whole = length and length % run == 0 and update.operand.dtype == update.store.buffer.dtype
    return ScaledTerm(factors, scales) if is_whole and factors and scales else None


def _by_runs(expr: Expr, k: Var, number: Var, run: int) -> Expr:
    def changed(part: Expr) -> Expr:
        match part:
            case Binary("//", source, Const(int(divisor))) if source is k and divisor % run == 0:
                return make.floordiv(make.cast(k.dtype, number), divisor // run)
        return part

    return visit.rewrite_expr(expr, changed)


def hoist_scales(func: PrimFunc, uid: int, run: int) -> tuple[PrimFunc, int]:
    """Also returns the uid of the block that sums each run."""
    found = locate.open_block(func, uid)
    block, count = found.node, len(found.node.axes)
    term, store = scaled_term(block, run), block.body
    if term is None or not isinstance(store, Store):
        why = f'"{block.name}" is no sum along one axis of products, in whole runs of {run} that '
        raise Refusal(block, why + "share a factor", f"index the scales by k // {run}")
    loops = [x for x in found.path[-count - 1 : -1] if isinstance(x, For) and not is_marked(x)]
    is_plain = {x.var: x.extent for x in loops} == {a.value: a.extent for a in block.axes}
    is_top = not any(isinstance(x, For | Block) for x in found.path[1 : -count - 1])
    is_closed = visit.variables(store.value).isdisjoint(x.var for x in loops)
    if len(loops) != count or not (is_plain and is_top and is_closed) or block.predicate != TRUE:
        why = f'"{block.name}" is not alone in a top-level nest with a plain loop for each axis'
        raise Refusal(block, why, "take this step before splitting or moving blocks")

    k = next(axis for axis in block.axes if axis.kind is AxisKind.REDUCE)
    runs = replace(k, extent=make.floordiv(k.extent, run))
    kept = [runs, *(axis for axis in block.axes if axis is not k)]
    sums = Buffer(f"{store.buffer.name}_runs", tuple(a.extent for a in kept), store.buffer.dtype)
    locate.check_allocatable(func, sums.shape, block)

    shapes = [*((a.var.name, a.extent) for a in kept), ("v_term", Const(run, k.var.dtype))]
    kinds = [AxisKind.SPATIAL] * count + [AxisKind.REDUCE]
    axes = [
        Axis(Var(name, n.dtype), kind, n, Var(f"ax{place}", n.dtype))
        for place, ((name, n), kind) in enumerate(zip(shapes, kinds, strict=True))
    ]
    at = tuple(axis.var for axis in axes[:-1])
    names: dict[Var, Expr] = {old.var: new for old, new in zip(kept, at, strict=True)}
    names[k.var] = make.add(make.mul(at[0], run), axes[-1].var)
    product = visit.substitute_expr(reduce(make.mul, term.factors), names)
    partial = Block(
        sums.name,
        tuple(axes),
        Store(sums, at, make.add(Load(sums, at), product)),
        Store(sums, at, make.cast(sums.dtype, 0)),
    )
    headers = [For(a.value, a.extent, partial) for a in axes if isinstance(a.value, Var)]

    scale = _by_runs(reduce(make.mul, term.scales), k.var, k.var, run)
    scaled = make.mul(Load(sums, tuple(axis.var for axis in kept)), scale)
    total = replace(
        block,
        axes=tuple(runs if axis is k else axis for axis in block.axes),
        body=replace(store, value=make.add(Load(store.buffer, store.indices), scaled)),
    )
    loops = [replace(x, extent=runs.extent) if x.var is k.value else x for x in loops]
    both = seq([nests.nested(headers, partial), nests.nested(loops, total)])
    return locate.with_root(func, visit.replace_at(found.path[:-count], both), [sums]), partial.uid
