"""The pipeline model: which statements of a loop run ahead, and the circular buffers they need.

A statement of stage `s` works on iteration `t - s` at step `t`. `sch.pipeline(n)` puts a loop's
fills in stage 0 and the rest in stage `n - 1`; TensorIR's annotations give any stages. How a fill
completes picks the back end: `prefetch.py` for the threads' own, `mbarriers.py` for a producer's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import fields, replace

from looptir.intrin.staging import effects_in, is_async_store, is_producer_load, staging_of
from looptir.ir import make
from looptir.ir.addressing import MemoryMap
from looptir.ir.analysis.access import Site, accesses, sites
from looptir.ir.analysis.dependence import agreement
from looptir.ir.arith import Sum
from looptir.ir.dtype import INT32
from looptir.ir.expr import Buffer, Const, Load, Var
from looptir.ir.layout import AxisAlign
from looptir.ir.stmt import (
    NOTHING,
    Declare,
    For,
    If,
    Let,
    Pipeline,
    PipelinePart,
    ProducerConsumer,
    Seq,
    Stmt,
    Store,
    TileOp,
    seq,
    statements,
)
from looptir.ir.visit import (
    buffers_read,
    buffers_written,
    loads,
    map_children,
    path_to,
    replace_at,
    substitute,
    variables_in,
    walk,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.mapping.guards import drop_known_guards
from looptir.lowering.pipeline.prefetch import Staged, prefetched
from looptir.lowering.walks import buffers_in, replace_outermost, tile_alignments, when

_COPY_ALIGNMENT = 128  # bytes: each copy starts in the first bank


def plan_pipelines(kernel: KernelIR) -> KernelIR:
    by_parts = [x.var for x in walk(kernel.body) if isinstance(x, Pipeline) and x.depth is None]
    for var in reversed(by_parts):  # An inner one becomes three parts of the outer.
        kernel = _plan_parts(kernel, var)
    if by_parts:
        kernel = kernel.with_body(drop_known_guards(kernel.body, kernel.ranges))
    for var in [x.var for x in walk(kernel.body) if isinstance(x, Pipeline) and is_rotated(x)]:
        kernel = _plan_rotation(kernel, var)
    kernel = kernel.with_body(_with_lone_loads_pipelined(kernel.body))
    for buffer, size in tile_alignments(kernel.body).items():
        if owners := kernel.storage[buffer].owners:
            aligns = (*buffer.axis_aligns, _copy_alignment(kernel, buffer, len(owners) - 1, size))
            kernel = kernel.with_buffer(buffer, replace(buffer, axis_aligns=aligns))
    loops = [node for node in walk(kernel.body) if isinstance(node, Pipeline)]
    for loop in loops:
        kernel = _plan_fills(kernel, loop.var)
    if not any(loop.specialized for loop in loops):  # It may have gone as dead code.
        kernel = replace(kernel, threads=replace(kernel.threads, producers=0))
    if kernel.threads.ping_pong and sum(loop.specialized for loop in loops) != 1:
        raise kernel.error(
            None,
            "ping-pong warpgroups share one pipeline that a producer feeds, and there is not one",
            "pipeline and specialize the reduction loop, or bind without turns=True",
        )
    return kernel


def _locate(kernel: KernelIR, var: Var) -> tuple[Pipeline, Site]:
    found = sites(kernel.body, kernel.site)
    return next((x, site) for x, site in found if isinstance(x, Pipeline) and x.var is var)


def _replaced(kernel: KernelIR, loop: Pipeline, new: Stmt) -> KernelIR:
    return kernel.with_body(replace_at(path_to(kernel.body, lambda stmt: stmt is loop), new))


def _copy_alignment(kernel: KernelIR, buffer: Buffer, axis: int, least: int) -> AxisAlign:
    """Each copy of a buffer along `axis` starts where its swizzle and its intrinsics need it to."""
    size = max(MemoryMap(buffer, kernel.ranges).alignment, least)
    return AxisAlign(axis, size // buffer.dtype.bytes, 0)


def _with_lone_loads_pipelined(stmt: Stmt, staged: bool = False) -> Stmt:
    """A producer's loads outside any pipeline become a pipeline of one step and one stage."""
    body = statements(stmt)
    first = next((n for n, member in enumerate(body) if is_producer_load(member)), None)
    if first is not None and not staged:
        rest = _with_lone_loads_pipelined(seq(body[first:]), staged=True)
        before = map(_with_lone_loads_pipelined, body[:first])
        return seq([*before, Pipeline(Var("load"), Const(1), rest, depth=1)])
    if isinstance(stmt, Seq):
        return map_children(stmt, lambda x: _with_lone_loads_pipelined(x, is_producer_load(x)))
    if first is not None:
        return stmt
    return map_children(stmt, lambda x: _with_lone_loads_pipelined(x, isinstance(stmt, Pipeline)))


