"""Each case's operands, and samples of its results in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from benchmarks.accuracy import relative_error
from benchmarks.attention.cases import DTYPE, Attention, Case, Loss

Tensors = Sequence[torch.Tensor]
_SAMPLED_TOKENS = 256


def operands(case: Case, device: str) -> tuple[Tensors, Tensors]:
    """The inputs and the outputs of the case's function."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, DTYPE))

    if isinstance(case, Loss):
        x, weight = normal(case.tokens, case.width), normal(case.classes, case.width)
        labels = torch.randint(case.classes, (case.tokens,), generator=generator, device=device)
        return [x, weight.mul_(case.width**-0.5), labels], [torch.empty(len(x), device=device)]
    q = normal(case.batch, case.heads, case.queries, case.size)
    k, v = (normal(case.batch, case.heads // case.group, case.keys, case.size) for _ in "kv")
    if not case.backward:
        slopes = torch.exp2(-8 / case.heads * torch.arange(1, case.heads + 1, device=device))
        return [q, k, v, *[slopes] * case.alibi], [torch.empty_like(q)]
    out, lse = torch.empty_like(q), torch.empty(q.shape[:3], device=device)
    for b, h in itertools.product(range(case.batch), range(case.heads)):
        scores = _scores(case, q[b, h].float(), k[b, h // case.group].float())
        out[b, h], lse[b, h] = (
            scores.softmax(1) @ v[b, h // case.group].float(),
            scores.logsumexp(1),
        )
    return [q, k, v, out, lse, normal(*q.shape)], [torch.empty_like(x) for x in (q, k, v)]


def _scores(case: Attention, q: torch.Tensor, k: torch.Tensor, slopes=None) -> torch.Tensor:
    scores = q @ k.mT * case.size**-0.5
    i, j = (torch.arange(length, device=q.device) for length in (case.queries, case.keys))
    if case.cap:
        scores = case.cap * torch.tanh(scores / case.cap)
    if case.alibi:
        scores = scores + slopes[:, None, None] * (j - i[:, None])
    return scores.masked_fill(~case.sees(i[:, None], j), -math.inf) if case.causal else scores


def _sample(case: Case, x: torch.Tensor) -> torch.Tensor:
    """Some tokens; or the first, a middle and the last head of keys, each with its group."""
    if isinstance(case, Loss):
        return x[:: max(case.tokens // _SAMPLED_TOKENS - 1, 1)]
    groups = x.reshape(case.batch * case.heads // case.group, -1, *x.shape[2:])
    return groups[sorted({0, len(groups) * 5 // 9, len(groups) - 1})]


def exact_samples(case: Case, inputs: Tensors) -> Tensors:
    if isinstance(case, Loss):
        x, weight, labels = inputs
        logits = _sample(case, x).double() @ weight.double().T
        return [torch.nn.functional.cross_entropy(logits, _sample(case, labels), reduction="none")]
    last = inputs[-1].expand(case.batch, -1) if case.alibi else inputs[-1]  # slopes, or grad_out
    parts = []
    for *leaves, extra in zip(
        *(_sample(case, x).double() for x in (*inputs[:3], last)), strict=True
    ):
        q, k, v = (x.requires_grad_(case.backward) for x in map(torch.clone, leaves))
        out = _scores(case, q, k, extra).softmax(-1) @ v
        parts.append(torch.autograd.grad(out, (q, k, v), extra) if case.backward else [out])
    return [torch.stack(part) for part in zip(*parts, strict=True)]


def errors_of(case: Case, results: Tensors, exact: Tensors) -> tuple[float, ...]:
    """Each result's relative error, which is NaN if any element, sampled or not, is not finite."""
    return tuple(
        relative_error(_sample(case, result), wanted) if result.isfinite().all() else math.nan
        for result, wanted in zip(results, exact, strict=True)
    )
