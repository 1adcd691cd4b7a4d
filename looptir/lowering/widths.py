"""How far 32-bit sizes may go, and a launch plan whose arithmetic cannot wrap."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.analysis.access import size_variables
from looptir.ir.arith import Ranges
from looptir.ir.arith.widths import ANY_SIZE, exact
from looptir.ir.dtype import INT32
from looptir.ir.expr import Expr
from looptir.ir.function import PrimFunc
from looptir.ir.lowered.kernel import Argument, Assumption, Kernel, Program, TensorMap
from looptir.ir.lowered.limits import Limits


def size_limit(limits: Limits | None) -> int:
    """On a GPU, far enough below the top that rounding up to a tile needs no 64-bit registers."""
    return 2**31 - 2**20 if limits else ANY_SIZE


def size_assumptions(func: PrimFunc, limits: Limits | None) -> dict[Expr, str]:
    sizes = sorted((n for n in size_variables(func) if n.dtype == INT32), key=lambda n: n.name)
    advice = 'is a 32-bit size; to go further, declare it by T.int64() or te.var(dtype="int64")'
    return {make.binary("<=", n, size_limit(limits)): f"{n.name} {advice}" for n in sizes if limits}


def with_exact_plan(program: Program, ranges: Ranges) -> Program:
    def each(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(exact(expr, ranges) for expr in exprs)

    def argument(old: Argument) -> Argument:
        shape, strides = old.shape and each(old.shape), old.strides and each(old.strides)
        return replace(old, shape=shape, strides=strides)

    def kernel(old: Kernel) -> Kernel:
        params = tuple(
            replace(p, shape=each(p.shape), strides=each(p.strides))
            if isinstance(p, TensorMap)
            else p
            for p in old.params
        )
        x, y, z = each(old.grid)
        repeats = tuple((var, exact(extent, ranges)) for var, extent in old.repeats)
        return replace(old, params=params, grid=(x, y, z), repeats=repeats)

    assumptions = tuple(
        Assumption(exact(old.condition, ranges), old.reason) for old in program.assumptions
    )
    arguments, kernels = map(argument, program.arguments), map(kernel, program.kernels)
    return replace(
        program, arguments=tuple(arguments), kernels=tuple(kernels), assumptions=assumptions
    )
