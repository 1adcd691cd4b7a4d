"""Tensors: inputs, and formulas over other tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from looptir.ir import make
from looptir.ir.builder.operators import (
    BufferView,
    Symbolic,
    calculate,
    checked_facts,
    counter_dtype,
    element_dtype,
    to_expr,
)
from looptir.ir.dtype import FLOAT64
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Buffer, Expr, Var
from looptir.ir.index_map import call_on_indices, check_traced, index_names
from looptir.ir.stmt import Stmt
from looptir.te.reduction import Component, Reduction, checked_name, fixed_shape

Shape = Symbolic | int | Sequence[Symbolic | int]


@dataclass(frozen=True, slots=True, eq=False)
class Nest:
    """Loops that write tensors, in place of a formula. `te/nest.py` makes them."""

    name: str
    body: Stmt
    outputs: tuple[Buffer, ...]  # what stands for each tensor in the body
    updates: Buffer | None = None  # the input in whose memory its one output is


@dataclass(frozen=True, slots=True, eq=False)
class Computed(Buffer):
    """A buffer that carries its formula, so that a load of it leads to its producer."""

    indices: tuple[Var, ...] = ()
    formula: Expr | Reduction | Nest | None = None
    place: int = 0  # among the results of its reduction or nest
    siblings: Sequence[Computed] = ()  # all of those, if there are several
    double: Computed | None = None  # the same in float64, if no operand gave the formula a dtype


class Tensor(BufferView):
    """Index it, as `A[i, j]` or `A(i, j)`, in the formula of another tensor."""

    __slots__ = ()

    def __getitem__(self, key: object) -> Any:
        if not isinstance(key, tuple | list | slice) and self.ndim > 1:
            return _Row(self, (key,))
        element = super().__getitem__(key)
        if isinstance(element, Symbolic) and (double := getattr(self.buffer, "double", None)):
            return Symbolic(element.expr, BufferView(double)[key].expr)
        return element

    def __call__(self, *indices: Symbolic | int) -> Any:
        return self[indices]

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, {str(self.dtype)!r})"


@dataclass(frozen=True, slots=True)
class _Row:
    """`A[i]`, on the way to `A[i][j]`."""

    tensor: Tensor
    indices: tuple[object, ...]

    def __getitem__(self, key: object) -> Any:
        indices = (*self.indices, *(key if isinstance(key, tuple) else (key,)))
        return (
            _Row(self.tensor, indices) if len(indices) < self.tensor.ndim else self.tensor[indices]
        )

    def _refuse(self, *operands: object) -> Any:
        return self.tensor[self.indices]

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = astype = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = _refuse


@contextlib.contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """TVM's tag for the tensors that a `with` or a decorated function makes. It has no effect."""
    yield


def expressions_of(formula: Expr | Reduction) -> tuple[Expr, ...]:
    if isinstance(formula, Reduction):
        return *formula.starts, formula.condition, *formula.values, *formula.captured
    return (formula,)


def var(name: str = "n", dtype: Any = "int32") -> Symbolic:
    """A size that a call reads off its arrays, or a scalar parameter if it is listed as one."""
    return Symbolic(Var(checked_name(name), element_dtype(dtype)))


def placeholder(
    shape: Shape,
    dtype: Any = None,
    name: str = "placeholder",
    *,
    strides: Shape | None = None,
    distinct: bool = False,
    distinct_rows: bool = False,
    sorted: bool = False,
) -> Tensor:
    """An input, of float32 by default. `strides` count elements, and may be variables.

    The last three are facts about its integers, as for a `T.Buffer`.
    """
    sizes = fixed_shape(shape)
    steps = None if strides is None else fixed_shape(strides, "a stride")
    if steps is not None and len(steps) != len(sizes):
        raise ScriptError(f"{name} has {len(sizes)} dimension(s), but {len(steps)} stride(s)")
    element = element_dtype("float32" if dtype is None else dtype)
    promised = {"distinct": distinct, "distinct_rows": distinct_rows, "sorted": sorted}
    facts = checked_facts(checked_name(name), element, len(sizes), promised)
    return Tensor(Buffer(checked_name(name), sizes, element, strides=steps or None, facts=facts))


def compute(
    shape: Shape,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: object = None,
) -> Any:
    """A tensor whose element at each index is `fcompute(*index)`. `tag` and `attrs` have no effect.

    A tuple of values gives a tuple of tensors, which are named `name_v0`, `name_v1` and so on.
    """
    sizes, role = fixed_shape(shape), f"the formula of {checked_name(name)}"
    names = index_names(fcompute, len(sizes), role)
    indices = tuple(
        Var(i, counter_dtype(size), is_count=True) for i, size in zip(names, sizes, strict=True)
    )
    result = call_on_indices(fcompute, indices, role)
    if not isinstance(result, tuple | list):
        return Tensor(_computed(name, sizes, indices, result, role))
    names = [f"{name}_v{place}" for place in range(len(result))] if result[1:] else [name]
    whole = next((x.reduction for x in result if isinstance(x, Component)), None)
    if whole is None:
        if not result:
            raise ScriptError(f"{role} gives no value")
        found = [_computed(n, sizes, indices, x, role) for n, x in zip(names, result, strict=True)]
    else:
        found = []
        own = [x.place for x in result if isinstance(x, Component) and x.reduction is whole]
        if own != list(range(len(result))) or len(own) != len(whole.values):
            raise ScriptError(f"{role} must give all results of its reducer, in order, and no more")
        first = _computed(name, sizes, indices, whole, role)
        for place, (each, value) in enumerate(zip(names, whole.values, strict=True)):
            found.append(replace(first, name=each, dtype=value.dtype, place=place, siblings=found))
    return tuple(map(Tensor, found)) if found[1:] else Tensor(found[0])


def _computed(
    name: str, sizes: tuple[Expr, ...], indices: tuple[Var, ...], result: Any, role: str
) -> Computed:
    if isinstance(result, Component):
        raise ScriptError(f"{role} must give all results of its reducer; choose among the tensors")
    formula = result if isinstance(result, Reduction) else to_expr(result)
    check_traced(expressions_of(formula), role)
    dtype = formula.values[0].dtype if isinstance(formula, Reduction) else formula.dtype
    computed = Computed(name, sizes, dtype, indices=indices, formula=formula)
    if isinstance(result, Symbolic | float) and (double := calculate(make.as_expr, result).double):
        computed = replace(computed, double=replace(computed, dtype=FLOAT64, formula=double))
    return computed
