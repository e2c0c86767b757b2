"""What torch has switched on around a step: CUDA graphs, autocast, threads and process groups."""

import contextlib
from typing import Any

import torch

from unifiedopt.adapters.capabilities import Execution
from unifiedopt.errors import UnsupportedError

from . import distributed
from .memory import is_forked, single_threaded

_DEVICES = ["cpu", *(device.type for device in [torch.accelerator.current_accelerator()] if device)]


class TorchExecution(Execution):
    def run(self, stepper: Any, tree: Any, gradients: list[Any]) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a CUDA graph would repeat this step's rate and count for ever; apply the gradients outside it"
            )
        if distributed.has_process_group():
            gradients = distributed.prepare(stepper, tree, gradients)
        if not (any(map(torch.is_autocast_enabled, _DEVICES)) or is_forked()):
            return stepper.step(tree, gradients)
        with single_threaded() if is_forked() else contextlib.nullcontext(), contextlib.ExitStack() as stack:
            for device in _DEVICES:  # autocast would take a rule's matrix products to half precision
                stack.enter_context(torch.autocast(device, enabled=False))
            return stepper.step(tree, gradients)
