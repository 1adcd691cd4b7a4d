"""The rules of the kernel IR. With LOOPTIR_VERIFY=1, as in the tests, each pass must keep them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from looptir.ir.expr import Address, Binary, Buffer, Load, Select, Var
from looptir.ir.lowered.pairs import SCALAR_OF
from looptir.ir.stmt import Async, Block, Declare, For, If, Let, Stmt, Store, Wait, seq
from looptir.ir.visit import children, own_exprs, variables, walk, walk_expr
from looptir.lowering.kernel_ir import KernelIR


def verify(kernel: KernelIR, gone: Collection[type], after: str) -> None:
    """`gone` are the nodes that earlier passes have removed. A breach is the compiler's fault."""
    func, body = kernel.func, seq([kernel.setup, kernel.body])
    extents = (e for buffer in func.buffers for e in (*buffer.shape, *(buffer.strides or ())))
    given = {*func.params, *variables(*extents), *kernel.ranges.extents, *dict(kernel.repeats)}
    given |= {tensor_map.var for tensor_map in kernel.tensor_maps}
    for problem in (*_node_faults(body, {Block, *gone}), *_faults(kernel, body, given)):
        raise AssertionError(f"after {after}, {problem}:\n{body}")


def _node_faults(body: Stmt, gone: Collection[type]) -> Iterator[str]:
    issued = {node.uid for node in walk(body) if isinstance(node, Async)}
    for node in walk(body):
        if type(node) in gone:
            yield f"a {type(node).__name__} is left"
        if isinstance(node, For | Block) and node.annotations:
            yield f"the annotation {node.annotations[0][0]} is left"
        if isinstance(node, Wait) and not issued.issuperset(node.awaited):
            yield f"a wait for {node.group.name} has nothing to wait for"


def _faults(kernel: KernelIR, body: Stmt, given: set[Var | Buffer]) -> Iterator[str]:
    pending = [(body, given)]
    while pending:
        stmt, bound = pending.pop()
        exprs = [node for expr in own_exprs(stmt) for node in walk_expr(expr)]
        if isinstance(stmt, Store):
            exprs.append(Load(stmt.buffer, stmt.indices))
            if SCALAR_OF.get(stmt.value.dtype, stmt.value.dtype) != stmt.buffer.dtype:
                yield f"a {stmt.value.dtype} is stored in {stmt.buffer.name}"
        if isinstance(stmt, If) and stmt.condition.dtype != "bool":
            yield f"the condition {stmt.condition} is no bool"
        for expr in exprs:
            match expr:
                case Var() if expr not in bound:
                    yield f"{expr.name} is used where it is not bound"
                case Load(buffer, indices) | Address(buffer, indices):
                    if len(indices) != len(buffer.shape):
                        yield f"{buffer.name} has {len(indices)} indices"
                    if buffer.is_shared and kernel.offsets and buffer not in kernel.offsets:
                        yield f"{buffer.name} has no place in shared memory"
                    if buffer.scope == "local" and not (
                        buffer in bound or buffer in kernel.storage
                    ):
                        yield f"{buffer.name} is used where it is not declared"
                case Binary(_, a, b) | Select(_, a, b) if a.dtype != b.dtype:
                    yield f"{expr} mixes {a.dtype} and {b.dtype}"
        if isinstance(stmt, For | Let | Declare):
            bound = bound | {stmt.buffer if isinstance(stmt, Declare) else stmt.var}
        pending += ((child, bound) for child in children(stmt))
