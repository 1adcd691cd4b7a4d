"""Staging what a block reads or writes in a buffer of another scope."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from looptir.ir.analysis.access import Access, Site, accesses, common_loops
from looptir.ir.analysis.behaviour import Behaviour
from looptir.ir.analysis.dependence import agreement
from looptir.ir.analysis.precedence import prove_covered
from looptir.ir.analysis.region import bounding_box, exact_image, whole
from looptir.ir.analysis.verdict import Proved, Unknown
from looptir.ir.expr import SCOPES, Buffer, Expr, Load
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import TENSORIZE, Block, Seq, Stmt, annotation, seq, statements
from looptir.ir.visit import (
    buffers_read,
    buffers_written,
    children,
    map_children,
    map_exprs,
    redirect,
    replace_at,
    rewrite,
    rewrite_expr,
)
from looptir.schedule.flow import Stretch, require
from looptir.schedule.locate import Refusal, find_block
from looptir.schedule.tiles import (
    Path,
    Tile,
    block_at,
    check_allocatable,
    common_path,
    copy_block,
    outer_guards,
    position_of,
    scoped_site,
    sharing_loops,
    trimmed,
    with_root,
)


def new_cache(func: PrimFunc, buffer: Buffer, scope: str, at: Stmt) -> Buffer:
    if scope not in SCOPES:
        raise Refusal(at, f"{scope!r} is not a storage scope", f"use one of {', '.join(SCOPES)}")
    check_allocatable(func, buffer.shape, at)
    return Buffer(f"{buffer.name}_{scope}", buffer.shape, buffer.dtype, scope)


@dataclass(frozen=True, eq=False)
class Level:
    """The run of sibling statements, at some depth, that holds a group of blocks."""

    func: PrimFunc
    path: Path  # to the sequence, or to the only statement
    stmts: tuple[Stmt, ...]
    first: int
    stretch: Stretch

    @staticmethod
    def around(func: PrimFunc, paths: Sequence[Path]) -> Iterator[Level]:
        """Every level inside the blocks' scope that holds them all, outermost first."""
        shared = common_path(paths)
        for depth in range(len(_scope(paths)), len(shared)):
            holder, path = shared[depth], shared[: depth + 1]
            if _is_sealed(shared[depth - 1]):
                return
            if isinstance(shared[depth - 1], Seq):
                continue
            stmts, first, last = statements(holder), 0, 0
            if isinstance(holder, Seq):
                positions = [position_of(holder.stmts, each[depth + 1]) for each in paths]
                first, last = min(positions), max(positions)
            stretch = Stretch(stmts[first : last + 1], scoped_site(func, path))
            yield Level(func, path, stmts, first, stretch)

    def replaced_by(self, new: Sequence[Stmt], *allocs: Buffer) -> PrimFunc:
        end = self.first + len(self.stretch.stmts)
        body = seq([*self.stmts[: self.first], *new, *self.stmts[end:]])
        return with_root(self.func, replace_at(self.path, body), allocs)


def _is_sealed(stmt: Stmt) -> bool:
    return isinstance(stmt, Block) and annotation(stmt, TENSORIZE) is not None


def _scope(paths: Sequence[Path]) -> Path:
    """The path to the innermost block around all of them that a copy may be put in."""
    shared = common_path([path[:-1] for path in paths])
    depth = next((n for n, stmt in enumerate(shared) if _is_sealed(stmt)), len(shared))
    return shared[: 1 + max(n for n in range(depth) if isinstance(shared[n], Block))]


def _find(func: PrimFunc, uid: int) -> tuple[Block, Path]:
    found = find_block(func, uid)
    if found.node is func.body:
        raise Refusal(None, "the root block holds the whole function", "name a block inside it")
    return found.node, found.path


def _blocks_under(path: Path) -> Iterator[Path]:
    """The paths to the nearest blocks below the last statement of `path`, in order."""
    for child in children(path[-1]):
        if isinstance(child, Block):
            yield (*path, child)
        else:
            yield from _blocks_under((*path, child))


