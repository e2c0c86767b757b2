"""torch modules as weights, and torch's autograd."""

import operator
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from unifiedopt.adapters.capabilities import Autodiff, Members, Models
from unifiedopt.adapters.fallback import attempt
from unifiedopt.adapters.layers import Watcher
from unifiedopt.adapters.layout import Part
from unifiedopt.adapters.math import Tensor
from unifiedopt.weights.tree import without_wrappers

from . import distributed, example, fsdp, layouts
from .distributed import has_process_group
from .hooks import TorchHooks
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

    def evaluating(self, model: Any, watcher: Watcher) -> AbstractContextManager[tuple[Any, Any]]:
        return example.evaluating(model, watcher, WRAPPERS)

    def statistics(self, model: Any) -> list[Tensor]:
        return [
            buffer
            for module in _modules(model)
            if module._buffers
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.is_floating_point() and name not in module._non_persistent_buffers_set
        ]

    def resolve(self, weights: list[Tensor]) -> None:
        if has_process_group():
            distributed.resolve(weights)


class TorchAutodiff(Autodiff):
    frees_graph, hooks = True, TorchHooks()

    def kept(self, weights: list[Tensor]) -> list[Tensor | None]:
        return list(map(GRADIENT, weights))

    def clear(self, weights: list[Tensor]) -> None:
        for weight in weights:
            weight.grad = None

    def of_value(self, loss: Tensor, weights: list[Tensor], retain_graph: bool = False) -> list[Tensor | None]:
        if has_group := has_process_group():
            fsdp.require_reduction(weights)
        if loss.requires_grad:
            # Unlike torch.autograd.grad, this runs the all-reduce of data-parallel training.
            loss.backward(retain_graph=retain_graph)
        gradients = list(map(GRADIENT, weights))
        if has_group:
            # A view is part of a data-parallel bucket, which the next backward pass overwrites.
            return [g.clone() if type(g) is torch.Tensor and g._is_view() else g for g in gradients]
        return gradients


def _parameters(module: Any) -> list[Tensor]:
    """`list(module.parameters())`, several times faster: this runs in every step."""
    found = {id(p): p for one in _modules(module) for p in one._parameters.values() if p is not None}
    return list(found.values())


def _modules(module: Any) -> Iterable[Any]:
    found, waiting = dict[int, Any](), [module]
    while waiting:
        current = waiting.pop()
        if current is not None and id(current) not in found:
            found[id(current)] = current
            if current._modules:
                waiting += reversed(current._modules.values())
    return found.values()
