"""What a block's instances do to its outputs, worked out from its accesses and not its labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from looptir.ir.analysis.access import Access, Site, accesses, by_buffer, common_loops
from looptir.ir.analysis.coverage import prove_covered
from looptir.ir.analysis.dependence import agreement, conflicts
from looptir.ir.analysis.instances import instances, number_rows
from looptir.ir.analysis.reducers import commute
from looptir.ir.analysis.verdict import Proved
from looptir.ir.arith import Agreement, Domain, Sum, substitute_sum
from looptir.ir.arith.normal import Apply
from looptir.ir.expr import Buffer, Var
from looptir.ir.stmt import NOTHING, Axis, AxisKind, Block, For, Let
from looptir.ir.visit import children, variables, variables_in, walk


def axis_probe(block: Block, site: Site, axes: Sequence[Axis] | None = None) -> Access:
    """The block's instances, as writes to a buffer with a dimension for each of `axes`."""
    axes = block.axes if axes is None else axes
    extents = tuple(site.resolve(axis.extent) for axis in axes)
    stand_in = Buffer(block.name, extents, Var("").dtype)
    return Access(stand_in, tuple(axis.var for axis in axes), True, block, site.inside(block))


@dataclass(frozen=True, eq=False)
class BlockInfo:
    """A block, and the site at which it stands."""

    block: Block
    site: Site

    @cached_property
    def accesses(self) -> list[Access]:
        """Of one instance, in terms of the axes. The init's are listed as if it always ran."""
        found = self._init_accesses + accesses(self.block.body, self.site.opened(self.block))
        return [a for a in found if all(a.buffer not in b.allocs for b in self._blocks_around(a))]

    @cached_property
    def _init_accesses(self) -> list[Access]:
        """Those of its own init. The init of a block inside it is an ordinary conditional store."""
        return accesses(self.block.init or NOTHING, self.site.opened(self.block))

    def _blocks_around(self, access: Access) -> tuple[Block, ...]:
        return access.site.blocks[len(self.site.blocks) :]

    @cached_property
    def outputs(self) -> dict[Buffer, list[Access]]:
        """The buffers that it writes, each with its reads and writes."""
        groups = by_buffer(self.accesses)
        return {b: found for b, found in groups.items() if any(a.is_write for a in found)}

    def running(self, access: Access) -> tuple[Var, ...]:
        """The axes, and the loops inside the block that are around `access`."""
        return access.site.loop_vars[len(self.site.loops) :]

    @cached_property
    def reduce_axes(self) -> list[Axis]:
        return [axis for axis in self.block.axes if axis.kind is AxisKind.REDUCE]

    @cached_property
    def folded_axes(self) -> list[Axis]:
        """The axes along which two instances may touch one element of an output."""
        pairs = [pair for found in self.outputs.values() for pair in conflicts(found)]
        known = [agreement(a, b, self.site.loop_vars) for a, b in pairs]
        return [axis for axis in self.block.axes if not all(k.forces(axis.var) for k in known)]

    @cached_property
    def is_reduction(self) -> bool:
        """Whether it has an init, and exactly its reduce axes choose no element."""
        reduced = {axis.var for axis in self.reduce_axes}
        touches = (access for found in self.outputs.values() for access in found)
        return (
            self.block.init is not None
            and all(axis.var in reduced for axis in self.folded_axes)
            and all(index.variables.isdisjoint(reduced) for a in touches for index in a.indices)
        )

    def old_value_reads(self, buffer: Buffer) -> list[Access]:
        """Its reads of an output that may get what was there before the block first ran."""
        found = self.outputs[buffer]
        return [
            read
            for position, read in enumerate(found)
            if not read.is_write and not any(self._fills(a, read) for a in found[:position])
        ]

    def _fills(self, write: Access, read: Access) -> bool:
        if not write.is_write:
            return False
        starting = self._init_accesses
        if write in starting and read not in starting and not self.is_reduction:
            return False
        return isinstance(prove_covered(write, read, len(common_loops([write, read]))), Proved)

    @cached_property
    def updated(self) -> list[Buffer]:
        """The outputs whose old contents matter."""
        return [buffer for buffer in self.outputs if self.old_value_reads(buffer)]

    @cached_property
    def commutes(self) -> bool:
        """Whether, the init apart, its instances may run in any order."""
        if not self.folded_axes:
            return True
        starting = self._init_accesses
        groups = [[a for a in found if a not in starting] for found in self.outputs.values()]
        started = [access.buffer for access in starting if not access.is_write]
        return all(commute(a, b) for found in groups for a, b in conflicts(found)) and not any(
            buffer in self.outputs for buffer in started
        )

    @cached_property
    def outer_variables(self) -> set[Var]:
        """The variables from outside that its init, its body or its axes' extents mention."""
        used = variables(*(axis.extent for axis in self.block.axes))
        used = used.union(*map(variables_in, children(self.block)))
        for stmt in walk(self.block):
            if isinstance(stmt, For | Let):
                used.discard(stmt.var)
            elif isinstance(stmt, Block):
                used.difference_update(axis.var for axis in stmt.axes)
        return used

    def ascends(self, depth: int) -> bool:
        """Whether the loops below `depth` take the folded axes in order, the last one fastest."""
        probe = axis_probe(self.block, self.site, self.folded_axes)
        loops = probe.site.loop_vars[depth:]
        atoms = (atom for index in probe.indices for atom in index.all_atoms())
        if any(isinstance(atom, Apply) and atom.coordinates for atom in atoms):
            return False
        domain = Domain.of(loops, probe.indices, (), probe.site.loop_ranges).in_digits()
        order: list[Var] = []
        for value in domain.values:
            own = [loop for loop in domain.loops if loop in value.variables]
            reach = Sum()
            for loop in reversed(own):
                step = value.coefficient(loop)
                if step is None or not domain.ranges.proves(step - 1 - reach):
                    return False
                reach += step * (domain.extent(loop) - 1)
            order += own
        return order == [loop for loop in domain.loops if loop in order]

    def keeps_order_of(self, old: BlockInfo, depth: int) -> bool:
        """Whether instances that meet at an element give the same result as in `old`'s loops."""
        if not old.folded_axes or (old.ascends(depth) and self.ascends(depth)):
            return True
        return old.commutes and (
            old.block.init is None
            or (old.is_reduction and old.starts_from_zero(depth) and self.starts_from_zero(depth))
        )

    @cached_property
    def reduction_depth(self) -> int:
        """How many loops are outside the first that feeds a reduce axis."""
        probe = axis_probe(self.block, self.site, self.reduce_axes)
        feeding = set().union(*(index.variables for index in probe.indices))
        loops = self.site.loop_vars
        return next((n for n, var in enumerate(loops) if var in feeding), len(loops))

    def starts_from_zero(self, depth: int) -> bool:
        """Whether each element meets the reduce axes at zero first, and never again.

        That is asked of one iteration of `depth` outer loops.
        """
        spatial = [axis for axis in self.block.axes if axis.kind is not AxisKind.REDUCE]
        probe = axis_probe(self.block, self.site, spatial + self.reduce_axes)
        return _starts_by_algebra(probe, len(spatial), depth) or _starts_by_listing(
            probe, len(spatial), depth
        )


