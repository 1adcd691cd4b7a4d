"""Reading a kernel's grid and threads off its bound loops."""

from __future__ import annotations

import math

from looptir.intrin.staging import intrinsic_of
from looptir.ir.analysis.access import Site, sites
from looptir.ir.arith import to_expr
from looptir.ir.expr import Const, Var
from looptir.ir.function import PrimFunc
from looptir.ir.layout import Fragment
from looptir.ir.lowered.limits import Limits
from looptir.ir.stmt import (
    DISTRIBUTE,
    GRID_AXES,
    SPECIALIZE,
    TABLE,
    THREAD_AXES,
    TURNS,
    Block,
    For,
    LoopKind,
    Report,
    Stmt,
    Store,
    annotation,
)
from looptir.ir.visit import buffers_written, walk
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.threads import WARP, WARPGROUP, HardwareAxis, Threads
from looptir.lowering.walks import buffers_in

LANE_AXIS = "threadIdx.x"
MAX_CLUSTER = 8
_GROUP_SIZES = {"warp": WARP, "warpgroup": WARPGROUP}
_VARIABLE_NAMES = {"warp": "warp", "warpgroup": "warpgroup", "cluster.x": "cluster_rank"}
_DEFAULT_LANES = 128  # for `distribute` in a kernel that binds no thread
_MAX_THREADS_Z = 64


def find_axes(
    func: PrimFunc, body: Stmt, site: Site, limits: Limits
) -> tuple[Threads, tuple[HardwareAxis, ...]]:
    """The threads of a thread block, and the axes of the grid."""
    bound: dict[str, HardwareAxis] = {}
    first: dict[str, For] = {}
    for loop, where in sites(body, site):
        if isinstance(loop, For) and loop.kind is LoopKind.PARALLEL:
            why = f"loop {loop.var.name} is parallel, which means CPU threads"
            raise build_error(func, loop, why, 'bind it to "blockIdx.x" or "threadIdx.x"')
        if isinstance(loop, For) and loop.thread in GRID_AXES + THREAD_AXES:
            assert loop.thread is not None
            axis = _axis(func, loop, where)
            _check_agrees(func, loop, axis, bound.setdefault(loop.thread, axis), first)
            first.setdefault(loop.thread, loop)
    grid = tuple(bound[name] for name in GRID_AXES if name in bound)
    _check_grid_encloses(func, body, site, [first[axis.name] for axis in grid])

    lanes = _lane_count(func, body, bound)
    only_reports = not buffers_written(body) and any(isinstance(x, Report) for x in walk(body))
    is_table = (
        isinstance(body, For) and isinstance(body.body, Block) and annotation(body.body, TABLE)
    )
    if not bound and lanes is None and not only_reports and not is_table:
        raise build_error(
            func,
            body,
            "no loop of this nest is bound to thread blocks or threads",
            'bind loops to "blockIdx.x" and "threadIdx.x" (add_unit_loop makes one where there '
            'is none), compute_at the nest into another, or build for target="c"',
        )
    lane = HardwareAxis(LANE_AXIS, Var("lane"), Const(lanes or 1))
    if LANE_AXIS in bound and not any(buffer.is_fragment for buffer in buffers_in(body)):
        lane = bound[LANE_AXIS]
    others = [bound[name] for name in THREAD_AXES[1:] if name in bound]
    loops = [node for node in walk(body) if isinstance(node, For)]
    count = math.prod(axis.size for axis in (lane, *others))
    producers = 0
    if any(annotation(loop, SPECIALIZE) for loop in loops):
        producers = WARPGROUP if count % WARPGROUP == 0 else WARP
    turns = next((bound[str(x.thread)].var for x in loops if annotation(x, TURNS)), None)
    threads = Threads((lane, *others), producers, turns)
    _check_limits(func, threads, bound, first, limits)
    return threads, grid


def _axis(func: PrimFunc, loop: For, site: Site) -> HardwareAxis:
    assert loop.thread is not None
    extent = site.normalize(loop.extent)
    may_be_symbolic = loop.thread.startswith("blockIdx") and not extent.reads_memory
    if extent.terms and not (may_be_symbolic and extent.variables.isdisjoint(site.loop_vars)):
        why = f"the extent of {loop.var.name}, bound to {loop.thread}, is not known at the launch"
        raise build_error(func, loop, why, "split it by a constant, and bind the inner loop")
    var = Var(_VARIABLE_NAMES.get(loop.thread, loop.var.name))
    return HardwareAxis(loop.thread, var, to_expr(extent, site.loop_ranges))


