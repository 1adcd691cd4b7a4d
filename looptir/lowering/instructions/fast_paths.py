"""Shorter work on a register tile, for the common case that a cheap test detects.

A whole warp answers each test alike, so it never diverges.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.intrin.ptx.sync import WARP_ALL
from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.validate import is_plainly_inside
from looptir.ir.arith import as_facts, fact_to_expr, negated, simplify_condition
from looptir.ir.dtype import BOOL, FLOAT32, INT32
from looptir.ir.expr import (
    FALSE,
    TRUE,
    Address,
    Binary,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    Select,
)
from looptir.ir.lowered.kernel import FAST_EXP2
from looptir.ir.stmt import NOTHING, Declare, Distributed, For, If, Invoke, Stmt, Store, Wait, seq
from looptir.lowering.fast_math import contracted, is_moderate, scaled
from looptir.lowering.instructions.distribute import peel
from looptir.lowering.instructions.emit import on_fragment
from looptir.lowering.instructions.vectorize import least_over
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import buffers_in, replace_outermost, when

# Up to here, rounding an exponent's offset changes a weight by less than 2**-14 of itself.
_LARGEST_OFFSET = 1024.0
_BLURRED_BITS = 0x4A800000  # 2**22. From here a score's last bit is worth a half, or more.
# tanh(x) is x plus these times x**3, x**5 and so on, to 2**-24 of itself, up to the limit.
_TANH = (-0.33332947, 0.13320725, -0.05267181, 0.016437573)
_TANH_LIMIT = 0.55
_LONG_ROW = 16  # A test for each row of a shorter tile costs what it saves.


def add_fast_paths(kernel: KernelIR) -> KernelIR:
    if not any(buffer.is_fragment for buffer in kernel.storage):
        return kernel

    def visited(stmt: Stmt, site: Site) -> Stmt | None:
        if not isinstance(stmt, Distributed):
            return None
        loops, store = peel(stmt)
        is_fixed = all(isinstance(loop.extent, Const) for loop in loops)
        if not is_fixed or not isinstance(store, Store) or not _reads_tile(store.value):
            return stmt
        nest = _Nest(stmt, loops, store, site, kernel)
        return nest.unless_factor_is_one() or nest.with_one_fma() or nest.by_cases(store.value)

    return kernel.with_body(replace_outermost(kernel.body, kernel.site, visited))


def _reads_tile(expr: Expr) -> bool:
    return any(load.buffer.is_fragment for load in visit.loads(expr))


def _reads_only_tiles(expr: Expr) -> bool:
    return all(load.buffer.is_fragment for load in visit.loads(expr))


@dataclass
class _Nest:
    """One store in loops that a fragment's holders share."""

    nest: Distributed
    loops: list[For]
    store: Store
    site: Site
    kernel: KernelIR

    def __post_init__(self) -> None:
        self.element = Load(self.store.buffer, self.store.indices)
        self.variables = {loop.var for loop in self.loops}
        self.ranges = functools.reduce(Site.inside, self.loops, self.site).loop_ranges
        self.flag = Load(Buffer("is_common", (), BOOL, "local"), ())

    def storing(self, value: Expr) -> Stmt:
        new = replace(self.store, value=contracted(value) if self.nest.fast_math else value)
        return visit.rewrite(self.nest, lambda stmt: new if stmt is self.store else stmt)

    def for_rows(self, stmt: Stmt) -> Distributed:
        """In those of the loops that it uses."""
        loops = [loop for loop in self.loops if loop.var in visit.variables_in(stmt)]
        for loop in reversed(loops):
            stmt = For(loop.var, loop.extent, stmt)
        return replace(self.nest, body=stmt, depth=len(loops))

    def voted(self, given: Expr, tests: Sequence[Expr], body: Stmt) -> Stmt:
        """`body`, with the flag set if `given` holds, and then `tests` in all of the warp."""
        flag = self.flag.buffer
        steps = (self.for_rows(Store(flag, (), Binary("and", self.flag, x))) for x in tests)
        vote = Invoke(WARP_ALL, (Address(flag, ()),))
        return Declare(flag, seq([Store(flag, (), given), *steps, vote, body]))

    def is_per_row(self, expr: Expr) -> bool:
        """Whether it reads fragments alone, and is the same for many of a thread's elements."""
        last = (
            self.ranges.extents[x.var].const
            for x in self.loops[-1:]
            if x.var not in visit.variables(expr)
        )
        return _reads_tile(expr) and _reads_only_tiles(expr) and max(last, default=0) >= _LONG_ROW

    def unless_factor_is_one(self) -> Stmt | None:
        """Most repairs of a running sum change nothing."""
        match self.store.value:
            case Binary("*", a, b) if self.element in (a, b) and self.store.buffer.is_fragment:
                if self.is_per_row(factor := b if a == self.element else a):
                    scales = If(make.logical_not(self.flag), self.nest)
                    return self.voted(TRUE, [make.equal(factor, 1)], scales)
        return None

    def with_one_fma(self) -> Stmt | None:
        """The exponent `(x * k - m) * c` as `fma(x, k * c, -m * c)`.

        That is right only while `m` is small, so a large one is taken off `x` beforehand.
        """
        value, own = self.store.value, self.element
        calls = [x for x in visit.walk_expr(value) if isinstance(x, Call) and x.op == FAST_EXP2]
        if (
            len(calls) != 1
            or not own.buffer.is_fragment
            or own.buffer in visit.buffers_read(self.store)
        ):
            return None
        power, factors = calls[0].args[0], []
        while isinstance(power, Binary) and power.op == "*":
            power, factor = sorted((power.a, power.b), key=lambda part: not _reads_tile(part))
            factors.append(factor)
        if not isinstance(power, Binary) or power.op != "-" or visit.loads(*factors):
            return None
        x, m, k = power.a, power.b, 1.0
        is_steady = self.variables.isdisjoint(visit.variables(*factors))
        if not (is_steady and _reads_only_tiles(x) and self.is_per_row(m)):
            return None
        match x:
            case Binary("*", unscaled, Const(scale)) if is_moderate(scale):
                x, k = unscaled, scale
        c = functools.reduce(make.mul, factors) if factors else make.const(1.0)
        row = next((x for x in visit.loads(m) if visit.variables(x) >= visit.variables(m)), None)
        if row is None:
            return None
        offset = Load(replace(row.buffer, name="exponent_offset", dtype=FLOAT32), row.indices)
        slope = make.const(c.value * k) if isinstance(c, Const) else scaled(c, k)
        has_room = own.dtype == FLOAT32  # for `x`
        if has_room and value is calls[0] and self._is_product(x):
            return self._without_branch(x, m, c, slope, offset)
        short = replace(calls[0], args=(make.call("fma", own if has_room else x, slope, offset),))
        result = self.by_cases(visit.rewrite_expr(value, lambda e: short if e is calls[0] else e))
        start, clear = (
            self.for_rows(Store(offset.buffer, offset.indices, each))
            for each in (make.negate(make.mul(m, c)), make.const(0.0))
        )
        is_small = make.binary("<=", make.call("abs", offset), _LARGEST_OFFSET)
        if not has_room:
            either = self.voted(TRUE, [is_small], If(self.flag, result, self.storing(value)))
            return Declare(offset.buffer, seq([start, either]))
        mend = seq([self.storing(scaled(make.sub(scaled(own, k), m), 1 / k)), clear])
        check = self.voted(TRUE, [is_small], If(make.logical_not(self.flag), mend))
        return Declare(offset.buffer, seq([self.by_cases(x), start, check, result]))

    def _is_product(self, tile: Expr, copies: int = 2) -> bool:
        """Whether tensor cores computed it as it is, so that its last bits are theirs to choose."""
        if not isinstance(tile, Load):
            return False
        nodes = list(visit.walk(self.kernel.body))
        calls = (x for x in nodes if isinstance(x, Invoke) and x.helper.tensor_core)
        values = [x.value for x in nodes if isinstance(x, Store) and x.buffer is tile.buffer]
        if any(tile.buffer in buffers_in(call) for call in calls):
            return all(isinstance(value, Const) for value in values)
        return bool(copies and values) and all(self._is_product(x, copies - 1) for x in values)

    def _without_branch(self, x: Expr, m: Expr, c: Expr, k_c: Expr, offset: Load) -> Stmt:
        """With no branch, one row's maximum overlaps the other's exponentials, which gains 6%.

        Rounding the offset costs about a last bit of `x`. Where that could overflow the result,
        a power of two scales the whole exponent down.
        """
        bits = make.binary("&", make.reinterpret(INT32, m), 0x7F800000)
        excess = make.sub(make.binary("max", bits, _BLURRED_BITS), _BLURRED_BITS)
        shrink = make.reinterpret(FLOAT32, make.sub(0x3F800000, excess))
        slope = Load(replace(offset.buffer, name="exponent_slope"), offset.indices)
        values = {
            slope: make.mul(shrink, k_c),
            offset: make.negate(make.mul(m, make.mul(shrink, c))),
        }
        rows = [self.for_rows(Store(to.buffer, to.indices, value)) for to, value in values.items()]
        powers = self.storing(Call(FAST_EXP2, (make.call("fma", x, slope, offset),), FLOAT32))
        waits = (x.group for x in visit.walk(self.kernel.body) if isinstance(x, Wait))
        delay = next((group.delay for group in waits if group.delay), None)
        last = on_fragment(self.kernel, delay, self.store.buffer) if delay else NOTHING
        return Declare(slope.buffer, Declare(offset.buffer, seq([*rows, powers, last])))

    def by_cases(self, value: Expr) -> Stmt:
        """Most tiles lie wholly inside a mask, and most soft caps are far from their limit."""
        tests: list[Expr] = []
        votes: list[Expr] = []
        short = self._unmasked(value, tests)
        short = self._with_series(short, votes) if self.nest.fast_math else short
        whole = self._with_bounds_held(value)
        if short is value:
            return whole
        sides, given = (self.storing(short), whole), make.all_of(tests)
        return self.voted(given, votes, If(self.flag, *sides)) if votes else when(given, *sides)

    def _with_bounds_held(self, value: Expr) -> Stmt:
        """Behind an `and`, a mask's bound would be loaded for each element, and that spills."""
        masks = (x.condition for x in visit.walk_expr(value) if isinstance(x, Select))
        found = dict.fromkeys(filter(self._is_bound, visit.loads(*masks)))
        held: dict[Expr, Load] = {x: Load(Buffer("bound", (), x.dtype, "local"), ()) for x in found}
        stmt = self.storing(visit.rewrite_expr(value, lambda x: held.get(x, x)))
        for source, bound in held.items():
            stmt = Declare(bound.buffer, seq([Store(bound.buffer, (), source), stmt]))
        return stmt

    def _unmasked(self, expr: Expr, tests: list[Expr]) -> Expr:
        match expr:
            case Select(condition, a, b) if isinstance(a, Const) != isinstance(b, Const):
                wanted, value = (negated(condition), b) if isinstance(a, Const) else (condition, a)
                test: Expr = FALSE
                if visit.variables(condition) & self.variables:
                    test = simplify_condition(self._for_all(wanted), self.site.ranges)
                if test == FALSE:
                    return expr
                tests += [test] * (test not in tests)
                return self._unmasked(value, tests)
            case Load() | Select():
                return expr
        return visit.with_operands(expr, [self._unmasked(x, tests) for x in visit.operands(expr)])

    def _for_all(self, condition: Expr) -> Expr:
        """A condition on outer loops that is enough for this one to hold in the whole tile."""
        if not all(map(self._is_bound, visit.loads(condition))):
            return FALSE
        if isinstance(condition, Binary) and condition.op in ("and", "or"):
            return make.binary(condition.op, self._for_all(condition.a), self._for_all(condition.b))
        facts, others = as_facts([condition], self.ranges)
        worst = [least_over(fact, self.variables, self.ranges) for fact in facts]
        if others or any(fact is None for fact in worst):
            return FALSE
        return make.all_of(fact_to_expr(x, self.ranges) for x in worst if x is not None)

    def _is_bound(self, load: Load) -> bool:
        """Whether it is one number for the whole tile, as a length is, and safe to read at once."""
        access = Access(load.buffer, load.indices, False, self.nest, self.site)
        return (
            load.dtype.bits <= 32
            and self.variables.isdisjoint(visit.variables(load))
            and self.kernel.leaves_alone(load)
            and is_plainly_inside(access)
        )

    def _with_series(self, expr: Expr, votes: list[Expr]) -> Expr:
        match expr:
            case (
                Load() | Select() | Binary("and" | "or")
            ):  # A vote may not evaluate what they guard.
                return expr
            case Call("tanh", (x,)) if expr.dtype == FLOAT32 and _reads_tile(x):
                votes.append(make.binary("<=", make.call("abs", x), _TANH_LIMIT))
                series: Expr = make.const(_TANH[-1])
                for coefficient in (*reversed(_TANH[:-1]), 1.0):
                    series = make.call("fma", series, make.mul(x, x), coefficient)
                return make.mul(series, x)
        return visit.with_operands(
            expr, [self._with_series(x, votes) for x in visit.operands(expr)]
        )
