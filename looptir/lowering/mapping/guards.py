"""Moving the conditions that a whole tile shares to the outside of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from looptir.intrin.staging import effects_in
from looptir.ir import make
from looptir.ir.arith import Ranges, Sum, as_facts, fact_to_expr, simplify_condition
from looptir.ir.expr import Var
from looptir.ir.stmt import (
    NOTHING,
    Block,
    For,
    If,
    Let,
    Pipeline,
    PipelinePart,
    Seq,
    Stmt,
)
from looptir.ir.visit import children, map_children, walk, with_children
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import ranges_inside, when


def hoist_guards(kernel: KernelIR) -> KernelIR:
    """A guard rises only if all threads agree on it, since barriers come later."""
    virtual = {node.var for node in walk(kernel.body) if isinstance(node, For) and node.thread}
    held = (kernel.threads.variables - {kernel.threads.ping_pong}) | virtual
    if kernel.cluster and any(effects.multicasts for effects in effects_in(kernel.body)):
        held |= {kernel.cluster.var}  # One past the edge still loads its share for its partners.
    body, facts = _rise(kernel.body, kernel.ranges, held)
    return kernel.with_body(drop_known_guards(_guarded(body, facts, kernel.ranges), kernel.ranges))


def _rise(
    stmt: Stmt, ranges: Ranges, held: Collection[Var], pipelined: bool = False
) -> tuple[Stmt, list[Sum]]:
    """The statement, and facts without which it does nothing."""
    inner = ranges.without_facts()
    if isinstance(stmt, For):
        inner = ranges_inside(stmt, stmt.body, inner)
    staged = isinstance(stmt, Pipeline) and stmt.depth is not None
    parts = [
        _rise(child, inner, held, staged or (pipelined and isinstance(child, PipelinePart)))
        for child in children(stmt)
    ]
    rising = [f for f in parts[0][1] if all(f in facts for _, facts in parts)] if parts else []
    if isinstance(stmt, For | Let):
        rising = [fact for fact in rising if stmt.var not in fact.variables]
    if isinstance(stmt, PipelinePart) and not pipelined:
        rising = []
    if isinstance(stmt, If) and stmt.otherwise is None:
        own, _ = as_facts([stmt.condition], inner)
        rising += [f for f in own if f.variables.isdisjoint(held) and not f.reads_memory]

    # A pipeline takes its body apart, and a collective block needs its loops directly nested.
    wrap_each = isinstance(stmt, Seq | PipelinePart) and pipelined
    if isinstance(stmt, Block):
        return stmt, rising
    new = [
        child
        if staged or isinstance(child, PipelinePart)
        else _guarded(child, [f for f in facts if wrap_each or f not in rising], inner)
        for child, facts in parts
    ]
    return with_children(stmt, new), list(dict.fromkeys(rising))


def _guarded(stmt: Stmt, facts: Sequence[Sum], ranges: Ranges) -> Stmt:
    return when(make.all_of(fact_to_expr(fact, ranges) for fact in facts), stmt)


def drop_known_guards(stmt: Stmt, ranges: Ranges) -> Stmt:
    if isinstance(stmt, If):
        stmt = replace(stmt, condition=simplify_condition(stmt.condition, ranges))
    new = map_children(stmt, lambda c: drop_known_guards(c, ranges_inside(stmt, c, ranges)))
    if isinstance(new, If):
        return when(new.condition, new.then, new.otherwise)
    return NOTHING if isinstance(new, For | Block) and new.body == NOTHING else new
