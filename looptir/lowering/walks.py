"""Walks that the passes share."""

from __future__ import annotations

from collections.abc import Callable, Collection

from looptir.intrin.staging import effects_in
from looptir.ir import make
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.reducers import as_update, is_float_sum
from looptir.ir.arith import Ranges, assume, negated, normalize
from looptir.ir.expr import TRUE, BinaryOp, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import NOTHING, Distributed, For, If, Stmt, Store, TileOp
from looptir.ir.visit import buffers_written, loads, map_children, mentions_in, variables, walk


def replace_outermost(stmt: Stmt, site: Site, change: Callable[[Stmt, Site], Stmt | None]) -> Stmt:
    """Top down. Where `change` returns None, go on into the statement."""
    new = change(stmt, site)
    if new is not None:
        return new
    return map_children(
        stmt, lambda child: replace_outermost(child, site.inside(stmt, child), change)
    )


def ranges_inside(parent: Stmt, child: Stmt, ranges: Ranges) -> Ranges:
    """Lighter than `Site`, and it leaves bindings as variables."""
    match parent:
        case For(var, extent):
            return ranges.with_loops({var: normalize(extent, ranges)})
        case If(condition, then):
            return assume(ranges, [condition if child is then else negated(condition)])
    return ranges


def buffers_in(stmt: Stmt) -> list[Buffer]:
    """Every buffer that is mentioned, in a fixed order."""
    return list(dict.fromkeys([*(x.buffer for x in mentions_in(stmt)), *buffers_written(stmt)]))


def is_in_memory(buffer: Buffer) -> bool:
    """As opposed to a thread's own registers."""
    return buffer.is_shared or buffer.scope == "global"


def when(condition: Expr, then: Stmt, otherwise: Stmt | None = None) -> Stmt:
    if isinstance(condition, Const):
        return then if condition == TRUE else otherwise or NOTHING
    if otherwise is None and isinstance(then, If) and then.otherwise is None:
        return If(make.binary("and", condition, then.condition), then.then)
    return If(condition, then, otherwise)


def reducer_of(store: Store) -> BinaryOp | None:
    if is_float_sum(store):
        return "+"
    return update.op if (update := as_update(store)) else None


def for_each(buffer: Buffer, body: Callable[[Load], Stmt]) -> Distributed:
    """A nest over all of a fragment. `body` is given its element."""
    axes = tuple(Var(f"ax{n}") for n in range(len(buffer.shape)))
    pairs = list(zip(axes, buffer.shape, strict=True))
    nest = body(Load(buffer, tuple(Const(0) if size == 1 else var for var, size in pairs)))
    loops = [(var, size) for var, size in pairs if size != 1]
    for var, size in reversed(loops):
        nest = For(var, size, nest)
    return Distributed(buffer.name, (), nest, depth=len(loops))


def tile_alignments(stmt: Stmt) -> dict[Buffer, int]:
    """In bytes, for the shared buffers of which an intrinsic asks any."""
    sizes: dict[Buffer, int] = {}
    for op in (node for node in walk(stmt) if isinstance(node, TileOp)):
        size = max(effects.alignment for effects in effects_in(op))
        for buffer in (b for b in buffers_in(op) if b.is_shared and size > 1):
            sizes[buffer] = max(sizes.get(buffer, 1), size)
    return sizes


def divergence(site: Site, among: Collection[Var]) -> Expr | None:
    """A condition or an extent around `site` on which threads along these axes may disagree."""
    known = site.loop_ranges
    for expr in (*site.conditions, *(site.resolve(loop.extent) for loop in site.loops)):
        mentioned = variables(expr)
        bindings = any(var.dtype.is_float and var not in known.sizes for var in mentioned)
        private = not all(is_in_memory(load.buffer) for load in loads(expr))
        if bindings or private or not mentioned.isdisjoint(among):
            return expr
    return None
