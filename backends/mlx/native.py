"""The classes of `mlx.optimizers`, one weight at a time, with our slots as their state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx import optimizers

from unifiedopt import rules
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.engines.native import NativeKernel
from unifiedopt.interop import mappings
from unifiedopt.interop.takeover.natives import NATIVES
from unifiedopt.program.stages import Hyper
from unifiedopt.rules.adafactor import decays_with_the_step, factored_axes
from unifiedopt.rules.muon import gets_adam
from unifiedopt.rules.parts import product_dtype

from .math import DTYPES

OPTIONS = frozenset({"bias_correction", "dampening", "other_ranks", "relative_decay"})
MUON_EPSILON = 1e-7


class Wrapping(NamedTuple):
    name: str
    arguments: Callable[[Hyper], tuple[Any, ...]]
    """Those of the class in this step, the rate first."""
    maps: Callable[[Hyper], bool] = lambda h: True


def _adam(h: Hyper) -> tuple[Any, ...]:
    """The corrections go into η and ε, since MLX would compute them in float32."""
    rate, epsilon = mappings.uncorrected_adam(h) if getattr(h, "bias_correction", True) else (h.lr, h.epsilon)
    return rate, (h.beta_1, h.beta_2), epsilon


def _adamax(h: Hyper) -> tuple[Any, ...]:
    return h.lr / mappings.corrections(h)[0] if h.bias_correction else h.lr, (h.beta_1, h.beta_2), h.epsilon


def _sgd(h: Hyper) -> tuple[Any, ...]:
    dampening = h.dampening if h.dampens_first_step or h.t > 1 else 0.0
    return h.lr, h.momentum, 0.0, dampening, bool(h.nesterov and h.momentum)


def _adafactor(h: Hyper) -> tuple[Any, ...]:
    rate = min(h.lr, h.t**-0.5) if h.relative_step else h.lr
    epsilon = float(np.finfo(h.dtype).eps) if h.epsilon_1 == "machine" else h.epsilon_1
    decay = h.weight_decay * decays_with_the_step(h)
    return rate, (epsilon, h.epsilon_2), h.clip_threshold, h.beta_2_decay, None, decay, True, False


def _adafactor_maps(h: Hyper) -> bool:
    rank, sees_the_same_weight = len(h.shape), h.size_after_decay or not h.rule.decay_strength(h)
    factors_alike = factored_axes(h) == ((rank - 2, rank - 1) if rank > 1 else None)
    return h.epsilon_mode == "added" and factors_alike and sees_the_same_weight and 0 not in h.shape


def _muon_maps(h: Hyper) -> bool:
    formula = h.momentum_mode, h.epsilon_mode, h.step_scale
    is_ours = formula == ("average", "added", "rows_over_columns") and product_dtype(h) == h.dtype
    return is_ours and not gets_adam(h) and 0 not in h.shape and h.epsilon


def _epsilon_is_outside(h: Hyper) -> bool:
    return h.epsilon > 0 and h.epsilon_mode != "inside_root"  # type: ignore[no-any-return]


ADAM = Wrapping("Adam", _adam, lambda h: not mappings.has_amsgrad(h))
WRAPPINGS: dict[Any, Wrapping] = {
    rules.SGD.update: Wrapping(
        "SGD", _sgd, lambda h: not (h.momentum and (h.rate_in_buffer or h.nesterov * h.dampening))
    ),
    rules.Adagrad.update: Wrapping("Adagrad", lambda h: (h.lr, h.epsilon), _epsilon_is_outside),
    rules.Adadelta.update: Wrapping("AdaDelta", lambda h: (h.lr, h.rho, h.epsilon), lambda h: h.epsilon > 0),
    rules.RMSprop.update: Wrapping(
        "RMSprop",
        lambda h: (h.lr, h.rho, h.epsilon),
        lambda h: _epsilon_is_outside(h) and not (h.momentum or h.centered),
    ),
    rules.Adam.update: ADAM,
    rules.RAdam.update: ADAM,
    rules.Adamax.update: Wrapping("Adamax", _adamax, lambda h: h.epsilon_mode == "on_divisor" or not h.epsilon),
    rules.Lion.update: Wrapping("Lion", lambda h: (h.lr, (h.beta_1, h.beta_2))),
    rules.Adafactor.update: Wrapping("Adafactor", _adafactor, _adafactor_maps),
    rules.Muon.update: Wrapping("Muon", lambda h: (h.lr, h.momentum, 0.0, h.nesterov, h.ns_steps), _muon_maps),
}


class MlxKernel(NativeKernel):
    decays = False

    def __init__(self, wrapping: Wrapping) -> None:
        self.name, self._wrapping = f"mlx.optimizers.{wrapping.name}", wrapping
        self.rounds_hyperparameters = wrapping.name == "Muon"  # `mx.addmm` takes its factors as float32

    def is_exact(self, h: Hyper) -> bool:
        return mappings.is_adam_step(h) and (h.rule.update is not rules.Lion.update or max(h.beta_1, h.beta_2) < 1)

    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        name, arguments = self._wrapping.name, self._wrapping.arguments(h)
        optimizer = getattr(optimizers, name)(*arguments)
        optimizer.state.update(
            learning_rate=mx.array(arguments[0], DTYPES[h.dtype]), step=mx.array(h.t, DTYPES[h.dtype])
        )
        # Muon's ε is fixed, so the gradient and the buffer are scaled to it. Vectors are not divided by their norm.
        scale = MUON_EPSILON / h.epsilon if name == "Muon" and len(h.shape) > 1 else 1.0
        updated = []
        for weight, gradient, own in zip(weights, gradients, slots):
            state: Slots = {}
            optimizer.init_single(weight, state)
            fields = {
                field: slot for field, slot in NATIVES["mlx"][name].slots.items() if field in state and slot in own
            }
            state |= {field: _times(scale, own[slot]).reshape(state[field].shape) for field, slot in fields.items()}
            new = optimizer.apply_single(_times(scale, gradient), weight, state)
            updated.append(mx.where(mx.isnan(state["m"]), mx.nan, new) if name == "Lion" else new)  # see `Math.sign`
            own |= {slot: _times(1 / scale, state[field]).reshape(own[slot].shape) for field, slot in fields.items()}
        return updated


def _times(factor: float, x: Tensor) -> Tensor:
    return x if factor == 1 else factor * x


def find_kernel(h: Hyper) -> NativeKernel | None:
    wrapping = WRAPPINGS.get(h.rule.update)
    return MlxKernel(wrapping) if wrapping and wrapping.maps(h) else None
