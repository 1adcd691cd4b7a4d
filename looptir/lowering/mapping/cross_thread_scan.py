"""Scans bound to hardware: each thread totals its run of terms, learns what comes before that run,
and then goes through it again from there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, accesses, by_buffer, sites
from looptir.ir.analysis.combiner import assigned
from looptir.ir.analysis.dependence import prove_disjoint
from looptir.ir.analysis.scans import Scan, looks_like_scan, read_scan
from looptir.ir.analysis.verdict import Proved
from looptir.ir.errors import BuildError
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    GRID_AXES,
    THREAD_AXES,
    AxisKind,
    Block,
    For,
    Stmt,
    new_block_uid,
    seq,
    statements,
)
from looptir.lowering.kernel_ir import build_error
from looptir.lowering.mapping.look_back import LookBack
from looptir.lowering.mapping.prefixes import Share, prefixes
from looptir.lowering.walks import when


@dataclass(frozen=True)
class SplitScans:
    func: PrimFunc  # which has a nest that clears each status, before the nest that uses it
    partials: frozenset[Buffer] = frozenset()  # each thread has its own
    statuses: frozenset[Buffer] = frozenset()  # through which thread blocks pass results
    compacted: frozenset[tuple[Buffer, Var]] = (
        frozenset()
    )  # outputs, and loops that a counter parts


def split_scans(func: PrimFunc) -> SplitScans:
    """A bound block that is no scan is left to be refused later, as a race."""
    root, outside = func.body, Site.of(func).inside(func.body)
    blocks = [x for x in visit.walk(root) if isinstance(x, Block) and looks_like_scan(x)]
    nests: list[Stmt] = []
    partials: set[Buffer] = set()
    statuses: set[Buffer] = set()
    compacted: set[tuple[Buffer, Var]] = set()
    for nest in statements(root.body) if blocks else ():
        found = (read_scan(func, x, at) for x, at in sites(nest, outside) if _is_among(x, blocks))  # type: ignore[arg-type]
        for scan in [x for x in found if isinstance(x, Scan) and any(map(_is_bound, x.loops))]:
            splitter = _Splitter(func, scan)
            nest = splitter.split(nest)
            partials.update(splitter.registers)
            compacted.update((x, loop.var) for x in scan.compacted for loop in scan.loops)
            if look_back := splitter.look_back:
                nests.append(look_back.clearing_nest())
                statuses.add(look_back.status)
        nests.append(nest)
    if partials:
        func = replace(func, body=replace(root, body=seq(nests)))
    return SplitScans(func, frozenset(partials), frozenset(statuses), frozenset(compacted))


def _is_among(stmt: Stmt, blocks: Sequence[Block]) -> bool:
    return any(stmt is block for block in blocks)


def _is_bound(loop: For) -> bool:
    return loop.thread in GRID_AXES + THREAD_AXES and loop.extent != 1


class _Splitter:
    def __init__(self, func: PrimFunc, scan: Scan) -> None:
        self.func, self.scan = func, scan
        # With a reduce axis, its copies would be taken for reductions across threads.
        axes = tuple(replace(axis, kind=AxisKind.OPAQUE) for axis in scan.block.axes)
        self.block = replace(scan.block, axes=axes, init=None)
        steps = [loop for loop in scan.loops if loop.extent != 1]
        self.bound = list(filter(_is_bound, steps))
        places = [n for n, loop in enumerate(steps) if _is_bound(loop)]
        self.outer, self.inner = steps[: places[0]], steps[places[-1] + 1 :]
        self.first = steps[0]
        for loop in (x for x in steps[places[0] : places[-1]] if not _is_bound(x)):
            why = f"{loop.var.name} is serial, and lies between two bound loops of the scan"
            raise self.error(loop, why, "split again, so that serial loops go inside or outside")
        self.registers: list[Buffer] = []
        self.shares = [
            Share(
                x.combiner,
                self._held(x.elements[0], "total", x.combiner.identity),
                self._held(x.elements[0], "prefix", x.combiner.identity),
            )
            for x in scan.reducers
        ]
        self._check_other_loops()
        self.look_back = self._look_back()

    def error(self, at: Stmt, why: str, instead: str) -> BuildError:
        return build_error(self.func, at, why, instead)

    def _held(self, element: Load, role: str, like: Sequence[Expr]) -> tuple[Load, ...]:
        new = [Buffer(f"{element.buffer.name}_{role}", (), x.dtype, "local") for x in like]
        self.registers += new
        return tuple(Load(buffer, ()) for buffer in new)

    def _check_other_loops(self) -> None:
        """A thread holds one state, so the scan's loops may enclose only bound loops of others."""
        scan, own = self.scan, {loop.var for loop in self.scan.loops}
        uses = by_buffer(accesses(self.block.body, scan.inside))
        for loop in scan.inside.loops[scan.inside.loop_vars.index(self.first.var) :]:
            if loop.var in own or loop.extent == 1:
                continue
            verdicts = (prove_disjoint(uses[x.buffer], loop.var, ()) for x in scan.elements)
            if not _is_bound(loop) or not all(isinstance(x, Proved) for x in verdicts):
                why = f"each thread holds one state of the scan, but goes through {loop.var.name}"
                raise self.error(loop, why, f"reorder it to outside {self.first.var.name}")

    def _look_back(self) -> LookBack | None:
        across = [loop for loop in self.bound if loop.thread in GRID_AXES]
        if not across:
            return None
        loop, inside = across[0], self.scan.inside
        if len(across) > 1 or loop is not self.first:
            why = "one loop of a scan may be bound to the grid, and that is its outermost"
            raise self.error(across[-1], why, "fuse the outer loops, and bind that to blockIdx.x")
        running = {x.var for x in self.inner}
        serial = [x for x in inside.loops if x.var not in running and x.extent != 1]
        own = len(make.conjuncts(inside.resolve(self.block.predicate)))
        if len(inside.conditions) > own or not all(map(_is_bound, serial)):
            raise self.error(
                loop,
                "later thread blocks wait for this one's total, so each must come here once",
                "bind every loop around the scan, and move conditions into its block, as T.where",
            )
        grid = [x for x in inside.loops if x.thread in GRID_AXES]
        extents = {str(x.thread): inside.resolve(x.extent) for x in grid}
        dtypes = [x.dtype for share in self.shares for x in share.totals]
        return LookBack.of(self.block.name, str(loop.thread), extents, dtypes)

    def split(self, nest: Stmt) -> Stmt:
        uid, scan = self.block.uid, self.scan
        path = visit.path_to(nest, lambda stmt: isinstance(stmt, Block) and stmt.uid == uid)
        depth = len(path) - 1
        while isinstance(around := path[depth - 1], For) and around.thread is None:
            depth -= 1
        own = [loop for loop in path[depth:-1] if isinstance(loop, For)]
        for loop in (x for x in self.inner if not any(x.var is each.var for each in own)):
            raise self.error(
                loop,
                f"each thread goes through {loop.var.name} twice, so it may hold only the scan",
                f"compute_at the other blocks at {self.bound[-1].var.name}, or further out",
            )

        states = [self._held(x, "running", [x])[0] for x in scan.elements]
        carried = [self._held(x, "carried", [x])[0] for x in scan.elements]
        block: Stmt = self.block
        for old, new in zip(scan.elements, states, strict=True):
            block = visit.redirect(block, old.buffer, new.buffer, lambda _: ())
        first = make.all_of(make.equal(loop.var, 0) for loop in self.outer)
        starts = assigned(carried, [self._start(x) for x in scan.elements])
        stmts = [
            *(assigned(share.totals, share.combiner.identity) for share in self.shares),
            self._totalling(own),
            prefixes(self.block, self.shares, self.bound, self.look_back),
            when(first, starts),
            assigned(states, self._merged(carried, [share.before for share in self.shares])),
            visit.replace_at(path[depth:], block),
        ]
        if self.outer:
            stmts.append(assigned(carried, self._merged(carried, [x.totals for x in self.shares])))
        lasting = tuple(x.buffer for x in carried if self.outer)
        allocs = tuple(buffer for buffer in self.registers if buffer not in lasting)
        nest = visit.replace_at(path[: depth + 1], Block("scan", (), seq(stmts), allocs=allocs))
        if not lasting:
            return nest
        path = visit.path_to(nest, lambda x: isinstance(x, For) and x.var is self.first.var)
        return visit.replace_at(path, Block("scan", (), path[-1], allocs=lasting))

    def _start(self, element: Load) -> Expr:
        """Only what has a first term reads its start."""
        start = self.scan.starts[element.buffer]
        if not visit.loads(start):
            return start
        zeros = {loop.var: Const(0, loop.var.dtype) for loop in self.scan.loops}
        runs = visit.substitute_expr(self.scan.inside.resolve(self.block.predicate), zeros)
        return make.or_zero(runs, start)

    def _merged(self, state: Sequence[Load], later: Sequence[Sequence[Load]]) -> list[Expr]:
        held = dict(zip(self.scan.elements, state, strict=True))
        return [
            value
            for reducer, part in zip(self.scan.reducers, later, strict=True)
            for value in reducer.merged([held[x] for x in reducer.elements], part)
        ]

    def _totalling(self, loops: Sequence[For]) -> Stmt:
        pairs = zip(self.scan.reducers, self.shares, strict=True)
        steps = seq(reducer.step(share.totals) for reducer, share in pairs)
        body: Stmt = replace(self.block, body=steps, uid=new_block_uid())
        for loop in reversed(loops):
            copy = Var(loop.var.name, loop.var.dtype)
            body = replace(loop, var=copy, body=visit.substitute(body, {loop.var: copy}))
        return body
