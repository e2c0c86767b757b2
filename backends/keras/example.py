"""Running a Keras model on a checkpoint's example."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras

from unifiedopt.adapters.layers import Watcher, watched

from .layouts import LAYERS


@contextlib.contextmanager
def evaluating(model: Any, watcher: Watcher) -> Iterator[tuple[Any, Any]]:
    def call(*inputs: Any) -> Any:
        if isinstance(model, keras.Sequential) and inputs:
            _check_axes(getattr(model, "input_shape", ()), getattr(inputs[0], "shape", ()))
        takes_list = len(inputs) > 1 and isinstance(model, keras.Function)
        names = list(inspect.signature(model.call).parameters)
        mode = {"training": False} if "training" in names[1 if takes_list else len(inputs) :] else {}
        return model(list(inputs), **mode) if takes_list else model(*inputs, **mode)

    # The scope drops whatever a layer assigns, the seeds of its generators included.
    with watched(((node.path, node.layer) for node in LAYERS.of(model)), watcher), keras.StatelessScope():
        yield model, call


def _check_axes(declared: Any, given: Any) -> None:
    """A Sequential does not check its input, so one that starts with a Flatten would take its axes in any order."""
    if isinstance(declared, tuple):
        ours, theirs = declared[1:], tuple(given)[1:]
        if ours != theirs and Counter(ours) == Counter(theirs):
            raise ValueError(f"the model takes samples of shape {ours}, got {theirs}")
