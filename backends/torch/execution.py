"""What torch has switched on around a step: CUDA graphs, autocast, threads and process groups."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from unifiedopt.adapters.capabilities import Execution
from unifiedopt.adapters.math import Tensor
from unifiedopt.step import interrupts

from . import distributed, streams
from .capture import captured_step
from .math import MATH
from .memory import is_forked, single_threaded
from .triton_launch import sent

_DEVICES = ["cpu", *(device.type for device in [torch.accelerator.current_accelerator()] if device)]
_ON_HOST = torch.empty(0, device="cpu")


class TorchExecution(Execution):
    xp, keeps_steady = MATH, True
    _planning = threading.local()

    def run(self, stepper: Any, tree: Any, gradients: list[Any]) -> Any:
        if not distributed.has_process_group():
            return self._run(stepper, tree, gradients)
        gradients, self._planning.then = distributed.prepare(stepper, tree, gradients)
        try:
            return self._run(stepper, tree, gradients)
        finally:
            self._planning.then = None

    def _run(self, stepper: Any, tree: Any, gradients: list[Any]) -> Any:
        step = functools.partial(captured_step, stepper) if streams.is_capturing() else stepper.step
        if not (any(map(torch.is_autocast_enabled, _DEVICES)) or is_forked()):
            return step(tree, gradients)
        with single_threaded() if is_forked() else contextlib.nullcontext(), contextlib.ExitStack() as stack:
            for device in _DEVICES:  # autocast would take a rule's matrix products to half precision
                stack.enter_context(torch.autocast(device, enabled=False))
            return step(tree, gradients)

    def is_tracing(self) -> bool:
        return streams.is_capturing()

    def settle(self, stepper: Any) -> None:
        """The user's own graphs count on the device for good."""
        if stepper.state.traced and stepper.on_change is None:
            with stepper.turns.taken(), interrupts.held():
                stepper.state.count_on_host()
                stepper.traced_names = set()
                stepper.forget_plans()

    @contextlib.contextmanager
    def outside_trace(self, tree: Any) -> Iterator[None]:
        self._planning.device = _first_tensor(tree).device
        with streams.outside_capture():
            yield

    def planned(self, tree: Any) -> None:
        if share_out := getattr(self._planning, "then", None):
            share_out(tree)

    def counter(self, value: Any) -> Tensor:
        with torch.inference_mode(False):
            return sent(np.array(value if type(value) is list else float(value), np.float64), self._planning.device)

    def counts_on_device(self, tree: Any) -> bool:
        return streams.is_on_gpu(_first_tensor(tree))

    def can_capture(self, tree: Any) -> bool:
        return self.counts_on_device(tree) and not streams.is_capturing()

    # These import the engines, which most commands do not need.

    def numbers(self, plan: Any, stepper: Any) -> Any:
        return importlib.import_module(".numbers", __package__).DeviceNumbers(plan, stepper)

    def captured(self, stepper: Any, step: Any) -> Any:
        return importlib.import_module(".captured", __package__).CapturedStep(stepper, step)


def _first_tensor(tree: Any) -> Tensor:
    """The step has yet to check the weights."""
    return tree.leaves[0] if isinstance(tree.leaves[0], torch.Tensor) else _ON_HOST
