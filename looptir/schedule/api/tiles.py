"""Making tiles into blocks, and mapping them to the hardware's instructions."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.ir.expr import Var
from looptir.schedule import hardware
from looptir.schedule.api import arguments
from looptir.schedule.api.base import BlockLike, ScheduleBase, step
from looptir.schedule.blockize import blockize, blockize_blocks
from looptir.schedule.handles import BlockRV, ExprRV, LoopRV


class TileMethods(ScheduleBase):
    @step
    def blockize(
        self, target: LoopRV | Sequence[BlockLike], preserve_unit_iters: bool = True
    ) -> BlockRV:
        """Wrap a loop, or neighbouring blocks, in a new block, and return that."""
        keep = arguments.flag(preserve_unit_iters, "preserve_unit_iters")
        if isinstance(target, tuple):
            blocks = [self._block(block) for block in arguments.listed(target, "target")]
            func, outer = blockize_blocks(self._func, blocks, keep)
        else:
            func, outer = blockize(self._func, self._loop(target, "target"), keep)
        self._update(func)
        return self._block_handle(outer)

    @step
    def tensorize(
        self,
        block_or_loop: BlockLike | LoopRV,
        tensor_intrin: str,
        preserve_unit_iters: bool = True,
    ) -> None:
        """Compute a tile with the intrinsic of that name. A loop is blockized first."""
        target = self._block_or_loop(block_or_loop, "block_or_loop")
        name = arguments.text(tensor_intrin, "tensor_intrin")
        keep = arguments.flag(preserve_unit_iters, "preserve_unit_iters")
        func = self._func
        if isinstance(target, Var):
            func, target = blockize(func, target, keep)
        self._update(hardware.tensorize(func, target, name))

    @step
    def pipeline(self, loop: LoopRV, stages: int | ExprRV) -> None:
        """Make the buffers filled in this loop a ring of `stages`, and run the fills ahead."""
        count = self._integer(stages, "stages", least=1)
        self._update(hardware.pipeline(self._func, self._loop(loop), count))

    @step
    def specialize(self, loop: LoopRV) -> None:
        """Move a pipeline's fills to a warpgroup of their own."""
        self._update(hardware.specialize(self._func, self._loop(loop)))

    @step
    def distribute(self, loop: LoopRV) -> None:
        """Spread a nest over the threads: as a fragment's layout says, or else coalesced."""
        self._update(hardware.distribute(self._func, self._loop(loop)))
