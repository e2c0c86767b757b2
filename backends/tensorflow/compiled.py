"""The traced update as one XLA function, for accelerators, traces and what the Numba kernels do not take."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.engines.batch import Batch, Masked, Slots
from unifiedopt.engines.ops import OpsRunner
from unifiedopt.engines.runner import COMPILING, Write
from unifiedopt.program import stages
from unifiedopt.program.task import Task
from unifiedopt.program.tracing import trace

from .variables import PRIVATE


def concrete(function: Callable[..., Any], examples: list[Tensor], jit_compile: bool) -> Callable[[list[Tensor]], Any]:
    """`function(*tensors)`, traced for tensors like `examples`. A call skips argument matching."""
    specs = [tf.TensorSpec(example.shape, example.dtype) for example in examples]
    traced = tf.function(function, jit_compile=jit_compile, autograph=False).get_concrete_function(*specs)
    captured, call = traced.captured_inputs, attempt(PRIVATE, lambda: traced._call_flat)
    return lambda tensors: call(tensors, captured) if call else traced(*tensors)


def _on_device(function: Callable[[list[Tensor]], Any], device: str | None) -> Callable[[list[Tensor]], Any]:
    """XLA reaches only the variables of the device that it runs on."""
    if tf.identity(0.0).device == device:
        return function

    def placed(tensors: list[Tensor]) -> Any:
        with tf.device(device):
            return function(tensors)

    return placed


class XlaRunner(OpsRunner):
    """Inside the user's `tf.function` it is a nested one: a graph would pass over memory for every operation."""

    serves = COMPILING
    kernel = "xla"
    computes_ahead, writes_at_once = False, True

    @classmethod
    def takes(cls, backend: Backend, batch: Batch, weight: Tensor, traced: bool) -> bool:
        can_nest = not (tf.executing_eagerly() or tf.distribute.has_strategy())
        return batch.task.form != "rows" and (can_nest or not traced)  # XLA needs fixed shapes

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._measure: Callable[[list[Tensor]], Any] | None = None
        self._update: Callable[[list[Tensor]], Any] | None = None
        self.reads_gradients = self.updating[0].stage is not stages.average
        self._masked = [batch.task.form != "dense" for batch in self.batches for _ in batch.positions]

    def measure(self, weights: list[Tensor], gradients: list[Any]) -> Tensor:
        measure = functools.partial(super().measure, weights, gradients)
        return measure() if self.xp is HOST else _nested(measure)

    def prepare(self, weights: list[Tensor], gradients: list[Any], norm: Tensor, in_turn: bool) -> Write:
        prepare = functools.partial(super().prepare, weights, gradients, norm, in_turn)

        def write() -> None:
            with tf.device(self.batches[0].device):  # XLA reaches only the variables of the device that it runs on
                _nested(lambda: prepare()())

        return prepare() if self.xp is HOST else write

    def numbers(self, tasks: list[Task]) -> list[Any]:
        """Eagerly, one tensor for all batches, since each costs as much as several weights do."""
        numbers = super().numbers(tasks)
        return [tf.constant(np.fromiter(itertools.chain(*numbers), np.float64))] if self.xp is HOST else numbers

    def norm_of(self, gradients: list[Any], slots: list[Slots], numbers: list[Any]) -> Tensor:
        if self.xp is not HOST:
            return super().norm_of(gradients, slots, numbers)
        tensors = self._flat(gradients) + numbers
        if self._measure is None:
            norm_of = super().norm_of

            def traced(*flat: Tensor) -> Tensor:
                own_gradients, scalars = self._unflattened(flat, self.measuring)
                return norm_of(own_gradients, slots, scalars)

            self._measure = concrete(traced, tensors, jit_compile=True)
        return self._measure(tensors)

    def apply(
        self, weights: list[Tensor], gradients: list[Any], slots: list[Slots], numbers: list[Any], norm: Tensor
    ) -> list[Tensor]:
        if self.xp is not HOST:
            return super().apply(weights, gradients, slots, numbers, norm)
        norm = tf.constant(norm, tf.float64) if type(norm) is float else norm
        tensors = self._flat(gradients) + numbers + ([] if norm is None else [norm])
        if self._update is None:
            apply = super().apply

            def traced(*flat: Tensor) -> None:
                own_gradients, scalars = self._unflattened(flat, self.updating)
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

    def _unflattened(self, flat: tuple[Tensor, ...], tasks: list[Task]) -> tuple[list[Any], list[Any]]:
        tensors = iter(flat if self.reads_gradients else (*[None] * len(self._masked), *flat))
        gradients = [Masked(next(tensors), next(tensors)) if masked else next(tensors) for masked in self._masked]
        scalars = iter(tf.unstack(next(tensors)))
        return gradients, [[next(scalars) for _ in trace(task).scalar_nodes] for task in tasks]


def _nested(function: Callable[[], Any]) -> Any:
    return tf.function(lambda: function(), jit_compile=True, autograph=False)()  # it would trace a partial's arguments
