"""`infer_scan`: a recurrence in plain loops becomes a block with a state and a reduce axis."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site, accesses
from looptir.ir.analysis.combiner import assigned
from looptir.ir.analysis.reducers import block_reducers
from looptir.ir.analysis.scans import Scan, is_last, read_scan
from looptir.ir.analysis.validate import is_plainly_inside
from looptir.ir.arith import Sum, normalize, simplify, simplify_condition, substitute_sum
from looptir.ir.expr import Buffer, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Axis, AxisKind, Block, For, If, Let, Stmt, Store, seq, statements
from looptir.schedule.analysis import locate, nests
from looptir.schedule.analysis.carrying_loop import Isolated, isolated
from looptir.schedule.analysis.locate import Refusal
from looptir.schedule.analysis.nest_index import buffers_used
from looptir.schedule.primitives.compute.infer_blocks import infer_blocks

_ADVICE = "keep the state in one element of each buffer, or read only the previous step's output"


def infer_scan(func: PrimFunc, uid: int) -> tuple[PrimFunc, int]:
    """What comes before and after the recurrence in the block's nest gets nests of its own."""
    found = isolated(func, locate.open_block(func, uid))
    result, block = _Recurrence(found).rewritten()
    used = {*visit.buffers_read(result.body), *visit.buffers_written(result.body)}
    dropped = {*visit.buffers_written(func.body), *visit.buffers_written(found.func.body)} - used
    allocs = tuple(buffer for buffer in result.body.allocs if buffer not in dropped)
    result = replace(result, body=replace(result.body, allocs=allocs))
    return infer_blocks(result, result.body.uid), block.uid


