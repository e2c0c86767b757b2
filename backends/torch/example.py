"""Running a torch module on a checkpoint's example."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from unifiedopt.adapters.layers import Watcher, watched

from .layouts import LAYERS


@contextlib.contextmanager
def evaluating(model: Any, watcher: Watcher, wrappers: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
    nodes = list(LAYERS.of(model, wrappers)) if isinstance(model, torch.nn.Module) else []
    with contextlib.ExitStack() as stack:
        devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch.no_grad())
        stack.enter_context(watched(((node.path, node.layer) for node in nodes), watcher))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The fast path of a transformer calls none of its layers, and gives zeros for padding.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for node in nodes:
            stack.callback(setattr, node.layer, "training", node.layer.training)
            node.layer.training = False
        # Its forward pass would wait for the other workers, which may not be saving.
        yield model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model, None
