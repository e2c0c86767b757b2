"""A small network, which tries a backend's differentiation and the common functions of `uo.ops`."""

from collections.abc import Mapping

import numpy as np

from unifiedopt import ops
from unifiedopt.adapters.math import Tensor

SHAPES = {"table": (6, 4), "kernel": (4, 3), "bias": (3,), "unused": (3,)}
IDS = np.array([4, 0, 2, 4, 1])
LABELS = np.array([0, 2, 1, 1, 0])


def loss(weights: Mapping[str, Tensor], ids: Tensor, labels: Tensor) -> Tensor:
    features = ops.tanh(ops.embedding(weights["table"], ids, sparse=True))
    logits = ops.matmul(features, weights["kernel"]) + weights["bias"]
    return ops.cross_entropy(logits, labels) + 0.1 * ops.mean(ops.relu(logits) * logits)
