"""Printing kernel bodies: all that CUDA and the host have in common."""

from __future__ import annotations

import abc
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import assert_never

from looptir.ir import make
from looptir.ir.atomics import VECTOR_ADD, atomic_call, new_value, receiver_of
from looptir.ir.dtype import FLOAT64, INT64, UINT64
from looptir.ir.errors import BuildError
from looptir.ir.expr import Address, Buffer, Call, Expr, Var
from looptir.ir.lowered.foreign import EXTERN, DeviceFunction, is_evaluation, split_op
from looptir.ir.lowered.helper import Helper
from looptir.ir.lowered.kernel import Kernel, Program
from looptir.ir.lowered.pairs import LOAD, SCALAR_OF
from looptir.ir.make import constant_of
from looptir.ir.stmt import (
    Acquire,
    Assert,
    Async,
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
    Release,
    Seq,
    Stmt,
    Store,
    Wait,
    seq,
    while_condition,
)
from looptir.ir.visit import exprs_in, loads, walk
from looptir.target.emit import atomics
from looptir.target.emit.bits import BIT_NAMES
from looptir.target.emit.code import Code, Level, Range, whole_range
from looptir.target.emit.expressions import LOAD_PACKED, USER_SOURCE, ExprPrinter
from looptir.target.emit.functions import FUNCTION_NAMES, PRINT_LINE
from looptir.target.emit.names import Names, kernel_symbols
from looptir.target.emit.narrow_floats import DEVICE
from looptir.target.emit.pairs import PAIR_NAMES
from looptir.target.source import WIDTH, c_string, wrap

_INDENT = "  "


def helpers_invoked(kernel: Kernel) -> list[Helper]:
    """The helpers that the kernel's statements call, and those that they need."""
    found: dict[Helper, None] = {}
    pending = [node.helper for node in walk(kernel.body) if isinstance(node, Invoke)]
    for helper in pending:
        if helper not in found:
            found[helper] = None
            pending.extend(helper.needs)
    return list(found)


def _names_of(helpers: Iterable[Helper]) -> Iterator[str]:
    for helper in helpers:
        yield helper.name
        yield from re.findall(r"#\s*define\s+(\w+)", f"{helper.source}\n{helper.simulated}")
        if isinstance(helper, DeviceFunction):
            calls = (split_op(x) for x in exprs_in(helper.body) if isinstance(x, Call))
            yield from (name for prefix, name in calls if prefix == EXTERN)


def _sizes(program: Program) -> set[Var]:
    """The variables that a call binds to an extent or a stride, which is never negative."""
    return {
        extent
        for argument in program.arguments
        for extent in (*(argument.shape or ()), *(argument.strides or ()))
        if isinstance(extent, Var)
    }


