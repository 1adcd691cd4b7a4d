"""The rules for nests that store where their data say."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from looptir.auto.patterns.operator import VECTOR_BYTES, elements, estimate, power_of_two_above
from looptir.auto.rules.cpu import is_worth_threads
from looptir.auto.state import Option, State, accepted
from looptir.ir import make, visit
from looptir.ir.analysis.independence import obstacle
from looptir.ir.analysis.reducers import as_update
from looptir.ir.stmt import Block, For
from looptir.schedule import BlockRV, LoopRV
from looptir.schedule.analysis.scatters import Scatter, read_scatter

_THREADS = 256
_WARP = 32
_FEW_ROWS = 256  # An owner reads this many indices in less time than two more launches take.
_TERMS_FOR_A_COPY = 16  # for each of its elements; a copy is cleared, and read again
_MOST_COPIED = 1 << 23  # elements of all copies, which stay in L2
_CPU_PARTS = 16
_CPU_COLUMNS = 16
_OWNERS = "each element has one owner, which takes its updates in order"
_COPIES = "there are few elements for many terms, so parts of the input have their own copies"


def gpu_scatter_options(state: State, scatter: Scatter) -> Iterator[Option]:
    block, limits = scatter.block, state.limits
    rows, columns = _rows(scatter), _size(scatter.columns)
    is_apart = are_apart(state, scatter)
    has_atomics = not is_apart and are_apart(state, scatter, with_atomics=True)
    if not is_apart and (most := _most_copies(scatter)) > 1:
        if has_atomics:
            parts = min(most, 4 * limits.sm_count)
            yield _option(f"atomics on {parts} copies", _COPIES, _copies_on_gpu, block, parts, True)
        elif most >= _WARP:
            text = f"a copy for each of {most} threads"
            yield _option(text, _COPIES, _copies_on_gpu, block, most, False)
    if is_apart or has_atomics:
        text = "a thread for each few elements" + ", with atomics" * has_atomics
        why = "no two iterations meet" if is_apart else "updates may meet, and come in any order"
        for rank, threads in enumerate((_THREADS, 128, 512)):
            apply = partial(_side_by_side, block=block, threads=threads)
            yield Option(text, f"{text}, {threads} threads", why, apply, 1 + rank / 50)
    if is_apart:
        return
    slower = []
    if not set(scatter.outputs).intersection(visit.buffers_read(block)):
        why = "stores may meet, so the last for each element is found first"
        slower.append(_option("the last store to each element", why, _last_stores, block))
    if columns >= _WARP:
        tiles = max(columns // (_lanes(state, scatter) * _THREADS), 1)
        parts = power_of_two_above(min(rows // 2, max(limits.sm_count // tiles, 1)))
        owners = _option(f"{parts} owners", _OWNERS, _owners_on_gpu, block, parts)
        slower.insert(0 if rows <= _FEW_ROWS else len(slower), owners)
    yield from slower


def cpu_scatter_options(state: State, scatter: Scatter) -> Iterator[Option]:
    """For iterations that may meet. A CPU's atomics are slower than one thread's plain updates."""
    if not is_worth_threads(scatter.loops, _size(scatter.loops)):
        return
    if _size(scatter.columns) >= _CPU_COLUMNS:
        yield _option(f"{_CPU_PARTS} owners", _OWNERS, _owners_on_cpu, scatter.block)
    elif (parts := min(_most_copies(scatter), _CPU_PARTS)) > 1:
        yield _option(f"{parts} copies", _COPIES, _copies_on_cpu, scatter.block, parts)


def are_apart(state: State, scatter: Scatter, with_atomics: bool = False) -> bool:
    func = state.sch.func
    return not any(obstacle(func, loop, with_atomics=with_atomics) for loop in scatter.choosing)


def _option(text: str, why: str, rule: Callable[..., BlockRV], *args: object) -> Option:
    return Option(text, text, why, lambda state: rule(state, *args))


def _size(loops: Iterable[For]) -> int:
    return math.prod(estimate(loop.extent) for loop in loops)


def _rows(scatter: Scatter) -> int:
    return _size(scatter.loops) // _size(scatter.columns)


def _most_copies(scatter: Scatter) -> int:
    """An input of unknown length is taken to be long, if the copies are few and small."""
    if scatter.columns or len(scatter.stores) > 1 or not as_update(scatter.stores[0]):
        return 0
    size = elements(output := scatter.outputs[0])
    if visit.variables(*(loop.extent for loop in scatter.loops)):
        return 0 if visit.variables(*output.shape) else _MOST_COPIED // (_WARP * size)
    return min(_size(scatter.loops) // (_TERMS_FOR_A_COPY * size), _MOST_COPIED // size)


def _lanes(state: State, scatter: Scatter) -> int:
    """Of a vector along the rows of every output."""
    ends = (x for x in scatter.columns if all(s.indices[-1] is x.var for s in scatter.stores))
    length = next((make.constant_of(loop.extent) for loop in ends), None)
    if not length or len(scatter.stores) > 1:
        return 1
    lanes = math.gcd(length, VECTOR_BYTES // scatter.outputs[0].dtype.bytes)
    return lanes if _size(scatter.loops) >= lanes * _WARP * state.limits.sm_count else 1


def _ordered(
    state: State, block: Block | BlockRV, outer: Callable[[Scatter], Sequence[For]]
) -> tuple[Scatter, list[LoopRV], list[LoopRV]]:
    """The block's scatter, its `outer` loops, and the others, which go inside those."""
    scatter = read_scatter(state.nest_of(block))
    assert scatter is not None
    handles = state.sch.get_loops(state.handle(scatter.block))
    chosen = [handle for loop in outer(scatter) for handle in handles if handle.var is loop.var]
    others = [handle for handle in handles if handle not in chosen]
    if chosen + others != handles:
        state.sch.reorder(*chosen, *others)
    return scatter, chosen, others


