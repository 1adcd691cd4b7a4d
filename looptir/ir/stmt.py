"""Statements. Every loop and every block axis counts from zero."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from looptir.ir.dtype import INT64
from looptir.ir.expr import TRUE, Buffer, Call, Const, Expr, Node, Var
from looptir.ir.lowered.helper import CommitGroup, Helper

AnnotationValue = bool | int | float | str | tuple["AnnotationValue", ...]
Annotations = tuple[tuple[str, AnnotationValue], ...]  # sorted by key

# The annotations that looptir's own primitives leave. Lowering checks each one again.
TENSORIZE = "tensorize"  # on a block: the intrinsic's registered name
PIPELINE = "pipeline"  # on a loop: the number of stages
SPECIALIZE = "specialize"  # on a pipelined loop: True
DISTRIBUTE = "distribute"  # on the outermost loop of a nest: True
TURNS = "turns"  # on a "warpgroup" loop: True
PING_PONG = "ping_pong"  # on a pipelined loop: True
FAST_MATH = "fast_math"  # on a loop, a block or a function: 1, or 2 for coarser functions too
LOCKSTEP = "lockstep"  # on a kernel's outermost bound loop: True; see `threads/lockstep.py`
TABLE = "constant_table"  # on the block that fills one: True
STAGES = "software_pipeline_stage"  # on a loop: for each statement, how many iterations it lags
ORDER = "software_pipeline_order"  # on a loop: each statement's place in a step

WHILE = "while"  # the call that is the extent of a `while` loop

GRID_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z", "cluster.x")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z", "warp", "warpgroup")
VIRTUAL_AXES = ("vthread", "vthread.x", "vthread.y", "vthread.z")
BINDABLE_AXES = (*GRID_AXES, *THREAD_AXES, *VIRTUAL_AXES)


class LoopKind(enum.Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unroll"
    THREAD_BINDING = "thread_binding"


class AxisKind(enum.Enum):
    SPATIAL = "spatial"
    REDUCE = "reduce"
    SCAN = "scan"
    OPAQUE = "opaque"


@dataclass(frozen=True, slots=True)
class Store(Node):
    """`buffer[indices] = value`, where the value already has the buffer's dtype."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, slots=True)
class Seq(Node):
    """Statements in order. Build it with `seq`, which keeps it flat."""

    stmts: tuple[Stmt, ...]


@dataclass(frozen=True, slots=True)
class If(Node):
    condition: Expr
    then: Stmt
    otherwise: Stmt | None = None


@dataclass(frozen=True, slots=True)
class Let(Node):
    """`var = value`, evaluated once and visible in `body`."""

    var: Var
    value: Expr
    body: Stmt


@dataclass(frozen=True, slots=True)
class For(Node):
    """A loop. Its variable is its identity: handles find it by that."""

    var: Var
    extent: Expr
    body: Stmt
    kind: LoopKind = LoopKind.SERIAL
    thread: str | None = None  # set exactly when the kind is THREAD_BINDING
    annotations: Annotations = ()

    @property
    def loop_var(self) -> Var:
        return self.var


@dataclass(frozen=True, slots=True)
class Assert(Node):
    """The call fails with `message` unless `condition` holds. No analysis reasons from it."""

    condition: Expr
    message: str


@dataclass(frozen=True, slots=True)
class Print(Node):
    """One line of output. `texts` go before, between and after the `values`."""

    texts: tuple[str, ...]
    values: tuple[Expr, ...]

    @property
    def format(self) -> str:
        """For C's `printf` and Python's `%`. Each float gets the digits that tell it apart."""
        digits = {64: 17, 32: 9}
        fields = [
            f"%.{digits.get(x.dtype.bits, 5)}g" if x.dtype.is_float else "%d" for x in self.values
        ]
        pairs = zip(self.texts, [*fields, "\n"], strict=True)
        return "".join(text.replace("%", "%%") + field for text, field in pairs)


@dataclass(frozen=True, slots=True)
class Axis:
    """A block's variable, in `range(extent)`, and its value in terms of what is outside."""

    var: Var
    kind: AxisKind
    extent: Expr
    value: Expr


