"""Running an MLX module on a checkpoint's example."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mlx import nn

from unifiedopt.adapters.layers import Watcher, watched

from .layouts import LAYERS


@contextlib.contextmanager
def evaluating(model: Any, watcher: Watcher) -> Iterator[tuple[Any, Any]]:
    nodes = list(LAYERS.of(model)) if isinstance(model, nn.Module) else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(watched(((node.path, node.layer) for node in nodes), watcher))
        for node in nodes:
            stack.callback(node.layer._set_training_mode, node.layer.training)
            node.layer._set_training_mode(False)
        yield model, None
