"""MultiWorkerMirroredStrategy: each worker's gradients become the sum over all, so all make the same update."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.values import PerReplica

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step.rows import RowConverter, as_sparse
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import check_gradient, check_weight
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import Tree

NONE, ROWS, DENSE_ROWS, DENSE = range(4)
"""The kinds of gradient. A sum has the last kind that any of its parts has."""


def sum_over_workers(strategy: Any, stepper: Stepper, tree: Tree, gradients: list[Any]) -> list[Any]:
    backend, traced = tree.backend(), not tf.executing_eagerly()
    sparse = [as_sparse(backend, gradient) for gradient in gradients]
    own = [
        NONE if g is None else DENSE if not s else ROWS if isinstance(s, SparseRows) else DENSE_ROWS
        for g, s in zip(gradients, sparse)
    ]
    kinds = _agreed(strategy, stepper, own)
    totals, dense = list(gradients), {}
    for position in (position for position, kind in enumerate(kinds) if kind != NONE):
        name, weight, gradient = tree.names[position], tree.leaves[position], gradients[position]
        spec = check_weight(backend, name, weight)
        converter = RowConverter(backend, name, spec, "dense", traced)
        # Half-precision sums can overflow where the parts do not.
        dtype = tf.float64 if spec.dtype == "float64" else tf.float32
        if kinds[position] == ROWS:
            empty = tf.zeros(0, tf.int64), tf.zeros((0, *spec.shape[1:]))
            indices, values = empty if gradient is None else converter.checked(sparse[position], weight)  # type: ignore[arg-type]
            parts = tf.cast(indices, tf.int64), tf.cast(values, dtype)
            totals[position] = SparseRows(*(strategy.gather(_from_first(strategy, x, x[:0]), 0) for x in parts))
        elif gradient is None:
            dense[position] = tf.zeros(spec.shape, dtype)
        else:
            gradient = converter(gradient, weight) if sparse[position] else gradient
            check_gradient(backend, name, gradient, spec)
            dense[position] = tf.cast(gradient, dtype)
    for position, total in zip(dense, _sums(strategy, list(dense.values()))):
        totals[position] = DenseRows(total) if kinds[position] == DENSE_ROWS else total
    return totals


def _agreed(strategy: Any, stepper: Stepper, kinds: list[int]) -> list[int]:
    """Each weight's kind of sum. Workers must run the same collectives, so this is settled before any is traced."""
    with tf.init_scope():
        counts = tf.constant([[*stepper.state.host_progress()[:2], *kinds]], tf.int64)
        rows = strategy.gather(_from_first(strategy, counts, counts[:0]), 0).numpy()
    if (rows[:, :2] != rows[0, :2]).any():
        raise UnsupportedError(
            f"the workers' optimizers differ: their step_count is {rows[:, 0].tolist()}, and they have accumulated "
            f"{rows[:, 1].tolist()} gradients; load the same checkpoint on every worker"
        )
    return list(np.max(rows[:, 2:], axis=0))


def _sums(strategy: Any, parts: Sequence[Tensor]) -> list[Tensor]:
    local = [_from_first(strategy, part, tf.zeros_like(part)) for part in parts]
    device = strategy.extended.worker_devices[0]
    totals = strategy.extended.batch_reduce_to("SUM", [(one, device) for one in local]) if local else []
    return [strategy.experimental_local_results(total)[0] for total in totals]


def _from_first(strategy: Any, value: Tensor, nothing: Tensor) -> Any:
    """A worker's replicas have been summed already, so all but its first add nothing."""
    placed: list[Tensor] = []
    for device in strategy.extended.worker_devices:
        with tf.device(device):
            placed.append(tf.identity(nothing if placed else value))
    return PerReplica(placed)
