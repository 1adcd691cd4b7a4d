"""From indices to offsets: every buffer becomes a flat array in memory or in registers."""

from __future__ import annotations

from dataclasses import replace

from looptir.intrin.ptx.memory import KEEP_IN_MEMORY
from looptir.ir import make
from looptir.ir.addressing import MemoryMap, RegisterMap
from looptir.ir.arith import Ranges, Sum, normalize, substitute_sum, to_expr
from looptir.ir.arith.widths import exact
from looptir.ir.dtype import INT64
from looptir.ir.expr import Address, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import NOTHING, Declare, For, Invoke, LoopKind, Stmt, Store, seq
from looptir.ir.visit import (
    Indices,
    children,
    map_children,
    mentions,
    own_exprs,
    rewrite_expr,
    walk,
    with_own_exprs,
)
from looptir.lowering.kernel_ir import KernelIR
from looptir.lowering.walks import buffers_in, is_in_memory, ranges_inside

_LOCAL_LIMIT = 1 << 19  # bytes of a GPU thread's own memory
_MANY_REGISTERS = 32


def declare_locals(kernel: KernelIR) -> KernelIR:
    """Each as far in as its values allow."""
    body = kernel.body
    waiting = set(buffers_in(body)) - {x.buffer for x in walk(body) if isinstance(x, Declare)}
    for buffer, storage in reversed(list(kernel.storage.items())):
        if not is_in_memory(buffer) and buffer in waiting:
            size = MemoryMap(buffer, kernel.ranges).size.const if storage.is_cold else 0
            first: Stmt = NOTHING
            if kernel.limits and size >= _MANY_REGISTERS:
                first = Invoke(KEEP_IN_MEMORY, (Address(buffer, (Const(0),) * len(buffer.shape)),))
            body = _declared(body, buffer, storage.fresh_in, first)
    return kernel.with_body(body)


def _declared(stmt: Stmt, buffer: Buffer, fresh_in: tuple[Var, ...], first: Stmt) -> Stmt:
    users = [child for child in children(stmt) if buffer in buffers_in(child)]
    uses_it = any(node.buffer is buffer for expr in own_exprs(stmt) for node in mentions(expr))
    if len(users) != 1 or uses_it or (isinstance(stmt, For) and stmt.var not in fresh_in):
        return Declare(buffer, seq([first, stmt]))
    return map_children(
        stmt, lambda c: _declared(c, buffer, fresh_in, first) if c is users[0] else c
    )


def flat_buffer(buffer: Buffer, ranges: Ranges) -> Buffer:
    if buffer.is_fragment:
        return Buffer(
            buffer.name, (Const(RegisterMap(buffer, ranges).size),), buffer.dtype, "local"
        )
    size = MemoryMap(buffer, ranges).size
    if buffer.scope == "local":
        size = Sum.of(max(size.const, 1))
    wide = INT64 if size.terms else None
    return Buffer(
        buffer.name, (exact(to_expr(size, ranges, wide), ranges),), buffer.dtype, buffer.scope
    )


def flatten_buffers(kernel: KernelIR) -> KernelIR:
    flattener = _Flattener(kernel)
    setup, body = (flattener.visit(stmt, kernel.ranges) for stmt in (kernel.setup, kernel.body))
    return replace(
        kernel,
        setup=setup,
        body=body,
        offsets={flattener.flat(buffer): offset for buffer, offset in kernel.offsets.items()},
        tensor_maps=tuple(replace(m, buffer=flattener.flat(m.buffer)) for m in kernel.tensor_maps),
        written=frozenset(map(flattener.flat, kernel.written)),
    )


class _Flattener:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel = kernel
        self.root = kernel.ranges
        self.own: dict[Buffer, Buffer] = {}
        self.register_loops: set[Var] = set()

    def flat(self, buffer: Buffer) -> Buffer:
        known = self.kernel.needs.flat if buffer.scope == "global" else self.own
        if buffer.scope == "local" and not buffer.shape and buffer not in self.kernel.storage:
            return buffer  # a counter
        if buffer not in known:
            known[buffer] = flat_buffer(buffer, self.root)
        return known[buffer]

    def visit(self, stmt: Stmt, ranges: Ranges) -> Stmt:
        def flattened(expr: Expr) -> Expr:
            if not isinstance(expr, Load | Address):
                return expr
            offset = self._offset(expr.buffer, expr.indices, ranges, isinstance(expr, Load))
            return type(expr)(self.flat(expr.buffer), offset)

        new = map_children(
            stmt, lambda child: self.visit(child, ranges_inside(stmt, child, ranges))
        )
        new = with_own_exprs(new, [rewrite_expr(expr, flattened) for expr in own_exprs(new)])
        match new:
            case Store(buffer, indices, value):
                return Store(self.flat(buffer), self._offset(buffer, indices, ranges, True), value)
            case Declare(buffer, body):
                return Declare(self._checked_local(buffer), body)
            case For(var, extent) if var in self.register_loops:
                if not isinstance(extent, Const):
                    why = f"{var.name} chooses a register, so it needs a constant extent"
                    raise self.kernel.error(new, why, "split it by a constant")
                return replace(new, kind=LoopKind.UNROLLED)
        return new

    def _checked_local(self, buffer: Buffer) -> Buffer:
        flat = self.flat(buffer)
        size = sum(make.constant_of(extent) or 0 for extent in flat.shape) * flat.dtype.bytes
        if size > _LOCAL_LIMIT:
            why = f"{buffer.name} takes {size:,} bytes a thread, and the limit is {_LOCAL_LIMIT:,}"
            raise self.kernel.error(None, why, "compute_at the block that fills it further in")
        return flat

    def _offset(self, buffer: Buffer, indices: Indices, ranges: Ranges, by_value: bool) -> Indices:
        if not self.flat(buffer).shape:
            return ()
        sums = [normalize(index, ranges) for index in indices]
        if not buffer.is_fragment:
            return (MemoryMap(buffer, ranges).offset(sums),)
        held = RegisterMap(buffer, ranges)
        register = held.register(sums)
        # An instruction has checked its own operands, which it names by their tile's corner.
        if by_value and not self._is_mine(held, sums, ranges):
            raise self.kernel.error(
                None,
                f"plain code touches an element of {buffer.name} that may be in another thread's "
                f"registers; its layout is {buffer.layout!r}",
                "leave threadIdx.x unbound around it, so that each thread takes the elements it "
                f'holds; or go through shared memory, with cache_read of {buffer.name} to "shared"',
            )
        self.register_loops |= register.variables
        return (to_expr(register, ranges),)

    def _is_mine(self, held: RegisterMap, indices: list[Sum], ranges: Ranges) -> bool:
        lane = self.kernel.threads.lane
        gap = held.thread(indices) - held.first_replica(Sum.of(lane.var))

        def holds_for(values: dict[Var, Sum]) -> bool:
            own, *facts = (substitute_sum(x, values, ranges) for x in (gap, *ranges.facts))
            if any(not fact.terms and fact.const < 0 for fact in facts):
                return True
            known = ranges.without_facts().with_facts(facts) if values else ranges
            return known.proves(own) and known.proves(-own)

        # Where only some threads take part, the algebra may not see through their guard.
        return holds_for({}) or all(holds_for({lane.var: Sum.of(n)}) for n in range(lane.size))
