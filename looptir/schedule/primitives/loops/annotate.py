"""`annotate` and `unannotate`. Lowering acts on the keys that it knows, and ignores the rest."""

from __future__ import annotations

from looptir.ir import stmt
from looptir.ir.annotations import misuse
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import AnnotationValue, Block, For, annotation
from looptir.schedule.analysis.locate import Located, Refusal, find

# These stand for checked steps, so only those steps set them.
_OWN_KEYS = {
    stmt.TENSORIZE: "tensorize",
    stmt.PIPELINE: "pipeline",
    stmt.SPECIALIZE: "specialize",
    stmt.DISTRIBUTE: "distribute",
    stmt.TURNS: "bind",
    stmt.LOCKSTEP: "T.tvm_storage_sync in the script",
}


def annotate(func: PrimFunc, target: Var | int, key: str, value: AnnotationValue) -> PrimFunc:
    found = _find(func, target, key)
    if problem := misuse(found.node, key, value):
        raise Refusal(found.node, *problem)
    return found.annotated(key, value)


def unannotate(func: PrimFunc, target: Var | int, key: str) -> PrimFunc:
    found = _find(func, target, key)
    node = found.node
    if annotation(node, key) is None:
        keys = [name for name, _ in node.annotations if name not in _OWN_KEYS]
        raise Refusal(node, f"it has no annotation {key!r}", f"one of {keys}" if keys else "")
    return found.annotated(key, None)


def _find(func: PrimFunc, target: Var | int, key: str) -> Located[For | Block]:
    if key in _OWN_KEYS:
        why = f"the key {key!r} is looptir's own record of a checked step"
        raise Refusal(None, why, f"call {_OWN_KEYS[key]}, or choose another key")
    return find(func, target)
