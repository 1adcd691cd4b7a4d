"""Warp specialisation: extra threads run the loops around the pipelines, and only fill them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from looptir.intrin.ptx.sync import ELECT_ONE, SET_MAX_REGISTERS_DOWN, SET_MAX_REGISTERS_UP
from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.dtype import BOOL, INT32
from looptir.ir.expr import Address, Buffer, Call, Expr, Load, Var
from looptir.ir.stmt import NOTHING, Comment, Declare, For, If, Invoke, Pipeline, Stmt, seq
from looptir.ir.visit import (
    children,
    loads,
    own_exprs,
    substitute,
    variables,
    walk,
    with_children,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.memory.fragment_layouts import register_count
from looptir.lowering.threads import WARP, WARPGROUP
from looptir.lowering.walks import buffers_in, when

_MOST_REGISTERS = 240
_BESIDE_FRAGMENTS = 40  # registers that a thread needs for addresses, counters and temporaries


def producer_program(kernel: KernelIR, fills: Mapping[Var, For]) -> Stmt:
    """The body cut down to the pipelined loops, each doing only what `fills` gives for it."""
    turn = kernel.threads.ping_pong

    def sliced(stmt: Stmt, turn_guards: tuple[Expr, ...]) -> Stmt:
        if not any(isinstance(node, For) and node.var in fills for node in walk(stmt)):
            return NOTHING
        for load in loads(*own_exprs(stmt)):
            if load.buffer.scope != "global" or load.buffer in kernel.written:
                why = f"the producer would have to follow {load}, which the other threads write"
                raise kernel.error(stmt, why, "leave the pipeline unspecialized")
        if isinstance(stmt, Declare):  # The consumers' counters.
            return sliced(stmt.body, turn_guards)
        if isinstance(stmt, If) and stmt.otherwise is None:
            parts = make.conjuncts(stmt.condition)
            own = tuple(part for part in parts if turn in variables(part))
            shared = make.all_of(part for part in parts if part not in own)
            return when(shared, sliced(stmt.then, turn_guards + own))
        new = with_children(stmt, [sliced(child, turn_guards) for child in children(stmt)])
        if not isinstance(stmt, For) or stmt.var not in fills:
            # Another pipeline around this one is the consumers' own.
            return new.as_loop(new.var, new.extent, new.body) if isinstance(new, Pipeline) else new
        loop = replace(fills[stmt.var], body=seq([fills[stmt.var].body, *children(new)]))
        if turn is None:
            return loop
        served = Var(turn.name)
        guarded = substitute(when(make.all_of(turn_guards), loop), {turn: served})
        return For(served, kernel.threads.axes[-1].extent, guarded)

    return sliced(kernel.body, ())


def check_ping_pong(kernel: KernelIR, loop: For, site: Site) -> None:
    """Each warpgroup counts the others' steps, so only the very last turns may be skipped."""
    turn = kernel.threads.axes[-1].var
    around = site.loop_vars[len(kernel.site.loops) :]
    order = [*(var for var in around if site.loop_ranges.extents[var] != 1), turn]
    facts, others = site.guards
    regular = turn not in variables(*others) and variables(loop.extent).isdisjoint(order)
    for fact in (fact for fact in facts if turn in fact.variables):
        later = 0  # how far the loops further in can lower the fact
        for var in reversed(order):
            slope, extent = fact.coefficient(var), site.loop_ranges.extents[var]
            if slope is None or slope.terms or -slope.const < later:
                regular = False
                break
            later += -slope.const * (extent.const - 1 if not extent.terms else 1 << 62)
    if not regular or len(kernel.threads.axes) != 2:
        raise kernel.error(
            loop,
            "ping-pong warpgroups must each have the same number of steps, and skip "
            "only the last turns of all",
            "split the warpgroup loop off the inside of the persistent loop, "
            "and pad_einsum to whole tiles",
        )


def split_roles(kernel: KernelIR, producer: Stmt, consumer: Stmt) -> tuple[KernelIR, Stmt]:
    """The producers are the last threads; one lane of their first warp does the work."""
    thread, count = Call("threadIdx.x", (), INT32), kernel.threads.count
    elected = Buffer("elected", (), BOOL, "local")
    work = seq([Invoke(ELECT_ONE, (Address(elected, ()),)), If(Load(elected, ()), producer)])
    producer = If(make.less(thread, count + WARP), Declare(elected, work))
    if budget := _register_budget(kernel):
        give, take = budget
        producer = seq([Invoke(SET_MAX_REGISTERS_DOWN, (), (give,)), producer])
        consumer = seq([Invoke(SET_MAX_REGISTERS_UP, (), (take,)), consumer])
        kernel = replace(kernel, min_blocks_per_sm=1)
    roles = If(
        make.binary(">=", thread, count),
        seq([Comment("The producer: one thread keeps the circular buffers full."), producer]),
        seq([Comment("The consumers."), consumer]),
    )
    return kernel, roles


def _register_budget(kernel: KernelIR) -> tuple[int, int] | None:
    """The registers of a producer and of a consumer, where an even share is too small."""
    assert kernel.limits is not None
    if not kernel.limits.has_setmaxnreg:
        return None
    threads = kernel.threads
    if threads.producers != WARPGROUP:
        return None
    groups = threads.count // WARPGROUP
    even = kernel.limits.registers_per_sm // (threads.count + WARPGROUP) // 8 * 8
    held = sum(register_count(buffer, kernel) for buffer in kernel.storage if buffer.is_fragment)
    calls = (x for x in walk(kernel.body) if isinstance(x, Invoke) and x.helper.tensor_core)
    operands = {buffer for call in calls for buffer in buffers_in(call) if buffer.is_fragment}
    # The other fragments mostly take the place of the one that they are computed from.
    lasting = sum(register_count(buffer, kernel) for buffer in operands)
    if even >= _MOST_REGISTERS or held + _BESIDE_FRAGMENTS < even:
        return None
    producer = 32 if groups > 2 else 40 if lasting + _BESIDE_FRAGMENTS <= 232 else 24
    consumer = (even * (groups + 1) - producer) // groups // 8 * 8
    return producer, min(consumer, _MOST_REGISTERS)
