"""TensorFlow's ResourceApply kernels, all of a batch in one concrete function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from unifiedopt import rules
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.engines.native import NativeKernel
from unifiedopt.interop import mappings
from unifiedopt.program.stages import Hyper

from .compiled import concrete
from .variables import unwrapped


class Wrapping(NamedTuple):
    op: str
    state: dict[str, str]
    """Our slot for each of the kernel's state arguments."""
    numbers: Callable[[Hyper], dict[str, float]]
    flags: dict[str, bool] = {}
    gradient: str = "grad"


def _sgd(h: Hyper) -> Wrapping:
    if not h.momentum:
        return Wrapping("GradientDescent", {}, lambda h: {"alpha": h.lr}, gradient="delta")
    # With the rate in the buffer this gets ηg at rate 1, because KerasMomentum's buffer is −b.
    return Wrapping(
        "Momentum",
        {"accum": "b"},
        lambda h: {"lr": 1.0 if h.rate_in_buffer else h.lr, "momentum": h.momentum},
        {"use_nesterov": h.nesterov},
    )


def _adagrad(h: Hyper) -> Wrapping:
    return Wrapping("AdagradV2", {"accum": "a"}, lambda h: {"lr": h.lr, "epsilon": mappings.adagrad_epsilon(h)})


def _adadelta(h: Hyper) -> Wrapping:
    state = {"accum": "a", "accum_update": "s"}
    return Wrapping("Adadelta", state, lambda h: {"lr": h.lr, "rho": h.rho, "epsilon": h.epsilon})


def _rmsprop(h: Hyper) -> Wrapping | None:
    def numbers(h: Hyper) -> dict[str, float]:
        return {"lr": h.lr, "rho": h.rho, "momentum": h.momentum, "epsilon": h.epsilon}

    return Wrapping("RMSProp", {"ms": "a", "mom": "b"}, numbers) if mappings.rmsprop_maps(h, inside_root=True) else None


def _adam(h: Hyper) -> Wrapping:
    def numbers(h: Hyper) -> dict[str, float]:
        rate, epsilon = mappings.uncorrected_adam(h)
        powers = {"beta1_power": 0.0, "beta2_power": 0.0}
        return {"lr": rate, "beta1": h.beta_1, "beta2": h.beta_2, "epsilon": epsilon} | powers

    if mappings.has_amsgrad(h):
        return Wrapping("AdamWithAmsgrad", {"m": "m", "v": "v", "vhat": "v_max"}, numbers)
    return Wrapping("Adam", {"m": "m", "v": "v"}, numbers)


def _adamax(h: Hyper) -> Wrapping | None:
    def numbers(h: Hyper) -> dict[str, float]:
        rate = h.lr / mappings.corrections(h)[0]
        return {"lr": rate, "beta1": h.beta_1, "beta2": h.beta_2, "epsilon": h.epsilon, "beta1_power": 0.0}

    maps = h.epsilon_mode == "on_divisor" or not h.epsilon
    return Wrapping("AdaMax", {"m": "m", "v": "u"}, numbers) if maps else None


def _ftrl(h: Hyper) -> Wrapping | None:
    def numbers(h: Hyper) -> dict[str, float]:
        penalties = {"l1": h.l1, "l2": mappings.ftrl_l2(h), "l2_shrinkage": h.l2_shrinkage}
        return {"lr": h.lr, "lr_power": h.learning_rate_power} | penalties

    return Wrapping("FtrlV2", {"accum": "n", "linear": "z"}, numbers) if mappings.ftrl_maps(h) else None


WRAPPINGS: dict[Any, Callable[[Hyper], Wrapping | None]] = {
    rules.SGD.update: _sgd,
    rules.Adagrad.update: _adagrad,
    rules.Adadelta.update: _adadelta,
    rules.RMSprop.update: _rmsprop,
    rules.Adam.update: _adam,
    rules.RAdam.update: _adam,
    rules.Adamax.update: _adamax,
    rules.Ftrl.update: _ftrl,
}


class TensorFlowKernel(NativeKernel):
    def __init__(self, wrapping: Wrapping) -> None:
        self.name = f"tf.raw_ops.ResourceApply{wrapping.op}"
        self._wrapping = wrapping
        self._run: Callable[[list[Tensor]], Any] | None = None

    def is_exact(self, h: Hyper) -> bool:
        precise = h.dtype == "float64" or mappings.survives_float32(h)
        return precise and mappings.is_adam_step(h) and mappings.holds(h, rate_in_buffer=True)

    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        numbers = self._wrapping.numbers(h)
        change = mappings.conversion(h, rate_in_buffer=True) or mappings.Conversion("")
        vector = [h.lr, *mappings.decay_terms(h), change.factor, change.offset, *numbers.values()]
        tensors = [*map(tf.convert_to_tensor, gradients), tf.constant(np.array(vector, h.dtype))]
        if self._run is None:
            function = self._function(list(map(unwrapped, weights)), slots, list(numbers), change.slot, h)
            self._run = concrete(function, tensors, jit_compile=False)
        self._run(tensors)
        return weights

    def _function(
        self, weights: list[Tensor], slots: list[Slots], names: list[str], converted: str, h: Hyper
    ) -> Callable[..., None]:
        wrapping = self._wrapping
        op = getattr(tf.raw_ops, f"ResourceApply{wrapping.op}")
        # RMSProp writes its step to a buffer even without momentum.
        slots = [{name: _scratch(weight) for name in wrapping.state.values() if name not in own} | own
                 for weight, own in zip(weights, slots)]  # fmt: skip

        def function(*tensors: Tensor) -> None:
            rate, l2, shrinkage, factor, offset, *numbers = tf.unstack(tensors[-1])
            for weight, gradient, own in zip(weights, tensors, slots):
                if h.weight_decay and h.weight_decay_mode == "l2":
                    gradient = gradient + l2 * weight
                elif h.weight_decay:
                    weight.assign_sub(shrinkage * weight, read_value=False)
                if wrapping.op == "Momentum" and h.rate_in_buffer:
                    gradient = rate * gradient
                if converted:
                    own[converted].assign(factor * own[converted] + offset, read_value=False)
                state = {argument: own[name].handle for argument, name in wrapping.state.items()}
                inputs = state | dict(zip(names, numbers)) | {wrapping.gradient: gradient}
                op(var=weight.handle, **inputs, **wrapping.flags)
                if converted:
                    own[converted].assign((own[converted] - offset) / factor, read_value=False)

        return function


def _scratch(weight: Tensor) -> Tensor:
    with tf.device(weight.device):
        return tf.Variable(tf.zeros_like(weight), trainable=False)


def find_kernel(h: Hyper, weights: list[Tensor]) -> NativeKernel | None:
    wrapping = WRAPPINGS[h.rule.update](h) if h.rule.update in WRAPPINGS else None
    # A distributed variable has one handle for each replica.
    if wrapping is None or any(isinstance(unwrapped(w), tf.distribute.DistributedValues) for w in weights):
        return None
    return TensorFlowKernel(wrapping)
