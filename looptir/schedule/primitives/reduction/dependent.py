"""What `rolling_update` and `split_k_update` share: a sum on its way into another reduction's loop.

`analysis/repair.py` has the algebra. This finds what it works on, and builds the new blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.analysis.block_info import BlockInfo, axis_probe
from looptir.ir.analysis.coverage import prove_covered
from looptir.ir.analysis.dependence import prove_once
from looptir.ir.analysis.reducers import Update, accumulator_dtype, block_updates, identity
from looptir.ir.analysis.region import Image, exact_image
from looptir.ir.analysis.verdict import Proved, Unknown
from looptir.ir.arith import Sum, fact_to_expr, substitute_sum, to_expr
from looptir.ir.dtype import INT64, DType
from looptir.ir.expr import Buffer, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import NOTHING, Axis, AxisKind, Block, For, Seq, Stmt, Store, seq, statements
from looptir.schedule.analysis import dataflow, locate, nests
from looptir.schedule.analysis.dataflow import Dataflow, require
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nest_index import Written, root_with
from looptir.schedule.analysis.repair import UNFUSED, Change, Running, Separator, finished, inlined
from looptir.schedule.analysis.shifted_sums import ShiftedSum, as_shifted_sum
from looptir.schedule.analysis.tiles import TileNest, copied_loops, trimmed
from looptir.schedule.primitives.compute.move import Move
from looptir.schedule.primitives.reduction.stages import Stages, hoisted

_AS_A_SELECT = "write any condition as an if_then_else in the term"


def only_update(block: Block) -> Update | None:
    updates = block_updates(block) or ()
    has_terms = any(axis.kind is AxisKind.REDUCE for axis in block.axes)
    return updates[0] if len(updates) == 1 and has_terms and not block.allocs else None


def reductions_under(move: Move) -> Iterator[BlockInfo]:
    for block in filter(only_update, locate.top_blocks(move.loop)):
        yield move.flow.info(block)


def carrying_loops(move: Move, other: BlockInfo) -> list[For]:
    """The loops down to the target along which `other` goes on reducing."""
    steps = visit.variables(*(other.site.resolve(axis.value) for axis in other.reduce_axes))
    return [loop for loop in move.target.loops[move.flow.depth :] if loop.var in steps]


def ready_to_move(func: PrimFunc, block: int, loop: Var) -> Move:
    """With the block's inputs that do not depend on the loop computed before it."""
    move = Move.of(func, block, loop, forwards=False)
    if not only_update(move.block) or move.block.init is None:
        why = f"{move.name} is not one reduction, with an init and a single update"
        raise Refusal(move.block, why, f"{_AS_A_SELECT}; or use reverse_compute_at")
    if not all(isinstance(stmt, For) for stmt in move.to_block[:-1]):
        why = f"{move.name} shares its loops"
        raise Refusal(move.block, why, "take this step before moving other blocks into its nest")
    if why_not := dataflow.impurity(move.info, move.flow.depth):
        raise Refusal(move.block, f"{move.name} cannot be redone: {why_not}", _AS_A_SELECT)
    if dataflow.iteration_domain(move.info, move.flow.depth) is None:
        why = f"the terms of {move.name} are too irregular to tile"
        raise Refusal(move.block, Unknown(why), f"give its loops fixed extents, and {_AS_A_SELECT}")
    stmts = hoisted(statements(move.fork[-1]), move.to_loop[0], move.to_block[0])
    root = visit.replace_at(move.fork, seq(stmts))
    return Move.of(locate.with_root(func, root), block, loop, forwards=False)


def fused(
    move: Move, others: Sequence[BlockInfo], suffix: str, headroom: int = 1
) -> tuple[PrimFunc, int]:
    """Beside the first of `others` that gives a repair. Also the uid of the finishing block."""
    refusals = []
    for other in others:
        try:
            return _Fusion(move, other, suffix, headroom).result()
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _without_units(expr: Expr, block: Block) -> Expr:
    """Operators write 0 for an axis of one element, and scripts often its variable."""
    units = (x.var for x in block.axes if x.extent == 1 and x.kind is not AxisKind.REDUCE)
    return visit.substitute_expr(expr, dict.fromkeys(units, make.const(0)))


