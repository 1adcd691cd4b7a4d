"""Whether writes cover reads: what a read gets has been written, and in which iteration."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from looptir.ir.analysis.access import Access, Site, accesses, common_loops, init_condition
from looptir.ir.analysis.dependence import (
    init_comes_first,
    outer_loops,
    prove_pair_disjoint,
)
from looptir.ir.analysis.empty import with_or_without_terms
from looptir.ir.analysis.indirect import changing_between
from looptir.ir.analysis.instances import (
    Instances,
    Points,
    element_ids,
    instances,
    number_rows,
    relevant_loops,
)
from looptir.ir.analysis.region import exact_image, whole
from looptir.ir.analysis.verdict import PROVED, Proved, Refuted, Unknown, Verdict
from looptir.ir.arith import Ranges, Sum, atom_variables, substitute_sum, to_expr
from looptir.ir.arith.normal import Atom, Div, Mod
from looptir.ir.dtype import INT64
from looptir.ir.expr import TRUE, Const, Var
from looptir.ir.function import PrimFunc
from looptir.ir.make import conjuncts, constant_of
from looptir.ir.stmt import NOTHING, AxisKind, Block, For, If, Let, Seq, Stmt, statements
from looptir.ir.visit import buffers_written, children, loads, path_to, variables


def is_overwritten(func: PrimFunc, found: Sequence[Access]) -> bool:
    """Whether one write certainly reaches every element, and each read finds a written one.

    `found` are a function's accesses to one buffer, in the order of the text.
    """
    buffer, site = found[0].buffer, Site.of(func).inside(func.body)
    point = tuple(Var(f"ax{axis}", extent.dtype) for axis, extent in enumerate(buffer.shape))
    for var, extent in zip(point, buffer.shape, strict=True):
        site = site.inside(For(var, extent, NOTHING))
    everything = Access(buffer, point, False, NOTHING, site)
    writes: list[Access] = []
    for access in (*found, everything):
        if access.is_write:
            writes.append(access)
        elif not any(
            covers(write, access, len(common_loops([write, access])))
            or covering_depth(write, access)
            for write in writes
        ):
            return False
    return True


def prove_written(read: Access, found: Sequence[Access]) -> Verdict:
    """`found` are the accesses to the buffer, `read` among them, in the order of the text."""
    if read.buffer not in read.site.allocated:
        return PROVED
    earlier = found[: found.index(read)]
    writes = [access for access in found if access.is_write]
    for write in (write for write in writes if write in earlier):
        if covers(write, read, len(common_loops([write, read]))):
            return PROVED
    name = read.buffer.name
    unknown = Unknown(f"some element of {name} may be read before anything has written it")
    shared = [[loop.var for loop in common_loops([write, read])] for write in writes]
    wanted = instances(read, max(shared, key=len, default=[]))
    if wanted is None:
        return unknown
    missing, complete = np.ones(wanted.count, bool), wanted.complete
    for write, loops in zip(writes, shared, strict=True):
        written = instances(write, loops)
        if written is None or written.clipped:
            return unknown
        depth = read.site.allocated[read.buffer]
        missing &= ~_finds_written(wanted, written, loops, depth, write in earlier)
        complete &= written.complete
    if missing.any():
        element = wanted.element(int(missing.argmax()), name)
        return Refuted(f"{element} would be read before anything has written it")
    return PROVED if complete else unknown


def _finds_written(
    reads: Instances, writes: Instances, loops: Sequence[Var], depth: int, in_text: bool
) -> Points:
    """For each read, whether one of the writes came first. `depth` loops renew the buffer."""
    counts = (reads.count, writes.count)
    read_ids, write_ids = element_ids(reads, writes, loops[:depth])
    times = number_rows([reads.loops[v] for v in loops], [writes.loops[v] for v in loops], counts)
    first = np.full(len(times), len(times))
    np.minimum.at(first, write_ids, times[reads.count :])
    lead: Points = times[: reads.count] - first[read_ids]
    return lead >= 0 if in_text else lead > 0


def private_depth(found: Sequence[Access], alone: bool = True) -> int:
    """How many of the loops around all of `found` could each have a fresh copy of the buffer.

    `found` is every access to a buffer that is no parameter, in program order. A loop qualifies if
    it and those outside it pass no value from one iteration to another through the buffer. Unless
    they are `alone`, others have written it too, so a read must find a write among these.
    """
    loops = [loop.var for loop in common_loops(found)]
    fresh = found[0].site.allocated.get(found[0].buffer, 0)
    depth = len(loops)
    writes = [access for access in found if access.is_write]
    for position, read in enumerate(found):
        if read.is_write:
            continue
        covered = fresh
        for write in found[:position]:
            if write.is_write and covered < depth:
                covered = max(covered, covering_depth(write, read))
        if covered == fresh < depth:
            covered = max(covered, _set_in_every_case(read, writes), _set_in_pieces(read, found))
        while (
            alone
            and covered < depth
            and all(
                isinstance(prove_pair_disjoint(w, read, loops[covered], loops[:covered]), Proved)
                for w in writes
            )
        ):
            covered += 1
        depth = min(depth, covered)
    return depth


def _set_in_every_case(read: Access, writes: Sequence[Access]) -> int:
    """`covering_depth`, for writes that share a branch with the read, or are in both of one."""
    if not read.site.loops or not any(write.site.conditions for write in writes):
        return 0

    def sets(stmt: Stmt, site: Site, depth: int) -> bool:
        is_open = isinstance(stmt, Block) and stmt.predicate == TRUE and not stmt.init
        if isinstance(stmt, If) and stmt.otherwise is not None:
            return all(sets(side, site, depth) for side in children(stmt))
        if is_open or isinstance(stmt, Seq | Let):
            return any(sets(child, site.inside(stmt, child), depth) for child in children(stmt))
        own = (x for x in accesses(stmt, site) if x.is_write and x.buffer is read.buffer)
        return read.buffer in buffers_written(stmt) and any(covers(x, read, depth) for x in own)

    path = path_to(read.site.loops[0], lambda stmt: stmt is read.stmt)
    for end in reversed(range(1, len(path))):
        loops = tuple(stmt for stmt in path[:end] if isinstance(stmt, For))
        site = replace(read.site, loops=loops, conditions=())
        earlier = takewhile(partial(operator.is_not, path[end]), statements(path[end - 1]))
        if isinstance(path[end - 1], Seq) and any(sets(x, site, len(loops)) for x in earlier):
            return len(loops)
    return 0


def _set_in_pieces(read: Access, found: Sequence[Access]) -> int:
    """`covering_depth`, for a small buffer that several stores fill between them."""
    writes = [access for access in found if access.is_write]
    size = math.prod(constant_of(extent) or math.inf for extent in read.buffer.shape)
    if len(writes) < 2 or size > _MOST_LISTED or any(write.site.in_init for write in writes):
        return 0
    around = [loop.var for loop in common_loops(found)]
    listed = []
    for write in writes:
        shared = [loop.var for loop in common_loops([write, read])]
        loops = [*relevant_loops(around, write, read), *shared[len(around) :]]
        listed.append((write, loops, len(loops) - len(shared) + len(around)))
    wanted = instances(read, {var for _, loops, _ in listed for var in loops})
    if wanted is None or not wanted.complete:
        return 0
    missing = np.ones(wanted.count, bool)
    for write, loops, depth in listed:
        if (written := instances(write, loops)) is not None and written.complete:
            in_text = found.index(write) < found.index(read)
            missing &= ~_finds_written(wanted, written, loops, depth, in_text)
    return 0 if missing.any() else len(around)


def private_stretch(found: Sequence[Access], loop: Var) -> list[Access] | None:
    """The accesses under `loop`, if they share a scratch buffer, but no value, with the others.

    `found` are all of the buffer's. Those under the loop could then have a buffer of their own.
    """
    inside = [access for access in found if loop in access.site.loop_vars]
    depth = len(outer_loops(inside[0], loop))

    def gets_earlier_write(read: Access, stretch: Sequence[Access], least: int) -> bool:
        writes = [access for access in stretch[: stretch.index(read)] if access.is_write]
        return _set_in_every_case(read, writes) > least or any(
            _initializes(write, read)
            or (
                (shared := len(common_loops([write, read]))) >= least
                and covers(write, read, shared)
            )
            for write in writes
        )

    first, last = found.index(inside[0]), found.index(inside[-1])
    for stretch in (found[:first], found[last + 1 :]):
        for read in (access for access in stretch if not access.is_write):
            shared = len(common_loops([read, inside[0]]))
            if (shared or stretch[0] is not found[0]) and not gets_earlier_write(
                read, stretch, shared
            ):
                return None
    return inside if private_depth(inside, alone=False) > depth else None


def covering_depth(write: Access, read: Access) -> int:
    """How many outer loops are certainly in the same iteration when `write` fills what `read` gets.

    `write` stands earlier in the text. The answer is 0 if nothing can be shown.
    """
    if _initializes(write, read):
        reduce_values = [axis.var for axis in write.block.axes if axis.kind is AxisKind.REDUCE]
        feeding = variables(*map(write.site.resolve, reduce_values))
        extents, loops = write.site.loop_ranges.extents, write.site.loop_vars
        moving = [n for n, var in enumerate(loops) if var in feeding and extents[var] != 1]
        return min(moving, default=len(loops)) if init_comes_first(write) else 0
    depth = len(common_loops([write, read]))
    return depth if covers(write, read, depth) else 0


def covers(write: Access, read: Access, depth: int) -> bool:
    """Whether, within one iteration of the `depth` outer loops, `write` stores all `read` loads."""
    if covers_box(write, read, depth) or mirrors(write, read, depth):
        return True
    running = {*write.site.loop_vars[depth:], *read.site.loop_vars[depth:]}
    renumbered = by_position([write, read], running)
    return renumbered is not None and covers_box(renumbered[0], renumbered[1], depth)


def mirrors(write: Access, read: Access, depth: int) -> bool:
    """`covers`, for a write whose inner loops, indices and guards are those of the read."""
    ranges = read.site.loop_ranges
    ours, theirs = (
        [var for var in site.loop_vars[depth:] if site.loop_ranges.extents[var] != 1]
        for site in (write.site, read.site)
    )
    guards, others = write.site.guards
    extents = [write.site.loop_ranges.extents[var] for var in ours]
    sums = [value for value in (*write.indices, *guards, *extents) if value.reads_memory]
    if others or (sums and not _are_steady(sums, write, read)):
        return False
    if extents != [ranges.extents[var] for var in theirs]:
        return False
    renamed = {var: Sum.of(other) for var, other in zip(ours, theirs, strict=True)}
    indices = tuple(substitute_sum(index, renamed, ranges) for index in write.indices)
    needed = (substitute_sum(guard, renamed, ranges) for guard in guards)
    return indices == read.indices and all(
        guard in read.site.guards[0] or read.site.ranges.proves(guard) for guard in needed
    )


def _are_steady(sums: Sequence[Sum], write: Access, read: Access) -> bool:
    """Whether the data in them are the same for both accesses."""
    changing = changing_between(write, read)
    exprs = [to_expr(value, write.site.loop_ranges) for value in sums]
    if changing is None or any(var.dtype.is_float for var in variables(*exprs)):
        return False
    return not any(load.buffer in changing for load in loads(*exprs))


def covers_box(write: Access, read: Access, depth: int) -> bool:
    """`covers`, for a write whose elements form a box."""
    image = exact_image(write.indices, write.site, write.site.loop_vars[depth:])
    if image is None:
        return False
    # A read outside its buffer is undefined with or without the write.
    limits = whole(read.buffer, read.site.loop_ranges)
    site, point = read.site, list(read.indices)
    for axis in (axis for axis, index in enumerate(read.indices) if index.reads_memory):
        site = site.inside(For(anywhere := Var("any", INT64), read.buffer.shape[axis], NOTHING))
        point[axis] = site.normalize(anywhere)
    inside = [limit.extent - 1 - index for limit, index in zip(limits, point, strict=True)]
    # Where the read runs, none of its loops is empty.
    running = [extent - 1 for extent in read.site.loop_ranges.extents.values() if extent.terms]
    return image.contains(point, site, [*point, *inside, *running])


def _initializes(write: Access, read: Access) -> bool:
    """Whether `write` is the unconditional init of the element that its own block updates."""
    if not write.site.in_init or read.site.in_init or not read.site.blocks:
        return False
    if write.block.uid != read.block.uid:
        return False
    starts = conjuncts(write.site.resolve(init_condition(write.block)))
    plain = all(c in starts or c in read.site.conditions for c in write.site.conditions)
    return plain and write.indices == read.indices and write.site.loop_vars == read.site.loop_vars


def prove_covered(write: Access, read: Access, depth: int) -> Verdict:
    """In each iteration of `depth` outer loops, `write` reaches every element that `read` does.

    A refutation names the element that it misses.
    """
    if (always := with_or_without_terms(read)) is not read:
        if write.site.blocks and write.block is read.block and not write.site.in_init:
            return Unknown(f"the elements of {read.buffer.name} that get no term")
        read = always
    if covers(write, read, depth):
        return PROVED
    same = relevant_loops(write.site.loop_vars[:depth], write, read)
    written, wanted = instances(write, same), instances(read, same)
    name = read.buffer.name
    if written is not None and wanted is not None and written.complete:
        have, need = element_ids(written, wanted, same)
        missing = ~np.isin(need, have)
        if missing.any():
            row = int(missing.argmax())
            where = f" at {wanted.at(row, same)}" if same else ""
            return Refuted(wanted.element(row, name) + where)
        if wanted.complete:
            return PROVED
    return Unknown(f"some element of {name}")


_MOST_LISTED = 1024
_POSITION = Sum.of(Var("position", INT64))
_UNLIMITED = Const(1 << 62, INT64)


@dataclass(frozen=True, slots=True)
class _Digits:
    pattern: tuple[Sum, ...]  # the part of each index that is digits, over `_POSITION`
    indices: tuple[Sum, ...]  # the other parts, with the position at `axis`
    axis: int  # a new last one, if no dimension has room


def by_position(found: Sequence[Access], running: Collection[Var]) -> list[Access] | None:
    """The accesses to one buffer, with the position that `running` move in place of its digits.

    `fuse` leaves indices such as `(p // n, p % n)`. A run of positions is no box of elements, least
    of all when `n` is symbolic, but indexed by the position itself it is one.

    None unless they all cut a position in the same way. Equal new indices mean one element; but
    one element has several positions if a digit is missing, as in a broadcast.
    """
    each = [_digits(access.indices, running, access.site.loop_ranges) for access in found]
    cuts = [digits for digits in each if digits is not None]
    if len(cuts) < len(each) or any(
        (d.pattern, d.axis) != (cuts[0].pattern, cuts[0].axis) for d in cuts
    ):
        return None
    shape = list(found[0].buffer.shape)
    shape[cuts[0].axis : cuts[0].axis + 1] = [_UNLIMITED]
    buffer = replace(found[0].buffer, shape=tuple(shape))
    renumbered = []
    for access, digits in zip(found, cuts, strict=True):
        indices = tuple(to_expr(index, access.site.loop_ranges) for index in digits.indices)
        renumbered.append(replace(access, buffer=buffer, written_indices=indices))
    return by_position(renumbered, running) or renumbered


def _digits(indices: Sequence[Sum], running: Collection[Var], ranges: Ranges) -> _Digits | None:
    position = _position(indices, running)
    if position is None or position.reads_memory or ranges.interval(position)[0] < 0:
        return None
    pattern, rests = [], []
    for index in indices:
        digits, rest = index.partition(lambda atom: _abstracted(atom, position))
        if digits.terms and (min(digits.terms.values()) < 0 or ranges.interval(rest)[0] < 0):
            return None
        terms = (Sum.of(_abstracted(atom, position) or 0) * c for atom, c in digits.terms.items())
        pattern.append(sum(terms, Sum()))
        rests.append(rest)
    if not (cut := [axis for axis, digits in enumerate(pattern) if digits.terms]):
        return None
    # The normal form may have taken a low digit out, as in `p % 25 * 4 + lane`.
    axis = next((axis for axis in cut if rests[axis] != 0), cut[-1])
    step = min(pattern[axis].terms.values())
    if not ranges.proves_within(rests[axis], step):
        return _Digits(tuple(pattern), (*rests, position), len(rests))
    rests[axis] += position * step
    return _Digits(tuple(pattern), tuple(rests), axis)


def _position(indices: Sequence[Sum], running: Collection[Var]) -> Sum | None:
    """The innermost dividend that changes as the loops run."""
    for atom in (atom for index in indices for atom in index.terms):
        if isinstance(atom, Div | Mod) and not atom_variables(atom).isdisjoint(running):
            inner = atom.source.atom
            if isinstance(inner, Div | Mod):
                return _position([atom.source], running)
            return atom.source
    return None


def _abstracted(atom: Atom | None, position: Sum) -> Atom | None:
    """A digit of `position` as the same digit of `_POSITION`; None for any other atom."""
    if not isinstance(atom, Div | Mod):
        return None
    if atom.source == position:
        return type(atom)(_POSITION, atom.divisor)
    inner = _abstracted(atom.source.atom, position)
    return None if inner is None else type(atom)(Sum.of(inner), atom.divisor)
