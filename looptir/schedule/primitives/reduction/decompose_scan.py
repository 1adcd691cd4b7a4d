"""`decompose_scan`: a scan becomes its parts' totals, a scan of those, and independent scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Terms
from looptir.ir.analysis.combiner import assigned
from looptir.ir.analysis.reducers import starts_of
from looptir.ir.analysis.scans import Scan, read_scan
from looptir.ir.expr import Buffer, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, AxisKind, Block, For, Stmt, seq
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.locate import Refusal


def decompose_scan(func: PrimFunc, var: Var) -> tuple[PrimFunc, list[int]]:
    """Each iteration of the scan's outermost loop is a part. Returns the two new blocks."""
    found = locate.open_loop(func, var)
    path = locate.own_nest(found.path)
    loops = nests.perfect_nest(path[-1])
    if not isinstance(block := loops[-1].body, Block):
        why = f"{var.name} holds more than loops around one block"
        raise Refusal(found.node, why, "take this step before moving other blocks into the nest")
    scan = read_scan(func, block, locate.find_block(func, block.uid).site)
    if not isinstance(scan, Scan):
        raise Refusal(block, scan, "call infer_scan, on an associative recurrence")
    inner = _checked_inner_loops(scan, loops, found.node)
    outer = [loop for loop in loops if loop.var not in inner]
    shape, point = tuple(x.extent for x in outer), tuple(x.var for x in outer)
    locate.check_allocatable(func, shape, block)
    row = [loop for loop in outer if loop.var is not var]
    buffers: list[Buffer] = []

    def new(element: Load, role: str, like: Expr, over: Sequence[For] = outer) -> Load:
        sizes = tuple(loop.extent for loop in over)
        buffers.append(Buffer(f"{element.buffer.name}_{role}", sizes, like.dtype))
        return Load(buffers[-1], tuple(loop.var for loop in over))

    axes = {axis.var: axis.value for axis in block.axes}
    starts = [visit.substitute_expr(starts_of(block)[x.buffer], axes) for x in scan.elements]
    zeros: dict[Var, Expr] = dict.fromkeys([var, *inner], make.const(0))
    carried = {x: new(x, "carried", x, row) for x in scan.elements}
    before = {x: new(x, "before", x) for x in scan.elements}
    clears, steps, merges = [], [], []
    for reducer in scan.reducers:
        totals = [new(reducer.elements[0], "part", x) for x in reducer.combiner.identity]
        clears.append(assigned(totals, reducer.combiner.identity))
        steps.append(visit.substitute(reducer.step(totals), axes))
        weights = reducer.combiner.weights  # A later step can then see that none is negative.
        terms = [make.call("abs", x) if n in weights else x for n, x in enumerate(totals)]
        state = [carried[x] for x in reducer.elements]
        merges.append(assigned(state, reducer.merged(state, terms)))
    totalling = Block(f"{block.name}_parts", (), seq(steps), seq(clears), block.predicate)

    guards = (x for x in make.conjuncts(block.predicate) if visit.variables(x).isdisjoint(inner))
    carrying = Block(
        f"{block.name}_carries",
        (),
        seq([assigned(list(before.values()), list(carried.values())), *merges]),
        visit.substitute(assigned(list(carried.values()), starts), zeros),
        make.all_of(guards),
    )

    body, own = visit.substitute(block.body, axes), [new(x, "running", x) for x in scan.elements]
    for old, held in zip(scan.elements, own, strict=True):
        body = visit.redirect(body, old.buffer, held.buffer, lambda _: point)
    resumed = replace(block, body=body, init=assigned(own, list(before.values())), write_order=())
    new_nests = [
        _with_axes(totalling, loops, inner),
        _with_axes(carrying, outer, [var]),
        _with_axes(resumed, loops, inner, keeps_loops=True),
    ]
    result = locate.with_root(func, visit.replace_at(path, seq(new_nests)), buffers)
    unused = {element.buffer for element in scan.elements}
    allocs = tuple(buffer for buffer in result.body.allocs if buffer not in unused)
    return replace(result, body=replace(result.body, allocs=allocs)), [totalling.uid, carrying.uid]


def _checked_inner_loops(scan: Scan, loops: Sequence[For], chosen: For) -> list[Var]:
    """The scan's loops inside the chosen one."""
    block, name = scan.block, chosen.var.name
    steps = [loop.var for loop in scan.loops if loop.extent != 1 or loop.var is chosen.var]
    if steps[:1] != [chosen.var]:
        why = f'{name} is not the outermost loop of the scan in "{block.name}"'
        raise Refusal(chosen, why, f"choose {scan.loops[0].var.name}, whose parts follow in order")
    inner = [loop.var for loop in scan.loops if loop.var is not chosen.var]
    if not {loop.var for loop in loops}.issuperset(inner):
        raise Refusal(block, "a loop of the scan holds other blocks too", "take this step earlier")
    for loop in loops:
        nests.require_plain(loop)
    nests.require_rectangular(loops)
    others = {loop.var for loop in loops}.difference([chosen.var, *inner])
    bounds = Terms.of(block, scan.inside).bounds
    for condition in make.conjuncts(block.predicate):
        used = visit.variables(condition)
        is_bound = scan.inside.resolve(condition) in bounds and used.isdisjoint(others)
        if not used.isdisjoint(inner) and not is_bound:
            why = f"`{condition}` may leave a part without a total"
            raise Refusal(block, why, "move that condition into the block's body, as an `if`")
    return inner


def _with_axes(
    block: Block, loops: Sequence[For], reduced: Sequence[Var], keeps_loops: bool = False
) -> Stmt:
    """A nest for a block that speaks of `loops` directly, with an axis for each of them."""
    counters = {x.var: x.var if keeps_loops else Var(x.var.name, x.var.dtype) for x in loops}
    axes = tuple(
        Axis(
            Var(f"v{loop.var.name}", loop.var.dtype),
            AxisKind.REDUCE if loop.var in reduced else AxisKind.SPATIAL,
            loop.extent,
            counters[loop.var],
        )
        for loop in loops
    )
    inside = {loop.var: axis.var for loop, axis in zip(loops, axes, strict=True)}
    new = replace(block, axes=axes, predicate=visit.substitute_expr(block.predicate, counters))
    if not reduced:  # With no reduce axis, the init runs before every instance.
        new = replace(new, init=None, body=seq(visit.children(new)))
    nest = visit.map_children(new, lambda child: visit.substitute(child, inside))
    return nests.nested([replace(loop, var=counters[loop.var]) for loop in loops], nest)