def _uids(paths: Sequence[Path]) -> set[int]:
    return {path[-1].uid for path in paths if isinstance(path[-1], Block)}


def _belongs(access: Access, uids: Collection[int]) -> bool:
    own = isinstance(access.stmt, Block) and access.stmt.uid in uids
    return own or any(block.uid in uids for block in access.site.blocks)


def _listed_readers(func: PrimFunc, uids: Sequence[int], buffer: Buffer) -> list[Path]:
    found = [_find(func, uid) for uid in uids]
    for block, _ in found:
        if buffer not in buffers_read(block):
            why = f'"{block.name}" does not read {buffer.name}'
            raise Refusal(block, why, "leave it out of consumer_blocks")
    return [path for _, path in found]


def _switched(stmt: Stmt, uids: Collection[int], old: Buffer, new: Buffer, *, stores: bool) -> Stmt:
    """`stmt` with the loads of `old` in the blocks `uids`, and maybe the stores, going to `new`."""

    def load(expr: Expr) -> Expr:
        return Load(new, expr.indices) if isinstance(expr, Load) and expr.buffer is old else expr

    def in_place_of_old(order: Sequence[Buffer], used: Sequence[Buffer]) -> tuple[Buffer, ...]:
        both = (each for held in order for each in ((new, old) if held is old else (held,)))
        return tuple(buffer for buffer in both if buffer in used)

    def renumbered(node: Stmt) -> Stmt:
        if not isinstance(node, Block) or old not in node.read_order + node.write_order:
            return node
        reads = in_place_of_old(node.read_order, buffers_read(node))
        writes = in_place_of_old(node.write_order, buffers_written(node))
        return replace(node, read_order=reads, write_order=writes)

    def visit(node: Stmt) -> Stmt:
        if not isinstance(node, Block) or node.uid not in uids:
            changed = map_children(node, visit)
            return node if changed is node else renumbered(changed)
        if stores:
            return redirect(node, old, new)
        return rewrite(map_exprs(node, lambda expr: rewrite_expr(expr, load)), renumbered)

    return visit(stmt)


def cache_read(
    func: PrimFunc, block: int, buffer: Buffer, scope: str, consumers: Sequence[int] | None = None
) -> tuple[PrimFunc, int]:
    """Copy a box around what the readers of `buffer` get into `scope`, and read it from there.

    The copy goes to the outermost place at which it sees the values that they would.
    """
    node, path = _find(func, block)
    cache = new_cache(func, buffer, scope, node)
    paths = _listed_readers(func, consumers, buffer) if consumers else _co_readers(path, buffer)
    uids = _uids(paths)
    refusal = Refusal(node, f"{buffer.name} lives inside the block", "cache it in an inner block")
    for level in Level.around(func, paths):
        stretch = level.stretch
        reads = [a for a in stretch.touching(buffer) if not a.is_write and _belongs(a, uids)]
        if not _exists_at(buffer, reads[0], stretch.site):
            continue
        try:
            _check_unchanged(stretch, reads, node)
        except Refusal as stale:
            refusal = stale
            continue
        copy = copy_block(cache.name, buffer, cache)
        nest = _read_tile(func, stretch.site, reads, cache).around(copy)
        stmts = [_switched(stmt, uids, buffer, cache, stores=False) for stmt in stretch.stmts]
        return level.replaced_by([nest, *stmts], cache), copy.uid
    raise refusal


def _exists_at(buffer: Buffer, access: Access, site: Site) -> bool:
    return buffer in site.allocated or buffer not in access.site.allocated


def _co_readers(path: Path, buffer: Buffer) -> list[Path]:
    """The block, and the readers in its scope with no write of the buffer between it and them."""
    run: list[Path] = []
    found = False
    for other in _blocks_under(_scope([path])):
        holds = any(stmt is other[-1] for stmt in path)
        if buffer in buffers_written(other[-1]):
            if holds:
                return [path]
            if found:
                break
            run = []
        elif holds or buffer in buffers_read(other[-1]):
            run.append(other)
            found |= holds
    return run


