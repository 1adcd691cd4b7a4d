"""`reverse_compute_inline`: a consumer folds into its producer, and their buffer goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from looptir.intrin.staging import intrinsic_of, is_async_store
from looptir.ir import make, visit
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.block_info import BlockInfo
from looptir.ir.analysis.coverage import prove_covered
from looptir.ir.analysis.dependence import prove_once
from looptir.ir.analysis.verdict import Unknown
from looptir.ir.arith import normalize, simplify_condition
from looptir.ir.expr import TRUE, Buffer, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import AxisKind, Block, Seq, Store, seq
from looptir.schedule.analysis import dataflow, locate
from looptir.schedule.analysis.bounds import require_bounds_kept
from looptir.schedule.analysis.dataflow import Dataflow
from looptir.schedule.analysis.locate import Located, Refusal
from looptir.schedule.analysis.nest_index import Written, root_with
from looptir.schedule.analysis.tiles import TileNest
from looptir.schedule.primitives.compute.compute_inline import (
    axes_at,
    forgotten,
    single_store,
    substituted,
)
from looptir.schedule.primitives.compute.move import relevant, require_movable


@dataclass(frozen=True)
class Folded:
    func: PrimFunc
    producer: int  # the uid of the block that took the consumer in
    # What a block of the old function would become, had it made the given store.
    fused_into: Callable[[Located[Block], Store], Block]


def reverse_compute_inline(func: PrimFunc, block: int) -> Folded:
    """Make the producer of the block's input store the block's result instead."""
    found = locate.open_block(func, block)
    node, name = found.node, f'"{found.node.name}"'
    store = single_store(node, "use reverse_compute_at")
    buffer, source = _latest_input(func, node, store)
    producer, to_producer = source.node, source.path
    made = single_store(_as_one_store(producer, store), "use reverse_compute_at")
    fork = locate.common_path([found.path, to_producer])
    to_block = found.path[len(fork) :]
    if not isinstance(fork[-1], Seq) or any(isinstance(stmt, Block) for stmt in to_block[:-1]):
        why = f'{name} and "{producer.name}" do not run one after the other in one block'
        raise Refusal(node, why, "inline before blockizing")
    stmts = list(fork[-1].stmts)
    first, last = (locate.position_of(stmts, path[len(fork)]) for path in (to_producer, found.path))
    places = relevant(func, fork[-1], node, first, last)
    old = Dataflow([stmts[place] for place in places], Site.opened_at(func, fork))
    consumer = BlockInfo(replace(node, body=store), old.info(node).site)
    require_movable(replace(consumer, block=node), to_block)

    if producer.init and not old.info(producer).starts_from_zero(old.depth):
        why = f'the reduction of "{producer.name}" goes on around {name}'
        raise Refusal(node, why, "inline before moving the block into its loops")
    fused_into = partial(_fused, old, consumer)
    fused = fused_into(source, made)
    changed = [visit.replace_at(to_producer[len(fork) :], fused), *old.stmts[1:-1]]
    _check_fusable(old, Dataflow(changed, old.site), consumer, producer, buffer)
    for read in (access for access in old.touching(buffer) if not access.is_write):
        require_bounds_kept(func, read, (), "clamp the index, or use compute_inline")
    stmts[first], stmts[last] = changed[0], locate.without(to_block)
    result = forgotten(locate.with_root(func, visit.replace_at(fork, seq(stmts))), buffer, ())
    return Folded(result, producer.uid, fused_into)


def _as_one_store(producer: Block, consumer: Store) -> Block:
    """A reduction can accumulate in place of a mere copy, and then counts as its update."""
    init, update = producer.init, producer.body
    if not (isinstance(init, Store) and isinstance(update, Store)):
        return producer
    element = Load(init.buffer, init.indices)
    own = {x for x in visit.loads(update.value, *update.indices) if x.buffer is init.buffer}
    is_copy = isinstance(consumer.value, Load) and consumer.value.buffer is init.buffer
    if not is_copy or own != {element} or element != Load(update.buffer, update.indices):
        return producer
    reduced = {axis.var for axis in producer.axes if axis.kind is AxisKind.REDUCE}
    if init.buffer in visit.buffers_read(init) or visit.variables(element) & reduced:
        return producer
    axes = tuple(replace(axis, kind=AxisKind.SPATIAL) for axis in producer.axes)
    return replace(producer, axes=axes, init=None)


def _latest_input(func: PrimFunc, block: Block, store: Store) -> tuple[Buffer, Located[Block]]:
    """The input that is written last before the block, and the block that does so."""
    name, inputs = f'"{block.name}"', set(visit.buffers_read(store)) - {store.buffer}
    latest = None
    for stmt in visit.walk(root_with(func, block.uid, *map(Written, inputs))):
        if stmt is block:
            break
        if isinstance(stmt, Store) and stmt.buffer in inputs:
            latest = stmt
    if latest is None:
        raise Refusal(block, f"no earlier block writes what {name} reads", "use compute_inline")
    buffer = latest.buffer
    to_store = locate.path_in(func, Written(buffer), lambda stmt: stmt is latest)
    source = Located(func, latest, to_store).scope
    if buffer in func.params:
        why = f"{buffer.name} is a parameter, so it must still be written"
        raise Refusal(block, why, "use reverse_compute_at")
    if other := dataflow.other_writer(func, buffer, source.node):
        why = f'"{other}" also writes {buffer.name}'
        raise Refusal(block, why, "use reverse_compute_at, or cache_write and fold into the copy")
    instead = "use reverse_compute_at, or cache_write and fold into the copy"
    single_store(_as_one_store(source.node, store), instead)
    if other := dataflow.other_reader(
        func, buffer, block.body, *[source.node] * bool(source.node.init)
    ):
        raise Refusal(block, f'"{other}" also reads {buffer.name}', "use reverse_compute_at")
    if (
        len(
            {load.indices for load in visit.loads(*visit.own_exprs(store)) if load.buffer is buffer}
        )
        > 1
    ):
        why = f"{name} reads more than one element of {buffer.name}"
        raise Refusal(block, why, "use compute_inline on the producer")
    return buffer, source


def _fused(old: Dataflow, consumer: BlockInfo, source: Located[Block], made: Store) -> Block:
    """The producer, storing the consumer's result where the consumer has an instance."""
    block, name = consumer.block, f'"{consumer.block.name}"'
    producer, store = source.node, block.body
    assert isinstance(store, Store)
    read = next(access for access in consumer.accesses if access.buffer is made.buffer)
    site = source.opened_site
    ranges = site.opened(producer).loop_ranges
    values = axes_at(read, block)(made.indices, ranges)
    for axis in (axis for axis in block.axes if axis.var not in values):
        why = f"{name} reads one element of {made.buffer.name} for many values of {axis.var.name}"
        instead = "use compute_inline on the producer, or reverse_compute_at"
        if any(intrinsic_of(outer) and is_async_store(outer) for outer in source.path):
            instead = "distribute the TMA store in place of tensorizing it; then reverse_compute_at"
        raise Refusal(block, why, instead)
    image = dataflow.iteration_domain(consumer, old.depth)
    if image is None or visit.loads(*made.indices, *read.written_indices):
        why = f"the loops and conditions around {name} are too irregular to redo"
        raise Refusal(block, Unknown(why), "inline the block first, and reshape loops afterwards")

    bindings = {axis.var: axis.value for axis in producer.axes}
    point = [visit.substitute_expr(values[axis.var], bindings) for axis in block.axes]
    tile = TileNest(site, (), tuple(normalize(value, site.loop_ranges) for value in point))
    matches = [
        visit.substitute_expr(make.equal(visit.substitute_expr(wanted, values), index), bindings)
        for wanted, index in zip(read.written_indices, made.indices, strict=True)
    ]
    wanted = make.all_of([tile.within_image(image).predicate(), *matches])
    resolved = source.site.given(producer.predicate)
    more = [
        simplify_condition(condition, site.given(producer.predicate).ranges)
        for condition in make.conjuncts(wanted)
        if simplify_condition(resolved.resolve(condition), resolved.ranges) != TRUE
    ]

    placeholder = Var("made", made.buffer.dtype)

    def rewritten(expr: Expr) -> Expr:
        abstracted = visit.rewrite_expr(
            expr, lambda e: placeholder if isinstance(e, Load) and e.buffer is made.buffer else e
        )
        moved = substituted(abstracted, values, ranges)
        return visit.substitute_expr(moved, {placeholder: made.value})

    target = rewritten(Load(store.buffer, store.indices))
    assert isinstance(target, Load)
    body = Store(store.buffer, target.indices, rewritten(store.value))
    if isinstance(init := producer.init, Store):
        moved = visit.redirect(made, made.buffer, store.buffer, lambda _: target.indices)
        assert isinstance(moved, Store)
        body, producer = moved, replace(producer, init=replace(body, value=init.value))
    order = tuple(b for b in visit.block_reads(producer) if b in visit.buffers_read(body))
    predicate = make.all_of([producer.predicate, *more])
    return replace(producer, body=body, predicate=predicate, read_order=order, write_order=())


