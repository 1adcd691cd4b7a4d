"""Which tiles TMA can copy between global and shared memory."""

from __future__ import annotations

from looptir.intrin.base import Instruction
from looptir.intrin.tile import Mismatch, Tile
from looptir.intrin.tma.view import MAX_RANK, View, edges_of, zero_filled
from looptir.ir.addressing import MemoryMap
from looptir.ir.arith import as_facts
from looptir.ir.arith.conditions import tighten
from looptir.ir.expr import Load

USE_CP_ASYNC = "distribute the copy in place of tensorizing it: in a pipeline it becomes cp.async"


class Tma(Instruction):
    @property
    def is_load(self) -> bool:
        return self.effects.on_mbarrier

    def sides(self, tile: Tile) -> tuple[Load, Load]:
        """The access to global memory, and the one to shared memory."""
        value, edges = zero_filled(tile.store.value)
        if isinstance(value, Load) and (self.is_load or not edges):
            outer, inner = (value, tile.target) if self.is_load else (tile.target, value)
            if outer.buffer.scope == "global" and inner.buffer.is_shared:
                return outer, inner
        direction = "global to shared" if self.is_load else "shared to global"
        raise Mismatch(
            f"the block is no plain copy from {direction} memory, and TMA cannot compute",
            "distribute the nest; or keep the copy plain, and compute in a block of its own",
        )

    def check(self, tile: Tile) -> None:
        tensor, _ = self.sides(tile)
        buffer = tensor.buffer
        instead = USE_CP_ASYNC if self.is_load else "distribute the copy in place of tensorizing it"
        if not 1 <= len(buffer.shape) <= MAX_RANK:
            why = f"{buffer.name} has {len(buffer.shape)} dimensions; TMA takes 1 to {MAX_RANK}"
            raise Mismatch(why, instead)
        memory = MemoryMap(buffer, tile.ranges)
        for stride, extent in zip(memory.strides, memory.shape, strict=True):
            pitch = (stride.constant or 0) * buffer.dtype.bytes
            if pitch % 16 and stride != 1 and extent != 1:
                raise Mismatch(
                    f"{buffer.name} has a pitch of {pitch} bytes, and TMA needs a multiple of 16",
                    instead,
                )
        view = View.of(tensor, tile)
        inside = tile.ranges.with_facts([*view.inside, *view.flattened(tile).inside])
        before_end = tile.ranges.with_facts([*view.room, *view.flattened(tile).room])
        # Ranges keep no fact about memory, so a gathered index needs the very same condition.
        read = [fact for fact in view.inside if fact.reads_memory and self.is_load]
        read = [tighten(fact, tile.ranges) for fact in read]
        for edge in edges_of(tile):
            facts, others = as_facts([edge], tile.ranges)
            facts = [fact for fact in facts if fact not in read]
            if others or not all(map(inside.proves, facts)):
                raise Mismatch(
                    f"TMA stops only at the edges of {buffer.name}, and {edge} is not such an edge",
                    instead,
                )
            if not self.is_load and not all(map(before_end.proves, facts)):
                why = f"a TMA store cannot start before the edge of {buffer.name}, as {edge} needs"
                raise Mismatch(why, instead)
