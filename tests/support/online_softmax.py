"""A small attention, already mapped to Hopper, for tests of what lowering does with its loop."""

import math
from dataclasses import dataclass

import numpy as np

import looptir as lt
from looptir.script import from_source
from tests.support.gemms import small_integers

KEYS, SIZE, MOST_STEPS = 32, 16, 5

_TILE, _ROW = f"i, j in T.grid(64, {KEYS})", "i in range(64)"
_RESULT = f"i, d in T.grid(64, {SIZE})"
_AXES = 'r, c = T.axis.remap("SR", [i, j])\nwith T.init(): '
# One step: each block's loops and body. The name of an intrinsic may follow.
STATEMENTS = {
    "load_k": (f"j, d in T.grid({KEYS}, {SIZE})", "SK[j, d] = K[tile, step, j, d]", "tma.load"),
    "load_v": (f"j, d in T.grid({KEYS}, {SIZE})", "SV[j, d] = V[tile, step, j, d]", "tma.load"),
    "clear": (_TILE, "s[i, j] = 0.0"),
    "scores": (
        f"i, j, d in T.grid(64, {KEYS}, {SIZE})",
        "s[i, j] += T.float32(q[i, d]) * T.float32(SK[j, d])",
        "wgmma",
    ),
    "logits": (_TILE, "x[i, j] = {logit}"),
    "max": (_TILE, _AXES + "top[r] = -inf\ntop[r] = T.max(top[r], x[r, c])"),
    "new_max": (
        _ROW,
        "new = m[i] if top[i] <= m[i] + {threshold} else top[i]\n"
        "alpha[i] = 1.0 if new == m[i] else T.exp(m[i] - new)\n"
        "shift[i] = 0.0 if new == -inf else new\nm[i] = new",
    ),
    "exp": (_TILE, "e[i, j] = T.exp(x[i, j] - shift[i])"),
    "sum": (_TILE, _AXES + "part[r] = 0.0\npart[r] += e[r, c]"),
    "new_sum": (_ROW, "total[i] = total[i] * alpha[i] + part[i]"),
    "weights": (_TILE, "p[i, j] = e[i, j]"),
    "rescale": (_RESULT, "acc[i, d] *= alpha[i]"),
    "values": (
        f"i, d, j in T.grid(64, {SIZE}, 16)",
        "acc[i, d] += T.float32(p[i, half * 16 + j]) * T.float32(S{values}[half * 16 + j, d])",
        "wgmma",
    ),
}


def _nest(name, loops, body, intrinsic=None):
    if not intrinsic:
        inside = ["        " + line for line in body.split("\n")]
        return [f"for {loops}:", f'    with T.block("{name}"):', *inside]
    lines = [f'T.block_attr({{"tensorize": "{intrinsic}"}})', f"for {loops}: {body}"]
    lines = [f'with T.block("{name}"):', *_indented(lines)]
    return [f"for half in range({KEYS // 16}):", *_indented(lines)] if "half" in body else lines


def _indented(lines, depth=1):
    return ["    " * depth + line for line in lines]


