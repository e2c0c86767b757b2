"""Schedule-free's two sets of weights in a Keras model: y while it trains, and x wherever it is evaluated or saved.

Keras tells an optimizer only of the end of `fit`, so the model gets attributes that hide some methods of its class.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import warn
from unifiedopt.optimizer import stepper_of
from unifiedopt.program.slots import STAGE_SLOTS
from unifiedopt.step.averaging import has_evaluation
from unifiedopt.step.modes import EVALUATING, TRAINING, Modes
from unifiedopt.step.state import Entry
from unifiedopt.step.stepper import Stepper

from .owners import optimizers_of

AT_X = "evaluate", "predict", "test_on_batch", "predict_on_batch", "save", "save_weights", "load_weights", "export"
AT_X_IN_FIT = "get_weights", "set_weights"
"""Callbacks keep the best weights with these. In a custom loop they stay views of the variables."""
EPOCH_END, EPOCH_START = "_get_metrics_result_or_logs", "reset_metrics"
"""`fit` calls these around its callbacks. It is too late to add one: the first `fit` is under way when we meet it."""


class KerasModes(Modes):
    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper)
        self._step = 0
        """At which the weights got x."""
        self.idle_at: int | None = None
        """Its step when training began that may be another optimizer's. While it stays there, the weights are not y."""
        self.is_between_epochs = False
        self.evaluations = 0
        """The calls in `AT_X` that are under way."""

    def evaluate(self, mode: str = EVALUATING) -> None:
        if self._has_begun() and self.entries() and self._step != self.idle_at:
            super().evaluate(mode)

    def train(self) -> None:
        self._has_begun()
        super().train()

    def _has_begun(self) -> bool:
        """Keras builds an optimizer early, so until its first update the weights may still be replaced."""
        stepper, step = self._stepper, self._stepper.state.host_progress().step
        if self.mode != TRAINING and step != self._step:  # a step that is already traced cannot be refused
            self.forget()
            warn("a schedule-free optimizer has stepped from its evaluation weights; call its train() after fit")
        self._step, backend = step, stepper.state.backend
        for entry in () if step or stepper.averages_are_in else stepper.bridged or ():
            for name in starting_from_weight(stepper, entry):
                assert backend
                cell = entry.slots[name]
                backend.assign(cell, backend.to_numpy(entry.weight).astype(backend.describe(cell).dtype))
        return bool(step)

    def forget(self) -> None:
        """From now on the weights count as y."""
        self._held, self.mode = [], TRAINING

    def resume(self, values: dict[Entry, Tensor]) -> None:
        """The model is loaded with x, and these are y."""
        self._step = self._stepper.state.host_progress().step
        self.load(EVALUATING, values, False)

    def _beside(self, entry: Entry, value: Tensor | None) -> Tensor | None:
        return value

    def are_equal(self, weight: Tensor, value: Tensor) -> bool:
        assert (backend := self._stepper.state.backend)
        return bool(keras.ops.all(keras.ops.equal(backend.copy(weight), value)))

    @contextlib.contextmanager
    def around(self, model: Any, method: str) -> Iterator[None]:
        if method in (EPOCH_END, EPOCH_START):
            self._pass_epoch(method == EPOCH_END)
            yield
            return
        was_training = self.mode == TRAINING
        if trains := method in ("fit", "train_on_batch"):
            self.train()
            self.idle_at = None if self in _compiled_modes(model) else self._step
        elif method in AT_X or hasattr(model, "history"):
            self.evaluate()
        self.evaluations += method in AT_X
        try:
            yield
        finally:
            self.evaluations -= method in AT_X
            self.is_between_epochs &= method != "fit"
            if method == "fit" or not (was_training or trains):
                self.evaluate()
            else:
                self.train()

    def _pass_epoch(self, ends: bool) -> None:
        if not self.evaluations and (ends or self.is_between_epochs):
            self.is_between_epochs = ends
            self.evaluate() if ends else self.train()

    def warn_if_saved_at_y(self) -> None:
        stepper = self._stepper
        is_training = self.mode == TRAINING and not stepper.averages_are_in and self.entries()
        if is_training and stepper.state.host_progress().step not in (0, self.idle_at):
            warn(
                "the model is saved with schedule-free's training weights, which resume the run but are worse for "
                "inference; use the model's own save or save_weights, or call the optimizer's eval() first"
            )


def starting_from_weight(stepper: Stepper, entry: Entry) -> list[str]:
    """Those of the rule's slots, such as schedule-free's z."""
    recipe = stepper.recipes.of(entry.name)
    slots = recipe.slots(*entry.spec[:2]) if recipe and entry.spec else {}
    return [name for name, slot in slots.items() if slot.initial is None and name not in STAGE_SLOTS]


def follow(stepper: Stepper, models: Sequence[Any]) -> KerasModes:
    modes = stepper.modes = stepper.modes if isinstance(stepper.modes, KerasModes) else KerasModes(stepper)
    if not models and any(has_evaluation(stepper, entry) for entry in stepper.bridged or ()):
        warn(
            "this schedule-free optimizer's variables are in no keras.Model, so it cannot see when they are evaluated "
            "or saved; call its eval() before that, and its train() before the next step"
        )
    for model in models:
        followers = vars(model).setdefault("_schedule_free", _Followers())
        followers.modes = [*(other for other in followers.modes if other is not modes), modes]
        for name in (*AT_X, *AT_X_IN_FIT, "fit", "train_on_batch", "compile", EPOCH_END, EPOCH_START):
            if (method := getattr(model, name, None)) and not getattr(method, "is_followed", False):
                vars(model)[name] = followers.watching(model, name, method)
    return modes


class _Followers:
    """Those of one model. They are in an object of their own, since Keras would walk into a list."""

    def __init__(self) -> None:
        self.modes: list[KerasModes] = []

    def watching(self, model: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                if name == "compile":
                    stack.callback(self._compiled, model, _compiled_modes(model))
                for modes in self.modes if name != "compile" else ():
                    stack.enter_context(modes.around(model, name))
                return method(*args, **kwargs)

        vars(watched)["is_followed"] = True
        return watched

    def _compiled(self, model: Any, before: list[Any]) -> None:
        """Another optimizer starts from x, and the last one has no say in this model any more."""
        for modes in [one for one in self.modes if one in before and one not in _compiled_modes(model)]:
            modes.evaluate()
            self.modes.remove(modes)


def _compiled_modes(model: Any) -> list[Any]:
    return [stepper_of(one.unified).modes for one in optimizers_of(model) if hasattr(one, "unified")]