def _check_agrees(
    func: PrimFunc, loop: For, axis: HardwareAxis, known: HardwareAxis, first: dict[str, For]
) -> None:
    if axis.name in GRID_AXES and axis.name in first:
        raise build_error(
            func,
            loop,
            f"{first[axis.name].var.name} and {loop.var.name} are both bound to {axis.name} in one "
            "kernel, and thread blocks cannot wait for each other between them",
            "bind one loop that holds both nests, or keep them as separate top-level nests",
        )
    if axis.extent != known.extent:
        raise build_error(
            func,
            loop,
            f"{axis.name} has extent {known.extent} at {known.var.name} but {axis.extent} here",
            f"split so that every loop bound to {axis.name} has extent {known.extent}",
        )


def _check_grid_encloses(func: PrimFunc, body: Stmt, site: Site, grid: list[For]) -> None:
    for stmt, where in sites(body, site):
        for loop in grid if isinstance(stmt, Store) else ():
            if loop.var not in where.loop_vars:
                raise build_error(
                    func,
                    stmt,
                    f"this runs in the kernel but outside {loop.var.name}, which is bound to "
                    f"{loop.thread}, so no one thread block can do it for the others",
                    f"move it under {loop.var.name} with compute_at, or make that loop outermost",
                )


def _lane_count(func: PrimFunc, body: Stmt, bound: dict[str, HardwareAxis]) -> int | None:
    """The extent of threadIdx.x, which groups, intrinsics and fragments imply."""
    wanted: dict[int, str] = {}
    if LANE_AXIS in bound:
        wanted[bound[LANE_AXIS].size] = f"the binding of {bound[LANE_AXIS].var.name}"
    for name, size in _GROUP_SIZES.items():
        if name in bound:
            wanted.setdefault(size, f'the "{name}" binding')
    for node in walk(body):
        if (intrinsic := intrinsic_of(node)) and intrinsic.effects.lanes:
            wanted.setdefault(intrinsic.effects.lanes, intrinsic.name)
    for buffer in buffers_in(body):
        if isinstance(buffer.layout, Fragment):
            wanted.setdefault(buffer.layout.thread_count, f"the layout of {buffer.name}")
        elif buffer.scope == "warp":
            wanted.setdefault(WARP, f'the "warp" buffer {buffer.name}')
    if len(wanted) > 1:
        clash = ", but ".join(f"{reason} needs {size}" for size, reason in wanted.items())
        raise build_error(
            func,
            body,
            f"the kernel needs one number of threads along threadIdx.x: {clash}",
            'leave threadIdx.x to the intrinsics: bind outer loops to "warp" for mma or '
            '"warpgroup" for wgmma, and distribute the copies',
        )
    if wanted:
        return next(iter(wanted))
    spreads = any(isinstance(node, For) and annotation(node, DISTRIBUTE) for node in walk(body))
    return _DEFAULT_LANES if spreads and bound.keys().isdisjoint(THREAD_AXES) else None


def _check_limits(
    func: PrimFunc,
    threads: Threads,
    bound: dict[str, HardwareAxis],
    first: dict[str, For],
    limits: Limits,
) -> None:
    total = threads.count + threads.producers
    widest = max(threads.axes, key=lambda axis: (axis.name in first, axis.size))
    if not 0 < total <= limits.threads_per_block:
        parts = " × ".join(f"{axis.size} ({axis.name})" for axis in threads.axes)
        extra = f" + {threads.producers} producers" if threads.producers else ""
        raise build_error(
            func,
            first.get(widest.name),
            f"a thread block has {parts}{extra} = {total} threads, and the limit is "
            f"1 to {limits.threads_per_block}",
            f"split {widest.var.name}, and bind a smaller part of it",
        )
    for name, limit in (("threadIdx.z", _MAX_THREADS_Z), ("cluster.x", MAX_CLUSTER)):
        if name in bound and not 0 < bound[name].size <= limit:
            why = f"{name} has extent {bound[name].size}, and the limit is {limit}"
            raise build_error(func, first[name], why, "split the loop, and bind a smaller part")
    if "cluster.x" in bound and not limits.has_clusters:
        why = f"clusters need sm_90 or newer, and the target is {limits.arch}"
        raise build_error(func, first["cluster.x"], why, "fuse the loop into the blockIdx loop")
