"""Moving a producer under a loop of its consumers, or a consumer under a loop of its producers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from looptir.ir import make
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.behaviour import Behaviour, axis_probe
from looptir.ir.analysis.digits import by_position
from looptir.ir.analysis.inverse import invert
from looptir.ir.analysis.precedence import prove_covered, prove_once
from looptir.ir.analysis.region import Box, Image, Span, bounding_spans, exact_image, hull
from looptir.ir.analysis.unwritten import prove_written
from looptir.ir.analysis.verdict import Proved, Unknown
from looptir.ir.arith import Sum, to_expr
from looptir.ir.arith.normal import depends_on_data
from looptir.ir.expr import Expr, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Block, For, Seq, Stmt, seq, statements
from looptir.ir.visit import buffers_read, buffers_written, replace_at, variables
from looptir.schedule.flow import (
    Stretch,
    clashes,
    impurity,
    other_reader,
    other_writer,
    require,
    stray_variable,
)
from looptir.schedule.locate import Refusal, find_block, find_loop
from looptir.schedule.tiles import (
    Path,
    Tile,
    check_unsealed,
    common_path,
    is_inside,
    outer_guards,
    position_of,
    scoped_site,
    sharing_loops,
    trimmed,
    with_root,
    without,
)


@dataclass(frozen=True, eq=False)
class _Move:
    """A block and the loop that it goes under, in different statements of one sequence."""

    func: PrimFunc
    block: Block
    loop: For
    fork: Path  # from the root to the sequence
    to_block: Path  # from a statement of the sequence
    to_loop: Path
    first: int  # the position of the earlier of the two statements
    stretch: Stretch  # both statements and those between
    behaviour: Behaviour
    target: Site  # inside the loop

    @staticmethod
    def of(func: PrimFunc, uid: int, var: Var, *, forwards: bool) -> _Move:
        block, loop = find_block(func, uid), find_loop(func, var)
        name = f'"{block.node.name}"'
        check_unsealed(block.path)
        check_unsealed(loop.path)
        fork = common_path([block.path, loop.path])
        role = "consumer" if forwards else "producer"
        if fork[-1] is loop.node or fork[-1] is block.node:
            why = f"{var.name} is {'already around' if fork[-1] is loop.node else 'inside'} {name}"
            instead = f"leave it where it is, or choose a loop that is only around its {role}"
            raise Refusal(loop.node, why, instead)
        to_block, to_loop = block.path[len(fork) :], loop.path[len(fork) :]
        for stmt in (fork[-1], *to_block[:-1], *to_loop):
            if isinstance(stmt, Block):
                why = f'{name} and {var.name} are not side by side in block "{stmt.name}"'
                raise Refusal(stmt, why, "move the outer block, or move before blockizing")
        if not isinstance(fork[-1], Seq):
            why = f"{name} and {var.name} are on different sides of an `if`"
            raise Refusal(fork[-1], why, "choose a loop on the block's own side")
        stmts = fork[-1].stmts
        source, goal = position_of(stmts, to_block[0]), position_of(stmts, to_loop[0])
        if (source < goal) != forwards:
            other = "reverse_compute_at" if forwards else "compute_at"
            why = f"{var.name} runs {'before' if forwards else 'after'} {name}, so it has no {role}"
            raise Refusal(loop.node, why + " of it", f"use {other} to move in that direction")
        first, last = sorted([source, goal])
        stretch = Stretch(stmts[first : last + 1], scoped_site(func, fork))
        behaviour = stretch.behaviour(block.node)
        if stray := stray_variable(behaviour, to_block):
            why = f"{name} uses {stray.name} directly, which does not exist at the new place"
            raise Refusal(block.node, why, f"pass {stray.name} in through a block axis")
        target = scoped_site(func, loop.path).inside(loop.node)
        return _Move(
            func, block.node, loop.node, fork, to_block, to_loop, first, stretch, behaviour, target
        )

    @property
    def name(self) -> str:
        return f'"{self.block.name}"'

    def instances(self) -> Image:
        """The values that the block's axes take now, in one iteration of the loops that stay."""
        probe = axis_probe(self.block, self.behaviour.site)
        image = exact_image(probe.indices, probe.site, probe.site.loop_vars[self.stretch.depth :])
        if image is None:
            why = Unknown(f"the loops and conditions around {self.name} are too irregular to redo")
            raise Refusal(self.block, why, "move the block first, and reshape its loops afterwards")
        return image

    def under_loop(self, found: Sequence[Access]) -> list[Access]:
        return [access for access in found if self.loop.var in access.site.loop_vars]

    def statements_with(self, nest: Stmt, position: int) -> list[Stmt]:
        """The stretch after the move. What is left of the block's statement may be empty."""
        body = statements(self.loop.body)
        loop = replace(self.loop, body=seq([*body[:position], nest, *body[position:]]))
        changed = {
            id(self.to_loop[0]): replace_at(self.to_loop, loop),
            id(self.to_block[0]): without(self.to_block),
        }
        return [changed.get(id(stmt), stmt) for stmt in self.stretch.stmts]

    def result(self, new: Sequence[Stmt]) -> PrimFunc:
        stmts = list(statements(self.fork[-1]))
        stmts[self.first : self.first + len(new)] = new
        return with_root(self.func, replace_at(self.fork, seq(stmts)))

    def position(self, index: int, lowest: int, highest: int) -> int:
        if index in (-1, -2):
            return highest if index == -1 else lowest
        if not lowest <= index <= highest:
            why = (
                f"index {index} is not a place where {self.name} may stand in {self.loop.var.name}"
            )
            raise Refusal(self.loop, why, f"use -1, -2, or one from {lowest} to {highest}")
        return index

    def check_old_nest(self) -> None:
        """What shares the block's loops now must not depend on running in step with it."""
        stretch, own = self.stretch, self.stretch.of_block(self.block)
        forwards = stretch.stmts[0] is self.to_block[0]
        neighbours = [a for a in stretch.parts[0 if forwards else -1] if a not in own]
        for other, mine in clashes(neighbours, own):
            verdict = stretch.before(other, mine) if forwards else stretch.before(mine, other)
            why = f"{self.name} must stay in step with the blocks that share its loops: {{}}"
            require(verdict, self.block, why, f'move "{other.block.name}" out of the way first')


