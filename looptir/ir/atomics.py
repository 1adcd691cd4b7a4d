"""Atomic updates. In sequence each is a plain store, so analyses see its read and its write.

One is `A[i] = Call(op, (A[i], operands...))`. A name that is bound to `A[i]` just before it gets
the value that it replaces, in the same indivisible step.
"""

from __future__ import annotations

from looptir.ir import make
from looptir.ir.dtype import DType
from looptir.ir.expr import Address, Buffer, Call, Expr, Load
from looptir.ir.scalar import ATOMIC_OPERATORS, COMPARE_AND_SWAP, EXCHANGE
from looptir.ir.stmt import Let, Stmt, Store, statements
from looptir.ir.visit import variables, walk

# Only lowering makes this: (first element, &terms[0], count). It also puts, after the operands of
# any other, the address that receives the old value.
VECTOR_ADD = "atomic_add_vector"
ATOMICS = frozenset((*ATOMIC_OPERATORS, EXCHANGE, COMPARE_AND_SWAP, VECTOR_ADD))
DETERMINISTIC = "deterministic"  # an attribute of a function: no result may depend on timing


def misfit(op: str, dtype: DType) -> str | None:
    """Why there is no such atomic, if there is none."""
    if dtype.bits < 16:
        return f"atomics take elements of 16 bits or more, not {dtype}"
    if dtype.is_float and op not in ("atomic_add", "atomic_min", "atomic_max", EXCHANGE):
        return f"T.{op} needs integers, not {dtype}"
    return None


def atomic_store(op: str, element: Load, *operands: Expr) -> Store:
    return Store(element.buffer, element.indices, Call(op, (element, *operands), element.dtype))


def atomic_call(stmt: Stmt) -> Call | None:
    value = stmt.value if isinstance(stmt, Store) else None
    return value if isinstance(value, Call) and value.op in ATOMICS else None


def has_atomics(stmt: Stmt) -> bool:
    return any(map(atomic_call, walk(stmt)))


def fetched_from(stmt: Stmt) -> Store | None:
    """The atomic whose old value `stmt` binds."""
    first = statements(stmt.body)[:1] if isinstance(stmt, Let) else ()
    if isinstance(stmt, Let) and first and isinstance(store := first[0], Store):
        call = atomic_call(store)
        if call and call.args[0] == stmt.value and stmt.var not in variables(call):
            return store
    return None


def receiver_of(stmt: Stmt) -> Buffer | None:
    """In a kernel, the scalar that gets an atomic's old value."""
    call = atomic_call(stmt)
    return call.args[-1].buffer if call and isinstance(call.args[-1], Address) else None


def new_value(op: str, old: Expr, *operands: Expr) -> Expr:
    """What an atomic stores."""
    if op == COMPARE_AND_SWAP:
        return make.select(make.equal(old, operands[0]), operands[1], old)
    return operands[0] if op == EXCHANGE else make.binary(ATOMIC_OPERATORS[op], old, operands[0])


def is_exact(op: str, dtype: DType) -> bool:
    """Whether any order of such updates leaves the same bits."""
    return op in ATOMIC_OPERATORS and not (op == "atomic_add" and dtype.is_float)
