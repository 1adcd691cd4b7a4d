"""Ping-pong within a step: one warpgroup's GEMMs run under the others' arithmetic."""

from __future__ import annotations

from looptir.intrin.ptx.sync import NAMED_BARRIER, NAMED_BARRIER_ARRIVE
from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.expr import Expr
from looptir.ir.lowered.helper import Helper
from looptir.ir.stmt import Acquire, Async, Invoke, Seq, Stmt, seq, statements
from looptir.ir.visit import map_children, walk
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.threads import WARPGROUP
from looptir.lowering.walks import divergence, when


def _is_in_turn(stmt: Stmt) -> bool:
    return isinstance(stmt, Async) and stmt.in_turn


def take_turns(kernel: KernelIR) -> KernelIR:
    """A token goes round by named barriers. Its holder issues the GEMMs that stand together."""
    first = next(filter(_is_in_turn, walk(kernel.body)), None)
    if first is None:
        return kernel
    threads, group = kernel.threads, kernel.threads.axes[-1]
    if len(threads.axes) != 2 or group.size < 2 or threads.ping_pong:
        why = "ping-pong within a step needs two or more warpgroups that all take each step"
        raise kernel.error(first, why, 'bind a loop to "warpgroup", without turns=True')

    def token(helper: Helper, holder: Expr) -> Invoke:
        return Invoke(helper, (make.add(holder, threads.spare_barrier),), (2 * WARPGROUP,))

    take = token(NAMED_BARRIER, group.var)
    give = token(NAMED_BARRIER_ARRIVE, make.floormod(make.add(group.var, 1), group.size))

    def visit(stmt: Stmt, site: Site) -> Stmt:
        if not isinstance(stmt, Seq) and not _is_in_turn(stmt):
            return map_children(stmt, lambda child: visit(child, site.inside(stmt, child)))
        members: list[Stmt] = []
        for member in statements(stmt):
            if not _is_in_turn(member):
                members.append(visit(member, site))
                continue
            if condition := divergence(site, threads.variables):
                why = f"each warpgroup must take its turn here, but it depends on {condition}"
                raise kernel.error(member, why, "pad to whole tiles, or leave ping_pong out")
            last = next(
                (n for n, x in enumerate(members[::-1], 1) if not isinstance(x, Acquire)), 0
            )
            if last and members[-last] is give:
                del members[-last]
            else:
                members.append(take)
            members += (member, give)
        return seq(members)

    starts, ends = (make.equal(group.var, number) for number in (group.size - 1, 0))
    return kernel.with_body(
        seq([when(starts, give), visit(kernel.body, kernel.site), when(ends, take)])
    )
