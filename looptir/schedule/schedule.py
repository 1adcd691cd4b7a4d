"""`Schedule`: each method resolves its handles and calls the primitive of the same name."""

from __future__ import annotations

import copy
import random
from collections.abc import Collection, Sequence
from typing import NoReturn, Self, overload

from looptir.ir import visit
from looptir.ir.analysis.access import Site
from looptir.ir.errors import ScheduleError
from looptir.ir.layout import Layout
from looptir.ir.stmt import For, LoopKind
from looptir.schedule import arguments
from looptir.schedule.analysis import locate
from looptir.schedule.arguments import MapLike, adopted, integer, listed, reject
from looptir.schedule.handles import BlockRV, BlockView, ExprRV, Handle, LoopRV
from looptir.schedule.primitives import sample
from looptir.schedule.primitives.cache.cache_factor import cache_factor
from looptir.schedule.primitives.cache.cache_inplace import cache_inplace
from looptir.schedule.primitives.cache.cache_read import cache_read
from looptir.schedule.primitives.cache.cache_term import cache_term
from looptir.schedule.primitives.cache.cache_write import cache_write
from looptir.schedule.primitives.cache.reindex import reindex, reindex_cache
from looptir.schedule.primitives.cache.rolling_buffer import rolling_buffer
from looptir.schedule.primitives.compute.compute_at import compute_at
from looptir.schedule.primitives.compute.compute_inline import compute_inline
from looptir.schedule.primitives.compute.infer_blocks import infer_blocks
from looptir.schedule.primitives.compute.inline_across_tma import (
    inline_across_tma,
    reverse_inline_across_tma,
)
from looptir.schedule.primitives.compute.recompute import recompute
from looptir.schedule.primitives.compute.reverse_compute_at import reverse_compute_at
from looptir.schedule.primitives.layout.decompose_padding import decompose_padding
from looptir.schedule.primitives.layout.pad_axis import pad_axis
from looptir.schedule.primitives.layout.pad_einsum import pad_einsum
from looptir.schedule.primitives.layout.pad_ragged import pad_ragged
from looptir.schedule.primitives.layout.set_scope_layout_align import (
    set_layout,
    set_scope,
    storage_align,
)
from looptir.schedule.primitives.layout.transform_block_layout import (
    reorder_block_iter_var,
    transform_block_layout,
)
from looptir.schedule.primitives.layout.transform_layout import traced_padding, transform_layout
from looptir.schedule.primitives.loops.add_unit_loop import add_unit_loop
from looptir.schedule.primitives.loops.annotate import annotate, unannotate
from looptir.schedule.primitives.loops.bind_parallel_vectorize import bind, serial, set_kind
from looptir.schedule.primitives.loops.fuse import fuse
from looptir.schedule.primitives.loops.hoist_condition import hoist_condition
from looptir.schedule.primitives.loops.loop_partition import loop_partition
from looptir.schedule.primitives.loops.merge import merge
from looptir.schedule.primitives.loops.narrow import narrow
from looptir.schedule.primitives.loops.rasterize import rasterize
from looptir.schedule.primitives.loops.reorder import reorder
from looptir.schedule.primitives.loops.split import split
from looptir.schedule.primitives.loops.zigzag import zigzag
from looptir.schedule.primitives.propagate.inline_most import inline_most
from looptir.schedule.primitives.propagate.parallelize_like import checked_kinds, parallelize_like
from looptir.schedule.primitives.propagate.transform_like import transform_like
from looptir.schedule.primitives.reduction.decompose_reduction import decompose_reduction
from looptir.schedule.primitives.reduction.decompose_scan import decompose_scan
from looptir.schedule.primitives.reduction.hoist_scales import hoist_scales
from looptir.schedule.primitives.reduction.infer_scan import infer_scan
from looptir.schedule.primitives.reduction.rfactor import rfactor
from looptir.schedule.primitives.reduction.rolling_update import rolling_update
from looptir.schedule.primitives.reduction.split_k_update import split_k_update
from looptir.schedule.primitives.scatter.keep_last import keep_last
from looptir.schedule.primitives.scatter.split_by_owner import split_by_owner
from looptir.schedule.primitives.tensorize.blockize import blockize, blockize_blocks
from looptir.schedule.primitives.tensorize.distribute import distribute
from looptir.schedule.primitives.tensorize.pipeline_specialize import pipeline, specialize
from looptir.schedule.primitives.tensorize.rotate import ping_pong, rotate
from looptir.schedule.primitives.tensorize.tensorize import tensorize
from looptir.schedule.recheck import is_accepted
from looptir.schedule.state import LOCK, BlockLike, BufferLike, Factors, ScheduleState, step
from looptir.schedule.trace.trace import Trace


def _not_offered(name: str, why: str, instead: str = "leave the call out") -> NoReturn:
    raise ScheduleError(f"looptir does not offer {name}", why, instead)


