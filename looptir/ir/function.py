"""Functions and modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from looptir.ir.annotations import to_annotation_value
from looptir.ir.builder.operators import describe
from looptir.ir.errors import ArgumentError, ScriptError
from looptir.ir.expr import Buffer, Expr, Node, Var
from looptir.ir.stmt import Annotations, Block, Stmt, statements, with_annotation
from looptir.ir.text import highlight
from looptir.ir.text.limits import too_deep, too_long
from looptir.ir.visit import walk_expr

ASSUMED = "by T.assume, which ops adds where a maximum or a minimum could have no terms"


class Script(Node):
    """What prints as a whole script."""

    __slots__ = ()

    def script(self, *, show_meta: bool = False) -> str:
        """Text that `from_source` reads back as an equal value.

        `show_meta` is accepted for TVM's sake: the text never leaves anything out.
        """
        text, funcs = str(self), self.functions.values() if isinstance(self, IRModule) else [self]
        nests = (
            n for func in funcs if isinstance(func, PrimFunc) for n in statements(func.body.body)
        )
        if problem := too_long(text) or next(filter(None, map(too_deep, nests)), None):
            raise ScriptError(
                f"this script could not be read back ({problem}); divide the function, "
                "or use str() for text to look at"
            )
        return text

    def show(self) -> None:
        """Print the script, in colour on a terminal or in a notebook."""
        highlight.show(str(self))

    def _repr_html_(self) -> str:
        return highlight.as_html(str(self))

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class PrimFunc(Script):
    """A loop nest over its parameters, which never overlap in memory if one is written.

    `body` is always a block named "root", with no axes. A variable in a parameter's shape or
    strides that is not itself a parameter is a symbolic size: a call binds it from the arguments.
    A call is refused unless its sizes and scalars meet all the `assumptions`.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    body: Block
    attrs: Annotations = ()
    assumptions: tuple[Expr, ...] = ()
    messages: tuple[tuple[Expr, str], ...] = ()  # of the assumptions that an `assert` made
    # Outermost nests, and what each mentions. A copy inherits it, and
    # `schedule/analysis/nest_index.py` then updates only the entries of the nests that changed.
    _nest_index: tuple[tuple[Stmt, ...], list[frozenset[object]]] = field(
        default_factory=lambda: ((), []), kw_only=True
    )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The parameters that are buffers."""
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def reasons(self) -> dict[Expr, str]:
        """Each assumption, with what a call that breaks it is told."""
        return {x: dict(self.messages).get(x) or ASSUMED for x in self.assumptions}

    @property
    def buffer_map(self) -> dict[Buffer, Buffer]:
        """As in TVM. A buffer is its own parameter here, so each maps to itself."""
        return {buffer: buffer for buffer in self.buffers}

    def with_attr(self, key: str, value: object) -> PrimFunc:
        """A copy with the attribute set, as by `T.func_attr`. None removes it."""
        if not isinstance(key, str):
            raise ArgumentError(f"an attribute's key is a string, not {describe(key)}")
        plain = None if value is None else to_annotation_value(value)
        return replace(self, attrs=with_annotation(self.attrs, key, plain))


def shape_variables(*buffers: Buffer) -> list[Var]:
    """The variables in the buffers' shapes and strides, in order of first use."""
    exprs = (expr for buffer in buffers for expr in (*buffer.shape, *(buffer.strides or ())))
    nodes = (node for expr in exprs for node in walk_expr(expr))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Var)))


class IRModule(Script):
    """Functions by name, as `@I.ir_module` makes. `mod[name]` is one of them. Immutable."""

    __slots__ = ("_functions",)

    def __init__(self, functions: Mapping[str, PrimFunc] | None = None) -> None:
        functions = {} if functions is None else functions
        if not isinstance(functions, Mapping):
            raise ArgumentError("IRModule takes a mapping from names to functions")
        for name, func in functions.items():
            if not isinstance(name, str) or not isinstance(func, PrimFunc):
                raise ArgumentError(f"IRModule maps names to PrimFuncs; {name!r} does not")
        self._functions = dict(functions)

    @staticmethod
    def from_expr(func: PrimFunc) -> IRModule:
        """A module with `func` as "main"."""
        return IRModule({"main": func})

    @property
    def functions(self) -> dict[str, PrimFunc]:
        """A new dict of the functions."""
        return dict(self._functions)

    def __getitem__(self, name: str) -> PrimFunc:
        if not isinstance(name, str) or name not in self._functions:
            raise ArgumentError(f"no function {name!r} in the module; it has {list(self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def astext(self) -> str:
        """TVM's name for `script`."""
        return self.script()
