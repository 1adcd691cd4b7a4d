"""Checking a built convolution against NumPy."""

import numpy as np


def convolved(x, w, layer):
    (P, Q), (down, across), (tall, wide) = layer.output, layer.stride, layer.dilation
    padded = np.pad(x, [(0, 0), *((pad, pad) for pad in layer.padding), (0, 0)]).astype("float32")
    filters = w.astype("float32").reshape(layer.groups, -1, *w.shape[1:])
    result = 0
    for r, s in np.ndindex(layer.window):
        pixels = padded[:, r * tall :: down, s * wide :: across][:, :P, :Q]
        grouped = pixels.reshape(len(x), P, Q, layer.groups, -1)
        result = result + np.einsum("npqgc,gkc->npqgk", grouped, filters[:, :, r, s])
    return result.reshape(len(x), P, Q, -1)


def check_convolution(mod, layer):
    """Small integers sum exactly in any order."""
    rng = np.random.default_rng(0)
    shapes = [
        (layer.batch, *layer.image, layer.channels),
        (layer.filters, *layer.window, layer.group_channels),
        (layer.filters,),
    ]
    x, w, bias = (rng.integers(-3, 4, shape).astype("float16") for shape in shapes)
    expected = convolved(x, w, layer)
    y = np.full(expected.shape, np.nan, "float16")
    if layer.fused:
        mod(x, w, bias, y)
        expected = np.maximum(expected + bias, 0)
    else:
        mod(x, w, y)
    np.testing.assert_array_equal(y, expected.astype("float16"))
