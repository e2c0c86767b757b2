"""torch.optim's functional optimizers, on our slots. None of them waits for the device, Adafactor aside."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim._adafactor import adafactor
from torch.optim.adadelta import adadelta
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.adamax import adamax
from torch.optim.nadam import nadam
from torch.optim.radam import radam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from unifiedopt import rules
from unifiedopt.adapters.math import Tensor
from unifiedopt.engines.batch import Slots
from unifiedopt.engines.loops.layout import fills_its_memory
from unifiedopt.engines.native import NativeKernel
from unifiedopt.interop import mappings
from unifiedopt.program.stages import Hyper
from unifiedopt.rules.adafactor import factored_axes

from .foreach import evaluate_lists
from .memory import PLAIN_TYPES

NO_WARMUP = 1e6
"""A ψ at which 0.96^(ψt) is 0 from the first step."""


class Wrapping(NamedTuple):
    function: Callable[..., None]
    state: str
    """The lists that follow the gradients: our slots, and torch's own "steps" and "products"."""
    options: Callable[[Hyper], dict[str, Any]]
    maps: Callable[[Hyper], bool] = lambda h: True
    fused_on: tuple[str, ...] = ()


def _betas(h: Hyper, epsilon: float) -> dict[str, Any]:
    return {"beta1": h.beta_1, "beta2": h.beta_2, "eps": epsilon}


def _adafactor_maps(h: Hyper) -> bool:
    rank = len(h.shape)
    return bool(
        h.epsilon_mode == "floor"
        and h.relative_step
        and factored_axes(h) == ((rank - 2, rank - 1) if rank > 1 else None)
        and (not h.weight_decay or h.weight_decay_mode == "l2" or h.size_after_decay or _decays_like_torch(h))
    )


def _decays_like_torch(h: Hyper) -> bool:
    """torch multiplies by 1 − ηλ, which float32 rounds so coarsely that a weak decay is lost."""
    return bool(h.weight_decay_mode == "decoupled" and h.dtype == "float64")


# Muon is absent: torch iterates it in bfloat16.
WRAPPINGS: dict[Any, Wrapping] = {
    rules.SGD.update: Wrapping(
        sgd,
        "b",
        lambda h: {"momentum": h.momentum, "dampening": 0.0, "nesterov": h.nesterov and bool(h.momentum)},
        fused_on=("cpu", "cuda"),
    ),
    rules.Adagrad.update: Wrapping(
        adagrad, "a steps", lambda h: {"eps": mappings.adagrad_epsilon(h), "lr_decay": 0.0}, fused_on=("cpu",)
    ),
    rules.Adadelta.update: Wrapping(adadelta, "a s steps", lambda h: {"rho": h.rho, "eps": h.epsilon}),
    rules.RMSprop.update: Wrapping(
        rmsprop,
        "a mean b steps",
        lambda h: {"alpha": h.rho, "eps": h.epsilon, "momentum": h.momentum, "centered": False},
        lambda h: mappings.rmsprop_maps(h, inside_root=False),
    ),
    rules.Adam.update: Wrapping(
        adam,
        "m v v_max steps",
        lambda h: _betas(h, mappings.epsilon_after_correction(h)) | {"amsgrad": h.amsgrad},
        fused_on=("cpu", "cuda"),
    ),
    rules.Adamax.update: Wrapping(
        adamax, "m u steps", lambda h: _betas(h, h.epsilon), lambda h: h.epsilon_mode == "on_gradient" or not h.epsilon
    ),
    rules.Nadam.update: Wrapping(
        nadam,
        "m v products steps",
        lambda h: _betas(h, h.epsilon) | {"momentum_decay": h.momentum_decay if h.momentum_warmup else NO_WARMUP},
    ),
    rules.RAdam.update: Wrapping(radam, "m v steps", lambda h: _betas(h, mappings.epsilon_before_correction(h))),
    rules.Adafactor.update: Wrapping(
        adafactor,
        "row column v steps",
        lambda h: {
            "d": h.clip_threshold,
            "beta2_decay": h.beta_2_decay,
            "eps1": None if h.epsilon_1 == "machine" else h.epsilon_1,
            "eps2": h.epsilon_2,
        },
        _adafactor_maps,
    ),
}


