"""A schedule's state, and the one path that every step takes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from looptir.ir import visit
from looptir.ir.builder.operators import describe, to_integer
from looptir.ir.errors import ScheduleError, ScriptError
from looptir.ir.expr import Buffer, Var
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.index_map import IndexMap
from looptir.ir.layout import Layout
from looptir.ir.lowered.foreign import refuse_escapes
from looptir.ir.stmt import Block
from looptir.ir.text.excerpt import excerpt
from looptir.schedule.analysis.locate import REPLAYING, Located, Refusal, block_named, find_block
from looptir.schedule.analysis.run_time import require_kept
from looptir.schedule.arguments import (
    MapLike,
    adopted,
    as_data,
    flag,
    integer,
    integers,
    listed,
    reject,
    text,
)
from looptir.schedule.claims import KEEP_THE_ORDER, open_claims, require_lockstep_kept
from looptir.schedule.handles import BlockRV, ExprRV, Handle, LoopRV
from looptir.schedule.primitives.sample import THE_REST
from looptir.schedule.recheck import recheck
from looptir.schedule.trace.steps import STEP_NAMES, Result, Step, leaves, value_text

Method = TypeVar("Method", bound=Callable[..., Any])
BlockLike = BlockRV | str  # a handle or a name
BufferLike = tuple[str, int] | str | Buffer  # ("read", i), ("write", i) or a name
Factors = Sequence[int | ExprRV | None]

_CHECKS = {"bool": flag, "str": text, "int": integer, "Sequence[int]": integers}
_MOST_SHOWN = 12  # members of a list
# Python runs one thread at a time anyway, so all schedules can share a lock.
LOCK = threading.RLock()


def step(method: Method) -> Method:
    """Make a method a step: it is recorded if it succeeds, and changes nothing if it is refused.

    Inside it, `self._func` is the function that its handles belong to, and `self._update` replaces
    that function. Arguments arrive checked if their annotation is one of `_CHECKS`.
    """
    name = method.__name__
    signature = inspect.signature(method)
    parameters = signature.parameters.values()
    variadic = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")
    checks = {p.name: _CHECKS[p.annotation] for p in parameters if p.annotation in _CHECKS}
    STEP_NAMES.add(name)

    @functools.wraps(method)
    def run(self: ScheduleState, /, *args: object, **keywords: object) -> object:
        try:
            bound = signature.bind(self, *args, **keywords)
        except TypeError as error:
            expected = ", ".join(list(signature.parameters)[1:])
            raise ScheduleError(f"{name}({expected}): {error}") from None
        given = dict(list(bound.arguments.items())[1:])
        with self._transaction(), self._explaining(name, given):
            given = {key: as_data(value) for key, value in given.items()}
            self._begin(given)
            self._method = name
            for key, value in given.items():
                bound.arguments[key] = checks[key](value, key) if key in checks else value
            result = method(*bound.args, **bound.kwargs)
            positional = cast(tuple[object, ...], given.pop(variadic, ()))
            self._finish(Step(name, positional, given | self._recorded, _handles_of(result)))
        return result

    return cast(Method, run)


def _handles_of(result: object) -> Handle | tuple[Handle, ...] | None:
    if isinstance(result, list):
        return tuple(result)
    return result if isinstance(result, Handle) else None


class ScheduleState:
    def __init__(
        self,
        mod: IRModule | PrimFunc,
        *,
        seed: int | None = None,
        debug_mask: str | int = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        """Start from a module, or from a function, which becomes `sch.mod["main"]`.

        `seed` fixes what the sampling steps draw. An `error_render_level` other than "detail"
        leaves the script out of refusals. `debug_mask` and `enable_check` are there for TensorIR's
        scripts: every step is always checked.
        """
        if isinstance(mod, PrimFunc):
            mod = IRModule({"main": mod})
        if not isinstance(mod, IRModule) or not len(mod):
            shown = "an empty module" if isinstance(mod, IRModule) else describe(mod)
            raise ScheduleError(f"a Schedule takes a function or a module, not {shown}")
        if error_render_level not in ("detail", "fast", "none"):
            shown = describe(error_render_level)
            raise ScheduleError(f'error_render_level is "detail", "fast" or "none", not {shown}')
        for func in mod.functions.values():
            refuse_escapes(func, ScheduleError)
        self._mod = mod
        self._shows_script = error_render_level == "detail"
        self._default = "main" if "main" in mod else next(iter(mod)) if len(mod) == 1 else None
        # Each change: the step's name, its result, and the length of the trace up to it.
        self._history: list[tuple[str, IRModule, int]] = [("original", mod, 0)]
        self._steps: list[Step] = []
        self._handles: set[Result] = set()
        self._random = random.Random()
        self._active: str | None = None  # the function that the running step works on
        self._method = ""  # its name
        self._given: Mapping[str, object] = {}  # its arguments
        self._recorded: dict[str, object] = {}  # what its trace says in place of an argument
        self.seed(seed)

    @property
    def mod(self) -> IRModule:
        """The module as it now is."""
        return self._mod

    @property
    def func(self) -> PrimFunc:
        """The function being worked on: "main", the only one, or the one that `work_on` chose."""
        with self._explaining("func", None):
            return self._mod[self._function_name(None)]

    @property
    def history(self) -> tuple[tuple[str, IRModule], ...]:
        """`("original", mod)`, then the name and result of each step that changed the program."""
        return tuple((name, mod) for name, mod, _ in self._history)

    def seed(self, seed: int | None) -> None:
        """Restart the random numbers. None and -1 ask the system for a seed."""
        with self._explaining("seed", {"seed": seed}):
            number = -1 if seed is None else integer(as_data(seed), "seed", -1)
        self._random.seed(None if number == -1 else number)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """Undo every step inside if anything goes wrong."""
        with LOCK:
            mod, default, state = self._mod, self._default, self._random.getstate()
            entries, steps = len(self._history), len(self._steps)
            try:
                yield
            except BaseException:
                self._mod, self._default = mod, default
                self._random.setstate(state)
                del self._history[entries:], self._steps[steps:]
                raise

    @contextlib.contextmanager
    def _explaining(self, name: str, given: Mapping[str, object] | None) -> Iterator[None]:
        """Turn a refusal into a `ScheduleError` that shows the call."""
        try:
            with LOCK:
                yield
        except Refusal as refused:
            verdict = "could not be proved legal" if refused.unproved else "is illegal"
            func = self._mod[self._active or next(iter(self._mod))]
            culprit = refused.at if self._shows_script else None
            headline = f"{_call_text(name, given)} {verdict}"
            shown = excerpt(func, culprit)
            raise ScheduleError(headline, refused.why, refused.instead, shown) from None
        except ScriptError as error:
            raise ScheduleError(f"{_call_text(name, given)} is illegal", str(error)) from error
        except RecursionError:
            why = "the program's loops or expressions would nest too deeply"
            raise ScheduleError(f"{_call_text(name, given)} is illegal", why) from None

    @contextlib.contextmanager
    def _querying(self, name: str, **given: object) -> Iterator[None]:
        """For a method that takes handles, and is no step."""
        with self._explaining(name, given):
            self._begin(given)
            yield

    def _begin(self, given: Mapping[str, object]) -> None:
        handles = [value for value in leaves(tuple(given.values())) if isinstance(value, Handle)]
        if any(handle not in self._handles for handle in handles):
            why = "a handle belongs to another schedule"
            raise Refusal(None, why, "ask this schedule's get_block and get_loops for handles")
        functions = {handle.function for handle in handles if not isinstance(handle, ExprRV)}
        if len(functions) > 1:
            why = f"the handles belong to different functions: {', '.join(sorted(functions))}"
            raise Refusal(None, why, "schedule one function at a time")
        self._active = functions.pop() if functions else self._default
        self._given, self._recorded = given, {}

    def _finish(self, done: Step) -> None:
        self._steps.append(done)
        self._handles.update(done.outputs)
        if self._mod is not self._history[-1][1]:
            self._history.append((done.method, self._mod, len(self._steps)))

    def _function_name(self, name: object) -> str:
        chosen = self._default if name is None else text(name, "func_name")
        if chosen is None or chosen not in self._mod:
            why = "it is not clear which function is meant" if name is None else "no such function"
            raise Refusal(None, why, f"call work_on with one of {list(self._mod)}")
        return chosen

    @property
    def _func(self) -> PrimFunc:
        return self._mod[self._function_name(self._active)]

    def _update(self, func: PrimFunc) -> None:
        """Make `func` the result of the running step."""
        if func is not self._func:
            if (
                self._func.claims
                and self._func is self._history[0][1][self._function_name(self._active)]
            ):
                func = replace(func, claims=open_claims(self._func))
            if self._method not in KEEP_THE_ORDER:
                require_lockstep_kept(self._func, func)
            require_kept(self._func, func)
            recheck(self._func, func)
            self._mod = IRModule({**self._mod.functions, self._function_name(self._active): func})

    def _loop(self, loop: object, name: str = "loop") -> Var:
        if not isinstance(loop, LoopRV):
            reject(name, "a loop", loop, "pass one of the loops that get_loops returns")
        if loop.var is None:
            why = f'the sampled location "{loop.name}" is no loop'
            raise Refusal(None, why, "give it to compute_at")
        return loop.var

    def _loops(self, loops: Sequence[object], least: int) -> list[Var]:
        if len(loops) < least:
            raise Refusal(None, f"it needs at least {least} loop(s)", "")
        if any(isinstance(loop, tuple) for loop in loops):
            raise Refusal(None, "it takes loops one by one, not in a list", "unpack it: *loops")
        return [self._loop(loop, "each argument") for loop in loops]

    def _factors(self, factors: object) -> list[int | None]:
        given = [
            None if isinstance(f, ExprRV) and f.value == THE_REST else f
            for f in listed(factors, "factors")
        ]
        numbers = [None if f is None else integer(f, "a factor", least=1) for f in given]
        if numbers.count(None) > 1:
            raise Refusal(None, "more than one factor is None", "give all of them but one")
        return numbers

    def _found(self, block: object, name: str = "block") -> Located[Block]:
        """A block that exists, from a handle or a name."""
        if not isinstance(block, BlockRV | str):
            reject(name, "a block or its name", block, "pass what get_block returns")
        uid = block_named(self._func, block).uid if isinstance(block, str) else block.uid
        return find_block(self._func, uid)

    def _block(self, block: object, name: str = "block") -> int:
        return self._found(block, name).node.uid

    def _blocks(self, blocks: object, name: str = "blocks") -> list[int] | None:
        given = () if blocks is None else listed(blocks, name, may_be_empty=True)
        return None if blocks is None else [self._block(each, f"each of {name}") for each in given]

    def _block_or_loop(self, target: object) -> Var | int:
        if not isinstance(target, BlockRV | LoopRV | str):
            reject("block_or_loop", "a block or a loop", target)
        return self._loop(target) if isinstance(target, LoopRV) else self._block(target)

    def _buffer_at(self, given: object, kind: str, index: object) -> tuple[int, Buffer]:
        """A block's uid, and a buffer that it reads or writes, by its index or its name."""
        block = self._found(given).node
        buffers = visit.block_reads(block) if kind == "read" else visit.block_writes(block)
        # A number in a trace never counts a declared output, so a trace names such a block's reads.
        outputs = visit.buffers_written(block.init) if block.init and kind == "read" else []
        has_output = any(buffer in outputs for buffer in buffers)
        if REPLAYING.get() and not isinstance(index, str):
            buffers = [buffer for buffer in buffers if buffer not in outputs]
        if isinstance(index, str):
            matches = [buffer for buffer in buffers if buffer.name == index]
        else:
            position = integer(index, "a buffer index")
            matches = buffers[position : position + 1] if position >= 0 else []
        if len(matches) != 1:
            why = f'block "{block.name}" {kind}s no single buffer {describe(index)}'
            known = ", ".join(f"{n} ({buffer.name})" for n, buffer in enumerate(buffers))
            raise Refusal(block, why, f"its {kind} indices are: {known or 'none'}")
        if has_output and "read_buffer_index" in self._given:
            self._recorded["read_buffer_index"] = matches[0].name
        elif has_output:
            self._recorded["buffer"] = ("read", matches[0].name)
        return block.uid, matches[0]

    def _buffer(self, given: object, buffer: object) -> tuple[int, Buffer]:
        """The same, from `("read", i)`, `("write", i)`, its name or itself."""
        if isinstance(buffer, tuple) and len(buffer) == 2 and buffer[0] in ("read", "write"):
            return self._buffer_at(given, *buffer)
        if not isinstance(buffer, str | Buffer):
            reject("buffer", '("read", index), ("write", index) or a name', buffer)
        block = self._found(given).node
        places = {b: ("read", n) for n, b in enumerate(visit.block_reads(block))}
        places |= {b: ("write", n) for n, b in enumerate(visit.block_writes(block))}
        matches = [found for found in places if buffer in (found, found.name)]
        if len(matches) != 1:
            name = buffer if isinstance(buffer, str) else buffer.name
            known = ", ".join(f"{place} for {found.name}" for found, place in places.items())
            raise Refusal(block, f'block "{block.name}" uses no single buffer {name}', known)
        if isinstance(buffer, Buffer):
            self._recorded["buffer"] = places[buffer]
            return self._buffer_at(given, *places[buffer])
        return block.uid, matches[0]

    def _index_map(self, function: MapLike, ndim: int) -> IndexMap:
        """Trace a map, so that the step is recorded with expressions and not with code."""
        traced = IndexMap.from_func(function, ndim)
        for output in traced.outputs:
            to_integer(output, "an index map's result")
        self._recorded["index_map"], own = adopted(self._func, traced, "index_map")
        return own

    def _loop_handle(self, var: Var) -> LoopRV:
        return LoopRV(self._function_name(self._active), var, var.name)

    def _block_handle(self, block: Block) -> BlockRV:
        return BlockRV(self._function_name(self._active), block.uid, block.name)

    def _new_block(self, func: PrimFunc, uid: int) -> BlockRV:
        """`_update`, for a primitive that also returns what it made."""
        self._update(func)
        return self._block_handle(find_block(func, uid).node)

    def _new_loop(self, func: PrimFunc, var: Var) -> LoopRV:
        self._update(func)
        return self._loop_handle(var)

    def _new_loops(self, func: PrimFunc, loops: Sequence[Var]) -> list[LoopRV]:
        return [self._new_loop(func, var) for var in loops]


def _call_text(name: str, given: Mapping[str, object] | None) -> str:
    def shown(value: object) -> str:
        if isinstance(value, Handle):
            return str(value.value) if isinstance(value, ExprRV) else value.name
        if isinstance(value, tuple | list) and len(value) <= _MOST_SHOWN:
            flat = all(isinstance(v, Handle | int | float | str | None) for v in value)
            return value_text(value, shown) if flat else "..."
        if isinstance(value, str | Layout | IndexMap):
            return value_text(value, shown)
        return describe(value) if isinstance(value, int | float | None) else "..."

    if given is None:
        return name
    parts: list[str] = []
    for key, value in given.items():
        if key in ("loops", "ordered_loops") and isinstance(value, tuple):
            parts += map(shown, value)
        else:
            parts.append(f"{key}={value}" if isinstance(value, bool) else shown(value))
    return f"{name}({', '.join(parts)})"
