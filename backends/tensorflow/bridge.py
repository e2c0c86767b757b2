"""`as_keras`: a Keras optimizer whose step is ours. Importing this module lets Keras load models that have one."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from unifiedopt.adapters import registry
from unifiedopt.adapters.link import claim, follows_rate, scale_to
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines import choose
from unifiedopt.errors import InvalidTypeError, UnsupportedError
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.rates import check_rate_value
from unifiedopt.step.clock import Clock
from unifiedopt.step.recipes import Rate, Recipe, Recipes
from unifiedopt.step.state import Entry, complete
from unifiedopt.weights.checks import check_weight
from unifiedopt.weights.tree import flat_tree

from .clock import VariableClock, counter
from .keras_counts import counts_variable

KERAS_OPTIONS = {
    "weight_decay": "weight_decay",
    "clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "global_clipnorm": "global_clip_norm",
    "gradient_accumulation_steps": "accumulate_steps",
    "ema_overwrite_frequency": "ema_decay",
}


class DialledClock(VariableClock):
    """Follows Keras's `learning_rate` variable: the rate itself or, under a schedule, a factor on it."""

    def __init__(self, host: Clock, recipes: Recipes, dial: Tensor) -> None:
        super().__init__(registry.load("tensorflow"), host, recipes)
        if isinstance(host, VariableClock):  # steps that are already traced go on counting in these
            self.variables, self._rates = host.variables, host._rates
        optimizer = recipes.optimizer
        self._dial, self._source, self._followers = dial, optimizer.learning_rate, _followers(optimizer)
        self._neutral = counter(_neutral(optimizer))

    @property
    def overrides_rates(self) -> bool:  # type: ignore[override]
        return bool(self._dial.numpy() != self._neutral.numpy())

    def rate(self, recipe: Recipe) -> Tensor:
        dial = self._dial.read_value()
        if recipe.choice.group in self._followers:
            return dial * recipe.rate.multiplier
        # A group with a rate of its own moves in proportion.
        return super().rate(recipe) * self.xp.where(self._neutral > 0, dial / self._neutral, 1.0)

    def settings_changed(self, option: str, recipes: Recipes) -> None:
        source = recipes.optimizer.learning_rate
        if source != self._source and (callable(source) or callable(self._source)):
            raise UnsupportedError("a Keras optimizer that is built can change its rate only from a number to a number")
        if _followers(recipes.optimizer) != self._followers:
            raise UnsupportedError("in a Keras optimizer that is built, only a group's own learning_rate can change")
        super().settings_changed(option, recipes)
        if not callable(source) and (option == "learning_rate" or source != self._source):
            self._source = source
            self._dial.assign(source)
            self._neutral.assign(source)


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
        self._learning_rate.assign(_neutral(optimizer))
        self._rate_at_start = optimizer.learning_rate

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
        stepper = self.unified._stepper
        rate: Rate = stepper.recipes.rates[-1]
        return tf.convert_to_tensor(rate.at(stepper.clock.xp, stepper.clock.step), tf.float64)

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
        self.unified = optimizer = claim(self.unified, weights)
        stepper, self._tree = optimizer._stepper, flat_tree(weights)
        backend, entries = self._tree.backend(), stepper.state.find(self._tree)
        if optimizer.learning_rate != self._rate_at_start:
            self._learning_rate.assign(_neutral(optimizer))
        clock = DialledClock(stepper.clock, stepper.recipes, self._learning_rate.value)
        recipes = {entry: recipe for entry in entries if (recipe := stepper.recipes.of(entry.name))}
        specs = {entry: check_weight(backend, entry.name, entry.weight) for entry in recipes}
        for recipe in set(recipes.values()):
            recipe.rate.at(clock.xp, clock.step)  # refuses a Python function
        choose.check_engine(optimizer.engine, traced=True)

        stepper.clock = self._clock = clock
        stepper.forget_plans()
        stepper.state.keep(backend, entries)
        clock.enrol(list(recipes))
        for name, cell in clock.variables.items():
            if name != "global_norm" or stepper.measures:
                self._adopt(cell, name)
        if recipes:
            with keras.name_scope(self.name):
                self._track_variable(counts_variable(clock, list(recipes)))
        for entry, recipe in recipes.items():
            shape, dtype, _ = specs[entry]
            complete(backend, entry, entry.weight, specs[entry], recipe.slots(shape, dtype))
            for slot in recipe.slots(shape, dtype):
                self._adopt(entry.slots[slot], f"{entry.name}/{slot}")

    def _compile_steps(self) -> None:
        """On the CPU Keras runs its graph one operation at a time, so the step is handed to XLA on its own."""
        stepper = self.unified._stepper
        recipes = [stepper.recipes.of(entry.name) for entry in stepper.state.find(self._tree)]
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
        entries = self.unified._stepper.state.entries
        averages = [entries.get(id(variable), Entry("")).slots.get("average") for variable in variables]
        if all(a is not None and a.dtype == v.dtype for a, v in zip(averages, variables)):
            self.use_ema, self._model_variables_moving_average = True, averages

    def finalize_variable_values(self, var_list: Sequence[Tensor]) -> None:
        """Keras would end `fit` by overwriting the weights with their averages. Here the trained ones stay."""

    # The step

    def _backend_apply_gradients(self, grads: list[Any], trainable_variables: list[Tensor]) -> None:
        for theirs, ours in KERAS_OPTIONS.items():
            if getattr(self, theirs) is not None:
                raise UnsupportedError(f"{theirs} is set on the bridge; give the unifiedopt optimizer {ours} instead")
        stepper = self.unified._stepper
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
        stepper = self.unified._stepper
        stepper.clock = self._clock  # a later bridge over these weights shares its counters, but not its dial
        stepper.apply(self._tree, gradients)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise UnsupportedError("give the unifiedopt optimizer exclude_from_weight_decay=[patterns] instead")

    # Saving

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "settings": self.unified.to_config(),
            "dial": float(self._learning_rate.numpy()),
            "loss_scale_factor": self.loss_scale_factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "UnifiedOptimizer":
        from unifiedopt.config import from_config

        optimizer = cls(from_config(dict(config["settings"])), config["name"], config["loss_scale_factor"])
        optimizer._learning_rate.assign(check_rate_value("the saved rate", config["dial"]))
        return optimizer


def _neutral(optimizer: Optimizer) -> float:
    """The value of the dial at which the rates are as the user gave them."""
    return 1.0 if callable(optimizer.learning_rate) else optimizer.learning_rate


def _followers(optimizer: Optimizer) -> dict[int, float]:
    """The multiplier of each group whose rate is the dial itself."""
    groups = () if callable(optimizer.learning_rate) else enumerate([*optimizer.groups, Group("")])
    return {index: group.learning_rate_multiplier for index, group in groups if follows_rate(group, optimizer)}


def bridge(optimizer: Optimizer) -> UnifiedOptimizer:
    return UnifiedOptimizer(optimizer)
