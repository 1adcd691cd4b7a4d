"""Kernels that a script writes for threads, which have no meaning one iteration after another.

The threads of such a kernel run in lockstep: all finish a statement before any starts the next, and
all read for a store before any writes. Each has its own local buffers, and they share the shared
ones. A loop that the script binds to threads gives each thread its own index.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from looptir.ir import visit
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer, sites
from looptir.ir.analysis.coverage import private_depth
from looptir.ir.analysis.dependence import outer_loops, prove_disjoint, prove_pair_disjoint
from looptir.ir.analysis.independence import Sharing, classify_loop
from looptir.ir.analysis.reducers import prove_reduction_over
from looptir.ir.analysis.verdict import Proved
from looptir.ir.atomics import fetched_from, receiver_of
from looptir.ir.expr import Address, Buffer, Call, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    GRID_AXES,
    LOCKSTEP,
    NOTHING,
    THREAD_AXES,
    AxisKind,
    Barrier,
    Block,
    Distributed,
    For,
    Invoke,
    Let,
    LoopKind,
    Stmt,
    Store,
    TileOp,
    annotation,
    with_annotation,
)

INVARIANT = "tvm_thread_invariant"  # a call that gives its argument, on which all threads agree


def lockstep_loop(nest: Stmt) -> For | None:
    loops = (node for node in visit.walk(nest) if isinstance(node, For) and node.annotations)
    return next((loop for loop in loops if annotation(loop, LOCKSTEP)), None)


def thread_loops(nest: Stmt, claims: Collection[Var]) -> list[For]:
    """The loops that the script itself binds to threads."""
    loops = (node for node in visit.walk(nest) if isinstance(node, For))
    return [loop for loop in loops if loop.thread in THREAD_AXES and loop.var in claims]


def reduced_indices(block: Block, site: Site) -> set[Var]:
    """The variables that feed the reduce axes of a block that stands at `site`."""
    values = (axis.value for axis in block.axes if axis.kind is AxisKind.REDUCE)
    return visit.variables(*map(site.resolve, values))


def has_invariant(*exprs: Expr) -> bool:
    parts = (part for expr in exprs for part in visit.walk_expr(expr))
    return any(isinstance(part, Call) and part.op == INVARIANT for part in parts)


def without_invariants(expr: Expr) -> Expr:
    return visit.rewrite_expr(
        expr, lambda part: part.args[0] if isinstance(part, Call) and part.op == INVARIANT else part
    )


def is_own(buffer: Buffer, site: Site) -> bool:
    """Whether each thread has a copy of its own."""
    around = site.loops[: site.allocated.get(buffer, 0)]
    if buffer.scope == "global":
        return any(loop.thread in THREAD_AXES for loop in around)
    return not buffer.is_shared


class Variation:
    """Along which of some thread indices each value of a kernel may differ.

    Threads that load from one place in memory get one value, as they do so in lockstep.
    """

    def __init__(self, body: Stmt, site: Site, indices: Collection[Var]) -> None:
        self._known: dict[Var | Buffer, frozenset[Var]] = {x: frozenset([x]) for x in indices}
        flows: list[tuple[Var | Buffer, set[Var | Buffer]]] = []
        for stmt, where in sites(body, site):
            if isinstance(stmt, Let) and (atomic := fetched_from(stmt)):
                flows += (
                    (x, set(indices)) for x in (stmt.var, atomic.buffer)
                )  # A site inlines it.
            elif receiver := receiver_of(stmt):
                flows.append((receiver, set(indices)))
            elif isinstance(stmt, Let):
                flows.append((stmt.var, _sources(where.resolve(stmt.value))))
            elif isinstance(stmt, Store) and is_own(stmt.buffer, where):
                exprs = map(where.resolve, visit.own_exprs(stmt))
                flows.append((stmt.buffer, _sources(*exprs, *control(where))))
            elif isinstance(stmt, Invoke | Distributed | TileOp):  # These tell lanes apart.
                pointers = (x.buffer for x in visit.mentions_in(stmt) if isinstance(x, Address))
                written = (*pointers, *visit.buffers_written(stmt))
                flows += ((x, set(indices)) for x in written if is_own(x, where))
        changed = True
        while changed:
            changed = False
            for target, sources in flows:
                if not (found := self._along(sources)) <= self.of_buffer(target):
                    self._known[target], changed = found | self.of_buffer(target), True

    def _along(self, sources: Collection[Var | Buffer]) -> frozenset[Var]:
        return frozenset[Var]().union(*map(self.of_buffer, sources))

    def of_buffer(self, held: Var | Buffer) -> frozenset[Var]:
        return self._known.get(held, frozenset())

    def of(self, site: Site, *exprs: Expr) -> frozenset[Var]:
        return self._along(_sources(*map(site.resolve, exprs)))

    def of_statement(self, stmt: Stmt, site: Site) -> frozenset[Var]:
        """Of what it evaluates, and of whether it runs."""
        return self.of(site, *visit.own_exprs(stmt), *control(site))

    def divergence(self, site: Site, among: Collection[Var]) -> Expr | None:
        """A condition or an extent around `site` on which threads along these axes may disagree."""
        return next((x for x in control(site) if not self.of(site, x).isdisjoint(among)), None)


def control(site: Site) -> list[Expr]:
    """What decides whether a statement runs, and how often."""
    return [*site.conditions, *(site.resolve(loop.extent) for loop in site.loops)]


def _sources(*exprs: Expr) -> set[Var | Buffer]:
    found: set[Var | Buffer] = set()
    pending = list(exprs)
    while pending:
        expr = pending.pop()
        if isinstance(expr, Var | Load):
            found.add(expr if isinstance(expr, Var) else expr.buffer)
        if not (isinstance(expr, Call) and expr.op == INVARIANT):
            pending += visit.operands(expr)
    return found


def as_written(func: PrimFunc) -> PrimFunc:
    """A script's function with its claims noted, and each kernel marked that needs lockstep."""
    loops = (node for node in visit.walk(func.body) if isinstance(node, For))
    claims = frozenset(x.var for x in loops if x.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED))
    everything = functools.cache(lambda: accesses(func.body, Site.of(func)))

    def marked(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Barrier):  # Outside a kernel, there is no thread to wait for.
            return NOTHING
        if not isinstance(stmt, For) or stmt.thread not in GRID_AXES + THREAD_AXES:
            if has_invariant(*(exprs := visit.own_exprs(stmt))):
                stmt = visit.with_own_exprs(stmt, list(map(without_invariants, exprs)))
            return visit.map_children(stmt, marked)
        nodes = list(visit.walk(stmt))
        if any(isinstance(x, Barrier) or has_invariant(*visit.own_exprs(x)) for x in nodes) or any(
            _communicates(func, loop, everything()) for loop in thread_loops(stmt, claims)
        ):
            return replace(stmt, annotations=with_annotation(stmt.annotations, LOCKSTEP, True))
        return stmt

    root = marked(func.body)
    assert isinstance(root, Block)
    return replace(func, body=root, claims=claims)


