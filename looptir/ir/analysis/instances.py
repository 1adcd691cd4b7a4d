"""Listing the executions of an access: exact on small loops, a hunt for a witness on large ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from looptir.ir.analysis.access import Access
from looptir.ir.arith import to_expr
from looptir.ir.expr import Binary, Call, Cast, Const, Expr, Select, Var
from looptir.ir.scalar import COMPARE

Points = np.ndarray[Any, np.dtype[Any]]
POINT_LIMIT = 1 << 17
SAMPLE_SIZE = 12  # what a symbolic size is taken to be, in a hunt


@dataclass(frozen=True, slots=True)
class Instances:
    """Row `n` of every array describes one execution."""

    loops: Mapping[Var, Points]  # the loops that it depends on, and those asked for
    indices: tuple[Points, ...]
    count: int
    complete: bool  # whether these are all of them, for every value of the sizes
    clipped: bool  # whether some are left out even at the sample sizes

    def at(self, row: int, loops: Sequence[Var]) -> str:
        return ", ".join(f"{var.name}={self.loops[var][row]}" for var in loops)

    def element(self, row: int, name: str) -> str:
        return f"{name}[{', '.join(str(index[row]) for index in self.indices) or '()'}]"


def instances(
    access: Access, also: Collection[Var] = (), *, from_the_end: bool = False
) -> Instances | None:
    """None if where or whether the access happens depends on data.

    Of a loop that is too long, it takes the first iterations, or the last.
    """
    site = access.site
    ranges = site.loop_ranges
    needed = set(access.variables) | set(also)
    for var in reversed(site.loop_vars):
        if var in needed or ranges.extents[var].constant is None:
            needed |= ranges.extents[var].variables | {var}
    loops = [var for var in site.loop_vars if var in needed]
    sizes = {var: SAMPLE_SIZE for var in needed if var in ranges.sizes}
    try:
        full = [_longest(var, access, sizes) for var in loops]
        extents = _clipped(full)
        points = np.arange(math.prod(extents))  # `np.indices` has a limit on dimensions.
        grid = np.empty((len(loops), len(points)), np.int64)
        for row, extent in zip(grid[::-1], extents[::-1], strict=True):
            points, row[:] = np.divmod(points, extent)
        if from_the_end:
            grid += np.subtract(full, extents).reshape(-1, 1).astype(np.int64)
        values: dict[Var, Points | int] = {**sizes, **dict(zip(loops, grid, strict=True))}
        runs = np.full(grid.shape[1], all(ranges.extents[v] != 0 for v in site.loop_vars))
        for var in loops:
            runs &= values[var] < evaluate_at(to_expr(ranges.extents[var], ranges), values)
        for condition in site.conditions:
            runs &= evaluate_at(condition, values)
        indices = [np.broadcast_to(evaluate_at(e, values), runs.shape) for e in access.exprs]
    except NotEnumerable:
        return None
    return Instances(
        {var: column[runs] for var, column in zip(loops, grid, strict=True)},
        tuple(index[runs].astype(np.int64) for index in indices),
        int(runs.sum()),
        complete=extents == full and not sizes,
        clipped=extents != full,
    )


def _longest(loop: Var, access: Access, sizes: Mapping[Var, int]) -> int:
    ranges = access.site.loop_ranges
    extent = ranges.extents[loop]
    if extent.variables <= sizes.keys():
        return max(int(evaluate_at(to_expr(extent, ranges), sizes)), 0)
    return int(min(max(ranges.interval(extent)[1], 0), POINT_LIMIT + 1))


def _clipped(extents: Sequence[int]) -> list[int]:
    clipped = list(extents)
    while math.prod(clipped) > POINT_LIMIT:
        longest = clipped.index(max(clipped))
        clipped[longest] = (clipped[longest] + 1) // 2
    return clipped


def number_rows(first: Sequence[Points], second: Sequence[Points], counts: Sequence[int]) -> Points:
    """An integer for each row of `first` and then of `second`, equal where the rows are."""
    ids = np.zeros(sum(counts), np.int64)
    for a, b in zip(first, second, strict=True):
        _, column = np.unique(np.concatenate([a, b]), return_inverse=True)
        _, ids = np.unique(ids * len(ids) + column, return_inverse=True)
    return ids


def element_ids(a: Instances, b: Instances, same: Sequence[Var]) -> tuple[Points, Points]:
    """An integer for each row of each, equal where rows agree on the element and on `same`."""
    first, second = ([*(each.loops[var] for var in same), *each.indices] for each in (a, b))
    ids = number_rows(first, second, (a.count, b.count))
    return ids[: a.count], ids[a.count :]


def relevant_loops(loops: Sequence[Var], *found: Access) -> list[Var]:
    """A loop that no access mentions cannot tell two executions apart."""
    extents = (e for access in found for e in access.site.loop_ranges.extents.values())
    mentioned = set().union(*(a.variables for a in found), *(e.variables for e in extents))
    return [var for var in loops if var in mentioned]


class NotEnumerable(Exception):
    """The expression depends on memory, on floats or on a variable without a value."""


_OPERATORS: dict[str, Callable[[Points, Points], Points]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "truncmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "<<": np.left_shift,
    ">>": np.right_shift,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    **COMPARE,
    "and": np.logical_and,
    "or": np.logical_or,
}
_FUNCTIONS: dict[str, Callable[[Points], Points]] = {
    "neg": np.negative,
    "not": np.logical_not,
    "abs": np.abs,
    "~": np.invert,
}


def evaluate_at(expr: Expr, values: Mapping[Var, Points | int]) -> Points:
    """The value at every point; the arrays in `values` broadcast against each other."""
    with np.errstate(all="ignore"):
        return _evaluate(expr, values)


def _evaluate(expr: Expr, values: Mapping[Var, Points | int]) -> Points:
    if expr.dtype.is_float:
        raise NotEnumerable
    result: Any
    match expr:
        case Const(value):
            result = value
        case Var() if expr in values:
            result = values[expr]
        case Cast(_, operand):
            result = _evaluate(operand, values)
        case Binary(op, a, b):
            result = _OPERATORS[op](_evaluate(a, values), _evaluate(b, values))
        case Select(condition, a, b):
            result = np.where(*(_evaluate(part, values) for part in (condition, a, b)))
        case Call(op, (operand,)) if op in _FUNCTIONS:
            result = _FUNCTIONS[op](_evaluate(operand, values))
        case Call("raster_row" | "raster_col" as op, args):
            position, rows, columns, group = (_evaluate(arg, values) for arg in args)
            first = position // (group * columns) * group
            height, rest = np.minimum(group, rows - first), position % (group * columns)
            result = first + rest % height if op == "raster_row" else rest // height
        case Call("zigzag", args):
            position, count = (_evaluate(arg, values) for arg in args)
            result = np.where(position % 2, position // 2, count - 1 - position // 2)
        case _:
            raise NotEnumerable
    return np.asarray(result).astype(expr.dtype.to_numpy(), copy=False)
