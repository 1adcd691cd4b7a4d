"""The back end for pipelines that one thread feeds: two mbarriers a stage hand it to and fro."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

from looptir.intrin.ptx import mbarrier
from looptir.intrin.ptx.sync import CLUSTER_MEET, SYNC_THREADS, SYNC_WARP
from looptir.intrin.staging import effects_in, is_producer_load
from looptir.intrin.tma.ptx import TMA_PREFETCH_MAP
from looptir.ir import make
from looptir.ir.analysis.access import Site, accesses, sites
from looptir.ir.arith import to_expr
from looptir.ir.dtype import INT32, UINT64
from looptir.ir.expr import TRUE, Address, Buffer, Call, Const, Expr, Load, Var
from looptir.ir.lowered.foreign import EVALUATE
from looptir.ir.lowered.kernel import TensorMap, has_bounds_check
from looptir.ir.stmt import (
    NOTHING,
    Acquire,
    Async,
    CircularBuffer,
    Comment,
    Declare,
    For,
    If,
    Invoke,
    Let,
    PipelinePart,
    ProducerConsumer,
    Release,
    Stmt,
    Store,
    TileOp,
    seq,
    statements,
    unrolled,
)
from looptir.ir.visit import buffers_written, map_children, rewrite, substitute, walk
from looptir.lowering.instructions.emit import emit_tile, new_context, pinned
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.pipeline.position import Position, scalar
from looptir.lowering.pipeline.warp_specialization import (
    check_ping_pong,
    producer_program,
    split_roles,
)
from looptir.lowering.threads import WARP, WARPGROUP
from looptir.lowering.walks import buffers_in, divergence, replace_outermost, when


def loads_and_work(loop: ProducerConsumer) -> tuple[list[Stmt], list[Stmt]]:
    """The producer's statements, and the consumers'."""
    body = statements(loop.body)
    return [x for x in body if is_producer_load(x)], [x for x in body if not is_producer_load(x)]


def _places(load: Stmt, site: Site) -> set[Var]:
    """What decides where a load reads and writes."""
    return {var for access in accesses(load, site) for i in access.indices for var in i.variables}


def _is_multicast(kernel: KernelIR, op: TileOp, site: Site) -> bool:
    cluster = kernel.cluster if all(effects.multicasts for effects in effects_in(op)) else None
    return cluster is not None and cluster.var not in _places(op, site)


def place_acquire_release(kernel: KernelIR) -> KernelIR:
    """Each operand is acquired before its first reader, and released after its last."""

    def visit(loop: Stmt, site: Site) -> Stmt | None:
        if not isinstance(loop, ProducerConsumer):
            return None
        inside, depth = site.inside(loop), loop.depth or 1
        loads, work = loads_and_work(
            replace(loop, body=replace_outermost(loop.body, inside, visit))
        )
        if loop.ping_pong:
            work = [rewrite(x, _in_turn) for x in work]
        by_last_reader: dict[int, list[Stmt]] = {}
        for load in loads:
            last = max(_readers(work, load), default=len(work) - 1)
            by_last_reader.setdefault(last, []).append(load)
        by_last_reader = _merged_if_fenced(by_last_reader, work, depth)
        # If all work is one group on registers, the next step's can be issued before it is awaited.
        on_registers = [isinstance(x, Async) and bool(x.group.pin) for x in work]
        overlaps = depth > 1 and on_registers == [True]
        previous = scalar("previous")
        slots: list[list[Stmt]] = [[x] for x in work] or [[]]
        circulars = []
        for last, own in by_last_reader.items():
            readers = _readers(work, seq(own))
            circular = _circular_buffer(kernel, loop, site, seq(own), seq(work[n] for n in readers))
            first = min(readers, default=last)
            if work and isinstance(part := work[first], PipelinePart):
                circular = replace(circular, lag=part.places[0][0])
                steps = 1 + cast(PipelinePart, work[last]).places[0][0] - circular.lag
                if steps > depth:  # Its readers would wait for a load that waits for them.
                    name = circular.buffers[0].name
                    why = f"{name} is in use for {steps} steps, and has only {depth} stage(s)"
                    raise kernel.error(loop, why, f"pipeline({loop.var.name}, {steps})")
            circulars.append(circular)
            slots[first].insert(0, Acquire(circular, loop.stage, loop.phase))
            slots[last] += [Release(circular, loop.stage)] * (not overlaps)
        body = [stmt for slot in slots for stmt in slot]
        if overlaps:
            assert isinstance(body[-1], Async)
            release = Release(circulars[0], Load(previous, ()), lag=1)
            body[-1] = replace(body[-1], overlapped=True)
            body += [when(make.binary(">", loop.var, 0), release), Store(previous, (), loop.stage)]
        turns = kernel.threads.axes[-1].size if kernel.threads.ping_pong and loop.specialized else 0
        count = Const(2 * depth * len(circulars) + turns)
        mbarriers = Buffer(f"{loop.var.name}_barriers", (count,), UINT64, "shared")
        new = replace(loop, body=seq(loads + body), circular=tuple(circulars), mbarriers=mbarriers)
        if not overlaps:
            return new
        final = when(make.binary(">", loop.extent, 0), replace(release, lag=0))
        return Declare(previous, seq([Store(previous, (), Const(0)), new, final]))

    return kernel.with_body(replace_outermost(kernel.body, kernel.site, visit))


def _in_turn(stmt: Stmt) -> Stmt:
    return replace(stmt, in_turn=True) if isinstance(stmt, Async) and stmt.group.pin else stmt


def _merged_if_fenced(
    by_last_reader: dict[int, list[Stmt]], work: list[Stmt], depth: int
) -> dict[int, list[Stmt]]:
    """A release after plain reads costs a fence. With stages to spare, such operands share one."""
    plain = [n for n in by_last_reader if n >= 0 and not isinstance(work[n], Async | PipelinePart)]
    if depth <= 2 or len(plain) < 2:
        return by_last_reader
    rest = {n: own for n, own in by_last_reader.items() if n not in plain}
    return {max(plain): [load for n in plain for load in by_last_reader[n]], **rest}


def _readers(work: list[Stmt], loads: Stmt) -> list[int]:
    filled = set(buffers_written(loads))
    return [n for n, stmt in enumerate(work) if not filled.isdisjoint(buffers_in(stmt))]


def _circular_buffer(
    kernel: KernelIR, loop: ProducerConsumer, site: Site, loads: Stmt, readers: Stmt
) -> CircularBuffer:
    buffers = buffers_written(loads)
    plain = replace_outermost(readers, site, lambda x, _: NOTHING if isinstance(x, Async) else None)
    is_plain = not set(buffers).isdisjoint(buffers_in(plain))
    # One warp's wait covers its warpgroup's instructions; plain reads are reported warp by warp.
    team = WARP if is_plain or kernel.threads.lane.size != WARPGROUP else WARPGROUP
    repeats = any(outer.extent != 1 for outer in site.loops[len(kernel.site.loops) :])
    repeats |= loop.specialized and kernel.threads.ping_pong is not None  # The next turn refills.
    refills = repeats or not site.ranges.proves((loop.depth or 1) - site.normalize(loop.extent))
    tiles = ((x, at) for x, at in sites(loads, site.inside(loop)) if isinstance(x, TileOp))
    multicast = any(_is_multicast(kernel, *tile) for tile in tiles)
    needs_fence = is_plain and refills and any(x.async_proxy for x in effects_in(loads))
    return CircularBuffer(tuple(buffers), team, multicast, needs_fence)


class _Pipeline:
    """The pieces of code for one loop."""

    def __init__(
        self, kernel: KernelIR, loop: ProducerConsumer, site: Site, maps: list[TensorMap]
    ) -> None:
        self.kernel, self.loop, self.threads, self.maps = kernel, loop, kernel.threads, maps
        self.depth = loop.depth or 1
        lags = sorted({circular.lag for circular in loop.circular})
        names = (f"{loop.var.name}_fill{lag or ''}" for lag in lags)
        self.producers = {
            n: Position.named(x, self.depth) for n, x in zip(lags, names, strict=True)
        }
        self.consumer = Position.named(loop.var.name, self.depth)
        self.turn = self.threads.axes[-1] if self.threads.ping_pong and loop.specialized else None
        self.turn_phase = scalar("turn_phase")
        self.cluster = kernel.cluster if any(x.multicast for x in loop.circular) else None
        self.loads = {x: self._load(x, site.inside(loop)) for x in loop.circular}
        self._check_everyone_arrives(site)

    def _check_everyone_arrives(self, site: Site) -> None:
        among = set(self.threads.variables) - {self.turn.var if self.turn else None}
        if self.cluster:
            among.add(self.cluster.var)
        if condition := divergence(site.inside(self.loop), among):
            raise self.kernel.error(
                self.loop,
                "every thread, and with multicast every thread block of the cluster, must take "
                f"each step of a TMA pipeline, but it is under {condition}",
                "pad_einsum to a multiple of the whole tile, so that the condition goes away",
            )
        if (count := self.threads.count) % WARP:
            why = f"a TMA pipeline needs whole warps, and the thread block has {count} threads"
            raise self.kernel.error(self.loop, why, f"a multiple of {WARP} threads")
        in_turn = any(isinstance(x, ProducerConsumer) and x.specialized for x in site.loops)
        if self.threads.ping_pong and in_turn:
            why = "all warpgroups share these loads, but only the one whose turn it is gets here"
            instead = "compute_at the loads in the specialized loop, or bind without turns=True"
            raise self.kernel.error(self.loop, why, instead)
        if self.turn:
            check_ping_pong(self.kernel, self.loop, site)

    def _mbarrier(self, row: int, index: Expr) -> Address:
        assert self.loop.mbarriers is not None
        return Address(self.loop.mbarriers, (make.add(index, row * self.depth),))

    def _full(self, circular: CircularBuffer, stage: Expr) -> Address:
        return self._mbarrier(2 * self.loop.circular.index(circular), stage)

    def _empty(self, circular: CircularBuffer, stage: Expr) -> Address:
        return self._mbarrier(2 * self.loop.circular.index(circular) + 1, stage)

    def _turn(self, group: Expr) -> Address:
        return self._mbarrier(2 * len(self.loop.circular), group)

    def setup(self) -> Stmt:
        readers = self.threads.lane.size if self.turn else self.threads.count
        stage, group = Var("stage"), Var("group")
        inits = []
        for circular in self.loop.circular:
            blocks = self.cluster.size if self.cluster and circular.multicast else 1
            arrivals = Const(readers // circular.team * blocks)
            inits.append(Invoke(mbarrier.MBARRIER_INIT, (self._full(circular, stage), Const(1))))
            inits.append(Invoke(mbarrier.MBARRIER_INIT, (self._empty(circular, stage), arrivals)))
        stmts = [unrolled(stage, self.depth, seq(inits))]
        if self.turn:
            init = Invoke(mbarrier.MBARRIER_INIT, (self._turn(group), Const(readers // WARP)))
            stmts.append(unrolled(group, self.turn.size, init))
        return seq(stmts)

    def _load(self, circular: CircularBuffer, site: Site) -> Stmt:
        """Guards are dropped: a stage must get a known number of bytes, and no load overruns."""
        own = (x for x in loads_and_work(self.loop)[0] if buffers_written(x)[0] in circular.buffers)
        full = self._full(circular, self.loop.stage)
        tiles = ((x, at) for x, at in sites(_unguarded(seq(own)), site) if isinstance(x, TileOp))
        issued = [self._issue(op, at, site, full) for op, at in tiles]
        # The first lap waits for nothing.
        free = make.binary("^", Load(self.producers[circular.lag].phase, ()), 1)
        acquires = circular.multicast and circular.needs_fence
        wait = mbarrier.MBARRIER_ACQUIRE_CLUSTER if acquires else mbarrier.MBARRIER_WAIT
        return seq(
            [
                Invoke(wait, (self._empty(circular, self.loop.stage), free)),
                Invoke(mbarrier.MBARRIER_EXPECT, (full, Const(sum(size for _, size in issued)))),
                *(code for code, _ in issued),
            ]
        )

    def _issue(self, op: TileOp, site: Site, outside: Site, full: Address) -> tuple[Stmt, int]:
        """One thread's code, and the bytes that land here, those from other thread blocks too."""
        context = replace(new_context(self.kernel, op, self.maps), mbarrier=full)
        if self.cluster and _is_multicast(self.kernel, op, site):
            context.multicast = (self.cluster.var, self.cluster.size)
        # A bounds check only reports: the stage's bytes are waited for, whatever it finds.
        checks = make.all_of(site.conditions[len(outside.conditions) :])
        report = NOTHING if checks == TRUE else Invoke(EVALUATE, (checks,))
        code = seq([report, emit_tile(self.kernel, op, site, context)])
        repeats = [(x.var, make.constant_of(x.extent)) for x in site.loops[len(outside.loops) :]]
        # The one issuing thread also fetches what belongs to each of the other threads.
        for axis in self.threads.axes:
            if axis.var in _places(op, site) and axis is not self.turn:
                other = Var(axis.var.name)
                code = substitute(code, {axis.var: other})
                repeats.insert(0, (other, axis.size))
        size = context.expected_bytes
        for var, extent in reversed(repeats):
            if extent is None:
                why = f"a stage must get a fixed number of bytes, but {var.name}'s extent varies"
                raise self.kernel.error(op, why, "compute_at the load inside that loop")
            code, size = unrolled(var, extent, code), size * extent
        return code, size

    def produce(self, step: Expr, lag: int = 0) -> Stmt:
        own, position = (x for c, x in self.loads.items() if c.lag == lag), self.producers[lag]
        loads = seq([substitute(seq(own), {self.loop.var: step}), position.advance()])
        return Let(self.loop.stage, Load(position.stage, ()), loads)

    def producer_loop(self) -> For:
        """In the order of use: a load that waits for its stage holds up all the later ones."""
        var, count = self.loop.var, self.loop.extent
        if list(self.producers) == [0]:
            return For(var, count, self.produce(var))
        steps = []
        for lag in self.producers:
            due = make.all_of([make.binary(">=", var, lag), make.less(make.sub(var, lag), count)])
            steps.append(when(due, self.produce(make.sub(var, lag), lag)))
        return For(var, make.add(count, max(self.producers)), seq(steps))

    def with_producer_state(self, body: Stmt) -> Stmt:
        for position in self.producers.values():
            body = position.declared(body)
        return body

    def acquire(self, circular: CircularBuffer, stage: Expr, phase: Expr) -> Stmt:
        phase = Load(self.consumer.phase, ()) if phase is self.loop.phase else phase
        return Invoke(mbarrier.MBARRIER_WAIT, (self._full(circular, stage), phase))

    def release(self, circular: CircularBuffer, stage: Expr) -> Stmt:
        member = make.floormod(to_expr(self.threads.number(), self.kernel.ranges), circular.team)
        gather = Invoke(SYNC_WARP) if circular.team == WARP else NOTHING
        empty = self._empty(circular, stage)
        if self.cluster and circular.multicast:
            fenced, bare = mbarrier.MBARRIER_RELEASE_CLUSTER, mbarrier.MBARRIER_ARRIVE_REMOTE
            arrive = Invoke(fenced if circular.needs_fence else bare, (empty, member))
            return seq([gather, If(make.less(member, self.cluster.size), arrive)])
        return seq([gather, If(make.equal(member, 0), Invoke(mbarrier.MBARRIER_ARRIVE, (empty,)))])

    def consume(self, work: list[Stmt]) -> Stmt:
        loop = self.loop
        if loop.rotated:
            return NOTHING
        overlapped = [x for x in work if isinstance(x, Async) and x.overlapped]
        before = [
            self._take_turn(),
            *(pinned(self.kernel, x.group, buffers_in(x)) for x in overlapped),
        ]
        body: Stmt = Let(
            loop.stage, Load(self.consumer.stage, ()), seq([*work, self.consumer.advance()])
        )
        if not loop.specialized:
            ahead, early = self.depth - bool(overlapped), Var(loop.var.name, loop.var.dtype)
            before.append(unrolled(early, ahead, self._produce_by_first_thread(early)))
            body = seq([body, self._produce_by_first_thread(make.add(loop.var, ahead))])
        return seq([*before, loop.as_loop(loop.var, loop.extent, body), self._pass_turn()])

    def _produce_by_first_thread(self, step: Expr) -> Stmt:
        first = self.threads.first_along(self.threads.variables)
        loads = seq([when(first, self.produce(step)), Invoke(SYNC_WARP)])
        return when(make.less(step, self.loop.extent), loads)

    def _take_turn(self) -> Stmt:
        if not self.turn:
            return NOTHING
        phase = Load(self.turn_phase, ())
        wait = Invoke(mbarrier.MBARRIER_WAIT, (self._turn(self.turn.var), phase))
        return seq([wait, Store(self.turn_phase, (), make.binary("^", phase, 1))])

    def _pass_turn(self) -> Stmt:
        if not self.turn:
            return NOTHING
        following = make.floormod(make.add(self.turn.var, 1), self.turn.size)
        arrive = Invoke(mbarrier.MBARRIER_ARRIVE, (self._turn(following),))
        first = make.equal(make.floormod(self.threads.lane.var, WARP), 0)
        others = make.mul(self.loop.extent, self.turn.size - 1)
        return seq([Invoke(SYNC_WARP), If(first, arrive), self.consumer.skip(others)])

    def with_consumer_state(self, body: Stmt) -> Stmt:
        if self.loop.rotated:
            return body
        if self.turn:
            starts = make.cast(INT32, make.equal(self.turn.var, 0))  # The first need not wait.
            skip = self.consumer.skip(make.mul(self.loop.extent, self.turn.var))
            body = Declare(self.turn_phase, seq([Store(self.turn_phase, (), starts), skip, body]))
        return self.consumer.declared(
            body if self.loop.specialized else self.with_producer_state(body)
        )


