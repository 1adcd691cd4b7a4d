"""Cutting a function into kernels, each checked against the hardware and ready for the passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from looptir.ir.analysis.access import Site
from looptir.ir.analysis.empty import with_lone_inits
from looptir.ir.arith.widths import with_exact_axes
from looptir.ir.expr import Buffer, Const, Var
from looptir.ir.function import PrimFunc
from looptir.ir.lowered.kernel import Needs
from looptir.ir.lowered.limits import Limits
from looptir.ir.stmt import Block, For, Stmt
from looptir.ir.threads.lockstep import lockstep_loop
from looptir.ir.visit import buffers_written, walk
from looptir.lowering.kernel_ir import KernelIR, build_error
from looptir.lowering.mapping.annotations import apply_annotations
from looptir.lowering.mapping.cross_thread_reduction import split_reductions
from looptir.lowering.mapping.cross_thread_scan import SplitScans, split_scans
from looptir.lowering.mapping.erase_blocks import erase_blocks
from looptir.lowering.mapping.hardware_axes import LANE_AXIS, find_axes
from looptir.lowering.mapping.host_loops import Nest, kernel_nests
from looptir.lowering.mapping.lone_statements import place_lone_statements
from looptir.lowering.mapping.sharing import Sharing
from looptir.lowering.mapping.written_kernels import join_in_place
from looptir.lowering.memory.reused_scratch import with_own_scratch
from looptir.lowering.threads import HardwareAxis, Threads
from looptir.lowering.walks import buffers_in
from looptir.lowering.widths import size_assumptions, size_limit


def start_kernels(
    func: PrimFunc, limits: Limits | None, needs: Needs, dependent_launch: bool
) -> Iterator[KernelIR]:
    """On a GPU each top-level nest is a kernel. On the CPU the whole function is one."""
    scheduled, func = func, apply_annotations(with_own_scratch(func), limits is not None)
    scans = split_scans(func) if limits else SplitScans(func)
    func = scans.func
    root = func.body
    outermost = Site.of(func).inside(root)
    found = kernel_nests(func) if limits else [Nest(root.body, outermost)]
    nests = [nest.body for nest in found]
    users = Counter(buffer for nest in nests for buffer in buffers_in(nest))
    lasting = frozenset((*func.buffers, *(buffer for buffer, count in users.items() if count > 1)))
    lasting |= scans.statuses
    for buffer in (buffer for buffer in users if buffer in lasting and buffer.scope != "global"):
        first = next(nest for nest in nests if buffer in buffers_in(nest))
        raise build_error(
            scheduled,
            first,
            f'{buffer.name} is in "{buffer.scope}" memory, which ends with its kernel, but it is '
            "a parameter or is used by another top-level nest",
            "bring its blocks under one loop with compute_at or reverse_compute_at",
        )
    needs.assumptions |= size_assumptions(func, limits)
    for number, (nest, site) in enumerate(found):
        threads = Threads((HardwareAxis(LANE_AXIS, Var("lane"), Const(1)),))
        grid: tuple[HardwareAxis, ...] = ()
        name = func.name if len(nests) == 1 else f"{func.name}_{_label(nest, number)}"
        partials: frozenset[Buffer] = frozenset()
        if limits:
            threads, grid = find_axes(scheduled, nest, outermost, limits)
        nest = with_lone_inits(nest, site)
        if lockstep := lockstep_loop(nest):
            if not limits:
                why = "this kernel's threads work together, through barriers or shared memory"
                raise build_error(scheduled, lockstep, why, 'build for "cuda" or "cuda-sim"')
            nest, partials = join_in_place(scheduled, nest, site)
        elif limits:
            nest, partials = split_reductions(func, nest, site)
        if site.loop_ranges.sizes:
            nest = with_exact_axes(nest, site.loop_ranges, size_limit(limits), {})
        variables = {axis.name: axis.var for axis in (*threads.axes, *grid)} if limits else {}
        loops = (node for node in walk(nest) if isinstance(node, For))
        renamed = {loop.var: variables[loop.thread] for loop in loops if loop.thread in variables}
        sharing = Sharing(
            scheduled,
            nest,
            site,
            limits is not None,
            lasting,
            partials | scans.partials,
            scans.compacted,
        )
        sharing.check()
        sharing = place_lone_statements(sharing, (*threads.axes, *grid), needs)
        yield KernelIR(
            scheduled,
            name,
            erase_blocks(sharing, renamed),
            limits,
            threads,
            grid,
            sharing.storage(renamed),
            frozenset(buffer for buffer in buffers_written(nest) if buffer.scope == "global"),
            needs,
            dependent_launch,
            repeats=tuple((loop.var, loop.extent) for loop in site.loops),
            as_written=bool(lockstep) or sharing.as_written,
            lockstep=bool(lockstep),
            claimed=frozenset(sharing.claimed),
        )


def _label(nest: Stmt, number: int) -> str:
    names = [node.name for node in walk(nest) if isinstance(node, Block)]
    return f"{number}_{names[-1]}" if names else str(number)
