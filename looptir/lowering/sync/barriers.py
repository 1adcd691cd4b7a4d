"""Inserting the barriers that keep threads to the order of the sequential program."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from looptir.ir.addressing import MemoryMap
from looptir.ir.analysis.access import Access, Site, accesses, sites
from looptir.ir.analysis.accumulation import are_atomic
from looptir.ir.analysis.dependence import agreement, prove_pair_disjoint
from looptir.ir.analysis.verdict import Proved
from looptir.ir.atomics import receiver_of
from looptir.ir.expr import Buffer, Const, Var
from looptir.ir.stmt import (
    NOTHING,
    Assert,
    Async,
    Barrier,
    Block,
    Fence,
    For,
    Let,
    Pipeline,
    Print,
    ProducerConsumer,
    Reach,
    Seq,
    Stmt,
    Store,
    Wait,
    seq,
    while_condition,
)
from looptir.ir.visit import children, own_exprs, with_children
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import divergence

Exposed = list[tuple[Access, Reach]]  # each with the barrier between it and one end of a statement


def barrier_at(kernel: KernelIR, reach: Reach, site: Site, before: Stmt) -> Stmt:
    """A barrier, if everyone who takes part is sure to reach `site`."""
    if reach is Reach.NONE:
        return NOTHING
    threads = kernel.threads
    in_turn = any(isinstance(loop, Pipeline) and loop.specialized for loop in site.loops)
    if threads.ping_pong and reach is Reach.THREAD_BLOCK and in_turn:
        why = "all warpgroups must meet here, but only the one whose turn it is can arrive"
        instead = "compute_at what they share outside the pipeline, or bind without turns=True"
        raise kernel.error(before, why, instead)
    among = threads.variables if reach is Reach.THREAD_BLOCK else {threads.lane.var}
    if not kernel.as_written and (condition := divergence(site, among)):
        raise kernel.error(
            before,
            "threads must wait for each other here, but some may never arrive, "
            f"since it depends on {condition}",
            "move that condition into the blocks, as T.where; or pad_einsum, so that it goes away",
        )
    return Barrier(reach)


def insert_barriers(kernel: KernelIR) -> KernelIR:
    if not kernel.threads.variables:
        return kernel
    return kernel.with_body(_Inserter(kernel).visit(kernel.body, kernel.site).stmt)


@dataclass(frozen=True)
class _Ordered:
    stmt: Stmt
    head: Exposed
    tail: Exposed
    fence: Reach = Reach.NONE  # the widest barrier that it is sure to pass


def _behind(exposed: Exposed, fence: Reach) -> Exposed:
    return [(a, max(reach, fence)) for a, reach in exposed if fence is not Reach.THREAD_BLOCK]


def _sets_a_flag(access: Access) -> bool:
    """Whether it stores a constant in global memory, so that its own order does not matter."""
    is_constant = isinstance(access.stmt, Store) and isinstance(access.stmt.value, Const)
    return is_constant and access.is_write and access.buffer.scope == "global"


class _Inserter:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.threads = kernel.threads
        self.constant = set(kernel.func.buffers) - kernel.written
        self.on_mbarriers: set[Buffer] = set()
        self.in_flight: dict[int, list[Access]] = {}  # by the uid of an `Async`
        for node, site in sites(kernel.body, kernel.site):
            if isinstance(node, ProducerConsumer):
                self.on_mbarriers.update(b for circular in node.circular for b in circular.buffers)
            elif isinstance(node, Async):
                self.in_flight.setdefault(node.uid, []).extend(accesses(node, site))
        self.carried: set[Access] = set()  # those of an earlier iteration than their place shows
        self.places = {
            b: range(start, start + MemoryMap(b, kernel.ranges).size.const * b.dtype.bytes)
            for b, start in kernel.offsets.items()
        }

    def visit(self, stmt: Stmt, site: Site) -> _Ordered:
        match stmt:
            case Barrier(reach):
                return _Ordered(stmt, [], [], reach)
            case Async(body=body):  # Its accesses may begin here, and end at their wait.
                inner = self.visit(body, site)
                return _Ordered(replace(stmt, body=inner.stmt), inner.head, [])
            case Wait():
                found = [replace(x) for uid in stmt.awaited for x in self.in_flight[uid]]
                self.carried.update(found if stmt.carried else ())
                ended = [x for x in found if x.buffer.is_shared]
                ended += (x for x in found if x.buffer.scope == "global" and not x.is_write)
                return replace(self._leaf(stmt, ended), head=[])
            case Store(buffer, indices, value) if self.kernel.lockstep and self._races(stmt, site):
                read = Var(f"new_{buffer.name}", value.dtype)
                write = self._leaf(Store(buffer, indices, read), accesses(stmt, site)[-1:])
                both = self._in_sequence(
                    [self._own_reads(Let(read, value, NOTHING), site), write], site
                )
                return replace(both, stmt=Let(read, value, both.stmt))
            case Store() | Block() | Assert() | Print():
                return self._leaf(stmt, accesses(stmt, site))
            case Seq(stmts):
                parts = [self.visit(member, site) for member in stmts]
                for n, (before, member) in enumerate(itertools.pairwise(stmts), 1):
                    if isinstance(member, Fence):  # A barrier inside `before` comes too soon.
                        writes = (x for x in accesses(before, site) if x.is_write)
                        parts[n] = replace(self._leaf(member, writes), head=[])
                return self._in_sequence(parts, site)
            case For():
                return self._loop(stmt, site)
        return self._around(stmt, site)

    def _races(self, store: Store, site: Site) -> bool:
        """Whether one thread may store what another is still to read for the same statement."""
        found = self._leaf(store, accesses(store, site)).head
        reads, writes = ([x for x in found if x[0].is_write == kind] for kind in (False, True))
        return self._needed(reads, writes, site) is not Reach.NONE

    def _leaf(self, stmt: Stmt, found: Iterable[Access]) -> _Ordered:
        written = self.kernel.written
        kept = [(a, Reach.NONE) for a in found if a.buffer.is_shared or a.buffer in written]
        return _Ordered(stmt, kept, kept)

    def _own_reads(self, stmt: Stmt, site: Site) -> _Ordered:
        hollow = with_children(stmt, [NOTHING] * len(children(stmt)))
        return self._leaf(NOTHING, accesses(hollow, site))

    def _around(self, stmt: Stmt, site: Site) -> _Ordered:
        """A condition or a binding: its own reads come first, then one of its bodies."""
        own = self._own_reads(stmt, site)
        parts = []
        for child in children(stmt):
            inside = site.inside(stmt, child)
            parts.append(self._in_sequence([own, self.visit(child, inside)], inside))
        if self.kernel.lockstep and parts[1:]:  # Threads may take both, the first one first.
            between = barrier_at(
                self.kernel, self._needed(parts[0].tail, parts[1].head, site), site, stmt
            )
            if self.kernel.variation.of(site, *own_exprs(stmt)):
                parts[0] = replace(parts[0], stmt=seq([parts[0].stmt, between]))
        new = with_children(stmt, [part.stmt for part in parts])
        head = [entry for part in parts for entry in part.head]
        return _Ordered(new, head, [*own.tail, *(entry for part in parts for entry in part.tail)])

    def _in_sequence(self, parts: Sequence[_Ordered], site: Site) -> _Ordered:
        stmts: list[Stmt] = []
        head: Exposed = []
        tail: Exposed = []
        fence = Reach.NONE
        for part in parts:
            reach = self._needed(tail, part.head, site)
            stmts += [barrier_at(self.kernel, reach, site, part.stmt), part.stmt]
            head += _behind(part.head, max(fence, reach))
            fence = max(fence, reach, part.fence)
            tail = _behind(tail, max(reach, part.fence)) + part.tail
        return _Ordered(seq(stmts), head, tail, fence)

    def _loop(self, loop: For, site: Site) -> _Ordered:
        inside = site.inside(loop)
        body = self._in_sequence(
            [self._own_reads(loop, site), self.visit(loop.body, inside)], inside
        )
        reach = self._needed(body.tail, body.head, site, loop.var)
        between = barrier_at(self.kernel, reach, inside, loop)
        if while_condition(loop):  # The next test comes before the next body.
            tail = _behind(body.tail, reach) + self._own_reads(loop, site).tail
            return _Ordered(replace(loop, body=seq([body.stmt, between])), body.head, tail)
        new = replace(loop, body=seq([between, body.stmt]))
        # A producer's loads start before the loop does, so no barrier inside it comes between.
        found = accesses(loop, site) if isinstance(loop, ProducerConsumer) else []
        early = self._leaf(new, (a for a in found if a.buffer in self.on_mbarriers))
        runs = site.ranges.proves(site.normalize(loop.extent) - 1)
        fence = max(body.fence, reach) if runs else Reach.NONE
        own = self._own_reads(loop, site)  # The extent is read before any barrier in the loop.
        head = [*own.head, *_behind(body.head, reach), *early.head]
        return _Ordered(new, head, [*([] if runs else own.tail), *body.tail, *early.tail], fence)

    def _needed(self, tail: Exposed, head: Exposed, site: Site, loop: Var | None = None) -> Reach:
        """The barrier between the two; with `loop`, between its different iterations."""
        same = [var for var in site.loop_vars if var not in self.threads.variables]
        needed = Reach.NONE
        for (first, after), (second, before) in itertools.product(tail, head):
            present = max(after, before)
            if max(present, needed) < Reach.THREAD_BLOCK and (first.is_write or second.is_write):
                reach = self._hazard(first, second, same, loop)
                needed = max(needed, reach if reach > present else Reach.NONE)
        return needed

    def _hazard(self, first: Access, second: Access, same: list[Var], loop: Var | None) -> Reach:
        buffer = first.buffer
        if buffer is not second.buffer:
            a, b = self.places.get(buffer), self.places.get(second.buffer)
            overlap = a and b and a.start < b.stop and b.start < a.stop
            return Reach.THREAD_BLOCK if overlap else Reach.NONE
        if buffer in self.on_mbarriers:
            return Reach.NONE
        is_seen = receiver_of(first.stmt) or receiver_of(second.stmt)
        if are_atomic(first, second) and (first.stmt is second.stmt or not is_seen):
            return Reach.NONE
        if first.stmt is second.stmt and _sets_a_flag(first) and second.is_write:
            return Reach.NONE
        if first in self.carried:
            same, loop = [axis.var for axis in self.kernel.grid], None
        agreed = agreement(first, second, same, self.constant)
        if agreed.impossible or (loop and agreed.forces(loop)):
            return Reach.NONE

        def moves(axis: Var) -> bool:
            places = (self.kernel.variation.of(x.site, *x.exprs) for x in (first, second))
            return all(axis in place for place in places)

        def same_thread(axis: Var) -> bool:
            if agreed.forces(axis) or (buffer in self.kernel.claimed and moves(axis)):
                return True
            # Worth the slower, exact check: a barrier here could be one that cannot be placed.
            exact = self.kernel.lockstep or not buffer.is_shared
            exact = exact and not first.site.blocks and not second.site.blocks
            return exact and isinstance(prove_pair_disjoint(first, second, axis, same), Proved)

        return self.threads.reach_across(v for v in self.threads.variables if not same_thread(v))
