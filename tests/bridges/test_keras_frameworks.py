"""Keras on JAX and on torch. Its framework is fixed for a process, so each gets one, which runs the Keras tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
MODULES = [
    "bridges/test_keras_bridge.py",
    "stored/test_stored_keras.py",
    "takeover/test_takeover_keras.py",
    "bridges/test_keras_loop.py",
    "bridges/test_keras_newer_rules.py",
    "stored/test_stored_muon.py::test_keras",
]
ON_JAX = (
    "test_keras_loop or rate_callbacks or mixed_precision or refusals or bridge.keras or Nadam or after_fit "
    "or newer_rules or muon.weights"
)
"""JAX compiles every eager operation, which is slow. `KERAS_BACKEND=jax pytest -k keras` runs them all."""

KERAS_COMES_LAST = """
import sys

import pytest
import unifiedopt as uo

with uo.use_backend(sys.argv[1]):
    uo.SGD(engine="ops").apply_gradients(uo.tensor([1.0]), uo.variables([1.0]))
assert "keras" not in sys.modules

import keras

assert keras.saving.get_registered_object("unifiedopt>UnifiedOptimizer")
sys.exit(pytest.main(sys.argv[2:]))
"""

BESIDE_TENSORFLOW = """
import keras
import tensorflow as tf
import unifiedopt as uo

plain, layer = tf.Variable([1.0]), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
layer.build((1, 1))
uo.SGD(0.25, engine="ops").apply_gradients([tf.ones(1)], [plain])
uo.SGD(0.25, engine="ops").apply_gradients([keras.ops.ones((1, 1))], layer)
uo.from_native(keras.optimizers.SGD(0.25), layer, engine="ops").apply_gradients(layer.kernel * 0 + 1, layer.kernel)
assert (plain.numpy().item(), layer.kernel.numpy().item()) == (0.75, 0.5)
"""


def run(framework, *arguments):
    settings = {
        "KERAS_BACKEND": framework,
        "UNIFIEDOPT_TEST_BACKENDS": f"numpy,{framework}",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    command = [sys.executable, "-c", *arguments]
    done = subprocess.run(command, env=os.environ | settings, cwd=TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "framework", [pytest.param(name, marks=pytest.mark.backend(name)) for name in ("jax", "torch")]
)
def test_the_same_tests_pass_and_only_users_of_keras_import_it(framework):
    chosen = ["-k", ON_JAX] if framework == "jax" else []
    run(framework, KERAS_COMES_LAST, framework, "-q", "--tb=short", "-p", "no:cacheprovider", *chosen, *MODULES)


@pytest.mark.backend("tensorflow", "jax")
def test_tensorflow_leaves_alone_a_keras_that_runs_on_jax():
    run("jax", BESIDE_TENSORFLOW)
