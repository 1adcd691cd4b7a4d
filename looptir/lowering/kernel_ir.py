"""The kernel IR: one thread's program, and what the passes know about it.

Its nodes are in `ir/stmt.py`. The only blocks left are those that threads run together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from looptir.intrin.base import Intrinsic, match
from looptir.intrin.tile import Mismatch, Tile
from looptir.ir.analysis.access import Site, size_variables
from looptir.ir.arith import Ranges, Sum
from looptir.ir.errors import BuildError
from looptir.ir.expr import Buffer, Const, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.layout import AxisAlign
from looptir.ir.lowered.kernel import Needs, TensorMap
from looptir.ir.lowered.limits import Limits
from looptir.ir.stmt import NOTHING, Async, Block, For, Stmt, TileOp
from looptir.ir.text.excerpt import excerpt
from looptir.ir.threads.lockstep import Variation
from looptir.ir.visit import Indices, loads, redirect, walk
from looptir.lowering.threads import HardwareAxis, Threads


@dataclass(frozen=True, slots=True)
class Storage:
    """How long a scratch buffer's values must last, and whose they are."""

    fresh_in: tuple[Var, ...] = ()  # the loops each of whose iterations starts it anew
    owners: tuple[Var, ...] = ()  # those of them that run side by side, and each need a copy
    may_be_local: bool = False  # a global buffer that only one thread ever sees
    virtual: tuple[Var, ...] = ()  # the virtual threads that each need a copy
    differs: bool = False  # an index that is read from it is another one in each thread
    is_cold: bool = False  # seldom used, so not worth many registers
    permuted: bool = False  # it gets the swizzle that fits its rows
    doubled: bool = False  # a software pipeline gives it at least two copies
    in_flight_past: tuple[Var, ...] = ()  # the loops whose iterations its async accesses outlast
    slack: int = 0  # how many later stores from it may be in flight when a copy is written again


@dataclass(frozen=True)
class KernelIR:
    func: PrimFunc  # as scheduled, to point at in errors
    name: str
    body: Stmt
    limits: Limits | None  # None on the CPU
    threads: Threads
    grid: tuple[HardwareAxis, ...]
    storage: Mapping[Buffer, Storage]
    written: frozenset[Buffer]  # the global buffers that it stores to
    needs: Needs
    dependent_launch: bool = False
    counters: Mapping[Var, Sum] = field(default_factory=dict)  # bound variables, with their extents
    offsets: Mapping[Buffer, int] = field(default_factory=dict)  # in shared memory, in bytes
    tensor_maps: tuple[TensorMap, ...] = ()
    setup: Stmt = NOTHING  # runs before a dependent launch waits
    min_blocks_per_sm: int | None = None
    repeats: tuple[tuple[Var, Expr], ...] = ()  # the host's loops around it, with their extents
    as_written: bool = False  # its mapping to threads is the script's, and not proved
    lockstep: bool = False
    claimed: frozenset[Buffer] = frozenset()  # only the script says that threads keep apart in them

    @cached_property
    def variation(self) -> Variation:
        return Variation(self.body, self.site, self.threads.variables)

    @cached_property
    def site(self) -> Site:
        """Around the body: the hardware's axes, as loops."""
        ranges = Ranges.of_sizes(size_variables(self.func)).with_loops(self.counters)
        return _under_axes(ranges, (*self.grid, *reversed(self.threads.axes)))

    @property
    def on_gpu(self) -> bool:
        return self.limits is not None

    @property
    def ranges(self) -> Ranges:
        return self.site.loop_ranges

    @property
    def cluster(self) -> HardwareAxis | None:
        return next((a for a in self.grid if a.name == "cluster.x" and a.size > 1), None)

    def leaves_alone(self, expr: Expr) -> bool:
        """Whether all that it reads stays the same while the kernel runs."""
        return all(x.buffer.scope == "global" and x.buffer not in self.written for x in loads(expr))

    def with_body(self, body: Stmt) -> KernelIR:
        return replace(self, body=body)

    def with_buffer(
        self, old: Buffer, new: Buffer, reindex: Callable[[Indices], Indices] | None = None
    ) -> KernelIR:
        storage = {new if buffer is old else buffer: held for buffer, held in self.storage.items()}
        written = frozenset(new if buffer is old else buffer for buffer in self.written)
        body = redirect(self.body, old, new, reindex)
        claimed = frozenset(new if buffer is old else buffer for buffer in self.claimed)
        return replace(self, body=body, storage=storage, written=written, claimed=claimed)

    def with_copies(self, buffer: Buffer, count: int, index: Expr, *aligns: AxisAlign) -> KernelIR:
        """The buffer gets a new first dimension, and every access takes the copy at `index`."""
        # A swizzle works on the last two dimensions, so the new one must not be among them.
        units = int(len(buffer.shape) < 2 and buffer.layout is not None)
        moved = (align._replace(axis=align.axis + 1) for align in buffer.axis_aligns)
        shape = (Const(count), *[Const(1)] * units, *buffer.shape)
        new = replace(buffer, shape=shape, axis_aligns=(*moved, *aligns))
        lead = (index, *[Const(0)] * units)
        return self.with_buffer(buffer, new, lambda indices: (*lead, *indices))

    def with_storage(self, buffer: Buffer, **changes: Any) -> KernelIR:
        held = replace(self.storage[buffer], **changes)
        return replace(self, storage={**self.storage, buffer: held})

    @contextmanager
    def matched(self, op: TileOp, site: Site) -> Iterator[tuple[Intrinsic, Tile]]:
        """A `Mismatch` in the `with` becomes an error that points at the tile."""
        try:
            yield match(op.intrinsic, op, site)
        except Mismatch as mismatch:
            raise self.error(op, mismatch.difference, mismatch.instead) from None

    def error(self, at: Stmt | None, why: str, instead: str) -> BuildError:
        return build_error(self.func, at, why, instead)


@lru_cache(1)  # So that a pass finds the sites that earlier ones worked out.
def _under_axes(ranges: Ranges, axes: tuple[HardwareAxis, ...]) -> Site:
    site = Site(ranges)
    for axis in axes:
        site = site.inside(For(axis.var, axis.extent, NOTHING))
    return site


def build_error(func: PrimFunc, at: Stmt | None, why: str, instead: str) -> BuildError:
    """`at` may be a later form of one of the function's loops or blocks."""
    while isinstance(at, Async):
        at = at.body

    def is_origin(node: Stmt) -> bool:
        if isinstance(at, For) and isinstance(node, For):
            return node.var is at.var
        if isinstance(at, Block) and isinstance(node, Block):
            return node.uid == at.uid
        return node is at

    culprit = next(filter(is_origin, walk(func.body)), None)
    return BuildError(f"{func.name} cannot be built", why, instead, excerpt(func, culprit))
