"""The runs that measure how far two sides drift apart."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.diagnosis.sides import Side
from unifiedopt.errors import InvalidValueError
from unifiedopt.rules import Muon
from unifiedopt.schedules import Schedule
from unifiedopt.shared_options import overridden

STEPS = 40
HALVING_STEPS = 10
GRADIENT_SIZES = (1.0, 1e-3, 1e-6)
"""Gradients of size 1 at a constant rate hide nearly every difference."""
AGREEMENT = 1e-9
LONGEST_WINDOW = 100
LAST_STEP = 10_000_000


class Trial(NamedTuple):
    gradient_size: float
    halving: bool

    def __str__(self) -> str:
        return f"gradients of {self.gradient_size:g}, {'halving' if self.halving else 'steady'} rate"


TRIALS = tuple(Trial(size, halving) for halving in (False, True) for size in GRADIENT_SIZES)


@dataclass(frozen=True)
class Drift:
    """max|Δ₁ − Δ₂| / max(|Δ₁|, |Δ₂|) for the change Δ of a weight, in each trial."""

    by_trial: dict[Trial, float]

    @property
    def worst(self) -> float:
        return max(self.by_trial.values())

    @property
    def ordinary(self) -> float:
        """With gradients of size 1 at a steady rate."""
        return self.by_trial[TRIALS[0]]

    @property
    def steady(self) -> float:
        """The worst while the rate is left alone."""
        return max(drift for trial, drift in self.by_trial.items() if not trial.halving)

    @property
    def where(self) -> Trial:
        """The first trial that comes near the worst."""
        return next(trial for trial, drift in self.by_trial.items() if drift >= 0.99 * self.worst)

    def __or__(self, other: "Drift") -> "Drift":
        return Drift({trial: max(drift, other.by_trial[trial]) for trial, drift in self.by_trial.items()})


def _stride(rates: list[Any]) -> int:
    """The n at which reading two schedules at every n-th step brings their first difference into a trial."""
    if any(callable(rate) and not isinstance(rate, Schedule) for rate in rates):
        return 1  # a function may be slow, or refuse a late step
    if len(rates) > 1 and any(map(callable, rates)):
        for step in np.unique(np.geomspace(1, LAST_STEP, 300).astype(int)).tolist():
            first, second = (rate(step) if callable(rate) else rate for rate in rates)
            if not math.isclose(first, second, rel_tol=AGREEMENT):
                return int(math.ceil(2 * step / STEPS))
    return 1


class Bench:
    """Fixed weights and gradients. Every run sees the same ones, so a drift comes from the formula alone."""

    def __init__(self, *sides: Side) -> None:
        window = max(side.settings["accumulate_steps"] for side in sides)
        if window > LONGEST_WINDOW:
            raise InvalidValueError(f"diff takes accumulate_steps up to {LONGEST_WINDOW}, got {window}")
        self.steps = max(STEPS, window * (HALVING_STEPS + 2))
        self.stride = _stride([side.settings["learning_rate"] for side in sides])
        if any(issubclass(side.rule, Muon) for side in sides):
            # Muon hands weights that are not matrices to another rule.
            parts = math.lcm(*(count for side in sides for _, count in side.settings.get("split", ())))
            shapes: list[tuple[int, ...]] = [(6 * parts, 4 * parts), (3 * parts, 5 * parts)]
        else:
            shapes = [(6, 4), (4,), (5, 2, 3)] if any(side.rule.uses_shape for side in sides) else [(6, 4)]
        random = np.random.RandomState(0)  # its stream is the same in every version of NumPy
        self.weights = [random.normal(size=shape) for shape in shapes]
        self.gradients = [
            [0.95 ** (step * STEPS / self.steps) * random.normal(size=shape) for shape in shapes]
            for step in range(self.steps)
        ]
        self._runs: list[tuple[Side, dict[Trial, list[Array]]]] = []

    def drift(self, a: Side, b: Side) -> Drift:
        first, second = self.weight_changes(a), self.weight_changes(b)
        return Drift({trial: max(map(self.distance, first[trial], second[trial])) for trial in TRIALS})

    def distance(self, a: Array, b: Array) -> float:
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            return 0.0 if np.array_equal(a, b, equal_nan=True) else math.inf
        gap, size = float(np.abs(a - b).max()), max(float(np.abs(a).max()), float(np.abs(b).max()))
        rounding = self.steps * 1e-15  # on weights near 1; beside a tiny change, it would pass for a drift
        return gap / size if gap > max(rounding, AGREEMENT * size) else 0.0

    def weight_changes(self, side: Side) -> dict[Trial, list[Array]]:
        """The change of each weight, then that of the average that is evaluated (or of the weight again)."""
        known = next((run for other, run in self._runs if other == side), None)
        if known is None:
            with registry.use_backend("numpy"), np.errstate(all="ignore"):
                known = self._run(side, halving=False) | self._run(side, halving=True)
            self._runs.append((side, known))
        return known

    def _run(self, side: Side, halving: bool) -> dict[Trial, list[Array]]:
        given: Any = side.settings["learning_rate"]

        def rate(step: int) -> float:
            halvings = step // HALVING_STEPS if halving else 0
            return float(given(step * self.stride) if callable(given) else given) * 0.5**halvings

        changes = {"engine": "reference", "learning_rate": rate, "ema_decay": side.settings["ema_decay"]}
        settings = overridden(side.in_float32().settings, changes)
        runs = {}
        # Where nothing ties weights together, a single optimizer can serve all sizes.
        is_tied = settings["global_clip_norm"] or side.rule.sums_over_weights()
        for sizes in [[size] for size in GRADIENT_SIZES] if is_tied else [GRADIENT_SIZES]:
            optimizer = side.rule(**settings)
            weights = [weight.copy() for _ in sizes for weight in self.weights]
            for gradients in self.gradients:
                optimizer.apply_gradients([size * gradient for size in sizes for gradient in gradients], weights)
            averages = weights
            if optimizer.ema_decay is not None or side.rule.evaluation:
                with optimizer.averaged(weights) as averaged:
                    averages = [average.copy() for average in averaged]
            count = len(self.weights)
            for index, size in enumerate(sizes):
                ends = [*weights[index * count :][:count], *averages[index * count :][:count]]
                runs[Trial(size, halving)] = [end - start for end, start in zip(ends, 2 * self.weights)]
        return runs
