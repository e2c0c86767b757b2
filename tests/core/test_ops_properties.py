"""Every one of `uo.ops` across ranks, axes and dtypes: values, dtypes, and gradients from central differences.

UNIFIEDOPT_TEST_DEPTH multiplies the number of examples.
"""

import os

import numpy as np
import pytest
from core_support import on
from hypothesis import given, note, seed, settings
from hypothesis import strategies as st
from ops_cases import CASES, FLOATS, Draws, exact, smooth

import unifiedopt as uo
from unifiedopt import ops
from unifiedopt.adapters.base import bfloat16

DEPTH = int(os.environ.get("UNIFIEDOPT_TEST_DEPTH", "1"))
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
"""Of the largest value. For half precision, that is four roundings."""
ERROR_OF_DIFFERENCES = 1e-7

bfloat16()


def differences(function, inputs, place):
    gradient = np.zeros_like(inputs[place])
    for index in np.ndindex(gradient.shape):
        for sign in 1, -1:
            moved = [x.copy() for x in inputs]
            moved[place][index] += sign * 1e-6
            gradient[index] += sign * function(*moved) / 2e-6
    return gradient


def assert_near(actual, expected, dtype, tolerance):
    actual = uo.to_numpy(actual)
    assert (actual.shape, actual.dtype.name) == (expected.shape, dtype)
    bound = tolerance * max(1, np.abs(expected).max())
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=bound, equal_nan=False)


def check(name, data, trace):
    d = Draws(data)
    case = CASES[name](d, name)
    note(f"{d.dtype} {[x.shape for x in case.inputs]}")
    expected = np.asarray(case.oracle(*case.inputs), float)
    dtype = case.dtype or (d.dtype if d.dtype in FLOATS else case.of_whole or d.dtype)
    inputs = [x.astype(d.dtype) for x in case.inputs]
    if d.dtype not in FLOATS or dtype not in FLOATS:
        assert_near(trace(case.function)(*map(uo.tensor, inputs)), expected, dtype, TOLERANCES.get(dtype, 0))
        return
    factors = np.asarray(d.rng.integers(1, 9, expected.shape) / 4)

    def loss(weights):
        value = case.function(*weights)
        return ops.sum(ops.cast(value, "float64") * uo.tensor(factors)), value

    def value_and_gradients(weights):
        pairs = uo.SGD().gradient(loss, weights, has_aux=True)
        return pairs.aux, pairs.gradients

    value, gradients = trace(value_and_gradients)(uo.variables(inputs))
    assert_near(value, expected, dtype, TOLERANCES[dtype])
    for place, gradient in enumerate(gradients):
        wanted = differences(lambda *x: np.sum((case.slope or case.oracle)(*x) * factors), case.inputs, place)
        assert_near(gradient, wanted, d.dtype, max(TOLERANCES[d.dtype], ERROR_OF_DIFFERENCES))


def run(name, examples, trace=lambda function: function):
    @seed(name)
    @settings(max_examples=examples * DEPTH)
    @given(st.data())
    def each(data):
        check(name, data, trace)

    each()


def test_every_function_has_cases():
    assert set(CASES) == set(ops.__all__)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(backend, name):
    is_simple = CASES[name] in (smooth, exact)
    if backend != "jax":
        run(name, 6 if is_simple else 15)
        return
    import jax

    # One quick compilation for each example, and not one for each operation in it.
    run(name, 2 if is_simple else 4, lambda f: jax.jit(f, compiler_options={"xla_backend_optimization_level": 0}))


@on("tensorflow")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_a_graph(backend, name):
    import tensorflow as tf

    run(name, 2, lambda function: tf.function(function, autograph=False))
