"""Sorting rows of entries: a bitonic network sorts each tile, and passes merge the sorted runs.

An entry is one or two unsigned words, and the least comes first. Equal entries are alike, so
nothing here needs to be stable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from looptir import te
from looptir.ir.dtype import DType
from looptir.ir.expr import Var
from looptir.ir.stmt import If, Let, Stmt, seq
from looptir.ops.keys import where
from looptir.ops.sizes import Size, known, same
from looptir.te.nest import Extents, block, loops, store, written_by

Entry = Sequence[Any]
Loader = Callable[[Any, Any, Any], Entry]  # of a row, a tile of it and a place in that
TILE = 4096  # entries that are sorted together
_LEAST_TILE = 1024  # Short rows share a tile.
_HELD_BITS = 4  # A round works on groups of 16 entries, which fit in registers.
_HELD = 1 << _HELD_BITS


def power_of_two_above(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


# These two keep loads out of branches, so that a thread can have many in flight.
def clamped(index: Any, extent: Size, size: Size) -> Any:
    """An index below `extent`, moved to below `size`."""
    return index if same(extent, size) else te.min(index, size - 1)


def padded(entry: Entry, is_padding: Any) -> Entry:
    """Padding comes after every entry."""
    return [word | where(is_padding, te.max_value(word.dtype)) for word in entry]


def _precedes(a: Entry, b: Entry) -> Any:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1])) if len(a) > 1 else a[0] < b[0]


def _stored(places: Entry, entry: Entry) -> Stmt:
    return seq(map(store, places, entry))


def _named(entry: Entry, name: str, body: Callable[[Entry], Stmt]) -> Stmt:
    names = [Var(name, word.dtype) for word in entry]
    stmt = body([type(word)(var) for word, var in zip(entry, names, strict=True)])
    for var, word in zip(names, entry, strict=True):
        stmt = Let(var, word.expr, stmt)
    return stmt


@dataclass(frozen=True)
class Sort:
    """A sort of `rows` rows, each of `length` entries with words of these dtypes."""

    name: str
    rows: Size
    length: int
    words: tuple[DType, ...]

    def __call__(
        self,
        entry_at: Callable[[Any, Any], Entry],
        outputs: Sequence[te.Tensor],
        save: Callable[[Any, Any, Entry], Stmt],
        kept: int,
    ) -> list[te.Tensor]:
        """`save(row, place, entry)` writes `outputs`, for the first `kept` places of each row."""
        tiles = -(-self.length // TILE)
        span = TILE if tiles > 1 else power_of_two_above(self.length)

        def given(row: Any, tile: Any, n: Any) -> Entry:
            place = tile * span + n
            entry = entry_at(row, clamped(place, tiles * span, self.length))
            return padded(entry, place >= self.length) if tiles * span > self.length else entry

        def finish(row: Any, place: Any, entry: Entry) -> Stmt:
            return If(((row < self.rows) & (place < kept)).expr, save(row, place, entry))

        # Passes go to and fro between two copies of the rows.
        passes, shape = (tiles - 1).bit_length(), (self.rows, tiles * TILE)
        copies = [
            [te.placeholder(shape, dtype, f"{self.name}_runs") for dtype in self.words]
            for _ in range(min(passes, 2))
        ]
        scratch = [words for runs in copies for words in runs]
        nests: list[Stmt] = []
        load: Loader = given
        name, first = "", 1
        for number in range(passes):
            runs, run = copies[number % 2], TILE << number
            nests.append(self._tiles(name, span, tiles, load, partial(_kept_in, runs), first))
            name, first = f"_merge_{2 * run}", span.bit_length() - 1
            scratch.append(te.placeholder((self.rows, tiles), "int32", f"{self.name}_taken"))
            search, load = _merging(f"{name}_search", runs, scratch[-1], run)
            nests.append(search)
        nests.append(self._tiles(name, span, -(-kept // span), load, finish, first))
        return written_by(self.name, [*outputs, *scratch], seq(nests))[: len(outputs)]

    def _tiles(
        self,
        name: str,
        span: int,
        tiles: int,
        load: Loader,
        save: Callable[[Any, Any, Entry], Stmt],
        first: int,
    ) -> Stmt:
        """Sorts each `span` entries of a row. Every run of `2 ** first` of them is bitonic."""
        most = power_of_two_above(span * (known(self.rows) or _LEAST_TILE))
        size = span if self.length > span else max(span, min(most, _LEAST_TILE), _HELD)
        rows_each = size // span
        groups = (self.rows + (rows_each - 1)) // rows_each
        tile = [te.placeholder((size // _HELD, _HELD), dtype, "tile") for dtype in self.words]

        def at(position: Any) -> Entry:
            return [words[position // _HELD, position % _HELD] for words in tile]

        def phases(group: Any, number: Any) -> Stmt:
            def place(position: Any) -> tuple[Any, Any]:
                row, n = divmod(position, span) if rows_each > 1 else (0, position)
                return group * rows_each + row, n

            def loaded(position: Any) -> Stmt:
                row, n = place(position)
                row = clamped(row, groups * rows_each, self.rows)
                return _stored(at(position), load(row, number, n))

            def saved(position: Any) -> Stmt:
                row, n = place(position)
                return save(row, number * span + n, at(position))

            each: Extents = {"position": size}
            stmts = [block(f"{name}_load", each, loaded)]
            for count, (low, stages) in enumerate(_rounds(first, span, size)):
                body = partial(_round, at, low, stages, span)
                held = [te.placeholder((_HELD,), dtype, "held") for dtype in self.words]
                allocs = [x.buffer for x in held]
                sixteens: Extents = {"group": size // _HELD}
                stmts.append(
                    block(f"{name}_round_{count}", sixteens, partial(body, held), allocs=allocs)
                )
            stmts.append(block(f"{name}_save", each, saved))
            return seq(stmts)

        extents = {"rows": groups, "tile": tiles}
        return block(name, extents, phases, allocs=[words.buffer for words in tile])


def _rounds(first: int, span: int, size: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """The network's stages, each a level and the bit in which its pairs' positions differ.

    They come in rounds, whose bits are among the four from the one that is given first.
    """
    highest = size.bit_length() - 1 - _HELD_BITS
    stages = [
        (level, bit) for level in range(first, span.bit_length()) for bit in range(level)[::-1]
    ]
    while stages:
        low = min(stages[0][1] // _HELD_BITS * _HELD_BITS, highest)
        others = (n for n, (_, bit) in enumerate(stages) if not low <= bit < low + _HELD_BITS)
        count = next(others, len(stages))
        yield low, stages[:count]
        del stages[:count]


def _round(
    at: Callable[[Any], Entry],
    low: int,
    stages: Sequence[tuple[int, int]],
    span: int,
    held: Sequence[te.Tensor],
    group: Any,
) -> Stmt:
    def position(n: Any) -> Any:
        return group // (1 << low) * (_HELD << low) + n * (1 << low) + group % (1 << low)

    def own(n: Any) -> Entry:
        return [words[n] for words in held]

    def exchange(level: int, gap: int, run: Any, offset: Any) -> Stmt:
        n = run * (2 * gap) + offset
        falls = 1 << level < span and position(n) // (1 << level) % 2 == 1

        def ordered(a: Entry, b: Entry) -> Stmt:
            swaps = _precedes(b, a) if falls is False else _precedes(b, a) != falls
            pairs = zip((*a, *b), (*b, *a), strict=True)
            return _stored(
                [*own(n), *own(n + gap)], [te.if_then_else(swaps, y, x) for x, y in pairs]
            )

        return _named(own(n), "a", lambda a: _named(own(n + gap), "b", partial(ordered, a)))

    stmts = [loops({"n": _HELD}, lambda n: _stored(own(n), at(position(n))))]
    for level, bit in stages:
        gap = 1 << bit - low
        stmts.append(loops({"run": _HELD // (2 * gap), "n": gap}, partial(exchange, level, gap)))
    return seq([*stmts, loops({"n": _HELD}, lambda n: _stored(at(position(n)), own(n)))])


def _kept_in(runs: Sequence[te.Tensor], row: Any, place: Any, entry: Entry) -> Stmt:
    return _stored([words[row, place] for words in runs], entry)


def _merging(
    name: str, runs: Sequence[te.Tensor], taken: te.Tensor, run: int
) -> tuple[Stmt, Loader]:
    """A tile of the merge of two runs is a part of one, and then a part of the other in reverse.

    Returns the nest that finds those parts, by bisection, and the entry at each place.
    """
    rows, length = runs[0].shape

    def at(row: Any, place: Any) -> Entry:
        inside = te.min(te.max(place, 0), length - 1)  # It is already; this spares a bounds check.
        return [words[row, inside] for words in runs]

    def pair(tile: Any) -> tuple[Any, Any, Any]:
        """Where the first run starts and the second, and how many entries precede the tile."""
        start = tile // (2 * run // TILE) * (2 * run)
        return start, start + te.min(run, length - start), tile * TILE - start

    bounds = [te.placeholder((), "int32", end) for end in ("low", "high")]
    low, high = (bound[()] for bound in bounds)

    def search(row: Any, tile: Any) -> Stmt:
        start, second, before = pair(tile)

        def halve(middle: Entry) -> Stmt:
            (n,) = middle
            is_taken = _precedes(at(row, start + n), at(row, second + before - 1 - n))
            return If((low < high).expr, If(is_taken.expr, store(low, n + 1), store(high, n)))

        steps = _named([low + (high - low) // 2], "middle", halve)
        return seq(
            [
                store(low, te.max(before - te.min(run, length - second), 0)),
                store(high, te.min(before, second - start)),
                loops({"step": run.bit_length()}, lambda _: steps),
                store(taken[row, tile], low),
            ]
        )

    nest = block(
        name, {"row": rows, "tile": length // TILE}, search, allocs=[x.buffer for x in bounds]
    )

    def load(row: Any, tile: Any, n: Any) -> Entry:
        start, second, before = pair(tile)
        ends = ((tile + 1) % (2 * run // TILE) == 0) | (tile + 1 == length // TILE)
        following = taken[row, te.min(tile + 1, length // TILE - 1)]
        begin, end = taken[row, tile], te.if_then_else(ends, second - start, following)
        backwards = second + before - begin + (TILE - 1 - n)
        return at(row, te.if_then_else(n < end - begin, start + begin + n, backwards))

    return nest, load
