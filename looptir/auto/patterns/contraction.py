"""A contraction: an operator that is a batch of GEMMs once its axes are grouped."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from looptir.auto.patterns.operator import VECTOR_BYTES, Operator
from looptir.intrin.tma.view import zero_filled
from looptir.ir import make, visit
from looptir.ir.analysis.gemm import factors_of
from looptir.ir.arith import atom_variables
from looptir.ir.dtype import DType
from looptir.ir.expr import TRUE, Buffer, Expr, Load, Select, Var

Axes = tuple[Var, ...]
_TINY_SIDE = 8
_MANY_MATRICES = 1024


@dataclass(frozen=True, eq=False)
class Factor:
    position: int  # in `a * b`, as that is written
    value: Expr
    axes: Axes
    fastest: Axes  # those that run along memory in its largest input
    is_window: bool  # whether different values of its axes reach the same elements
    batch: Axes = ()  # the axes by which data may select its matrix

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def load(self) -> Load | None:
        """None if it takes arithmetic to get its value."""
        return moved_load(self.value, self.batch)


@dataclass(frozen=True, eq=False)
class Contraction:
    """`C[batch, rows, columns] += a[batch, rows, depth] * b[batch, columns, depth]`."""

    op: Operator
    a: Factor
    b: Factor
    batch: Axes  # with any spatial axes of extent 1
    rows: Axes
    columns: Axes  # the side that is last in the output
    depth: Axes

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return self.a, self.b

    def __str__(self) -> str:
        def size(axes: Axes) -> str:
            extents = [str(self.op.extents[a]) for a in axes if self.op.extents[a] != 1]
            return extents[0] if len(extents) == 1 else f"({'·'.join(extents)})"

        kind = "a convolution" if self.a.is_window or self.b.is_window else "a GEMM"
        batch = f", in a batch of {size(self.batch)}" if self.op.size(self.batch) > 1 else ""
        shape = "×".join(map(size, (self.rows, self.columns, self.depth)))
        types = " by ".join(dict.fromkeys(factor.dtype for factor in self.factors))
        return f"{kind} of {shape}{batch}, {types} into {self.op.output.dtype}"


def moved_load(value: Expr, batch: Axes = ()) -> Load | None:
    """The load, if `value` only moves data, perhaps with zeros around it.

    Data may say where that is for each value of the `batch` axes.
    """
    moved, edges = zero_filled(value)
    if not isinstance(moved, Load):
        return None
    selectors = visit.loads(*edges, *moved.indices)
    is_steady = batch and visit.variables(*selectors) <= set(batch)
    return moved if not selectors or is_steady else None


@lru_cache(256)  # Every rule asks, of the same operators.
def read_contraction(op: Operator) -> Contraction | None:
    """None unless both factors are used again, which is what tiles and tensor cores are for."""
    values = factors_of(op.block)
    if values is None or op.block.predicate != TRUE:
        return None
    a, b = (read_factor(op, position, value) for position, value in enumerate(values))
    moving = [axis for axis in op.spatial if op.extents[axis] != 1]
    own = [axis for axis in moving if (axis in a.axes) != (axis in b.axes)]
    if own and own[-1] in a.axes:
        a, b = b, a
    rows, columns = (tuple(axis for axis in own if axis in x.axes) for x in (a, b))
    if not rows and b.load is None and b.dtype.bytes == 2:
        # Tensor cores spare even a single row its multiplications, beside those of decoding.
        rows = tuple(axis for axis in op.spatial if axis in a.axes and axis not in b.axes)[:1]
        own += rows
    if not rows or not columns or op.size(op.reduced) == 1:
        return None
    batch = tuple(axis for axis in op.spatial if axis not in own)
    if is_batch_of_tiny(map(op.size, (rows, columns, op.reduced)), op.size(batch)):
        return None
    a, b = replace(a, batch=batch), replace(b, batch=batch)
    return Contraction(op, a, b, batch, rows, columns, _in_memory_order(op, a, b))


def is_batch_of_tiny(sides: Iterable[int], batch: int) -> bool:
    """Padding each of these GEMMs to a tile would move many times its bytes."""
    return max(sides) <= _TINY_SIDE and batch >= _MANY_MATRICES


def read_factor(op: Operator, position: int, value: Expr) -> Factor:
    loads = visit.loads(value)
    largest = max(loads, key=op.footprint, default=None)
    axes = op.axes_of(value)
    if largest is None:
        return Factor(position, value, axes, (), False)
    return Factor(position, value, axes, op.fastest_axes(largest), op.is_window(largest))


def _in_memory_order(op: Operator, *factors: Factor) -> Axes:
    """The reduce axes, with those that run along memory last; a window's count for more."""
    ranked = sorted(factors, key=lambda factor: factor.is_window)
    used = (a for factor in ranked for load in visit.loads(factor.value) for a in op.axes_of(load))
    axes = [axis for axis in dict.fromkeys((*used, *op.reduced)) if axis in op.reduced]

    def rank(axis: Var) -> list[bool]:
        return [op.extents[axis] != 1, *(axis in factor.fastest for factor in ranked[::-1])]

    return tuple(sorted(axes, key=rank))


