"""Selecting a backend, what that imports, and `unifiedopt backends`."""

import importlib.util
import os
import subprocess
import sys
from importlib import metadata

import numpy as np
from core_support import assert_same, on, refused

import unifiedopt as uo
from unifiedopt.cli import main

FRAMEWORKS = {"torch", "tensorflow", "paddle", "jax", "mlx"}
frameworks = on(*sorted(FRAMEWORKS))


def run(code, folder, **variables):
    environment = os.environ | {"HOME": str(folder), "XDG_CACHE_HOME": str(folder)} | variables
    return subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)


def test_importing_loads_no_framework_and_writes_nothing(tmp_path):
    result = run("import sys, unifiedopt as uo; uo.Adam(); print(*sys.modules)", tmp_path, UNIFIEDOPT_BACKEND="torch")
    modules = set(result.stdout.split())
    assert "unifiedopt" in modules and not modules & {*FRAMEWORKS, "numba", "autograd", "scipy", "rich", "yaml"}
    assert "unifiedopt.engines" not in modules
    assert not result.stderr and not list(tmp_path.iterdir())


def test_a_step_imports_no_other_framework(backend, tmp_path):
    code = (
        "import os, sys, numpy, unifiedopt as uo; opt = uo.SGD(engine='ops')\n"
        "with opt.record(): weights = uo.variables({'w': [numpy.ones(2)]})\n"
        "opt.apply_gradients(opt.gradient(lambda w: uo.ops.sum(w['w'][0]), weights))\n"
        "print(*sys.modules, flush=True); os._exit(0)"  # tearing a framework down takes seconds
    )
    modules = set(run(code, tmp_path, UNIFIEDOPT_BACKEND=backend).stdout.split())
    brought_by_tensorflow = {"jax"} if backend == "tensorflow" else set()
    assert backend in modules and modules & FRAMEWORKS <= {backend, *brought_by_tensorflow}


def test_the_variable_takes_any_case_and_the_usual_aliases(backend, monkeypatch):
    alias = {"torch": "PyTorch", "tensorflow": "TF", "paddle": "PaddlePaddle"}.get(backend, f" {backend} ")
    for spelling in backend.upper(), alias:
        monkeypatch.setenv("UNIFIEDOPT_BACKEND", spelling)
        uo.set_backend(None)
        assert uo.backend() == backend


def test_an_unknown_backend_says_what_to_type(monkeypatch):
    with refused(ValueError, "'mxnet'.*numpy, torch, tensorflow, paddle, jax"):
        uo.set_backend("mxnet")
    assert uo.backend() == "numpy"
    monkeypatch.setenv("UNIFIEDOPT_BACKEND", "mxnet")
    uo.set_backend(None)
    with refused(ValueError, "UNIFIEDOPT_BACKEND=torch"):
        uo.variables([1.0])


def test_a_missing_backend_says_what_to_install(tmp_path):
    result = run("import sys, unifiedopt as uo; sys.modules['jax'] = None; uo.set_backend('jax')", tmp_path)
    assert "MissingDependencyError" in result.stderr and 'pip install ".[jax]"' in result.stderr


@frameworks
def test_with_no_selection_an_optimizer_follows_its_weights(backend):
    opt, weight = uo.SGD(1.0), uo.variables([1.0])
    uo.set_backend(None)
    assert type(uo.variables([1.0])) is np.ndarray
    assert_same(opt.apply_gradients(opt.gradient(uo.ops.sum, weight)), [0])
    array = np.ones(1)
    with refused(TypeError, f"state for {backend} weights, and got numpy", opt, array):
        opt.apply_gradients(np.ones(1), array)


@frameworks
def test_weights_of_another_framework_than_the_selected_are_refused(backend):
    opt, weight, array = uo.SGD(), uo.variables([1.0]), np.ones(1)
    with refused(TypeError, f"backend is {backend}, but the weights belong to numpy", opt, array):
        opt.apply_gradients(np.ones(1), array)
    with uo.use_backend("numpy"), refused(TypeError, f"backend is numpy, but the weights belong to {backend}"):
        opt.gradient(uo.ops.sum, weight)
    assert uo.backend() == backend


def test_the_backends_command(backend, capsys):
    assert main(["backends"]) == 0
    lines = capsys.readouterr().out.splitlines()[:6]
    rows = {line[2:].split()[0]: line for line in lines}
    assert [name for name, line in rows.items() if line[0] == "*"] == [backend]
    assert metadata.version("numpy") in rows["numpy"]
    for name in FRAMEWORKS:
        assert ("installed" if importlib.util.find_spec(name) else "missing    run pip install") in rows[name]


def test_the_backends_command_reports_an_unknown_selection(capsys, monkeypatch):
    monkeypatch.setenv("UNIFIEDOPT_BACKEND", "mxnet")
    uo.set_backend(None)
    assert main(["backends"]) != 0
    assert "unknown backend 'mxnet'" in capsys.readouterr().err
