"""Reads a function's statements: loops, blocks, branches and macros."""

from __future__ import annotations

import ast
import builtins
import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from looptir.ir import make, visit
from looptir.ir.analysis.combiner import Combiner
from looptir.ir.arith import Ranges, normalize
from looptir.ir.builder.operators import Symbolic, counter_dtype, describe, difference, to_operand
from looptir.ir.dtype import INT64, UINT32, DType
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Const, Expr, Var
from looptir.ir.lowered.foreign import EVALUATE, has_effects
from looptir.ir.stmt import (
    THREAD_AXES,
    Assert,
    Barrier,
    Block,
    For,
    If,
    Invoke,
    Print,
    Stmt,
    seq,
    while_loop,
)
from looptir.ir.visit import loads, variables
from looptir.parser import constructs
from looptir.parser.assignments import AssignmentReader
from looptir.parser.blocks import BlockBuilder, merged
from looptir.parser.constructs import (
    Construct,
    Loops,
    LoopSpec,
    MacroCall,
    ThreadIndex,
    loop_bounds,
)
from looptir.parser.evaluator import Evaluator, name_of, unbound_locals
from looptir.parser.state import Counter
from looptir.parser.threads import all_reduction

_MACRO_STEPS = 10  # A call takes about as long as that many operators.
_MOST_PRINTED = 32  # as many values as CUDA's printf takes
_ADVICE = {
    ast.Break: "a script has no `break`; guard the rest of the loop with an `if`",
    ast.Continue: "a script has no `continue`; guard the rest of the body with an `if`",
    ast.Return: "a script returns nothing; store the result in a buffer parameter",
    ast.FunctionDef: "define helpers and macros outside the function",
}


