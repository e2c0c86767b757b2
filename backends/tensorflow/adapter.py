"""TensorFlow variables, Keras 3 models and gradient tapes."""

import functools
import importlib
import operator
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from unifiedopt.adapters.base import Array, Backend, Derivative, Objective, Spec, Watch, watch_attributes
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.math import Tensor
from unifiedopt.adapters.memory import Memory
from unifiedopt.weights.sparse import DenseRows, SparseRows

from ..keras import bridge  # noqa: F401  (now, so that Keras can load a model that has one)
from . import distributed
from .compiled import XlaRunner
from .math import MATH
from .models import LayersAndModules, Modules, Tapes, gradients_from
from .native import find_kernel
from .tracing import TensorFlowExecution
from .variables import PRIVATE, plain_variable, unwrapped

_RUNS_KERAS = keras.backend.backend() == "tensorflow"
_SHAPE, _DTYPE = map(operator.methodcaller, ("_shape_tuple", "_datatype_enum"))
_DEVICE = operator.attrgetter("backing_device")


def _hide_from_autograph() -> bool:
    """AutoGraph rewrites whatever a traced function calls. This library has no use for that, and it takes seconds."""
    config: Any = importlib.import_module("tensorflow.python.autograph.core.config")
    ours = map(config.DoNotConvert, ("unifiedopt", "unifiedopt_backends"))
    config.CONVERSION_RULES = (*ours, *config.CONVERSION_RULES)
    return True


attempt("AutoGraph's private settings", _hide_from_autograph)


class TensorFlowBackend(Backend):
    name = "tensorflow"
    version = tf.__version__
    math = MATH
    tensor_types = (tf.Tensor, tf.Variable, tf.IndexedSlices, tf.SparseTensor, *[keras.Variable] * _RUNS_KERAS)
    models = LayersAndModules() if _RUNS_KERAS else Modules()
    autodiff, execution = Tapes(), TensorFlowExecution()

    @functools.cached_property
    def memory(self) -> Memory | None:  # type: ignore[override]
        def trial() -> Any:
            with tf.init_scope():
                memory = importlib.import_module(".memory", __package__).TensorFlowMemory()
                return memory.works(plain_variable(tf.ones(3)), tf.ones(3))

        return attempt(PRIVATE, trial)

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        return tf.constant(np.array(array))

    def variable(self, array: Array) -> Tensor:
        return tf.Variable(self.tensor(array))

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(tensor if type(tensor) is np.ndarray else unwrapped(tensor).numpy())

    def peek(self, tensor: Tensor) -> Array:
        if type(tensor) is np.ndarray:
            return tensor
        value = self.read(tensor)
        return np.asarray((attempt(PRIVATE, lambda: value._numpy) or value.numpy)())

    def describe(self, tensor: Tensor) -> Spec:
        if type(tensor) is np.ndarray:  # a slot of the Numba kernels
            return Spec(tensor.shape, tensor.dtype.name, None)
        tensor = unwrapped(tensor)
        # TensorFlow moves tensors by itself, so only a variable is tied to a device.
        device = distributed.device(tensor) if isinstance(tensor, tf.Variable) else None
        shape = (None,) if tensor.shape.rank is None else tuple(tensor.shape)
        return Spec(shape, tensor.dtype.name, device)

    def is_on_host(self, tensor: Tensor) -> bool:
        return bool(tf.executing_eagerly()) and "CPU" in tensor.device

    def scalar(self, value: float | Tensor, dtype: str, like: Tensor) -> Tensor:
        return tf.constant(float(value), dtype) if isinstance(value, int | float) else tf.cast(value, dtype)

    def is_variable(self, tensor: Tensor) -> bool:
        return isinstance(tensor, tf.Variable | keras.Variable)

    def is_frozen(self, weight: Tensor) -> bool:
        return self.is_variable(weight) and not weight.trainable

    def why_read_only(self, weight: Tensor) -> str | None:
        if isinstance(unwrapped(weight), tf.Variable):
            distributed.check_variable(unwrapped(weight))
            shape = unwrapped(weight).shape
            return None if shape.is_fully_defined() else f"its shape, {shape}, is not fixed"
        return "it is not a TensorFlow variable; make it with uo.variables or tf.Variable"

    def watch(self, tensors: Sequence[Tensor]) -> Watch:
        if not tf.executing_eagerly():
            return lambda values: False
        if all(map(self.is_variable, tensors)):  # a variable keeps its shape and dtype
            identities = list(map(id, tensors))
            return lambda values: list(map(id, values)) == identities
        is_eager = all(isinstance(tensor, tf.Tensor) for tensor in tensors)
        fast = attempt(PRIVATE, lambda: watch_attributes(tensors, _SHAPE, _DTYPE, _DEVICE)) if is_eager else None
        return fast or super().watch(tensors)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        with tf.init_scope(), tf.device(distributed.mirrors(unwrapped(weight))[0].device):
            value = tf.cast(self.read(weight), dtype) if initial is None else np.full(shape, initial, dtype)
            return plain_variable(value)

    def read(self, cell: Tensor) -> Tensor:
        return self.tensor(cell) if type(cell) is np.ndarray else tf.convert_to_tensor(unwrapped(cell))

    copy = read

    def write(self, cell: Tensor, value: Tensor) -> Tensor:
        if type(cell) is np.ndarray:
            cell[...] = value
        else:
            unwrapped(cell).assign(value, read_value=False)
        return cell

    def sparse_rows(self, gradient: Tensor) -> SparseRows | DenseRows | None:
        if isinstance(gradient, tf.IndexedSlices):
            shape = None if gradient.dense_shape is None else tf.get_static_value(gradient.dense_shape)
            return SparseRows(gradient.indices, gradient.values, height=None if shape is None else int(shape[0]))
        if isinstance(gradient, tf.SparseTensor):
            return DenseRows(tf.scatter_nd(gradient.indices, gradient.values, gradient.dense_shape))
        return None

    def sum_rows(self, values: Tensor, indices: Array, count: int) -> Tensor:
        return tf.math.unsorted_segment_sum(values, indices, count)

    def gather(self, cell: Tensor, indices: Array) -> Tensor:
        return tf.gather(unwrapped(cell), indices)

    def scatter(self, cell: Tensor, indices: Array, rows: Tensor) -> Tensor:
        for mirror in distributed.mirrors(unwrapped(cell)):
            tf.raw_ops.ResourceScatterUpdate(resource=mirror.handle, indices=indices, updates=rows)
        return cell

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        with tf.GradientTape() as tape:
            loss, aux = objective(weights)
        return loss, aux, gradients_from(tape, loss, weights)

    def native(self, h: Any, weights: list[Tensor]) -> Any:
        return find_kernel(h, weights)

    def engines(self, device: str | None) -> Sequence[Any]:
        return () if str(device).startswith(distributed.MIRRORED) else (XlaRunner,)  # XLA compiles for one device
