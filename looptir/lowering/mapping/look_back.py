"""Decoupled look-back: how a thread block of a scan learns the total of all earlier tiles.

Each publishes its tile's total. The last of every 32 also publishes the total of those, the last of
every 32 × 32 that of those, and so on. A warp then reads at most 31 totals of each level, so the
grouping does not depend on timing.

A thread block's tile is the ticket that it draws as it starts. So it only ever waits for thread
blocks that are running or have ended, whatever order the GPU starts them in.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from looptir.intrin.ptx.look_back import AWAIT_PUBLISHED, PUBLISH, TAKE_TICKET
from looptir.ir import make
from looptir.ir.analysis.combiner import Combiner, assigned
from looptir.ir.arith import Ranges
from looptir.ir.dtype import INT32, INT64, UINT32, UINT64, DType, as_dtype
from looptir.ir.expr import Address, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import (
    Block,
    Declare,
    For,
    Invoke,
    Let,
    LoopKind,
    Stmt,
    Store,
    seq,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.mapping.all_reduce import Join
from looptir.lowering.threads import WARP
from looptir.lowering.walks import when

_CLEARING_THREADS = 256
_MOST_TILES = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}


def registers(name: str, like: Sequence[Expr]) -> list[Load]:
    return [Load(Buffer(name, (), x.dtype, "local"), ()) for x in like]


def declared(held: Sequence[Load], body: Stmt) -> Stmt:
    return functools.reduce(lambda inner, x: Declare(x.buffer, inner), held, body)


@dataclass(frozen=True)
class LookBack:
    """Each scan of the grid has a row of `status`: its ticket counter, then each level's totals."""

    axis: str
    words: int  # of one total
    levels: tuple[Expr, ...]  # where in a row each begins
    row: Expr  # its length
    status: Buffer

    @staticmethod
    def of(name: str, axis: str, grid: Mapping[str, Expr], dtypes: Sequence[DType]) -> LookBack:
        words, tiles = sum(-(-dtype.bytes // 4) for dtype in dtypes), make.cast(INT64, grid[axis])
        most = make.constant_of(tiles) or _MOST_TILES.get(axis, 1)
        offsets: list[Expr] = [Const(1, INT64)]
        while (span := WARP ** (len(offsets) - 1)) < most:
            offsets.append(make.add(offsets[-1], make.mul(make.floordiv(tiles, span), words)))
        others = (make.cast(INT64, extent) for each, extent in grid.items() if each != axis)
        size = functools.reduce(make.mul, others, offsets[-1])
        status = Buffer(f"{name}_status", (size,), UINT64)
        return LookBack(axis, words, tuple(offsets[:-1]), offsets[-1], status)

    def clearing_nest(self) -> Stmt:
        (size,), bound = self.status.shape, LoopKind.THREAD_BINDING
        tile, thread = Var("tile"), Var("thread")
        word = make.add(make.mul(make.cast(INT64, tile), _CLEARING_THREADS), thread)
        store = Store(self.status, (word,), Const(0, UINT64))
        body = Block(self.status.name, (), store, predicate=make.less(word, size))
        threads = For(thread, Const(_CLEARING_THREADS), body, bound, "threadIdx.x")
        count = make.cast(INT32, make.ceildiv(size, _CLEARING_THREADS))
        return For(tile, count, threads, bound, "blockIdx.x")

    def _word(self, kernel: KernelIR, offset: Expr) -> Address:
        row: Expr = Const(0, INT64)
        for axis in (axis for axis in kernel.grid if axis.name != self.axis):
            row = make.add(make.mul(row, axis.extent), axis.var)
        return Address(self.status, (make.add(make.mul(row, self.row), offset),))

    def _tile(self, kernel: KernelIR) -> Var:
        return next(axis.var for axis in kernel.grid if axis.name == self.axis)

    def in_turn(self, kernel: KernelIR, shared: Load, body: Stmt) -> Stmt:
        """`body`, for the tile whose ticket the thread block draws."""
        (ticket,) = registers("drawn", [shared])
        draw = Invoke(TAKE_TICKET, (Address(ticket.buffer, ()), self._word(kernel, Const(0))))
        drawn = declared([ticket], seq([draw, assigned([shared], [ticket])]))
        first = kernel.threads.first_along(kernel.threads.variables)
        return seq([when(first, drawn), Let(self._tile(kernel), shared, body)])

    def earlier(
        self,
        kernel: KernelIR,
        tuples: Sequence[tuple[Combiner, Sequence[Load]]],
        results: Sequence[Sequence[Load]],
        thread: Expr,
        ranges: Ranges,
    ) -> Stmt:
        """Publishes a tile's totals, which change. `results` get each level's sum of earlier ones.

        Warps share out the levels, so that their trips to memory overlap.
        """
        tile, warps = self._tile(kernel), kernel.threads.count // WARP
        warp, lane = make.floordiv(thread, WARP), make.floormod(thread, WARP)
        words = Buffer("words", (Const(self.words),), UINT32, "local")
        places = [Load(words, (Const(n),)) for n in range(self.words)]
        first = Address(words, (Const(0),))
        own = [x for _, totals in tuples for x in totals]
        seen = registers("seen", own)

        def slot(level: int, number: Expr) -> Address:
            offset = make.mul(make.cast(INT64, number), self.words)
            return self._word(kernel, make.add(self.levels[level], offset))

        def by_combiner(flat: Sequence[Load]) -> Iterator[tuple[Combiner, tuple[Load, ...]]]:
            rest = iter(flat)
            return ((c, tuple(itertools.islice(rest, len(totals)))) for c, totals in tuples)

        def publish(level: int, below: Sequence[Load] = ()) -> Stmt:
            """The last tile of a group does, once it has put the level below before its totals."""
            span, pairs = WARP**level, zip(by_combiner(below), tuples, strict=True)
            grown = (assigned(b, c(a, b)) for (c, a), (_, b) in pairs) if below else ()
            packed = assigned(places, [word for x in own for word in _packed(x)])
            sent = Invoke(PUBLISH, (slot(level, make.floordiv(tile, span)), first), (self.words,))
            ends = make.equal(make.floormod(tile, span), span - 1)
            return when(make.all_of([make.equal(thread, 0), ends]), seq([*grown, packed, sent]))

        stmts = [publish(0)]
        for level, result in enumerate(results):
            number = make.floordiv(tile, WARP**level)
            digit, rest = make.floormod(number, WARP), iter(places)
            theirs = slot(level, make.add(make.sub(number, digit), lane))
            wait = Invoke(AWAIT_PUBLISHED, (first, theirs), (self.words,))
            unpacked = assigned(seen, [_unpacked(x.dtype, rest) for x in seen])
            joins = (Join(x, combiner, kernel.threads, ()) for combiner, x in by_combiner(seen))
            reads = [
                assigned(seen, [x for combiner, _ in tuples for x in combiner.identity]),
                when(make.less(lane, digit), seq([wait, unpacked])),
                *(join.butterfly([16, 8, 4, 2, 1], ranges) for join in joins),
                when(make.equal(lane, 0), assigned(result, seen)),
            ]
            if level == 0 and len(results) > 1:  # Any later, each group would wait for the last.
                reads.append(publish(1, seen))
            stmts.append(when(make.equal(warp, level % warps), seq(reads)))
        stmts += (publish(level, results[level - 1]) for level in range(2, len(results)))
        return Declare(words, declared(seen, seq(stmts)))


def _packed(value: Expr) -> list[Expr]:
    if value.dtype.is_float:
        value = make.reinterpret(as_dtype(f"uint{value.dtype.bits}"), value)
    halves = [value, make.binary(">>", value, 32)] if value.dtype.bytes > 4 else [value]
    return [make.cast(UINT32, half) for half in halves]


def _unpacked(dtype: DType, words: Iterator[Load]) -> Expr:
    bits: Expr = next(words)
    if dtype.bytes > 4:
        high = make.binary("<<", make.cast(UINT64, next(words)), 32)
        bits = make.binary("|", make.cast(UINT64, bits), high)
    if dtype.is_float:
        return make.reinterpret(dtype, make.cast(as_dtype(f"uint{dtype.bits}"), bits))
    return make.cast(dtype, bits)
