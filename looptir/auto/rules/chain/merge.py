"""One kernel for short reductions over a row's parts, some of which have a result for each column.

Flash decoding ends so: a maximum and a sum over the parts, and then each column's weighted sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from looptir.auto.patterns.operator import Operator, power_of_two_above
from looptir.auto.rules.fusion import Member, gather, is_private, merge_rows
from looptir.auto.state import Option, State
from looptir.ir.analysis.reducers import block_updates
from looptir.ir.expr import Var
from looptir.schedule import BlockRV
from looptir.schedule.analysis.locate import position_of

_MOST_PARTS = 256
_IN_ONE_THREAD = 32  # terms
_LOADS_IN_FLIGHT = 16
_MOST_COLUMNS = 1024


def merge_options(state: State, op: Operator) -> Iterator[Option]:
    terms = [op.extents[axis] for axis in op.reduced]
    if len(terms) != 1 or op.runs_along_terms or op.size(op.reduced) > _MOST_PARTS:
        return

    def admits(member: Member) -> bool:
        own = member.op
        is_alike = [own.extents[axis] for axis in own.reduced] == terms and block_updates(own.block)
        is_narrow = len(_columns(member)) <= 1 and own.size(_columns(member)) <= _MOST_COLUMNS
        return is_narrow and (own.is_map or bool(is_alike))

    group = gather(state, op, admits)
    group += list(filter(admits, _last_readers(state, group)))
    if widths := [x.op.size(_columns(x)) for x in group if x.op.reduced and _columns(x)]:
        threads = max(min(power_of_two_above(max(widths)), 256), 32)
        why = "the parts are few, so one launch costs more than all of the reductions"
        text = f"{threads} threads merge the parts of each row"
        yield Option("merge", text, why, partial(_schedule, group=group, threads=threads))


def _last_readers(state: State, group: Sequence[Member]) -> Iterator[Member]:
    """The operators just after the group that read it by rows, wherever they store those."""
    results, nests = {member.op.output for member in group}, state.nests()
    for nest in nests[position_of(nests, state.nest_of(group[-1].op.block)) + 1 :]:
        op = state.open_operator(nest)
        if op is None or not op.is_map:
            return
        rows = {x.indices[: len(group[0].rows)] for x in op.loads if x.buffer in results}
        if rows != {axes := tuple(op.extents)[: len(group[0].rows)]}:
            return
        yield Member(op, axes)


def _columns(member: Member) -> list[Var]:
    return [axis for axis in member.columns if axis not in member.op.reduced]


def _schedule(state: State, group: Sequence[Member], threads: int) -> BlockRV:
    sch = state.sch
    for member in group:
        buffer = member.op.output
        own = (
            [index for index in load.indices if index not in reader.rows]
            == _columns(reader) * bool(_columns(member))
            for reader in group
            for load in reader.accesses
            if load.buffer is buffer
        )
        if is_private(state, buffer, group) and (not _columns(member) or all(own)):
            sch.set_scope(state.handle(member.op.block), 0, "local")
    rows, loops = merge_rows(state, group)
    shares = []
    for member, own_loops in zip(group, loops, strict=True):
        count = member.op.size(member.op.reduced)
        if _columns(member) or count > _IN_ONE_THREAD:
            shares.append(sch.split(own_loops.pop(0), [None, threads])[1])
        for terms in own_loops:
            sch.unroll(sch.split(terms, [None, min(count, _LOADS_IN_FLIGHT)])[1])
    for loop in shares:
        sch.bind(loop, "threadIdx.x")
    sch.bind(state.fuse(rows), "blockIdx.x")
    return state.handle(group[0].op.block)
