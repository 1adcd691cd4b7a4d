"""The two factors of a block that sums products."""

from __future__ import annotations

from dataclasses import replace

from looptir.ir import make
from looptir.ir.analysis.reducers import block_updates
from looptir.ir.dtype import DType
from looptir.ir.expr import Binary, Cast, Expr, Load
from looptir.ir.stmt import Block, Store


def factors_of(block: Block) -> tuple[Expr, Expr] | None:
    """`a` and `b` of `C[...] += a * b`, each without the casts that only widen it."""
    if not isinstance(block.body, Store) or block_updates(block) is None:
        return None
    product = _product(block.body)
    if product is None:
        return None
    a, b = _narrowest(product.a), _narrowest(product.b)
    return _beside(a, b), _beside(b, a)


def _narrowest(factor: Expr) -> Expr:
    """A cast from fp8 to a 16-bit float stays, since it asks for that type's tensor cores."""
    while isinstance(factor, Cast) and _holds(factor.dtype, factor.value.dtype):
        if factor.dtype.is_float and factor.dtype.bits == 16:
            break
        factor = factor.value
    return factor


def _beside(factor: Expr, other: Expr) -> Expr:
    """A byte takes the 16-bit float type of the other factor, which holds all its values."""
    if not other.dtype.is_float or other.dtype.bits != 16 or factor.dtype == other.dtype:
        return factor
    byte = factor.value if isinstance(factor, Cast) and factor.dtype.bits >= 16 else factor
    return make.cast(other.dtype, byte) if byte.dtype.bits <= 8 else factor


def with_factor(store: Store, position: int, factor: Expr) -> Store:
    """`store`, which sums products, with one factor replaced."""
    product = _product(store)
    assert product is not None
    factors = [product.a, product.b]
    factors[position] = make.cast(product.dtype, factor)
    total = make.add(Load(store.buffer, store.indices), make.mul(*factors))
    return replace(store, value=total)


def unwidened(expr: Expr) -> Expr:
    while isinstance(expr, Cast) and _holds(expr.dtype, expr.value.dtype):
        expr = expr.value
    return expr


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of another of the same kind."""
    if wide.bits <= narrow.bits or wide.is_float != narrow.is_float:
        return False
    return wide.is_float or wide.lowest <= narrow.lowest


def _product(store: Store) -> Binary | None:
    if not isinstance(total := store.value, Binary) or total.op != "+":
        return None
    for old, term in ((total.a, total.b), (total.b, total.a)):
        if old == Load(store.buffer, store.indices) and isinstance(term, Binary) and term.op == "*":
            return term
    return None
