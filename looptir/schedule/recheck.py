"""What every step must leave intact, whatever else it does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from looptir.ir import visit
from looptir.ir.analysis.access import Site, sites
from looptir.ir.analysis.verdict import Refuted
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    DISTRIBUTE,
    PIPELINE,
    SPECIALIZE,
    TENSORIZE,
    AxisKind,
    Block,
    For,
    LoopKind,
    annotation,
)
from looptir.ir.text.limits import too_deep
from looptir.schedule.analysis.fragment_reach import recheck_fragment_reach
from looptir.schedule.analysis.locate import Refusal, top_blocks
from looptir.schedule.analysis.nest_index import changed_nests, nests_with
from looptir.schedule.primitives.loops.bind_parallel_vectorize import objection, require_kinds_hold
from looptir.schedule.primitives.tensorize.distribute import check_distributable
from looptir.schedule.primitives.tensorize.pipeline_specialize import check_producer, check_staging
from looptir.schedule.primitives.tensorize.tensorize import check_intrinsic

_IS_LOWERED_NEXT = ContextVar("is_lowered_next", default=False)


@contextlib.contextmanager
def lowered_next() -> Iterator[None]:
    """Leave it to lowering to find a fragment out of reach. That saves attention 0.4 s of steps."""
    token = _IS_LOWERED_NEXT.set(True)
    try:
        yield
    finally:
        _IS_LOWERED_NEXT.reset(token)


def recheck(old: PrimFunc, new: PrimFunc) -> None:
    """Refuse a step that undoes an earlier one's mapping to the hardware."""
    changed = changed_nests(old, new)
    for problem in filter(None, map(too_deep, changed)):
        why = f"the result could not be read back as a script, since {problem}"
        raise Refusal(None, why, "take fewer steps on this nest")
    nodes = [node for nest in changed for node in visit.walk(nest)]
    if any(isinstance(node, For | Block) and node.annotations for node in nodes):
        _recheck_annotations(old, new)
    if not _IS_LOWERED_NEXT.get():
        recheck_fragment_reach(old, new, changed)
    loops = [node for node in nodes if isinstance(node, For)]
    reducing = list(filter(_reduces_across_threads, loops))
    require_kinds_hold(new, reducing, "rfactor the loop, so that each thread has its own result")
    _recheck_independence(old, new, loops)


def is_accepted(func: PrimFunc, primitive: Callable[[PrimFunc], PrimFunc]) -> bool:
    try:
        recheck(func, primitive(func))
    except Refusal:
        return False
    return True


def _recheck_annotations(old: PrimFunc, new: PrimFunc) -> None:
    """Refuse a step that changed something, so that its annotation no longer holds."""
    untouched = {id(node) for nest in changed_nests(new, old) for node in visit.walk(nest)}
    nests, outside = changed_nests(old, new), Site.of(new).inside(new.body)
    for node, site in (found for nest in nests for found in sites(nest, outside)):
        if id(node) in untouched:
            continue
        try:
            if isinstance(node, Block) and (name := annotation(node, TENSORIZE)):
                check_intrinsic(str(name), node, site)
            if isinstance(node, For) and annotation(node, DISTRIBUTE):
                check_distributable(new, node)
            if isinstance(node, For) and annotation(node, PIPELINE):
                (check_producer if annotation(node, SPECIALIZE) else check_staging)(new, node)
        except Refusal as broken:
            why = f"it would undo an earlier tensorize, distribute or pipeline: {broken.why}"
            raise Refusal(broken.at, why, broken.instead) from None


def _recheck_independence(old: PrimFunc, new: PrimFunc, loops: Sequence[For]) -> None:
    """Refuse a step that makes the iterations of a parallel or vector loop collide."""
    kinds = (LoopKind.PARALLEL, LoopKind.VECTORIZED)
    for loop in (loop for loop in loops if loop.kind in kinds):
        same = (s for n in nests_with(old, loop.var) for s in visit.walk(n) if isinstance(s, For))
        was = next((other for other in same if other.var is loop.var and other.kind in kinds), None)
        if was is loop or not isinstance(objection(new, loop), Refuted):
            continue
        # A loop to which the script itself gives a wrong kind is for the build to report.
        if was is None or objection(old, was) is None:
            require_kinds_hold(new, [loop], f"leave {loop.var.name} serial, and pick another loop")


def _reduces_across_threads(loop: For) -> bool:
    if not (loop.thread or "").startswith("threadIdx."):
        return False
    axes = (a for block in top_blocks(loop) for a in block.axes if a.kind is AxisKind.REDUCE)
    return any(loop.var in visit.variables(axis.value) for axis in axes)
