"""`rotate` and `ping_pong`: two ways to keep the tensor cores busy under a step's other work."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from looptir.intrin.staging import is_async_store, is_producer_load
from looptir.ir.analysis.access import Site, accesses, by_buffer, common_loops
from looptir.ir.analysis.coverage import private_depth
from looptir.ir.analysis.dependence import agreement
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    ORDER,
    PING_PONG,
    PIPELINE,
    SPECIALIZE,
    STAGES,
    TURNS,
    For,
    LoopKind,
    Seq,
    Stmt,
    annotation,
    seq,
    statements,
    with_annotation,
)
from looptir.ir.visit import buffers_read, buffers_written, walk
from looptir.schedule.analysis import locate
from looptir.schedule.analysis.locate import Refusal, find_block, find_loop


def rotate(func: PrimFunc, block: int, after: int) -> PrimFunc:
    """Write the stages and the order of a software pipeline in which `block` lags by one."""
    paths = [find_block(func, uid).path for uid in (block, after)]
    fork, names = locate.common_path(paths), [f'"{path[-1].name}"' for path in paths]  # type: ignore[union-attr]
    loop = fork[-2] if len(fork) > 1 and isinstance(fork[-1], Seq) else None
    if not isinstance(loop, For) or loop.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED):
        why = "{} and {} are not in different statements of one serial loop".format(*names)
        raise Refusal(paths[0][-1], why, "compute_at both of them there")
    site = Site.of(func, fork[:-1])
    _check_pipeline(loop, site)
    body = statements(loop.body)
    late, early = (locate.position_of(body, path[len(fork)]) for path in paths)
    stages = list(cast(tuple[int, ...], annotation(loop, STAGES) or (0,) * len(body)))
    order = cast(tuple[int, ...], annotation(loop, ORDER) or range(len(body)))
    if {len(stages), len(order)} != {len(body)}:
        why = f"{STAGES} or {ORDER} does not give one number to each statement of {loop.var.name}"
        raise Refusal(loop, why, "unannotate both; rotate after every step that adds a statement")
    if late < early or stages[early]:
        why = "{1} does not come before {0} in an iteration, or it lags already".format(*names)
        raise Refusal(paths[0][-1], why, "name the block that ends an iteration first")
    stages[late] = 1
    places = [place for place in sorted(range(len(body)), key=order.__getitem__) if place != late]
    places.insert(places.index(early) + 1, late)
    order = tuple(map(places.index, range(len(body))))
    written, read = set(buffers_written(body[late])), set(buffers_read(body[late]))
    for place in range(late + 1, len(body)):
        stmt = body[place]
        shared = written.intersection(buffers_read(stmt))
        shared |= (written | read).intersection(buffers_written(stmt))
        if shared and (stages[place], order[place]) < (1, order[late]):
            other, name = locate.top_blocks(stmt)[0], min(buffer.name for buffer in shared)
            why = f'"{other.name}" would overtake {names[0]}, and both use {name}'
            raise Refusal(other, why, f'rotate "{other.name}" first')
    for load in filter(is_producer_load, body) if annotation(loop, PIPELINE) == 1 else ():
        ahead = (stmt for stmt, stage in zip(body, stages, strict=True) if not stage)
        if shared := read.intersection(buffers_written(load), buffers_read(seq(ahead))):
            why = f"{shared.pop().name} would be in use for two steps, and has one stage"
            raise Refusal(loop, why, f"pipeline({loop.var.name}, 2)")
    overlapping = (body[place] for place in range(late) if order[place] < order[late])
    _check_nothing_is_carried(func, loop, site, body[late], overlapping, names[0])
    notes = with_annotation(with_annotation(loop.annotations, STAGES, tuple(stages)), ORDER, order)
    return find_loop(func, loop.var).replaced_by(replace(loop, annotations=notes))


def _check_pipeline(loop: For, site: Site) -> None:
    name, inner = loop.var.name, list(walk(loop.body))
    if not annotation(loop, SPECIALIZE):
        if annotation(loop, PIPELINE) or any(map(is_producer_load, statements(loop.body))):
            why = f"the threads that would lag also issue the loads of {name}, which run ahead"
            raise Refusal(loop, why, f"first pipeline({name}, stages), and specialize it")
        return
    _check_no_turns(site.loops)
    staged = (x for x in inner if isinstance(x, For))
    if any(annotation(x, PIPELINE) or annotation(x, STAGES) for x in staged) or any(
        map(is_async_store, inner)
    ):
        why = f"{name} holds another pipeline or a TMA store, so its statements cannot have stages"
        raise Refusal(loop, why, "move that out of the loop")


def _check_no_turns(around: Iterable[Stmt]) -> None:
    for outer in (x for x in around if isinstance(x, For) and annotation(x, TURNS)):
        why = f"the warpgroups of {outer.var.name} take turns by tiles, so they share no step"
        raise Refusal(outer, why, "bind it without turns=True")


def _check_nothing_is_carried(
    func: PrimFunc, loop: For, site: Site, late: Stmt, earlier: Iterable[Stmt], name: str
) -> None:
    """`earlier` begin the next iteration before `late` ends this one, so they need copies."""
    inside = site.inside(loop)
    own = by_buffer(accesses(late, inside))
    for a in (a for stmt in earlier for a in accesses(stmt, inside) if a.buffer in own):
        pairs = (agreement(a, b, site.loop_vars) for b in own[a.buffer] if a.is_write or b.is_write)
        if all(pair.forces(loop.var) for pair in pairs):
            continue
        uses = [use for use in accesses(func.body, Site.of(func)) if use.buffer is a.buffer]
        private = () if a.buffer in func.buffers else common_loops(uses)[: private_depth(uses)]
        if all(outer.var is not loop.var for outer in private):
            why = (
                f"{a.buffer.name} carries values from one iteration to the next, and "
                f'"{a.block.name}" would start the next before {name} has ended this one'
            )
            raise Refusal(a.block, why, f'name a block before "{a.block.name}" as `after`')


def ping_pong(func: PrimFunc, loop: Var) -> PrimFunc:
    found = find_loop(func, loop)
    if not annotation(found.node, SPECIALIZE):
        why = f"{loop.name} is no pipeline that a producer feeds, so its warpgroups take no turns"
        raise Refusal(found.node, why, f"pipeline({loop.name}, stages), then specialize it")
    _check_no_turns(found.path)
    groups = [x for x in found.path if isinstance(x, For) and x.thread == "warpgroup"]
    if not groups or groups[-1].extent == 1:
        why = f'{loop.name} is not inside a loop that is bound to two or more of "warpgroup"'
        raise Refusal(found.node, why, "split the rows, and bind the outer part first")
    return found.annotated(PING_PONG, True)
