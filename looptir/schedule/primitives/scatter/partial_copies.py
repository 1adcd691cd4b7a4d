"""`rfactor` of a scattered accumulation: each iteration of a loop gets a copy of the output."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.reducers import as_update
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, For, Store, seq
from looptir.schedule.analysis import locate
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.scatters import block_in, read_scatter, scatter_around


def scatters_by(func: PrimFunc, var: Var) -> bool:
    """Whether the loop's data choose the element."""
    nest = next(x for x in locate.find_loop(func, var).path if isinstance(x, For))
    scatter = read_scatter(nest)
    indices = (index for store in scatter.stores for index in store.indices) if scatter else ()
    return var in visit.variables(*visit.loads(*indices))


def partial_copies(func: PrimFunc, var: Var, factor_axis: int) -> tuple[PrimFunc, int]:
    found = locate.open_loop(func, var)
    nest, scatter = scatter_around(found)
    block, (store, *others) = scatter.block, scatter.stores
    update, output, rank = as_update(store), store.buffer, len(store.indices) + 1
    is_tested = any(load.buffer is output for load in visit.loads(*scatter.conditions))
    if others or is_tested or update is None:
        why = f'"{block.name}" does more than accumulate into {output.name}'
        raise Refusal(block, why, "use split_by_owner, which keeps the order")
    if not -rank <= factor_axis < rank:
        why = f"factor_axis {factor_axis} is not a dimension of the {rank} that the result has"
        raise Refusal(block, why, f"use one from {-rank} to {rank - 1}")

    def inserted(items: tuple[Expr, ...], item: Expr) -> tuple[Expr, ...]:
        return (*items[: factor_axis % rank], item, *items[factor_axis % rank :])

    def combined(element: Load, term: Expr) -> Store:
        return Store(element.buffer, element.indices, make.binary(update.op, element, term))

    partial = Buffer(f"{output.name}.rf", inserted(output.shape, found.node.extent), output.dtype)
    locate.check_allocatable(func, partial.shape, block)
    rows = [For(Var(f"ax{n}", x.dtype), x, NOTHING) for n, x in enumerate(output.shape)]
    point = tuple(row.var for row in rows)
    copy, part = Load(partial, inserted(point, var)), replace(found.node, body=NOTHING)
    own = combined(Load(partial, inserted(store.indices, var)), update.operand)
    nests = [
        block_in(
            [part, *rows], f"{block.name}_rf_init", Store(partial, copy.indices, update.identity)
        ),
        block_in(scatter.loops, f"{block.name}_rf", scatter.guarded(own)),
        block_in([*rows, part], block.name, combined(Load(output, point), copy), like=block),
    ]
    return nest.replaced_by(seq(nests), [partial]), locate.top_blocks(nests[1])[0].uid
