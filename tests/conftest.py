"""Which backends this environment is meant to have, and the fixture that runs a test on each.

UNIFIEDOPT_TEST_BACKENDS lists them (default: all six). A listed backend that is missing fails its tests.
"""

import gc
import importlib
import os
import random
import signal

import pytest
from hypothesis import HealthCheck, settings

import unifiedopt as uo

ALL_BACKENDS = "numpy,torch,tensorflow,paddle,jax,mlx"
BACKENDS = os.environ.get("UNIFIEDOPT_TEST_BACKENDS", ALL_BACKENDS).split(",")

os.environ.pop("UNIFIEDOPT_BACKEND", None)
os.environ.setdefault("JAX_ENABLE_X64", "1")  # tests of the 32-bit mode use jax.enable_x64(False)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Most of XLA's time here goes to machine code for tiny arrays. Its own rewrites stay on, and `conform` runs with both.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
gc.set_threshold(50_000)  # tracing and compiling make many objects, and each collection walks a whole framework

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--frameworks-needed",
        choices=["none", "one", "several"],
        action="append",
        help="run only the tests that need this many frameworks besides NumPy",
    )


def pytest_collection_modifyitems(config, items):
    """Keep the tests that belong to this environment, so that tox runs each test once."""
    wanted = config.getoption("--frameworks-needed")
    kept, left = [], []
    for item in items:
        needed = {name for mark in item.iter_markers("backend") for name in mark.args} - {"numpy"}
        amount = ["none", "one", "several"][min(len(needed), 2)]
        belongs = needed <= set(BACKENDS) and (not wanted or amount in wanted)
        (kept if belongs else left).append(item)
    config.hook.pytest_deselected(items=left)
    items[:] = kept


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.backend(name)) for name in ALL_BACKENDS.split(",")])
def backend(request):
    """The name of each backend in turn, selected for the length of the test."""
    uo.set_backend(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _x64_switch_of_old_jax(request):
    if any("jax" in mark.args for mark in request.node.iter_markers("backend")):
        import jax.experimental

        if not hasattr(jax, "enable_x64"):  # before 0.8
            jax.enable_x64 = jax.experimental.enable_x64


@pytest.fixture(autouse=True)
def _seeded_layers(request):
    """The frameworks' layers draw their first weights at random. Keras takes its seeds from Python's generator."""
    random.seed(0)
    for name in {name for mark in request.node.iter_markers("backend") for name in mark.args}:
        if seed := {"torch": "manual_seed", "paddle": "seed"}.get(name):
            getattr(importlib.import_module(name), seed)(0)


@pytest.fixture(autouse=True)
def _unselect_backend():
    yield
    uo.set_backend(None)
