"""The oracle: runs a function one statement at a time, whatever steps bound its loops to.

Each node becomes a closure over a frame, a list with a slot for every variable and buffer.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from looptir.ir import scalar
from looptir.ir.analysis.access import Site
from looptir.ir.analysis.empty import with_lone_inits
from looptir.ir.arith.widths import widened, with_exact_indices
from looptir.ir.dtype import DType, Number
from looptir.ir.errors import CheckError, SimulationError
from looptir.ir.expr import (
    TRUE,
    Address,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Load,
    Select,
    Var,
)
from looptir.ir.function import PrimFunc
from looptir.ir.stmt import (
    LOCKSTEP,
    Assert,
    Async,
    AxisKind,
    Barrier,
    Block,
    Comment,
    Declare,
    For,
    If,
    Invoke,
    Let,
    Print,
    Seq,
    Stmt,
    Store,
    Sync,
    annotation,
    while_condition,
)
from looptir.ir.text.excerpt import excerpt
from looptir.ir.threads.interpreter import Code, Frame, Threads
from looptir.ir.threads.lockstep import INVARIANT
from looptir.ir.visit import path_to

Array = np.ndarray[Any, Any]
_JUNK = 0x5A5A5A5A5A5A5A5A


def execute(func: PrimFunc, arrays: Mapping[Buffer, Array], numbers: Mapping[Var, Number]) -> None:
    """`numbers` has the scalar parameters and the symbolic sizes."""
    site = Site.of(func)
    root = with_exact_indices(with_lone_inits(func.body, site), site.ranges)
    assert isinstance(root, Block)
    compiler = _Compiler(replace(func, body=root))
    with compiler.defining([*arrays, *numbers]):
        run = compiler.stmt(root)
    frame: Frame = [_memory(array, buffer.dtype) for buffer, array in arrays.items()]
    frame += numbers.values()
    run(frame + [None] * (compiler.slot_count - len(frame)))


def _is_coded(dtype: DType) -> bool:
    """Whether `memoryview` does not know the type, so that memory holds its bit patterns."""
    return dtype.is_float and dtype.bits < 32


def _memory(array: Array, dtype: DType) -> memoryview:
    return (array.view(f"uint{dtype.bits}") if _is_coded(dtype) else array).data


class _Compiler:
    def __init__(self, func: PrimFunc) -> None:
        self.slot_count = 0
        self._func = func
        self._slots: dict[Var | Buffer, int] = {}
        self._counters: set[Var] = set()  # loop variables and axes, which are never negative
        self._current: Stmt = func.body

    @contextlib.contextmanager
    def defining(self, things: Iterable[Var | Buffer]) -> Iterator[range]:
        first = self.slot_count
        added = {thing: slot for slot, thing in enumerate(things, first)}
        hidden = {thing: self._slots[thing] for thing in added if thing in self._slots}
        self.slot_count += len(added)
        self._slots.update(added)
        yield range(first, self.slot_count)
        for thing in added:
            del self._slots[thing]
        self._slots.update(hidden)

    def slot(self, thing: Var | Buffer) -> int:
        if thing not in self._slots:
            raise self.fault(self._current, f"{thing.name} is used where it is not defined")
        return self._slots[thing]

    def fault(self, stmt: Stmt, message: str) -> SimulationError:
        return SimulationError(f"{message}\n{excerpt(self._func, stmt)}")

    def stmt(self, stmt: Stmt) -> Code:
        self._current = stmt
        match stmt:
            case Store():
                return self._store(stmt)
            case For(body=body) if condition := while_condition(stmt):
                return _repeated(self.expr(condition), self.stmt(body))
            case For() if annotation(stmt, LOCKSTEP):
                site = Site.of(self._func, path_to(self._func.body, lambda node: node is stmt))
                return Threads(self, stmt, site, self._func.claims).compiled()
            case For():
                return self._loop(stmt)
            case Assert():
                return self._assert(stmt)
            case Print(_, values):
                line, numbers = stmt.format, self._tuple(values)
                return lambda frame: print(line % numbers(frame), end="")
            case Block():
                return self._block(stmt)
            case Seq(stmts):
                return _in_order([self.stmt(member) for member in stmts])
            case If(condition, then, otherwise):
                test, taken = self.expr(condition), self.stmt(then)
                other = _in_order([]) if otherwise is None else self.stmt(otherwise)
                return lambda frame: taken(frame) if test(frame) else other(frame)
            case Let(var, value, body):
                compute = self.expr(value)
                with self.defining([var]) as (slot,):
                    return _in_order([_assign(slot, compute), self.stmt(body)])
            case Declare(buffer, body):
                with self.defining([buffer]):
                    return _in_order([self.allocate(buffer), self.stmt(body)])
            case Comment() | Barrier():
                return _in_order([])
        if isinstance(stmt, Invoke | Async | Sync):
            raise self.fault(stmt, "a device function or an instruction cannot be interpreted")
        assert_never(stmt)

    def _loop(self, loop: For) -> Code:
        extent = self.expr(loop.extent)
        self._counters.add(loop.var)
        with self.defining([loop.var]) as (slot,):
            body = self.stmt(loop.body)

        def run(frame: Frame) -> None:
            for index in range(extent(frame)):
                frame[slot] = index
                body(frame)

        return run

    def _assert(self, stmt: Assert) -> Code:
        holds = self.expr(stmt.condition)

        def run(frame: Frame) -> None:
            if not holds(frame):
                headline = f"{self._func.name}: an assertion failed: {stmt.message}"
                raise CheckError(headline, excerpt=excerpt(self._func, stmt))

        return run

    def _block(self, block: Block) -> Code:
        predicate = None if block.predicate == TRUE else self.expr(block.predicate)
        domains = [(self.expr(axis.value), self.expr(axis.extent)) for axis in block.axes]
        self._counters.update(axis.var for axis in block.axes)
        with self.defining([*(axis.var for axis in block.axes), *block.allocs]) as slots:
            steps = [self.allocate(buffer) for buffer in block.allocs]
            if block.init is not None:
                steps.append(self._init(block, block.init))
            body = _in_order([*steps, self.stmt(block.body)])
        axes = [(slot, *domain) for slot, domain in zip(slots, domains, strict=False)]

        def run(frame: Frame) -> None:
            if predicate is not None and not predicate(frame):
                return
            for slot, value, extent in axes:
                frame[slot] = index = value(frame)
                if not 0 <= index < extent(frame):
                    name = block.axes[slot - slots.start].var.name
                    problem = f"axis {name} is {index}, outside its extent of {extent(frame)}"
                    raise self.fault(block, problem)
            body(frame)

        return run

    def _init(self, block: Block, init: Stmt) -> Code:
        reduced = self._tuple([axis.var for axis in block.axes if axis.kind is AxisKind.REDUCE])
        run = self.stmt(init)
        return lambda frame: any(reduced(frame)) or run(frame)

    def allocate(self, buffer: Buffer) -> Code:
        dtype, stmt = buffer.dtype, self._current
        shape = self._tuple([widened(size) for size in buffer.shape])
        poison = np.array(math.nan if dtype.is_float else dtype.convert(_JUNK), dtype.to_numpy())

        def allocate(frame: Frame) -> memoryview:
            try:
                return _memory(np.full([max(n, 0) for n in shape(frame)], poison), dtype)
            except (ValueError, MemoryError) as error:
                problem = f"cannot allocate {buffer.name} with shape {shape(frame)}: {error}"
                raise self.fault(stmt, problem) from None

        return _assign(self.slot(buffer), allocate)

    def _place(self, access: Load | Store) -> tuple[int, Code, Code]:
        """The buffer's slot, the indices, and the error for when they are out of bounds."""
        slot, indices, stmt = self.slot(access.buffer), self._tuple(access.indices), self._current
        verb = "write to" if isinstance(access, Store) else "read of"

        def out_of_bounds(frame: Frame) -> SimulationError:
            element = f"{access.buffer.name}{list(indices(frame))}"
            problem = f"{verb} {element} is out of bounds: the shape is {frame[slot].shape}"
            return self.fault(stmt, problem)

        def not_negative(frame: Frame) -> Any:
            values = indices(frame)
            if min(values) < 0:  # Python would count from the end.
                raise IndexError
            return values

        safe = all(isinstance(index, Var) and index in self._counters for index in access.indices)
        return slot, indices if safe else not_negative, out_of_bounds

    def _store(self, store: Store) -> Code:
        slot, indices, out_of_bounds = self._place(store)
        value = self.expr(store.value)
        if store.value.dtype != store.buffer.dtype:
            problem = f"a {store.value.dtype} is stored to a buffer of {store.buffer.dtype}"
            raise self.fault(store, problem)
        if _is_coded(store.buffer.dtype):
            value = _apply(scalar.encoder(store.buffer.dtype), value)

        def run(frame: Frame) -> None:
            try:
                frame[slot][indices(frame)] = value(frame)
            except IndexError:
                raise out_of_bounds(frame) from None

        return run

    def _load(self, load: Load) -> Code:
        slot, indices, out_of_bounds = self._place(load)

        def run(frame: Frame) -> Any:
            try:
                return frame[slot][indices(frame)]
            except IndexError:
                raise out_of_bounds(frame) from None

        return _apply(scalar.decoder(load.dtype), run) if _is_coded(load.dtype) else run

    def _tuple(self, exprs: Sequence[Expr]) -> Code:
        slots = [self.slot(expr) for expr in exprs if isinstance(expr, Var)]
        if len(slots) == len(exprs) > 1:
            return operator.itemgetter(*slots)
        match [self.expr(expr) for expr in exprs]:
            case [only]:
                return lambda frame: (only(frame),)
            case [first, second]:
                return lambda frame: (first(frame), second(frame))
            case parts:
                return lambda frame: tuple([part(frame) for part in parts])

    def expr(self, expr: Expr) -> Code:
        match expr:
            case Var():
                return operator.itemgetter(self.slot(expr))
            case Const(value):
                return lambda frame: value
            case Load():
                return self._load(expr)
            case Binary():
                return self._binary(expr)
            case Cast(dtype, operand):
                between_floats = dtype.is_float and operand.dtype.is_float
                convert = scalar.rounder(dtype) if between_floats else dtype.convert
                return _apply(convert, self.expr(operand))
            case Select(condition, if_true, if_false):
                test, a, b = self.expr(condition), self.expr(if_true), self.expr(if_false)
                return lambda frame: a(frame) if test(frame) else b(frame)
            case Call(op, (operand,)) if op == INVARIANT:
                return self.expr(operand)
            case Call(op, args, dtype) if args:
                function, values = scalar.call_function(op, args[0].dtype, dtype), self._tuple(args)
                return lambda frame: function(*values(frame))
            case Call() | Address():
                raise self.fault(self._current, f"`{expr}` has no meaning outside a kernel")
        assert_never(expr)

    def _binary(self, expr: Binary) -> Code:
        a, b = self.expr(expr.a), self.expr(expr.b)
        if expr.op == "and":
            return lambda frame: a(frame) and b(frame)
        if expr.op == "or":
            return lambda frame: a(frame) or b(frame)
        function = scalar.binary_function(expr.op, expr.b.dtype)
        if isinstance(expr.b, Const):
            constant = expr.b.value
            return lambda frame: function(a(frame), constant)
        return lambda frame: function(a(frame), b(frame))


def _apply(function: Callable[[Any], Any], operand: Code) -> Code:
    return lambda frame: function(operand(frame))


def _assign(slot: int, compute: Code) -> Code:
    def run(frame: Frame) -> None:
        frame[slot] = compute(frame)

    return run


def _repeated(test: Code, body: Code) -> Code:
    def run(frame: Frame) -> None:
        while test(frame):
            body(frame)

    return run


def _in_order(steps: Sequence[Code]) -> Code:
    def run(frame: Frame) -> None:
        for step in steps:
            step(frame)

    return steps[0] if len(steps) == 1 else run
