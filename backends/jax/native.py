"""optax's transformations under `jax.jit`, with our slots as their state."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from unifiedopt import rules
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.engines.native import NativeKernel
from unifiedopt.interop import mappings
from unifiedopt.program.stages import Hyper
from unifiedopt.rules.adafactor import factored_axes
from unifiedopt.rules.adaptive import epsilon_is_inside_root
from unifiedopt.rules.muon import STEP_SCALES, is_matrix
from unifiedopt.rules.parts import product_dtype

LAST_COUNT = 2**31 - 3
"""optax counts in int32. Every bias correction is 1 by then."""


class Wrapping(NamedTuple):
    name: str
    chain: Callable[[Hyper, Hyper], list[Any]]
    """From the options, to branch on, and their traced numbers, to the transformations that give the step."""
    state: dict[str, str]
    """Our slot for each field of optax's state."""
    maps: Callable[[Hyper], bool] = lambda h: True
    mapped: Callable[[Hyper], dict[str, float]] = lambda h: {}
    """The numbers that differ from ours. "factor" is the ratio of optax's state to the slot `converted`."""
    converted: str = ""


def _with_momentum(h: Hyper, n: Hyper, nesterov: bool, rate_inside: bool) -> list[Any]:
    buffer, rate = [optax.trace(n.momentum, nesterov)] if h.momentum else [], [optax.scale(n.lr)]
    return rate + buffer if rate_inside else buffer + rate


def _rmsprop(h: Hyper, n: Hyper) -> list[Any]:
    scale = optax.scale_by_rms(n.rho, n.epsilon, eps_in_sqrt=epsilon_is_inside_root(h))
    return [scale, *_with_momentum(h, n, False, h.rate_in_buffer)]


def _adam(h: Hyper, n: Hyper) -> list[Any]:
    scale = optax.scale_by_amsgrad if mappings.has_amsgrad(h) else optax.scale_by_adam
    return [scale(n.beta_1, n.beta_2, n.epsilon), optax.scale(n.lr)]


def _adam_numbers(h: Hyper) -> dict[str, float]:
    raw_maximum = mappings.has_amsgrad(h) and h.amsgrad_mode == "raw"
    factor = 1 / mappings.corrections(h)[1] if raw_maximum else 1.0
    return {"lr": mappings.adam_rate(h), "epsilon": mappings.epsilon_after_correction(h), "factor": factor}


def _lamb(h: Hyper, n: Hyper) -> list[Any]:
    decay = [optax.add_decayed_weights(n.weight_decay)] if h.weight_decay_mode == "direction" else []
    ratio = [optax.scale_by_trust_ratio()] if h.adapts else []
    return [optax.scale_by_adam(n.beta_1, n.beta_2, n.epsilon), *decay, *ratio, optax.scale(n.lr)]


def _lars(h: Hyper, n: Hyper) -> list[Any]:
    ratio = [optax.scale_by_trust_ratio(trust_coefficient=n.trust_coefficient, eps=n.epsilon)] if h.adapts else []
    momentum = _with_momentum(h, n, h.nesterov, h.classic_momentum)
    return ratio + momentum if h.classic_momentum else momentum[:-1] + ratio + momentum[-1:]


def _lars_maps(h: Hyper) -> bool:
    sums_norms = h.norm_mode == "sum_of_norms" and h.classic_momentum and h.adapts
    return not (sums_norms and h.weight_decay and h.weight_decay_mode == "l2")


def _adafactor(h: Hyper, n: Hyper) -> list[Any]:
    # optax's own schedule for the average is float32.
    scale = optax.scale_by_factored_rms(
        bool(factored_axes(h)), min_dim_size_to_factor=0, epsilon=n.epsilon_1, decay_rate_fn=lambda *_: n.decay
    )
    clip, size = optax.clip_by_block_rms(n.clip_threshold), optax.scale_by_param_block_rms(n.epsilon_2)
    return [scale, clip, size, optax.scale(n.lr)]


