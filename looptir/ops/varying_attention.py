"""Attention over sequences whose lengths are data: in a paged cache, or packed into one array.

A zero weight does not hide a NaN, so the values beyond a sequence must read as zeros. Both formulas
get those at the edge of an array, which is the only place where TMA gives them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from looptir import te
from looptir.ir.builder.operators import Symbolic, to_expr
from looptir.ir.dtype import BFLOAT16, INT16, INT32, INT64
from looptir.ir.errors import ScriptError
from looptir.ir.stmt import Assert, If, Stmt, seq
from looptir.ops import sizes
from looptir.ops.dot_product_attention import Scale, checked_scale
from looptir.ops.indexing import integers, require_shape
from looptir.ops.sizes import known
from looptir.ops.tensor import Index, Tensor, as_tensor, checked_flag, define, wide
from looptir.te import nest

_TILE = 128  # queries or keys
_SCORE = ("b", "h", "i", "j")
Formula = Callable[..., Any]


def paged_attention(
    q: te.Tensor,
    k_cache: te.Tensor,
    v_cache: te.Tensor,
    page_table: te.Tensor,
    lengths: te.Tensor,
    *,
    causal: bool = True,
    scale: Scale = None,
) -> Tensor:
    """Attention of each sequence's last queries over its `lengths` tokens, theirs included.

    `q` is `[batch, heads, size]` or `[batch, queries, heads, size]`, and a cache is `[pages,
    page_size, heads, size]`. Token `n` of sequence `b` is in page `page_table[b, n // page_size]`.
    """
    op = "paged_attention"
    q, k, v = (as_tensor(op, x) for x in (q, k_cache, v_cache))
    if q.ndim not in (3, 4) or k.ndim != 4 or v.ndim != 4 or known(k.shape[1]) == 0:
        raise ScriptError(
            f"{op}: q must be [batch, (queries), heads, size], and the caches [pages, page_size, "
            f"heads, size] with a page_size from 1 up, not {q.shape}, {k.shape} and {v.shape}"
        )
    _check_operands(op, q, k, v)
    table, lengths = integers(op, "page_table", page_table, 2), integers(op, "lengths", lengths, 1)
    batch, heads, queries = q.shape[0], q.shape[-2], q.shape[1] if q.ndim == 4 else 1
    require_shape(op, table, (batch, table.shape[1]))
    require_shape(op, lengths, (batch,))
    is_causal = checked_flag(op, "causal", causal) and known(queries) != 1
    page_size: Any = k.shape[1]
    pages, gaps, ends = _visits(table, lengths, k.shape[0], page_size)

    def cached(cache: Tensor) -> Formula:
        def element(b: Any, j: Any, h: Any, d: Any) -> Any:
            row = j % page_size - gaps[b, j // page_size].astype(INT32)
            return _or_zero(cache, [pages[b, j // page_size], row], h, d)

        return element

    def sees(b: Any, i: Any, j: Any) -> Any:
        gap = gaps[b, 0].astype(INT32)
        is_token = te.all(j >= gap, j < ends[b])
        if not is_causal:
            return is_token
        ahead = j - page_size + (queries - i)  # of the query, in the first page
        return te.all(is_token, te.any(j >= page_size, ahead <= 0), ahead <= ends[b] - gap)

    # The rules fuse nothing where keys serve one row, so such a query gets a row of zeros below it.
    is_lone = known(queries) == 1 and sizes.same(heads, k.shape[2])

    def query(b: Any, i: Any, h: Any, d: Any) -> Any:
        element = q[b, i, h, d] if q.ndim == 4 else q[b, h, d]
        return te.if_then_else(i < 1, element, 0) if is_lone else element

    result = _attend(
        op,
        (q, k, v),
        (batch, heads, 2 if is_lone else queries, pages.shape[1] * page_size),
        query,
        cached(k),
        cached(v),
        sees,
        scale,
    )
    return define(
        op,
        (*q.shape[:-1], v.shape[3]),
        lambda at: result(at[0], at[1] if q.ndim == 4 else 0, *at[-2:]),
    )


def _visits(table: Tensor, lengths: Tensor, count: Any, page_size: Any) -> list[te.Tensor]:
    """Each sequence's pages, the rows by which each is moved down, and where its keys then end.

    The last page comes first, moved so that its unused rows drop out and zeros come in above.
    """
    batch, columns = table.shape
    fixed = known(page_size)
    # Unused pages cost next to nothing, and a round number of tiles can be shared out in parts.
    keys = max(_TILE, (1 << ((fixed or 0) * (known(columns) or 0)).bit_length()) // 16)
    multiple = keys // math.gcd(keys, fixed or keys)
    shape = (batch, _at_least_one(columns, multiple) * multiple)
    pages = te.placeholder(shape, INT32, "pages")
    gaps = te.placeholder(shape, INT16 if fixed and fixed <= INT16.highest else INT32, "gaps")
    ends = te.placeholder((batch,), INT32, "ends")

    def visit(b: Symbolic, n: Symbolic) -> Stmt:
        length = lengths[b].astype(INT64)
        used = (length + page_size - 1) // page_size
        fits = te.all(length >= 0, length <= te.const(page_size, INT64) * columns)
        page = table[b, te.if_then_else(n == 0, used, n.astype(INT64)) - 1].astype(INT64)
        in_use = [
            _check(te.all(page >= 0, page < count), "page_table names a page outside the cache"),
            nest.store(pages[b, n], page),
            nest.store(gaps[b, n], te.if_then_else(n == 0, used * page_size - length, 0)),
        ]
        return seq([
            nest.store(pages[b, n], 0),
            nest.store(gaps[b, n], page_size),
            _when(n == 0, nest.store(ends[b], te.if_then_else(fits, used * page_size, 0))),
            _check(fits, "a length is negative, or a sequence outgrows its page table"),
            _when(n < used, *in_use),
        ])  # fmt: skip

    body = nest.block("", {"b": batch, "n": shape[1]}, visit)
    return nest.written_by("visits", [pages, gaps, ends], body)


def ragged_attention(
    q: te.Tensor,
    k: te.Tensor,
    v: te.Tensor,
    offsets: te.Tensor,
    key_offsets: te.Tensor | None = None,
    *,
    causal: bool = False,
    scale: Scale = None,
) -> Tensor:
    """Attention within each sequence of `[tokens, heads, size]`.

    Sequence `b` has the queries `offsets[b]:offsets[b + 1]`, and the keys likewise by `key_offsets`
    or else `offsets`. Under `causal`, its last query lines up with its last key.
    """
    op = "ragged_attention"
    q, k, v = (as_tensor(op, x) for x in (q, k, v))
    if not q.ndim == k.ndim == v.ndim == 3:
        shapes = f"{q.shape}, {k.shape} and {v.shape}"
        raise ScriptError(f"{op}: q, k and v must be [tokens, heads, size], not {shapes}")
    _check_operands(op, q, k, v)
    rows = integers(op, "offsets", offsets, 1)
    keys = rows if key_offsets is None else integers(op, "key_offsets", key_offsets, 1)
    require_shape(op, keys, rows.shape)
    if known(rows.shape[0]) == 0:
        raise ScriptError(f"{op}: offsets is empty, but has one element more than the sequences")
    is_causal = checked_flag(op, "causal", causal)
    places, pages, tiles = _tiles(rows, keys, q.shape[0], k.shape[0])

    def of_tile(t: Any, field: int) -> Any:
        return tiles[t, field].astype(INT64)

    def padded(at: Index) -> Any:
        page, row, h, d = at
        token = te.if_then_else(row < pages[page, 1], pages[page, 0] + row, -1)
        return _or_zero(v, [token], h, d)

    values = define(f"{op}_values", (pages.shape[0], _TILE, *v.shape[1:]), padded)

    def value(t: Any, j: Any, h: Any, d: Any) -> Any:
        page = te.min(of_tile(t, _FIRST_PAGE) + j // _TILE, of_tile(t, _LAST_PAGE))
        return _or_zero(values, [page], j % _TILE, h, d)

    def sees(t: Any, i: Any, j: Any) -> Any:
        return te.all(j < tiles[t, _KEYS], *[j - i <= tiles[t, _DIAGONAL]] * is_causal)

    result = _attend(
        op,
        (q, k, v),
        (tiles.shape[0], q.shape[1], _TILE, _at_least_one(k.shape[0], _TILE) * _TILE),
        lambda t, i, h, d: _or_zero(q, [of_tile(t, _FIRST_QUERY) + i], h, d),
        lambda t, j, h, d: _or_zero(k, [of_tile(t, _FIRST_KEY) + j], h, d),
        value,
        sees,
        scale,
    )
    shape = (tiles.shape[0], q.shape[1], _TILE, v.shape[2])
    tiled = define(f"{op}_tiles", shape, lambda at: result(at[0], at[2], at[1], at[3]))

    def packed(at: Index) -> Any:
        token, h, d = at
        return _or_zero(tiled, [places[token] // _TILE], h, places[token] % _TILE, d)

    return define(op, (*q.shape[:2], v.shape[2]), packed)


_FIRST_QUERY, _FIRST_KEY, _KEYS, _DIAGONAL, _FIRST_PAGE, _LAST_PAGE = _FIELDS = range(6)


def _tiles(rows: Tensor, keys: Tensor, queries: Any, tokens: Any) -> list[te.Tensor]:
    """Each query's row among the tiles, or -1; each page's first key and count; each tile's fields.

    Sequence `b` starts at tile or page `offsets[b] // 128 + b`, which needs no scan.
    """
    count: Any = rows.shape[0]
    batch = count - 1
    places = te.placeholder((queries,), INT32, "places")
    pages = te.placeholder((tokens // _TILE + count, 2), INT32, "pages")
    tiles = te.placeholder((queries // _TILE + count, len(_FIELDS)), INT32, "tiles")
    found = te.placeholder((), INT64, "sequence")
    b, steps = found[()], int(known(count) or INT32.highest).bit_length()

    def first(offsets: Tensor, b: Any) -> Any:
        return offsets[b].astype(INT64) // _TILE + b

    def length(offsets: Tensor) -> Any:
        """What follows the last sequence is an empty one."""
        return offsets[te.min(b + 1, batch)].astype(INT64) - offsets[b].astype(INT64)

    def search(is_reached: Formula) -> Stmt:
        def step(n: Symbolic) -> Stmt:
            further = b + (te.const(1 << steps - 1, INT64) >> n)
            return _when(te.all(further < count, is_reached(further)), nest.store(b, further))

        return seq([nest.store(b, 0), nest.loops({"step": steps}, step)])

    def place(x: Symbolic) -> Stmt:
        row = first(rows, b) * _TILE + x - rows[b].astype(INT64)
        store = nest.store(places[x], te.if_then_else(b < batch, row, -1))
        return _when(x < queries, search(lambda n: rows[n].astype(INT64) <= x), store)

    def page(x: Symbolic) -> Stmt:
        done = (x - first(keys, b)) * _TILE
        fields = keys[b].astype(INT64) + done, length(keys) - done
        stores = (nest.store(pages[x, n], field) for n, field in enumerate(fields))
        return _when(x < pages.shape[0], search(lambda n: first(keys, n) <= x), *stores)

    def tile(x: Symbolic) -> Stmt:
        done = (x - first(rows, b)) * _TILE
        fields = {
            _FIRST_QUERY: rows[b].astype(INT64) + done,
            _FIRST_KEY: keys[b],
            _KEYS: te.if_then_else(done < length(rows), length(keys), 0),
            _DIAGONAL: done + length(keys) - length(rows),
            _FIRST_PAGE: first(keys, b),
            _LAST_PAGE: first(keys, b) + length(keys) // _TILE,
        }
        stores = (nest.store(tiles[x, n], field) for n, field in fields.items())
        return _when(x < tiles.shape[0], search(lambda n: first(rows, n) <= x), *stores)

    def check(x: Symbolic, offsets: Tensor, most: Any) -> Stmt:
        own = offsets[x].astype(INT64)
        rises = te.if_then_else(x > 0, own >= offsets[x - 1].astype(INT64), own == 0)
        rule = "must run from 0 to at most the number of tokens, and never go backwards"
        return _when(x < count, _check(te.all(rises, own <= most), f"{offsets.name} {rule}"))

    def each(x: Symbolic) -> Stmt:
        return seq([check(x, rows, queries), check(x, keys, tokens), place(x), page(x), tile(x)])

    extent = queries + pages.shape[0]
    body = nest.block("", {"x": extent}, each, allocs=[found.buffer])
    return nest.written_by("tiles", [places, pages, tiles], body)


def _attend(
    op: str,
    operands: Sequence[Tensor],
    pairs: tuple[Any, ...],
    query: Formula,
    key: Formula,
    value: Formula,
    sees: Formula,
    scale: Scale,
) -> Formula:
    """`pairs` is (batch, heads, queries, keys). The formulas take (batch, token, head, column)."""
    q, k, v = operands
    working, factor = wide(q.dtype), BFLOAT16 if q.dtype.is_fp8 else q.dtype
    group = 1 if sizes.same(pairs[1], k.shape[-2]) else sizes.quotient(pairs[1:2], k.shape[-2:-1])
    rows, by = pairs[:3], checked_scale(op, scale, q.shape[-1], working)
    depth, j = te.reduce_axis((0, q.shape[-1]), "d"), te.reduce_axis((0, pairs[3]), "j")

    def product(at: Index) -> Any:
        b, h, i, j = at
        a, other = query(b, i, h, depth), key(b, j, h // group, depth)
        return te.sum(a.astype(working) * other.astype(working), depth)

    def score(at: Index) -> Any:
        return te.if_then_else(sees(at[0], *at[2:]), products[at] * by, -math.inf)

    def weighted(at: Index) -> Any:
        b, h, i, d = at
        weight = powers[b, h, i, j].astype(factor).astype(working)
        return te.sum(weight * value(b, j, h // group, d).astype(working), j)

    products = define(f"{op}_qk", pairs, product, _SCORE)
    scores = define(f"{op}_scores", pairs, score, _SCORE)
    peak = define(f"{op}_max", rows, lambda row: te.max(scores[*row, j], j), _SCORE[:3])
    powers = define(f"{op}_exp", pairs, lambda at: te.exp(scores[at] - peak[at[:3]]), _SCORE)
    total = define(f"{op}_sum", rows, lambda row: te.sum(powers[*row, j], j), _SCORE[:3])
    sums = define(f"{op}_pv", (*rows, v.shape[-1]), weighted, (*_SCORE[:3], "d"))

    def result(b: Any, i: Any, h: Any, d: Any) -> Any:
        is_empty = peak[b, h, i] == -math.inf
        return te.if_then_else(is_empty, 0, sums[b, h, i, d] / total[b, h, i]).astype(factor)

    return result


def _or_zero(x: Tensor, doubtful: Sequence[Any], *rest: Any) -> Any:
    edges = (te.all(i >= 0, i < size) for i, size in zip(doubtful, x.shape, strict=False))
    return te.if_then_else(te.all(*edges), x[[*doubtful, *rest]], 0)


def _at_least_one(count: Any, size: int) -> Any:
    """How many pieces of `size` hold `count`."""
    pieces = (count + (size - 1)) // size
    return te.max(pieces, 1) if known(count) is None else max(int(pieces), 1)


def _when(condition: Any, *body: Stmt) -> Stmt:
    return If(to_expr(condition), seq(body))


def _check(condition: Any, message: str) -> Stmt:
    return Assert(to_expr(condition), message)


def _check_operands(op: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype.is_float or not q.dtype == k.dtype == v.dtype:
        raise ScriptError(
            f"{op}: queries, keys and values must have one float dtype, but are {q.dtype}, "
            f"{k.dtype} and {v.dtype}; convert with ops.cast"
        )
    require_shape(op, k, (*k.shape[:-1], q.shape[-1]))
    require_shape(op, v, (*k.shape[:-1], v.shape[-1]))
    heads, shared = q.shape[-2], k.shape[-2]
    if not sizes.same(heads, shared) and sizes.quotient([heads], [shared]) is None:
        raise ScriptError(f"{op}: the {shared} heads of the keys must divide the {heads} of q")