def _check_unchanged(stretch: Stretch, reads: Sequence[Access], at: Stmt) -> None:
    """The reads must get what the buffer holds when the stretch begins."""
    buffer = reads[0].buffer
    why = f"a copy of {buffer.name} would be stale: {{}}"
    instead = "use cache_inplace or cache_write, or list fewer consumer_blocks"
    for write in stretch.writes(buffer):
        for read in reads:
            if stretch.precedes(write, read) and not agreement(write, read).impossible:
                name = write.block.name
                raise Refusal(at, why.format(f'"{name}" writes it on the way'), instead)
            require(stretch.before(read, write), at, why, instead)


def _read_tile(func: PrimFunc, site: Site, reads: Sequence[Access], cache: Buffer) -> Tile:
    buffer, ranges = reads[0].buffer, site.loop_ranges
    running = set().union(*(read.site.loop_vars[len(site.loops) :] for read in reads))
    # Threads share the new copy too, unless each has only written its own part of the source.
    if shared := sharing_loops(cache, site.loops) & sharing_loops(buffer, site.loops):
        writes = [
            a for a in accesses(func.body, Site.of(func)) if a.is_write and a.buffer is buffer
        ]
        running |= shared.difference(*(write.variables for write in writes))
    limits = whole(buffer, ranges)
    ever = bounding_box(reads, running.union(site.loop_vars))
    box = bounding_box(reads, running)
    for bounds in (limits, ever):
        box = tuple(trimmed(span, limit, ranges) for span, limit in zip(box, bounds, strict=True))
    tile = Tile.of_box(site, box, keep_unit_loops=True).given(outer_guards(reads, running))
    return tile.within(limits).within(ever)


def cache_write(
    func: PrimFunc, block: int, buffer: Buffer, scope: str, consumers: Sequence[int] | None = None
) -> tuple[PrimFunc, int]:
    """Make the block write a buffer in `scope`, and copy back exactly the elements that it wrote.

    An init that was split off the block goes to the cache too, and `consumers` read it there. The
    copy goes to the outermost place at which nothing else has missed the values.
    """
    node, path = _find(func, block)
    cache = new_cache(func, buffer, scope, node)
    writers = _writing_group(func, node, path, buffer)
    readers = _listed_readers(func, consumers or (), buffer)
    for reader in (p[-1] for p in readers if _uids([p]) - _uids(writers)):
        if buffer in buffers_written(reader):
            why = f"a listed consumer writes {buffer.name} too"
            raise Refusal(reader, why, "leave it out of consumer_blocks")
    uids = _uids([*writers, *readers])
    _check_fed(func, [*writers, *readers], buffer, node)
    refusal = Refusal(node, f"{buffer.name} lives inside the block", "cache it in an inner block")
    for level in Level.around(func, writers):
        stretch = level.stretch
        writes = [write for write in stretch.writes(buffer) if _belongs(write, uids)]
        if not _exists_at(buffer, writes[0], stretch.site):
            continue
        try:
            _check_not_missed(stretch, writes, uids, node)
            tile = _written_tile(stretch, writes, node)
        except Refusal as missed:
            refusal = missed
            continue
        copy = copy_block(cache.name, cache, buffer)
        cached = level.replaced_by([*stretch.stmts, tile.around(copy)], cache)
        return with_root(cached, _switched(cached.body, uids, buffer, cache, stores=True)), copy.uid
    raise refusal


def _needs_old_value(func: PrimFunc, path: Path, buffer: Buffer) -> bool:
    block = block_at(path)
    behaviour = Behaviour(block, Site.of(func, path))
    if buffer not in behaviour.outputs or buffer not in buffers_read(block):
        return False
    started = block.init is None or behaviour.starts_from_zero(behaviour.reduction_depth)
    return not started or bool(behaviour.old_value_reads(buffer))


