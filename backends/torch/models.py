"""torch modules as weights, and torch's autograd."""

import operator
from typing import Any

import torch

from unifiedopt.adapters.capabilities import Autodiff, Members, Models
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.weights.tree import without_wrappers

from . import distributed, fsdp, layouts
from .distributed import has_process_group
from .memory import PRIVATE

WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")
GRADIENT = operator.attrgetter("grad")


class TorchModels(Models):
    has_layers = True

    def members(self, container: Any) -> Members | None:
        if not isinstance(container, torch.nn.Module):
            return None

        def names() -> list[str]:
            return [without_wrappers(name, WRAPPERS) for name, _ in container.named_parameters()]

        weights = attempt(PRIVATE, lambda: _parameters(container)) or list(container.parameters())
        return Members(weights, names, lambda weights: container)

    def parts(self, model: Any) -> list[Part]:
        if has_process_group():
            weights = list(model.parameters())
            fsdp.use_sharded(weights)
            fsdp.drop_gathered(weights)
        return layouts.parts(model, WRAPPERS)

    def resolve(self, weights: list[Tensor]) -> None:
        if has_process_group():
            distributed.resolve(weights)


class TorchAutodiff(Autodiff):
    def clear(self, weights: list[Tensor]) -> None:
        for weight in weights:
            weight.grad = None

    def of_value(self, loss: Tensor, weights: list[Tensor]) -> list[Tensor | None]:
        if has_group := has_process_group():
            fsdp.require_reduction(weights)
        if loss.requires_grad:
            loss.backward()  # unlike torch.autograd.grad, this runs the all-reduce of data-parallel training
        gradients = list(map(GRADIENT, weights))
        if has_group:
            # A view is part of a data-parallel bucket, which the next backward pass overwrites.
            return [g.clone() if type(g) is torch.Tensor and g._is_view() else g for g in gradients]
        return gradients


def _parameters(module: Any) -> list[Tensor]:
    """`list(module.parameters())`, several times faster: this runs in every step."""
    found: dict[int, Tensor] = {}
    seen, waiting = set(), [module]
    while waiting:
        current = waiting.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            for parameter in current._parameters.values():
                if parameter is not None:
                    found[id(parameter)] = parameter
            if current._modules:
                waiting += reversed(current._modules.values())
    return list(found.values())
