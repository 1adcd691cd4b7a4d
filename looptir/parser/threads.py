"""What a kernel that is written for threads says: launches, barriers, all-reduces, shuffles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from looptir.ir import make, visit
from looptir.ir.analysis.combiner import Combiner, assigned, choosing, operands
from looptir.ir.builder.operators import (
    Symbolic,
    describe,
    to_dtype,
    to_expr,
    to_integer,
    to_operand,
)
from looptir.ir.dtype import INT32, UINT32
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Buffer, Call, Const, Expr, Load, Var
from looptir.ir.stmt import (
    BINDABLE_AXES,
    Axis,
    AxisKind,
    Barrier,
    Block,
    LoopKind,
    Reach,
    Store,
    seq,
)
from looptir.ir.threads.lockstep import INVARIANT
from looptir.parser.constructs import (
    AllReduction,
    Launch,
    LoopSpec,
    Note,
    Synchronization,
    ThreadIndex,
    loop_bounds,
)
from looptir.parser.state import SHUFFLE, FunctionState, spelled_out

_REACHES = {"warp": Reach.GROUP} | dict.fromkeys(("shared", "shared.dyn"), Reach.THREAD_BLOCK)
_LANE = Var("lane")  # a thread's place among the `width` that shuffle together


def checked_axis(thread: object) -> str:
    if not isinstance(thread, str) or thread not in BINDABLE_AXES:
        raise ScriptError(f"thread= is one of {', '.join(BINDABLE_AXES)}, not {describe(thread)}")
    return thread


def env_thread(thread_tag: str, dtype: str = "int32") -> Any:
    """The index along a hardware axis, under a `T.launch_thread` of it."""
    return ThreadIndex(checked_axis(thread_tag), Var(thread_tag))


def launch_thread(thread: Any, extent: Symbolic | int) -> Any:
    """`T.thread_binding` around the rest of the body, or around that of a `with`."""
    axis, index = (
        (thread.thread, thread.source) if isinstance(thread, ThreadIndex) else (thread, None)
    )
    bounds = loop_bounds(extent, None, None)
    return Launch(LoopSpec(*bounds, LoopKind.THREAD_BINDING, checked_axis(axis)), index)


def attr(node: object, attr_key: str, value: object) -> Any:
    """A note on the rest of the body. "reduce_scope" names the reducer of an all-reduce."""
    if attr_key in ("thread_extent", "virtual_thread"):
        return launch_thread(node, value)  # type: ignore[arg-type]
    if (attr_key == "reduce_scope") != isinstance(node, Combiner):
        raise ScriptError('T.attr takes a T.comm_reducer with the key "reduce_scope"')
    return Note(node if isinstance(node, Combiner) else None)


def tvm_storage_sync(storage_scope: str = "shared", *, dtype: str | None = None) -> Any:
    """A barrier for the threads of a thread block."""
    if not isinstance(storage_scope, str) or storage_scope not in _REACHES:
        raise ScriptError(
            f'a barrier is for "shared" or "warp", not {describe(storage_scope)}; thread blocks '
            "meet only between kernels, so start another top-level nest"
        )
    return Synchronization(_REACHES[storage_scope])


def tvm_thread_invariant(cond: Symbolic | bool, *, dtype: str | None = None) -> Symbolic:
    """`cond`, with the promise that all threads of a thread block get the same value."""
    expr = to_expr(cond)
    return Symbolic(expr if isinstance(expr, Const) else Call(INVARIANT, (expr,), expr.dtype))


def comm_reducer(combiner: Callable[..., Any], identity: Sequence[Symbolic]) -> Combiner:
    """`combiner(*a, *b)` joins two tuples, and leaves `a` as it is if `b` is `identity`."""
    starts = [to_expr(x) for x in identity] if isinstance(identity, tuple | list) else []
    constants = tuple(start for start in starts if isinstance(start, Const))
    if not callable(combiner) or not starts or len(constants) < len(starts):
        raise ScriptError("T.comm_reducer takes a function, and a list of literals: its identity")
    found = combiner(*map(Symbolic, (*operands("a", starts), *operands("b", starts))))
    results = found if isinstance(found, tuple | list) else (found,)
    if len(results) != len(starts):
        raise ScriptError(f"the combiner gives {len(results)} value(s) for {len(starts)}")
    return Combiner(tuple(map(to_dtype, (x.dtype for x in starts), results)), constants)


def tvm_thread_allreduce(size: Any, *args: Any, dtype: str | None = None) -> Any:
    """`(n, *values, condition, *results, *threads)`: each thread gets the values' combination."""
    count = make.constant_of(to_expr(size)) or 0
    results = [to_expr(spelled_out(x)) for x in args[count + 1 : 2 * count + 1]]
    places = tuple(result for result in results if isinstance(result, Load))
    if not count or len(places) != count or len(args) < 2 * count + 2:
        raise ScriptError(
            "T.tvm_thread_allreduce takes a count, that many values, a condition, that many "
            "elements such as Total[0], and the thread indices"
        )
    values, threads = (tuple(map(to_expr, x)) for x in (args[:count], args[2 * count + 1 :]))
    return AllReduction(values, make.as_condition(to_operand(args[count])), places, threads)


