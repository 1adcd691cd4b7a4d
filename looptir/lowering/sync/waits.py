"""Waiting for what runs in the background, such as wgmma and TMA stores, just before its first use.

A wait names how many groups may stay in flight: those committed after the one that is needed.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from looptir.intrin.staging import is_producer_load
from looptir.ir.expr import Buffer
from looptir.ir.lowered.helper import CommitGroup
from looptir.ir.stmt import (
    NOTHING,
    Acquire,
    Async,
    Distributed,
    For,
    If,
    Release,
    Seq,
    Stmt,
    Wait,
    seq,
)
from looptir.ir.visit import (
    buffers_read,
    buffers_written,
    children,
    map_children,
    walk,
    with_children,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import buffers_in


@dataclass(frozen=True)
class _InFlight:
    age: int = 0  # the fewest groups that have been committed since
    carried: bool = False  # into another iteration of some loop


State = Mapping[int, _InFlight]  # by the uid of an `Async`


def place_waits(kernel: KernelIR) -> KernelIR:
    ops = [node for node in walk(kernel.body) if isinstance(node, Async) and not node.awaited]
    for group in dict.fromkeys(op.group for op in ops):
        placer = _Placer(kernel, group, {op.uid: op for op in ops if op.group is group})
        body, left = placer.visit(kernel.body, {})
        kernel = kernel.with_body(seq([body, placer.wait(left, left, 0)[0]]))
        for buffer in placer.outliving.intersection(kernel.storage):
            kernel = kernel.with_storage(buffer, in_flight_past=kernel.storage[buffer].fresh_in)
    return kernel


class _Placer:
    """Follows one kind of group through the program."""

    def __init__(self, kernel: KernelIR, group: CommitGroup, ops: Mapping[int, Async]) -> None:
        self.kernel, self.group, self.ops = kernel, group, ops
        self.outliving: set[Buffer] = set()  # in use after the iteration that filled them

    def visit(self, stmt: Stmt, state: State) -> tuple[Stmt, State]:
        if isinstance(stmt, Seq):
            return self._sequence(stmt, state)
        if isinstance(stmt, Async) and stmt.uid in self.ops:
            wait, state = self._before(stmt, state)
            older = {uid: replace(each, age=each.age + 1) for uid, each in state.items()}
            return seq([wait, stmt]), {**older, stmt.uid: _InFlight()}
        if not any(isinstance(node, Async) and node.uid in self.ops for node in walk(stmt)):
            wait, state = self._before(stmt, state)
            return seq([wait, stmt]), state
        wait, state = self._before(map_children(stmt, lambda _: NOTHING), state)
        if not isinstance(stmt, For | If) or (isinstance(stmt, For) and stmt.extent == 1):
            body, state = self.visit(children(stmt)[0], state)
            return seq([wait, with_children(stmt, [body])]), state
        settle, state = self._settle(state)
        new, state = self._loop(stmt, state) if isinstance(stmt, For) else self._branch(stmt, state)
        return seq([wait, settle, new]), state

    def _sequence(self, sequence: Seq, state: State) -> tuple[Stmt, State]:
        """A release is not worth a wait of its own, so short statements overtake it."""
        members: list[Stmt] = []
        releases: list[Stmt] = []
        for member in (*sequence.stmts, None):
            if isinstance(member, Release):
                releases.append(member)
            if releases:
                is_forced = not isinstance(member, Acquire | Release | Async | Distributed)
                if not isinstance(member, Release):
                    due = seq(releases) if is_forced or member is None else member
                    wait, state = self._before(due, state)
                    members.append(wait)
                ready = [x for x in releases if is_forced or self._before(x, state)[0] == NOTHING]
                members += ready
                releases = [x for x in releases if x not in ready]
            if member is not None and not isinstance(member, Release):
                new, state = self.visit(member, state)
                members.append(new)
        return seq(members), state

    def _scope(self, body: Stmt, state: State) -> tuple[Stmt, State]:
        body, state = self.visit(body, state)
        settle, state = self._settle(state)
        return seq([body, settle]), state

    def _branch(self, branch: If, state: State) -> tuple[Stmt, State]:
        sides = [self._scope(side, state) for side in children(branch)]
        skipped = state if branch.otherwise is None else {}
        after = _merged(skipped, *(left for _, left in sides))
        return with_children(branch, [side for side, _ in sides]), after

    def _loop(self, loop: For, before: State) -> tuple[Stmt, State]:
        """What one iteration leaves in flight, the next one meets."""
        entry: State = before
        while True:
            carried = {uid: replace(each, carried=True) for uid, each in entry.items()}
            body, after = self._scope(loop.body, carried)
            widened = _merged(entry, after)
            if all(uid in entry and entry[uid].age == each.age for uid, each in widened.items()):
                return with_children(loop, [body]), _merged(before, after)
            entry = widened

    def _settle(self, state: State) -> tuple[Stmt, State]:
        """ptxas serialises instructions whose registers are in flight where control flow joins."""
        due = [uid for uid in state if self.group.pin and not self.ops[uid].overlapped]
        return self.wait(state, due, 0)

    def _before(self, stmt: Stmt, state: State) -> tuple[Stmt, State]:
        """The wait that `stmt` needs."""
        if not state or is_producer_load(stmt):  # Such a load waits for its stage's release.
            return NOTHING, state
        reads, lags = set(buffers_read(stmt)), dict.fromkeys(buffers_written(stmt), 0)
        for release in (node for node in walk(stmt) if isinstance(node, Release)):
            # The producer writes these next.
            lags |= dict.fromkeys(release.circular.buffers, release.lag)
        # Groups of one kind reach an accumulator in order.
        in_order = self.group.pin and isinstance(stmt, Async) and stmt.group is self.group
        needed: dict[int, int] = {}
        for uid, each in state.items():
            op = self.ops[uid]
            clashing = {*lags, *reads.intersection(buffers_written(op))}
            clashing -= lags.keys() & buffers_written(op) if in_order else set()
            # No wait tells that a store to global memory has landed, so nothing may depend on one.
            clashing -= {b for b in buffers_written(op) if b.scope == "global"}
            held = (b for b in buffers_in(op) if b in clashing)
            slacks = [lags.get(buffer, 0) + self._slack(buffer, each) for buffer in held]
            if slacks:
                needed[uid] = each.age + min(slacks)
        return self.wait(state, needed, min(needed.values(), default=0))

    def _slack(self, buffer: Buffer, op: _InFlight) -> int:
        """In a circular buffer, a later iteration meets only a much older group."""
        storage = self.kernel.storage.get(buffer)
        return storage.slack if storage and op.carried else 0

    def wait(self, state: State, needed: Collection[int], pending: int) -> tuple[Stmt, State]:
        if not needed:
            return NOTHING, state
        done = [uid for uid, each in state.items() if each.age >= pending]
        awaited = tuple(dict.fromkeys([*needed, *done]))
        carried = [self.ops[uid] for uid in awaited if state[uid].carried]
        self.outliving.update(b for op in carried for b in buffers_in(op) if b.is_shared)
        registers = (b for uid in done for b in buffers_in(self.ops[uid]) if b.is_fragment)
        wait = Wait(self.group, pending, awaited, bool(carried), tuple(dict.fromkeys(registers)))
        return wait, {uid: each for uid, each in state.items() if uid not in done}


def _merged(*states: State) -> State:
    merged: dict[int, _InFlight] = {}
    for uid, each in (pair for state in states for pair in state.items()):
        known = merged.get(uid, each)
        merged[uid] = _InFlight(min(known.age, each.age), known.carried or each.carried)
    return merged
