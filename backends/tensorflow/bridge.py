"""`as_keras`: a Keras optimizer whose step is ours. Importing this module lets Keras load models that have one."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError, UnsupportedError
from unifiedopt.groups import Group
from unifiedopt.interop.link import claim, follows_rate, override_all, scale_to, unchanged_rate
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program.slots import AVERAGE
from unifiedopt.rates import check_rate_value
from unifiedopt.step.recipes import check_engine
from unifiedopt.step.restore import check_traceable
from unifiedopt.step.state import Entry, complete
from unifiedopt.weights.checks import check_weight
from unifiedopt.weights.tree import flat_tree

from .keras_counts import counts_variable
from .tracing import XP, start_tracing
from .variables import counter

RATE_KEY = "dial"
"""What .keras files call the value of the `learning_rate` variable."""
KERAS_OPTIONS = {
    "weight_decay": "weight_decay",
    "clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "global_clipnorm": "global_clip_norm",
    "gradient_accumulation_steps": "accumulate_steps",
    "ema_overwrite_frequency": "ema_decay",
}


class KerasRate:
    """Puts Keras's `learning_rate` variable in force: as the rate itself or, under a schedule, as a factor on it."""

    def __init__(self, optimizer: Optimizer, variable: Tensor) -> None:
        self._optimizer, self._stepper, self._variable = optimizer, stepper_of(optimizer), variable
        self._source, self._followers = optimizer.learning_rate, _followers(optimizer)
        self._unchanged = counter(1.0 if callable(self._source) else self._source)

    def put_in_force(self) -> None:
        def factor(step: Tensor) -> Tensor:
            return XP.where(self._unchanged > 0, self._variable.read_value() / self._unchanged, 1.0)

        rate = None if callable(self._source) else lambda step: self._variable.read_value()
        override_all(self._stepper.recipes, rate, factor)
        self._stepper.on_change = self._follow

    def _follow(self, option: str) -> None:
        source = self._optimizer.learning_rate
        if source != self._source and (callable(source) or callable(self._source)):
            raise UnsupportedError("a Keras optimizer that is built can change its rate only from a number to a number")
        if _followers(self._optimizer) != self._followers:
            raise UnsupportedError("in a Keras optimizer that is built, only a group's own learning_rate can change")
        value = unchanged_rate(self._optimizer) if option == "learning_rate" or source != self._source else None
        self.put_in_force()
        self._stepper.traced_settings(option)
        if value is not None:
            self._source = source
            self._variable.assign(value)
            self._unchanged.assign(1.0 if callable(source) else source)


