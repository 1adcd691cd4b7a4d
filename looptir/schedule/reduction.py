"""Splitting a reduction: into its init and its updates, or into partial results and their sum."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.behaviour import Behaviour
from looptir.ir.analysis.reducers import REDUCERS, Update, block_updates
from looptir.ir.analysis.verdict import Unknown
from looptir.ir.arith import Ranges, normalize, simplify, simplify_condition
from looptir.ir.expr import TRUE, Buffer, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    DISTRIBUTE,
    TURNS,
    Axis,
    AxisKind,
    Block,
    For,
    Seq,
    Stmt,
    Store,
    seq,
)
from looptir.ir.visit import (
    block_reads,
    buffers_read,
    buffers_written,
    loads,
    replace_at,
    substitute,
    substitute_expr,
    variables,
)
from looptir.schedule.flow import Stretch, clashes, other_writer, require, stray_variable
from looptir.schedule.locate import Refusal, find_block, find_loop
from looptir.schedule.tiles import (
    Path,
    check_allocatable,
    check_unsealed,
    is_inside,
    scoped_site,
    with_root,
)


def decompose_reduction(func: PrimFunc, block: int, loop: Var) -> tuple[PrimFunc, int]:
    """Move the block's init to a block of its own, just before `loop`.

    Legal when each element's init runs once under the loop, before anything else there touches it.
    """
    found, target = find_block(func, block), find_loop(func, loop)
    node, name = found.node, f'"{found.node.name}"'
    check_unsealed(found.path)
    if node.init is None:
        raise Refusal(node, f"{name} has no init", "choose a reduction that is not decomposed yet")
    if not any(stmt is target.node for stmt in found.path):
        raise Refusal(target.node, f"{loop.name} is not around {name}", "choose one of its loops")
    path = found.path[len(target.path) - 1 :]
    for stmt in path[:-1]:
        if not isinstance(stmt, For | Seq):
            why = f"more than loops stand between {loop.name} and {name}"
            raise Refusal(stmt, why, "decompose the outer block, or choose a loop further in")
    stretch = Stretch([target.node], scoped_site(func, target.path))
    _check_init_can_leave(stretch, node, loop)

    keeps_old = any(
        b in func.params or other_writer(func.body, b, node) for b in buffers_written(node)
    )
    init, nest = _init_nest(stretch.behaviour(node), path, stretch.site, keeps_old)
    order = (
        *(b for b in buffers_written(node.init) if b in buffers_read(node.body)),
        *block_reads(node),
    )
    update = replace(node, name=f"{node.name}_update", init=None, read_order=order)
    return target.replaced_by(seq([nest, replace_at(path, update)])), init.uid


def _check_init_can_leave(stretch: Stretch, block: Block, loop: Var) -> None:
    behaviour, name = stretch.behaviour(block), f'"{block.name}"'
    assert block.init is not None
    if behaviour.reduction_depth < stretch.depth:
        outer = behaviour.site.loop_vars[behaviour.reduction_depth].name
        why = f"{outer} feeds a reduce axis and is outside {loop.name}, so the init would repeat"
        raise Refusal(block, why, f"decompose at {outer} or further out")
    if not behaviour.is_reduction:
        why = f"the reduce axes of {name} are not exactly those along which it updates one element"
        raise Refusal(block, why, "correct the kinds of its axes")
    if not behaviour.starts_from_zero(stretch.depth):
        why = f"under {loop.name}, an element's init may run again, or after an update"
        raise Refusal(block, Unknown(why), "choose a loop further in")
    if set(block.allocs) & {*buffers_read(block.init), *buffers_written(block.init)}:
        why = f"the init of {name} uses a buffer that lives inside the block"
        raise Refusal(block, why, "allocate that buffer outside it")
    moved = [
        a for a in stretch.accesses if a.stmt is block or (is_inside(a, block) and a.site.in_init)
    ]
    others = [a for a in stretch.accesses if not is_inside(a, block) or not a.site.in_init]
    for other, mine in clashes(others, moved):
        if not is_inside(other, block) or mine.buffer not in buffers_written(block.init):
            why = f"the init cannot pass what else runs under {loop.name}: {{}}"
            require(stretch.before(mine, other), block, why, "choose a loop further in")


def _init_nest(
    behaviour: Behaviour, path: Path, outside: Site, keeps_old: bool
) -> tuple[Block, Stmt]:
    """The init as a block, and copies of the loops of `path` that choose its elements.

    If a reduce loop is empty the init never runs. That shows only where `keeps_old` holds.
    """
    block, ranges = behaviour.block, behaviour.site.loop_ranges
    assert block.init is not None
    loops = [stmt for stmt in path if isinstance(stmt, For)]
    spatial = [axis for axis in block.axes if axis.kind is not AxisKind.REDUCE]
    steps = [axis.value for axis in behaviour.reduce_axes]
    idle = variables(*steps).intersection(loop.var for loop in loops)
    idle -= variables(*(axis.value for axis in spatial), *(loop.extent for loop in loops))
    zeros: dict[Var, Expr] = {var: make.const(0, var.dtype) for var in idle}
    if not all(_is_first_step(step, zeros, ranges) for step in steps):
        zeros = {}

    kept = [loop for loop in loops if loop.var not in zeros]
    values = zeros | {loop.var: Var(f"{loop.var.name}_init", loop.var.dtype) for loop in kept}
    copies = _copied_loops(kept, values)
    site = outside
    for copy in copies:
        site = site.inside(copy)
    conditions = [block.predicate, *(make.equal(step, 0) for step in steps)]
    running = [make.less(0, loop.extent) for loop in loops if loop.var in zeros]
    if keeps_old:
        conditions += running
    else:  # The elements are undefined without their init, so it may as well run.
        site = site.given(*running)
    predicate = substitute_expr(make.all_of(conditions), values)

    axes = [_rebound(axis, values, site.loop_ranges) for axis in spatial]
    values |= {old.var: new.var for old, new in zip(spatial, axes, strict=True)}
    values |= {axis.var: make.const(0, axis.var.dtype) for axis in behaviour.reduce_axes}
    init = Block(
        f"{block.name}_init",
        tuple(axes),
        substitute(block.init, values),
        predicate=simplify_condition(predicate, site.ranges),
    )
    return init, _nested(copies, init)


def _is_first_step(step: Expr, zeros: Mapping[Var, Expr], ranges: Ranges) -> bool:
    """Whether a reduce axis can be zero only where the loops `zeros` are."""
    value = normalize(step, ranges)
    rising = all(c > 0 and ranges.atom_interval(atom)[0] >= 0 for atom, c in value.terms.items())
    return rising and normalize(substitute_expr(step, zeros), ranges).const == 0 == value.const


def _copied_loops(loops: Sequence[For], values: Mapping[Var, Expr]) -> list[For]:
    """The loops under their new variables, with the annotations that map them to threads."""
    copies = []
    for loop in loops:
        var = values[loop.var]
        assert isinstance(var, Var)
        notes = tuple(note for note in loop.annotations if note[0] in (TURNS, DISTRIBUTE))
        extent = substitute_expr(loop.extent, values)
        copies.append(replace(loop, var=var, extent=extent, annotations=notes))
    return copies


def _rebound(axis: Axis, values: Mapping[Var, Expr], ranges: Ranges) -> Axis:
    """A copy of the axis for a block in copied loops."""
    value = substitute_expr(axis.value, values)
    if any(not isinstance(values.get(var, var), Var) for var in variables(axis.value)):
        value = simplify(value, ranges)
    extent = substitute_expr(axis.extent, values)
    return Axis(Var(axis.var.name, axis.var.dtype), axis.kind, extent, value)


def _nested(loops: Sequence[For], body: Stmt) -> Stmt:
    for loop in reversed(loops):
        body = replace(loop, body=body)
    return body


def rfactor(func: PrimFunc, loop: Var, factor_axis: int) -> tuple[PrimFunc, int]:
    """Give each iteration of a reduce loop a partial result of its own, then combine them in order.

    Legal when the loop's only block reduces with a commutative and associative operator.
    """
    path, loops, block = _reduction_nest(func, loop)
    site = scoped_site(func, path)
    behaviour = Stretch([path[-1]], site).behaviour(block)
    updates = _check_factorable(behaviour, loops, loop, len(site.loops))
    factored = next(each for each in loops if each.var is loop)
    partials = []
    for buffer in (update.store.buffer for update in updates):
        rank = len(buffer.shape) + 1
        if not -rank <= factor_axis < rank:
            why = f"factor_axis {factor_axis} is not a dimension of the {rank} that the result has"
            raise Refusal(block, why, f"use one from {-rank} to {rank - 1}")
        shape = _inserted(buffer.shape, factor_axis, factored.extent)
        check_allocatable(func, shape, block)
        partials.append(Buffer(f"{buffer.name}.rf", shape, buffer.dtype, buffer.scope))

    part, first = _partial_nest(behaviour, loops, factored, updates, partials, factor_axis)
    second = _combining_nest(behaviour, loops, factored, updates, partials, factor_axis)
    return with_root(func, replace_at(path, seq([first, second])), partials), part.uid


def _inserted(items: Sequence[Expr], position: int, item: Expr) -> tuple[Expr, ...]:
    position %= len(items) + 1
    return (*items[:position], item, *items[position:])


def _reduction_nest(func: PrimFunc, var: Var) -> tuple[Path, list[For], Block]:
    """The path to the outermost loop that holds only the block under `var`; those loops; it."""
    found = find_loop(func, var)
    check_unsealed(found.path)
    path = found.path
    while isinstance(path[-2], For):
        path = path[:-1]
    loops, stmt = [], path[-1]
    while isinstance(stmt, For):
        loops.append(stmt)
        stmt = stmt.body
    if not isinstance(stmt, Block):
        why = f"{var.name} holds more than loops around one block"
        raise Refusal(found.node, why, "call rfactor before moving other blocks into the nest")
    return path, loops, stmt


def _reduce_loops(block: Block, loops: Sequence[For]) -> list[For]:
    feeding = variables(*(axis.value for axis in block.axes if axis.kind is AxisKind.REDUCE))
    return [loop for loop in loops if loop.var in feeding]


def _check_factorable(
    behaviour: Behaviour, loops: Sequence[For], var: Var, depth: int
) -> tuple[Update, ...]:
    block, name = behaviour.block, f'"{behaviour.block.name}"'
    at = next(loop for loop in loops if loop.var is var)
    spatial = variables(*(a.value for a in block.axes if a.kind is not AxisKind.REDUCE))
    reducing = [loop.var for loop in _reduce_loops(block, loops)]
    if var in spatial or (var not in reducing and make.constant_of(at.extent) != 1):
        why = f"{var.name} is not a loop that feeds only reduce axes of {name}"
        raise Refusal(at, why, "choose a reduce loop")
    if mixed := [each for each in reducing if each in spatial]:
        why = f"{mixed[0].name} feeds both a spatial and a reduce axis"
        raise Refusal(at, why, "call rfactor before fusing them")
    updates = block_updates(block)
    if updates is None or block.allocs or not behaviour.commutes:
        why = f"{name} is not of the form X[...] = X[...] op value"
        raise Refusal(block, why, f"write it so, with op one of {', '.join(REDUCERS)}")
    reduced = {axis.var for axis in behaviour.reduce_axes}
    indices = [index for update in updates for index in update.store.indices]
    if variables(*indices) & reduced or any(a.var not in reduced for a in behaviour.folded_axes):
        why = f"the reduce axes of {name} are not exactly those along which it updates one element"
        raise Refusal(block, why, "correct the kinds of its axes")
    own = [loop.extent for loop in loops]
    if variables(*own) & {loop.var for loop in loops} or stray_variable(behaviour, loops):
        why = "a loop's extent, or the block's body, uses a variable of the nest directly"
        raise Refusal(at, why, "use fixed extents and a T.where, and pass loops in through axes")
    if loads(*own, block.predicate, *(axis.value for axis in block.axes)):
        why = f"which instances of {name} run depends on data"
        raise Refusal(block, Unknown(why), "move the condition into the value, with if_then_else")
    if not behaviour.starts_from_zero(depth) or not _rises_from_zero(behaviour, loops):
        why = f"the reduction of {name} may not start, once, where its loops do"
        raise Refusal(
            block, Unknown(why), "call rfactor while the nest holds all of its reduce loops"
        )
    return updates


def _rises_from_zero(behaviour: Behaviour, loops: Sequence[For]) -> bool:
    """Whether putting any reduce loop at zero keeps an instance running."""
    block = behaviour.block
    ranges = behaviour.site.inside(block).ranges
    return all(
        simplify_condition(substitute_expr(condition, {loop.var: make.const(0)}), ranges) == TRUE
        for loop in _reduce_loops(block, loops)
        for condition in make.conjuncts(block.predicate)
        if loop.var in variables(condition)
    )


def _partial_nest(
    behaviour: Behaviour,
    loops: Sequence[For],
    factored: For,
    updates: Sequence[Update],
    partials: Sequence[Buffer],
    factor_axis: int,
) -> tuple[Block, Stmt]:
    """Copies of all loops, in which the factored one is spatial."""
    block, ranges = behaviour.block, behaviour.site.loop_ranges
    copies: dict[Var, Expr] = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in loops}
    # The axes that the loop feeds give way to an axis for each of their loops.
    pieces = {factored.var}
    divided: dict[Var, Expr] = {}
    while more := [a for a in block.axes if a.var not in divided and variables(a.value) & pieces]:
        divided |= {axis.var: axis.value for axis in more}
        pieces |= variables(*divided.values()) & copies.keys()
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
    whole = {a.var: _rebound(a, copies, ranges) for a in block.axes if a.var not in divided}
    inner: dict[Var, Expr] = {var: axis.var for var, axis in per_loop.items()}
    values: dict[Var, Expr] = {var: axis.var for var, axis in whole.items()}
    values |= {var: substitute_expr(value, inner) for var, value in divided.items()}

    share = per_loop.pop(factored.var)
    starts, steps = [], []
    for update, partial in zip(updates, partials, strict=True):
        element = [substitute_expr(index, values) for index in update.store.indices]
        indices = _inserted(element, factor_axis, share.var)
        operand = substitute_expr(update.operand, values)
        starts.append(Store(partial, indices, update.identity))
        steps.append(Store(partial, indices, _combined(update, Load(partial, indices), operand)))
    part = Block(
        f"{block.name}_rf",
        (share, *whole.values(), *per_loop.values()),
        seq(steps),
        seq(starts),
        substitute_expr(block.predicate, copies),
        read_order=tuple(b for b in block_reads(block) if b in buffers_read(seq(steps))),
    )
    return part, _nested(_copied_loops(loops, copies), part)


def _combined(update: Update, element: Expr, operand: Expr) -> Expr:
    return make.cast(element.dtype, make.binary(update.op, element, operand))


def _combining_nest(
    behaviour: Behaviour,
    loops: Sequence[For],
    factored: For,
    updates: Sequence[Update],
    partials: Sequence[Buffer],
    factor_axis: int,
) -> Stmt:
    """The old block and loops, with the factored loop as the only reduce loop."""
    block = behaviour.block
    dropped = [loop for loop in _reduce_loops(block, loops) if loop is not factored]
    zeros: dict[Var, Expr] = {loop.var: make.const(0) for loop in dropped}
    step = Var(f"v{factored.var.name}", factored.var.dtype)
    steps = []
    for update, partial in zip(updates, partials, strict=True):
        buffer, indices = update.store.buffer, update.store.indices
        operand = Load(partial, _inserted(indices, factor_axis, step))
        steps.append(Store(buffer, indices, _combined(update, Load(buffer, indices), operand)))
    # A partial result that no instance computes is not even initialised.
    computed = [substitute_expr(block.predicate, zeros), *(make.less(0, d.extent) for d in dropped)]
    firsts: dict[Var, Expr] = {axis.var: make.const(0) for axis in behaviour.reduce_axes}
    spatial = (axis for axis in block.axes if axis.kind is not AxisKind.REDUCE)
    combining = replace(
        block,
        axes=(Axis(step, AxisKind.REDUCE, factored.extent, factored.var), *spatial),
        body=seq(steps),
        init=block.init and substitute(block.init, firsts),
        predicate=simplify_condition(make.all_of(computed), behaviour.site.ranges),
        read_order=(),
    )
    return _nested([loop for loop in loops if loop.var not in zeros], combining)
