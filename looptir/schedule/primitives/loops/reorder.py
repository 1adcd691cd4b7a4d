"""`reorder`: a nest's loops change places, if its dependences allow."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.ir import visit
from looptir.ir.analysis.access import accesses, by_buffer
from looptir.ir.analysis.independence import is_private, stores_alike
from looptir.ir.analysis.order import prove_permutable
from looptir.ir.analysis.verdict import Proved, Refuted, Unknown
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import Located, Refusal, open_loop
from looptir.schedule.analysis.nest_index import accesses_to
from looptir.schedule.primitives.loops.bind_parallel_vectorize import require_kinds_hold


def reorder(func: PrimFunc, loops: Sequence[Var]) -> PrimFunc:
    """Put the loops in this order, in the places that they hold between them."""
    found = sorted((open_loop(func, loop) for loop in loops), key=lambda f: len(f.path))
    if len(set(loops)) < len(loops):
        twice = next(loop for loop in loops if loops.count(loop) > 1)
        raise Refusal(None, f"loop {twice.name} is named twice", "name each loop once")
    if not found:
        return func
    chain = _chain(found)
    by_var = {loop.var: loop for loop in chain}
    named = iter(loops)
    wanted = [by_var[next(named)] if loop.var in loops else loop for loop in chain]
    moved = [position for position, loop in enumerate(chain) if loop is not wanted[position]]
    if not moved:
        return func
    old, new = (order[moved[0] : moved[-1] + 1] for order in (chain, wanted))
    top = next(place for place in found if place.node is old[0])
    _require_perfect(old)
    _require_extents_known(old, new)
    if reason := order_objection(top, old, new):
        instead = "keep the loops that tell those iterations apart in their present order"
        raise Refusal(old[0], reason, instead)
    result = top.replaced_by(nests.nested(new, old[-1].body))
    require_kinds_hold(result, new, "choose an order that keeps it inside the same loops")
    return result


def _chain(found: Sequence[Located[For]]) -> list[For]:
    """Every loop from the outermost of `found` to the innermost."""
    innermost = found[-1]
    for place in found:
        if innermost.path[len(place.path) - 1] is not place.node:
            why = f"loop {innermost.node.var.name} is not inside loop {place.node.var.name}"
            raise Refusal(place.node, why, "name loops of one nest, as get_loops returns them")
    return [stmt for stmt in innermost.path[len(found[0].path) - 1 :] if isinstance(stmt, For)]


def _require_perfect(loops: Sequence[For]) -> None:
    last = nests.perfect_nest(loops[0])[: len(loops)][-1]
    if last is loops[-1]:
        return
    name = last.var.name
    if isinstance(last.body, Block):
        why = f'block "{last.body.name}" stands between the loops'
        raise Refusal(last.body, why, "reorder before blockize, or on one side of the block")
    why = f"loop {name} holds more than the next loop, so none can move across it"
    raise Refusal(last, why, f"reorder before you place other blocks under {name}")


def _require_extents_known(old: Sequence[For], new: Sequence[For]) -> None:
    for position, loop in enumerate(new):
        nests.require_steady_extent(loop, old[0])
        for inner in new[position:]:
            if inner.var in visit.variables(loop.extent):
                name, other = loop.var.name, inner.var.name
                why = f"the extent of {name} depends on {other}"
                raise Refusal(loop, why, f"keep {other} outside {name}")


def order_objection(
    top: Located[For], old: Sequence[For], new: Sequence[For]
) -> Refuted | Unknown | None:
    """Why the directly nested loops `old`, which start at `top`, cannot run in the order `new`."""
    func, site = top.func, top.site
    before, after = ([loop.var for loop in order] for order in (old, new))
    unknown = None
    for buffer, found in by_buffer(accesses(top.node, site)).items():
        if not any(access.is_write for access in found):
            continue
        if buffer not in func.params and is_private(func, accesses_to(func, [buffer]), before[-1]):
            continue
        verdict = prove_permutable(found, site.loop_vars, before, after)
        if not isinstance(verdict, Proved) and stores_alike(found, top.node, site.loop_vars):
            continue
        if isinstance(verdict, Refuted):
            return verdict
        if not isinstance(verdict, Proved):
            unknown = verdict
    return unknown
