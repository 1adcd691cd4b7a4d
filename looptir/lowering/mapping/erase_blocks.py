"""Erasing blocks and bound loops, so that what is left is one thread's program.

This is where annotations become the typed nodes of the kernel IR.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

from looptir.intrin.custom.intrinsic import custom_intrinsic
from looptir.ir import make
from looptir.ir.analysis.access import init_condition
from looptir.ir.analysis.gemm import multiply_add
from looptir.ir.annotations import misuse
from looptir.ir.expr import Binary, Const, Expr, Var
from looptir.ir.stmt import (
    DISTRIBUTE,
    FAST_MATH,
    PING_PONG,
    PIPELINE,
    SPECIALIZE,
    STAGES,
    TENSORIZE,
    AllReduce,
    AxisKind,
    Block,
    Distributed,
    For,
    If,
    Let,
    LoopKind,
    Pipeline,
    PipelinePart,
    Stmt,
    Store,
    TileOp,
    UnrolledInSource,
    annotation,
    seq,
)
from looptir.ir.visit import (
    buffers_written,
    loads,
    map_children,
    own_exprs,
    substitute_expr,
    walk,
    with_own_exprs,
)
from looptir.lowering.coarse_math import coarsened
from looptir.lowering.fast_math import approximated
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.mapping.annotations import ASYNC_STAGES
from looptir.lowering.mapping.hardware_axes import LANE_AXIS
from looptir.lowering.mapping.sharing import Sharing
from looptir.lowering.walks import buffers_in, reducer_of, when


@dataclass(frozen=True)
class _Scope:
    values: Mapping[Var, Expr]
    in_sum: bool = False  # inside a block with a reduce axis
    in_tile: bool = False
    fast_math: int = 0
    placed: bool = False  # which lane does what is settled already

    def cheapened(self, value: Expr) -> Expr:
        if not self.fast_math or self.in_tile:
            return value
        return approximated(coarsened(value) if self.fast_math > 1 else value)

    def binding(self, var: Var, value: Expr) -> _Scope:
        return replace(self, values={**self.values, var: value})


def erase_blocks(sharing: Sharing, renamed: Mapping[Var, Var]) -> Stmt:
    """`renamed` gives the hardware's variable for each bound loop."""
    func = sharing.func
    fast = dict(func.attrs + func.body.annotations).get(FAST_MATH, 0)
    if problem := misuse(func.body, FAST_MATH, fast):
        raise build_error(func, None, *problem)
    scope = _Scope({}, fast_math=cast(int, fast) * sharing.on_gpu, placed=not sharing.on_gpu)
    return _Eraser(sharing, renamed).erase(sharing.body, scope)


