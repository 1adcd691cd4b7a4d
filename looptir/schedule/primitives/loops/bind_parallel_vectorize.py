"""`bind`, `parallel`, `vectorize`, `unroll` and `serial`: how a loop's iterations run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir import visit
from looptir.ir.analysis.access import Access, by_buffer
from looptir.ir.analysis.independence import Sharing, classify_loop
from looptir.ir.analysis.reducers import prove_reduction_over
from looptir.ir.analysis.scans import Scan, looks_like_scan, read_scan
from looptir.ir.analysis.verdict import PROVED, Proved, Refuted, Unknown, Verdict
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    BINDABLE_AXES,
    GRID_AXES,
    THREAD_AXES,
    TURNS,
    For,
    LoopKind,
    with_annotation,
)
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import Located, Refusal, find_block, open_block, open_loop
from looptir.schedule.analysis.nest_index import accesses_to

STEP_FOR_KIND = {
    LoopKind.PARALLEL: "parallel",
    LoopKind.VECTORIZED: "vectorize",
    LoopKind.UNROLLED: "unroll",
}
_ALTERNATIVES_TRIED = 6


def serial(func: PrimFunc, target: Var | int) -> PrimFunc:
    if isinstance(target, Var):
        return set_kind(func, target, LoopKind.SERIAL)
    for node in visit.walk(open_block(func, target).node):
        if isinstance(node, For) and node.kind is not LoopKind.SERIAL:
            func = set_kind(func, node.var, LoopKind.SERIAL)
    return func


def bind(func: PrimFunc, loop: Var, thread_axis: str, turns: bool = False) -> PrimFunc:
    if thread_axis not in BINDABLE_AXES:
        instead = f"one of {', '.join(BINDABLE_AXES)}"
        raise Refusal(None, f"{thread_axis!r} is no thread axis", instead)
    if turns and thread_axis != "warpgroup":
        raise Refusal(None, "only warpgroups can ping-pong", 'bind the loop to "warpgroup"')
    return set_kind(func, loop, LoopKind.THREAD_BINDING, thread_axis, turns)


def set_kind(
    func: PrimFunc, var: Var, kind: LoopKind, thread: str | None = None, turns: bool = False
) -> PrimFunc:
    found = open_loop(func, var)
    annotations = with_annotation(found.node.annotations, TURNS, turns or None)
    wanted = replace(found.node, kind=kind, thread=thread, annotations=annotations)
    if wanted == found.node:
        return func
    if reason := objection(func, wanted):
        raise Refusal(found.node, reason, _alternative(found, wanted))
    return found.replaced_by(wanted)


def objection(func: PrimFunc, loop: For) -> Refuted | Unknown | None:
    """Why the loop of `func` with this variable cannot run as `loop`'s kind says, if it cannot."""
    if loop.kind in (LoopKind.SERIAL, LoopKind.UNROLLED):
        return None
    everything = accesses_to(func, visit.buffers_written(loop))
    # Reductions are settled first, which spares the search for two iterations that collide.
    reductions: dict[Buffer, Verdict] = {}
    if loop.thread is not None and loop.thread.startswith("threadIdx."):
        inside = by_buffer(a for a in everything if loop.var in a.site.loop_vars)
        reductions = {b: prove_reduction_over(found, loop.var) for b, found in inside.items()}
    scanned = _scanned(func, loop, everything) if loop.thread in GRID_AXES + THREAD_AXES else {}
    reductions |= scanned
    others = [a for a in everything if not isinstance(reductions.get(a.buffer), Proved)]
    reasons = []
    for buffer, answer in classify_loop(func, loop, others).items():
        if isinstance(answer, Sharing):
            continue
        if isinstance(verdict := reductions.get(buffer), Refuted | Unknown):
            kind = "scan" if buffer in scanned else "reduction"
            answer = replace(answer, why=f"{answer.why};\nit is no {kind}, as {verdict.why}")
        reasons.append(answer)
    return min(reasons, key=lambda reason: isinstance(reason, Unknown), default=None)


def _scanned(func: PrimFunc, loop: For, everything: Sequence[Access]) -> dict[Buffer, Verdict]:
    """For the state of each block under the loop that looks like a scan, whether it is one."""
    verdicts: dict[Buffer, Verdict] = {}
    for access in everything:
        site = access.site
        if site.in_init and loop.var in site.loop_vars and looks_like_scan(access.block):
            scan = read_scan(func, access.block, find_block(func, access.block.uid).site)
            if not isinstance(scan, Scan):
                verdicts[access.buffer] = scan
            elif access.is_write and any(each.var is loop.var for each in scan.loops):
                verdicts |= dict.fromkeys([access.buffer, *scan.compacted], PROVED)
    return verdicts


def require_kinds_hold(func: PrimFunc, loops: list[For], instead: str) -> None:
    """Loops that have moved, or whose surroundings have, must still suit their kinds."""
    for loop in loops:
        if reason := objection(func, loop):
            why = f"loop {loop.var.name} is {nests.describe_kind(loop)}, and then {reason.why}"
            raise Refusal(loop, replace(reason, why=why), instead)


def _alternative(found: Located[For], wanted: For) -> str:
    around = [stmt for stmt in found.path[-2::-1] if isinstance(stmt, For)]
    within = [stmt for stmt in visit.walk(found.node.body) if isinstance(stmt, For)]
    serial = [loop for loop in around + within if loop.kind is LoopKind.SERIAL and loop.extent != 1]
    for other in serial[:_ALTERNATIVES_TRIED]:
        everything = accesses_to(found.func, visit.buffers_written(other))
        answers = classify_loop(found.func, other, everything).values()
        if all(isinstance(answer, Sharing) for answer in answers):
            name = other.var.name
            call = STEP_FOR_KIND.get(wanted.kind)
            step = f"{call}({name})" if call else f'bind({name}, "{wanted.thread}")'
            return f"{step}, whose iterations are independent"
    return (
        "leave the loop serial; if it is a reduction, rfactor makes its iterations independent, "
        "and if it is a scan, infer_scan and decompose_scan do"
    )
