"""What the Keras tests share. Keras's framework is fixed for a process: test_keras_frameworks.py starts the others."""

import contextlib
import os

import numpy as np
import pytest

FRAMEWORK = os.environ.get("KERAS_BACKEND", "tensorflow")


@pytest.fixture(autouse=True)
def in_default_precision():
    """JAX runs in 32 bits, as it does for most users."""
    with __import__("jax").enable_x64(False) if FRAMEWORK == "jax" else contextlib.nullcontext():
        yield


def only_on(*frameworks):
    """The other frameworks have no such feature, so there the test is not collected."""
    return lambda test: test if FRAMEWORK in frameworks else None


def assert_same(a, b, tolerance=1e-5):
    for ours, theirs in zip(a.get_weights(), b.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
