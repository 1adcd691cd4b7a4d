"""Operators on tensors. Each is a `te` definition, and `function` makes a `PrimFunc` of them."""

from looptir.ops.block_scaled import block_scaled_dense, quantize_blocks
from looptir.ops.contraction import dense, einsum, matmul
from looptir.ops.convolution import conv2d
from looptir.ops.dot_product_attention import attention, attention_backward
from looptir.ops.elementwise import (
    add,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    gelu,
    leaky_relu,
    log,
    maximum,
    minimum,
    multiply,
    power,
    relu,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    subtract,
    tanh,
    where,
)  # fmt: skip
from looptir.ops.grouped import grouped_matmul
from looptir.ops.indexing import gather, index_add, paged_append, scatter, take
from looptir.ops.movement import concatenate, pad, reshape, transpose
from looptir.ops.reductions import (
    argmax,
    argmin,
    cross_entropy,
    layer_norm,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    rms_norm,
    softmax,
    sum,
    var,
)
from looptir.ops.scans import cumsum
from looptir.ops.sorting import sort, topk
from looptir.ops.tensor import Tensor, cast, function, placeholder
from looptir.ops.varying_attention import paged_attention, ragged_attention

__all__ = [
    "Tensor", "add", "argmax", "argmin", "attention", "attention_backward", "block_scaled_dense",
    "cast", "clip", "concatenate", "conv2d", "cos", "cross_entropy", "cumsum", "dense", "divide",
    "einsum", "equal", "erf", "exp", "function", "gather", "gelu", "grouped_matmul", "index_add",
    "layer_norm", "leaky_relu", "log", "log_softmax", "logsumexp", "matmul", "max", "maximum",
    "mean", "min", "minimum", "multiply", "pad", "paged_append", "paged_attention", "placeholder",
    "power", "quantize_blocks", "ragged_attention", "relu", "reshape", "rms_norm", "rsqrt",
    "scatter", "sigmoid", "silu", "sin", "softmax", "sort", "sqrt", "subtract", "sum", "take",
    "tanh", "topk", "transpose", "var", "where",
]  # fmt: skip
