"""`x @ w.T` in Triton, autotuned for each size, as a peer for the tuner. Sums are in float32."""

import torch
import triton
import triton.language as tl

# (rows, columns, depth, stages, warps)
_TILES = [
    *((128, 256, 64, stages, 8) for stages in (3, 4)),
    (256, 128, 64, 4, 8),
    *((128, 128, 64, 4, warps) for warps in (4, 8)),
    (128, 128, 128, 3, 8),
    (64, 256, 64, 4, 4),
    (128, 64, 64, 5, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 4),
    (32, 128, 128, 4, 4),
    (32, 64, 256, 4, 4),
]
_CONFIGS = [
    triton.Config(
        {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_stages=stages, num_warps=warps
    )
    for rows, columns, depth, stages, warps in _TILES
]


@triton.autotune(configs=_CONFIGS, key=["M", "N", "K"])
@triton.jit
def _product(
    x,
    w,
    y,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Blocks go down bands of eight tiles, so that neighbours find their operands in L2.
    in_band = 8 * tl.cdiv(N, COLUMNS)
    top = tl.program_id(0) // in_band * 8
    place = tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(M, ROWS) - top, 8)
    rows = (top + place % height) * ROWS + tl.arange(0, ROWS)
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)

    ks = tl.arange(0, DEPTH)
    left = x + (rows % M)[:, None] * K + ks[None, :]
    right = w + (columns % N)[None, :] * K + ks[:, None]
    total = tl.zeros((ROWS, COLUMNS), dtype=tl.float32)
    for start in range(0, K, DEPTH):
        if K % DEPTH == 0:
            a = tl.load(left)
            b = tl.load(right)
        else:
            a = tl.load(left, mask=ks[None, :] < K - start, other=0.0)
            b = tl.load(right, mask=ks[:, None] < K - start, other=0.0)
        total = tl.dot(a, b, total)
        left += DEPTH
        right += DEPTH
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(y + rows[:, None] * N + columns[None, :], total.to(tl.float16), mask=inside)


def matmul(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> None:
    """The first call at each size tunes."""
    (m, k), n = x.shape, w.shape[0]

    def grid(tile: dict) -> tuple[int]:
        return (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"]),)

    _product[grid](x, w, y, M=m, N=n, K=k)
