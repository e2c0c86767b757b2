"""The weights' counts as one Keras variable. Keras loads variables by position into a new optimizer, so they must
be in the order of the weights, however earlier traces and bridges have laid them out."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.state import Entry

from .clock import Count, VariableClock, counter


def counts_variable(clock: VariableClock, entries: Sequence[Entry]) -> Tensor:
    counts: list[Count] = [entry.count for entry in entries]
    vector, options = counts[0].vector, {"dtype": "float64", "trainable": False, "name": "counts"}
    in_order = all(count.vector is vector and count.place == place for place, count in enumerate(counts))
    if in_order and vector.shape[0] == len(counts):
        return keras.Variable(vector, **options)
    return _GatheredCounts(clock, entries, **options)


class _GatheredCounts(keras.Variable):  # type: ignore[misc]
    """Earlier traces go on counting where they did, so this reads and writes through to there."""

    def __init__(self, clock: VariableClock, entries: Sequence[Entry], **options: Any) -> None:
        self._clock, self._entries = clock, entries
        super().__init__(counter([int(entry.count) for entry in entries]), **options)

    @property
    def value(self) -> Tensor:
        if tf.executing_eagerly():  # an exported graph must not capture the vectors, which it does not track
            self._value.assign(self._clock.count(self._entries))
        return super().value

    def _direct_assign(self, value: Tensor) -> None:
        for entry, count in zip(self._entries, tf.unstack(value)):
            self._clock.set_count(entry, count)

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> Any:
        restored = super()._restore_from_tensors(restored_tensors)
        if tf.executing_eagerly():
            self._direct_assign(self._value.read_value())
        return restored
