"""`rotate` and `ping_pong`: two ways to keep the tensor cores busy under a step's other work."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    ORDER,
    PING_PONG,
    SPECIALIZE,
    STAGES,
    For,
    LoopKind,
    Seq,
    annotation,
    statements,
    with_annotation,
)
from looptir.ir.visit import buffers_read, buffers_written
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
    notes = with_annotation(with_annotation(loop.annotations, STAGES, tuple(stages)), ORDER, order)
    return find_loop(func, loop.var).replaced_by(replace(loop, annotations=notes))


def ping_pong(func: PrimFunc, loop: Var) -> PrimFunc:
    found = find_loop(func, loop)
    if not annotation(found.node, SPECIALIZE):
        why = f"{loop.name} is no pipeline that a producer feeds, so its warpgroups take no turns"
        raise Refusal(found.node, why, f"pipeline({loop.name}, stages), then specialize it")
    groups = [x for x in found.path if isinstance(x, For) and x.thread == "warpgroup"]
    if not groups or groups[-1].extent == 1:
        why = f'{loop.name} is not inside a loop that is bound to two or more of "warpgroup"'
        raise Refusal(found.node, why, "split the rows, and bind the outer part first")
    return found.annotated(PING_PONG, True)
