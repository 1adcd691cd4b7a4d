"""A thread reaches only the elements of a fragment that it holds.

A layout covers the compacted buffer, so `build` has the last word. This refuses, with a witness,
what is sure to fail there.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from looptir.intrin.base import match
from looptir.intrin.tile import Mismatch
from looptir.ir.addressing import RegisterMap
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer, common_loops, sites
from looptir.ir.analysis.gemm import multiply_add
from looptir.ir.analysis.reducers import as_update, is_float_sum
from looptir.ir.arith import Sum, substitute_sum
from looptir.ir.expr import Buffer, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.layout import Fragment
from looptir.ir.stmt import DISTRIBUTE, TENSORIZE, Block, For, Stmt, Store, annotation
from looptir.ir.visit import buffers_read, children, loads
from looptir.schedule.analysis.locate import REPLAYING, Refusal
from looptir.schedule.analysis.nest_index import changed_nests

_WARP = 32  # Its lanes can reduce by shuffles.
_STEPS = (1, 2, 4, 8, 16, 32)  # A layout's digits have such strides.


def recheck_fragment_reach(old: PrimFunc, new: PrimFunc, changed: Sequence[Stmt]) -> None:
    """Refuse a step after which plain code brings together elements of different threads."""
    # A trace's later steps may add the copy that is missing.
    refusal = None if REPLAYING.get() else _first_refusal(new, changed)
    # A script may have been written so, and then takes steps to mend.
    if refusal and not _first_refusal(old, changed_nests(new, old)):
        raise refusal


def _first_refusal(func: PrimFunc, nests: Sequence[Stmt]) -> Refusal | None:
    reading = (nest for nest in nests if any(b.is_fragment for b in buffers_read(nest)))
    found = (_refusal_of(x, Site.of(func).inside(func.body)) for x in reading if _may_combine(x))
    return next(filter(None, found), None)


def _may_combine(stmt: Stmt, is_distributed: bool = False) -> bool:
    """A look at the text alone, which spares most steps of a GEMM the analysis."""
    if isinstance(stmt, Store):
        reads = loads(stmt.value, *stmt.indices)
        held = {x for x in (*reads, Load(stmt.buffer, stmt.indices)) if x.buffer.is_fragment}
        combines = len(held) > 1 or (bool(held) and any(x.buffer is stmt.buffer for x in reads))
        return combines and (is_distributed or not _is_gemm_of_buffers(stmt))
    if isinstance(stmt, Block) and annotation(stmt, TENSORIZE):
        return False
    if isinstance(stmt, Block) and stmt.init and not isinstance(stmt.body, Store):
        return True  # a reducer over a tuple, or one with a condition
    is_distributed |= isinstance(stmt, For) and bool(annotation(stmt, DISTRIBUTE))
    return any(_may_combine(child, is_distributed) for child in children(stmt))


def _refusal_of(nest: Stmt, site: Site) -> Refusal | None:
    found = accesses(nest, site)
    plain = [a for a in found if not any(annotation(b, TENSORIZE) for b in a.site.blocks)]
    stores = [list(group) for _, group in itertools.groupby(plain, lambda a: id(a.stmt))]
    stores = [store for store in stores if store[-1].is_write and _in_fragments(store)]
    suspects = [x for x in stores if len(_in_fragments(x)) > 1 and not _awaits_mma(x)]
    blocks = [list(group) for _, group in itertools.groupby(plain, lambda a: a.block.uid)]
    limits = [limit for block in blocks for limit in _limits(block)]
    if not suspects and not limits:
        return None
    layouts = _layouts(nest, site, stores)
    # Compaction leaves a fragment nothing of the loops that are around all of its uses.
    outer = {b: {x.var for x in common_loops(uses)} for b, uses in by_buffer(found).items()}
    for access, loop, lanes in limits:
        is_settled = access.buffer in layouts and loop not in outer[access.buffer]
        if is_settled and any((x or 0) >= lanes for x in _threads(access, layouts, loop)):
            how = "into registers" if lanes > 1 else "by other than one operator"
            what = f"reduces {access.buffer.name} along {loop.name} {how}, and the elements"
            return _refusal(access, what, "warps" if lanes > 1 else "threads")
    for store in suspects:
        elements = [access for access in _in_fragments(store) if access.buffer in layouts]
        whole = [x for x in elements if not layouts[x.buffer].replica_bits]
        for a, b in itertools.combinations(whole, 2):
            for loop in set(a.site.loop_vars) - outer[a.buffer] - outer[b.buffer]:
                pairs = zip(_threads(a, layouts, loop), _threads(b, layouts, loop), strict=True)
                if any(None not in pair and pair[0] != pair[1] for pair in pairs):
                    shown = (str(Load(x.buffer, x.written_indices)) for x in (a, b))
                    return _refusal(a, "uses {} with {}, and these".format(*shown), "threads")
    return None


def _in_fragments(store: list[Access]) -> list[Access]:
    """Its accesses to different elements of fragments, reads first."""
    return list({(a.buffer, a.indices): a for a in store if a.buffer.is_fragment}.values())


def _limits(block: list[Access]) -> Iterator[tuple[Access, Var, int]]:
    """A block's terms, each with a loop along which so many threads at most may hold them."""
    writes = [access for access in block if access.is_write and not access.site.in_init]
    results = {write.buffer for write in writes}
    old = [access for access in block if access.buffer in results and not access.is_write]
    if not old or not block[0].block.axes or _awaits_mma([*block, writes[-1]]):
        return
    moving = {var for write in writes for index in write.indices for var in index.variables}
    loops = writes[-1].site.loops
    is_operator = len(writes) == 1 and all(isinstance(access.stmt, Store) for access in old)
    if is_operator and (as_update(writes[0].stmt) or is_float_sum(writes[0].stmt)):
        if writes[0].buffer.scope == "global" or writes[0].buffer.is_shared:
            return
        along, lanes = [loop for loop in loops if loop.var not in moving], _WARP
    else:  # One thread has to run the innermost loops.
        along, lanes = [*itertools.takewhile(lambda x: x.var not in moving, reversed(loops))], 1
    terms = (access for access in block if access.buffer.is_fragment and not access.is_write)
    yield from ((term, loop.var, lanes) for term in terms for loop in along if not loop.thread)