@dataclass(frozen=True)
class Softmax:
    steps: int | str = 3  # "n" is an argument
    depth: int = 2
    specialize: bool = True
    warpgroups: int = 2
    cluster: int = 1
    tiles: int = 1  # for each thread block
    values: str = "V"  # or "K", which both GEMMs then read
    scale: float = 0.3
    mask: str = ""  # where row `i` sees key `j`
    masked: float = -math.inf
    cap: float = 0
    threshold: float = 0

    @property
    def rows(self):
        return self.tiles, self.cluster, self.warpgroups, 64

    @property
    def blocks(self):
        return [name for name in STATEMENTS if name != "load_v" or self.values == "V"]

    def _logit(self):
        logit = "s[i, j] * scale"
        if self.cap:
            logit = f"T.tanh({logit} * {1 / self.cap}) * {float(self.cap)}"
        sees = self.mask.replace("j", f"(step * {KEYS} + j)").replace("i", "(wg * 64 + i)")
        return f"{logit} if {sees} else masked" if sees else logit

    def schedule(self):
        keys = f'T.Buffer({(self.tiles, MOST_STEPS, KEYS, SIZE)}, "float16")'
        fragments = dict.fromkeys(("top", "m", "alpha", "shift", "part", "total"), "(64,)")
        fragments |= dict.fromkeys("sxe", f"(64, {KEYS})") | {"acc": f"(64, {SIZE})"}
        fragments |= {"q": f'(64, {SIZE}), "float16"', "p": f'(64, {KEYS}), "float16"'}
        staged = f'({KEYS}, {SIZE}), "float16", scope="shared", layout=T.swizzle(32)'
        step = [line for name in self.blocks for line in _nest(name, *STATEMENTS[name])]
        notes = {"pipeline": self.depth, "specialize": self.specialize}
        own = "[tile, rank, wg, i, d]"
        body = [
            *_nest("q", _RESULT, f"q[i, d] = Q{own}"),
            *_nest("start", _ROW, "m[i] = -inf\ntotal[i] = 0.0"),
            *_nest("zero", _RESULT, "acc[i, d] = 0.0"),
            f"for step in T.serial({self.steps}, annotations={notes}):",
            *_indented(step),
            *_nest("out", _RESULT, f"Y{own} = 0.0 if total[i] == 0 else acc[i, d] / total[i]"),
        ]
        lines = [
            *(f'{name} = T.alloc_buffer({x}, scope="fragment")' for name, x in fragments.items()),
            *(f"{name} = T.alloc_buffer({staged})" for name in ("SK", "SV")),
            f"T.assume(n <= {MOST_STEPS})",
            'for block in T.thread_binding(1, "blockIdx.x"):',
            f'    for rank in T.thread_binding({self.cluster}, "cluster.x"):',
            f"        for tile in range({self.tiles}):",
            f'            for wg in T.thread_binding({self.warpgroups}, "warpgroup"):',
            *_indented(body, 4),
        ]
        shape = (*self.rows, SIZE)
        head = f'Q: T.Buffer({shape}, "float16"), K: {keys}, V: {keys}, Y: T.Buffer({shape})'
        text = "\n".join([f"@T.prim_func\ndef f({head}, n: T.int32):", *_indented(lines)])
        for name in ("values", "threshold"):
            text = text.replace(f"{{{name}}}", str(getattr(self, name)))
        names = {"scale": self.scale, "masked": self.masked, "inf": math.inf}
        return lt.Schedule(from_source(text.replace("{logit}", self._logit()), names))

    def operands(self):
        """Whole numbers, so that the scores are exact."""
        keys = (self.tiles, MOST_STEPS, KEYS, SIZE)
        shapes = ((*self.rows, SIZE), keys, keys)
        return [small_integers(shape, "float16", seed) for seed, shape in enumerate(shapes)]

    def check(self, mod, operands=None):
        q, k, v = operands or self.operands()
        for steps in range(MOST_STEPS + 1) if self.steps == "n" else [self.steps]:
            out = np.full(q.shape, 77, "float32")
            mod(q, k, v, out, steps)
            with np.errstate(all="ignore"):
                expected = self._expected(q, k, v if self.values == "V" else k, steps * KEYS)
            np.testing.assert_allclose(out, expected, atol=4e-3, err_msg=f"{steps} steps")

    def _expected(self, q, k, v, count):
        k, v = (x.reshape(self.tiles, 1, 1, -1, SIZE)[..., :count, :].astype("f4") for x in (k, v))
        x = q.astype("f4") @ k.swapaxes(-1, -2) * np.float32(self.scale)
        x = np.tanh(x / self.cap) * self.cap if self.cap else x
        if self.mask:
            i, j = np.arange(64 * self.warpgroups).reshape(-1, 64, 1), np.arange(count)
            tests = (eval(test, {"i": i, "j": j}) for test in self.mask.split(" and "))
            x = np.where(math.prod(tests), x, np.float32(self.masked))
        top = x.max(-1, keepdims=True, initial=-np.inf).astype("f8")
        weights = np.exp(x - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        return np.where(total == 0, 0, weights @ v / total)
