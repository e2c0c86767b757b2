"""`as_keras`: a Keras optimizer whose step is ours. Importing this module lets Keras load models that have one."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from unifiedopt.adapters.compilers import is_compiling, uncompiled
from unifiedopt.adapters.layout import Matrix
from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import InvalidTypeError, UnsupportedError
from unifiedopt.interop.link import claim, scale_to, unchanged_rate
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.program.slots import AVERAGE
from unifiedopt.rates import check_rate_value
from unifiedopt.schedules import Schedule
from unifiedopt.step.averaging import has_evaluation
from unifiedopt.step.counting import kept_numbers
from unifiedopt.step.modes import TRAINING
from unifiedopt.step.recipes import NO_ORIGIN, check_engine
from unifiedopt.step.restore import check_traceable
from unifiedopt.step.state import COUNT, Entry, Progress, complete
from unifiedopt.weights.checks import check_weight
from unifiedopt.weights.tree import flat_tree

from . import support
from .following import KerasModes, follow, starting_from_weight
from .owners import compiled_with, learn_routing, models_with
from .rates import KerasRate, as_written

RATE_KEY = "dial"
"""What .keras files call the value of the `learning_rate` variable."""
ROUTING, TRAINED = "routing", "trained_"
"""Beside the variables in a file: what the model made of each weight, and schedule-free's y if the model holds x."""
DATA = np.ndarray, keras.Variable
"""What Keras's own optimizers take for a gradient, besides a tensor."""
KERAS_OPTIONS = {
    "weight_decay": "weight_decay",
    "clipnorm": "clip_norm",
    "clipvalue": "clip_value",
    "global_clipnorm": "global_clip_norm",
    "gradient_accumulation_steps": "accumulate_steps",
    "ema_overwrite_frequency": "ema_decay",
}


