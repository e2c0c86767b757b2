"""Keras on TensorFlow: the state's variables are handed to Keras as they are, and the step goes to XLA."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.state import Entry

from ..keras import steps
from .keras_counts import column_variable
from .models import LayersAndModules
from .tracing import start_tracing

MODELS = LayersAndModules()


class Steps(steps.Steps):
    outside_trace = staticmethod(tf.init_scope)

    def start(self, trained: list[Entry]) -> None:
        start_tracing(self.stepper, self.tree)
        self.give_rows(trained)

    def slot(self, entry: Entry, name: str) -> Tensor:
        if not self.backend.is_variable(array := entry.slots[name]):  # the Numba kernels left it
            entry.slots[name] = self.backend.new_slot(entry.weight, array, array.dtype.name, array.shape)
        return entry.slots[name]

    def column(self, entries: Sequence[Entry], name: str) -> Tensor:
        return column_variable([entry.row for entry in entries if entry.row], name)

    def variable(self, cell: Tensor, name: str) -> Tensor:
        return keras.Variable(cell, dtype=cell.dtype.name, trainable=False, name=name)

    def runner(self, step: Callable[[list[Any]], None], own: list[Tensor]) -> Callable[[list[Any]], None]:
        """On the CPU Keras runs its graph one operation at a time, so the step is handed to XLA on its own."""
        stepper = self.stepper
        recipes = [stepper.recipes.of(entry.name) for entry in stepper.find(self.tree)]
        # XLA would compile anew for each number of rows. Other sparse gradients act as dense ones anyway.
        by_rows = [p for p, r in enumerate(recipes) if r and (r.choice.lazy or r.values["sparse_update"] != "dense")]
        rate = next(variable for variable in own if variable.name == "learning_rate")
        devices = {self.backend.describe(cell).device for cell in (*self.tree.leaves, rate)}
        fuses = stepper.recipes.optimizer.engine != "ops" and len(devices) == 1
        fused = tf.function(step, autograph=False, jit_compile=True)
        traced = tf.function(step, autograph=False, reduce_retracing=True)

        def run(gradients: list[Any]) -> None:
            if tf.distribute.has_strategy():  # replicas cannot meet inside a nested function
                step(gradients)
            elif fuses and not any(isinstance(gradients[p], tf.IndexedSlices) for p in by_rows):
                fused([None if g is None else tf.convert_to_tensor(g) for g in gradients])
            else:
                traced(gradients)

        return run
