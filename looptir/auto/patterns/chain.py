"""A chain: GEMMs whose results, the scores, are only ever reduced along one side, the keys.

Attention is one, and so is a GEMM with its log-sum-exp. Elementwise stages may stand between the
scores and the reductions, which are the sinks. One kernel can then keep the scores to itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from looptir.auto.patterns.contraction import (
    Axes,
    Factor,
    OperandMapping,
    has_aligned_rows,
)
from looptir.auto.patterns.operator import (
    VECTOR_BYTES,
    Operator,
    estimate,
)
from looptir.intrin.tma.view import zero_filled
from looptir.ir import make, visit
from looptir.ir.analysis.reducers import as_update
from looptir.ir.dtype import DType
from looptir.ir.expr import Binary, Call, Expr, Load, Select, Var

WIDEST = 256  # of a GEMM sink, whose accumulator stays in registers
DEEPEST = 576  # of the scores beside one, whose resident operand stays in shared memory
COSTLY = 30  # operations, as `exp` is


@dataclass(frozen=True, eq=False)
class Operand:
    """A factor that comes from outside the chain."""

    mapping: OperandMapping  # of its GEMM, as the program has that
    factor: Factor

    @property
    def dtype(self) -> DType:
        return self.factor.dtype

    @property
    def along_k(self) -> bool:
        """Whether its GEMM's reduce axis runs along memory."""
        if load := self.gather:  # Its tables may be the larger inputs.
            return load.indices[-1] in self.mapping.k
        return self.mapping.runs_along_k(self.factor)

    def is_plain(self, assumes_aligned: bool = False) -> bool:
        """Whether it is only loaded, in rows of aligned vectors."""
        return self.mapping.run_bytes(self.factor, assumes_aligned) == VECTOR_BYTES

    @property
    def gather(self) -> Load | None:
        """Its load, if that moves whole rows of aligned vectors from where data say."""
        moved, _ = zero_filled(self.factor.value)
        if self.factor.load or not isinstance(moved, Load) or not moved.indices:
            return None
        *places, column = moved.indices
        is_row = isinstance(column, Var) and column not in visit.variables(*places)
        is_whole = is_row and has_aligned_rows(moved.buffer, False)
        return moved if is_whole and visit.loads(*places) else None


@dataclass(frozen=True, eq=False)
class Scores:
    """`S[row, key] += resident[row, depth] * streamed[key, depth]`."""

    op: Operator
    resident: Operand
    streamed: Operand
    depth: Expr


@dataclass(frozen=True, eq=False)
class Sink:
    """A reduction along the keys. With `streamed`, `O[row, width] += weights * streamed`."""

    op: Operator
    term: Expr  # with the stages inlined
    keys: Axes  # among the axes of the first scores
    place: Mapping[Var, Expr]  # those axes, in terms of its own
    streamed: Operand | None = None
    weights: DType | None = None
    width: Expr | None = None

    @property
    def reducer(self) -> str:
        update = as_update(self.op.store)
        assert update is not None
        return update.op

    def reads(self, other: Sink) -> bool:
        return any(load.buffer is other.op.output for load in visit.loads(self.term))


