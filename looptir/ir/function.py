"""Functions and modules."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from looptir.ir import make
from looptir.ir.annotations import to_annotation_value
from looptir.ir.builder.operators import describe, to_operand
from looptir.ir.errors import ArgumentError, ScriptError
from looptir.ir.expr import TRUE, Buffer, Const, Expr, Node, Var
from looptir.ir.stmt import Annotations, AnnotationValue, Block, Stmt, statements, with_annotation
from looptir.ir.text import highlight
from looptir.ir.text.limits import too_deep, too_long
from looptir.ir.visit import redirect, substitute, substitute_expr, walk, walk_expr

ASSUMED = "by T.assume, which ops adds where a maximum or a minimum could have no terms"
IN_PLACE = "inplace"  # an attribute: the names of outputs whose other elements the caller needs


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


class Attributes(tuple[tuple[str, AnnotationValue], ...]):
    """Pairs of a key and a value, in which a key can also be looked up."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return dict(iter(self))[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return any(key in (pair, pair[0]) for pair in self)

    def get(self, key: str, default: object = None) -> Any:
        return dict(iter(self)).get(key, default)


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
    # The loops whose kinds are the script's own claims. They are refused only with a witness.
    claims: frozenset[Var] = field(default=frozenset(), kw_only=True)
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

    def __post_init__(self) -> None:
        if type(self.attrs) is not Attributes:
            object.__setattr__(self, "attrs", Attributes(self.attrs))

    def specialize(self, param_map: Mapping[Any, Any]) -> PrimFunc:
        """A copy in which scalar parameters and symbolic sizes have the values given.

        Those parameters leave the signature. A buffer parameter maps to a shape, or to anything
        that has one, and that fixes its sizes.
        """
        if not isinstance(param_map, Mapping):
            raise ArgumentError(f"specialize takes a dict, not {describe(param_map)}")
        values: dict[Var, Expr] = {}
        for var, number in (pair for item in param_map.items() for pair in self._fixed(*item)):
            literal = make.const(number, var.dtype)
            if values.setdefault(var, literal) != literal:
                raise ArgumentError(f"{var.name} is given as both {values[var]} and {literal}")

        def fixed(exprs: Iterable[Expr]) -> tuple[Expr, ...]:
            return tuple(substitute_expr(expr, values) for expr in exprs)

        body, params = substitute(self.body, values), [x for x in self.params if x not in values]
        allocs = [buffer for x in walk(body) if isinstance(x, Block) for buffer in x.allocs]
        for old in (*self.buffers, *allocs):
            new = replace(old, shape=fixed(old.shape), strides=old.strides and fixed(old.strides))
            if any((make.constant_of(size) or 0) < 0 for size in new.shape):
                raise ArgumentError(f"these values give {old.name} a negative size")
            body = redirect(body, old, new)
            params = [new if param is old else param for param in params]
        assert isinstance(body, Block)
        assumptions = tuple(x for x in fixed(self.assumptions) if x != TRUE)
        return replace(self, params=tuple(params), body=body, assumptions=assumptions)

    def _fixed(self, key: Any, value: Any) -> Iterator[tuple[Var, int | float]]:
        if key in self.buffers:
            shape = getattr(value, "shape", value)
            if not isinstance(shape, tuple | list) or len(shape) != len(key.shape):
                raise ArgumentError(f"{key.name} takes a shape of {len(key.shape)} size(s)")
            for size, given in zip(key.shape, shape, strict=True):
                if isinstance(size, Var):
                    yield from self._fixed(size, given)
                elif size != to_operand(given):
                    raise ArgumentError(f"{key.name} has the size {size}, which is not {given}")
        elif key not in (*self.params, *shape_variables(*self.buffers)):
            raise ArgumentError(f"{describe(key)} is no parameter or size of {self.name}")
        elif isinstance(literal := to_operand(value), Const | int | float):
            yield key, literal.value if isinstance(literal, Const) else literal
        else:
            raise ArgumentError(f"{key.name} takes a number, not {describe(value)}")

    def with_attr(self, key: str | Mapping[str, object], value: object = None) -> PrimFunc:
        """A copy with the attribute set, or all those of a dict. None removes one."""
        if isinstance(key, Mapping):
            return functools.reduce(lambda func, pair: func.with_attr(*pair), key.items(), self)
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
