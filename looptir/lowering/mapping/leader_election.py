"""Deciding which threads do what no loop gave to each of them."""

from __future__ import annotations

from dataclasses import replace

from looptir.intrin.base import Executor
from looptir.intrin.staging import effects_in, is_producer_load
from looptir.ir.addressing import RegisterMap
from looptir.ir.analysis.access import Site, accesses
from looptir.ir.arith import Sum, substitute_sum
from looptir.ir.expr import Var
from looptir.ir.layout import Fragment
from looptir.ir.stmt import (
    NOTHING,
    Block,
    Distributed,
    For,
    Stmt,
    Store,
)
from looptir.ir.threads.lockstep import control
from looptir.ir.visit import (
    buffers_read,
    buffers_written,
    loads,
    rewrite,
    variables,
    variables_in,
    walk,
)
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.mapping.lone_statements import is_placed
from looptir.lowering.walks import buffers_in, divergence, is_in_memory, replace_outermost, when


def elect_threads(kernel: KernelIR) -> KernelIR:
    """What stores the same thing from many threads runs on one, or is shared out among them.

    Every thread runs what only writes its own registers.
    """
    threads = kernel.threads
    lane = threads.lane.var

    def elected(stmt: Stmt, site: Site) -> Stmt | None:
        if is_placed(stmt):
            return stmt
        if not isinstance(stmt, Store | Block):
            return None
        idle = _idle_axes(kernel, stmt, site)
        if kernel.as_written and isinstance(stmt, Store):  # A local value may tell threads apart.
            idle -= kernel.variation.of_statement(stmt, site)
        elif idle and _is_decided_by_data(stmt, site):  # Any thread may be the one that stores.
            idle -= kernel.variation.of(site, *control(site))
        if isinstance(stmt, Store) and stmt.buffer.is_fragment:
            _check_replicas_agree(kernel, stmt, site)
        if isinstance(stmt, Store) or any(x.executor is Executor.THREAD for x in effects_in(stmt)):
            return when(threads.first_along(idle), stmt)
        if is_producer_load(stmt):  # Its pipeline chooses the thread.
            return stmt
        if isinstance(stmt, Distributed):
            _check_temporaries(kernel, stmt)
            if not any(buffer.is_fragment for buffer in buffers_in(stmt)):
                return replace(stmt, across=tuple(x.var for x in threads.axes if x.var in idle))
        is_own = isinstance(stmt, Distributed) and stmt.partial  # Lowering made it, lane by lane.
        if (lane in variables_in(stmt) and not is_own) or divergence(
            site, {lane} & threads.variables
        ):
            raise kernel.error(
                stmt,
                "all lanes of a warp must run this together, but it depends on a loop bound to "
                "threadIdx.x, or on a condition that lanes may answer differently",
                'leave threadIdx.x unbound around it; bind outer loops to "warp" or "warpgroup"',
            )
        return when(threads.first_along(idle - {lane}), stmt)

    return kernel.with_body(replace_outermost(kernel.body, kernel.site, elected))


def _is_decided_by_data(stmt: Stmt, site: Site) -> bool:
    """Whether data say if a store runs, and it does no harm to repeat it."""
    is_repeatable = isinstance(stmt, Store) and stmt.buffer not in buffers_read(stmt)
    return is_repeatable and bool(loads(*control(site)))


def _idle_axes(kernel: KernelIR, stmt: Stmt, site: Site) -> set[Var]:
    """The axes along which all threads would store to the same places in memory."""
    stores = [a for a in accesses(stmt, site) if a.is_write and is_in_memory(a.buffer)]
    indices = loads(*(index for store in stores for index in store.exprs))
    if not stores or any(kernel.storage.get(x.buffer, Storage()).differs for x in indices):
        return set()
    used = [index.variables for store in stores for index in store.indices]
    used += [guard.variables for store in stores for guard in store.site.guards[0]]
    tested = variables(*(other for store in stores for other in store.site.guards[1]))
    return set(kernel.threads.variables.difference(tested, *used))


def _check_replicas_agree(kernel: KernelIR, store: Store, site: Site) -> None:
    """With threadIdx.x bound by hand, all holders of an element must still store it."""
    ranges, lane = site.loop_ranges, kernel.threads.lane.var
    held = RegisterMap(store.buffer, ranges)
    if not held.layout.replica_bits:
        return
    first, (facts, others) = {lane: held.first_replica(Sum.of(lane))}, site.guards
    deciding = [*facts, *map(site.normalize, (*store.indices, *(x.extent for x in site.loops)))]
    if any(substitute_sum(x, first, ranges) != x for x in deciding) or divergence(
        replace(site, loops=(), conditions=tuple(others)), {lane}
    ):
        why = f"several threads hold each element of {store.buffer.name}, and only some store it"
        raise kernel.error(store, why, "leave threadIdx.x unbound around it")


def _check_temporaries(kernel: KernelIR, block: Distributed) -> None:
    """An iteration of a distributed nest may run on any thread, and beside any other."""
    loops = [node.var for node in walk(block) if isinstance(node, For)][: block.depth]
    # With no loop left, the holders of a fragment's element are still the only ones to run it.
    layouts = (x.layout for x in buffers_in(block) if isinstance(x.layout, Fragment))
    is_partial = any(layout.replica_bits != layout.thread_count - 1 for layout in layouts)
    for buffer in buffers_written(block) if loops or is_partial else ():
        fresh_in = kernel.storage[buffer].fresh_in if buffer in kernel.storage else ()
        if buffer.scope == "local" and buffer in kernel.storage:
            outside = rewrite(kernel.body, lambda stmt: NOTHING if stmt is block else stmt)
            if loops[-1] not in fresh_in if loops else buffer in buffers_in(outside):
                why = f'{buffer.name} is "local", but outlives the iteration that stores it'
                instead = 'set_scope to "shared" or "fragment", or bind the loops yourself'
                raise kernel.error(block, why, instead)
        if is_in_memory(buffer) and loops and loops[0] in fresh_in:
            why = f"{buffer.name} lasts for one iteration, yet all iterations would share it"
            raise kernel.error(block, why, 'set_scope to "local"')
