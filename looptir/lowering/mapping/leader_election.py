"""Deciding which threads do what no loop gave to each of them."""

from __future__ import annotations

from dataclasses import replace

from looptir.intrin.base import Executor
from looptir.intrin.staging import effects_in, is_producer_load
from looptir.ir.analysis.access import Site, accesses
from looptir.ir.expr import Var
from looptir.ir.stmt import (
    Block,
    Distributed,
    For,
    Stmt,
    Store,
)
from looptir.ir.visit import buffers_written, variables, variables_in, walk
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import buffers_in, divergence, is_in_memory, replace_outermost, when


def elect_threads(kernel: KernelIR) -> KernelIR:
    """What stores the same thing from many threads runs on one, or is shared out among them.

    Every thread runs what only writes its own registers.
    """
    threads = kernel.threads
    lane = threads.lane.var

    def elected(stmt: Stmt, site: Site) -> Stmt | None:
        if not isinstance(stmt, Store | Block):
            return None
        idle = _idle_axes(kernel, stmt, site)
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


def _idle_axes(kernel: KernelIR, stmt: Stmt, site: Site) -> set[Var]:
    """The axes along which all threads would store to the same places in memory."""
    stores = [a for a in accesses(stmt, site) if a.is_write and is_in_memory(a.buffer)]
    if not stores:
        return set()
    used = [index.variables for store in stores for index in store.indices]
    used += [guard.variables for store in stores for guard in store.site.guards[0]]
    tested = variables(*(other for store in stores for other in store.site.guards[1]))
    return set(kernel.threads.variables.difference(tested, *used))


def _check_temporaries(kernel: KernelIR, block: Distributed) -> None:
    """An iteration of a distributed nest may run on any thread, and beside any other."""
    loops = [node.var for node in walk(block) if isinstance(node, For)][: block.depth]
    for buffer in buffers_written(block) if loops else ():
        fresh_in = kernel.storage[buffer].fresh_in if buffer in kernel.storage else ()
        if buffer.scope == "local" and buffer in kernel.storage and loops[-1] not in fresh_in:
            why = f'{buffer.name} is "local", but outlives the iteration that stores it'
            raise kernel.error(block, why, 'set_scope to "shared", or bind the loops yourself')
        if is_in_memory(buffer) and loops[0] in fresh_in:
            why = f"{buffer.name} lasts for one iteration, yet all iterations would share it"
            raise kernel.error(block, why, 'set_scope to "local"')
