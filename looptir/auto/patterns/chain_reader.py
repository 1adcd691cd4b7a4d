"""Finding a chain, from what reads a GEMM's results and at which indices."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from looptir.auto.patterns.chain import (
    DEEPEST,
    WIDEST,
    Chain,
    Operand,
    Scores,
    Sink,
    Unfused,
    is_exponential,
)
from looptir.auto.patterns.contraction import (
    Axes,
    Contraction,
    Factor,
    OperandMapping,
    read_factor,
)
from looptir.auto.patterns.operator import (
    Operator,
    blocks_in,
    estimate,
)
from looptir.ir import make, scalar, visit
from looptir.ir.analysis.access import Access, Site
from looptir.ir.analysis.gemm import factors_of
from looptir.ir.analysis.reducers import as_update
from looptir.ir.arith import Ranges, Sum, simplify, to_expr
from looptir.ir.expr import TRUE, Buffer, Call, Const, Expr, Load, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import Stmt, statements
from looptir.schedule.analysis.nest_index import Written, nests_with, positions_with
from looptir.schedule.primitives.compute.compute_inline import axes_at, substituted

_LARGEST_TERM = 600  # nodes
_FEWEST_KEYS = 128  # for two GEMMs with no exponential between them
OperatorOf = Callable[[Stmt], Operator | None]


class _NoChain(Exception):
    """Without a cause, the program would gain nothing."""

    def __init__(self, cause: str = "", cure: str = "") -> None:
        self.cause, self.cure = cause, cure


def read_chain(func: PrimFunc, op: Operator, operator_of: OperatorOf) -> Chain | Unfused | None:
    """The chain whose scores `op` computes. `operator_of` gives those of unscheduled nests."""
    if not _is_gemm(op) or any(extent == 0 for extent in op.extents.values()):
        return None
    reader = _Reader(func, op, operator_of)
    try:
        chain = reader.chain()
    except _NoChain as refusal:
        is_softmax = any(
            is_exponential(part) and op.output in _buffers(part)
            for _, term in reader.reductions
            for part in visit.walk_expr(term)
            if isinstance(part, Call)
        )
        return Unfused(refusal.cause, refusal.cure) if is_softmax and refusal.cause else None
    for other in (each.op for each in chain.scores[1:]):  # The one that most sinks read leads.
        if positions_with(func, other.block.uid) > positions_with(func, op.block.uid):
            longer = read_chain(func, other, operator_of)
            if isinstance(longer, Chain) and len(longer.sinks) > len(chain.sinks):
                chain = longer
    return chain


def _is_gemm(op: Operator) -> bool:
    is_plain = op.block.init is not None and op.block.predicate == TRUE
    return is_plain and len(_moving(op, op.reduced)) == 1 and factors_of(op.block) is not None


def _moving(op: Operator, axes: Sequence[Var]) -> Axes:
    return tuple(axis for axis in axes if op.extents[axis] != 1)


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


def simplified(indices: Sequence[Expr], ranges: Ranges) -> list[Expr]:
    return [x if isinstance(x, Var) else simplify(x, ranges) for x in indices]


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
    late: set[Buffer] = field(default_factory=set)  # whatever else does
    reductions: list[tuple[Operator, Expr]] = field(default_factory=list)  # with their terms
    inlined: dict[Operator, set[int]] = field(default_factory=dict)  # the stages in each term

    def chain(self) -> Chain:
        if self.op.output in self.func.params or not self._writer(self.op.output):
            raise _NoChain
        obstacles = list(self._follow())
        if obstacles or not self.reductions:
            raise min(obstacles, key=lambda each: bool(each.cause), default=_NoChain())
        every = [self._sink(reduction, term) for reduction, term in self.reductions]
        sinks: list[Sink] = []
        for sink in every:  # The others are left to a chain with scores of its own.
            unknown = self.late.difference(each.op.output for each in sinks)
            widths = [estimate(each.width) for each in (*sinks, sink) if each.width]
            fits = len(widths) < 2 or sum(widths) <= WIDEST
            if fits and sink.keys == every[0].keys and unknown.isdisjoint(_buffers(sink.term)):
                sinks.append(sink)
        is_deep = self.op.size(self.op.reduced) > DEEPEST
        if not sinks or (is_deep and len(sinks) < len(every)):
            raise _NoChain
        return _with_gain(self._chain_of(sinks))

    def _operator(self, nest: Stmt) -> Operator | None:
        op = self.operator_of(nest)
        return op if op and not op.further and op.block.predicate == TRUE else None

    def _writer(self, buffer: Buffer) -> Operator | None:
        nests = nests_with(self.func, Written(buffer))
        return self._operator(nests[0]) if len(nests) == 1 else None

    def _follow(self) -> Iterator[_NoChain]:
        """Sort what reads the scores, directly or through stages. Yields what needs them stored."""
        func, wide = self.func, {self.op.output}
        nests, [place] = statements(func.body.body), positions_with(func, self.op.block.uid)
        while (place := place + 1) <= positions_with(func, *wide)[-1]:
            nest, read = nests[place], set(visit.buffers_read(nests[place]))
            if read.isdisjoint((*wide, *self.late, *self.stages)):
                continue
            op = self._operator(nest)
            loads = [x for x in op.loads if x.buffer in wide] if op else []
            is_map = op and op.is_map and op.output not in read and self._writer(op.output)
            if op and is_map and not any(map(is_gather, loads)):
                self.stages[op.output] = op
                if loads and op.output in func.params:
                    yield _NoChain()
                elif loads:
                    wide.add(op.output)
                continue
            self.late.update(visit.buffers_written(nest))
            if read.isdisjoint(wide) or (loads and all(map(is_gather, loads))):
                continue
            if op and op.block.init and (update := as_update(op.store)):
                term = self._expanded(op, update.operand, lambda x: self.stages.get(x.buffer))
                self.reductions.append((op, term))
            else:
                name = blocks_in(nest)[0].name if blocks_in(nest) else "a nest"
                cause = f'"{name}" reads them, and is neither elementwise nor one plain reduction'
                yield _NoChain(cause, "give it a nest of its own, with one store")

    def _expanded(
        self, op: Operator, term: Expr, stage_of: Callable[[Load], Operator | None]
    ) -> Expr:
        ranges, nodes = ranges_of(self.func, op), itertools.count()

        def value(node: Expr) -> Expr:
            if next(nodes) > _LARGEST_TERM:
                raise _NoChain("the formula of a term is too long to inline", "shorten it")
            if isinstance(node, Load) and (stage := stage_of(node)):
                values = solved(self.func, stage, stage.element, node.indices, ranges)
                if set(stage.axes_of(stage.store.value)) <= values.keys():
                    self.inlined.setdefault(op, set()).add(stage.block.uid)
                    return visit.rewrite_expr(substituted(stage.store.value, values, ranges), value)
            return node

        return visit.rewrite_expr(term, value)

    def _place(self, op: Operator, term: Expr, scores: Operator) -> dict[Var, Expr]:
        """The axes of the scores that a term reads; none unless it reads one element."""
        ranges, axes = ranges_of(self.func, op), _moving(scores, scores.spatial)
        loads = (load for load in visit.loads(term) if load.buffer is scores.output)
        found = {tuple(simplified(load.indices, ranges)) for load in loads}
        if len(found) != 1 or visit.loads(*(element := found.pop())):
            return {}
        values = solved(self.func, scores, scores.element, element, ranges)
        return {axis: values[axis] for axis in axes} if values.keys() >= set(axes) else {}

    def _sink(self, op: Operator, term: Expr) -> Sink:
        scores, name, reduced = self.op, f'"{op.name}"', set(op.reduced)
        place = self._place(op, term, scores)
        keys = tuple(axis for axis, value in place.items() if visit.variables(value) & reduced)
        if not keys or any(set(op.axes_of(place[key])) - reduced for key in keys):
            cause = f"{name} does not reduce them along an axis of theirs"
            raise _NoChain(cause, "index them by its own axes")
        term, count = self._with_side_stages(op, term, place, keys[-1]), scores.size(place)
        if op.size(op.extents) == count:
            return Sink(op, term, keys, place)
        if op.size(op.extents) < count:
            raise _NoChain(
                f"{name} reduces only a part of them", "slice the GEMM's operands instead"
            )
        width = width_axis(op, list(place.values()), count)
        factors = [read_factor(op, n, x) for n, x in enumerate(factors_of(op.block) or ())]
        follows = {scores.output, *self.stages, *self.late}
        outside = [x for x in factors if follows.isdisjoint(_buffers(x.value))]
        if width is None or len(outside) != 1:
            cause = f"{name} is neither a plain reduction of them nor a GEMM with one more axis"
            raise _NoChain(
                cause, "write O[..., d] += weights * V[..., d], with any divisor in the weights"
            )
        streamed, weights = outside[0], factors[1 - outside[0].position]
        if width[0] in weights.axes:
            raise _NoChain(f"the weights of {name} change along its width", "apply that afterwards")
        key = op.axes_of(place[keys[-1]])[-1:]
        operand = Operand(_mapping(op, weights, streamed, (), op.axes_of(width[0]), key), streamed)
        return Sink(op, term, keys, place, operand, weights.dtype, width[1])

    def _with_side_stages(
        self, op: Operator, term: Expr, place: Mapping[Var, Expr], key: Var
    ) -> Expr:
        """Inline what else has a value for each row and key, such as a computed mask or bias."""
        streamed = visit.variables(
            *(x for x in factors_of(self.op.block) or () if key in visit.variables(x))
        )
        rows = visit.variables(*(value for axis, value in place.items() if axis not in streamed))
        rows -= visit.variables(*(value for axis, value in place.items() if axis in streamed))

        def stage_of(load: Load) -> Operator | None:
            used = visit.variables(load)
            is_wide = used & rows and used & visit.variables(place[key])
            stage = self._writer(load.buffer) if is_wide else None
            return stage if stage and stage.is_map and load.buffer not in self.func.params else None

        return self._expanded(op, term, stage_of)

    def _chain_of(self, sinks: list[Sink]) -> Chain:
        op, keys = self.op, sinks[0].keys
        scores = [_scores(op, keys[-1])]
        streams = [(sink, sink.streamed.factor.value) for sink in sinks if sink.streamed]
        for sink, other, place in self._other_gemms(sinks):
            theirs = [axis for axis, value in place.items() if value == sink.place[keys[-1]]]
            with contextlib.suppress(_NoChain):  # It is then an input like any other.
                scores += (_scores(other, key) for key in theirs)
                moving = [place[x] for x in scores[-1].streamed.factor.axes if x in place]
                streams += ((sink, value) for value in moving)
        fixed = {*keys, *scores[0].streamed.factor.axes}.union(
            *itertools.starmap(self._axes_of, streams)
        )
        rows = tuple(axis for axis in _moving(op, op.spatial) if axis not in fixed)
        if not rows or set(keys) & set(scores[0].resident.factor.axes):
            raise _NoChain  # The scores of one row are no larger than their operand.
        batch = tuple(axis for axis in _moving(op, op.spatial) if axis not in (*keys, *rows))
        uids = set[int]().union(*(self.inlined.get(sink.op, ()) for sink in sinks))
        stages = tuple(filter(None, map(self._operator, nests_with(self.func, *uids))))
        *group, row = rows
        return Chain(
            tuple(scores), stages, tuple(sinks), batch, tuple(group), row, keys[:-1], keys[-1]
        )

    def _axes_of(self, sink: Sink, value: Expr) -> set[Var]:
        """The axes of the scores that a value of the sink's axes changes with."""
        place, ranges = dict(sink.place), ranges_of(self.func, self.op)
        if width := width_axis(sink.op, list(place.values()), self.op.size(place)):
            place[column := Var("column")] = width[0]
            ranges = ranges.with_loops({column: Sum.of(estimate(width[1]))})
        probe = Load(
            Buffer("", tuple(to_expr(ranges.extents[x], ranges) for x in place), value.dtype),
            tuple(place.values()),
        )
        values = solved(self.func, sink.op, probe, list(place), ranges)
        moved = substituted(value, values, ranges)
        return visit.variables(moved if visit.loads(moved) else simplify(moved, ranges))

    def _other_gemms(
        self, sinks: Sequence[Sink]
    ) -> Iterator[tuple[Sink, Operator, dict[Var, Expr]]]:
        """Those with a result for each score, each with a sink that reads it, and where."""
        seen = {self.op.output, *self.func.params, *(sink.op.output for sink in sinks)}
        for sink in sinks:
            for buffer in (x for x in _buffers(sink.term) if x not in seen):
                seen.add(buffer)
                other = self._writer(buffer)
                place = self._place(sink.op, sink.term, other) if other and _is_gemm(other) else {}
                if other and place and other.size(place) == self.op.size(sink.place):
                    yield sink, other, place


