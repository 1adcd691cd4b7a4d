"""A second copy of the nests on a register tile, for the common case that a cheap test detects.

A whole warp answers each test alike, so it never diverges.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from looptir.intrin.ptx.sync import WARP_ALL
from looptir.ir import make, visit
from looptir.ir.analysis.access import Site
from looptir.ir.arith import as_facts, fact_to_expr, negated, simplify_condition
from looptir.ir.dtype import BOOL, FLOAT32
from looptir.ir.expr import (
    FALSE,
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
from looptir.ir.stmt import NOTHING, Declare, Distributed, For, If, Invoke, Seq, Stmt, Store, seq
from looptir.lowering.fast_math import scaled
from looptir.lowering.instructions.distribute import peel
from looptir.lowering.instructions.vectorize import least_over
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import when

# Up to here, rounding an exponent's offset changes a weight by less than 2**-14 of itself.
_LARGEST_OFFSET = 1024.0
# tanh(x) is x plus these times x**3, x**5 and so on, to 2**-24 of itself, up to the limit.
_TANH = (-0.33332947, 0.13320725, -0.05267181, 0.016437573)
_TANH_LIMIT = 0.55


@dataclass
class _Case:
    """What a nest can do in place of its own work."""

    body: Stmt
    tests: list[Expr] = field(default_factory=list)  # of indices, which hold for the whole tile
    votes: list[Distributed] = field(default_factory=list)  # nests that test registers


def add_fast_paths(kernel: KernelIR) -> KernelIR:
    if not any(buffer.is_fragment for buffer in kernel.storage):
        return kernel
    flag = Load(Buffer("is_common", (), BOOL, "local"), ())

    def visited(stmt: Stmt, site: Site) -> Stmt:
        if not isinstance(stmt, Seq | Distributed):
            return visit.map_children(stmt, lambda child: visited(child, site.inside(stmt, child)))
        members = stmt.stmts if isinstance(stmt, Seq) else (stmt,)
        cases = [_Finder(x, site, flag).case() if _is_on_tile(x) else None for x in members]
        result, start = [], 0
        while start < len(members):
            member, case = members[start], cases[start]
            if case is None or case.body is member:
                result.append(member if isinstance(member, Distributed) else visited(member, site))
                start += 1
                continue
            run = _run_from(members[start:], cases[start:])
            result.append(_branch(members[start : start + len(run)], run, flag))
            start += len(run)
        return seq(result)

    return kernel.with_body(visited(kernel.body, kernel.site))


def _is_on_tile(stmt: Stmt) -> bool:
    return isinstance(stmt, Distributed) and any(x.is_fragment for x in visit.buffers_read(stmt))


def _run_from(members: Sequence[Stmt], cases: Sequence[_Case | None]) -> list[_Case]:
    """What shares the first nest's branch, so that the compiler can interleave their work."""
    run: list[_Case] = []
    written: set[Buffer] = set()
    slow: set[Buffer] = set()  # the results of special function units
    count = 0
    for member, case in zip(members, cases, strict=True):
        if case is None or (run and case.votes):
            break
        run.append(case)
        if case.body is not member or slow.intersection(visit.buffers_read(member)):
            count = len(run)
        written.update(visit.buffers_written(member))
        if case.votes:
            slow.update(written)
    return run[:count]


def _branch(members: Sequence[Stmt], run: Sequence[_Case], flag: Load) -> Stmt:
    test = make.all_of(dict.fromkeys(test for case in run for test in case.tests))
    fast, general = seq(case.body for case in run), seq(members)
    if not run[0].votes:
        return when(test, fast, general)
    vote = Invoke(WARP_ALL, (Address(flag.buffer, ()),))
    choice = If(make.logical_not(flag), general) if fast == NOTHING else If(flag, fast, general)
    return Declare(flag.buffer, seq([Store(flag.buffer, (), test), *run[0].votes, vote, choice]))


