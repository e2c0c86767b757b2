"""The traced update as one XLA function, for accelerators, traces and what the Numba kernels do not take."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.ops import OpsRunner, Slots
from unifiedopt.engines.program import trace
from unifiedopt.step.batch import Task
from unifiedopt.step.rows import Masked


def concrete(function: Callable[..., Any], examples: list[Tensor], jit_compile: bool) -> Callable[[list[Tensor]], Any]:
    """`function(*tensors)`, traced for tensors like `examples`. A call skips argument matching."""
    specs = [tf.TensorSpec(example.shape, example.dtype) for example in examples]
    traced = tf.function(function, jit_compile=jit_compile, autograph=False).get_concrete_function(*specs)
    captured = traced.captured_inputs
    return lambda tensors: traced._call_flat(tensors, captured)


def _on_device(function: Callable[[list[Tensor]], Any], device: str | None) -> Callable[[list[Tensor]], Any]:
    """XLA reaches only the variables of the device that it runs on."""
    if tf.identity(0.0).device == device:
        return function

    def placed(tensors: list[Tensor]) -> Any:
        with tf.device(device):
            return function(tensors)

    return placed


class XlaRunner(OpsRunner):
    kernel = "xla"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._measure: Callable[[list[Tensor]], Any] | None = None
        self._update: Callable[[list[Tensor]], Any] | None = None
        self._masked = [batch.task.form != "dense" for batch in self.batches for _ in batch.positions]

    def numbers(self, tasks: list[Task]) -> list[Any]:
        """One tensor for all batches, since each costs as much as several weights do."""
        return [tf.constant(np.fromiter(itertools.chain(*super().numbers(tasks)), np.float64))]

    def squared_norm(self, gradients: list[Any], numbers: list[Any]) -> Tensor:
        tensors = self._flat(gradients) + numbers
        if self._measure is None:
            measure = super().squared_norm
            self._measure = concrete(
                lambda *flat: measure(*self._nested(flat, self.measuring)), tensors, jit_compile=True
            )
        return self._measure(tensors)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        norm = tf.constant(norm, tf.float64) if type(norm) is float else norm
        tensors = self._flat(gradients) + numbers + ([] if norm is None else [norm])
        if self._update is None:
            apply = super().apply

            def traced(*flat: Tensor) -> None:
                own_gradients, scalars = self._nested(flat, self.updating)
                apply(weights, own_gradients, slots, scalars, None if norm is None else flat[-1])

            self._update = _on_device(concrete(traced, tensors, jit_compile=True), self.batches[0].device)
        self._update(tensors)
        return weights

    def _flat(self, gradients: list[Any]) -> list[Tensor]:
        if not self.reads_gradients:
            return []
        if any(self._masked):
            gradients = tf.nest.flatten(gradients)
        if len(set(map(type, gradients))) == 1 and isinstance(gradients[0], tf.Tensor):
            return gradients
        return list(map(tf.convert_to_tensor, gradients))

    def _nested(self, flat: tuple[Tensor, ...], tasks: list[Task]) -> tuple[list[Any], list[Any]]:
        tensors = iter(flat if self.reads_gradients else (*[None] * len(self._masked), *flat))
        gradients = [Masked(next(tensors), next(tensors)) if masked else next(tensors) for masked in self._masked]
        scalars = iter(tf.unstack(next(tensors)))
        return gradients, [[next(scalars) for _ in trace(task).scalar_nodes] for task in tasks]


class NestedXlaRunner(OpsRunner):
    """Inside the user's `tf.function`, which would otherwise make a pass over memory for every operation."""

    kernel = "xla"

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        return _nested(functools.partial(super().measure, weights, gradients))

    def update(self, weights: list[Tensor], gradients: list[Any], norm: Tensor) -> None:
        with tf.device(self.batches[0].device):  # XLA reaches only the variables of the device that it runs on
            _nested(functools.partial(super().update, weights, gradients, norm))


def _nested(function: Callable[[], Any]) -> Any:
    return tf.function(lambda: function(), jit_compile=True, autograph=False)()  # it would trace a partial's arguments
