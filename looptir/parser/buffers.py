"""From a buffer as it was written to a `Buffer`, or to a view of part of one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from looptir.ir import make, visit
from looptir.ir.builder.operators import (
    Alias,
    BufferView,
    Region,
    Symbolic,
    checked_facts,
    describe,
    difference,
    element_dtype,
    to_dtype,
    to_expr,
    to_integer,
    to_shape,
    without_lanes,
)
from looptir.ir.builder.spellings import looked_up
from looptir.ir.errors import ScriptError
from looptir.ir.expr import FACTS, SCOPES, Buffer, Const, Expr, Var
from looptir.ir.layout import AxisAlign, Layout
from looptir.ir.stmt import TABLE, Axis, AxisKind, Block, For, Stmt, Store
from looptir.ir.text.limits import MAX_DIMENSIONS
from looptir.parser.constructs import BufferSpec

_MAX_ALIGN = 4096

# Lowering proves alignment for itself, so the last two matter only to an intrinsic's functions.
_OPTIONS: tuple[str, ...] = (
    "scope",
    "strides",
    "layout",
    "storage_align",
    "elem_offset",
    "align",
    "offset_factor",
)
_OPTIONS += tuple(FACTS)
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "data": (None,),
    "buffer_type": ("", "default"),
    "axis_separators": (None, [], ()),
}


def make_buffer(
    name: str,
    spec: BufferSpec,
    named_size: Callable[[str], object],
    settle: Callable[[Expr], Expr],
) -> Buffer:
    """`named_size` gives a size written as a string; `settle` checks each size and stride."""
    _check_options(spec)
    shape = to_shape(_sizes(spec.shape, named_size))
    if len(shape) > MAX_DIMENSIONS:
        raise ScriptError(f"a buffer may have {MAX_DIMENSIONS} dimensions, not {len(shape)}")
    strides = [to_integer(s, "a stride") for s in _sizes(spec.options.get("strides"), named_size)]
    if strides and len(strides) != len(shape):
        raise ScriptError(f"{name} has {len(shape)} dimension(s), but {len(strides)} stride(s)")
    scope = spec.options.get("scope", "global")
    scope = "global" if isinstance(scope, str) and not scope else scope
    if not isinstance(scope, str) or scope not in SCOPES:
        raise ScriptError(f"unknown scope {describe(scope)}; the scopes are {', '.join(SCOPES)}")
    layout = spec.options.get("layout")
    if not isinstance(layout, Layout | None):
        raise ScriptError(
            f"a layout is a T.swizzle, T.cyclic or T.fragment, not {describe(layout)}"
        )
    offset = spec.options.get("elem_offset")
    dtype = element_dtype("float32" if spec.dtype is None else spec.dtype)
    start = Const(0) if isinstance(offset, str | None) else to_expr(offset)
    if not isinstance(start, Var) and start != 0:
        raise ScriptError("elem_offset is a variable or 0; pass a view that starts at that element")
    return Buffer(
        name,
        tuple(map(settle, shape)),
        dtype,
        scope,
        tuple(map(settle, strides)) or None,
        layout,
        _axis_aligns(spec.options.get("storage_align") or (), len(shape)),
        *_placement(spec),
        checked_facts(name, dtype, len(shape), spec.options),
    )


def _placement(spec: BufferSpec) -> tuple[int, int]:
    """`offset_factor` and `align`. TVM writes an `align` that asks nothing as -1."""
    factor, align = (
        make.constant_of(to_integer(spec.options.get(option) or 0, option))
        for option in ("offset_factor", "align")
    )
    if factor is None or factor < 0:
        raise ScriptError("offset_factor is a constant, and not negative")
    if align is None or align > _MAX_ALIGN or (align > 0 and align.bit_count() != 1):
        raise ScriptError(f"align is a power of two, of at most {_MAX_ALIGN} bytes")
    return factor, max(align, 0)


def _check_options(spec: BufferSpec) -> None:
    for option in spec.options:
        value = spec.options[option]
        is_default = not isinstance(value, Symbolic) and value in _DEFAULTS.get(option, ())
        if option not in _OPTIONS and not is_default:
            raise ScriptError(f"a buffer has no option `{option}`; it has {', '.join(_OPTIONS)}")


def _sizes(written: object, named_size: Callable[[str], object]) -> list[object]:
    if written is None:
        return []
    sizes = written if isinstance(written, tuple | list) else (written,)
    return [named_size(size) if isinstance(size, str) else size for size in sizes]


def _axis_aligns(written: object, rank: int) -> tuple[AxisAlign, ...]:
    aligns = []
    for entry in written if isinstance(written, tuple | list) else (written,):
        match entry:
            case (int(axis), int(factor), int(offset)) if -rank <= axis < rank and factor > 0:
                aligns.append(AxisAlign(axis % rank, int(factor), int(offset)))
            case _:
                raise ScriptError(
                    f"storage_align is a list of (axis, factor, offset), not {describe(written)}"
                )
    return tuple(aligns)


def alias(name: str, source: BufferView, spec: BufferSpec) -> BufferView:
    """What `spec` describes, in the memory of `source`."""
    _check_options(spec)
    buffer, (dtype, lanes) = source.buffer, without_lanes(spec.dtype or "float32")
    is_flag = buffer.dtype == "bool" and dtype == "int8"  # TVM flattens them so.
    if element_dtype(dtype) != buffer.dtype and not is_flag:
        raise ScriptError(
            f"{buffer.name} holds {buffer.dtype}, not {dtype}; T.reinterpret each element"
        )
    shape, strides = to_shape(spec.shape), to_shape(spec.options.get("strides") or (), "a stride")
    if strides and len(strides) != len(shape):
        raise ScriptError(f"{name} has {len(shape)} dimension(s), but {len(strides)} stride(s)")
    offset = spec.options.get("elem_offset")
    offset = to_integer(0 if offset is None else offset, "elem_offset")
    if (shape, strides) == (buffer.shape, buffer.strides or ()) and offset == 0 and lanes == 1:
        return BufferView(buffer, name)
    if buffer.strides:
        raise ScriptError(f"{buffer.name} has strides, so it takes no other shape; index it")
    return Alias(buffer, name, shape, strides, offset, lanes)


def match_region(
    name: str, region: Region, spec: BufferSpec, open_sizes: Collection[Var]
) -> tuple[BufferView, dict[Var, Expr]]:
    """A view of `region`, and the values that this gives to any of `open_sizes`."""
    _check_options(spec)
    buffer = region.buffer
    if spec.dtype is not None and element_dtype(spec.dtype) != buffer.dtype:
        raise ScriptError(f"{buffer.name} holds {buffer.dtype}, not {element_dtype(spec.dtype)}")
    if (scope := spec.options.get("scope", buffer.scope)) != buffer.scope:
        raise ScriptError(f"{buffer.name} is in scope {buffer.scope!r}, not {describe(scope)}")
    if spec.options.get("layout") or spec.options.get("storage_align"):
        raise ScriptError(f"a view has its buffer's layout; set that on {buffer.name}")
    shape = region.extents if spec.shape is None else to_shape(spec.shape)
    dropped = len(region.extents) - len(shape)
    if dropped < 0 or any(make.constant_of(extent) != 1 for extent in region.extents[:dropped]):
        raise ScriptError(
            f"a region of shape {describe(tuple(map(Symbolic, region.extents)))} cannot be matched "
            f"with {len(shape)} dimension(s); only leading dimensions of size 1 can be left out"
        )
    view = BufferView(buffer, name, region.starts, region.extents[dropped:])
    unnamed: list[Var] = []

    def any_size(name: str) -> Symbolic:
        unnamed.append(Var(name))
        return Symbolic(unnamed[-1])

    claims = [("size", *pair) for pair in zip(shape, view.extents, strict=True)]
    if strides := to_shape(_sizes(spec.options.get("strides"), any_size), "a stride"):
        if len(strides) != len(shape):
            raise ScriptError(f"{name} has {len(shape)} dimension(s), but {len(strides)} stride(s)")
        claims += [("stride", s, to_expr(t)) for s, t in zip(strides, view.strides, strict=True)]
    solved: dict[Var, Expr] = {}
    for what, claimed, actual in claims:
        claimed = visit.substitute_expr(claimed, solved)
        if (
            isinstance(claimed, Var)
            and claimed in (*open_sizes, *unnamed)
            and claimed is not actual
        ):
            solved[claimed] = make.cast(claimed.dtype, actual)
        elif make.constant_of(difference(claimed, actual)) != 0:
            raise ScriptError(
                f"{name} is declared with {what} {claimed}, but the region's is {actual}"
            )
    return view, solved


def constant_table(buffer: Buffer, values: Sequence[object]) -> Stmt:
    """The nest that fills `buffer` with `values`, in row-major order."""
    if [make.constant_of(size) for size in buffer.shape] != [len(values)] or not values:
        raise ScriptError(f"{buffer.name} has shape ({buffer.shape[0]},), but {len(values)} values")
    literals = [to_dtype(buffer.dtype, value) for value in values]
    if not all(isinstance(literal, Const) for literal in literals):
        raise ScriptError("T.allocate_const takes a list of numbers")
    loop, axis = Var("i", is_count=True), Var("vi", is_count=True)
    fill = Store(buffer, (axis,), looked_up(literals, axis))
    axes = (Axis(axis, AxisKind.SPATIAL, buffer.shape[0], loop),)
    return For(loop, buffer.shape[0], Block(buffer.name, axes, fill, annotations=((TABLE, True),)))
