"""The WMMA calls that TVM's `tensorize` leaves, read back as the tiles that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from looptir.ir import make
from looptir.ir.builder.operators import BufferView, describe, difference, to_dtype, to_expr
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Address, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import TENSORIZE, Block, For, Stmt, Store
from looptir.parser.constructs import TileCall
from looptir.parser.extern import pointed_at, without_offsets

Shape = tuple[int, int, int]  # m, n, k
# Of each fragment: the shape that it was filled for, and whether it is stored transposed.
Fragments = dict[Buffer, tuple[Shape, bool]]
_SHORT_NAMES = {"float16": "f16", "float32": "f32", "int8": "s8", "int32": "s32"}
_INSTEAD = "print the function before it is lowered, or apply its trace here"


def _fragment(data: object, index: object) -> Address:
    corner = pointed_at(data)
    if corner is None or len(corner.indices) < 2 or not corner.buffer.scope.startswith("wmma."):
        raise ScriptError(f"a fragment is a matched tile's .data, not {describe(data)}; {_INSTEAD}")
    if without_offsets(to_expr(index), corner) != 0:
        raise ScriptError(f"a fragment's index comes from its tile's elem_offset; {_INSTEAD}")
    return corner


def _in_memory(pointer: object, stride: object) -> Address:
    corner = getattr(pointer, "expr", None)
    if not isinstance(corner, Address) or len(corner.indices) < 2:
        raise ScriptError(f"expected a matched tile's access_ptr, not {describe(pointer)}")
    if difference(to_expr(BufferView(corner.buffer).strides[-2]), to_expr(stride)) != 0:
        raise ScriptError(f"the stride must be that of the rows of {corner.buffer.name}")
    return corner


def _shape(*extents: object) -> Shape:
    m, n, k = (make.constant_of(to_expr(extent)) for extent in extents)
    if not (m and n and k):
        raise ScriptError("a WMMA call's m, n and k are positive constants")
    return m, n, k


def _tile(
    kind: str, shape: Shape, suffix: str, extents: Sequence[int], body: Callable[..., Store]
) -> Block:
    loops = [Var(name, is_count=True) for name in "ijk"[: len(extents)]]
    nest: Stmt = body(*loops)
    for var, extent in reversed(list(zip(loops, extents, strict=True))):
        nest = For(var, Const(extent), nest)
    name = f"wmma_{kind}_{'x'.join(map(str, shape))}_{suffix}".replace(".", "_")
    return Block(f"wmma_{kind}", (), nest, annotations=((TENSORIZE, name),))


def _at(corner: Address, row: Expr, column: Expr) -> Load:
    *fixed, top, left = corner.indices
    return Load(corner.buffer, (*fixed, make.add(top, row), make.add(left, column)))


def _short(corner: Address) -> str:
    return _SHORT_NAMES.get(corner.buffer.dtype, corner.buffer.dtype)


def tvm_fill_fragment(
    fragment: Any, m: int, n: int, k: int, index: Any, value: Any, *, dtype: Any = None
) -> Any:
    """Fills a tile of an accumulator."""
    c, shape = _fragment(fragment, index), _shape(m, n, k)
    start = to_dtype(c.buffer.dtype, value)
    tile = _tile("fill", shape, _short(c), shape[:2], lambda i, j: make.store(_at(c, i, j), start))
    return TileCall(lambda _: tile)


def tvm_load_matrix_sync(
    fragment: Any,
    m: int,
    n: int,
    k: int,
    index: Any,
    buffer_ptr: Any,
    stride: Any,
    layout: str,
    *,
    dtype: Any = None,
) -> Any:
    """Copies a tile of an operand to its fragment. A "col_major" one is stored transposed."""
    held, source, shape = (
        _fragment(fragment, index),
        _in_memory(buffer_ptr, stride),
        _shape(m, n, k),
    )
    is_b, transposed = held.buffer.scope == "wmma.matrix_b", layout == "col_major"
    extents = ((shape[2], shape[1]) if is_b else (shape[0], shape[2]))[:: -1 if transposed else 1]
    suffix = f"{_short(held)}_{'ab'[is_b]}{'_trans' * transposed}_{source.buffer.scope}"

    def tile(fragments: Fragments) -> Block:
        if fragments.setdefault(held.buffer, (shape, transposed)) != (shape, transposed):
            raise ScriptError(f"{held.buffer.name} is loaded in two shapes or layouts")
        return _tile(
            "load",
            shape,
            suffix,
            extents,
            lambda i, j: make.store(_at(held, i, j), _at(source, i, j)),
        )

    return TileCall(tile)


def tvm_mma_sync(*operands: Any, dtype: Any = None) -> Any:
    """`D = A @ B + C`, given each as a fragment and an index, in the order D, A, B, C."""
    if len(operands) != 8:
        raise ScriptError("T.tvm_mma_sync takes four fragments, each with its index")
    d, a, b, c = map(_fragment, operands[::2], operands[1::2])

    def tile(fragments: Fragments) -> Block:
        if a.buffer not in fragments or b.buffer not in fragments:
            raise ScriptError("T.tvm_load_matrix_sync must load both operands first")
        (shape, trans_a), (_, trans_b) = fragments[a.buffer], fragments[b.buffer]

        def update(i: Var, j: Var, k: Var) -> Store:
            factors = (
                _at(a, k, i) if trans_a else _at(a, i, k),
                _at(b, j, k) if trans_b else _at(b, k, j),
            )
            product = make.mul(*(make.cast(c.buffer.dtype, factor) for factor in factors))
            return make.store(_at(d, i, j), make.add(_at(c, i, j), product))

        suffix = f"{_short(a)}{_short(b)}{_short(c)}{'_trans' * trans_b}"
        return _tile("sync", shape, suffix, shape, update)

    return TileCall(tile)


def tvm_store_matrix_sync(
    fragment: Any,
    m: int,
    n: int,
    k: int,
    index: Any,
    buffer_ptr: Any,
    stride: Any,
    layout: str,
    *,
    dtype: Any = None,
) -> Any:
    """Copies a tile of an accumulator to memory."""
    held, target, shape = (
        _fragment(fragment, index),
        _in_memory(buffer_ptr, stride),
        _shape(m, n, k),
    )
    if layout != "row_major":
        raise ScriptError(f'an accumulator is stored "row_major", not {describe(layout)}')
    suffix = f"{_short(held)}_{target.buffer.scope}"
    tile = _tile(
        "store",
        shape,
        suffix,
        shape[:2],
        lambda i, j: make.store(_at(target, i, j), _at(held, i, j)),
    )
    return TileCall(lambda _: tile)
