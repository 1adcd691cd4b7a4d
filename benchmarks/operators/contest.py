"""Checking an operator's kernels against float64, then timing them beside PyTorch's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.accuracy import relative_error
from benchmarks.operators.workload import Workload
from benchmarks.timing import copies_to_miss_l2, median_microseconds

Tensors = tuple[torch.Tensor, ...]
Kernel = Callable[..., object]  # takes the arguments, and writes the last
EAGER, COMPILED = "eager", "compiled"


@dataclass(frozen=True)
class Outcome:
    microseconds: dict[str, float]
    errors: dict[str, float]
    moved_bytes: int  # each argument, once


def arguments(workload: Workload, device: str) -> Tensors:
    if workload.arguments:
        return workload.arguments(device)
    return tuple(
        torch.randn([int(size) for size in buffer.shape], device=device).to(
            getattr(torch, str(buffer.dtype))
        )
        for buffer in workload.func.params
    )


def _bytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def operand_copies(workload: Workload, first: Tensors) -> list[Tensors]:
    """`first`, and enough more sets of arguments that cycling through them misses L2."""
    count = copies_to_miss_l2(_bytes_of(first))
    return [first, *(arguments(workload, "cuda") for _ in range(count - 1))]


def _exact(workload: Workload, inputs: Tensors) -> torch.Tensor:
    return workload.in_torch(*(x.double() if x.is_floating_point() else x for x in inputs))


def checked_errors(
    workload: Workload, kernels: dict[str, Kernel], tensors: Tensors
) -> dict[str, float]:
    """Raises AssertionError for a wrong result."""
    inputs, results = tensors[: -workload.results], tensors[-workload.results :]
    exact, errors = _exact(workload, inputs), {}
    pairs = list(zip(results, exact if workload.results > 1 else [exact], strict=True))
    for name, kernel in kernels.items():
        for result in results:
            result.fill_(float("nan") if result.is_floating_point() else -1)
        kernel(*tensors)
        each = [relative_error(a, b if b.is_floating_point() else b.double()) for a, b in pairs]
        errors[name] = sum(each)
        assert errors[name] <= workload.tolerance, (
            f"{workload.name}: {name} has a relative error of {errors[name]:.1e}"
        )
    return errors


def _peers(workload: Workload, compile_peer: bool) -> dict[str, Callable[..., torch.Tensor]]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    peers = {EAGER: workload.peer or workload.in_torch}
    if workload.compiled and compile_peer:
        torch.compiler.reset()
        mode = "max-autotune-no-cudagraphs"  # The timing captures its own graph.
        peers[COMPILED] = torch.compile(peers[EAGER], mode=mode, dynamic=False)
    return peers


def contest(workload: Workload, kernels: dict[str, Kernel], compile_peer: bool) -> Outcome:
    first = arguments(workload, "cuda")
    errors = checked_errors(workload, kernels, first)
    copies = operand_copies(workload, first)
    launches = {name: lambda n, run=kernel: run(*copies[n]) for name, kernel in kernels.items()}

    # A peer allocates its result. Holding one for each copy makes it miss L2 as ours does.
    kept = {}
    for name, peer in _peers(workload, compile_peer).items():
        launches[name] = lambda n, name=name, run=peer: kept.update(
            {(name, n): run(*copies[n][: -workload.results])}
        )
    return Outcome(median_microseconds(launches, len(copies)), errors, _bytes_of(first))
