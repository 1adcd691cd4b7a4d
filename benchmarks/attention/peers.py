"""What PyTorch offers for each case."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, linear, scaled_dot_product_attention

from benchmarks.attention.cases import Attention, Case, Loss
from benchmarks.attention.exact import Tensors

Forward = Callable[..., torch.Tensor]
Peer = Callable[[Case, str], Forward]  # from a case and a device
_NO_KERNEL = re.compile("No available kernel|No viable backend|No (valid )?execution plans")


class Unsupported(Exception):
    """The peer has no kernel for the case."""


def library(backend: str, case: Attention, device: str) -> Forward:
    """The backend goes by its name, since an `SDPBackend` cannot be pickled."""
    if case.is_variant:
        raise Unsupported("scaled_dot_product_attention has no such option")

    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        try:
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return scaled_dot_product_attention(
                    q, k, v, is_causal=case.causal, enable_gqa=case.group > 1
                )
        except RuntimeError as error:
            if found := _NO_KERNEL.search(str(error)):
                raise Unsupported(found[0].lower()) from error
            raise

    return forward


def _compiled(function: Forward) -> Forward:
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False  # A backward pass is run many times.
    torch.compiler.reset()  # After a few shapes, Dynamo would stop compiling.
    return torch.compile(function, dynamic=False, fullgraph=True)


def flex(case: Attention, device: str) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    compiled, cap, mask = _compiled(flex_attention), case.cap, None
    if case.causal:
        lengths = case.queries, case.keys
        mask = create_block_mask(lambda b, h, i, j: case.sees(i, j), None, None, *lengths, device)

    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, slopes=None) -> torch.Tensor:
        def changed(score, b, h, i, j):
            score = cap * torch.tanh(score * (1 / cap)) if cap else score
            return score if slopes is None else score + slopes[h] * (j - i)

        change = changed if cap or case.alibi else None
        return compiled(q, k, v, change, mask, enable_gqa=case.group > 1)

    return forward


def _losses(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return cross_entropy(linear(x, weight).float(), labels, reduction="none")


def compiled_loss(case: Loss, device: str) -> Forward:
    return _compiled(_losses)


OF_ATTENTION: dict[str, Peer] = {
    "cudnn": partial(library, "CUDNN_ATTENTION"),
    "flash": partial(library, "FLASH_ATTENTION"),
    "flex": flex,
}
OF_LOSS: dict[str, Peer] = {"compiled": compiled_loss}
SLOW_TO_COMPILE = (flex, compiled_loss)


def launcher(forward: Forward, case: Case, inputs: Sequence[torch.Tensor]) -> Callable[[], Tensors]:
    """What is timed. For a backward pass, the forward one runs here, and only once.

    Autograd goes back on the forward pass's stream, so that must be the one that is captured.
    """
    if isinstance(case, Loss) or not case.backward:
        return lambda: [forward(*inputs)]
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    return partial(torch.autograd.grad, forward(*leaves), leaves, inputs[-1], retain_graph=True)
