"""`recompute`: some readers of a buffer get a copy of its producer to themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from looptir.ir import make, visit
from looptir.ir.analysis.access import accesses
from looptir.ir.analysis.gemm import inline_lets
from looptir.ir.analysis.reducers import as_update
from looptir.ir.expr import TRUE, Binary, Buffer, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, AxisKind, Block, Let, Stmt, Store, seq, statements
from looptir.schedule.analysis import dataflow, locate, nests
from looptir.schedule.analysis.bounds import require_bounds_kept
from looptir.schedule.analysis.locate import Located, Refusal
from looptir.schedule.analysis.nest_index import Written, nests_with, positions_with
from looptir.schedule.primitives.compute.compute_inline import axes_at, forgotten

_COPY = "use cache_read, which copies the values"


def recompute(
    func: PrimFunc, block: int, buffer: Buffer, others: Sequence[int]
) -> tuple[PrimFunc, int]:
    """Returns the copy. A producer whose values nothing else needs goes."""
    readers = [locate.open_block(func, uid) for uid in dict.fromkeys([block, *others])]
    stmts = list(statements(func.body.body))
    places = [positions_with(func, found.node.uid)[0] for found in readers]
    writers = positions_with(func, Written(buffer))
    start = max((place for place in writers if place < min(places)), default=None)
    if start is None:
        why = f'no nest before that of "{readers[0].node.name}" writes {buffer.name}'
        raise Refusal(readers[0].node, why, _COPY)
    producer = _producer(func, stmts[start], buffer, is_sole=len(writers) == 1)
    for place in (place for place in writers if start < place <= max(places)):
        if place < max(places) or not _overwrites(func, stmts[place], buffer):
            why = f"{buffer.name} changes before the last of the readers is done with it"
            raise Refusal(stmts[place], why, _COPY)
    name = f"{buffer.name}_again"
    while nests_with(func, name):
        name += "_"

    loads = {x for found in readers for x in visit.mentions_in(found.node) if x.buffer is buffer}
    if len(readers) == len(loads) == 1 and visit.loads(*(load := loads.pop()).indices):
        assert isinstance(load, Load)
        copy, element = _gathered(producer, readers[0], load, name)
        place, cache = places[0], element.buffer
        changed = visit.buffers_written(seq(stmts[start + 1 : place]))
        for each in (each for each in visit.buffers_read(producer.node) if each in changed):
            why = f'{each.name} changes between "{producer.node.name}" and its reader'
            raise Refusal(producer.node, why, f"cache_read {each.name} first")
        new = [_reading(readers[0].node, buffer, lambda _: element)]
    else:
        place, cache = start + 1, Buffer(name, buffer.shape, buffer.dtype, buffer.scope)
        copy = cast(Block, visit.redirect(producer.node, buffer, cache))
        new = [_reading(found.node, buffer, lambda x: Load(cache, x.indices)) for found in readers]
    switched = {id(found.node): each for found, each in zip(readers, new, strict=True)}
    for position in set(places):
        stmts[position] = visit.rewrite(stmts[position], lambda x: switched.get(id(x), x))
    stmts.insert(place, nest := nests.fresh_nest(replace(copy, name=name)))
    result = locate.with_root(func, replace(func.body, body=seq(stmts)), [cache])
    if _is_dead(result, start, buffer):
        result = locate.with_root(
            result, replace(result.body, body=seq(stmts[:start] + stmts[start + 1 :]))
        )
        if not nests_with(result, buffer):
            result = forgotten(result, buffer, ())
    return result, locate.top_blocks(nest)[0].uid


def _reading(block: Block, buffer: Buffer, other: Callable[[Load], Load]) -> Stmt:
    def switched(node: Expr) -> Expr:
        return other(node) if isinstance(node, Load) and node.buffer is buffer else node

    return visit.map_exprs(block, lambda expr: visit.rewrite_expr(expr, switched))


def _producer(func: PrimFunc, nest: Stmt, buffer: Buffer, is_sole: bool) -> Located[Block]:
    if not (blocks := locate.top_blocks(nest)):
        raise Refusal(nest, f"no block writes {buffer.name}", "call infer_blocks first")
    found = locate.open_block(func, blocks[0].uid)
    block = found.node
    nests.whole_nest(found)
    parts = map(inline_lets, visit.children(block))
    if block.allocs or not all(isinstance(x, Store) and x.buffer is buffer for x in parts):
        why = f'"{block.name}" does more than store one element of {buffer.name}'
        raise Refusal(block, why, _COPY)
    if why_not := dataflow.impurity(found.info, 0):
        raise Refusal(block, f'"{block.name}" cannot be computed afresh: {why_not}', _COPY)
    if (buffer in func.params or not is_sole) and not _fills(block, buffer):
        raise Refusal(block, f'"{block.name}" may leave some of {buffer.name} as it was', _COPY)
    return found


def _fills(block: Block, buffer: Buffer) -> bool:
    """Of a block in a plain nest: whether it stores to every element."""
    store, extents = block.init or block.body, {x.var: x.extent for x in block.axes}
    if not isinstance(store, Store) or store.buffer is not buffer:
        return False
    sizes = (extents.pop(x, None) if isinstance(x, Var) else x == 0 and 1 for x in store.indices)
    return tuple(sizes) == buffer.shape and all(
        x.var not in extents or x.kind is AxisKind.REDUCE or x.extent == 1 for x in block.axes
    )


def _overwrites(func: PrimFunc, nest: Stmt, buffer: Buffer) -> bool:
    """Whether it stores each element once, and reads no other."""
    if len(blocks := locate.top_blocks(nest)) != 1 or blocks[0].init is not None:
        return False
    try:
        nests.whole_nest(locate.find_block(func, blocks[0].uid))
    except Refusal:
        return False
    store, loads = blocks[0].body, (x for x in visit.mentions_in(nest) if x.buffer is buffer)
    if not isinstance(store, Store) or any(x.kind is not AxisKind.SPATIAL for x in blocks[0].axes):
        return False
    return _fills(blocks[0], buffer) and all(load.indices == store.indices for load in loads)


def _is_dead(func: PrimFunc, place: int, buffer: Buffer) -> bool:
    """Whether nothing sees what the nest at `place` stores."""
    later = [position for position in positions_with(func, buffer) if position > place]
    if not later:
        return buffer not in func.params
    nest = statements(func.body.body)[later[0]]
    return buffer not in visit.buffers_read(nest) and _overwrites(func, nest, buffer)


def _gathered(
    producer: Located[Block], reader: Located[Block], load: Load, name: str
) -> tuple[Block, Load]:
    """The producer at just the elements that data chooses, over the reader's axes."""
    func, old, block = reader.func, producer.node, reader.node
    nests.whole_nest(reader)
    if not isinstance(body := block.body, Store) or load not in visit.loads(body.value):
        why = f'"{block.name}" does not read {load.buffer.name} in the value of one store'
        raise Refusal(block, why, "give the gather a block of its own")
    elsewhere = visit.mentions_in(seq([block.init or NOTHING, replace(body, value=make.const(0))]))
    guards = set(_guards(body.value, load, ()))
    guard = TRUE if () in guards else make.all_of(guards.pop())
    sources = visit.loads(guard, *load.indices)
    if (
        (guards and guard != TRUE)
        or load in elsewhere
        or any(x.buffer in (body.buffer, load.buffer) for x in sources)
    ):
        why = f'"{block.name}" reads {load} in several places, or chooses it by what it writes'
        raise Refusal(block, why, "give the gather a block of its own")
    used = visit.variables(guard, *load.indices)
    own = nests.as_spatial([axis for axis in block.axes if axis.var in used])
    runs = (make.less(0, x.extent) for x in block.axes if x.var not in used)
    guard = make.all_of([*runs, guard])
    shape = tuple(axis.extent for axis in own)
    locate.check_allocatable(func, [axis.extent for axis in block.axes], block)
    element = Load(Buffer(name, shape, load.dtype), tuple(axis.var for axis in own))

    reads = [a for a in reader.info.accesses if a.buffer is load.buffer]
    values = axes_at(producer.info.accesses[-1], old)(load.indices, reads[0].site.loop_ranges)
    terms = [axis for axis in old.axes if axis.kind is AxisKind.REDUCE]
    if len(values) + len(terms) != len(old.axes):
        why = f'an element of {load.buffer.name} does not tell the axes of "{old.name}"'
        raise Refusal(old, why, "use cache_read, which copies the values")

    def at_element(expr: Expr) -> Expr:
        """A whole index keeps its type, since a narrower one could wrap into range."""
        if isinstance(expr, Load):
            return Load(
                expr.buffer,
                tuple(
                    values.get(x, x) if isinstance(x, Var) else at_element(x) for x in expr.indices
                ),
            )
        if isinstance(expr, Var):
            return visit.substitute_expr(expr, values)
        return visit.with_operands(expr, list(map(at_element, visit.operands(expr))))

    def moved(stmt: Stmt) -> Store:
        store = inline_lets(stmt)
        assert isinstance(store, Store)
        there = visit.redirect(store, load.buffer, element.buffer, lambda _: element.indices)
        assert isinstance(there, Store)
        return replace(there, value=at_element(there.value))

    def guarded(store: Store) -> Store:
        """Where the reader would not have read it, the index may be anything."""
        value = store.value
        if guard == TRUE or not visit.variables(value):
            return store
        if update := as_update(store):
            term = make.select(guard, update.operand, update.identity)
            return replace(store, value=make.binary(update.op, element, term))
        return replace(store, value=make.or_zero(guard, value))

    step = moved(old.body)
    for read in reads:
        new = accesses(Let(Var("value", load.dtype), step.value, NOTHING), read.site)
        require_bounds_kept(func, read, new, "clamp the index, or use cache_read")
    init = old.init and guarded(moved(old.init))
    return Block(name, (*own, *terms), guarded(step), init), element


def _guards(expr: Expr, load: Load, known: tuple[Expr, ...]) -> Iterator[tuple[Expr, ...]]:
    """For each place where `expr` has the load, the conditions under which that is evaluated."""
    if expr == load:
        yield known
    elif isinstance(expr, Select):
        yield from _guards(expr.condition, load, known)
        yield from _guards(expr.if_true, load, (*known, expr.condition))
        yield from _guards(expr.if_false, load, (*known, make.logical_not(expr.condition)))
    elif isinstance(expr, Binary) and expr.op in ("and", "or"):
        yield from _guards(expr.a, load, known)
        first = expr.a if expr.op == "and" else make.logical_not(expr.a)
        yield from _guards(expr.b, load, (*known, first))
    else:
        for part in visit.operands(expr):
            yield from _guards(part, load, known)