def unify(pattern: Expr, expr: Expr, found: dict[Var, Expr]) -> None:
    if isinstance(pattern, Var):
        found.setdefault(pattern, expr)
    elif type(pattern) is type(expr):
        for pair in zip(visit.operands(pattern), visit.operands(expr), strict=False):
            unify(*pair, found)


@dataclass
class _Fusion:
    move: Move
    other: BlockInfo  # the reduction that is under the loop already
    suffix: str
    headroom: int
    before: list[Stmt] = field(default_factory=list)  # new nests ahead of the carrying loops
    first: list[Stmt] = field(default_factory=list)  # new nests at the start of the loop's body
    last: list[Stmt] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    reused: set[Buffer] = field(default_factory=set)  # an earlier step's stages
    followed: Buffer | None = None  # the running value, if the terms read it

    def __post_init__(self) -> None:
        move = self.move
        mine, theirs = only_update(move.block), only_update(self.other.block)
        assert mine and theirs
        self.update = replace(mine, operand=_without_units(mine.operand, move.block))
        self.their_op, store = theirs.op, theirs.store
        self.their_element = _without_units(Load(store.buffer, store.indices), self.other.block)
        self.their_operand = _without_units(theirs.operand, self.other.block)
        is_sum = mine.op == "+"
        self.dtype = accumulator_dtype(mine.store.value.dtype) if is_sum else mine.store.value.dtype
        self.reduce_axes = [axis.var for axis in move.info.reduce_axes]
        self.carrying = carrying_loops(move, self.other)
        self.stages = Stages(move.func, move.fork, move.to_loop[0], move.to_block[0])
        self.term = inlined(self.update.operand, self.stages.definitions, lambda _: True)
        self.matched = self._matched_axes()
        self.tile = self._tile()
        self.starts_outside = self._starts_outside()
        self.separator = self._separator()

    def _matched_axes(self) -> dict[Var, Var]:
        """For the other's axes, the block's that index the same data."""
        found: dict[Var, Expr] = {}
        for theirs in visit.loads(self.their_element, self.their_operand):
            for mine in (load for load in visit.loads(self.term) if load.buffer is theirs.buffer):
                unify(theirs, mine, found)
        for axis, var in zip(self.other.reduce_axes, self.reduce_axes, strict=False):
            found.setdefault(axis.var, var)
        free = {axis.var: axis.kind for axis in self.move.block.axes}
        matched = {}
        for axis in self.other.block.axes:
            if isinstance(index := found.get(axis.var), Var) and free.get(index) is axis.kind:
                matched[axis.var] = index
                del free[index]
        return matched

    def _tile(self) -> TileNest:
        """The block's instances that go with the other's in one iteration."""
        move, limits = self.move, self.move.instances()
        source = self.other.site.inside(self.other.block)
        theirs = {mine: source.normalize(var) for var, mine in self.matched.items()}
        point = []
        for axis, span in zip(move.block.axes, limits.box, strict=True):
            if axis.var not in theirs:  # Nothing narrows it, so it keeps its whole range.
                extent = to_expr(span.extent, source.loop_ranges)
                source = source.inside(counter := For(Var("ax", extent.dtype), extent, NOTHING))
                theirs[axis.var] = span.start + source.normalize(counter.var)
            point.append(theirs[axis.var])
        image = exact_image(point, source, source.loop_vars[len(move.target.loops) :])
        if image is None:
            why = f'the loops around "{self.other.block.name}" are too irregular to follow'
            raise Refusal(move.loop, Unknown(why), "reshape its inner loops after this step")
        spans = zip(image.box, limits.box, strict=True)
        box = tuple(trimmed(span, limit, source.loop_ranges) for span, limit in spans)
        theirs_only = TileNest.of_box(move.target, box, False).within_image(image)
        tile = theirs_only.within_image(limits)
        known = theirs_only.ranges.with_facts(theirs_only.guards)
        extents: dict[Var | None, Expr] = {axis.var: axis.extent for axis in move.block.axes}
        self.has_their_terms = (
            all(map(known.proves, tile.guards))
            and not limits.others
            and all(
                x.extent == extents.get(self.matched.get(x.var), 1) for x in self.other.reduce_axes
            )
        )
        return tile

    def _running(self) -> Running | None:
        value, operand = (
            visit.substitute_expr(x, self.matched) for x in (self.their_element, self.their_operand)
        )
        assert isinstance(value, Load)
        spatial = {axis.var for axis in self.move.block.axes} - set(self.reduce_axes)
        merged = [
            buffer
            for buffer, update in self.stages.extrema.items()
            if update.op == self.their_op and isinstance(part := update.operand, Load)
            if part.buffer is value.buffer
        ]
        has_row = visit.variables(value) <= spatial
        masks = _masks(self.move.func, operand, identity(self.their_op, operand.dtype))
        return Running(self.their_op, value, operand, merged, masks) if has_row else None

    def _starts_outside(self) -> bool:
        """Whether the other's init was decomposed, and blocks can stand ahead of the loops too."""
        if self.other.block.init is not None or not self.carrying:
            return False
        move, steps = self.move, {loop.var for loop in self.carrying}
        path = move.to_loop[locate.position_of(move.to_loop, self.carrying[0]) :]
        self.between = [x for x in path if isinstance(x, For) and x.var not in steps]
        point = zip(move.block.axes, self.tile.point, strict=True)
        rows = [value.variables for axis, value in point if axis.kind is not AxisKind.REDUCE]
        sizes = [visit.variables(loop.extent) for loop in self.between]
        sizes += (set(extent.variables) for _, extent in self.tile.loops)
        written = self.other.outputs
        return (
            all(isinstance(stmt, For | Seq) for stmt in path)
            and all(map(steps.isdisjoint, (*rows, *sizes)))
            and not any(dataflow.other_writer(path[0], x, self.other.block) for x in written)
        )

    def _separator(self) -> Separator:
        late = {*self.stages.written, *visit.buffers_written(seq(self.carrying[:1]))}
        # What each iteration writes afresh, such as a tile of scores, is there in time.
        for write in (a for a in self.move.flow.parts[0] if a.is_write):
            moves = visit.variables(*write.exprs).intersection(x.var for x in self.carrying)
            if moves and write.buffer not in self.stages.written:
                late.discard(write.buffer)
        definitions = self.stages.definitions
        block, running = self.move.block, self._running()
        axes, dtype = self.reduce_axes, self.dtype
        return Separator(block, axes, dtype, late, running, definitions, self, self.headroom)

    def result(self) -> tuple[PrimFunc, int]:
        move, update, separator = self.move, self.update, self.separator
        if separator.is_late(update.operand) and update.op != "+":
            separator.refuse(f"a factor cannot be taken out of a reduction by {update.op}")
        shifted = as_shifted_sum(update.operand, separator)
        terms, value = self._recentred(shifted) if shifted else self._rescaled(separator)
        starts = [make.store(total, identity(update.op, total.dtype)) for total in terms]
        steps = (make.binary(update.op, x, make.cast(x.dtype, term)) for x, term in terms.items())
        body, init = seq(map(make.store, terms, steps)), seq(starts)
        block = replace(move.block, body=body, init=init, read_order=(), write_order=())
        self.last.append(self.tile.around(block))

        self._check(self._extended(), block)
        if self.starts_outside and not shifted:
            self._start(f"{block.name}_init", seq(starts), *terms)
            order = (*visit.buffers_written(body), *visit.block_reads(block))
            self.last[-1] = self.tile.around(replace(block, init=None, read_order=order))
        final = self._final(value)
        func = self.stages.replaced(self._extended(), final, self.buffers)
        return func, locate.top_blocks(final)[0].uid

    def _extended(self) -> Stmt:
        """The loop's nest, with the new blocks."""
        move, path = self.move, self.move.to_loop
        loop = replace(move.loop, body=seq([*self.first, move.loop.body, *self.last]))
        top = locate.position_of(path, self.carrying[0]) if self.before else 0
        inner = seq([*self.before, visit.replace_at(path[top:], loop)])
        return visit.replace_at(path[: top + 1], inner)

    def _start(self, name: str, body: Stmt, *elements: Load) -> None:
        """Add a block ahead of the carrying loops."""
        steps, tile = {loop.var for loop in self.carrying}, self.tile
        guards = tuple(x for x in tile.guards if steps.isdisjoint(x.variables))
        others = tuple(x for x in tile.others if steps.isdisjoint(visit.variables(x)))
        block = _spatial(name, self._axes(*elements), body)
        nest = _over(replace(tile, guards=guards, others=others), self.move.block, block)
        names: dict[Var, Expr] = {
            x.var: Var(f"{x.var.name}_init", x.var.dtype) for x in self.between
        }
        loops = copied_loops(self.between, names)
        self.before.append(nests.nested(loops, visit.substitute(nest, names)))

    def _rescaled(self, separator: Separator) -> tuple[dict[Load, Expr], Expr]:
        """The accumulator with its term, and the finished sum."""
        parts, total = separator.separate(self.update.operand), self._accumulator("acc")
        scales = self.stages.extrema.keys() & {load.buffer for load in visit.loads(self.term)}
        if not parts.repairs and (late := [b.name for b in scales if b in separator.late]):
            why = f"its terms may overflow without {min(late)}, which it can follow only as"
            separator.refuse(f"{why} exp(x - max(x)) or as x / max(abs(x))")
        if parts.repairs and (name := self._followed().value.buffer.name) and self.carrying:
            factors = [repair(self._previous(now), now) for now, repair in parts.repairs]
            again = not self.starts_outside
            scale = self._stage(f"{name}_scale", functools.reduce(make.mul, factors), again=again)
            self._repair({total: make.mul(total, scale)}, again)
        return {total: parts.term}, finished(total, parts.finish)

    def _recentred(self, shifted: ShiftedSum) -> tuple[dict[Load, Expr], Expr]:
        """An accumulator for each moment, with its term; and the finished sum."""
        running = self._followed()
        name, now = running.value.buffer.name, make.cast(shifted.x.dtype, running.value)
        centre = make.select(make.call("isinf", now), 0, now)
        if running.op == "+":
            if not self.has_their_terms:
                why = f'it has fewer terms than "{self.other.block.name}", so no mean is theirs'
                self.separator.refuse(why)
            row = self._axes(running.value)
            count = self._buffer(f"{name}_count", row, INT64)
            body, init = make.store(count, make.add(count, 1)), make.store(count, make.const(0))
            axes = (
                *row,
                *(x for x in self.move.info.reduce_axes if x.var in self.matched.values()),
            )
            self.last.append(self._nest(Block(count.buffer.name, axes, body, init)))
            centre = make.binary("/", now, make.cast(now.dtype, count))
        centre = self._stage(f"{name}_centre", centre)
        terms = shifted.terms(centre)
        moments = [self._accumulator(f"moment{power}") for power in range(len(terms))]
        if self.carrying:
            step = make.sub(self._stage(f"{name}_previous", centre, early=True, again=True), centre)
            powers = range(len(moments) - 1, 0, -1)  # Each reads the lower ones' old values.
            self._repair({moments[n]: shifted.moved(moments, n, step) for n in powers}, again=True)
        return dict(zip(moments, terms, strict=True)), shifted.finished(moments, centre)

    def _followed(self) -> Running:
        running = self.separator.running
        assert running is not None
        self.followed = running.value.buffer
        return running

    def _accumulator(self, suffix: str) -> Load:
        store = self.update.store
        return self._buffer(f"{store.buffer.name}_{suffix}", self._axes(*store.indices), self.dtype)

    def _repair(self, values: dict[Load, Expr], again: bool) -> None:
        body, axes = seq(map(make.store, values, values.values())), self._axes(*values)
        self.last.append(self._nest(_spatial(f"{self.move.block.name}_repair", axes, body), again))

    def _axes(self, *exprs: Expr) -> list[Axis]:
        """The block's axes that they mention, in that order."""
        own = {axis.var: axis for axis in self.move.block.axes}
        nodes = (node for expr in exprs for node in visit.walk_expr(expr))
        return list(dict.fromkeys(own[x] for x in nodes if isinstance(x, Var) and x in own))

    def _buffer(self, name: str, axes: Sequence[Axis], dtype: DType) -> Load:
        shape = tuple(axis.extent for axis in axes)
        locate.check_allocatable(self.move.func, shape, self.move.block)
        self.buffers.append(Buffer(name, shape, dtype))
        return Load(self.buffers[-1], tuple(axis.var for axis in axes))

    def _nest(self, block: Block, again: bool = False) -> Stmt:
        """Loops for a block over some of the sum's axes. With `again`, all but the first step."""
        later = sum((Sum.of(loop.var) for loop in self.carrying), Sum.of(-1))
        return _over(self.tile.given([later] * again), self.move.block, block)

    def _previous(self, now: Load) -> Load:
        name = f"{now.buffer.name}_previous"
        return self._stage(name, now, early=True, again=not self.starts_outside)

    def shift(self, is_stale: Change) -> Load:
        running = self._followed()
        now, name = running.value, f"{running.value.buffer.name}_shift"
        if not self.starts_outside:
            why = (
                f"a shift starts as a copy of {now.buffer.name}, ahead of {self.move.loop.var.name}"
            )
            instead = f'decompose_reduction "{self.other.block.name}" first, or give no headroom'
            raise Refusal(self.move.loop, why, instead)
        old, axes = self._previous(now), self._axes(now)
        shift = self._buffer(name, axes, now.dtype)
        # Only a change can make it stale. Saying so shows that a masked tile changes nothing.
        moved = make.less(old, now) if running.op == "max" else make.less(now, old)
        value = make.select(make.all_of([moved, is_stale(make.sub(now, shift))]), now, shift)
        nest = self._nest(_spatial(name, axes, make.store(shift, value)))
        if existing := self._existing(nest, early=False, copy_of=now.buffer):
            return self._reusing(shift, existing)
        self._start(f"{name}_init", make.store(shift, now), shift)
        self.last.append(nest)
        return shift

    def exponential(self, term: Expr, stage: Load | None, is_guarded: bool) -> Expr:
        axes = self._axes(*filter(None, [stage]), term)
        if is_guarded or self.tile.ties(_places(self.move.block, axes)):
            return term
        name = stage.buffer.name if stage else f"{self.move.block.name}_exp"
        return self._stage(f"{name}_{self.suffix}", term, axes)

    def cached(self, load: Load, term: Expr, is_guarded: bool) -> Expr:
        """A stage keeps a block of its own, unless that would compute what nothing asked for."""
        axes = self._axes(load, term)
        is_exact = not is_guarded and not self.tile.ties(_places(self.move.block, axes))
        if isinstance(term, Load) or not (is_exact or self.stages.is_defined(load, self.move.info)):
            return term
        return self._stage(f"{load.buffer.name}_{self.suffix}", term, axes)

    def _stage(
        self,
        name: str,
        value: Expr,
        axes: Sequence[Axis] | None = None,
        *,
        early: bool = False,
        again: bool = False,
    ) -> Load:
        """`value` in a buffer: one that an earlier step left under the loop, or else a new one."""
        axes = self._axes(value) if axes is None else axes
        element = self._buffer(name, axes, value.dtype)
        nest = self._nest(_spatial(name, axes, make.store(element, value)), again)
        if existing := self._existing(nest, early):
            return self._reusing(element, existing)
        (self.first if early else self.last).append(nest)
        return element

    def _reusing(self, element: Load, existing: Buffer) -> Load:
        self.buffers.remove(element.buffer)
        self.reused.add(existing)
        return replace(element, buffer=existing)

    def _existing(self, nest: Stmt, early: bool, copy_of: Buffer | None = None) -> Buffer | None:
        """The buffer that already holds what `nest` would compute, at the loop's start or end.

        With `copy_of`, it must start as a copy of that, ahead of the loops.
        """
        move, [new] = self.move, locate.top_blocks(nest)
        wanted = accesses(nest, move.target)[-1]
        body, inputs = statements(move.loop.body), set(visit.buffers_read(nest))
        for place, stmt in enumerate(body):
            old, *rest = locate.top_blocks(stmt) or [new]
            if rest or old is new or old.init or not isinstance(old.body, Store):
                continue
            names = {a.var: b.var for a, b in zip(old.axes, new.axes, strict=False)}
            store, buffer = visit.substitute(old.body, names), old.body.buffer
            between = seq(body[: place + 1] if early else body[place:])
            if (
                visit.redirect(store, buffer, wanted.buffer) == new.body
                and inputs.isdisjoint(visit.buffers_written(between))
                and not dataflow.other_writer(
                    self.carrying[0] if copy_of else move.func, buffer, old
                )
                and (not copy_of or _starts_as_copy(move.func, old.body, copy_of))
            ):
                write, read = accesses(stmt, move.target)[-1], replace(wanted, buffer=buffer)
                if isinstance(prove_covered(write, read, len(move.target.loops)), Proved):
                    return buffer
        return None

    def _check(self, nest: Stmt, block: Block) -> None:
        move, flow = self.move, Dataflow([nest], self.move.flow.site)
        new, depth, instead = flow.info(block), flow.depth, "choose another loop"
        before, after = axis_probe(move.block, move.info.site), axis_probe(new.block, new.site)
        why = f'beside "{self.other.block.name}", {move.name} would skip {{}}'
        require(prove_covered(after, before, depth), move.block, why, instead)
        for probe in (before, after):
            why = f"each term of {move.name} must be added once, but {{}}"
            require(prove_once(probe, depth), move.block, why, instead)
        if not new.keeps_order_of(move.info, depth) or not new.starts_from_zero(depth):
            why = f"under {move.loop.var.name}, {move.name} may not begin with its first term"
            raise Refusal(move.block, Unknown(why), instead)
        why = f"the init of {move.name} may run again: {{}}"
        require(dataflow.prove_init_once(new, depth), move.block, why, instead)
        dataflow.require_init_runs(move.info, new, depth, instead)
        added = {each.uid for each in locate.top_blocks(seq([*self.first, *self.last]))}
        own = [a for a in flow.accesses if a.site.blocks and a.block.uid in added]
        changing = {*self.reused, self.followed if self.carrying else None}
        for write, read in dataflow.hazards((a for a in flow.accesses if a not in own), own):
            if read.buffer not in changing:
                why = f"under {move.loop.var.name}, {move.name} would run too early: {{}}"
                require(flow.before(write, read), move.block, why, "move other consumers in last")
        if self.followed:
            self._check_only_grows(flow, self.followed)

    def _check_only_grows(self, flow: Dataflow, running: Buffer) -> None:
        """The repair follows a value that nothing changes but the other reduction's terms."""
        other, name = self.other, running.name
        *_, update = writes = flow.writes(running)
        strangers: list[Access] = [x for x in writes if not locate.is_inside(x, other.block)]
        impure = other.block.init and dataflow.impurity(other, flow.depth)
        if impure or update in strangers or running in self.stages.written:
            why = f'{name} is not simply what "{other.block.name}" reduces'
            raise Refusal(other.block, why, f"give each value of {name} a buffer of its own")
        for write in strangers:
            why = f"{name} changes on the way: {{}}"
            require(flow.before(write, update), other.block, why, UNFUSED)

    def _final(self, value: Expr) -> Stmt:
        """Where the block stood, the one that finishes its sums and stores them."""
        move, update, block = self.move, self.update, self.move.block
        image = move.instances()
        tile = TileNest.of_image(move.flow.site, image, False)
        if not isinstance(value, Load):  # A sum of no terms has no factor, which may be infinite.
            value = make.select(_has_terms(move.info, image), value, 0)
        assert isinstance(block.init, Store)
        zeros: dict[Var, Expr] = {var: make.const(0) for var in self.reduce_axes}
        start = visit.substitute_expr(block.init.value, zeros)
        if start != update.identity:
            value = make.binary(update.op, make.cast(value.dtype, start), value)
        store = make.store(Load(update.store.buffer, update.store.indices), value)
        spatial = [axis for axis in block.axes if axis.var not in zeros]
        return _over(tile, block, _spatial(f"{block.name}_final", spatial, store))


