"""Scans: threads share the terms of a row, and thread blocks the tiles of a long one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from looptir.auto.patterns.operator import (
    VECTOR_BYTES,
    Operator,
    blocks_in,
    ceil_div,
    power_of_two_above,
)
from looptir.auto.patterns.scans import ScanNest, as_scan, may_hold_scan
from looptir.auto.rules.cpu import run_in_parallel
from looptir.auto.rules.reduction.rows import row_bindings
from looptir.auto.state import Option, State, accepted
from looptir.ir import visit
from looptir.ir.errors import ScheduleError
from looptir.ir.stmt import Stmt, Store
from looptir.schedule import BlockRV, LoopRV

_SHORT = 8  # terms; threads do not share so few
_THREADS = 256
_SHARED_BY_ROWS = 512  # threads; an H100 starts only one thread block every 2 ns
# Vectors of one thread's run. An odd count puts its neighbours' runs in other banks.
_RUNS = (7, 5, 3, 1)
_TILE_BYTES = 32 << 10  # Five thread blocks an SM then keep loads in flight while others wait.
_ROWS_PER_SM = 8  # With so many, each gets one thread block.
_COLUMNS_PER_SM = 256  # With so many, each gets one thread.
_MOST_ALONG_Y = 65535
_LOADS_IN_FLIGHT = 8
_PART_ON_CPU = 256  # terms; a float's rounding errors pile up over no more
_TASKS_ON_CPU = 8
_STRIP = 256


def with_scans(state: State) -> State:
    """Recurrences in plain loops become blocks, and those with too few rows are cut into parts."""
    tried: set[int] = set()
    while nest := next((x for x in state.nests() if _is_new(state, x, tried)), None):
        first = blocks_in(nest)[0]
        tried.add(first.uid)
        if as_scan(state.sch.func, nest) or not may_hold_scan(state.sch.func, nest):
            continue
        trial = state.fork()
        with contextlib.suppress(ScheduleError):
            found = trial.nest_of(trial.sch.infer_scan(trial.handle(first)))
            scan = as_scan(trial.sch.func, found)
            op = scan.op if scan else trial.open_operator(found)
            if op and op.size(op.reduced) > _SHORT:
                state = trial
    for _ in range(1 if state.target.limits else 2):
        for scan in [x for nest in state.nests() if (x := as_scan(state.sch.func, nest))]:
            state = _in_parts(_with_terms_inlined(state, scan), scan.op)
    return state


def _is_new(state: State, nest: Stmt, tried: set[int]) -> bool:
    if not state.is_open(nest) or blocks_in(nest)[0].uid in tried:
        return False
    op = state.open_operator(nest)
    return op is None or any(load.buffer is op.output for load in op.loads) or not op.is_map


def _with_terms_inlined(state: State, scan: ScanNest) -> State:
    """An elementwise operator that only the scan reads, and that once, is not stored."""
    op = scan.op
    for producer in reversed(state.open_operators()):
        buffer, nest = producer.output, state.nest_of(op.block)
        loads = {x for x in visit.mentions_in(nest) if x.buffer is buffer}
        is_own = state.readers(buffer) == [nest] and not state.is_parameter(buffer)
        is_once = len(loads) == 1 and producer.size(producer.extents) >= op.size(op.extents)
        if producer.is_map and is_own and is_once:
            accepted(state.sch.compute_inline, state.handle(producer.block))
    return state


def _in_parts(state: State, op: Operator) -> State:
    scan = as_scan(state.sch.func, state.nest_of(op.block))
    if scan is None or not (length := _part_length(state, scan)):
        return state
    trial, op = state.fork(), scan.op
    with contextlib.suppress(ScheduleError):
        inner = () if scan.runs_along_terms else op.spatial[-1:]
        outer = [axis for axis in op.spatial if axis not in inner]
        loops = trial.loops(op, [*outer, *op.reduced, *inner])[len(outer) :]
        part = loops[0]
        if op.is_constant(op.reduced[1:]):
            part, _ = trial.sch.split(trial.fuse(loops[: len(op.reduced)]), [None, length])
        trial.sch.decompose_scan(part)
        return trial
    return state


def _part_length(state: State, scan: ScanNest) -> int | None:
    op, limits = scan.op, state.target.limits
    rows, terms = op.size(op.spatial), op.size(op.reduced)
    stores = (x for x in visit.walk(op.block) if isinstance(x, Store))
    if any(visit.loads(*store.indices) for store in stores):  # Its parts would not be independent.
        return None
    if limits is None:
        has_few = op.is_constant(op.spatial) and rows < _TASKS_ON_CPU
        rounds = any(element.dtype.is_float for element in op.elements)
        is_long = terms > 32 * _PART_ON_CPU or not op.is_constant(op.reduced)
        return _PART_ON_CPU if is_long and (has_few or rounds) else None
    enough = limits.sm_count * _COLUMNS_PER_SM
    if not op.is_constant(op.reduced[1:]):  # Its loops cannot be fused, so the first is the part.
        return 1
    if scan.runs_along_terms or rows >= enough // 2 or terms < 256:
        return None
    return max(power_of_two_above(rows * terms // (8 * enough)), 32)


def gpu_scan_options(state: State, nest: Stmt) -> Iterator[Option]:
    if (scan := as_scan(state.sch.func, nest)) is None:
        return
    op = scan.op
    rows, terms = op.size(op.spatial), op.size(op.reduced)
    why = "there are enough rows, or few enough terms, for threads not to share one"
    alone = Option("a thread a row", "a thread for each row", why, partial(_by_rows, op=op))
    has_columns = not scan.runs_along_terms and (rows >= 1024 or terms <= 64)
    options = [] if terms <= _SHORT or has_columns else list(_shared_options(state, scan))
    for rank, option in enumerate([*options, alone]):
        cost = 3 if options and option is alone else 1 + rank / 50
        yield replace(option, cost=cost, levels=None)


def _shared_options(state: State, scan: ScanNest) -> Iterator[Option]:
    op, streams = scan.op, (*scan.reads, *scan.writes)
    terms, is_known = op.size(op.reduced), op.is_constant(op.reduced)
    lanes = VECTOR_BYTES // max((x.dtype.bytes for x in streams), default=4)
    rows_fill = op.size(op.spatial) >= _ROWS_PER_SM * state.limits.sm_count and (
        op.is_constant(op.spatial) or not is_known
    )

    def option(family: str, why: str, threads: int, run: int, scopes: Sequence[str]) -> Option:
        is_whole = is_known and terms <= threads * run
        spreads = not is_whole and not rows_fill and op.is_constant(op.reduced[1:])
        tiles = "" if is_whole else ", with look-back" if spreads else ", a tile at a time"
        apply = partial(
            _shared, scan=scan, shape=(threads, run, lanes), scopes=scopes, spreads=spreads
        )
        return Option(family, f"{family}: {threads} threads take runs of {run}{tiles}", why, apply)

    if scan.runs_along_terms and scan.can_be_staged and terms > _THREADS * lanes:
        why = "a tile is loaded and stored in order, and turned in shared memory into runs"
        sizes = (sum(x.dtype.bytes for x in side) for side in (scan.reads, scan.writes))
        most = _TILE_BYTES // max(sizes) // (1 if is_known or not rows_fill else 4)
        shapes = [(n, run * lanes) for run in _RUNS for n in (_THREADS, *range(64, 513, 32))]
        shapes = [(n, run) for n, run in shapes if n * run <= most]

        def waste(shape: tuple[int, int]) -> float:
            """Each tile costs as much as some more terms would, and each thread a few."""
            threads, run = shape
            tiles = ceil_div(terms if is_known else 1 << 24, threads * run)
            return tiles * (threads * (run + lanes) + most // 4) * (1 + (threads != _THREADS) / 16)

        for threads, run in sorted(dict.fromkeys(shapes), key=waste)[:6]:
            yield option("scan through shared memory", why, threads, run, ("shared", "local"))
    why = "neighbouring threads take neighbouring vectors, and pass on their totals"
    run = lanes if terms <= _THREADS * lanes else 2 * lanes
    threads = min(power_of_two_above(ceil_div(terms, run)), _THREADS)
    if scan.runs_along_terms and scan.can_be_staged and lanes > 1:
        yield option("scan in registers", why, threads, run, ("local",))
    yield option("scan in place", why, threads, run, ())


def _shared(
    state: State,
    scan: ScanNest,
    shape: tuple[int, int, int],
    scopes: Sequence[str],
    spreads: bool,
) -> BlockRV:
    """Each stream goes through a cache in each of `scopes`."""
    sch, op, (threads, run, lanes) = state.sch, scan.op, shape
    block = state.handle(op.block)
    loops = state.loops(op, [*op.spatial, *op.reduced])
    rows = loops[: len(op.spatial)] or [sch.add_unit_loop(loops[0])]
    terms = state.fuse(loops[len(op.spatial) :]) if op.is_constant(op.reduced[1:]) else loops[-1]
    tile, thread, term = sch.split(terms, [None, threads, run])
    shares, vectors = [thread], []
    for scope in scopes:
        for copy in list(_cached(state, block, scope, tile if scope == "shared" else thread)):
            last = sch.get_loops(copy)[-1]
            if scope == "shared":
                step, share, lane = sch.split(last, [None, threads, lanes])
                shares.append(share)
            else:
                step, lane = sch.split(last, [None, lanes])
            sch.unroll(step)
            vectors.append(lane)
    for loop in sch.split(term, [None, lanes]):  # A vector's terms then share one guard.
        sch.unroll(loop)
    for loop in vectors:
        sch.vectorize(loop)
    bindings = [(loop, "threadIdx.x") for loop in shares]
    if spreads:
        # Rows that start side by side leave each tile's predecessor time to finish.
        is_few = op.is_constant(op.reduced) and op.size(op.reduced) <= _MOST_ALONG_Y * threads * run
        axes = ("blockIdx.x", "blockIdx.y") if is_few else ("blockIdx.y", "blockIdx.x")
        bindings += zip((state.fuse(rows), tile), axes, strict=True)
    else:
        bindings += row_bindings(state, rows, threads, 1 if "shared" in scopes else _SHARED_BY_ROWS)
    for loop, axis in bindings:
        sch.bind(loop, axis)
    return block


def _cached(state: State, block: BlockRV, scope: str, loop: LoopRV) -> Iterator[BlockRV]:
    """A copy at `loop` for each stream, as the block now is."""
    sch, scan = state.sch, ScanNest.of(state.node(block))
    for load in scan.reads:
        copy = state.cache_read([block], load.buffer, scope)
        sch.compute_at(copy, loop, preserve_unit_loops=True)
        yield copy
        if scope == "shared":  # Through registers, a thread's loads are all in flight at once.
            first = state.cache_read([copy], load.buffer, "local")
            sch.compute_at(first, loop, preserve_unit_loops=True)
            yield first
    for element in scan.writes:
        index = visit.block_writes(state.node(block)).index(element.buffer)
        copy = sch.cache_write(block, index, scope)
        sch.reverse_compute_at(copy, loop, preserve_unit_loops=True)
        yield copy


def _by_rows(state: State, op: Operator) -> BlockRV:
    sch = state.sch
    loops = state.loops(op, [*op.spatial, *op.reduced])
    rows = loops[: len(op.spatial)] or [sch.add_unit_loop(loops[0])]
    sch.unroll(sch.split(loops[-1], [None, _LOADS_IN_FLIGHT])[1])
    state.bind_grid(*sch.split(state.fuse(rows), [None, 128]))
    return state.handle(op.block)


def cpu_scan_options(state: State, nest: Stmt) -> Iterator[Option]:
    if (scan := as_scan(state.sch.func, nest)) and scan.op.spatial:
        why = "the rows are independent, and vectors hold neighbouring ones"
        apply = partial(_on_cores, scan=scan)
        yield Option("rows of a scan", "threads share the rows", why, apply, levels=None)


def _on_cores(state: State, scan: ScanNest) -> BlockRV:
    sch, op = state.sch, scan.op
    loops = state.loops(op, [*op.spatial, *op.reduced])
    rows = loops[: len(op.spatial)]
    if not scan.runs_along_terms:
        rows[-1], lane = sch.split(rows[-1], [None, min(_STRIP, op.size(op.spatial[-1:]))])
        sch.reorder(*loops[len(op.spatial) :], lane)
        accepted(sch.vectorize, lane)
    run_in_parallel(state, rows, op.size(op.extents))
    return state.handle(op.block)
