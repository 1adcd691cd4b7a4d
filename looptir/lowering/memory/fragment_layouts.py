"""Giving every fragment a layout: the one that its instructions need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir.addressing import RegisterMap
from looptir.ir.analysis.access import Access, accesses, sites
from looptir.ir.arith import Sum
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Buffer, Const
from looptir.ir.layout import Fragment, Mode, fragment
from looptir.ir.stmt import Distributed, TileOp
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.threads import WARP

MAX_REGISTERS = 255


def lay_out_fragments(kernel: KernelIR) -> KernelIR:
    fragments = [buffer for buffer in kernel.storage if buffer.is_fragment]
    layouts = {b: b.layout for b in fragments if isinstance(b.layout, Fragment)}
    nests: list[list[Access]] = []
    for block, site in sites(kernel.body, kernel.site) if fragments else ():
        if isinstance(block, TileOp):
            with kernel.matched(block, site) as (intrinsic, tile):
                layouts = intrinsic.layouts(tile) | layouts
        elif isinstance(block, Distributed):
            nests.append([a for a in accesses(block, site) if a.buffer.is_fragment])
    while _spread_layouts(nests, layouts) or _project_layouts(nests, layouts):
        pass
    for buffer in fragments:
        layout = layouts.get(buffer) or _nominal_layout(kernel, buffer)
        if layout.rank > len(buffer.shape):
            why = f"{buffer.name} has fewer dimensions than its layout {layout!r}"
            raise kernel.error(None, why, "a layout over the buffer's own axes")
        laid_out = replace(buffer, layout=layout)
        if (count := register_count(laid_out, kernel)) > MAX_REGISTERS:
            raise kernel.error(
                None,
                f"{buffer.name} takes {count} registers of each thread, and the limit is "
                f"{MAX_REGISTERS}; what is live at once is {tuple(map(str, buffer.shape))}",
                "shrink the tile, split it over more warps or warpgroups, or move the blocks that "
                f"fill and read {buffer.name} into the loop that is bound to them",
            )
        kernel = kernel.with_buffer(buffer, laid_out)
    return kernel


def register_count(buffer: Buffer, kernel: KernelIR) -> int:
    return -(-RegisterMap(buffer, kernel.ranges).size * buffer.dtype.bytes // 4)


def _spread_layouts(nests: list[list[Access]], layouts: dict[Buffer, Fragment]) -> bool:
    """Fragments that one nest combines element by element must be held alike."""
    before = len(layouts)
    for nest in nests:
        for known in (access for access in nest if access.buffer in layouts):
            rank = layouts[known.buffer].rank
            for other in nest if not layouts[known.buffer].replica_bits else ():
                if other.indices[-rank:] == known.indices[-rank:]:
                    layouts.setdefault(other.buffer, layouts[known.buffer])
    return len(layouts) > before


def _project_layouts(nests: list[list[Access]], layouts: dict[Buffer, Fragment]) -> bool:
    """A row's value is held by every thread that holds a part of the row."""
    before = len(layouts)
    for nest in nests:
        for known in (access for access in nest if access.buffer in layouts):
            for other in (access for access in nest if access.buffer not in layouts):
                if layout := projected(layouts[known.buffer], known.indices, other.indices):
                    layouts[other.buffer] = layout
    return len(layouts) > before


def projected(layout: Fragment, source: Sequence[Sum], target: Sequence[Sum]) -> Fragment | None:
    """The layout for indices that are some of `source`, in any order."""
    if any(index.terms and (index not in source or target.count(index) > 1) for index in target):
        return None

    def moved(mode: Mode) -> Mode:
        index = source[mode.axis] if mode.stride and -mode.axis <= len(source) else Sum()
        if index.terms and index in target:
            return mode._replace(axis=target.index(index) - len(target))
        return Mode(mode.extent, -1, 0)

    registers = (mode for mode in map(moved, layout.registers) if mode.stride)
    try:
        return Fragment(tuple(map(moved, layout.threads)), tuple(registers))
    except ScriptError:  # Two axes of the source have one index, as on a diagonal.
        return None


def _nominal_layout(kernel: KernelIR, buffer: Buffer) -> Fragment:
    """A "warp" buffer that no instruction lays out is indexed by (lane, slot), or by lane."""
    if buffer.scope == "warp":
        for axis in (-2, -1):
            if len(buffer.shape) >= -axis and buffer.shape[axis] == Const(WARP):
                return fragment([(WARP, axis, 1)], [])
    raise kernel.error(
        None,
        f'{buffer.name} is in "{buffer.scope}" registers, but no instruction says which thread '
        "holds which element",
        "tensorize the GEMM that uses it, set_layout with lt.layout.fragment(...), "
        'or use "local" or "shared" memory',
    )