def all_reduction(call: AllReduction, reducer: Combiner | None, state: FunctionState) -> Block:
    """A reduction whose reduce axes are the threads' indices."""
    if reducer is None or len(reducer.results) != len(call.values):
        raise ScriptError(
            f'this needs a T.attr(T.comm_reducer(...), "reduce_scope", ...) of '
            f"{len(call.values)} value(s) before it"
        )
    axes = []
    for index in (index for index in call.threads if not isinstance(index, Const)):
        if index not in state.thread_indices or index not in state.counters:
            raise ScriptError(f"`{index}` is not the variable of a loop that is bound to threads")
        extent = state.counters[index].extent
        axes.append(Axis(Var("thread", index.dtype, True), AxisKind.REDUCE, extent, index))
    buffers = tuple(Buffer("total", (), x.dtype, "local") for x in reducer.identity)
    totals = [Load(buffer, ()) for buffer in buffers]
    terms = map(make.cast, (total.dtype for total in totals), call.values)
    step = assigned(totals, choosing(call.condition, totals, reducer(totals, list(terms))))
    reduction = Block("allreduce", tuple(axes), step, assigned(totals, reducer.identity))
    body = seq([Barrier(Reach.GROUP), reduction, assigned(call.results, totals)])
    return Block("threads", (), body, allocs=buffers)


def tvm_warp_activemask(*, dtype: str | None = None) -> Symbolic:
    """A mask for the shuffles, which ignore it."""
    return Symbolic(Const(UINT32.highest, UINT32))


def _shuffle(choose: Callable[[Expr, int], Expr]) -> Callable[..., Symbolic]:
    def shuffle(
        mask: Any, value: Any, lane: Any, width: Any = 32, warp_size: Any = 32, *, dtype: Any = None
    ) -> Symbolic:
        """Another lane's `value`, within `width` lanes. Where there is no such lane, its own."""
        count, given = make.constant_of(to_expr(width)), to_expr(value)
        if count not in (1, 2, 4, 8, 16, 32) or make.constant_of(to_expr(warp_size)) != 32:
            raise ScriptError("a shuffle's width is a power of two up to 32, the size of a warp")
        source = choose(make.cast(INT32, to_integer(lane, "a lane")), count)
        source = make.select(make.less(source, count), source, _LANE)
        return Symbolic(Call(SHUFFLE, (given, source, Const(count)), given.dtype))

    return shuffle


tvm_warp_shuffle = _shuffle(make.floormod)
tvm_warp_shuffle_down = _shuffle(lambda by, _: make.add(_LANE, make.floormod(by, 32)))
# Lanes below zero wrap to 33 or more.
tvm_warp_shuffle_up = _shuffle(
    lambda by, _: make.floormod(make.sub(_LANE, make.floormod(by, 32)), 64)
)


def has_shuffle(expr: Expr) -> bool:
    """It visits a shared part once, as the expression's size has not been checked yet."""
    level = [expr]
    while level and not any(isinstance(x, Call) and x.op == SHUFFLE for x in level):
        level = list({id(part): part for x in level for part in visit.operands(x)}.values())
    return bool(level)


def exchange(shuffle: Call, state: FunctionState) -> tuple[Store, Load]:
    """A shuffle through shared memory: what each thread stores, and what it then loads."""
    (value, source, width), threads = shuffle.args, 1
    own: Expr = Const(0)
    for _, loop in sorted(state.bound.items()):
        own = make.add(make.mul(make.cast(INT32, loop.var), threads), own)
        threads *= make.constant_of(loop.extent) or 0
    if "threadIdx.x" not in state.bound or not threads:
        raise ScriptError("a shuffle needs a loop around it that binds a fixed number of threads")
    buffer = Buffer("lanes", (Const(threads),), value.dtype, "shared")
    lane = make.floormod(own, width)
    place = make.add(make.sub(own, lane), visit.substitute_expr(source, {_LANE: lane}))
    if threads % (make.constant_of(width) or 1):
        place = make.select(make.less(place, threads), place, own)
    return Store(buffer, (own,), value), Load(buffer, (place,))
