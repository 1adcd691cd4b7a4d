"""A chain: GEMMs whose results, the scores, are only ever reduced along one side, the keys.

Attention is one, and so is a GEMM with its log-sum-exp. Elementwise stages may stand between the
scores and the reductions, which are the sinks. One kernel can then keep the scores to itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from looptir.auto.patterns.contraction import (
    Axes,
    Contraction,
    Factor,
    OperandMapping,
    read_factor,
)
from looptir.auto.patterns.operator import (
    VECTOR_BYTES,
    Operator,
    blocks_in,
    elements,
    estimate,
)
from looptir.ir import make, scalar, visit
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.gemm import factors_of
from looptir.ir.analysis.reducers import Update, as_update
from looptir.ir.arith import Ranges, simplify
from looptir.ir.dtype import DType
from looptir.ir.expr import TRUE, Buffer, Call, Const, Expr, Load, Select, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Stmt
from looptir.schedule.analysis.nest_index import Written, nests_with
from looptir.schedule.primitives.compute.compute_inline import axes_at, substituted

WIDEST = 256  # of a GEMM sink, whose accumulator stays in registers
DEEPEST = 576  # of the scores beside one, whose resident operand stays in shared memory
COSTLY = 30  # operations, as `exp` is
_LARGEST_TERM = 600  # nodes
_FEWEST_KEYS = 128
OperatorOf = Callable[[Stmt], Operator | None]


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
        return self.mapping.runs_along_k(self.factor)

    def is_plain(self, assumes_aligned: bool = False) -> bool:
        """Whether it is only loaded, in rows of aligned vectors."""
        return self.mapping.run_bytes(self.factor, assumes_aligned) == VECTOR_BYTES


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
        return _update(self.op).op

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
        return any(_has_exponential(sink.term) for sink in self.sinks)

    @property
    def has_index_mask(self) -> bool:
        """Whether some select depends on the key's position, by a condition that reads no data."""
        return any(
            not visit.loads(test) and not visit.variables(test).isdisjoint(sink.op.reduced)
            for sink in self.sinks
            for node in visit.walk_expr(sink.term)
            if isinstance(node, Select)
            for test in make.conjuncts(node.condition)
        )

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


class _NoChain(Exception):
    def __init__(self, cause: str = "", cure: str = "") -> None:
        self.cause, self.cure = cause, cure


def read_chain(func: PrimFunc, op: Operator, operator_of: OperatorOf) -> Chain | Unfused | None:
    """The chain whose scores `op` computes. `operator_of` gives those of unscheduled nests."""
    if not _is_gemm(op):
        return None
    reader = _Reader(
        func, op, lambda nest: x if (x := operator_of(nest)) and not x.further else None
    )
    try:
        chain = reader.chain()
    except _NoChain as refusal:
        is_softmax = any(_has_exponential(term) for _, term in reader.reductions)
        return Unfused(refusal.cause, refusal.cure) if is_softmax and refusal.cause else None
    for other in chain.scores[1:]:  # One that more of the sinks read leads.
        longer = read_chain(func, other.op, operator_of) if _is_before(func, op, other.op) else None
        if isinstance(longer, Chain) and len(longer.sinks) > len(chain.sinks):
            chain = longer
    return chain


def _is_before(func: PrimFunc, first: Operator, second: Operator) -> bool:
    return blocks_in(nests_with(func, first.block.uid, second.block.uid)[0])[0] is first.block


def _is_gemm(op: Operator) -> bool:
    is_plain = op.block.init is not None and op.block.predicate == TRUE
    return is_plain and len(_moving(op, op.reduced)) == 1 and factors_of(op.block) is not None


def _moving(op: Operator, axes: Sequence[Var]) -> Axes:
    return tuple(axis for axis in axes if op.extents[axis] != 1)


def _update(op: Operator) -> Update:
    update = as_update(op.store)
    assert update is not None
    return update


def _has_exponential(term: Expr) -> bool:
    return any(isinstance(x, Call) and x.op in ("exp", "exp2") for x in visit.walk_expr(term))


def ranges_of(func: PrimFunc, op: Operator) -> Ranges:
    return Site.of(func).opened(op.block).loop_ranges


def solved(
    func: PrimFunc, op: Operator, access: Load, element: Sequence[Expr], ranges: Ranges
) -> dict[Var, Expr]:
    """The values of the operator's axes at which its access is to that element."""
    pairs = zip(access.indices, element, strict=True)
    values = {index: value for index, value in pairs if isinstance(index, Var)}
    if not all(isinstance(index, Var | Const) for index in access.indices):
        probe = Access(
            access.buffer, access.indices, True, op.block, Site.of(func).opened(op.block)
        )
        values = axes_at(probe, op.block)(tuple(element), ranges)
    return {axis: make.const(0) for axis in op.extents if op.extents[axis] == 1} | values