def _adafactor_numbers(h: Hyper) -> dict[str, float]:
    return {
        "lr": min(h.lr, 1 / math.sqrt(h.t)) if h.relative_step else h.lr,
        "epsilon_1": float(np.finfo(h.dtype).eps) if h.epsilon_1 == "machine" else h.epsilon_1,
        "decay": 1 - h.t**h.beta_2_decay,
    }


def _adafactor_state(h: Hyper) -> dict[str, str] | None:
    """optax factors the two largest axes, and its rows are the means along the very largest."""
    axes, largest = factored_axes(h), np.argsort(h.shape)[-2:].tolist()
    if axes is None:
        return {"v": "v"}
    if set(axes) != set(largest):
        return None
    return {"v_row": "row", "v_col": "column"} if largest[1] == axes[1] else {"v_row": "column", "v_col": "row"}


def _muon(h: Hyper, n: Hyper) -> list[Any]:
    def axes(weights: list[Tensor]) -> list[Any]:
        return [optax.contrib.MuonDimensionNumbers()] * len(weights)

    scale = optax.contrib.scale_by_muon(
        ns_steps=h.ns_steps, beta=n.momentum, eps=n.epsilon, nesterov=h.nesterov, weight_dimension_numbers=axes
    )
    return [scale, optax.scale(n.lr * STEP_SCALES[h.step_scale](*h.shape))]


def _muon_maps(h: Hyper) -> bool:
    return bool(is_matrix(h) and h.epsilon_mode == "added" and product_dtype(h) == h.dtype)


def _muon_numbers(h: Hyper) -> dict[str, float]:
    factor = 1 - h.momentum if h.momentum_mode == "sum" else 1.0
    uncorrected = {} if h.momentum_mode == "corrected_average" else {"count": LAST_COUNT}
    return {"factor": factor, "epsilon": factor * h.epsilon} | uncorrected


MOMENTS = {"mu": "m", "nu": "v"}
ADAM = Wrapping("adam", _adam, MOMENTS | {"nu_max": "v_max"}, mapped=_adam_numbers, converted="v_max")
WRAPPINGS: dict[Any, Wrapping] = {
    rules.SGD.update: Wrapping("sgd", lambda h, n: _with_momentum(h, n, h.nesterov, h.rate_in_buffer), {"trace": "b"}),
    rules.Adagrad.update: Wrapping(
        "adagrad",
        lambda h, n: [optax.scale_by_rss(eps=n.epsilon), optax.scale(n.lr)],
        {"sum_of_squares": "a"},
        lambda h: h.epsilon_mode == "inside_root" or not h.epsilon,
    ),
    rules.Adadelta.update: Wrapping(
        "adadelta",
        lambda h, n: [optax.scale_by_adadelta(n.rho, n.epsilon), optax.scale(n.lr)],
        {"e_g": "a", "e_x": "s"},
    ),
    rules.RMSprop.update: Wrapping(
        "rmsprop", _rmsprop, {"nu": "a", "trace": "b"}, lambda h: mappings.rmsprop_maps(h, epsilon_is_inside_root(h))
    ),
    rules.Adam.update: ADAM,
    rules.RAdam.update: ADAM,  # optax's RAdam finds ρ in the weights' dtype, where the terms all but cancel
    rules.Adamax.update: Wrapping(
        "adamax",
        lambda h, n: [optax.scale_by_adamax(n.beta_1, n.beta_2, n.epsilon), optax.scale(n.lr)],
        {"mu": "m", "nu": "u"},
        lambda h: h.epsilon_mode == "on_gradient" or not h.epsilon,
    ),
    rules.Nadam.update: Wrapping(
        "nadam",
        lambda h, n: [optax.scale_by_adam(n.beta_1, n.beta_2, n.epsilon, nesterov=True), optax.scale(n.lr)],
        MOMENTS,
        lambda h: not h.momentum_warmup,
    ),
    rules.Lamb.update: Wrapping("lamb", _lamb, MOMENTS),
    rules.LARS.update: Wrapping("lars", _lars, {"trace": "b"}, _lars_maps),
    rules.Lion.update: Wrapping(
        "lion", lambda h, n: [optax.scale_by_lion(n.beta_1, n.beta_2), optax.scale(n.lr)], {"mu": "m"}
    ),
    rules.Adafactor.update: Wrapping(
        "adafactor",
        _adafactor,
        {},
        lambda h: h.epsilon_mode == "added" and 0 not in h.shape and _adafactor_state(h) is not None,
        _adafactor_numbers,
    ),
    rules.Muon.update: Wrapping("contrib.muon", _muon, {"mu": "b"}, _muon_maps, _muon_numbers, "b"),
}


