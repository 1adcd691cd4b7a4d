"""`pad_axis`: an axis rounds up to whole tiles, in all the blocks that pass values along it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.gemm import factors_of, is_gemm_update, with_factor
from looptir.ir.analysis.reducers import as_update
from looptir.ir.analysis.region import whole
from looptir.ir.arith import floordiv, to_expr
from looptir.ir.expr import TRUE, Binary, Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, AxisKind, Block, For, Stmt, Store, seq, statements
from looptir.schedule.analysis import dataflow, locate
from looptir.schedule.analysis.bounds import checked_axes, require_bounds_kept
from looptir.schedule.analysis.locate import Located, Refusal
from looptir.schedule.analysis.nest_index import accesses_to, nests_with, with_buffer
from looptir.schedule.analysis.tiles import TileNest
from looptir.schedule.primitives.layout.pad_einsum import cropping, zero_filling

_RAGGED = "split with a ragged factor, which adds a T.where"
_DIVISIONS = ("//", "%", "truncdiv", "truncmod")


def pad_axis(
    func: PrimFunc, block: int, axis: int, multiple: int, among: Collection[int] | None
) -> PrimFunc:
    """Pad the block, and those of `among` that temporaries join to it along the axis."""
    found = locate.open_block(func, block)
    node = found.node
    if not -len(node.axes) <= axis < len(node.axes):
        raise Refusal(node, f'"{node.name}" has no axis {axis}', "give a position among its axes")
    site, old = Site.of(func), node.axes[axis].extent
    locate.check_allocatable(func, [old], node)
    extent = site.normalize(old)
    rounded = floordiv(extent + multiple - 1, multiple, site.loop_ranges) * multiple
    if rounded == extent:
        return func
    if (rounded.constant or 0) > old.dtype.highest:
        why = f"the axis would count to {rounded.const}, too far for {old.dtype}"
        raise Refusal(node, why, "give its extent as a T.int64")
    first = _Member(found, node.axes[axis])
    if why_not := first.objection():
        raise Refusal(node, f'"{node.name}" {why_not}', _RAGGED)
    members = _joined(func, first, among)
    return _Padding(func, members, old, to_expr(rounded, site.loop_ranges, old.dtype)).result()


@dataclass(frozen=True)
class _Member:
    found: Located[Block]
    axis: Axis

    @property
    def store(self) -> Store:
        assert isinstance(self.found.node.body, Store)
        return self.found.node.body

    @property
    def loop(self) -> For | None:
        own = self.found.path[len(locate.own_nest(self.found.path)) - 1 :]
        return next((x for x in own if isinstance(x, For) and x.var is self.axis.value), None)

    @property
    def dimension(self) -> int | None:
        """Of its output. None if it reduces along the axis."""
        indices = self.store.indices
        return indices.index(self.axis.var) if self.axis.var in indices else None

    def objection(self) -> str | None:
        found, axis, loop = self.found, self.axis, self.loop
        block, name = found.node, axis.var.name
        if not isinstance(store := block.body, Store) or block.allocs or block.annotations:
            return "is not one plain store"
        start = block.init or store
        if not isinstance(start, Store) or replace(start, value=store.value) != store:
            return "has an init that does not store to the same element"
        others = (other.value for other in block.axes if other is not axis)
        extents = (x.extent for x in found.loops)
        used = visit.variables(*others, *extents, block.predicate) | found.info.outer_variables
        if loop is None or loop.extent != axis.extent or loop.var in used:
            return f"has no whole loop of its own for {name}"
        if found.scope.node is not found.func.body:
            return "is inside another block"
        if self.dimension is None:
            is_folded = axis.kind is AxisKind.REDUCE and axis.var not in visit.variables(
                *store.indices
            )
            return (
                None
                if is_folded and as_update(store)
                else f"neither stores nor reduces along {name}"
            )
        if sum(axis.var in visit.variables(index) for index in store.indices) > 1:
            return f"stores with {name} in more than one index"
        if why_not := dataflow.impurity(found.info, 0):
            return f"does not define {store.buffer.name} afresh: {why_not}"
        return None

    def owns_output(self) -> bool:
        """Whether that is a temporary which can simply grow."""
        func, buffer, dimension = self.found.func, self.store.buffer, self.dimension
        return (
            dimension is not None
            and buffer not in func.params
            and buffer.shape[dimension] == self.axis.extent
            and buffer.strides is None
            and buffer.layout is None
            and not dataflow.other_writer(func, buffer, self.found.node)
        )


def _joined(func: PrimFunc, first: _Member, among: Collection[int] | None) -> list[_Member]:
    members = {first.found.node.uid: first}
    waiting = [first]
    while waiting:
        for other in _neighbours(func, waiting.pop(), among, members):
            members[other.found.node.uid] = other
            waiting.append(other)
    return list(members.values())


def _neighbours(
    func: PrimFunc, member: _Member, among: Collection[int] | None, known: Collection[int]
) -> Iterator[_Member]:
    store, var = member.store, member.axis.var
    accesses = [load for load in visit.loads(store.value) if load.buffer not in func.params]
    if member.owns_output():
        accesses.append(Load(store.buffer, store.indices))
    for access in dict.fromkeys(x for x in accesses if var in x.indices):
        dimension = access.indices.index(var)
        for nest in nests_with(func, access.buffer):
            for block in locate.top_blocks(nest):
                if block.uid in known or (among is not None and block.uid not in among):
                    continue
                if not isinstance(body := block.body, Store):
                    continue
                writes = body.buffer is access.buffer
                if writes == (access.buffer is store.buffer):
                    continue
                theirs = [body] if writes else visit.loads(body.value)
                indices = {x.indices[dimension] for x in theirs if x.buffer is access.buffer}
                for axis in block.axes:
                    if indices == {axis.var} and axis.extent == member.axis.extent:
                        other = _Member(locate.find_block(func, block.uid), axis)
                        # A last reader that could only be cropped again gains nothing.
                        gains = other.owns_output() or (not writes and block.init is not None)
                        if gains and not other.objection():
                            yield other


@dataclass
class _Padding:
    func: PrimFunc
    members: list[_Member]
    old: Expr
    new: Expr
    grown: dict[Buffer, int] = field(default_factory=dict)  # with the dimension
    copies: dict[tuple[Buffer, int], Buffer] = field(default_factory=dict)  # filled with zeros
    buffers: list[Buffer] = field(default_factory=list)

    def result(self) -> PrimFunc:
        func = self.func
        for member in filter(_Member.owns_output, self.members):
            assert member.dimension is not None
            self.grown[member.store.buffer] = member.dimension
        order = [b.uid for nest in statements(func.body.body) for b in locate.top_blocks(nest)]
        for member in sorted(self.members, key=lambda each: order.index(each.found.node.uid)):
            func = self._with_padded(func, member)
        func = locate.with_root(func, func.body, self.buffers)
        for buffer, dimension in self.grown.items():
            larger = self._larger(buffer, dimension, buffer.name)
            for old in accesses_to(self.func, [buffer]):
                moved = replace(old, buffer=larger)
                require_bounds_kept(self.func, old, [moved], "clamp the index, or recompute it")
            func = with_buffer(func, buffer, larger)
        return func

    def _larger(self, buffer: Buffer, dimension: int, name: str) -> Buffer:
        shape = (*buffer.shape[:dimension], self.new, *buffer.shape[dimension + 1 :])
        if name == buffer.name:
            return replace(buffer, shape=shape)
        while nests_with(self.func, name) or any(name == other.name for other in self.buffers):
            name += "_"
        self.buffers.append(Buffer(name, shape, buffer.dtype, buffer.scope))
        return self.buffers[-1]

    def _with_padded(self, func: PrimFunc, member: _Member) -> PrimFunc:
        found, site = locate.find_block(func, member.found.node.uid), Site.of(func)
        block, store, var = found.node, member.store, member.axis.var
        top = found.path[2 if len(statements(func.body.body)) > 1 else 1]
        fills: list[Stmt] = []
        body = self._padded_store(member, top, fills)
        init = block.init
        if isinstance(init, Store) and member.dimension is not None:
            init = replace(init, value=self._guarded(init.value, var, store.buffer))
        axes = tuple(replace(x, extent=self.new) if x.var is var else x for x in block.axes)
        padded: Stmt = replace(block, axes=axes, body=body, init=init, read_order=())
        crops = []
        if member.dimension is not None and store.buffer not in self.grown:
            self._require_croppable(member, top)
            larger = self._larger(store.buffer, member.dimension, f"{store.buffer.name}_pad")
            padded = visit.redirect(padded, store.buffer, larger)
            crops.append(cropping(block, store, larger, site))

        def longer(stmt: Stmt) -> Stmt:
            is_its_loop = isinstance(stmt, For) and stmt.var is member.axis.value
            return replace(stmt, extent=self.new) if isinstance(stmt, For) and is_its_loop else stmt

        depth = locate.position_of(found.path, top)
        nest = visit.rewrite(visit.replace_at(found.path[depth:], padded), longer)
        root = visit.replace_at(found.path[: depth + 1], seq([*fills, nest, *crops]))
        return locate.with_root(func, root)

    def _require_croppable(self, member: _Member, top: Stmt) -> None:
        block, store = member.found.node, member.store
        spatial = {axis.var for axis in block.axes if axis.kind is AxisKind.SPATIAL}
        chosen = [index for index in store.indices if not isinstance(index, Const)]
        whole_loops = {x.var: x.extent for x in member.found.loops}
        if (
            len(locate.top_blocks(top)) > 1
            or block.predicate != TRUE
            or whole_loops != {axis.value: axis.extent for axis in block.axes}
            or not all(
                isinstance(stmt, For | Block) for stmt in visit.walk(top) if visit.children(stmt)
            )
            or len(chosen) != len(spatial)
            or set(chosen) != spatial
            or any(checked_axes(self.func, a) for a in member.found.info.accesses if a.is_write)
        ):
            why = f'{store.buffer.name} cannot grow, and "{block.name}" fills no plain box of it'
            raise Refusal(block, why, "give the block a buffer of its own with cache_write")

    def _padded_store(self, member: _Member, top: Stmt, fills: list[Stmt]) -> Store:
        store, var = member.store, member.axis.var
        reduces, inside = member.dimension is None, make.less(var, self.old)
        factors = factors_of(member.found.node) if is_gemm_update(store) else None
        if factors and (not reduces or all(var in visit.variables(x) for x in factors)):
            for position, factor in enumerate(factors):
                if copy := self._zero_filled(member, factor, top, fills):
                    store = with_factor(store, position, copy)
                elif reduces:
                    store = with_factor(store, position, make.or_zero(inside, factor))
                elif (guarded := self._guarded(factor, var, store.buffer)) is not factor:
                    store = with_factor(store, position, guarded)
            return store
        if not reduces:
            return replace(store, value=self._guarded(store.value, var, store.buffer))
        update = as_update(store)
        assert update is not None
        term = make.select(inside, update.operand, update.identity)
        return replace(store, value=make.binary(update.op, Load(store.buffer, store.indices), term))

    def _zero_filled(
        self, member: _Member, factor: Expr, top: Stmt, fills: list[Stmt]
    ) -> Load | None:
        """A GEMM's operand from outside, in a copy. Every element of that is read, or is zero."""
        var = member.axis.var
        if not isinstance(factor, Load) or var not in factor.indices or factor.buffer in self.grown:
            return None
        source, dimension = factor.buffer, factor.indices.index(var)
        uses = sum(var in visit.variables(index) for index in factor.indices)
        if uses > 1 or visit.loads(*factor.indices) or source in visit.buffers_written(top):
            return None
        key = source, dimension
        if key not in self.copies or dataflow.other_writer(self.func, source):
            reads = (a for a in member.found.info.accesses if a.buffer is source)
            is_checked = any(dimension in checked_axes(self.func, read) for read in reads)
            copy, site = self._larger(source, dimension, f"{source.name}_pad"), Site.of(self.func)
            sizes = [
                (self.old, self.new) if n == dimension else None for n in range(len(source.shape))
            ]
            fill = zero_filling(source, sizes, copy, site, is_clipped=not is_checked)
            fills.append(TileNest.of_box(site, whole(copy, site.loop_ranges), True).around(fill))
            self.copies[key] = copy
        return Load(self.copies[key], factor.indices)

    def _guarded(self, expr: Expr, var: Var, output: Buffer) -> Expr:
        """With zero for what has no value in the padding: a load from outside, or a division."""
        if var not in visit.variables(expr):
            return expr
        if isinstance(expr, Load):
            places = [n for n, index in enumerate(expr.indices) if var in visit.variables(index)]
            has_grown = places == [self.grown.get(expr.buffer)] and expr.indices[places[0]] is var
            is_there = has_grown or expr.buffer is output
            return expr if is_there else make.or_zero(make.less(var, self.old), expr)
        divides = isinstance(expr, Binary) and expr.op in _DIVISIONS
        if divides and expr.dtype.is_integer and var in visit.variables(visit.operands(expr)[1]):
            return make.or_zero(make.less(var, self.old), expr)
        parts = [self._guarded(part, var, output) for part in visit.operands(expr)]
        return visit.with_operands(expr, parts)
