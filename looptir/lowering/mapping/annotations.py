"""TensorIR's annotations, read off a scheduled function and put in lowering's own terms."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import cast

from looptir.intrin.staging import is_producer_load, staging_of
from looptir.ir import make
from looptir.ir.annotations import MAX_STAGES, misuse
from looptir.ir.expr import Buffer, Const, Var
from looptir.ir.function import PrimFunc
from looptir.ir.layout import AxisAlign
from looptir.ir.stmt import (
    DISTRIBUTE,
    ORDER,
    PIPELINE,
    STAGES,
    TENSORIZE,
    Block,
    For,
    LoopKind,
    PipelinePart,
    Seq,
    Stmt,
    Store,
    UnrolledInSource,
    annotation,
    seq,
    statements,
    with_annotation,
)
from looptir.ir.visit import (
    block_writes,
    buffers_written,
    children,
    map_children,
    redirect,
    walk,
    with_children,
)
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.walks import buffers_in

ASYNC_STAGES = "software_pipeline_async_stages"
MAX_STEP = "pragma_auto_unroll_max_step"
EXPLICIT = "pragma_unroll_explicit"
DOUBLE_BUFFER = "double_buffer_scope"
PERMUTED = "permuted_layout"
LOCAL_STAGE = "tir.manifest_shared_memory_local_stage"
DIM_ALIGN = "buffer_dim_align"


def apply_annotations(func: PrimFunc, on_gpu: bool) -> PrimFunc:
    """A pipeline only reorders what a GPU thread does, so the CPU has none."""
    annotated = [x for x in walk(func.body) if isinstance(x, For | Block) and x.annotations]
    if not annotated:
        return func
    for node in annotated:  # A script may hold any annotation.
        for key, value in node.annotations:
            if problem := misuse(node, key, value):
                raise build_error(func, node, *problem)
    body, _ = _unrolled(func.body, 0, False)
    if on_gpu:
        nests = [
            _pipelined(func, nest, buffers_written(nest)) for nest in statements(children(body)[0])
        ]
        body = with_children(body, [seq(nests)])
    body = _aligned(func, body)
    assert isinstance(body, Block)
    return replace(func, body=body)


def _integers(loop: For, key: str) -> tuple[int, ...]:
    return cast(tuple[int, ...], annotation(loop, key) or ())


def _natural(node: For | Block, key: str, default: int) -> int:
    return cast(int, dict(node.annotations).get(key, default))


def _unrolled(stmt: Stmt, limit: int, explicit: bool) -> tuple[Stmt, int | None]:
    """With it come the stores in its unrolled text; None if a rolled loop is left inside."""
    if isinstance(stmt, Store):
        return stmt, 1
    if isinstance(stmt, For | Block):
        limit = _natural(stmt, MAX_STEP, limit)
        explicit = bool(_natural(stmt, EXPLICIT, explicit))
        if annotation(stmt, TENSORIZE) or annotation(stmt, DISTRIBUTE):
            return stmt, 1
    parts = [_unrolled(child, limit, explicit) for child in children(stmt)]
    new = with_children(stmt, [child for child, _ in parts])
    counts = [count for _, count in parts if count is not None]
    steps = sum(counts) if len(counts) == len(parts) else None
    if not isinstance(new, For) or new.thread or new.kind is LoopKind.VECTORIZED:
        return new, steps
    extent = make.constant_of(new.extent)
    steps = None if steps is None or extent is None else steps * extent
    if new.kind is LoopKind.SERIAL and steps is not None and 0 < steps <= limit:
        new = replace(new, kind=LoopKind.UNROLLED)
    if new.kind is not LoopKind.UNROLLED:
        return new, steps if extent == 1 else None
    if explicit:
        new = UnrolledInSource(new.var, new.extent, new.body, new.kind, None, new.annotations)
    return new, steps


def _aligned(func: PrimFunc, body: Stmt) -> Stmt:
    wanted: dict[Buffer, dict[int, AxisAlign]] = {}
    for block in (node for node in walk(body) if isinstance(node, Block)):
        for entry in cast(tuple[tuple[int, ...], ...], annotation(block, DIM_ALIGN) or ()):
            buffer, align = _alignment(func, block, entry)
            if (
                buffer in func.params
            ):  # TVM's rules leave such notes. The caller decides the layout.
                continue
            held = wanted.setdefault(buffer, {old.axis: old for old in buffer.axis_aligns})
            held[align.axis] = align
    for buffer, aligns in wanted.items():
        body = redirect(body, buffer, replace(buffer, axis_aligns=tuple(sorted(aligns.values()))))
    return body


def _alignment(func: PrimFunc, block: Block, numbers: tuple[int, ...]) -> tuple[Buffer, AxisAlign]:
    index, axis, factor, offset = numbers
    buffer = _written(func, block, DIM_ALIGN, index)
    rank = len(buffer.shape)
    if buffer.strides or not -rank <= axis < rank or factor < 1:
        why = (
            f"{DIM_ALIGN} pads an axis of an allocated buffer without strides by a positive "
            f"factor, and {list(numbers)} does not fit {buffer.name}"
        )
        raise build_error(func, block, why, "call sch.storage_align, which says what is wrong")
    return buffer, AxisAlign(axis % rank, factor, offset % factor)


def _written(func: PrimFunc, block: Block, key: str, index: int) -> Buffer:
    written = block_writes(block)
    if not 0 <= index < len(written):
        why = f'{key} names write buffer {index}, but "{block.name}" has {len(written)}'
        raise build_error(func, block, why, "count from 0")
    return written[index]


def doubled_buffers(func: PrimFunc, nest: Stmt) -> set[Buffer]:
    return {
        _written(func, block, DOUBLE_BUFFER, _natural(block, DOUBLE_BUFFER, 0))
        for block in walk(nest)
        if isinstance(block, Block) and annotation(block, DOUBLE_BUFFER) is not None
    }


def permuted_buffers(func: PrimFunc, nest: Stmt) -> set[Buffer]:
    found: set[Buffer] = set()
    for block in walk(nest):
        if isinstance(block, Block) and annotation(block, PERMUTED):
            shared = [buffer for buffer in buffers_in(block) if buffer.is_shared]
            if not shared:
                why = f'"{block.name}" asks for {PERMUTED}, but touches no shared buffer'
                raise build_error(func, block, why, "annotate the block that fills or reads one")
            found.update(shared)
    return found


def _pipelined(func: PrimFunc, stmt: Stmt, changing: list[Buffer], nested: bool = False) -> Stmt:
    keys = (STAGES, ORDER, ASYNC_STAGES)
    if not isinstance(stmt, For) or all(annotation(stmt, key) is None for key in keys):
        return map_children(stmt, lambda child: _pipelined(func, child, changing, nested))
    members = _members(stmt.body)
    widths = [3 if _is_pipeline(member) else 1 for member in members]
    # TVM counts a copy through registers as two statements. Here it is one, in the later place.
    staged = [
        any(isinstance(x, Block) and annotation(x, LOCAL_STAGE) for x in walk(m)) for m in members
    ]
    extra = [flag and width == 1 for flag, width in zip(staged, widths, strict=True)]
    if len(_integers(stmt, STAGES)) == sum(widths):
        extra = [False] * len(members)
    stages, order = _checked_lists(func, stmt, sum(widths) + sum(extra))
    kept = [
        k
        for flag, width in zip(extra, widths, strict=True)
        for k in [False] * flag + [True] * width
    ]
    stages, order = (tuple(itertools.compress(each, kept)) for each in (stages, order))
    order = tuple(map(sorted(order).index, order))
    if (
        not nested
        and not annotation(stmt, PIPELINE)
        and _only_fills_ahead(stmt, stages, order, changing)
    ):
        notes = tuple(note for note in stmt.annotations if note[0] not in keys)
        loop = replace(stmt, annotations=with_annotation(notes, PIPELINE, max(stages) + 1))
        return map_children(loop, lambda child: _pipelined(func, child, changing))
    places = iter(zip(stages, order, strict=True))
    parts = [
        PipelinePart(
            Var("part"),
            Const(1),
            _pipelined(func, member, changing, nested=True),
            places=tuple(next(places) for _ in range(width)),
        )
        for member, width in zip(members, widths, strict=True)
    ]
    return replace(stmt, body=_with_members(stmt.body, seq(parts)))


def _is_wrapper(stmt: Stmt) -> bool:
    """A block that is only there to hold statements and their allocations."""
    plain = isinstance(stmt, Block) and stmt.init is None and not annotation(stmt, TENSORIZE)
    return plain and isinstance(children(stmt)[0], Seq | Block | For)


def _members(body: Stmt) -> tuple[Stmt, ...]:
    return _members(children(body)[0]) if _is_wrapper(body) else statements(body)


def _with_members(body: Stmt, members: Stmt) -> Stmt:
    if _is_wrapper(body):
        return map_children(body, lambda child: _with_members(child, members))
    return members


def _is_pipeline(stmt: Stmt) -> bool:
    if _is_wrapper(stmt):
        return _is_pipeline(children(stmt)[0])
    return isinstance(stmt, For) and annotation(stmt, STAGES) is not None


def _checked_lists(
    func: PrimFunc, loop: For, count: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def refuse(why: str, instead: str) -> Exception:
        return build_error(func, loop, why, instead)

    if loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED) or annotation(loop, DISTRIBUTE):
        why = f"the iterations of {loop.var.name} run side by side, so they form no pipeline"
        raise refuse(why, "annotate the serial loop that the copies are computed at")
    if annotation(loop, STAGES) is None:
        raise refuse(f"a software pipeline needs {STAGES}", "annotate the loop with it too")
    if any(annotation(node, PIPELINE) for node in walk(loop.body) if isinstance(node, For)):
        raise refuse(
            f"{STAGES} cannot hold a loop that sch.pipeline annotated", "keep one of the two"
        )
    stages = _integers(loop, STAGES)
    order = tuple(range(count)) if annotation(loop, ORDER) is None else _integers(loop, ORDER)
    if len(stages) != count or not all(0 <= stage < MAX_STAGES for stage in stages):
        raise refuse(
            f"{STAGES} is {list(stages)}, and {loop.var.name} holds {count} statements, "
            "where an inner pipeline counts as three",
            f"give each statement a stage from 0 to {MAX_STAGES - 1}",
        )
    if sorted(order) != list(range(count)):
        why = f"{ORDER} is {list(order)}, which is no order of {count} statements"
        raise refuse(why, f"name each position from 0 to {count - 1} once")
    early = _integers(loop, ASYNC_STAGES)
    if unknown := set(early) - set(stages):
        why = f"{ASYNC_STAGES} names stage {min(unknown)}, which has no statement"
        raise refuse(why, "name the stage of the copies, usually [0]")
    return stages, order


def _only_fills_ahead(
    loop: For, stages: tuple[int, ...], order: tuple[int, ...], changing: list[Buffer]
) -> bool:
    """Whether it says what `sch.pipeline` does: asynchronous fills first, then all else."""
    body = statements(loop.body)
    if len(body) != len(stages) or len(set(stages)) != 2:
        return False
    early = [stmt for stmt, stage in zip(body, stages, strict=True) if stage == 0]
    late = [position for position, stage in zip(order, stages, strict=True) if stage]
    fills = staging_of(loop, changing).fills
    produced = all(map(is_producer_load, fills))
    asynchronous = produced or annotation(loop, ASYNC_STAGES) == (0,)
    same = early == list(fills)
    return bool(fills) and same and asynchronous and late == sorted(late)
