"""Chains whose length only a call tells."""

import looptir as lt
from looptir import ops, te


def test_gradients_stay_on_wgmma():
    shape = (1, 2, te.var("length"), 64)
    q, k, v, out, grad = (ops.placeholder(shape, "bfloat16", name) for name in "qkvog")
    inputs = [q, k, v, out, ops.placeholder(shape[:3], "float32", "lse"), grad]
    func = ops.function(inputs, ops.attention_backward(*inputs))
    explanation = lt.auto_schedule(func, "cuda -arch=sm_90a").explain()
    assert "refused:" not in explanation
    assert explanation.count("chosen:  wgmma") == 2
