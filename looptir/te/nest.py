"""Tensors that no formula for one element describes, such as a scan's or a sort's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from looptir.ir import make
from looptir.ir.builder.operators import Symbolic, counter_dtype, to_dtype, to_expr
from looptir.ir.expr import Buffer, Load, Var
from looptir.ir.stmt import Axis, AxisKind, Block, For, Stmt, Store
from looptir.te.tensor import Computed, Nest, Tensor

Extents = dict[str, Symbolic | int]  # by the name of each loop, outermost first


def written_by(
    name: str, outputs: Sequence[Tensor], body: Stmt, updates: Tensor | None = None
) -> list[Tensor]:
    """What the loops of `body` leave in the placeholders `outputs`, as computed tensors.

    The body may read any other tensor. Its blocks' names are appended to `name`. With `updates`,
    the output is that input's own memory, and starts with its values.
    """
    found: list[Computed] = []
    nest = Nest(
        name,
        body,
        tuple(output.buffer for output in outputs),
        None if updates is None else updates.buffer,
    )
    for place, x in enumerate(nest.outputs):
        found.append(Computed(x.name, x.shape, x.dtype, formula=nest, place=place, siblings=found))
    return list(map(Tensor, found))


def store(element: Symbolic, value: object) -> Store:
    """`element = value`."""
    assert isinstance(element.expr, Load)
    return Store(element.expr.buffer, element.expr.indices, to_dtype(element.dtype, value))


def loops(extents: Extents, body: Callable[..., Stmt]) -> Stmt:
    """A nest around `body` of its variables."""
    sizes = list(map(to_expr, extents.values()))
    counters = [
        Var(x, counter_dtype(n), is_count=True) for x, n in zip(extents, sizes, strict=True)
    ]
    nest = body(*map(Symbolic, counters))
    for var, size in zip(counters[::-1], sizes[::-1], strict=True):
        nest = For(var, make.cast(var.dtype, size), nest)
    return nest


def block(
    name: str,
    extents: Extents,
    body: Callable[..., Stmt | tuple[Stmt, Stmt]],
    reduced: Sequence[str] = (),
    allocs: Sequence[Buffer] = (),
) -> Stmt:
    """A block with a whole loop for each axis. `body` of the axes may give an init first."""

    def inside(*counters: Symbolic) -> Stmt:
        axes = []
        for (label, extent), counter in zip(extents.items(), counters, strict=True):
            kind = AxisKind.REDUCE if label in reduced else AxisKind.SPATIAL
            var = Var(f"v_{label}", counter.dtype, is_count=True)
            axes.append(Axis(var, kind, to_dtype(var.dtype, extent), counter.expr))
        made = body(*(Symbolic(axis.var) for axis in axes))
        init, rest = made if isinstance(made, tuple) else (None, made)
        return Block(name, tuple(axes), rest, init, allocs=tuple(allocs))

    return loops(extents, inside)
