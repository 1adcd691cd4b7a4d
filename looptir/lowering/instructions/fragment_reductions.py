"""Reducing a fragment along an axis: each thread joins its own elements, and then lanes shuffle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.intrin.ptx.sync import SHUFFLE_XOR
from looptir.ir import make, visit
from looptir.ir.addressing import RegisterMap
from looptir.ir.analysis.access import Access, Site, accesses, sites
from looptir.ir.analysis.reducers import added_to, as_update, identity, is_float_sum, zero_atoms
from looptir.ir.expr import Address, Binary, BinaryOp, Buffer, Const, Expr, Load, Var
from looptir.ir.layout import Fragment
from looptir.ir.stmt import (
    NOTHING,
    Declare,
    Distributed,
    For,
    Invoke,
    Stmt,
    Store,
    seq,
)
from looptir.lowering.fast_math import without_scale
from looptir.lowering.instructions.distribute import anchor_of, peel
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.memory.fragment_layouts import projected
from looptir.lowering.threads import WARP
from looptir.lowering.walks import buffers_in, for_each, reducer_of, replace_outermost, when


def reduce_fragments(kernel: KernelIR) -> KernelIR:
    found = [
        reduction
        for node, site in sites(kernel.body, kernel.site)
        if isinstance(node, Distributed) and (reduction := _reduction(kernel, node, site))
    ]
    if not found:
        return kernel
    storage = dict(kernel.storage)
    spans = {each: each.linear_loop() for each in found}

    def changed(stmt: Stmt, site: Site) -> Stmt | None:
        if isinstance(stmt, Distributed):
            each = next((each for each in found if each.nest is stmt), None)
            if each and spans[each]:
                return replace(stmt, partial=True)
            return each.through_partials(storage) if each else stmt
        if own := [each for each in found if spans[each] is stmt]:
            inner = visit.map_children(stmt, lambda child: replace_outermost(child, site, changed))
            joins = (_joined(each.store.buffer, "+", each.bits) for each in own)
            return seq([*(each.kept_by_first() for each in own), inner, *joins])
        return None

    return replace(
        kernel, body=replace_outermost(kernel.body, kernel.site, changed), storage=storage
    )


def _reduction(kernel: KernelIR, nest: Distributed, site: Site) -> _Reduction | None:
    """None unless the nest brings together elements of different threads."""
    stores = [node for node in visit.walk(nest) if isinstance(node, Store)]
    if not stores or not (op := reducer_of(stores[-1])):
        return None
    found, loops = accesses(nest, site), [loop.var for loop in peel(nest)[0]]
    if not (held := [access for access in found if access.buffer.is_fragment]):
        return None
    anchor, write = anchor_of(held, loops), found[-1]
    along = set(loops).difference(*(index.variables for index in write.indices))
    thread = RegisterMap(anchor.buffer, anchor.site.loop_ranges).thread(anchor.indices)
    if along.isdisjoint(thread.variables):
        return None
    return _Reduction(kernel, nest, site, found, stores[-1], op, anchor, along)


@dataclass(eq=False)
class _Reduction:
    kernel: KernelIR
    nest: Distributed
    site: Site
    found: Sequence[Access]
    store: Store
    op: BinaryOp
    anchor: Access
    along: set[Var]  # the loops that it reduces over

    def __post_init__(self) -> None:
        indices, source = self.anchor.indices, self.anchor.buffer.layout
        assert isinstance(source, Fragment)
        self.kept = [n for n, index in enumerate(indices) if index.variables.isdisjoint(self.along)]
        layout = projected(source, indices, [indices[n] for n in self.kept])
        spatial = {loop.var for loop in peel(self.nest)[0]} - self.along
        if layout is None or not spatial <= {v for n in self.kept for v in indices[n].variables}:
            raise self._refusal("along a part of an axis")
        self.layout, self.bits = layout, layout.replica_bits & ~source.replica_bits
        if self.bits >= WARP:
            raise self._refusal("along an axis that several warps share")

    def _refusal(self, how: str) -> Exception:
        name = self.anchor.buffer.name
        instead = f'go through shared memory: cache_read {name} to "shared"'
        return self.kernel.error(self.nest, f"this reduces {name} {how}", instead)

    def linear_loop(self) -> For | None:
        """The outermost loop in which the sum is only added to and scaled.

        Its replicas can each hold a share until that ends.
        """
        buffer, layout = self.store.buffer, self.store.buffer.layout
        if not self.nest.fast_math or self.op != "+" or not isinstance(layout, Fragment):
            return None
        tiles = (layout.tile_extent(n - len(buffer.shape)) for n in range(len(buffer.shape)))
        is_whole = all(size == Const(tile) for size, tile in zip(buffer.shape, tiles, strict=True))
        if layout.replica_bits != self.bits or not is_whole or self._init() != NOTHING:
            return None

        def is_linear(node: Stmt) -> bool:
            match node:
                case Store(target, indices, Binary("*", a, b)) if target is buffer:
                    uses = [x for x in visit.loads(a, b) if x.buffer is buffer]
                    return uses == [Load(buffer, indices)] and uses[0] in (a, b)
            return node is self.store or buffer not in buffers_in(visit.map_children(node, _empty))

        span = None
        for loop in reversed(self.site.loops[len(self.kernel.site.loops) :]):
            if not all(map(is_linear, visit.walk(loop))):
                break
            span = loop if loop.extent != 1 else span
        return span

    def kept_by_first(self) -> Stmt:
        """The shares must add up to the value, so all replicas but the first start from zero."""
        buffer, lane = self.store.buffer, self.kernel.threads.lane.var
        is_first = make.equal(make.binary("&", lane, self.bits), 0)
        zero = make.cast(buffer.dtype, -0.0)
        nest = for_each(buffer, lambda x: Store(buffer, x.indices, make.select(is_first, x, zero)))
        return replace(nest, partial=True)

    def through_partials(self, storage: dict[Buffer, Storage]) -> Stmt:
        store, dtype = self.store, self.store.buffer.dtype
        shape = []
        for place, axis in enumerate(self.kept):
            tile = self.layout.tile_extent(place - len(self.kept))
            shape.append(make.mul(make.ceildiv(self.anchor.buffer.shape[axis], tile), tile))
        name = f"{store.buffer.name}_partial"
        partial = Buffer(name, tuple(shape), dtype, "fragment", layout=self.layout)
        storage[partial] = Storage(self.site.loop_vars)
        element = Load(partial, tuple(self.anchor.written_indices[n] for n in self.kept))
        start, total = identity(self.op, dtype), make.cast(dtype, element)
        if is_float_sum(store):
            value, start = added_to(store, element), Const(-0.0, dtype)
        else:
            update = as_update(store)
            assert update is not None
            term = update.operand
            if self.op in ("max", "min") and (scaled := without_scale(term)):
                term, total = scaled[0], make.mul(element, scaled[1])  # Rounding keeps the order.
            value = make.binary(self.op, element, term)
        assert value is not None
        step = Store(partial, element.indices, make.cast(dtype, value))
        old = Load(store.buffer, store.indices)
        merge = replace(store, value=make.cast(dtype, make.binary(self.op, old, total)))

        def stepped(node: Stmt) -> Stmt:
            return step if node is store else NOTHING if isinstance(node, Store) else node

        return seq(
            [
                self._init(),
                for_each(partial, lambda x: Store(partial, x.indices, start)),
                replace(self.nest, body=visit.rewrite(self.nest.body, stepped), partial=True),
                _joined(partial, self.op, self.bits),
                self._for_results(merge, self._result_guards()),
            ]
        )

    def _result_guards(self) -> list[Expr]:
        """Joining the identity changes nothing, so an element with no term only has to exist."""
        write = self.found[-1]
        inner = write.site.loop_vars[len(self.site.loops) :]
        terms = set(inner).difference(*(index.variables for index in write.indices))
        conditions = write.site.conditions[len(self.site.conditions) :]
        guards = [x for x in conditions if visit.variables(x).isdisjoint(terms)]
        for index, size in zip(write.exprs, write.buffer.shape, strict=True):
            if len(guards) < len(conditions):
                guards += (make.less(-1, index), make.less(index, size))
        return guards

    def _init(self) -> Stmt:
        """A nest of its own for the block's init, which all replicas must run."""
        inits = [x for x in self.found if x.is_write and x.stmt is not self.store]
        if not inits:
            return NOTHING
        init, *others = inits
        inner = set(init.site.loop_vars[len(self.site.loops) :])
        terms = inner.difference(*(index.variables for index in init.indices))
        if others or init.indices != self.found[-1].indices or not terms <= zero_atoms(init.site):
            why = (
                "a nest that reduces a fragment may hold one update, and an init at its first term"
            )
            raise self.kernel.error(self.nest, why, "call decompose_reduction")
        zeros: dict[Var, Expr] = {var: Const(0, var.dtype) for var in terms}
        conditions = init.site.conditions[len(self.site.conditions) :]
        return visit.substitute(self._for_results(init.stmt, conditions), zeros)

    def _for_results(self, stmt: Stmt, guards: Sequence[Expr]) -> Distributed:
        loops = [loop for loop in peel(self.nest)[0] if loop.var not in self.along]
        body = when(make.all_of(guards), stmt)
        for loop in reversed(loops):
            var = Var(loop.var.name, loop.var.dtype)
            body = For(var, loop.extent, visit.substitute(body, {loop.var: var}))
        return replace(self.nest, body=body, depth=len(loops))


def _empty(_: Stmt) -> Stmt:
    return NOTHING


def _joined(buffer: Buffer, op: BinaryOp, bits: int) -> Stmt:
    """Each replica gets the result of all. They join in the same tree, so they agree exactly."""
    other = Load(Buffer("other", (Const(1),), buffer.dtype, "local"), (Const(0),))

    def butterfly(own: Load) -> Stmt:
        places = tuple(Address(x.buffer, x.indices) for x in (other, own))
        join = Store(buffer, own.indices, make.cast(own.dtype, make.binary(op, own, other)))
        masks = (Const(1 << bit) for bit in range(bits.bit_length()) if bits >> bit & 1)
        steps = (seq([Invoke(SHUFFLE_XOR, (*places, mask)), join]) for mask in masks)
        return Declare(other.buffer, seq(steps))

    return replace(for_each(buffer, butterfly), partial=True)
