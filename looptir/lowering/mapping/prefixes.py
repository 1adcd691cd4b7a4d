"""Giving each thread what those before it hold: by shuffles in a warp, and beyond through memory.

The grouping is fixed, so a result never changes from run to run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looptir.intrin.ptx.sync import SHUFFLE_XOR
from looptir.ir import make
from looptir.ir.addressing import MemoryMap
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.combiner import Combiner, assigned
from looptir.ir.arith import Ranges, to_expr
from looptir.ir.expr import Address, Buffer, Const, Expr, Load, Var
from looptir.ir.stmt import (
    THREAD_AXES,
    AllReduce,
    Block,
    For,
    If,
    Invoke,
    Stmt,
    Store,
    seq,
    unrolled,
)
from looptir.lowering.kernel_ir import KernelIR, Storage
from looptir.lowering.mapping.all_reduce import Join, axes_within_warps
from looptir.lowering.mapping.look_back import LookBack, declared, registers
from looptir.lowering.threads import WARP, HardwareAxis
from looptir.lowering.walks import divergence, replace_outermost, when

_RESIDENT_THREADS = 1280  # of an SM, at 48 registers each
_FEW_BYTES = 384  # of a thread's arrays, of which about a third are live at once


@dataclass(frozen=True)
class Share:
    """A thread's registers for one combiner."""

    combiner: Combiner
    totals: tuple[Load, ...]  # its own, and afterwards that of its thread block
    before: tuple[Load, ...]  # afterwards, the total of all earlier threads and thread blocks

    def prepended(self, earlier: Sequence[Expr], to: Sequence[Load]) -> Stmt:
        return assigned(to, self.combiner(earlier, to))

    def appended(self, later: Sequence[Expr]) -> Stmt:
        return assigned(self.totals, self.combiner(self.totals, later))


@dataclass(frozen=True, slots=True, kw_only=True)
class Prefixes(AllReduce):
    """Its `thread_axes` go from the one along which terms are closest."""

    shares: tuple[Share, ...]
    look_back: LookBack | None


def prefixes(
    block: Block, shares: Sequence[Share], loops: Sequence[For], look_back: LookBack | None
) -> Prefixes:
    """Its body shows that results differ along the bound `loops`, even if no term does."""
    axes = tuple(str(loop.thread) for loop in reversed(loops) if loop.thread in THREAD_AXES)
    first = make.all_of(make.equal(loop.var, 0) for loop in loops)
    body = seq(
        Store(target.buffer, (), make.select(first, make.cast(total.dtype, 0), total))
        for share in shares
        for targets in (share.before, share.totals)
        for target, total in zip(targets, share.totals, strict=True)
    )
    return Prefixes(
        block.name, (), body, thread_axes=axes, shares=tuple(shares), look_back=look_back
    )


