"""Scans, and what any nest is called when its iterations depend on each other."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.auto.patterns.operator import Operator, as_operator, leading_loops
from looptir.ir import visit
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer
from looptir.ir.analysis.coverage import private_depth
from looptir.ir.analysis.dependence import prove_disjoint
from looptir.ir.analysis.reducers import as_update, is_float_sum
from looptir.ir.analysis.scans import Scan, looks_like_scan, read_scan
from looptir.ir.analysis.verdict import Proved
from looptir.ir.expr import Load
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, AxisKind, Block, For, Stmt, Store, is_marked, statements
from looptir.lowering.mapping.sum_in_levels import without_named_sums

SCAN = "a scan or recurrence"
SCATTER = "a scatter"


@dataclass(frozen=True)
class ScanNest:
    """A scan's block. `op` stores its state, and the streams are what moves with its terms."""

    op: Operator
    reads: tuple[Load, ...]
    writes: tuple[Load, ...]

    @staticmethod
    def of(block: Block, loops: tuple[For, ...] = ()) -> ScanNest:
        first, *further = (x for x in statements(block.init or NOTHING) if isinstance(x, Store))
        steps = {axis.var for axis in block.axes if axis.kind is AxisKind.REDUCE}
        stores = (x for x in visit.walk(block.body) if isinstance(x, Store))
        loads = (x for x in visit.mentions_in(block.body) if isinstance(x, Load))
        reads, writes = (
            tuple(x for x in dict.fromkeys(side) if visit.variables(x) & steps)
            for side in (loads, (Load(x.buffer, x.indices) for x in stores))
        )
        return ScanNest(Operator(block, loops, first, further=tuple(further)), reads, writes)

    @property
    def runs_along_terms(self) -> bool:
        """Whether the terms of a row are neighbours in memory."""
        op = self.op
        heaviest = max((*self.writes, *self.reads), key=op.footprint, default=None)
        return heaviest is None or not set(op.fastest_axes(heaviest)) & set(op.spatial)

    @property
    def can_be_staged(self) -> bool:
        """Whether each stream is one run of a buffer of its own."""
        streams = (*self.reads, *self.writes)
        is_apart = len({x.buffer for x in streams}) == len(streams) > 0
        steps = set(self.op.reduced)
        return is_apart and all(
            not visit.loads(*x.indices) and visit.variables(*x.indices[:-1]).isdisjoint(steps)
            for x in streams
        )


def as_scan(func: PrimFunc, nest: Stmt) -> ScanNest | None:
    """For a scan's block that is alone in a plain nest, with a whole loop for each axis."""
    loops, block = leading_loops(nest)
    if not isinstance(block, Block) or not looks_like_scan(block) or any(map(is_marked, loops)):
        return None
    whole = {loop.var: loop.extent for loop in loops}
    if len(loops) != len(block.axes) or whole != {a.value: a.extent for a in block.axes}:
        return None
    site = Site.of(func).inside(func.body).along([*loops, block])
    return ScanNest.of(block, loops) if isinstance(read_scan(func, block, site), Scan) else None


def dependent_kind(func: PrimFunc, nest: Stmt) -> str | None:
    """None if its iterations are apart, or only combine terms."""
    if (op := as_operator(nest)) and op.further:  # a reduction over tuples
        return None
    kind = None
    for buffer, found in by_buffer(accesses(without_named_sums(nest), Site.of(func))).items():
        writes = [access for access in found if access.is_write]
        if any(visit.loads(*access.exprs) for access in writes):
            return SCATTER
        if not writes or len(writes) == len(found):
            continue
        private = 0 if buffer in func.params else private_depth(found)
        for var in dict.fromkeys(v for access in writes for v in access.site.loop_vars[private:]):
            inside = [access for access in found if var in access.site.loop_vars]
            chooses = any(var in visit.variables(*access.exprs) for access in inside)
            combines = all(map(_combines, inside))
            if (chooses or not combines) and not isinstance(prove_disjoint(inside, var), Proved):
                kind = (kind or SCATTER) if combines else SCAN
    return kind


def may_hold_scan(func: PrimFunc, nest: Stmt) -> bool:
    """Whether it holds a recurrence, or a scatter to where a counter of its own points."""
    if (kind := dependent_kind(func, nest)) != SCATTER:
        return kind == SCAN
    writes = (x for x in accesses(nest, Site.of(func)) if x.is_write)
    counters = (load for write in writes for load in visit.loads(*write.exprs))
    return any(
        x.buffer in visit.buffers_written(nest) and not visit.loads(*x.indices) for x in counters
    )


def _combines(access: Access) -> bool:
    """Whether it is a plain store, or part of an update that may come in any order."""
    store = access.stmt
    is_own = isinstance(store, Store) and store.buffer is access.buffer
    return access.is_write or (is_own and bool(as_update(store) or is_float_sum(store)))
