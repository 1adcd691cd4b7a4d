"""Giving the loop that carries a recurrence a perfect nest, apart from what stood around it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from looptir.ir import visit
from looptir.ir.analysis.gemm import inline_lets
from looptir.ir.analysis.independence import Sharing, classify_loop, obstacle
from looptir.ir.expr import TRUE, Buffer, Const, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import AxisKind, Block, For, If, Stmt, Store, is_marked, seq, statements
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.locate import Located, Refusal
from looptir.schedule.analysis.nest_index import accesses_to


@dataclass(frozen=True)
class Isolated:
    """A function's nests, as those before, `loops`, and those after. `loops` hold no block."""

    func: PrimFunc  # for its parameters and buffers
    block: Block  # that was named
    before: tuple[Stmt, ...]
    loops: list[For]
    step: Var  # the outermost of them whose iterations depend on each other
    after: tuple[Stmt, ...]


def isolated(func: PrimFunc, found: Located[Block]) -> Isolated:
    """For the first such loop in the outermost nest around a block."""
    block, tops = found.node, list(statements(func.body.body))
    position = next(n for n, x in enumerate(tops) if any(x is each for each in found.path))
    allocs = [b for x in visit.walk(tops[position]) if isinstance(x, Block) for b in x.allocs]

    def with_nest(nest: Stmt, buffers: Sequence[Buffer]) -> PrimFunc:
        body = seq([*tops[:position], nest, *tops[position + 1 :]])
        return replace(func, body=replace(func.body, body=body, allocs=tuple(buffers)))

    nest, allocs = inline_lets(_without_blocks(tops[position])), [*func.body.allocs, *allocs]
    plain = with_nest(nest, allocs)
    uses = accesses_to(plain, visit.buffers_written(nest))
    path = next((x for x in _loop_paths(nest) if obstacle(plain, x[-1], uses)), None)
    if path is None:
        why = f'no loop in the nest of "{block.name}" needs the result of an earlier iteration'
        raise Refusal(block, why, "bind its loops as they are")
    *outer, step = path
    loops = [*outer, *nests.perfect_nest(step)]
    if any(isinstance(node, For) for node in visit.walk(loops[-1].body)):
        why = f"the steps of {step.var.name} hold a loop beside other statements"
        raise Refusal(block, why, "give the recurrence loops of its own")
    locate.check_allocatable(func, [loop.extent for loop in loops], block)

    # Each outer iteration gets its own copy of the scratch that it would share with the others.
    owners: dict[Buffer, list[For]] = {}
    for loop in outer:
        for buffer, sharing in classify_loop(plain, loop, uses).items():
            if sharing is Sharing.PRIVATE and _needs_copies(nest, buffer, loop.var):
                owners.setdefault(buffer, []).append(loop)
    for old, around in owners.items():
        kept = [axis for axis, size in enumerate(old.shape) if size != 1]
        new = Buffer(
            old.name, (*(x.extent for x in around), *(old.shape[n] for n in kept)), old.dtype
        )
        lead = tuple(loop.var for loop in around)
        nest = visit.redirect(nest, old, new, lambda x: (*lead, *(x[n] for n in kept)))  # noqa: B023
        allocs.append(new)

    before, after, headers = list[Stmt](), list[Stmt](), list[For]()
    members = statements(nest)
    for loop in path:
        place = next(n for n, x in enumerate(members) if isinstance(x, For) and x.var is loop.var)
        before += (_in_copies(headers, member) for member in members[:place])
        after[:0] = (_in_copies(headers, member) for member in members[place + 1 :])
        inner = members[place]
        assert isinstance(inner, For)
        headers.append(inner)
        members = statements(inner.body)
    return Isolated(
        with_nest(nest, allocs),
        block,
        (*tops[:position], *before),
        [*headers[:-1], *nests.perfect_nest(headers[-1])],
        step.var,
        (*after, *tops[position + 1 :]),
    )


def _needs_copies(nest: Stmt, buffer: Buffer, loop: Var) -> bool:
    """False if the loop is already one whole index of every access."""
    stores = (x for x in visit.walk(nest) if isinstance(x, Store))
    indices = (x.indices for x in (*stores, *visit.mentions_in(nest)) if x.buffer is buffer)
    return not any(set(column) == {loop} for column in zip(*indices, strict=True))


def _loop_paths(stmt: Stmt) -> Iterator[list[For]]:
    """Each loop that has only loops around it, after those."""
    for loop in (x for x in statements(stmt) if isinstance(x, For)):
        yield [loop]
        yield from ([loop, *below] for below in _loop_paths(loop.body))


def _in_copies(loops: Sequence[For], body: Stmt) -> Stmt:
    fresh = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in loops}
    return nests.nested(
        [replace(x, var=fresh[x.var]) for x in loops], visit.substitute(body, fresh)
    )


def _without_blocks(stmt: Stmt) -> Stmt:
    if (isinstance(stmt, For) and is_marked(stmt)) or (
        isinstance(stmt, Block) and stmt.annotations
    ):
        raise Refusal(stmt, "it is scheduled already", "take this step first")
    loops = nests.perfect_nest(stmt)
    block = loops[-1].body if loops else stmt
    if not isinstance(block, Block) or any(map(is_marked, loops)):
        return visit.map_children(stmt, _without_blocks)
    if block.annotations or visit.loads(*(axis.value for axis in block.axes)):
        raise Refusal(block, "it is annotated, or an axis is read from memory", "write plain loops")
    values: dict[Var, Expr] = {axis.var: axis.value for axis in block.axes}
    body = visit.substitute(_without_blocks(block.body), values)
    if block.init is None:
        return nests.nested(loops, body if block.predicate == TRUE else If(block.predicate, body))
    steps = [axis.value for axis in block.axes if axis.kind is AxisKind.REDUCE]
    outer, inner = loops[: len(loops) - len(steps)], loops[len(loops) - len(steps) :]
    zeros: dict[Var, Expr] = {loop.var: Const(0) for loop in inner}
    others = visit.variables(*(x.value for x in block.axes if x.kind is not AxisKind.REDUCE))
    if set(steps) != set(zeros) or others & set(zeros) or block.predicate != TRUE or not steps:
        why = "it has an init, and its reduce axes are not just its innermost loops"
        raise Refusal(block, why, "reorder first, and take this step before any split")
    init = visit.substitute(visit.substitute(_without_blocks(block.init), values), zeros)
    return nests.nested(outer, seq([init, nests.nested(inner, body)]))