def expand_prefixes(kernel: KernelIR) -> KernelIR:
    expander = _Expander(kernel)
    body = replace_outermost(kernel.body, kernel.site, expander.expanded)
    if not expander.scratch and body is kernel.body:
        return kernel
    if expander.look_backs:
        (ticket,) = expander.shared("ticket", (), [Const(0)])
        body = expander.look_backs[0].in_turn(kernel, ticket, body)
        # While one thread block waits, others must load. Left alone, ptxas leaves room for three.
        own = (x for x in kernel.storage if x.scope == "local")
        if sum(MemoryMap(x, kernel.ranges).size.const * x.dtype.bytes for x in own) <= _FEW_BYTES:
            blocks = min(_RESIDENT_THREADS // kernel.threads.count, 16)
            kernel = replace(kernel, min_blocks_per_sm=blocks)
    storage = {**kernel.storage, **dict.fromkeys(expander.scratch, Storage())}
    written = kernel.written.union(each.status for each in expander.look_backs)
    return replace(kernel, body=body, storage=storage, written=written)


class _Expander:
    def __init__(self, kernel: KernelIR) -> None:
        self.kernel, self.threads = kernel, kernel.threads
        self.scratch: list[Buffer] = []
        self.look_backs: list[LookBack] = []

    def shared(self, name: str, shape: tuple[int, ...], like: Sequence[Expr]) -> list[Load]:
        sizes = tuple(map(Const, shape or (1,)))
        new = [Buffer(name, sizes, x.dtype, "shared") for x in like]
        self.scratch += new
        return [Load(buffer, (Const(0),) * len(sizes)) for buffer in new]

    def expanded(self, node: Stmt, site: Site) -> Stmt | None:
        if not isinstance(node, Prefixes):
            return None
        if condition := divergence(site, axes_within_warps(self.threads)):
            raise self.kernel.error(
                None,
                f'the threads of "{node.name}" must pass on their totals, but some may never '
                f"arrive, since it depends on {condition}",
                "move that condition into the scan's block, as T.where",
            )
        # Compaction has replaced the registers, in the body alone.
        stores = iter(Load(x.buffer, x.indices) for x in node.body.stmts if isinstance(x, Store))  # type: ignore[union-attr]
        shares = [
            replace(
                share,
                before=tuple(next(stores) for _ in share.before),
                totals=tuple(next(stores) for _ in share.totals),
            )
            for share in node.shares
        ]
        stmts = [assigned(share.before, share.combiner.identity) for share in shares]
        axes = {axis.name: axis for axis in self.threads.axes}
        for name in node.thread_axes:
            halves = [self._along(axes[name], share, site.loop_ranges) for share in shares]
            stmts += (stmt for half in zip(*halves, strict=True) for stmt in half)
        if node.look_back:
            stmts.append(self._across_grid(node, node.look_back, shares, site.loop_ranges))
        return seq(stmts)

    def _along(self, axis: HardwareAxis, share: Share, ranges: Ranges) -> tuple[Stmt, Stmt]:
        """What comes before a barrier, and what after."""
        threads, var = self.threads, axis.var
        near = Join(share.totals, share.combiner, threads, [var]).shuffled[var]
        others, steps = registers("other", share.totals), []
        for bit in range(near.bit_length() - 1):
            mask = Const(threads.weights[var] << bit)
            for pair in zip(others, share.totals, strict=True):
                places = (Address(x.buffer, x.indices) for x in pair)
                steps.append(Invoke(SHUFFLE_XOR, (*places, mask)))
            is_later = make.equal(make.floormod(make.floordiv(var, 1 << bit), 2), 1)
            follows = seq(share.prepended(others, to) for to in (share.before, share.totals))
            steps.append(If(is_later, follows, share.appended(others)))  # type: ignore[arg-type]
        shuffles = declared(others, seq(steps)) if steps else seq(())
        if (slots := axis.size // near) == 1:
            return shuffles, seq(())

        rows = self.shared("totals", (slots, threads.count // axis.size), share.totals)
        group = to_expr(threads.number(threads.variables - {var}), ranges)
        mine, slot = make.floordiv(var, near), Var("part")

        def at(place: Expr) -> list[Load]:
            return [Load(row.buffer, (place, group)) for row in rows]

        publish = when(make.equal(make.floormod(var, near), 0), assigned(at(mine), share.totals))
        reached = If(make.equal(slot, mine), share.prepended(share.totals, share.before))
        step = seq([reached, share.appended(at(slot))])
        gather = unrolled(slot, slots, step) if slots <= WARP else For(slot, Const(slots), step)
        restart = assigned(share.totals, share.combiner.identity)
        return seq([shuffles, publish]), seq([restart, gather])

    def _across_grid(
        self, node: Prefixes, look_back: LookBack, shares: Sequence[Share], ranges: Ranges
    ) -> Stmt:
        threads, kernel = self.threads, self.kernel
        along = {axis.var for axis in threads.axes if axis.name in node.thread_axes}
        is_plain = not kernel.cluster and not threads.producers
        if not is_plain or threads.count < WARP or not along >= threads.variables:
            raise kernel.error(
                None,
                f'"{node.name}" is a scan across the grid, so each thread block needs {WARP} or '
                "more threads that all share its tile, with no cluster and no producer",
                "bind a loop of the scan to threadIdx.x, and the other loops to the grid; or "
                "use decompose_scan",
            )
        if any(other.axis != look_back.axis for other in self.look_backs):
            why = "thread blocks take their turns along one axis, and two scans need two"
            raise kernel.error(None, why, "give each scan a nest of its own")
        self.look_backs.append(look_back)
        thread = to_expr(threads.number(), ranges)
        rows = self.shared(
            "earlier", (len(look_back.levels),), [x for s in shares for x in s.totals]
        )
        sums = [[Load(x.buffer, (Const(n),)) for x in rows] for n in range(len(look_back.levels))]
        tuples = [(share.combiner, share.totals) for share in shares]
        stmts = [look_back.earlier(kernel, tuples, sums, thread, ranges)]
        for level in map(iter, sums):
            stmts += (x.prepended([next(level) for _ in x.totals], x.before) for x in shares)
        return seq(stmts)
