"""Reductions bound to threads: each thread sums its own share, and they combine once at the end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from looptir.ir import make
from looptir.ir.analysis.access import Access, Site, accesses, init_condition, sites
from looptir.ir.analysis.block_info import BlockInfo
from looptir.ir.analysis.combiner import Combiner, assigned
from looptir.ir.analysis.reducers import (
    Reducer,
    accumulator_dtype,
    block_reducers,
    prove_reduction_over,
    starts_of,
)
from looptir.ir.analysis.verdict import Proved
from looptir.ir.arith import Sum, as_facts, assume, simplify_condition, substitute_sum
from looptir.ir.dtype import FLOAT32, FLOAT64
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    TENSORIZE,
    THREAD_AXES,
    VIRTUAL_AXES,
    AxisKind,
    Block,
    For,
    Let,
    LoopKind,
    Stmt,
    Store,
    annotation,
    seq,
)
from looptir.ir.visit import (
    buffers_written,
    loads,
    path_to,
    redirect,
    replace_at,
    substitute_expr,
    variables,
    walk,
)
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.mapping.all_reduce import all_reduce
from looptir.lowering.mapping.sum_in_levels import LEVELS
from looptir.lowering.walks import when

_MOST_PARTIALS = 256  # per thread; with more, a reduce loop further out combines at each step


def split_reductions(func: PrimFunc, nest: Stmt, site: Site) -> tuple[Stmt, frozenset[Buffer]]:
    """The nest with partial results, and their buffers, of which each thread has its own."""
    partials: set[Buffer] = set()
    threaded = [
        block.uid
        for block, where in sites(nest, site)
        if isinstance(block, Block) and _threaded_loops(block, where)
    ]
    for uid in threaded:
        path = _path_to_block(nest, uid)
        if reduction := _widest_reduction(func, path, site):
            new = reduction.split()
            partials.update(new.allocs)
            nest = replace_at(path_to(nest, reduction.is_outermost_loop), new)
            if residues := tuple(reduction.residues.values()):
                nest = _with_residues(nest, reduction.outer_steps[0].var, residues)
                partials.update(residues)
    return nest, frozenset(partials)


def _with_residues(nest: Stmt, loop: Var, residues: tuple[Buffer, ...]) -> Stmt:
    path = path_to(nest, lambda stmt: isinstance(stmt, For) and stmt.var is loop)
    cleared = (Store(buffer, (), make.const(0, buffer.dtype)) for buffer in residues)
    return replace_at(path, Block("residues", (), seq([*cleared, path[-1]]), allocs=residues))


def _path_to_block(nest: Stmt, uid: int) -> tuple[Stmt, ...]:
    return path_to(nest, lambda stmt: isinstance(stmt, Block) and stmt.uid == uid)


def _threaded_loops(block: Block, site: Site) -> list[For]:
    """The loops that are bound to threads, feed a reduce axis and choose no element."""
    bound = [loop for loop in site.loops if loop.thread in THREAD_AXES and loop.extent != 1]
    steps = [axis.var for axis in block.axes if axis.kind is AxisKind.REDUCE]
    if not bound or not steps or any(annotation(b, TENSORIZE) for b in (*site.blocks, block)):
        return []
    inside = site.inside(block)
    feeding = variables(*map(inside.resolve, steps))
    bound = [loop for loop in bound if loop.var in feeding]
    if not bound or not isinstance(reducers := block_reducers(block), tuple):
        return []
    return [loop for loop in bound if loop.var not in _choosing(reducers, inside)]


def _choosing(reducers: Sequence[Reducer], site: Site) -> set[Var]:
    indices = (index for reducer in reducers for index in reducer.elements[0].indices)
    return {var for index in indices for var in site.normalize(index).variables}


def _widest_reduction(func: PrimFunc, path: Sequence[Stmt], site: Site) -> _Reduction | None:
    """The one that spans the most loops. With None, the nest is refused later, as a race."""
    places = [site]
    for parent, child in itertools.pairwise(path):
        places.append(places[-1].inside(parent, child))
    block = path[-1]
    assert isinstance(block, Block)
    threaded = _threaded_loops(block, places[-1])
    first = next(depth for depth, stmt in enumerate(path) if stmt is threaded[0])
    for depth, loop in enumerate(path[: first + 1]):
        if not isinstance(loop, For):
            continue
        found = _Reduction(func, BlockInfo(block, places[-1]), loop, places[depth], threaded)
        if found.is_sound() and (depth == first or found.partial_count <= _MOST_PARTIALS):
            return found
    if len(threaded) > 1 and found.keeps_order:
        why = (
            f'the terms of "{block.name}" must keep their order, so one thread axis can share them'
        )
        raise build_error(
            func, threaded[1], why, "fuse the bound loops, or leave one of them serial"
        )
    return None


@dataclass(frozen=True)
class _Share:
    """A thread's partial result of one reducer."""

    reducer: Reducer  # which takes in the thread's own terms
    across: Combiner  # which joins the threads' results
    partials: tuple[Buffer, ...] = ()  # one for each place

    def at(self, slot: Sequence[Expr]) -> list[Load]:
        return [Load(partial, tuple(slot)) for partial in self.partials]


