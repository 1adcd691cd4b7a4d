"""Joining one value from each thread: by shuffles inside a warp, through shared memory beyond.

The order is fixed, so a result never changes from run to run, and every thread ends up with it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from looptir.intrin.ptx.sync import SHUFFLE_XOR
from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.combiner import Combiner, assigned, choosing
from looptir.ir.arith import Ranges, to_expr
from looptir.ir.expr import Address, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import (
    NOTHING,
    AllReduce,
    Block,
    Declare,
    For,
    Invoke,
    Let,
    Stmt,
    Store,
    seq,
    unrolled,
)
from looptir.ir.visit import substitute, variables, walk
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.threads import WARP, Threads
from looptir.lowering.walks import divergence, replace_outermost, when

_MOST_READ_ALONE = 8  # partial results that each thread reads itself, rather than shuffle again
_MOST_BATCHED = 16384  # bytes of shared memory that are worth spending to save barriers


@dataclass(frozen=True, slots=True, kw_only=True)
class _Combining(AllReduce):
    combiners: tuple[Combiner, ...]  # each takes as many of the stores as it has places


def all_reduce(
    block: Block, tuples: Sequence[tuple[Sequence[Load], Combiner]], thread_axes: tuple[str, ...]
) -> AllReduce:
    """Joins each tuple of registers, in place. One that does not commute has a single axis."""
    body = seq(Store(x.buffer, x.indices, x) for values, _ in tuples for x in values)
    combiners = tuple(combiner for _, combiner in tuples)
    return _Combining(
        block.name, (), body, uid=block.uid, thread_axes=thread_axes, combiners=combiners
    )


def expand_all_reduces(kernel: KernelIR) -> KernelIR:
    batches: list[_Batch] = []

    def noted(stmt: Stmt, site: Site) -> Stmt | None:
        if batch := _batch(stmt, kernel.threads):
            batches.append(batch)
        return stmt if batch else None

    replace_outermost(kernel.body, kernel.site, noted)
    # Each value has its own row, so that none waits for the readers of the one before.
    joins = [j for batch in batches for j in batch.joins * batch.count if j.slots > 1]
    scratch: dict[str, Buffer] = {}
    for dtype in dict.fromkeys(value.dtype for join in joins for value in join.values):
        alike = [join for join in joins for value in join.values if value.dtype == dtype]
        shape = (len(alike), max(j.groups for j in alike), max(j.slots for j in alike))
        scratch[dtype] = Buffer("partials", tuple(map(Const, shape)), dtype, "shared")
    used_rows: Counter[str] = Counter()

    def expanded(stmt: Stmt, site: Site) -> Stmt | None:
        if not (batch := _batch(stmt, kernel.threads)):
            return None
        diverges = kernel.variation.divergence if kernel.lockstep else divergence
        if condition := diverges(site, axes_within_warps(kernel.threads)):
            raise kernel.error(
                batch.node,
                "threads must combine their results here, but some may never arrive, "
                f"since it depends on {condition}",
                "move that condition into the reduction's block, as T.where",
            )
        halves: list[tuple[Stmt, Stmt]] = []
        for join in batch.joins:
            if join.slots == 1:
                halves.append((join.butterfly(join.masks, site.loop_ranges), NOTHING))
                continue
            rows = []
            for dtype in (value.dtype for value in join.values):
                rows.append(Load(scratch[dtype], (make.add(batch.position, used_rows[dtype]),)))
                used_rows[dtype] += batch.count
            halves.append(join.through(rows, site))
        # All values are published before any is read, so one barrier serves them all.
        return seq(batch.for_each(seq(half)) for half in zip(*halves, strict=True))

    body = replace_outermost(kernel.body, kernel.site, expanded)
    storage = {**kernel.storage, **dict.fromkeys(scratch.values(), Storage())}
    return replace(kernel, body=body, storage=storage)


@dataclass(frozen=True)
class _Batch:
    """Joins that share a barrier, for each of the partial results that `loops` count through."""

    node: AllReduce
    joins: list[Join]
    loops: dict[Var, int]

    @property
    def count(self) -> int:
        return math.prod(self.loops.values())

    @property
    def position(self) -> Expr:
        position: Expr = Const(0)
        for var, extent in self.loops.items():
            position = make.add(make.mul(position, extent), var)
        return position

    def for_each(self, body: Stmt) -> Stmt:
        for var, extent in reversed(self.loops.items()) if body != NOTHING else ():
            copy = Var(var.name, var.dtype)
            body = unrolled(copy, extent, substitute(body, {var: copy}))
        return body


def _batch(stmt: Stmt, threads: Threads) -> _Batch | None:
    loops = {}
    while isinstance(stmt, For) and isinstance(stmt.extent, Const):
        loops[stmt.var], stmt = int(stmt.extent), stmt.body
    if not isinstance(stmt, _Combining):
        return None
    batch = _Batch(stmt, _joins(stmt, threads), loops)
    held = [(join, value) for join in batch.joins for value in join.values]
    apart = all(variables(value).issuperset(loops) for _, value in held)
    size = sum(join.groups * join.slots * value.dtype.bytes for join, value in held)
    return batch if not loops or (apart and size * batch.count <= _MOST_BATCHED) else None


def _joins(node: _Combining, threads: Threads) -> list[Join]:
    across = [axis.var for axis in threads.axes if axis.name in node.thread_axes]
    values = (Load(x.buffer, x.indices) for x in walk(node) if isinstance(x, Store))
    return [
        Join(tuple(itertools.islice(values, len(combiner.results))), combiner, threads, across)
        for combiner in node.combiners
    ]


def axes_within_warps(threads: Threads) -> set[Var]:
    return {var for var, weight in threads.weights.items() if weight % WARP}


@dataclass(frozen=True)
class Join:
    values: tuple[Load, ...]  # registers, which take the result
    combiner: Combiner
    threads: Threads
    across: Collection[Var]

    @cached_property
    def sizes(self) -> dict[Var, int]:
        return {axis.var: axis.size for axis in self.threads.axes if axis.var in self.across}

    @cached_property
    def shuffled(self) -> dict[Var, int]:
        """Along each axis, how many neighbours differ only in some bits of their lane's number."""
        weights = self.threads.weights
        return {
            var: math.gcd(size, WARP // weights[var]) if WARP % weights[var] == 0 else 1
            for var, size in self.sizes.items()
        }

    @property
    def masks(self) -> list[int]:
        weights = self.threads.weights
        bits = ((var, bit) for var, n in self.shuffled.items() for bit in range(n.bit_length() - 1))
        return sorted((weights[var] << bit for var, bit in bits), reverse=True)

    @property
    def groups(self) -> int:
        """How many separate results the thread block works on at once."""
        return self.threads.count // math.prod(self.sizes.values())

    @property
    def whole_warps(self) -> int:
        """Those that can shuffle first, where all threads join and the last warp is short."""
        count = self.threads.count
        regular = count % WARP == 0 and len(self.masks) == WARP.bit_length() - 1
        return count // WARP if self.groups == 1 and not regular else 0

    @property
    def slots(self) -> int:
        """The partial results of one group that shuffles leave."""
        if self.whole_warps:
            return self.whole_warps + self.threads.count % WARP
        return math.prod(self.sizes.values()) >> len(self.masks)

    def _add(self, later: Sequence[Expr]) -> Stmt:
        return assigned(self.values, self.combiner(self.values, later))

    def _add_partner(self, theirs: Sequence[Load], mask: int, ranges: Ranges) -> Stmt:
        """Both threads put the lower one's values first, and so get the very same result."""
        if self.combiner.is_operator:
            return self._add(theirs)
        thread = to_expr(self.threads.number(), ranges)
        is_lower = make.equal(make.floormod(make.floordiv(thread, mask), 2), 0)
        names = [Var(side, x.dtype) for side in ("earlier", "later") for x in theirs]
        count = len(theirs)
        body = assigned(self.values, self.combiner(names[:count], names[count:]))
        pair = choosing(is_lower, (*theirs, *self.values), (*self.values, *theirs))
        for name, value in zip(names[::-1], pair[::-1], strict=True):
            body = Let(name, value, body)
        return body

    def butterfly(self, masks: Sequence[int], ranges: Ranges) -> Stmt:
        if not masks:
            return seq(())
        others = [
            Load(Buffer("other", (Const(1),), x.dtype, "local"), (Const(0),)) for x in self.values
        ]
        steps: list[Stmt] = []
        for mask in masks if self.combiner.commutes else sorted(masks):  # Neighbours join first.
            for pair in zip(others, self.values, strict=True):
                places = tuple(Address(x.buffer, x.indices) for x in pair)
                steps.append(Invoke(SHUFFLE_XOR, (*places, Const(mask))))
            steps.append(self._add_partner(others, mask, ranges))
        body = seq(steps)
        for other in others:
            body = Declare(other.buffer, body)
        return body

    def through(self, rows: Sequence[Load], site: Site) -> tuple[Stmt, Stmt]:
        """What publishes the partial results, and what gathers them. Each value has a row."""
        threads, ranges = self.threads, site.loop_ranges
        group = to_expr(threads.number(threads.variables.difference(self.across)), ranges)

        def place(slot: Expr) -> list[Load]:
            return [Load(row.buffer, (*row.indices, group, slot)) for row in rows]

        def publish(slot: Expr) -> Stmt:
            return assigned(place(slot), self.values)

        slot: Expr = Const(0)
        member: Expr = Const(0)
        for var, size in reversed(self.sizes.items()):
            near = self.shuffled[var]
            slot = make.add(make.mul(slot, size // near), make.floordiv(var, near))
            member = make.add(make.mul(member, near), make.floormod(var, near))
        if warps := self.whole_warps:
            thread = to_expr(threads.number(), ranges)
            leads = make.equal(make.floormod(thread, WARP), 0)
            all_lanes = self.butterfly([16, 8, 4, 2, 1], ranges)
            by_warp = seq([all_lanes, when(leads, publish(make.floordiv(thread, WARP)))])
            alone = publish(make.sub(thread, warps * (WARP - 1)))
            short = threads.count % WARP
            first = when(make.less(thread, warps * WARP), by_warp, alone) if short else by_warp
        else:
            first = seq(
                [self.butterfly(self.masks, ranges), when(make.equal(member, 0), publish(slot))]
            )

        step, members = Var("part"), 1 << len(self.masks)
        if members == 1 or self.slots <= _MOST_READ_ALONE or not self.combiner.commutes:
            rest = unrolled(step, self.slots - 1, self._add(place(make.add(step, 1))))
            return first, seq([assigned(self.values, place(Const(0))), rest])
        mine = make.add(make.mul(step, members), member)
        gather = when(make.less(mine, self.slots), self._add(place(mine)))
        clear = assigned(self.values, self.combiner.identity)
        steps = -(-self.slots // members)
        return first, seq(
            [clear, unrolled(step, steps, gather), self.butterfly(self.masks, ranges)]
        )