def is_gather(load: Load) -> bool:
    return bool(visit.loads(*load.indices))


def width_axis(op: Operator, place: Sequence[Expr], count: int) -> tuple[Expr, Expr] | None:
    """What a GEMM sink's axes have beyond the `count` scores at `place`, and its extent."""
    used = visit.variables(*place)
    if spare := [axis for axis in _moving(op, op.spatial) if axis not in used]:
        is_whole = len(spare) == 1 and op.size(op.extents) == count * op.size(spare)
        return (spare[0], op.extents[spare[0]]) if is_whole else None
    width = op.size(op.extents) // count  # An axis has heads and their width merged.
    origin = {var: 0 if var in op.extents else estimate(var) for var in used}
    for axis in op.spatial if width > 1 else ():
        last = origin | {axis: width - 1}
        stays = all(scalar.evaluate(x, origin) == scalar.evaluate(x, last) for x in place)
        if stays and op.is_constant([axis]) and op.size([axis]) % width == 0:
            return make.floormod(axis, width), make.const(width)
    return None


@dataclass
class _Reader:
    func: PrimFunc
    op: Operator
    operator_of: OperatorOf
    stages: dict[Buffer, Operator] = field(default_factory=dict)  # the maps that follow from it
    reductions: list[tuple[Operator, Expr]] = field(default_factory=list)  # with their terms
    obstacles: list[_NoChain] = field(default_factory=list)
    late: set[Buffer] = field(default_factory=set)  # whatever else follows from it

    def chain(self) -> Chain:
        op = self.op
        self._follow()
        if not self.reductions:
            raise _NoChain
        if op.output in self.func.params or not self._writer(op.output):
            raise _NoChain  # The program asks for them.
        if self.obstacles:
            raise self.obstacles[0]
        every = [self._sink(reduction, term) for reduction, term in self.reductions]
        sinks: list[Sink] = []
        for sink in every:  # The others are left to a chain of their own.
            early = self.late.difference(each.op.output for each in sinks)
            if sink.keys == every[0].keys and early.isdisjoint(_buffers(sink.term)):
                sinks.append(sink)
        if not sinks:
            raise _NoChain
        return self._chain_of(sinks)

    def _writer(self, buffer: Buffer) -> Operator | None:
        nests = nests_with(self.func, Written(buffer))
        return self.operator_of(nests[0]) if len(nests) == 1 else None

    def _follow(self) -> None:
        """Sort what reads the scores, directly or through stages."""
        scores, wide = self.op.output, {self.op.output}
        _, *later = nests_with(self.func, scores)
        if not later:
            return
        nests = visit.children(self.func.body.body)
        for nest in nests[list(map(id, nests)).index(id(later[0])) :]:
            read = set(visit.buffers_read(nest))
            if read.isdisjoint(wide) and not any(x in self.late or x in self.stages for x in read):
                continue
            op = self.operator_of(nest)
            is_map = op and op.is_map and op.block.predicate == TRUE and op.output not in read
            loads = [x for x in op.loads if x.buffer in wide] if op else []
            if op and is_map and self._writer(op.output) and not any(map(is_gather, loads)):
                self.stages[op.output] = op
                if loads and op.output not in self.func.params:
                    wide.add(op.output)
                elif loads:
                    self.obstacles.append(_NoChain())
                continue
            self.late.update(visit.buffers_written(nest))
            if read.isdisjoint(wide) or (op and loads and all(map(is_gather, loads))):
                continue
            if op and op.block.init and op.block.predicate == TRUE and as_update(op.store):
                self.reductions.append(
                    (op, self._expanded(op, _update(op).operand, self.stages.get))
                )
            else:
                name = blocks_in(nest)[0].name if blocks_in(nest) else "a nest"
                cause = f'"{name}" reads them, and is neither elementwise nor one plain reduction'
                self.obstacles.append(_NoChain(cause, "give it a nest of its own, with one store"))

    def _expanded(
        self,
        op: Operator,
        term: Expr,
        stage_of: Callable[[Buffer], Operator | None],
        wanted: Callable[[Load], bool] = lambda _: True,
    ) -> Expr:
        ranges, budget = ranges_of(self.func, op), [_LARGEST_TERM]

        def value(node: Expr) -> Expr:
            budget[0] -= 1
            if budget[0] < 0:
                raise _NoChain("the formula of a term is too long to inline", "shorten it")
            if isinstance(node, Load) and wanted(node) and (stage := stage_of(node.buffer)):
                values = solved(self.func, stage, stage.element, node.indices, ranges)
                if set(stage.axes_of(stage.store.value)) <= values.keys():
                    self.inlined.setdefault(op.block.uid, {})[stage.output] = stage
                    return visit.rewrite_expr(substituted(stage.store.value, values, ranges), value)
            return node

        return visit.rewrite_expr(term, value)

    inlined: dict[int, dict[Buffer, Operator]] = field(default_factory=dict)  # for each sink

    def _place(self, op: Operator, term: Expr, scores: Operator) -> dict[Var, Expr] | None:
        """The axes of the scores that a term reads, if it reads one element."""
        ranges = ranges_of(self.func, op)
        loads = (load for load in visit.loads(term) if load.buffer is scores.output)
        found = {
            tuple(x if isinstance(x, Var) else simplify(x, ranges) for x in load.indices)
            for load in loads
        }
        if len(found) != 1 or visit.loads(*(element := found.pop())):
            return None
        values, axes = (
            solved(self.func, scores, scores.element, element, ranges),
            _moving(scores, scores.spatial),
        )
        return {axis: values[axis] for axis in axes} if values.keys() >= set(axes) else None

    def _sink(self, op: Operator, term: Expr) -> Sink:
        scores, name = self.op, f'"{op.name}"'
        place = self._place(op, term, scores)
        reduced = set(_moving(op, op.reduced))
        keys = tuple(a for a, value in (place or {}).items() if visit.variables(value) & reduced)
        if (
            not place
            or not keys
            or any(set(op.axes_of(place[key])) - set(op.reduced) for key in keys)
        ):
            raise _NoChain(
                f"{name} does not reduce them along an axis of theirs", "index them by its axes"
            )

        def is_wide(load: Load) -> bool:
            used = visit.variables(load)
            return (
                bool(used & reduced) and elements(load.buffer) >= _FEWEST_KEYS and bool(used & rows)
            )

        def own_map(buffer: Buffer) -> Operator | None:
            stage = None if buffer in self.func.params else self._writer(buffer)
            return stage if stage and stage.is_map and stage.block.predicate == TRUE else None

        sides = factors_of(scores.block) or ()
        shared = [x for x in sides if keys[-1] in visit.variables(x)]
        rows = visit.variables(*(v for a, v in place.items() if a not in visit.variables(*shared)))
        rows -= visit.variables(*(v for a, v in place.items() if a in visit.variables(*shared)))
        count = scores.size(place)
        factors = [read_factor(op, n, x) for n, x in enumerate(factors_of(op.block) or ())]
        term = self._expanded(op, term, own_map, is_wide)
        if op.size(op.extents) == count:
            return Sink(op, term, keys, place)
        width = width_axis(op, list(place.values()), count)
        follows = {scores.output, *self.stages, *self.late}
        outside = [x for x in factors if follows.isdisjoint(_buffers(x.value))]
        if width is None or len(outside) != 1:
            cause = f"{name} is neither a plain reduction of them nor a GEMM with one more axis"
            raise _NoChain(
                cause, "write O[..., d] += weights * V[..., d], and divide in the weights or after"
            )
        streamed, weights = outside[0], factors[1 - outside[0].position]
        [column], key = op.axes_of(width[0]), op.axes_of(place[keys[-1]])[-1:]
        if isinstance(width[0], Var) and column in visit.variables(weights.value):
            raise _NoChain(f"the weights of {name} change along its width", "apply that afterwards")
        mapping = _mapping(op, weights, streamed, (), (column,), key)
        return Sink(op, term, keys, place, Operand(mapping, streamed), weights.dtype, width[1])

    def _chain_of(self, sinks: list[Sink]) -> Chain:
        op, keys = self.op, sinks[0].keys
        first = self._scores(op, keys)
        streams = [sink for sink in sinks if sink.streamed]
        rows = [
            axis
            for axis in _moving(op, op.spatial)
            if axis not in keys and axis not in first.streamed.factor.axes
            if not any(self._moves_with(sink, axis) for sink in streams)
        ]
        scores = [first]
        for sink, other in self._other_gemms(sinks):
            place = self._place(sink.op, sink.term, other) or {}
            same = {value: axis for axis, value in place.items()}
            theirs = [same.get(sink.place[axis]) for axis in (keys[-1], *rows[-1:])]
            if other.size(place) == op.size(sink.place) and None not in theirs:
                second = self._scores(other, tuple(filter(None, theirs[:1])))
                moves = visit.variables(
                    *(v for a, v in place.items() if a in second.streamed.factor.axes)
                )
                if theirs[-1] not in second.streamed.factor.axes:
                    rows = [
                        a
                        for a in rows
                        if a is rows[-1]
                        or (
                            same.get(sink.place[a])
                            and moves.isdisjoint(visit.variables(sink.place[a]))
                        )
                    ]
                    scores.append(second)
        if not rows:
            raise _NoChain  # Scores of one row are no larger than their operand.
        batch = tuple(axis for axis in _moving(op, op.spatial) if axis not in (*keys, *rows))
        stages = {
            b: x for sink in sinks for b, x in self.inlined.get(sink.op.block.uid, {}).items()
        }
        nests = nests_with(self.func, *(stage.block.uid for stage in stages.values()))
        ordered = tuple(filter(None, map(self.operator_of, nests)))
        chain = Chain(
            tuple(scores),
            ordered,
            tuple(sinks),
            batch,
            tuple(rows[:-1]),
            rows[-1],
            keys[:-1],
            keys[-1],
        )
        _require_gain(chain)
        return chain

    def _moves_with(self, sink: Sink, axis: Var) -> bool:
        """Whether the sink's streamed operand changes along an axis of the scores."""
        assert sink.streamed is not None
        own = sink.op.axes_of(sink.place[axis])
        indices = [x for load in visit.loads(sink.streamed.factor.value) for x in load.indices]
        if visit.variables(sink.streamed.factor.value).isdisjoint(own):
            return False
        if isinstance(sink.place[axis], Var) or visit.loads(*indices):
            return True
        origin = {
            var: 0 if var in sink.op.extents else estimate(var)
            for var in visit.variables(*indices, *sink.place.values())
        }

        def values(exprs: Sequence[Expr], at: dict[Var, int]) -> list[object]:
            return [scalar.evaluate(x, at) for x in exprs]

        # Its axis holds this one as a digit: try the steps that change that digit alone.
        others = [value for other, value in sink.place.items() if other is not axis]
        steps = (origin | {own[0]: n} for n in range(1, min(sink.op.size(own[:1]), 1024)))
        moved = (at for at in steps if values(others, at) == values(others, origin))
        step = (
            next(
                (
                    at
                    for at in moved
                    if values([sink.place[axis]], at) != [0] and values([width], at) == [0]
                ),
                None,
            )
            if (width := self._width_of(sink)) is not None
            else None
        )
        return step is None or values(indices, step) != values(indices, origin)

    def _width_of(self, sink: Sink) -> Expr | None:
        found = width_axis(sink.op, list(sink.place.values()), self.op.size(sink.place))
        return found[0] if found and not isinstance(found[0], Var) else make.const(0)

    def _other_gemms(self, sinks: Sequence[Sink]) -> Iterator[tuple[Sink, Operator]]:
        seen = {self.op.output, *self.func.params, *(sink.op.output for sink in sinks)}
        for sink in sinks:
            for buffer in (x for x in _buffers(sink.term) if x not in seen):
                seen.add(buffer)
                other = self._writer(buffer)
                if other and _is_gemm(other) and elements(buffer) == elements(self.op.output):
                    yield sink, other

    def _scores(self, op: Operator, keys: Axes) -> Scores:
        a, b = (read_factor(op, n, x) for n, x in enumerate(factors_of(op.block) or ()))
        resident, streamed = (b, a) if keys[-1] in a.axes else (a, b)
        depth = _moving(op, op.reduced)
        if set(keys) & set(resident.axes) or not all(depth[0] in x.axes for x in (a, b)):
            raise _NoChain
        own = [
            axis
            for axis in _moving(op, op.spatial)
            if axis in resident.axes and axis not in streamed.axes
        ]
        if not own:
            raise _NoChain
        mapping = _mapping(op, resident, streamed, tuple(own[-1:]), keys[-1:], depth)
        return Scores(
            op, Operand(mapping, resident), Operand(mapping, streamed), op.extents[depth[0]]
        )


def _buffers(term: Expr) -> list[Buffer]:
    return list(dict.fromkeys(load.buffer for load in visit.loads(term)))


def _mapping(op: Operator, a: Factor, b: Factor, m: Axes, n: Axes, k: Axes) -> OperandMapping:
    outer = tuple(axis for axis in op.spatial if axis not in (*m, *n))
    outer_k = tuple(axis for axis in op.reduced if axis not in k)
    return OperandMapping(Contraction(op, a, b, outer, m, n, op.reduced), outer, m, n, outer_k, k)


def _require_gain(chain: Chain) -> None:
    """Two wide GEMMs, as in an MLP, are faster apart."""
    if not chain.gemm_sinks:
        return
    width = max(estimate(sink.width) for sink in chain.sinks if sink.width)
    depth = max(estimate(each.depth) for each in chain.scores)
    if not chain.has_exponential and chain.size(chain.key) < max(
        2 * max(width, depth), _FEWEST_KEYS
    ):
        raise _NoChain
    if width > WIDEST or depth > DEEPEST:
        is_softmax = chain.is_rolling
        cause = f"a tile has room for a width of {WIDEST} and a depth of {DEEPEST}, both constants"
        raise _NoChain(cause * is_softmax, "use more heads of a smaller, fixed size")