class _Recurrence:
    def __init__(self, found: Isolated) -> None:
        self.found, self.func, self.loops, self.step = found, found.func, found.loops, found.step
        self.before, self.allocs = list(found.before), list[Buffer]()
        self.site = Site.of(self.func).along([*self.loops, self.loops[-1].body])
        self.live = {*self.func.buffers, *visit.buffers_read(seq(found.after))}
        self.body = self._with_names(self.loops[-1].body)

    def refusal(self, why: str) -> Refusal:
        return Refusal(self.found.block, why, _ADVICE)

    def _with_names(self, body: Stmt) -> Stmt:
        """A name takes the place of an element that only holds a value within one step."""
        if isinstance(body, Let):
            return replace(body, body=self._with_names(body.body))
        members = statements(body)
        for n, first in enumerate(members):
            if not isinstance(first, Store) or first.buffer in self.live:
                continue
            element, rest = Load(first.buffer, first.indices), seq(members[n + 1 :])
            earlier = {*visit.buffers_read(first), *buffers_used(seq(members[:n]))}
            uses = {x for x in visit.mentions_in(self.loops[-1]) if x.buffer is first.buffer}
            stores = (x for x in visit.walk(self.loops[-1]) if isinstance(x, Store))
            is_alone = sum(x.buffer is first.buffer for x in stores) == 1
            if is_alone and first.buffer not in earlier and uses == {element}:
                name = Var(first.buffer.name, element.dtype)
                named = self._with_names(_replaced(rest, element, name))
                return seq([*members[:n], Let(name, first.value, named)])
        return body

    def _chooses_apart(self, indices: Sequence[Expr], loops: Collection[Var]) -> bool:
        """Whether each of `loops` has an index to itself, which it moves at every iteration."""
        sums = [self.site.normalize(index) for index in indices]
        moving = [var for var in loops if self.site.loop_ranges.extents[var] != 1]
        return not any(x.reads_memory for x in sums) and all(
            any(x.terms.get(var) and (x - Sum({var: x.terms[var]})).variables.isdisjoint(loops)
                for x in sums)
            for var in moving
        )  # fmt: skip

    def rewritten(self) -> tuple[PrimFunc, Block]:
        stored: dict[Buffer, set[Load]] = {}
        for node in (x for x in visit.walk(self.body) if isinstance(x, Store)):
            stored.setdefault(node.buffer, set()).add(Load(node.buffer, node.indices))
        only = [next(iter(found)) for found in stored.values() if len(found) == 1]
        held = [
            x for x in only if self.step not in visit.variables(x) and not visit.loads(*x.indices)
        ]
        echoed = {x: old for x in only if x not in held and (old := self._previous(x))}
        inner = [x.var for x in self.loops[self.site.loop_vars.index(self.step) + 1 :]]
        choosing = {frozenset(visit.variables(x).intersection(inner)) for x in (*held, *echoed)}
        if len(choosing) != 1:
            raise self.refusal(f"{self.step.name} carries no state that one set of loops chooses")
        (apart,) = choosing
        for element in held:
            others = (x for x in visit.mentions_in(self.body) if x.buffer is element.buffer)
            probe = Access(element.buffer, element.indices, False, self.body, self.site)
            is_apart = self._chooses_apart(element.indices, apart) and is_plainly_inside(probe)
            if set(others) - {element} or not is_apart:
                raise self.refusal(f"{element.buffer.name} has no one element for each state")
        steps = [self.step, *(var for var in inner if var not in apart)]
        rows = [loop for loop in self.loops if loop.var not in steps]
        if len(held) == len(stored) and (reduction := self._as_reduction(held, rows, steps)):
            return reduction
        return self._as_scan(held, echoed, rows, steps)

    def _previous(self, element: Load) -> list[Load]:
        """The loads of what the step before stored in this element's place."""
        ranges, back = self.site.loop_ranges, {self.step: Sum.of(self.step) - 1}
        wanted = tuple(substitute_sum(normalize(x, ranges), back, ranges) for x in element.indices)
        found = accesses(self.body, self.site)
        reads = [x for x in found if x.buffer is element.buffer and not x.is_write]
        reads = [x for x in reads if x.indices == wanted]
        is_plain = self._chooses_apart(element.indices, self.site.loop_vars)
        if not is_plain or not _always_stores(self.body, element.buffer):
            return []
        if not all(map(is_plainly_inside, reads)):
            raise self.refusal(f"the first step may read outside {element.buffer.name}")
        return [Load(x.buffer, x.written_indices) for x in reads]

    def _fill(self, element: Load) -> tuple[int, Const] | None:
        """The place of an earlier nest that only sets all of the buffer to a constant, and that."""
        users = [n for n, x in enumerate(self.before) if element.buffer in buffers_used(x)]
        nest = self.before[users[-1]] if users else None
        stores = [x for x in visit.walk(nest) if isinstance(x, Store)] if nest else []
        if nest is None or len(stores) != 1 or not isinstance(value := stores[0].value, Const):
            return None
        (write, *others) = accesses(nest, Site.of(self.func))
        is_whole = not others and not write.site.conditions and _covers(write.exprs, write)
        return (users[-1], value) if is_whole and write.buffer is element.buffer else None

    def _as_reduction(
        self, held: Sequence[Load], rows: Sequence[For], steps: Sequence[Var]
    ) -> tuple[PrimFunc, Block] | None:
        block = self._block(self.body, None, steps)
        if not isinstance(block_reducers(block), tuple):
            return None
        fills = [found for element in held if (found := self._fill(element))]
        writes = [x for x in accesses(self.body, self.site) if x.is_write]
        is_whole = all(_covers(x.exprs, x, steps) for x in writes)
        if is_whole and len(fills) == len(held):
            block = self._block(self.body, assigned(held, [value for _, value in fills]), steps)
            self.before = [x for n, x in enumerate(self.before) if n not in dict(fills)]
        return self._function(block), block

    def _as_scan(
        self,
        held: Sequence[Load],
        echoed: dict[Load, list[Load]],
        rows: Sequence[For],
        steps: Sequence[Var],
    ) -> tuple[PrimFunc, Block]:
        def new(like: Load, role: str) -> Load:
            shape = tuple(loop.extent for loop in rows)
            self.allocs.append(Buffer(f"{like.buffer.name}_{role}", shape, like.dtype))
            return Load(self.allocs[-1], tuple(loop.var for loop in rows))

        body, starts = self.body, dict[Load, Expr]()
        for element, loads in echoed.items():
            state, old = new(element, "state"), Var("previous", element.dtype)
            for load in loads:
                body = _replaced(body, load, old)
            body = Let(old, state, _through(body, element, state))
            starts[state] = self._before_first(loads[0])
        for element in held:
            state, fill = new(element, "state"), self._fill(element)
            body = visit.redirect(body, element.buffer, state.buffer, lambda _: state.indices)  # noqa: B023
            is_set = element.buffer in (*self.func.params, *visit.buffers_written(seq(self.before)))
            starts[state] = fill[1] if fill else element if is_set else make.cast(element.dtype, 0)
            if element.buffer in self.live:
                last = is_last({x.var: x.extent for x in self.loops if x.var in steps})
                body = seq([body, If(last, assigned([element], [state]))])
            elif fill:
                del self.before[fill[0]]
        for state, start in starts.items():  # Thread blocks may start after others have ended.
            if any(load.buffer in buffers_used(body) for load in visit.loads(start)):
                starts[state] = copy = new(state, "start")
                fresh = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in rows}
                headers = [replace(loop, var=fresh[loop.var]) for loop in rows]
                copying = visit.substitute(assigned([copy], [start]), fresh)
                self.before.append(nests.nested(headers, copying))
        block = self._block(body, assigned(list(starts), list(starts.values())), steps)
        result = self._function(block)
        scan = read_scan(result, block, locate.find_block(result, block.uid).site)
        if not isinstance(scan, Scan):
            instead = "write it as an associative function of its state and a term"
            raise Refusal(self.found.block, scan, instead)
        return result, block

    def _before_first(self, load: Load) -> Expr:
        """What the first step finds in the previous element, if there is such an element."""
        ranges = self.site.loop_ranges.with_loops({self.step: Sum.of(1)})
        first = (visit.substitute_expr(x, {self.step: Const(0)}) for x in load.indices)
        indices = tuple(simplify(index, ranges) for index in first)
        inside = make.all_of(
            test
            for index, size in zip(indices, load.buffer.shape, strict=True)
            for test in (make.less(-1, index), make.less(index, size))
        )
        exists = simplify_condition(inside, ranges)
        return make.select(exists, Load(load.buffer, indices), make.cast(load.dtype, 0))

    def _block(self, body: Stmt, init: Stmt | None, steps: Collection[Var]) -> Block:
        axes = tuple(
            Axis(
                Var(f"v{loop.var.name}", loop.var.dtype),
                AxisKind.REDUCE if loop.var in steps else AxisKind.SPATIAL,
                loop.extent,
                loop.var,
            )
            for loop in self.loops
        )
        inside = {loop.var: axis.var for loop, axis in zip(self.loops, axes, strict=True)}
        old = self.found.block
        block = Block(old.name, axes, body, init, uid=old.uid)
        return visit.map_children(block, lambda child: visit.substitute(child, inside))  # type: ignore[return-value]

    def _function(self, block: Block) -> PrimFunc:
        body = seq([*self.before, nests.nested(self.loops, block), *self.found.after])
        return locate.with_root(self.func, replace(self.func.body, body=body), self.allocs)