def _stores_to(func: PrimFunc, buffer: Buffer) -> list[Store]:
    stmts = visit.walk(root_with(func, Written(buffer)))
    return [stmt for stmt in stmts if isinstance(stmt, Store) and stmt.buffer is buffer]


def _starts_as_copy(func: PrimFunc, update: Store, source: Buffer) -> bool:
    others = [store.value for store in _stores_to(func, update.buffer) if store is not update]
    return len(others) == 1 and isinstance(others[0], Load) and others[0].buffer is source


def _masks(func: PrimFunc, value: Expr, neutral: Expr) -> tuple[Expr, ...]:
    """Conditions without which `value` is `neutral`."""
    if isinstance(value, Select) and value.if_false == neutral:
        return (*make.conjuncts(value.condition), *_masks(func, value.if_true, neutral))
    if not isinstance(value, Load) or value.buffer in func.params:
        return ()
    stores = _stores_to(func, value.buffer)
    if len(stores) != 1 or not isinstance(stores[0].value, Select):
        return ()
    names = zip(stores[0].indices, value.indices, strict=True)
    known = {index: mine for index, mine in names if isinstance(index, Var)}
    fixed = {*known, *Site.of(func).loop_ranges.sizes}
    found = _masks(func, stores[0].value, neutral)
    kept = (mask for mask in found if not visit.loads(mask) and visit.variables(mask) <= fixed)
    return tuple(visit.substitute_expr(mask, known) for mask in kept)