def _scores(op: Operator, key: Var) -> Scores:
    a, b = (read_factor(op, n, x) for n, x in enumerate(factors_of(op.block) or ()))
    resident, streamed = (b, a) if key in a.axes else (a, b)
    [depth] = _moving(op, op.reduced)
    rows = [x for x in _moving(op, op.spatial) if x in resident.axes and x not in streamed.axes]
    if not rows or key in resident.axes or depth not in a.axes or depth not in b.axes:
        raise _NoChain
    mapping = _mapping(op, resident, streamed, (rows[-1],), (key,), (depth,))
    return Scores(op, Operand(mapping, resident), Operand(mapping, streamed), op.extents[depth])


def _buffers(term: Expr) -> list[Buffer]:
    return list(dict.fromkeys(load.buffer for load in visit.loads(term)))


def _mapping(op: Operator, a: Factor, b: Factor, m: Axes, n: Axes, k: Axes) -> OperandMapping:
    outer = tuple(axis for axis in op.spatial if axis not in (*m, *n))
    outer_k = tuple(axis for axis in op.reduced if axis not in k)
    return OperandMapping(Contraction(op, a, b, outer, m, n, op.reduced), outer, m, n, outer_k, k)


def _with_gain(chain: Chain) -> Chain:
    """Two wide GEMMs, as in an MLP, are faster apart."""
    if not chain.gemm_sinks:
        return chain
    width = max(estimate(sink.width) for sink in chain.sinks if sink.width)
    depth = max(estimate(each.depth) for each in chain.scores)
    is_short = chain.size(chain.key) < max(2 * width, 2 * depth, _FEWEST_KEYS)
    if is_short and not chain.has_exponential:
        raise _NoChain
    if width > WIDEST or depth > DEEPEST:
        cause = f"a tile has room for a width of {WIDEST} and a depth of {DEEPEST}, both constants"
        raise _NoChain(cause if chain.is_rolling else "", "use more heads of a smaller, fixed size")
    return chain