def _along_rows(loops: Sequence[For], scatter: Scatter) -> list[For]:
    return sorted(loops, key=lambda loop: loop.var is scatter.stores[0].indices[-1])


def _on_grid(state: State, loops: list[LoopRV], threads: int, lanes: int) -> list[LoopRV]:
    """Loops for thread blocks, threads and, if there are several, lanes."""
    *lane, loops[-1] = state.sch.split(loops[-1], [None, lanes])[::-1] if lanes > 1 else loops[-1:]
    count = math.prod(estimate(state.sch.get(loop).extent) for loop in loops)
    threads = min(threads, power_of_two_above(max(count, _WARP)))
    return [*state.sch.split(state.fuse(loops), [None, threads]), *lane]


def _side_by_side(state: State, block: Block, threads: int = _THREADS) -> BlockRV:
    scatter, chosen, others = _ordered(state, block, lambda x: _along_rows(x.choosing, x))
    chosen = chosen or [state.unit_loop(state.handle(block))]
    grid, thread, *lane = _on_grid(state, chosen, threads, _lanes(state, scatter))
    if lane and others:
        state.sch.reorder(*others, *lane)
    state.bind_grid(grid, thread)
    for loop in lane:
        state.sch.vectorize(loop)
    return state.handle(block)


def _last_stores(state: State, block: Block) -> BlockRV:
    state.sch.keep_last(state.handle(block))
    return _side_by_side(state, block)


def _owners_on_gpu(state: State, block: Block, parts: int) -> BlockRV:
    sch = state.sch
    scatter, columns, rows = _ordered(state, block, lambda x: _along_rows(x.columns, x))
    grid, thread, *lane = _on_grid(state, columns, _THREADS, _lanes(state, scatter))
    if lane:
        sch.reorder(*rows, *lane)
    sch.bind(sch.split_by_owner(state.fuse(rows), parts), "blockIdx.y")
    state.bind_grid(grid, thread)
    for loop in lane:
        sch.vectorize(loop)
    return state.handle(block)


def _owners_on_cpu(state: State, block: Block) -> BlockRV:
    _, rows, columns = _ordered(state, block, lambda x: [y for y in x.loops if y not in x.columns])
    state.sch.parallel(state.sch.split_by_owner(state.fuse(rows), _CPU_PARTS))
    accepted(state.sch.vectorize, columns[-1])
    return state.handle(block)


def _copies_on_gpu(state: State, block: Block, parts: int, are_shared: bool) -> BlockRV:
    """A copy is a thread block's if `are_shared`, and otherwise a thread's."""
    sch = state.sch
    whole = state.fuse(sch.get_loops(state.handle(block)))
    factors = [None, parts, _THREADS] if are_shared else [None, parts]
    copies = state.adopt(sch.rfactor(sch.split(whole, factors)[1], 0))
    step, *rest = sch.get_loops(copies)
    sch.reorder(*rest, step)
    state.bind_grid(*(rest if are_shared else sch.split(rest[0], [None, min(parts, 128)])))
    return copies


def _copies_on_cpu(state: State, block: Block, parts: int) -> BlockRV:
    sch = state.sch
    whole = state.fuse(sch.get_loops(state.handle(block)))
    copies = state.adopt(sch.rfactor(sch.split(whole, [parts, None])[0], 0))
    sch.parallel(sch.get_loops(copies)[0])
    return copies
