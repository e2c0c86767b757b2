"""The weights' counts, or one of their running numbers, as one Keras variable. Keras loads variables by position into
a new optimizer, so they must be in the order of the weights, however earlier traces and bridges have laid them out."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from unifiedopt.adapters.math import Tensor
from unifiedopt.step.state import Row

from ..keras.steps import column_name
from .variables import counter


def column_variable(rows: Sequence[Row], name: str) -> Tensor:
    places = [(row.vectors[name], row.place) if name in row.vectors else (counter([math.nan]), 0) for row in rows]
    vector, options = places[0][0], {"dtype": "float64", "trainable": False, "name": column_name(name)}
    in_order = all(own is vector and place == wanted for wanted, (own, place) in enumerate(places))
    if in_order and vector.shape[0] == len(places):
        return keras.Variable(vector, **options)
    return _GatheredCounts(places, **options)


class _GatheredCounts(keras.Variable):  # type: ignore[misc]
    """Earlier traces go on counting where they did, so this reads and writes through to there."""

    def __init__(self, places: list[tuple[Tensor, int]], **options: Any) -> None:
        self._places = places
        super().__init__(counter([0] * len(places)), **options)
        _ = self.value

    @property
    def value(self) -> Tensor:
        if tf.executing_eagerly():  # an exported graph must not capture the vectors, which it does not track
            self._value.assign([vector.numpy()[place] for vector, place in self._places])
        return super().value

    def _direct_assign(self, value: Tensor) -> None:
        for (vector, place), count in zip(self._places, tf.unstack(value)):
            vector.scatter_nd_update([[place]], [count])

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> Any:
        restored = super()._restore_from_tensors(restored_tensors)
        if tf.executing_eagerly():
            self._direct_assign(self._value.read_value())
        return restored
