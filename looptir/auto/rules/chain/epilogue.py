"""What runs after a tile's last key: the finishing blocks, their consumers, and the stores."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from looptir.auto.patterns.operator import Operator, elements
from looptir.auto.rules.chain.members import other_readers
from looptir.auto.state import State, accepted
from looptir.ir import visit
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Buffer, Const, Load
from looptir.ir.stmt import Stmt
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.locate import position_of, top_blocks


def _is_slice(load: Load) -> bool:
    """A single row is in the registers of only some threads."""
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    return any(isinstance(index, Const) and extent != 1 for index, extent in pairs)


@dataclass
class Epilogue:
    state: State
    anchor: BlockRV  # a block of the kernel
    tile: LoopRV
    uids: set[int] = field(default_factory=set)  # of its blocks

    @property
    def kernel(self) -> Stmt:
        return self.state.nest_of(self.anchor)

    def finish_sums(self, finals: Sequence[BlockRV]) -> None:
        # A consumer is folded into the last block that it reads, which should be the widest.
        for block in sorted(finals, key=lambda block: elements(self.state.output(block))):
            self.state.sch.reverse_compute_at(block, self.tile)
            self.uids.add(block.uid)

    def take_consumers(self) -> None:
        tried = set(self.state.kept_apart)
        while op := self._next_consumer(tried):
            tried.add(op.block.uid)
            if self._moved_in(self.state.handle(op.block)):
                self.state.fused += (op.name,)

    def store_the_rest(self, crops: bool) -> None:
        """What other kernels read gets a copy, unless a last block only stores it.

        With `crops` it always does, so that no padded row is stored.
        """
        state = self.state
        for buffer in visit.buffers_written(self.kernel):
            blocks, readers = top_blocks(self.kernel), other_readers(state, buffer)
            inside = {block.uid for block in blocks}
            outside = [state.handle(block) for block in readers if block.uid not in inside]
            *_, writer = (block for block in blocks if buffer in visit.buffers_written(block))
            is_stored = writer.uid in self.uids and len(outside) == len(readers) and not crops
            if not outside or is_stored or state.is_parameter(buffer):
                continue
            if not self._moved_in(state.adopt(state.cache_read(outside, buffer, "global"))):
                raise ScheduleError(f"{buffer.name} cannot be stored a tile at a time")

    def _next_consumer(self, tried: Collection[int]) -> Operator | None:
        """An elementwise operator on the kernel's results, whose other inputs are ready."""
        state, nests = self.state, self.state.nests()
        results, late = set(visit.buffers_written(self.kernel)), set[Buffer]()
        for nest in nests[position_of(nests, self.kernel) + 1 :]:
            read = visit.buffers_read(nest)
            size = max((elements(buffer) for buffer in read if buffer in results), default=0)
            op = state.open_operator(nest) if size and late.isdisjoint(read) else None
            is_new = op and op.block.uid not in tried and op.is_map and op.size(op.spatial) <= size
            if op and is_new and not any(_is_slice(x) for x in op.loads if x.buffer in results):
                return op
            late.update(visit.buffers_written(nest))
        return None

    def _moved_in(self, block: BlockRV) -> bool:
        sch, read = self.state.sch, set(visit.buffers_read(self.state.node(block)))
        *_, last = (
            x for x in top_blocks(self.kernel) if read.intersection(visit.buffers_written(x))
        )
        if last.uid in self.uids and accepted(sch.reverse_compute_inline, block):
            return True
        if is_moved := accepted(sch.reverse_compute_at, block, self.tile):
            self.uids.add(block.uid)
        return is_moved
