"""Which nest comes next, and which rules it is offered to."""

from __future__ import annotations

from looptir.auto import cpu, general
from looptir.auto.options import Offer, Option
from looptir.auto.pointwise import elementwise_options
from looptir.auto.products.analysis import read_contraction
from looptir.auto.products.choice import product_options
from looptir.auto.reductions import reduction_options
from looptir.auto.stages import Stage, as_stage, is_marked
from looptir.auto.transposes import crossing_loads, transpose_options
from looptir.auto.work import Work
from looptir.ir.stmt import Stmt


def next_nest(work: Work) -> Stmt | None:
    """Products go first and reductions next, since they take their neighbours in."""

    def priority(nest: Stmt) -> int:
        stage = as_stage(nest)
        return 2 if stage is None or stage.is_map else 0 if read_contraction(stage) else 1

    return min(filter(work.is_open, work.nests()), key=priority, default=None)


def offer_for(work: Work, nest: Stmt) -> Offer:
    on_gpu = work.target.limits is not None
    last_resorts = tuple((general if on_gpu else cpu).general_options(nest))
    loops = general.loops_in(nest)
    if general.is_mapped_to_gpu(nest) if on_gpu else any(map(is_marked, loops)):
        kept = general.as_it_is(nest, "its loops were already scheduled")
        return Offer("a scheduled nest", (kept, *last_resorts) if on_gpu else (kept,))
    stage = as_stage(nest)
    if stage is None:
        return Offer("a nest of no known kind", last_resorts)
    options: list[Option] = []
    if contraction := read_contraction(stage):
        options += product_options(work, contraction)
    if not on_gpu:
        options += cpu.stage_options(work, stage)
    elif stage.is_map:
        options += [*transpose_options(stage), *elementwise_options(work, stage)]
    elif stage.reduced:
        options += reduction_options(work, stage)
    return Offer(str(contraction or _subject(stage)), (*options, *last_resorts))


def _subject(stage: Stage) -> str:
    results = "×".join(str(stage.extents[axis]) for axis in stage.spatial) or "1"
    if stage.reduced:
        terms = "×".join(str(stage.extents[axis]) for axis in stage.reduced)
        return f"a reduction of {terms} terms for each of {results} results"
    return f"{'a transpose' if crossing_loads(stage) else 'elementwise'}, of {results} elements"
