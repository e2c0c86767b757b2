"""TensorFlow variables, Keras 3 models and gradient tapes."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config

from unifiedopt.adapters.base import Array, Backend, Derivative, Members, Objective, Spec, Watch, watch_attributes
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidValueError
from unifiedopt.weights.sparse import DenseRows, SparseRows
from unifiedopt.weights.tree import Tree

from . import distributed
from .bridge import bridge  # now, so that Keras can load a model that has one
from .clock import VariableClock
from .compiled import NestedXlaRunner, XlaRunner
from .math import MATH
from .memory import SHAPE, TensorFlowMemory, unwrapped
from .names import structural_names

if TYPE_CHECKING:
    from unifiedopt.engines.native import NativeKernel
    from unifiedopt.engines.ops import OpsRunner
    from unifiedopt.optimizer import Optimizer
    from unifiedopt.step.stepper import Stepper
    from unifiedopt.step.update import Hyper
    from unifiedopt.takeover.snapshot import Handover, Snapshot

_EAGER_TURN = threading.RLock()
"""Two optimizers that stepped one variable at once would each update a copy, and one update would be lost."""
_EAGER_SIGNATURE = SHAPE, operator.methodcaller("_datatype_enum"), operator.attrgetter("backing_device")


def _constraint(weight: Tensor) -> Any:
    return getattr(weight, "constraint", None)


# AutoGraph rewrites whatever a traced function calls. This library has no use for that, and it takes seconds.
autograph_config.CONVERSION_RULES = (
    *map(autograph_config.DoNotConvert, ("unifiedopt", "unifiedopt_backends")),
    *autograph_config.CONVERSION_RULES,
)


class _Recordings(threading.local):
    def __init__(self) -> None:
        self.open: Any = None
        self.latest: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each optimizer's last tape, oldest first."""


_recordings = _Recordings()