@keras.saving.register_keras_serializable("unifiedopt")
class UnifiedOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Optimizer, name: str | None = None, loss_scale_factor: float | None = None) -> None:
        # Given a number, Keras would make a float32 variable, which rounds the rate.
        super().__init__(lambda: 0.0, name=name, loss_scale_factor=loss_scale_factor)
        self.unified = optimizer
        """The unifiedopt optimizer that makes the steps and holds the state."""
        self._learning_rate = support(keras.backend.backend()).Steps.new_rate(self)
        self._learning_rate.assign(unchanged_rate(optimizer))
        self._rate_at_start = unchanged_rate(optimizer)
        self._steps: Any = None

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
            rate = scale_to(rate, float(self._scheduled_rate()), as_written(self._learning_rate.numpy()))
        self._learning_rate.assign(rate)

    def _scheduled_rate(self) -> Tensor:
        state, rate = stepper_of(self.unified).state, stepper_of(self.unified).recipes.rates[-1]
        if state.traced and state.backend and state.backend.execution.is_tracing():
            return rate.at(state.xp, state.progress.step)
        return rate.at(HOST, self.unified.step_count)

    # State

    def build(self, variables: Sequence[Tensor]) -> None:
        """Make all state now, as Keras variables: Keras saves and loads those, and builds before it loads."""
        if self.built:
            self._check_variables_are_known(variables)
            return
        variables = list(variables)
        trained = [variable for variable in variables if not self._overwrite_variable_with_gradient(variable)]
        framework = support(keras.backend.backend())
        with framework.Steps.outside_trace():
            averages = self._build_state(framework, trained) if trained else []
        super().build(variables)
        self._offer(averages)

    def _offer(self, averages: list[Tensor]) -> None:
        """Where `SwapEMAWeights` looks for them. Under a schedule-free rule it would swap them with x."""
        evaluates = any(rule.evaluation for rule in stepper_of(self.unified).recipes.rules())
        if len(averages) == len(self._trainable_variables) > 0 and not evaluates:
            self.use_ema, self._model_variables_moving_average = True, averages

    def _build_state(self, framework: Any, weights: list[Tensor]) -> list[Tensor]:
        """Returns those of the moving averages that can stand in for their weights."""
        tree = self._tree = flat_tree(weights)
        self.unified = optimizer = claim(self.unified, tree)
        stepper, backend = stepper_of(optimizer), tree.backend()
        state, entries = stepper.state, stepper.find(tree, follows=False)
        models = functools.cache(lambda: models_with(weights, self))  # the search is slow, and few rules need it
        if any(rule.reads_models() for rule in stepper.recipes.rules()):
            learn_routing(stepper, entries, models())
        recipes = {entry: recipe for entry in entries if (recipe := stepper.recipes.of(entry.name))}
        for entry, recipe in recipes.items():
            check_weight(backend, entry.name, entry.weight)
            check_traceable(entry.name, entry.count, entry.running, recipe)
            if callable(recipe.rate.source) and not isinstance(recipe.rate.source, Schedule):
                raise UnsupportedError(
                    "Keras can neither trace nor save a learning_rate that is a Python function; "
                    "use a uo.schedules object"
                )
        check_engine(stepper.recipes)
        if stepper.traced_settings is None and unchanged_rate(optimizer) != self._rate_at_start:
            self._learning_rate.assign(unchanged_rate(optimizer))

        state.keep(backend, entries)
        stepper.bridged = set(entries)
        for entry, recipe in recipes.items():
            entry.running = entry.running if entry.row else entry.running | kept_numbers(recipe, entry.running)
        steps = self._steps = framework.Steps(stepper, tree)
        steps.start(list(recipes))
        self._rate = KerasRate(optimizer, steps, framework.MODELS.weight_of(self._learning_rate))
        self._rate.put_in_force()
        stepper.traced_settings("learning_rate")

        # Files hold the variables by position, so their order is the same on every framework.
        with keras.name_scope(self.name):
            for name in Progress._fields[: 4 if stepper.recipes.measures else 3]:
                self._track_variable(steps.variable(steps.counter(name), name))
            for name in (COUNT, *stepper.recipes.running_names(entries, steady=False)) if recipes else ():
                self._track_variable(steps.column(list(recipes), name))
        self._first_slot = len(self.variables)
        averages = self._build_slots()
        is_followed = any(starting_from_weight(stepper, entry) or has_evaluation(stepper, entry) for entry in entries)
        if is_followed and not follow(stepper, models()).evaluations:  # an evaluation or a save may be what builds it
            self.train()
        return averages

    def _build_slots(self) -> list[Tensor]:
        stepper, steps, averages = self._steps.stepper, self._steps, []
        with keras.name_scope(self.name):
            for entry in self._entries():
                recipe, spec = stepper.recipes.of(entry.name), steps.backend.describe(entry.weight)
                if recipe:
                    complete(steps.backend, entry, entry.weight, spec, declared := recipe.slots(*spec[:2]))
                for name in declared if recipe else ():
                    cell = steps.slot(entry, name)
                    self._track_variable(steps.variable(cell, f"{entry.name}/{name}".replace("/", "_")))
                    if name == AVERAGE and steps.backend.describe(entry.slots[name]).dtype == spec.dtype:
                        averages.append(cell)
        self._run = steps.runner(self._step, self.variables)
        return averages

    def _entries(self) -> list[Entry]:
        entries = stepper_of(self.unified).state.entries
        return list(dict.fromkeys(entries[id(weight)] for weight in self._tree.leaves)) if self._steps else []

    # Schedule-free's two sets of weights

    def train(self) -> None:
        """Put a schedule-free rule's training weights back, for a custom loop after `fit` or a load."""
        if modes := stepper_of(self.unified).modes:
            modes.train()

    def eval(self) -> None:
        """Put its evaluation weights in, as after `fit`."""
        if isinstance(modes := stepper_of(self.unified).modes, KerasModes):
            modes.is_between_epochs = False
            modes.evaluate()

    def finalize_variable_values(self, var_list: Sequence[Tensor]) -> None:
        """Keras would end `fit` by overwriting the weights with their moving averages. Here the trained ones stay."""
        self.eval()

    # The step

    def _backend_apply_gradients(self, grads: list[Any], trainable_variables: list[Tensor]) -> None:
        if is_compiling():
            return uncompiled(UnifiedOptimizer._backend_apply_gradients)(self, grads, trainable_variables)
        for theirs, ours in KERAS_OPTIONS.items():
            if getattr(self, theirs) is not None:
                raise UnsupportedError(f"{theirs} is set on the bridge; give the unifiedopt optimizer {ours} instead")
        stepper = stepper_of(self.unified)
        if stepper.averages_are_in:
            raise UnsupportedError("the weights hold their averages here; train outside opt.averaged(...)")
        if stepper.modes:
            stepper.modes.check_training()
        given = {
            self._var_key(variable): keras.ops.convert_to_tensor(g, variable.dtype) if isinstance(g, DATA) else g
            for variable, g in zip(trainable_variables, grads)
        }
        self._run([given.get(self._var_key(variable)) for variable in self._tree.source])
        return None

    def _step(self, gradients: list[Any]) -> None:
        self._rate.put_in_force()  # another bridge over these weights shares their state, but not this rate
        stepper_of(self.unified).apply(self._tree, gradients)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise UnsupportedError("give the unifiedopt optimizer exclude_from_weight_decay=[patterns] instead")

    # Saving

    def save_own_variables(self, store: Any) -> None:
        if not self.built and self.unified.step_count:  # only a built optimizer has its state as Keras variables
            for model in compiled_with(self)[:1]:
                self.build(model.trainable_variables)
        super().save_own_variables(store)
        stepper, entries = stepper_of(self.unified), self._entries()
        if isinstance(modes := stepper.modes, KerasModes):
            modes.warn_if_saved_at_y()
        if any(routing := self._routing()):
            store[ROUTING] = np.frombuffer(json.dumps(routing).encode(), np.uint8)
        trained = modes.saved()[1] if modes and (modes.mode != TRAINING or stepper.averages_are_in) else {}
        for place, entry in enumerate(entries):
            if entry in trained:
                store[f"{TRAINED}{place}"] = self._steps.backend.to_numpy(trained[entry])

    def load_own_variables(self, store: Any) -> None:
        own = {key: store[key] for key in store.keys() if key != ROUTING and not key.startswith(TRAINED)}  # noqa: SIM118
        stepper, entries = stepper_of(self.unified), self._entries()
        if any(rule.reads_models() for rule in stepper.recipes.rules()) and entries:
            stored = json.loads(bytes(np.array(store[ROUTING]))) if ROUTING in store.keys() else [None] * len(entries)  # noqa: SIM118
            self._reroute([matrix and Matrix(*matrix) for matrix in stored], len(own))
        if not (stepper.modes and len(own) == len(self.variables)):
            super().load_own_variables(own)
            return
        stepper.modes.forget()
        super().load_own_variables(own)
        keys = {entry: key for place, entry in enumerate(entries) if (key := f"{TRAINED}{place}") in store.keys()}  # noqa: SIM118
        if keys:
            backend = self._steps.backend
            arrays = {e: np.array(store[key]).astype(backend.describe(e.weight).dtype) for e, key in keys.items()}
            stepper.modes.resume({entry: backend.tensor(array, entry.weight) for entry, array in arrays.items()})

    def _routing(self) -> list[Matrix | None]:
        origins = stepper_of(self.unified).recipes.origins
        return [origins.get(entry.name, NO_ORIGIN).matrix for entry in self._entries()]

    def _reroute(self, routing: list[Matrix | None], variable_count: int) -> None:
        """A stored run goes on as it began, which may need other slots. A file that would not fit changes nothing."""
        stepper, entries = stepper_of(self.unified), self._entries()
        if routing == self._routing() or len(routing) != len(entries):
            return
        recipes, before = stepper.recipes, stepper.recipes.origins
        recipes.origins = before | {
            e.name: before.get(e.name, NO_ORIGIN)._replace(matrix=m) for e, m in zip(entries, routing)
        }
        slots = [
            recipe.slots(*entry.spec[:2]) for entry in entries if entry.spec and (recipe := recipes.of(entry.name))
        ]
        if self._first_slot + sum(map(len, slots)) != variable_count:
            recipes.origins = before
            return
        stepper.forget_plans()
        for variable in self.variables[self._first_slot :]:
            self._tracker.untrack(variable)
        del self._variables[self._first_slot :]
        self._offer(self._build_slots())
        for model in models_with(self._tree.source, self):
            model.train_function = None  # it has the old slots

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "settings": self.unified.to_config(),
            RATE_KEY: as_written(self._learning_rate.numpy()),
            "loss_scale_factor": self.loss_scale_factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "UnifiedOptimizer":
        from unifiedopt.config import from_config

        optimizer = cls(from_config(dict(config["settings"])), config["name"], config["loss_scale_factor"])
        optimizer._learning_rate.assign(check_rate_value("the saved rate", config[RATE_KEY]))
        return optimizer


def bridge(optimizer: Optimizer, _: None) -> UnifiedOptimizer:
    """A schedule-free run that has begun is followed at once, since Keras may evaluate or save before it builds."""
    stepper, own = stepper_of(optimizer), support(keras.backend.backend()).MODELS
    weights = [entry.weight for entry in stepper.state.entries.values() if has_evaluation(stepper, entry)]
    variables = [variable for variable in map(own.variable_of, weights) if variable is not None]
    if variables and optimizer.step_count and (models := models_with(variables, None)):
        follow(stepper, models)
    return UnifiedOptimizer(optimizer)
