"""Faulty native kernels for the NumPy backend, to show that the suite notices them."""

import copy
from types import SimpleNamespace

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Math, Mixed
from unifiedopt.engines.native import NativeKernel
from unifiedopt.program import stages


class Kernel(NativeKernel):
    """Computes each step with `fault(xp, arrays, h)`, which returns the arrays that change."""

    name = "faulty"

    def __init__(self, fault, rounds=False):
        self.fault, self.rounds_hyperparameters = fault, rounds

    def step(self, weights, gradients, slots, h):
        for weight, gradient, state in zip(weights, gradients, slots):
            arrays = state | {"weight": weight, "gradient": gradient}
            # The gradient is clipped already.
            bare = changed(
                h, accumulate_steps=1, gradient_scale=None, clip_value=None, clip_norm=None, global_clip_norm=None
            )
            with np.errstate(all="ignore"):
                new = self.fault(Mixed(Math(np), weight.dtype.type), copy.deepcopy(arrays), bare)
                for name, value in new.items():
                    arrays[name][...] = value
        return weights


def install(fault, rounds=False, assign=setattr):
    assign(type(registry.load("numpy")), "native", lambda self, h, weights: Kernel(fault, rounds))


def changed(h, **changes):
    h = copy.copy(h)
    vars(h).update(changes)
    return h


faultless = stages.update


def epsilon_moved(xp, arrays, h):
    """From outside the root to inside it: √(v + ε) for √v + ε."""
    moved = SimpleNamespace(**{name: getattr(xp, name) for name in ("maximum", "expm1", "log", "exp", "power")})
    moved.norm, moved.where, moved.minimum = xp.norm, xp.where, xp.minimum
    moved.sqrt = lambda x: xp.sqrt(x + h.epsilon if np.ndim(x) else x)
    return stages.update(moved, arrays, changed(h, epsilon=0.0))


def decay_swapped(xp, arrays, h):
    """The weight decays after the step, not before it."""
    if h.weight_decay_mode not in ("decoupled", "unscaled"):
        return stages.update(xp, arrays, h)
    new = stages.update(xp, arrays, changed(h, weight_decay=0.0))
    strength = h.weight_decay * (h.lr if h.weight_decay_mode == "decoupled" else 1)
    return new | {"weight": (1 - strength) * new["weight"]}


def step_off_by_one(xp, arrays, h):
    return stages.update(xp, arrays, changed(h, t=h.t + 1))


def late_drift_in_v(xp, arrays, h):
    """From step 13 on, which lies between two checkpoints, and at first in the state alone."""
    new = stages.update(xp, arrays, h)
    return new | {"v": new["v"] * (1 + 1e-7)} if h.t >= 13 else new
