"""A trace file as a list of calls. The text is data: nothing in it is run.

Arguments are literals, names of earlier results, layouts and index maps.
"""

from __future__ import annotations

import ast
import functools
import itertools
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from looptir.ir import layout, make
from looptir.ir.builder.operators import describe, element_dtype, to_expr, to_operand
from looptir.ir.dtype import UINT64, dtype_names
from looptir.ir.errors import ScriptError
from looptir.ir.expr import Const, Expr, Var
from looptir.ir.index_map import IndexMap
from looptir.ir.scalar import evaluate

MAX_CHARACTERS = 2_000_000
MAX_STEP_TOKENS = 10_000
_VERSION = re.compile(r"^[ \t]*#[ \t]*looptir trace, format version[ \t]*(\S*)", re.MULTILINE)
_SHOWN_COLUMNS = 200


@dataclass(frozen=True, slots=True)
class Call:
    """`targets = sch.method(*args, **keywords)`. Several targets, in a tuple, unpack the result."""

    place: str  # the file and the line, and below them that line's text
    targets: str | tuple[str, ...] | None
    method: str
    args: tuple[object, ...]
    keywords: dict[str, object]


@functools.cache
def _parser() -> Lark:
    grammar = resources.files(__package__).joinpath("trace.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", start=["start", "value"])


def located(place: str, message: str) -> str:
    """`message` between the first line of `place` and the rest."""
    where, _, shown = place.partition("\n")
    return f"{where}: {message}\n{shown}" if shown else f"{where}: {message}"


