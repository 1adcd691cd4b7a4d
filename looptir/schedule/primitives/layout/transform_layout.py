"""`transform_layout`: give a buffer new indices, in every access to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, size_variables
from looptir.ir.analysis.verdict import Unknown
from looptir.ir.arith import Sum, negated, to_expr
from looptir.ir.builder.operators import to_operand
from looptir.ir.dtype import INT64
from looptir.ir.expr import Binary, Buffer, Const, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.index_map import IndexMap, call_on_indices, check_traced, index_names
from looptir.ir.stmt import NOTHING, Block, For, Stmt, Store, seq
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.bounds import reindexed
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.tiles import element_axes
from looptir.schedule.arguments import MapLike, reject
from looptir.schedule.primitives.layout.index_maps import MappedBox, map_box
from looptir.schedule.primitives.layout.set_scope_layout_align import layout_misfit


def transform_layout(
    func: PrimFunc,
    buffer: Buffer,
    index_map: IndexMap,
    pad_value: IndexMap | None,
    allow_holes: bool,
) -> PrimFunc:
    """`pad_value` takes the new indices to one value."""
    if buffer.strides is not None:
        why = f"{buffer.name} has strides of its own, which would not fit the new shape"
        raise Refusal(None, why, "make a copy with cache_read or cache_write, and change that")
    mapped = map_box(func, index_map, buffer.shape, buffer.name)
    ranges = mapped.site.loop_ranges
    shape: Sequence[Sum] = mapped.shape
    if pad_value is not None or allow_holes:
        shape = list(map(_whole_digit, index_map.outputs, shape))
    wide = INT64 if any(size.dtype == INT64 for size in buffer.shape) else None
    new = replace(buffer, shape=tuple(to_expr(size, ranges, wide) for size in shape))
    _require_storage_fits(new)

    holes = mapped.leaves_holes(shape)
    if holes and pad_value is None and not allow_holes:
        why = f"the map does not fill the new shape ({', '.join(map(str, new.shape))})"
        symbolic = any(size.terms for size in shape)
        raise Refusal(None, Unknown(why) if symbolic else why, "give a pad_value for the holes")
    result = reindexed(
        func, buffer, new, lambda old: tuple(map(nests.unwidened, mapped.index_map.apply(old)))
    )
    for lost in size_variables(func) - size_variables(result) - set(func.params):
        why = f"no parameter's shape would be plain {lost.name}, so a call could not tell its value"
        raise Refusal(None, why, "transform a copy made with cache_read or cache_write")
    # No access reaches a hole, so only the caller can see what it holds.
    is_output = buffer in func.params and buffer in visit.buffers_written(func.body)
    if holes and pad_value is not None and is_output:
        fill = _fill_holes(func, new, mapped, pad_value)
        result = replace(result, body=replace(result.body, body=seq([result.body.body, fill])))
    return result


def _whole_digit(output: Expr, size: Sum) -> Sum:
    """`i % 8` asks for a dimension of 8, even where `i` stays below that."""
    if isinstance(output, Binary) and output.op == "%" and isinstance(output.b, Const):
        return Sum.of(int(output.b)) if int(output.b) > 0 else size
    return size


def _require_storage_fits(new: Buffer) -> None:
    problem = layout_misfit(new)
    if any(align.axis >= len(new.shape) for align in new.axis_aligns):
        problem = f"storage_align has padded an axis that {new.name} would no longer have"
    if problem:
        raise Refusal(None, problem, "call transform_layout first")


def _fill_holes(func: PrimFunc, buffer: Buffer, mapped: MappedBox, pad_value: IndexMap) -> Stmt:
    loops = [For(Var(f"ax{n}", size.dtype), size, NOTHING) for n, size in enumerate(buffer.shape)]
    site = Site.of(func).along((*loops, NOTHING))
    reached = mapped.reaches([loop.var for loop in loops], site.loop_ranges)
    if reached is None:
        why = Unknown(f"the holes that the map leaves in {buffer.name} are too irregular to list")
        raise Refusal(None, why, "pass assume_injective_transform=True to leave them unwritten")
    unbound = element_axes(buffer.shape)
    axes = tuple(replace(axis, value=loop.var) for axis, loop in zip(unbound, loops, strict=True))
    indices = tuple(axis.var for axis in axes)
    [value] = pad_value.apply(indices)
    if visit.loads(value):
        raise Refusal(None, "pad_value reads memory", "give a number, or a function of the indices")
    store = Store(buffer, indices, make.cast(buffer.dtype, value))
    block = Block(f"{buffer.name}_padding", axes, store, predicate=negated(reached))
    return nests.nested(loops, block)


def traced_padding(pad_value: float | MapLike, buffer: Buffer, rank: int) -> IndexMap:
    """`pad_value` as a map from the new indices to one value."""
    if isinstance(pad_value, int | float):
        inputs = tuple(Var(f"i{n}") for n in range(rank))
        return IndexMap(inputs, (make.cast(buffer.dtype, pad_value),))
    if isinstance(pad_value, IndexMap):
        traced = IndexMap.from_func(pad_value, rank)
    else:
        inputs = tuple(map(Var, index_names(pad_value, rank, "pad_value")))
        result = call_on_indices(pad_value, inputs, "pad_value")
        results = result if isinstance(result, tuple | list) else (result,)
        traced = IndexMap(inputs, tuple(make.cast(buffer.dtype, to_operand(x)) for x in results))
        check_traced(traced.outputs, "pad_value")
    if len(traced.outputs) != 1:
        reject("what pad_value returns", "one value", list(map(str, traced.outputs)))
    return traced
