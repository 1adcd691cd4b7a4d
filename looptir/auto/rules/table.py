"""Which nest comes next, and which rules it is offered to.

A rule takes the state and an operator, and yields options for its kernel, best first; for an
operator that it does not suit, none. To add a rule, write its file and list it here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.contraction import is_padding, read_contraction
from looptir.auto.patterns.operator import Operator, as_operator, loops_in
from looptir.auto.patterns.scans import dependent_kind
from looptir.auto.rules import cpu
from looptir.auto.rules.chain import mma as chain_mma
from looptir.auto.rules.chain import wgmma as chain_wgmma
from looptir.auto.rules.chain.cpu import chain_options
from looptir.auto.rules.chain.cuda_cores import cuda_core_chain_options
from looptir.auto.rules.chain.long_depth import long_depth_options
from looptir.auto.rules.chain.merge import merge_options
from looptir.auto.rules.conv.depthwise import window_options
from looptir.auto.rules.conv.halo import halo_options
from looptir.auto.rules.elementwise import elementwise_options, transpose_options
from looptir.auto.rules.fallback import as_it_is, gpu_fallbacks, is_mapped_to_gpu
from looptir.auto.rules.fusion import epilogue_of
from looptir.auto.rules.gemm.block_scaled import block_scaled_options
from looptir.auto.rules.gemm.dequantize import dequantize_options
from looptir.auto.rules.gemm.mma import cuda_core_options, mma_options
from looptir.auto.rules.gemm.options import DUAL_GEMM, TIERS
from looptir.auto.rules.gemm.wgmma import dual_gemm_options, wgmma_options
from looptir.auto.rules.phases import phase_options
from looptir.auto.rules.ragged import ragged_options
from looptir.auto.rules.reduction.choice import reduction_options
from looptir.auto.rules.scan import cpu_scan_options, gpu_scan_options
from looptir.auto.rules.scatter import are_apart, cpu_scatter_options, gpu_scatter_options
from looptir.auto.state import Option, State, accepted
from looptir.ir import visit
from looptir.ir.stmt import Stmt, is_marked
from looptir.schedule import BlockRV
from looptir.schedule.analysis.scatters import read_scatter

Rule = Callable[[State, Operator], Iterable[Option]]
NestRule = Callable[[State, Stmt], Iterable[Option]]
ChainRule = Callable[[State, Chain], Iterable[Option]]

# Where an operator begins a chain, these come before all others: by predicted time, then in order.
GPU_CHAIN_RULES: tuple[ChainRule, ...] = (
    chain_wgmma.wgmma_options,
    long_depth_options,
    chain_mma.mma_options,
    cuda_core_chain_options,
)
CPU_CHAIN_RULES: tuple[ChainRule, ...] = (chain_options,)
# Options with a predicted time go first, by tier and time. The others keep this order.
GPU_RULES: tuple[Rule, ...] = (
    dual_gemm_options,
    halo_options,
    wgmma_options,
    block_scaled_options,
    dequantize_options,
    mma_options,
    cuda_core_options,
    window_options,
    merge_options,
    reduction_options,
    transpose_options,
    elementwise_options,
)
CPU_RULES: tuple[Rule, ...] = (cpu.gemm_options, cpu.loop_options)
# These take the nest itself, which need not be an operator, and come after all of the above.
GPU_NEST_RULES: tuple[NestRule, ...] = (gpu_scan_options, phase_options, gpu_fallbacks)
CPU_NEST_RULES: tuple[NestRule, ...] = (cpu_scan_options, cpu.fallbacks)

BY_HAND = "by hand"  # the family of the option that keeps a user's own schedule
_SURELY_TILED = 32  # With this many rows and columns, a reduction is not worth the tuner's time.


def next_nest(state: State) -> Stmt | None:
    """GEMMs go first and reductions next, since they take their neighbours in."""

    def priority(nest: Stmt) -> int:
        op = as_operator(nest)
        return 2 if op is None or op.is_map else 0 if read_contraction(op) else 1

    return min(filter(state.is_open, state.nests()), key=priority, default=None)


def options_for(state: State, nest: Stmt) -> list[Option]:
    """In the order to try them."""
    on_gpu = state.target.limits is not None
    rules, nest_rules = (GPU_RULES, GPU_NEST_RULES) if on_gpu else (CPU_RULES, CPU_NEST_RULES)
    fallbacks = [option for rule in nest_rules for option in rule(state, nest)]
    if _is_scheduled(state, nest):
        kept = as_it_is(nest, "its loops were already scheduled")
        return [replace(kept, family=BY_HAND, levels=None), *(fallbacks if on_gpu else ())]
    if (scatter := read_scatter(nest)) and on_gpu:
        return [*gpu_scatter_options(state, scatter), *fallbacks]
    if scatter and not are_apart(state, scatter):
        return [*cpu_scatter_options(state, scatter), *fallbacks]
    if (op := as_operator(nest)) is None:
        return [*(ragged_options(state, nest) if on_gpu else ()), *fallbacks]
    fused = _chain_options(state, op)
    state, op, padding = _with_padding_inlined(state, op)
    found = [option for rule in rules for option in rule(state, op)]
    options, has_epilogue = [], bool(epilogue_of(state, op))
    for option in _ranked(op, found):
        if padding and not option.loads_padding:
            option = replace(option, apply=partial(_after_inlining, padding, option.apply))
        options.append(option if has_epilogue else replace(option, tier=""))
    return [*fused, *options, *fallbacks]


def _chain_options(state: State, op: Operator) -> list[Option]:
    if (chain := state.chain(op)) is None:
        return []
    rules = GPU_CHAIN_RULES if state.target.limits else CPU_CHAIN_RULES
    options = [option for rule in rules for option in rule(state, chain)]
    options.sort(key=lambda option: option.microseconds or math.inf)
    best = options[0].microseconds if options else None
    return [
        replace(x, cost=x.microseconds / best if best and x.microseconds else x.cost, chain=chain)
        for x in options
    ]


def _is_scheduled(state: State, nest: Stmt) -> bool:
    return is_mapped_to_gpu(nest) if state.target.limits else any(map(is_marked, loops_in(nest)))


def _ranked(op: Operator, options: list[Option]) -> Iterator[Option]:
    timed = [(TIERS.index(x.tier), x.microseconds, x) for x in options if x.microseconds]
    timed.sort(key=lambda entry: entry[:2])
    for _, time, option in timed:
        _, best, first = timed[0]
        # A dual GEMM's time is that of both, and the other options do only one of them.
        is_half = first.tier == DUAL_GEMM != option.tier
        yield replace(option, cost=time / (best / 2 if is_half else best))
    gemm = read_contraction(op) if timed else None
    is_tiled = gemm and min(op.size(gemm.rows), op.size(gemm.columns)) >= _SURELY_TILED
    for option in (option for option in options if not option.microseconds):
        yield replace(option, cost=math.inf) if is_tiled else option


def _with_padding_inlined(state: State, op: Operator) -> tuple[State, Operator, Operator | None]:
    """Most rules want zero padding in the operator's loads, so they all see a copy that has it."""
    inputs = {load.buffer for load in op.loads if not state.is_parameter(load.buffer)}
    for producer in (other for other in state.open_operators() if other.output in inputs):
        if len(state.readers(producer.output)) == 1 and is_padding(producer, [op]):
            op, seen = replace(op, padding=frozenset({producer.block.uid})), state.fork()
            if accepted(seen.sch.compute_inline, seen.handle(producer.block)):
                return seen, replace(seen.operator(op.block), original=op), producer
            break
    return state, op, None


def _after_inlining(padding: Operator, apply: Callable[[State], BlockRV], state: State) -> BlockRV:
    state.sch.compute_inline(state.handle(padding.block))
    state.fused += (padding.name,)
    return apply(state)


def subject_of(state: State, nest: Stmt) -> str:
    """What the nest was recognised as."""
    if _is_scheduled(state, nest):
        return "a scheduled nest"
    op = as_operator(nest)
    if op and (contraction := read_contraction(op)):
        return str(contraction)
    kind = dependent_kind(state.sch.func, nest)
    if op is None:
        return kind or "a nest of no known kind"
    if kind:
        return f"{kind}, of {'×'.join(map(str, op.extents.values())) or 1} steps"
    results = "×".join(str(op.extents[axis]) for axis in op.spatial) or "1"
    if op.reduced:
        terms = "×".join(str(op.extents[axis]) for axis in op.reduced)
        return f"a reduction of {terms} terms for each of {results} results"
    gathers = any(visit.loads(*load.indices) for load in op.loads)
    kind = "a gather" if gathers else "a transpose" if op.transposed_loads else "elementwise"
    return f"{kind}, of {results} elements"
