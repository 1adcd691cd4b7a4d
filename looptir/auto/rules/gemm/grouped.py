"""A grouped GEMM becomes a dense batch of tiles, for the GEMM rules, and a scatter of rows."""

from __future__ import annotations

from looptir.auto.patterns.operator import Operator, blocks_in, estimate, loops_in
from looptir.auto.rules.fusion import epilogue_of
from looptir.auto.state import State, accepted
from looptir.ir import visit
from looptir.ir.analysis.gemm import find_gemms
from looptir.ir.expr import Buffer, Load
from looptir.ir.stmt import Block, If, Let, Stmt, Store
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.ragged import read_ragged_sum


def pad_ragged_gemms(state: State) -> None:
    for nest in filter(state.is_open, state.nests()):
        if not visit.loads(*(x.extent for x in loops_in(nest))) and not _names_data(nest):
            continue
        try:
            ragged = read_ragged_sum(state.sch.func, nest)
        except Refusal:
            continue
        if any(find_gemms(nest)):
            usual = estimate(ragged.rows) / estimate(ragged.group.extent)
            sizes = (64, 128) if state.target.limits else (4, 12, 24, 48, 96)
            # Groups vary, and one that spills into a second tile loads its weights twice.
            rows = next((size for size in sizes if usual <= 0.75 * size), sizes[-1])
            accepted(state.sch.pad_ragged, state.handle(blocks_in(nest)[0]), rows)


def _names_data(nest: Stmt) -> bool:
    return any(isinstance(x, Let) and not x.var.dtype.is_float for x in visit.walk(nest))


def row_scatter(state: State, tiles: Buffer) -> Block | None:
    """The block that alone reads a batch of tiles, and copies some rows to where data say."""
    readers = [] if state.is_parameter(tiles) else state.readers(tiles)
    blocks = blocks_in(readers[0]) if len(readers) == 1 and state.is_open(readers[0]) else []
    match blocks:
        case [Block(axes=axes, body=If(_, Store(_, at, Load(source, indices)), None)) as block]:
            is_copy = source is tiles and indices == tuple(axis.var for axis in axes)
            if is_copy and len(axes) == 3 and at[-1] is indices[-1] and visit.loads(*at):
                return block
    return None


def is_ragged(state: State, op: Operator) -> bool:
    return row_scatter(state, [op, *epilogue_of(state, op)][-1].output) is not None