def _has_terms(info: BlockInfo, image: Image) -> Expr:
    """In terms of the block's spatial axes. It begins with its first term, if it has any."""
    ranges = info.site.opened(info.block).loop_ranges
    first, steps, facts = {}, set(), []
    for offset, axis, span in zip(image.offsets, info.block.axes, image.box, strict=True):
        first[offset] = Sum.of(axis.var) - span.start
        if axis.kind is AxisKind.REDUCE:
            first[offset] = Sum()
            steps.add(offset)
            facts.append(span.extent - 1)
    facts += (substitute_sum(x, first, ranges) for x in image.guards if x.variables & steps)
    return make.all_of(fact_to_expr(fact, ranges) for fact in facts if not ranges.proves(fact))


def _spatial(name: str, axes: Sequence[Axis], body: Stmt) -> Block:
    return Block(name, tuple(replace(axis, kind=AxisKind.SPATIAL) for axis in axes), body)


def _places(block: Block, axes: Sequence[Axis]) -> list[int]:
    return [[own.var for own in block.axes].index(axis.var) for axis in axes]


def _over(tile: TileNest, source: Block, block: Block) -> Stmt:
    """`block` has some of the axes of `source`. It gets its own, and those loops of the tile."""
    names = {axis.var: Var(axis.var.name, axis.var.dtype) for axis in block.axes}
    own = replace(block, axes=tuple(replace(axis, var=names[axis.var]) for axis in block.axes))
    return visit.substitute(tile.projected(_places(source, block.axes)).around(own), names)
