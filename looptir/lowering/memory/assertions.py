"""Assertions, which fail through the error word as bounds checks do."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.intrin.ptx.memory import COPY_VECTOR
from looptir.intrin.ptx.sync import SYNC_THREADS, SYNC_THREADS_OR
from looptir.ir import make
from looptir.ir.dtype import BOOL, INT64, UINT32
from looptir.ir.expr import FALSE, Address, Buffer, Call, Const, Load
from looptir.ir.lowered.kernel import FAILED, NO_ERROR
from looptir.ir.stmt import (
    Assert,
    Comment,
    Declare,
    For,
    If,
    Invoke,
    Let,
    Print,
    Seq,
    Stmt,
    Store,
    seq,
    statements,
    while_condition,
    while_loop,
)
from looptir.ir.visit import map_children, rewrite, walk
from looptir.lowering.kernel_ir import KernelIR

_PLAIN = Store | Seq | If | Let | For | Assert | Print | Declare | Comment


def check_assertions(kernel: KernelIR) -> KernelIR:
    """A thread that fails one skips the rest of that body, but for what others need it for."""
    needs = kernel.needs

    def in_order(stmts: Sequence[Stmt]) -> Stmt:
        first = next((n for n, stmt in enumerate(stmts) if isinstance(stmt, Assert)), len(stmts))
        before = [map_children(stmt, visit) for stmt in stmts[:first]]
        if first == len(stmts):
            return seq(before)
        check, *rest = stmts[first:]
        assert isinstance(check, Assert)
        broken = make.select(check.condition, Const(0, INT64), Const(1, INT64))
        holds = needs.check(broken, Const(1, INT64), FAILED + check.message)
        if rest and all(map(_is_plain, rest)):
            return seq([*before, If(holds, in_order(rest))])
        passed = Buffer("passed", (), BOOL, "local")
        rest = [If(Load(passed, ()), stmt) if _is_plain(stmt) else stmt for stmt in rest]
        return seq([*before, Declare(passed, seq([Store(passed, (), holds), in_order(rest)]))])

    def visit(stmt: Stmt) -> Stmt:
        return in_order(statements(stmt))

    def watchful(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For) or not (condition := while_condition(stmt)):
            return stmt
        turns = Buffer("turns", (), UINT32, "local")
        is_sound = Call(NO_ERROR, (Address(turns, ()), needs.error_address), BOOL)
        loop: Stmt = while_loop(make.binary("and", condition, is_sound), stmt.body)
        if any(_is_block_barrier(node) for node in walk(stmt)):
            # Threads read the word at different times, and must leave in the same turn.
            failed = Buffer("failed", (), BOOL, "local")
            look = Store(failed, (), make.logical_not(is_sound))
            body = seq([stmt.body, look, Invoke(SYNC_THREADS_OR, (Address(failed, ()),))])
            goes_on = make.binary("and", make.logical_not(Load(failed, ())), condition)
            loop = Declare(failed, seq([Store(failed, (), FALSE), while_loop(goes_on, body)]))
        return Declare(turns, seq([Store(turns, (), Const(0, UINT32)), loop]))

    has_any = any(isinstance(node, Assert) for node in walk(kernel.body))
    body = visit(kernel.body) if has_any else kernel.body
    return kernel.with_body(rewrite(body, watchful)) if needs.checks else kernel


def _is_block_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, Invoke) and stmt.helper in (SYNC_THREADS, SYNC_THREADS_OR)


def _is_plain(stmt: Stmt) -> bool:
    return all(
        node.helper is COPY_VECTOR if isinstance(node, Invoke) else isinstance(node, _PLAIN)
        for node in walk(stmt)
    )
