"""`opt.compile(loss, capture=True)`: the forward pass, the backward pass and the update as one CUDA graph."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError
from unifiedopt.step import interrupts
from unifiedopt.step.formulas import function_rate
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from . import streams
from .distributed import has_process_group
from .models import _modules

WARM_UP = 2
"""Eager steps before a capture, in which libraries load their kernels and allocate. Each is a step of the run."""
WARM_UP_OF_WORKERS = 11
"""`DistributedDataParallel` times its first steps, which it cannot do in a graph."""
GRAPHS_KEPT = 8
"""Each holds the memory of a whole step."""
FORMS_KEPT = 64
CONSTANTS = (numbers.Number, str, bytes, type(None), torch.dtype, torch.device)


@dataclass(eq=False)
class Site:
    """The calls that one graph can serve."""

    form: Any
    held: Any
    """The objects whose ids are in `form`."""
    calls: int = 0
    graph: Any = None
    plan: Any = None
    inputs: Any = None
    results: Any = None


class CapturedStep:
    def __init__(self, stepper: Stepper, step: Callable[[Tree, Any], tuple[Any, ...]]) -> None:
        self._stepper, self._step = stepper, step
        self._sites: list[Site] = []
        """Most recent first."""

    def __call__(self, tree: Tree, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors: list[Tensor] = []
        site, stepper = self._site(tree, args, tensors), self._stepper
        if stepper.recipes.calls_functions:
            raise function_rate()
        site.calls += 1
        with stepper.turns.taken(), torch.cuda.device_of(tree.leaves[0]):
            if site.calls <= (WARM_UP_OF_WORKERS if has_process_group() else WARM_UP):
                with streams.aside():
                    weights, *results = self._step(tree, args)
                return weights, *_mapped(_detached, results)  # a capture fails while an earlier backward graph lives
            stepper.check_can_step()
            if not (site.plan in stepper.plans and site.plan.numbers.follow()):
                self._capture(site, tree, args)
            with torch.no_grad(), interrupts.held():
                for buffer, tensor in zip(site.inputs, tensors):
                    buffer.copy_(tensor)
                site.graph.replay()
                torch.autograd.graph.increment_version([tree.leaves[p] for p in site.plan.kinds])
                return tree.source, *_mapped(_copy, site.results)

    def _site(self, tree: Tree, args: tuple[Any, ...], tensors: list[Tensor]) -> Site:
        held, models = list(tree.leaves), [model for _, model in tree.owners]

        def described(value: Any) -> Any:
            if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and not streams.is_on_gpu(value)):
                raise InvalidTypeError("with capture=True the arguments' arrays must be torch tensors on the GPU")
            if isinstance(value, torch.Tensor):
                tensors.append(value)
                return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
            held.append(value)
            models.extend([value] if isinstance(value, torch.nn.Module) else ())
            return type(value), value if isinstance(value, CONSTANTS) else id(value)

        form = (
            _mapped(described, args),
            [(id(weight), weight.data_ptr(), weight.requires_grad) for weight in tree.leaves],
            [module.training for model in models for module in _modules(model)],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        )
        if not (self._sites and self._sites[0].form == form):
            site = next((one for one in self._sites if one.form == form), None) or Site(form, held)
            self._sites = [site, *(one for one in self._sites if one is not site)][:FORMS_KEPT]
        return self._sites[0]

    def _capture(self, site: Site, tree: Tree, args: tuple[Any, ...]) -> None:
        stepper = self._stepper
        for old in [site, *[one for one in self._sites if one.graph and one is not site][GRAPHS_KEPT - 1 :]]:
            old.graph = old.plan = old.inputs = old.results = None
            old.calls = old.calls if old is site else 0
        inputs: list[Tensor] = []

        def buffered(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                inputs.append(value := value.detach().clone().requires_grad_(value.requires_grad))
            return value

        args, earlier = _mapped(buffered, args), stepper.on_change
        try:
            with streams.captured() as graph:
                _, *results = self._step(tree, args)
        finally:  # this graph is captured anew after any change, so it need not bind the optimizer
            if earlier is None:
                stepper.on_change = None
        site.results = _mapped(_result, results)
        site.graph, site.plan, site.inputs = graph, stepper.plan, inputs


def _mapped(function: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _mapped(function, value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        items = [_mapped(function, item) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    return function(node)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def _result(value: Any) -> Any:
    """Replays would overwrite the tensors inside any other object."""
    if not isinstance(value, (torch.Tensor, *CONSTANTS)):
        raise InvalidTypeError(
            f"with capture=True, aux must be tensors in lists, tuples and dicts; got {type(value).__name__}"
        )
    return _detached(value)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