class Schedule(ScheduleState):
    """A program, and the steps that change how it runs but not what it computes.

    Every step is checked. One that is refused raises `ScheduleError` and changes nothing. Steps
    take and return handles, and a block's name will do for its handle. The listings show a program
    before a step and after it. They leave blocks out: `S(i)` is a block with an axis bound to `i`.
    """

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace(self._steps)

    def copy(self) -> Self:
        """An independent schedule in the same state. This one's handles work in it."""
        with LOCK:
            other = copy.copy(self)
            other._history, other._steps = list(self._history), list(self._steps)
            other._handles = set(self._handles)
        other._random = random.Random(self.fork_seed())
        return other

    def fork_seed(self) -> int:
        """Draw a seed for another schedule."""
        return self._random.randrange(1, 2**31)

    def show(self) -> None:
        """Print the module and the trace."""
        self.mod.show()
        self.trace.show()

    @step
    def enter_postproc(self) -> None:
        """Say that a replay may leave out the steps from here on."""

    # Queries

    @step
    def work_on(self, func_name: str) -> None:
        """Choose the function in which names are looked up. A handle always knows its own."""
        self._default = self._function_name(func_name)

    @step
    def get_block(self, name: str, func_name: str | None = None) -> BlockRV:
        """The one block of that name."""
        self._active = self._function_name(func_name)
        return self._block_handle(locate.block_named(self._func, name))

    @step
    def get_loops(self, block: BlockLike) -> list[LoopRV]:
        """The loops around a block, outermost first, up to the enclosing block."""
        return [self._loop_handle(loop.var) for loop in self._found(block).loops]

    @step
    def get_child_blocks(self, block_or_loop: BlockLike | LoopRV) -> list[BlockRV]:
        """The nearest blocks beneath a block or a loop, in order."""
        found = locate.find(self._func, self._block_or_loop(block_or_loop))
        return [self._block_handle(child.node) for child in found.blocks()]

    @step
    def get_producers(self, block: BlockLike) -> list[BlockRV]:
        """The earlier blocks of its scope that write a buffer which it reads or writes."""
        return list(map(self._block_handle, locate.producers(self._found(block))))

    @step
    def get_consumers(self, block: BlockLike) -> list[BlockRV]:
        """The later blocks of its scope that read or write a buffer which it writes."""
        return list(map(self._block_handle, locate.consumers(self._found(block))))

    @step
    def get_output_blocks(self, scope_block: BlockLike) -> list[BlockRV]:
        """The children of a block that write a buffer from outside it."""
        scope = self._found(scope_block, "scope_block").node
        blocks, own = locate.top_blocks(scope.body), set(scope.allocs)
        return [self._block_handle(b) for b in blocks if set(visit.block_writes(b)) - own]

    @overload
    def get(self, rand_var_or_sref: LoopRV) -> For: ...
    @overload
    def get(self, rand_var_or_sref: BlockRV) -> BlockView: ...
    @overload
    def get(self, rand_var_or_sref: ExprRV) -> int: ...
    def get(self, rand_var_or_sref: Handle) -> For | BlockView | int:
        """What a handle stands for now: a loop, a view of a block or a sample's value."""
        with self._querying("get", handle=rand_var_or_sref):
            handle = arguments.handle(rand_var_or_sref)
            if isinstance(handle, ExprRV):
                return handle.value
            if isinstance(handle, LoopRV):
                return locate.find_loop(self._func, self._loop(handle)).node
            return BlockView(self._found(handle).node, Site.of(self._func))

    # Loops

    @step
    def split(
        self,
        loop: LoopRV,
        factors: Factors,
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopRV]:
        """Replace a loop by one loop for each factor, outermost first. With `[None, 4]`:

            for i in range(10): S(i)        for i_0, i_1 in T.grid(3, 4): S(i_0 * 4 + i_1)

        One factor may be None, and is rounded up. If the factors overshoot, blocks get a `T.where`.
        Legal when they cover the extent, and with `disable_predication` when they need no guard.
        """
        options = self._factors(factors), preserve_unit_iters, disable_predication
        return self._new_loops(*split(self._func, self._loop(loop), *options))

    @step
    def fuse(self, *loops: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        """Replace directly nested loops by one.

            for i, j in T.grid(3, 4): S(i, j)        for f in range(12): S(f // 4, f % 4)

        Legal when no extent depends on another of them. A reduce loop with an init joins a spatial
        one only if its extent is a constant, or is positive whenever the sizes are.
        """
        return self._new_loop(*fuse(self._func, self._loops(loops, least=1), preserve_unit_iters))

    @step
    def reorder(self, *ordered_loops: LoopRV) -> None:
        """Put loops of one nest in this order. The loops between them stay. With `(k, i)`:

            for i, j, k in T.grid(2, 3, 4): S(i, j, k)    for k, j, i in T.grid(4, 3, 2): S(i, j, k)

        Legal when each loop that moves holds only the next, and two accesses to one element, one of
        them a write, keep their order. Updates that commute and private temporaries do not count.
        """
        self._update(reorder(self._func, self._loops(ordered_loops, least=0)))

    @step
    def rasterize(self, rows: LoopRV, cols: LoopRV, group: int | ExprRV) -> LoopRV:
        """Fuse two tile loops into one that runs down `group` rows before the next column.

        Tiles that run together then share operands in L2. Legal when `reorder(cols, rows)` is.
        """
        loops = self._loop(rows, "rows"), self._loop(cols, "cols")
        return self._new_loop(*rasterize(self._func, *loops, integer(group, "group", least=1)))

    @step
    def zigzag(self, loop: LoopRV) -> None:
        """Visit a loop's iterations from both ends in turn. The handle stays valid.

            for i in range(5): S(i)         for i in range(5): S([4, 0, 3, 1, 2][i])

        If the work grows with `i`, each pair then has the same amount. Legal when `parallel` is.
        """
        self._update(zigzag(self._func, self._loop(loop)))

    @step
    def narrow(self, loop: LoopRV) -> None:
        """Cut the iterations that change nothing from both ends of a loop. The handle stays valid.

            for k in range(8):                      for k in range(i + 1):
                C[i] += A[i, k] if k <= i else 0        C[i] += A[i, k] if k <= i else 0

        Legal when a mask or a predicate makes every store in them keep its element's value. A NaN
        that only masked terms would have made, as of `0 * inf`, may disappear.
        """
        self._update(narrow(self._func, self._loop(loop)))

    @step
    def merge(self, *loops: LoopRV) -> LoopRV:
        """Join sibling nests of equal extents, down to these loops, into one nest.

            for i in range(8): P(i)         for i_m in range(8): P(i_m); Q(i_m)
            for j in range(8): Q(j)

        Legal when no iteration of a later nest would overtake an access that it depends on.
        """
        return self._new_loop(*merge(self._func, self._loops(loops, least=2)))

    @step
    def loop_partition(
        self, loop: LoopRV, factors: Factors, preserve_unit_iters: bool = True
    ) -> list[LoopRV]:
        """Cut a loop of constant extent into consecutive loops of these lengths. With `[2, None]`:

            for i in range(7): S(i)         for i0 in range(2): S_i0(i0)
                                            for i1 in range(5): S_i1(i1 + 2)

        None, or an extra last loop, takes the rest. Each piece has its own copies of the blocks.
        """
        var, lengths = self._loop(loop), self._factors(factors)
        return self._new_loops(*loop_partition(self._func, var, lengths, preserve_unit_iters))

    @step
    def add_unit_loop(self, block_or_loop: BlockLike | LoopRV) -> LoopRV:
        """Put `for u in range(1)` directly around a block or a loop."""
        return self._new_loop(*add_unit_loop(self._func, self._block_or_loop(block_or_loop)))

    @step
    def parallel(self, loop: LoopRV) -> None:
        """Turn `range(n)` into `T.parallel(n)`, which runs on the CPU's threads.

        Legal when the iterations are independent: of each buffer that the loop writes, each has its
        own elements, or reads only what it wrote to a temporary, or all store one unread value.
        """
        self._update(set_kind(self._func, self._loop(loop), LoopKind.PARALLEL))

    @step
    def vectorize(self, loop: LoopRV) -> None:
        """Turn `range(n)` into `T.vectorized(n)`, a vector's lanes. Legal when `parallel` is."""
        self._update(set_kind(self._func, self._loop(loop), LoopKind.VECTORIZED))

    @step
    def bind(self, loop: LoopRV, thread_axis: str, turns: bool = False) -> None:
        """Turn `range(n)` into `T.thread_binding(n, thread=thread_axis)`.

        The axes are `blockIdx.*`, `cluster.x`, `threadIdx.*`, `warp`, `warpgroup` and `vthread.*`.
        With `turns`, warpgroups ping-pong: each has a tile of its own, and they share a pipeline.
        Legal when `parallel` is, or when the loop is a plain reduction and the axis `threadIdx.*`.
        """
        self._update(bind(self._func, self._loop(loop), thread_axis, turns))

    @step
    def unroll(self, loop: LoopRV) -> None:
        """Turn `range(n)` into `T.unroll(n)`. Always legal."""
        self._update(set_kind(self._func, self._loop(loop), LoopKind.UNROLLED))

    @step
    def serial(self, block_or_loop: BlockLike | LoopRV) -> None:
        """Make a loop, or all in a block, no longer parallel, vectorized, unrolled or bound."""
        self._update(serial(self._func, self._block_or_loop(block_or_loop)))

    @step
    def annotate(self, block_or_loop: BlockLike | LoopRV, ann_key: str, ann_val: object) -> None:
        """Set an annotation to a number, a string, a sample or a list of those.

        A key that lowering acts on is checked. One that records a step, as `pipeline`, is refused.
        """
        target, value = self._block_or_loop(block_or_loop), arguments.annotation_value(ann_val)
        self._update(annotate(self._func, target, ann_key, value))

    @step
    def unannotate(self, block_or_loop: BlockLike | LoopRV, ann_key: str) -> None:
        """Remove an annotation that `annotate` could have set."""
        self._update(unannotate(self._func, self._block_or_loop(block_or_loop), ann_key))

    # Where a block is computed

    @step
    def compute_at(
        self,
        block: BlockLike,
        loop: LoopRV,
        preserve_unit_loops: bool = False,
        index: int = -1,
        ignore_selects: bool = False,
    ) -> None:
        """Move a producer under `loop`, to compute a box around what its consumers read there.

            for i in range(9): B[i] = A[i] * 2      for i in range(8):
            for i in range(8):                          for ax0 in range(2): B[i + ax0] = ...
                C[i] = B[i] + B[i + 1]                  C[i] = B[i] + B[i + 1]

        `index` is its place among the loop's statements: -1 the last legal one, -2 the first. The
        box spans the thread loops that share the buffer, so bind those and set the scope first.
        With `ignore_selects`, it also spans what a mask keeps from being read, as whole tiles need.
        Legal when the block alone defines its outputs, none is a parameter, all their readers are
        under `loop`, and no input changes between the old place and the new.
        """
        uid, index = self._block(block), integer(index, "index", least=-2)
        if not isinstance(loop, LoopRV) or loop.var is not None:
            options = preserve_unit_loops, index, ignore_selects
            self._update(compute_at(self._func, uid, self._loop(loop), *options))
        elif loop.name == "inline":
            self._update(compute_inline(self._func, uid))

    @step
    def reverse_compute_at(
        self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Move a consumer under `loop`, to run the instances that each iteration makes ready.

            for i, j in T.grid(3, 4): B[i, j] = ...     for i in range(3):
            for i, j in T.grid(3, 4):                       for j in range(4): B[i, j] = ...
                C[i, j] = B[i, j] + 1                       for ax0 in range(4): C[i, ax0] = ...

        Legal when every instance still runs, after its inputs are final. A block that accumulates
        must run each once. One that only overwrites may run more often, as under a reduce loop.
        """
        options = preserve_unit_loops, integer(index, "index", least=-2)
        self._update(reverse_compute_at(self._func, self._block(block), self._loop(loop), *options))

    @step
    def compute_inline(self, block: BlockLike) -> None:
        """Remove a producer, and compute its value wherever that is read.

            for i in range(8): B[i] = A[i] * 2
            for i in range(7): C[i] = B[i + 1]      for i in range(7): C[i] = A[i + 1] * 2

        Legal when the block is one store with no init, it alone writes a buffer that is no
        parameter, an element determines its value, and no input changes before the reads.
        """
        self._update(inline_across_tma(self._func, self._block(block)))

    @step
    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Fold a consumer into the producer of its latest input, which keeps its name and loops.

            for i in range(8): B[i] = A[i] * 2      for i in range(8): C[i] = A[i] * 2 + 1
            for i in range(8): C[i] = B[i] + 1

        Legal when both are one store with no init, nothing else uses the buffer between them, each
        instance reads one element that no other does, and it may run that early. A mere copy also
        folds into a reduction, which then accumulates in its place.
        """
        self._update(reverse_inline_across_tma(self._func, self._block(block)))

    @step
    def recompute(
        self,
        block: BlockLike,
        read_buffer_index: int | str,
        consumer_blocks: Sequence[BlockLike] = (),
    ) -> BlockRV:
        """Give the block, and `consumer_blocks`, their own copy of a producer; return the copy.

            for i, j, k: S[i, j] += X[i, k] * W[j, k]   for i, k: S_again[i] += X[i, k] * W[y[i], k]
            for i: C[i] = S[i, y[i]]                    for i: C[i] = S_again[i]

        For a gather it computes just the chosen elements, and otherwise all. A producer that is
        left with no reader goes. Legal when it alone defines the buffer, in a plain nest.
        """
        uid, buffer = self._buffer_at(block, "read", read_buffer_index)
        others = self._blocks(consumer_blocks, "consumer_blocks") or []
        return self._new_block(*recompute(self._func, uid, buffer, others))

    @step
    def infer_blocks(
        self,
        scope_block: BlockLike = "root",
        part_updates: bool = False,
        ragged: bool = False,
        scatters: bool = False,
    ) -> None:
        """Give a block, named after what it writes, to each nest of a scope that has none.

        Other spellings of a GEMM become `C[...] += a * b`. With `part_updates`, a reduction also
        leaves a loop that it shares, and takes an `if` around it into its term. With `ragged`, the
        blocks go inside the loops whose bounds vary, so that steps can name those. With
        `scatters`, names and tests between the loops of a scatter go into its block, and scatters
        into different arrays get their own nests. Always legal.
        """
        scope = self._block(scope_block, "scope_block")
        self._update(infer_blocks(self._func, scope, part_updates, ragged, scatters))

    # Scatters

    @step
    def pad_ragged(self, block: BlockLike, rows: int) -> BlockRV:
        """Cut a ragged sum's groups into tiles of `rows`, and return the block that sums them.

            for g:                                  for x: Group[x], First[x], Owner[x] = ...
              for r in range(At[g], At[g + 1]):     for t, i, k:
                for k: Y[r] += X[r, k] * W[g, k]      S[t, i] += X[First[t] + i, k] * W[Group[t], k]
                                                    for t, i:
                                                      if Owner[First[t] + i] == t: Y[...] = S[t, i]

        There are as many tiles as any offsets could need, and the spare ones store nothing. Legal
        when the block's top-level nest is one such sum, and its offsets are `sorted` or it asserts
        that they are.
        """
        rows = integer(rows, "rows", least=1)
        return self._new_block(*pad_ragged(self._func, self._block(block), rows))

    @step
    def hoist_condition(self, loop: LoopRV) -> None:
        """Skip the iterations whose results a condition throws away.

            for t:                                  for t:
                tmp = f(A[t])                           if Used[t]:
                if Used[t]: B[t] = tmp                      tmp = f(A[t]); ...

        Legal for the conditions that are fixed in an iteration, and that every store is under,
        except those to the iteration's own temporaries. Take it last.
        """
        self._update(hoist_condition(self._func, self._loop(loop)))

    @step
    def hoist_scales(self, block: BlockLike, run: int) -> BlockRV:
        """Sum each `run` terms before the factors that they share, and return the block that does.

            for k: C += A[k] * S[k // 4]        for r, k: C_runs[r] += A[r * 4 + k]
                                                for r: C += C_runs[r] * S[r]

        Legal for a sum of products along one axis of whole runs, alone in a plain nest. As with
        `rfactor`, floats then round differently.
        """
        run = integer(run, "run", least=1)
        return self._new_block(*hoist_scales(self._func, self._block(block), run))

    @step
    def keep_last(self, block: BlockLike) -> None:
        """Of a scatter's iterations that store to one element, let only the last one store.

            for i: B[At[i]] = A[i]          for i: B_last[At[i]] = -1
                                            for i: B_last[At[i]] = max(B_last[At[i]], i)
                                            for i: if B_last[At[i]] == i: B[At[i]] = A[i]

        All three nests can then be bound, and the result stays that of the plain loop. Legal when
        the block is alone in a top-level nest, and reads nothing that it stores.
        """
        self._update(keep_last(self._func, self._block(block)))

    @step
    def split_by_owner(self, loop: LoopRV, parts: int) -> LoopRV:
        """Put a loop over `parts` owners around a scatter's loop, and return it.

            for i: B[At[i]] += A[i]         for owner in range(4):
                                                for i: if At[i] % 4 == owner: B[At[i]] += A[i]

        Each element gets its updates in their old order, so sums are repeatable. Every owner reads
        all the indices. Legal when no two owners touch an element that either one stores.
        """
        parts = integer(parts, "parts", least=1)
        return self._new_loop(*split_by_owner(self._func, self._loop(loop), parts))

    # Caches

    @step
    def cache_read(
        self,
        block: BlockLike,
        read_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Copy a box around what the block reads to another memory, and return the copying block.

            for i in range(4): C[i] = A[i + 3]      for j in range(4): A_local[j + 3] = A[j + 3]
                                                    for i in range(4): C[i] = A_local[i + 3]

        All readers of the same values switch to the copy, unless `consumer_blocks` lists which do.
        Legal when no write comes between the copy and a read.
        """
        uid, buffer = self._buffer_at(block, "read", read_buffer_index)
        readers = self._blocks(consumer_blocks, "consumer_blocks")
        return self._new_block(*cache_read(self._func, uid, buffer, storage_scope, readers))

    @step
    def cache_write(
        self,
        block: BlockLike,
        write_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Make the block write to another memory, and return the block that copies it back.

            for i in range(4): C[i] = A[i]          for i in range(4): C_local[i] = A[i]
                                                    for j in range(4): C[j] = C_local[j]

        Legal when the written elements do not depend on data, the block does not need what the
        buffer held before, and `consumer_blocks`, which read the cache, need only cached elements.
        """
        uid, buffer = self._buffer_at(block, "write", write_buffer_index)
        readers = self._blocks(consumer_blocks, "consumer_blocks")
        return self._new_block(*cache_write(self._func, uid, buffer, storage_scope, readers))

    @step
    def cache_inplace(
        self, block: BlockLike, read_buffer_index: int | str, storage_scope: str
    ) -> list[BlockRV]:
        """Cache a buffer that the block both reads and writes; return the copies in and out.

            for i in range(9):              X_local[0:10] = X[0:10]
                X[i + 1] += X[i]            for i in range(9): X_local[i + 1] += X_local[i]
                                            X[1:10] = X_local[1:10]

        A reduction's output has no read index, so give its name.
        """
        is_name = isinstance(read_buffer_index, str)
        source = read_buffer_index if is_name else ("read", read_buffer_index)
        func, *copies = cache_inplace(self._func, *self._buffer(block, source), storage_scope)
        return [self._new_block(func, uid) for uid in copies]

    @step
    def reindex(self, block: BlockLike, buffer: BufferLike) -> BlockRV:
        """Cache one access in a buffer that the block's axes index directly; return the copy.

            C[i] += X[i + k] * W[k]         X_reindex[i, k] = X[i + k]
                                            C[i] += X_reindex[i, k] * W[k]

        Legal as `cache_read` or `cache_write` is, if the block has one set of indices for `buffer`.
        """
        return self._new_block(*reindex(self._func, *self._buffer(block, buffer)))

    @step
    def reindex_cache_read(
        self, block: BlockLike, read_buffer_index: int | str, storage_scope: str, index_map: MapLike
    ) -> BlockRV:
        """Like `reindex` of a read, in that scope, and at an injective map of the block's axes."""
        uid, buffer = self._buffer_at(block, "read", read_buffer_index)
        slot = self._index_map(index_map, len(self._found(block).node.axes))
        return self._new_block(*reindex_cache(self._func, uid, buffer, storage_scope, slot))

    @step
    def reindex_cache_write(
        self,
        block: BlockLike,
        write_buffer_index: int | str,
        storage_scope: str,
        index_map: MapLike,
    ) -> BlockRV:
        """Like `reindex` of a write, in that scope, and at an injective map of the block's axes."""
        uid, buffer = self._buffer_at(block, "write", write_buffer_index)
        slot = self._index_map(index_map, len(self._found(block).node.axes))
        return self._new_block(*reindex_cache(self._func, uid, buffer, storage_scope, slot))

    @step
    def cache_factor(self, block: BlockLike, factor: int, axes: Sequence[int]) -> BlockRV:
        """Compute factor 0 or 1 of `C += a * b` ahead, with these axes as its dimensions.

            C[i] += (A[i, k] + 1) * B[k]        A_factor[k, i] = A[i, k] + 1
                                                C[i] += A_factor[k, i] * B[k]

        Legal when the block is alone in one whole loop for each axis, and `axes` has all it uses.
        """
        return self._new_block(*cache_factor(self._func, self._block(block), factor, axes))

    @step
    def cache_term(self, block: BlockLike) -> BlockRV:
        """Compute a reduction's term ahead, in a buffer that its axes index; return that block.

            M[i] = max(M[i], X[i, j] * 2)       M_term[i, j] = X[i, j] * 2
            L[i] += exp(X[i, j] * 2 - M[i])     M[i] = max(M[i], M_term[i, j])
                                                L[i] += exp(M_term[i, j] - M[i])

        Later blocks that compute the same value read it too, until one of its inputs changes.
        Legal when the block is alone in one whole loop for each axis.
        """
        return self._new_block(*cache_term(self._func, self._block(block)))

    @step
    def rolling_buffer(self, block: BlockLike, write_buffer_index: int | str) -> None:
        """Keep the overlap of a producer's tiles in a circular buffer, and compute it only once.

            for j in range(3): B[i + j] = ...       for j in range(3):
            C[i] = B[i] + B[i + 2]                      if i < 1 or j >= 2: B[(i + j) % 3] = ...
                                                    C[i] = B[i % 3] + B[(i + 2) % 3]

        Legal when boxes of a fixed width slide forwards under serial loops, and the block would
        compute the same values again.
        """
        uid, buffer = self._buffer_at(block, "write", write_buffer_index)
        self._update(rolling_buffer(self._func, uid, buffer))

    # Reductions

    @step
    def decompose_reduction(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Move a reduction's init to a block of its own just before `loop`, and return that.

            for k, j in T.grid(8, 4):           for j_init in range(4): C[j_init] = 0
                with T.init(): C[j] = 0         for k, j in T.grid(8, 4): C[j] += A[k, j]
                C[j] += A[k, j]

        Legal when each element's init runs once under `loop`, and can pass all else there.
        """
        uid, var = self._block(block), self._loop(loop)
        return self._new_block(*decompose_reduction(self._func, uid, var))

    @step
    def rfactor(self, loop: LoopRV, factor_axis: int) -> BlockRV:
        """Give each iteration of a reduce loop a partial result; return the block that makes them.

            for k, j in T.grid(4, 8):           for k, j in T.grid(4, 8): C_rf[k] += A[k, j]
                C[()] += A[k, j]                for k in range(4): C[()] += C_rf[k]

        The loop becomes dimension `factor_axis` of the new buffer. Legal when the block is alone in
        a nest with all its reduce loops, and its operator is commutative and associative. In a
        scattered accumulation, such as a histogram, each iteration gets a copy of the whole output.
        """
        return self._new_block(*rfactor(self._func, self._loop(loop), factor_axis))

    @step
    def infer_scan(self, block: BlockLike) -> BlockRV:
        """Make the recurrence in a block's nest a scan block, whose loop may be bound; return it.

            for t in range(1, 8):               for t in range(7):  # a reduce axis
                Y[t] = A[t] * Y[t - 1] + B[t]       with T.init(): h = Y_start
                                                    h = A[t + 1] * h + B[t + 1]; Y[t + 1] = h

        What stands before and after the loop gets nests of its own. If only the last state is
        used, as in an argmax, the block is a reduction. Legal when the recurrence is associative.
        """
        return self._new_block(*infer_scan(self._func, self._block(block)))

    @step
    def decompose_scan(self, loop: LoopRV) -> list[BlockRV]:
        """Make the parts of a scan independent; return the blocks of their totals and carries.

            for p, k in T.grid(4, 8):           for p, k: total[p] += X[p, k]
                h += X[p, k]; Y[p, k] = h       for p: H[p] = h; h += total[p]
                                                for p, k: H[p] += X[p, k]; Y[p, k] = H[p]

        Each iteration of `loop` is a part. Legal when it is the outermost loop of a scan block
        that is alone in its nest.
        """
        func, uids = decompose_scan(self._func, self._loop(loop))
        return [self._new_block(func, uid) for uid in uids]

    @step
    def rolling_update(self, block: BlockLike, loop: LoopRV, headroom: int = 1) -> BlockRV:
        """Move a sum into the loop of a reduction that it depends on; return its finishing block.

            for k in range(4):                      for k in range(4):
                for j: M = max(M, X[k, j])              M_previous = M
            for k, j in T.grid(4, 8):                   for j: M = max(M, X[k, j])
                L += exp(X[k, j] - M)                   L_acc *= exp(M_previous - M)
                                                        for j: L_acc += exp(X[k, j] - M)
                                                    L = L_acc

        The elementwise blocks in between go with it. Legal when each term is a product of what is
        known under the loop and a factor that all terms share. With `headroom`, a shift stands in
        for the maximum, and follows it only once an exponential would exceed that, so most repairs
        multiply by 1. That needs the maximum's init decomposed; the sum's then is too.
        """
        uid, var = self._block(block), self._loop(loop)
        headroom = integer(headroom, "headroom", least=1)
        return self._new_block(*rolling_update(self._func, uid, var, headroom))

    @step
    def split_k_update(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Give a sum the parts that `rfactor` gave one that it depends on; return their block.

            for k in range(4):                      for k in range(4):
                for j: M_rf[k] = max(...)               for j: M_rf[k] = max(...)
            for k: M = max(M, M_rf[k])                  for j: L_rf[k] += exp(X[k, j] - M_rf[k])
            for k, j in T.grid(4, 8):               for k: M = max(M, M_rf[k])
                L += exp(X[k, j] - M)               for k: L += L_rf[k] * exp(M_rf[k] - M)

        `loop` counts the parts. Legal as `rolling_update` is.
        """
        uid, var = self._block(block), self._loop(loop)
        return self._new_block(*split_k_update(self._func, uid, var))

    # Layouts and padding

    @step
    def set_scope(self, block: BlockLike, buffer_index: int | str, storage_scope: str) -> None:
        """Move a temporary that the block writes to another memory. `B` becomes `B_shared`."""
        _, buffer = self._buffer_at(block, "write", buffer_index)
        self._update(set_scope(self._func, buffer, storage_scope))

    @step
    def storage_align(
        self, block: BlockLike, buffer_index: int | str, axis: int, factor: int, offset: int
    ) -> None:
        """Pad a temporary that the block writes until `stride % factor == offset` along `axis`."""
        _, buffer = self._buffer_at(block, "write", buffer_index)
        factor, offset = integer(factor, "factor", least=1), integer(offset, "offset", least=0)
        self._update(storage_align(self._func, buffer, axis, factor, offset))

    @step
    def set_layout(self, block: BlockLike, buffer: BufferLike, layout: Layout | None) -> None:
        """Give a shared buffer a swizzle, or a fragment a register layout. None takes it away."""
        _, found = self._buffer(block, buffer)
        if layout is not None and not isinstance(layout, Layout):
            reject("layout", "a layout", layout, "make one with looptir.layout")
        self._update(set_layout(self._func, found, layout))

    @step
    def transform_layout(
        self,
        block: BlockLike,
        buffer: BufferLike,
        index_map: MapLike,
        pad_value: float | MapLike | None = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Give a buffer new indices, in every block. With `lambda i, j: (j // 4, i, j % 4)`:

            B[i, j] = ...                       B[j // 4, i, j % 4] = ...

        Legal when the map sends no two elements to one place, and none to a negative index. One
        that leaves holes needs `pad_value`, a number or a function of the new indices, or else
        `assume_injective_transform`, which leaves them unwritten but skips no check.
        """
        _, found = self._buffer(block, buffer)
        traced, padding = self._index_map(index_map, len(found.shape)), None
        if pad_value is not None:
            padding = traced_padding(pad_value, found, len(traced.outputs))
            if not isinstance(pad_value, int | float):
                self._recorded["pad_value"], padding = adopted(self._func, padding, "pad_value")
        holes = assume_injective_transform
        self._update(transform_layout(self._func, found, traced, padding, holes))

    @step
    def transform_block_layout(self, block: BlockLike, index_map: MapLike) -> None:
        """Replace a block's axes and loops by a map's results. With `lambda i, j: (j * 4 + i,)`:

            for i, j in T.grid(4, 3): S(i, j)       for ax0 in range(12): S(ax0 % 4, ax0 // 4)

        Legal when the map is a bijection onto a box that does not mix spatial with reduce axes, and
        the block's own loops visit each point once, in an order that does not matter.
        """
        found = self._found(block)
        traced = self._index_map(index_map, len(found.node.axes))
        self._update(transform_block_layout(self._func, found.node.uid, traced))

    @step
    def reorder_block_iter_var(self, block: BlockLike, new_order: Sequence[int]) -> None:
        """Permute the list of a block's axes: position `n` gets the axis `new_order[n]`."""
        self._update(reorder_block_iter_var(self._func, self._block(block), new_order))

    @step
    def pad_einsum(self, block: BlockLike, padding: Sequence[int]) -> None:
        """Round each axis's extent up to a multiple, with blocks that zero-fill and crop.

            for i, k in T.grid(5, 7):       A_pad[i, k] = A[i, k] if i < 5 and k < 7 else 0
                C[i] += A[i, k]             for i, k in T.grid(8, 8): C_pad[i] += A_pad[i, k]
                                            for i in range(5): C[i] = C_pad[i]

        Legal when the block is alone in one whole loop for each axis, zeros add nothing to its sum,
        and a padded axis is a whole index. A spatial one may also be part of an input's index.
        """
        multiples = [integer(multiple, "each padding", least=1) for multiple in padding]
        self._update(pad_einsum(self._func, self._block(block), multiples))

    @step
    def pad_axis(
        self, block: BlockLike, axis: int, multiple: int, blocks: Sequence[BlockLike] | None = None
    ) -> None:
        """Round an axis up to a multiple, here and wherever temporaries carry it. With 4:

            for j in range(7): S[j] = X[j] + 1  for j in range(8): S[j] = (X[j] if j < 7 else 0) + 1
            for j in range(7): P *= S[j]        for j in range(8): P *= S[j] if j < 7 else 1

        Temporaries grow, GEMMs read zero-filled copies, and outputs are cropped. `blocks` limits
        which others follow. Legal when the block is one store, and the axis has a loop to itself.
        """
        multiple, among = integer(multiple, "multiple", least=1), self._blocks(blocks)
        self._update(pad_axis(self._func, self._block(block), axis, multiple, among))

    @step
    def decompose_padding(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Fill a padded buffer before `loop`, leave the block the interior, and return the fill.

            for i in range(10):                             for i in range(10): P[i] = 0
                P[i] = A[i - 1] if 1 <= i < 9 else 0        for i in range(8): P[i + 1] = A[i]

        Legal when neither the condition nor the padding reads memory, each instance has its own
        element, and the fill can pass whatever else runs under `loop`.
        """
        return self._new_block(*decompose_padding(self._func, self._block(block), self._loop(loop)))

    def can_decompose_padding(self, block: BlockLike, loop: LoopRV) -> bool:
        """Whether `decompose_padding` would be accepted."""
        with self._querying("can_decompose_padding", block=block, loop=loop):
            uid, var = self._block(block), self._loop(loop)
        return is_accepted(self._func, lambda func: decompose_padding(func, uid, var)[0])

    # Tiles and the hardware's instructions

    @step
    def blockize(
        self, target: LoopRV | Sequence[BlockLike], preserve_unit_iters: bool = True
    ) -> BlockRV:
        """Wrap a loop, or neighbouring blocks, in a block whose axes number the tiles; return it.

            for i, j in T.grid(4, 16):          for i in range(4):
                S(i * 16 + j)                       with T.block("S_o"):  # vi_o = i
                                                        for j in range(16): S(vi_o * 16 + j)

        Legal when each binding is a part from outside the loop plus one from inside, or a digit of
        such a sum, and all of a tile's inits can run before its updates.
        """
        if isinstance(target, tuple):
            blocks = [self._block(block) for block in listed(target, "target")]
            return self._new_block(*blockize_blocks(self._func, blocks, preserve_unit_iters))
        var = self._loop(target, "target")
        return self._new_block(*blockize(self._func, var, preserve_unit_iters))

    @step
    def tensorize(
        self,
        block_or_loop: BlockLike | LoopRV,
        tensor_intrin: str,
        preserve_unit_iters: bool = True,
    ) -> None:
        """Annotate a tile as one instruction, such as "mma". A loop is blockized first.

        Legal when the tile computes what the intrinsic does. Its inside can then no longer change.
        """
        target = self._block_or_loop(block_or_loop)
        self._update(tensorize(self._func, target, tensor_intrin, preserve_unit_iters))

    @step
    def pipeline(self, loop: LoopRV, stages: int | ExprRV) -> None:
        """Prefetch the shared buffers that a serial loop fills, into circular buffers of `stages`.

        The source of a TMA store gets one too. Legal when no iteration uses what another put there.
        """
        self._update(pipeline(self._func, self._loop(loop), integer(stages, "stages", least=1)))

    @step
    def specialize(self, loop: LoopRV) -> None:
        """Give a pipeline's loads a producer warpgroup. Legal when all of them are TMA loads."""
        self._update(specialize(self._func, self._loop(loop)))

    @step
    def rotate(self, block: BlockLike, after: BlockLike) -> None:
        """Run `block` an iteration late, just behind the next iteration's `after`.

            for j in range(n):              S(0); softmax(0)
                S(j)                        for j in range(1, n):
                softmax(j)                      S(j); PV(j - 1); softmax(j)
                PV(j)                       PV(n - 1)

        It only writes the loop's `software_pipeline_stage` and `software_pipeline_order`, so take
        it after the steps that add statements. Legal when nothing later in an iteration depends
        on `block`.
        """
        self._update(rotate(self._func, self._block(block), self._block(after)))

    @step
    def ping_pong(self, loop: LoopRV) -> None:
        """In each step of a specialized pipeline, warpgroups issue their wgmmas in turn."""
        self._update(ping_pong(self._func, self._loop(loop)))

    @step
    def distribute(self, loop: LoopRV) -> None:
        """Spread the nest from `loop` inwards over threads: by a fragment's layout, or coalesced.

        Legal when the iterations of `loop` touch different elements.
        """
        self._update(distribute(self._func, self._loop(loop)))

    # Propagation

    @step
    def transform_like(
        self, reference: BlockLike, blocks: Sequence[BlockLike] | None = None
    ) -> None:
        """Give other blocks loops that are split, fused and ordered as those of `reference` are.

        Without `blocks`, all follow that buffers tie to it and that have a plain nest of their own.
        Legal when the new loops run every instance, and keep the order of updates that do not
        commute. Only a block that can be computed afresh may repeat.
        """
        uid = self._block(reference, "reference")
        self._update(transform_like(self._func, uid, self._blocks(blocks)))

    @step
    def parallelize_like(
        self,
        reference: BlockLike,
        pos: int = -1,
        blocks: Sequence[BlockLike] | None = None,
        kinds: Collection[str] | None = None,
    ) -> None:
        """Copy the kinds of the first `pos` loops of `reference` to the loops that match them.

        Loops match if they have one extent and move alike through a buffer. `kinds` picks among the
        thread axes, "parallel", "vectorize" and "unroll". Legal when each of those steps is.
        """
        uid, chosen = self._block(reference, "reference"), self._blocks(blocks)
        if kinds is not None:
            self._recorded["kinds"] = kinds = checked_kinds(kinds)
        self._update(parallelize_like(self._func, uid, pos, chosen, kinds))

    @step
    def inline_most(self, blocks: Sequence[BlockLike] | None = None) -> None:
        """Move each block under the deepest loop of its readers that its own loops match.

        It keeps its inner loops, and enters none that is unrolled or vectorized, or in which an
        element would be touched out of order. A listed block that can go nowhere is refused.
        """
        self._update(inline_most(self._func, self._blocks(blocks)))

    # Sampling. The trace records each decision, so that a replay repeats it.

    @step
    def sample_perfect_tile(
        self,
        loop: LoopRV,
        n: int,
        max_innermost_factor: int = 16,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV]:
        """Draw `n` factors whose product is the loop's extent, for `split`. A limit of -1 is none.

        A `decision` gives the factors; its outermost one is refitted to the extent. For a symbolic
        extent that one is -1, which `split` takes as None, and the others are drawn as 1.
        """
        node = locate.find_loop(self._func, self._loop(loop)).node
        factors = sample.perfect_tile(node, n, max_innermost_factor, decision, self._random)
        self._recorded["decision"] = tuple(factors)
        return list(map(ExprRV, factors))

    @step
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> ExprRV:
        """Draw one of the integers, with these weights. A `decision` is an index into them."""
        index = sample.categorical(candidates, probs, decision, self._random)
        self._recorded["decision"] = index
        return ExprRV(candidates[index])

    @step
    def sample_compute_location(self, block: BlockLike, decision: int | None = None) -> LoopRV:
        """Draw a place where `compute_at` accepts the block.

        A `decision` counts its first consumer's loops; -1 leaves it where it is, and -2 inlines it.
        """
        chosen, var = sample.compute_location(self._found(block), decision, self._random)
        self._recorded["decision"] = chosen
        name = var.name if var is not None else "inline" if chosen == sample.INLINE else "root"
        return LoopRV(self._function_name(self._active), var, name)

    # TensorIR's rarer methods: shorthands for other steps, and those that have no safe form

    def sample_partitioned_tile(
        self,
        loop: LoopRV,
        n: int,
        partition_pos: int = 0,
        innerpart_factor: int = 1,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV]:
        """A perfect tile in which `innerpart_factor` divides what is from `partition_pos` on."""
        with self._transaction(), self._querying("sample_partitioned_tile", loop=loop):
            node = locate.find_loop(self._func, self._loop(loop)).node
            parts = n, partition_pos, innerpart_factor
            factors = sample.partitioned_tile(node, *parts, decision, self._random)
            return self.sample_perfect_tile(loop, len(factors), -1, factors)

    def read_at(
        self, loop: LoopRV, block: BlockLike, read_buffer_index: int | str, storage_scope: str
    ) -> BlockRV:
        """`cache_read` for this block alone, then `compute_at` of the copy."""
        with self._transaction():
            cache = self.cache_read(block, read_buffer_index, storage_scope, [block])
            if not self._is_under(cache, loop):
                self.compute_at(cache, loop, preserve_unit_loops=True)
        return cache

    def write_at(
        self, loop: LoopRV, block: BlockLike, write_buffer_index: int | str, storage_scope: str
    ) -> BlockRV:
        """`cache_write`, then `reverse_compute_at` of the copy."""
        with self._transaction():
            cache = self.cache_write(block, write_buffer_index, storage_scope)
            if not self._is_under(cache, loop):
                self.reverse_compute_at(cache, loop, preserve_unit_loops=True)
        return cache

    def _is_under(self, block: BlockRV, loop: object) -> bool:
        return isinstance(loop, LoopRV) and any(a.var is loop.var for a in self.get_loops(block))

    def get_sref(self, rand_var_or_stmt: Handle) -> Handle:
        """The handle itself, once it is known to be alive: handles are stable references here."""
        self.get(rand_var_or_stmt)
        return rand_var_or_stmt

    def remove_rv(self, rand_var: Handle) -> None:
        """Forget a handle, so that using it again is an error."""
        with self._querying("remove_rv", rand_var=rand_var):
            self._handles.discard(arguments.handle(rand_var))

    def unsafe_set_dtype(self, *args: object, **keywords: object) -> NoReturn:
        """Always refused, as it would change the result."""
        why = "no step may change what the program computes"
        _not_offered("unsafe_set_dtype", why, "give the buffer that dtype in the script")

    def unsafe_hide_buffer_access(self, *args: object, **keywords: object) -> NoReturn:
        """Always refused, as it would hide an access from the checks."""
        why = "every check works from the accesses that a block really makes"
        _not_offered("unsafe_hide_buffer_access", why)

    def annotate_buffer_access(self, *args: object, **keywords: object) -> NoReturn:
        """Always refused, as it would be believed without a check."""
        why = "regions are worked out from the indices, and never taken on trust"
        _not_offered("annotate_buffer_access", why)

    def set_axis_separator(self, *args: object, **keywords: object) -> NoReturn:
        """Always refused, as memory is flat."""
        _not_offered("set_axis_separator", "all memory on its targets is flat")

    def cache_index(self, *args: object, **keywords: object) -> NoReturn:
        """Always refused, as indices are not stored."""
        why = "indices are never kept in buffers"
        _not_offered("cache_index", why, "leave the call out; the compiler hoists index arithmetic")
