"""Applying the rules: a kernel at a time, take the first option that schedules and lowers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from looptir.auto.attempts import first_accepted
from looptir.auto.diagnostics.fusion import stored_scores
from looptir.auto.diagnostics.parallelism import too_few_threads
from looptir.auto.diagnostics.tensor_cores import lost_tensor_cores
from looptir.auto.explanation import (
    Decision,
    FusionWarning,
    ParallelismWarning,
    TensorCoreWarning,
    describe,
)
from looptir.auto.patterns.chain import Chain
from looptir.auto.patterns.operator import blocks_in
from looptir.auto.preparation import prepared
from looptir.auto.rules import cpu
from looptir.auto.rules.table import BY_HAND, next_nest, options_for, subject_of
from looptir.auto.state import Option, State
from looptir.driver.schedule import Schedule
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.stmt import Stmt
from looptir.target import Target

Source = PrimFunc | IRModule | Schedule
_MOST_CANDIDATES = 150


@dataclass(frozen=True)
class Candidate:
    """The rules' schedule, with at most one kernel's choice changed. `description` says which."""

    description: str
    _source: Source = field(repr=False)
    _target: Target = field(repr=False)
    _change: tuple[int, str] | None = None  # the number of a decision, and the option to take

    def schedule(self) -> Schedule:
        """Raises `ScheduleError` or `BuildError` if the changed choice is refused."""
        return apply_rules(self._source, self._target, self._change)[0]


def candidates(func: Source, target: str | Target | None = None) -> Iterator[Candidate]:
    """What `auto_schedule` would give, then the other choices with the best predicted first."""
    target = Target(target)
    _, decisions = apply_rules(func, target)
    yield Candidate("; ".join(_label(d, d.chosen, decisions) for d in decisions), func, target)
    others: dict[str, tuple[float, Candidate]] = {}
    for number, decision in enumerate(decisions):
        refused = {each.option.family for each in decision.refused if not each.epilogue}
        for option in decision.options:
            is_new = option.description != decision.chosen.description
            if is_new and option.family not in refused and option.cost < 3 * decision.chosen.cost:
                label = _label(decision, option, decisions)
                candidate = Candidate(label, func, target, (number, option.description))
                others.setdefault(label, (option.cost / decision.chosen.cost, candidate))
    ranked = sorted(others.values(), key=lambda pair: pair[0])
    yield from (candidate for _, candidate in ranked[: _MOST_CANDIDATES - 1])


def _label(decision: Decision, option: Option, decisions: list[Decision]) -> str:
    return f"{decision.name}: {option.description}" if len(decisions) > 1 else option.description


def apply_rules(
    source: Source, target: Target, change: tuple[int, str] | None = None
) -> tuple[Schedule, list[Decision]]:
    sch = source.copy() if isinstance(source, Schedule) else Schedule(source)
    names, texts = list(sch.mod), []
    decisions: list[Decision] = []
    for name in names:
        if len(names) > 1:
            sch.work_on(name)
        state, inlined = prepared(State(sch, target))
        if target.limits is None:
            state = cpu.cut_long_reductions(state)
        known = {block.uid: block.name for block in blocks_in(state.sch.func.body)}
        made: list[tuple[Decision, Stmt]] = []
        while (nest := next_nest(state)) is not None:
            forced = change[1] if change and change[0] == len(decisions) + len(made) else None
            chains = [d.chosen.chain for d, _ in made if d.chosen.chain]
            state, decision, kernel = _decide(state, nest, known, forced, chains)
            made.append((decision, kernel))
        sch = state.sch
        order = [blocks_in(nest)[0].uid for nest in state.nests() if blocks_in(nest)]
        own = [replace(d, position=order.index(blocks_in(kernel)[0].uid)) for d, kernel in made]
        heading = f"{sch.func.name}, for {target}"
        texts.append(describe(heading, inlined, own, "kernel" if target.limits else "nest"))
        decisions += own
    sch.explanation = "\n\n".join(texts)
    return sch, decisions


def _decide(
    state: State, nest: Stmt, known: dict[int, str], forced: str | None, chains: list[Chain]
) -> tuple[State, Decision, Stmt]:
    options, name = options_for(state, nest), blocks_in(nest)[0].name
    trial, option, kernel, refused = first_accepted(state, nest, options, forced)
    inside = [known[block.uid] for block in blocks_in(kernel) if block.uid in known]
    folded = [block for block in trial.fused if block in known.values()]
    blocks = dict.fromkeys([*(inside or [name]), *folded])
    lost = lost_tensor_cores(state, nest, kernel, [x.why for x in refused], option.chain)
    warnings: list[Warning] = [TensorCoreWarning(message) for message in lost]
    if option.family != BY_HAND and not option.chain:
        warnings += map(FusionWarning, stored_scores(state, nest, refused, chains))
    if option.family != BY_HAND and (idle := too_few_threads(state, nest, kernel)):
        warnings.append(ParallelismWarning(idle))
    subject = str(option.chain or subject_of(state, nest))
    decision = Decision(name, tuple(blocks), subject, options, option, refused, tuple(warnings))
    finished = trial.finished | {block.uid for block in blocks_in(kernel)}
    return replace(trial, finished=finished, fused=(), kept_apart=frozenset()), decision, kernel
