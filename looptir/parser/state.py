"""What is known of a function while its statements are being read."""

from __future__ import annotations

import ast
import gc
import types
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from looptir.ir import visit
from looptir.ir.arith import Ranges, normalize
from looptir.ir.builder.operators import BufferView, Region, Symbolic
from looptir.ir.errors import ScriptError
from looptir.ir.expr import MAX_EXPRESSION_DEPTH, Address, Buffer, Call, Expr, Load, Var
from looptir.ir.lowered.foreign import DATA, ELEM_OFFSET
from looptir.ir.stmt import Annotations, For, If, Stmt, while_condition
from looptir.parser.constructs import Macro
from looptir.parser.folding import Budget
from looptir.parser.source import LocatedScriptError, Source

SHUFFLE = "tvm_warp_shuffle"  # a call that lasts only until its assignment is read


@dataclass(frozen=True, slots=True)
class Location:
    source: Source
    node: ast.stmt | ast.arg

    def error(self, message: str) -> LocatedScriptError:
        return self.source.error(self.node, message)


@dataclass(frozen=True, slots=True)
class Counter:
    """A loop variable or an axis, which counts from zero to `extent`."""

    var: Var
    extent: Expr


@dataclass(slots=True)
class FunctionState:
    budget: Budget
    attrs: Annotations = ()
    assumptions: list[Expr] = field(default_factory=list)
    messages: dict[Expr, str] = field(default_factory=dict)
    params: list[Buffer | Var] = field(default_factory=list)
    visible: set[Var | Buffer] = field(default_factory=set)
    # Variables that nothing in the body defines, so a parameter's shape must; with a place of use.
    sizes: dict[Var, Location] = field(default_factory=dict)
    # By the expression that the script's name stands for: `i + 3` in `for i in range(3, 8)`.
    counters: dict[Expr, Counter] = field(default_factory=dict)
    ranges: Ranges = field(default_factory=Ranges)  # of the loop variables and axes around
    loop_dependent: set[Var] = field(default_factory=set)
    varying: set[Var] = field(default_factory=set)  # not fixed for the whole call
    thread_indices: set[Var] = field(default_factory=set)  # bound loops, and axes that equal one
    bound: dict[str, Counter] = field(default_factory=dict)  # the loops around, by thread axis
    offsets: dict[Var, Expr] = field(default_factory=dict)  # what an `elem_offset=` names
    aliased: set[Buffer] = field(default_factory=set)  # by a `data=`
    fragments: dict[Buffer, object] = field(default_factory=dict)  # see `wmma.py`
    inlinable: set[Var] = field(default_factory=set)  # see `InlinableLet`
    places: dict[int, Location] = field(default_factory=dict)  # by the statement's id
    declared: dict[int, list[tuple[bool, Region]]] = field(default_factory=dict)  # by block uid

    def ranges_under(self, var: Var, extent: Expr) -> Ranges:
        return self.ranges.with_loops({var: normalize(extent, self.ranges)})

    def placed(self, stmt: Stmt, place: Location) -> Stmt:
        self.places[id(stmt)] = place
        return stmt

    def checked(self, expr: Expr, place: Location) -> Expr:
        """Refuse an expression that is too large, or that a helper brought from elsewhere."""
        level, depth = [expr], 0
        while level:
            depth += 1
            self.budget.spend(len(level))
            if depth > MAX_EXPRESSION_DEPTH:
                raise ScriptError(f"expressions may nest {MAX_EXPRESSION_DEPTH} deep")
            for node in level:
                if isinstance(node, Var) and node not in self.visible:
                    self.sizes.setdefault(node, place)
                elif isinstance(node, Load | Address):
                    self.check_buffer(node.buffer)
                elif isinstance(node, Call) and node.op in (DATA, ELEM_OFFSET):
                    _require_whole(node)
                elif isinstance(node, Call) and node.op == SHUFFLE:
                    raise ScriptError("a shuffle belongs in an assignment, under a thread loop")
            level = [part for node in level for part in visit.operands(node)]
        return expr

    def check_buffer(self, buffer: Buffer) -> None:
        if buffer not in self.visible:
            raise ScriptError(f"{buffer.name} is not a parameter, and no block here allocates it")

    def varies(self, expr: Expr) -> bool:
        return bool(visit.loads(expr)) or not self.varying.isdisjoint(visit.variables(expr))


def _require_whole(pointer: Call) -> None:
    corner = pointer.args[0]
    if isinstance(corner, Address) and any(start != 0 for start in corner.indices):
        attribute, name = pointer.op.partition(":")[2], corner.buffer.name
        raise ScriptError(f"this is a region; take `.{attribute}` of {name}, or use access_ptr")


_MOST_SEARCHED = 2_000  # parts of one object
_WITHOUT_LOADS = (type, types.ModuleType, types.FrameType, Buffer, BufferView, Macro)


class InlinableLet(Symbolic):
    """A variable for a `value` that is loaded in one place and used in another.

    Python evaluates it once, as it does a macro's argument. Where no store can come between, each
    use may load it again instead, which leaves the single stores that schedules work on.
    """

    __slots__ = ("value",)

    def __init__(self, var: Var, value: Expr, double: Var | None = None) -> None:
        super().__init__(var, double)
        self.value = value


def spelled_out(value: object) -> object:
    """For what takes an element's place, and not its value."""
    return Symbolic(value.value) if isinstance(value, InlinableLet) else value


def loads_in(value: object) -> Iterator[Load]:
    """The loads that any Python object keeps, such as a helper's dataclass or closure."""
    found, seen = [value], {id(value)}
    for item in found:
        if isinstance(item, Symbolic | Expr):
            yield from visit.loads(item.expr if isinstance(item, Symbolic) else item)
        elif not isinstance(item, _WITHOUT_LOADS) and len(found) < _MOST_SEARCHED:
            parts = gc.get_referents(item)
            if isinstance(item, types.FunctionType):  # Its globals are not its own.
                parts = [item.__closure__, item.__defaults__]
            found += (part for part in parts if id(part) not in seen)
            seen.update(map(id, parts))


def is_used_after_store(stmts: Sequence[Stmt], use: Expr, value: Expr) -> bool:
    """Whether the node `use` may be evaluated after a store to a buffer that `value` reads."""
    buffers = {load.buffer for load in visit.loads(value)}
    pending: list[tuple[Sequence[Stmt], bool]] = [(stmts, False)]
    while pending:
        run, changed = pending.pop()
        for stmt in run:
            nodes = (node for expr in visit.own_exprs(stmt) for node in visit.walk_expr(expr))
            after = changed or _may_write(stmt, buffers)
            if (after if while_condition(stmt) else changed) and any(x is use for x in nodes):
                return True
            if isinstance(stmt, If):
                pending += (((side,), changed) for side in visit.children(stmt))
            elif after:
                pending.append((visit.children(stmt), changed or isinstance(stmt, For)))
            changed = after
    return False


def _may_write(stmt: Stmt, buffers: Collection[Buffer]) -> bool:
    escaped = (node.buffer for node in visit.mentions_in(stmt) if isinstance(node, Address))
    return any(buffer in buffers for buffer in (*visit.buffers_written(stmt), *escaped))
