"""An operator: a nest of one block that stores one element, with a whole loop for each axis.

A reduction over tuples stores that element of each of its outputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from looptir.ir import scalar, visit
from looptir.ir.analysis.gemm import inline_lets
from looptir.ir.analysis.reducers import reducing_stores
from looptir.ir.arith import Ranges, Sum, normalize
from looptir.ir.expr import Binary, Buffer, Call, Const, Expr, Load, Var
from looptir.ir.memo import by_identity
from looptir.ir.stmt import AxisKind, Block, For, Let, Stmt, Store, is_marked

ASSUMED_SIZE = 4096  # what a symbolic size counts as, where a choice depends on it
_FUNCTION = 30  # what one such as `exp` costs, in simple operations
_CHEAP_CALLS = ("neg", "not", "abs", "~", "reinterpret", "fma", "floor", "ceil", "trunc", "round")
VECTOR_BYTES = 16
_SHORTEST_SIDE = 16  # of a transpose; below this, the cache serves a strided read as well


@dataclass(frozen=True, eq=False)
class Operator:
    block: Block
    loops: tuple[For, ...]
    store: Store  # the body, with its local names replaced by their values
    padding: frozenset[int] = frozenset()  # the uid of a block that pads its window's input
    original: Operator | None = None  # as the program has it, if the rules see its padding inlined
    further: tuple[Store, ...] = ()  # of a reduction over tuples, those to its other outputs

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def output(self) -> Buffer:
        return self.store.buffer

    @property
    def element(self) -> Load:
        return Load(self.store.buffer, self.store.indices)

    @property
    def elements(self) -> tuple[Load, ...]:
        return tuple(Load(store.buffer, store.indices) for store in (self.store, *self.further))

    @cached_property
    def extents(self) -> dict[Var, Expr]:
        return {axis.var: axis.extent for axis in self.block.axes}

    @cached_property
    def spatial(self) -> tuple[Var, ...]:
        """The axes that choose the element, in the order of the output's dimensions."""
        others = (a.var for a in self.block.axes if a.kind is AxisKind.SPATIAL)
        return tuple(dict.fromkeys((*self.axes_of(self.element), *others)))

    @cached_property
    def reduced(self) -> tuple[Var, ...]:
        return tuple(var for var in self.extents if var not in self.spatial)

    @property
    def is_map(self) -> bool:
        """Whether it computes each element in one go."""
        return not self.reduced and self.block.init is None

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        """The distinct loads of the body, except that of the element which it stores."""
        found = visit.loads(*(x.value for x in (self.store, *self.further)), *self.store.indices)
        return tuple(load for load in dict.fromkeys(found) if load not in self.elements)

    def axes_of(self, expr: Expr) -> tuple[Var, ...]:
        """In order of first use."""
        used = (node for node in visit.walk_expr(expr) if isinstance(node, Var))
        return tuple(dict.fromkeys(var for var in used if var in self.extents))

    def size(self, axes: Iterable[Var]) -> int:
        return math.prod(estimate(self.extents[axis]) for axis in axes)

    def is_constant(self, axes: Iterable[Var]) -> bool:
        return all(isinstance(self.extents[axis], Const) for axis in axes)

    def normalized(self, index: Expr) -> Sum:
        """At the estimated sizes, so it can guide a choice but proves nothing."""
        extents = {axis: Sum.of(self.size([axis])) for axis in self.extents}
        return normalize(index, Ranges().with_loops(extents))

    def fastest_axes(self, access: Load) -> tuple[Var, ...]:
        """The axes that step through neighbouring elements of the buffer."""
        buffer = access.buffer
        dimensions = [n for n, extent in enumerate(buffer.shape) if extent != 1]
        if (strides := buffer.strides) is not None:
            dimensions.sort(key=lambda n: -estimate(strides[n]))
        for dimension in reversed(dimensions):
            axes = [a for a in self.axes_of(access.indices[dimension]) if self.extents[a] != 1]
            if axes:
                scaled = _scaled_axes(access.indices[dimension])
                return tuple(axis for axis in axes if axis not in scaled) or tuple(axes)
        return ()

    def sliding_axes(self, access: Load) -> list[Var]:
        """The spatial axes that share an index with a reduce axis."""
        used = (
            [a for a in self.axes_of(index) if self.extents[a] != 1] for index in access.indices
        )
        mixed = (axes for axes in used if any(axis in self.reduced for axis in axes))
        return [axis for axes in mixed for axis in axes if axis in self.spatial]

    def is_window(self, access: Load) -> bool:
        """Whether neighbouring results read overlapping parts of the buffer."""
        overlaps = self.size(self.axes_of(access)) > elements(access.buffer)
        return overlaps and bool(self.sliding_axes(access))

    def footprint(self, access: Load) -> int:
        """About how many bytes the access touches in all."""
        reached = min(self.size(self.axes_of(access)), elements(access.buffer))
        return reached * access.dtype.bytes

    @property
    def heaviest_load(self) -> Load | None:
        return max(self.loads, key=self.footprint, default=None)

    @property
    def runs_along_terms(self) -> bool:
        """Whether the terms of one result are neighbours in memory."""
        load = self.heaviest_load
        return load is None or not set(self.fastest_axes(load)) & set(self.spatial)

    @cached_property
    def transposed_loads(self) -> tuple[Var, list[Load]] | None:
        """The loads that step through memory along another axis than the store, and that axis."""
        along = self.fastest_axes(self.element)
        if not self.is_map or len(along) != 1 or self.size(along) < _SHORTEST_SIDE:
            return None
        found: dict[Var, list[Load]] = {}
        for load in self.loads:
            across = self.fastest_axes(load)
            alone = sum(other.buffer is load.buffer for other in (self.element, *self.loads)) == 1
            crosses = len(across) == 1 and across != along and along[0] in self.axes_of(load)
            if alone and crosses and self.size(across) >= _SHORTEST_SIDE:
                found.setdefault(across[0], []).append(load)
        return next(iter(found.items()), None)


