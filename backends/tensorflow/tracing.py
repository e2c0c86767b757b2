"""Steps inside `tf.function`. They count in variables, so that they advance without being traced again."""

import functools
import threading
from typing import Any

import tensorflow as tf

from unifiedopt.adapters.capabilities import Execution
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.interop.fixed_settings import TracedSettings
from unifiedopt.step import interrupts
from unifiedopt.step.counting import spread_all
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from . import distributed
from .compiler import TensorFlowCompiler
from .math import MATH
from .variables import counter

XP = Mixed(MATH, lambda value: tf.constant(value, tf.float64))
_EAGER_TURN = threading.RLock()
"""Two optimizers that stepped one variable at once would each update a copy, and one update would be lost."""


class TensorFlowExecution(Execution):
    xp = XP
    compiler = TensorFlowCompiler()
    counter = staticmethod(counter)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def run(self, stepper: Stepper, tree: Tree, gradients: list[Any]) -> None:
        if tf.distribute.has_strategy():
            distributed.step_once(functools.partial(_step, stepper), stepper, tree, gradients)
        else:
            _step(stepper, tree, gradients)

    def settle(self, stepper: Stepper) -> None:
        _settle(stepper)

    def distinct_rows(self, indices: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        indices = tf.cast(indices, tf.int64)
        in_range = tf.reduce_all((indices >= 0) & (indices < height))
        # XLA drops assertions. There the step is left out instead.
        check = tf.debugging.Assert(in_range, [f"a sparse gradient has a row outside its weight's {height} rows"])
        with tf.control_dependencies([check]):
            in_range = tf.identity(in_range)
        distinct, places = tf.unique(tf.clip_by_value(indices, 0, height - 1))
        return distinct, places, tf.size(distinct), in_range


def _settle(stepper: Stepper) -> None:
    """The user's own traces count in variables for good. Those of `opt.compile` can be given new counts."""
    if stepper.state.traced and stepper.on_change is None and tf.executing_eagerly():
        with stepper.turns.taken(), interrupts.held():
            stepper.state.count_on_host()
            stepper.traced_names = set()


def _step(stepper: Stepper, tree: Tree, gradients: list[Any]) -> None:
    if tf.executing_eagerly():
        _settle(stepper)
        with _EAGER_TURN:
            stepper.step(tree, gradients)
        return
    state, was_traced = stepper.state, stepper.state.traced
    before = {name: getattr(state, name) for name in ("backend", "counters", "traced", "xp")}
    start_tracing(stepper, tree)
    try:
        stepper.step(tree, [_with_shape(gradient, weight) for gradient, weight in zip(gradients, tree.leaves)])
    except Exception:  # a refused first trace leaves the optimizer as it was
        if not (was_traced or any(entry.row for entry in state.entries.values())):
            vars(state).update(before)
            stepper.on_change = None
        raise


def start_tracing(stepper: Stepper, tree: Tree) -> None:
    if not (stepper.on_change or stepper.is_compiling):
        with tf.init_scope():
            _settle(stepper)
            stepper.find(tree)  # the values of a replaced weight can be read only outside the trace
            spread_all(stepper.state, stepper.recipes)
            stepper.state.count_in_cells(tree.backend())
            whose = "the steps that tf.function has traced"
            stepper.on_change = stepper.traced_settings = _Settings(stepper.recipes, whose, tree.backend())
            stepper.forget_plans()


class _Settings(TracedSettings):
    def __call__(self, option: str) -> None:
        with tf.init_scope():
            super().__call__(option)


def _with_shape(gradient: Any, weight: Tensor) -> Any:
    """A shape that is open while tracing is checked when the function runs."""
    is_open = isinstance(gradient, tf.Tensor) and not gradient.shape.is_fully_defined()
    fits = is_open and gradient.shape.is_compatible_with(weight.shape)
    return tf.ensure_shape(gradient, weight.shape) if fits else gradient
