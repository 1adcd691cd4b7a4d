"""Reducing a fragment along an axis: each thread joins its own elements, and then lanes shuffle."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from looptir.intrin.ptx.sync import SHUFFLE_XOR
from looptir.ir import make, visit
from looptir.ir.addressing import RegisterMap
from looptir.ir.analysis.access import Access, Site, accesses, sites
from looptir.ir.analysis.reducers import added_to, as_update, identity, is_float_sum, zero_atoms
from looptir.ir.arith import Agreement, Sum, floordiv, floormod, to_expr
from looptir.ir.expr import Address, Binary, BinaryOp, Buffer, Call, Const, Expr, Load, Var
from looptir.ir.layout import Fragment, Mode
from looptir.ir.stmt import (
    NOTHING,
    Declare,
    Distributed,
    For,
    Invoke,
    Let,
    Stmt,
    Store,
    seq,
)
from looptir.lowering.fast_math import without_scale
from looptir.lowering.instructions.distribute import anchor_of, is_first_replica, peel, replica_bits
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.memory.fragment_layouts import projected
from looptir.lowering.threads import WARP
from looptir.lowering.walks import (
    buffers_in,
    for_each,
    is_in_memory,
    reducer_of,
    replace_outermost,
    when,
)

_MOST_GROUPS = 32  # Each takes a register for each of a thread's rows.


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
                return each.into_shares()
            return each.through_partials(storage) if each else stmt
        if own := [each for each in found if spans[each] is stmt]:
            assert isinstance(stmt, For)
            inner = visit.map_children(stmt, lambda child: replace_outermost(child, site, changed))
            sums = (buffer for each in own for buffer in each.in_shares(stmt))
            lasting = [buffer for buffer in sums if stmt.var not in storage[buffer].fresh_in]
            starts = (_kept_by_first(buffer, kernel.threads.lane.var) for buffer in lasting)
            return seq([*starts, inner, *(_joined(x, "+", replica_bits(x)) for x in lasting)])
        return None

    return replace(
        kernel, body=replace_outermost(kernel.body, kernel.site, changed), storage=storage
    )


def _reduction(kernel: KernelIR, nest: Distributed, site: Site) -> _Reduction | None:
    """None unless a result has terms in other threads than its own."""
    stores = [node for node in visit.walk(nest) if isinstance(node, Store)]
    if not stores or not (op := reducer_of(stores[-1])):
        return None
    found, loops = accesses(nest, site), [loop.var for loop in peel(nest)[0]]
    if not (held := [access for access in found if access.buffer.is_fragment]):
        return None
    anchor, write = anchor_of(held, loops), found[-1]
    along = set(loops).difference(*(index.variables for index in write.indices))
    to_replicas = replica_bits(write.buffer) & ~replica_bits(anchor.buffer)
    if not along and not to_replicas:
        return None
    reduction = _Reduction(kernel, nest, site, found, stores[-1], op, anchor, along)
    thread = RegisterMap(anchor.buffer, anchor.site.loop_ranges).thread(anchor.indices)
    return reduction if to_replicas or not along.isdisjoint(thread.variables) else None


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
        self.names: dict[Var, Expr] = {}  # The init and the merge leave the nest's bindings behind.
        for let in (node for node in visit.walk(self.nest) if isinstance(node, Let)):
            self.names[let.var] = visit.substitute_expr(let.value, self.names)
        self.init = self._init()  # Even one thread takes its terms in an order of its own.
        self.kept = [
            n for n, x in enumerate(self.anchor.indices) if self.along.isdisjoint(x.variables)
        ]

    @cached_property
    def layout(self) -> Fragment:
        """Of a result for each row or column."""
        source, rows = self.anchor.buffer.layout, [self.anchor.indices[n] for n in self.kept]
        assert isinstance(source, Fragment)
        if (layout := projected(source, self.anchor.indices, rows)) is None:
            raise self._refusal("whose other axes move together")
        return layout

    @property
    def bits(self) -> int:
        """Those of a thread's number in which the holders of one result's terms differ."""
        return self.layout.replica_bits & ~replica_bits(self.anchor.buffer)

    def _refusal(self, how: str) -> Exception:
        name = self.anchor.buffer.name
        instead = f'go through shared memory: cache_read {name} to "shared"'
        return self.kernel.error(self.nest, f"this reduces {name}, {how}", instead)

    def _groups(self) -> list[For]:
        """The loops that choose between several results of one row, as its groups of columns do."""
        write, loops = self.found[-1], [x for x in peel(self.nest)[0] if x.var not in self.along]
        chosen = {var for index in write.indices for var in index.variables}
        inner = chosen.intersection(write.site.loop_vars[len(self.site.loops) :])
        ranges, rows = (write.site.loop_ranges,) * 2, [self.anchor.indices[n] for n in self.kept]
        result, row = (Agreement(x, x, ranges, self.site.loop_vars) for x in (write.indices, rows))
        if len(inner) > len(loops) or not all(map(result.forces, inner)):
            raise self._refusal("and several of its rows or columns go into one result")
        groups = [loop for loop in loops if not row.forces(loop.var)]
        if math.prod(make.constant_of(loop.extent) or math.inf for loop in groups) > _MOST_GROUPS:
            raise self._refusal(f"into more than {_MOST_GROUPS} results for each row or column")
        return groups

    def linear_loop(self) -> For | None:
        """The outermost loop until whose end each replica can hold a share of the sum."""
        inner = reversed(self.site.loops[len(self.kernel.site.loops) :])
        loops = itertools.takewhile(self.in_shares, inner)
        spans = (
            [x for x in loops if x.extent != 1] if self.nest.fast_math and self.op == "+" else []
        )
        return spans[-1] if spans else None

    def in_shares(self, loop: For) -> list[Buffer]:
        """The sum and what the loop computes from it, if it only scales and adds them."""
        stores = [node for node in visit.walk(loop) if isinstance(node, Store)]
        sums = [self.store.buffer]
        for buffer in sums:
            readers = (x.buffer for x in stores if buffer in visit.buffers_read(x))
            sums += (reader for reader in dict.fromkeys(readers) if reader not in sums)

        def is_linear(node: Stmt) -> bool:
            if node is self.store:
                return set(visit.buffers_read(node)).isdisjoint(sums[1:])
            if isinstance(node, Store) and node.buffer in sums:
                return _is_linear(node.value, sums)
            if isinstance(node, Distributed) and node is not self.nest:
                used = [buffer for buffer in buffers_in(node) if buffer.is_fragment]
                if any(self.bits & ~replica_bits(buffer) for buffer in used):
                    return set(used).isdisjoint(sums)  # Not every replica would run it.
            return set(buffers_in(visit.map_children(node, _empty))).isdisjoint(sums)

        are_alike = all(replica_bits(x) == self.bits < WARP and _fills_its_tiles(x) for x in sums)
        return sums if are_alike and all(map(is_linear, visit.walk(loop))) else []

    def into_shares(self) -> Stmt:
        return seq([self.init, self._with_update(self.store)])

    def _with_update(self, update: Store) -> Distributed:
        def changed(node: Stmt) -> Stmt:
            if node is self.store:
                return update
            return visit.map_children(node, changed) if is_around(node) else NOTHING

        def is_around(node: Stmt) -> bool:
            return any(inner is self.store for inner in visit.walk(node))

        return replace(self.nest, body=changed(self.nest.body), partial=True)

    def through_partials(self, storage: dict[Buffer, Storage]) -> Stmt:
        store, dtype = self.store, self.store.buffer.dtype
        element = self._partial_result()
        partial = element.buffer
        storage[partial] = Storage(self.site.loop_vars)
        warp = Var("warp")  # Each has a result of its own, and they take turns to merge them.
        turns, merged = partial.shape[0], Load(partial, (warp, *element.indices[1:]))
        merged = Load(partial, element.indices) if turns == 1 else merged
        start, total = identity(self.op, dtype), make.cast(dtype, merged)
        if is_float_sum(store):
            value, start = added_to(store, element), Const(-0.0, dtype)
        else:
            update = as_update(store)
            assert update is not None
            term = update.operand
            if self.op in ("max", "min") and (scaled := without_scale(term)):
                term, total = scaled[0], make.mul(merged, scaled[1])  # Rounding keeps the order.
            value = make.binary(self.op, element, term)
        assert value is not None
        step = Store(partial, element.indices, make.cast(dtype, value))
        old = Load(store.buffer, store.indices)
        merge = replace(store, value=make.cast(dtype, make.binary(self.op, old, total)))
        merges = self._for_results(merge, self._result_guards())
        return seq(
            [
                self.init,
                for_each(partial, lambda x: Store(partial, x.indices, start)),
                self._with_update(step),
                _joined(partial, self.op, self.bits % WARP),
                merges if turns == 1 else For(warp, turns, merges),
            ]
        )

    def _partial_result(self) -> Load:
        """A term's element of a new fragment, whose axes are the warp, the groups and the row."""
        anchor, target, groups = self.anchor, self.store.buffer, self._groups()
        shape = [loop.extent for loop in groups]
        for place, axis in enumerate(self.kept):
            tile = self.layout.tile_extent(place - len(self.kept))
            shape.append(make.mul(make.ceildiv(anchor.buffer.shape[axis], tile), tile))
        indices = (*(loop.var for loop in groups), *(anchor.written_indices[n] for n in self.kept))
        layout, warps, warp, ranges = self.layout, 1, Sum(), anchor.site.loop_ranges
        if self.bits >= WARP:
            if not is_in_memory(target):
                why = f"several warps hold terms of one element of the fragment {target.name}"
                raise self.kernel.error(self.nest, why, 'set_scope to "shared"')
            thread = RegisterMap(anchor.buffer, ranges).thread(anchor.indices)
            digits: list[Mode] = []
            for mode in layout.threads:
                steps = range(mode.extent.bit_length() - 1)
                digits += (Mode(2, mode.axis, mode.stride << step) for step in steps)
            for bit in (bit for bit in range(len(digits)) if self.bits & -WARP & 1 << bit):
                digits[bit] = Mode(2, -1 - len(shape), warps)
                warp += floormod(floordiv(thread, 1 << bit, ranges), 2, ranges) * warps
                warps *= 2
            layout = replace(layout, threads=tuple(digits))
        name = f"{target.name}_partial"
        partial = Buffer(name, (Const(warps), *shape), target.dtype, "fragment", layout=layout)
        return Load(partial, (to_expr(warp, ranges), *indices))

    def _result_guards(self) -> list[Expr]:
        """Joining the identity changes nothing, so an element with no term only has to exist."""
        write = self.found[-1]
        inner = write.site.loop_vars[len(self.site.loops) :]
        terms = set(inner).difference(*(index.variables for index in write.indices))
        conditions = write.site.conditions[len(self.site.conditions) :]
        conditions = tuple(visit.substitute_expr(x, self.names) for x in conditions)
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
        body = visit.substitute(when(make.all_of(guards), stmt), self.names)
        for loop in reversed(loops):
            var = Var(loop.var.name, loop.var.dtype)
            body = For(var, loop.extent, visit.substitute(body, {loop.var: var}))
        return replace(self.nest, body=body, depth=len(loops))


