"""Reads one function definition, from its syntax or from Python, into a checked `PrimFunc`."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import tokenize
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType
from typing import Any

from looptir.ir import visit
from looptir.ir.analysis.validate import find_faults
from looptir.ir.builder.operators import Symbolic, describe, element_dtype
from looptir.ir.dtype import HANDLE
from looptir.ir.errors import ScriptError
from looptir.ir.expr import TRUE, Address, Call, Const, Expr, Var
from looptir.ir.function import PrimFunc, shape_variables
from looptir.ir.lowered.foreign import ELEM_OFFSET
from looptir.ir.stmt import Block, Stmt, Store, statements
from looptir.ir.text.limits import too_deep
from looptir.ir.threads.lockstep import as_written
from looptir.parser.blocks import merged
from looptir.parser.constructs import BufferSpec, HandleType, Macro, ScalarType
from looptir.parser.evaluator import Evaluator, unbound_locals
from looptir.parser.folding import Budget
from looptir.parser.inits import with_timely_inits
from looptir.parser.source import Source, read_syntax
from looptir.parser.state import FunctionState
from looptir.parser.statements import StatementReader


def read_function(
    node: ast.FunctionDef,
    evaluator: Evaluator,
    annotation_of: Callable[[str, ast.expr], object],
    name: object = None,
    check_well_formed: object = True,
) -> PrimFunc:
    """`annotation_of` gives the value of a parameter's annotation."""
    state = FunctionState(evaluator.budget)
    reader = StatementReader(evaluator, state, node)
    place = reader.place
    with evaluator.source.blame(node):
        if not isinstance(name, str | None):
            raise ScriptError(f"a function's name is a string, not {describe(name)}")
        args = _plain_parameters(node)
        for arg in args:
            reader.node = arg
            with evaluator.source.blame(arg):
                _read_parameter(arg, reader, annotation_of)
        reader.node = node
        evaluator.enclosing = ChainMap(unbound_locals(node), evaluator.enclosing)  # type: ignore[arg-type]
        root = _merge_root(reader.read_block(reader.root, node.body), state)
        name = node.name if name is None else name
        assumed = tuple(state.assumptions), tuple(state.messages.items())
        func = PrimFunc(name, tuple(state.params), root, state.attrs, *assumed)
        for arg, param in zip(args, func.params, strict=True):
            if param.dtype == HANDLE:
                advice = f"describe it: `A = T.match_buffer({arg.arg}, shape, dtype)`"
                raise evaluator.source.error(
                    arg, f"the handle {arg.arg} is never matched; {advice}"
                )
        func = _with_offsets(func, state)
        _check_sizes(func, state)
        for problem in filter(None, map(too_deep, statements(root.body))):  # Macros add depth.
            raise ScriptError(problem)

        def error(at: Stmt, message: str) -> ScriptError:
            around = reversed(visit.path_to(root, lambda stmt: stmt is at))
            places = (state.places[id(stmt)] for stmt in around if id(stmt) in state.places)
            return next(places, place).error(message)

        for stmt in visit.walk(root):
            own = stmt.allocs if isinstance(stmt, Block) else ()
            for buffer in (stmt.buffer,) if isinstance(stmt, Store) else own:
                if buffer.facts:
                    why = "is a caller's promise, so only a parameter that is never written has it"
                    raise error(stmt, f"{buffer.facts[0]}=True, of {buffer.name}, {why}")
        if not check_well_formed:
            return as_written(func)
        with contextlib.suppress(RecursionError):  # Too deep to prove anything wrong.
            for fault in find_faults(func, state.declared):
                raise error(fault.node, fault.message)
        has_init = any(isinstance(stmt, Block) and stmt.init for stmt in visit.walk(root))
        return as_written(with_timely_inits(func, error) if has_init else func)


def _plain_parameters(node: ast.FunctionDef) -> list[ast.arg]:
    args = node.args
    if args.vararg or args.kwarg or args.kwonlyargs or args.defaults:
        raise ScriptError("a function's parameters are positional, and have no defaults")
    if node.returns and not (isinstance(node.returns, ast.Constant) and node.returns.value is None):
        raise ScriptError("a function returns nothing; store the result in a buffer parameter")
    return [*args.posonlyargs, *args.args]


def _read_parameter(
    arg: ast.arg, reader: StatementReader, annotation_of: Callable[[str, ast.expr], object]
) -> None:
    names, state = reader.evaluator.scopes.tables[0], reader.state
    annotation = arg.annotation and annotation_of(arg.arg, arg.annotation)
    if arg.arg in names:
        raise ScriptError(f"the signature already has the name {arg.arg}")
    if isinstance(annotation, BufferSpec):
        names[arg.arg] = view = reader.define_buffer(arg.arg, annotation)
        state.params.append(view.buffer)
    elif isinstance(annotation, HandleType | ScalarType):
        dtype = HANDLE if isinstance(annotation, HandleType) else element_dtype(annotation)
        var = Var(arg.arg, dtype)
        names[arg.arg] = Symbolic(var)
        state.params.append(var)
        state.visible.add(var)
    else:
        raise ScriptError(
            f"annotate parameter {arg.arg} with T.Buffer(shape, dtype), T.handle, "
            "or a scalar type such as T.int32"
        )


