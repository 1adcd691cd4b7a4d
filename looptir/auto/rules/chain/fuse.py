"""The steps that bring a chain into one nest of whole tiles, on any target."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from looptir.auto.patterns.chain import Chain, Operand, Sink
from looptir.auto.patterns.chain_reader import is_gather
from looptir.auto.patterns.operator import blocks_in
from looptir.auto.rules.chain.epilogue import Epilogue
from looptir.auto.rules.chain.members import Members
from looptir.auto.rules.fusion import fold_prologue
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import State, accepted
from looptir.ir import make, visit
from looptir.ir.analysis.gemm import factors_of
from looptir.ir.analysis.reducers import as_update
from looptir.ir.expr import Buffer, Expr, Load
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.locate import top_blocks

HEADROOM = 256  # Weights up to this keep every digit in 16 bits.


@dataclass(frozen=True)
class Tiling:
    rows: tuple[int, ...]  # the factors of a tile of rows, outermost first
    keys: int
    depth_multiple: int = 1
    width_multiple: int = 1
    headroom: int = 1
    folds_group: bool = False  # whether `Chain.group` joins the rows, or else the batch
    parts: int | None = 1  # that share the keys. With None, each is one tile and nothing rolls.
    starts_scores: bool = False  # whether the inits of the scores are decomposed
    # By default an operand's tiles lie as it does, and it is not stored first.
    stagings: Mapping[Operand, Staging] = field(default_factory=dict)


@dataclass(frozen=True)
class ScoreGemm:
    """`S[..., row, key] += resident * streamed`, in loops over rows, keys and depth."""

    block: BlockRV
    resident: Buffer
    streamed: Buffer
    init: BlockRV | None


@dataclass(frozen=True)
class SinkGemm:
    """`O[..., row, width] += weights[..., row, key] * streamed`, in loops over those axes."""

    block: BlockRV
    weights: BlockRV  # the stage that computes them
    streamed: Buffer


@dataclass(frozen=True)
class Fused:
    """`for part, *batch, *rows:` the inits; `for *outer_keys, step:` the body; the finals.

    With parts of one tile there is no step, and the body is in `for *batch, *rows, part:`.
    """

    part: LoopRV | None
    batch: list[LoopRV]
    rows: list[LoopRV]  # over the tiles, then over each factor of a tile but the last
    outer_keys: list[LoopRV]
    step: LoopRV | None
    inits: list[BlockRV]
    body: list[BlockRV]  # in order. It holds the next four.
    scores: list[ScoreGemm]
    stages: list[BlockRV]  # elementwise, on scores, on rows or on a sink's accumulator
    reductions: list[BlockRV]
    sinks: list[SinkGemm]
    finals: list[BlockRV]
    outputs: list[BlockRV]  # those of the finals that write to global memory
    private: list[BlockRV]  # a writer of each buffer that only this nest uses
    helpers: set[int]  # the blocks that stand between the program's inputs and the operands

    @property
    def resident(self) -> dict[Buffer, list[BlockRV]]:
        """Each such operand with its GEMMs, which must share one copy."""
        return {
            x.resident: [y.block for y in self.scores if y.resident is x.resident]
            for x in self.scores
        }

    @property
    def streamed(self) -> dict[Buffer, list[BlockRV]]:
        gemms: list[ScoreGemm | SinkGemm] = [*self.scores, *self.sinks]
        return {x.streamed: [y.block for y in gemms if y.streamed is x.streamed] for x in gemms}


def fuse(state: State, chain: Chain, tiling: Tiling) -> Fused:
    """With parts, the nests that merge them are left to other rules, with the epilogue."""
    return _Fuser(state, chain, tiling).fused()


def own_loops(state: State, fused: Fused, block: BlockRV) -> list[LoopRV]:
    """The loops inside a tile that are around one of its blocks."""
    shared = (fused.part, *fused.batch, *fused.rows, *fused.outer_keys, fused.step)
    outer = {loop.var for loop in shared if loop}
    return [loop for loop in state.sch.get_loops(block) if loop.var not in outer]


def load_operand(
    state: State,
    fused: Fused,
    gemms: Sequence[BlockRV],
    operand: Buffer,
    scope: str,
    loop: LoopRV,
    index: int = -1,
) -> BlockRV:
    """Copy an operand's tile in each iteration of `loop`, straight from the program's inputs."""
    copy = state.cache_read(gemms, operand, scope)
    state.sch.compute_at(copy, loop, index=index)
    fold_prologue(state, copy, fused.helpers)
    return copy


class _Fuser:
    def __init__(self, state: State, chain: Chain, tiling: Tiling) -> None:
        self.state, self.sch, self.chain, self.tiling = state, state.sch, chain, tiling
        self.members = members = Members(state, chain, tiling.folds_group)
        self.scores, self.stages, self.sinks = members.scores, members.stages, members.sinks
        self.count = len(members.batch)  # of the axes before the row
        self.leaders = [x for x in chain.sinks if not any(map(x.reads, chain.sinks))]
        self.followers = [sink for sink in chain.sinks if sink not in self.leaders]
        if not any(x.reads(gemm) for x in self.followers for gemm in chain.gemm_sinks):
            self.followers.sort(key=lambda sink: bool(sink.streamed))  # The GEMMs end a step.
        self.helpers: set[int] = set()
        self.finals: list[BlockRV] = []

    def fused(self) -> Fused:
        tiling, state, first = self.tiling, self.state, self.scores[0]
        self._cache_operands()
        for block in self.scores:
            self._pad(block, -1, tiling.depth_multiple)
        for sink in self.chain.gemm_sinks:
            self._pad(self.sinks[sink], self.count + 1, tiling.width_multiple)
        self._pad(first, -2, tiling.keys * (tiling.parts or 1), self.members.blocks)
        self._cache_terms()
        is_split = tiling.parts not in (1, None)
        if not is_split:
            self._pad_rows(self.members.blocks)
        if tiling.parts is None:
            loops = self._in_one_tile()
            tile = loops[-1]
        else:
            loops = self._rolled(self._in_parts() if is_split else self._plain_loops())
            tile = loops[-2 - len(self.chain.outer_keys)]
        self._store_operands()
        starts = self._move_scores(loops)
        epilogue = Epilogue(state, first, tile)
        epilogue.finish_sums(self.finals)
        epilogue.take_consumers()
        epilogue.store_the_rest(crops=is_split)
        for copy in self._live(self.members.copies):  # Its readers can find the elements.
            if copy.uid not in epilogue.uids:
                accepted(self.sch.compute_inline, copy)
        return self._described(loops, starts, epilogue)

    # Operands, padding and terms

    def _staging(self, operand: Operand) -> Staging:
        return self.tiling.stagings.get(operand, Staging(operand.along_k))

    def _operands(self) -> list[tuple[BlockRV, Operand]]:
        pairs = zip(self.scores, self.chain.scores, strict=True)
        own = [(block, x) for block, each in pairs for x in (each.resident, each.streamed)]
        return own + [(block, x.streamed) for x, block in self.sinks.items() if x.streamed]

    def _factor(self, block: BlockRV, position: int) -> Expr:
        factors = factors_of(self.state.node(block))
        assert factors is not None
        return factors[position]

    def _source(self, block: BlockRV, operand: Operand) -> Buffer:
        return visit.loads(self._factor(block, operand.factor.position))[0].buffer

    def _cache_operands(self) -> None:
        """Each becomes a plain load, whose last two dimensions make the tiles."""
        for block, operand in self._operands():
            op, staging = self.state.operator(block), self._staging(operand)
            axes, position = list(op.extents), operand.factor.position
            value, other = self._factor(block, position), self._factor(block, 1 - position)
            free = axes[-2 if block in self.scores else self.count + 1]
            if any(operand is each.resident for each in self.chain.scores):
                free = axes[self.count]
            last = (free, axes[-1]) if staging.along_k else (axes[-1], free)
            is_ready = (
                isinstance(value, Load)
                and value.indices[-2:] == last
                and visit.variables(*value.indices[:-2]).isdisjoint(last)
                and not is_gather(value)
                and all(load.buffer is not value.buffer for load in visit.loads(other))
            )
            if staging.is_stored or not is_ready:
                others = (axis for axis in axes if axis in op.axes_of(value) and axis not in last)
                order = [axes.index(axis) for axis in (*others, *last)]
                copy = self.state.adopt(self.sch.cache_factor(block, position, order))
                self.helpers.add(copy.uid)

    def _pad(self, block: BlockRV, axis: int, multiple: int, among: Sequence[BlockRV] = ()) -> None:
        extent = self.state.node(block).axes[axis].extent
        if multiple > 1 and (make.constant_of(extent) or 1) % multiple:
            before = self.state.uids()
            self.sch.pad_axis(block, axis, multiple, among)
            self.helpers |= self.state.uids() - before

    def _pad_rows(self, blocks: Sequence[BlockRV]) -> None:
        self._pad(self.scores[0], self.count, math.prod(self.tiling.rows), blocks)

    def _cache_terms(self) -> None:
        """What the followers share with a maximum, and each GEMM's weights, become stages."""
        state, count = self.state, self.count
        for sink in (sink for sink in self.leaders if not sink.streamed):
            update = as_update(state.node(self.sinks[sink]).body)
            is_followed = any(other.reads(sink) for other in self.followers)
            if is_followed and update and not isinstance(update.operand, Load):
                self.stages.append(state.adopt(self.sch.cache_term(self.sinks[sink])))
        for sink, block in self.sinks.items():
            if sink.streamed:
                position, last = 1 - sink.streamed.factor.position, len(state.node(block).axes) - 1
                weights, ready = self._factor(block, position), map(state.output, self.stages)
                if not isinstance(weights, Load) or weights.buffer not in ready:
                    axes = [*range(count), *range(count + 2, last), count, last]
                    self.stages.append(state.adopt(self.sch.cache_factor(block, position, axes)))

    def _store_operands(self) -> None:
        for block, operand in self._operands():
            if self._staging(operand).is_stored:
                writer = self.state.producer(self._source(block, operand))
                self.helpers.discard(writer.uid)
                fold_prologue(self.state, writer, self.helpers)

    # Tiles

    def _plain_loops(self) -> dict[Sink, list[LoopRV]]:
        return {sink: self.sch.get_loops(self.sinks[sink]) for sink in self.leaders}

    def _tiled(self, sink: Sink, loops: Sequence[LoopRV]) -> list[LoopRV]:
        """Returns the loops over tiles, with the keys' last."""
        count, tiling = self.count, self.tiling
        batch, row, rest = loops[:count], loops[count], list(loops[count + 1 :])
        width = [rest.pop(0)] if sink.streamed else []
        *rows, row = self.sch.split(row, [None, *tiling.rows])
        step, key = self.sch.split(rest.pop(), [None, tiling.keys])
        self.sch.reorder(*rest, step, row, *width, key)
        return [*batch, *rows, *rest, step]

    def _merged(self, loops: Mapping[Sink, Sequence[LoopRV]], above: int = 0) -> list[LoopRV]:
        first, *others = loops.values()
        if not others:
            return list(first)
        self.sch.merge(*(each[-1] for each in loops.values()))
        return self.sch.get_loops(self.sinks[self.leaders[0]])[above : above + len(first)]

    def _rolled(self, own: Mapping[Sink, Sequence[LoopRV]]) -> list[LoopRV]:
        sch, state, is_split = self.sch, self.state, self.tiling.parts != 1
        loops = self._merged(
            {sink: self._tiled(sink, each) for sink, each in own.items()}, is_split
        )
        outermost = loops[-1 - len(self.chain.outer_keys)]
        for sink in self.leaders:
            state.adopt(sch.decompose_reduction(self.sinks[sink], outermost))
        self.finals = [
            state.adopt(sch.rolling_update(self.sinks[sink], loops[-1], self.tiling.headroom))
            for sink in self.followers
        ]
        if is_split:
            return [sch.get_loops(self.sinks[self.leaders[0]])[0], *loops]
        return loops

    def _split_keys(self, part: LoopRV) -> None:
        for sink in self.followers:
            self.sinks[sink] = self.state.adopt(self.sch.split_k_update(self.sinks[sink], part))

    def _in_parts(self) -> dict[Sink, list[LoopRV]]:
        """Rows are padded only in the parts, so that the merge has no more than the program."""
        sch, state, parts = self.sch, self.state, {}
        for sink, (*outer, key) in self._plain_loops().items():
            part, _ = sch.split(key, [self.tiling.parts, None])
            sch.reorder(part, *outer)
            self.sinks[sink] = state.adopt(sch.rfactor(part, 0))
            parts[sink] = sch.get_loops(self.sinks[sink])[:1]
        self._split_keys(self._merged(parts)[0])
        nest = state.nest_of(self.sinks[self.leaders[0]])
        self._pad_rows(
            [*self.scores, *self._live(self.stages), *map(state.handle, top_blocks(nest))]
        )
        return {sink: loops[1:] for sink, loops in self._plain_loops().items()}

    def _in_one_tile(self) -> list[LoopRV]:
        sch, tiles = self.sch, {}
        for sink, own in self._plain_loops().items():
            loops = self._tiled(sink, own)
            merge, self.sinks[sink] = self.sinks[sink], self.state.adopt(sch.rfactor(loops[-1], 0))
            sch.transform_block_layout(merge, lambda *axes: axes)  # Its loops are whole again.
            tiles[sink] = sch.get_loops(self.sinks[sink])[: len(loops)]
        loops = self._merged(tiles)
        self._split_keys(loops[-1])
        return loops

    def _live(self, blocks: Sequence[BlockRV]) -> list[BlockRV]:
        """In program order."""
        by_uid = {block.uid: block for block in blocks}
        return [by_uid[x.uid] for x in blocks_in(self.sch.func.body) if x.uid in by_uid]

    def _move_scores(self, loops: Sequence[LoopRV]) -> list[BlockRV | None]:
        """Returns their inits, where those are decomposed."""
        step = loops[-1]
        for block in reversed(self._live(self.stages)):
            self.sch.compute_at(block, step, ignore_selects=True)
        for block in reversed(self.scores):
            self.sch.compute_at(block, step, index=0, ignore_selects=True)
        if not self.tiling.starts_scores:
            return [None] * len(self.scores)
        depth = len(loops)
        return [self.sch.decompose_reduction(x, self.sch.get_loops(x)[depth]) for x in self.scores]

    def _described(
        self, loops: list[LoopRV], starts: Sequence[BlockRV | None], epilogue: Epilogue
    ) -> Fused:
        state, tiling, count = self.state, self.tiling, self.count
        every = [state.handle(block) for block in top_blocks(epilogue.kernel)]
        finals = [block for block in every if block.uid in epilogue.uids]
        under = {block.uid for block in top_blocks(self.sch.get(loops[-1]))} - epilogue.uids
        body = [block for block in every if block.uid in under]
        scores = [
            ScoreGemm(block, self._source(block, x.resident), self._source(block, x.streamed), init)
            for block, x, init in zip(self.scores, self.chain.scores, starts, strict=True)
        ]
        writers = {state.output(block): block for block in every}
        sinks = []
        for sink, block in self.sinks.items():
            if sink.streamed:
                weights = visit.loads(self._factor(block, 1 - sink.streamed.factor.position))[0]
                sinks.append(
                    SinkGemm(block, writers[weights.buffer], self._source(block, sink.streamed))
                )
        reductions = [block for sink, block in self.sinks.items() if not sink.streamed]
        known = {x.uid for x in (*self.scores, *self.sinks.values(), *filter(None, starts))}
        shared = {
            buffer
            for buffer in writers
            if state.is_parameter(buffer)
            or any(x is not epilogue.kernel for x in state.readers(buffer))
        }
        part = None if tiling.parts == 1 else loops.pop(-1 if tiling.parts is None else 0)
        step = None if tiling.parts is None else loops.pop()
        end = count + len(tiling.rows)
        return Fused(
            part=part,
            batch=loops[:count],
            rows=loops[count:end],
            outer_keys=loops[end:],
            step=step,
            inits=[block for block in every if block.uid not in under | epilogue.uids],
            body=body,
            scores=scores,
            stages=[block for block in body if block.uid not in known],
            reductions=reductions,
            sinks=sinks,
            finals=finals,
            outputs=[block for buffer, block in writers.items() if buffer in shared],
            private=[block for buffer, block in writers.items() if buffer not in shared],
            helpers=self.helpers,
        )
