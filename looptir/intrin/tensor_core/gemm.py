"""Reading a GEMM off a tile: what `mma` and `wgmma` share."""

from __future__ import annotations

from dataclasses import dataclass

from looptir.intrin.tensor_core.types import GemmTypes
from looptir.intrin.tile import Mismatch, Tile
from looptir.ir.analysis.gemm import multiply_add
from looptir.ir.arith import Agreement
from looptir.ir.dtype import FLOAT32, DType
from looptir.ir.errors import BuildError
from looptir.ir.expr import Load, Var
from looptir.ir.layout import Fragment


@dataclass(frozen=True, slots=True)
class Operand:
    """A matrix in a buffer. Several loops can make up its rows, as in a convolution."""

    access: Load
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]

    @property
    def dtype(self) -> DType:
        return self.access.dtype

    @property
    def name(self) -> str:
        return self.access.buffer.name


@dataclass(frozen=True, slots=True)
class Gemm:
    """`c[m, n] += a[m, k] * b[n, k]`, however each is stored."""

    a: Operand
    b: Operand
    c: Operand
    m: int
    n: int
    k: int

    @property
    def types(self) -> GemmTypes:
        return GemmTypes(self.a.dtype, self.b.dtype, self.c.dtype)


def read_gemm(tile: Tile, m: int) -> Gemm:
    """The factor with `m` rows becomes `a`. `_goes_second` decides if both have."""
    first, second = _factors(tile)
    if tile.clips:
        raise Mismatch(
            f"the tile is ragged: only the part where {tile.clips[0]} runs",
            "pad_einsum the block before splitting it, so that every tile is whole",
        )
    outputs = tile.loops_of(tile.target)
    ks = tuple(loop for loop in tile.loops if loop not in outputs)
    rows = [tuple(v for v in tile.loops_of(x) if v in outputs) for x in (first, second)]
    is_second = tile.extent(*rows[0]) != m or _goes_second(tile, first, second)
    if is_second and tile.extent(*rows[1]) == m:
        first, second, rows = second, first, rows[::-1]
    for loop in tile.loops:
        uses = sum(loop in tile.loops_of(x) for x in (first, second, tile.target))
        if uses != 2:
            raise Mismatch(
                f"loop {loop.name} indexes {uses} of the three matrices, and not two",
                f"reorder so that {loop.name} is outside the tile",
            )
    written = tile.indices(tile.target)
    same = [var for var in tile.ranges.extents if var not in tile.loops]
    agreement = Agreement(written, written, (tile.ranges, tile.ranges), same)
    if tile.store.buffer in (first.buffer, second.buffer) or not all(
        map(agreement.forces, outputs)
    ):
        raise Mismatch(
            "the accumulator's elements overlap each other or an input",
            "accumulate into a buffer of its own, with cache_write",
        )
    ms, ns = rows
    a, b, c = Operand(first, ms, ks), Operand(second, ns, ks), Operand(tile.target, ms, ns)
    return Gemm(a, b, c, tile.extent(*ms), tile.extent(*ns), tile.extent(*ks))


def _goes_second(tile: Tile, first: Load, second: Load) -> bool:
    """The only one in registers is `a`. Otherwise the result's layout tells, or the outer loop."""
    if first.buffer.is_fragment or second.buffer.is_fragment:
        return not first.buffer.is_fragment
    rows, layout = set(tile.loops_of(tile.target)[:1]), tile.store.buffer.layout
    if isinstance(layout, Fragment):
        rows = set(tile.indices(tile.target)[layout.threads[-1].axis].variables)
    return not rows.isdisjoint(tile.loops_of(second)) and rows.isdisjoint(tile.loops_of(first))


def _factors(tile: Tile) -> tuple[Load, Load]:
    update = multiply_add(tile.store, any_element=True)
    if update and tile.indices(update.old) == tile.indices(tile.target):
        a, b = update.operands
        if isinstance(a, Load) and isinstance(b, Load):
            return a, b
    raise Mismatch(
        "the store does not add a product of two loads to its own element",
        "write C[...] += A[...].astype(dtype) * B[...].astype(dtype), with C's dtype; "
        "move other arithmetic into the blocks that fill A and B",
    )


def check_types(gemm: Gemm, family: str, tf32: bool, fp8_outputs: tuple[DType, ...]) -> None:
    try:
        gemm.types.check(family, fp8_outputs=fp8_outputs)
    except BuildError as error:
        raise Mismatch(str(error), "cast the inputs in the blocks that fill them") from None
    if gemm.a.dtype == FLOAT32 and not tf32:
        raise Mismatch(
            "tensor cores cut float32 inputs to tf32, which keeps 10 bits of the mantissa",
            f'"{family}.tf32", if that is precise enough',
        )
    if tf32 and gemm.a.dtype != FLOAT32:
        raise Mismatch(f"the inputs are {gemm.a.dtype}, not float32", f'"{family}"')


def check_extent(letter: str, found: int, legal: bool, wanted: str) -> None:
    if not legal:
        raise Mismatch(
            f"the tile's {letter} is {found}, and the instruction's is {wanted}",
            f"split so that the {letter} loops in the tile cover {wanted}",
        )
