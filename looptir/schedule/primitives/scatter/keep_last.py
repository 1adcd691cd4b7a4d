"""`keep_last`: of the iterations that store to one element, only the last does."""

from __future__ import annotations

import math

from looptir.ir import make, visit
from looptir.ir.dtype import INT32, INT64
from looptir.ir.expr import Buffer, Const, Expr, Load
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import If, Stmt, Store, seq
from looptir.schedule.analysis import locate
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.scatters import block_in, scatter_around


def keep_last(func: PrimFunc, uid: int) -> PrimFunc:
    """Two nests first find the last iteration for each element, as a maximum."""
    nest, scatter = scatter_around(locate.open_block(func, uid))
    block, first = scatter.block, scatter.stores[0]
    for buffer in set(scatter.outputs).intersection(visit.buffers_read(block)):
        why = f'"{block.name}" reads {buffer.name}, so its earlier stores matter too'
        raise Refusal(block, why, "bind an accumulation as it is, or use split_by_owner")
    columns = {loop.var for loop in scatter.columns}
    keys = {tuple(x for x in store.indices if x not in columns) for store in scatter.stores}
    if len(keys) > 1 or len(set(scatter.outputs)) < len(scatter.stores):
        why = f'the stores of "{block.name}" are not one to each array, at the same indices'
        raise Refusal(block, why, "give each its own nest")
    pairs = zip(first.indices, first.buffer.shape, strict=True)
    shape = tuple(size for index, size in pairs if index not in columns)
    locate.check_allocatable(func, shape, block)

    rows = [loop for loop in scatter.loops if loop.var not in columns]
    count = math.prod(make.constant_of(loop.extent) or INT32.highest for loop in rows)
    is_wide = count > INT32.highest or any(loop.var.dtype.bits > 32 for loop in rows)
    last = Load(Buffer(f"{first.buffer.name}.last", shape, INT64 if is_wide else INT32), *keys)
    position: Expr = Const(0, last.dtype)
    for number, loop in enumerate(rows):
        position = make.mul(position, loop.extent) if number else position
        position = make.add(position, make.cast(last.dtype, loop.var))

    def marking(name: str, value: Expr) -> Stmt:
        store = Store(last.buffer, last.indices, make.cast(last.dtype, value))
        return block_in(rows, f"{block.name}_{name}", scatter.guarded(store))

    kept = scatter.guarded(If(make.equal(last, position), seq(scatter.stores)))
    nests = [
        marking("none", Const(-1)),
        marking("last", make.binary("max", last, position)),
        block_in(scatter.loops, block.name, kept, like=block),
    ]
    return nest.replaced_by(seq(nests), [last.buffer])