@keras.saving.register_keras_serializable("unifiedopt")
class UnifiedOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Optimizer, name: str | None = None, loss_scale_factor: float | None = None) -> None:
        if keras.backend.backend() != "tensorflow":
            raise UnsupportedError(f"as_keras needs Keras on TensorFlow, and it runs on {keras.backend.backend()}")
        # Given a number, Keras would make a float32 variable, which rounds the rate.
        super().__init__(lambda: 0.0, name=name, loss_scale_factor=loss_scale_factor)
        self.unified = optimizer
        """The unifiedopt optimizer that makes the steps and holds the state."""
        self._learning_rate = self.add_variable((), "zeros", "float64", "only_first_replica", name="learning_rate")
        self._learning_rate.assign(unchanged_rate(optimizer))
        self._rate_at_start = unchanged_rate(optimizer)

    # Rates

    @property
    def learning_rate(self) -> Tensor:
        if callable(self.unified.learning_rate):
            return self._scheduled_rate() * self._learning_rate.value
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if callable(value):
            raise InvalidTypeError("learning_rate must be a number; give a uo.schedules object to the optimizer itself")
        rate = check_rate_value("learning_rate", float(value))
        if callable(self.unified.learning_rate):
            rate = scale_to(rate, float(self._scheduled_rate()), float(self._learning_rate.numpy()))
        self._learning_rate.assign(rate)

    def _scheduled_rate(self) -> Tensor:
        stepper = stepper_of(self.unified)
        return tf.convert_to_tensor(
            stepper.recipes.rates[-1].at(stepper.state.xp, stepper.state.progress.step), tf.float64
        )

    # State

    def build(self, variables: Sequence[Tensor]) -> None:
        """Make all state now, as Keras variables: Keras saves and loads those, and builds before it loads."""
        if self.built:
            self._check_variables_are_known(variables)
            return
        variables = list(variables)
        trained = [variable for variable in variables if not self._overwrite_variable_with_gradient(variable)]
        if trained:
            with tf.init_scope():
                self._build_state(trained)
        super().build(variables)
        if trained:
            self._compile_steps()
            self._offer_averages(variables)

    def _build_state(self, weights: list[Tensor]) -> None:
        tree = self._tree = flat_tree(weights)
        self.unified = optimizer = claim(self.unified, tree)
        stepper, backend = stepper_of(optimizer), tree.backend()
        state, entries = stepper.state, stepper.find(tree, follows=False)
        recipes = {entry: recipe for entry in entries if (recipe := stepper.recipes.of(entry.name))}
        specs = {entry: check_weight(backend, entry.name, entry.weight) for entry in recipes}
        for entry, recipe in recipes.items():
            check_traceable(entry.name, entry.count, entry.products, recipe)
        for recipe in set(recipes.values()):
            recipe.rate.at(XP, tf.constant(0.0, tf.float64))  # refuses a Python function
        check_engine(stepper.recipes)
        if not state.traced and unchanged_rate(optimizer) != self._rate_at_start:
            self._learning_rate.assign(unchanged_rate(optimizer))

        state.keep(backend, entries)
        stepper.bridged = set(entries)
        start_tracing(stepper, tree)
        self._rate = KerasRate(optimizer, self._learning_rate.value)
        self._rate.put_in_force()
        stepper.traced_settings("learning_rate")
        state.give_rows(list(recipes))
        for name, cell in state.counters._asdict().items():
            if name != "global_norm" or stepper.recipes.measures:
                self._adopt(cell, name)
        if recipes:
            with keras.name_scope(self.name):
                self._track_variable(counts_variable([entry.row for entry in recipes if entry.row]))
        for entry, recipe in recipes.items():
            declared = recipe.slots(*specs[entry][:2])
            complete(backend, entry, entry.weight, specs[entry], declared)
            for name in declared:
                if not backend.is_variable(array := entry.slots[name]):  # the Numba kernels left it
                    entry.slots[name] = backend.new_slot(entry.weight, array, array.dtype.name, array.shape)
                self._adopt(entry.slots[name], f"{entry.name}/{name}")

    def _compile_steps(self) -> None:
        """On the CPU Keras runs its graph one operation at a time, so the step is handed to XLA on its own."""
        stepper = stepper_of(self.unified)
        recipes = [stepper.recipes.of(entry.name) for entry in stepper.find(self._tree)]
        # XLA would compile anew for each number of rows. Other sparse gradients act as dense ones anyway.
        self._by_rows = tuple(
            position
            for position, recipe in enumerate(recipes)
            if recipe and (recipe.choice.lazy or recipe.values["sparse_update"] != "dense")
        )
        backend = self._tree.backend()
        devices = {backend.describe(cell).device for cell in (*self._tree.leaves, self._learning_rate)}
        self._fuses = self.unified.engine != "ops" and len(devices) == 1
        self._steps = SimpleNamespace(  # as attributes they would be exported with the model
            fused=tf.function(self._step, autograph=False, jit_compile=True),
            traced=tf.function(self._step, autograph=False, reduce_retracing=True),
        )

    def _adopt(self, cell: Tensor, name: str) -> None:
        with keras.name_scope(self.name):
            self._track_variable(
                keras.Variable(cell, dtype=cell.dtype.name, trainable=False, name=name.replace("/", "_"))
            )

    def _offer_averages(self, variables: list[Tensor]) -> None:
        """Where `keras.callbacks.SwapEMAWeights` looks for them."""
        entries = stepper_of(self.unified).state.entries
        averages = [entries.get(id(variable), Entry("")).slots.get(AVERAGE) for variable in variables]
        if all(a is not None and a.dtype == v.dtype for a, v in zip(averages, variables)):
            self.use_ema, self._model_variables_moving_average = True, averages

    def finalize_variable_values(self, var_list: Sequence[Tensor]) -> None:
        """Keras would end `fit` by overwriting the weights with their averages. Here the trained ones stay."""

    # The step

    def _backend_apply_gradients(self, grads: list[Any], trainable_variables: list[Tensor]) -> None:
        for theirs, ours in KERAS_OPTIONS.items():
            if getattr(self, theirs) is not None:
                raise UnsupportedError(f"{theirs} is set on the bridge; give the unifiedopt optimizer {ours} instead")
        stepper = stepper_of(self.unified)
        if stepper.averages_are_in:
            raise UnsupportedError("the weights hold their averages here; train outside opt.averaged(...)")
        given = {self._var_key(variable): gradient for variable, gradient in zip(trainable_variables, grads)}
        gradients = [given.get(self._var_key(weight)) for weight in self._tree.leaves]
        if tf.distribute.has_strategy():  # replicas cannot meet inside a nested function
            self._step(gradients)
        elif self._fuses and not any(isinstance(gradients[p], tf.IndexedSlices) for p in self._by_rows):
            self._steps.fused([None if g is None else tf.convert_to_tensor(g) for g in gradients])
        else:
            self._steps.traced(gradients)

    def _step(self, gradients: list[Any]) -> None:
        self._rate.put_in_force()  # another bridge over these weights shares their state, but not this rate
        stepper_of(self.unified).apply(self._tree, gradients)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise UnsupportedError("give the unifiedopt optimizer exclude_from_weight_decay=[patterns] instead")

    # Saving

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "settings": self.unified.to_config(),
            RATE_KEY: float(self._learning_rate.numpy()),
            "loss_scale_factor": self.loss_scale_factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "UnifiedOptimizer":
        from unifiedopt.config import from_config

        optimizer = cls(from_config(dict(config["settings"])), config["name"], config["loss_scale_factor"])
        optimizer._learning_rate.assign(check_rate_value("the saved rate", config[RATE_KEY]))
        return optimizer


def _followers(optimizer: Optimizer) -> dict[int, float]:
    """The multiplier of each group whose rate is Keras's variable itself."""
    groups = () if callable(optimizer.learning_rate) else enumerate([*optimizer.groups, Group("")])
    return {index: group.learning_rate_multiplier for index, group in groups if follows_rate(group, optimizer)}


def bridge(optimizer: Optimizer, _: None) -> UnifiedOptimizer:
    return UnifiedOptimizer(optimizer)
