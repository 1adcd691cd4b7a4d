"""Long float sums, added in levels so that their error grows with the logarithm of their length.

A run of terms goes into the lowest level's accumulator, which is then carried into the next, as in
PyTorch's cascade sum. A counter decides when, so the loops keep their shape and their real lengths.
Where one loop both chooses the element and adds to it, as in `C[k // n] += A[k]`, the terms are
added in float64 instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer, sites
from looptir.ir.analysis.dependence import prove_disjoint
from looptir.ir.analysis.reducers import accumulator_dtype, added_to, is_float_sum
from looptir.ir.analysis.verdict import Proved
from looptir.ir.arith import atom_variables, to_expr
from looptir.ir.dtype import FLOAT64, INT32, INT64
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    Block,
    For,
    If,
    Let,
    LoopKind,
    Pipeline,
    PipelinePart,
    Seq,
    Stmt,
    Store,
    annotation,
    seq,
)
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.walks import is_in_memory, when

LEVELS = "sum_in_levels"  # on a block: how many terms a level takes before it is carried
# The terms of one thread that a symbolic length gets levels for. The top level takes any more.
_LONGEST_ON_CPU = 1 << 30
_LONGEST_ON_GPU = 1 << 24
_MOST_UNROLLED = 256
_WIDEST_WINDOW = 1 << 16  # of a dimension of symbolic size; a wider one might far exceed it
_LARGEST_NAMED_SUM = 200  # nodes; a name that is used twice doubles those of its value


def sum_in_levels(kernel: KernelIR) -> KernelIR:
    runs = _runs(kernel.func)
    if not runs:
        return kernel
    spelled = replace(kernel, body=without_named_sums(kernel.body))
    if not (sums := list(_sums(spelled, runs))):
        return kernel
    storage = {buffer: each.storage for each in sums for buffer in each.buffers}
    upper = (level for each in sums if isinstance(each, _Sum) for level in each.levels[1:])
    storage |= {level: replace(storage[level], is_cold=True) for level in upper}

    def rewritten(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return seq([*(x for each in sums for x in each.beside(stmt)), *kept(stmt)])
        new = visit.map_children(stmt, rewritten)
        if not isinstance(new, For):
            return new
        carries = [each.carry() for each in sums if isinstance(each, _Sum) and each.counted is stmt]
        own = [each for each in sums if each.loops[0] is stmt]
        new = replace(new, body=seq([new.body, *carries]))
        return seq([*(each.start() for each in own), new, *(each.finish() for each in own)])

    def kept(store: Store) -> list[Store]:
        return [] if any(store is each.store for each in sums) else [store]

    return replace(kernel, body=rewritten(spelled.body), storage={**kernel.storage, **storage})


def without_named_sums(stmt: Stmt) -> Stmt:
    """`s = C[i] + x; C[i] = s` as the one store that it means, and so for a name of its index."""
    if isinstance(stmt, Let) and len(list(visit.walk_expr(stmt.value))) <= _LARGEST_NAMED_SUM:
        sources = {load.buffer for load in visit.loads(stmt.value)}
        stores = [node for node in visit.walk(stmt.body) if isinstance(node, Store)]
        if stmt.var.dtype.is_float:
            is_part = any(x.buffer in sources for x in stores) and _is_fresh(stmt, stmt.body)
        else:
            is_part = not sources and any(stmt.var in visit.variables(*x.indices) for x in stores)
        if is_part:
            return without_named_sums(visit.substitute(stmt.body, {stmt.var: stmt.value}))
    return visit.map_children(stmt, without_named_sums)


def _is_fresh(let: Let, stmt: Stmt) -> bool:
    """Whether every use of the name in `stmt` comes before any store to what its value reads."""

    def overwrites(part: Stmt) -> bool:
        stores = (node for node in visit.walk(part) if isinstance(node, Store))
        pairs = ((store, load) for store in stores for load in visit.loads(let.value))
        return any(a.buffer is b.buffer and not _differ(a.indices, b.indices) for a, b in pairs)

    if isinstance(stmt, Seq):
        users = [n for n, part in enumerate(stmt.stmts) if let.var in visit.variables_in(part)]
        earlier = stmt.stmts[: max(users, default=0)]
        return not any(map(overwrites, earlier)) and all(
            _is_fresh(let, stmt.stmts[n]) for n in users
        )
    if isinstance(stmt, Store | If | Let):  # Their own expressions come first.
        return all(_is_fresh(let, child) for child in visit.children(stmt))
    return not overwrites(stmt)


def _differ(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    pairs = zip(map(make.constant_of, a), map(make.constant_of, b), strict=True)
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


@functools.lru_cache(1)  # Each of the function's kernels asks.
def _runs(func: PrimFunc) -> Mapping[Var, int]:
    """For each loop around an annotated block, or inside one."""
    runs: dict[Var, int] = {}
    if not any(isinstance(x, Block) and x.annotations for x in visit.walk(func.body)):
        return runs
    for block, site in sites(func.body, Site.of(func)):
        if isinstance(block, Block) and isinstance(run := annotation(block, LEVELS), int):
            inside = (loop for loop in visit.walk(block) if isinstance(loop, For))
            runs |= {loop.var: run for loop in (*site.loops, *inside)}
    return runs


@functools.lru_cache(1)
def _scattering_loops(func: PrimFunc) -> set[Var]:
    """Those around a store whose block computes its index from its axes. Tiling does not."""
    return {
        loop.var
        for store, site in sites(without_named_sums(func.body), Site.of(func))
        if isinstance(store, Store) and has_computed_index(store)
        for loop in site.loops
    }


def has_computed_index(store: Store) -> bool:
    """By arithmetic, and not from data."""
    is_bare = all(isinstance(index, Var | Const) for index in store.indices)
    return not is_bare and not visit.loads(*store.indices)


def _sums(kernel: KernelIR, runs: Mapping[Var, int]) -> Iterator[_Sum | _ScatteredSum]:
    for found in by_buffer(accesses(kernel.body, kernel.site)).values():
        for update in (a for a in found if a.is_write and is_float_sum(a.stmt)):
            if scattered := _scattered(kernel, update, found, runs):
                yield scattered
                continue
            choosing = visit.variables(*update.written_indices)
            loops = update.site.loops[len(kernel.site.loops) :]
            reducing = [loop for loop in loops if loop.var not in choosing]
            if not reducing or reducing[-1].var not in runs or update.buffer.is_fragment:
                continue
            for loop in reducing:  # The outermost that can hold the sum back until it ends.
                inside = [access for access in found if loop.var in access.site.loop_vars]
                if _can_wait(kernel, update, inside, loop, in_levels=True):
                    each = _Sum(kernel, update, inside, loop, runs[reducing[-1].var])
                    if each.periods or each.dtype != update.buffer.dtype:
                        yield each
                    break


def _scattered(
    kernel: KernelIR, update: Access, found: Sequence[Access], runs: Mapping[Var, int]
) -> _ScatteredSum | None:
    """If loops that choose the element come back to it, and give it many terms."""
    loops = update.site.loops[len(kernel.site.loops) :]
    choosing = visit.variables(*update.written_indices).intersection(runs)
    choosing &= _scattering_loops(kernel.func) if choosing else set()
    if not choosing or update.buffer.dtype == FLOAT64 or visit.loads(*update.written_indices):
        return None
    repeating = [x for x in loops if not isinstance(prove_disjoint([update], x.var), Proved)]
    if not (own := choosing.intersection(loop.var for loop in repeating)):
        return None
    for loop in repeating:
        inside = [access for access in found if loop.var in access.site.loop_vars]
        if _can_wait(kernel, update, inside, loop, in_levels=False):
            each = _ScatteredSum(kernel, update, inside, loop)
            is_narrow = accumulator_dtype(update.buffer.dtype) != update.buffer.dtype
            most = 1 if is_narrow else max(runs[var] for var in own)
            return each if each.terms > most else None
    return None


def _can_wait(
    kernel: KernelIR, update: Access, inside: Sequence[Access], loop: For, in_levels: bool
) -> bool:
    """Whether the terms may reach their element after `loop`, which holds these accesses."""
    depth, indices = update.site.loop_vars.index(loop.var), update.written_indices
    loops = update.site.loops[depth:]
    choosers = [each for each in loops if in_levels and each.var in visit.variables(*indices)]
    changing = {*update.site.loop_vars, *_names(kernel.body)}
    starts = [a for a in inside if not is_float_sum(a.stmt) or not _is_own_element(a)]
    if (
        any(access.site.blocks for access in inside)
        or any(
            isinstance(x, PipelinePart) or (isinstance(x, Pipeline) and not x.depth) for x in loops
        )
        or any(each.thread for each in loops)
        or any(not a.is_write or a.written_indices != indices for a in starts)
        or (in_levels and visit.variables(*indices) & _names(loop))
        or {x.buffer for x in visit.loads(*indices)}.intersection(visit.buffers_written(loop))
        or any(visit.variables(x.extent) & changing or visit.loads(x.extent) for x in choosers)
    ):
        return False
    # A start drops the terms so far, so they must all be in one accumulator.
    apart = [each.var for each in choosers if starts]
    if in_levels:  # Nor may two threads hold an element's.
        apart += _threads_in(kernel, update, *(each.extent for each in loops))
    return _are_apart(update, apart, depth)


def _threads_in(kernel: KernelIR, update: Access, *exprs: Expr) -> set[Var]:
    """The axes of threads that share the buffer, on which `exprs` or its conditions depend."""
    if not kernel.limits or not is_in_memory(update.buffer):
        return set()
    owners = kernel.storage.get(update.buffer, Storage()).owners
    tested = visit.variables(*update.site.conditions, *exprs)
    return tested.intersection(kernel.threads.variables).difference(owners)


def _are_apart(update: Access, loops: Collection[Var], depth: int) -> bool:
    same = set(update.site.loop_vars[:depth]).difference(loops)
    return all(isinstance(prove_disjoint([update], var, same), Proved) for var in loops)


def _is_own_element(access: Access) -> bool:
    assert isinstance(access.stmt, Store)
    return access.buffer is access.stmt.buffer


def _names(stmt: Stmt) -> set[Var]:
    return {node.var for node in visit.walk(stmt) if isinstance(node, Let)}


@dataclass
class _Sum:
    kernel: KernelIR
    update: Access
    inside: Sequence[Access]
    loop: For
    run: int

    def __post_init__(self) -> None:
        site, store = self.update.site, self.update.stmt
        assert isinstance(store, Store)
        self.store, self.dtype = store, accumulator_dtype(store.buffer.dtype)
        depth, choosing = site.loop_vars.index(self.loop.var), visit.variables(*store.indices)
        self.outer, self.loops = site.loops[:depth], site.loops[depth:]
        self.choosers = [loop for loop in self.loops if loop.var in choosing]
        self.reducing = [loop for loop in self.loops if loop.var not in choosing]
        self.storage = _storage(self.kernel, self.outer)
        self.counted, self.periods, longest = self._plan()
        # The loops that choose an element, outside the counted loop and inside it.
        place = self.loops.index(self.counted) if self.counted else 0
        self.around = [loop for loop in self.loops[:place] if loop.var in choosing]
        self.within = self.choosers[len(self.around) :]

        varying = {*(loop.var for loop in self.reducing), *_names(self.loop)}
        running = [make.less(0, loop.extent) for loop in self.reducing]
        tests = (*site.conditions, *running)
        steady = [x for x in tests if not visit.loads(x) and not visit.variables(x) & varying]
        self.steady = [x for x in site.conditions if x in steady]
        # Where these hold, an element surely gets a term. With None, only a run can tell.
        self.running = make.all_of(running) if len(steady) == len(tests) else None

        name, shape = store.buffer.name, tuple(_size(loop.extent) for loop in self.choosers)
        names = (f"{name}_level{number}" for number in range(len(self.periods) + 1))
        self.levels = [Buffer(each, shape, self.dtype) for each in names]
        width = INT32 if longest < _LONGEST_ON_GPU else INT64
        self.counter = Buffer(f"{name}_count", shape[: len(self.around)], width)
        # The outermost loop counts for itself, which spares a counter for each element around it.
        counts_itself = self.counted is self.reducing[0] and self.running is not None
        self.has_counter = bool(self.periods) and not counts_itself
        self.buffers = [*self.levels, *[self.counter] * self.has_counter]

    def _plan(self) -> tuple[For | None, list[int], int]:
        """The loop whose iterations are counted, the counts at which each level is carried, and the
        number of terms."""
        unknown = _LONGEST_ON_GPU if self.kernel.limits else _LONGEST_ON_CPU
        known = [make.constant_of(loop.extent) for loop in self.reducing]
        terms = unknown if None in known else math.prod(filter(None, known))
        each_time = 1  # the terms of one iteration
        for loop, extent in zip(reversed(self.reducing), reversed(known), strict=True):
            is_whole = loop.kind is LoopKind.UNROLLED and loop is not self.loop
            if extent is None or (each_time * extent > self.run and not is_whole):
                periods = [1 << max(self.run // each_time, 1).bit_length() - 1]
                while periods[-1] * each_time * self.run * 2 < terms:
                    periods.append(periods[-1] * self.run)
                return loop, periods, terms
            each_time *= max(extent, 1)
        return None, [], terms

    def beside(self, store: Store) -> list[Stmt]:
        """What goes in place of the update, or before a store that starts the sum again."""
        if store is self.store:
            total = added_to(store, self._level(0))
            assert total is not None
            return [make.store(self._level(0), total)]
        restarts = not is_float_sum(store) and any(store is a.stmt for a in self.inside)
        return [self._clear(number) for number in range(len(self.levels)) if restarts]

    def start(self) -> Stmt:
        reset = [make.store(self._count, Const(0, self.counter.dtype))] * self.has_counter
        return self._over(self.around, seq([*reset, self._over(self.within, self._clear(0))]))

    def carry(self) -> Stmt:
        """An upper level is first written when it is first needed, so a short sum pays for none."""
        assert self.counted is not None
        count = self._count if self.has_counter else make.add(self.counted.var, 1)
        rest = seq([])
        for number, period in reversed(list(enumerate(self.periods))):
            low, high = self._level(number), self._level(number + 1)
            first = when(
                make.equal(count, period), self._over(self.within, self._clear(number + 1))
            )
            moved = seq([make.store(high, make.add(high, low)), self._clear(number)])
            is_due = make.equal(make.binary("truncmod", count, period), 0)
            rest = seq([first, self._over(self.within, moved), rest])
            rest = when(is_due, rest) if period > 1 else rest
        step = [make.store(self._count, make.add(count, 1))] * self.has_counter
        return self._over([], seq([*step, rest]), self.within)

    def finish(self) -> Stmt:
        total, element = self._level(0), Load(self.store.buffer, self.store.indices)
        count = self._count if self.has_counter else self.reducing[0].extent
        steps = []
        for number, period in enumerate(self.periods, 1):
            added = self._over(self.within, make.store(total, make.add(total, self._level(number))))
            steps.append(when(make.binary(">=", count, period), added))
        stored: Stmt = make.store(element, make.add(make.cast(self.dtype, element), total))
        # An element that got no term may be another thread's, or not exist.
        if self.running is None:
            stored = self._over(self.within, when(make.binary("!=", total, 0), stored))
        else:
            stored = when(self.running, self._over(self.within, stored))
        return self._over(self.around, seq([*steps, stored]))

    def _level(self, number: int) -> Load:
        return Load(self.levels[number], tuple(loop.var for loop in self.choosers))

    @property
    def _count(self) -> Load:
        return Load(self.counter, tuple(loop.var for loop in self.around))

    def _clear(self, number: int) -> Store:
        return make.store(self._level(number), Const(-0.0, self.dtype))  # It changes no sum's sign.

    def _over(self, loops: Sequence[For], body: Stmt, later: Sequence[For] | None = None) -> Stmt:
        """Copies of `loops`, under the update's steady conditions that no `later` loop decides."""
        if later is None:
            later = self.within if loops is self.around else []
        undecided = {loop.var for loop in later}
        tests = (x for x in self.steady if visit.variables(x).isdisjoint(undecided))
        body = when(make.all_of(tests), body)
        for loop in reversed(loops):
            var = Var(loop.var.name, loop.var.dtype)
            body = For(var, loop.extent, visit.substitute(body, {loop.var: var}), self._kind(loop))
        return body

    def _kind(self, loop: For) -> LoopKind:
        if self.kernel.limits is None:
            return LoopKind.SERIAL if loop.kind is LoopKind.PARALLEL else loop.kind
        count = math.prod(make.constant_of(each.extent) or math.inf for each in self.choosers)
        return LoopKind.UNROLLED if count <= _MOST_UNROLLED else LoopKind.SERIAL


