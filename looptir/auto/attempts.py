"""Trying a nest's options on copies of the schedule, until one schedules and lowers."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from looptir.auto.explanation import Refusal
from looptir.auto.patterns.operator import blocks_in
from looptir.auto.patterns.scans import dependent_kind
from looptir.auto.state import Option, State
from looptir.ir import make, visit
from looptir.ir.analysis.access import Site, sites
from looptir.ir.analysis.coverage import private_stretch
from looptir.ir.analysis.reducers import accumulator_dtype, is_float_sum
from looptir.ir.equality import structural_equal
from looptir.ir.errors import BuildError, ScheduleError
from looptir.ir.expr import Binary, Buffer, Var
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import TENSORIZE, Block, For, Stmt, Store, annotation
from looptir.lowering import check_lowers, lower
from looptir.lowering.mapping.sum_in_levels import LEVELS, has_computed_index, without_named_sums
from looptir.schedule.analysis.nest_index import accesses_to, nests_with
from looptir.schedule.recheck import lowered_next

_PATIENCE = 2  # Refusals take as long as successes, and a third seldom has a new reason.
_MOST_COMPARED = 32


def first_accepted(
    state: State, nest: Stmt, offered: Sequence[Option], forced: str | None
) -> tuple[State, Option, Stmt, tuple[Refusal, ...]]:
    """The state with the kernel made, its option, the kernel, and what was refused before it."""
    name = blocks_in(nest)[0].name
    failure: Exception = ScheduleError(f'no option for "{name}" is called {forced!r}')
    refused: list[Refusal] = []
    options = [option for option in offered if forced in (None, option.description)]
    for option, folds_epilogues in _attempts(options, refused):
        trial = state.fork()
        if not folds_epilogues:  # The copies that the rule itself makes are still folded.
            trial.kept_apart = frozenset(state.uids())
        try:
            with lowered_next() if option.chain else contextlib.nullcontext():
                block = option.apply(trial)
            if option.levels:
                _ask_for_levels(trial, trial.nest_of(block), *option.levels)
            kernel = trial.nest_of(block)
            _check_kernel(trial, kernel, may_assume=kernel is nest)
        except (ScheduleError, BuildError) as error:
            epilogue = trial.fused if option.tier and folds_epilogues else ()
            refused.append(Refusal(option, error, epilogue))
            failure = error
        else:
            return trial, option, kernel, tuple(refused)
    raise failure


def _attempts(options: Sequence[Option], refused: list[Refusal]) -> Iterator[tuple[Option, bool]]:
    """Each with whether to fold the epilogue in. The caller adds to `refused` as it goes.

    A kernel more costs less than a slower tier does.
    """
    for tier, group in itertools.groupby(options, key=lambda option: option.tier):
        members, blamed = list(group), 0
        for option in members:
            if blamed < _PATIENCE and not _is_hopeless(option, refused):
                yield option, True
                blamed += bool(refused[-1].epilogue)
        for option in members if tier and blamed else ():
            if not _is_hopeless(option, [each for each in refused if not each.epilogue]):
                yield option, False


def _is_hopeless(option: Option, refused: Sequence[Refusal]) -> bool:
    others = [refusal.option for refusal in refused]
    if any(option.family == other.family for other in others):
        return True
    return sum(option.rule == other.rule != "" for other in others) >= _PATIENCE


def _check_kernel(state: State, nest: Stmt, may_assume: bool = False) -> None:
    """Only lowering knows whether a kernel fits the hardware, and serves every size."""
    alone = _alone(state, nest)
    unnamed = _without_names(alone)
    if any(structural_equal(unnamed, known) for known in state.checked[-_MOST_COMPARED:]):
        return
    func, target = state.sch.func, state.target
    if len(state.nests()) == 1 and not func.assumptions:
        assumptions = lower(func, target.limits).assumptions
    else:
        assumptions = check_lowers(alone, target.limits)
    # Upper limits on sizes come with every kernel.
    limits = [a for a in assumptions if isinstance(a.condition, Binary) and a.condition.op == "<="]
    narrowing = [a for a in assumptions if a not in limits]
    if not narrowing:
        state.checked += (unnamed,)
    elif not may_assume and not state.assumes_aligned:
        raise BuildError("it would serve only some sizes", narrowing[0].reason)


def _alone(state: State, nest: Stmt) -> PrimFunc:
    """The nest as a function, with what it shares with the other nests as parameters."""
    func = state.sch.func
    used = {*visit.buffers_read(nest), *visit.buffers_written(nest)}
    allocs = [buffer for buffer in func.body.allocs if buffer in used]
    passed = [x for x in allocs if len(nests_with(func, x)) > 1 and not _is_reused(func, x, nest)]
    own = tuple(buffer for buffer in allocs if buffer not in passed)
    root = replace(func.body, body=nest, allocs=own)
    return replace(func, params=(*func.params, *passed), body=root, assumptions=())


def _is_reused(func: PrimFunc, buffer: Buffer, nest: Stmt) -> bool:
    """Whether the nest shares the buffer with others, but none of its values."""
    if not isinstance(nest, For) or buffer not in visit.buffers_written(nest):
        return False
    rewrites = sum(buffer in visit.buffers_written(other) for other in nests_with(func, buffer)) > 1
    return rewrites and private_stretch(accesses_to(func, [buffer]), nest.var) is not None


def _without_names(func: PrimFunc) -> PrimFunc:
    """Equal for kernels that do the same to other arrays, as a model's repeated layers do."""

    def unnamed(stmt: Stmt) -> Stmt:
        return replace(stmt, name="") if isinstance(stmt, Block) else stmt

    used = dict.fromkeys([*visit.buffers_read(func.body), *visit.buffers_written(func.body)])
    arrays = tuple(buffer for buffer in used if buffer in func.params)
    scalars = tuple(param for param in func.params if isinstance(param, Var))
    root = visit.map_children(func.body, lambda nest: visit.rewrite(nest, unnamed))
    assert isinstance(root, Block)
    return replace(func, params=arrays + scalars, body=root)


def _ask_for_levels(state: State, kernel: Stmt, most: int, run: int) -> None:
    """For sums of which a thread adds over `most` terms, and for all that are in narrow floats."""
    long: dict[int, Block] = {}
    for store, site in sites(without_named_sums(kernel), Site.of(state.sch.func)):
        if not isinstance(store, Store) or not is_float_sum(store):
            continue
        if any(annotation(block, key) for block in site.blocks for key in (TENSORIZE, LEVELS)):
            continue
        choosing = visit.variables(*map(site.resolve, store.indices))
        loops = [loop for loop in site.loops if loop.var not in choosing]
        is_narrow = accumulator_dtype(store.buffer.dtype) != store.buffer.dtype
        lengths = (make.constant_of(loop.extent) for loop in loops if is_narrow or not loop.thread)
        terms = math.prod(math.inf if length is None else length for length in lengths)
        is_scatter = has_computed_index(store) and dependent_kind(state.sch.func, kernel)
        if is_scatter or terms > (1 if is_narrow else most):
            long[site.blocks[-1].uid] = site.blocks[-1]
    for block in long.values():
        state.sch.annotate(state.handle(block), LEVELS, run)
