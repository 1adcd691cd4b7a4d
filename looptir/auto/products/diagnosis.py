"""Why a product cannot have tensor cores, and what would change that."""

from __future__ import annotations

from collections.abc import Sequence

from looptir.auto.products.analysis import Contraction, read_contraction
from looptir.auto.stages import Stage, as_stage, blocks_in
from looptir.auto.work import Work
from looptir.intrin.ptx.tensor_types import ProductTypes
from looptir.ir.analysis.products import factors_of
from looptir.ir.analysis.reducers import as_update
from looptir.ir.dtype import FLOAT16, FLOAT32
from looptir.ir.errors import BuildError
from looptir.ir.expr import TRUE, Binary, Cast, Load
from looptir.ir.stmt import TENSORIZE, Block, Stmt, Store, annotation

ALLOW_TF32 = "allow_tf32"
_FP8_FROM = 89


def type_obstacle(work: Work, contraction: Contraction) -> tuple[str, str] | None:
    """The cause and the cure, if the types rule tensor cores out."""
    a, b, out = contraction.a.dtype, contraction.b.dtype, contraction.stage.output.dtype
    try:
        ProductTypes(a, b, out).check("mma", fp8_outputs=(FLOAT32,))
    except BuildError:
        cause = f"no tensor core multiplies {a} by {b} into {out}"
        if out.is_float:
            return cause, "cast both inputs to float16 or to bfloat16, and sum in float32"
        return cause, "use int8 or uint8 inputs, and sum in int32"
    if a == FLOAT32 and not work.allows(ALLOW_TF32):
        return (
            "its inputs are float32, which tensor cores would round",
            f'cast them to {FLOAT16} or bfloat16, as lt.compile(func, precision="float16") does, '
            f'or accept tf32\'s 10 bits with func.with_attr("{ALLOW_TF32}", True)',
        )
    if a.is_fp8 and work.limits.version < _FP8_FROM:
        cause = f"{work.limits.arch} has no fp8 tensor cores"
        return cause, f"cast the inputs to float16, or build for sm_{_FP8_FROM} or newer"
    return None


def lost_tensor_cores(
    work: Work, nest: Stmt, kernel: Stmt, refusals: Sequence[str]
) -> tuple[str, ...]:
    """A message for each product in `nest`, if the kernel that it became has no tensor cores."""
    tags = (str(annotation(block, TENSORIZE) or "tma") for block in blocks_in(kernel))
    if work.target.limits is None or not all(tag.startswith("tma") for tag in tags):
        return ()
    found = ((block, _obstacle(work, nest, block, refusals)) for block in blocks_in(nest))
    return tuple(
        f'the matrix product "{block.name}" runs on CUDA cores, since {reasons[0]}; {reasons[1]}'
        for block, reasons in found
        if reasons
    )


def _obstacle(
    work: Work, nest: Stmt, block: Block, refusals: Sequence[str]
) -> tuple[str, str] | None:
    plain = _plain_product(block)
    contraction = read_contraction(plain) if plain else None
    if contraction is None:
        return None
    if factors_of(block) is None:
        return (
            "its term is not a plain product in the type of the sum",
            "write C[...] += A[...].astype(dtype) * B[...].astype(dtype), with C's dtype, "
            "or use ops.matmul or ops.einsum",
        )
    if obstacle := type_obstacle(work, contraction):
        return obstacle
    if as_stage(nest) is None or block.predicate != TRUE:
        cause = "its loops are already scheduled, have a condition, or hold other statements"
        return cause, "give it a nest of its own, with one plain loop for each axis"
    cause = f"its tensor-core schedules were refused ({refusals[0] if refusals else 'none fits'})"
    return cause, "give each operand and the result a dense buffer that bare axes index"


def _plain_product(block: Block) -> Stage | None:
    """The block with no condition, and with its term's product as it would have to be written."""
    update = as_update(block.body)
    if update is None or update.op != "+":
        return None
    term, store = update.operand, update.store
    while isinstance(term, Cast):
        term = term.value
    if not isinstance(term, Binary) or term.op != "*":
        return None
    dtype = store.buffer.dtype
    product = Binary("*", *(x if x.dtype == dtype else Cast(dtype, x) for x in (term.a, term.b)))
    total = Store(
        store.buffer, store.indices, Binary("+", Load(store.buffer, store.indices), product)
    )
    return Stage(Block(block.name, block.axes, total), (), total)