class KernelPrinter(abc.ABC):
    """Prints one function after another into `lines`. A subclass adds what its target needs."""

    def __init__(self, programs: Sequence[Program], exprs: ExprPrinter, reserved: Set[str]) -> None:
        self._kernels = kernels = [kernel for program in programs for kernel in program.kernels]
        invoked = dict.fromkeys(helper for kernel in kernels for helper in helpers_invoked(kernel))
        built_in = [*FUNCTION_NAMES, *BIT_NAMES, *atomics.NAMES, *PAIR_NAMES, LOAD_PACKED.name]
        self.names = Names([*built_in, *reserved, *_names_of(invoked)])
        self.exprs, self.on_gpu = exprs, exprs.on_gpu
        self.is_concurrent = self.on_gpu  # whether other threads run the code being printed
        self.lines: list[str] = []
        self._indent = ""
        self._constant: set[Buffer] = set()  # the parameters that the kernel only reads
        self._sizes = {size for program in programs for size in _sizes(program)}
        self._functions: dict[Helper, Helper] = {
            helper: self._function(helper)
            for helper in invoked
            if isinstance(helper, DeviceFunction)
        }

    def _function(self, function: DeviceFunction) -> Helper:
        """Spell a user's intrinsic. The simulator sees `desc`, and none of the user's C."""
        name = self.names.declare(f"{function.name}_intrinsic")
        texts = []
        for body in (function.body, function.stand_in)[: 2 if self.on_gpu else 1]:
            with self.indented():
                self.signature(f"{DEVICE} void {name}", self._function_parameters(function))
                self.statement(body)
            texts.append("\n".join([*self.lines, "}"]))
            self.lines.clear()
        needs = list(self.exprs.helpers)  # The user's text may name the narrow floats' types.
        if function.source:
            own = textwrap.dedent(function.source)
            needs.append(Helper(USER_SOURCE, own, "" if self.on_gpu else None))
        self.exprs.helpers.clear()
        return Helper(name, texts[0], texts[1] if self.on_gpu else None, tuple(needs))

    def _function_parameters(self, function: DeviceFunction) -> list[str]:
        """Inputs are not const: an extern function may take them as plain pointers."""
        spelled = []
        for param in function.params:
            type_name = self.exprs.type_name(param.dtype)
            if isinstance(param, Buffer):
                spelled.append(f"{type_name}* {self.name_buffer(param)}")
            else:
                self.exprs.variables[param] = Code(self.names.declare(param.name), is_data=True)
                spelled.append(f"{type_name} {self.exprs.variables[param].text}")
        return spelled

    @abc.abstractmethod
    def kernel(self, kernel: Kernel, symbol: str) -> None: ...

    @abc.abstractmethod
    def loop_pragma(self, loop: For) -> str | None: ...

    def all_kernels(self) -> str:
        """Each is named as `kernel_symbols` names it."""
        for kernel, symbol in zip(self._kernels, kernel_symbols(self._kernels), strict=True):
            self.exprs.variables.clear()
            self.exprs.buffers.clear()
            self.exprs.scalars.clear()
            self._constant.clear()
            with self.indented():
                self.kernel(kernel, symbol)
            self.lines.append("}\n")
        return "\n".join(self.lines)

    def line(self, code: str) -> None:
        self.lines.extend(wrap(self._indent, code))

    @contextmanager
    def indented(self) -> Iterator[None]:
        outer, self._indent = self._indent, self._indent + _INDENT
        with self.names.scope():
            yield
        self._indent = outer

    def signature(self, head: str, parameters: list[str]) -> None:
        one_line = f"{head}({', '.join(parameters)}) {{"
        if len(one_line) <= WIDTH:
            self.lines.append(one_line)
        else:
            self.lines.extend([f"{head}(", ",\n".join(f"    {p}" for p in parameters) + ") {"])

    def parameter(self, param: Buffer | Var, kernel: Kernel, restrict: bool = True) -> str:
        type_name = self.exprs.type_name(param.dtype)
        if isinstance(param, Buffer):
            constness = "" if param in kernel.written else "const "
            if constness:
                self._constant.add(param)
            qualifier = "__restrict__ " if restrict else ""
            return f"{constness}{type_name}* {qualifier}{self.name_buffer(param)}"
        name = self.names.declare(param.name)
        if param in self._sizes:
            self.exprs.variables[param] = Code(name, range=Range(0, int(param.dtype.highest)))
        else:
            self.exprs.variables[param] = Code(name, is_data=True)
        return f"{type_name} {name}"

    def name_buffer(self, buffer: Buffer) -> str:
        name = self.exprs.buffers[buffer] = self.names.declare(buffer.name)
        return name

    def statement(self, root: Stmt) -> None:
        """Print `root`. Definitions open no braces: their names stay taken to the scope's end."""
        pending = [root]  # A chain of definitions can be deeper than Python's stack.
        while pending:
            match stmt := pending.pop():
                case Seq(stmts):
                    pending.extend(reversed(stmts))
                case Let(var, value, body):
                    self._define(var, value)
                    pending.append(body)
                case Declare(buffer, Seq((Store(target, (), value), *rest))) if (
                    target is buffer
                    and not buffer.shape
                    and not loads(value)
                    and value.dtype not in SCALAR_OF
                ):
                    self._declare(buffer, f" = {self.exprs.code(value, in_index=True).text}")
                    pending.extend(reversed(rest))
                case Declare(buffer, body):
                    self._declare(buffer)
                    pending.append(body)
                case Store() if call := atomic_call(stmt):
                    self._atomic(stmt, call)
                case Store(buffer, indices, value):
                    place = self.exprs.element(buffer, indices)
                    if value.dtype in SCALAR_OF:
                        place = f"{LOAD}({place})"
                    is_counter = buffer in self.exprs.scalars
                    self.line(f"{place} = {self.exprs.code(value, is_counter).text};")
                case For(body=body) if condition := while_condition(stmt):
                    self.line(f"while ({self.exprs.code(condition).text}) {{")
                    with self.indented():
                        self.statement(body)
                    self.line("}")
                case For():
                    self.loop(stmt)
                case Print():
                    self._print(stmt)
                case If():
                    self._branch(stmt)
                case Invoke(_, (value,)) if is_evaluation(stmt):
                    self.line(self.exprs.effect(value))
                case Invoke(helper, args, template):
                    helper = self._functions.get(helper, helper)
                    numbers = f"<{', '.join(map(str, template))}>" if template else ""
                    texts = ", ".join(self._argument(arg, stmt.helper) for arg in args)
                    self.line(f"{self.exprs.use(helper)}{numbers}({texts});")
                case Comment(text):
                    # A backslash at the end would make the next line part of the comment.
                    parts = (part.rstrip("\\ \t\0") for part in text.splitlines())
                    self.lines.extend(f"{self._indent}// {part}" for part in parts)
                case Assert():
                    raise BuildError("an intrinsic's impl cannot hold an assert")
                case Block() | Async() | Acquire() | Release() | Wait() | Barrier() | Fence():
                    raise BuildError(f"a {type(stmt).__name__} was not lowered")
                case _:
                    assert_never(stmt)

    def _atomic(self, store: Store, call: Call) -> None:
        exprs, dtype, receiver = self.exprs, call.dtype, receiver_of(store)
        element, *operands = call.args[:-1] if receiver else call.args
        if not self.is_concurrent or store.buffer.scope == "local":
            fetch = [Store(receiver, (), element)] if receiver else []
            self.statement(
                seq([*fetch, replace(store, value=new_value(call.op, element, *operands))])
            )
            return
        op = "atomic_add" if call.op == VECTOR_ADD else call.op
        names = [Var(name, dtype) for name in ("old", *atomics.operand_names(op))]
        exprs.variables |= {var: Code(var.name, is_data=True) for var in names}
        exprs.type_name(dtype)
        helper = atomics.atomic_function(
            op, dtype, exprs.code(new_value(op, *names)).text, self.on_gpu
        )
        if call.op == VECTOR_ADD:
            helper = atomics.vector_add(dtype, constant_of(operands.pop()) or 0, helper)
        texts = (exprs.code(x).text for x in (Address(store.buffer, store.indices), *operands))
        target = f"{exprs.element(receiver, ())} = " if receiver else ""
        self.line(f"{target}{exprs.use(helper)}({', '.join(texts)});")

    def _print(self, stmt: Print) -> None:
        wide = [FLOAT64 if x.dtype.is_float else x.dtype for x in stmt.values]
        wide = [dtype if dtype in (FLOAT64, UINT64) else INT64 for dtype in wide]
        fields = (f"%ll{dtype.kind[0]}" for dtype in wide if dtype != FLOAT64)
        text = re.sub("%[%d]", lambda found: next(fields) if "d" in found[0] else "%%", stmt.format)
        values = (self.exprs.code(x).text for x in map(make.cast, wide, stmt.values))
        arguments = ", ".join([c_string(text), *values])
        self.lines.append(f"{self._indent}{self.exprs.use(PRINT_LINE[self.on_gpu])}({arguments});")

    def _argument(self, arg: Expr, callee: Helper) -> str:
        if not isinstance(callee, DeviceFunction):
            return self.exprs.code(arg, in_index=True).text
        text = self.exprs.code(arg).text
        if isinstance(arg, Address) and arg.buffer in self._constant:
            return f"({self.exprs.type_name(arg.buffer.dtype)}*){text}"
        return text

    def _define(self, var: Var, value: Expr) -> None:
        code = self.exprs.code(value)
        is_hardware_index = isinstance(value, Call) and not value.args
        text = code.text.removeprefix("(int)") if is_hardware_index else code.text
        name = self.names.declare(var.name)
        self.line(f"const {self.exprs.type_name(var.dtype)} {name} = {text};")
        self.exprs.variables[var] = replace(code, text=name, level=Level.ATOM)

    def _declare(self, buffer: Buffer, initialiser: str = "") -> None:
        type_name, name = self.exprs.type_name(buffer.dtype), self.name_buffer(buffer)
        if not buffer.shape:
            self.exprs.scalars.add(buffer)
            self.line(f"{type_name} {name}{initialiser};")
            return
        size = constant_of(buffer.shape[0])
        if size is None or len(buffer.shape) > 1:
            raise BuildError(f"the private array {buffer.name} needs one constant extent")
        self.line(f"alignas({16 if self.on_gpu else 64}) {type_name} {name}[{max(size, 1)}];")

    def loop(self, loop: For) -> None:
        if loop.kind == LoopKind.THREAD_BINDING:
            raise BuildError(f"loop {loop.var.name} is still bound to {loop.thread}")
        bound = loop.extent
        if loads(bound):  # C++ would read it again in every iteration.
            bound = Var(f"{loop.var.name}_end", bound.dtype)
            self._define(bound, loop.extent)
        extent = self.exprs.code(bound)
        last = (extent.range or whole_range(bound.dtype)).high - 1
        if pragma := self.loop_pragma(loop):
            self.lines.append(f"{self._indent}#pragma {pragma}")
        with self.names.scope():
            name = self.names.declare(loop.var.name)
            type_name = self.exprs.type_name(loop.var.dtype)
            self.exprs.variables[loop.var] = Code(
                name, range=Range(0, max(last, 0)), is_data=extent.is_data
            )
            self.line(f"for ({type_name} {name} = 0; {name} < {extent.at(Level.SUM)}; ++{name}) {{")
            with self.indented():
                self.statement(loop.body)
        self.line("}")

    def _branch(self, first: If) -> None:
        branch: Stmt | None = first
        opening = "if"
        while isinstance(branch, If):
            self.line(f"{opening} ({self.exprs.code(branch.condition).text}) {{")
            with self.indented():
                self.statement(branch.then)
            branch, opening = branch.otherwise, "} else if"
        if branch is not None:
            self.line("} else {")
            with self.indented():
                self.statement(branch)
        self.line("}")
