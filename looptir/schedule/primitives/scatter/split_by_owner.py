"""`split_by_owner`: each element gets an owner, which runs all the iterations that touch it."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import accesses, sites
from looptir.ir.analysis.independence import obstacle
from looptir.ir.analysis.validate import is_plainly_inside
from looptir.ir.analysis.verdict import reworded
from looptir.ir.expr import Const, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, For, If, Let, Report, Store
from looptir.schedule.analysis import nests
from looptir.schedule.analysis.locate import Refusal, find_loop, open_loop
from looptir.schedule.analysis.nest_index import accesses_to


def split_by_owner(func: PrimFunc, var: Var, parts: int) -> tuple[PrimFunc, Var]:
    """The first index that data choose decides the owner, by its remainder."""
    found = open_loop(func, var)
    loop, site = found.node, found.opened_site
    nests.require_plain(loop)
    nests.require_steady_extent(loop, loop)
    writes = (access for access in accesses(loop, site) if access.is_write)
    keys = ((x, a) for a in writes for x in a.exprs if visit.loads(x) and var in visit.variables(x))
    key, write = next(keys, (None, None))
    if key is None or write is None:
        raise Refusal(loop, f"{var.name} stores at no index that its data choose", "use split")

    # The test goes just inside the last loop that the index depends on.
    around = write.site.loops[len(site.loops) :]
    depth = max(n for n, each in enumerate(around) if each.var in visit.variables(key))
    holder, owner = around[depth], Var(f"{var.name}_owner")
    test = make.equal(make.floormod(key, parts), owner)
    inside = next(at for stmt, at in sites(loop, site) if stmt is holder).inside(holder)
    effects = [sum(isinstance(x, Store | Report) for x in visit.walk(s)) for s in (loop, holder)]
    reads = accesses(If(test, NOTHING), inside)
    is_guarded = write.site.conditions != inside.conditions
    if (
        effects[0] > effects[1]
        or not visit.variables(key).isdisjoint(
            x.var for x in visit.walk(loop) if isinstance(x, Let)
        )
        or any(read.buffer in visit.buffers_written(loop) for read in reads)
        or (is_guarded and not all(map(is_plainly_inside, reads)))
    ):
        why = f"`{key}` cannot be worked out ahead of all that {var.name} does"
        raise Refusal(holder, why, "compute the indices in a nest of their own, and split last")

    path = visit.path_to(loop, lambda stmt: stmt is holder)
    tested = visit.replace_at(path, replace(holder, body=If(test, holder.body)))
    result = found.replaced_by(For(owner, Const(parts), tested))
    owners = find_loop(result, owner).node
    if reason := obstacle(result, owners, accesses_to(result, visit.buffers_written(loop))):
        reason = reworded(reason, "the owners would not be independent: {}")
        raise Refusal(loop, reason, "give each array that it stores to a nest of its own")
    return result, owner
