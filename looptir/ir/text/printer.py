"""The IR as a script, which `from_source` reads back as an equal value."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import assert_never

from looptir.ir import make, visit
from looptir.ir.atomics import atomic_call, fetched_from
from looptir.ir.dtype import HANDLE, INT32, INT64
from looptir.ir.expr import TRUE, Buffer, Call, Expr, Node, Var
from looptir.ir.function import IRModule, PrimFunc, shape_variables
from looptir.ir.stmt import (
    Acquire,
    Annotations,
    Assert,
    Async,
    Axis,
    AxisKind,
    Barrier,
    Block,
    Comment,
    Declare,
    Fence,
    For,
    If,
    Invoke,
    Let,
    LoopKind,
    Print,
    Reach,
    Release,
    Seq,
    Stmt,
    Store,
    TileOp,
    Wait,
    while_condition,
)
from looptir.ir.text.expr_printer import ExprPrinter, identifier, quoted

INDENT = "    "
_LINE_WIDTH = 100
_REMAP_LETTERS = {AxisKind.SPATIAL: "S", AxisKind.REDUCE: "R"}


def to_text(node: Node) -> str:
    """An expression, a statement, a function or a module as script."""
    printer = Printer()
    if isinstance(node, IRModule):
        printer.module(node)
    elif isinstance(node, PrimFunc):
        printer.function(node, node.name)
    elif isinstance(node, Stmt):
        printer.body(node)
    elif isinstance(node, Expr):
        return printer.expr(node)
    else:
        raise TypeError(f"cannot print a {type(node).__name__} as script")
    return "\n".join(INDENT * depth + text if text else "" for depth, text in printer.lines)


def annotations_text(annotations: Annotations) -> str:
    pairs = sorted(annotations, key=lambda pair: pair[0])
    return "{" + ", ".join(f"{quoted(key)}: {_value_text(value)}" for key, value in pairs) + "}"


def _value_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_value_text, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return quoted(value) if isinstance(value, str) else str(value)


def declarable(block: Block, numbered: Callable[[Block], list[Buffer]]) -> list[Buffer]:
    """`numbered(block)`, less what blocks inside allocate, which its header cannot name."""
    inside = (stmt for stmt in visit.walk(block) if isinstance(stmt, Block))
    private = {buffer for stmt in inside for buffer in stmt.allocs}
    return [buffer for buffer in numbered(block) if buffer not in private]


def _dtype_option(var: Var, extent: Expr) -> list[str]:
    """The argument that gives a loop or an axis its dtype, where its extent does not."""
    implied = var.dtype == extent.dtype and var.dtype in (INT32, INT64)
    negative = (make.constant_of(extent) or 0) < 0  # Without a dtype, it would be read as zero.
    return [] if implied and not negative else [f'dtype="{var.dtype}"']


def _is_plain(loop: For) -> bool:
    serial = loop.kind is LoopKind.SERIAL and type(loop) is For
    return serial and not loop.annotations and not _dtype_option(loop.var, loop.extent)


def _flatten(stmt: Stmt) -> list[Stmt]:
    if isinstance(stmt, Seq):
        return [member for part in stmt.stmts for member in _flatten(part)]
    return [stmt]


class Printer(ExprPrinter):
    """Collects (depth, text) lines. `focus` gets a line to itself, numbered `focus_line`."""

    def __init__(self, focus: Stmt | None = None) -> None:
        super().__init__()
        self.lines: list[tuple[int, str]] = []
        self.focus_line: int | None = None
        self._focus = focus
        self._depth = 0
        self._loop_extents: dict[Var, Expr] = {}

    def _line(self, text: str) -> None:
        self.lines.append((self._depth, text))

    @contextlib.contextmanager
    def _under(self, header: str) -> Iterator[None]:
        self._line(header)
        start = len(self.lines)
        self._depth += 1
        with self.names.scope():
            yield
        if len(self.lines) == start:
            self._line("pass")
        self._depth -= 1

    def module(self, module: IRModule) -> None:
        self._line("@I.ir_module")
        with self._under("class Module:"):
            for position, name in enumerate(module):
                if position:
                    self._line("")
                with self.names.scope():
                    self.function(module[name], name)

    def function(self, func: PrimFunc, name: str) -> None:
        sizes = [var for var in shape_variables(*func.buffers) if var not in func.params]
        for thing in (*func.params, *sizes):
            self.names.define(thing)
        handles = {
            buffer: self.names.define(Var(f"{self.names[buffer]}_handle"))
            for buffer in func.buffers
            if shape_variables(buffer)
        }
        with self._under(self._signature(func, name, handles)):
            if func.attrs:
                self._line(f"T.func_attr({annotations_text(func.attrs)})")
            for var in sizes:
                self._line(f"{self.names[var]} = T.{var.dtype}()")
            for buffer, handle in handles.items():
                arguments = self._buffer_arguments(buffer)
                self._line(f"{self.names[buffer]} = T.match_buffer({handle}, {arguments})")
            for condition in func.assumptions:
                if message := dict(func.messages).get(condition):
                    self._stmt(Assert(condition, message))
                else:
                    self._line(f"T.assume({self.expr(condition)})")
            match func.body.body:
                case Block(name="root"):  # Printed alone, it would be read as the root itself.
                    self._block(func.body)
                case _:
                    self._block_contents(func.body)

    def _signature(self, func: PrimFunc, name: str, handles: dict[Buffer, str]) -> str:
        """Print all but the last line of the signature, and return that."""
        params = []
        for param in func.params:
            if isinstance(param, Var):
                params.append(f"{self.names[param]}: T.{param.dtype}")
            elif param in handles:
                params.append(f"{handles[param]}: T.handle")
            else:
                params.append(f"{self.names[param]}: T.Buffer({self._buffer_arguments(param)})")
        spelled = identifier(name)
        self._line("@T.prim_func" if spelled == name else f"@T.prim_func(name={quoted(name)})")
        one_line = f"def {spelled}({', '.join(params)}):"
        if len(INDENT) * self._depth + len(one_line) <= _LINE_WIDTH:
            return one_line
        self._line(f"def {spelled}(")
        self.lines.extend((self._depth + 1, f"{param},") for param in params)
        return "):"

    def _buffer_arguments(self, buffer: Buffer) -> str:
        arguments = [self.as_tuple(buffer.shape), quoted(buffer.dtype)]
        if buffer.scope != "global":
            arguments.append(f"scope={quoted(buffer.scope)}")
        if buffer.strides:
            arguments.append(f"strides={self.as_tuple(buffer.strides)}")
        if buffer.layout is not None:
            arguments.append(f"layout=T.{buffer.layout!r}")
        if buffer.axis_aligns:
            arguments.append(f"storage_align={[tuple(align) for align in buffer.axis_aligns]}")
        if buffer.offset_factor:
            arguments.append(f"offset_factor={buffer.offset_factor}")
        if buffer.align:
            arguments.append(f"align={buffer.align}")
        return ", ".join([*arguments, *(f"{fact}=True" for fact in buffer.facts)])

    def body(self, stmt: Stmt) -> None:
        pending = _flatten(stmt)[::-1]
        while pending:
            stmt = pending.pop()
            if stmt is self._focus and self.focus_line is None:
                self.focus_line = len(self.lines)
            if isinstance(stmt, Let) and not pending and (store := fetched_from(stmt)):
                update = self._atomic(store.value)
                self._line(f"{self.names.define(stmt.var)} = {update}")
                pending.extend(_flatten(stmt.body)[:0:-1])
            elif isinstance(stmt, Declare) or (isinstance(stmt, Let) and not pending):
                self._binding(stmt)
                pending.extend(_flatten(stmt.body)[::-1])
            else:
                with self.names.scope():
                    self._stmt(stmt)

    def _binding(self, stmt: Let | Declare) -> None:
        if isinstance(stmt, Declare):
            arguments = self._buffer_arguments(stmt.buffer)
            self._line(f"{self.names.define(stmt.buffer)} = T.declare({arguments})")
        else:
            value = self.adapting(stmt.value)
            typed = "" if stmt.var.dtype == HANDLE else f": T.{stmt.var.dtype}"
            self._line(f"{self.names.define(stmt.var)}{typed} = {value}")

    def _stmt(self, stmt: Stmt) -> None:
        match stmt:
            case Store(value=value) if atomic_call(stmt):
                self._line(self._atomic(value))
            case Store(buffer, indices, value):
                self._line(f"{self.access(buffer, indices)} = {self.adapting(value)}")
            case For(body=body) if test := while_condition(stmt):
                with self._under(f"while {self.expr(test)}:"):
                    self.body(body)
            case For():
                self._loop(stmt)
            case Assert(condition, message):
                self._line(f"assert {self.expr(condition)}, {quoted(message)}")
            case Print(texts, values):
                parts = [quoted(texts[0])]
                for value, text in zip(values, texts[1:], strict=True):
                    parts += (self.typed(value), quoted(text))
                shown = [part for part in parts if part != '""']
                self._line(f"T.print({', '.join([*shown, 'sep=' + quoted('')])})")
            case Block():
                self._block(stmt)
            case If():
                self._branches(stmt)
            case Let(var, value, body):  # Statements follow that are outside its scope.
                with self._under(
                    f"with T.LetStmt({self.expr(value)}) as {self.names.define(var)}:"
                ):
                    self.body(body)
            case Invoke(helper, args, template):
                parameters = str(list(template)) if template else ""
                self._line(f"{helper.name}{parameters}({self.listed(args)})")
            case Comment(text):
                for line in text.splitlines():
                    self._line(f"# {line}")
            case Async(group, body):
                with self._under(f"with issue({group.name}):"):
                    self.body(body)
            case Wait(group, pending):
                self._line(f"wait({group.name}, pending={pending})")
            case Acquire(circular) | Release(circular):
                operands = ", ".join(buffer.name for buffer in circular.buffers)
                stage = f", stage={self.expr(stmt.stage)}"
                self._line(f"{type(stmt).__name__.lower()}({operands}{stage})")
            case Barrier(reach):
                scope = "shared" if reach is Reach.THREAD_BLOCK else "warp"
                self._line(f'T.tvm_storage_sync("{scope}")')
            case Fence(on_global):
                self._line(f"proxy_fence({'global' if on_global else 'shared'})")
            case Seq() | Declare():
                self.body(stmt)
            case _:
                assert_never(stmt)

    def _atomic(self, call: Expr) -> str:
        assert isinstance(call, Call)
        return f"T.{call.op}({', '.join(map(self.adapting, call.args))})"

    def _branches(self, stmt: If, keyword: str = "if") -> None:
        with self._under(f"{keyword} {self.expr(stmt.condition)}:"):
            self.body(stmt.then)
        if isinstance(stmt.otherwise, If) and stmt.otherwise is not self._focus:
            self._branches(stmt.otherwise, "elif")
        elif stmt.otherwise is not None:
            with self._under("else:"):
                self.body(stmt.otherwise)

    def _loop(self, loop: For) -> None:
        nest = self._grid(loop)
        extents = self.listed([member.extent for member in nest])
        if len(nest) > 1:
            iterator = f"T.grid({extents})"
        elif type(loop) is not For:  # One of lowering's.
            iterator = f"{type(loop).__name__}({extents})"
        elif _is_plain(loop):
            iterator = f"range({extents})"
        else:
            arguments = [extents]
            if loop.thread is not None:
                arguments.append(f"thread={quoted(loop.thread)}")
            if loop.annotations:
                arguments.append(f"annotations={annotations_text(loop.annotations)}")
            arguments += _dtype_option(loop.var, loop.extent)
            iterator = f"T.{loop.kind.value}({', '.join(arguments)})"
        targets = ", ".join([self.names.define(member.var) for member in nest])
        self._loop_extents.update((member.var, member.extent) for member in nest)
        with self._under(f"for {targets} in {iterator}:"):
            self.body(nest[-1].body)

    def _grid(self, loop: For) -> list[For]:
        """`loop`, and the loops directly inside it that can share its line."""

        def can_share(member: For) -> bool:
            return _is_plain(member) and member is not self._focus

        nest = [loop]
        while can_share(loop) and isinstance(inner := nest[-1].body, For) and can_share(inner):
            used = visit.variables(inner.extent)
            if any(outer.var in used for outer in nest) or visit.loads(inner.extent):
                break
            nest.append(inner)
        return nest

    def _block(self, block: Block) -> None:
        head = f"T.block({quoted(block.name)})"
        if type(block) is not Block:  # One of lowering's.
            by = f", {quoted(block.intrinsic)}" if isinstance(block, TileOp) else ""
            head = f"{type(block).__name__}({quoted(block.name)}{by})"
        with self._under(f"with {head}:"):
            self._block_contents(block)

    def _block_contents(self, block: Block) -> None:
        self._axes(block.axes)
        if block.predicate != TRUE:
            self._line(f"T.where({self.expr(block.predicate)})")
        if block.read_order:
            implied = visit.block_reads(replace(block, read_order=()))
            self._regions("reads", declarable(block, visit.block_reads), implied)
        if block.write_order:
            written = visit.buffers_written(block)
            self._regions("writes", declarable(block, visit.block_writes), written)
        if block.annotations:
            self._line(f"T.block_attr({annotations_text(block.annotations)})")
        for buffer in block.allocs:
            arguments = self._buffer_arguments(buffer)
            self._line(f"{self.names.define(buffer)} = T.alloc_buffer({arguments})")
        if block.init is not None:
            with self._under("with T.init():"):
                self.body(block.init)
        self.body(block.body)

    def _axes(self, axes: Sequence[Axis]) -> None:
        for remappable, members in groupby(axes, self._is_remappable):
            run = list(members)
            if remappable and len(run) > 1:
                letters = "".join(_REMAP_LETTERS[axis.kind] for axis in run)
                values = self.listed([axis.value for axis in run])
                targets = ", ".join([self.names.define(axis.var) for axis in run])
                self._line(f'{targets} = T.axis.remap("{letters}", [{values}])')
                continue
            for axis in run:
                domain = self.listed((axis.extent, axis.value))
                arguments = ", ".join([domain, *_dtype_option(axis.var, axis.extent)])
                self._line(f"{self.names.define(axis.var)} = T.axis.{axis.kind.value}({arguments})")

    def _is_remappable(self, axis: Axis) -> bool:
        return (
            axis.kind in _REMAP_LETTERS
            and isinstance(axis.value, Var)
            and axis.value.dtype == axis.var.dtype
            and self._loop_extents.get(axis.value) == axis.extent
        )

    def _regions(self, keyword: str, numbered: list[Buffer], used: list[Buffer]) -> None:
        """Declare whole buffers, if their order is not the one that the body implies."""
        if numbered == [buffer for buffer in used if buffer in numbered]:
            return
        regions = []
        for buffer in numbered:
            slices = ", ".join(f"0:{self.expr(extent)}" for extent in buffer.shape)
            regions.append(f"{self.names[buffer]}[{slices or '()'}]")
        self._line(f"T.{keyword}({', '.join(regions)})")
