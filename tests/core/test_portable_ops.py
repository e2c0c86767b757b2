"""`uo.ops` against NumPy and SciPy, with gradients from central differences of those."""

import numpy as np
import pytest
from core_support import arrays, assert_close, assert_same, refused
from scipy import special, stats

import unifiedopt as uo
from unifiedopt import ops

X, Y, ROW, MATRIX, CUBE = arrays(x=(2, 3), y=(2, 3), row=3, matrix=(3, 2), cube=(2, 2, 3)).values()
POSITIVE, CHANCES, IDS = np.abs(X) + 0.5, special.softmax(Y, axis=1), np.array([[2, 0], [2, 2]])


def same(name, *inputs, oracle=None, **options):
    """A function, its oracle, and the arrays to differentiate it at."""
    oracle = oracle or getattr(np, name)
    return name, lambda *x: getattr(ops, name)(*x, **options), lambda *x: oracle(*x, **options), inputs


def gelu(x):
    return x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


CASES = [
    *(same(name, X) for name in ("abs", "cos", "exp", "sin", "square", "tanh", "transpose")),
    *(same(name, POSITIVE) for name in ("log", "sqrt")),
    *(same(name, X, other) for name in ("maximum", "minimum") for other in (Y, ROW)),
    *(
        same(name, CUBE, **options)
        for name in ("sum", "mean", "max", "min")
        for options in ({}, {"axis": -1}, {"axis": (0, 2), "keepdims": True})
    ),
    *(same("matmul", a, b) for a, b in [(X, MATRIX), (X, ROW), (ROW, MATRIX), (ROW, ROW), (CUBE, MATRIX), (CUBE, ROW)]),
    *(same(name, CUBE, oracle=getattr(special, name), axis=a) for name in ("softmax", "log_softmax") for a in (0, -1)),
    same("power", POSITIVE, Y),
    same("relu", X, oracle=lambda x: x.clip(0)),
    same("sigmoid", X, oracle=special.expit),
    same("softplus", X, oracle=lambda x: np.logaddexp(0, x)),
    same("gelu", X, oracle=gelu),
    same("transpose", CUBE, axes=(-1, 0, 1)),
    same("reshape", CUBE, oracle=lambda x, shape: x.reshape(shape), shape=(-1, 4)),
    same("cross_entropy", X, CHANCES, oracle=lambda x, p: -np.mean(np.sum(p * special.log_softmax(x, 1), 1))),
    ("power", lambda x: ops.power(x, 3), lambda x: x**3, [X]),
    ("power", lambda x: ops.power(2.0, x), np.exp2, [X]),
    ("maximum", lambda x: ops.maximum(0.1, x), lambda x: np.maximum(0.1, x), [X]),
    ("minimum", lambda x: ops.minimum(x, 0), lambda x: np.minimum(x, 0), [X]),
    ("where", lambda x, y: ops.where(x > 0, x, y), lambda x, y: np.where(x > 0, x, y), [X, ROW]),
    ("where", lambda x: ops.where(x > 0, 0.1, x), lambda x: np.where(x > 0, 0.1, x), [X]),
    ("concatenate", lambda *x: ops.concatenate(x, -1), lambda *x: np.concatenate(x, -1), [X, Y]),
    ("stack", lambda *x: ops.stack(x, -1), lambda *x: np.stack(x, -1), [X, Y]),
    ("embedding", lambda table: ops.embedding(table, IDS), lambda table: table[IDS], [MATRIX]),
    ("embedding", lambda table: ops.embedding(table, 1), lambda table: table[1], [MATRIX]),
    (
        "cross_entropy",
        lambda x: ops.cross_entropy(x, IDS),
        lambda x: -np.take_along_axis(special.log_softmax(x, -1), IDS[..., None], -1).mean(),
        [CUBE],
    ),
    (
        "binary_cross_entropy",
        lambda x: ops.binary_cross_entropy(x, uo.tensor(Y > 0)),
        lambda x: -stats.bernoulli.logpmf(Y > 0, special.expit(x)).mean(),
        [X],
    ),
]


def differences(function, inputs, place):
    gradient = np.zeros_like(inputs[place])
    for index in np.ndindex(gradient.shape):
        for sign in 1, -1:
            moved = [x.copy() for x in inputs]
            moved[place][index] += sign * 1e-6
            gradient[index] += sign * function(*moved) / 2e-6
    return gradient


def gradient_of(function, x):
    return uo.SGD().gradient(lambda x: ops.sum(function(x)), uo.variables(np.array(x, float))).gradients


def test_every_function_has_a_case():
    assert {case[0] for case in CASES} == set(ops.__all__)


