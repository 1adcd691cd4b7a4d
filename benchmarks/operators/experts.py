"""The GEMMs of a mixture of experts, by the rules, beside PyTorch."""

from __future__ import annotations

import itertools

import looptir as lt
from benchmarks.operators.workload import Workload
from looptir import ops


def grouped(groups: int, m: int, n: int, k: int) -> Workload:
    """Each row goes to an expert at random."""
    x, w = ops.placeholder((m, k), "bfloat16"), ops.placeholder((groups, k, n), "bfloat16")
    ends = ops.placeholder((groups,), "int32")

    def arguments(device: str):
        import torch

        rows, weights, out = (
            torch.randn(*shape, device=device, dtype=torch.bfloat16)
            for shape in [(m, k), (groups, k, n), (m, n)]
        )
        experts = torch.randint(groups, (m,), generator=torch.Generator().manual_seed(0))
        return rows, weights, experts.bincount(minlength=groups).cumsum(0).int().to(device), out

    def exact(x, w, ends):
        import torch

        spans = itertools.pairwise([0, *map(int, ends.tolist())])
        return torch.cat([x[start:stop] @ w[g] for g, (start, stop) in enumerate(spans)])

    def peer(x, w, ends):
        import torch

        return torch._grouped_mm(x, w, offs=ends)

    return Workload(
        f"grouped_matmul {m}×{n}×{k} in {groups} groups",
        ops.function([x, w, ends], ops.grouped_matmul(x, w, ends)),
        lt.auto_schedule,
        exact,
        peer,
        arguments,
        compiled=False,
        tolerance=4e-3,
    )


def block_scaled(m: int, n: int, k: int) -> Workload:
    """PyTorch needs the scales of `x` column by column, so both sides get them that way."""
    x, w = (ops.placeholder((rows, k), "float8_e4m3fn") for rows in (m, n))
    sx, sw = ops.placeholder((k // 128, m)), ops.placeholder((n // 128, k // 128))
    y = ops.block_scaled_dense(x, ops.transpose(sx), w, sw, out_dtype="bfloat16")

    def exact(x, sx, w, sw):
        blocks = sw.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (x * sx.T.repeat_interleave(128, 1)) @ (w * blocks).T

    def peer(x, sx, w, sw):
        import torch

        return torch._scaled_mm(x, w.T, sx.T, sw.T, out_dtype=torch.bfloat16)

    func, name = ops.function([x, sx, w, sw], y), f"block_scaled_dense {m}×{n}×{k}"
    return Workload(name, func, lt.auto_schedule, exact, peer, compiled=False, tolerance=4e-3)


def workloads() -> list[Workload]:
    return [
        grouped(8, 16384, 14336, 4096),
        grouped(128, 32768, 1536, 2048),
        grouped(128, 1024, 1536, 2048),
        block_scaled(4096, 7168, 4096),
    ]