def check_length(text: str, filename: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ScriptError(
            f"{filename} has {len(text):,} characters; a trace may have {MAX_CHARACTERS:,}"
        )


def read_trace(text: str, filename: str, version: int) -> list[Call]:
    """The steps of a file in the format `version`. A file that states none is taken to be in it."""
    check_length(text, filename)
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    lines = text.split("\n")

    def place(number: int | None) -> str:
        return f"{filename}, line {number}\n    {lines[(number or 1) - 1].strip()[:_SHOWN_COLUMNS]}"

    stated = _VERSION.search(text)
    if stated and stated[1] != str(version):
        problem = f"this looptir reads format version {version}, not {stated[1]!r}"
        raise ScriptError(located(place(text.count("\n", 0, stated.end()) + 1), problem))
    calls = []
    receiver, says_pass = "sch", False
    try:
        for tokens in _logical_lines(text):
            where = place(tokens[0].line)
            try:
                tree = _parse(tokens, "start")
                says_pass |= tokens[0] == "pass"
                if tree.data == "definition":
                    receiver = str(tree.children[1])
                elif tree.data == "step":
                    calls.append(_step(tree, where, receiver))
            except ScriptError as error:
                raise ScriptError(located(where, str(error))) from None
    except UnexpectedCharacters as error:
        raise ScriptError(located(place(error.line), _stray(error))) from None
    if not calls and not says_pass:
        raise ScriptError(
            f"{filename} holds no step: it is empty, or was cut short; save the trace again, "
            "or write `pass` in it to mean no steps"
        )
    return calls


def read_expression(text: str) -> object:
    """One argument, such as an index map or a layout."""
    try:
        tokens = list(itertools.islice(_parser().lex(text), MAX_STEP_TOKENS + 1))
    except UnexpectedCharacters as error:
        raise ScriptError(_stray(error)) from None
    if not tokens:
        raise ScriptError("an expression is missing")
    return read_value(_parse(tokens, "value"))


def _stray(error: UnexpectedCharacters) -> str:
    if error.char in "\"'":
        return f"the string at column {error.column} is never closed"
    return f"unexpected character {error.char!r} at column {error.column}"


def _logical_lines(text: str) -> Iterator[list[Token]]:
    line: list[Token] = []
    depth = 0
    for token in _parser().lex(text):
        if line and depth <= 0 and token.line != line[-1].end_line:
            yield line
            line, depth = [], 0
        line.append(token)
        if len(line) > MAX_STEP_TOKENS:
            break  # `_parse` refuses it.
        depth += (token in ("(", "[")) - (token in (")", "]"))
    if line:
        yield line


def _parse(tokens: list[Token], start: str) -> Tree[Token]:
    if len(tokens) > MAX_STEP_TOKENS:
        raise ScriptError(
            f"a step may have {MAX_STEP_TOKENS:,} names, numbers and signs; is a bracket left open?"
        )
    parser = _parser().parse_interactive(start=start)
    try:
        for token in tokens:
            parser.feed_token(token)
        tree: Tree[Token] = parser.feed_eof(tokens[-1])  # type: ignore[no-untyped-call]
    except UnexpectedToken as error:
        token = error.token
        if token.type == "$END":
            problem = "it ends too soon"
        elif token.line == tokens[0].line:
            problem = f"unexpected {token[:40]!r} at column {token.column}"
        else:
            problem = f"unexpected {token[:40]!r} on line {token.line}; is a bracket left open?"
        raise ScriptError(f"{problem} (a step reads `results = sch.method(arguments)`)") from None
    return tree


def _step(tree: Tree[Token], place: str, receiver: str) -> Call:
    left, subject, method, arguments = tree.children
    if subject != receiver:
        raise ScriptError(f"a step calls a method of `{receiver}`, not of `{subject}`")
    targets: str | tuple[str, ...] | None = None
    if isinstance(left, Tree):
        names = tuple(map(str, left.children))
        targets = names[0] if left.data == "whole" else names
    return Call(place, targets, str(method), *read_arguments(arguments))


_MAX_DEPTH = 208  # an index map's 200, and what its text adds
_CONSTANTS = {"none": None, "true": True, "false": False}
_LAYOUTS: dict[str, Callable[..., object]] = {
    "swizzle": layout.swizzle,
    "cyclic": layout.cyclic,
    "fragment": layout.fragment,
}
_BINARY_CALLS = {
    **{op: op for op in ("min", "max", "truncdiv", "truncmod")},
    "floordiv": "//",
    "floormod": "%",
}
_OTHER_CALLS = ("abs", "isnan", "isinf", *make.FLOAT_FUNCTIONS, *make.TILE_ORDERS)
_EXACT = {"+": operator.add, "-": operator.sub, "*": operator.mul}

Variables = dict[str, Var] | None  # those of the lambda being read, if one is


@dataclass(frozen=True, slots=True)
class Name:
    """What an earlier step returned."""

    text: str


def read_arguments(
    tree: object, variables: Variables = None, depth: int = 0
) -> tuple[tuple[object, ...], dict[str, object]]:
    args: list[object] = []
    keywords: dict[str, object] = {}
    members: Sequence[Any] = tree.children if isinstance(tree, Tree) else ()
    for member in members:
        if member.data == "keyword":
            key, value = member.children
            if key in keywords:
                raise ScriptError(f"the argument {key} is given twice")
            keywords[str(key)] = read_value(value, variables, depth)
        elif keywords:
            raise ScriptError("an argument without a name follows one with a name")
        else:
            args.append(read_value(member, variables, depth))
    return tuple(args), keywords


def read_value(tree: Tree[Token], variables: Variables = None, depth: int = 0) -> object:
    if depth > _MAX_DEPTH:
        raise ScriptError("an argument is nested too deeply")

    def inner(child: Any) -> object:
        return read_value(child, variables, depth + 1)

    def folded(value: object) -> object:
        """Outside an index map there are no variables, and a step takes numbers."""
        return evaluate(value, {}) if variables is None and isinstance(value, Expr) else value

    parts: list[Any] = tree.children
    match tree.data:
        case "number" | "string":
            return _literal(parts[0])
        case "sequence":
            return tuple(map(inner, parts))
        case "name":  # In a lambda, one that is no parameter is a size, which a replay looks up.
            name = str(parts[0])
            return Name(name) if variables is None else variables.setdefault(name, Var(name))
        case "function" if variables is None:
            return _index_map(*parts, depth=depth)
        case "function":
            raise ScriptError("an index map cannot hold another lambda")
        case "unary":
            return folded(_unary(str(parts[0]), inner(parts[1])))
        case "binary":
            return folded(_binary(str(parts[1]), inner(parts[0]), inner(parts[2])))
        case "call":
            path = [str(name) for name in parts[0].children]
            return folded(_call(path, *read_arguments(parts[1], variables, depth + 1)))
    return _CONSTANTS[tree.data]


def _literal(token: Token) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(str(token), mode="eval").body
    except (SyntaxError, ValueError):
        node = None
    if not isinstance(node, ast.Constant):
        raise ScriptError(f"{token[:40]} is not a valid literal")
    return in_range(node.value)


def in_range(value: object) -> object:
    if isinstance(value, int) and abs(value) > UINT64.highest:
        raise ScriptError("an integer does not fit 64 bits")
    return value


def _index_map(parameters: Tree[Token] | None, body: Tree[Token], *, depth: int) -> IndexMap:
    names = [str(name) for name in parameters.children] if parameters else []
    variables = {name: Var(name) for name in names}
    if len(variables) < len(names):
        raise ScriptError("a lambda names a parameter twice")
    inputs = tuple(variables.values())
    result = read_value(body, variables, depth + 1)
    return IndexMap(inputs, tuple(map(to_expr, result if isinstance(result, tuple) else [result])))


def _operand(value: object) -> make.Operand:
    if isinstance(value, Name):
        raise ScriptError(
            f"{value.text} is a step's result, and a trace does no arithmetic on those"
        )
    return to_operand(value)


def _unary(op: str, value: object) -> object:
    operand = _operand(value)
    if op == "-":
        return -operand if isinstance(operand, int | float) else make.negate(operand)
    if op == "+":
        return operand
    return make.logical_not(operand) if op == "not" else make.call("~", operand)


def _binary(op: Any, left: object, right: object) -> object:
    a, b = _operand(left), _operand(right)
    if not isinstance(a, int | float) or not isinstance(b, int | float):
        return make.binary(op, a, b)
    if op in _EXACT:
        return in_range(_EXACT[op](a, b))
    if op in ("/", "//", "%") and b == 0:
        raise ScriptError("division by zero")
    if op == "/":
        return a / b
    if op in ("<<", ">>") and isinstance(a, int) and isinstance(b, int) and 0 <= b < 64:
        return in_range(a << b if op == "<<" else a >> b)
    folded = make.binary(op, a, b)
    return folded.value if isinstance(folded, Const) else folded


def _call(path: Sequence[str], args: tuple[Any, ...], keywords: dict[str, object]) -> object:
    name, spelled = path[-1], ".".join(path)
    if name in _LAYOUTS:  # However it is reached: T.swizzle, lt.layout.swizzle, ...
        try:
            return _LAYOUTS[name](*args, **keywords)
        except TypeError as error:
            raise ScriptError(str(error)) from None
    if spelled == "float" and len(args) == 1 and not keywords:
        return _number(args[0])
    if spelled == f"T.{name}" and not keywords and (value := _function(name, args)) is not None:
        return value
    raise ScriptError(
        f"a trace cannot call {spelled} with {len(args) + len(keywords)} argument(s); it knows "
        "the layouts, and T.min, T.max, T.Cast, T.if_then_else and their like"
    )


def _function(name: str, args: tuple[Any, ...]) -> object:
    if name in dtype_names() and len(args) == 1:
        value = _number(args[0]) if isinstance(args[0], str) else _operand(args[0])
        dtype = element_dtype(name)
        return (
            make.const(value, dtype) if isinstance(value, int | float) else make.cast(dtype, value)
        )
    if name == "Cast" and len(args) == 2:
        return make.cast(element_dtype(args[0]), _operand(args[1]))
    if name == "reinterpret" and len(args) == 2:
        return make.reinterpret(element_dtype(args[0]), make.as_expr(_operand(args[1])))
    if name in ("if_then_else", "Select") and len(args) == 3:
        return make.select(*map(_operand, args))
    if name in _BINARY_CALLS and len(args) == 2:
        op: Any = _BINARY_CALLS[name]
        return make.binary(op, *map(_operand, args))
    return make.call(name, *map(_operand, args)) if name in _OTHER_CALLS else None


def _number(value: object) -> float:
    try:
        if isinstance(value, str | int | float):
            return float(value)
    except ValueError:
        pass
    raise ScriptError(f"{describe(value)} is not a number")