@dataclass(frozen=True, eq=False)
class OperandMapping:
    """A contraction as one GEMM: `m`, `n` and `k` are each fused, and other axes stay loops."""

    contraction: Contraction
    outer: Axes
    m: Axes
    n: Axes
    outer_k: Axes
    k: Axes

    @property
    def op(self) -> Operator:
        return self.contraction.op

    @property
    def is_fused(self) -> bool:
        return any(len(axes) > 1 for axes in (self.m, self.n, self.k))

    @property
    def note(self) -> str:
        """What tells it from the mapping that fuses most."""
        c = self.contraction
        sides = ", tiles of the last axes" * (len(self.outer) > len(c.batch))
        return sides + ", a tap at a time" * bool(self.outer_k)

    def free_axes(self, factor: Factor) -> Axes:
        return self.m if factor is self.contraction.a else self.n

    def runs_along_k(self, factor: Factor) -> bool:
        return self.k[-1] in factor.fastest or self.free_axes(factor)[-1] not in factor.fastest

    @property
    def has_misaligned_rows(self) -> bool:
        """Whether an operand's rows start in the middle of L2's lines."""
        buffers = (x.load.buffer for x in self.contraction.factors if x.load)
        return any((pitch or 0) % 64 for buffer in buffers for pitch in _pitches(buffer)[-1:])

    def run_bytes(self, factor: Factor, assumes_aligned: bool = False) -> int:
        """How many aligned bytes of a tile's row are surely neighbours in memory, up to 16."""
        load, size = factor.load, factor.dtype.bytes
        axis = (self.k if self.runs_along_k(factor) else self.free_axes(factor))[-1]
        if load is None or axis not in factor.fastest:
            return size
        if load.buffer.strides is not None and load.buffer.strides[-1] != 1:
            return size
        index = self.op.normalized(load.indices[-1])
        own, others = index.partition(lambda atom: axis in atom_variables(atom))
        if list(own.terms.values()) != [1]:
            return size
        counts = [make.constant_of(self.op.extents[axis]), index.const, *others.terms.values()]
        sizes = [*_pitches(load.buffer), *(None if n is None else n * size for n in counts)]
        run = VECTOR_BYTES
        while run > size and any(not assumes_aligned if n is None else n % run for n in sizes):
            run //= 2
        return run

    def has_tma_boxes(self, factor: Factor, tile: tuple[int, int]) -> bool:
        """Whether its tiles of these rows and depth are boxes, which end where the input does."""
        assert factor.load is not None
        indices, op = factor.load.indices, self.op
        for axes, extent in zip((self.free_axes(factor), self.k), tile, strict=True):
            places = [n for n, index in enumerate(indices) if set(op.axes_of(index)) & set(axes)]
            is_whole = op.is_constant(axes[-1:]) and op.size(axes[-1:]) % extent == 0
            if is_whole or not places or (factor.is_window and axes is not self.k):
                continue
            # Dimensions in a row can be seen as one, but for the one that runs along memory.
            in_order = indices[places[0] : places[-1] + 1] == axes
            is_merged = len(axes) > 1 and len(places) == 1 and op.size(axes) % extent == 0
            if not is_merged and not (in_order and (len(axes) == 1 or axes is not self.k)):
                return False
        return True


def _pitches(buffer: Buffer) -> list[int | None]:
    """In bytes, and None where symbolic. Of a dense buffer, the others are multiples of a row's."""
    strides = buffer.shape[1:][-1:] if buffer.strides is None else buffer.strides[:-1]
    known = map(make.constant_of, strides)
    return [None if stride is None else stride * buffer.dtype.bytes for stride in known]


def has_aligned_rows(buffer: Buffer, assumes_aligned: bool) -> bool:
    """Whether TMA can store to it."""
    length = make.constant_of(buffer.shape[-1]) if buffer.shape else 1
    sizes = [*_pitches(buffer), None if length is None else length * buffer.dtype.bytes]
    return all(assumes_aligned if size is None else size % VECTOR_BYTES == 0 for size in sizes)


def mappings_of(contraction: Contraction) -> list[OperandMapping]:
    """With all that can be fused first; then with the sides, or k, left as they are."""
    op = contraction.op

    def fusable(axes: Axes) -> int:
        """Only the first of the axes that become one may be symbolic."""
        count = 1
        while count < len(axes) and op.is_constant(axes[-count:]):
            count += 1
        return count

    def mapping(rows: int, columns: int, depth: int) -> OperandMapping:
        c = contraction
        outer = (*c.batch, *c.rows[:-rows], *c.columns[:-columns])
        m, n, k = c.rows[-rows:], c.columns[-columns:], c.depth[-depth:]
        return OperandMapping(c, outer, m, n, c.depth[:-depth], k)

    rows, columns, depth = map(fusable, (contraction.rows, contraction.columns, contraction.depth))
    counts = [(rows, columns, depth), (rows, columns, 1), (1, 1, depth), (1, 1, 1)]
    return [mapping(*count) for count in dict.fromkeys(counts)]


def is_padding(op: Operator, readers: list[Operator]) -> bool:
    """Whether it puts zeros around a window's input. Each rule fuses that in its own way."""
    value = op.store.value
    if len(readers) != 1 or not isinstance(value, Select) or moved_load(value) is None:
        return False
    return any(x.buffer is op.output and readers[0].is_window(x) for x in readers[0].loads)
