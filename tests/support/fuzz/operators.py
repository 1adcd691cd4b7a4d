"""Random programs of the kinds that the auto-scheduler has rules for, as `te` definitions."""

import math

import numpy as np

from looptir import te
from looptir.ir.scalar import evaluate
from tests.support.fuzz.programs import Program

# (inputs, sum). Values stay small whole numbers, so every order of summation is exact.
TYPES = (
    *[("float16", "float32")] * 4,
    ("bfloat16", "float32"),
    ("int8", "int32"),
    ("float8_e4m3fn", "float32"),
    ("float32", "float32"),
)
MOST_TERMS = 12_000  # in all, since the interpreter is slow


class _Graph:
    def __init__(self, rng):
        self.rng, self.inputs, self.sizes, self.count = rng, [], {}, 0

    def extent(self, choices, symbolic=0.1):
        value = self.rng.choice(choices)
        if self.rng.random() >= symbolic:
            return value
        size = te.var(f"n{len(self.sizes)}")
        self.sizes[size.expr.name] = value
        return size

    def volume(self, extents):
        return math.prod(e if isinstance(e, int) else self.sizes[e.expr.name] for e in extents)

    def input(self, shape, dtype):
        self.inputs.append(te.placeholder(tuple(shape), dtype, name=f"P{len(self.inputs)}"))
        return self.inputs[-1]

    def define(self, shape, formula):
        self.count += 1
        return te.compute(tuple(shape), formula, name=f"X{self.count}")

    def operand(self, shape, dtype):
        """An input, or a prologue that makes one."""
        match self.rng.randrange(8):
            case 0:
                wide = self.input(shape, "float32")
                return self.define(shape, lambda *i: wide[i].astype(dtype))
            case 1:
                turned = self.input(shape[::-1], dtype)
                return self.define(shape, lambda *i: turned[i[::-1]])
        return self.input(shape, dtype)

    def epilogue(self, x):
        for _ in range(self.rng.choice([0, 1, 1, 2, 3])):
            x = self._after(x, tuple(_plain(e) for e in x.shape))
        return x

    def _after(self, x, shape):
        match self.rng.randrange(6):
            case 0 if shape:
                bias = self.input(shape[-1:], x.dtype)
                return self.define(shape, lambda *i: x[i] + bias[i[-1]])
            case 1:
                residual = self.input(shape, x.dtype)
                return self.define(shape, lambda *i: residual[i] - x[i])
            case 2:
                order = self.rng.sample(range(len(shape)), len(shape))
                places = [order.index(n) for n in range(len(shape))]
                return self.define([shape[n] for n in order], lambda *i: x[*(i[n] for n in places)])
            case 3 if shape and isinstance(shape[-1], int) and shape[-1] % 2 == 0:
                half = shape[-1] // 2
                return self.define(
                    (*shape[:-1], 2, half), lambda *i: x[*i[:-2], i[-2] * half + i[-1]]
                )
            case 4 if x.dtype == "float32":
                return self.define(shape, lambda *i: x[i].astype("float16"))
        return self.define(shape, lambda *i: te.max(x[i], te.const(0, x.dtype)))


def _plain(extent):
    value = getattr(getattr(extent, "expr", extent), "value", extent)
    return int(value) if isinstance(value, int) else extent


