"""Running a model of Flax or Equinox on a checkpoint's example."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax

from unifiedopt.adapters.layers import Watcher, watched

from .layouts import nodes


@contextlib.contextmanager
def evaluating(model: Any, watcher: Watcher) -> Iterator[tuple[Any, Any]]:
    """An NNX model comes as a copy, so its mode, statistics and keys may change."""
    nnx, equinox, linen = map(sys.modules.get, ("flax.nnx", "equinox", "flax.linen"))
    call = None
    if nnx and isinstance(model, nnx.Module):
        model.eval()
    elif equinox and isinstance(model, equinox.Module):
        model = equinox.nn.inference_mode(model)
        call, watcher = functools.partial(_one_by_one, model), functools.partial(_with_batches, watcher)

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        run = functools.partial(method, *args, **kwargs)
        return (
            watcher(".".join(context.module.path), (args, kwargs), run) if context.method_name == "__call__" else run()
        )

    layers = [(node.path, node.layer) for node in nodes(model)]
    with linen.intercept_methods(intercept) if linen and not layers else watched(layers, watcher):
        yield model, call


def _one_by_one(model: Any, *inputs: Any) -> Any:
    """An Equinox model takes one sample. Inputs that it cannot take as a batch are one sample."""
    try:
        return jax.vmap(lambda *sample: model(*sample))(*inputs)
    except (TypeError, ValueError, IndexError):
        return model(*inputs)


def _with_batches(watcher: Watcher, path: str, arguments: Any, call: Callable[[], Any]) -> Any:
    """Under `vmap` a layer sees one sample, which stands for the whole batch that the watcher is to see."""
    results = []

    def batch(value: Any) -> Any:
        return batch(value.val) if isinstance(value, jax.core.Tracer) and hasattr(value, "val") else value

    def run() -> Any:
        results.append(call())
        return jax.tree.map(batch, results[0])

    watcher(path, jax.tree.map(batch, arguments), run)
    return results[0]