_block_uids = itertools.count(1)


def new_block_uid() -> int:
    return next(_block_uids)


@dataclass(frozen=True, slots=True)
class Block(Node):
    """A unit of scheduling. Its uid is its identity: handles find it by that.

    Where `predicate` holds, it binds its axes, runs `init` if every reduce axis is zero, then runs
    `body`. The predicate speaks of outer variables. The contents of `allocs` start undefined.

    What it reads and writes is always derived from the body. `read_order` and `write_order` only
    say which buffers come first when primitives number them.
    """

    name: str
    axes: tuple[Axis, ...]
    body: Stmt
    init: Stmt | None = None
    predicate: Expr = TRUE
    allocs: tuple[Buffer, ...] = ()
    annotations: Annotations = ()
    read_order: tuple[Buffer, ...] = ()
    write_order: tuple[Buffer, ...] = ()
    uid: int = field(default_factory=new_block_uid)


# The rest exist only in lowering's kernel IR, which has no plain block and no annotation.


@dataclass(frozen=True, slots=True, kw_only=True)
class TileOp(Block):
    """A tile that an intrinsic runs. Its body says what that reads and writes."""

    intrinsic: str
    hints: Annotations = ()  # the schedule's annotations, for the intrinsic to read
    accumulate: Expr = TRUE  # where this is false, it overwrites its accumulator


@dataclass(frozen=True, slots=True, kw_only=True)
class Distributed(Block):
    """A nest whose outer `depth` loops are shared out among threads."""

    depth: int
    across: tuple[Var, ...] | None = None  # the threads' axes; None if a fragment's layout decides
    needs_ldmatrix: bool = False
    fast_math: bool = False
    partial: bool = False  # each replica of what it updates takes only its own thread's terms


@dataclass(frozen=True, slots=True, kw_only=True)
class AllReduce(Block):
    """Each element that its body stores is combined across threads, and every thread gets it."""

    thread_axes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class UnrolledInSource(For):
    """An unrolled loop whose copies the source spells out."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pipeline(For):
    """A loop some of whose statements run iterations ahead of the others."""

    depth: (
        int | None
    )  # of its circular buffers; None if its body is `PipelinePart`s, which decide that
    async_stages: tuple[int, ...] = ()  # of its parts
    specialized: bool = False
    ping_pong: bool = False  # warpgroups take turns to issue each step's GEMMs
    period: int = 1  # the steps after which its copies in registers repeat
    expanded: bool = False

    def as_loop(self, var: Var, extent: Expr, body: Stmt) -> For:
        kind = self.kind if isinstance(extent, Const) else LoopKind.SERIAL
        return (UnrolledInSource if self.expanded else For)(var, extent, body, kind)


@dataclass(frozen=True, slots=True, kw_only=True)
class PipelinePart(For):
    """A unit loop around one statement of a pipeline."""

    places: tuple[tuple[int, int], ...]  # its stage and order; an inner pipeline has three


@dataclass(frozen=True, slots=True, eq=False)
class CircularBuffer:
    """The operands of a producer that the same statement reads last, and so releases."""

    buffers: tuple[Buffer, ...]
    team: int  # the consumer threads that release a stage with one arrival
    multicast: bool
    needs_fence: bool  # plain code reads a stage that the async proxy will write again
    lag: int = 0  # of its first reader, in a rotated loop


@dataclass(frozen=True, slots=True, kw_only=True)
class ProducerConsumer(Pipeline):
    """A pipeline whose loads one thread issues, and whose stages mbarriers hand to and fro."""

    stage: Var  # the first index of its circular buffers
    phase: Var  # the parity of the consumers' laps
    rotated: bool = False  # the consumers' statements have left it, and come after it
    circular: tuple[CircularBuffer, ...] = ()
    mbarriers: Buffer | None = None  # full and empty ones for each of those, then ping-pong's


@dataclass(frozen=True, slots=True)
class Acquire(Node):
    """Wait until the producer has filled `stage`, in a lap of this parity."""

    circular: CircularBuffer
    stage: Expr
    phase: Expr


@dataclass(frozen=True, slots=True)
class Release(Node):
    """Let the producer fill `stage` again, which was read `lag` iterations ago."""

    circular: CircularBuffer
    stage: Expr
    lag: int = 0


@dataclass(frozen=True, slots=True)
class Async(Node):
    """Issues `body` and commits it as one group. Its accesses go on until a `Wait`."""

    group: CommitGroup
    body: Stmt
    commits: bool = True  # or else it joins the group of the next one
    awaited: bool = False  # a pipeline has placed its wait
    in_turn: bool = False  # warpgroups issue it one after the other
    overlapped: bool = False  # it may stay in flight into the loop's next iteration
    uid: int = field(default_factory=new_block_uid)


@dataclass(frozen=True, slots=True)
class Wait(Node):
    """Wait until at most `pending` of the latest groups are in flight."""

    group: CommitGroup
    pending: int
    awaited: tuple[int, ...]  # the uids of the `Async`s that it is for
    carried: bool = False  # they were issued in an earlier iteration
    registers: tuple[Buffer, ...] = ()  # that it hands back


class Reach(enum.IntEnum):
    """Which threads a barrier orders."""

    NONE = 0
    GROUP = 1  # those that differ only in their lane
    THREAD_BLOCK = 2


@dataclass(frozen=True, slots=True)
class Barrier(Node):
    reach: Reach


@dataclass(frozen=True, slots=True)
class Fence(Node):
    """Orders this thread's plain accesses before those of the async proxy."""

    on_global: bool = False  # rather than on shared memory