def _merge_root(root: Block, state: FunctionState) -> Block:
    """A block "root" that is the whole body is the root itself."""
    match root.body:
        case Block(name="root", axes=(), init=None) as written if written.predicate == TRUE:
            both = replace(
                written,
                allocs=root.allocs + written.allocs,
                annotations=merged(root.annotations, written.annotations),
                read_order=root.read_order + written.read_order,
                write_order=root.write_order + written.write_order,
            )
            state.declared[both.uid] += state.declared.pop(root.uid)
            return both
    return root


def _with_offsets(func: PrimFunc, state: FunctionState) -> PrimFunc:
    """Gives each `elem_offset` its value. An alias counts from its buffer's first element."""
    given = set(shape_variables(*func.buffers))
    values = {var: x for var, x in state.offsets.items() if var in state.sizes and var not in given}
    for var in values:
        del state.sizes[var]

    def zeroed(expr: Expr) -> Expr:
        match expr:
            case Call(op, (Address(buffer),)) if op == ELEM_OFFSET and buffer in state.aliased:
                return Const(0, expr.dtype)
        return expr

    body = visit.substitute(func.body, values)
    if state.aliased:
        body = visit.map_exprs(body, lambda expr: visit.rewrite_expr(expr, zeroed))
    assert isinstance(body, Block)
    return replace(func, body=body)


def _check_sizes(func: PrimFunc, state: FunctionState) -> None:
    given = set(shape_variables(*func.buffers))
    for var, place in state.sizes.items():
        if var not in given:
            raise place.error(
                f"{var.name} has no value here: it is in no parameter's shape or strides, and no "
                "loop, axis or binding around this line defines it"
            )


def parse_function(function: object, name: str | None, check_well_formed: bool) -> PrimFunc:
    function = _python_function(function)
    source, node = _definition(function)
    enclosing, class_names = _surroundings(function)
    budget = Budget()
    budget.allow_for(node)
    evaluator = Evaluator(source, enclosing, budget, trusted=True)
    in_signature = Evaluator(source, ChainMap(class_names, enclosing), budget, trusted=True)
    in_signature.scopes = evaluator.scopes
    evaluated = function.__annotations__

    def annotation_of(parameter: str, annotation: ast.expr) -> object:
        # `from __future__ import annotations` leaves a string, and the evaluating to us.
        value = evaluated.get(parameter, "")
        return in_signature.evaluate(annotation) if isinstance(value, str) else value

    return read_function(node, evaluator, annotation_of, name, check_well_formed)


def parse_macro(function: object, hygienic: bool) -> Macro:
    function = _python_function(function)
    source, node = _definition(function)
    enclosing, _ = _surroundings(function)
    return Macro(node, source, inspect.signature(function), enclosing, True, hygienic)


class _Closure(Mapping[str, object]):
    """A function's free variables, with the values that they have when they are looked up."""

    def __init__(self, function: FunctionType) -> None:
        cells = function.__closure__ or ()
        self._cells = dict(zip(function.__code__.co_freevars, cells, strict=True))

    def __getitem__(self, name: str) -> object:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # An empty cell: the name is bound later.
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)


def _python_function(function: object) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise ScriptError(f"this decorator goes on a `def`, not on {describe(function)}")
    return function


def _definition(function: FunctionType) -> tuple[Source, ast.FunctionDef]:
    code = function.__code__
    linecache.checkcache(code.co_filename)  # Notebooks keep their cells here too.
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        text = "".join(inspect.getblock(lines)) if lines else ""
        source, body = read_syntax(text, code.co_filename, code.co_firstlineno)
        if body and isinstance(body[0], ast.FunctionDef) and body[0].name == code.co_name:
            return source, body[0]
    raise ScriptError(
        f"cannot find the `def` of {code.co_name} in {code.co_filename}; define it in a file or a "
        "notebook cell, or give its text to from_source"
    )


def _surroundings(function: FunctionType) -> tuple[ChainMap[str, Any], dict[str, Any]]:
    """The names that the function sees, and those of the class that it is directly in.

    Python's closure leaves out what only annotations mention, so this also reads the frames that
    are still running the definitions around the function.
    """
    closure: Any = _Closure(function)
    locals_around: list[dict[str, Any]] = []
    class_names: dict[str, Any] = {}
    code, frame = function.__code__, inspect.currentframe()
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                locals_around.append(dict(frame.f_locals))
            elif code is function.__code__ and frame.f_locals is not frame.f_globals:
                class_names = dict(frame.f_locals)
            code = frame.f_code
        frame = frame.f_back
    return ChainMap(closure, *locals_around, function.__globals__, class_names), class_names
