"""What the call stack shows of the trainer or wrapper that uses a bridge."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from unifiedopt.errors import UnsupportedError

from .models import WRAPPERS

CALLERS = "configure_optimizers", "create_optimizer", "training_step"
"""Where Lightning's module and the Hugging Face `Trainer` make an optimizer, and where the second calls `train`."""


def _callers(*methods: str) -> Iterator[Any]:
    """The objects that are running a method of one of these names."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name in methods:
            yield frame.f_locals.get("self")
        frame = frame.f_back


def calling_model(weights: set[int]) -> Any:
    """The model of the trainer whose method is running, if it has some of the weights with these ids."""
    for owner in _callers(*CALLERS):
        model = owner if isinstance(owner, torch.nn.Module) else getattr(owner, "model", None)
        if isinstance(model, torch.nn.Module) and not weights.isdisjoint(map(id, model.parameters())):
            return model
    return None


def check_not_partitioned(rules: list[Any]) -> None:
    """While the optimizer is made."""
    for rule in (rule for rule in rules if rule.evaluation or rule.sums_over_weights()):
        if any(isinstance(owner, torch.optim.Optimizer) for owner in _callers("_init_local_optimizer")):
            raise UnsupportedError(
                f"ZeroRedundancyOptimizer gives each worker some of the weights, and {rule.__name__} needs them all; "
                "shard with fully_shard"
            )


def unwrapped(model: Any) -> Any:
    """A wrapper passes `train` and `state_dict` on, and users call those of both."""
    children = list(model.named_children())
    return unwrapped(children[0][1]) if len(children) == 1 and children[0][0] in WRAPPERS else model
