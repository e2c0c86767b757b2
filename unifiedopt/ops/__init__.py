"""The operations that a portable model needs, with the same values, dtypes and gradients on every backend.

Each follows the backend of its arguments. Python's operators and slices work on tensors too.
"""

from unifiedopt.adapters.keras import taking_variables
from unifiedopt.ops.elementwise import (
    abs,
    cast,
    cos,
    equal,
    exp,
    gelu,
    log,
    maximum,
    minimum,
    power,
    relu,
    sigmoid,
    sin,
    softplus,
    sqrt,
    square,
    stop_gradient,
    tanh,
    where,
)
from unifiedopt.ops.losses import binary_cross_entropy, cross_entropy
from unifiedopt.ops.products import attention, matmul
from unifiedopt.ops.reductions import argmax, layer_norm, log_softmax, max, mean, min, softmax, sum
from unifiedopt.ops.shapes import concatenate, embedding, pad, reshape, stack, transpose
from unifiedopt.ops.windows import avg_pool, conv, max_pool

__all__ = [
    "abs", "argmax", "attention", "avg_pool", "binary_cross_entropy", "cast", "concatenate", "conv", "cos",
    "cross_entropy", "embedding", "equal", "exp", "gelu", "layer_norm", "log", "log_softmax", "matmul", "max",
    "max_pool", "maximum", "mean", "min", "minimum", "pad", "power", "relu", "reshape", "sigmoid", "sin", "softmax",
    "softplus", "sqrt", "square", "stack", "stop_gradient", "sum", "tanh", "transpose", "where",
]  # fmt: skip

globals().update({name: taking_variables(globals()[name]) for name in __all__})
