"""`zigzag`: an order in which long and short iterations alternate."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.independence import obstacle
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import Refusal, open_loop
from looptir.schedule.analysis.nest_index import accesses_to


def zigzag(func: PrimFunc, var: Var) -> PrimFunc:
    """Visit the iterations from both ends in turn: n - 1, 0, n - 2, 1, ..."""
    found = open_loop(func, var)
    loop = found.node
    nests.require_plain(loop)
    if visit.loads(loop.extent):
        why = f"the extent of {var.name} is read from memory"
        raise Refusal(loop, why, "give it a fixed extent, and its block a T.where")
    if reason := obstacle(func, loop, accesses_to(func, visit.buffers_written(loop))):
        raise Refusal(loop, reason, "zigzag a loop whose iterations are independent")
    values = {var: make.call("zigzag", var, loop.extent)}
    body = nests.rebound(loop.body, values, nests.ranges_inside(loop, found.ranges))
    return found.replaced_by(replace(loop, body=body))
