"""Interprets a kernel whose threads run in lockstep. Each statement takes a frame for each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, init_condition, sites
from looptir.ir.analysis.reducers import as_update
from looptir.ir.atomics import atomic_call, fetched_from
from looptir.ir.errors import SimulationError
from looptir.ir.expr import Buffer, Expr, Var
from looptir.ir.stmt import (
    THREAD_AXES,
    Barrier,
    Block,
    For,
    If,
    Let,
    Seq,
    Stmt,
    Store,
    seq,
    statements,
    while_condition,
)
from looptir.ir.threads.lockstep import (
    Variation,
    has_invariant,
    is_own,
    reduced_indices,
    thread_loops,
)

Frame = list[Any]  # Here, its last member is the thread's index along each axis.
Code = Callable[[Frame], Any]
Together = Callable[[list[Frame]], None]
_PLAIN = (Store, Seq, If, Let, For, Block, Barrier)


class Sequential(Protocol):
    def stmt(self, stmt: Stmt) -> Code: ...
    def expr(self, expr: Expr) -> Code: ...
    def allocate(self, buffer: Buffer) -> Code: ...
    def slot(self, thing: Var | Buffer) -> int: ...
    def defining(self, things: Iterable[Var | Buffer]) -> AbstractContextManager[range]: ...
    def fault(self, stmt: Stmt, message: str) -> SimulationError: ...


class Threads:
    def __init__(self, one: Sequential, kernel: For, site: Site, claims: Collection[Var]) -> None:
        self._one, self._kernel, self._site = one, kernel, site
        self._bound = {loop.var: loop for loop in thread_loops(kernel, claims)}
        self._variation = Variation(kernel, site, self._bound)

    def compiled(self) -> Code:
        sizes = dict.fromkeys(THREAD_AXES, 1)
        for loop in self._bound.values():
            if (extent := make.constant_of(loop.extent)) is None:
                raise self._one.fault(loop, "threads that work together need a constant extent")
            sizes[str(loop.thread)] = max(sizes[str(loop.thread)], extent)
        counts = map(range, reversed(sizes.values()))
        indices = [dict(zip(reversed(sizes), x, strict=True)) for x in itertools.product(*counts)]
        varying = (x for x in self._site.allocated if self._is_apart(x, self._site))
        own = [self._one.slot(buffer) for buffer in varying]
        body = self._stmt(self._kernel, self._site)

        def run(frame: Frame) -> None:
            frames: list[Frame] = [[*frame, index] for index in indices]
            for each, slot in itertools.product(frames[1:], own):
                each[slot] = _copied(each[slot])
            body(frames)

        return run

    def _is_apart(self, buffer: Buffer, site: Site) -> bool:
        """Whether each thread needs a copy. One serves for what they all store alike."""
        return is_own(buffer, site) and bool(self._variation.of_buffer(buffer))

    def _is_alike(self, stmt: Stmt, site: Site) -> bool:
        """Whether all threads do the same, so that one may do it for all. That is only faster."""
        return all(
            isinstance(node, _PLAIN)
            and not atomic_call(node)
            and not self._variation.of_statement(node, where)
            and not has_invariant(*visit.own_exprs(node))
            and not (isinstance(node, Store) and self._variation.of_buffer(node.buffer))
            and not (isinstance(node, For) and node.var in self._bound)
            for node, where in sites(stmt, site)
        )

    def _stmt(self, stmt: Stmt, site: Site) -> Together:
        if self._is_alike(stmt, site):
            once = self._one.stmt(
                stmt if stmt is not self._kernel else replace(stmt, annotations=())
            )
            return lambda frames: once(frames[0])
        match stmt:
            case Seq(stmts):
                return _in_order([self._stmt(member, site) for member in stmts])
            case If(condition, then, otherwise):
                sides = [self._stmt(x, site.inside(stmt, x)) for x in (then, otherwise) if x]
                return self._branches(stmt, condition, *sides)
            case Let(var, value, body) if atomic := fetched_from(stmt):
                compute, rest = self._one.expr(value), seq(statements(body)[1:])
                with self._one.defining([var]) as (slot,):
                    fetch = _in_order([_set(slot, compute), self._stmt(atomic, site)])
                    use = self._stmt(rest, site.inside(stmt))
                return _in_order([lambda frames: _for_each(fetch, ([x] for x in frames)), use])
            case Let(var, value, body):
                compute = self._one.expr(value)
                with self._one.defining([var]) as (slot,):
                    return _in_order([_set(slot, compute), self._stmt(body, site.inside(stmt))])
            case For():
                return self._loop(stmt, site)
            case Block():
                return self._block(stmt, site)
            case Store() if atomic_call(stmt):
                pass
            case Store() if not is_own(stmt.buffer, site):
                return self._store(stmt, site)
            case Store():
                each = self._one.stmt(stmt)
                return lambda frames: _for_each(each, frames)
        each = self._one.stmt(stmt)
        idle = set(THREAD_AXES).difference(loop.thread for loop in site.loops)
        return lambda frames: _for_each(each, (x for x in frames if not any(map(x[-1].get, idle))))

    def _store(self, store: Store, site: Site) -> Together:
        exprs = visit.own_exprs(store)
        is_scattered = as_update(store) and visit.loads(*map(site.resolve, store.indices))
        if is_scattered or store.buffer not in visit.buffers_read(store):  # Those become atomics.
            each = self._one.stmt(store)
            return lambda frames: _for_each(each, frames)
        names, values = [Var("read", x.dtype) for x in exprs], list(map(self._one.expr, exprs))
        with self._one.defining(names) as slots:
            write = self._one.stmt(visit.with_own_exprs(store, names))
        return _in_order([*map(_set, slots, values), lambda frames: _for_each(write, frames)])

    def _parting(self, at: Stmt, condition: Expr) -> Callable[[list[Frame]], list[Any]]:
        """Each thread's value of what decides its way."""
        test, is_promised = self._one.expr(condition), has_invariant(condition)

        def run(frames: list[Frame]) -> list[Any]:
            values = list(map(test, frames))
            if (
                is_promised
                and len(set(values)) > 1
                and not self._variation.of(self._site, condition)
            ):
                raise self._one.fault(at, "threads disagree on a T.tvm_thread_invariant")
            return values

        return run

    def _branches(self, at: Stmt, condition: Expr, *sides: Together) -> Together:
        parting = self._parting(at, condition)

        def run(frames: list[Frame]) -> None:
            values = parting(frames)
            for side, wanted in zip(sides, (True, False), strict=False):
                if taking := [x for x, v in zip(frames, values, strict=True) if bool(v) == wanted]:
                    side(taking)

        return run

    def _loop(self, loop: For, site: Site) -> Together:
        condition = while_condition(loop)
        parting = self._parting(loop, condition or loop.extent)
        with self._one.defining([loop.var]) as (slot,):
            body = self._stmt(loop.body, site.inside(loop))

        def repeat(frames: list[Frame]) -> None:
            while frames := list(itertools.compress(frames, parting(frames))):
                body(frames)

        def count(frames: list[Frame]) -> None:
            extents = parting(frames)
            for index in range(max(extents)):
                running = [x for x, extent in zip(frames, extents, strict=True) if index < extent]
                for frame in running:
                    frame[slot] = index
                body(running)

        def spread(frames: list[Frame]) -> None:
            for frame in frames:
                frame[slot] = frame[-1][loop.thread]
            if running := [
                frame for frame in frames if frame[slot] < make.constant_of(loop.extent)
            ]:
                body(running)

        return repeat if condition else spread if loop.var in self._bound else count

    def _block(self, block: Block, site: Site) -> Together:
        one, inside = self._one, site.inside(block)
        if across := [
            self._bound[x].thread for x in reduced_indices(block, site) if x in self._bound
        ]:
            return self._reduction(block, site, across)
        # With nothing in it, the block still checks its axes.
        check = one.stmt(replace(block, body=Seq(()), init=None, allocs=()))
        values = [one.expr(axis.value) for axis in block.axes]
        with one.defining([*(axis.var for axis in block.axes), *block.allocs]) as slots:
            steps = [lambda frames: _for_each(check, frames), *map(_set, slots, values)]
            steps += (self._allocate(buffer, inside) for buffer in block.allocs)
            if block.init is not None:
                init = self._stmt(block.init, site.inside(block, block.init))
                steps.append(self._branches(block, init_condition(block), init))
            steps.append(self._stmt(block.body, inside))
        return self._branches(block, block.predicate, _in_order(steps))

    def _allocate(self, buffer: Buffer, site: Site) -> Together:
        allocate, slot = self._one.allocate(buffer), self._one.slot(buffer)
        if self._is_apart(buffer, site):
            return lambda frames: _for_each(allocate, frames)

        def run(frames: list[Frame]) -> None:
            allocate(frames[0])
            for frame in frames:
                frame[slot] = frames[0][slot]

        return run

    def _reduction(self, block: Block, site: Site, across: Sequence[str | None]) -> Together:
        """Threads take their turns on one result, and then each has it."""
        written = (x for x in visit.buffers_written(block) if x in site.allocated)
        own = [self._one.slot(buffer) for buffer in written if self._is_apart(buffer, site)]
        each = self._one.stmt(block)

        def run(frames: list[Frame]) -> None:
            groups: dict[tuple[int, ...], list[Frame]] = {}
            for frame in frames:
                key = tuple(index for axis, index in frame[-1].items() if axis not in across)
                groups.setdefault(key, []).append(frame)
            for first, *others in groups.values():
                for frame, slot in itertools.product(others, own):
                    frame[slot] = first[slot]
                _for_each(each, (first, *others))
                for frame, slot in itertools.product(others, own):
                    frame[slot] = _copied(first[slot])

        return run


def _copied(memory: memoryview) -> memoryview:
    return memory.obj.copy().data  # type: ignore[attr-defined,no-any-return]


def _for_each(code: Code, frames: Iterable[Any]) -> None:
    for frame in frames:
        code(frame)


def _set(slot: int, compute: Code) -> Together:
    def run(frames: list[Frame]) -> None:
        for frame in frames:
            frame[slot] = compute(frame)

    return run


def _in_order(steps: Sequence[Together]) -> Together:
    def run(frames: list[Frame]) -> None:
        for step in steps:
            step(frames)

    return run
