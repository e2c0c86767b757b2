"""tf.distribute's mirrored strategies. The replicas' gradients are added up, and one update is made for all mirrors.

The state lives once on each worker, beside its first mirror. Every new value reaches the worker's other mirrors through
the strategy, so they cannot differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.distribute_utils import value_container

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import interrupts
from unifiedopt.step.rows import RowConverter, as_sparse
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import check_gradient, check_weight
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import Tree

from .workers import sum_over_workers

MIRRORED = "mirrors of "
"""How the device of a mirrored variable starts."""
SUPPORTED = ("MirroredStrategy", "MultiWorkerMirroredStrategy", "OneDeviceStrategy")


def mirrors(variable: Tensor) -> Sequence[Tensor]:
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def device(variable: Tensor) -> str:
    """That of a mirrored variable does not depend on the replica that asks."""
    first = mirrors(variable)[0]
    return str(first.device if first is variable else MIRRORED + first.device)


def check_variable(variable: Tensor) -> None:
    if value_container(variable) is not variable:
        raise UnsupportedError(
            f"{variable.name!r} is one mirror of a variable, and would part from the others; pass the variable itself"
        )
    if (strategy := getattr(variable, "_distribute_strategy", None)) is not None:
        _check_strategy(strategy)


def _check_strategy(strategy: Any) -> None:
    kind = type(strategy)
    if not isinstance(strategy, tuple(getattr(tf.distribute, name) for name in SUPPORTED)):
        raise UnsupportedError(f"{kind.__name__} is not supported; of tf.distribute, only {', '.join(SUPPORTED)} are")


@dataclass
class _Call:
    """One replica's arguments, in a form that `merge_call` does not look into."""

    owner: object
    tree: Tree
    gradients: list[Any]


def step_once(step: Callable[[Tree, list[Any]], Any], owner: Stepper, tree: Tree, gradients: list[Any]) -> None:
    """Under a strategy: call `step` for all replicas together, with the sum of their gradients."""
    _check_strategy(tf.distribute.get_strategy())
    if tf.distribute.in_cross_replica_context():
        step(tree, gradients)
        return

    def merged(strategy: Any, call: Any) -> None:
        calls = strategy.experimental_local_results(call)
        if len({(id(one.owner), *map(id, one.tree.leaves)) for one in calls}) > 1:
            raise UnsupportedError("every replica must apply its gradients with the same optimizer to the same weights")
        backend, first = tree.backend(), calls[0].tree
        columns = zip(first.names, first.leaves, zip(*(one.gradients for one in calls)))
        totals = [_total(backend, name, weight, parts) for name, weight, parts in columns]
        if strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
            totals = sum_over_workers(strategy, owner, first, totals)
        with interrupts.held():  # the replicas' calls, which would release the signals, are in other threads
            step(first, totals)

    tf.distribute.get_replica_context().merge_call(merged, args=(_Call(owner, tree, gradients),))


def _total(backend: Backend, name: str, weight: Tensor, parts: Sequence[Any]) -> Any:
    """A replica whose gradient is None adds nothing."""
    parts = [part for part in parts if part is not None]
    if len(parts) < 2:
        return parts[0] if parts else None
    spec = check_weight(backend, name, weight)
    rows = [as_sparse(backend, part) for part in parts]
    converter = RowConverter(backend, name, spec, "dense", traced=not tf.executing_eagerly())
    with tf.device(str(spec.device).removeprefix(MIRRORED)):
        if all(isinstance(one, SparseRows) for one in rows):
            indices, values = zip(*(converter.checked(one, weight) for one in rows))  # type: ignore[arg-type]
            return SparseRows(tf.concat([tf.cast(i, tf.int64) for i in indices], 0), tf.concat(values, 0))
        dense = [converter(part, weight) if one else part for part, one in zip(parts, rows)]
        for part in dense:
            check_gradient(backend, name, part, spec)
        # Half-precision sums can overflow where the parts do not.
        dtype = tf.float64 if spec.dtype == "float64" else tf.float32
        total = tf.add_n([tf.cast(part, dtype) for part in dense])
    return DenseRows(total) if all(rows) else total
