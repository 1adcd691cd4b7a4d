"""The ways to see a contraction as one matrix product, and what each asks of its loads."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.auto.products.analysis import Axes, Contraction, Factor
from looptir.auto.products.shape import Shape
from looptir.auto.stages import Stage
from looptir.ir import make
from looptir.ir.expr import Buffer, Load

_VECTOR_BYTES = 16


@dataclass(frozen=True, eq=False)
class Form:
    """Each of `m`, `n` and `k` is fused into one axis. The other axes stay loops around them."""

    contraction: Contraction
    outer: Axes
    m: Axes
    n: Axes
    outer_k: Axes
    k: Axes

    @property
    def stage(self) -> Stage:
        return self.contraction.stage

    @property
    def is_fused(self) -> bool:
        return any(len(axes) > 1 for axes in (self.m, self.n, self.k))

    def free_axes(self, factor: Factor) -> Axes:
        return self.m if factor is self.contraction.a else self.n

    def runs_along_k(self, factor: Factor) -> bool:
        return self.k[-1] in factor.fastest or self.free_axes(factor)[-1] not in factor.fastest

    def shape(self, out_bytes: int) -> Shape:
        size, factors = self.stage.size, self.contraction.factors
        pitches = (pitch for x in factors if x.load for pitch in _pitches(x.load.buffer)[-1:])
        return Shape(
            *(size(self.m), size(self.n), size((*self.outer_k, *self.k)), size(self.outer)),
            item_bytes=factors[0].dtype.bytes,
            out_bytes=out_bytes,
            a_along_k=self.runs_along_k(factors[0]),
            b_along_k=self.runs_along_k(factors[1]),
            straddles=any((pitch or 0) % 64 for pitch in pitches),
        )

    def run_bytes(self, factor: Factor, assumes_aligned: bool = False) -> int:
        """How many aligned bytes of a tile's row are surely neighbours in memory, up to 16."""
        load = factor.load
        axis = (self.k if self.runs_along_k(factor) else self.free_axes(factor))[-1]
        if load is None or axis not in factor.fastest or not _is_stepped_by(load, axis, self.stage):
            return factor.dtype.bytes
        length = make.constant_of(self.stage.extents[axis])
        sizes = [*_pitches(load.buffer), None if length is None else length * factor.dtype.bytes]
        run = _VECTOR_BYTES
        while run > factor.dtype.bytes and any(
            not assumes_aligned if size is None else size % run for size in sizes
        ):
            run //= 2
        return run

    def is_in_boxes(self, factor: Factor, tile: tuple[int, int]) -> bool:
        """Whether a tile of these rows and depth never straddles two dimensions of its input."""
        assert factor.load is not None
        for axes, extent in zip((self.free_axes(factor), self.k), tile, strict=True):
            places = [i for i in factor.load.indices if set(self.stage.axes_of(i)) & set(axes)]
            if len(places) > 1 and self.stage.size(axes[-1:]) % extent:
                return False
        return True


def _is_stepped_by(load: Load, axis: object, stage: Stage) -> bool:
    """Whether the last dimension is dense, and no window or shift puts the axis out of step."""
    if load.buffer.strides is not None and load.buffer.strides[-1] != 1:
        return False
    kinds = {other in stage.reduced for other in stage.axes_of(load.indices[-1])}
    return axis in stage.axes_of(load.indices[-1]) and len(kinds) == 1


def _pitches(buffer: Buffer) -> list[int | None]:
    """In bytes, and None where symbolic. Of a dense buffer, the others are multiples of a row's."""
    strides = buffer.shape[1:][-1:] if buffer.strides is None else buffer.strides[:-1]
    known = map(make.constant_of, strides)
    return [None if stride is None else stride * buffer.dtype.bytes for stride in known]


def has_aligned_rows(buffer: Buffer, assumes_aligned: bool) -> bool:
    """Whether TMA can store to it."""
    length = make.constant_of(buffer.shape[-1]) if buffer.shape else 1
    sizes = [*_pitches(buffer), None if length is None else length * buffer.dtype.bytes]
    return all(assumes_aligned if size is None else size % _VECTOR_BYTES == 0 for size in sizes)


def forms_of(contraction: Contraction) -> list[Form]:
    """With all that can be fused; and, if that differs, with only the last of the rows' axes."""
    stage = contraction.stage

    def fusable(axes: Axes) -> int:
        """Only the first of the axes that become one may be symbolic."""
        count = 1
        while count < len(axes) and stage.is_constant(axes[-count:]):
            count += 1
        return count

    def form(rows: int, columns: int) -> Form:
        c, depth = contraction, fusable(contraction.depth)
        outer = (*c.batch, *c.rows[:-rows], *c.columns[:-columns])
        return Form(
            c, outer, c.rows[-rows:], c.columns[-columns:], c.depth[:-depth], c.depth[-depth:]
        )

    counts = [(fusable(contraction.rows), fusable(contraction.columns)), (1, 1)]
    return [form(*count) for count in dict.fromkeys(counts)]