@dataclass(frozen=True, slots=True)
class Declare(Node):
    """A private array that lives through `body`; a scalar if its shape is ()."""

    buffer: Buffer
    body: Stmt


@dataclass(frozen=True, slots=True)
class Invoke(Node):
    """`helper<template...>(args...);`"""

    helper: Helper
    args: tuple[Expr, ...] = ()
    template: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Comment(Node):
    """A line for the reader of the emitted source."""

    text: str


Sync = Acquire | Release | Wait | Barrier | Fence
Report = Assert | Print
Stmt = Store | Seq | If | Let | For | Block | Report | Declare | Invoke | Comment | Async | Sync
NOTHING = Seq(())


def statements(stmt: Stmt) -> tuple[Stmt, ...]:
    """The members of a `Seq`, or the statement alone."""
    return stmt.stmts if isinstance(stmt, Seq) else (stmt,)


def seq(stmts: Iterable[Stmt]) -> Stmt:
    flat = tuple(stmts)
    if Seq in map(type, flat):
        flat = tuple([part for s in flat for part in (s.stmts if type(s) is Seq else (s,))])
    return flat[0] if len(flat) == 1 else Seq(flat)


def unrolled(var: Var, extent: int, body: Stmt) -> For:
    return For(var, Const(extent, var.dtype), body, LoopKind.UNROLLED)


def while_loop(condition: Expr, body: Stmt) -> For:
    """To the analyses, this is a loop whose extent only a run can tell."""
    return For(Var("while", INT64), Call(WHILE, (condition,), INT64), body)


def while_condition(stmt: Stmt) -> Expr | None:
    """What a `while` loop tests before each iteration; None for any other statement."""
    extent = stmt.extent if isinstance(stmt, For) else None
    return extent.args[0] if isinstance(extent, Call) and extent.op == WHILE else None


def is_marked(loop: For) -> bool:
    """Whether it has a kind or an annotation, as a scheduled loop does."""
    return loop.kind is not LoopKind.SERIAL or bool(loop.annotations)


def annotation(node: For | Block, key: str) -> AnnotationValue | None:
    return next((value for name, value in node.annotations if name == key), None)


def with_annotation(old: Annotations, key: str, value: AnnotationValue | None) -> Annotations:
    """`old` with `key` set, or removed if `value` is None."""
    kept = [(name, held) for name, held in old if name != key]
    if value is not None:
        kept.append((key, value))
    return tuple(sorted(kept, key=lambda pair: pair[0]))