def _writing_group(func: PrimFunc, block: Block, path: Path, buffer: Buffer) -> list[Path]:
    """The block, after the earlier writers back to the one that starts its elements off."""
    group = [path]
    if _needs_old_value(func, path, buffer):
        for other in _earlier_writers(path, buffer):
            group.insert(0, other)
            if not _needs_old_value(func, other, buffer):
                return group
        why = f'"{block.name}" builds on what {buffer.name} held before, which a new buffer lacks'
        raise Refusal(block, why, "use cache_inplace, which copies the old values in")
    return group


def _earlier_writers(path: Path, buffer: Buffer) -> Iterator[Path]:
    """Latest first, in the block's scope and then in those around it."""
    while len(path) > 1:
        scope = path[: max(n for n, stmt in enumerate(path[:-1]) if isinstance(stmt, Block)) + 1]
        blocks = list(_blocks_under(scope))
        earlier = blocks[: position_of([each[-1] for each in blocks], path[-1])]
        yield from (each for each in reversed(earlier) if buffer in buffers_written(each[-1]))
        path = scope


def _check_fed(func: PrimFunc, paths: Sequence[Path], buffer: Buffer, at: Stmt) -> None:
    """Every read that switches to the cache must get a value that was written to the cache."""
    uids = _uids(paths)
    needy = [
        path
        for path in paths
        if buffer in buffers_read(path[-1])
        and (buffer not in buffers_written(path[-1]) or _needs_old_value(func, path, buffer))
    ]
    if not needy:
        return
    stretch = Stretch([func.body], Site.of(func))
    writes = stretch.writes(buffer)
    for read in stretch.touching(buffer):
        if not read.is_write and _belongs(read, _uids(needy)):
            sources = [w for w in writes if _belongs(w, uids) and stretch.precedes(w, read)]
            strangers = [write for write in writes if not _belongs(write, uids)]
            if not any(_feeds(stretch, source, read, strangers) for source in sources):
                why = f'"{read.block.name}" may read a value of {buffer.name} that is not cached'
                raise Refusal(at, Unknown(why), "use cache_inplace, or list fewer consumer_blocks")


def _feeds(stretch: Stretch, source: Access, read: Access, strangers: Sequence[Access]) -> bool:
    """Whether `source` fills what `read` gets, with none of the other writes in between."""
    depth = len(common_loops([source, read]))
    for other in strangers:
        between = stretch.precedes(source, other) and stretch.precedes(other, read)
        nested = max(len(common_loops([other, source])), len(common_loops([other, read]))) > depth
        if (between or nested) and not agreement(other, read).impossible:
            return False
    return isinstance(prove_covered(source, read, depth), Proved)


def _check_not_missed(
    stretch: Stretch, writes: Sequence[Access], uids: Collection[int], at: Stmt
) -> None:
    """Others may only touch an element before it is written, as the copy back comes last."""
    buffer = writes[0].buffer
    why = f"the copy back to {buffer.name} would come too late: {{}}"
    instead = "call cache_write before moving other blocks into these loops"
    for other in (a for a in stretch.touching(buffer) if not _belongs(a, uids)):
        for write in writes:
            if stretch.precedes(write, other) and not agreement(write, other).impossible:
                raise Refusal(at, why.format(f'"{other.block.name}" uses it first'), instead)
            require(stretch.before(other, write), at, why, instead)


def _written_tile(stretch: Stretch, writes: Sequence[Access], at: Stmt) -> Tile:
    """Exactly the elements that the writes reach."""
    site, depth = stretch.site, stretch.depth
    for write in sorted(writes, key=lambda access: access.site.in_init):
        others = (other for other in writes if other is not write)
        if all(isinstance(prove_covered(write, other, depth), Proved) for other in others):
            if image := exact_image(write.indices, write.site, write.site.loop_vars[depth:]):
                return Tile.of_image(site, image, keep_unit_loops=True)
            if tile := Tile.mirroring(site, write.indices, write.site):
                return tile
    why = f"the elements of {writes[0].buffer.name} that it writes form no set known in advance"
    raise Refusal(at, Unknown(why), "use cache_inplace, which copies a whole box in and out")
