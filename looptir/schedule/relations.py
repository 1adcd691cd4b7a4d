"""How blocks stand to one another, and to the loops around them."""

from __future__ import annotations

from looptir.ir import visit
from looptir.ir.stmt import Block, For, Stmt
from looptir.schedule.locate import Located


def top_blocks(stmt: Stmt) -> list[Block]:
    """`stmt` if it is a block, or else the nearest blocks beneath it."""
    if isinstance(stmt, Block):
        return [stmt]
    return [block for child in visit.children(stmt) for block in top_blocks(child)]


def loops_around(found: Located[Block]) -> list[For]:
    """Outermost first, up to the enclosing block."""
    loops: list[For] = []
    for outer in found.path[:-1]:
        if isinstance(outer, Block):
            loops.clear()
        elif isinstance(outer, For):
            loops.append(outer)
    return loops


def producers(found: Located[Block]) -> list[Block]:
    earlier, _ = _siblings(found)
    used = {*visit.buffers_read(found.node), *visit.buffers_written(found.node)}
    return [block for block in earlier if used.intersection(visit.buffers_written(block))]


def consumers(found: Located[Block]) -> list[Block]:
    _, later = _siblings(found)
    written = set(visit.buffers_written(found.node))
    return [
        block
        for block in later
        if written.intersection([*visit.buffers_read(block), *visit.buffers_written(block)])
    ]


def outputs(scope: Block) -> list[Block]:
    blocks = top_blocks(scope.body)
    return [block for block in blocks if set(visit.block_writes(block)) - set(scope.allocs)]


def _siblings(found: Located[Block]) -> tuple[list[Block], list[Block]]:
    """The other blocks of its scope: those before it, and those after."""
    scopes = [stmt for stmt in found.path[:-1] if isinstance(stmt, Block)]
    if not scopes:
        return [], []
    blocks = [block for part in visit.children(scopes[-1]) for block in top_blocks(part)]
    position = [block.uid for block in blocks].index(found.node.uid)
    return blocks[:position], blocks[position + 1 :]
