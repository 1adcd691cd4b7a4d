"""Putting a kernel that a script wrote for threads in the terms of any other."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir.analysis.access import Site
from looptir.ir.analysis.combiner import assigned
from looptir.ir.analysis.reducers import block_reducers
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    NOTHING,
    PIPELINE,
    STAGES,
    THREAD_AXES,
    Barrier,
    Block,
    For,
    Reach,
    Stmt,
    annotation,
    new_block_uid,
    seq,
)
from looptir.ir.threads.lockstep import reduced_indices
from looptir.ir.visit import own_exprs, substitute_expr, with_own_exprs
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.mapping.all_reduce import all_reduce
from looptir.lowering.walks import replace_outermost


def join_in_place(func: PrimFunc, nest: Stmt, site: Site) -> tuple[Stmt, frozenset[Buffer]]:
    """Threads combine their terms wherever a block reduces across them.

    With the nest come the buffers of their partial results.
    """
    partials: set[Buffer] = set()

    def change(stmt: Stmt, where: Site) -> Stmt | None:
        if isinstance(stmt, Barrier) and stmt.reach is Reach.GROUP:
            return NOTHING  # A warp need not be a group. Those that memory needs come later.
        if isinstance(stmt, For) and (annotation(stmt, PIPELINE) or annotation(stmt, STAGES)):
            why = "a pipeline reorders statements, and this kernel's threads rely on their order"
            raise build_error(func, stmt, why, "write the prefetch out in the script")
        if not isinstance(stmt, Block):
            return None
        feeding = reduced_indices(stmt, where)
        bound = [x for x in where.loops if x.thread in THREAD_AXES and x.var in feeding]
        if not bound:
            return None
        joined = _joined(func, stmt, where, bound)
        partials.update(joined.allocs)
        return joined

    return replace_outermost(nest, site, change), frozenset(partials)


def _joined(func: PrimFunc, block: Block, site: Site, bound: list[For]) -> Block:
    reducers = block_reducers(block)
    if not isinstance(reducers, tuple):
        raise build_error(func, block, reducers.why, "give it an associative combiner")
    if bound[1:] and not all(reducer.combiner.commutes for reducer in reducers):
        why = (
            f'the terms of "{block.name}" must keep their order, so one thread axis can share them'
        )
        raise build_error(func, block, why, "reduce along one axis, and then along the other")
    shares = [
        (x, [Load(Buffer("partial", (), y.dtype, "local"), ()) for y in x.combiner.identity])
        for x in reducers
    ]
    clear = seq(assigned(held, reducer.combiner.identity) for reducer, held in shares)
    own = replace(block, init=None, body=seq(reducer.step(held) for reducer, held in shares))
    axes = tuple(str(loop.thread) for loop in bound)
    join = all_reduce(block, [(held, reducer.combiner) for reducer, held in shares], axes)
    merged = (assigned(x.elements, x.merged(x.elements, held)) for x, held in shares)
    # Every thread then does what the first one would, with the terms of all.
    first: dict[Var, Expr] = {loop.var: Const(0, loop.var.dtype) for loop in bound}
    header = [substitute_expr(site.resolve(expr), first) for expr in own_exprs(block)]
    store = with_own_exprs(replace(block, body=seq(merged), uid=new_block_uid()), header)
    allocs = tuple(partial.buffer for _, held in shares for partial in held)
    return Block(block.name, (), seq([clear, own, join, store]), allocs=allocs)