def einsum(graph):
    rng, (dtype, total) = graph.rng, graph.rng.choice(TYPES)
    counts = {"b": rng.choice([0, 0, 1, 2]), **{k: rng.choice([1, 1, 1, 2]) for k in "mnk"}}
    names = [f"{kind}{n}" for kind, count in counts.items() for n in range(count)]
    extents = {}
    for name in rng.sample(names, len(names)):
        room = max(MOST_TERMS // graph.volume(extents.values()) // 2, 2)
        choices = (1, 2, 3) if name[0] == "b" else (2, 5, 8, 9, 16, 16, 24, 32, 64, 70)
        extents[name] = graph.extent([size for size in choices if size <= room])

    def layout(kinds):
        own = [name for kind in kinds for name in names if name[0] == kind]
        return rng.sample(own, len(own)) if rng.random() < 0.4 else own

    left, right, result = layout("bmk"), layout(rng.choice(["bnk", "bkn", "nk"])), layout("bmn")
    a, b = (graph.operand([extents[n] for n in side], dtype) for side in (left, right))
    terms = {n: te.reduce_axis((0, extents[n]), name=n) for n in names if n[0] == "k"}

    def formula(*indices):
        at = dict(zip(result, indices, strict=True)) | terms
        x, y = a[*(at[n] for n in left)], b[*(at[n] for n in right)]
        return te.sum(x.astype(total) * y.astype(total), axis=list(terms.values()))

    return graph.epilogue(graph.define([extents[n] for n in result], formula))


def convolution(graph):
    rng, (dtype, total) = graph.rng, graph.rng.choice(TYPES)
    images, side, taps = graph.extent([1, 2]), rng.choice([3, 4, 5]), rng.choice([1, 2, 3])
    channels, filters = rng.choice([(3, 8), (8, 4), (16, 2), (4, 5)])
    stride, border, depthwise = rng.choice([1, 1, 2]), rng.choice([0, 1]), rng.random() < 0.2
    order = rng.choice([(0, 1, 2, 3), (0, 1, 2, 3), (0, 3, 1, 2)])  # NHWC or NCHW

    def laid(*nhwc):
        return tuple(nhwc[n] for n in order)

    def unlaid(indices):
        return (indices[order.index(n)] for n in range(4))

    def bordered(*indices):
        n, h, w, c = unlaid(indices)
        inside = te.all(h >= border, h < side + border, w >= border, w < side + border)
        return te.if_then_else(inside, x[laid(n, h - border, w - border, c)], te.const(0, dtype))

    x = graph.operand(laid(images, side, side, channels), dtype)
    wide = side + 2 * border
    padded = graph.define(laid(images, wide, wide, channels), bordered) if border else x
    filters, depth = (channels, 1) if depthwise else (filters, channels)
    weights = graph.input(laid(filters, taps, taps, depth), dtype)
    r, s, k = (
        te.reduce_axis((0, e), name=n) for n, e in zip("rsk", (taps, taps, depth), strict=True)
    )

    def formula(*indices):
        n, h, w, f = unlaid(indices)
        pixel = padded[laid(n, h * stride + r, w * stride + s, f if depthwise else k)]
        return te.sum(pixel.astype(total) * weights[laid(f, r, s, k)].astype(total), axis=[r, s, k])

    out = (wide - taps) // stride + 1
    return graph.epilogue(graph.define(laid(images, out, out, filters), formula))


def normalisation(graph):
    """Like a softmax or a layer norm, along any axes, in exact arithmetic."""
    rng = graph.rng
    shape = [graph.extent([1, 3, 4]) for _ in range(rng.choice([0, 1, 1, 2]))]
    shape.insert(rng.choice([0, len(shape), len(shape)]), graph.extent([7, 32, 40, 136, 300]))
    x = graph.input(shape, rng.choice(["float16", "float32"]))
    x = graph.define(shape, lambda *i, x=x: x[i].astype("float32"))
    along = sorted(rng.sample(range(len(shape)), rng.choice([1, 1, len(shape)])))
    kept = [n for n in range(len(shape)) if n not in along]

    def reduced(source, reducer):
        terms = {n: te.reduce_axis((0, shape[n]), name=f"k{n}") for n in along}

        def formula(*indices):
            at = dict(zip(kept, indices, strict=True)) | terms
            return reducer(source[*(at[n] for n in range(len(shape)))], axis=list(terms.values()))

        return graph.define([shape[n] for n in kept], formula)

    def less(source, row):
        return graph.define(shape, lambda *i: source[i] - row[tuple(i[n] for n in kept)])

    if rng.random() < 0.3:
        return graph.epilogue(reduced(x, rng.choice([te.sum, te.max])))
    centred = less(x, reduced(x, te.max))
    if rng.random() < 0.6:
        centred = less(centred, reduced(rng.choice([x, centred]), te.sum))
    return graph.epilogue(centred)


def movement(graph):
    rng = graph.rng
    shape = [graph.extent([1, 2, 17, 32, 40], 0.15) for _ in range(2)]
    shape[:0] = [graph.extent([1, 3])] * rng.choice([0, 1])
    x = graph.input(shape, rng.choice(["float16", "float32", "int8"]))
    turned = graph.define((*shape[:-2], shape[-1], shape[-2]), lambda *i: x[*i[:-2], i[-1], i[-2]])
    return graph.epilogue(turned)


def two_layers(graph):
    rows = graph.extent([3, 16, 20])
    x = graph.input((rows, 16), "float16")
    for width in (graph.rng.choice([8, 16]), graph.rng.choice([5, 16])):
        x = _layer(graph, x, rows, width)
    return x


def _layer(graph, x, rows, width):
    depth = _plain(x.shape[1])

    def product():
        w, k = graph.input((width, depth), "float16"), te.reduce_axis((0, depth), name="k")
        term = lambda i, j: x[i, k].astype("float32") * w[j, k].astype("float32")  # noqa: E731
        return graph.define((rows, width), lambda i, j: te.sum(term(i, j), axis=k))

    y = product()
    gate = product() if graph.rng.random() < 0.4 else y
    return graph.define(
        (rows, width), lambda i, j: te.min(y[i, j], gate[i, j] + 1).astype("float16")
    )


KINDS = (
    *[einsum] * 5,
    convolution,
    convolution,
    normalisation,
    normalisation,
    movement,
    two_layers,
)


def draw_operator(rng):
    graph, kind = _Graph(rng), rng.choice(KINDS)
    result = kind(graph)
    func = te.create_prim_func([*graph.inputs, result])
    numbers = np.random.default_rng(rng.getrandbits(32))
    sizes = {e: graph.sizes[e.name] for b in func.buffers for e in b.shape if hasattr(e, "name")}
    arguments = [
        numbers.integers(-2, 3, [evaluate(e, sizes) for e in b.shape]).astype(b.dtype.to_numpy())
        for b in func.buffers
    ]
    return Program(func.script(), [kind.__name__], func, [arguments])
