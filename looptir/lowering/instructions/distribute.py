"""Spreading nests over threads: by who holds a fragment's elements, or else in coalesced order."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from looptir.ir import make
from looptir.ir.addressing import RegisterMap
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.arith import (
    ONE,
    Domain,
    Ranges,
    Sum,
    fact_to_expr,
    floordiv,
    floormod,
    simplify_condition,
    substitute_sum,
    to_expr,
)
from looptir.ir.expr import Buffer, Const, Expr, Var
from looptir.ir.layout import Fragment
from looptir.ir.stmt import (
    NOTHING,
    Distributed,
    For,
    If,
    Invoke,
    LoopKind,
    Stmt,
    Store,
    unrolled,
)
from looptir.ir.visit import buffers_read, buffers_written, rewrite, substitute, walk
from looptir.lowering.instructions.matrix_moves import HeldElements, matrix_move
from looptir.lowering.instructions.vector_width import vector_width
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.mapping.guards import drop_known_guards
from looptir.lowering.threads import WARP
from looptir.lowering.walks import is_in_memory, replace_outermost, when

_MOST_UNROLLED = 32


def distribute_nests(kernel: KernelIR) -> KernelIR:
    def spread(stmt: Stmt, site: Site) -> Stmt | None:
        if not isinstance(stmt, Distributed):
            return None
        loops, body = peel(stmt)
        inside = site
        for loop in loops:
            if not inside.normalize(loop.extent).variables <= inside.loop_ranges.sizes:
                why = f"the extent of {loop.var.name} changes from one iteration to the next"
                raise kernel.error(stmt, why, "distribute a rectangular nest")
            inside = inside.inside(loop)
        variables = [loop.var for loop in loops]
        if stmt.across is None:
            return _by_fragment(kernel, stmt, variables, body, inside)
        return _coalesced(kernel, stmt, variables, body, inside)

    return kernel.with_body(replace_outermost(kernel.body, kernel.site, spread))


def peel(block: Distributed) -> tuple[list[For], Stmt]:
    """The loops to distribute, and their body with any guards between them moved into it."""
    loops: list[For] = []
    guards: list[Expr] = []
    body = block.body
    while len(loops) != block.depth:
        if isinstance(body, For):
            loops.append(body)
            body = body.body
        elif isinstance(body, If) and body.otherwise is None:
            guards.append(body.condition)
            body = body.then
        else:
            break
    return loops, when(make.all_of(guards), body)


def _digits(loops: Sequence[Var], position: Sum, ranges: Ranges) -> dict[Var, Sum]:
    """The values of nested loops at a position of the loop that they would fuse into."""
    values = {}
    for loop in reversed(loops[1:]):
        values[loop] = floormod(position, ranges.extents[loop], ranges)
        position = floordiv(position, ranges.extents[loop], ranges)
    return {**values, **dict.fromkeys(loops[:1], position)}


def _assigned(body: Stmt, values: dict[Var, Sum], ranges: Ranges) -> Stmt:
    exprs = {var: to_expr(value, ranges) for var, value in values.items()}
    return drop_known_guards(substitute(body, exprs), ranges)


def _coalesced(
    kernel: KernelIR, block: Distributed, loops: list[Var], body: Stmt, site: Site
) -> Stmt:
    """Neighbouring threads take neighbouring vectors of the innermost loop."""
    axes = [axis for axis in kernel.threads.axes if axis.var in (block.across or ())]
    count = math.prod(axis.size for axis in axes)
    total = math.prod((site.loop_ranges.extents[loop] for loop in loops), start=ONE)
    loops = _in_memory_order(loops, body, site)
    width = _widest_vector(loops[-1], body, site) if loops else 1
    while width > 1 and not total.terms and total.const < width * count and width > 4:
        width //= 2  # Rather keep every thread busy.

    step, element = Var("step"), Var("element")
    steps = floordiv(total + width * count - 1, width * count, site.loop_ranges)
    ranges = site.ranges.with_loops({step: steps, element: Sum.of(width)})
    thread = kernel.threads.number(axis.var for axis in axes)
    position = (Sum({step: count * (steps != 1)}) + thread) * width + Sum({element: width > 1})
    inside = simplify_condition(fact_to_expr(total - 1 - position, ranges), ranges)
    stmt = _assigned(when(inside, body), _digits(loops, position, ranges), ranges)
    if width > 1:
        stmt = For(element, Const(width), stmt, LoopKind.VECTORIZED)
    short = not steps.terms and steps.const <= _MOST_UNROLLED
    return For(step, to_expr(steps, ranges), stmt, LoopKind.UNROLLED if short else LoopKind.SERIAL)


def _in_memory_order(loops: list[Var], body: Stmt, site: Site) -> list[Var]:
    """After a transpose is inlined, global memory runs along another loop. That one goes last."""
    moving = {loop for loop in loops if site.loop_ranges.extents[loop] != 1}
    found = (a for a in accesses(body, site) if a.buffer.scope == "global" and a.indices)
    along = [a.indices[-1].variables & moving for a in found if moving <= a.variables]
    common = set(along[0]).intersection(*along) if along else set()
    if len(common) != 1 or any(loops[-1] in used for used in along):
        return loops
    return sorted(loops, key=lambda loop: loop in common)


def _widest_vector(loop: Var, body: Stmt, site: Site) -> int:
    """The widest vector that any global access allows; with none, any shared one."""
    extent = site.loop_ranges.extents[loop]
    found = [access for access in accesses(body, site) if loop in access.variables]
    in_global = [access for access in found if access.buffer.scope == "global"]
    chosen = in_global or [access for access in found if access.buffer.is_shared]
    widths = (vector_width(a.buffer, a.indices, loop, extent, site.loop_ranges)[0] for a in chosen)
    return max(widths, default=1)


def _by_fragment(
    kernel: KernelIR, block: Distributed, loops: list[Var], body: Stmt, site: Site
) -> Stmt:
    """Each thread runs the iterations whose fragment element it holds."""
    found = [access for access in accesses(body, site) if access.buffer.is_fragment]
    anchor = anchor_of(found, loops)
    held = RegisterMap(anchor.buffer, site.loop_ranges)
    for write in (access for access in found if access.is_write and not block.partial):
        if replica_bits(write.buffer) & ~held.layout.replica_bits:
            raise kernel.error(
                block,
                f"several threads hold each element of {write.buffer.name}, and only the one that "
                f"holds the element of {anchor.buffer.name} would store it",
                f"reduce by one update, such as a sum or a maximum; or cache_read "
                f'{anchor.buffer.name} to "shared"',
            )
    numbers = [held.thread(anchor.indices), held.register(anchor.indices)]
    domain = Domain.of(loops, numbers, (), site.loop_ranges).in_digits()
    thread, register = domain.values
    lane = kernel.threads.lane.var

    moving, base = thread.partition(lambda atom: atom in domain.loops)
    inner = set(anchor.site.loop_vars) - set(site.loop_vars)
    if (
        not base.variables.isdisjoint([*domain.loops, *inner])
        or min(moving.terms.values(), default=1) < 0
        or len(domain.originals) < len(loops)
    ):
        raise kernel.error(
            block,
            f"the iterations that one thread holds of {anchor.buffer.name} are not a regular "
            "part of this nest: it reduces over them, or starts in the middle of a tile",
            "give a reduction a nest of its own, with one operator such as + or max; or go "
            f'through shared memory: cache_read {anchor.buffer.name} to "shared"',
        )
    others = [loop for loop in domain.loops if loop not in moving.terms]
    if any(domain.extent(loop).terms for loop in others):
        why = "a nest on a fragment needs constant extents, since registers have no addresses"
        raise kernel.error(block, why, "split it by constants")
    others.sort(key=lambda loop: -(register.terms.get(loop) or math.inf))
    count = math.prod(domain.extent(loop).const for loop in others)
    slot = Var("slot")
    ranges = domain.ranges.with_loops({slot: Sum.of(count)}).with_facts(site.ranges.facts)
    values = _solve(moving, Sum.of(lane) - base, ranges) | _digits(others, Sum.of(slot), ranges)

    first = RegisterMap(anchor.buffer, ranges).first_replica(Sum.of(lane))
    mine = substitute_sum(thread, values, ranges) - first
    if first != Sum.of(lane):
        body = _stored_once(kernel, block, body, is_first_replica(anchor.buffer, lane))
    takes_part = _all_hold([mine, -mine], ranges)
    facts = [substitute_sum(guard, values, ranges) for guard in domain.guards]
    facts += [domain.extent(digit) - 1 - values[digit] for digit in values if digit in moving.terms]
    originals = {v: substitute_sum(x, values, ranges) for v, x in domain.originals.items()}
    body = _assigned(when(_all_hold(facts, ranges), body), originals, ranges)
    elements = HeldElements(slot, count, body, ranges)

    if _is_warp_wide(mine, lane, ranges) and (code := matrix_move(kernel, elements)):
        return when(takes_part, code)
    if block.needs_ldmatrix:
        raise kernel.error(
            block,
            "ldmatrix reads rows of 16 aligned bytes, and this tile's rows in shared memory are "
            "not so, or run along the other dimension of 8-bit elements",
            "keep storage_align's offset and the tile's start at multiples of 16 bytes, "
            "or distribute the nest, which loads element by element",
        )
    is_plain = bool(others) and not any(isinstance(node, Invoke) for node in walk(body))
    run = domain.extent(others[-1]).const if is_plain else 1
    return when(takes_part, _in_runs(elements, math.gcd(run, 16)))


def anchor_of(found: Sequence[Access], loops: Collection[Var]) -> Access:
    """Of a nest's accesses to fragments, the one whose holders run it."""

    def rank(access: Access) -> tuple[int, ...]:
        moving = {var for index in access.indices for var in index.variables}
        used = (len(each.intersection(loops)) for each in (moving, access.variables))
        return (*used, -replica_bits(access.buffer).bit_count(), access.is_write)

    return max(found, key=rank)