def _unguarded(loads: Stmt) -> Stmt:
    if isinstance(loads, If) and loads.otherwise is None and not has_bounds_check(loads.condition):
        return _unguarded(loads.then)
    return loads if isinstance(loads, TileOp) else map_children(loads, _unguarded)


def expand_producer_pipelines(kernel: KernelIR) -> KernelIR:
    if not any(isinstance(node, ProducerConsumer) for node in walk(kernel.body)):
        return kernel
    maps = list(kernel.tensor_maps)
    pipelines = {
        loop.var: _Pipeline(kernel, loop, site, maps)
        for loop, site in sites(kernel.body, kernel.site)
        if isinstance(loop, ProducerConsumer)
    }
    owners = {circular: each for each in pipelines.values() for circular in each.loop.circular}

    def consumed(stmt: Stmt) -> Stmt:
        match stmt:
            case Acquire(circular, stage, phase):
                return owners[circular].acquire(circular, stage, phase)
            case Release(circular, stage):
                return owners[circular].release(circular, stage)
            case ProducerConsumer(var):
                return pipelines[var].consume(loads_and_work(stmt)[1])
        return stmt

    body = rewrite(kernel.body, consumed)
    for pipeline in pipelines.values():
        body = pipeline.with_consumer_state(body)
    first = kernel.threads.first_along(kernel.threads.variables)
    if fed := {var: each for var, each in pipelines.items() if each.loop.specialized}:
        producer = producer_program(kernel, {var: fed[var].producer_loop() for var in fed})
        for pipeline in fed.values():
            producer = pipeline.with_producer_state(producer)
        kernel, body = split_roles(kernel, producer, body)
        # Along the consumers' axes, a producer can be first too.
        first = make.equal(Call("threadIdx.x", (), INT32), 0)
    inits = [pipeline.setup() for pipeline in pipelines.values()]
    prefetches = [Invoke(TMA_PREFETCH_MAP, (tensor_map.var,)) for tensor_map in maps]
    setup = when(first, seq([*prefetches, *inits, Invoke(mbarrier.MBARRIER_INIT_FENCE)]))
    sync = Invoke(SYNC_THREADS)
    if any(pipeline.cluster for pipeline in pipelines.values()):
        sync = Invoke(CLUSTER_MEET)
        stay = Comment(
            "No thread block may leave while a partner can still arrive on its barriers."
        )
        body = seq([body, stay, sync])
    return replace(kernel, body=body, setup=seq([setup, sync]), tensor_maps=tuple(maps))
