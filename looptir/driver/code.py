"""From functions to source text: the part of a build that needs no compiler."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from looptir.ir import highlight
from looptir.ir.errors import ArgumentError
from looptir.ir.function import IRModule, PrimFunc
from looptir.ir.kernel import Program
from looptir.target import Target
from looptir.target.emit import emit_cpu, emit_cuda, kernel_symbols
from looptir.target.source import Source


@dataclass(frozen=True, slots=True, repr=False)
class LoweredModule:
    """Flat kernels and their launch plans. It prints as the target's source."""

    target: Target
    programs: Mapping[str, Program]
    symbols: Mapping[str, tuple[str, ...]]  # of each program's kernels, in the source
    source: Source

    @staticmethod
    def from_programs(programs: Mapping[str, Program], target: Target) -> LoweredModule:
        lowered = list(programs.values())
        source = emit_cuda(lowered, target.limits) if target.limits else emit_cpu(lowered)
        names = iter(kernel_symbols(kernel for program in lowered for kernel in program.kernels))
        symbols = {
            name: tuple(itertools.islice(names, len(program.kernels)))
            for name, program in programs.items()
        }
        return LoweredModule(target, programs, symbols, source)

    def script(self) -> str:
        """The kernels, without the helpers that they call."""
        return self.source.kernels

    def show(self) -> None:
        highlight.show(self.script(), "cuda")

    def _repr_html_(self) -> str:
        return highlight.as_html(self.script(), "cuda")

    def __repr__(self) -> str:
        return self.script()


def functions_of(mod: object, name: str | None = None) -> dict[str, PrimFunc]:
    """The functions of a function, a module or a schedule, by the names that they go by."""
    if isinstance(mod, PrimFunc):
        return {name or str(dict(mod.attrs).get("global_symbol", mod.name)): mod}
    module = getattr(mod, "mod", mod)
    if not isinstance(module, IRModule):
        raise ArgumentError(
            f"expected a PrimFunc, an IRModule or a Schedule, not {type(mod).__name__}"
        )
    if not len(module):
        raise ArgumentError("the module has no function to build")
    return module.functions


def lower_functions(
    functions: Mapping[str, PrimFunc], target: Target, dependent_launch: bool = False
) -> LoweredModule:
    from looptir.lower import lower

    programs = {
        name: lower(func, target.limits, dependent_launch=dependent_launch)
        for name, func in functions.items()
    }
    return LoweredModule.from_programs(programs, target)
