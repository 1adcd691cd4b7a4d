"""Finding the loop or block that a primitive works on, what is around it, and refusing."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from looptir.ir import visit
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.block_info import BlockInfo
from looptir.ir.analysis.verdict import Refuted, Unknown
from looptir.ir.arith import Ranges
from looptir.ir.expr import Buffer, Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    NOTHING,
    TENSORIZE,
    AnnotationValue,
    Block,
    For,
    If,
    Let,
    Seq,
    Stmt,
    annotation,
    while_condition,
    with_annotation,
)
from looptir.schedule.analysis.nest_index import Key, Written, buffers_used, nests_with

Found = TypeVar("Found", bound=Stmt, covariant=True)
Path = tuple[Stmt, ...]  # each statement is a child of the one before
_NAMES_SHOWN = 12
REPLAYING = ContextVar("replaying", default=False)


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """A stored trace is refused only for a step that changes what a valid call computes."""
    token = REPLAYING.set(True)
    try:
        yield
    finally:
        REPLAYING.reset(token)


class Refusal(Exception):
    """Raised by a primitive. `Schedule` turns it into a `ScheduleError` that names the call."""

    def __init__(self, at: Stmt | None, why: str | Refuted | Unknown, instead: str) -> None:
        super().__init__(why)
        self.at = at
        self.why = why if isinstance(why, str) else why.why
        self.unproved = isinstance(why, Unknown)
        self.instead = instead


@dataclass(frozen=True)
class Located(Generic[Found]):
    """A statement of a function, with the path from the root block down to it."""

    func: PrimFunc
    node: Found
    path: Path

    @property
    def site(self) -> Site:
        return Site.of(self.func, self.path)

    @property
    def opened_site(self) -> Site:
        return Site.opened_at(self.func, self.path)

    @property
    def info(self: Located[Block]) -> BlockInfo:
        return BlockInfo(self.node, self.opened_site)

    @property
    def ranges(self) -> Ranges:
        """Of the loops and axes around it. Local names stay as the script has them."""
        around = (outer for outer in self.path[:-1] if isinstance(outer, For | Block))
        return functools.reduce(Site.opened, around, Site.of(self.func)).loop_ranges

    @property
    def scope(self) -> Located[Block]:
        """The nearest block around it."""
        depth = max(n for n, outer in enumerate(self.path[:-1]) if isinstance(outer, Block))
        return block_at(self.func, self.path[: depth + 1])

    @property
    def loops(self) -> list[For]:
        """Those around it, outermost first, up to its scope."""
        inner = itertools.takewhile(lambda outer: not isinstance(outer, Block), self.path[-2::-1])
        return [outer for outer in inner if isinstance(outer, For)][::-1]

    def blocks(self, *wanted: Key) -> Iterator[Located[Block]]:
        """The nearest beneath it, in order; with `wanted`, only in the nests that hold those."""
        is_indexed = wanted and isinstance(self.node, Seq) and self.node is self.func.body.body
        for child in nests_with(self.func, *wanted) if is_indexed else visit.children(self.node):
            path = (*self.path, child)
            if isinstance(child, Block):
                yield Located(self.func, child, path)
            else:
                yield from Located(self.func, child, path).blocks(*wanted)

    def replaced_by(self, new: Stmt, allocs: Iterable[Buffer] = ()) -> PrimFunc:
        return with_root(self.func, visit.replace_at(self.path, new), allocs)

    def annotated(self, key: str, value: AnnotationValue | None) -> PrimFunc:
        node = self.node
        assert isinstance(node, For | Block)
        annotations = with_annotation(node.annotations, key, value)
        return self.replaced_by(replace(node, annotations=annotations))


def find_loop(func: PrimFunc, var: Var) -> Located[For]:
    path = path_in(func, var, lambda stmt: isinstance(stmt, For) and stmt.var is var)
    if not path or not isinstance(loop := path[-1], For):
        why = f"an earlier step replaced loop {var.name}"
        raise Refusal(None, why, "use the loops that step returned, or ask get_loops again")
    return Located(func, loop, path)


def find_block(func: PrimFunc, uid: int) -> Located[Block]:
    path = path_in(func, uid, lambda stmt: isinstance(stmt, Block) and stmt.uid == uid)
    if not path or not isinstance(block := path[-1], Block):
        raise Refusal(None, "an earlier step removed this block", "ask get_block again")
    return Located(func, block, path)


def find(func: PrimFunc, target: Var | int) -> Located[For | Block]:
    return find_loop(func, target) if isinstance(target, Var) else find_block(func, target)


def block_named(func: PrimFunc, name: str) -> Block:
    nearby = [func.body, *(stmt for nest in nests_with(func, name) for stmt in visit.walk(nest))]
    matches = [stmt for stmt in nearby if isinstance(stmt, Block) and stmt.name == name]
    if not matches:
        names = list(dict.fromkeys(s.name for s in visit.walk(func.body) if isinstance(s, Block)))
        shown = ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
        raise Refusal(None, f'no block is named "{name}"', f"one of {shown}")
    if len(matches) > 1:
        why = f'{len(matches)} blocks are named "{name}"'
        raise Refusal(matches[1], why, "keep the handles that steps return, or rename one")
    return matches[0]


def open_loop(func: PrimFunc, var: Var) -> Located[For]:
    """A loop that may still be changed."""
    found = find_loop(func, var)
    if while_condition(found.node):
        why = "each iteration of a `while` loop decides whether there is another"
        raise Refusal(found.node, why, "name a `for` loop around it or inside it")
    require_unsealed(found.path)
    return found


def open_block(func: PrimFunc, uid: int) -> Located[Block]:
    """A block that may still be changed, and is not the root."""
    found = find_block(func, uid)
    if found.node is func.body:
        raise Refusal(None, "the root block is the function's body", "name a block inside it")
    require_unsealed(found.path)
    return found


def require_unsealed(path: Sequence[Stmt]) -> None:
    for outer in path[:-1]:
        if isinstance(outer, Block) and (name := annotation(outer, TENSORIZE)):
            why = f'it is inside block "{outer.name}", which now stands for the intrinsic {name}'
            raise Refusal(path[-1], why, "take this step before tensorize")


def path_in(func: PrimFunc, key: Key, wanted: Callable[[Stmt], bool]) -> Path:
    """`path_to` from the root, for a statement whose nest holds `key`."""
    root = func.body
    for nest in nests_with(func, key):
        if below := visit.path_to(nest, wanted):
            return (root, *([] if nest is root.body else [root.body]), *below)
    return (root,) if wanted(root) else ()


def common_path(paths: Iterable[Path]) -> Path:
    depths = zip(*paths, strict=False)
    shared = itertools.takewhile(lambda stmts: all(stmt is stmts[0] for stmt in stmts), depths)
    return tuple(stmts[0] for stmts in shared)


def own_nest(path: Path) -> Path:
    """The path to the outermost loop that holds nothing but the last statement, or else `path`."""
    while isinstance(path[-2], For):
        path = path[:-1]
    return path


def block_at(func: PrimFunc, path: Path) -> Located[Block]:
    block = path[-1]
    assert isinstance(block, Block)
    return Located(func, block, path)


def position_of(stmts: Sequence[Stmt], wanted: Stmt) -> int:
    return list(map(id, stmts)).index(id(wanted))


def is_inside(access: Access, block: Block) -> bool:
    return any(around.uid == block.uid for around in access.site.blocks)


def without(path: Path) -> Stmt:
    """The first statement of `path` without the last, and without what that leaves empty."""
    while len(path) > 1 and _only_wraps(path[-2]):
        path = path[:-1]
    return visit.replace_at(path, NOTHING)


def _only_wraps(stmt: Stmt) -> bool:
    return isinstance(stmt, For | Let | If) and len(visit.children(stmt)) == 1


def with_root(func: PrimFunc, root: Stmt, allocs: Iterable[Buffer] = ()) -> PrimFunc:
    """`func` with a new root block, which also allocates `allocs`."""
    assert isinstance(root, Block)
    return replace(func, body=replace(root, allocs=(*root.allocs, *allocs)))


def check_allocatable(func: PrimFunc, shape: Sequence[Expr], at: Stmt) -> None:
    """Refuse a shape that means nothing in the root block, where new buffers are allocated."""
    known = Site.of(func).loop_ranges.sizes.union(p for p in func.params if isinstance(p, Var))
    if not visit.variables(*shape) <= known or visit.loads(*shape):
        why = f"the new buffer's shape ({', '.join(map(str, shape))}) changes as the program runs"
        raise Refusal(at, why, "give the buffer and the loops around it fixed sizes")


def top_blocks(stmt: Stmt) -> list[Block]:
    """`stmt` if it is a block, or else the nearest blocks beneath it."""
    if isinstance(stmt, Block):
        return [stmt]
    return [block for child in visit.children(stmt) for block in top_blocks(child)]


def producers(found: Located[Block]) -> list[Block]:
    used = buffers_used(found.node)
    earlier, _ = _siblings(found, *map(Written, used))
    return [block for block in earlier if used.intersection(visit.buffers_written(block))]


def consumers(found: Located[Block]) -> list[Block]:
    written = set(visit.buffers_written(found.node))
    _, later = _siblings(found, *written)
    return [block for block in later if written.intersection(buffers_used(block))]


def _siblings(found: Located[Block], *wanted: Key) -> tuple[list[Block], list[Block]]:
    """The other blocks of its scope that may hold any of these: those before it, and after."""
    if len(found.path) == 1:
        return [], []
    blocks = [other.node for other in found.scope.blocks(found.node.uid, *wanted)]
    position = [block.uid for block in blocks].index(found.node.uid)
    return blocks[:position], blocks[position + 1 :]