def compute_at(
    func: PrimFunc, block: int, loop: Var, preserve_unit_loops: bool = False, index: int = -1
) -> PrimFunc:
    """Compute, in each iteration of `loop`, a box around what that iteration reads of `block`.

    Legal when the block defines its outputs, all their readers are under the loop, and its inputs
    stay the same between the two places.
    """
    move = _Move.of(func, block, loop, forwards=True)
    reads = _consumer_reads(move)
    _check_producer(move, reads)
    image = move.instances()
    outputs = move.behaviour.outputs
    shared = set.intersection(*(sharing_loops(buffer, move.target.loops) for buffer in outputs))
    running = shared.union(*(read.site.loop_vars[len(move.target.loops) :] for read in reads))
    tile = Tile.of_box(move.target, _needed(move, reads, running, image), preserve_unit_loops)
    if any(extent.terms for _, extent in tile.loops) and not shared:
        tile = _run_of_fused_loop(move, reads, running) or tile
    nest = tile.given(outer_guards(reads, running)).within_image(image).around(move.block)

    body = statements(move.loop.body)
    readers = (n for n, stmt in enumerate(body) if outputs.keys() & set(buffers_read(stmt)))
    return move.result(move.statements_with(nest, move.position(index, 0, next(readers))))


def _consumer_reads(move: _Move) -> list[Access]:
    """The reads of the block's outputs by others, all of which must be under the loop."""
    root, loop = move.func.body, move.loop.var.name
    for buffer in move.behaviour.outputs:
        if buffer in move.func.params:
            why = f"{move.name} writes the parameter {buffer.name}, all of which must be computed"
            instead = "use reverse_compute_at, or cache_write and then move the block"
            raise Refusal(move.block, why, instead)
        if name := other_writer(root, buffer, move.block):
            why = f'"{name}" also writes {buffer.name}'
            raise Refusal(move.block, why, "move the block before splitting it in two")
        if name := other_reader(root, buffer, move.block, move.loop.body):
            why = f'"{name}" reads {buffer.name}, but is not under {loop}'
            instead = f'move "{name}" under {loop} first, or choose a loop around all readers'
            raise Refusal(move.block, why, instead)
    found = [a for buffer in move.behaviour.outputs for a in move.stretch.touching(buffer)]
    if reads := move.under_loop(found):
        return reads
    why = f"nothing under {loop} reads what {move.name} writes"
    raise Refusal(move.loop, why, "choose a loop around one of its consumers")


