"""A function whose atomics may come in any order, and `torch.use_deterministic_algorithms`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence

from looptir.ir.errors import ArgumentError
from looptir.ir.lowered.kernel import Program
from looptir.runtime.gpu.function import GpuFunction
from looptir.runtime.host import HostFunction
from looptir.runtime.timing import Timing


class Unordered:
    """While PyTorch asks for repeatable results, it runs the function that `repeatable` gives."""

    def __init__(self, function: GpuFunction | HostFunction, program: Program) -> None:
        self._function, self._program = function, program
        self.repeatable: Callable[[], Function] | None = None

    def __call__(self, *args: object) -> None:
        self.run(args)

    def run(self, args: Sequence[object]) -> None:
        self._chosen().run(args)

    def time(self, args: Sequence[object], number: int, repeat: int, least_ms: float) -> Timing:
        return self._chosen().time(args, number, repeat, least_ms)

    def _chosen(self) -> Function:
        torch = sys.modules.get("torch")
        if torch is None or not torch.are_deterministic_algorithms_enabled():
            return self._function
        if self.repeatable:
            return self.repeatable()
        error = ArgumentError(
            f"{self._program.name} cannot run under torch.use_deterministic_algorithms",
            f"the order of its atomics on {self._program.unordered[0]} can change its results",
            'build it from func.with_attr("deterministic", True), or leave it to lt.compile',
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise error
        warnings.warn(str(error), stacklevel=4)
        return self._function


Function = GpuFunction | HostFunction | Unordered
