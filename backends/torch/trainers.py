"""Finding the model that a schedule-free optimizer is to follow."""

import sys
from types import FrameType
from typing import Any

import torch

from .models import WRAPPERS

CALLERS = "configure_optimizers", "create_optimizer", "training_step"
"""Where Lightning's module and the Hugging Face `Trainer` make an optimizer, and where the second calls `train`."""


def calling_model(weights: set[int]) -> Any:
    """The model of the trainer whose method is running, if it has some of the weights with these ids."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name in CALLERS:
            owner = frame.f_locals.get("self")
            model = owner if isinstance(owner, torch.nn.Module) else getattr(owner, "model", None)
            if isinstance(model, torch.nn.Module) and not weights.isdisjoint(map(id, model.parameters())):
                return model
        frame = frame.f_back
    return None


def unwrapped(model: Any) -> Any:
    """A wrapper passes `train` and `state_dict` on, and users call those of both."""
    children = list(model.named_children())
    return unwrapped(children[0][1]) if len(children) == 1 and children[0][0] in WRAPPERS else model