class StatementReader(AssignmentReader):
    _reducer: Combiner | None = None  # of the latest "reduce_scope"

    def read_block(self, builder: BlockBuilder, nodes: Sequence[ast.stmt]) -> Block:
        outer, self.block = self.block, builder
        body = self._body(nodes, in_header=True)
        self.block = outer
        return builder.finish(body)

    def _body(self, nodes: Sequence[ast.stmt], in_header: bool = False) -> Stmt:
        with self.sequence(in_header) as collected:
            self._statements(nodes)
        return collected[0]

    def _scoped_body(self, nodes: Sequence[ast.stmt]) -> Stmt:
        with self.evaluator.scopes.inner():
            return self._body(nodes)

    def _statements(self, nodes: Sequence[ast.stmt]) -> None:
        around = self.node
        for node in nodes:
            self.node = node
            with self.evaluator.source.blame(node):
                self.state.budget.spend()
                self._statement(node)
        self.node = around

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
                self.assignment(node)
            case ast.For(orelse=[]):
                self._loops(node)
            case ast.While(orelse=[]):
                self._while(node)
            case ast.With(items, body):
                self._with(items, body)
            case ast.If():
                self._branches(node)
            case ast.Pass() | ast.Expr(ast.Constant(str() | builtins.Ellipsis)):
                pass
            case ast.Expr(value):
                self._effect(self.evaluator.evaluate(value))
            case ast.Assert(test, message):
                value = self.evaluator.evaluate(test, as_test=True)
                if isinstance(value, Symbolic) or not self._python_truth(value):
                    self._assert(value, message and self.evaluator.evaluate(message))
            case _:
                default = "a script cannot contain this kind of statement"
                raise ScriptError(_ADVICE.get(type(node), default))

    @staticmethod
    def _python_truth(value: object) -> bool:
        if isinstance(value, Construct):
            raise ScriptError(f"this belongs in `{value.usage}`")
        try:
            return bool(value)
        except (TypeError, ValueError) as error:
            raise ScriptError(f"{describe(value)} is neither true nor false: {error}") from error

    def _effect(self, value: object) -> None:
        """A call on a line of its own."""
        match value:
            case None:
                pass
            case MacroCall():
                self._inline(value)
            case constructs.Attributes(of_function=True):
                self.state.attrs = merged(self.state.attrs, value.annotations)
            case constructs.Attributes():
                block = self.header("T.block_attr", root_too=True)
                block.annotations = merged(block.annotations, value.annotations)
            case constructs.Regions():
                self.header("T.reads or T.writes", root_too=True).add_regions(value, self.place)
            case constructs.Where(condition):
                self.header("T.where").add_condition(condition, self.place)
            case constructs.Assumption(condition):
                self._assume(self.checked(condition))
            case constructs.Assertion(condition, message):
                self._assert(condition, message)
            case constructs.AtomicUpdate(store):
                self.emit(replace(store, value=self.checked(store.value)))
            case constructs.Printing():
                self._print(value)
            case constructs.Launch():
                self.launch(value, str(value.loop.thread).replace(".", "_"))
            case constructs.TileCall(tile):
                self.state.declared[(nest := tile(self.state.fragments)).uid] = []
                self.emit(nest)
            case constructs.Note(reducer):
                self._reducer = reducer or self._reducer
            case constructs.Synchronization(reach):
                self.emit(Barrier(reach))
            case constructs.AllReduction():
                for expr in (*value.values, value.condition, *value.results):
                    self.checked(expr)
                self.emit(all_reduction(value, self._reducer, self.state))
            case constructs.Evaluation(expr):
                self.emit(Invoke(EVALUATE, (self.checked(expr),)))
            case Symbolic(expr=expr) if has_effects(expr):
                self._effect(constructs.Evaluation(expr))
            case Construct():
                raise ScriptError(f"this belongs in `{value.usage}`")
            case _:
                raise ScriptError(f"{describe(value)} is computed but not used; assign it")

    def _is_known_at_the_call(self, condition: Expr) -> bool:
        bound_here = (variables(condition) & self.state.visible).difference(self.state.params)
        return not (loads(condition) or has_effects(condition) or bound_here)

    def _assert(self, test: object, message: object) -> None:
        if not isinstance(test, Symbolic):
            if not self._python_truth(test):
                reason = "" if message is None else f": {describe(message)}"
                raise ScriptError(f"the assertion fails{reason}")
            return
        if not isinstance(message, str | None):
            raise ScriptError("an assertion's message is a fixed string; T.print shows values")
        condition = self.checked(make.as_condition(to_operand(test)))
        text = message or str(condition)
        if self.in_header and self.block is self.root and self._is_known_at_the_call(condition):
            self.state.assumptions.append(condition)
            self.state.messages[condition] = text
        else:
            self.emit(Assert(condition, text))

    def _print(self, call: constructs.Printing) -> None:
        if not isinstance(call.sep, str):
            raise ScriptError(f"sep= is a string, not {describe(call.sep)}")
        texts, values = [""], []
        for number, value in enumerate(call.values):
            texts[-1] += call.sep if number else ""
            for part in value.parts if isinstance(value, constructs.Text) else (value,):
                if isinstance(part, Symbolic):
                    values.append(self.checked(make.as_expr(to_operand(part))))
                    texts.append("")
                elif isinstance(part, str | int | float) and "\0" not in str(part):
                    texts[-1] += str(part)
                else:
                    raise ScriptError(f"print takes text and single values, not {describe(part)}")
        if len(values) > _MOST_PRINTED:
            raise ScriptError(f"one print takes at most {_MOST_PRINTED} values")
        self.emit(Print(tuple(texts), tuple(values)))

    def _while(self, node: ast.While) -> None:
        test = self.evaluator.evaluate(node.test, as_test=True)
        if not isinstance(test, Symbolic) and not self._python_truth(test):
            return
        condition = self.checked(make.as_condition(to_operand(test)))
        with self.evaluator.scopes.inner(repeats=True):
            body = self._body(node.body)
        tested = {load.buffer for load in loads(condition)}
        if tested.isdisjoint(visit.buffers_written(body)):
            raise ScriptError(
                "this loop stores to nothing that its condition reads, so it would never end; "
                'keep its state in a buffer, as in `n = T.alloc_buffer((), "int32", scope="local")`'
            )
        self.emit(while_loop(condition, body))

    def launch(self, launch: constructs.Launch, name: str) -> Symbolic:
        index = self.rest.enter_context(self._loop(name, launch.loop))
        if launch.index is not None:
            self.rest.enter_context(self._standing_for(launch.index, index))
        return Symbolic(index)

    @contextlib.contextmanager
    def _standing_for(self, index: Var, value: Expr) -> Iterator[None]:
        tables = self.evaluator.scopes.tables
        names = [
            (table, name, meaning)
            for table in tables
            for name, meaning in table.items()
            if isinstance(meaning, ThreadIndex) and meaning.source is index
        ]
        for table, name, meaning in names:
            table[name] = ThreadIndex(meaning.thread, index, value)
        yield
        for table, name, meaning in names:
            table[name] = meaning

    def _assume(self, condition: Expr) -> None:
        if not self.in_header or self.block is not self.root:
            raise ScriptError("T.assume must be directly in the function's body")
        if not self._is_known_at_the_call(condition):
            raise ScriptError(
                "T.assume is checked at each call, so it takes only sizes and scalars"
            )
        self.state.assumptions.append(condition)

    def _inline(self, call: MacroCall) -> None:
        macro, caller = call.macro, self.evaluator
        self.state.budget.spend(_MACRO_STEPS)
        tables: list[Any] = [unbound_locals(macro.definition), macro.enclosing]
        if not macro.hygienic:
            tables = [*caller.scopes.tables[::-1], tables[0], caller.enclosing, tables[1]]
        enclosing = ChainMap(*tables)
        with self.sequence(self.in_header) as collected:
            arguments = {name: self.evaluated(name, arg) for name, arg in call.arguments.items()}
            self.evaluator = Evaluator(macro.source, enclosing, self.state.budget, macro.trusted)
            self.evaluator.scopes.tables[0].update(arguments)
            self._statements(macro.definition.body)
            self.evaluator = caller
        self.pending += collected

    def _branches(self, node: ast.If) -> None:
        test = self.evaluator.evaluate(node.test, as_test=True)
        if not isinstance(test, Symbolic):
            self._statements(node.body if self._python_truth(test) else node.orelse)
            return
        condition = self.checked(make.as_condition(to_operand(test)))
        then = self._scoped_body(node.body)
        self.emit(If(condition, then, self._scoped_body(node.orelse) if node.orelse else None))

    def _with(self, items: Sequence[ast.withitem], nodes: Sequence[ast.stmt]) -> None:
        if len(items) != 1:
            raise ScriptError("write one `with` for each block")
        context, target = self.evaluator.evaluate(items[0].context_expr), items[0].optional_vars
        match context:
            case constructs.BlockSpec(name) if target is None:
                with self.evaluator.scopes.inner(), self.opened_block(name):
                    self._statements(nodes)
            case constructs.Assertion() if target is None:
                self._effect(context)
                self._statements(nodes)
            case constructs.Launch() | constructs.Allocation() | constructs.Note():
                with self.evaluator.scopes.inner(), self.sequence(self.in_header) as collected:
                    if target is None:
                        self._effect(context)
                    else:
                        self._assign(target, context)
                    self._statements(nodes)
                self.pending += collected
            case constructs.Init() if target is None:
                block = self.header("T.init")
                block.set_init(self._scoped_body(nodes), self.place)
            case constructs.ScopedLet(value, double) if target is not None:
                with self.evaluator.scopes.inner(), self.sequence() as collected:
                    self.evaluator.set_name(target, self.let(name_of(target), value, double))
                    self._statements(nodes)
                self.pending += collected
            case _:
                raise ScriptError(
                    "a `with` takes T.block(...), T.init(), T.LetStmt(...) as x, T.attr(...), "
                    "T.Assert(...), T.launch_thread(...) or T.allocate(...)"
                )

    def _loops(self, node: ast.For) -> None:
        loops = self.evaluator.evaluate(node.iter)
        if isinstance(loops, range):
            loops = Loops((LoopSpec(*loop_bounds(loops.start, loops.stop, loops.step)),))
        if not isinstance(loops, Loops):
            raise self.evaluator.source.error(
                node.iter,
                f"a loop runs over range, T.grid, T.serial or the like, not {describe(loops)}",
            )
        names = _loop_names(node.target, len(loops.nest))
        specs = list(loops.nest)
        for n, spec in enumerate(specs[1:], 1):  # Python reads all of a grid's bounds first.
            start, stop = self.settled(f"{names[n]}_bound", (spec.start, spec.stop))
            specs[n] = replace(spec, start=start, stop=stop)
        with self.evaluator.scopes.inner(repeats=True), contextlib.ExitStack() as nest:
            values = [
                Symbolic(nest.enter_context(self._loop(name, spec)))
                for name, spec in zip(names, specs, strict=True)
            ]
            alone = len(values) == 1 and isinstance(node.target, ast.Name)
            self.evaluator.unpack(
                node.target, values[0] if alone else values, self.evaluator.set_name
            )
            self._statements(node.body)

    @contextlib.contextmanager
    def _loop(self, name: str, spec: LoopSpec) -> Iterator[Expr]:
        """Make a loop of the statements read meanwhile. Yields what its name stands for."""
        state = self.state
        start, _ = self.checked(spec.start), self.checked(spec.stop)
        if visit.loads(start):  # The body may change what it reads.
            with self.sequence() as collected:
                once = self.let(f"{name}_start", start).expr
                with self._loop(name, replace(spec, start=once)) as meaning:
                    yield meaning
            self.pending += collected
            return
        var, extent, meaning = _counting(name, spec, state.ranges)
        outside, state.ranges = state.ranges, state.ranges_under(var, extent)
        state.visible.add(var)
        state.varying.add(var)
        state.loop_dependent.add(var)
        state.counters[meaning] = Counter(var, extent)
        bound = state.bound
        if spec.thread in THREAD_AXES:
            state.thread_indices.add(var)
            state.bound = bound | {str(spec.thread): Counter(var, extent)}
        with self.sequence() as collected:
            yield meaning
        state.visible.remove(var)
        state.ranges, state.bound = outside, bound
        self.emit(For(var, extent, seq(collected), spec.kind, spec.thread, spec.annotations))


