"""Every optimizer, variant, backend, engine and dtype, against the NumPy reference and against each other.

If UNIFIEDOPT_TEST_RECORDS names a folder, its `<backend>.json` files, written by `unifiedopt conform --wide`
or `--full`, are judged instead of running the same cases again.
"""

import functools
import itertools
import os
from pathlib import Path

import pytest
from default_device import on_cpu

from unifiedopt.adapters.registry import BUILT_IN
from unifiedopt.conformance import record
from unifiedopt.conformance.catalogue import make_case, usual_cases
from unifiedopt.conformance.selection import Selection
from unifiedopt.conformance.trial import try_case
from unifiedopt.conformance.verdict import Verdict
from unifiedopt.rules import RULES

FOLDER = os.environ.get("UNIFIEDOPT_TEST_RECORDS")
OPTIMIZERS = list(RULES)
SHARED_BY_ALL_FRAMEWORKS = ["sgd", "momentum", "adagrad", "adadelta", "rmsprop", "adam", "adamw", "adamax"]
COMPILERS = {"tensorflow": "xla", "jax": "xla", "mlx": "mx.compile"}


@functools.cache
def recorded(backend):
    [found] = record.read([Path(FOLDER, f"{backend}.json")])
    assert (found.backend, found.failure) == (backend, None)
    return found


@functools.cache
def column(backend, optimizer):
    selection = Selection(depth="full" if FOLDER and recorded(backend).selection.depth == "full" else "wide")
    rule, engines = RULES[optimizer], selection.engines_for(optimizer, backend in COMPILERS and on_cpu(backend))
    cases = [make_case(rule, name, selection.depth) for name in usual_cases(rule, selection.depth)]
    if FOLDER:
        runs = [run for run in recorded(backend).runs if run.optimizer == optimizer]
    else:
        runs = [run for case in cases for run in try_case(case, backend, engines)]
    assert [(run.digest, run.engine) for run in runs] == list(itertools.product([c.digest() for c in cases], engines))
    return record.BackendRecord(backend, selection, runs=runs)


def complaints(*records):
    return [f"{failure.title}: {failure.message}\n{failure.command}" for failure in Verdict(records).failures]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_engine_agrees_with_the_reference_and_the_others(backend, optimizer):
    result = column(backend, optimizer)
    assert complaints(result) == []
    assert {run.dtype for run in result.runs if run.steps >= 200} == {"float32", "float64"}


@pytest.mark.parametrize("optimizer", SHARED_BY_ALL_FRAMEWORKS)
def test_the_engines_that_were_compared_are_different_code(backend, optimizer):
    kernels = {run.engine: run.kernels for run in column(backend, optimizer).runs if run.case == "float32"}
    assert kernels["reference"] == {"reference": ["reference"]}
    assert kernels["ops"].keys() == {"ops"}
    assert (kernels["fused"] == {"fused": ["numba"]}) == on_cpu(backend)
    assert ("native" in kernels["native"]) == (backend != "numpy")
    if backend in COMPILERS and optimizer == "adam":
        assert kernels["compiled" if on_cpu(backend) else "fused"] == {"fused": [COMPILERS[backend]]}


@pytest.mark.backend(*BUILT_IN)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_backends_agree_with_each_other(optimizer):
    assert complaints(*(column(backend, optimizer) for backend in BUILT_IN)) == []
