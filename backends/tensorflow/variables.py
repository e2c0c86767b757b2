"""The plain TensorFlow variables behind Keras's, and those that the optimizer makes for itself."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from unifiedopt.adapters.math import Tensor

PRIVATE = "TensorFlow's private interfaces"


def unwrapped(value: Tensor) -> Tensor:
    """The tf.Variable inside a Keras variable. Its `value` may be a cast copy under mixed precision."""
    return value._value if isinstance(value, keras.Variable) else value


def plain_variable(value: Any) -> Tensor:
    """`tf.Variable` would make a mirrored one in a strategy's scope."""
    return ResourceVariable(value, trainable=False)


def counter(value: Any) -> Tensor:
    with tf.init_scope():
        return plain_variable(np.array(value, np.float64))