def _counting(name: str, spec: LoopSpec, ranges: Ranges) -> tuple[Var, Expr, Expr]:
    """A variable that counts from zero, its extent, and what the script's name stands for."""
    bounds = make.unify(spec.start, spec.stop)[0]
    dtype = spec.dtype or (INT64 if bounds.dtype == UINT32 else counter_dtype(bounds))
    var, step = Var(name, dtype, is_count=True), abs(spec.step)
    if spec.step == 1 and make.constant_of(spec.start) == 0:
        return var, spec.stop if spec.dtype else _not_negative(make.cast(dtype, spec.stop)), var
    span = _span(spec, INT64)
    low, high = ranges.interval(normalize(span, ranges))
    wraps = high + step - 1 > dtype.highest or (low < dtype.lowest and dtype.bits < 64)
    if not wraps or math.inf in (-low, high):  # Arithmetic on sizes is exact as it is.
        count = make.cast(dtype, make.ceildiv(_span(spec, dtype), step))
        return var, _not_negative(count), _shifted(var, spec)
    count = make.add(make.floordiv(make.sub(make.binary("max", span, 0), 1), step), 1)
    if (high - 1) // step >= dtype.highest:
        var = Var(name, INT64, is_count=True)
    meaning = make.cast(dtype, _shifted(make.cast(INT64, var), spec))
    return var, make.cast(var.dtype, count), meaning


def _span(spec: LoopSpec, dtype: DType) -> Expr:
    ends = (spec.stop, spec.start) if spec.step > 0 else (spec.start, spec.stop)
    return difference(*(make.cast(dtype, end) for end in ends))


def _not_negative(count: Expr) -> Expr:
    return Const(0, count.dtype) if (make.constant_of(count) or 0) < 0 else count


def _shifted(counter: Expr, spec: LoopSpec) -> Expr:
    start, travelled = make.cast(counter.dtype, spec.start), make.mul(counter, abs(spec.step))
    return make.add(travelled, start) if spec.step > 0 else make.sub(start, travelled)


def _loop_names(target: ast.expr, count: int) -> list[str]:
    """A name for each loop's variable. Those that one name gathers in a list get numbers."""
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    names = []
    for part in parts:
        if isinstance(part, ast.Starred) or (part is target and count != 1):
            stem = name_of(part.value if isinstance(part, ast.Starred) else part)
            names += [f"{stem}{number}" for number in range(count - len(parts) + 1)]
        else:
            names.append(name_of(part))
    if len(names) != count:
        raise ScriptError(f"there are {len(parts)} name(s) for {count} loop(s)")
    return names
