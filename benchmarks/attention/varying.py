"""Paged and ragged attention beside the dense kernel: `python -m benchmarks.attention.varying`.

A ratio is the dense kernel's time for each pair of a query and a key, over ours.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import looptir as lt
from benchmarks.attention.cases import DTYPE, Attention
from benchmarks.attention.contest import Gpu
from benchmarks.building import Built, attempted_in_parallel
from looptir import ops

_WRONG = 0.02  # of the largest result


@dataclass(frozen=True)
class Varying:
    dense: Attention
    page: int = 0  # With none, the batch is ragged.
    spread: float = 0  # of the lengths, as a share of the dense one

    def __str__(self) -> str:
        kind = f"pages of {self.page}" if self.page else "ragged"
        return f"{self.dense}, {kind}" + f", lengths ±{self.spread:.0%}" * bool(self.spread)

    @property
    def lengths(self) -> np.ndarray:
        shares = 1 + self.spread * np.linspace(-1, 1, self.dense.batch)
        return np.random.default_rng(0).permutation(shares * self.dense.keys).astype("int32")

    @property
    def work(self) -> float:
        """As a multiple of the dense case's."""
        return float(np.mean((self.lengths / self.dense.keys) ** (1 if self.page else 2)))

    def operands(self, device: str) -> list[torch.Tensor]:
        c, lengths = self.dense, self.lengths
        rows = keys = (int(lengths.sum()),)
        indices = [np.cumsum([0, *lengths])]
        if self.page:
            columns = -(-int(lengths.max()) // self.page)
            rows, keys = (c.batch,), (c.batch * columns, self.page)
            indices = [np.random.default_rng(0).permutation(keys[0]).reshape(c.batch, -1), lengths]
        shapes = [(*rows, c.heads, c.size), *[(*keys, c.heads // c.group, c.size)] * 2]
        floats = [torch.randn(x, dtype=torch.bfloat16, device=device) for x in shapes]
        return floats + [torch.tensor(x, dtype=torch.int32, device=device) for x in indices]

    def func(self) -> lt.PrimFunc:
        inputs = [
            ops.placeholder(tuple(x.shape), DTYPE if n < 3 else "int32", f"x{n}")
            for n, x in enumerate(self.operands("meta"))
        ]
        operator = ops.paged_attention if self.page else ops.ragged_attention
        return ops.function(inputs, operator(*inputs, causal=self.dense.causal))

    def error(self, arguments: list[torch.Tensor]) -> float:
        """Of the last sequence's first group of heads, as a share of its largest result."""
        q, k, v, table, *_, out = arguments
        length, group = int(self.lengths[-1]), self.dense.group
        if self.page:
            k, v = (x[table[-1].long()].flatten(0, 1)[:length] for x in (k, v))
        rows = 1 if self.page else length
        q, out = (x[-rows:, :group].float().transpose(0, 1) for x in (q, out))
        k, v = (x[-length:, 0].float().expand(group, -1, -1) for x in (k, v))
        exact = scaled_dot_product_attention(q, k, v, is_causal=self.dense.causal)
        return float((out - exact).abs().max() / exact.abs().max())


_DECODING = Attention(32, 32, 4096, 128, group=4, decoding=True)
CASES = [
    *(Varying(_DECODING, page) for page in (16, 64, 256)),
    Varying(_DECODING, 16, spread=0.75),
    Varying(Attention(1, 32, 65536, 128, group=4, decoding=True), 64),
    *(
        Varying(Attention(16384 // keys, 16, keys, 128, causal), spread=spread)
        for causal in (False, True)
        for keys, spread in ((4096, 0), (2048, 0.75))
    ),
]


def _scheduled(case: Varying | Attention, target: lt.Target) -> lt.Schedule:
    return lt.auto_schedule(case.func(), target)


def _ratio(gpu: Gpu, case: Varying, ours: lt.Module, dense: lt.Module) -> tuple[str, bool]:
    """A line of the report, and whether the result is right."""
    c, own = case.dense, case.operands(gpu.device)
    shapes = [(c.heads, c.queries), *[(c.heads // c.group, c.keys)] * 2]
    theirs = [torch.randn(c.batch, *x, c.size, device=gpu.device).bfloat16() for x in shapes]
    for arguments in (own, theirs):
        arguments.append(torch.full_like(arguments[0], torch.nan))
    ours(*own)
    error, count = case.error(own), gpu.copies(sum(x.nbytes for x in theirs))
    copies = [[[x.clone() for x in each] for each in (own, theirs)] for _ in range(count)]
    launches = {"ours": lambda n: ours(*copies[n][0]), "dense": lambda n: dense(*copies[n][1])}
    times = gpu.microseconds(launches, count, 21)
    ratio = times["dense"] * case.work / times["ours"]
    line = f"{times['ours']:8.1f} µs, dense {times['dense']:8.1f} µs  {ratio:.3f}×"
    return f"{case!s:58} {line}  error {error:.1e}", error < _WRONG


def main(gpu: Gpu, cases: list[Varying] = CASES) -> int:
    target, failures = lt.Target(gpu.target), 0
    jobs = {x: partial(_scheduled, x, target) for case in cases for x in (case, case.dense)}
    built = attempted_in_parallel(jobs, target)
    gpu.start()
    for case in cases:
        match built[case], built[case.dense]:
            case Built() as ours, Built() as dense:
                line, is_right = _ratio(gpu, case, ours.kernel, dense.kernel)
            case refusals:
                line, is_right = f"{case}: not built: {refusals}", False
        print(line + "  FAILED" * (not is_right), flush=True)
        failures += not is_right
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(Gpu()))
