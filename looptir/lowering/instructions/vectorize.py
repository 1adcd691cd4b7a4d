"""Vectorised loops on a GPU: wide loads into registers, plain arithmetic, wide stores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from looptir.intrin.ptx.cp_async import CP_ASYNC, CP_ASYNC_GROUP, CP_ASYNC_ZERO_FILL
from looptir.intrin.ptx.memory import COPY_VECTOR
from looptir.ir import make
from looptir.ir.analysis.access import Site, accesses, by_buffer, sites
from looptir.ir.analysis.dependence import agreement, prove_pair_disjoint
from looptir.ir.analysis.verdict import Refuted
from looptir.ir.arith import (
    Ranges,
    Sum,
    as_facts,
    assume,
    atom_variables,
    fact_to_expr,
    normalize,
    simplify_condition,
    to_expr,
)
from looptir.ir.atomics import VECTOR_ADD, atomic_call, atomic_store
from looptir.ir.dtype import FLOAT16
from looptir.ir.expr import TRUE, Address, Binary, Buffer, Call, Const, Expr, Load, Select, Var
from looptir.ir.lowered.kernel import has_bounds_check
from looptir.ir.stmt import (
    Async,
    Comment,
    Declare,
    For,
    If,
    Invoke,
    Let,
    LoopKind,
    Stmt,
    Store,
    seq,
    unrolled,
)
from looptir.ir.visit import (
    loads,
    map_children,
    operands,
    rewrite_expr,
    substitute,
    substitute_expr,
    variables,
    walk,
    with_operands,
)
from looptir.lowering.instructions.pairing import in_pairs
from looptir.lowering.instructions.vector_width import vector_width
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import is_in_memory, ranges_inside, when

_MOST_ELEMENTS = 256
_SMALLEST_ASYNC = 4  # bytes


def vectorize_loops(kernel: KernelIR) -> KernelIR:
    def visit(stmt: Stmt, ranges: Ranges, asynchronous: bool) -> Stmt:
        if isinstance(stmt, Async) and stmt.group is CP_ASYNC_GROUP:
            is_ordered = stmt.uid in overwriting
            note = Comment("No cp.async: an element is written twice, and they land in any order.")
            body = visit(stmt.body, ranges, not is_ordered)
            return replace(stmt, body=seq([note, body]) if is_ordered else body)
        if isinstance(stmt, Store) and asynchronous:
            stmt = For(Var("element"), Const(1), stmt, LoopKind.VECTORIZED)
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED:
            count = make.constant_of(stmt.extent)
            if count is None or count > _MOST_ELEMENTS:
                why = f"a vectorized loop has a constant extent of at most {_MOST_ELEMENTS}"
                raise kernel.error(stmt, f"{why}, not {stmt.extent}", "split off 16 bytes' worth")
            inside = ranges_inside(stmt, stmt.body, ranges)
            if _is_one_store(stmt.body):
                return _Vector(kernel, stmt, count, inside, asynchronous).guarded(stmt.body)
            note = Comment(f"Not vectorized: {stmt.var.name} holds more than a single store.")
            return seq([note, unrolled(stmt.var, count, visit(stmt.body, inside, asynchronous))])
        if cases := with_interior_case(stmt, ranges):
            return map_children(cases, lambda case: within(case, ranges, asynchronous))
        return within(stmt, ranges, asynchronous)

    def within(stmt: Stmt, ranges: Ranges, asynchronous: bool) -> Stmt:
        return map_children(stmt, lambda c: visit(c, ranges_inside(stmt, c, ranges), asynchronous))

    copies = ((x, at) for x, at in sites(kernel.body, kernel.site) if isinstance(x, Async))
    overwriting = {
        x.uid for x, at in copies if x.group is CP_ASYNC_GROUP and _overwrites(kernel, x, at)
    }
    return kernel.with_body(visit(kernel.body, kernel.ranges, False))


def _overwrites(kernel: KernelIR, fill: Async, site: Site) -> bool:
    same = [var for var in site.loop_vars if var not in kernel.threads.variables]
    for writes in by_buffer(a for a in accesses(fill, site) if a.is_write).values():
        if not all(agreement(a, b, same).impossible for a, b in itertools.combinations(writes, 2)):
            return True
        for write in writes:
            loops = write.site.loop_vars[len(site.loops) :]
            if any(isinstance(prove_pair_disjoint(write, write, x, same), Refuted) for x in loops):
                return True
    return False


def _is_one_store(body: Stmt) -> bool:
    return all(
        isinstance(node, Store | Let) or (isinstance(node, If) and node.otherwise is None)
        for node in walk(body)
    )


def _guards_memory(choice: Select, element: Var) -> bool:
    """As opposed to a choice that each element's value makes, or one between fragments."""
    is_guard = not loads(choice.condition) or has_bounds_check(choice.condition)
    if isinstance(source := choice.if_true, Load) and loads(*source.indices):  # a gathered row
        is_guard |= element not in variables(choice.condition)
    return is_guard and any(not load.buffer.is_fragment for load in loads(choice))