def _awaits_mma(store: list[Access]) -> bool:
    """A GEMM on two buffers may yet be tensorized."""
    is_distributed = any(annotation(loop, DISTRIBUTE) for loop in store[-1].site.loops)
    return not is_distributed and _is_gemm_of_buffers(store[-1].stmt)


def _is_gemm_of_buffers(stmt: Stmt) -> bool:
    if (update := multiply_add(stmt, any_element=True)) is None:
        return False
    a, b = update.operands
    return isinstance(a, Load) and isinstance(b, Load) and a != b


def _layouts(nest: Stmt, site: Site, stores: list[list[Access]]) -> dict[Buffer, Fragment]:
    """Those that are settled already: by `set_layout`, by a GEMM, or by an elementwise store."""
    buffers = (access.buffer for store in stores for access in store)
    layouts = {b: b.layout for b in buffers if isinstance(b.layout, Fragment)}
    tiles = [(x, at) for x, at in sites(nest, site) if isinstance(x, Block)]
    for block, where in tiles:
        if name := annotation(block, TENSORIZE):
            try:
                intrinsic, tile = match(str(name), block, where)
                layouts = intrinsic.layouts(tile) | layouts
            except Mismatch:  # The shape before compaction may be the cause.
                continue
    for store in stores:
        *reads, write = store
        for read in (a for a in reads if a.buffer in layouts and a.indices == write.indices):
            if write.buffer.is_fragment and not _is_operand(write.buffer, stores):
                layouts.setdefault(write.buffer, layouts[read.buffer])
    return layouts


def _is_operand(buffer: Buffer, stores: list[list[Access]]) -> bool:
    """Whether a GEMM that is not tensorized yet may give it another layout."""
    return any(a.buffer is buffer for store in stores if _awaits_mma(store) for a in store)


def _threads(access: Access, layouts: dict[Buffer, Fragment], loop: Var) -> list[int | None]:
    """Who holds the element, where known, at some values of `loop`, if thread 0 has the first."""
    ranges = access.site.loop_ranges
    registers = RegisterMap(replace(access.buffer, shape=(), layout=layouts[access.buffer]), ranges)
    zeros = dict.fromkeys(access.site.loop_vars, Sum())

    def thread(step: int) -> int | None:
        there, first = ({**zeros, loop: Sum.of(value)} for value in (step, 0))
        moved = [
            substitute_sum(index, there, ranges) - substitute_sum(index, first, ranges)
            for index in access.indices
        ]
        return registers.thread(moved).constant

    extent = ranges.extents[loop].constant
    return [thread(step) for step in _STEPS if extent is None or step < extent]


def _refusal(access: Access, what: str, holders: str) -> Refusal:
    block, name = access.block, access.buffer.name
    return Refusal(
        block,
        f'block "{block.name}" {what} are in the registers of different {holders}',
        f'first give it a copy in shared memory, with cache_read("{block.name}", "{name}", '
        '"shared"); both then go under the loop of one warp or warpgroup',
    )