class TorchKernel(NativeKernel):
    prepare_together = staticmethod(evaluate_lists)

    def __init__(self, wrapping: Wrapping, weights: list[Tensor]) -> None:
        self.name = f"torch.optim.{wrapping.function.__name__}"
        self._wrapping = wrapping
        self._on_cuda = weights[0].is_cuda
        self._strides = [weight.stride() for weight in weights]
        self.is_fused = weights[0].device.type in wrapping.fused_on and all(
            fills_its_memory(weight.shape, weight.stride(), row_major=False) for weight in weights
        )
        self._counters: dict[tuple[str, bool], tuple[Tensor, list[Tensor]]] = {}

    def is_exact(self, h: Hyper) -> bool:
        return mappings.holds(h, rate_in_buffer=False)

    def step(self, weights: list[Tensor], gradients: list[Tensor], slots: list[Slots], h: Hyper) -> list[Tensor]:
        wrapping = self._wrapping
        state = {name: [own[name] for own in slots] for name in wrapping.state.split() if name in slots[0]}
        with torch.no_grad():
            options = wrapping.options(h) | {"lr": h.lr, "maximize": False}
            gradients = self._decay(weights, gradients, options, h)
            if wrapping.function is sgd and h.momentum and h.rate_in_buffer:
                gradients = list(torch._foreach_mul(gradients, h.lr))
                options |= {"lr": 1.0, "weight_decay": h.lr * options["weight_decay"]}
            fused = self._fuses(gradients, state)
            # The multi-tensor form of Nesterov's step adds to the gradients in place.
            options |= {"fused": True} if fused else {"foreach": not options.get("nesterov")}
            lists = [state.get(name) or self._other(name, weights, fused, h) for name in wrapping.state.split()]

            change = mappings.conversion(h, rate_in_buffer=False)
            if change:
                _rescale(state[change.slot], change.factor, change.offset)
            wrapping.function(weights, gradients, *lists, **options)
            if change:
                _rescale(state[change.slot], 1 / change.factor, -change.offset / change.factor)
        torch.autograd.graph.increment_version(weights)
        return weights

    def _decay(self, weights: list[Tensor], gradients: list[Tensor], options: dict[str, Any], h: Hyper) -> list[Tensor]:
        """Hand torch the decay that it gets right, and do the rest here."""
        function = self._wrapping.function
        l2, shrinkage = mappings.decay_terms(h)
        options["weight_decay"] = l2
        if function is adafactor and l2:
            options["weight_decay"] = 0.0
            return list(torch._foreach_add(gradients, weights, alpha=l2))
        if function is adafactor and not h.size_after_decay:
            options["weight_decay"] = h.weight_decay
        elif function is adam and h.weight_decay_mode == "decoupled" and (self._on_cuda or _decays_like_torch(h)):
            options |= {"weight_decay": h.weight_decay, "decoupled_weight_decay": True}
        elif shrinkage:
            torch._foreach_add_(weights, weights, alpha=-shrinkage)
        return gradients

    def _fuses(self, gradients: list[Tensor], state: dict[str, list[Tensor]]) -> bool:
        """A fused kernel walks memory in order, so every tensor must be laid out like its weight."""

        def fit(tensors: list[Tensor]) -> bool:
            plain = set(map(type, tensors)).issubset(PLAIN_TYPES) and not any(map(torch.Tensor.is_neg, tensors))
            return plain and list(map(torch.Tensor.stride, tensors)) == self._strides

        return self.is_fused and fit(gradients) and all(map(fit, state.values()))

    def _other(self, name: str, weights: list[Tensor], fused: bool, h: Hyper) -> list[Any]:
        """torch's counters, set from our step count, or what stands for a slot that this variant lacks."""
        if name not in ("steps", "products"):
            return [None] * len(weights) if self._wrapping.function in (sgd, adafactor) else []
        if (name, fused) not in self._counters:
            # Fused kernels read float32 on the device; the others read theirs in Python.
            dtype, device = (torch.float32, weights[0].device) if fused else (torch.float64, "cpu")
            with torch.inference_mode(False):
                vector = torch.empty(len(weights), dtype=dtype, device=device)
                self._counters[name, fused] = vector, list(vector.unbind())
        vector, scalars = self._counters[name, fused]
        vector.fill_(h.t - 1 if name == "steps" else mappings.momentum_product(h))
        return scalars


def _rescale(tensors: list[Tensor], factor: float, offset: float) -> None:
    if factor != 1:
        torch._foreach_mul_(tensors, factor)
    if offset:
        torch._foreach_add_(tensors, offset)


def find_kernel(h: Hyper, weights: list[Tensor]) -> NativeKernel | None:
    wrapping = WRAPPINGS.get(h.rule.update)
    plain = all(type(weight) in PLAIN_TYPES and not weight.is_meta and not weight.is_neg() for weight in weights)
    if wrapping is None or not plain or not wrapping.maps(h):
        return None
    if wrapping.function is adafactor and not (weights[0].is_cpu and weights[0].numel()):
        return None  # it reads each norm on the host, and divides by the size
    return TorchKernel(wrapping, weights)