def _communicates(func: PrimFunc, loop: For, everything: Sequence[Access]) -> bool:
    """Whether the threads of `loop` mean something that its iterations in order do not."""
    written = visit.buffers_written(loop) if loop.extent != 1 else []
    for buffer, found in by_buffer(a for a in everything if a.buffer in written).items():
        inside = [access for access in found if loop.var in access.site.loop_vars]
        depth = len(outer_loops(inside[0], loop.var))
        if buffer.is_shared and found[0].site.allocated.get(buffer, 0) > depth:
            if _is_one_for_all(inside, loop.var, depth):
                return True
        elif all(access.is_write for access in found) or buffer.is_fragment:
            continue
        elif not isinstance(classify_loop(func, loop, found)[buffer], Sharing):
            if isinstance(prove_reduction_over(inside, loop.var), Proved):
                continue
            if buffer.is_shared or _is_kept_by_threads(found, inside) or _agree(func, inside, loop):
                return True
    return False


def _is_one_for_all(found: Sequence[Access], loop: Var, depth: int) -> bool:
    """Of a shared buffer under `loop`. If threads store over each other, each needs a copy."""
    if isinstance(prove_disjoint(found, loop), Proved):
        return False
    same, writes = outer_loops(found[0], loop), (a for a in found if a.is_write)
    collides = not all(isinstance(prove_pair_disjoint(a, a, loop, same), Proved) for a in writes)
    lasting = [replace(a, site=replace(a.site, allocated={})) for a in found]
    return not (collides and private_depth(lasting) > depth)


def _is_kept_by_threads(found: Sequence[Access], inside: Sequence[Access]) -> bool:
    """Whether a local buffer takes each thread's own values into a bound loop, or out of one."""
    reads = (access for access in found if not access.is_write)
    is_bound = all(any(loop.thread in THREAD_AXES for loop in a.site.loops) for a in reads)
    return found[0].buffer.scope == "local" and is_bound and len(inside) < len(found)


def _agree(func: PrimFunc, inside: Sequence[Access], loop: For) -> bool:
    """Whether all threads read some memory, and later store the same values to it."""
    variation = Variation(func.body, Site.of(func), [loop.var])
    buffer, writes = inside[0].buffer, [access for access in inside if access.is_write]
    return (
        buffer.scope == "global"
        and len(writes) < len(inside)
        and not any(variation.of_statement(a.stmt, a.site) for a in writes)
        and not any(buffer in visit.buffers_read(a.stmt) for a in writes)
    )
