"""Two products of one input whose results meet in one epilogue, as in a gated MLP."""

from __future__ import annotations

from looptir.auto.epilogues import sole_consumer
from looptir.auto.products.analysis import Contraction, read_contraction
from looptir.auto.work import Work
from looptir.ir import visit
from looptir.ir.expr import Expr, Var


def twin_of(work: Work, first: Contraction) -> Contraction | None:
    """The later product that differs from this one only in its right operand."""
    for stage in work.open_stages():
        second = read_contraction(stage) if stage.block.uid != first.stage.block.uid else None
        consumer = sole_consumer(work, stage.output) if second else None
        if second is None or consumer is None or not _are_alike(first, second):
            continue
        outputs = (first.stage.output, stage.output)
        reads = [load for load in consumer.loads if load.buffer in outputs]
        in_step = len(reads) == 2 and reads[0].indices == reads[1].indices
        if in_step and len(work.readers(outputs[0])) == 2 and not work.is_parameter(outputs[0]):
            return second
    return None


def _are_alike(first: Contraction, second: Contraction) -> bool:
    def axes(c: Contraction) -> list[Var]:
        return [*c.batch, *c.rows, *c.columns, *c.depth]

    def extents(c: Contraction) -> list[list[Expr]]:
        groups = (c.batch, c.rows, c.columns, c.depth)
        return [[c.stage.extents[axis] for axis in group] for group in groups]

    if extents(first) != extents(second):
        return False
    renamed: dict[Var, Expr] = dict(zip(axes(second), axes(first), strict=True))
    indices = tuple(visit.substitute_expr(index, renamed) for index in second.stage.store.indices)
    return (
        visit.substitute_expr(second.a.value, renamed) == first.a.value
        and indices == first.stage.store.indices
        and (second.b.dtype, second.stage.output.dtype) == (first.b.dtype, first.stage.output.dtype)
        and [renamed[axis] for axis in second.b.fastest] == list(first.b.fastest)
    )
