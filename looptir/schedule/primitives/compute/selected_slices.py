"""A cache of which data select a slice, such as one expert's weights, is renumbered by selector.

    W_shared[e, k] = W[e, k]                W_shared[t, k] = W[Expert[t], k]
    ... W_shared[Expert[t], k]              ... W_shared[t, k]

Its indices are then plain, so `compute_at` and lowering see that a tile needs one slice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access
from looptir.ir.analysis.region import span_of
from looptir.ir.arith import ONE, Sum, as_facts, to_expr
from looptir.ir.arith.normal import Atom, Opaque, depends_on_data
from looptir.ir.expr import Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, Stmt, Store, is_marked, statements
from looptir.schedule.analysis import locate
from looptir.schedule.primitives.compute.move import Move


def with_selected_slices(move: Move, reads: Sequence[Access]) -> tuple[PrimFunc, int] | None:
    """The function with one more dimension of the cache renumbered, and the copy's axis for it."""
    store, read = move.block.body, reads[0]
    if not isinstance(store, Store) or not any(index.reads_memory for index in read.indices):
        return None
    is_copy = store.indices == tuple(axis.var for axis in move.block.axes)
    sources = (x for x in visit.loads(store.value) if len(x.indices) == len(store.indices))
    copied = {pair for x in sources for pair in zip(x.indices, x.buffer.shape, strict=True)}
    inside = read.site.blocks[len(move.target.blocks) :]
    if not is_copy or len(inside) != 1 or any(x.block is not read.block for x in reads):
        return None
    own = [a for a in move.flow.info(read.block).accesses if a.buffer is store.buffer]
    is_alike = all(
        (a.exprs, a.site.conditions) == (own[0].exprs, own[0].site.conditions) for a in own
    )
    running = set(read.site.loop_vars[len(move.target.loops) :])
    if not is_alike or len(own) < len(reads) or not _guards_only_edges(move, read, running):
        return None
    for axis, index in enumerate(read.indices):
        selectors = [x for atom in index.all_atoms() for x in _loads_in(atom)]
        sums = (read.site.normalize(x) for load in selectors for x in load.indices)
        is_fixed = selectors and all(value.variables.isdisjoint(running) for value in sums)
        is_whole = (store.indices[axis], store.buffer.shape[axis]) in copied
        if is_fixed and is_whole and (func := _renumbered(move, own[0], axis)):
            return func, axis
    return None


def _loads_in(atom: Atom) -> list[Load]:
    return visit.loads(atom.expr) if isinstance(atom, Opaque) else []


def _guards_only_edges(move: Move, read: Access, running: set[Var]) -> bool:
    """A slice that some condition around the reader skips may have no valid selector."""
    site = move.flow.info(read.block).site.inside(read.block)
    facts, others = as_facts(site.conditions[len(move.target.conditions) :], site.loop_ranges)
    edges = (site.normalize(x.extent) - 1 - site.normalize(x.var) for x in read.block.axes)
    known = site.loop_ranges.with_facts(edges)
    is_plain = not others and not any(fact.reads_memory for fact in facts)
    return is_plain and all(x.variables.isdisjoint(running) or known.proves(x) for x in facts)


def _parts(expr: Expr) -> Iterator[Expr]:
    """The largest subexpressions that read no data."""
    if not depends_on_data(expr):
        yield expr
    else:
        for operand in visit.operands(expr):
            yield from _parts(operand)


def _renumbered(move: Move, read: Access, axis: int) -> PrimFunc | None:
    """`read` is in terms of its block's axes."""
    info, ranges, index = move.flow.info(read.block), read.site.loop_ranges, read.exprs[axis]
    reader, outer = info.block, info.site
    inner, axes = set(read.site.loop_vars), {each.var for each in reader.axes}
    parts = [x for x in dict.fromkeys(_parts(index)) if visit.variables(x) & inner]
    spans = [span_of(read.site.normalize(part), axes, ranges) for part in parts]
    sizes = [span.extent for span in spans if span and span.start == 0]
    used = visit.variables(*parts)
    tests = [
        test
        for test in read.site.conditions[len(outer.conditions) :]
        if depends_on_data(test) or visit.variables(test) & used
    ]
    old = move.block.axes[axis]
    loop = next((x for x in move.to_block if isinstance(x, For) and x.var is old.value), None)
    if len(sizes) < len(parts) or not used & inner <= axes or loop is None or is_marked(loop):
        return None

    key, count = Sum(), ONE
    digits: dict[Expr, Expr] = {}
    rest: Expr = old.var
    for part, size in zip(parts[::-1], sizes[::-1], strict=True):
        key, count = key + read.site.normalize(part) * count, count * size
        length = to_expr(size, ranges)
        digits[part] = make.cast(
            part.dtype, rest if part is parts[0] else make.floormod(rest, length)
        )
        rest = make.floordiv(rest, length)

    def in_copy(expr: Expr) -> Expr:
        if expr in digits:
            return digits[expr]
        return visit.with_operands(expr, list(map(in_copy, visit.operands(expr))))

    selected, valid = in_copy(index), make.all_of(map(in_copy, tests))
    fixed = {*ranges.sizes, *(p for p in move.func.params if isinstance(p, Var)), old.var}
    between = statements(move.fork[-1])[move.places[0] : move.places[-1] + 1]
    changed = {buffer for stmt in between for buffer in visit.buffers_written(stmt)}
    if (
        not visit.variables(selected, valid) <= fixed
        or any(load.buffer in changed for load in visit.loads(selected, valid))
        or loop.var in visit.variables(move.block.predicate)
        or (count.constant or 0) > old.var.dtype.highest
    ):
        return None

    store = move.block.body
    assert isinstance(store, Store)
    extent = to_expr(count, ranges, old.var.dtype)
    shape = (*store.buffer.shape[:axis], extent, *store.buffer.shape[axis + 1 :])
    cache = replace(store.buffer, shape=shape)
    value = visit.rewrite_expr(store.value, lambda x: selected if x is old.var else x)
    value = make.or_zero(valid, value)
    new_axes = tuple(replace(x, extent=extent) if x is old else x for x in move.block.axes)
    copy = replace(move.block, axes=new_axes, body=Store(cache, store.indices, value))
    position = to_expr(key, ranges)

    def rebuilt(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.var is loop.var:
            return replace(stmt, extent=make.cast(stmt.var.dtype, extent))
        return copy if isinstance(stmt, Block) and stmt.uid == copy.uid else stmt

    body = visit.rewrite(move.func.body, rebuilt)
    body = visit.redirect(
        body, store.buffer, cache, lambda x: (*x[:axis], position, *x[axis + 1 :])
    )
    return locate.with_root(move.func, body)