class TensorFlowBackend(Backend):
    name = "tensorflow"
    version = tf.__version__
    math = MATH
    has_layers = True
    memory = TensorFlowMemory()
    tensor_types = (tf.Tensor, tf.Variable, keras.Variable, tf.IndexedSlices, tf.SparseTensor)

    def tensor(self, array: Array, like: Tensor = None) -> Tensor:
        return tf.constant(np.array(array))

    def variable(self, array: Array) -> Tensor:
        return tf.Variable(self.tensor(array))

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(tensor if type(tensor) is np.ndarray else unwrapped(tensor).numpy())

    def peek(self, tensor: Tensor) -> Array:
        return tensor if type(tensor) is np.ndarray else np.asarray(self.read(tensor)._numpy())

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

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, keras.Layer | tf.Module):
            return None
        weights = list(container.trainable_variables)

        def names() -> list[str]:
            return self.label(weights) or [weight.name.removesuffix(":0") for weight in weights]

        return Members(weights, names, lambda values: container)

    def label(self, weights: Sequence[Tensor]) -> list[str] | None:
        return structural_names(weights) if all(isinstance(w, keras.Variable) for w in weights) else None

    def parts(self, model: Any) -> list[Part]:
        from .layouts import layouts

        is_keras = isinstance(model, keras.Layer)
        variables, meanings = (model.weights, layouts(model)) if is_keras else (model.variables, {})
        names = self.label(variables) or [variable.name.removesuffix(":0") for variable in variables]
        trained = set(map(id, model.trainable_variables))
        return [Part(name, v, id(v) in trained, meanings.get(id(v))) for name, v in zip(names, variables)]

    def is_layer_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, keras.Variable) and "/" in tensor.path and tensor.name.endswith("kernel")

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
            return lambda values: len(values) == len(tensors) and all(map(operator.is_, values, tensors))
        if all(isinstance(tensor, tf.Tensor) for tensor in tensors):
            return watch_attributes(tensors, *_EAGER_SIGNATURE)
        return super().watch(tensors)

    def new_slot(self, weight: Tensor, initial: float | Array | None, dtype: str, shape: tuple[int, ...]) -> Tensor:
        with tf.init_scope(), tf.device(distributed.mirrors(unwrapped(weight))[0].device):
            value = tf.cast(self.read(weight), dtype) if initial is None else np.full(shape, initial, dtype)
            return distributed.plain_variable(value)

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

    def traced_rows(self, indices: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        indices = tf.cast(indices, tf.int64)
        in_range = tf.reduce_all((indices >= 0) & (indices < height))
        # XLA drops assertions. There the step is left out instead.
        check = tf.debugging.Assert(in_range, [f"a sparse gradient has a row outside its weight's {height} rows"])
        with tf.control_dependencies([check]):
            in_range = tf.identity(in_range)
        distinct, places = tf.unique(tf.clip_by_value(indices, 0, height - 1))
        return distinct, places, tf.size(distinct), in_range

    def differentiate(self, objective: Objective, weights: list[Tensor]) -> Derivative:
        with tf.GradientTape() as tape:
            loss, aux = objective(weights)
        return loss, aux, self._gradients(tape, loss, weights)

    def differentiate_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        for tape in reversed(list(_recordings.latest.values())):
            gradients = self._gradients(tape, loss, weights)
            if any(gradient is not None for gradient in gradients):
                return gradients
        raise InvalidValueError(
            "this loss was not recorded, or depends on no trainable weight; compute all of it inside "
            "`with opt.record():`, or pass a function of the weights"
        )

    def traceable(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        if tf.executing_eagerly():
            return loss
        autograph = tf.__internal__.autograph
        return autograph.tf_convert(loss, autograph.control_status_ctx())  # type: ignore[no-any-return]

    def _gradients(self, tape: Any, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        sources = {id(weight): unwrapped(weight) for weight in weights if weight.trainable}
        gradients = dict(zip(sources, tape.gradient(loss, list(sources.values())))) if sources else {}
        return [gradients.get(id(weight)) for weight in weights]

    @contextlib.contextmanager
    def record(self, owner: object) -> Iterator[None]:
        outer = _recordings.open  # nested blocks share a tape, or the inner one would miss part of a loss
        _recordings.latest.pop(owner, None)
        tape = _recordings.latest[owner] = _recordings.open = outer or tf.GradientTape(persistent=True)
        try:
            with contextlib.nullcontext() if outer else tape:
                yield
        finally:
            _recordings.open = outer

    def run_step(self, stepper: "Stepper", tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        if tf.distribute.has_strategy():
            distributed.step_once(functools.partial(self._step, stepper), stepper, tree, gradients)
            return None
        return self._step(stepper, tree, gradients)

    def _step(self, stepper: "Stepper", tree: Tree, gradients: list[Any]) -> list[Tensor] | None:
        if tf.executing_eagerly():
            with _EAGER_TURN:
                return stepper.step(tree, gradients)
        gradients = [_with_shape(gradient, weight) for gradient, weight in zip(gradients, tree.leaves)]
        if stepper.clock.traced:
            return stepper.step(tree, gradients)
        host = stepper.clock
        stepper.clock = VariableClock(self, host, stepper.recipes)
        stepper.forget_plans()
        try:
            return stepper.step(tree, gradients)
        except Exception:  # a refused trace leaves the optimizer as it was
            if stepper.plan is None:
                stepper.clock = host
                stepper.forget_plans()
            raise

    def constrain(self, stepper: "Stepper", tree: Tree, gradients: list[Any]) -> None:
        if not any(map(_constraint, tree.leaves)):
            return
        trained = {entry: w for entry, w, g in zip(stepper.state.find(tree), tree.leaves, gradients) if g is not None}
        for entry, weight in trained.items():
            if _constraint(weight) and stepper.recipes.of(entry.name):
                weight.assign(weight.constraint(self.read(weight)))

    def native(self, h: "Hyper", weights: list[Tensor]) -> "NativeKernel | None":
        from .native import find_kernel

        return find_kernel(h, weights)

    def compiled_runner(self, device: str | None) -> "type[OpsRunner] | None":
        return None if str(device).startswith(distributed.MIRRORED) else XlaRunner  # XLA compiles for one device

    def traced_runner(self, device: str | None) -> "type[OpsRunner] | None":
        can_nest = not (tf.executing_eagerly() or tf.distribute.has_strategy()) and self.compiled_runner(device)
        return NestedXlaRunner if can_nest else None

    def take_over(self, handover: "Handover") -> "Snapshot | None":
        from .takeover import snapshot

        return snapshot(handover)

    def bridge(self, optimizer: "Optimizer", weights: Any) -> Any:
        return bridge(optimizer)


def _with_shape(gradient: Any, weight: Tensor) -> Any:
    """A shape that is open while tracing is checked when the function runs."""
    is_open = isinstance(gradient, tf.Tensor) and not gradient.shape.is_fully_defined()
    return (
        tf.ensure_shape(gradient, weight.shape)
        if is_open and gradient.shape.is_compatible_with(weight.shape)
        else gradient
    )
