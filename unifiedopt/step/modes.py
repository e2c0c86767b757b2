"""Schedule-free's two sets of weights behind a bridge's `train()` and `eval()`.

Gradients are taken at y, and a model is evaluated at x. While the weights hold x, y is kept here, so that an
evaluation changes no bit of the run, and workers that evaluate stay equal to those that do not.
"""

import contextlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from unifiedopt.adapters.math import HOST, Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step import interrupts
from unifiedopt.step.averaging import evaluation_of, has_evaluation
from unifiedopt.step.state import Entry
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.checks import WORKING_DTYPES

TRAINING, EVALUATING, FOLLOWING = MODES = "training", "evaluating", "following"
"""In the last two the weights hold x: after the optimizer's `eval()`, or because their model was evaluated or saved."""


class Held(NamedTuple):
    weight: Tensor
    y: Tensor | None
    """None if a loaded state did not have it."""
    values: dict[str, Any] | None
    """The options that gave x. None after a load."""


class Modes:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self.mode = stepper, TRAINING
        self._held: list[Held] = []
        """In training mode only from a load until the next step, since the model may yet be loaded with x."""

    def swapped(self) -> set[int]:
        """The ids of the weights that hold x."""
        return set() if self.mode == TRAINING else {id(held.weight) for held in self._held}

    def entries(self) -> list[Entry]:
        return [entry for entry in self._stepper.state.entries.values() if has_evaluation(self._stepper, entry)]

    def check_training(self) -> None:
        if self.mode != TRAINING:
            cause = "" if self.mode == EVALUATING else ", as its model was evaluated or saved"
            raise UnsupportedError(
                f"this schedule-free optimizer is in eval mode{cause}, so the weights are not those that it trains; "
                "call the train() of its bridge before the forward pass"
            )

    def check_can_step(self) -> None:
        self.check_training()
        if self._held and self._settle():
            raise UnsupportedError(
                "the model was loaded with schedule-free's evaluation weights, and these gradients were taken there; "
                "call the optimizer's train() after loading both. The training weights are back now"
            )

    def evaluate(self, mode: str = EVALUATING) -> None:
        """Inside `opt.averaged`, this and `train` leave the weights to that block."""
        stepper = self._stepper
        if stepper.averages_are_in or self.mode == EVALUATING:
            return
        if self.mode == TRAINING:
            stepper.check_whole()
            self._settle()
            entries = self.entries()
            with self._writing([entry.weight for entry in entries]) as backend:
                held = [Held(e.weight, backend.copy(e.weight), self._options(e)) for e in entries]
                self._held, self.mode = held, mode if held else TRAINING  # a failure below leaves the way back open
                for entry, one in zip(entries, held):
                    backend.write(entry.weight, evaluation_of(stepper, entry, one.y))
        if mode == EVALUATING:
            self.mode = mode

    def train(self) -> None:
        if self._stepper.averages_are_in:
            return
        if self.mode == TRAINING:
            self._settle()
            return
        with self._writing([held.weight for held in self._held]) as backend:
            for held in self._held:
                backend.write(held.weight, self._training_value(held))
            self._held, self.mode = [], TRAINING

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A block in which the weights hold y."""
        mode = self.mode
        self.train()
        try:
            yield
        finally:
            if mode != TRAINING:
                self.evaluate(mode)

    def saved(self) -> tuple[str, dict[Entry, Tensor]]:
        """The mode and a copy of y, for a trainer's state dict. With these, the model may be saved with x or y."""
        stepper, held = self._stepper, {id(one.weight): one for one in self._held}

        def y(entry: Entry) -> Tensor:
            one = held.get(id(entry.weight))
            if one and (self.mode != TRAINING or self._holds_x(one)):
                return one.y if stepper.averages_are_in and one.y is not None else self._training_value(one)
            return stepper.trained_values.get(entry, entry.weight)

        mode, backend = (
            FOLLOWING if self.mode == TRAINING and stepper.averages_are_in else self.mode,
            stepper.state.backend,
        )
        return mode, {entry: backend.copy(y(entry)) for entry in self.entries() if backend}

    def load(self, mode: str, values: Mapping[Entry, Tensor], model_trains: bool) -> None:
        """The inverse of `saved`, once the state is in place. The model may be loaded before or after."""
        self._held = [Held(entry.weight, self._beside(entry, values.get(entry)), None) for entry in self.entries()]
        self.mode = TRAINING if mode == FOLLOWING and not self._held else mode
        if self.mode == TRAINING or (mode == FOLLOWING and model_trains and all(map(self._holds_x, self._held))):
            self.mode = TRAINING
            self._settle(keeps=True)

    def _beside(self, entry: Entry, value: Tensor | None) -> Tensor | None:
        if value is None or not (backend := self._stepper.state.backend):
            return None
        return backend.write(backend.copy(entry.weight), backend.math.cast(value, backend.describe(entry.weight).dtype))

    def _settle(self, keeps: bool = False) -> bool:
        """After a load, put y in place of x wherever the model has come with that. True if it had."""
        if not self._held:
            return False
        wrong = [held for held in self._held if self._holds_x(held) and not self.are_equal(held.weight, held.y)]
        with self._writing([held.weight for held in wrong]) as backend:
            for held in wrong:
                backend.write(held.weight, held.y)
            self._held = self._held if keeps else []
        return bool(wrong)

    def _holds_x(self, held: Held) -> bool:
        if held.y is None or not (entry := self._entry(held)):
            return False
        return self.are_equal(held.weight, evaluation_of(self._stepper, entry, held.y, held.values))

    def _training_value(self, held: Held) -> Tensor:
        """y, unless the user has changed the weight in eval mode."""
        backend, entry = self._stepper.state.backend, self._entry(held)
        assert backend
        weight = backend.read(held.weight)
        if not entry:
            return weight if held.y is None else held.y
        if held.y is not None and (self.are_equal(weight, held.y) or self._holds_x(held)):
            return held.y
        if self.mode == FOLLOWING and held.values is not None:  # it may have gone to another optimizer
            return weight
        # x is linear in y and the slots, so this is the y whose x is the weight.
        recipe, stored = self._stepper.recipes.of(entry.name), backend.describe(weight).dtype
        assert recipe and recipe.rule.evaluation
        zeros = SimpleNamespace(**dict.fromkeys(entry.slots, 0.0))
        slope = float(recipe.rule.evaluation(HOST, 1.0, zeros, SimpleNamespace(**recipe.values)))
        w, x = (
            backend.math.cast(a, WORKING_DTYPES[stored]) for a in (weight, evaluation_of(self._stepper, entry, weight))
        )
        return backend.math.cast(w + (w - x) / slope, stored)

    def _entry(self, held: Held) -> Entry | None:
        entry = self._stepper.state.entries.get(id(held.weight))
        return entry if entry and has_evaluation(self._stepper, entry) else None

    def _options(self, entry: Entry) -> dict[str, Any] | None:
        recipe = self._stepper.recipes.of(entry.name)
        return recipe.values if recipe else None

    def are_equal(self, weight: Tensor, value: Tensor) -> bool:
        backend = self._stepper.state.backend
        assert backend
        spec = backend.describe(weight)
        if backend.describe(value)[:3] != spec[:3]:  # the model has been moved or converted
            return spec.shape == tuple(value.shape) and self.are_equal(
                weight, backend.write(backend.copy(weight), value)
            )
        one, other = (backend.math.cast(backend.read(a), WORKING_DTYPES[spec.dtype]) for a in (weight, value))
        return bool((one == other).all())

    @contextlib.contextmanager
    def _writing(self, weights: list[Tensor]) -> Iterator[Any]:
        backend = self._stepper.state.backend
        with self._stepper.turns.taken(), interrupts.held():
            if backend and weights:
                backend.models.resolve(weights)
            yield backend
