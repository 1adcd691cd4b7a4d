"""Evaluates a script's expressions by walking their syntax. Nothing is compiled or executed."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from looptir.ir import make
from looptir.ir.builder.maths import if_then_else
from looptir.ir.builder.operators import (
    BufferView,
    Region,
    Symbolic,
    describe,
    to_operand,
    without_lanes,
)
from looptir.ir.dtype import BOOL
from looptir.ir.errors import ScriptError
from looptir.ir.expr import FALSE, MAX_EXPRESSION_DEPTH, BinaryOp
from looptir.parser.constructs import (
    Construct,
    Declared,
    Decorator,
    Namespace,
    ScalarType,
    Text,
    printing,
)
from looptir.parser.extern import POINTER_ATTRIBUTES, pointer_attribute
from looptir.parser.folding import MAX_INTEGER_BITS, Budget, apply_operator, built_ins
from looptir.parser.source import LocatedScriptError, Source
from looptir.parser.threads import comm_reducer

_VISIBLE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    Symbolic: ("astype", "dtype"),
    BufferView: ("shape", "dtype", "name", "ndim", "strides"),
}
_SPELLING_DEPTH = 8  # what text adds to an expression's depth, as `A[i, T.int64(-1)]` does
# A script is read once, so one of these would act once however often its line runs.
_MUTATORS = (
    "add append clear discard extend insert pop popitem remove reverse setdefault sort update"
)
_UNARY: dict[type[ast.AST], Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
}


def _suggestion(name: str, known: Iterable[str]) -> str:
    import difflib  # Only mistakes need it.

    close = difflib.get_close_matches(name[:100], list(known)[:5000], n=1)
    return f"; did you mean {close[0]}?" if close else ""


class Evaluator:
    """Only a `trusted` script, which is a Python function's own text, may reach any attribute."""

    def __init__(
        self, source: Source, enclosing: Mapping[str, object], budget: Budget, trusted: bool
    ) -> None:
        self.source = source
        self.enclosing = enclosing
        self.budget = budget
        self.trusted = trusted
        self.scopes = Scopes()
        self._built_ins = built_ins(budget)
        self._depth = 0

    def evaluate(self, node: ast.expr, as_test: bool = False) -> Any:
        """With `as_test`, only the truth of the result matters."""
        self._depth += 1
        try:
            if self._depth > MAX_EXPRESSION_DEPTH + _SPELLING_DEPTH:
                raise ScriptError(f"expressions may nest {MAX_EXPRESSION_DEPTH} deep")
            self.budget.spend()
            return self._dispatch(node, as_test)
        except (LocatedScriptError, RecursionError):
            raise
        except ScriptError as error:
            raise self.source.error(node, str(error)) from None
        except Exception as error:  # from an operator on Python values, or from a user's helper
            raise self.source.error(node, f"{type(error).__name__}: {error}") from error
        finally:
            self._depth -= 1

    def _dispatch(self, node: ast.expr, as_test: bool) -> object:
        match node:
            case ast.Name(name):
                return self._look_up(name)
            case ast.Constant(value) if value is None or isinstance(value, int | float | str):
                if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
                    raise ScriptError(f"this integer has more than {MAX_INTEGER_BITS} bits")
                return value
            case ast.BinOp(left, op, right):
                a, b = as_value(self.evaluate(left)), as_value(self.evaluate(right))
                return apply_operator(type(op), a, b, self.budget)
            case ast.Subscript(owner, key):
                return self.evaluate(owner)[self.evaluate(key)]
            case ast.Tuple(members):
                return tuple(self._sequence(members))
            case ast.Attribute(owner, name):
                return self._attribute(self.evaluate(owner), name)
            case ast.Call(function, args):
                callee = self.evaluate(function)
                if callee is comm_reducer and args and isinstance(args[0], ast.Lambda):
                    values = [self._lambda(args[0]), *self._sequence(args[1:])]
                    return _called(callee, values, self.keywords(node))
                return _called(callee, self._sequence(args), self.keywords(node))
            case ast.List(members):
                return self._sequence(members)
            case ast.UnaryOp(op, operand):
                value = as_value(self.evaluate(operand, isinstance(op, ast.Not)))
                if isinstance(op, ast.Not) and isinstance(value, Symbolic):
                    return Symbolic(make.logical_not(to_operand(value)))
                return _UNARY[type(op)](value)
            case ast.Compare():
                return _logical("and", self._comparisons(node), as_test)
            case ast.BoolOp(op, values):
                logical: BinaryOp = "and" if isinstance(op, ast.And) else "or"
                return _logical(logical, (self.evaluate(v, as_test) for v in values), as_test)
            case ast.IfExp():
                return self._choice(node)
            case ast.Slice(start, stop, step):
                return slice(*(part and self.evaluate(part) for part in (start, stop, step)))
            case ast.Dict(keys, values):
                return self._dictionary(zip(keys, values, strict=True))
            case ast.ListComp(element, clauses) | ast.GeneratorExp(element, clauses):
                first = self.evaluate(clauses[0].iter)  # It alone sees none of the targets.
                with self.scopes.inner():
                    for name in (n.id for clause in clauses for n in _bound_in(clause.target)):
                        self.scopes.bind(name, UNBOUND, private=True)
                    return list(self._comprehension(element, clauses, first))
            case ast.JoinedStr(parts):
                pieces = tuple(map(self.evaluate, parts))
                is_known = all(isinstance(piece, str) for piece in pieces)
                return "".join(pieces) if is_known else Text(pieces)
            case ast.FormattedValue(part, -1, None):
                if isinstance(value := self.evaluate(part), Symbolic):
                    return value
                if not isinstance(value, int | float | str):
                    raise ScriptError(
                        f"an f-string takes numbers and strings, not {describe(value)}"
                    )
                return str(value)
        raise ScriptError("a script cannot contain this kind of expression")

    def _lambda(self, node: ast.Lambda) -> Callable[..., object]:
        """For a callee that calls it at once, while the names around it still mean the same."""

        def call(*values: object) -> object:
            with self.scopes.inner():
                for arg, value in zip(node.args.args, values, strict=True):
                    self.scopes.bind(arg.arg, value, private=True)
                return self.evaluate(node.body)

        return call

    def _look_up(self, name: str) -> object:
        table = self.scopes.holder(name)
        if table is not None or name in self.enclosing:
            value = (table or self.enclosing)[name]
            if value is ENDED:
                raise ScriptError(
                    f"`{name}` is not defined here: it was last bound in a loop, block or branch "
                    "that has ended; give that one another name, or keep its value in a buffer"
                )
            if value is UNBOUND:
                raise ScriptError(
                    f"name `{name}` is not defined here: it is bound further on, so Python would "
                    "not look for it outside; bind it first, or give one of the two another name"
                )
            if table is not None or not self.trusted:
                self.budget.spend_on(value)  # Each use is a copy in the end.
            return value
        if name in self._built_ins:
            return self._built_ins[name]
        if self.trusted and hasattr(builtins, name):
            return getattr(builtins, name)
        if name == "print":
            return printing
        hint = _suggestion(name, (known for scope in self.scopes.tables for known in scope))
        if not hint and not self.trusted:
            hint = "; text sees only T, I and what from_source(text, names=...) supplies"
        raise ScriptError(f"name `{name}` is not defined here{hint}")

    def _attribute(self, owner: object, name: str) -> object:
        members = owner.members if isinstance(owner, Namespace) else getattr(owner, "__dict__", {})
        if isinstance(element := members.get(str(without_lanes(name)[0])), ScalarType):
            return element  # A vector's type is that of its lanes.
        if isinstance(owner, Namespace):
            if name not in owner.members:
                hint = _suggestion(name, owner.members)
                raise ScriptError(f"{owner.name} has no member `{name}`{hint}")
            return owner.members[name]
        if isinstance(owner, BufferView) and name in POINTER_ATTRIBUTES:
            return pointer_attribute(owner, name)
        for kind, visible in _VISIBLE_ATTRIBUTES.items():
            if isinstance(owner, kind):
                if name not in visible:
                    choices = ", ".join(visible)
                    raise ScriptError(f"{describe(owner)} has no `.{name}`; it has {choices}")
                return getattr(owner, name)
        if not self.trusted:
            raise ScriptError(
                f"text cannot read attributes of {describe(owner)}; pass the value in names="
            )
        if isinstance(owner, list | dict | set) and name in _MUTATORS.split():
            raise ScriptError(f"a script cannot call .{name}; build the value in a comprehension")
        if not hasattr(owner, name):
            hint = _suggestion(name, getattr(owner, "__all__", None) or dir(owner))
            label = getattr(owner, "__name__", describe(owner))
            raise ScriptError(f"{label} has no member `{name}`{hint}")
        return getattr(owner, name)

    def keywords(self, call: ast.Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for keyword in call.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg is None and not isinstance(value, dict):
                raise ScriptError(f"`**` needs a dict, not {describe(value)}")
            keywords.update(value if keyword.arg is None else {keyword.arg: value})
        return keywords

    def _sequence(self, nodes: Sequence[ast.expr]) -> list[object]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.budget.members(self.evaluate(node.value))
            else:
                values.append(self.evaluate(node))
        return values

    def _dictionary(self, pairs: Iterable[tuple[ast.expr | None, ast.expr]]) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in pairs:
            if key is None:
                result |= {**self.evaluate(value)}
            else:
                name = self.evaluate(key)
                is_variable = isinstance(name, Declared)  # for `T.Let`
                result[name.expr if is_variable else name] = self.evaluate(value)
        return result

    def _comparisons(self, node: ast.Compare) -> Iterator[object]:
        left = as_value(self.evaluate(node.left))
        for position, (op, comparator) in enumerate(zip(node.ops, node.comparators, strict=True)):
            if position:
                self.budget.spend_on(left)  # The middle of `a < b < c` is used twice.
            right = as_value(self.evaluate(comparator))
            if isinstance(op, ast.In | ast.NotIn) and isinstance(left, Symbolic):
                found = self._is_among(left, right)
                yield found if isinstance(op, ast.In) else ~found
            else:
                yield apply_operator(type(op), left, right, self.budget)
            left = right

    def _is_among(self, value: Symbolic, container: object) -> Symbolic:
        """`value in container`."""
        members = self.budget.members(container)
        self.budget.spend_on(value, len(members))
        return functools.reduce(operator.or_, (value == m for m in members), Symbolic(FALSE))

    def _choice(self, node: ast.IfExp) -> object:
        test = self.evaluate(node.test, as_test=True)
        if not isinstance(test, Symbolic):
            return self.evaluate(node.body if test else node.orelse)
        return if_then_else(test, self.evaluate(node.body), self.evaluate(node.orelse))

    def _comprehension(
        self, element: ast.expr, clauses: Sequence[ast.comprehension], values: object
    ) -> Iterator[object]:
        clause, *rest = clauses
        for value in self.budget.members(values):
            self.unpack(clause.target, value, functools.partial(self.set_name, private=True))
            if not all(self.evaluate(condition) for condition in clause.ifs):
                continue
            if rest:
                yield from self._comprehension(element, rest, self.evaluate(rest[0].iter))
            else:
                yield self.evaluate(element)

    def set_name(self, target: ast.expr, value: object, private: bool = False) -> None:
        self.scopes.bind(name_of(target), value, private)

    def unpack(
        self, target: ast.expr, value: object, assign: Callable[[ast.expr, Any], None]
    ) -> None:
        """Python's unpacking: call `assign` for each name or subscript in `target`."""
        if not isinstance(target, ast.Tuple | ast.List):
            assign(target, value)
            return
        if isinstance(value, Construct | Symbolic):
            raise ScriptError(f"there are {len(target.elts)} name(s) for a single value")
        targets, values = list(target.elts), self.budget.members(value)
        for position, part in enumerate(targets):
            if isinstance(part, ast.Starred) and len(values) >= len(targets) - 1:
                stop = position + len(values) - len(targets) + 1
                targets[position] = part.value
                values[position:stop] = [values[position:stop]]
                break
        if len(targets) != len(values):
            raise ScriptError(f"there are {len(targets)} name(s) for {len(values)} value(s)")
        for part, member in zip(targets, values, strict=True):
            self.unpack(part, member, assign)


@functools.lru_cache(64)  # A macro is read at each call.
def unbound_locals(function: ast.FunctionDef) -> dict[str, object]:
    """A name that a body binds anywhere hides an outer one all through it."""
    return {name.id: UNBOUND for name in _bound_in(function)}


def _bound_in(tree: ast.AST) -> list[ast.Name]:
    """A comprehension's targets are its own."""
    nodes = list(ast.walk(tree))
    own = {n for c in nodes if isinstance(c, ast.comprehension) for n in ast.walk(c.target)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in own)
    return [name for name in names if not isinstance(name.ctx, ast.Load)]


def name_of(target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise ScriptError("only a plain name can be bound here")
    return target.id


def as_value(value: object) -> Any:
    return Symbolic(value.vector()) if isinstance(value, Region) else value


def _called(function: object, args: Sequence[object], keywords: Mapping[str, object]) -> object:
    if isinstance(function, Decorator):
        raise ScriptError(f"{function.kind} is a decorator; write it with @ above a definition")
    if not callable(function):
        raise ScriptError(f"{describe(function)} cannot be called")
    if function is print and any(isinstance(arg, Symbolic | Text) for arg in args):
        return printing(*args, **keywords)
    return function(*args, **keywords)


def _logical(op: BinaryOp, values: Iterator[object], as_test: bool) -> object:
    """`and` or `or`, which give the operand that decides."""
    undecided: list[Any] = [next(values)]
    while isinstance(last := undecided[-1], Symbolic) or bool(last) == (op == "and"):
        if (value := next(values, ENDED)) is ENDED:
            break
        undecided[len(undecided) - (not isinstance(last, Symbolic)) :] = [value]
    if len(undecided) == 1:
        return undecided[0]
    operands = list(map(to_operand, undecided))
    if as_test or all(make.as_expr(operand).dtype == BOOL for operand in operands):
        return Symbolic(
            make.as_expr(functools.reduce(functools.partial(make.binary, op), operands))
        )
    *tests, result = undecided
    for test in reversed(tests):
        result = if_then_else(test, *((result, test) if op == "and" else (test, result)))
    return result


ENDED = object()  # what a name stands for after the body that bound it
UNBOUND = object()  # and before its first binding


@dataclass(slots=True)
class _Scope:
    repeats: bool = False
    names: dict[str, object] = field(default_factory=dict)
    private: set[str] = field(default_factory=set)  # names that Python would not change outside
    borrowed: set[str] = field(default_factory=set)  # names that were read here, and bound outside


class Scopes:
    """What names stand for. Python's last to the end of a function, a script's to that of a body.

    A script is read once, however often its loops run. Where either would make a name mean
    something other than it does in Python, the script is refused.
    """

    def __init__(self) -> None:
        self._stack = [_Scope()]

    @property
    def tables(self) -> list[dict[str, object]]:
        """Outermost first."""
        return [scope.names for scope in self._stack]

    @contextlib.contextmanager
    def inner(self, repeats: bool = False) -> Iterator[None]:
        self._stack.append(_Scope(repeats))
        yield
        done = self._stack.pop()
        around = self._stack[-1]
        for name in done.names.keys() - done.private:
            if done.repeats and name in done.borrowed:
                raise ScriptError(
                    f"this loop reads `{name}` and then binds it again, so in Python the next "
                    "iteration would get the new value; choose another name, or use a buffer"
                )
            around.names[name] = ENDED
            around.private.discard(name)

    def holder(self, name: str) -> dict[str, object] | None:
        """The innermost table that has `name`, which is about to be read."""
        for scope in reversed(self._stack):
            if name in scope.names:
                return scope.names
            scope.borrowed.add(name)
        return None

    def meaning(self, name: str) -> object:
        return next((table[name] for table in reversed(self.tables) if name in table), None)

    def bind(self, name: str, value: object, private: bool = False) -> None:
        scope = self._stack[-1]
        # Python would fail where a number is then indexed, so only TensorIR's meaning is left.
        hides_buffer = isinstance(value, Symbolic) and isinstance(self.meaning(name), BufferView)
        if not (private or hides_buffer):
            scope.private.discard(name)
        elif name not in scope.names:
            scope.private.add(name)
        scope.names[name] = value

    def is_outer(self, name: str) -> bool:
        """Whether it has a value from outside the innermost body."""
        return any(scope.names.get(name, ENDED) is not ENDED for scope in self._stack[:-1])
