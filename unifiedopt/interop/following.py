"""A schedule-free optimizer follows its model, for trainers that never call the optimizer's `train` and `eval`.

Neither torch nor Paddle has a hook for a change of mode, so the model gets attributes that hide the methods of its
class. No forward pass runs through them, and a copy of the model has the plain methods.
"""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import warn
from unifiedopt.step.modes import EVALUATING, FOLLOWING, TRAINING, Modes
from unifiedopt.step.stepper import Stepper

NO_MODEL = (
    "this schedule-free optimizer cannot see when its model is evaluated or saved, which needs other weights than "
    "those that it trains; call optimizer.train() before training, and optimizer.eval() before evaluating or saving"
)
SAVES_TRAINING_WEIGHTS = (
    "this checkpoint or copy holds schedule-free's training weights, which are good for resuming and worse for "
    "inference; call optimizer.eval() before saving, and optimizer.train() after: such a checkpoint serves both"
)
CHANGED = (
    "the weights have changed since the schedule-free optimizer's last step, so they are evaluated as they are; "
    "if they are still its training weights, call optimizer.eval()"
)
SAVING = "state_dict", "to_static_state_dict"
"""`paddle.jit.save` calls the second."""
RELIABLE_STEPS = 2
"""A trainer that has asked for training mode before this many steps in a row will do so before the next."""


