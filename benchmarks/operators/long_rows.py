"""Rows too long for registers or of unknown length, by the rules and beside PyTorch."""

from __future__ import annotations

from functools import partial

import looptir as lt
from benchmarks.operators.workload import Workload
from looptir import ops, te


def _program(operator, shape, dtype: str) -> lt.PrimFunc:
    x = te.placeholder(shape, dtype, "x")
    return ops.function([x], operator(x))


def _layer_norm(x):
    import torch

    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def _random(shape, device: str):
    import torch

    return torch.randn(shape, device=device), torch.empty(shape, device=device)


def workloads(vocabulary: int = 128256, longest: int = 1 << 23) -> list[Workload]:
    logits, few, short = (2048, vocabulary), (4, longest), (16384, 4096)
    softmax = "softmax", ops.softmax, lambda x: x.softmax(-1)
    logsumexp = "log-sum-exp", partial(ops.logsumexp, axis=1), lambda x: x.logsumexp(-1)
    variance = "variance", partial(ops.var, axis=1), lambda x: x.var(-1)
    norm = "layer norm", ops.layer_norm, _layer_norm
    known = [
        Workload(
            f"{name} {shape[0]}×{shape[1]}",
            _program(operator, shape, dtype),
            lt.auto_schedule,
            in_torch,
            tolerance=5e-3 if dtype == "bfloat16" else 1e-5,
        )
        for (name, operator, in_torch), shape, dtype in (
            (softmax, logits, "bfloat16"),
            (logsumexp, logits, "bfloat16"),
            (softmax, few, "float32"),
            (variance, few, "float32"),
        )
    ]
    symbolic = [
        Workload(
            f"{name} m×n at {short[0]}×{short[1]}",
            _program(operator, (te.var("m"), te.var("n")), "float32"),
            lt.auto_schedule,
            in_torch,
            arguments=partial(_random, short),
        )
        for name, operator, in_torch in (softmax, norm)
    ]
    return known + symbolic
