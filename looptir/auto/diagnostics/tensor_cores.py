"""Why a GEMM cannot have tensor cores, and what would change that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.contraction import Contraction, is_batch_of_tiny, read_contraction
from looptir.auto.patterns.operator import as_operator, blocks_in, estimate, loops_in
from looptir.auto.state import State
from looptir.intrin.tensor_core.types import GemmTypes
from looptir.ir import make, visit
from looptir.ir.analysis.gemm import FoundGemm, find_gemms, multiply_add, operands_of
from looptir.ir.dtype import FLOAT16, FLOAT32, DType
from looptir.ir.errors import BuildError
from looptir.ir.expr import Cast
from looptir.ir.stmt import TENSORIZE, Stmt, Store, annotation, is_marked
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.ragged import read_ragged_sum

Obstacle = tuple[str, str]  # a cause, and its cure


def type_obstacle(state: State, contraction: Contraction) -> Obstacle | None:
    """The cause and the cure, if the types rule tensor cores out."""
    return _of_types(state, contraction.a.dtype, contraction.b.dtype, contraction.op.output.dtype)


def chain_obstacles(state: State, chain: Chain) -> dict[str, Obstacle]:
    """The same for each of its GEMMs that has one, by name."""
    gemms = [each.streamed for each in chain.scores] + [each.streamed for each in chain.sinks]
    found = {x.mapping.op.name: type_obstacle(state, x.mapping.contraction) for x in gemms if x}
    return {name: obstacle for name, obstacle in found.items() if obstacle}


def _of_types(state: State, a: DType, b: DType, out: DType) -> Obstacle | None:
    try:
        GemmTypes(a, b, out).check("mma", fp8_outputs=(FLOAT32,))
    except BuildError:
        cause = f"no tensor core multiplies {a} by {b} into {out}"
        if out.is_float:
            return cause, "cast both inputs to float16 or to bfloat16, and sum in float32"
        return cause, "use int8 or uint8 inputs, and sum in int32"
    if a == FLOAT32 and not state.allows("allow_tf32"):
        return (
            "its inputs are float32, which tensor cores would round",
            f'cast them to {FLOAT16} or bfloat16, as lt.compile(func, precision="float16") does, '
            'or accept tf32\'s 10 bits with func.with_attr("allow_tf32", True)',
        )
    if a.is_fp8 and not state.limits.has_fp8_mma:
        cause = f"{state.limits.arch} has no fp8 tensor cores"
        return cause, "cast the inputs to float16, or build for sm_89 or newer"
    return None


def lost_tensor_cores(
    state: State, nest: Stmt, kernel: Stmt, refusals: Sequence[str], chain: Chain | None
) -> tuple[str, ...]:
    """A message for each GEMM that `kernel`, which `nest` became, runs on CUDA cores."""
    if state.target.limits is None:
        return ()
    tags = (str(annotation(block, TENSORIZE) or "tma") for block in blocks_in(kernel))
    if as_operator(nest) and not all(tag.startswith("tma") for tag in tags):
        return ()
    if chain:
        return tuple(_message(name, [x]) for name, x in chain_obstacles(state, chain).items())
    inside = {block.uid for block in blocks_in(kernel)}
    neighbours = [s.block for s in state.open_operators() if s.block.uid in inside]
    nests = {id(each): each for each in (nest, *map(state.nest_of, neighbours))}
    losses = (loss for each in nests.values() for loss in _losses(state, each, refusals))
    return tuple(dict.fromkeys(_message(*loss) for loss in losses))


def _message(name: str, obstacles: Sequence[Obstacle]) -> str:
    causes, cures = zip(*obstacles, strict=True)
    why = ", and ".join(causes)
    return f'the GEMM "{name}" runs on CUDA cores, since {why}; {"; and ".join(cures)}'


def _losses(
    state: State, nest: Stmt, refusals: Sequence[str]
) -> Iterator[tuple[str, list[Obstacle]]]:
    op = as_operator(nest)
    found = [gemm for gemms in find_gemms(nest) for gemm in list(filter(_is_large, gemms))[:1]]
    if op and (contraction := read_contraction(op)):
        obstacle = type_obstacle(state, contraction)
        # A scale beside a widened input makes it seem wide.
        if not obstacle or not found or not found[0].term.scales or _of_inputs(state, found[0]):
            yield op.name, [obstacle or _of_refusals(refusals)]
            return
    for gemm in found:
        block = gemm.around.block
        obstacles = [_of_inputs(state, gemm), *_of_term(gemm), *_of_nest(state, nest, gemm)]
        name = block.name if block else gemm.store.buffer.name
        yield name, [each for each in obstacles if each] or [_UNREAD]


def _is_large(found: FoundGemm) -> bool:
    batch, *sides = (math.prod(map(estimate, extents)) for extents in found.extents)
    return not is_batch_of_tiny(sides, batch)


_UNREAD = (
    "it is not written as one update of a sum over whole loops",
    "give rows, columns and terms each a loop of its own, start the sum before its loops, and "
    "write C[i, j] += A[i, k].astype(dtype) * B[k, j].astype(dtype)",
)


def _of_refusals(refusals: Sequence[str]) -> Obstacle:
    cause = f"its tensor-core schedules were refused ({refusals[0] if refusals else 'none fits'})"
    return cause, "compute it in a function of its own, on dense parameters that bare axes index"


def _of_inputs(state: State, found: FoundGemm) -> Obstacle | None:
    a, b = operands_of(found.term.a, found.term.b)
    value = found.store.value
    return _of_types(
        state, a.dtype, b.dtype, (value.value if isinstance(value, Cast) else value).dtype
    )


def _of_term(found: FoundGemm) -> Iterator[Obstacle]:
    store, term = found.store, found.term
    if isinstance(store.value, Cast):
        wide = store.value.value.dtype
        yield (
            f"its sum is rounded to {store.buffer.dtype} after each term",
            f"sum in a {wide} buffer, and cast that afterwards",
        )
    elif term.is_rounded:
        yield (
            "its term is not a plain product in the type of the sum",
            "write C[...] += A[...].astype(dtype) * B[...].astype(dtype), with C's dtype, "
            "or use ops.matmul or ops.einsum",
        )
    elif not term.scales and multiply_add(store) is None:
        yield (
            "its update does more than add one product",
            "add each product to a sum of its own, as C[...] += a * b, and start or combine the "
            "sums outside their loops",
        )
    if any(visit.variables(scale) & found.depth for scale in term.scales):
        yield (
            "its term has a third factor or a condition, which changes along the sum",
            "apply that to one of the two inputs, and cast the result back to the input's type",
        )
    if any(found.depth.isdisjoint(visit.variables(scale)) for scale in term.scales):
        yield (
            "each of its terms is scaled or selected",
            "sum the bare products into a buffer, and scale or select from that afterwards",
        )
    if any(load.buffer is store.buffer for load in visit.loads(term.a, term.b)):
        yield (
            f"a factor reads {store.buffer.name}, which holds its sums",
            "if no term needs an earlier result, sum into another buffer",
        )


def _of_nest(state: State, nest: Stmt, found: FoundGemm) -> Iterator[Obstacle]:
    own = "give it a nest of its own, with one plain loop for each axis"
    if any(map(is_marked, loops_in(nest))):
        yield "its loops are already scheduled", own
        return
    extents = dict(found.around.extents)
    if any(visit.loads(x) for var, x in extents.items() if var not in found.depth):
        try:
            read_ragged_sum(state.sch.func, nest)
        except Refusal as refusal:
            yield (
                f"data bound its results, and it is no grouped GEMM: {refusal.why}",
                refusal.instead,
            )
            return
    ragged = (
        make.less(var, x) for var, x in extents.items() if visit.variables(x) & extents.keys()
    )
    tests = [visit.variables(test) for test in (*found.around.conditions, *ragged)]
    if any(found.depth.isdisjoint(used) for used in tests):
        yield (
            "a condition or a loop's bound leaves some of its results out",
            "compute the whole GEMM into a buffer, and test the condition where that is read",
        )
    if any(found.depth & used for used in tests):
        yield (
            "a condition or a loop's bound leaves some of its terms out",
            "sum all terms, with T.if_then_else(condition, A[...], 0) as one factor",
        )
    starts = sum(block.init is not None for block in blocks_in(nest))
    if not tests and sum(isinstance(node, Store) for node in visit.walk(nest)) > starts + 1:
        yield (
            "its nest holds other statements",
            f"{own}, its start before them, and an element of a buffer for each result",
        )
