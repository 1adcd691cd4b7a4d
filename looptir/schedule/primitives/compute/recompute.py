"""`recompute`: some readers of a buffer get a copy of its producer to themselves."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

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
from looptir.schedule.analysis.nest_index import Written, nests_with
from looptir.schedule.primitives.compute.compute_inline import axes_at, forgotten


def recompute(
    func: PrimFunc, block: int, buffer: Buffer, others: Sequence[int]
) -> tuple[PrimFunc, int]:
    """Returns the copy. A producer that no reader is left to goes."""
    readers = [locate.open_block(func, uid) for uid in dict.fromkeys([block, *others])]
    producer = _producer(func, buffer, readers[0].node)
    stmts, top = list(statements(func.body.body)), nests.whole_nest(producer)[-1]
    start = locate.position_of(stmts, top)
    places = [locate.position_of(stmts, found.path[2]) for found in readers if len(stmts) > 1]
    if min(places, default=start) <= start:
        why = f'not every reader comes after the nest of "{producer.node.name}"'
        raise Refusal(producer.node, why, "list only blocks that read its finished values")
    name = f"{buffer.name}_again"
    while nests_with(func, name):
        name += "_"

    loads = {x for found in readers for x in visit.mentions_in(found.node) if x.buffer is buffer}
    if len(readers) == len(loads) == 1 and visit.loads(*(load := loads.pop()).indices):
        assert isinstance(load, Load)
        copy, element = _gathered(producer, readers[0], load, name)
        place, cache = places[0], element.buffer
        # The reader's own nest may write nothing that the copy has read for it.
        changed = visit.buffers_written(seq(stmts[start + 1 : place + 1]))
        for each in (each for each in visit.buffers_read(producer.node) if each in changed):
            why = f'{each.name} changes between "{producer.node.name}" and its reader'
            raise Refusal(producer.node, why, f"cache_read {each.name} first")
        new = [visit.redirect(readers[0].node, buffer, cache, lambda _: element.indices)]
    else:
        place, cache = start + 1, Buffer(name, buffer.shape, buffer.dtype, buffer.scope)
        copy = visit.redirect(producer.node, buffer, cache)
        new = [visit.redirect(found.node, buffer, cache) for found in readers]
    assert isinstance(copy, Block)
    switched = {id(found.node): each for found, each in zip(readers, new, strict=True)}
    for position in set(places):
        stmts[position] = visit.rewrite(stmts[position], lambda x: switched.get(id(x), x))
    stmts.insert(place, nest := nests.fresh_nest(replace(copy, name=name)))
    result = locate.with_root(func, replace(func.body, body=seq(stmts)), [cache])
    if buffer not in func.params and not dataflow.other_reader(result, buffer, producer.node):
        root = replace(result.body, body=seq(stmt for stmt in stmts if stmt is not top))
        result = forgotten(locate.with_root(result, root), buffer, ())
    return result, locate.top_blocks(nest)[0].uid


def _producer(func: PrimFunc, buffer: Buffer, reader: Block) -> Located[Block]:
    blocks = (b for nest in nests_with(func, Written(buffer)) for b in locate.top_blocks(nest))
    writers = [block for block in blocks if buffer in visit.buffers_written(block)]
    if not writers or dataflow.other_writer(func, buffer, writers[0]):
        why = f"{buffer.name} is not written by exactly one block"
        raise Refusal(reader, why, "use cache_read, which copies the values")
    found = locate.open_block(func, writers[0].uid)
    block = found.node
    stores = [stmt for stmt in visit.walk(block) if isinstance(stmt, Store)]
    is_plain = all(isinstance(x, Store) for x in map(inline_lets, visit.children(block)))
    if not is_plain or block.allocs or any(store.buffer is not buffer for store in stores):
        why = f'"{block.name}" does more than store one element of {buffer.name}'
        raise Refusal(block, why, "use cache_read, which copies the values")
    if why_not := dataflow.impurity(found.info, 0):
        why = f'"{block.name}" cannot be computed afresh: {why_not}'
        raise Refusal(block, why, "use cache_read, which copies the values")
    spatial: dict[Expr, Expr] = {axis.var: axis.extent for axis in block.axes}
    sizes = [
        spatial.pop(index, make.const(1) if index == 0 else None) for index in stores[-1].indices
    ]
    if buffer in func.params and sizes != list(buffer.shape):
        why = f'"{block.name}" may leave some of the parameter {buffer.name} as the caller gave it'
        raise Refusal(block, why, "use cache_read, which copies the values")
    return found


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

    def moved(stmt: Stmt) -> Store:
        store = inline_lets(stmt)
        assert isinstance(store, Store)
        there = visit.redirect(store, load.buffer, element.buffer, lambda _: element.indices)
        assert isinstance(there, Store)
        return replace(there, value=visit.substitute_expr(there.value, values))

    def guarded(store: Store) -> Store:
        """Where the reader would not have read it, the index may be anything."""
        value = store.value
        if guard == TRUE or not visit.variables(value):
            return store
        if update := as_update(store):
            term = make.select(guard, update.operand, update.identity)
            return replace(store, value=make.binary(update.op, element, term))
        return replace(store, value=make.select(guard, value, make.cast(value.dtype, 0)))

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
