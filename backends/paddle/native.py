"""The kernels that paddle.optimizer calls, on our slots."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import paddle
from paddle import _C_ops, _legacy_C_ops

from unifiedopt import rules
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.engines.native import NativeKernel
from unifiedopt.interop import mappings
from unifiedopt.program.stages import Hyper

from .adapter import PLAIN_TYPES

Full: TypeAlias = Callable[..., Tensor]
"""From a number, and a shape if not [1], to a new tensor with the dtype and place of the weights."""
Apply: TypeAlias = Callable[[Tensor, Tensor, Slots], object]
"""Updates one weight and its slots, in place, from its gradient."""

FTRL_PADDING = 1e-10
"""What the kernel adds to λ₁ and λ₂."""
NO_DECAY = 1e-30
"""LARS drops its trust ratio at a decay of exactly 0."""


def _sgd(h: Hyper, full: Full) -> Apply:
    rate = full(h.lr)
    return lambda w, g, s: _C_ops.sgd_(w, rate, g, None, False)


def _momentum(h: Hyper, full: Full) -> Apply:
    rate, inside = full(1.0 if h.rate_in_buffer else h.lr), full(h.lr, []) if h.rate_in_buffer else None
    return lambda w, g, s: _C_ops.momentum_(
        w, g if inside is None else inside * g, s["b"], rate, None, h.momentum, h.nesterov, "", 0.0, False, 1.0
    )


def _adagrad(h: Hyper, full: Full) -> Apply:
    rate, epsilon = full(h.lr), mappings.adagrad_epsilon(h)
    return lambda w, g, s: _C_ops.adagrad_(w, g, s["a"], rate, None, epsilon, False)


def _adadelta(h: Hyper, full: Full) -> Apply:
    rate = full(h.lr)
    return lambda w, g, s: _C_ops.adadelta_(w, g, s["a"], s["s"], rate, None, h.rho, h.epsilon, False)


def _rmsprop(h: Hyper, full: Full) -> Apply:
    def apply(w: Tensor, g: Tensor, s: Slots) -> None:
        buffer = s["b"] if h.momentum else full(0.0, w.shape)
        _C_ops.rmsprop_(w, s["a"], g, buffer, rate, None, None, h.epsilon, h.rho, h.momentum, False, False)

    rate = full(h.lr)
    return apply


def _adam(h: Hyper, full: Full) -> Apply:
    step_size, epsilon = mappings.uncorrected_adam(h)
    rate, power, amsgrad = full(step_size), full(0.0), mappings.has_amsgrad(h)
    kernel, decay = _C_ops.adam_, ()
    if _is_adamw(h) and step_size:
        kernel, decay = _C_ops.adamw_, (1.0, h.lr * h.weight_decay / step_size, True)  # type: ignore[assignment]
    return lambda w, g, s: kernel(
        w, g, rate, s["m"], s["v"], s["v_max"] if amsgrad else None, power, power, None, None,
        h.beta_1, h.beta_2, epsilon, *decay, False, 1000, False, True, amsgrad,
    )  # fmt: skip


def _is_adamw(h: Hyper) -> bool:
    """That kernel takes λ as float32, so float64 weights decay before the call."""
    return bool(h.weight_decay and h.weight_decay_mode == "decoupled" and h.dtype == "float32")


def _adamax(h: Hyper, full: Full) -> Apply:
    rate, power = full(h.lr / mappings.corrections(h)[0]), full(0.0)
    return lambda w, g, s: _C_ops.adamax_(w, g, rate, s["m"], s["u"], power, None, h.beta_1, h.beta_2, h.epsilon, False)


def _nadam(h: Hyper, full: Full) -> Apply:
    rate, psi = full(h.lr), h.momentum_decay if h.momentum_warmup else 1.0
    powers = 0.96 ** (h.t - 1) * h.momentum_warmup, h.beta_2 ** (h.t - 1), mappings.momentum_product(h)
    return lambda w, g, s: _C_ops.nadam_(
        w, g, rate, *(full(x, w.shape) for x in powers), s["m"], s["v"], None, h.beta_1, h.beta_2, h.epsilon, psi, False
    )


def _nadam_is_in_range(h: Hyper) -> bool:
    """The kernel raises 0.96ᵗ to the power ψ, so its warm-up sticks once 0.96ᵗ underflows."""
    return bool(not h.momentum_warmup or 0.96**h.t > (1e-30 if h.dtype == "float32" else 1e-300))


def _ftrl(h: Hyper, full: Full) -> Apply:
    def apply(w: Tensor, g: Tensor, s: Slots) -> None:
        cells = w, s["n"], s["z"]
        for value, cell in zip(_C_ops.ftrl(*cells, g, rate, l1, l2, h.learning_rate_power), cells):
            paddle.assign(value, cell)

    rate, l1, l2 = full(h.lr), h.l1 - FTRL_PADDING, mappings.ftrl_l2(h) - FTRL_PADDING
    return apply


def _lamb(h: Hyper, full: Full) -> Apply:
    rate, decay = full(h.lr), h.weight_decay * (h.weight_decay_mode == "direction")
    return lambda w, g, s: _C_ops.lamb_(
        w, g, rate, s["m"], s["v"], full(h.beta_1**h.t), full(h.beta_2**h.t), None, None,
        decay, h.beta_1, h.beta_2, h.epsilon, h.adapts, False,
    )  # fmt: skip


def _lars(h: Hyper, full: Full) -> Apply:
    def apply(w: Tensor, g: Tensor, s: Slots) -> None:
        buffer = s["b"] if h.momentum else full(0.0, w.shape)
        _legacy_C_ops.lars_momentum(
            [w], [g], [buffer], [rate], [w], [buffer], "mu", h.momentum, "lars_coeff", h.trust_coefficient,
            "lars_weight_decay", [decay], "multi_precision", False, "epsilon", h.epsilon, "rescale_grad", 1.0,
        )  # fmt: skip

    rate = full(h.lr)
    decay = h.weight_decay if _lars_decays(h) else NO_DECAY * h.adapts
    return apply


def _lars_decays(h: Hyper) -> bool:
    return bool(h.adapts and h.weight_decay and h.weight_decay_mode == "l2" and h.norm_mode == "sum_of_norms")


class Wrapping(NamedTuple):
    name: str
    bind: Callable[[Hyper, Full], Apply]
    maps: Callable[[Hyper], bool] = lambda h: True
    decays: Callable[[Hyper], bool] = lambda h: False
    holds: Callable[[Hyper], bool] = lambda h: True
    rounds: bool = True


PLAIN_SGD = Wrapping("sgd", _sgd, rounds=False)
# Paddle's RAdam finds ρ from the rounded β₂, where the terms all but cancel. Its Adam takes the same step exactly.
ADAM = Wrapping("adam", _adam, decays=_is_adamw, holds=mappings.is_adam_step, rounds=False)
WRAPPINGS: dict[Any, Wrapping] = {
    rules.SGD.update: Wrapping("momentum", _momentum),
    rules.Adagrad.update: Wrapping("adagrad", _adagrad),
    rules.Adadelta.update: Wrapping("adadelta", _adadelta),
    rules.RMSprop.update: Wrapping("rmsprop", _rmsprop, lambda h: mappings.rmsprop_maps(h, inside_root=True)),
    rules.Adam.update: ADAM,
    rules.RAdam.update: ADAM,
    rules.Adamax.update: Wrapping("adamax", _adamax, lambda h: h.epsilon_mode == "on_maximum" or not h.epsilon),
    rules.Nadam.update: Wrapping("nadam", _nadam, holds=_nadam_is_in_range),
    rules.Ftrl.update: Wrapping(
        "ftrl", _ftrl, lambda h: mappings.ftrl_maps(h) and h.dtype == "float32" and not h.l2_shrinkage
    ),
    rules.Lamb.update: Wrapping(
        "lamb",
        _lamb,
        lambda h: h.adapts or not h.weight_decay or h.weight_decay_mode != "direction",  # with decay it always adapts
    ),
    rules.LARS.update: Wrapping(
        "lars_momentum", _lars, lambda h: h.classic_momentum and not (h.nesterov and h.momentum), _lars_decays
    ),
}


class PaddleKernel(NativeKernel):
    def __init__(self, wrapping: Wrapping, h: Hyper) -> None:
        self.name = f"paddle.{wrapping.name}"
        self.decays, self.rounds_hyperparameters = wrapping.decays(h), wrapping.rounds
        self._wrapping = wrapping

    def is_exact(self, h: Hyper) -> bool:
        precise = (h.dtype == "float64" and not self.rounds_hyperparameters) or mappings.survives_float32(h)
        return precise and self._wrapping.holds(h) and mappings.holds(h, rate_in_buffer=True)

    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        dtype, place = weights[0].dtype, weights[0].place

        def full(value: float, shape: list[int] | None = None) -> Tensor:
            return _C_ops.full([1] if shape is None else shape, float(value), dtype, place)

        apply, change = self._wrapping.bind(h, full), mappings.conversion(h, rate_in_buffer=True)
        factor, offset = (full(change.factor, []), full(change.offset, [])) if change else (None, None)
        with paddle.no_grad():
            for weight, gradient, own in zip(weights, gradients, slots):
                if change:
                    paddle.assign(own[change.slot] * factor + offset, own[change.slot])
                # A kernel would rearrange a strided gradient in place.
                apply(weight.detach(), gradient.detach() if gradient.is_contiguous() else gradient.clone(), own)
                weight._bump_inplace_version()
                if change:
                    paddle.assign((own[change.slot] - offset) / factor, own[change.slot])
        return weights


def find_kernel(h: Hyper, weights: list[Tensor]) -> NativeKernel | None:
    wrapping = PLAIN_SGD if h.rule.update is rules.SGD.update and not h.momentum else WRAPPINGS.get(h.rule.update)
    plain = all(type(w) in PLAIN_TYPES and w.is_dense() and w.is_contiguous() and 0 not in w.shape for w in weights)
    return PaddleKernel(wrapping, h) if wrapping and plain and wrapping.maps(h) else None
