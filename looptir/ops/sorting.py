"""`sort` and `topk`. An element becomes an integer of the same order, with its index below."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from looptir import te
from looptir.ir.builder.operators import describe
from looptir.ir.dtype import INT32, INT64, UINT32, UINT64, DType
from looptir.ir.errors import ScriptError
from looptir.ir.stmt import Stmt, seq
from looptir.ops import sizes
from looptir.ops.keys import Keys
from looptir.ops.sorting_network import (
    TILE,
    Entry,
    Sort,
    clamped,
    padded,
    power_of_two_above,
)
from looptir.ops.tensor import Tensor, as_tensor, checked_flag, define
from looptir.te.nest import store

_LONGEST = 1 << 29  # so that positions in a merge fit 32 bits


def sort(x: te.Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The values in order along `axis`, and their int64 indices. That axis has a constant length.

    It is stable. A NaN counts as the greatest value, and the two zeros as equal.
    """
    rows = _Rows("sort", x, axis, checked_flag("sort", "descending", descending))
    return rows.first(rows.length)


def topk(x: te.Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The first `k` of a stable `sort`, which is descending if `largest`: values, then indices."""
    rows = _Rows("topk", x, axis, checked_flag("topk", "largest", largest))
    (count,) = sizes.integers("topk", "k", [k])
    if not 0 <= count <= rows.length:
        raise ScriptError(f"topk: k must be from 0 to {rows.length}, the axis's length, not {k}")
    return rows.first(count)


class _Rows:
    """A tensor as rows along one axis, and its values as keys, of which the least comes first."""

    def __init__(self, op: str, x: te.Tensor, axis: int, descending: bool) -> None:
        self.op, self.x, self.descending = op, as_tensor(op, x), descending
        self.axis = sizes.checked_axis(op, axis, x.ndim)
        length = sizes.known(x.shape[self.axis])
        if length is None or length > _LONGEST:
            raise ScriptError(
                f"{op}: axis {self.axis} of {x.name} needs a constant length of up to 2**29, not "
                f"{describe(x.shape[self.axis])}; the other axes may be symbolic"
            )
        self.length, self.others = length, x.shape[: self.axis] + x.shape[self.axis + 1 :]
        self.count = sizes.count(self.others)
        self.keys = Keys(x.dtype)

    def index(self, row: Any, place: Any) -> list[Any]:
        index: list[Any] = []
        for size in self.others[:0:-1]:
            row, position = divmod(row, size)
            index.insert(0, position)
        index = [row, *index][: len(self.others)]
        return [*index[: self.axis], place, *index[self.axis :]]

    def key(self, row: Any, place: Any) -> Any:
        return self.turned(self.keys.of(self.x[self.index(row, place)]))

    def turned(self, key: Any) -> Any:
        return key ^ self.keys.ones if self.descending else key

    def value(self, row: Any, key: Any, place: Any) -> Any:
        return self.keys.value(self.turned(key), self.x[self.index(row, place % self.length)])

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        shape = (*self.others[: self.axis], count, *self.others[self.axis :])
        kinds = {"values": self.x.dtype, "indices": INT64}
        if count == 0 or sizes.known(self.count) == 0:
            empty = (define(x, shape, lambda _, t=t: te.const(0, t)) for x, t in kinds.items())  # type: ignore[misc]
            return next(empty), next(empty)
        values, indices = (te.placeholder(shape, t, f"{self.op}_{x}") for x, t in kinds.items())

        def save(row: Any, rank: Any, key: Any, place: Any) -> Stmt:
            at = self.index(row, rank)
            return seq([store(values[at], self.value(row, key, place)), store(indices[at], place)])

        keys = _KeyRows(self.count, self.length, self.keys.bits, self.key)
        found = keys.least(self.op, count, [values, indices], save)
        return Tensor(found[0].buffer), Tensor(found[1].buffer)


@dataclass(frozen=True)
class _KeyRows:
    """Rows of keys of `bits` bits. Among equal keys, the earlier place comes first."""

    rows: sizes.Size
    length: int
    bits: int
    at: Callable[[Any, Any], Any]

    @property
    def shift(self) -> int:
        """Of a key that shares a word with its place. No place has all these bits set."""
        return 32 - self.bits if self.bits + self.length.bit_length() <= 32 else 32

    @property
    def words(self) -> tuple[DType, ...]:
        return (UINT64, UINT32) if self.bits > 32 else (UINT32,) if self.shift < 32 else (UINT64,)

    def entry(self, row: Any, place: Any) -> Entry:
        key, (word, *second) = self.at(row, place), self.words
        if second:
            return key, place.astype(UINT32)
        return [key.astype(word) << self.shift | place.astype(UINT32).astype(word)]

    def parts(self, entry: Entry) -> tuple[Any, Any]:
        """Its key and its place."""
        if len(entry) > 1:
            return entry[0], entry[1].astype(INT32)
        place = entry[0] & (1 << self.shift) - 1
        return (entry[0] >> self.shift).astype(UINT32), place.astype(INT32)

    def least(
        self,
        name: str,
        count: int,
        outputs: Sequence[te.Tensor],
        save: Callable[[Any, Any, Any, Any], Stmt],
        shortest: int = 64,
    ) -> list[te.Tensor]:
        """`save(row, rank, key, place)` writes `outputs`, for each row's `count` least keys.

        A row of up to `shortest` keys is sorted whole.
        """
        entry_at: Callable[[Any, Any], Entry] = self.entry
        length = self.length
        if length > shortest and (chunk := self._chunk(count)):
            length, entry_at = count * chunk, self._candidates(name, count, chunk)

        def saved(row: Any, rank: Any, entry: Entry) -> Stmt:
            return save(row, rank, *self.parts(entry))

        return Sort(name, self.rows, length, self.words)(entry_at, outputs, saved, count)

    def _chunk(self, count: int) -> int | None:
        """The length of chunks that leaves the least to sort, if that is well under the whole."""

        def work(chunk: int) -> int:
            lengths = (-(-self.length // chunk), count * chunk)
            return sum(n if n > TILE else power_of_two_above(n) for n in lengths)

        best = min((1 << n for n in range(self.length.bit_length())[::-1]), key=work)
        return best if 2 * work(best) <= self.length else None

    def _candidates(self, name: str, count: int, chunk: int) -> Callable[[Any, Any], Entry]:
        """The least `count` keys all lie in the `count` chunks whose own least keys come first."""
        chunks, k = -(-self.length // chunk), te.reduce_axis((0, chunk), "k")

        def least_of(row: Any, number: Any) -> Any:
            return te.min(self.at(row, clamped(number * chunk + k, chunks * chunk, self.length)), k)

        leaders = te.compute((self.rows, chunks), least_of, f"{name}_chunk_least")
        numbers = te.placeholder((self.rows, count), INT32, f"{name}_chunk_numbers")
        (chosen,) = _KeyRows(self.rows, chunks, self.bits, leaders).least(
            f"{name}_chunks",
            count,
            [numbers],
            lambda row, n, _, at: store(numbers[row, n], at),
            TILE,
        )

        def entry_at(row: Any, n: Any) -> Entry:
            place = chosen[row, n // chunk] % chunks * chunk + n % chunk
            entry = self.entry(row, clamped(place, chunks * chunk, self.length))
            return padded(entry, place >= self.length) if self.length % chunk else entry

        return entry_at
