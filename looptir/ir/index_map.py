"""Index maps, and tracing: calling a user's function on symbolic indices to get expressions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from looptir.ir import make, visit
from looptir.ir.builder.operators import Symbolic, describe, to_integer
from looptir.ir.errors import ScriptError
from looptir.ir.expr import MAX_EXPRESSION_DEPTH, Call, Expr, Var
from looptir.ir.scalar import evaluate
from looptir.ir.text.expr_printer import ExprPrinter
from looptir.ir.text.limits import MAX_NODES


def _is_open(expr: Expr) -> bool:
    return bool(visit.variables(expr) or visit.loads(expr))


@dataclass(frozen=True, slots=True)
class IndexMap:
    """A function from indices to indices, as `transform_layout` takes: `lambda *inputs: outputs`.

    Make one with `from_func`, as in `IndexMap.from_func(lambda i: (i // 4, i % 4))`.
    """

    inputs: tuple[Var, ...]
    outputs: tuple[Expr, ...]

    @staticmethod
    def from_func(function: Callable[..., object] | IndexMap, ndim: int | None = None) -> IndexMap:
        """Trace a Python function. `ndim` is how many indices it gets; `*args` needs it."""
        if not isinstance(ndim, int | None):
            raise ScriptError(f"ndim must be an integer, not {describe(ndim)}")
        if isinstance(function, IndexMap):
            function._check_count(len(function.inputs) if ndim is None else ndim)
            return function
        inputs = tuple(map(Var, index_names(function, ndim, "the index map")))
        result = call_on_indices(function, inputs, "the index map")
        results = result if isinstance(result, tuple | list) else (result,)
        outputs = tuple(to_integer(index, "an index map's result") for index in results)
        check_traced(outputs, "the index map")
        return IndexMap(inputs, outputs)

    def apply(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        """The outputs at `indices`. 64-bit indices widen the arithmetic; they are not cut down."""
        self._check_count(len(indices))
        values = {
            var: index if index.dtype.bits > var.dtype.bits else make.cast(var.dtype, index)
            for var, index in zip(self.inputs, indices, strict=True)
        }

        def substitute(expr: Expr) -> Expr:
            if isinstance(expr, Call) and expr.op in ("abs", "~", *make.TILE_ORDERS):
                return make.call(expr.op, *expr.args)  # Its dtype follows its arguments'.
            return values.get(expr, expr) if isinstance(expr, Var) else expr

        return tuple(visit.rewrite_expr(output, substitute) for output in self.outputs)

    def map_indices(self, indices: Sequence[object]) -> list[Symbolic | int]:
        """`apply` for Python's side: it takes and gives integers and symbolic values."""
        if not isinstance(indices, Iterable):
            raise ScriptError(f"map_indices takes a list of indices, not {describe(indices)}")
        exprs = [to_integer(index, "an index") for index in indices]
        return [
            Symbolic(output) if _is_open(output) else int(evaluate(output, {}))
            for output in self.apply(exprs)
        ]

    def _check_count(self, count: int) -> None:
        if count != len(self.inputs):
            raise ScriptError(
                f"the index map takes {len(self.inputs)} index(es), but there are {count}"
            )

    def __str__(self) -> str:
        printer = ExprPrinter()
        for var in visit.variables(*self.outputs).difference(self.inputs):
            printer.names.define(var)  # A size keeps its name, and an input gives way.
        parameters = ", ".join([printer.names.define(var) for var in self.inputs])
        return f"lambda {parameters}".rstrip() + f": {printer.as_tuple(self.outputs)}"


def index_names(function: object, count: int | None, role: str) -> list[str]:
    """A name for each of the `count` indices that `function` takes, from its own parameters."""
    if not callable(function):
        raise ScriptError(f"{role} must be a function, not {describe(function)}")
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError as error:
        raise ScriptError(f"cannot tell how many indices {role} takes; use a lambda") from error
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in positional)
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if count is None:
        if variadic:
            raise ScriptError(f"{role} takes *args, so say how many indices it gets with ndim=")
        count = required
    if count < required or (count > required and not variadic):
        raise ScriptError(f"{role} takes {required} index(es), but there are {count}")
    names = [parameter.name for parameter in positional[:count]]
    return names + [f"i{position}" for position in range(len(names), count)]


def call_on_indices(function: Callable[..., object], indices: Sequence[Var], role: str) -> object:
    """Call a user's function. Whatever goes wrong in it is a `ScriptError`."""
    try:
        return function(*map(Symbolic, indices))
    except ScriptError:
        raise
    except Exception as error:
        raise ScriptError(f"{role} raised {type(error).__name__}: {error}") from error


def check_traced(exprs: Sequence[Expr], role: str) -> None:
    """A short Python loop can build more than any later walk gets through."""
    level, count = list(exprs), 0
    for _ in range(MAX_EXPRESSION_DEPTH):
        count += len(level)
        if count > MAX_NODES:
            raise ScriptError(
                f"{role} has more than {MAX_NODES:,} operators and operands, where a "
                "value counts each time that it is used; compute it in stages"
            )
        level = [part for node in level for part in visit.operands(node)]
        if not level:
            return
    raise ScriptError(
        f"{role} nests more than {MAX_EXPRESSION_DEPTH} deep; write a long sum as a reduction, "
        "or compute it in stages"
    )
