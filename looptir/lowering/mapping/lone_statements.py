"""Atomics and prints, which must run as often as the program says, whatever threads reach them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir import make
from looptir.ir.analysis.accumulation import as_atomic, is_unordered
from looptir.ir.atomics import atomic_call, fetched_from, has_atomics, receiver_of
from looptir.ir.expr import Address, Buffer, Load
from looptir.ir.lowered.kernel import Needs
from looptir.ir.stmt import (
    DISTRIBUTE,
    TENSORIZE,
    Block,
    Declare,
    For,
    Let,
    Print,
    Stmt,
    Store,
    annotation,
    seq,
    statements,
)
from looptir.ir.visit import buffers_written, map_children, walk
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.mapping.sharing import Sharing
from looptir.lowering.threads import HardwareAxis
from looptir.lowering.walks import buffers_in, is_in_memory, when


def place_lone_statements(sharing: Sharing, axes: Sequence[HardwareAxis], needs: Needs) -> Sharing:
    """Along each axis that no loop around one is bound to, the first thread runs it.

    The accumulations that `sharing` has found to collide become atomics. In a kernel that rests
    on the script's claims, any store to memory is placed so too.
    """
    func, colliding = sharing.func, {id(access.stmt) for access in sharing.atomic}
    counted = (isinstance(x, Print) or atomic_call(x) for x in walk(sharing.body))
    if not (colliding or sharing.as_written or any(counted)):
        return sharing
    needs.unordered |= {a.buffer.name: None for a in sharing.atomic if is_unordered([a])}
    receivers: list[Buffer] = []

    spread = {id(x) for nest in walk(sharing.body) if _is_shared_out(nest) for x in walk(nest)}

    def visit(stmt: Stmt, idle: Sequence[HardwareAxis]) -> Stmt:
        first = make.all_of(make.equal(axis.var, 0) for axis in idle)
        if id(stmt) in colliding:
            stmt = as_atomic(stmt) or stmt
        if isinstance(stmt, Print) or atomic_call(stmt):
            new = when(first, stmt)
        elif isinstance(stmt, Store) and sharing.as_written and is_in_memory(stmt.buffer):
            new = stmt if id(stmt) in spread else when(first, stmt)
        elif isinstance(stmt, Let) and (store := fetched_from(stmt)):
            _check_one_user(sharing, stmt, idle)
            receivers.append(old := Buffer(f"{stmt.var.name}_fetched", (), stmt.var.dtype, "local"))
            rest = visit(seq(statements(stmt.body)[1:]), [])
            new = when(first, _fetching(store, old, Let(stmt.var, Load(old, ()), rest)))
        else:
            thread = stmt.thread if isinstance(stmt, For) else None
            inside = [axis for axis in idle if axis.name != thread]
            new = map_children(stmt, lambda child: visit(child, inside))
        if sharing.on_gpu and _is_shared_out(stmt) and has_atomics(new):
            why = "an atomic needs to know its thread, and here lowering chooses the threads"
            instead = "bind the loops around it yourself, and read a fragment through shared memory"
            raise build_error(func, stmt, why, instead)
        return new

    body = visit(sharing.body, [axis for axis in axes if axis.extent != 1])
    return replace(sharing, body=body, lasting=sharing.lasting.union(receivers))


def is_placed(stmt: Stmt) -> bool:
    """Whether `place_lone_statements` has settled which threads run all of it."""
    if isinstance(stmt, Declare):
        return any(receiver_of(node) is stmt.buffer for node in walk(stmt))
    return atomic_call(stmt) is not None


def _fetching(store: Store, old: Buffer, user: Stmt) -> Stmt:
    """The old value stays zero if a bounds check skips the atomic."""
    call = atomic_call(store)
    assert call is not None
    update = replace(store, value=replace(call, args=(*call.args, Address(old, ()))))
    return Declare(old, seq([Store(old, (), make.cast(old.dtype, 0)), update, user]))


def _check_one_user(sharing: Sharing, fetch: Let, idle: Sequence[HardwareAxis]) -> None:
    has_threads = any(isinstance(node, For) and node.thread for node in walk(fetch))
    private = (buffer for buffer in buffers_written(fetch) if buffer.scope == "local")
    inside = set(map(id, walk(fetch)))
    escapes = any(id(a.stmt) not in inside for buffer in private for a in sharing.uses[buffer])
    if sharing.on_gpu and (has_threads or (idle and escapes)):
        why = f"only one thread runs this atomic, but others would need {fetch.var.name}"
        instead = f'store {fetch.var.name} to "shared" memory in a block of its own, and read that'
        raise build_error(sharing.func, fetch, why, instead)


def _is_shared_out(stmt: Stmt) -> bool:
    if isinstance(stmt, For | Block):
        return any(annotation(stmt, key) for key in (DISTRIBUTE, TENSORIZE))
    return isinstance(stmt, Store | Let) and any(x.is_fragment for x in buffers_in(stmt))