def replica_bits(buffer: Buffer) -> int:
    return buffer.layout.replica_bits if isinstance(buffer.layout, Fragment) else 0


def is_first_replica(buffer: Buffer, lane: Var) -> Expr:
    return make.equal(make.binary("&", lane, replica_bits(buffer)), 0)


def _stored_once(kernel: KernelIR, block: Distributed, body: Stmt, is_first: Expr) -> Stmt:
    """Every replica keeps its registers up to date, and the first one writes memory."""
    stored = [buffer for buffer in buffers_written(body) if is_in_memory(buffer)]
    if len(stored) == len(buffers_written(body)):
        return when(is_first, body)

    def is_to_memory(stmt: Stmt) -> bool:
        return isinstance(stmt, Store) and stmt.buffer in stored

    of_all = rewrite(body, lambda x: NOTHING if is_to_memory(x) else x)
    for buffer in (buffer for buffer in stored if buffer in buffers_read(of_all)):
        why = f"all threads that hold an element would read {buffer.name} while one writes it"
        raise kernel.error(block, why, f"store to {buffer.name} in a nest of its own")
    return rewrite(body, lambda x: If(is_first, x) if is_to_memory(x) else x)


def _all_hold(facts: Sequence[Sum], ranges: Ranges) -> Expr:
    return make.all_of(fact_to_expr(fact, ranges) for fact in facts if not ranges.proves(fact))


