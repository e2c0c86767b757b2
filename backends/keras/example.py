"""Running a Keras model on a checkpoint's example."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from unifiedopt.adapters.layers import Watcher, watched

from .layouts import LAYERS


@contextlib.contextmanager
def evaluating(model: Any, watcher: Watcher) -> Iterator[tuple[Any, Any]]:
    def call(*inputs: Any) -> Any:
        takes_list = len(inputs) > 1 and isinstance(model, keras.Function)
        return model(list(inputs)) if takes_list else model(*inputs)

    # Inference is the default mode. The scope drops whatever a layer assigns, the seeds of its generators included.
    with watched(((node.path, node.layer) for node in LAYERS.of(model)), watcher), keras.StatelessScope():
        yield model, call
