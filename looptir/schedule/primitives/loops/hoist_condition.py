"""`hoist_condition`: an iteration whose results a condition throws away is skipped whole."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, accesses, sites
from looptir.ir.analysis.coverage import private_stretch
from looptir.ir.expr import Const, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, For, If, Let, Report, Store
from looptir.schedule.analysis.locate import Refusal, open_loop
from looptir.schedule.analysis.nest_index import accesses_to, nests_with


def hoist_condition(func: PrimFunc, var: Var) -> PrimFunc:
    """Put around the loop's body the conditions that all of its lasting stores are under."""
    found = open_loop(func, var)
    loop, site = found.node, found.opened_site.inside(found.node)
    written = set(visit.buffers_written(loop))
    private = {
        buffer
        for buffer in written.difference(func.params)
        if all(var in x.site.loop_vars for x in accesses_to(func, [buffer]))
        and private_stretch(accesses_to(func, [buffer]), var) is not None
    }
    loops = [x for x in visit.walk(loop.body) if isinstance(x, For)]
    units: dict[Var, Expr] = {x.var: Const(0, x.var.dtype) for x in loops if x.extent == 1}
    lasting = [
        [visit.substitute_expr(test, units) for test in at.conditions[len(site.conditions) :]]
        for x, at in sites(loop.body, site)
        if isinstance(x, Report) or (isinstance(x, Store) and x.buffer not in private)
    ]
    inner = {x.var for x in visit.walk(loop.body) if isinstance(x, For | Let)}
    # A condition may stand for a name that was bound earlier in the nest.
    changing = set(visit.buffers_written(nests_with(func, var)[0]))
    hoisted: list[Expr] = []
    for test in lasting[0] if lasting else ():
        is_shared = all(test in others for others in lasting)
        is_steady = changing.isdisjoint(x.buffer for x in visit.loads(test))
        is_fixed = visit.variables(test).isdisjoint(inner)
        if is_shared and is_steady and is_fixed and _is_safe(test, site.given(*hoisted)):
            hoisted.append(test)
    if not hoisted:
        why = f"no condition is fixed in an iteration of {var.name}, and covers all that it leaves"
        raise Refusal(loop, why, "compute_at the temporaries of a guarded store under the loop")
    return found.replaced_by(replace(loop, body=If(make.all_of(hoisted), loop.body)))


def _is_safe(test: Expr, site: Site) -> bool:
    """It will be evaluated where the conditions that stay inside may not hold."""
    return all(
        site.ranges.proves_within(index, site.normalize(size))
        for access in accesses(If(test, NOTHING), site)
        for index, size in zip(access.indices, access.buffer.shape, strict=True)
    )