def _update(
    options: tuple[tuple[str, Any], ...],
    weights: list[Tensor],
    gradients: list[Tensor],
    slots: dict[str, list[Tensor]],
    numbers: dict[str, Tensor],
) -> tuple[list[Tensor], dict[str, list[Tensor]]]:
    h, n = Hyper(**dict(options)), Hyper(**numbers)
    wrapping = WRAPPINGS[h.rule.update]
    fields = {field: name for field, name in (wrapping.state or _adafactor_state(h) or {}).items() if name in slots}
    decayed = weights
    if h.weight_decay and h.weight_decay_mode == "l2":
        gradients = [g + n.l2 * w for g, w in zip(gradients, weights)]
    elif h.weight_decay and h.weight_decay_mode != "direction":
        decayed = [w - n.shrinkage * w for w in weights]

    transformation = optax.chain(*wrapping.chain(h, n))
    state = transformation.init(weights)
    factors = {name: n.factor if name == wrapping.converted else 1.0 for name in slots}
    for field, name in fields.items():
        blanks = optax.tree_utils.tree_get(state, field)
        values = [factors[name] * slot.reshape(blank.shape) for slot, blank in zip(slots[name], blanks)]
        state = optax.tree_utils.tree_set(state, **{field: values})
    if optax.tree_utils.tree_get(state, "count") is not None:
        state = optax.tree_utils.tree_set(state, count=n.count.astype("int32"))

    seen = decayed if getattr(h, "size_after_decay", True) else weights
    with jax.default_matmul_precision("highest"):  # an accelerator would round float32 factors
        steps, state = transformation.update(gradients, state, seen)
    return [w - step.astype(w.dtype) for w, step in zip(decayed, steps)], {
        name: [
            (value / factors[name]).reshape(slot.shape).astype(slot.dtype)
            for value, slot in zip(optax.tree_utils.tree_get(state, field), slots[name])
        ]
        for field, name in fields.items()
    }


_compiled_update = jax.jit(_update, static_argnums=0, donate_argnums=3)  # the slots; the caller's arrays stay valid


class OptaxKernel(NativeKernel):
    def __init__(self, wrapping: Wrapping, h: Hyper) -> None:
        self.name = f"optax.{wrapping.name}"
        self._wrapping, self._slots = wrapping, list(h.rule.slots(h))
        values = {name: value for name, value in vars(h).items() if name not in ("lr", "t", "step", "applies")}
        self._numbers = [name for name, value in values.items() if type(value) is float]
        # Only whether a number is 0 is compiled in, so a change of any number reuses the compilation.
        options = tuple((name, bool(value) if name in self._numbers else value) for name, value in values.items())
        self._run = functools.partial(_compiled_update, options)

    def is_exact(self, h: Hyper) -> bool:
        return mappings.is_adam_step(h) and (h.dtype == "float64" or mappings.survives_float32(h))

    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        l2, shrinkage = mappings.decay_terms(h)
        numbers = {name: getattr(h, name) for name in self._numbers}
        numbers |= {"lr": h.lr, "l2": l2, "shrinkage": shrinkage, "count": min(int(h.t) - 1, LAST_COUNT)}
        state = {name: [own[name] for own in slots] for name in self._slots}
        weights, state = self._run(weights, gradients, state, numbers | self._wrapping.mapped(h))
        for name, values in state.items():
            for own, value in zip(slots, values):
                own[name] = value
        return weights


def find_kernel(h: Hyper, weights: list[Tensor]) -> NativeKernel | None:
    wrapping = WRAPPINGS.get(h.rule.update)
    return OptaxKernel(wrapping, h) if wrapping and wrapping.maps(h) else None
