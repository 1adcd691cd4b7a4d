"""A chain's blocks, each in a plain nest, brought to one set of axes.

A block gets [batch..., row, (width), outer keys..., key, (depth)], and a buffer of scores gets
[batch..., outer keys..., row, key].
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from looptir.auto.patterns.chain import COSTLY, Chain
from looptir.auto.patterns.chain_reader import is_gather, ranges_of, simplified, solved, width_axis
from looptir.auto.patterns.operator import Operator, elements, operations
from looptir.auto.state import State, accepted
from looptir.ir import make, visit
from looptir.ir.arith import Ranges, normalize
from looptir.ir.errors import ScheduleError
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.index_map import IndexMap
from looptir.ir.stmt import Block, For
from looptir.schedule import BlockRV
from looptir.schedule.analysis.locate import top_blocks


def other_readers(state: State, buffer: Buffer) -> list[Block]:
    """The blocks that read a buffer, and do not write it."""
    blocks = (block for nest in state.readers(buffer) for block in top_blocks(nest))
    reading = (block for block in blocks if buffer in visit.buffers_read(block))
    return [block for block in reading if buffer not in visit.buffers_written(block)]


class Members:
    def __init__(self, state: State, chain: Chain, folds_group: bool) -> None:
        self.state, self.sch, self.chain = state, state.sch, chain
        self.scores: list[BlockRV] = []
        self.stages: list[BlockRV] = []  # that have a nest of their own
        self.sinks = {sink: state.handle(sink.op.block) for sink in chain.sinks}
        self.copies: list[BlockRV] = []  # of results, to the program's own layout
        folded = chain.group if folds_group else ()
        self.batch = [
            x for x in chain.op.spatial if x in (*chain.batch, *chain.group) and x not in folded
        ]
        # Only the first may be symbolic.
        self.row_axes = sorted((*folded, chain.row), key=lambda axis: chain.op.is_constant([axis]))
        self._take_in_stages()
        self._to_common_axes()

    @property
    def blocks(self) -> list[BlockRV]:
        return [*self.scores, *self.stages, *self.sinks.values()]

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
                readers = [state.handle(x) for x in other_readers(state, output) if x.uid in inside]
                sch.cache_write(block, 0, "global", readers)

    def _own_copy(self, op: Operator, inside: Collection[int]) -> tuple[BlockRV, list[BlockRV]]:
        """The block that computes the operator's output for the chain alone, and its readers."""
        state, buffer = self.state, op.output
        ours, is_shared = [], state.is_parameter(buffer)
        for reader in (x for x in other_readers(state, buffer) if x.uid not in inside):
            self._gather_through(reader)
        for reader in other_readers(state, buffer):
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

    def _gather_through(self, block: Block) -> None:
        """A stage that is only gathered from, as a log-softmax is, runs at just those elements."""
        state = self.state
        op = state.open_operator(state.nest_of(block))
        if op is None or not op.is_map or state.is_parameter(op.output):
            return
        readers = other_readers(state, op.output)
        loads = (x for each in readers for x in visit.mentions_in(each) if x.buffer is op.output)
        if all(isinstance(load, Load) and is_gather(load) for load in loads):
            for reader in map(state.handle, readers):
                state.adopt(self.sch.recompute(reader, state.read_index(reader, op.output)))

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
        waiting = {block.uid: block for block in self.blocks[1:]}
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
        ours = {state.output(block) for block in self.blocks}
        for op in map(state.operator, self.blocks):  # New axes simplify its indices.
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
            for reader in filter(None, map(state.open_operator, state.readers(buffer))):
                results[:0] = self._following(reader, buffer)

    def _following(self, op: Operator, buffer: Buffer) -> list[Buffer]:
        """Give a map the axes of its input. Returns its output, if that has taken them too."""
        loads = [load for load in op.loads if load.buffer is buffer]
        if not op.is_map or len(loads) != 1 or op.size(op.spatial) != elements(buffer):
            return []
        if is_gather(loads[0]) or loads[0].indices == tuple(op.extents):
            return []
        block, axes = (
            self.state.handle(op.block),
            simplified(loads[0].indices, ranges_of(self.sch.func, op)),
        )
        if not accepted(self.sch.transform_block_layout, block, _index_map(op, axes)):
            return []
        op = self.state.operator(block)
        is_of_rows = len(axes) == len(self.batch) + 1 and not self.state.is_parameter(op.output)
        is_done = is_of_rows and accepted(self._lay_out, op, op.element, list(op.extents))
        return [self.state.output(block)] if is_done else []

    def _remap(self, op: Operator, place: list[Expr]) -> None:
        """`place` is the batch, the row and the keys in terms of its axes."""
        ranges = ranges_of(self.sch.func, op)
        axes = simplified(place, ranges)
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


def _index_map(op: Operator, outputs: Sequence[Expr]) -> IndexMap:
    inputs = {axis: Var(f"i{n}", axis.dtype) for n, axis in enumerate(op.extents)}
    return IndexMap(
        tuple(inputs.values()), tuple(visit.substitute_expr(x, inputs) for x in outputs)
    )


def _axis_of(op: Operator, loop: For) -> Var:
    return next(axis.var for axis in op.block.axes if axis.value is loop.var)
