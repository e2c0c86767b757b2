"""Running a Paddle layer on a checkpoint's example."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from unifiedopt.adapters.layers import Watcher, watched

from .layouts import LAYERS


@contextlib.contextmanager
def evaluating(model: Any, watcher: Watcher, wrappers: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
    nodes = list(LAYERS.of(model, wrappers)) if isinstance(model, paddle.nn.Layer) else []
    with contextlib.ExitStack() as stack:
        stack.callback(paddle.set_rng_state, paddle.get_rng_state())
        stack.enter_context(paddle.no_grad())
        stack.enter_context(watched(((node.path, node.layer) for node in nodes), watcher))
        for node in nodes:
            stack.callback(setattr, node.layer, "training", node.layer.training)
            node.layer.training = False
        yield model, None