class _ScatteredSum:
    """Its accumulator covers the elements that one run of the loop reaches. `terms` is for each."""

    def __init__(self, kernel: KernelIR, update: Access, inside: Sequence[Access], loop: For):
        assert isinstance(update.stmt, Store)
        self.store, self._inside = update.stmt, inside
        depth, buffer = update.site.loop_vars.index(loop.var), update.buffer
        self.loops = update.site.loops[depth:]
        self.storage = _storage(kernel, update.site.loops[:depth])
        varying = {*update.site.loop_vars[depth:], *_names(loop)}
        threads = _threads_in(kernel, update, *update.exprs, *(x.extent for x in self.loops))
        if not _are_apart(update, threads, depth):  # Then they share the accumulator too.
            owners = tuple(var for var in self.storage.owners if var not in threads)
            self.storage = replace(self.storage, owners=owners, may_be_local=False)
            varying |= threads
        extents = (make.constant_of(x.extent) for x in update.site.loops if x.var in varying)
        self.terms = math.prod(math.inf if extent is None else extent for extent in extents)
        self._origins: dict[int, Expr] = {}  # for each dimension, the first index that it covers
        shape: list[Expr] = []
        for n, index in enumerate(update.indices):
            if varying.isdisjoint(visit.variables(self.store.indices[n])):
                continue
            moving, fixed = index.partition(lambda atom: varying & {*atom_variables(atom)})
            ranges, dtype = update.site.loop_ranges, self.store.indices[n].dtype
            low, high = ranges.interval(moving)
            if high - low < (make.constant_of(buffer.shape[n]) or _WIDEST_WINDOW):
                self._origins[n] = to_expr(fixed + int(low), ranges, dtype)
                shape.append(make.const(int(high - low) + 1))
                self.terms /= high - low + 1
            else:
                self._origins[n] = Const(0, dtype)
                shape.append(buffer.shape[n])
                if fixed.variables.intersection(update.site.loop_vars):
                    self.terms = 0  # Each outer iteration would need a copy of the whole dimension.
        self.buffers = [Buffer(f"{buffer.name}_wide", tuple(shape), FLOAT64)]

    def _total(self, indices: Sequence[Expr]) -> Load:
        own = (make.sub(indices[n], origin) for n, origin in self._origins.items())
        return Load(self.buffers[0], tuple(own))

    def beside(self, store: Store) -> list[Stmt]:
        if not any(store is access.stmt for access in self._inside):
            return []
        total = self._total(store.indices)
        if store is self.store:
            return [make.store(total, cast(Expr, added_to(store, total)))]
        return [] if is_float_sum(store) else [make.store(total, Const(0.0, FLOAT64))]

    def start(self) -> Stmt:
        return self._for_each(lambda _, total: make.store(total, Const(0.0, FLOAT64)))

    def finish(self) -> Stmt:
        # An element that got no term may be another thread's, or not exist.
        return self._for_each(
            lambda own, total: when(
                make.binary("!=", total, 0), make.store(own, make.add(own, total))
            )
        )

    def _for_each(self, body: Callable[[Load, Load], Stmt]) -> Stmt:
        [wide], indices = self.buffers, list(self.store.indices)
        counters = tuple(Var(f"ax{n}", size.dtype) for n, size in enumerate(wide.shape))
        for var, (n, origin) in zip(counters, self._origins.items(), strict=True):
            indices[n] = make.add(origin, var)
        nest = body(Load(self.store.buffer, tuple(indices)), Load(wide, counters))
        for var, size in zip(counters[::-1], wide.shape[::-1], strict=True):
            nest = For(var, size, nest)
        return nest


def _storage(kernel: KernelIR, outer: Sequence[For]) -> Storage:
    """For accumulators that are inside the `outer` loops."""
    side_by_side = (LoopKind.PARALLEL, LoopKind.VECTORIZED)
    hardware = kernel.site.loop_vars if kernel.limits else ()
    return Storage(
        tuple(loop.var for loop in outer),
        (*hardware, *(loop.var for loop in outer if loop.kind in side_by_side)),
        may_be_local=True,
        virtual=tuple(loop.var for loop in outer if loop.thread),
    )


def _size(extent: Expr) -> Expr:
    return make.binary("max", extent, 0)
