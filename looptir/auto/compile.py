"""`lt.auto_schedule` and `lt.compile`: from a plain function to a schedule, or to a module."""

from __future__ import annotations

import functools
import os
from collections import Counter

from looptir.auto.explanation import TensorCoreWarning, warn
from looptir.auto.precision import with_precision
from looptir.auto.scheduler import Source, apply_rules
from looptir.driver.build import build, default_target, functions_of
from looptir.driver.dump import files_of, replace_dump
from looptir.driver.module import Module
from looptir.driver.repeatable import Function, Unordered
from looptir.driver.schedule import Schedule
from looptir.ir.atomics import DETERMINISTIC
from looptir.ir.errors import ArgumentError, LooptirError
from looptir.ir.expr import Const, Var
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.stmt import Block, For, Stmt, is_marked
from looptir.ir.visit import walk
from looptir.lowering import lower
from looptir.target import Target


def auto_schedule(
    func: Source, target: str | Target | None = None, database: str | os.PathLike[str] | None = None
) -> Schedule:
    """Schedule a function, or each of a module's, by rule. `explain()` on the result says how.

    Given a schedule, it finishes a copy. With a tuning database that has a record for this program
    and target, it replays the fastest.
    """
    target = Target(target)
    tuned = None
    if database is not None:
        from looptir.auto.tuning import best_schedule  # It loads SQLite and the runtime.

        tuned = best_schedule(func, target, database)
    sch, decisions = apply_rules(func, target)
    for warning in (warning for decision in decisions for warning in decision.warnings):
        # A record does not say whether the program could have had tensor cores, but the rules do.
        if tuned is None or isinstance(warning, TensorCoreWarning):
            warn(warning)
    if database is not None and tuned is None:
        sch.explanation = f"The database has no record of this program and target.\n{sch.explain()}"
    return sch if tuned is None else tuned


def compile(
    mod: PrimFunc | IRModule | Schedule,
    target: str | Target | None = None,
    *,
    precision: object = None,
    reduce_precision: object = None,
    database: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Module:
    """Schedule by rule, or as `database` records, and build. What is scheduled is only built.

    `precision` is the dtype that the factors of GEMMs are rounded to, and
    `reduce_precision` that of their sums. `dump` is a folder for the trace, the program after each
    step and each pass, and the source.
    """
    if is_scheduled(mod, Target(target)):
        if precision is not None or reduce_precision is not None:
            raise ArgumentError(
                "this is already scheduled, so its precision is fixed; schedule "
                "lt.with_precision(func, precision, reduce_precision) instead"
            )
        target = default_target(functions_of(mod)) if target is None else Target(target)
        if dump is not None:
            dump_all(mod if isinstance(mod, Schedule) else Schedule(mod), dump, target)
        return build(mod, target=target)

    plain = {
        name: with_precision(func, precision, reduce_precision)
        for name, func in functions_of(mod).items()
    }
    sch = auto_schedule(IRModule(plain), target, database)
    if dump is not None:
        dump_all(sch, dump, Target(target))
    built = build(sch, target=Target(target))
    for name, func in plain.items():
        if isinstance(function := built[name], Unordered):
            function.repeatable = functools.cache(
                functools.partial(_repeatable, func, built.target)
            )
    return built


def _repeatable(func: PrimFunc, target: Target) -> Function:
    return compile(func.with_attr(DETERMINISTIC, True), target)["main"]


def is_scheduled(mod: object, target: Target) -> bool:
    """Whether someone has said how it should run. On the CPU, a split loop is enough."""
    nodes = [node for func in functions_of(mod).values() for node in walk(func.body)]
    if not isinstance(mod, PrimFunc | IRModule):
        return True
    if any(isinstance(n, For) and is_marked(n) for n in nodes):
        return True
    axes = (axis for node in nodes if isinstance(node, Block) for axis in node.axes)
    return target.limits is None and not all(isinstance(axis.value, Var | Const) for axis in axes)


def dump_all(sch: Schedule, folder: str | os.PathLike[str], target: Target) -> None:
    """`sch.dump`, and in `passes/` each kernel after every pass that changed it."""
    files = files_of(sch, target) | {"passes/explanation.txt": f"{sch.explain()}\n"}
    visits = Counter[str]()  # Every kernel meets each pass once.
    shown = ""

    def observe(name: str, body: Stmt) -> None:
        nonlocal shown
        visits[name] += 1
        if (text := str(body)) != shown:
            position = list(visits).index(name) + 1
            files[f"passes/kernel{visits[name]}_{position:02}_{name}.txt"] = f"{text}\n"
        shown = text

    try:
        for func in sch.mod.functions.values():
            lower(func, target.limits, observe=observe)
    except LooptirError:  # The passes up to a failure are how one looks into it.
        replace_dump(folder, files)
        raise
    replace_dump(folder, files)
