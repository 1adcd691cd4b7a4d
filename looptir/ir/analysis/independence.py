"""Whether a loop's iterations may run at the same time."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence

from looptir.ir.analysis.access import Access, Site, accesses, by_buffer, common_loops, sites
from looptir.ir.analysis.accumulation import (
    is_scattered_accumulation,
    meet_atomically,
    unrepeatable,
)
from looptir.ir.analysis.coverage import (
    by_position,
    covers_box,
    mirrors,
    private_depth,
    private_stretch,
)
from looptir.ir.analysis.dependence import agreement, conflicts, outer_loops, prove_disjoint
from looptir.ir.analysis.verdict import Proved, Refuted, Unknown
from looptir.ir.arith import normalize
from looptir.ir.atomics import atomic_call
from looptir.ir.expr import Buffer, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import For, Let, Store
from looptir.ir.visit import buffers_written, loads, operands, path_to, variables


class Sharing(enum.Enum):
    """Why a buffer that a loop writes does not tie its iterations together."""

    DISJOINT = "each iteration has its own elements"
    PRIVATE = "each iteration reads only what it wrote, so each can have its own copy"
    REPEATED = "iterations that meet at an element store the same value, and none reads it"
    ATOMIC = "iterations meet at an element only through atomics"
    SCATTERED = "it accumulates where data say, which lowering does with atomics"


def classify_loop(
    func: PrimFunc, loop: For, everything: Sequence[Access] | None = None
) -> dict[Buffer, Sharing | Refuted | Unknown]:
    """For each buffer that `loop` writes: why its iterations are independent, or why not.

    `everything` is the function's accesses, for a caller that has them already.
    """
    if everything is None:
        everything = accesses(func.body, Site.of(func))
    answers: dict[Buffer, Sharing | Refuted | Unknown] = {}
    for buffer, found in by_buffer(everything).items():
        inside = [access for access in found if loop.var in access.site.loop_vars]
        if not any(access.is_write for access in inside):
            continue
        if is_private(func, found, loop.var):
            answers[buffer] = Sharing.PRIVATE
        elif isinstance(verdict := prove_disjoint(inside, loop.var), Proved):
            answers[buffer] = Sharing.DISJOINT
        elif buffer not in func.params and _is_reused(found, inside, loop.var):
            answers[buffer] = Sharing.PRIVATE
        elif _is_repeated(func, loop, inside):
            answers[buffer] = Sharing.REPEATED
        elif meet_atomically(inside, loop.var, outer_loops(inside[0], loop.var)):
            answers[buffer] = unrepeatable(func, inside) or Sharing.ATOMIC
        elif is_scattered_accumulation(inside, loop):
            answers[buffer] = unrepeatable(func, inside) or Sharing.SCATTERED
        else:
            answers[buffer] = verdict
    return answers


def _is_reused(found: Sequence[Access], inside: Sequence[Access], loop: Var) -> bool:
    """Whether it is private to the iterations, though other loops use it for their own values."""
    return len(inside) < len(found) and private_stretch(found, loop) is not None


def _is_repeated(func: PrimFunc, loop: For, inside: Sequence[Access]) -> bool:
    if not all(access.is_write for access in inside):
        return False
    same = outer_loops(inside[0], loop.var)
    return inside[0].buffer not in varying_buffers(func, loop) or stores_alike(inside, loop, same)


def is_private(func: PrimFunc, found: Sequence[Access], loop: Var) -> bool:
    """Whether each iteration of `loop` could have its own copy of the buffer of `found`."""
    if found[0].buffer in func.params or any(loop not in a.site.loop_vars for a in found):
        return False
    return private_depth(found) > len(outer_loops(found[0], loop))


def obstacle(
    func: PrimFunc,
    loop: For,
    everything: Sequence[Access] | None = None,
    with_atomics: bool = False,
) -> Refuted | Unknown | None:
    """Why the iterations of `loop` may not run at the same time, if they may not."""
    answers = classify_loop(func, loop, everything)
    reasons = [answer for answer in answers.values() if isinstance(answer, Refuted | Unknown)]
    reasons += (
        Unknown(f"which elements of {buffer.name} an iteration updates depends on data")
        for buffer, answer in answers.items()
        if answer is Sharing.SCATTERED and not with_atomics
    )
    return next((r for r in reasons if isinstance(r, Refuted)), reasons[0] if reasons else None)


def varying_buffers(func: PrimFunc, loop: For) -> set[Buffer]:
    """The buffers in which two iterations of `loop` may store different things or places.

    It follows values through the buffers that the loop writes, and so takes for granted that
    those pass nothing from one iteration to the next.
    """
    path = path_to(func.body, lambda stmt: isinstance(stmt, For) and stmt.var is loop.var)
    start = Site.of(func, path)
    steps = [(s, site) for s, site in sites(path[-1], start) if isinstance(s, Store | Let)]
    varying: set[Buffer | Var] = {loop.var}
    while True:
        before = len(varying)
        for stmt, site in steps:
            if _depends_on(stmt, site, start, varying):
                varying.add(stmt.buffer if isinstance(stmt, Store) else stmt.var)
        if len(varying) == before:
            return {member for member in varying if isinstance(member, Buffer)}


def _depends_on(
    stmt: Store | Let, site: Site, start: Site, varying: Collection[Buffer | Var]
) -> bool:
    if atomic_call(stmt):  # Each one counts, however alike they are.
        return True
    indices = stmt.indices if isinstance(stmt, Store) else ()
    extents = [loop.extent for loop in site.loops[len(start.loops) :]]
    exprs = [*map(site.resolve, (*indices, stmt.value, *extents)), *site.conditions]
    moving = (var for var in variables(*exprs) if site.loop_ranges.extents.get(var) != 1)
    return any(item in varying for item in (*moving, *(load.buffer for load in loads(*exprs))))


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
