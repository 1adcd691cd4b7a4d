"""A program's launch plan as JSON. The kernels' bodies are left out: only compilers read those.

Variables and buffers are listed once, and named by their numbers in those lists.
"""

from __future__ import annotations

from collections.abc import Iterable

from looptir.ir.dtype import HANDLE
from looptir.ir.expr import FACTS, Buffer, Const, Expr, Var
from looptir.ir.lowered.kernel import (
    Argument,
    Assumption,
    Corners,
    Kernel,
    Program,
    SharedBuffer,
    TensorMap,
)
from looptir.ir.stmt import Seq
from looptir.runtime.export.values import Stored, read_expr, write_expr

Json = dict[str, object]
_MAX_RANK = 64  # NumPy's
_MAX_BYTES = 1 << 30  # of shared memory or an alignment; the GPU has its own, lower limits


def write_program(program: Program) -> Json:
    return _Writer().program(program)


def read_program(stored: Stored) -> Program:
    """Raises ScriptError unless calls can be checked and planned with the result."""
    return _Reader(stored).program(stored)


class _Writer:
    def __init__(self) -> None:
        self._variables: dict[Var, int] = {}
        self._buffers: dict[Buffer, int] = {}

    def program(self, program: Program) -> Json:
        fields: Json = {
            "name": program.name,
            "arguments": [self._argument(argument) for argument in program.arguments],
            "workspace": [self._buffer(buffer) for buffer in program.workspace],
            "assumptions": [
                {"condition": write_expr(each.condition, self._variables), "reason": each.reason}
                for each in program.assumptions
            ],
            "kernels": [self._kernel(kernel) for kernel in program.kernels],
        }
        if program.error_word:
            fields["error_word"] = self._buffer(program.error_word)
            fields["bounds_checks"] = program.bounds_checks
        if program.unordered:
            fields["unordered"] = program.unordered
        fields["buffers"] = [
            {"name": buffer.name, "dtype": buffer.dtype, "shape": self._exprs(buffer.shape)}
            for buffer in self._buffers
        ]
        fields["variables"] = [{"name": var.name, "dtype": var.dtype} for var in self._variables]
        return fields

    def _exprs(self, exprs: Iterable[Expr] | None) -> list[object] | None:
        return None if exprs is None else [write_expr(expr, self._variables) for expr in exprs]

    def _buffer(self, buffer: Buffer) -> int:
        return self._buffers.setdefault(buffer, len(self._buffers))

    def _argument(self, argument: Argument) -> Json:
        fields = {"name": argument.name, **self._param(argument.param)}
        if isinstance(argument.param, Var):
            return fields
        if argument.facts:
            fields["facts"] = argument.facts
        return fields | {
            "shape": self._exprs(argument.shape),
            "strides": self._exprs(argument.strides),
            "alignment": argument.alignment,
            "written": argument.written,
            "updated": argument.updated,
            "overwritten": argument.overwritten,
        }

    def _param(self, param: Buffer | Var | TensorMap) -> Json:
        if isinstance(param, Var):
            return {"kind": "scalar", "variable": write_expr(param, self._variables)}
        if isinstance(param, Buffer):
            return {"kind": "array", "buffer": self._buffer(param)}
        corners = param.corners
        return {
            "kind": "tensor map",
            "name": param.var.name,
            "buffer": self._buffer(param.buffer),
            "shape": self._exprs(param.shape),
            "strides": self._exprs(param.strides),
            "box": param.box,
            "swizzle": param.swizzle,
            "steps": param.steps,
            "corners": corners and {"lower": corners.lower, "upper": corners.upper},
        }

    def _kernel(self, kernel: Kernel) -> Json:
        return {
            "name": kernel.name,
            "params": [self._param(param) for param in kernel.params],
            "written": sorted(self._buffers[b] for b in kernel.written if b in self._buffers),
            "grid": self._exprs(kernel.grid),
            "block": kernel.block,
            "cluster": kernel.cluster,
            "shared": [
                {"name": s.buffer.name, "dtype": s.buffer.dtype, "offset": s.offset, "size": s.size}
                for s in kernel.shared
            ],
            "min_blocks_per_sm": kernel.min_blocks_per_sm,
            "dependent_launch": kernel.dependent_launch,
        } | ({"repeats": list(map(self._exprs, kernel.repeats))} if kernel.repeats else {})