def _check_producer(move: _Move, reads: Sequence[Access]) -> None:
    stretch, behaviour = move.stretch, move.behaviour
    if reason := impurity(behaviour, stretch.depth):
        why = f"{move.name} cannot be computed afresh: {reason}"
        raise Refusal(move.block, why, "move its consumer with reverse_compute_at")
    if not behaviour.commutes and not behaviour.ascends(stretch.depth):
        why = f"the order of the updates in {move.name} matters, and new loops would change it"
        raise Refusal(move.block, why, "move its consumer with reverse_compute_at")
    move.check_old_nest()
    own = stretch.of_block(move.block)
    for other, mine in clashes([a for part in stretch.parts[1:] for a in part], own):
        if other.is_write:
            why = f"an input would change before {move.name} has read it: {{}}"
            instead = f"cache_read {mine.buffer.name} first"
            require(stretch.before(other, mine), move.block, why, instead)
    # With no loop around both, what the block does not write is undefined wherever it stands.
    for read in reads if stretch.depth else ():
        verdicts = [prove_covered(w, read, stretch.depth) for w in stretch.writes(read.buffer)]
        if not any(isinstance(verdict, Proved) for verdict in verdicts):
            why = f'"{read.block.name}" relies on an earlier iteration for {{}}'
            require(verdicts[-1], move.block, why, "move the block before rolling its buffer")


def _needed(move: _Move, reads: Sequence[Access], running: set[Var], image: Image) -> Box:
    """For each axis, a span around the values that produce what the reads get."""
    behaviour, axes = move.behaviour, move.block.axes
    spans: list[list[Span | None]] = [[] for _ in axes]
    for buffer, found in behaviour.outputs.items():
        for write in (access for access in found if access.is_write):
            inverse = invert(write, behaviour.running(write))
            for read in (access for access in reads if access.buffer is buffer):
                solved = inverse.at(read.indices, read.site.loop_ranges)
                values = [solved.get(axis.var, Sum()) for axis in axes]
                bounds = bounding_spans(values, read.site, running)
                for axis, held, span in zip(axes, spans, bounds, strict=True):
                    held.append(span if axis.var in solved else None)
    ranges = move.target.loop_ranges
    return tuple(
        trimmed(hull(held, limit, ranges), limit, ranges)
        for held, limit in zip(spans, image.box, strict=True)
    )


def _run_of_fused_loop(move: _Move, reads: Sequence[Access], running: set[Var]) -> Tile | None:
    """Copies of the reader's loops, where those cover a fixed run and the box would be symbolic."""
    behaviour, read = move.behaviour, reads[0]
    writes = [access for access in behaviour.accesses if access.is_write]
    alike = all(r.indices == read.indices and r.site is read.site for r in reads)
    if len(writes) != 1 or not alike or by_position([read], running) is None:
        return None
    solved = invert(writes[0], behaviour.running(writes[0])).at(read.indices, read.site.loop_ranges)
    if any(axis.var not in solved for axis in move.block.axes):
        return None
    tile = Tile.mirroring(move.target, [solved[axis.var] for axis in move.block.axes], read.site)
    return tile if tile and not any(extent.terms for _, extent in tile.loops) else None


def reverse_compute_at(
    func: PrimFunc, block: int, loop: Var, preserve_unit_loops: bool = False, index: int = -1
) -> PrimFunc:
    """Run, in each iteration of `loop`, the instances of `block` that its results make ready.

    Legal when every instance then runs once, after its inputs are final. A block that only
    overwrites its output may run more often, if its last run comes after they are.
    """
    move = _Move.of(func, block, loop, forwards=False)
    image = move.instances()
    move.check_old_nest()
    body = statements(move.loop.body)
    read, written = set(buffers_read(move.block)), move.behaviour.outputs.keys()
    earlier = [
        position
        for position, stmt in enumerate(body, 1)
        if (read | written) & set(buffers_written(stmt)) or written & set(buffers_read(stmt))
    ]
    refusals: list[Refusal] = []
    for tile in _ready_tiles(move, image, preserve_unit_loops):
        position = move.position(index, max(earlier), len(body))
        try:
            return _consuming(move, tile.within_image(image), position)
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    why = f"nothing under {loop.name} writes, at indices known in advance, what {move.name} reads"
    raise Refusal(move.loop, why, "choose a loop around one of its producers")


def _consuming(move: _Move, tile: Tile, position: int) -> PrimFunc:
    stmts = move.statements_with(tile.around(move.block), position)
    if guards := _check_consumer(move, Stretch(stmts[:-1], move.stretch.site)):
        stmts = move.statements_with(tile.given(guards).around(move.block), position)
    return move.result(stmts)


