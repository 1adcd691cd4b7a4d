"""What the tensor-core schedules of a chain share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from looptir.auto.cost.chain_tiles import ChainShape
from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.operator import ceil_div, estimate
from looptir.auto.rules.chain.fuse import Fused, load_operand, own_loops
from looptir.auto.state import State, accepted
from looptir.ir import visit
from looptir.ir.dtype import FLOAT32
from looptir.ir.expr import Buffer
from looptir.ir.layout import swizzle
from looptir.ir.stmt import FAST_MATH
from looptir.schedule import BlockRV, LoopRV


def suits_tensor_cores(state: State, chain: Chain) -> bool:
    """The weights must have 16 bits, as only then do they lie in registers as an operand does."""
    for each in chain.scores:
        a, b = each.resident.dtype, each.streamed.dtype
        is_fp8 = a.is_fp8 and b.is_fp8 and state.limits.has_fp8_mma
        if each.op.output.dtype != FLOAT32 or not (
            is_fp8 or (a == b and a.is_float and a.bits == 16)
        ):
            return False
    return all(
        sink.op.output.dtype == FLOAT32
        and sink.streamed.dtype == sink.weights
        and sink.weights.bits == 16
        for sink in chain.sinks
        if sink.streamed and sink.weights
    )


def narrowest_bytes(chain: Chain) -> int:
    return min(each.resident.dtype.bytes for each in chain.scores)


def shape_of(chain: Chain) -> ChainShape:
    step = 32 // narrowest_bytes(chain)
    depths = [
        ceil_div(estimate(x.depth), step) * step * x.resident.dtype.bytes for x in chain.scores
    ]
    widths = [ceil_div(estimate(x.width), 16) * 16 for x in chain.sinks if x.width]
    streams = [*zip(depths, (x.streamed for x in chain.scores), strict=True)]
    streams += zip(
        (2 * n for n in widths), (x.streamed for x in chain.sinks if x.streamed), strict=True
    )
    by_source = {(x.factor.load.buffer if x.factor.load else x): size for size, x in streams}
    return ChainShape(
        batch=chain.size(*chain.batch, *chain.group),
        group=chain.size(*chain.group),
        rows=chain.size(chain.row),
        keys=chain.size(chain.key),
        repeats=chain.size(*chain.outer_keys),
        depths=tuple(depths),
        widths=tuple(widths),
        key_bytes=sum(by_source.values()) if len(chain.scores) > 1 else sum(n for n, _ in streams),
        is_masked=chain.has_index_mask,
    )


def keep_in_registers(state: State, fused: Fused, group: LoopRV) -> None:
    """Everything that the kernel computes, and what it reads of each row in every step."""
    sch = state.sch
    own = {state.output(block) for block in fused.private}
    for block in fused.private:
        sch.set_scope(block, 0, "fragment")
    for buffer, readers in side_inputs(state, fused, along_keys=False).items():
        if buffer not in own:
            sch.compute_at(state.cache_read(readers, buffer, "fragment"), group, index=0)


def side_inputs(state: State, fused: Fused, along_keys: bool) -> dict[Buffer, list[BlockRV]]:
    """The stages' inputs that change only from row to row, or only from key to key."""
    found: dict[Buffer, list[BlockRV]] = {}
    others: set[Buffer] = set()
    for block in fused.stages:
        node = state.node(block)
        element = visit.own_exprs(node.body)[:-1]
        row, key = (
            (visit.variables(x) for x in element[-2:]) if len(element) > 1 else (set(), set())
        )
        wanted, unwanted = (key, row) if along_keys else (row, key)
        is_tile = len(own_loops(state, fused, block)) > 1
        for load in (x for x in visit.mentions_in(node) if x.buffer.scope == "global"):
            is_vector = (
                is_tile and bool(load.indices) and visit.variables(load.indices[-1]) == wanted
            )
            if (
                is_vector
                and not visit.variables(load) & unwanted
                and not visit.loads(*load.indices)
            ):
                found.setdefault(load.buffer, []).append(block)
            else:
                others.add(load.buffer)
    return {b: list(dict.fromkeys(blocks)) for b, blocks in found.items() if b not in others}


def load_shared(
    state: State, fused: Fused, readers: Sequence[BlockRV], buffer: Buffer, loop: LoopRV
) -> tuple[BlockRV, LoopRV]:
    """A swizzled copy of an operand's tile, and the outer of its two loops."""
    sch, copy = state.sch, load_operand(state, fused, readers, buffer, "shared", loop, index=0)
    rows, columns = sch.get_loops(copy)[-2:]
    span = math.gcd(estimate(sch.get(columns).extent) * buffer.dtype.bytes, 128)
    sch.set_layout(copy, ("write", 0), swizzle(max(span, 32)))
    return copy, rows


def finish(state: State, chain: Chain, fused: Fused, group: LoopRV) -> None:
    """Skip masked tiles, and approximate where rounding the scores has cost as much already."""
    if chain.has_exponential:
        state.sch.annotate(group, FAST_MATH, 1)
    if fused.step is not None and chain.may_skip_keys:
        accepted(state.sch.narrow, fused.step)
