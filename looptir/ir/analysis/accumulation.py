"""Updates that may meet at an element in any order: atomics, and what can be made one."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.ir import atomics, visit
from looptir.ir.analysis.access import Access
from looptir.ir.analysis.dependence import conflicts, prove_pair_disjoint
from looptir.ir.analysis.reducers import as_update
from looptir.ir.analysis.verdict import Proved, Refuted
from looptir.ir.arith.normal import depends_on_data
from looptir.ir.expr import Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.scalar import ATOMIC_OPERATORS
from looptir.ir.stmt import For, Let, Stmt, Store

_ATOMIC_FOR = {operator: name for name, operator in ATOMIC_OPERATORS.items()}


def atomic_op(access: Access) -> str | None:
    """If the access is an atomic's own reading or writing of its element, which one."""
    store = atomics.fetched_from(access.stmt) or access.stmt
    call = atomics.atomic_call(store)
    if call is None or not isinstance(store, Store) or store.buffer is not access.buffer:
        return None
    others = visit.loads(*store.indices, *call.args[1:])
    return None if any(load.buffer is store.buffer for load in others) else call.op


def are_atomic(a: Access, b: Access) -> bool:
    """Whether they are atomics of one kind, whose author allows them any order."""
    return (op := atomic_op(a)) is not None and op == atomic_op(b)


def meet_atomically(inside: Sequence[Access], loop: Var, same: Sequence[Var]) -> bool:
    """Whether the iterations of `loop` share elements of a buffer only through atomics."""
    return any(map(atomic_op, inside)) and all(
        are_atomic(a, b) or isinstance(prove_pair_disjoint(a, b, loop, same), Proved)
        for a, b in conflicts(inside)
    )


def as_atomic(stmt: Stmt) -> Store | None:
    """An update such as `A[i] += x`, made atomic."""
    update = as_update(stmt)
    op = _ATOMIC_FOR.get(update.op) if update else None
    if not update or not op or atomics.misfit(op, update.store.buffer.dtype):
        return None
    element = Load(update.store.buffer, update.store.indices)
    return atomics.atomic_store(op, element, update.operand)


def is_scattered_accumulation(inside: Sequence[Access], loop: For) -> bool:
    """Whether `loop` only accumulates into a buffer, at elements that its data choose.

    A dense reduction is none, so it never gets atomics.
    """
    changing = visit.buffers_written(loop)

    def is_scattered(access: Access) -> bool:
        return any(
            loop.var in visit.variables(index)
            or any(var.dtype.is_float for var in visit.variables(index))
            or any(load.buffer in changing for load in visit.loads(index))
            for index in filter(depends_on_data, access.exprs)
        )

    ops = {_op_as_atomic(access) for access in inside}
    return len(ops) == 1 and None not in ops and all(map(is_scattered, inside))


def _op_as_atomic(access: Access) -> str | None:
    store = as_atomic(access.stmt)
    call = atomics.atomic_call(store) if store and store.buffer is access.buffer else None
    return call.op if call else atomic_op(access)


def is_unordered(inside: Sequence[Access]) -> bool:
    """Whether the order of these atomics, or of these updates as atomics, can show."""
    return any(
        isinstance(access.stmt, Let) or not atomics.is_exact(op, access.buffer.dtype)
        for access in inside
        if (op := _op_as_atomic(access))
    )


def unrepeatable(func: PrimFunc, inside: Sequence[Access]) -> Refuted | None:
    """Why a function that asks to be deterministic cannot have these atomics."""
    if not dict(func.attrs).get(atomics.DETERMINISTIC) or not is_unordered(inside):
        return None
    return Refuted(
        f"{func.name} is to be deterministic, and the order of the atomics on "
        f"{inside[0].buffer.name} could change its results"
    )
