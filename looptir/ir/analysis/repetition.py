"""Stores that reach an element more than once, as a broadcast under fused loops does."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from looptir.ir.analysis.access import Access, common_loops
from looptir.ir.analysis.dependence import agreement, conflicts, covers_box, mirrors
from looptir.ir.analysis.digits import by_position
from looptir.ir.arith import normalize
from looptir.ir.expr import Expr, Var
from looptir.ir.stmt import For, Store
from looptir.ir.visit import buffers_written, loads, operands


def stores_alike(found: Sequence[Access], nest: For, same: Collection[Var]) -> bool:
    """Whether `found`, a buffer's accesses in `nest`, are one store whose element gives its value.

    The runs that are compared agree on the loops `same`.
    """
    write, *others = found
    if others or not write.is_write or not isinstance(write.stmt, Store):
        return False
    value, changing = write.site.resolve(write.stmt.value), buffers_written(nest)
    if any(load.buffer in changing for load in loads(value, *write.exprs)):
        return False
    known = agreement(write, write, same)

    def is_settled(expr: Expr) -> bool:
        if expr.dtype.is_integer and not loads(expr):
            number = normalize(expr, write.site.loop_ranges)
            if known.equal(number, number):
                return True
        return not isinstance(expr, Var) and all(map(is_settled, operands(expr)))

    return is_settled(value)


def kept_by_position(found: Sequence[Access], running: Collection[Var]) -> list[Access] | None:
    """`by_position` of all accesses to a buffer, if each read would then get the same value."""
    renumbered = by_position(found, running)
    if renumbered is None:
        return None
    new = dict(zip(found, renumbered, strict=True))
    fixed = {var for access in found for var in access.site.loop_vars if var not in running}
    if all(
        all(map(agreement(a, b, fixed).equal, new[a].indices, new[b].indices))
        for a, b in conflicts(found)
    ):
        return renumbered
    write, *reads = found
    own = write.site.loops[len(common_loops(found)) :]
    if not own or any(read.is_write for read in reads) or not stores_alike([write], own[0], fixed):
        return None
    around = write.site.loop_vars[: -len(own)]
    return renumbered if all(_fills(new[write], new[read], around) for read in reads) else None


def _fills(write: Access, read: Access, around: Sequence[Var]) -> bool:
    """Whether `write` stores all that `read` loads, in each iteration of the loops around both."""
    if mirrors(write, read, len(around)):
        return True
    # One thread's positions have gaps. Those of all threads have none, and each tells its thread.
    extents = write.site.loop_ranges.extents.values()
    deciding = write.variables.union(*(extent.variables for extent in extents))
    for depth in reversed(range(len(around) + 1)):
        known = agreement(write, read, around[:depth])
        in_step = all(map(known.forces, deciding.intersection(around[depth:])))
        if in_step and covers_box(write, read, depth):
            return True
    return False
