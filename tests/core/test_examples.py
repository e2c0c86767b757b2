"""Every example runs, learns, and prints the same figures on each backend that it is meant for."""

import contextlib
import functools
import io
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from core_support import on

import unifiedopt as uo

EXAMPLES = Path(__file__).parents[2] / "examples"


@functools.cache
def output(name, backend, **options):
    with uo.use_backend(backend), contextlib.redirect_stdout(io.StringIO()) as printed:
        scope = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=name if options else "__main__")
        if options:
            scope["train"](**options)
    return printed.getvalue()


def losses(text):
    return np.array(re.findall(r"loss (\S+)", text), float)


def assert_learns_as_on_numpy(name, backend, factor, **options):
    curve, expected = (losses(output(name, each, **options)) for each in (backend, "numpy"))
    np.testing.assert_allclose(curve, expected, rtol=0, atol=1.5e-4)  # four digits are printed
    assert curve[-1] < factor * curve[0]


def test_digits(backend):
    assert_learns_as_on_numpy("digits", backend, 0.1)
    assert f"backend: {backend}" in output("digits", backend)
    assert float(re.search(r"held-out accuracy: (.*)%", output("digits", backend))[1]) >= 95


@pytest.mark.parametrize("name", ["convnet", "transformer"])
def test_a_short_run_of_the_portable_models(backend, name):
    assert_learns_as_on_numpy(name, backend, 0.9, steps=10)


@pytest.mark.parametrize("name", ["convnet", "transformer"])
def test_the_portable_models_learn_their_tasks(name):
    assert float(re.search(r"held-out accuracy: (.*)%", output(name, "numpy"))[1]) >= 95


def test_wide_and_deep(backend):
    assert_learns_as_on_numpy("wide_and_deep", backend, 0.7)
    moved, kept = map(int, re.findall(r"(\d+) of 5000", output("wide_and_deep", backend)))
    assert 0 < kept < moved == 200


def test_auxiliary_output(backend):
    assert_learns_as_on_numpy("auxiliary_output", backend, 0.2)


@on("torch", "tensorflow", "paddle")
@pytest.mark.parametrize("kind", ["model", "loss_tensor"])
def test_framework_examples(backend, kind, monkeypatch):
    monkeypatch.setenv("UNIFIEDOPT_BACKEND", backend)
    models = {"torch": "torch_module", "tensorflow": "keras_model", "paddle": "paddle_layer"}
    curve = losses(output(models[backend] if kind == "model" else kind, backend))
    assert curve[-1] < 0.05 * curve[0]