def _ready_tiles(move: _Move, image: Image, keep_unit_loops: bool) -> Iterator[Tile]:
    """Guesses, likeliest first, at the instances that one iteration's writes make ready."""
    behaviour, axes = move.behaviour, [axis.var for axis in move.block.axes]
    guesses = []
    for read in (a for a in behaviour.accesses if not a.is_write):
        inverse = invert(read, behaviour.running(read))
        for write in reversed(move.under_loop(move.stretch.writes(read.buffer))):
            solved = inverse.at(write.indices, write.site.loop_ranges)
            point = {axis: solved[axis] for axis in axes if axis in solved}
            guesses.append((point, _matching_site(move, read, write)))
    guesses.sort(key=lambda guess: -len(guess[0]))
    for mirror in (False, True):
        for point, source in guesses:
            for var, span in zip(axes, image.box, strict=True):
                if var not in point:  # Nothing narrows it, so it keeps its whole range.
                    extent = to_expr(span.extent, source.loop_ranges)
                    counter = For(Var(var.name, extent.dtype), extent, move.block)
                    source, point = source.inside(counter), {**point, var: span.start + counter.var}
            values = [point[var] for var in axes]
            if mirror:
                tile = Tile.mirroring(move.target, values, source)
            else:
                tile = _boxed(move, values, source, image, keep_unit_loops)
            if tile is not None:
                # A producer that is idle for some sizes does not excuse its consumer.
                sizes = source.loop_ranges.sizes
                yield replace(tile, guards=tuple(g for g in tile.guards if g.variables - sizes))


def _matching_site(move: _Move, read: Access, write: Access) -> Site:
    """The write's site, in the iterations where it meets the read's constant indices."""
    site = write.site
    inner = set(site.loop_vars[len(move.target.loops) :])
    for wanted, index, expr in zip(read.indices, write.indices, write.exprs, strict=True):
        if wanted.constant is not None and index.variables.isdisjoint(inner):
            site = site.given(make.equal(expr, wanted.const))
    return site


def _boxed(
    move: _Move, values: Sequence[Sum], source: Site, limits: Image, keep_unit_loops: bool
) -> Tile | None:
    image = exact_image(values, source, source.loop_vars[len(move.target.loops) :])
    if image is None:
        return None
    ranges = source.loop_ranges
    box = tuple(trimmed(a, b, ranges) for a, b in zip(image.box, limits.box, strict=True))
    return Tile.of_box(move.target, box, keep_unit_loops).within_image(image)


def _check_consumer(move: _Move, stretch: Stretch) -> list[Sum]:
    """`stretch` is the new text, from the loop's statement to just before the block's old one.

    Returns the guards that keep the block to its last run, if an earlier one must not happen.
    """
    old, new, depth = move.behaviour, stretch.behaviour(move.block), stretch.depth
    loop, instead = move.loop.var.name, "choose a loop further out"
    before, after = axis_probe(old.block, old.site), axis_probe(new.block, new.site)
    why = f"no iteration of {loop} makes all instances ready; it would skip {{}}"
    require(prove_covered(after, before, depth), move.block, why, instead)

    last_runs: list[Expr] = []
    only_last: list[Sum] = []
    if old.updated or old.folded_axes or old.block.init is not None:
        why = f"{move.name} accumulates, so each instance must run once, but {{}}"
        for probe in (before, after):
            require(prove_once(probe, depth), move.block, why, instead)
        if not new.keeps_order_of(old, depth):
            why = f"the order in which {move.name} updates an element matters, and would change"
            raise Refusal(move.block, why, instead)
    elif not any(map(_follows_data, old.accesses)):
        # Only the last of several identical runs has to see final inputs.
        ranges = after.site.loop_ranges
        used = variables(*after.exprs, *after.site.conditions)
        used = used.union(*(extent.variables for extent in ranges.extents.values()))
        idle = [var for var in move.target.loop_vars[depth:] if var not in used]
        last_runs = [make.equal(var, to_expr(ranges.extents[var] - 1, ranges)) for var in idle]
        only_last = [Sum.of(var) + 1 - ranges.extents[var] for var in idle]

    own = stretch.of_block(move.block)
    others = [access for access in stretch.accesses if not is_inside(access, move.block)]
    guards: list[Sum] = []
    for other, mine in clashes(others, own):
        narrowed = None if mine.is_write else replace(mine, site=mine.site.given(*last_runs))
        why = f"under {loop}, {move.name} would run too early: {{}}"
        require(stretch.before(other, mine, narrowed), move.block, why, instead)
        if last_runs and narrowed and not isinstance(stretch.before(other, mine), Proved):
            # The earlier runs may get unfinished values, but not memory that nothing wrote.
            written = prove_written(mine, stretch.touching(mine.buffer))
            guards = guards if isinstance(written, Proved) else only_last
    return guards


def _follows_data(access: Access) -> bool:
    """Whether unfinished inputs could send the access elsewhere, or make a write happen."""
    site = access.site
    control = (*site.conditions, *(site.resolve(loop.extent) for loop in site.loops))
    return depends_on_data(*access.exprs, *(control if access.is_write else ()))