def _check_fusable(
    old: Dataflow, new: Dataflow, consumer: BlockInfo, producer: Block, buffer: Buffer
) -> None:
    """`new` runs from the producer's statement to just before the consumer's old one."""
    block, name, instead = consumer.block, f'"{consumer.block.name}"', "use reverse_compute_at"
    if consumer.folded_axes:
        why = f"different values of {consumer.folded_axes[0].var.name} may touch one element"
        raise Refusal(block, why, instead)
    write, own = old.writes(buffer)[0], old.of_block(block)
    why = f'{name} needs {{}}, which "{producer.name}" does not write just before'
    for read in (access for access in own if access.buffer is buffer):
        # Each instance needs an element to go with, even one that would not have read it.
        site = own[-1].site
        inside = map(site.ranges.proves_within, read.indices, map(site.normalize, buffer.shape))
        if read.site.conditions != site.conditions and not all(inside):
            reason = f"{name} also runs where it reads no element of {buffer.name}"
            raise Refusal(block, reason, "use compute_inline on the producer")
        if read.site.conditions == site.conditions:
            # For sizes at which the only producer is idle, what the consumer reads is undefined.
            sizes = site.loop_ranges.sizes
            site = site.given(*(c for c in write.site.conditions if visit.variables(c) <= sizes))
        verdict = prove_covered(write, replace(read, site=site), old.depth)
        dataflow.require(verdict, block, why, instead)
    if consumer.updated:
        why = f"{name} accumulates, so each instance must run once, but {{}}"
        for access in (write, own[-1]):
            dataflow.require(prove_once(access, old.depth), block, why, instead)
    neighbours = (access for access in old.parts[-1] if not locate.is_inside(access, block))
    for other, mine in dataflow.hazards(neighbours, own):
        why = f"{name} must stay in step with the blocks that share its loops: {{}}"
        dataflow.require(old.before(mine, other), block, why, instead)
    # The producer's own reads count as others': the result must not overwrite them early.
    touched = {access.buffer for access in own}
    moved = [access for access in new.of_block(producer) if access.buffer in touched]
    sources = set(visit.buffers_read(producer))
    others = [
        access
        for access in new.accesses
        if not locate.is_inside(access, producer)
        or (not access.is_write and access.buffer in sources)
    ]
    for other, mine in dataflow.hazards(others, moved):
        why = f"{name} would run too early: {{}}"
        dataflow.require(new.before(other, mine), block, why, instead)