def _plan_fills(kernel: KernelIR, var: Var) -> KernelIR:
    """Fills run `depth - 1` iterations ahead, and asynchronous stores finish as many behind."""
    loop, site = _locate(kernel, var)
    depth = loop.depth or 1
    fills, drained = _checked_staging(kernel, loop, site)
    is_fill = [any(stmt is fill for fill in fills) for stmt in statements(loop.body)]
    stage, slot = Var("stage"), Var("slot")
    kernel = _with_circular_buffers(kernel, var, drained, slot, depth, slack=depth - 1)
    kernel = _with_circular_buffers(kernel, var, buffers_written(seq(fills)), stage, depth)

    loop, site = _locate(kernel, var)
    fill = seq(itertools.compress(statements(loop.body), is_fill))
    work = seq(itertools.compress(statements(loop.body), (not each for each in is_fill)))
    counter = Buffer(f"{var.name}_slot", (), INT32, "local")
    if drained:
        work = _with_slot(work, loop, slot, counter)
    if not fills:
        new: Stmt = loop.as_loop(var, loop.extent, work)
    elif is_producer_load(fill):
        options = {field.name: getattr(loop, field.name) for field in fields(Pipeline)}
        options |= {"body": seq([fill, work]), "depth": depth}
        new = ProducerConsumer(**options, stage=stage, phase=(phase := Var("phase")))
        kernel = replace(kernel, counters={**kernel.counters, phase: Sum.of(2)})
    else:
        position = make.cast(INT32, make.floormod(var, depth))
        ahead = Staged(substitute(fill, {stage: position}), 0, 0, is_async=True)
        parts = [ahead, Staged(Let(stage, position, work), depth - 1, 1)]
        new = seq(prefetched(kernel, loop, site, parts))
    kernel = _replaced(kernel, loop, new)
    if counter not in buffers_read(work):
        return kernel
    return kernel.with_body(Declare(counter, seq([Store(counter, (), Const(0)), kernel.body])))


def _checked_staging(
    kernel: KernelIR, loop: Pipeline, site: Site
) -> tuple[Sequence[Stmt], list[Buffer]]:
    """The statements that run ahead, and the buffers whose stores may fall behind."""
    staging = staging_of(loop, buffers_written(kernel.body))
    produced = [stmt for stmt in statements(loop.body) if is_producer_load(stmt)]
    if not (staging.fills or staging.drains or produced):
        why = f"{loop.var.name} is annotated as a pipeline, but has nothing to stage"
        raise kernel.error(loop, why, "use sch.pipeline, which checks the loop")
    for load in produced:
        if not any(load is fill for fill in staging.fills):
            raise kernel.error(
                next(node for node in walk(load) if isinstance(node, TileOp)),
                "a TMA load must be the only writer of its buffer, from global memory that the "
                "kernel leaves unchanged",
                "distribute the copy instead",
            )
    # Ordinary fills beside a lone load were never asked to run ahead.
    fills = produced if produced and loop.depth == 1 else staging.fills
    if produced and len(produced) < len(fills):
        why = "some fills of this pipeline are TMA loads and some are not"
        raise kernel.error(loop, why, 'tensorize all of them with "tma.load", or none')
    if loop.ping_pong and not loop.specialized:
        why = "warpgroups take turns only in a pipeline that a producer feeds"
        raise kernel.error(loop, why, f"specialize({loop.var.name})")
    if loop.specialized and not produced:
        why = "a producer warpgroup issues TMA loads, and this pipeline has none"
        raise kernel.error(loop, why, 'tensorize its fills with "tma.load"')

    filled = buffers_written(seq(fills))
    stores = (x for x in walk(kernel.body) if isinstance(x, TileOp) and is_async_store(x))
    if any(buffer in filled for store in stores for buffer in buffers_read(store)):
        why = "a buffer that this pipeline fills ahead is also stored by TMA, which would stall it"
        raise kernel.error(loop, why, "cache_write the store into a shared buffer of its own")
    # A buffer that is written again after its store has to wait for that very store.
    body = statements(loop.body)
    stored = ((n, b) for n, x in enumerate(body) if is_async_store(x) for b in buffers_read(x))
    rewritten = {b for n, b in stored if b in buffers_written(seq(body[n:]))}
    drained = [b for b in staging.drained if loop.depth != 1 and b not in rewritten]
    rest = replace_outermost(kernel.body, kernel.site, lambda x, _: NOTHING if x is loop else None)
    # The stages of a loop of one step advance with the loop around it.
    advancing = [x for x in (*site.loops[len(kernel.site.loops) :], loop) if x.extent != 1][-1:]
    stays = loop.extent == 1 and (loop.depth == 1 or not advancing)
    for buffer in (*filled, *drained):
        is_fresh = stays or any(_is_fresh(kernel, buffer, x) for x in (loop, *advancing))
        if buffer in buffers_in(rest) or not is_fresh:
            raise kernel.error(
                loop,
                f"{buffer.name} is staged by {loop.var.name}, "
                "but may carry values out of an iteration",
                f"compute_at so that each iteration fills all of {buffer.name} that it reads",
            )
    return fills, drained


