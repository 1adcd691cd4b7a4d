"""Recognising scans: blocks that reduce into a state, and store what it holds on the way."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from looptir.ir import make, visit
from looptir.ir.analysis.access import Access, Site, accesses, by_buffer
from looptir.ir.analysis.dependence import agreement, conflicts
from looptir.ir.analysis.recurrences import recurrences
from looptir.ir.analysis.reducers import Reducer, starts_of, starts_once
from looptir.ir.analysis.verdict import Refuted, Unknown, reworded
from looptir.ir.dtype import BOOL, INT32, INT64
from looptir.ir.expr import Binary, Buffer, Cast, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.memo import by_identity
from looptir.ir.stmt import NOTHING, AxisKind, Block, For, If, Let, Seq, Stmt, Store, statements


@dataclass(frozen=True)
class Scan:
    """A block with a state of its own, which takes a term in each iteration of `loops`."""

    block: Block
    inside: Site  # of its body
    reducers: tuple[Reducer, ...]
    loops: tuple[For, ...]  # those that feed its reduce axes, outermost first

    @property
    def elements(self) -> list[Load]:
        return [element for reducer in self.reducers for element in reducer.elements]

    @property
    def starts(self) -> dict[Buffer, Expr]:
        """The first state, in terms of the other loops."""
        zeros = {loop.var: Const(0, loop.var.dtype) for loop in self.loops}
        return {
            buffer: visit.substitute_expr(self.inside.resolve(start), zeros)
            for buffer, start in starts_of(self.block).items()
        }

    @property
    def compacted(self) -> set[Buffer]:
        """The outputs in which a counter gives each store of a row an element of its own.

        That is `if c: Out[count] = x; count += 1`, where the counter rises whenever it stores.
        """
        stores = [x.buffer for x in visit.walk(self.loops[0]) if isinstance(x, Store)]
        read = visit.buffers_read(self.loops[0])
        found = by_buffer(accesses(self.block.body, self.inside))
        return {
            buffer
            for buffer, (write, *_) in found.items()
            if stores.count(buffer) == 1 and buffer not in read and buffer.scope == "global"
            if any(self._counts(reducer, write) for reducer in self.reducers)
        }

    def _counts(self, reducer: Reducer, write: Access) -> bool:
        update, (counter, *_) = reducer.update, reducer.elements
        if not update or update.op != "+" or counter.dtype not in (INT32, INT64):
            return False
        tests, step = list[Expr](), self.inside.resolve(update.operand)
        while isinstance(step, Select) and step.if_false == 0:
            tests, step = [*tests, *make.conjuncts(step.condition)], step.if_true
        if isinstance(step, Cast) and step.value.dtype == BOOL:
            tests, step = [*tests, *make.conjuncts(step.value)], Const(1)
        stores = [x for x in visit.walk(self.block.body) if isinstance(x, Store)]
        written = [store.buffer for store in stores]
        is_steady = not any(load.buffer in written for load in visit.loads(*tests))
        held = self.inside.resolve(counter)
        return (
            (make.constant_of(step) or 0) > 0
            and written.count(counter.buffer) == 1
            and is_steady
            and set(tests) <= set(write.site.conditions)
            and any(_without_offset(index) == held for index in write.exprs)
        )


def _without_offset(index: Expr) -> Expr:
    match index:
        case Binary("+" | "-", rest, Const()):
            return rest
    return index


def _steps(block: Block) -> set[Var]:
    return {axis.var for axis in block.axes if axis.kind is AxisKind.REDUCE}


def looks_like_scan(block: Block) -> bool:
    """Whether it has an init, and stores to something that the init does not."""
    if block.init is None or not _steps(block):
        return False
    return bool(set(visit.block_writes(block)).difference(visit.buffers_written(block.init)))


def _updates(block: Block) -> Stmt:
    """The body without its stores to anything but the state."""
    state = starts_of(block)

    def kept(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return stmt if stmt.buffer in state else NOTHING
        return stmt if visit.buffers_written(stmt) else NOTHING

    return visit.rewrite(block.body, kept)


def _reads_back(stmt: Stmt, state: Collection[Buffer], stored: set[Buffer]) -> Iterator[Buffer]:
    """The outputs that the state's updates may read once they are stored. It adds to `stored`."""
    if any(buffer in state for buffer in visit.buffers_written(stmt)):
        yield from (x.buffer for x in visit.loads(*visit.own_exprs(stmt)) if x.buffer in stored)
    elif visit.buffers_written(stmt):
        stored.update(visit.buffers_written(stmt))
        return
    before = set(stored)
    for child in visit.children(stmt):
        own = set(before) if isinstance(stmt, If) else stored
        yield from _reads_back(child, state, own)
        stored |= own


