"""`tma.load` and `tma.store`: the copy engine moves boxes between global and shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.intrin.base import Intrinsic, register
from looptir.intrin.tile import Mismatch, Tile
from looptir.ir import make
from looptir.ir.analysis.staging import TMA_LOAD, TMA_STORE
from looptir.ir.arith import Sum, as_facts
from looptir.ir.expr import Const, Expr, Load, Select
from looptir.ir.memory_map import MemoryMap

MAX_RANK = 5
USE_CP_ASYNC = "distribute the copy in place of tensorizing it: in a pipeline it becomes cp.async"


@dataclass
class Tma(Intrinsic):
    """Asynchronous, and issued by one thread: lowering adds the barriers and waits."""

    name: str
    meaning: str

    @property
    def is_load(self) -> bool:
        return self.name == TMA_LOAD

    def sides(self, tile: Tile) -> tuple[Load, Load]:
        """The access to global memory, and the one to shared memory."""
        value = tile.store.value
        if self.is_load and isinstance(value, Select) and _is_zero(value.if_false):
            value = value.if_true
        if isinstance(value, Load):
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
        value = tile.store.value
        edges = make.conjuncts(value.condition) if isinstance(value, Select) else ()
        for edge in (*tile.clips, *edges):
            if not _holds_within(edge, tile.indices(tensor), memory, tile):
                raise Mismatch(
                    f"TMA stops only at the edges of {buffer.name}, and {edge} is not such an edge",
                    instead,
                )


def _is_zero(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr == make.cast(expr.dtype, 0)


def _holds_within(edge: Expr, indices: tuple[Sum, ...], memory: MemoryMap, tile: Tile) -> bool:
    room = [extent - 1 - index for index, extent in zip(indices, memory.shape, strict=True)]
    inside = tile.ranges.with_facts([*indices, *room])
    facts, others = as_facts([edge], tile.ranges)
    return not others and all(map(inside.proves, facts))


register(Tma(TMA_LOAD, "shared[...] = if_then_else(in bounds, global[start + ...], 0)"))
register(Tma(TMA_STORE, "where in bounds: global[start + ...] = shared[...]"))
