"""Printing programs as C++ for the host, with vector types, and OpenMP for threads."""

from __future__ import annotations

import itertools

from looptir.ir import make
from looptir.ir.atomics import has_atomics
from looptir.ir.errors import BuildError
from looptir.ir.expr import TRUE, Const
from looptir.ir.lowered.helper import Helper
from looptir.ir.lowered.kernel import Kernel, Program, TensorMap
from looptir.ir.make import constant_of
from looptir.ir.stmt import Declare, For, If, Let, LoopKind, Seq, Stmt, Store, statements
from looptir.ir.visit import map_children, rewrite, substitute, walk
from looptir.target.emit.code import Code, Range
from looptir.target.emit.expressions import USER_SOURCE, ExprPrinter
from looptir.target.emit.narrow_floats import DEVICE, NAMES
from looptir.target.emit.statements import KernelPrinter
from looptir.target.emit.vectors import VECTOR_NAMES, VectorPrinter, vector_lanes
from looptir.target.host_compiler import vector_bytes
from looptir.target.source import Source

_MOST_UNROLLED = 65534  # GCC refuses a larger count
_MOST_WRITTEN_OUT = 8  # vectors of one loop


def emit_cpu(*programs: Program) -> Source:
    """One file with a function for each kernel."""
    printer = _CpuPrinter(programs, ExprPrinter(), VECTOR_NAMES)
    kernels = printer.all_kernels()
    helpers = sorted(printer.exprs.helpers, key=_place_in_file)
    return Source(tuple(map(_for_host, helpers)), kernels)


def _place_in_file(helper: Helper) -> int:
    """A user's text may name our types, and its headers must come before our macros."""
    return 0 if helper.name in NAMES.values() else 1 if helper.name == USER_SOURCE else 2


def _for_host(helper: Helper) -> Helper:
    source = helper.source if helper.simulated is None else helper.simulated
    return Helper(helper.name, source.replace(DEVICE, "static inline"))


def _scoped(stmt: Stmt) -> Stmt:
    """In braces, an array gives its stack back before the next statement."""

    def braced(member: Stmt) -> Stmt:
        inner = member
        while isinstance(inner, Let | Declare):
            if isinstance(inner, Declare) and inner.buffer.shape:
                return If(TRUE, member)
            inner = inner.body
        return member

    return map_children(stmt, braced) if isinstance(stmt, Seq) else stmt


class _CpuPrinter(KernelPrinter):
    def loop(self, loop: For) -> None:
        extent = constant_of(loop.extent)
        vectorized = loop.kind == LoopKind.VECTORIZED and extent is not None and extent > 1
        lanes = vector_lanes(loop, vector_bytes()) if vectorized else None
        if not lanes or extent is None:
            outside = self.is_concurrent
            self.is_concurrent |= loop.kind == LoopKind.PARALLEL
            super().loop(loop)
            self.is_concurrent = outside
            return
        start = 0
        while extent - start > 1:  # Whole registers first, then ever narrower ones.
            stop = extent - (extent - start) % lanes
            if stop > start:
                self._vector_runs(loop, range(start, stop, lanes))
            start, lanes = stop, lanes // 2
        if start < extent:
            self.statement(substitute(loop.body, {loop.var: Const(start)}))

    def _vector_runs(self, loop: For, starts: range) -> None:
        """Short runs are written out, so that a private array is indexed by constants."""
        printer = VectorPrinter(self.exprs, loop.var, starts.step)
        stores = [store for store in statements(loop.body) if isinstance(store, Store)]
        if len(starts) <= _MOST_WRITTEN_OUT:
            for start, store in itertools.product(starts, stores):
                self.exprs.variables[loop.var] = self.exprs.code(Const(start, loop.var.dtype))
                self.line(printer.store(store))
            return
        with self.names.scope():
            name = self.names.declare(loop.var.name)
            type_name = self.exprs.type_name(loop.var.dtype)
            self.exprs.variables[loop.var] = Code(name, range=Range(starts[0], starts[-1]))
            bounds = f"{name} = {starts.start}; {name} < {starts.stop}; {name} += {starts.step}"
            self.line(f"for ({type_name} {bounds}) {{")
            with self.indented():
                for store in stores:
                    self.line(printer.store(store))
        self.line("}")

    def loop_pragma(self, loop: For) -> str | None:
        extent = constant_of(loop.extent)
        if loop.kind == LoopKind.PARALLEL:
            if extent is None:  # One iteration is not worth waking the threads.
                return f"omp parallel for if ({self.exprs.code(make.less(1, loop.extent)).text})"
            return "omp parallel for"
        if loop.kind == LoopKind.UNROLLED and extent:
            return f"GCC unroll {min(extent, _MOST_UNROLLED)}"
        if loop.kind != LoopKind.VECTORIZED or has_atomics(loop):
            return None
        # OpenMP allows neither threads nor, before version 5, more SIMD inside a SIMD loop.
        inner = {node.kind for node in walk(loop.body) if isinstance(node, For)}
        if inner & {LoopKind.PARALLEL, LoopKind.VECTORIZED}:
            return None
        return f"omp simd simdlen({extent})" if extent in (2, 4, 8, 16, 32, 64) else "omp simd"

    def kernel(self, kernel: Kernel, symbol: str) -> None:
        plain = [param for param in kernel.params if not isinstance(param, TensorMap)]
        if kernel.shared or len(plain) < len(kernel.params):
            raise BuildError(f"{kernel.name} was lowered for a GPU; build it for cuda or cuda-sim")
        self.signature(f'extern "C" void {symbol}', [self.parameter(p, kernel) for p in plain])
        self.statement(rewrite(kernel.body, _scoped))