@by_identity
def scan_reducers(block: Block) -> tuple[Reducer, ...] | Refuted | Unknown:
    """How a block changes its state, which is what its init stores."""
    state, nodes = starts_of(block), list(visit.walk(block.body))
    written = set(visit.buffers_written(block))
    inits = [x for x in statements(block.init or NOTHING) if isinstance(x, Store)]
    if not looks_like_scan(block):
        return Unknown("it needs a reduce axis, an init for its state, and another output")
    if block.allocs or not all(isinstance(x, Store | Seq | If | Let) for x in nodes):
        return Unknown("it holds more than stores, names and conditions")
    own = (*visit.own_exprs(block), *state.values())
    for load in (load for load in visit.loads(*own) if load.buffer in written):
        return Unknown(f"its init, axes or predicate read {load.buffer.name}, which it writes")
    elements = {Load(x.buffer, x.indices) for x in inits}
    if not visit.variables(*elements).isdisjoint(_steps(block)):
        return Unknown("a reduce axis chooses the element of its state")
    if any(x.buffer in state and x not in elements for x in visit.mentions_in(block.body)):
        return Unknown("it reads its state at another element than the one that it starts")
    for buffer in _reads_back(block.body, state, set()):
        return Unknown(f"its state depends on {buffer.name}, after that is stored")
    return recurrences(replace(block, body=_updates(block)))


def read_scan(func: PrimFunc, block: Block, site: Site) -> Scan | Refuted | Unknown:
    """The block of `func` that stands at `site`, if its terms may be regrouped."""
    found = _read_scan(func, block, site)
    return found if isinstance(found, Scan) else reworded(found, f'in "{block.name}", {{}}')


def _read_scan(func: PrimFunc, block: Block, site: Site) -> Scan | Refuted | Unknown:
    if not isinstance(reducers := scan_reducers(block), tuple):
        return reducers
    inside, state = site.inside(block), starts_of(block)
    feeding = visit.variables(*map(inside.resolve, _steps(block)))
    scan = Scan(block, inside, reducers, tuple(x for x in site.loops if x.var in feeding))
    if not scan.loops:
        return Unknown("no loop feeds a reduce axis")

    def hollow(stmt: Stmt) -> Stmt:
        is_it = isinstance(stmt, Block) and stmt.uid == block.uid
        return NOTHING if is_it else visit.map_children(stmt, hollow)

    others = hollow(func.body)
    seen = {*func.buffers, *visit.buffers_read(others), *visit.buffers_written(others)}
    for buffer in (buffer for buffer in state if buffer in seen):
        return Unknown(f"the state {buffer.name} is used elsewhere; infer_scan gives it its own")
    uses = by_buffer(accesses(block, site))
    first = site.loop_vars.index(scan.loops[0].var)
    for init in (next(x for x in uses[buffer] if x.is_write) for buffer in state):
        if any(index.reads_memory or index.variables & feeding for index in init.indices):
            return Unknown(f"data, or a loop of the scan, chooses the state in {init.buffer.name}")
        if not starts_once(init, scan.loops[0].var):
            return Unknown(f"{init.buffer.name} may not start exactly once, before every term")
    changing = set(visit.buffers_written(scan.loops[0]))
    for load in (x for x in visit.loads(*scan.starts.values()) if x.buffer in changing):
        return Unknown(f"the init reads {load.buffer.name}, which the scan's loops write")
    terms = accesses(_updates(block), inside)
    for buffer in {x.buffer for x in terms if not x.is_write}.difference(state):
        found = [x for x in terms if x.buffer is buffer] + [x for x in uses[buffer] if x.is_write]
        known = [agreement(a, b, site.loop_vars[:first]) for a, b in conflicts(found)]
        if not all(each.forces(var) for each in known for var in site.loop_vars[first:]):
            return Unknown(f"a term may read what another iteration stores in {buffer.name}")
    return scan


def is_last(axes: dict[Var, Expr]) -> Expr:
    """The condition for the last instance along axes with these extents."""
    return make.all_of(make.equal(var, make.sub(extent, 1)) for var, extent in axes.items())
