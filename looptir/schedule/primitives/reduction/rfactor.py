"""`rfactor`: a reduction becomes partial results, and the block that combines them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, Terms
from looptir.ir.analysis.block_info import BlockInfo
from looptir.ir.analysis.combiner import Combiner, assigned
from looptir.ir.analysis.reducers import Reducer, block_reducers
from looptir.ir.analysis.verdict import Refuted, Unknown
from looptir.ir.arith import simplify, simplify_condition
from looptir.ir.expr import TRUE, Buffer, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import TURNS, Axis, AxisKind, Block, For, LoopKind, Stmt, seq
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.dataflow import Dataflow, captured_variable
from looptir.schedule.analysis.locate import Path, Refusal
from looptir.schedule.analysis.nests import nested
from looptir.schedule.analysis.tiles import copied_axis, copied_loops
from looptir.schedule.primitives.scatter.partial_copies import partial_copies, scatters_by


def rfactor(func: PrimFunc, loop: Var, factor_axis: int) -> tuple[PrimFunc, int]:
    """Give each iteration of a reduce loop a partial result, then combine them in order."""
    if scatters_by(func, loop):
        return partial_copies(func, loop, factor_axis)
    path, loops, block = _reduction_nest(func, loop)
    site = Site.opened_at(func, path)
    info = Dataflow([path[-1]], site).info(block)
    reducers = _check_factorable(info, loops, loop, len(site.loops))
    factored = next(each for each in loops if each.var is loop)
    steps = [x for x in _reduce_loops(block, loops) if x.extent != 1 or x is factored]
    interleave = factored.extent != 1 and steps[0] is not factored
    ordered = [x for x in reducers if interleave and not x.combiner.commutes]
    is_counted = ordered and block.init and info.ascends(len(site.loops))
    if ordered and not (is_counted and all(x.combiner.choice is not None for x in ordered)):
        block, interleave = _in_runs(info, steps, factored), False
        info = Dataflow([nested(loops, block)], site).info(block)
        reducers = _check_factorable(info, loops, loop, len(site.loops))
    parts = [_parts(x, block, factored, factor_axis, interleave) for x in reducers]
    buffers = [buffer for each in parts for buffer in each.buffers]
    for buffer in buffers:
        locate.check_allocatable(func, buffer.shape, block)

    part, first = _partial_nest(info, loops, factored, parts, factor_axis)
    second = _combining_nest(info, loops, factored, parts, factor_axis)
    return locate.with_root(func, visit.replace_at(path, seq([first, second])), buffers), part.uid


@dataclass(frozen=True)
class _Parts:
    """The partial results of one reducer."""

    reducer: Reducer
    partials: list[Buffer]  # one for each place of its combiner
    by_position: Combiner | None = None  # for parts that interleave, if its terms have an order
    further: tuple[Load, ...] = ()  # then, the result's places that the block has no element for

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.partials, *(element.buffer for element in self.further)]

    def merge(self, part: Var, factor_axis: int) -> Stmt:
        reducer = self.reducer
        indices = _inserted(reducer.elements[0].indices, factor_axis, part)
        terms: list[Expr] = [Load(buffer, indices) for buffer in self.partials]
        for place in reducer.combiner.weights:  # A later step can then see that none is negative.
            terms[place] = make.call("abs", terms[place])
        if self.by_position is None:
            return assigned(reducer.elements, reducer.merged(reducer.elements, terms))
        state = (*reducer.elements, *self.further)
        return assigned(state, self.by_position(state, terms))

    def further_inits(self) -> Stmt:
        starts = self.reducer.combiner.identity[len(self.reducer.elements) :]
        return assigned(self.further, starts[: len(self.further)])


def _in_runs(info: BlockInfo, steps: Sequence[For], factored: For) -> Block:
    """The block with its terms dealt out anew, so that each part has a run of consecutive ones."""
    position: Expr = factored.var
    for loop in (loop for loop in steps if loop is not factored):
        position = make.add(make.mul(position, loop.extent), loop.var)
    digits = {}
    for loop in reversed(steps[1:]):
        digits[loop.var] = make.floormod(position, loop.extent)
        position = make.floordiv(position, loop.extent)
    digits[steps[0].var] = position
    block, ranges = info.block, info.site.loop_ranges
    axes = (
        replace(axis, value=simplify(visit.substitute_expr(axis.value, digits), ranges))
        for axis in block.axes
    )
    predicate = simplify_condition(visit.substitute_expr(block.predicate, digits), ranges)
    return replace(block, axes=tuple(axes), predicate=predicate)


def _parts(
    reducer: Reducer, block: Block, factored: For, factor_axis: int, interleave: bool
) -> _Parts:
    first = reducer.elements[0]
    rank = len(first.indices) + 1
    if not -rank <= factor_axis < rank:
        why = f"factor_axis {factor_axis} is not a dimension of the {rank} that the result has"
        raise Refusal(block, why, f"use one from {-rank} to {rank - 1}")
    by_position = None
    if interleave and not reducer.combiner.commutes and (counted := reducer.with_positions(block)):
        reducer, place = counted
        by_position = reducer.combiner.by_position(place)
    buffers = [element.buffer for element in reducer.elements]
    for place, start in list(enumerate(reducer.combiner.identity))[len(buffers) :]:
        like = first.buffer
        buffers.append(Buffer(f"{like.name}.{place}", like.shape, start.dtype, like.scope))
    partials = [
        Buffer(f"{x.name}.rf", _inserted(x.shape, factor_axis, factored.extent), x.dtype, x.scope)
        for x in buffers
    ]
    further = (Load(buffer, first.indices) for buffer in buffers[len(reducer.elements) :])
    return _Parts(reducer, partials, by_position, tuple(further) if by_position else ())


def _inserted(items: Sequence[Expr], position: int, item: Expr) -> tuple[Expr, ...]:
    position %= len(items) + 1
    return (*items[:position], item, *items[position:])


def _reduction_nest(func: PrimFunc, var: Var) -> tuple[Path, list[For], Block]:
    """The path to the outermost loop that holds only the block under `var`; those loops; it."""
    found = locate.open_loop(func, var)
    path = locate.own_nest(found.path)
    loops = nests.perfect_nest(path[-1])
    if not isinstance(stmt := loops[-1].body, Block):
        why = f"{var.name} holds more than loops around one block"
        raise Refusal(found.node, why, "call rfactor before moving other blocks into the nest")
    return path, loops, stmt


def _reduce_loops(block: Block, loops: Sequence[For]) -> list[For]:
    feeding = visit.variables(*(axis.value for axis in block.axes if axis.kind is AxisKind.REDUCE))
    return [loop for loop in loops if loop.var in feeding]


def _check_factorable(
    info: BlockInfo, loops: Sequence[For], var: Var, depth: int
) -> tuple[Reducer, ...]:
    block, name = info.block, f'"{info.block.name}"'
    at = next(loop for loop in loops if loop.var is var)
    spatial = visit.variables(*(a.value for a in block.axes if a.kind is not AxisKind.REDUCE))
    reducing = [loop.var for loop in _reduce_loops(block, loops)]
    if var in spatial or (var not in reducing and make.constant_of(at.extent) != 1):
        why = f"{var.name} is not a loop that feeds only reduce axes of {name}"
        raise Refusal(at, why, "choose a reduce loop")
    if mixed := [each for each in reducing if each in spatial]:
        why = f"{mixed[0].name} feeds both a spatial and a reduce axis"
        raise Refusal(at, why, "call rfactor before fusing them")
    if isinstance(reducers := block_reducers(block), Refuted | Unknown):
        raise Refusal(
            block, reducers, "write it as an associative function of its state and a term"
        )
    if block.allocs:
        raise Refusal(block, f"{name} has buffers of its own", "use local names in their place")
    reduced = {axis.var for axis in info.reduce_axes}
    indices = [index for reducer in reducers for index in reducer.elements[0].indices]
    if visit.variables(*indices) & reduced or any(a.var not in reduced for a in info.folded_axes):
        why = f"the reduce axes of {name} are not exactly those along which it updates one element"
        raise Refusal(block, why, "correct the kinds of its axes")
    own = [loop.extent for loop in loops]
    if visit.variables(*own) & {loop.var for loop in loops} or captured_variable(info, loops):
        why = "a loop's extent, or the block's body, uses a variable of the nest directly"
        raise Refusal(at, why, "use fixed extents and a T.where, and pass loops in through axes")
    if visit.loads(*own, block.predicate, *(axis.value for axis in block.axes)):
        why = f"which instances of {name} run depends on data"
        raise Refusal(block, Unknown(why), "move the condition into the value, with if_then_else")
    if not info.starts_from_zero(depth) or not _rises_from_zero(info, loops):
        why = f"the reduction of {name} may not start, once, where its loops do"
        instead = "call rfactor while the nest holds all of its reduce loops"
        raise Refusal(block, Unknown(why), instead)
    return reducers


def _rises_from_zero(info: BlockInfo, loops: Sequence[For]) -> bool:
    """Whether putting any reduce loop at zero keeps an instance running."""
    block = info.block
    ranges = info.site.inside(block).ranges
    return all(
        simplify_condition(visit.substitute_expr(condition, {loop.var: make.const(0)}), ranges)
        == TRUE
        for loop in _reduce_loops(block, loops)
        for condition in make.conjuncts(block.predicate)
        if loop.var in visit.variables(condition)
    )


def _partial_nest(
    info: BlockInfo,
    loops: Sequence[For],
    factored: For,
    parts: Sequence[_Parts],
    factor_axis: int,
) -> tuple[Block, Stmt]:
    """Copies of all loops, in which the factored one is spatial."""
    block, ranges = info.block, info.site.loop_ranges
    copies: dict[Var, Expr] = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in loops}
    # The axes that the loop feeds give way to an axis for each of their loops.
    pieces = {factored.var}
    divided: dict[Var, Expr] = {}
    while more := [
        a for a in block.axes if a.var not in divided and visit.variables(a.value) & pieces
    ]:
        divided |= {axis.var: axis.value for axis in more}
        pieces |= visit.variables(*divided.values()) & copies.keys()
    per_loop = {
        loop.var: Axis(
            Var(f"v{loop.var.name}", loop.var.dtype),
            AxisKind.SPATIAL if loop is factored else AxisKind.REDUCE,
            loop.extent,
            copies[loop.var],
        )
        for loop in loops
        if loop.var in pieces
    }
    whole = {a.var: copied_axis(a, copies, ranges) for a in block.axes if a.var not in divided}
    inner: dict[Var, Expr] = {var: axis.var for var, axis in per_loop.items()}
    values: dict[Var, Expr] = {var: axis.var for var, axis in whole.items()}
    values |= {var: visit.substitute_expr(value, inner) for var, value in divided.items()}

    share = per_loop.pop(factored.var)
    starts, steps = [], []
    for each in parts:
        indices = _inserted(each.reducer.elements[0].indices, factor_axis, share.var)
        state = [Load(buffer, indices) for buffer in each.partials]
        starts.append(visit.substitute(assigned(state, each.reducer.combiner.identity), values))
        steps.append(visit.substitute(each.reducer.step(state), values))
    part = Block(
        f"{block.name}_rf",
        (share, *whole.values(), *per_loop.values()),
        seq(steps),
        seq(starts),
        visit.substitute_expr(block.predicate, copies),
        read_order=tuple(
            b for b in visit.block_reads(block) if b in visit.buffers_read(seq(steps))
        ),
    )
    return part, nested(copied_loops(loops, copies), part)


def _combining_nest(
    info: BlockInfo,
    loops: Sequence[For],
    factored: For,
    parts: Sequence[_Parts],
    factor_axis: int,
) -> Stmt:
    """The old block and loops, with the factored loop as the only reduce loop."""
    block = info.block
    dropped = [loop for loop in _reduce_loops(block, loops) if loop is not factored]
    zeros: dict[Var, Expr] = {loop.var: make.const(0) for loop in dropped}
    step = Var(f"v{factored.var.name}", factored.var.dtype)
    steps = [each.merge(step, factor_axis) for each in parts]
    init = block.init and seq([block.init, *(each.further_inits() for each in parts)])
    # A partial result with no term is the identity, and is skipped where its number tells so.
    ranges = info.site.ranges
    bounds = Terms.of(block, info.site.inside(block)).bounds
    computed = []
    for condition in make.conjuncts(block.predicate):
        first = simplify_condition(visit.substitute_expr(condition, zeros), ranges)
        if factored.var in visit.variables(first) or info.site.resolve(condition) not in bounds:
            computed.append(first)
    # A loop further out may feed a reduce axis, if only its first iteration has terms.
    origin: dict[Var, Expr] = {loop.var: make.const(0) for loop in _reduce_loops(block, loops)}
    starts = (make.equal(visit.substitute_expr(x.value, origin), 0) for x in info.reduce_axes)
    guards = (simplify_condition(make.all_of(each), ranges) for each in (computed, starts))
    firsts: dict[Var, Expr] = {axis.var: make.const(0) for axis in info.reduce_axes}
    spatial = (axis for axis in block.axes if axis.kind is not AxisKind.REDUCE)
    combining = replace(
        block,
        axes=(Axis(step, AxisKind.REDUCE, factored.extent, factored.var), *spatial),
        body=seq(steps),
        init=init and visit.substitute(init, firsts),
        predicate=make.all_of(guards),
        read_order=(),
    )
    kept = [loop for loop in loops if loop.var not in zeros]
    return nested([_as_reduce_loop(loop) if loop is factored else loop for loop in kept], combining)


def _as_reduce_loop(loop: For) -> For:
    """Threads can combine their results. Vector lanes, CPU threads and thread blocks cannot."""
    if loop.kind is LoopKind.UNROLLED or (loop.thread or "").startswith("threadIdx."):
        return loop
    kept = tuple(pair for pair in loop.annotations if pair[0] != TURNS)
    return replace(loop, kind=LoopKind.SERIAL, thread=None, annotations=kept)
