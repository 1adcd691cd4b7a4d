"""The steps that bring a chain into one nest of whole tiles, on any target."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from looptir.auto.patterns.chain import (
    COSTLY,
    Chain,
    Operand,
    Sink,
    is_gather,
    ranges_of,
    solved,
    width_axis,
)
from looptir.auto.patterns.operator import Operator, blocks_in, elements, operations
from looptir.auto.rules.fusion import fold_prologue
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import State, accepted
from looptir.ir import make, visit
from looptir.ir.analysis.gemm import factors_of
from looptir.ir.analysis.reducers import as_update
from looptir.ir.arith import Ranges, normalize, simplify
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.index_map import IndexMap
from looptir.ir.stmt import Block, For, Stmt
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
    state: State, fused: Fused, gemms: Sequence[BlockRV], operand: Buffer, scope: str, loop: LoopRV
) -> BlockRV:
    """Copy an operand's tile in each iteration of `loop`, straight from the program's inputs."""
    copy = state.cache_read(gemms, operand, scope)
    state.sch.compute_at(copy, loop)
    fold_prologue(state, copy, fused.helpers)
    return copy


def _own_readers(state: State, buffer: Buffer) -> list[Block]:
    blocks = (block for nest in state.readers(buffer) for block in top_blocks(nest))
    return [
        x
        for x in blocks
        if buffer in visit.buffers_read(x) and buffer not in visit.buffers_written(x)
    ]


class _Fuser:
    def __init__(self, state: State, chain: Chain, tiling: Tiling) -> None:
        self.state, self.sch, self.chain, self.tiling = state, state.sch, chain, tiling
        self.scores = [state.handle(each.op.block) for each in chain.scores]
        self.sinks = {sink: state.handle(sink.op.block) for sink in chain.sinks}
        self.leaders = [x for x in chain.sinks if not any(map(x.reads, chain.sinks))]
        self.followers = [sink for sink in chain.sinks if sink not in self.leaders]
        if not any(x.reads(gemm) for x in self.followers for gemm in chain.gemm_sinks):
            self.followers.sort(key=lambda sink: bool(sink.streamed))  # The GEMMs end a step.
        self.stages: list[BlockRV] = []  # that have a nest of their own
        self.program = state.uids()
        self.helpers: set[int] = set()
        folded = chain.group if tiling.folds_group else ()
        self.batch = [axis for axis in (*chain.batch, *chain.group) if axis not in folded]
        self.batch.sort(key=chain.op.spatial.index)
        # Only the first may be symbolic.
        self.row_axes = sorted((*folded, chain.row), key=lambda axis: chain.op.is_constant([axis]))

    @property
    def members(self) -> list[BlockRV]:
        return [*self.scores, *self.stages, *self.sinks.values()]

    def fused(self) -> Fused:
        tiling, state = self.tiling, self.state
        self._take_in_stages()
        self._to_common_axes()
        self._cache_operands()
        first = self.scores[0]
        for block in self.scores:
            self._pad(block, -1, tiling.depth_multiple)
        for sink in self.chain.gemm_sinks:
            self._pad(self.sinks[sink], len(self.batch) + 1, tiling.width_multiple)
        self._pad(first, -2, tiling.keys * (tiling.parts or 1), self.members)
        self._cache_terms()
        if tiling.parts == 1 or tiling.parts is None:
            self._pad_rows(self.members)
            loops = (
                self._in_one_tile() if tiling.parts is None else self._rolled(self._plain_loops())
            )
        else:
            loops = self._rolled(self._in_parts())
        self._store_operands()
        inits = self._move_scores(loops[-1])
        is_rolled = tiling.parts is not None
        tile = loops[-2 - len(self.chain.outer_keys)] if is_rolled else loops[-1]
        self._move_epilogue(tile)
        for copy in self.copies:  # One that is left over stands before another kernel's loads.
            if copy.uid in state.uids() and state.nest_of(copy) is not state.nest_of(first):
                accepted(self.sch.compute_inline, copy)
        return self._described(loops, tile, inits)

    # Every block gets the axes [batch..., row, (width), outer keys..., key, (depth)].

    def _take_in_stages(self) -> None:
        """Inline the stages, and give the chain its own copy of whatever others read too."""
        state, sch, chain = self.state, self.sch, self.chain
        results = {sink.op.output for sink in chain.sinks}
        for stage in chain.stages:
            if any(load.buffer in results for load in stage.loads):
                results.add(stage.output)
        inside = {block.uid for block in self.sinks.values()}
        for op in reversed(chain.stages):
            block, readers = self._own_copy(op, inside)
            is_wide = elements(op.output) == elements(chain.op.output)
            is_shared = len(readers) > 1 and operations(op.store.value) >= COSTLY
            if is_wide and is_shared and op.output not in results:
                self.stages.insert(0, block)
                inside.add(block.uid)
            else:
                sch.compute_inline(block)
                state.fused += (op.name,) * (block.uid == op.block.uid)
        self.scores = [self._own_copy(each.op, inside)[0] for each in chain.scores]
        for sink, block in self.sinks.items():
            if not sink.streamed and state.is_parameter(output := sink.op.output):
                readers = [state.handle(x) for x in _own_readers(state, output) if x.uid in inside]
                sch.cache_write(block, 0, "global", readers)

    def _own_copy(self, op: Operator, inside: Collection[int]) -> tuple[BlockRV, list[BlockRV]]:
        """The block that computes the operator's output for the chain alone, and its readers."""
        state, buffer = self.state, op.output
        ours, is_shared = [], state.is_parameter(buffer)
        for reader in _own_readers(state, buffer):
            loads = [x for x in visit.mentions_in(reader) if x.buffer is buffer]
            if reader.uid in inside:
                ours.append(state.handle(reader))
            elif all(isinstance(load, Load) and is_gather(load) for load in loads):
                block = state.handle(reader)
                state.adopt(self.sch.recompute(block, state.read_index(block, buffer)))
            else:
                is_shared = True
        if not is_shared:
            return state.handle(op.block), ours
        copy = self.sch.recompute(ours[0], state.read_index(ours[0], buffer), ours[1:])
        return state.adopt(copy), ours

    def _to_common_axes(self) -> None:
        """Axes pass from a block to the buffers that it touches, and from those to other blocks."""
        state, chain, first = self.state, self.chain, self.scores[0]
        op = state.operator(first)
        own = dict(zip(chain.op.extents, op.extents, strict=True))
        row: Expr = own[self.row_axes[0]]
        for axis in self.row_axes[1:]:
            row = make.add(make.mul(row, chain.extent(axis)), own[axis])
        keys = (*chain.outer_keys, chain.key)
        self._remap(op, [*(own[a] for a in self.batch), row, *(own[a] for a in keys)])
        self.copies: list[BlockRV] = []
        waiting = {block.uid: block for block in self.members[1:]}
        producers = {state.output(block): block for block in (*self.scores, *self.stages)}
        wide: set[Buffer] = set()
        self._lay_out_wide(first, producers, wide)
        while waiting:
            ops = (state.operator(block) for block in waiting.values())
            op, access = next(
                (x, a) for x in ops for a in (x.element, *x.loads) if a.buffer in wide
            )
            count = len(self.batch)
            *outer, row, key = access.indices
            self._remap(op, [*outer[:count], row, *outer[count:], key])
            self._lay_out_wide(waiting.pop(op.block.uid), producers, wide)
        self._lay_out_results()
        ours = {state.output(block) for block in self.members}
        for op in map(state.operator, self.members):  # New axes simplify its indices.
            own_loads = (x for x in (op.element, *op.loads) if x.buffer in ours)
            if not all(isinstance(index, Var) for x in own_loads for index in x.indices):
                self.sch.transform_block_layout(
                    state.handle(op.block), _index_map(op, list(op.extents))
                )

    def _lay_out_results(self) -> None:
        """The epilogue follows now, while its indices simplify: padded rows would spoil that."""
        state, count = self.state, len(self.batch) + 1
        results = []
        for sink, block in sorted(self.sinks.items(), key=lambda pair: bool(pair[0].streamed)):
            op = state.operator(block)
            spatial = list(op.extents)[: count + bool(sink.streamed)]
            readers = [
                state.open_operator(x)
                for x in state.readers(op.output)
                if x is not state.nest_of(block)
            ]
            is_ours = len(readers) == 1 and readers[0] and readers[0].is_map
            if sink.streamed and (state.is_parameter(op.output) or not is_ours):
                copy = self.sch.reindex_cache_write(block, 0, "global", _index_map(op, spatial))
                self.copies.append(state.adopt(copy))
            else:
                self._lay_out(op, op.element, spatial)
            results.append(state.output(block))
        while results:
            buffer = results.pop(0)
            for nest in state.readers(buffer):
                op = state.open_operator(nest)
                loads = [x for x in op.loads if x.buffer is buffer] if op and op.is_map else []
                if not op or len(loads) != 1 or op.size(op.spatial) != elements(buffer):
                    continue
                block, ranges = state.handle(op.block), ranges_of(self.sch.func, op)
                axes = [x if isinstance(x, Var) else simplify(x, ranges) for x in loads[0].indices]
                if is_gather(loads[0]) or list(loads[0].indices) == list(op.extents):
                    continue
                is_done = accepted(self.sch.transform_block_layout, block, _index_map(op, axes))
                if is_done and len(axes) == count and not state.is_parameter(op.output):
                    op = state.operator(block)
                    if accepted(self._lay_out, op, op.element, list(op.extents)):
                        results.insert(0, state.output(block))

    def _remap(self, op: Operator, place: list[Expr]) -> None:
        """`place` is the batch, the row and the keys in terms of its axes."""
        ranges = ranges_of(self.sch.func, op)
        axes = [x if isinstance(x, Var) else simplify(x, ranges) for x in place]
        if any(op.block.uid == block.uid for block in self.scores):
            axes += (axis for axis in op.reduced if op.extents[axis] != 1)
        elif any(x.streamed and x.op.block.uid == op.block.uid for x in self.sinks):
            width = width_axis(op, axes, self.chain.size(*self.chain.op.spatial))
            if width is None:
                raise ScheduleError(f'"{op.name}" has no axis for its width')
            axes.insert(len(self.batch) + 1, width[0])
        if axes != list(op.extents) or axes != [_axis_of(op, loop) for loop in op.loops]:
            self.sch.transform_block_layout(self.state.handle(op.block), _index_map(op, axes))

    def _lay_out_wide(
        self, block: BlockRV, producers: dict[Buffer, BlockRV], done: set[Buffer]
    ) -> None:
        op = self.state.operator(block)
        axes, count = list(op.extents), len(self.batch)
        keys = axes[count + 1 :][: len(self.chain.outer_keys) + 1]
        if any(x.streamed and x.op.block.uid == block.uid for x in self.sinks):
            keys = axes[count + 2 :]
        for buffer in dict.fromkeys(
            x.buffer for x in (op.element, *op.loads) if x.buffer in producers
        ):
            op = self.state.operator(block)
            access = next(x for x in (op.element, *op.loads) if x.buffer is buffer)
            self._lay_out(op, access, [*axes[:count], *keys[:-1], axes[count], keys[-1]])
            done.add(self.state.output(producers.pop(buffer)))

    def _lay_out(self, op: Operator, access: Load, axes: Sequence[Var]) -> None:
        """Give the buffer of one of the operator's accesses these of its axes as dimensions."""
        if list(access.indices) == list(axes):
            return
        func, shape = self.sch.func, access.buffer.shape
        inputs = tuple(Var(f"i{n}", size.dtype) for n, size in enumerate(shape))
        known = ranges_of(func, op)
        ranges: Ranges = known.with_loops(
            {v: normalize(n, known) for v, n in zip(inputs, shape, strict=True)}
        )
        values = solved(func, op, access, inputs, ranges)
        if not values.keys() >= set(axes):
            raise ScheduleError(
                f'an element of {access.buffer.name} does not tell the axes of "{op.name}"'
            )
        index_map = IndexMap(inputs, tuple(values[axis] for axis in axes))
        self.sch.transform_layout(self.state.handle(op.block), access.buffer, index_map)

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
        count = len(self.batch)
        for block, operand in self._operands():
            op, position, staging = (
                self.state.operator(block),
                operand.factor.position,
                self._staging(operand),
            )
            axes, value = list(op.extents), self._factor(block, position)
            is_resident = any(operand is each.resident for each in self.chain.scores)
            free = (
                axes[count]
                if is_resident
                else axes[-2]
                if block in self.scores
                else axes[count + 1]
            )
            last = (free, axes[-1]) if staging.along_k else (axes[-1], free)
            is_ready = (
                isinstance(value, Load)
                and value.indices[-2:] == last
                and visit.variables(*value.indices[:-2]).isdisjoint(last)
                and not is_gather(value)
                and all(
                    load is value or load.buffer is not value.buffer
                    for load in visit.loads(self._factor(block, 1 - position))
                )
            )
            if staging.is_stored or not is_ready:
                others = [axis for axis in op.axes_of(value) if axis not in last]
                others.sort(key=axes.index)
                copy = self.sch.cache_factor(
                    block, position, [axes.index(x) for x in (*others, *last)]
                )
                self.helpers.add(self.state.adopt(copy).uid)

    def _pad(self, block: BlockRV, axis: int, multiple: int, among: Sequence[BlockRV] = ()) -> None:
        extent = self.state.node(block).axes[axis].extent
        if multiple > 1 and (make.constant_of(extent) or 1) % multiple:
            before = self.state.uids()
            self.sch.pad_axis(block, axis, multiple, among)
            self.helpers |= self.state.uids() - before

    def _pad_rows(self, blocks: Sequence[BlockRV]) -> None:
        rows = 1
        for factor in self.tiling.rows:
            rows *= factor
        self._pad(self.scores[0], len(self.batch), rows, blocks)

    def _cache_terms(self) -> None:
        """What the followers share with a maximum, and each GEMM's weights, become stages."""
        state, count = self.state, len(self.batch)
        for sink in self.leaders:
            update = as_update(state.node(self.sinks[sink]).body)
            is_followed = any(other.reads(sink) for other in self.followers)
            if (
                is_followed
                and not sink.streamed
                and update
                and not isinstance(update.operand, Load)
            ):
                self.stages.append(state.adopt(self.sch.cache_term(self.sinks[sink])))
        for sink, block in self.sinks.items():
            if sink.streamed:
                position, last = 1 - sink.streamed.factor.position, len(state.node(block).axes) - 1
                weights = self._factor(block, position)
                if (
                    not isinstance(weights, Load)
                    or state.producer(weights.buffer) not in self.stages
                ):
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
        count, tiling = len(self.batch), self.tiling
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
        self.finals = []
        return loops

    def _live(self, blocks: Sequence[BlockRV]) -> list[BlockRV]:
        """In program order."""
        by_uid = {block.uid: block for block in blocks}
        return [by_uid[x.uid] for x in blocks_in(self.sch.func.body) if x.uid in by_uid]

    def _move_scores(self, step: LoopRV) -> list[BlockRV | None]:
        for block in reversed(self._live(self.stages)):
            self.sch.compute_at(block, step, ignore_selects=True)
        for block in reversed(self.scores):
            self.sch.compute_at(block, step, index=0, ignore_selects=True)
        if not self.tiling.starts_scores:
            return [None] * len(self.scores)
        depth = self._depth_of(step) + 1
        return [self.sch.decompose_reduction(x, self.sch.get_loops(x)[depth]) for x in self.scores]

    def _depth_of(self, loop: LoopRV) -> int:
        return [x.var for x in self.sch.get_loops(self.scores[0])].index(loop.var)

    # What comes after the keys

    @property
    def kernel(self) -> Stmt:
        return self.state.nest_of(self.scores[0])

    def _move_epilogue(self, tile: LoopRV) -> None:
        state, sch = self.state, self.sch
        self.ending: set[int] = set()  # the blocks that run after the last key
        # An epilogue is folded into the last block that it reads, which should be the widest.
        finals = sorted(self.finals, key=lambda block: elements(state.output(block)))
        for block in finals:
            sch.reverse_compute_at(block, tile)
            self.ending.add(block.uid)
        tried: set[int] = set()
        while op := self._next_consumer(tried):
            tried.add(op.block.uid)
            if self._moved_in(state.handle(op.block), tile) and op.block.uid in self.program:
                state.fused += (op.name,)
        for buffer in visit.buffers_written(self.kernel):
            inside = {block.uid for block in top_blocks(self.kernel)}
            readers = _own_readers(state, buffer)
            outside = [state.handle(block) for block in readers if block.uid not in inside]
            writers = [x for x in top_blocks(self.kernel) if buffer in visit.buffers_written(x)]
            is_stored = writers[-1].uid in self.ending and len(outside) == len(readers)
            if (
                outside
                and not state.is_parameter(buffer)
                and not (is_stored and self._is_exact(buffer))
            ):
                copy = state.adopt(state.cache_read(outside, buffer, "global"))
                if not self._moved_in(copy, tile):
                    raise ScheduleError(f"{buffer.name} cannot be stored a tile at a time")

    def _is_exact(self, buffer: Buffer) -> bool:
        """Whether storing it stores no padded rows."""
        return self.tiling.parts in (1, None)

    def _next_consumer(self, tried: Collection[int]) -> Operator | None:
        """An elementwise operator on the kernel's results, whose other inputs are ready."""
        state, kernel = self.state, self.kernel
        results, late = set(visit.buffers_written(kernel)), set[Buffer]()
        nests = state.nests()
        for nest in nests[[id(each) for each in nests].index(id(kernel)) + 1 :]:
            read = visit.buffers_read(nest)
            size = max((elements(buffer) for buffer in read if buffer in results), default=0)
            op = state.open_operator(nest) if size and late.isdisjoint(read) else None
            is_new = op and op.block.uid not in tried and op.block.uid not in state.kept_apart
            if op and is_new and op.is_map and op.size(op.spatial) <= size:
                return op
            late.update(visit.buffers_written(nest))
        return None

    def _moved_in(self, block: BlockRV, tile: LoopRV) -> bool:
        read = set(visit.buffers_read(self.state.node(block)))
        sources = [x for x in top_blocks(self.kernel) if read & set(visit.buffers_written(x))]
        if sources[-1].uid in self.ending and accepted(self.sch.reverse_compute_inline, block):
            return True
        is_moved = accepted(self.sch.reverse_compute_at, block, tile)
        self.ending |= {block.uid} if is_moved else set()
        return is_moved

    def _described(
        self, loops: list[LoopRV], tile: LoopRV, starts: Sequence[BlockRV | None]
    ) -> Fused:
        state, tiling, count = self.state, self.tiling, len(self.batch)
        every = [state.handle(block) for block in top_blocks(self.kernel)]
        finals = [block for block in every if block.uid in self.ending]
        under = {block.uid for block in top_blocks(self.sch.get(loops[-1]))} - self.ending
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
            or any(x is not self.kernel for x in state.readers(buffer))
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
            inits=[block for block in every if block.uid not in under | self.ending],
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


def _index_map(op: Operator, outputs: Sequence[Expr]) -> IndexMap:
    inputs = {axis: Var(f"i{n}", axis.dtype) for n, axis in enumerate(op.extents)}
    return IndexMap(
        tuple(inputs.values()), tuple(visit.substitute_expr(x, inputs) for x in outputs)
    )


def _axis_of(op: Operator, loop: For) -> Var:
    return next(axis.var for axis in op.block.axes if axis.value is loop.var)