def _always_evaluated(expr: Expr) -> Iterator[Expr]:
    yield expr
    lazy = isinstance(expr, Select) or (isinstance(expr, Binary) and expr.op in ("and", "or"))
    for operand in operands(expr)[: 1 if lazy else None]:
        yield from _always_evaluated(operand)


@dataclass(frozen=True)
class _Vector:
    kernel: KernelIR
    loop: For
    count: int
    ranges: Ranges
    asynchronous: bool

    @property
    def element(self) -> Var:
        return self.loop.var

    def guarded(self, body: Stmt) -> Stmt:
        """Vector code where a condition holds for all elements; at an edge, one by one."""
        if isinstance(body, Let):
            return self.guarded(substitute(body.body, {body.var: body.value}))
        if isinstance(body, If):
            return self._where(body.condition, body, lambda inner: inner.guarded(body.then), None)
        assert isinstance(body, Store)
        for expr in _always_evaluated(body.value):
            if isinstance(expr, Select) and _guards_memory(expr, self.element):
                return self._by_cases(body, expr)
        return self._store(body)

    def _where(
        self, condition: Expr, whole: Stmt, then: Callable[[_Vector], Stmt], otherwise: Stmt | None
    ) -> Stmt:
        parts = make.conjuncts(simplify_condition(condition, self.ranges))
        uniform = make.all_of(part for part in parts if self.element not in variables(part))
        ragged = make.all_of(part for part in parts if self.element in variables(part))
        ends_first = dict.fromkeys([self.count - 1, *range(self.count)])
        each = (substitute_expr(ragged, {self.element: Const(n)}) for n in ends_first)
        full = simplify_condition(make.all_of(each), self.ranges)
        inner = replace(self, ranges=assume(self.ranges, [uniform, ragged]))
        return when(uniform, when(full, then(inner), self._one_by_one(whole)), otherwise)

    def _one_by_one(self, body: Stmt) -> Stmt:
        return unrolled(self.element, self.count, body)

    def _computed(self, store: Store) -> Stmt:
        arch = self.kernel.limits.version if self.kernel.limits else 0
        paired = in_pairs(store, self.element, self.count, self.ranges, arch)
        return paired or self._one_by_one(store)

    def _by_cases(self, store: Store, choice: Select) -> Stmt:
        def choosing(side: Expr) -> Store:
            value = rewrite_expr(store.value, lambda expr: side if expr == choice else expr)
            return replace(store, value=value)

        condition = simplify_condition(choice.condition, self.ranges)
        zero_fill = choice is store.value and choice.if_false == make.cast(choice.dtype, 0)
        is_one_copy = zero_fill and self.element not in variables(condition)
        if is_one_copy and (copy := self._async_copy(choosing(choice.if_true), condition)):
            return copy
        otherwise = self.guarded(choosing(choice.if_false))
        return self._where(
            condition, store, lambda inner: inner.guarded(choosing(choice.if_true)), otherwise
        )

    def _moves(self, access: Load) -> bool:
        return any(self.element in normalize(i, self.ranges).variables for i in access.indices)

    def _width(self, access: Load) -> tuple[int, Expr]:
        """The access's vector width, and the condition on symbolic sizes that it needs."""
        indices = [normalize(index, self.ranges) for index in access.indices]
        count = Sum.of(self.count)
        width, doubt = vector_width(access.buffer, indices, self.element, count, self.ranges)
        if width > 1 and access.buffer.scope == "global":
            self.kernel.needs.align(access.buffer, width * access.dtype.bytes)
        return width, make.equal(make.floormod(to_expr(doubt, self.ranges), width), 0)

    def _in_runs(self, width: int, target: Load, source: Load, call: Callable[..., Stmt]) -> Stmt:
        run = Var("run")
        start = {self.element: make.mul(run, width) if width < self.count else Const(0)}
        places = [
            Address(x.buffer, tuple(substitute_expr(index, start) for index in x.indices))
            for x in (target, source)
        ]
        stmt = call(*places, width * target.dtype.bytes)
        return unrolled(run, self.count // width, stmt) if width < self.count else stmt

    def _copy(self, width: int, target: Load, source: Load) -> Stmt:
        return self._in_runs(
            width, target, source, lambda a, b, n: Invoke(COPY_VECTOR, (a, b), (n,))
        )

    def _async_copy(self, store: Store, valid: Expr = TRUE) -> Stmt | None:
        """None unless this is a plain copy that a pipeline runs ahead."""
        source, target = store.value, Load(store.buffer, store.indices)
        if not self.asynchronous or not isinstance(source, Load):
            return None
        if valid != TRUE and loads(*source.indices):
            return None  # The address is worked out even where nothing is copied.
        (target_width, _), (source_width, aligned) = self._width(target), self._width(source)
        width = min(target_width, source_width)
        plain = replace(store, value=make.or_zero(valid, source))
        if width * source.dtype.bytes < _SMALLEST_ASYNC:
            # As after inlining a transpose or a slice. It runs ahead like a fill that computes.
            why = f"{source.buffer.name} goes through registers: cp.async needs 4 aligned bytes."
            in_step = replace(self, asynchronous=False)
            return seq([Comment(why), in_step.guarded(plain)])

        def call(to: Address, start: Address, size: int) -> Stmt:
            if valid == TRUE:
                return Invoke(CP_ASYNC, (to, start), (size,))
            return Invoke(CP_ASYNC_ZERO_FILL, (to, start, valid), (size,))

        return when(aligned, self._in_runs(width, target, source, call), self._one_by_one(plain))

    def _atomics(self, call: Call) -> Stmt:
        """The terms come in wide loads. A sum goes out in wide atomics, where there are any."""
        target, term, *others = call.args
        assert isinstance(target, Load)
        terms = Buffer("terms", (Const(self.count),), term.dtype, "local")
        held = Load(terms, (self.element,))
        each = self._one_by_one(atomic_store(call.op, target, held, *others))
        arch, dtype = self.kernel.limits.version if self.kernel.limits else 0, target.dtype
        most = 16 // dtype.bytes if arch >= 90 else 2 if dtype == FLOAT16 else 1
        is_sum = call.op == "atomic_add" and dtype.is_float and dtype.bits <= 32
        if is_sum and most > 1 and target.buffer.scope == "global":
            width, aligned = self._width(target)

            def added(to: Address, start: Address, size: int) -> Stmt:
                count = Const(size // dtype.bytes)
                return atomic_store(VECTOR_ADD, Load(to.buffer, to.indices), start, count)

            if width > 1:
                each = when(aligned, self._in_runs(min(width, most), target, held, added), each)
        return Declare(terms, seq([self.guarded(Store(terms, held.indices, term)), each]))

    def _store(self, store: Store) -> Stmt:
        if call := atomic_call(store):
            return self._atomics(call)
        if copy := self._async_copy(store):
            return copy
        target, value = Load(store.buffer, store.indices), store.value
        sources = [x for x in _always_evaluated(value) if isinstance(x, Load)]
        moving = [x for x in (*sources, target) if is_in_memory(x.buffer) and self._moves(x)]
        widths = {access: self._width(access) for access in moving}
        notes = [
            Comment(f"{x.buffer.name} goes element by element: it is not contiguous and aligned.")
            for x, (width, _) in widths.items()
            if width == 1 and self.count > 1
        ]
        aligned = make.all_of(dict.fromkeys(condition for _, condition in widths.values()))
        wide = {access: width for access, (width, _) in widths.items() if width > 1}
        if wide and isinstance(value, Load):
            width = min(self._width(target)[0], self._width(value)[0])
            if width == max(wide.values()):
                return when(aligned, self._copy(width, target, value), self._one_by_one(store))
        return seq([*notes, when(aligned, self._staged(store, wide), self._one_by_one(store))])

    def _staged(self, store: Store, wide: dict[Load, int]) -> Stmt:
        """Each wide access goes through an array of registers."""

        def registers(access: Load) -> Load:
            array = Buffer(f"{access.buffer.name}_vec", (Const(self.count),), access.dtype, "local")
            return Load(array, (self.element,))

        target = Load(store.buffer, store.indices)
        read = {
            x: registers(x)
            for x in _always_evaluated(store.value)
            if x in wide and isinstance(x, Load)
        }
        result = registers(target) if target in wide else target
        value = _with_loads(store.value, read)
        stmts = [self._copy(wide[source], held, source) for source, held in read.items()]
        stmts.append(self._computed(Store(result.buffer, result.indices, value)))
        arrays = [held.buffer for held in read.values()]
        if target in wide:
            stmts.append(self._copy(wide[target], target, result))
            arrays.append(result.buffer)
        body = seq(stmts)
        for array in reversed(arrays):
            body = Declare(array, body)
        return body


def _with_loads(expr: Expr, held: dict[Load, Load]) -> Expr:
    if isinstance(expr, Load) and expr in held:
        return held[expr]
    return with_operands(expr, [_with_loads(operand, held) for operand in operands(expr)])


def with_interior_case(stmt: Stmt, ranges: Ranges) -> If | None:
    """For unrolled vectors that fill a fragment with `if_then_else(inside, value, padding)`.

    Away from the edge there is then no branch, so the vectors can share what they load.
    """
    match stmt:
        case For(_, Const(runs), For(body=Store(value=Select() as choice) as store) as run):
            vectors = (stmt.kind, run.kind) == (LoopKind.UNROLLED, LoopKind.VECTORIZED)
        case _:
            return None
    if not (vectors and runs > 1 and store.buffer.is_fragment and loads(choice.if_true)):
        return None
    inside = ranges_inside(run, store, ranges_inside(stmt, run, ranges))
    facts, others = as_facts([choice.condition], inside)
    worst = [least_over(fact, {stmt.var, run.var}, inside) for fact in facts]
    tests = [fact for fact in worst if fact is not None and ranges.interval(fact)[1] >= 0]
    if others or loads(choice.condition) or not tests or len(tests) < len(facts):
        return None
    plain = replace(stmt, body=replace(run, body=replace(store, value=choice.if_true)))
    return If(make.all_of(fact_to_expr(fact, ranges) for fact in tests), plain, stmt)


def least_over(value: Sum, loops: set[Var], ranges: Ranges) -> Sum | None:
    """A lower bound that holds in all iterations of `loops`."""
    moving, fixed = value.partition(lambda atom: not loops.isdisjoint(atom_variables(atom)))
    low = ranges.interval(moving)[0]
    return fixed + low if isinstance(low, int) else None