def _scaled_axes(index: Expr) -> set[Var]:
    products = (n for n in visit.walk_expr(index) if isinstance(n, Binary) and n.op == "*")
    return visit.variables(*products)


def estimate(extent: Expr, known: Mapping[Var, int] | None = None) -> int:
    """A positive stand-in for an extent, which may be symbolic."""
    if isinstance(extent, Const):
        return max(int(extent), 1)
    if visit.loads(extent):
        return ASSUMED_SIZE
    sizes = {var: (known or {}).get(var, ASSUMED_SIZE) for var in visit.variables(extent)}
    return max(int(scalar.evaluate(extent, sizes)), 1)


def elements(buffer: Buffer) -> int:
    return math.prod(map(estimate, buffer.shape))


def leading_loops(stmt: Stmt) -> tuple[tuple[For, ...], Stmt]:
    """The directly nested loops from the top, and what they hold."""
    loops = []
    while isinstance(stmt, For):
        loops.append(stmt)
        stmt = stmt.body
    return tuple(loops), stmt


# Each kernel's rules ask about every nest. 48 layers of GEMM and softmax take 11.9 s to schedule,
# and 12.6 s without the cache.
@by_identity
def as_operator(nest: Stmt) -> Operator | None:
    loops, block = leading_loops(nest)
    if not isinstance(block, Block) or block.allocs or any(map(is_marked, loops)):
        return None
    whole = {loop.var: loop.extent for loop in loops}
    if len(loops) != len(block.axes) or whole != {a.value: a.extent for a in block.axes}:
        return None
    body = inline_lets(block.body) if isinstance(block.body, Let) else block.body
    if isinstance(body, Store):
        return Operator(block, loops, body)
    stores = reducing_stores(block)
    if len({store.indices for store in stores}) != 1:
        return None
    return Operator(block, loops, stores[0], further=stores[1:])


def blocks_in(stmt: Stmt) -> list[Block]:
    return [node for node in visit.walk(stmt) if isinstance(node, Block)]


def loops_in(nest: Stmt) -> list[For]:
    return [node for node in visit.walk(nest) if isinstance(node, For)]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(number: int) -> int:
    """The least power of two that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()


def operations(value: Expr) -> int:
    """Equal parts are computed once, and indices are nearly free."""
    seen: set[Expr] = set()
    waiting = [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += () if isinstance(node, Load) else visit.operands(node)
    return sum(map(_weight, seen))


def _weight(node: Expr) -> int:
    if isinstance(node, Call) and node.op not in _CHEAP_CALLS:
        return _FUNCTION
    if isinstance(node, Binary) and node.op == "/":
        return _FUNCTION // 4
    return int(bool(visit.operands(node)))
