"""Printing programs as CUDA."""

from __future__ import annotations

import math

from looptir.intrin.ptx.memory import SHARED_BUFFER
from looptir.intrin.tma.ptx import TENSOR_MAP
from looptir.ir.analysis.access import Site, accesses
from looptir.ir.arith import Ranges
from looptir.ir.errors import BuildError
from looptir.ir.expr import Buffer, Var
from looptir.ir.lowered.helper import Helper
from looptir.ir.lowered.kernel import Kernel, Program, TensorMap
from looptir.ir.lowered.limits import Limits
from looptir.ir.make import constant_of
from looptir.ir.stmt import For, LoopKind
from looptir.ir.visit import buffers_read
from looptir.target.emit.code import Code, Range
from looptir.target.emit.expressions import ExprPrinter
from looptir.target.emit.statements import KernelPrinter
from looptir.target.launch import MAX_GRID
from looptir.target.source import Source


def emit_cuda(*programs: Program, limits: Limits) -> Source:
    """One file with every kernel."""
    exprs = ExprPrinter(on_gpu=True, fp8_cvt=limits.has_fp8_mma)  # The two came together.
    kernels = _CudaPrinter(programs, exprs, {SHARED_BUFFER.name, TENSOR_MAP.name}).all_kernels()
    for helper in reversed(exprs.helpers):  # A caller names the feature best.
        _check_architecture(helper, limits)
    return Source(tuple(exprs.helpers), kernels)


def _check_architecture(helper: Helper, limits: Limits) -> None:
    if helper.only_arch not in (None, limits.arch):
        needed, example = f"{helper.only_arch}", helper.only_arch
    elif limits.version < helper.min_arch:
        needed, example = f"sm_{helper.min_arch} or newer", f"sm_{helper.min_arch}"
    else:
        return
    raise BuildError(
        f"{helper.feature or helper.name} needs {needed}, but the target is {limits.arch}; "
        f'build for "cuda -arch={example}", or schedule without it'
    )


def _hardware_ranges(kernel: Kernel) -> dict[str, Range]:
    ranges = {}
    for axis, threads, extent, most in zip("xyz", kernel.block, kernel.grid, MAX_GRID, strict=True):
        blocks = constant_of(extent)
        ranges[f"threadIdx.{axis}"] = Range(0, threads - 1)
        ranges[f"blockDim.{axis}"] = Range(threads, threads)
        ranges[f"blockIdx.{axis}"] = Range(0, (blocks or most) - 1)
        ranges[f"gridDim.{axis}"] = Range(blocks or 1, blocks or most)
    return ranges


def _restricted(kernel: Kernel) -> set[Buffer | Var | TensorMap]:
    """The compiler moves accesses through a restricted pointer across barriers, and above the wait
    for the previous kernel. That is safe only for what nobody is writing.

    NVRTC also turns `c ? A[i] : B[i]` into one load, which is read-only if `A` is restricted. So
    that load would miss the kernel's own stores to `B`.
    """
    if kernel.dependent_launch:
        return set()
    constant = set(kernel.params) - set(kernel.written)
    if set(kernel.written).isdisjoint(buffers_read(kernel.body)):
        return constant
    loads = {
        (x.buffer, x.site.conditions)
        for x in accesses(kernel.body, Site(Ranges()))
        if not x.is_write
    }
    changing = [(buffer.dtype.bytes, when) for buffer, when in loads if buffer in kernel.written]
    return constant - {
        buffer
        for buffer, when in loads
        if any(size == buffer.dtype.bytes and other != when for size, other in changing)
    }


class _CudaPrinter(KernelPrinter):
    def loop_pragma(self, loop: For) -> str | None:
        if loop.kind in (LoopKind.PARALLEL, LoopKind.VECTORIZED):
            raise BuildError(
                f"the {loop.kind.value} loop {loop.var.name} was not lowered for a GPU"
            )
        return "unroll" if loop.kind == LoopKind.UNROLLED else None

    def kernel(self, kernel: Kernel, symbol: str) -> None:
        self.exprs.hardware = _hardware_ranges(kernel)
        bounds = [math.prod(kernel.block), *filter(None, [kernel.min_blocks_per_sm])]
        head = f'extern "C" __global__ void __launch_bounds__({", ".join(map(str, bounds))})'
        if kernel.cluster > 1:
            head += f" __cluster_dims__({kernel.cluster}, 1, 1)"
        self.lines.append(head)
        restricted = _restricted(kernel)
        self.signature(symbol, [self._parameter(x, kernel, x in restricted) for x in kernel.params])
        for place in kernel.shared:
            type_name = self.exprs.type_name(place.buffer.dtype)
            value = f"{self.exprs.use(SHARED_BUFFER)}<{type_name}>({place.offset}, {place.size})"
            self.line(f"{type_name}* const {self.name_buffer(place.buffer)} = {value};")
        self.statement(kernel.body)

    def _parameter(self, param: Buffer | Var | TensorMap, kernel: Kernel, restrict: bool) -> str:
        if not isinstance(param, TensorMap):
            return self.parameter(param, kernel, restrict=restrict)
        name = self.names.declare(param.var.name)
        self.exprs.variables[param.var] = Code(name)
        self.exprs.use(TENSOR_MAP)
        return f"const __grid_constant__ TensorMap {name}"