class Follower:
    is_eager: Callable[[], bool] = staticmethod(lambda: True)
    """False while the framework makes a static graph of the model, when no weight can be read or written."""

    def __init__(self, stepper: Stepper) -> None:
        self.modes: Modes = stepper.modes or Modes(stepper)
        self._stepper, stepper.modes = stepper, self.modes
        self._models: list[weakref.ref[Any]] = []
        self._cores: list[weakref.ref[Any]] = []
        """The parts of the model that hold all the optimizer's weights, such as a Lightning module's network."""
        self._warned: set[str] = set()
        self.is_driven = self._is_announced = False
        """`train` has been called: the optimizer's at all, and anyone's since the last step."""
        self._announced_steps = 0
        self._by_size: tuple[Any, list[int]] = None, []
        self._sample: tuple[Tensor, Tensor] | None = None
        """The smallest weight of the last step, and its value. It shows a load, or another optimizer's step."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no model, and says so at its first step."""
        state = {name: value for name, value in vars(self).items() if name != "is_eager"}
        return state | {"_models": [], "_cores": [], "_sample": None}

    @property
    def models(self) -> list[Any]:
        return [model for reference in self._models if (model := reference()) is not None]

    def follow(self, models: Iterable[Any], wrappers: Iterable[Any] = ()) -> None:
        """`wrappers` set the mode of a model inside them without calling it."""
        # Lightning ends a validation without a call of `train`.
        events = {"train": self._mode_set, "eval": self._mode_set, "on_train_batch_start": self._batch_begun}
        self._models = list(map(weakref.ref, {id(model): model for model in models}.values()))
        cores = list(self._cores_of(self.models[0])) if len(self._models) == 1 else []
        self._cores = list(map(weakref.ref, cores))
        for core in cores:
            self._watch(core, dict.fromkeys(("train", "eval"), self._core_mode_set))
        for model in (*self.models, *wrappers):
            self._watch(model, events)

    def _cores_of(self, model: Any) -> Iterator[Any]:
        weights = self._stepper.state.entries.keys() & map(id, model.parameters())
        for child in model.children():
            if weights and weights.issubset(map(id, child.parameters())):
                yield from (child, *self._cores_of(child))

    def _watch(self, model: Any, events: Mapping[str, Callable[[], None]]) -> None:
        for name in (name for name in (*events, *SAVING) if hasattr(type(model), name)):
            method = vars(model).get(name)
            if not isinstance(method, _Watched):
                method = vars(model)[name] = _Watched(model, name, method)
            # Optimizers of other weights stay, as a generator's beside a critic's.
            method.followers = {f: own for f, own in method.followers.items() if not self._overlaps(f)}
            method.followers[self] = events.get(name)

    def _overlaps(self, other: "Follower") -> bool:
        return other is self or not self._stepper.state.entries.keys().isdisjoint(other._stepper.state.entries)

    # What the bridge calls

    def train(self) -> None:
        self.is_driven = self._is_announced = True
        self._train()

    def before_step(self) -> None:
        self.modes.check_can_step()
        if not (self.is_driven or self._sample or self._trains()):
            self._warn(NO_MODEL)

    def after_step(self, weights: list[Tensor], gradients: list[Any]) -> None:
        self._announced_steps = self._announced_steps + 1 if self._is_announced else 0
        self._is_announced, backend = False, self._stepper.state.backend
        if weights is not self._by_size[0]:
            self._by_size = weights, sorted(range(len(weights)), key=lambda place: math.prod(weights[place].shape))
        weight = next((weights[place] for place in self._by_size[1] if gradients[place] is not None), None)
        if weight is not None and backend:
            self._sample = weight, backend.copy(weight)

    def saved(self) -> tuple[str, dict[Any, Tensor]]:
        if not self.models:
            self.warn_if_training()
        return self.modes.saved()

    def load(self, mode: str, values: Mapping[Any, Tensor]) -> None:
        self._sample = None
        self.modes.load(mode, values, self._trains() or not self.models)

    # What the model calls

    def before_saving(self) -> None:
        has_been_evaluated = not self._trains()
        if has_been_evaluated or (self._announced_steps >= RELIABLE_STEPS and not self._is_announced):
            self._evaluate()
        self.warn_if_training()

    def warn_if_training(self) -> None:
        if self._holds_y() and (not self.is_eager() or self._is_unchanged()):
            self._warn(SAVES_TRAINING_WEIGHTS)

    def _mode_set(self) -> None:
        if self._trains():
            self._batch_begun()
        else:
            self._evaluate()

    def _core_mode_set(self) -> None:
        modes = [core.training for reference in self._cores if (core := reference()) is not None]
        if not all(modes):
            self._evaluate()
        elif modes:
            self._batch_begun()

    def _batch_begun(self) -> None:
        self._is_announced = True
        if self.modes.mode in (TRAINING, FOLLOWING) and self.is_eager():
            self._train()

    def _train(self) -> None:
        # Only after the optimizer's `eval` is a changed weight turned into training weights.
        was_evaluating = self.modes.mode == EVALUATING
        self.modes.train()
        if self._sample and was_evaluating and (backend := self._stepper.state.backend):
            self._sample = self._sample[0], backend.copy(self._sample[0])

    def _evaluate(self) -> None:
        if self._holds_y() and self.is_eager():
            if self._is_unchanged():
                self.modes.evaluate(FOLLOWING)
            else:
                self._warn(CHANGED)

    def _trains(self) -> bool:
        return any(model.training for model in self.models)

    def _holds_y(self) -> bool:
        is_training = self.modes.mode == TRAINING and not self._stepper.averages_are_in
        return is_training and any(self._stepper.state.saved(entry).count for entry in self.modes.entries())

    def _is_unchanged(self) -> bool:
        return self._sample is None or self.modes.are_equal(*self._sample)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


class _Watched:
    """A method of one model. It keeps the followers alive, since a model may be evaluated after its trainer is gone."""

    def __init__(self, model: Any, name: str, hidden: Any) -> None:
        self._model, self.__name__, self._hidden = weakref.ref(model), name, hidden
        self.followers: dict[Follower, Callable[[], None] | None] = {}

    @property
    def __wrapped__(self) -> Any:
        model = self._model()
        return self._hidden or functools.partial(getattr(type(model), self.__name__), model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for follower in self.followers if self.__name__ in SAVING else ():
            follower.before_saving()
        result = self.__wrapped__(*args, **kwargs)
        for event in filter(None, self.followers.values()):
            event()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._for_copy(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._for_copy(),)

    def _for_copy(self) -> Any:
        for follower in self.followers:
            follower.warn_if_training()
        return self.__wrapped__