def _is_fresh(kernel: KernelIR, buffer: Buffer, loop: For) -> bool:
    return buffer in kernel.storage and loop.var in kernel.storage[buffer].fresh_in


def _with_circular_buffers(
    kernel: KernelIR, loop: Var, buffers: Sequence[Buffer], index: Var, depth: int, slack: int = 0
) -> KernelIR:
    for buffer in buffers:
        kernel = kernel.with_storage(buffer, in_flight_past=(loop,), slack=slack)
        alignment = _copy_alignment(kernel, buffer, 0, _COPY_ALIGNMENT)
        kernel = kernel.with_copies(buffer, depth, index, alignment)
        kernel = replace(kernel, counters={**kernel.counters, index: Sum.of(depth)})
    return kernel


def _with_slot(work: Stmt, loop: Pipeline, slot: Var, counter: Buffer) -> Stmt:
    """Unless the loop ends where the circular buffer does, the slot runs on into its next run."""
    depth = loop.depth or 1
    wraps = (make.constant_of(loop.extent) or 1) % depth == 0
    position = make.cast(INT32, make.floormod(loop.var, depth)) if wraps else Load(counter, ())
    # Statement by statement, so that waits and barriers can go between them.
    body = [Let(slot, position, x) if slot in variables_in(x) else x for x in statements(work)]
    advance = Store(counter, (), make.binary("truncmod", make.add(position, 1), depth))
    return seq(body if wraps else [*body, advance])


def _plan_parts(kernel: KernelIR, var: Var) -> KernelIR:
    loop, site = _locate(kernel, var)
    if any(
        effects.on_mbarrier or (effects.group and effects.group.by_leader)
        for effects in effects_in(loop)
    ):
        why = "a copy that one thread issues runs ahead only from stage 0, with one other stage"
        raise kernel.error(loop, why, f"sch.pipeline({var.name}, stages)")
    kernel, period = _with_copies_needed(kernel, loop, site)
    loop, site = _locate(kernel, var)
    parts = _parts(kernel, loop, loop.body)
    if loop.async_stages and not any(part.is_async for part in parts):
        why = "no statement of the asynchronous stages copies from global to shared memory"
        raise kernel.error(loop, why, "leave software_pipeline_async_stages out")
    if any(not kernel.written.isdisjoint(buffers_in(x.stmt)) for x in parts if x.is_async):
        why = "an asynchronous copy reads global memory that this kernel also writes"
        raise kernel.error(loop, why, "leave software_pipeline_async_stages out")
    phases = (
        drop_known_guards(x, site.ranges) for x in prefetched(kernel, loop, site, parts, period)
    )
    wrapped = seq(For(Var("phase"), Const(1), phase) for phase in phases)
    return _replaced(kernel, loop, For(Var("phases"), Const(1), wrapped))


def is_rotated(loop: Pipeline) -> bool:
    """Whether the statements that consume a pipeline have stages of their own."""
    return any(isinstance(stmt, PipelinePart) for stmt in statements(loop.body))


def _plan_rotation(kernel: KernelIR, var: Var) -> KernelIR:
    """The loads go first, and then the rest, in the order in which they take one iteration."""
    loop, site = _locate(kernel, var)
    if not loop.specialized or kernel.threads.ping_pong:
        raise kernel.error(
            loop,
            "the statements of a pipeline have stages of their own only if a producer feeds it, "
            "and all warpgroups take each step",
            f"specialize({var.name}), and bind without turns=True; or leave sch.pipeline out",
        )
    if any(is_async_store(x) or isinstance(x, Pipeline) for x in walk(loop.body)):
        why = "a loop whose statements have stages cannot hold another pipeline, or a TMA store"
        raise kernel.error(loop, why, "move that out of the loop")
    parts = statements(loop.body)
    if not all(isinstance(part, PipelinePart) for part in parts):
        why = "a condition on data or on a virtual thread ties this pipeline's stages together"
        raise kernel.error(loop, why, "move the condition into the blocks, as T.where")
    work = seq(part for part in parts if not is_producer_load(part))
    kernel, period = _with_copies_needed(kernel, replace(loop, body=work), site)
    loop, _ = _locate(kernel, var)
    staged = [part for part in statements(loop.body) if isinstance(part, PipelinePart)]
    fills = [part.body for part in staged if is_producer_load(part)]
    rest = sorted((x for x in staged if not is_producer_load(x)), key=lambda part: part.places)
    return _replaced(kernel, loop, replace(loop, body=seq([*fills, *rest]), period=period))


