"""What a rule works with: the schedule so far, and the options that it offers for a nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ParamSpec

from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.chain_reader import read_chain
from looptir.auto.patterns.operator import Operator, as_operator, blocks_in
from looptir.driver.schedule import Schedule
from looptir.ir import visit
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import PrimFunc
from looptir.ir.lowered.limits import Limits
from looptir.ir.stmt import Block, Stmt, statements
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.locate import top_blocks
from looptir.schedule.analysis.nest_index import nests_with
from looptir.target import Target

Parameters = ParamSpec("Parameters")


@dataclass
class State:
    """A schedule in the making: which nests are finished, and handles for those that are not."""

    sch: Schedule
    target: Target
    finished: frozenset[int] = frozenset()  # the uids of the blocks in finished nests
    fused: tuple[str, ...] = ()  # the blocks that were folded into the kernel in hand
    kept_apart: frozenset[int] = frozenset()  # the uids of those that must not be
    checked: tuple[PrimFunc, ...] = ()  # the kernels that are known to build, without their names
    _handles: dict[int, BlockRV] = field(default_factory=dict)

    def fork(self) -> State:
        """A copy to try steps on."""
        return replace(self, sch=self.sch.copy(), _handles=dict(self._handles))

    @property
    def limits(self) -> Limits:
        assert self.target.limits is not None
        return self.target.limits

    def allows(self, attribute: str) -> bool:
        return bool(dict(self.sch.func.attrs).get(attribute))

    @property
    def assumes_aligned(self) -> bool:
        return self.allows("assume_aligned_sizes")

    def uids(self) -> set[int]:
        return {block.uid for block in blocks_in(self.sch.func.body)}

    def nests(self) -> tuple[Stmt, ...]:
        return statements(self.sch.func.body.body)

    def is_open(self, nest: Stmt) -> bool:
        blocks = top_blocks(nest)
        return bool(blocks) and blocks[0].uid not in self.finished

    def open_operator(self, nest: Stmt) -> Operator | None:
        return as_operator(nest) if self.is_open(nest) else None

    def open_operators(self) -> list[Operator]:
        return [op for nest in self.nests() if (op := self.open_operator(nest))]

    def chain(self, op: Operator) -> Chain | None:
        """The chain whose scores `op` computes."""
        found = read_chain(self.sch.func, op, self.open_operator)
        return found if isinstance(found, Chain) else None

    def nest_of(self, block: Block | BlockRV) -> Stmt:
        return nests_with(self.sch.func, block.uid)[0]

    def operator(self, block: Block | BlockRV) -> Operator:
        """The block as it now is. It must still be alone in a plain nest."""
        op = as_operator(self.nest_of(block))
        if op is None:
            raise ScheduleError(f'"{block.name}" is not alone in a nest with a loop for each axis')
        return op

    def node(self, block: BlockRV) -> Block:
        return self.sch.get(block).block

    def readers(self, buffer: Buffer) -> list[Stmt]:
        return [nest for nest in self.nests() if buffer in visit.buffers_read(nest)]

    def writers(self, buffer: Buffer) -> list[Stmt]:
        return [nest for nest in self.nests() if buffer in visit.buffers_written(nest)]

    def is_parameter(self, buffer: Buffer) -> bool:
        return buffer in self.sch.func.params

    def handle(self, block: Block) -> BlockRV:
        """By name where that is unique, as a person would ask for it; else by position."""
        if block.uid not in self._handles:
            root = self.sch.func.body
            nearby = (b for nest in nests_with(self.sch.func, block.name) for b in blocks_in(nest))
            if sum(other.name == block.name for other in (root, *nearby)) == 1:
                found = [self.sch.get_block(block.name)]
            else:
                found, parents = [], [self.sch.get_block(root.name)]
                while all(handle.uid != block.uid for handle in found):
                    parents = [c for parent in parents for c in self.sch.get_child_blocks(parent)]
                    found += parents
            self._handles.update((handle.uid, handle) for handle in found)
        return self._handles[block.uid]

    def adopt(self, block: BlockRV) -> BlockRV:
        """Remember a handle that a step returned, so that the trace does not ask for it again."""
        return self._handles.setdefault(block.uid, block)

    def loops(self, op: Operator, order: Sequence[Var]) -> list[LoopRV]:
        """The loops of all its axes, put in this order."""
        handles = self.sch.get_loops(self.handle(op.block))
        by_loop = {loop.var: handle for loop, handle in zip(op.loops, handles, strict=True)}
        by_axis = {a.var: by_loop[a.value] for a in op.block.axes if isinstance(a.value, Var)}
        ordered = [by_axis[axis] for axis in order]
        if ordered != handles:
            self.sch.reorder(*ordered)
        return ordered

    def unit_loop(self, block: BlockRV) -> LoopRV:
        """A new outermost loop, of one iteration, for the block's nest."""
        loops = self.sch.get_loops(block)
        return self.sch.add_unit_loop(loops[0] if loops else block)

    def fuse(self, loops: Sequence[LoopRV]) -> LoopRV:
        return self.sch.fuse(*loops) if len(loops) > 1 else loops[0]

    def read_index(self, block: BlockRV, buffer: Buffer) -> int:
        return visit.block_reads(self.node(block)).index(buffer)

    def output(self, block: BlockRV) -> Buffer:
        return visit.block_writes(self.node(block))[0]

    def producer(self, buffer: Buffer) -> BlockRV:
        return self.handle(blocks_in(self.writers(buffer)[0])[0])

    def cache_read(self, readers: Sequence[BlockRV], buffer: Buffer, scope: str) -> BlockRV:
        return self.sch.cache_read(readers[0], self.read_index(readers[0], buffer), scope, readers)

    def bind_grid(self, thread_blocks: LoopRV, threads: LoopRV) -> None:
        self.sch.bind(thread_blocks, "blockIdx.x")
        self.sch.bind(threads, "threadIdx.x")


def accepted(
    step: Callable[Parameters, object], *args: Parameters.args, **keywords: Parameters.kwargs
) -> bool:
    """Take a step that the schedule can do without. A refused step changes nothing."""
    try:
        step(*args, **keywords)
    except ScheduleError:
        return False
    return True


@dataclass(frozen=True)
class Option:
    """One schedule for one kernel."""

    family: str  # Options that differ only in their numbers: if one is refused, none is tried.
    description: str  # Tuning databases know a trial by it, so a reworded one is timed again.
    reason: str
    apply: Callable[[State], BlockRV]  # returns a block of the nest that it finished
    cost: float = 1.0  # the predicted time, as a multiple of the best option's
    microseconds: float | None = None  # from a cost model; `cost` is then worked out from it
    rule: str = ""  # After two refusals from one rule, none of its other families is tried.
    tier: str = ""  # A named tier is tried again without the epilogue, before any later option.
    levels: tuple[int, int] | None = (64, 16)  # Sums past this length get levels of that one.
    loads_padding: bool = False  # whether it takes in `Operator.padding`, or wants that inlined
    chain: Chain | None = None  # that it fuses
