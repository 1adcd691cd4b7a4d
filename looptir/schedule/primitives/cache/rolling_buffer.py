"""`rolling_buffer`: a circular buffer keeps the overlap of neighbouring tiles."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from looptir.ir import make
from looptir.ir.analysis.access import Access, Site, common_loops
from looptir.ir.analysis.coverage import prove_covered
from looptir.ir.analysis.region import Image, exact_image
from looptir.ir.arith import Ranges, Sum, fact_to_expr, substitute_sum
from looptir.ir.equality import structural_equal
from looptir.ir.expr import Binary, Buffer, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, LoopKind
from looptir.ir.visit import Indices, buffers_read
from looptir.schedule.analysis import dataflow
from looptir.schedule.analysis.bounds import reindexed
from looptir.schedule.analysis.dataflow import Dataflow
from looptir.schedule.analysis.locate import Refusal, find_loop, is_inside, open_block
from looptir.schedule.analysis.nest_index import accesses_to, nests_with

_MOST_TILES = 4096  # along a loop whose strides differ, as they do in an upscaling
_INSTEAD = "compute_at the block under a loop over tiles that overlap, as a stencil's do"


@dataclass(frozen=True, slots=True)
class _Slide:
    """Each iteration of `loop` moves the tile along `dimension` by less than its width."""

    loop: Var
    dimension: int
    stride: int
    width: int


def rolling_buffer(func: PrimFunc, block: int, buffer: Buffer) -> PrimFunc:
    """Skip what the last tile left in the buffer, and wrap the first dimension that overlaps."""
    for source in (x for x in buffers_read(open_block(func, block).node) if x is not buffer):
        if undone := _unrolled(func, source):  # What a wrapped input holds is known only so.
            whole, producer, unwrapped = undone
            return rolling_buffer(rolling_buffer(whole, block, buffer), producer, unwrapped)
    return _rolled(func, block, buffer)


def _unrolled(func: PrimFunc, buffer: Buffer) -> tuple[PrimFunc, int, Buffer] | None:
    """If this step made `func` by rolling `buffer`: the function, block and buffer before."""
    writes = [access for access in accesses_to(func, [buffer]) if access.is_write]
    for dimension, index in enumerate(writes[0].written_indices if writes else ()):
        block = writes[0].block
        extents: dict[Expr, Expr] = {axis.var: axis.extent for axis in block.axes}
        if not (isinstance(index, Binary) and index.op == "%" and index.a in extents):
            continue

        def unwrapped(indices: Indices, n: int = dimension) -> Indices:
            index = indices[n]
            return (
                *indices[:n],
                index.a if isinstance(index, Binary) else index,
                *indices[n + 1 :],
            )

        shape = (*buffer.shape[:dimension], extents[index.a], *buffer.shape[dimension + 1 :])
        kept = (x for x in make.conjuncts(block.predicate) if getattr(x, "op", "") != "or")
        whole = open_block(func, block.uid).replaced_by(replace(block, predicate=make.all_of(kept)))
        whole = reindexed(whole, buffer, new := replace(buffer, shape=shape), unwrapped)
        with contextlib.suppress(Refusal):  # It is only a guess, until rolling gives `func` again.
            if structural_equal(rolling_buffer(whole, block.uid, new), func):
                return whole, block.uid, new
    return None


def _rolled(func: PrimFunc, block: int, buffer: Buffer) -> PrimFunc:
    found = open_block(func, block)
    node, name = found.node, f'"{found.node.name}"'
    if buffer in func.params or dataflow.other_writer(func, buffer, node):
        why = f"{buffer.name} is a parameter, or another block writes it too"
        raise Refusal(node, why, "roll an intermediate buffer that one block defines")
    to_body = found.path[: len(found.scope.path) + 1]
    stmts = nests_with(func, buffer) if len(to_body) == 2 else to_body[-1:]
    whole = Dataflow(stmts, Site.opened_at(func, to_body))
    if other := dataflow.other_reader(func, buffer, *stmts):
        raise Refusal(node, f'"{other}" reads {buffer.name} outside its scope', _INSTEAD)
    touches = whole.touching(buffer)
    reads = [access for access in touches if not is_inside(access, node)]
    write = whole.writes(buffer)[-1]
    loops = common_loops(touches)
    image = exact_image(write.indices, write.site, write.site.loop_vars[len(loops) :])
    slides = list(_slides(image, write, loops[whole.depth :])) if image and reads else []
    if image is None or not slides:
        raise Refusal(node, f"no loop slides overlapping boxes over {buffer.name}", _INSTEAD)
    for read in reads:
        why = f'"{read.block.name}" reads {{}}, which {name} has not just written'
        dataflow.require(prove_covered(write, read, len(loops)), node, why, _INSTEAD)
    _check_repeats_itself(func, node, buffer, slides[0].loop, loops)

    ranges = write.site.loop_ranges
    skips = []
    for slide in slides:
        offset = write.indices[slide.dimension] - image.box[slide.dimension].start
        fresh = fact_to_expr(offset - (slide.width - slide.stride), ranges)
        skips.append(make.binary("or", make.less(slide.loop, 1), fresh))
    func = found.replaced_by(replace(node, predicate=make.all_of([node.predicate, *skips])))
    dimension, width = slides[0].dimension, slides[0].width

    def wrapped(indices: Indices) -> Indices:
        index = make.floormod(indices[dimension], width)
        return (*indices[:dimension], index, *indices[dimension + 1 :])

    size = make.const(width, buffer.shape[dimension].dtype)
    shape = (*buffer.shape[:dimension], size, *buffer.shape[dimension + 1 :])
    return reindexed(func, buffer, replace(buffer, shape=shape), wrapped)


def _slides(image: Image, write: Access, loops: Sequence[For]) -> Iterator[_Slide]:
    """Outermost first. A dimension slides with the innermost loop that moves it."""
    ranges = write.site.loop_ranges
    for position, loop in enumerate(loops):
        moved = [n for n, span in enumerate(image.box) if loop.var in span.start.variables]
        if len(moved) != 1 or image.others:
            continue
        span = image.box[moved[0]]
        stride, width = _longest_stride(span.start, loop.var, ranges), span.extent.constant
        inner = [each.var for each in loops[position + 1 :]]
        if any(v in span.start.variables or loop.var in ranges.extents[v].variables for v in inner):
            continue
        if stride and width and 0 < stride < width and _was_computed(image, loop.var, ranges):
            yield _Slide(loop.var, moved[0], stride, width)


def _longest_stride(start: Sum, loop: Var, ranges: Ranges) -> int | None:
    """The most that `start` moves from one iteration to the next, if it never goes back."""
    if (slope := start.coefficient(loop)) is not None:
        return slope.constant
    count = ranges.extents[loop].constant or 0
    starts = [
        substitute_sum(start, {loop: Sum.of(n)}, ranges) for n in range(min(count, _MOST_TILES))
    ]
    strides = [(after - before).constant for before, after in itertools.pairwise(starts)]
    known = [stride for stride in strides if stride is not None and stride >= 0]
    return max(known) if known and len(known) == count - 1 else None


def _was_computed(image: Image, loop: Var, ranges: Ranges) -> bool:
    """Whether an element that the guards let through in one tile passed in the one before too."""
    offsets = {
        offset: Sum.of(Var("element")) - span.start
        for offset, span in zip(image.offsets, image.box, strict=True)
    }
    slopes = (substitute_sum(guard, offsets, ranges).coefficient(loop) for guard in image.guards)
    return all(slope is not None and ranges.proves(-slope) for slope in slopes)


def _check_repeats_itself(
    func: PrimFunc, block: Block, buffer: Buffer, outermost: Var, loops: Sequence[For]
) -> None:
    """Under the loop `outermost`, the block must give an element the same value every time."""
    name, found = f'"{block.name}"', find_loop(func, outermost)
    flow = Dataflow([found.node], found.opened_site)
    for loop in loops[flow.depth :]:
        if loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED) or loop.annotations:
            why = f"the iterations of {loop.var.name} may not run one after another"
            raise Refusal(loop, why, "leave the loops over overlapping tiles serial")
    info = flow.info(block)
    own = flow.of_block(block)
    elements = {access.written_indices for access in own if access.buffer is buffer}
    nested = any(access.site.loop_vars != info.site.loop_vars for access in own)
    if len(info.outputs) > 1 or len(elements) > 1 or nested:
        why = f"an instance of {name} writes more than one element"
        raise Refusal(block, why, "roll the buffer before blockizing")
    if reason := dataflow.impurity(info, len(loops)):
        raise Refusal(block, f"{name} does not define {buffer.name}: {reason}", _INSTEAD)
    reads = (a for a in flow.touching(buffer) if not is_inside(a, block))
    captured = dataflow.captured_variable(info, flow.path_to(block))
    if captured or not all(map(flow.is_recomputed, reads)):
        why = f"a later tile may give an element of {buffer.name} another value"
        raise Refusal(block, why, "roll a buffer whose inputs keep their values")
