"""Scratch that several loops use, each for its own values, becomes a buffer for each loop."""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import replace
from functools import partial

from looptir.ir import visit
from looptir.ir.analysis.access import Site, accesses, by_buffer, common_loops
from looptir.ir.analysis.coverage import private_stretch
from looptir.ir.analysis.dependence import prove_disjoint
from looptir.ir.analysis.verdict import Proved
from looptir.ir.expr import Buffer
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, LoopKind, Store

_IN_ORDER = (LoopKind.SERIAL, LoopKind.UNROLLED)


def with_own_scratch(func: PrimFunc) -> PrimFunc:
    """Only for the loops that run side by side, and whose iterations would otherwise collide."""
    stores = Counter(x.buffer for x in visit.walk(func.body) if isinstance(x, Store))
    reused = [b for b, count in stores.items() if count > 1 and b not in func.params]
    while reused and (found := _first_collision(func, reused)):
        loop, buffer = found
        own = replace(buffer)
        path = visit.path_to(func.body, partial(operator.is_, loop))
        body = visit.replace_at(path, visit.redirect(loop, buffer, own))
        assert isinstance(body, Block)
        func = replace(func, body=replace(body, allocs=(*body.allocs, own)))
    return func


def _first_collision(func: PrimFunc, reused: list[Buffer]) -> tuple[For, Buffer] | None:
    everything = by_buffer(accesses(func.body, Site.of(func)))
    for buffer in reused:
        found = everything.get(buffer, [])
        shared = len(common_loops(found))
        writes = (access for access in found if access.is_write)
        loops = {x.var: x for write in writes for x in write.site.loops[shared:]}
        for loop in (loop for loop in loops.values() if loop.kind not in _IN_ORDER):
            inside = private_stretch(found, loop.var)
            if inside and not isinstance(prove_disjoint(inside, loop.var), Proved):
                return loop, buffer
    return None
