"""`mod.report()`: what each kernel takes of the hardware."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from looptir.driver.lowered import LoweredModule
from looptir.ir import make
from looptir.ir.expr import FACTS, Buffer, Cast, Const, Expr, Var
from looptir.ir.lowered.kernel import Kernel, Program, TensorMap
from looptir.ir.visit import rewrite_expr
from looptir.runtime.plan import shared_ranges
from looptir.target import Target
from looptir.target.architectures import block_limits
from looptir.target.cuda_driver import install_nvrtc
from looptir.target.launch import SharedRange
from looptir.target.nvrtc import Resources, read_resources
from looptir.target.simulator import MemoryCounts

Profile = Mapping[str, Mapping[str, MemoryCounts]]  # by kernel, then by buffer
_SPACES = (("shared", "bank conflicts", "wavefronts"), ("global", "uncoalesced", "sectors"))


@dataclass(frozen=True, slots=True)
class WorkspaceBuffer:
    function: str
    name: str
    dtype: str
    shape: tuple[int | str, ...]
    size: int | None  # in bytes; None where it depends on the arguments

    def __str__(self) -> str:
        size = "" if self.size is None else f", {_describe_bytes(self.size)}"
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]{size}"


@dataclass(frozen=True, slots=True)
class KernelReport:
    name: str
    grid: tuple[int | str, ...]  # text where it depends on the arguments
    block: tuple[int, int, int]
    cluster: int
    parameters: tuple[str, ...]  # in order, each as "name: type"
    shared: tuple[SharedRange, ...]
    shared_bytes: int
    resources: Resources | None  # registers, spills and warnings; None without NVRTC
    block_limits: Mapping[str, int]  # how many thread blocks each resource lets an SM hold
    tensor_cores: tuple[str, ...]
    memory: Mapping[str, MemoryCounts]  # by buffer, from a simulated run

    @property
    def blocks_per_sm(self) -> int:
        return min(self.block_limits.values())

    @property
    def limited_by(self) -> tuple[str, ...]:
        return tuple(name for name, most in self.block_limits.items() if most == self.blocks_per_sm)

    def __str__(self) -> str:
        return "\n".join([self.name, *(f"  {label:16}{text}" for label, text in self._rows())])

    def _rows(self) -> Iterator[tuple[str, str]]:
        clusters = f" in clusters of {self.cluster}" if self.cluster > 1 else ""
        yield "launch", f"grid {_dim3(self.grid)}{clusters}; block {_dim3(self.block)}"
        for number, parameter in enumerate(self.parameters):
            yield "" if number else "parameters", parameter
        yield "shared memory", f"{self.shared_bytes} bytes" if self.shared else "none"
        for place in self.shared:
            yield "", f"  {place.name}: {place.size} bytes at {place.offset}"
        yield "registers", _describe_registers(self.resources)
        most = "" if self.resources else "at most "
        yield (
            "blocks per SM",
            f"{most}{self.blocks_per_sm}, limited by {' and '.join(self.limited_by)}",
        )
        yield "tensor cores", ", ".join(self.tensor_cores) or "none"
        for warning in self.resources.warnings if self.resources else ():
            yield "ptxas warns", warning
        for space, label, unit in _SPACES:
            buffers = [pair for pair in self.memory.items() if pair[1].space == space]
            for number, (buffer, counts) in enumerate(buffers):
                yield "" if number else label, f"{buffer}: {_describe_excess(counts, unit)}"


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    target: Target
    kernels: tuple[KernelReport, ...]
    workspace: tuple[WorkspaceBuffer, ...]  # scratch in global memory, which each call needs
    facts: tuple[str, ...] = ()  # what the caller promises of its data, which a GPU does not check
    unordered: tuple[str, ...] = ()  # the buffers whose atomics can give other results next time

    def __repr__(self) -> str:
        by_function = itertools.groupby(self.workspace, lambda buffer: buffer.function)
        workspaces = [_describe_workspace(name, list(buffers)) for name, buffers in by_function]
        lists = {
            "facts, which a GPU takes on trust:": self.facts,
            "atomics whose order can change a result:": self.unordered,
        }
        notes = ["\n  ".join([title, *lines]) for title, lines in lists.items() if lines]
        return "\n\n".join([f"target: {self.target}", *notes, *workspaces, *map(str, self.kernels)])


def _describe_workspace(function: str, buffers: list[WorkspaceBuffer]) -> str:
    total = _describe_bytes(sum(buffer.size or 0 for buffer in buffers))
    if any(buffer.size is None for buffer in buffers):
        total = "depends on the arguments"
    return "\n  ".join([f"workspace of {function}: {total}", *map(str, buffers)])


def _describe_bytes(size: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB")):
        if size >> power:
            return f"{size / 2**power:.4g} {unit}"
    return f"{size} bytes"


def _workspace(function: str, program: Program) -> Iterator[WorkspaceBuffer]:
    for buffer in program.workspace:
        shape = tuple(map(_shown, buffer.shape))
        known = [extent for extent in shape if isinstance(extent, int)]
        size = math.prod(known) * buffer.dtype.bytes if len(known) == len(shape) else None
        yield WorkspaceBuffer(function, buffer.name, str(buffer.dtype), shape, size)


def _describe_parameter(param: Buffer | Var | TensorMap, program: Program) -> str:
    if isinstance(param, Var):
        return f"{param.name}: {param.dtype}"
    if param is program.error_word:
        return f"{param.name}: int64*, to a zero that a failed bounds check overwrites"
    if isinstance(param, Buffer):
        return f"{param.name}: {param.dtype}*" + " in the workspace" * (param in program.workspace)
    shape, box = _times(map(_shown, param.shape[::-1])), _times(param.box[::-1])
    return f"{param.var.name}: tensor map of {param.buffer.name} as {shape}, in boxes of {box}"


def _shown(extent: Expr) -> int | str:
    """The launch widens a symbolic extent, which says nothing to a reader."""

    def narrowed(node: Expr) -> Expr:
        if isinstance(node, Const) and node.dtype.is_integer:
            return make.const(node.value)
        return node.value if isinstance(node, Cast) else node

    extent = rewrite_expr(extent, narrowed)
    return int(extent) if isinstance(extent, Const) else str(extent)


def _times(extents: Iterable[int | str]) -> str:
    return "×".join(str(n) if isinstance(n, int) else f"({n})" for n in extents)


def _dim3(extents: tuple[int | str, ...]) -> str:
    return _times(extents).removesuffix("×1").removesuffix("×1")


def _describe_registers(resources: Resources | None) -> str:
    if resources is None:
        return f"unknown without NVRTC ({install_nvrtc()})"
    stores, loads = resources.spill_store_bytes, resources.spill_load_bytes
    spills = f"spills {stores} bytes and reloads {loads}" if stores or loads else "no spills"
    stack = f", {resources.stack_bytes} bytes of local memory" if resources.stack_bytes else ""
    return f"{resources.registers} per thread, {spills}{stack}"


def _describe_excess(counts: MemoryCounts, unit: str) -> str:
    kinds = (
        ("loads", counts.load_transactions, counts.ideal_load_transactions),
        ("stores", counts.store_transactions, counts.ideal_store_transactions),
    )
    faults = [
        f"{kind} take {taken} {unit} where {ideal} would do"
        for kind, taken, ideal in kinds
        if taken > ideal
    ]
    return "; ".join(faults) or "none"


def make_report(lowered: LoweredModule, ptxas_log: str, profile: Profile) -> Report:
    limits = lowered.target.limits
    assert limits is not None

    def describe(program: Program, kernel: Kernel, symbol: str) -> KernelReport:
        resources = read_resources(ptxas_log, symbol)
        registers = resources.registers if resources else None
        return KernelReport(
            name=symbol,
            grid=tuple(map(_shown, kernel.grid)),
            block=kernel.block,
            cluster=kernel.cluster,
            parameters=tuple(_describe_parameter(param, program) for param in kernel.params),
            shared=shared_ranges(kernel),
            shared_bytes=kernel.shared_bytes,
            resources=resources,
            block_limits=block_limits(
                limits, math.prod(kernel.block), kernel.shared_bytes, registers
            ),
            tensor_cores=lowered.tensor_cores[symbol],
            memory=profile.get(symbol, {}),
        )

    kernels = (
        describe(program, kernel, symbol)
        for name, program in lowered.programs.items()
        for kernel, symbol in zip(program.kernels, lowered.symbols[name], strict=True)
    )
    workspace = (each for pair in lowered.programs.items() for each in _workspace(*pair))
    programs = lowered.programs.items()
    facts = (
        f"in {argument.name} of {name}, {FACTS[fact]}"
        for name, program in programs
        for argument in program.arguments
        for fact in argument.facts
    )
    unordered = (f"{buffer} of {name}" for name, each in programs for buffer in each.unordered)
    return Report(lowered.target, tuple(kernels), tuple(workspace), tuple(facts), tuple(unordered))