@dataclass(frozen=True, eq=False)
class Chain:
    """Its axes are those of the first scores. Axes of extent 1 are left out."""

    scores: tuple[Scores, ...]
    stages: tuple[Operator, ...]  # in program order
    sinks: tuple[Sink, ...]
    batch: Axes
    group: Axes  # More rows: no streamed operand depends on them, as on heads that share keys.
    row: Var
    outer_keys: Axes  # more axes that the sinks reduce
    key: Var

    @property
    def op(self) -> Operator:
        return self.scores[0].op

    def extent(self, axis: Var) -> Expr:
        return self.op.extents[axis]

    def size(self, *axes: Var) -> int:
        return self.op.size(axes)

    @property
    def gemm_sinks(self) -> list[Sink]:
        return [sink for sink in self.sinks if sink.streamed]

    @property
    def operands(self) -> list[Operand]:
        own = (operand for each in self.scores for operand in (each.resident, each.streamed))
        return [*own, *(sink.streamed for sink in self.sinks if sink.streamed)]

    @property
    def depth(self) -> int:
        """Of all the scores together. A symbolic one counts as large."""
        return sum(estimate(each.depth) for each in self.scores)

    @property
    def width(self) -> int:
        """Of all the GEMM sinks together."""
        return sum(estimate(sink.width) for sink in self.sinks if sink.width)

    @property
    def is_rolling(self) -> bool:
        """Whether a sink depends on another."""
        return any(sink.reads(other) for sink in self.sinks for other in self.sinks)

    @property
    def has_exponential(self) -> bool:
        return any(is_exponential(sink.term) for sink in self.sinks)

    @property
    def has_index_mask(self) -> bool:
        """Whether some select depends on the key's position, by a condition that reads no data."""
        return any(not visit.loads(test) for _, test in self._key_tests)

    @property
    def has_lengths(self) -> bool:
        """Whether some select compares the key's position with a bound in memory."""
        bounds = ((sink, visit.loads(test)) for sink, test in self._key_tests)
        return any(x and visit.variables(*x).isdisjoint(sink.op.reduced) for sink, x in bounds)

    @property
    def may_skip_keys(self) -> bool:
        return self.has_index_mask or self.has_lengths

    @property
    def _key_tests(self) -> list[tuple[Sink, Expr]]:
        return [
            (sink, test)
            for sink in self.sinks
            for node in visit.walk_expr(sink.term)
            if isinstance(node, Select)
            for test in make.conjuncts(node.condition)
            if not visit.variables(test).isdisjoint(sink.op.reduced)
        ]

    @property
    def page_sizes(self) -> list[int]:
        """For each operand that is streamed from where data say, how many keys lie together."""
        found = []
        for operand in self.operands:
            if (load := operand.gather) and (key := self._key_of(operand)) in operand.factor.axes:
                is_looked_up = key in visit.variables(*visit.loads(*load.indices))
                whole = 1 if is_looked_up else self.size(self.key)
                found.append(min(map(estimate, _divisors(load, key)), default=whole))
        return found

    def _key_of(self, operand: Operand) -> Var:
        is_sink = any(operand is sink.streamed for sink in self.sinks)
        return (operand.mapping.k if is_sink else operand.mapping.n)[-1]

    @property
    def can_fold_group(self) -> bool:
        """Only one of the axes that become one may be symbolic."""
        axes = (*self.group, self.row)
        return bool(self.group) and sum(not self.op.is_constant([a]) for a in axes) <= 1

    def __str__(self) -> str:
        def size(axes: Sequence[Var]) -> str:
            extents = [str(self.extent(axis)) for axis in axes]
            return extents[0] if len(extents) == 1 else f"({'·'.join(extents)})"

        batch = (*self.batch, *self.group)
        count = f", in a batch of {size(batch)}" if batch else ""
        depths = " and ".join(str(each.depth) for each in self.scores)
        types = " and ".join(dict.fromkeys(operand.dtype for operand in self.operands))
        kinds = {"+": "a sum", "max": "a maximum", "min": "a minimum"}
        sinks = ", ".join(
            f"a GEMM {x.width} wide" if x.width else kinds.get(x.reducer, "a reduction")
            for x in self.sinks
        )
        shape = f"{size([self.row])} rows by {size([*self.outer_keys, self.key])} keys"
        return f"a chain of {types}: scores of {shape}, {depths} deep{count}, reduced by {sinks}"


@dataclass(frozen=True)
class Unfused:
    """Why scores that an exponential is summed over must go to memory, and what would help."""

    cause: str
    cure: str


def _divisors(value: Expr, axis: Var) -> list[Expr]:
    quotients = (x for x in visit.walk_expr(value) if isinstance(x, Binary) and x.op == "//")
    return [x.b for x in quotients if x.a is axis]


def is_exponential(term: Expr) -> bool:
    return any(isinstance(x, Call) and x.op in ("exp", "exp2") for x in visit.walk_expr(term))
