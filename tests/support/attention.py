"""Attention in the many ways that users write it, each beside its value in NumPy's float64.

`draw(seed)` gives a `Variant`, whose fields can also be set by hand.
"""

import functools
import random
from dataclasses import dataclass, fields, replace

import numpy as np

import looptir as lt
from looptir import ops, te
from tests.support.stages import InScript, InTe

NEVER = float("-inf")
E4M3 = "float8_e4m3fn"
SCRIPTS = ("blocks", "loops", "shared loops", "in place")
CAP = 5.0
LOWEST = {"float16": -65504.0, "bfloat16": -(2 - 2**-7) * 2.0**127, "float32": -3.4028234e38}


@dataclass(frozen=True)
class Variant:
    spelling: str = "te"  # or "ops.attention", "ops.softmax", or one of SCRIPTS
    backward: bool = False
    dtype: str = "float16"
    batch: int = 1
    heads: int = 1  # of the keys
    group: int = 1  # query heads for each of those
    queries: int = 64
    keys: int = 128
    size: int = 64
    value_size: int = 64
    symbolic: bool = False  # the batch and the lengths
    layout: str = "bhsd"  # or "bshd", or "packed": [batch, length, heads of q, k and v × size]
    merged: bool = False  # the output is [batch, length, heads × size]
    divided: str = "after"  # or "before" the second GEMM
    changes: tuple[str, ...] = ()  # to the scores: "cap", "bias", "alibi"
    pattern: str = ""  # "causal", "window", "causal window", "prefix" or "blocks"
    span: int = 0  # of the window, the prefix or a block
    mask: str = ""  # a tensor: "bool", or added, with "-inf" or the dtype's "lowest"
    mask_axes: str = "bj"  # those of "bhij" that it does not broadcast along
    guard: str = ""  # against rows with no keys: on the "result", or on the "max" and the sum
    lse: bool = False
    spread: float = 1  # of the scores
    rising: bool = False  # later keys score higher, so that the maximum keeps moving

    def __str__(self):
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Variant({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def narrow(self):
        """The dtype of the weights and of the results."""
        return "bfloat16" if self.dtype == E4M3 else self.dtype

    def extents(self, symbolic=False):
        """By the name of an index: g is a head of the keys, and e runs along a value."""
        b, i, j = self.batch, self.queries, self.keys
        if symbolic:
            b, i, j = map(te.var, ("batch", "queries", "keys"))
            j = i if self.queries == self.keys else j
            i = 1 if self.queries == 1 < self.keys else i
        heads = {"h": self.heads * self.group, "g": self.heads, "r": self.group}
        return {"b": b, "i": i, "j": j, "d": self.size, "e": self.value_size, **heads}

    def inputs(self, n):
        """The shape and dtype of each, by name."""
        found = {}
        if self.layout == "packed":
            found["QKV"] = (n["b"], n["i"], (n["h"] + 2 * n["g"]) * n["d"]), self.dtype
        else:
            for name, axes in (("Q", "bhid"), ("K", "bgjd"), ("V", "bgje")):
                found[name] = self.ordered(*(n[axis] for axis in axes)), self.dtype
        if "bias" in self.changes:
            found["Bias"] = (n["h"], n["i"], n["j"]), self.narrow
        if "alibi" in self.changes:
            found["Slopes"] = (n["h"],), "float32"
        if self.mask:
            shape = tuple(n[axis] if axis in self.mask_axes else 1 for axis in "bhij")
            found["Mask"] = shape, "bool" if self.mask == "bool" else self.narrow
        if self.backward:
            found["Out"] = found["dOut"] = self.ordered(*(n[axis] for axis in "bhie")), self.narrow
            found["Lse"] = (n["b"], n["h"], n["i"]), "float32"
        return found

    def ordered(self, b, h, s, d):
        return (b, h, s, d) if self.layout == "bhsd" else (b, s, h, d)

    def sees(self, i, j):
        """Of indices that are NumPy's or te's. It is None where all keys are seen."""
        match self.pattern:
            case "causal":
                return j <= i
            case "window":
                return (i - j <= self.span) & (j - i <= self.span)
            case "causal window":
                return (i >= j) & (i - j <= self.span)
            case "prefix":
                return (j < self.span) | (j <= i)
            case "blocks":
                return i // self.span == j // self.span
        return None

    def seen(self):
        kept = self.sees(*np.indices((self.queries, self.keys)))
        return np.ones((self.queries, self.keys), bool) if kept is None else kept

    @functools.cached_property
    def func(self):
        """It takes `arguments`, and then writes what `exact` returns."""
        n = self.extents(self.symbolic)
        inputs = {name: ops.placeholder(*spec, name) for name, spec in self.inputs(n).items()}
        if self.spelling.startswith("ops"):
            return ops.function(list(inputs.values()), _in_ops(self, n, inputs))
        stages = InTe(n) if self.spelling == "te" else InScript(n, self.spelling)
        results = (_backward if self.backward else _forward)(self, stages, inputs)
        return stages.function(list(inputs.values()), results)

    def arguments(self, seed=0):
        rng, n = np.random.default_rng(seed), self.extents()
        specs = self.inputs(n)
        q, k, v = (rng.standard_normal([n[a] for a in axes]) for axes in ("bhid", "bgjd", "bgje"))
        if self.rising:
            q[..., 0], k[..., 0] = 1, np.linspace(-2, 2, self.keys) * self.size**0.5
        q, k, v = (x.transpose(self.ordered(0, 1, 2, 3)) for x in (q * self.spread, k, v))
        given = {"Q": q, "K": k, "V": v, "Slopes": 2 ** (-8 * np.arange(1, n["h"] + 1) / n["h"])}
        if self.layout == "packed":
            given["QKV"] = np.concatenate([q, k, v], 2).reshape(specs["QKV"][0])
        if self.mask:
            keep = self._kept(rng, specs["Mask"][0])
            hidden = NEVER if self.mask == "-inf" else LOWEST[self.narrow]
            given["Mask"] = keep if self.mask == "bool" else np.where(keep, 0, hidden)
        arrays = {
            name: _stored(given[name] if name in given else rng.standard_normal(shape), dtype)
            for name, (shape, dtype) in specs.items()
        }
        if self.backward:
            out, lse = _Exact(self, arrays).forward()
            arrays["Out"] = _stored(out.transpose(self.ordered(0, 1, 2, 3)), self.narrow)
            arrays["Lse"] = _stored(lse, "float32")
        return list(arrays.values())

    def _kept(self, rng, shape):
        keep = rng.random(shape) < 0.8
        keep[0, ..., : self.keys * 2 // 3] = False  # padding on the left: whole first tiles
        if not self.backward if self.mask == "lowest" else self.guard:
            if shape[2] > 1:
                keep[:, :, ::7] = False
            return keep
        rows = np.flatnonzero(self.seen().any(1))  # Each keeps the last key that it sees.
        keep[:, :, rows % shape[2], self.keys - 1 - self.seen()[rows, ::-1].argmax(1)] = True
        return keep

    def exact(self, arguments):
        exact = _Exact(self, dict(zip(self.inputs(self.extents()), arguments, strict=True)))
        if self.backward:
            return [x.transpose(self.ordered(0, 1, 2, 3)) for x in exact.backward()]
        out, lse = exact.forward()
        if self.merged:
            out = out.swapaxes(1, 2).reshape(self.batch, self.queries, -1)
        else:
            out = out.transpose(self.ordered(0, 1, 2, 3))
        return [out, lse] if self.lse else [out]


def _stored(values, dtype):
    return np.ascontiguousarray(values, te.placeholder((), dtype).dtype.to_numpy())


def draw(seed):
    """Sizes are small enough for the simulator, yet reach several tiles of keys."""
    rng = random.Random(f"attention {seed}")

    def pick(usual, *others, chance=0.3):
        return rng.choice(others) if rng.random() < chance else usual

    backward = pick(False, True, chance=0.2)
    spelling = rng.choice(["te", "te", "ops.attention", "ops.attention", "ops.softmax", "script"])
    if backward and spelling == "ops.softmax":
        spelling = "ops.attention"
    if spelling == "script":
        spelling = rng.choice(SCRIPTS[:2] if backward else SCRIPTS)
    size = rng.choice([32, 64, 64, 64, 80, 96, 128, 128, 256])
    keys = rng.choice([k for k in (7, 77, 128, 129, 192, 200, 256, 257, 384) if k != size])
    queries = pick(keys, 1, 1, 3, 50, 64, 128, 150, chance=0.5)
    keys = pick(keys, 700, 1024, chance=0.5) if queries == 1 else keys
    layout = pick("bhsd", "bshd", "packed" if queries == keys and not backward else "bshd")
    changes = tuple(name for name in ("cap", "bias", "alibi") if rng.random() < 0.15)
    patterns = ("causal", "causal", "causal", "window", "causal window", "prefix", "blocks")
    variant = Variant(
        spelling,
        backward,
        dtype=pick(rng.choice(["float16", "bfloat16"]), E4M3, "float32", chance=0.25),
        batch=pick(1, 2),
        heads=pick(1, 2),
        group=pick(1, 2, 3, 4, chance=0.7 if queries == 1 else 0.25),
        queries=queries,
        keys=keys,
        size=size,
        value_size=size if layout == "packed" else pick(size, 32, 64, chance=0.15),
        symbolic=pick(False, True, chance=0.2),
        layout=layout,
        merged=not backward and pick(False, True, chance=0.2),
        divided=pick("after", "before", chance=0.5),
        changes=changes,
        pattern=pick("", *patterns, chance=0.1 if queries == 1 else 0.65),
        mask=pick("", "bool", "-inf", "lowest"),
        mask_axes=rng.choice(["bj", "ij", "bij", "bhij"]),
        guard=pick("", "result", "max", chance=0.4),
        lse=not backward and pick(False, True, chance=0.25),
        spread=pick(1, 3) if backward else pick(1, 6, 40),
        rising=pick(False, True, chance=0.25),
    )
    if variant.pattern not in ("", "causal"):
        variant = replace(variant, span=rng.choice([5, 32, 64, 100]))
    if not variant.guard and not variant.seen().any(1).all():
        variant = replace(variant, guard="result")
    if spelling == "ops.attention":
        kept = tuple(name for name in changes if name != "cap")
        variant = replace(variant, changes=kept, divided="after", guard="result")
    if spelling == "ops.softmax":
        variant = replace(variant, divided="before", guard=variant.guard and "result")
    while variant.batch * variant.heads * variant.group * queries * keys * size > 2e7:
        smaller = [name for name in ("batch", "heads", "group") if getattr(variant, name) > 1]
        if not smaller:
            break
        variant = replace(variant, **{smaller[0]: getattr(variant, smaller[0]) - 1})
    return variant if variant.mask else replace(variant, mask_axes="bj")


class _Exact:
    """The values in float64, with every tensor as [batch, heads, length, size]."""

    def __init__(self, variant, arrays):
        self.variant = v = variant
        self.x = x = {name: array.astype("float64") for name, array in arrays.items()}
        if v.layout == "packed":
            heads = x["QKV"].reshape(v.batch, v.keys, -1, v.size)
            x["Q"], x["K"], x["V"] = np.split(heads, [-2 * v.heads, -v.heads], 2)
        for name in {"Q", "K", "V", "Out", "dOut"} & set(x):
            x[name] = x[name].transpose(v.ordered(0, 1, 2, 3))
        self.k, self.v = (x[name].repeat(v.group, 1) for name in "KV")
        scores, self.slope = x["Q"] @ self.k.swapaxes(2, 3) / v.size**0.5, 1
        if "cap" in v.changes:
            scores = CAP * np.tanh(scores / CAP)
            self.slope = 1 - (scores / CAP) ** 2
        if "bias" in v.changes:
            scores = scores + x["Bias"]
        if "alibi" in v.changes:
            i, j = np.indices(scores.shape[2:])
            scores = scores + x["Slopes"][:, None, None] * (j - i)
        if v.mask:
            scores = np.where(x["Mask"], scores, NEVER) if v.mask == "bool" else scores + x["Mask"]
        self.scores = np.where(v.seen(), scores, NEVER)

    def powers(self, offset):
        return np.exp(self.scores - np.where(offset == NEVER, 0, offset)[..., None])

    def forward(self):
        peak = self.scores.max(3)
        powers = self.powers(peak)
        total = np.maximum(powers.sum(3), 1)  # It is less only where there is no key.
        return powers @ self.v / total[..., None], peak + np.log(total)

    def backward(self):
        v, x, p = self.variant, self.x, self.powers(self.x["Lse"])
        delta = (x["dOut"] * x["Out"]).sum(3, keepdims=True)
        ds = p * (x["dOut"] @ self.v.swapaxes(2, 3) - delta) * self.slope / v.size**0.5
        shared = ds.swapaxes(2, 3) @ x["Q"], p.swapaxes(2, 3) @ x["dOut"]
        return ds @ self.k, *(g.reshape(v.batch, -1, v.group, *g.shape[2:]).sum(2) for g in shared)


def _wide(value):
    return value.astype("float32")


def _operand(v, x, name, b, h, s, d):
    if v.layout != "packed":
        return _wide(x[name][v.ordered(b, h, s, d)])
    first = {"Q": 0, "K": v.heads * v.group, "V": v.heads * (v.group + 1)}[name]
    return _wide(x["QKV"][b, s, (first + h) * v.size + d])


def _score(v, x, product, b, h, i, j):
    value = product * v.size**-0.5
    if "cap" in v.changes:
        value = CAP * te.tanh(value / CAP)
    if "bias" in v.changes:
        value += _wide(x["Bias"][h, i, j])
    if "alibi" in v.changes:
        value += x["Slopes"][h] * _wide(j - i)
    if v.mask:
        at = zip("bhij", (b, h, i, j), strict=True)
        mask = x["Mask"][[index if axis in v.mask_axes else 0 for axis, index in at]]
        value = te.if_then_else(mask, value, NEVER) if v.mask == "bool" else value + _wide(mask)
    return te.if_then_else(v.sees(i, j), value, NEVER) if v.pattern else value


def _across_size(v, stages, x, name, axis, by_query, by_key):
    def term(b, h, i, j, d):
        return _operand(v, x, by_query, b, h, i, d) * _operand(v, x, by_key, b, h // v.group, j, d)

    return stages.fold(name, "bhij", axis, term)


def _across_keys(v, stages, x, name, axis, weights, by_key):
    def term(b, h, i, d, j):
        return _wide(weights[b, h, i, j]) * _operand(v, x, by_key, b, h // v.group, j, d)

    return stages.fold(name, f"bhi{axis}", "j", term)


def _result(v, stages, name, axes, value):
    """A result in the variant's layout, from `value(b, h, s, d)`."""
    return stages.each(name, v.ordered(*axes), lambda *at: value(*v.ordered(*at)).astype(v.narrow))


def _forward(v, stages, x):
    products = _across_size(v, stages, x, "S", "d", "Q", "K")
    scores = stages.each("X", "bhij", lambda *at: _score(v, x, products[at], *at), products)
    offset = peak = stages.fold("M", "bhi", "j", lambda *at: scores[at], te.max)
    if v.guard == "max":
        offset = stages.each("G", "bhi", lambda *r: te.if_then_else(peak[r] == NEVER, 0, peak[r]))
    powers = stages.each("E", "bhij", lambda *at: te.exp(scores[at] - offset[at[:3]]), scores)
    total = stages.fold("L", "bhi", "j", lambda *at: powers[at])

    def unless_empty(row, value, otherwise):
        is_empty = total[row] == 0 if v.guard == "max" else peak[row] == NEVER
        return te.if_then_else(is_empty, otherwise, value) if v.guard else value

    def divided(when, value, row):
        return unless_empty(row, value / total[row], 0) if v.divided == when else value

    weights = stages.each(
        "P", "bhij", lambda *at: divided("before", powers[at], at[:3]).astype(v.narrow)
    )
    sums = _across_keys(v, stages, x, "A", "e", weights, "V")

    def value(*at):
        return divided("after", sums[at], at[:3])

    if v.merged:
        size = v.value_size
        stages.extents["c"] = v.heads * v.group * size
        out = stages.each(
            "O", "bic", lambda b, i, c: value(b, c // size, i, c % size).astype(v.narrow)
        )
    else:
        out = _result(v, stages, "O", "bhie", value)
    if not v.lse:
        return [out]
    logs = stages.each("Lse", "bhi", lambda *r: unless_empty(r, peak[r] + te.log(total[r]), NEVER))
    return [out, logs]


def _backward(v, stages, x):
    scale, lse = v.size**-0.5, x["Lse"]
    delta = stages.fold(
        "D", "bhi", "e", lambda *at: _operand(v, x, "dOut", *at) * _operand(v, x, "Out", *at)
    )
    products = _across_size(v, stages, x, "S", "d", "Q", "K")

    def weight(*at):
        offset = te.if_then_else(lse[at[:3]] == NEVER, 0, lse[at[:3]]) if v.guard else lse[at[:3]]
        return te.exp(_score(v, x, products[at], *at) - offset)

    p = stages.each("P", "bhij", weight)
    dp = _across_size(v, stages, x, "dP", "e", "dOut", "V")

    def by_score(*at):
        value, capped = p[at] * (dp[at] - delta[at[:3]]), te.tanh(products[at] * scale / CAP)
        return (value * (1 - capped * capped) if "cap" in v.changes else value).astype(v.narrow)

    def across_queries(name, axis, weights, by_query):
        def term(b, g, j, d, *summed):
            h, i = g * v.group + sum(summed[:-1]), summed[-1]
            return _wide(weights[b, h, i, j].astype(v.narrow)) * _operand(
                v, x, by_query, b, h, i, d
            )

        return stages.fold(name, f"bgj{axis}", "ri" if v.group > 1 else "i", term)

    ds = stages.each("dS", "bhij", by_score)
    dq = _across_keys(v, stages, x, "dQ_sum", "d", ds, "K")
    dk, dv = across_queries("dK_sum", "d", ds, "Q"), across_queries("dV_sum", "e", p, "dOut")
    return [
        _result(v, stages, "dQ", "bhid", lambda *at: dq[at] * scale),
        _result(v, stages, "dK", "bgjd", lambda *at: dk[at] * scale),
        _result(v, stages, "dV", "bgje", lambda *at: dv[at]),
    ]


def _in_ops(v, n, x):
    def turned(tensor):
        return tensor if v.layout == "bhsd" else ops.transpose(tensor, (0, 2, 1, 3))

    if v.layout == "packed":
        heads, first = x["QKV"].reshape(n["b"], n["i"], -1, v.size), n["h"] + n["g"]
        x = x | {"Q": heads[:, :, : n["h"]], "K": heads[:, :, n["h"] : first]}
        x["V"] = heads[:, :, first:]
    operands, pairs = [turned(x[name]) for name in "QKV"], (n["i"], n["j"])
    added = [x["Bias"]] if "bias" in v.changes else []
    if "alibi" in v.changes:
        alibi = te.compute((n["h"], *pairs), lambda h, i, j: x["Slopes"][h] * _wide(j - i), "alibi")
        added.append(alibi)
    added += [x["Mask"]] if v.mask in ("-inf", "lowest") else []
    kept = [x["Mask"]] if v.mask == "bool" else []
    options = {}
    if v.spelling == "ops.attention" and v.pattern not in ("prefix", "blocks"):
        options = {"causal": "causal" in v.pattern, "window": v.span or None}
    elif v.pattern:
        kept.append(te.compute(pairs, v.sees, "seen"))
    keep = functools.reduce(ops.multiply, kept) if kept else None

    if v.spelling == "ops.softmax":
        out, lse = _by_softmax(v, n, *operands, added, keep)
    else:
        mask = functools.reduce(lambda a, b: ops.cast(a, "float32") + b, added) if added else keep
        options["mask"] = ops.where(keep, mask, NEVER) if added and kept else mask
        if v.backward:
            saved = turned(x["Out"]), x["Lse"], turned(x["dOut"])
            return list(map(turned, ops.attention_backward(*operands, *saved, **options)))
        out, lse = ops.attention(*operands, return_lse=True, **options)
    out = ops.transpose(out, (0, 2, 1, 3)).reshape(n["b"], n["i"], -1) if v.merged else turned(out)
    return [out, lse] if v.lse else [out]


def _by_softmax(v, n, q, *rest):
    *shared, added, keep = rest

    def repeated(x):
        shape = (n["b"], n["h"], *x.shape[2:])
        return te.compute(shape, lambda b, h, j, d: x[b, h // v.group, j, d], "repeat")

    keys, values = map(repeated, shared) if v.group > 1 else shared
    scores = ops.matmul(q, ops.transpose(keys, (0, 1, 3, 2)), out_dtype="float32") / v.size**0.5
    if "cap" in v.changes:
        scores = CAP * ops.tanh(scores / CAP)
    scores = functools.reduce(ops.add, added, scores)
    scores = scores if keep is None else ops.where(keep, scores, NEVER)
    out = ops.softmax(scores).astype(v.narrow) @ values
    if v.guard:
        out = ops.where(ops.max(scores, -1, keepdims=True) == NEVER, 0, out)
    return out, ops.logsumexp(scores, -1)


def results_of(call, variant, arguments, exact):
    """What `call` writes. A missed element stays NaN."""
    outputs = zip(exact, variant.func.buffers[len(arguments) :], strict=True)
    results = [np.full(like.shape, np.nan, buffer.dtype.to_numpy()) for like, buffer in outputs]
    call(*arguments, *results)
    return results


def error_of(result, exact):
    """The root mean square error over that of `exact`. Infinities must match, or it is NaN."""
    result, finite = result.astype("float64"), np.isfinite(exact)
    if not np.array_equal(result[~finite], exact[~finite]):
        return np.nan
    if not finite.any():
        return 0.0
    result, exact = result[finite], exact[finite]
    weight = 1 / np.maximum(abs(exact), 100)  # One huge log-sum-exp must not hide the rest.
    gap, size = (np.mean((x * weight) ** 2) ** 0.5 for x in (result - exact, exact))
    return gap / (size + 1e-4)


def floor_of(variant, result):
    """About one more rounding of the result. In float32, of a score, which exp magnifies."""
    score = 2**-13 if "float8" in variant.dtype else 2**-20  # wgmma sums fp8 with fewer bits.
    return {"float16": 2**-12, "bfloat16": 2**-9}.get(result.dtype.name, score * variant.spread)


def check_values(variant, call, seed=0):
    """`call`'s error against float64 is at most twice the unfused program's, plus a floor."""
    arguments = variant.arguments(seed)
    exact = variant.exact(arguments)
    plain = results_of(lt.build(variant.func, "c"), variant, arguments, exact)
    results = results_of(call, variant, arguments, exact)
    names = [buffer.name for buffer in variant.func.buffers[len(arguments) :]]
    for name, got, unfused, wanted in zip(names, results, plain, exact, strict=True):
        error, usual = error_of(got, wanted), error_of(unfused, wanted)
        assert usual < 0.02, f"the unfused {name} is not the reference's: error {usual:.1e}"
        assert error <= 2 * usual + floor_of(variant, got), (
            f"{name} has an error of {error:.1e}, and unfused {usual:.1e}"
        )