@pytest.mark.parametrize(("name", "function", "oracle", "inputs"), CASES, ids=[case[0] for case in CASES])
def test_values_and_gradients(backend, name, function, oracle, inputs):
    expected = np.asarray(oracle(*inputs))
    factors = arrays(3, factors=expected.shape)["factors"]

    def loss(weights):
        value = function(*weights)
        return ops.sum(value * uo.tensor(factors)), value

    pairs = uo.SGD().gradient(loss, uo.variables(list(inputs)), has_aux=True)
    assert_close(pairs.aux, expected, 1e-13)
    for place, gradient in enumerate(pairs.gradients):
        assert_close(gradient, differences(lambda *x: np.sum(oracle(*x) * factors), inputs, place), 1e-7)
    if backend != "jax":  # it compiles each operation anew for each dtype, and never widens
        assert uo.to_numpy(function(*[uo.tensor(x.astype("float32")) for x in inputs])).dtype == "float32"


def test_gradients_at_kinks_and_ties(backend):
    x = [-1, 0, 2, 2]
    cases = [
        (ops.relu, [0, 0, 1, 1]),
        (ops.abs, [-1, 0, 1, 1]),
        (lambda x: ops.maximum(x, 0.0), [0, 0.5, 1, 1]),
        (lambda x: ops.minimum(x, 2.0), [1, 1, 0.5, 0.5]),
        (ops.max, [0, 0, 0.5, 0.5]),
        (lambda x: ops.min(-x), [0, 0, -0.5, -0.5]),
        (ops.softplus, special.expit(x)),
    ]
    for function, expected in cases:
        assert_close(gradient_of(function, x), expected)


def test_extreme_values_stay_finite(backend):
    x = [-1e4, 0, 1e4, 1e4]
    assert_close(ops.sigmoid(uo.tensor(x)), [0, 0.5, 1, 1])
    assert_close(gradient_of(ops.sigmoid, x), [0, 0.25, 0, 0])
    assert_close(gradient_of(ops.tanh, x), [0, 1, 0, 0])
    assert_close(gradient_of(ops.gelu, x), [0, 0.5, 1, 1])
    assert_close(gradient_of(lambda x: ops.cross_entropy(x, 0), x), [-1, 0, 0.5, 0.5])
    assert_close(ops.cross_entropy(uo.tensor([[-np.inf, 1.0, 1.0]]), [1]), np.log(2))


def test_a_tie_near_the_largest_number_does_not_overflow(backend):
    large = np.array([3e38, 1.0], "float32")
    for function in ops.maximum, ops.minimum:
        assert uo.to_numpy(function(uo.tensor(large), uo.tensor(large))).tolist() == large.tolist()


def test_nan_is_not_hidden(backend):
    for function in ops.relu, ops.abs, ops.max, ops.min, ops.softplus, lambda x: ops.maximum(x, 0.0):
        assert np.isnan(uo.to_numpy(ops.sum(function(uo.tensor([1.0, np.nan, 2.0])))))


def test_operators_work_on_weights(backend):
    x = uo.variables(POSITIVE)
    assert_close((1 - x) * 0.1 / x + x**2 - (-x), (1 - POSITIVE) * 0.1 / POSITIVE + POSITIVE**2 + POSITIVE, 1e-7)
    assert_same(x > 1, POSITIVE > 1)


def test_bad_arguments_of_ops(backend):
    x = uo.tensor(X)
    cases = [
        (lambda: ops.embedding(x, [2]), ValueError, r"ids must be in \[0, 2\)"),
        (lambda: ops.embedding(x, uo.tensor([-1])), ValueError, "ids must be in"),
        (lambda: ops.embedding(x, [0.5]), TypeError, "ids must be integers"),
        (lambda: ops.cross_entropy(x, [0, 3]), ValueError, "labels must be in"),
        (lambda: ops.cross_entropy(x, [[0], [1]]), ValueError, r"labels must have shape \(2,\)"),
        (lambda: ops.cross_entropy(x, uo.tensor(np.ones((2, 1)))), ValueError, r"labels must have shape \(2, 3\)"),
        (lambda: ops.binary_cross_entropy(x, uo.tensor(ROW)), ValueError, "targets must have shape"),
        (lambda: ops.binary_cross_entropy(x, uo.tensor(np.ones((2, 1)))), ValueError, "targets must have shape"),
        (lambda: ops.exp([1.0]), TypeError, "uo.tensor"),
    ]
    if backend != "numpy":
        cases.append((lambda: ops.matmul(x, MATRIX), TypeError, "tensors of one backend"))
    for call, kind, message in cases:
        with refused(kind, message):
            call()