@dataclass(frozen=True)
class _Eraser:
    sharing: Sharing
    renamed: Mapping[Var, Var]

    def erase(self, stmt: Stmt, scope: _Scope) -> Stmt:
        if isinstance(stmt, For | Block) and (fast := annotation(stmt, FAST_MATH)) is not None:
            scope = replace(scope, fast_math=cast(int, fast) * self.sharing.on_gpu)
        match stmt:
            case For():
                return self._loop(stmt, scope)
            case Block():
                return self._block(stmt, scope)
            case Let(var, value, body):
                return self._bound([(var, value)], body, scope)
        stmt = with_own_exprs(stmt, [substitute_expr(e, scope.values) for e in own_exprs(stmt)])
        if isinstance(stmt, Store) and scope.fast_math:
            stmt = replace(stmt, value=scope.cheapened(stmt.value))
        if isinstance(stmt, Store) and scope.in_sum and not scope.in_tile:
            return _with_fused_multiply(stmt)
        return map_children(stmt, lambda child: self.erase(child, scope))

    def _bound(self, bindings: list[tuple[Var, Expr]], body: Stmt, scope: _Scope) -> Stmt:
        """Index arithmetic is substituted. What reads memory is evaluated once, where it stands."""
        if not bindings:
            return self.erase(body, scope)
        (var, value), *rest = bindings
        value = substitute_expr(value, scope.values)
        if var.dtype.is_float or loads(value):
            return Let(var, scope.cheapened(value), self._bound(rest, body, scope))
        return self._bound(rest, body, scope.binding(var, value))

    def _block(self, block: Block, scope: _Scope) -> Stmt:
        has_code = self.sharing.on_gpu or custom_intrinsic(block)
        intrinsic = annotation(block, TENSORIZE) if has_code else None
        sums = any(axis.kind is AxisKind.REDUCE for axis in block.axes)
        inner = replace(scope, in_sum=scope.in_sum or sums)
        if intrinsic:
            inner = replace(inner, in_tile=True, placed=True)
        init = [when(init_condition(block), block.init)] if block.init else []
        bindings = [(axis.var, axis.value) for axis in block.axes]
        body = self._bound(bindings, seq([*init, block.body]), inner)
        if isinstance(block, AllReduce):
            return replace(block, body=body)
        if intrinsic:
            # A hint may be on the block that `tensorize` wrapped.
            hints = tuple(
                pair for b in walk(block) if isinstance(b, Block) for pair in b.annotations
            )
            body = TileOp(
                block.name, (), body, uid=block.uid, intrinsic=str(intrinsic), hints=hints
            )
        return when(substitute_expr(block.predicate, scope.values), body)

    def _loop(self, loop: For, scope: _Scope) -> Stmt:
        if loop.var in self.renamed:
            inner = scope.binding(loop.var, self.renamed[loop.var])
            placed = scope.placed or loop.thread == LANE_AXIS
            return self.erase(loop.body, replace(inner, placed=placed))
        if self.sharing.on_gpu and not scope.in_tile and self._is_spread(loop, scope):
            return self._distributed(loop, scope)
        return self._plain_loop(loop, scope)

    def _plain_loop(self, loop: For, scope: _Scope) -> Stmt:
        extent = substitute_expr(loop.extent, scope.values)
        staged = self.sharing.on_gpu and _is_staged(loop)
        if extent == 1 and not staged:
            return self.erase(loop.body, scope.binding(loop.var, Const(0)))
        body = self.erase(loop.body, scope)
        if staged and not isinstance(loop, PipelinePart):
            return Pipeline(
                *(loop.var, extent, body, loop.kind),
                depth=cast(int | None, annotation(loop, PIPELINE)),
                async_stages=cast(tuple[int, ...], annotation(loop, ASYNC_STAGES) or ()),
                specialized=bool(annotation(loop, SPECIALIZE)),
                ping_pong=bool(annotation(loop, PING_PONG)),
                expanded=isinstance(loop, UnrolledInSource),
            )
        if loop.var in self.sharing.in_order:
            return For(loop.var, extent, body, LoopKind.UNROLLED)
        if loop.thread and not self.sharing.on_gpu:
            return For(loop.var, extent, body)
        return replace(loop, extent=extent, body=body, annotations=())

    def _is_spread(self, loop: For, scope: _Scope) -> bool:
        """Besides what asks to be, a plain nest on a fragment is: only the holder can reach it."""
        if annotation(loop, DISTRIBUTE):
            if any(isinstance(node, For) and node.thread for node in walk(loop)):
                why = f"{loop.var.name} is distributed, but a loop of its nest is bound already"
                raise build_error(self.sharing.func, loop, why, "bind the nest or distribute it")
            if reason := self.sharing.obstacle(loop):
                why = f"the iterations of {loop.var.name} run side by side, but {reason.why}"
                raise build_error(self.sharing.func, loop, why, "distribute a spatial loop")
            return True
        if scope.placed or not any(buffer.is_fragment for buffer in buffers_in(loop)):
            return False
        nodes = list(walk(loop))
        nests = (n for n in nodes if isinstance(n, For | Block))
        scheduled = any(
            annotation(n, TENSORIZE) or annotation(n, DISTRIBUTE) or _is_staged(n) for n in nests
        )
        bound = any(isinstance(node, For) and node.thread for node in nodes)
        if scheduled or bound or not _is_perfect(loop):
            return False
        return not self.sharing.obstacle(loop) or self._reduces_fragment(loop)

    def _reduces_fragment(self, loop: For) -> bool:
        """Whether the loop takes one result's terms from along a fragment."""
        stores = [node for node in walk(loop) if isinstance(node, Store)]
        if not stores or len(buffers_written(loop)) > 1 or not reducer_of(stores[-1]):
            return False
        uses = [a for b in buffers_in(loop) for a in self.sharing.uses[b]]
        uses = [access for access in uses if loop.var in access.site.loop_vars]
        own = [access for access in uses if access.buffer is stores[-1].buffer]
        if not all(isinstance(access.stmt, Store) for access in own):
            return False  # A condition or a binding sees the result so far.
        moving = {a: {var for index in a.indices for var in index.variables} for a in uses}
        chosen = moving[own[-1]].intersection(x.var for x in walk(loop) if isinstance(x, For))
        terms = (used for access, used in moving.items() if access.buffer.is_fragment)
        return loop.var not in chosen and any(used >= {loop.var, *chosen} for used in terms)

    def _distributed(self, loop: For, scope: _Scope) -> Block:
        """As deep as the iterations of its loops are apart."""
        count = 0
        inner: Stmt = loop
        while isinstance(inner, For | Block | If):
            if isinstance(inner, For):
                is_tied = inner is not loop and self.sharing.obstacle(inner)
                if is_tied and not self._reduces_fragment(inner):
                    break
                count += inner.extent != 1
            elif inner.init if isinstance(inner, Block) else inner.otherwise:
                break
            inner = inner.then if isinstance(inner, If) else inner.body
        named = next(
            (n for n in walk(loop) if isinstance(n, Block)), Block(loop.var.name, (), loop)
        )
        body = self._plain_loop(loop, replace(scope, placed=True))
        fast = bool(scope.fast_math or annotation(named, FAST_MATH))
        return Distributed(named.name, (), body, uid=named.uid, depth=count, fast_math=fast)


def _is_perfect(nest: For) -> bool:
    """Whether it stores anything, and every store is in all of its loops."""
    counts = {
        sum(isinstance(node, Store) for node in walk(loop))
        for loop in walk(nest)
        if isinstance(loop, For)
    }
    return len(counts) == 1 and 0 not in counts


def _with_fused_multiply(store: Store) -> Store:
    """A product that goes straight into a sum's accumulator is not rounded on its own."""
    is_sum = isinstance(store.value, Binary) and store.value.op == "+"
    found = multiply_add(store) if is_sum else None
    if found and found.old.dtype.is_float and found.old.dtype.bits >= 32:
        return replace(store, value=make.call("fma", found.a, found.b, found.old))
    return store


def _is_staged(node: For | Block) -> bool:
    return isinstance(node, PipelinePart) or any(
        annotation(node, key) for key in (PIPELINE, STAGES)
    )
