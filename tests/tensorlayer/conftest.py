"""The real TensorLayerX, imported once for each of its backends.

Version 0.5.8 predates torch 2 and Paddle 2.5. What those have renamed is put back here; its own code is unchanged.
"""

import contextlib
import functools
import importlib
import os
import sys
import tempfile
import types
import warnings
from unittest import mock

import pytest

UNUSED = ("tensorlayerx.vision", "tensorlayerx.files", "tensorlayerx.utils.visualize")
"""Images and files, which would need OpenCV and a dozen other packages."""


def _fluid():
    """`paddle.fluid`, from the places that its parts have moved to."""
    import paddle
    from paddle import base
    from paddle.nn import initializer

    def module(**members):
        return types.SimpleNamespace(__path__=[], __spec__=None, **members)

    def nothing(*args):
        return contextlib.nullcontext()

    kinds = "Constant", "Uniform", "Normal", "TruncatedNormal", "MSRA", "Xavier"
    single = module(_is_data_parallel_mode=lambda: False)
    paddle.nn.Layer._build_once = getattr(paddle.nn.Layer, "_build_once", nothing)
    return {
        "paddle.fluid": module(framework=base.framework, core=base.core, unique_name=base.unique_name),
        "paddle.fluid.core": base.core,
        "paddle.fluid.framework": base.framework,
        "paddle.fluid.data_feeder": base.data_feeder,
        "paddle.fluid.dygraph": module(Layer=paddle.nn.Layer, LayerList=paddle.nn.LayerList, parallel_helper=single),
        "paddle.fluid.dygraph.base": module(program_desc_tracing_guard=nothing, param_guard=nothing),
        "paddle.fluid.initializer": module(
            **{f"{k}Initializer": getattr(initializer, f"{k}Initializer") for k in kinds}
        ),
        "paddle.fluid.layers.utils": paddle.utils,
    }


def _own_modules():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "tensorlayerx"}


@functools.cache
def _imported(backend):
    framework = importlib.import_module(backend)
    sys.modules.update({name: mock.MagicMock() for name in UNUSED} | (_fluid() if backend == "paddle" else {}))
    if backend == "paddle":
        framework.fluid = sys.modules["paddle.fluid"]
    with (
        tempfile.TemporaryDirectory() as home,  # it writes its settings there
        mock.patch.dict(os.environ, TL_BACKEND=backend, HOME=home),
        warnings.catch_warnings(action="ignore"),
    ):
        tlx = importlib.import_module("tensorlayerx")
    if backend == "torch":
        members = tlx.nn.Module._named_members
        tlx.nn.Module._named_members = lambda *args, remove_duplicate=True, **kwargs: members(*args, **kwargs)
    return _own_modules()


@contextlib.contextmanager
def _installed(backend):
    sys.modules.update(_imported(backend))
    try:
        # Paddle refuses a parameter's name that an earlier test has used.
        with sys.modules["paddle"].utils.unique_name.guard() if backend == "paddle" else contextlib.nullcontext():
            yield sys.modules["tensorlayerx"]
    finally:
        for name in _own_modules():
            del sys.modules[name]


@pytest.fixture(params=[pytest.param(one, marks=pytest.mark.backend(one)) for one in ("tensorflow", "torch", "paddle")])
def tlx(request):
    """TensorLayerX on each of its backends."""
    with _installed(request.param) as module:
        yield module