class _Reader:
    def __init__(self, stored: Stored) -> None:
        self._variables = [
            Var(each["name"].text(), each["dtype"].dtype()) for each in stored["variables"].items()
        ]
        self._buffers = [
            Buffer(each["name"].text(), self._sizes(each["shape"]), each["dtype"].dtype())
            for each in stored["buffers"].items()
        ]

    def program(self, stored: Stored) -> Program:
        arguments = tuple(map(self._argument, stored["arguments"].items()))
        workspace = tuple(each.entry_of(self._buffers) for each in stored["workspace"].items())
        number = stored.get("error_word", None)
        word = None if number.is_null else number.entry_of(self._buffers)
        checks = tuple(each.text() for each in stored.get("bounds_checks", []).items())
        given = [*(argument.param for argument in arguments), *workspace, *filter(None, [word])]
        if len(set(given)) < len(given) or not set(given).issuperset(self._buffers):
            raise stored["buffers"].refusal("the arguments' and the workspace's, each once")
        assumptions = tuple(
            Assumption(read_expr(each["condition"], self._variables), each["reason"].text())
            for each in stored["assumptions"].items()
        )
        kernels = tuple(map(self._kernel, stored["kernels"].items()))
        name = stored["name"].text()
        unordered = tuple(each.text() for each in stored.get("unordered", []).items())
        return Program(name, arguments, kernels, workspace, assumptions, word, checks, unordered)

    def _sizes(self, stored: Stored, *counts: int) -> tuple[Expr, ...]:
        sizes = tuple(read_expr(item, self._variables) for item in stored.items(*counts))
        if len(sizes) > _MAX_RANK or not all(size.dtype.is_integer for size in sizes):
            raise stored.refusal(f"at most {_MAX_RANK} integer expressions")
        return sizes

    def _argument(self, stored: Stored) -> Argument:
        name, param = stored["name"].text(), self._param(stored)
        if isinstance(param, TensorMap):
            raise stored.refusal("an array or a scalar")
        if isinstance(param, Var):
            return Argument(name, param.dtype, param)
        shape, strides = self._sizes(stored["shape"]), stored["strides"]
        return Argument(
            name,
            param.dtype,
            param,
            shape,
            None if strides.is_null else self._sizes(strides, len(shape)),
            stored["alignment"].integer(1, _MAX_BYTES),
            stored["written"].flag(),
            stored["updated"].flag(),
            stored.get("overwritten", False).flag(),
            tuple(each.one_of(tuple(FACTS), "a fact") for each in stored.get("facts", []).items()),
        )

    def _param(self, stored: Stored) -> Buffer | Var | TensorMap:
        kind = stored["kind"].one_of(("scalar", "array", "tensor map"), "a kind of parameter")
        if kind == "scalar":
            return stored["variable"].entry_of(self._variables)
        buffer = stored["buffer"].entry_of(self._buffers)
        return buffer if kind == "array" else self._tensor_map(stored, buffer)

    def _tensor_map(self, stored: Stored, buffer: Buffer) -> TensorMap:
        tiled = stored["corners"].is_null
        shape = self._sizes(stored["shape"], *range(1 if tiled else 3, 6))
        rank = len(shape)

        def corner(name: str) -> tuple[int, ...]:
            return stored["corners"][name].integers(-(1 << 15), (1 << 15) - 1, rank - 2)

        return TensorMap(
            Var(stored["name"].text(), HANDLE),
            buffer,
            shape,
            self._sizes(stored["strides"], rank - 1),
            stored["box"].integers(1, 1024, rank if tiled else 2),
            stored["swizzle"].one_of((0, 32, 64, 128), "0, 32, 64 or 128"),
            stored["steps"].integers(1, 8, 0, rank),
            None if tiled else Corners(corner("lower"), corner("upper")),
        )

    def _kernel(self, stored: Stored) -> Kernel:
        columns, rows, layers = self._sizes(stored["grid"], 3)
        x, y, z = stored["block"].integers(1, 1024, 3)
        min_blocks = stored["min_blocks_per_sm"]
        return Kernel(
            stored["name"].text(),
            tuple(map(self._param, stored["params"].items())),
            frozenset(each.entry_of(self._buffers) for each in stored["written"].items()),
            Seq(()),
            (columns, rows, layers),
            (x, y, z),
            stored["cluster"].integer(1, 16),
            tuple(map(_shared_buffer, stored["shared"].items())),
            None if min_blocks.is_null else min_blocks.integer(1, 1024),
            stored["dependent_launch"].flag(),
            tuple(map(self._repeat, stored.get("repeats", []).items())),
        )

    def _repeat(self, stored: Stored) -> tuple[Var, Expr]:
        return stored.items(2)[0].entry_of(self._variables), self._sizes(stored, 2)[1]


def _shared_buffer(stored: Stored) -> SharedBuffer:
    dtype, size = stored["dtype"].dtype(), stored["size"].integer(0, _MAX_BYTES)
    buffer = Buffer(stored["name"].text(), (Const(size // dtype.bytes),), dtype, "shared")
    return SharedBuffer(buffer, stored["offset"].integer(0, _MAX_BYTES), size)
