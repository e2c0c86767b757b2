"""Exact conversions between a rule's variants and the forms that the frameworks' kernels compute."""

import functools
import math
from typing import NamedTuple

import numpy as np

from unifiedopt.adapters.math import HOST
from unifiedopt.program.stages import Hyper
from unifiedopt.rules.adam import Adam, RAdam, rectification
from unifiedopt.rules.adaptive import Adagrad, RMSprop, epsilon_is_inside_root
from unifiedopt.rules.ftrl import Ftrl
from unifiedopt.rules.parts import bias_correction

SMALLEST_DIVISOR = 1e-12
"""State that is divided by a smaller rate could leave the range of float32."""


class Conversion(NamedTuple):
    """The kernel's state is `factor * slot + offset`. The slot holds that only during the call."""

    slot: str
    factor: float = 1.0
    offset: float = 0.0


def corrections(h: Hyper) -> tuple[float, float]:
    return float(bias_correction(HOST, h.beta_1, h.t)), float(bias_correction(HOST, h.beta_2, h.t))


def epsilon_after_correction(h: Hyper) -> float:
    return float(h.epsilon / math.sqrt(corrections(h)[1]) if h.epsilon_mode == "before_correction" else h.epsilon)


def epsilon_before_correction(h: Hyper) -> float:
    return epsilon_after_correction(h) * math.sqrt(corrections(h)[1])


def adam_rate(h: Hyper) -> float:
    """The rate at which Adam takes this step. RAdam is Adam at a lower rate, once it has begun to adapt."""
    return float(h.lr * rectification(HOST, h)[1] if h.rule.update is RAdam.update else h.lr)


def uncorrected_adam(h: Hyper) -> tuple[float, float]:
    """η and ε for ηm / (√v + ε). This keeps the bias corrections out of a float32 kernel."""
    c1, c2 = corrections(h)
    return adam_rate(h) * math.sqrt(c2) / c1, epsilon_before_correction(h)


def is_adam_step(h: Hyper) -> bool:
    return h.rule.update is not RAdam.update or bool(rectification(HOST, h)[0])


def has_amsgrad(h: Hyper) -> bool:
    return h.rule.update is Adam.update and bool(h.amsgrad)


def momentum_product(h: Hyper) -> float:
    """Nadam's μ₁⋯μₜ₋₁."""
    return float(h.mu_product if h.momentum_warmup else h.beta_1 ** (h.t - 1))


def adagrad_epsilon(h: Hyper) -> float:
    """What is left outside the root after `conversion`."""
    return 0.0 if h.epsilon_mode == "inside_root" else float(h.epsilon)


def ftrl_l2(h: Hyper) -> float:
    """λ₂ for a kernel that has no β."""
    return float(h.l2 + h.beta / (2 * h.lr))


def ftrl_maps(h: Hyper) -> bool:
    """The kernels move a coordinate that has no gradient, and give 0/0 if nothing keeps its divisor from 0."""
    return not h.skip_zero_gradients and bool(h.initial_accumulator_value or h.l2 or h.beta)


def rmsprop_maps(h: Hyper, inside_root: bool) -> bool:
    """No framework floors the centered variance, so they all give NaN on a steady gradient."""
    return not h.centered and (not h.epsilon or epsilon_is_inside_root(h) == inside_root)


def conversion(h: Hyper, rate_in_buffer: bool) -> Conversion | None:
    """For kernels with Adagrad's ε outside the root, AMSGrad's maximum of v, and RMSprop's rate as given."""
    if h.rule.update is Adagrad.update and h.epsilon_mode == "inside_root":
        return Conversion("a", offset=h.epsilon)
    if has_amsgrad(h) and h.amsgrad_mode == "corrected":
        return Conversion("v_max", corrections(h)[1])
    if h.rule.update is RMSprop.update and h.momentum and h.rate_in_buffer != rate_in_buffer:
        rate = max(h.lr, SMALLEST_DIVISOR)
        return Conversion("b", rate if rate_in_buffer else 1 / rate)
    return None


def holds(h: Hyper, rate_in_buffer: bool) -> bool:
    """Whether this step's rate is large enough for the mappings that divide by it."""
    if h.lr > SMALLEST_DIVISOR:
        return True
    change = conversion(h, rate_in_buffer)
    return h.rule.update is not Ftrl.update and not (change and change.slot == "b")


def decay_terms(h: Hyper) -> tuple[float, float]:
    """a and b of g ← g + aw and w ← w − bw."""
    mode, strength = h.weight_decay_mode, h.weight_decay
    return strength * (mode == "l2"), strength * {"decoupled": h.lr, "unscaled": 1.0}.get(mode, 0.0)


def survives_float32(h: Hyper) -> bool:
    """Whether rounding the hyperparameters to float32 keeps the result within 2e-5."""
    decays = tuple(getattr(h, name, 0.0) for name in ("beta_1", "beta_2", "rho", "momentum"))
    return _survive(decays, getattr(h, "epsilon", 0.0))


@functools.lru_cache(maxsize=256)
def _survive(decays: tuple[float, ...], epsilon: float) -> bool:
    # A decay acts through its distance from 1: 0.999 is off by 1.3e-5 of that, and 0.9999 by 1.7e-4.
    close = all(abs(float(np.float32(decay)) - decay) <= 1.5e-5 * (1 - decay) for decay in decays)
    return close and (not epsilon or 1e-36 < epsilon < 1e36)
