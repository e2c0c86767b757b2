"""Hyperparameters under which differences show: large ε, strong decay, a changing rate, and no default number."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from unifiedopt.conformance.case import GRADIENT_SIZE, PRECISION, WEIGHT_SIZE, Case, GradientSource, Weight
from unifiedopt.conformance.observe import Place, Snapshot, observe
from unifiedopt.optimizer import Optimizer
from unifiedopt.options import BELOW_ONE, UP_TO_ONE, Number, Option
from unifiedopt.schedules import CosineRestarts, ManualSteps, Product, Schedule

BY_WORD = {"epsilon": 1e-3, "accumulator": 1e-3, "trust_coefficient": 0.2}
BY_WORD |= {"lambd": 0.05, "t0": 3.0, "eta_plus": 1.15, "min_step_size": 4e-3, "max_step_size": 0.04}
"""For the options whose names hold these words, values on the scale of the cases' gradients."""
BY_NAME = {"r": 0.6, "d0": 0.016, "shift": 0.3}
"""The same for whole names. A float32 weight resolves a step of this d₀, and d grows but does not run away.
Under a small shift, SOAP's bases magnify float32's rounding up to its bound wherever two eigenvalues cross."""
SECOND_VALUES: dict[str, float] = {"warmup_steps": 7, "precondition_frequency": 4, "max_precondition_dim": 3}
SECOND_VALUES |= {"shampoo_beta": 0.8, "beta_3": 0.9, "growth_rate": 1.05}
"""What is tried beside the default, where that is a count or None."""
APART = (PRECISION, "normuon", "row_beta", "adam_rate_multiplier")
"""These have cases of their own, as have the options that route weights."""
DECAY_PER_STEP = 0.01
FIRST_STEPS, FIRST_CHANGE = 4, 0.2 * WEIGHT_SIZE

T = TypeVar("T")


def once_a_rule(function: Callable[[type[Optimizer]], T]) -> Callable[[type[Optimizer]], T]:
    """`functools.cache`, whose own signature mypy does not accept a class for."""
    return functools.cache(function)  # type: ignore[return-value]


def own_options(rule: type[Optimizer]) -> dict[str, Option]:
    """Those that the variants try."""
    shared_or_apart = (*Optimizer.options, *APART)
    return {name: one for name, one in rule.options.items() if name not in shared_or_apart and not one.routes}


def telling_numbers(rule: type[Optimizer]) -> dict[str, float]:
    """A value other than 0 and the default for each of the rule's own real numbers. No two are equal."""
    numbers = {}
    for place, (name, declared) in enumerate(own_options(rule).items()):
        check, default = declared.check, declared.default
        by_word = [value for word, value in BY_WORD.items() if word in name and _accepts(declared, value)]
        if name in BY_NAME and _accepts(declared, BY_NAME[name]):
            numbers[name] = BY_NAME[name]
        elif by_word:
            numbers[name] = by_word[0] * (1 + place / 8)
        elif check in (BELOW_ONE, UP_TO_ONE):
            numbers[name] = abs((default or 0.9) - 0.02 - place / 256)
        elif isinstance(check, Number) and not check.whole:
            value = 0.75 * default or 0.01 * (1 + place / 8)
            numbers[name] = value if _accepts(declared, value) else default
    return {name: float(f"{value:.4g}") for name, value in numbers.items()}


def second_values(rule: type[Optimizer]) -> dict[str, float]:
    others = {name: one for name, one in own_options(rule).items() if name not in telling_numbers(rule)}
    return {name: value for name, value in SECOND_VALUES.items() if name in others and _accepts(others[name], value)}


def strong_decay(mode: str, rate: float) -> float:
    """A λ that weighs as much as the gradients do."""
    if mode == "l2":
        return GRADIENT_SIZE / WEIGHT_SIZE
    return DECAY_PER_STEP if mode == "unscaled" else DECAY_PER_STEP / rate


def changing(rate: float) -> Schedule:
    """A rate that changes in every step, jumps once, and is once 0, which native kernels are apt to get wrong."""
    return Product([CosineRestarts(rate, 5, final_fraction=0.3), ManualSteps([5, 6, 9, 10], [1, 8, 1, 0, 1])])


@once_a_rule
def telling_rate(rule: type[Optimizer]) -> float:
    """A rate that soon moves a weight by a fair part of its size, so that rounding stays small beside the move."""
    trial_rate = 2.0**-7
    options = telling_numbers(rule) | {"learning_rate": trial_rate, "weight_decay": 0.0}
    moved = float(np.abs(outcome(rule, options, GradientSource().shape, FIRST_STEPS)[Place("w", "weight")]).max())
    return trial_rate * 2.0 ** round(math.log2(FIRST_CHANGE / moved)) if 0 < moved < math.inf else trial_rate


def outcome(rule: type[Optimizer], options: Mapping[str, Any], shape: tuple[int, ...], steps: int) -> Snapshot:
    """The change and the state of one weight, named "w", after `steps` steps of the reference engine."""
    case = Case("probe", rule, options, (Weight("w", GradientSource(shape)),), steps)
    return observe(case, "numpy", "reference", [steps]).snapshots[steps]


def _accepts(declared: Option, value: float) -> bool:
    try:
        declared.check(declared.name, value)
    except (TypeError, ValueError):
        return False
    return True
