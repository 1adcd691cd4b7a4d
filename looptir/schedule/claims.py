"""What a step does to the loop kinds that the script itself wrote."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.ir import visit
from looptir.ir.analysis.access import Site, accesses, by_buffer, sites
from looptir.ir.analysis.dependence import prove_disjoint
from looptir.ir.analysis.verdict import Proved, Unknown
from looptir.ir.expr import Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, Barrier, Block, For, Stmt, seq, statements
from looptir.ir.threads.lockstep import (
    Variation,
    is_own,
    lockstep_loop,
    reduced_indices,
    thread_loops,
)
from looptir.schedule.analysis.locate import Path, Refusal
from looptir.schedule.analysis.nest_index import changed_nests
from looptir.schedule.primitives.loops.bind_parallel_vectorize import objection

# These leave every access in its place in time, so they need no proof about threads.
KEEP_THE_ORDER = (
    *("split", "fuse", "unroll", "add_unit_loop", "annotate", "unannotate"),
    *("transform_layout", "storage_align", "set_layout"),
)


def open_claims(func: PrimFunc) -> frozenset[Var]:
    """The claims that have no proof. No step may make another one need trust."""
    found: set[Var] = set()
    for nest in statements(func.body.body) if func.claims else ():
        loops = [x for x in visit.walk(nest) if isinstance(x, For) and x.var in func.claims]
        found.update(x.var for x in loops if lockstep_loop(nest) or objection(func, x))
    return frozenset(found)


def require_lockstep_kept(old: PrimFunc, new: PrimFunc) -> None:
    """A step reasons about one thread, which is enough only where no two of them meet."""
    if not old.claims or not any(map(lockstep_loop, changed_nests(new, old))):
        return
    for func, (path, changed) in zip((old, new), _difference(old.body, new.body), strict=True):
        threads = [loop.var for loop in thread_loops(func.body, old.claims)]
        variation = Variation(func.body, Site.of(func), threads)
        outside = Site.of(func, (*path, *changed[:1]))
        for stmt in changed:
            is_inside = any(lockstep_loop(loop) for loop in outside.loops)
            for node, site in sites(stmt, outside) if is_inside or lockstep_loop(stmt) else ():
                if _is_meeting(node, site, threads):
                    raise _refusal(node, "it would change code around a place where they meet")
        found = accesses(seq(changed), outside)
        for buffer, group in by_buffer(found).items():
            writes = [a for a in group if a.is_write and not is_own(buffer, a.site)]
            apart = {x for a in writes for x in variation.of_statement(a.stmt, a.site)}
            for loop in apart.intersection(outside.loop_vars):
                same = [var for var in outside.loop_vars if var not in threads]
                if not isinstance(verdict := prove_disjoint(group, loop, same), Proved):
                    raise _refusal(writes[0].stmt, verdict.why)


def _is_meeting(stmt: Stmt, site: Site, threads: Sequence[Var]) -> bool:
    if isinstance(stmt, Block):
        return not reduced_indices(stmt, site).isdisjoint(threads)
    return isinstance(stmt, Barrier) or (isinstance(stmt, For) and stmt.var in threads)


def _refusal(at: Stmt, why: str) -> Refusal:
    reason = Unknown(f"the script's own threads work together in this kernel, and {why}")
    return Refusal(at, reason, "take steps within one nest, in which they do not")


def _difference(old: Stmt, new: Stmt) -> list[tuple[Path, Sequence[Stmt]]]:
    """On each side, the least run of statements that holds all changes, and the path to it."""
    paths: tuple[list[Stmt], list[Stmt]] = [], []
    runs = [old], [new]
    while len(runs[0]) == len(runs[1]) == 1 and _hollow(runs[0][0]) == _hollow(runs[1][0]):
        for path, run in zip(paths, runs, strict=True):
            path.append(run[0])
            run[:] = visit.children(run[0])
        for end in (0, -1):
            while all(runs) and runs[0][end] is runs[1][end]:
                del runs[0][end], runs[1][end]
    return [(tuple(path), run) for path, run in zip(paths, runs, strict=True)]


def _hollow(stmt: Stmt) -> object:
    """What it does, apart from its children and what it allocates for them."""
    if isinstance(stmt, Block):
        return stmt.uid, stmt.axes, stmt.predicate, stmt.init is None
    return visit.map_children(stmt, lambda _: NOTHING)