def _is_warp_wide(value: Sum, lane: Var, ranges: Ranges) -> bool:
    """Whether all threads of a warp agree on it."""
    warp, member = Var("warp"), Var("member")
    extents = {warp: floordiv(ranges.extents[lane], WARP, ranges), member: Sum.of(WARP)}
    split = {lane: Sum({warp: WARP, member: 1})}
    return member not in substitute_sum(value, split, ranges.with_loops(extents)).variables


def _solve(digits: Sum, number: Sum, ranges: Ranges) -> dict[Var, Sum]:
    """The values of the variables of `digits` that make it equal `number`, if any do."""
    values: dict[Var, Sum] = {}
    weights = sorted(digits.terms.items(), key=lambda term: -term[1])
    for var, weight in weights:
        assert isinstance(var, Var)
        # Wrapping keeps a thread that has no part in the nest from carrying into other digits.
        room = 1 << (ranges.extents[var].const - 1).bit_length()
        values[var] = floormod(floordiv(number, weight, ranges), room, ranges)
        number = floormod(number, weight, ranges)
    return values


def _in_runs(elements: HeldElements, width: int) -> Stmt:
    """Neighbouring registers often hold neighbouring elements, which can move as one vector."""
    run, element = Var("run"), Var("element")
    runs = elements.count // width
    ranges = elements.ranges.with_loops({run: Sum.of(runs), element: Sum.of(width)})
    slot = Sum({run: width, element: 1})
    body = _assigned(elements.body, {elements.slot: slot}, ranges)
    kind = LoopKind.VECTORIZED if width > 1 else LoopKind.UNROLLED
    return unrolled(run, runs, For(element, Const(width), body, kind))