def _covers(indices: Sequence[Expr], write: Access, steps: Collection[Var] = ()) -> bool:
    """Whether the loops around the write, but for `steps`, take it to each element just once."""
    extents = {x.var: x.extent for x in write.site.loops if x.var not in steps}
    pairs = zip(indices, write.buffer.shape, strict=True)
    rest = [(index, size) for index, size in pairs if index != 0 or size != 1]
    return len(rest) == len(extents) and dict(rest) == extents


def _replaced(stmt: Stmt, old: Expr, new: Expr) -> Stmt:
    return visit.map_exprs(stmt, lambda x: visit.rewrite_expr(x, lambda e: new if e == old else e))


def _always_stores(stmt: Stmt, buffer: Buffer) -> bool:
    if isinstance(stmt, Store):
        return stmt.buffer is buffer
    inside = [_always_stores(child, buffer) for child in visit.children(stmt)]
    return inside == [True, True] if isinstance(stmt, If) else any(inside)


def _through(body: Stmt, output: Load, state: Load) -> Stmt:
    """What is stored to the output goes through the state: at once, if the body reads it."""
    saving, is_read = assigned([output], [state]), output.buffer in visit.buffers_read(body)

    def changed(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Store) or stmt.buffer is not output.buffer:
            return stmt
        return seq([assigned([state], [stmt.value]), *([saving] if is_read else [])])

    return seq([visit.rewrite(body, changed), *([] if is_read else [saving])])
