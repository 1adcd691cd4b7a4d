"""`rolling_update`: a sum moves into the loop of a reduction that it depends on."""

from __future__ import annotations

from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import LoopKind
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nests import describe_kind
from looptir.schedule.primitives.reduction import dependent


def rolling_update(
    func: PrimFunc, block: int, loop: Var, headroom: int = 1
) -> tuple[PrimFunc, int]:
    """Add a tile of terms in each iteration, after repairing the sum of the earlier ones."""
    move = dependent.ready_to_move(func, block, loop)
    others = [x for x in dependent.reductions_under(move) if dependent.carrying_loops(move, x)]
    if not others:
        why = f"no reduction goes on from one iteration of {loop.name} to the next"
        instead = "choose a reduce loop; after rfactor use split_k_update, else reverse_compute_at"
        raise Refusal(move.loop, why, instead)
    for carrying in (each for other in others for each in dependent.carrying_loops(move, other)):
        if carrying.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED):
            why = f"{carrying.var.name} is {describe_kind(carrying)}, but repairs run in order"
            raise Refusal(carrying, why, "rfactor that loop, and use split_k_update")
    return dependent.fused(move, others, "rolling", headroom)