def _is_linear(value: Expr, sums: Sequence[Buffer]) -> bool:
    """Whether the value of a sum of shares is the sum of their values."""
    match value:
        case Load(buffer, indices):
            return buffer in sums and not visit.loads(*indices)
        case Binary("+" | "-", a, b):
            return _is_linear(a, sums) and _is_linear(b, sums)
        case Binary("*", a, b):
            own = [x for x in (a, b) if any(load.buffer in sums for load in visit.loads(x))]
            return len(own) == 1 and _is_linear(own[0], sums)
        case Call("fma", (a, b, c)):
            return _is_linear(Binary("*", a, b), sums) and _is_linear(c, sums)
    return isinstance(value, Const) and value.value == 0


def _fills_its_tiles(buffer: Buffer) -> bool:
    """Every lane must take part in a shuffle."""
    layout, rank = buffer.layout, len(buffer.shape)
    return isinstance(layout, Fragment) and all(
        isinstance(size, Const) and int(size) % layout.tile_extent(n - rank) == 0
        for n, size in enumerate(buffer.shape)
    )


def _kept_by_first(buffer: Buffer, lane: Var) -> Stmt:
    """The shares must add up to the value, so all replicas but the first start from zero."""
    is_first, zero = is_first_replica(buffer, lane), make.cast(buffer.dtype, -0.0)
    nest = for_each(buffer, lambda x: Store(buffer, x.indices, make.select(is_first, x, zero)))
    return replace(nest, partial=True)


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
