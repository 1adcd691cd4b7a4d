"""Noticing a kernel that leaves most of the machine idle for long."""

from __future__ import annotations

import math
from itertools import starmap

from looptir.auto.patterns.operator import (
    ASSUMED_SIZE,
    blocks_in,
    ceil_div,
    estimate,
    leading_loops,
    loops_in,
)
from looptir.auto.patterns.scans import SCAN, SCATTER, as_scan, dependent_kind
from looptir.auto.state import State
from looptir.ir import visit
from looptir.ir.analysis.access import size_variables
from looptir.ir.analysis.independence import obstacle
from looptir.ir.expr import Expr, Var
from looptir.ir.stmt import (
    DISTRIBUTE,
    TENSORIZE,
    Block,
    For,
    Let,
    LoopKind,
    Stmt,
    annotation,
    while_condition,
)

# Steps of one thread. A GPU's take tens of microseconds, and a CPU's about a millisecond.
_LONG_ON_GPU = 4096
_LONG_ON_CPU = 1 << 19
_SHORT = 128  # steps that a scatter may take on one thread with no warning
_USUAL_WHILE = 64  # iterations, as of a search
_FEW_FOR_AN_SM = 8
_PADDED = 128  # threads; so few may be one thread block, most of which has no iteration

_ADVICE = {
    SCAN: (
        "each step needs the result of an earlier one, in a way that cannot be regrouped",
        "give it an outer loop over independent sequences, or write an associative recurrence; "
        "infer_scan says why this is none",
    ),
    SCATTER: (
        "two iterations may store to one element",
        "declare its indices with distinct=True or its offsets with sorted=True, where that "
        "holds; or write it as a gather, with an outer loop over the elements of the output",
    ),
}
_OTHERWISE = "give each operator a nest, with independent outer loops, or schedule it by hand"


def too_few_threads(state: State, nest: Stmt, kernel: Stmt) -> str | None:
    """The warning for a `kernel` that was made of `nest`, if it deserves one."""
    if any(annotation(block, TENSORIZE) for block in blocks_in(kernel)):
        return None
    func, limits = state.sch.func, state.target.limits
    steps = _steps(kernel)
    # No guess at a usual size excuses a scan or a scatter that a call can make as long as it likes.
    is_unbounded = _steps(kernel, 2 * ASSUMED_SIZE) > steps and dependent_kind(func, nest)
    is_cut = is_unbounded and as_scan(func, nest)  # into parts, of which these are the last few
    is_long = (is_unbounded and not is_cut) or steps >= (_LONG_ON_GPU if limits else _LONG_ON_CPU)
    if limits is None:
        is_shared = any(x.kind is LoopKind.PARALLEL and x.extent != 1 for x in loops_in(kernel))
        threads, is_slow = 1, not is_shared and is_long
    else:
        threads = 1
        for extent in {x.thread: x.extent for x in loops_in(kernel) if _is_hardware(x)}.values():
            threads *= estimate(extent)
        if threads <= _PADDED:
            threads = min(threads, ceil_div(_steps(nest), steps))
        is_slow = is_long and threads <= _FEW_FOR_AN_SM * limits.sm_count
        is_slow |= threads == 1 and steps > _SHORT and dependent_kind(func, nest) == SCATTER
    if not is_slow:
        return None
    kind = dependent_kind(func, nest)
    why, instead = _ADVICE[kind] if kind else (_obstacle(state, nest), _OTHERWISE)
    count = "one thread" if threads == 1 else f"only {threads} threads"
    name = f'"{blocks_in(nest)[0].name}"' + (f", {kind}," if kind else "")
    length = f"about {steps:,} steps" + " each" * (threads > 1)
    if visit.variables(*(x.extent for x in loops_in(nest))) & {*size_variables(func), *func.params}:
        length += f" if each symbolic size is {ASSUMED_SIZE:,}"
    return f"In {func.name}, {name} runs on {count}, for {length}: {why}. Instead, {instead}."


def _is_hardware(loop: For) -> bool:
    return loop.thread is not None and not loop.thread.startswith("vthread")


def _steps(nest: Stmt, size: int = ASSUMED_SIZE) -> int:
    """Of its busiest thread. A vector is one step, and so is a copy that threads make together."""
    # A bound that is read from data is likely to stay within some array.
    shapes = [buffer.shape for buffer in visit.buffers_read(nest)]
    sizes = dict.fromkeys(visit.variables_in(nest).union(*starmap(visit.variables, shapes)), size)
    counts = (math.prod(estimate(side, sizes) for side in shape) for shape in shapes)
    from_data = min(max(counts, default=1), size)

    def count(stmt: Stmt, values: dict[Var, int]) -> int:
        def value(expr: Expr) -> int:
            if visit.loads(expr) or any(x.dtype.is_float for x in visit.walk_expr(expr)):
                return from_data
            return estimate(expr, values)

        times = 1
        match stmt:
            case For() if annotation(stmt, DISTRIBUTE):
                return 1
            case For() if while_condition(stmt):
                times = min(from_data, _USUAL_WHILE)
            case For(var, extent, _, kind):
                times = 1 if kind is LoopKind.VECTORIZED or _is_hardware(stmt) else value(extent)
                values = {**values, var: value(extent) - 1}
            case Let(var, bound):
                values = {**values, var: value(bound)}
            case Block(axes=axes):
                values = values | {a.var: min(value(a.value), value(a.extent) - 1) for a in axes}
        return times * (sum(count(child, values) for child in visit.children(stmt)) or 1)

    return count(nest, sizes)


def _obstacle(state: State, nest: Stmt) -> str:
    reasons = [(loop, obstacle(state.sch.func, loop)) for loop in leading_loops(nest)[0]]
    blocked = [(loop, reason) for loop, reason in reasons if reason]
    if not blocked or any(not reason and loop.extent != 1 for loop, reason in reasons):
        return "its independent outer loops are too short to share out"
    loop, reason = blocked[0]
    return f"the iterations of {loop.var.name} cannot run side by side, as {reason.why}"