@dataclass
class _Reduction:
    func: PrimFunc
    info: BlockInfo
    loop: For  # the outermost one that the partial results last through
    outside: Site
    threaded: list[For]

    def __post_init__(self) -> None:
        self.block = self.info.block
        self.inside = self.info.site.inside(self.block)
        reducers = block_reducers(self.block)
        assert isinstance(reducers, tuple)
        self.shares = [self._share(reducer) for reducer in reducers]
        self.elements = [element for reducer in reducers for element in reducer.elements]
        choosing = _choosing(reducers, self.inside)
        loops = self.inside.loops[len(self.outside.loops) :]
        self.spatial = [loop for loop in loops if loop.var in choosing]
        self.reducing = [loop for loop in loops if loop.var not in choosing]
        self.held = [x for x in self.spatial if x.thread is None or x.thread in VIRTUAL_AXES]
        self.zeros = {loop.var: Const(0, loop.var.dtype) for loop in self.reducing}

    def _share(self, reducer: Reducer) -> _Share:
        counted = None if reducer.combiner.commutes else reducer.with_positions(self.block)
        if counted and self.info.ascends(len(self.outside.loops)):
            return _Share(counted[0], counted[0].combiner.by_position(counted[1]))
        return _Share(reducer, reducer.combiner)

    @property
    def keeps_order(self) -> bool:
        return not all(share.across.commutes for share in self.shares)

    @cached_property
    def outer_steps(self) -> tuple[For, ...]:
        """The loops further out, from the first that goes on reducing."""
        return self.outside.loops[self.info.reduction_depth :]

    @cached_property
    def residues(self) -> dict[Buffer, Buffer]:
        """For a long sum that is read on the way, what rounding has left out of it so far.

        Levels cannot hold its terms back. It must be one register, which nothing else changes.
        """
        steps, found = self.outer_steps, {}
        if not steps or self.spatial or not annotation(self.block, LEVELS):
            return {}
        stores = [stmt for stmt in walk(steps[0]) if isinstance(stmt, Store)]
        for update in (x.reducer.update for x in self.shares if x.reducer.update):
            buffer, indices = update.store.buffer, map(self.inside.resolve, update.store.indices)
            is_one = variables(*indices).isdisjoint(loop.var for loop in steps)
            is_alone = sum(x.buffer is buffer for x in stores) == 1 + (self.block.init is not None)
            is_held = buffer.scope == "local" and buffer.dtype == FLOAT32
            lasts = self.inside.allocated.get(buffer, 0) <= self.info.reduction_depth
            if update.op == "+" and is_one and is_alone and is_held and lasts:
                found[buffer] = Buffer(f"{buffer.name}_residue", (), FLOAT32, "local")
        return {} if any(loop.thread for loop in steps) else found

    def is_outermost_loop(self, stmt: Stmt) -> bool:
        return stmt is self.loop

    @property
    def partial_count(self) -> float:
        extents = (self.inside.normalize(loop.extent).constant for loop in self.held)
        return math.prod(math.inf if extent is None else extent for extent in extents)

    def is_sound(self) -> bool:
        threaded = [loop.var for loop in self.threaded]
        if any(x.thread and x.extent != 1 and x.var not in threaded for x in self.reducing):
            return False
        # Where terms keep their order, each thread needs a run of them, after its neighbour's.
        steps = [loop.var for loop in self.reducing if loop.extent != 1]
        if self.keeps_order and threaded != steps[:1]:
            return False
        starts = starts_of(self.block)
        late = (x for s in self.shares if not s.reducer.update for x in s.reducer.elements)
        needed = {load.buffer for x in late for load in loads(starts.get(x.buffer, Const(0)))}
        if needed.intersection(buffers_written(self.loop)):
            return False
        found = accesses(self.loop, self.outside)
        return self._guard() is not None and all(
            _reduces([a for a in found if a.buffer is element.buffer], var)
            for element in self.elements
            for var in {self.loop.var, *threaded}
        )

    def _guard(self) -> list[Expr] | None:
        """Conditions that hold for every element that is updated, and for no other if it has an
        init. They speak of no reduce loop."""
        changing = buffers_written(self.loop)
        kept: list[Expr] = []
        for condition in self.inside.conditions[len(self.outside.conditions) :]:
            stale = any(load.buffer in changing for load in loads(condition))
            stale |= any(var.dtype.is_float for var in variables(condition))
            if not stale and self._holds_at_first(condition):
                kept.append(substitute_expr(condition, self.zeros))
            elif self.block.init is not None:
                return None
            else:  # Combining with the identity changes nothing, so the element only has to exist.
                kept += self._in_bounds()
        return kept

    def _holds_at_first(self, condition: Expr) -> bool:
        if variables(condition).isdisjoint(self.zeros):
            return True
        ranges = self.inside.loop_ranges
        facts, others = as_facts([condition], ranges)
        known, origin = ranges.with_facts(facts), dict.fromkeys(self.zeros, Sum())
        return not others and all(known.proves(substitute_sum(f, origin, ranges)) for f in facts)

    def _in_bounds(self) -> list[Expr]:
        return [
            substitute_expr(self.inside.resolve(bound), self.zeros)
            for element in self.elements
            for index, extent in zip(element.indices, element.buffer.shape, strict=True)
            for bound in (make.binary(">=", index, 0), make.less(index, extent))
        ]

    def split(self) -> Block:
        if self.partial_count == math.inf:
            raise build_error(
                self.func,
                self.loop,
                f"each thread along {self.loop.var.name} keeps a partial result for every element "
                "that the loops inside it choose, so their extents must be constants",
                f"reorder so that {self.loop.var.name} is inside the spatial loops",
            )
        shape = tuple(Const(self.inside.normalize(loop.extent).const) for loop in self.held)
        slot = tuple(loop.var for loop in self.held)
        # An init joins at the end, unless one thread can start from it where it stood.
        late = starts_of(self.block)
        shares: list[_Share] = []
        starts: list[Stmt] = []
        steps: list[Stmt] = []
        for share in self.shares:
            update, buffer = share.reducer.update, share.reducer.elements[0].buffer
            if update and update.op == "+" and annotation(self.block, LEVELS):
                share = replace(share, across=Combiner.of("+", accumulator_dtype(buffer.dtype)))
            names = [x.buffer.name for x in share.reducer.elements]
            names += (f"{buffer.name}_{n}" for n in range(len(names), len(share.across.results)))
            pairs = zip(names, share.across.identity, strict=True)
            own = tuple(Buffer(f"{name}_partial", shape, x.dtype, "local") for name, x in pairs)
            shares.append(share := replace(share, partials=own))
            if update and buffer in late and not isinstance(late[buffer], Const):
                starts.append(assigned(share.at(slot), [late.pop(buffer)]))
            if update and own[0].dtype == buffer.dtype:
                steps.append(redirect(update.store, buffer, own[0], lambda _: slot))
            elif update:
                term = make.cast(own[0].dtype, update.operand)
                steps.append(Store(own[0], slot, make.add(Load(own[0], slot), term)))
            else:
                steps.append(share.reducer.step(share.at(slot)))
        summing = replace(self.block, body=seq(steps), init=seq(starts) if starts else None)
        return Block(
            self.block.name,
            (),
            seq(
                [
                    self._cleared(shares),
                    replace_at(_path_to_block(self.loop, self.block.uid), summing),
                    self._combined(shares),
                    self._stored(shares, late),
                ]
            ),
            allocs=tuple(partial for share in shares for partial in share.partials),
        )

    def _cleared(self, shares: Sequence[_Share]) -> Stmt:
        slot = tuple(Var(loop.var.name) for loop in self.held)
        stores = (assigned(share.at(slot), share.across.identity) for share in shares)
        return _over_slots(slot, shares[0].partials[0], seq(stores))

    def _combined(self, shares: Sequence[_Share]) -> Stmt:
        slot = tuple(Var(loop.var.name) for loop in self.held)
        axes = tuple(str(loop.thread) for loop in self.threaded)
        joined = all_reduce(self.block, [(x.at(slot), x.across) for x in shares], axes)
        return _over_slots(slot, shares[0].partials[0], joined)

    def _stored(self, shares: Sequence[_Share], inits: dict[Buffer, Expr]) -> Stmt:
        copies = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in self.spatial}

        def moved(expr: Expr) -> Expr:
            return substitute_expr(self.inside.resolve(expr), {**self.zeros, **copies})

        extents = {copies[loop.var]: self.inside.normalize(loop.extent) for loop in self.spatial}
        ranges = self.outside.loop_ranges.with_loops(extents)
        guard = [moved(condition) for condition in self._guard() or ()]
        running = [make.less(0, moved(loop.extent)) for loop in self.reducing]
        if self._keeps_old_values():
            guard += running
        else:  # The elements are undefined if no iteration runs, so they may as well be stored.
            ranges = assume(ranges, running)
        starts = simplify_condition(moved(init_condition(self.block)), ranges)

        stores = []
        for share in shares:
            reducer = share.reducer
            elements = [Load(x.buffer, tuple(map(moved, x.indices))) for x in reducer.elements]
            total = share.at([copies[loop.var] for loop in self.held])
            pairs = zip(elements, reducer.combiner.identity, strict=False)
            start = tuple(moved(inits.get(x.buffer, nothing)) for x, nothing in pairs)
            if reducer.update:  # Its partial result may be wider.
                reducer = replace(reducer, combiner=share.across)
            is_plain = start == share.reducer.combiner.identity
            new = assigned(elements, total if is_plain else reducer.merged(start, total))
            more = assigned(elements, reducer.merged(elements, total))
            if residue := self.residues.get(elements[0].buffer):
                new = seq([new, Store(residue, (), make.const(0, FLOAT32))])
                more = _compensated(elements[0], Load(residue, ()), total[0])
            stores.append(more if self.block.init is None else when(starts, new, more))
        predicate = simplify_condition(make.all_of(guard), ranges)
        body = when(predicate, seq(stores))
        for loop in reversed(self.spatial):
            kind = loop.kind if loop.thread else LoopKind.UNROLLED
            body = For(copies[loop.var], moved(loop.extent), body, kind, loop.thread)
        return body

    def _keeps_old_values(self) -> bool:
        outputs = [element.buffer for element in self.elements]
        writers = [s for s in walk(self.func.body) if isinstance(s, Store) and s.buffer in outputs]
        own = sum(isinstance(stmt, Store) for stmt in walk(self.block))
        shown = any(buffer in self.func.params for buffer in outputs)
        return shown or self.block.init is None or len(writers) > own


def _compensated(element: Load, residue: Load, term: Expr) -> Stmt:
    exact = Var("exact", FLOAT64)
    rounded = make.cast(FLOAT32, exact)
    lost = make.select(make.call("isinf", rounded), 0, make.sub(exact, rounded))
    total = make.add(make.add(make.cast(FLOAT64, element), residue), term)
    return Let(exact, total, assigned((element, residue), (rounded, lost)))


def _reduces(found: Sequence[Access], loop: Var) -> bool:
    return isinstance(prove_reduction_over(found, loop), Proved)


def _over_slots(slot: Sequence[Var], partial: Buffer, body: Stmt) -> Stmt:
    for var, extent in zip(reversed(slot), reversed(partial.shape), strict=True):
        body = For(var, extent, body, LoopKind.UNROLLED)
    return body
