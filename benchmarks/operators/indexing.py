"""`index_add`, by the rules, beside PyTorch."""

from __future__ import annotations

import looptir as lt
from benchmarks.operators.workload import Workload
from looptir import ops


def deterministic(func: lt.PrimFunc, target: lt.Target) -> lt.Schedule:
    return lt.auto_schedule(func.with_attr("deterministic", True), target)


def index_add(count: int, width: int, rows: int, dtype: str = "float32") -> Workload:
    """Both sides copy `x` first, as `torch.index_add` does."""
    x, source = (ops.placeholder((n, width), dtype) for n in (rows, count))
    index = ops.placeholder((count,), "int64")

    def arguments(device: str):
        import torch

        first, terms, out = (
            torch.randn(n, width, device=device, dtype=getattr(torch, dtype))
            for n in (rows, count, rows)
        )
        return first, torch.randint(rows, (count,), device=device), terms, out

    return Workload(
        f"index_add {count}×{width} to {rows} {dtype}",
        ops.function([x, index, source], ops.index_add(x, 0, index, source)),
        lt.auto_schedule,
        lambda x, index, source: x.index_add(0, index, source),
        arguments=arguments,
        tolerance=1e-6 if dtype == "float32" else 2e-2,
        alternatives={"deterministic": deterministic},
    )


def workloads(count: int = 32768, width: int = 1024) -> list[Workload]:
    return [
        index_add(count, width, count // 8),
        index_add(count, width, count),
        index_add(count, width, count // 8, "bfloat16"),
    ]