def _starts_by_algebra(probe: Access, spatial: int, depth: int) -> bool:
    site = probe.site
    guards, others = site.guards
    inner = site.loop_vars[depth:]
    domain = Domain.of(inner, probe.indices, guards, site.loop_ranges).in_digits()
    elements, steps = domain.values[:spatial], domain.values[spatial:]
    feeding = {loop for loop in domain.loops if any(loop in step.variables for step in steps)}
    reduce_loops = set().union(*(index.variables for index in probe.indices[spatial:]))
    if variables(*others) & reduce_loops or any(guard.reads_memory for guard in guards):
        return False
    if any(not element.variables.isdisjoint(feeding) for element in elements):
        return False
    if any(not domain.extent(loop).variables.isdisjoint(feeding) for loop in domain.loops):
        return False
    ranges, zeros = domain.ranges.with_facts(domain.guards), dict.fromkeys(feeding, Sum())
    known = Agreement(domain.values, domain.values, (ranges, ranges), site.loop_vars[:depth])
    return (
        all(substitute_sum(step, zeros, ranges) == 0 for step in steps)
        and all(ranges.proves(substitute_sum(guard, zeros, ranges)) for guard in domain.guards)
        and all(map(known.forces, domain.loops))
    )


def _starts_by_listing(probe: Access, spatial: int, depth: int) -> bool:
    loops = probe.site.loop_vars
    listed = instances(probe, loops[depth:])
    if listed is None or not listed.complete:
        return False
    keys = [
        *(listed.loops[v] for v in loops[:depth] if v in listed.loops),
        *listed.indices[:spatial],
    ]
    ids = number_rows(keys, [key[:0] for key in keys], (listed.count, 0))
    is_first = np.zeros(listed.count, bool)
    is_first[np.unique(ids, return_index=True)[1]] = True
    at_zero = np.ones(listed.count, bool)
    for index in listed.indices[spatial:]:
        at_zero &= index == 0
    return bool((is_first == at_zero).all())
