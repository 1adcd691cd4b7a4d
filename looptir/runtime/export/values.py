"""Numbers, names and expressions as JSON holds them. Reading trusts nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar, get_args

from looptir.ir import make
from looptir.ir.dtype import BOOL, ELEMENT_TYPES, DType
from looptir.ir.errors import BuildError, ScriptError
from looptir.ir.expr import Binary, BinaryOp, Call, Cast, Const, Expr, Select, Var

Item = TypeVar("Item")
MAX_DEPTH = 100  # of an expression

_OPERATORS = get_args(BinaryOp)
_FUNCTIONS = (*make.FLOAT_FUNCTIONS, *make.TILE_ORDERS, "abs", "~", "isnan", "isinf")


class Stored:
    """A value read from JSON, which knows its place. A method refuses all but what it reads."""

    def __init__(self, value: Any, place: str) -> None:
        self.value, self.place = value, place

    def refusal(self, expected: str) -> ScriptError:
        return ScriptError(f"{self.place} must be {expected}")

    def __getitem__(self, key: str) -> Stored:
        if not isinstance(self.value, dict) or key not in self.value:
            raise self.refusal(f"an object with the field {key!r}")
        return Stored(self.value[key], f"{self.place}.{key}")

    def get(self, key: str, default: object) -> Stored:
        """A field that a file may leave out."""
        is_absent = isinstance(self.value, dict) and key not in self.value
        return Stored(default, f"{self.place}.{key}") if is_absent else self[key]

    @property
    def is_null(self) -> bool:
        return self.value is None

    def items(self, *counts: int) -> list[Stored]:
        """A list, whose length is one of `counts` if any are given."""
        if not isinstance(self.value, list):
            raise self.refusal("a list")
        if counts and len(self.value) not in counts:
            raise self.refusal(f"a list of length {' or '.join(map(str, counts))}")
        return [Stored(item, f"{self.place}[{n}]") for n, item in enumerate(self.value)]

    def integer(self, least: int, most: int) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.refusal(f"an integer from {least} to {most}")
        return self.value

    def integers(self, least: int, most: int, *counts: int) -> tuple[int, ...]:
        return tuple(item.integer(least, most) for item in self.items(*counts))

    def flag(self) -> bool:
        if not isinstance(self.value, bool):
            raise self.refusal("true or false")
        return self.value

    def text(self) -> str:
        value = self.value
        if not isinstance(value, str) or value != value.encode(errors="replace").decode():
            raise self.refusal("text")
        return value

    def one_of(self, choices: Sequence[Item], what: str) -> Item:
        if isinstance(self.value, bool | float) or self.value not in choices:
            raise self.refusal(what)
        return choices[choices.index(self.value)]

    def dtype(self) -> DType:
        return self.one_of(ELEMENT_TYPES, "a dtype")

    def entry_of(self, table: Sequence[Item]) -> Item:
        return table[self.integer(0, len(table) - 1)]


def write_expr(expr: Expr, numbers: dict[Var, int], depth: int = 0) -> object:
    """A variable is its number, which is added to `numbers` if new. The rest are lists."""
    if depth > MAX_DEPTH:
        raise BuildError(f"cannot export a size that is nested more than {MAX_DEPTH} deep")

    def node(head: Sequence[str], *operands: Expr) -> object:
        return [*head, *(write_expr(operand, numbers, depth + 1) for operand in operands)]

    match expr:
        case Var():
            return numbers.setdefault(expr, len(numbers))
        case Const(value, dtype):
            return ["const", dtype, float(value).hex() if dtype.is_float else int(value)]
        case Binary(op, a, b):
            return node([op], a, b)
        case Cast(dtype, operand):
            return node(["cast", dtype], operand)
        case Select(condition, if_true, if_false):
            return node(["select"], condition, if_true, if_false)
        case Call("reinterpret", args, dtype):
            return node(["reinterpret", dtype], *args)
        case Call(op, args) if op in (*_FUNCTIONS, "neg", "not"):
            return node([op], *args)
    raise BuildError(f"cannot export a launch that depends on `{expr}`")


def read_expr(stored: Stored, variables: Sequence[Var], depth: int = 0) -> Expr:
    if not isinstance(stored.value, list):
        return stored.entry_of(variables)
    if depth > MAX_DEPTH or not stored.value:
        raise stored.refusal(f"an expression that is nested at most {MAX_DEPTH} deep")

    def operands(count: int, skipped: int = 1) -> list[Expr]:
        items = stored.items(skipped + count)[skipped:]
        return [read_expr(item, variables, depth + 1) for item in items]

    match op := stored.value[0]:
        case "const":
            _, dtype, value = stored.items(3)
            return _read_const(value, dtype.dtype())
        case "cast" | "reinterpret":
            convert = make.cast if op == "cast" else make.reinterpret
            return convert(stored.items(3)[1].dtype(), *operands(1, skipped=2))
        case "select":
            return make.select(*operands(3))
        case "neg" | "not":
            return (make.negate if op == "neg" else make.logical_not)(*operands(1))
    if op in _OPERATORS:
        return make.binary(op, *operands(2))
    if op in _FUNCTIONS:
        return make.call(op, *operands(len(stored.value) - 1))
    raise stored.refusal("an expression with a known operator")


def _read_const(stored: Stored, dtype: DType) -> Const:
    if not dtype.is_float:
        value = stored.integer(int(dtype.lowest), int(dtype.highest))
        return Const(bool(value) if dtype == BOOL else value, dtype)
    try:
        return make.const(float.fromhex(stored.text()), dtype)
    except (ValueError, OverflowError):
        raise stored.refusal("a float in hexadecimal") from None
