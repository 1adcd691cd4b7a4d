"""Checking that a nest means on parallel hardware what it means in sequence.

Primitives checked each binding when it was made, but later steps, or a script that wrote its own
loop kinds, can have made it wrong. A script's own kind is refused only with a witness.

This also decides how long each scratch buffer's values last.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from looptir.intrin.staging import staging_of
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer, common_loops, sites
from looptir.ir.analysis.accumulation import (
    atomic_op,
    is_scattered_accumulation,
    meet_atomically,
    unrepeatable,
)
from looptir.ir.analysis.coverage import private_depth, prove_written
from looptir.ir.analysis.dependence import agreement, outer_loops, prove_disjoint
from looptir.ir.analysis.independence import kept_by_position, stores_alike, varying_buffers
from looptir.ir.analysis.verdict import Proved, Refuted, Unknown
from looptir.ir.arith import Sum
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    DISTRIBUTE,
    GRID_AXES,
    SPECIALIZE,
    TENSORIZE,
    THREAD_AXES,
    TURNS,
    VIRTUAL_AXES,
    Block,
    For,
    LoopKind,
    Stmt,
    annotation,
)
from looptir.ir.threads.lockstep import Variation, is_own, lockstep_loop, thread_loops
from looptir.ir.visit import buffers_written, loads, own_exprs, walk
from looptir.lowering.kernel_ir import Storage, build_error
from looptir.lowering.mapping.annotations import doubled_buffers, permuted_buffers
from looptir.lowering.mapping.hardware_axes import LANE_AXIS
from looptir.lowering.mapping.virtual_threads import is_transparent
from looptir.lowering.walks import is_in_memory


@dataclass
class Sharing:
    """The analysis of one kernel."""

    func: PrimFunc
    body: Stmt
    site: Site
    on_gpu: bool
    lasting: frozenset[Buffer]  # parameters, and what other kernels use too
    partials: frozenset[Buffer] = frozenset()  # of reductions; each thread has its own
    compacted: frozenset[tuple[Buffer, Var]] = frozenset()  # a scan's counter keeps these apart
    # What `check` finds that only the script vouches for:
    trusted: set[Buffer] = field(default_factory=set)  # that threads keep apart in these
    claimed: set[Buffer] = field(default_factory=set)  # and do so all through the kernel
    in_order: set[Var] = field(default_factory=set)  # that these vector loops' lanes do

    def __post_init__(self) -> None:
        self.uses = by_buffer(accesses(self.body, self.site))
        self._alone = replace(self.func, body=Block("root", (), self.body))
        self._varying: dict[Var, set[Buffer]] = {}
        self.atomic: list[Access] = []  # where `check` found that iterations may meet
        is_lockstep = self.on_gpu and lockstep_loop(self.body)
        self._threads = [x.var for x in thread_loops(self.body, self.func.claims) if is_lockstep]

    @cached_property
    def private_loops(self) -> dict[Buffer, tuple[For, ...]]:
        """For each buffer, the loops through which it passes no value."""
        return {
            buffer: () if buffer in self.lasting else self._private_loops(buffer, found)
            for buffer, found in self.uses.items()
        }

    def _private_loops(self, buffer: Buffer, found: Sequence[Access]) -> tuple[For, ...]:
        loops, depth = common_loops(found), private_depth(found)
        if self._threads and not is_own(buffer, found[0].site):  # Its threads share it.
            first = next((n for n, x in enumerate(loops) if x.var in self._threads), depth)
            depth = max(min(depth, first), found[0].site.allocated.get(buffer, 0))
        proved = tuple(
            x for x in loops[:depth] if x.var not in self._threads or is_own(buffer, found[0].site)
        )
        # The hardware keeps such a buffer apart, if the script asks and no witness objects.
        apart = GRID_AXES if buffer.is_shared else GRID_AXES + THREAD_AXES
        asked = [x for x in loops[depth:] if x.var in self.func.claims and x.thread in apart]
        if not (asked and self.on_gpu and buffer.scope != "global"):
            return proved
        if not self._threads and _reads_unwritten(found, loops.index(asked[-1]) + 1):
            return proved
        self.trusted.add(buffer)
        return (*proved, *asked)

    @property
    def as_written(self) -> bool:
        """Whether the mapping to threads is the script's, and not proved."""
        return bool(self.on_gpu and self.private_loops and (self._threads or self.trusted))

    def is_private(self, buffer: Buffer, loop: For) -> bool:
        return any(private.var is loop.var for private in self.private_loops[buffer])

    def varying(self, loop: For) -> set[Buffer]:
        if loop.var not in self._varying:
            self._varying[loop.var] = varying_buffers(self._alone, loop)
        return self._varying[loop.var]

    def obstacle(
        self, loop: For, same: Sequence[Var] | None = None, with_atomics: bool = False
    ) -> Refuted | Unknown | None:
        """Why the iterations of `loop` cannot run side by side."""
        for buffer in buffers_written(loop):
            on_hardware = loop.thread in GRID_AXES + THREAD_AXES
            if self.is_private(buffer, loop) or (on_hardware and buffer in self.partials):
                continue
            if (buffer, loop.var) in self.compacted:
                continue
            inside = [access for access in self.uses[buffer] if loop.var in access.site.loop_vars]
            if all(access.is_write for access in inside) and buffer not in self.varying(loop):
                continue
            if isinstance(verdict := prove_disjoint(inside, loop.var, same), Proved):
                continue
            fixed = outer_loops(inside[0], loop.var) if same is None else same
            nest = next(x for x in inside[0].site.loops if x.var not in fixed)
            is_scattered = with_atomics and is_scattered_accumulation(inside, loop)
            if is_scattered or (with_atomics and meet_atomically(inside, loop.var, fixed)):
                meeting = [access for access in inside if is_scattered or atomic_op(access)]
                if timing := unrepeatable(self.func, meeting):
                    return timing
                self.atomic += meeting
            elif not (stores_alike(inside, nest, fixed) or self._trusts(loop, inside, verdict)):
                return verdict
        return None

    def _trusts(self, loop: For, inside: Sequence[Access], verdict: Refuted | Unknown) -> bool:
        """A kind that the script gave a loop is refused only with a witness."""
        buffer = inside[0].buffer
        if loop.var not in self.func.claims or isinstance(verdict, Refuted):
            return loop.var in self._threads
        if loop.kind is LoopKind.VECTORIZED:  # No simulator could check it, and unrolling is safe.
            self.in_order.add(loop.var)
        elif buffer.scope == "global" and loop.thread in THREAD_AXES:
            self.trusted.add(buffer)
            self.claimed.update([buffer] if len(inside) == len(self.uses[buffer]) else [])
        return True

    def check(self) -> None:
        for loop, site in sites(self.body, self.site):
            if isinstance(loop, For) and site.normalize(loop.extent) != 1:
                self._check_loop(loop, site)
        for buffer in self.uses:
            if self.on_gpu and buffer.scope != "global" and buffer not in self.partials:
                self._check_reach(buffer)

    def _check_loop(self, loop: For, site: Site) -> None:
        bound = self.on_gpu and loop.thread in GRID_AXES + THREAD_AXES
        virtual = self.on_gpu and loop.thread in VIRTUAL_AXES
        if not (bound or virtual or loop.kind in (LoopKind.PARALLEL, LoopKind.VECTORIZED)):
            return
        same = None
        if bound and loop.thread in GRID_AXES:  # Thread blocks never wait for each other.
            same = [*self.site.loop_vars, *(x.var for x in site.loops if x.thread in GRID_AXES)]
        if reason := self.obstacle(loop, same, with_atomics=True):
            raise build_error(
                self.func,
                loop,
                f"the iterations of {loop.var.name} run side by side, but {reason.why}",
                f"keep {loop.var.name} serial, or move what its iterations share out of it",
            )
        for outer in site.loops:
            if bound and outer.thread == loop.thread:
                self._check_rebinding(outer, loop)

    @cached_property
    def _variation(self) -> Variation:
        return Variation(self.body, self.site, self._threads)

    def _check_rebinding(self, outer: For, inner: For) -> None:
        if inner.var in self._threads:  # It is the same index under another name.
            return
        varying = self.varying(outer)
        if outer.var in self._threads:
            stores = (a for x in buffers_written(inner) for a in self.uses[x] if a.is_write)
            stores = (a for a in stores if inner.var in a.site.loop_vars)
            varying = {
                a.buffer
                for a in stores
                if outer.var in self._variation.of_statement(a.stmt, a.site)
            }
        for buffer in varying.intersection(buffers_written(inner)):
            raise build_error(
                self.func,
                inner,
                f"{inner.var.name} binds {inner.thread} again, but what it stores in {buffer.name} "
                f"depends on {outer.var.name}, which the same threads already stand for",
                f"bind {outer.var.name} before compute_at, so that the copy covers all its threads",
            )

    def _check_reach(self, buffer: Buffer) -> None:
        """No value may pass through memory that its writer and its reader do not share."""
        found = self.uses[buffer]
        for loop in found[0].site.loops:
            if loop.thread in GRID_AXES and not self.is_private(buffer, loop):
                raise build_error(
                    self.func,
                    loop,
                    f'{buffer.name} is in "{buffer.scope}" memory, which no two thread blocks '
                    f"share, but an iteration of {loop.var.name} may read what it did not write",
                    f"compute_at the block that fills {buffer.name} inside {loop.var.name}",
                )
        if buffer.is_shared:
            return
        for write in (access for access in found if access.is_write):
            for axis, loop in _innermost_bindings(write).items():
                holds_lanes = buffer.is_fragment and axis == LANE_AXIS
                if not (holds_lanes or self.is_private(buffer, loop) or loop.var in self._threads):
                    self._check_same_thread(write, loop)

    def _stores_it_too(self, write: Access, read: Access, loop: For, reader: For) -> bool:
        """Whether each thread stores for itself what it reads, though others store it as well."""
        found = self.uses[write.buffer]
        fixed = [x.var for x in self.private_loops[write.buffer] if x.thread != loop.thread]
        running = {var for access in found for var in access.site.loop_vars}.difference(fixed)
        if (renumbered := kept_by_position(found, running)) is None:
            return False
        pair = (renumbered[found.index(write)], renumbered[found.index(read)])
        return agreement(*pair, fixed).equal(Sum.of(loop.var), Sum.of(reader.var))

    def _check_same_thread(self, write: Access, loop: For) -> None:
        buffer = write.buffer
        if write.site.loop_ranges.extents[loop.var] == 1 or buffer not in self.varying(loop):
            return
        same = [x.var for x in self.private_loops[buffer] if x.thread != loop.thread]
        for read in (access for access in self.uses[buffer] if not access.is_write):
            reader = _innermost_bindings(read).get(str(loop.thread))
            if reader and agreement(write, read, same).equal(Sum.of(loop.var), Sum.of(reader.var)):
                continue
            if agreement(write, read, same).impossible:
                continue
            if reader and self._stores_it_too(write, read, loop, reader):
                continue
            raise build_error(
                self.func,
                read.stmt,
                f'{buffer.name} is in "{buffer.scope}" memory, but this may read an element that '
                f"another thread along {loop.thread} stored, under {loop.var.name}",
                'set_scope to "shared", or compute_at so that each thread reads what it stored',
            )

    def storage(self, renamed: Mapping[Var, Var]) -> dict[Buffer, Storage]:
        """`renamed` gives the hardware's variable for each bound loop."""
        scratch = (buffer for buffer in self.uses if buffer not in self.lasting)
        doubled = doubled_buffers(self.func, self.body)
        permuted = permuted_buffers(self.func, self.body)
        return {
            buffer: replace(
                self._storage(buffer, renamed),
                virtual=tuple(x.var for x in self.private_loops[buffer] if self._owns(x, buffer)),
                permuted=buffer in permuted,
                doubled=buffer in doubled,
                differs=bool(self.compacted) and buffer in self.partials,
            )
            for buffer in scratch
        }

    def _owns(self, loop: For, buffer: Buffer) -> bool:
        """Whether `loop` is a virtual thread that cannot share the buffer with the others."""
        if not self.on_gpu or loop.thread not in VIRTUAL_AXES:
            return False
        varying = self.varying(loop)
        # One copy is enough only if its stores run once, and what cannot be taken apart repeats.
        repeated = (buffers_written(stmt) for stmt in walk(loop.body) if _stays_whole(stmt))
        return buffer in varying or any(
            not varying.isdisjoint(written) and not varying.issuperset(written)
            for written in repeated
        )

    def _storage(self, buffer: Buffer, renamed: Mapping[Var, Var]) -> Storage:
        private = self.private_loops[buffer]
        if not self.on_gpu:
            side_by_side = (LoopKind.PARALLEL, LoopKind.VECTORIZED)
            owners = tuple(loop.var for loop in private if loop.kind in side_by_side)
            return Storage(tuple(loop.var for loop in private), owners, may_be_local=True)
        around = (loop for access in self.uses[buffer] for loop in access.site.loops)
        bound = {loop.var: loop for loop in around if loop.var in renamed}.values()
        if not is_in_memory(buffer):
            serial = [loop.var for loop in private if loop.var not in renamed]
            own = [x for x in bound if not (buffer.is_fragment and x.thread == LANE_AXIS)]
            return Storage((*serial, *(renamed[loop.var] for loop in own)))
        # Threads that would all store the same values store them once, between them.
        kept = [x for x in private if x.thread not in THREAD_AXES or buffer in self.varying(x)]
        copies = THREAD_AXES if buffer.is_shared else THREAD_AXES + GRID_AXES
        owning = [x for x in kept if x.thread in copies and not self._is_ping_pong(buffer, x)]
        alone = all(self.is_private(buffer, x) and x.var in (k.var for k in kept) for x in bound)
        writing = (x for a in self.uses[buffer] if a.is_write for x in a.site.loops)
        spread = any(annotation(x, DISTRIBUTE) and not self.is_private(buffer, x) for x in writing)
        spread = spread or any(a.is_write and _is_by_lanes(a) for a in self.uses[buffer])
        return Storage(
            tuple(renamed.get(loop.var, loop.var) for loop in kept),
            tuple(renamed[loop.var] for loop in owning),
            may_be_local=alone and not spread and not buffer.is_shared,
        )

    def _is_ping_pong(self, buffer: Buffer, loop: For) -> bool:
        """Ping-pong warpgroups use the same circular buffer, one after the other."""
        changing = buffers_written(self.body)
        fed = (x for x in walk(loop) if isinstance(x, For) and annotation(x, SPECIALIZE))
        return bool(annotation(loop, TURNS)) and any(
            buffer in staging_of(inner, changing).filled for inner in fed
        )


def _reads_unwritten(found: Sequence[Access], depth: int) -> bool:
    """Whether a read is known to need what an earlier iteration of `depth` outer loops stored."""
    fresh = [replace(a, site=replace(a.site, allocated={a.buffer: depth})) for a in found]
    return any(isinstance(prove_written(a, fresh), Refuted) for a in fresh if not a.is_write)


def _is_by_lanes(store: Access) -> bool:
    """Whether threads share the store's nest without having been asked to."""
    from_fragment = any(load.buffer.is_fragment for load in loads(*own_exprs(store.stmt)))
    return from_fragment or any(annotation(block, TENSORIZE) for block in store.site.blocks)


def _stays_whole(stmt: Stmt) -> bool:
    if isinstance(stmt, For | Block) and any(annotation(stmt, k) for k in (TENSORIZE, DISTRIBUTE)):
        return True
    if isinstance(stmt, Block):
        return bool(loads(*own_exprs(stmt)))
    return not is_transparent(stmt)


def _innermost_bindings(access: Access) -> dict[str, For]:
    return {loop.thread: loop for loop in access.site.loops if loop.thread in THREAD_AXES}
