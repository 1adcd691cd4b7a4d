"""From a GEMM to what the cost models take, and from their times to options."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from looptir.auto.cost.gemm import LAUNCH, Shape, rates_of
from looptir.auto.diagnostics.tensor_cores import type_obstacle
from looptir.auto.patterns.contraction import Factor, OperandMapping, mappings_of, read_contraction
from looptir.auto.patterns.operator import Operator, elements, operations
from looptir.auto.rules.fusion import epilogue_of
from looptir.auto.rules.gemm.steps import Staging
from looptir.auto.state import Option, State
from looptir.ir import visit
from looptir.ir.lowered.limits import Limits
from looptir.schedule import BlockRV

# The tiers of timed options, in the order to try them. Within one, the fastest goes first.
TIERS = DUAL_GEMM, TENSOR_CORES, CUDA_CORES = "", "tensor cores", "CUDA cores"
_FREE_OPERATIONS = 8  # of an epilogue: a bias and casts, as in the kernels that were fitted
_LATE_LOAD = 10  # what an epilogue's load of a whole tile costs, in operations
_GPU_LEVELS = (4096, 256)  # Each level takes a tile of registers, so short sums go without.


@dataclass(frozen=True)
class Operands:
    """How both operands reach the GEMM."""

    mapping: OperandMapping
    stagings: tuple[Staging, ...]
    shape: Shape  # as the GEMM's own kernel sees it
    microseconds: float  # of the kernels that store them first
    note: str  # for an option's description


def gemm_operands(state: State, op: Operator, on_tensor_cores: bool = True) -> list[Operands]:
    """For each mapping of a contraction whose types suit, with both operands loaded in place."""
    contraction = read_contraction(op)
    if contraction is None or (on_tensor_cores and type_obstacle(state, contraction)):
        return []
    epilogue = epilogue_of(state, op)
    return [_in_place(mapping, epilogue) for mapping in mappings_of(contraction)]


def _in_place(mapping: OperandMapping, epilogue: list[Operator]) -> Operands:
    size, factors = mapping.op.size, mapping.contraction.factors
    stagings = tuple(Staging(mapping.runs_along_k(factor)) for factor in factors)
    shape = Shape(
        *(size(mapping.m), size(mapping.n), size(mapping.k), size(mapping.outer)),
        item_bytes=factors[0].dtype.bytes,
        out_bytes=(epilogue[-1] if epilogue else mapping.op).output.dtype.bytes,
        a_along_k=stagings[0].along_k,
        b_along_k=stagings[1].along_k,
        straddles=mapping.has_misaligned_rows,
        taps=size(mapping.outer_k),
        epilogue_operations=max(sum(map(_epilogue_operations, epilogue)) - _FREE_OPERATIONS, 0),
    )
    return Operands(mapping, stagings, shape, 0.0, mapping.note)


def _epilogue_operations(op: Operator) -> int:
    whole = sum(len(op.axes_of(load)) == len(op.extents) for load in op.loads)
    return operations(op.store.value) + _LATE_LOAD * max(whole - 1, 0)


def operand_choices(own: Operands, limits: Limits, k_last: bool = False) -> Iterator[Operands]:
    """Each operand is loaded in place, as in `own`, or repacked first by a kernel of its own."""
    op, factors = own.mapping.op, own.mapping.contraction.factors
    # A window would be stored once for each of its taps, and an expert for each of its tiles.
    choices = [
        [staging]
        if x.is_window or _repeats_matrices(op, x)
        else [staging, Staging(staging.along_k or k_last, is_stored=True)]
        for x, staging in zip(factors, own.stagings, strict=True)
    ]
    for a, b in itertools.product(*choices):
        stored = [x for x, staging in zip(factors, (a, b), strict=True) if staging.is_stored]
        sizes = (op.size(x.axes) * x.dtype.bytes for x in stored)
        time = sum(LAUNCH + 2.5 * size / rates_of(limits).dram for size in sizes)
        names = " and ".join(sorted(("left", "right")[x.position] for x in stored))
        note = own.note + f", {names} factor stored first" * bool(names)
        straddles = own.shape.straddles and len(stored) < 2
        shape = replace(own.shape, a_along_k=a.along_k, b_along_k=b.along_k, straddles=straddles)
        yield Operands(own.mapping, (a, b), shape, time, note)


def _repeats_matrices(op: Operator, factor: Factor) -> bool:
    selected = (x for x in visit.loads(factor.value) if visit.loads(*x.indices))
    columns = any(axis is op.spatial[-1] for axis in factor.axes)
    return columns and any(op.size(op.axes_of(x)) > elements(x.buffer) for x in selected)


def timed_option(
    state: State, family: str, text: str, time: float, tiles: int, apply: Callable[[State], BlockRV]
) -> Option:
    """On tensor cores. What comes before the family's first comma names the rule."""
    why = (
        f"the model predicts {time:.1f} µs, with {tiles} tiles for {state.limits.sm_count} SMs, "
        "which is the least of the schedules that were not refused"
    )
    rule, tier = family.partition(",")[0], TENSOR_CORES
    return Option(family, text, why, apply, 1, time, rule, tier, _GPU_LEVELS)