class _Finder:
    def __init__(self, nest: Stmt, site: Site, flag: Load) -> None:
        assert isinstance(nest, Distributed)
        self.nest, self.site, self.flag = nest, site, flag
        self.loops, self.body = peel(nest)
        self.variables = {loop.var for loop in self.loops}
        self.ranges = functools.reduce(Site.inside, self.loops, site).loop_ranges
        self.found = _Case(nest)

    def case(self) -> _Case:
        store = self.body
        if not isinstance(store, Store) or not all(isinstance(x.extent, Const) for x in self.loops):
            return self.found
        element = Load(store.buffer, store.indices)
        match store.value:
            case Binary("*", a, b) if element in (a, b) and store.buffer.is_fragment:
                factor = b if a == element else a
                if self._is_per_row(factor):
                    self._vote(make.equal(factor, 1))
                    return replace(self.found, body=NOTHING)
        value = self._unmasked(store.value)
        if self.nest.fast_math:
            value = self._shortened(value)
        if value is store.value:
            return self.found
        new = replace(store, value=value)
        return replace(
            self.found, body=visit.rewrite(self.nest, lambda x: new if x is store else x)
        )

    def _unmasked(self, expr: Expr) -> Expr:
        """Most tiles lie wholly inside a mask, or inside the tensor."""
        match expr:
            case Select(condition, a, b) if isinstance(a, Const) != isinstance(b, Const):
                wanted, value = (negated(condition), b) if isinstance(a, Const) else (condition, a)
                if visit.variables(condition) & self.variables:
                    test = simplify_condition(self._for_all(wanted), self.site.ranges)
                    if test != FALSE:
                        self.found.tests.append(test)
                        return self._unmasked(value)
                return expr  # What it guards may not be evaluated by a test.
            case Load() | Select():
                return expr
        return visit.with_operands(expr, [self._unmasked(x) for x in visit.operands(expr)])

    def _for_all(self, condition: Expr) -> Expr:
        """A condition on outer loops that is enough for this one to hold in the whole tile."""
        if visit.loads(condition):
            return FALSE
        if isinstance(condition, Binary) and condition.op in ("and", "or"):
            return make.binary(condition.op, self._for_all(condition.a), self._for_all(condition.b))
        facts, others = as_facts([condition], self.ranges)
        worst = [least_over(fact, self.variables, self.ranges) for fact in facts]
        if others or any(fact is None for fact in worst):
            return FALSE
        return make.all_of(fact_to_expr(x, self.ranges) for x in worst if x is not None)

    def _shortened(self, expr: Expr) -> Expr:
        match expr:
            case Load():
                return expr
            case Select(condition, a, b):
                if not visit.loads(a, b) or any(
                    not x.buffer.is_fragment for x in visit.loads(a, b)
                ):
                    return expr
                return visit.with_operands(expr, [condition, *map(self._shortened, (a, b))])
            case Call(op, (power,)) if op == FAST_EXP2 and (short := self._as_one_fma(power)):
                return replace(expr, args=(short,))
            case Call("tanh", (x,)) if expr.dtype == FLOAT32 and self._reads_tile(x):
                self._vote(make.binary("<=", make.call("abs", x), _TANH_LIMIT))
                square = make.mul(x, x)
                series: Expr = make.const(_TANH[-1])
                for coefficient in reversed(_TANH[:-1]):
                    series = make.call("fma", series, square, coefficient)
                return make.mul(make.call("fma", series, square, 1.0), x)
        return visit.with_operands(expr, [self._shortened(x) for x in visit.operands(expr)])

    def _as_one_fma(self, power: Expr) -> Expr | None:
        """`(x * k - m) * c` as `fma(x, k * c, -m * c)`, which is right only while `m` is small."""
        factors: list[Expr] = []
        while isinstance(power, Binary) and power.op == "*":
            power, factor = sorted((power.a, power.b), key=lambda x: not self._reads_tile(x))
            factors.append(factor)
        match power:
            case Binary("-", x, offset) if self._is_per_row(offset) and not self._is_per_row(x):
                if any(visit.variables(factor) & self.variables for factor in factors):
                    return None
            case _:
                return None
        scale = functools.reduce(make.mul, factors) if factors else make.const(1.0)
        offset = make.mul(offset, scale)
        self._vote(make.binary("<=", make.call("abs", offset), _LARGEST_OFFSET))
        match x:
            case Binary("*", value, Const(own)):
                x = value
                scale = (
                    make.const(own * scale.value)
                    if isinstance(scale, Const)
                    else scaled(scale, own)
                )
        return make.call("fma", x, scale, make.negate(offset))

    def _reads_tile(self, expr: Expr) -> bool:
        return any(load.buffer.is_fragment for load in visit.loads(expr))

    def _is_per_row(self, expr: Expr) -> bool:
        """Whether it reads fragments alone, of which a thread holds few elements."""
        found = visit.loads(expr)
        is_held = bool(found) and all(load.buffer.is_fragment for load in found)
        repeats = (int(x.extent) for x in self.loops[-1:] if x.var not in visit.variables(expr))
        return is_held and max(repeats, default=0) >= 16

    def _vote(self, test: Expr) -> None:
        body: Stmt = Store(self.flag.buffer, (), Binary("and", self.flag, test))
        loops = [loop for loop in self.loops if loop.var in visit.variables(test)]
        for loop in reversed(loops):
            body = For(loop.var, loop.extent, body)
        self.found.votes.append(replace(self.nest, body=body, depth=len(loops)))