def _with_copies_needed(kernel: KernelIR, loop: Pipeline, site: Site) -> tuple[KernelIR, int]:
    """With it comes the number of steps after which the copies in registers repeat."""
    period = 1
    for buffer, count in _depths_needed(kernel, loop, site).items():
        kernel = kernel.with_copies(buffer, count, make.floormod(loop.var, count))
        period = math.lcm(period, 1 if buffer.is_shared else count)
    return kernel, period


def _parts(kernel: KernelIR, loop: Pipeline, body: Stmt) -> list[Staged]:
    parts: list[Staged] = []
    for stmt in statements(body):
        if isinstance(stmt, If) and _is_plain_guard(stmt):
            inside = _parts(kernel, loop, stmt.then)
            parts += [replace(part, stmt=when(stmt.condition, part.stmt)) for part in inside]
            continue
        if not isinstance(stmt, PipelinePart) or not (
            pieces := _pieces(stmt.body, len(stmt.places))
        ):
            why = "a condition on data or on a virtual thread ties this pipeline's stages together"
            raise kernel.error(loop, why, "move the condition into the blocks, as T.where")
        for piece, (stage, order) in zip(pieces, stmt.places, strict=True):
            is_async = stage in loop.async_stages and _is_global_to_shared(piece)
            parts.append(Staged(piece, stage, order, is_async))
    return parts


def _is_plain_guard(stmt: If) -> bool:
    return stmt.otherwise is None and not loads(stmt.condition)


def _pieces(stmt: Stmt, count: int) -> list[Stmt]:
    """The statement, or the prologue, steady state and epilogue of an inner pipeline."""
    if count == 1:
        return [stmt]
    if isinstance(stmt, If) and _is_plain_guard(stmt):
        return [when(stmt.condition, phase) for phase in _pieces(stmt.then, count)]
    return list(statements(stmt.body)) if isinstance(stmt, For) and stmt.extent == 1 else []


def _is_global_to_shared(stmt: Stmt) -> bool:
    targets, sources = buffers_written(stmt), buffers_read(stmt)
    from_global = sources and all(buffer.scope == "global" for buffer in sources)
    return bool(from_global and targets) and all(buffer.is_shared for buffer in targets)


def _depths_needed(kernel: KernelIR, loop: Pipeline, site: Site) -> dict[Buffer, int]:
    """Checks that every access still sees what it saw, given so many copies of each buffer."""
    found = [(x, accesses(x.stmt, site.inside(loop))) for x in _parts(kernel, loop, loop.body)]
    same = [var for var in site.loop_vars if var not in kernel.threads.variables]
    fresh = [buffer for buffer in buffers_written(loop) if _is_fresh(kernel, buffer, loop)]
    depths = {buffer: 2 for buffer in fresh if kernel.storage[buffer].doubled}
    for (early, firsts), (late, seconds) in itertools.combinations(found, 2):
        if early.stage == late.stage and early.order < late.order:
            continue
        for a, b in itertools.product(firsts, seconds):
            if a.buffer is not b.buffer or not (a.is_write or b.is_write):
                continue
            agreed, name = agreement(a, b, same), a.buffer.name
            if agreed.impossible:
                continue
            if (early.stage, early.order) > (late.stage, late.order):
                why = f"{late} would overtake {early}, and both use {name}"
                raise kernel.error(
                    loop, why, "give it a later stage, or a later place in the order"
                )
            # So many iterations have begun with the buffer by the time that one is done with it.
            live = late.stage - early.stage + (late.order > early.order)
            if live == 1 or agreed.forces(loop.var):
                continue
            if a.buffer not in fresh:
                raise kernel.error(
                    loop,
                    f"{name} may carry values from one iteration to the next, but {early} "
                    f"would start the next before {late} has ended this one",
                    "put both in one stage",
                )
            depths[a.buffer] = max(depths.get(a.buffer, 1), live)
    return depths
