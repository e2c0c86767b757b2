"""`uo.ops` at the edges that random cases seldom reach: ties, extremes, mixed dtypes, traces and bad arguments."""

import importlib
import itertools
from pathlib import Path

import numpy as np
import pytest
from core_support import arrays, assert_close, assert_same, on, refused
from default_device import on_cpu
from scipy import special

import unifiedopt as uo
from unifiedopt import ops
from unifiedopt.adapters import registry
from unifiedopt.adapters.base import bfloat16
from unifiedopt.ops.dispatch import DTYPES, promote

X, ROW, MATRIX = arrays(x=(2, 3), row=3, matrix=(3, 2)).values()
POSITIVE = np.abs(X) + 0.5
NAN, INF = np.nan, np.inf


def gradient_of(function, x, dtype="float64"):
    def gradient(x):
        return uo.SGD().gradient(lambda x: ops.sum(function(x)), x).gradients

    # Eagerly, JAX would compile every operation by itself, which takes longer.
    return (traced("jax", gradient) if uo.backend() == "jax" else gradient)(uo.variables(np.array(x, dtype)))


def assert_exactly(actual, expected, dtype):
    np.testing.assert_array_equal(uo.to_numpy(actual), np.asarray(expected, dtype), strict=True)


def traced(backend, function):
    if backend == "mlx":
        return importlib.import_module("mlx.core").compile(function)
    framework = importlib.import_module(backend)
    return framework.jit(function) if backend == "jax" else framework.function(function, jit_compile=True)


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
        (lambda x: x * ops.power(x, 0), [1, 1, 1, 1]),
        (lambda x: ops.power(x, 1), [1, 1, 1, 1]),
        (lambda x: ops.power(x, 2), [-2, 0, 4, 4]),
        (lambda x: ops.power(x, uo.tensor([3.0, 0.0, 0.0, 1.0])), [3, 0, 0, 1]),
        (lambda x: ops.power(0.0, x * x), [0, 0, 0, 0]),
        (lambda x: x * ops.stop_gradient(x), x),
        (lambda x: x * ops.cast(ops.cast(x, "int32"), x.dtype), x),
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
    assert_close(ops.log_softmax(uo.tensor(x)), special.log_softmax(x))
    assert_close(ops.cross_entropy(uo.tensor(x), 0), 2e4 + np.log(2))
    for labels in [1], uo.tensor([[0.0, 1.0, 0.0]]):
        assert_close(ops.cross_entropy(uo.tensor([[-INF, 1.0, 1.0]]), labels), np.log(2))
    far = np.float32(1e4 + np.arange(4))
    assert_close(ops.layer_norm(uo.tensor(far)), (np.arange(4) - 1.5) / np.sqrt(1.25 + 1e-5), 1e-3)


def test_a_tie_near_the_largest_number_does_not_overflow(backend):
    large = np.array([3e38, 1.0], "float32")
    for function in ops.maximum, ops.minimum:
        assert uo.to_numpy(function(uo.tensor(large), uo.tensor(large))).tolist() == large.tolist()


def test_nan_is_not_hidden(backend):
    for function in ops.relu, ops.abs, ops.max, ops.min, ops.softplus, lambda x: ops.maximum(x, 0.0):
        assert np.isnan(uo.to_numpy(ops.sum(function(uo.tensor([1.0, np.nan, 2.0])))))


def test_nan_is_the_largest_for_argmax(backend):
    assert_exactly(ops.argmax(uo.tensor([[1, NAN, 2, NAN], [-INF] * 4, [1, 2, INF, INF]]), 1), [1, 0, 2], "int64")


@pytest.mark.parametrize(("size", "dtype"), [((4,), "float32"), ((2, 2), "float64"), ((2, 1, 2), "float32")])
def test_max_pool_of_extremes_and_near_ties(backend, size, dtype):
    lowest, near = np.finfo(dtype).min, 1 + 1e-6
    ordinary = np.array([[1, 2, 2, 2], [1, 1, near, 1], [lowest] * 4, [-INF, 0, 0, -INF], [1, INF, INF, 1]], dtype)
    odd = np.array([[NAN, 1, 2, 0], [1, NAN, 2, 0], [1, 2, 0, NAN], [-INF] * 4, [lowest] * 4], dtype)

    def pool(x):
        return ops.reshape(ops.max_pool(ops.reshape(x, (-1, *size, 1)), size), (-1,))

    assert_exactly(gradient_of(pool, ordinary, dtype), np.eye(4)[ordinary.argmax(1)], dtype)
    for function in [pool, traced(backend, pool)] if backend == "tensorflow" else [pool]:
        assert_exactly(function(uo.tensor(odd)), odd.max(1), dtype)


def test_a_maximum_over_two_inner_axes(backend):
    x = arrays(dtype="float32", x=(8, 4, 2, 4, 2, 4))["x"]
    assert_same(gradient_of(lambda x: ops.max(x, (2, 4)), x, "float32"), x == x.max((2, 4), keepdims=True))


def test_a_comparison_has_a_mean_and_a_sum(backend):
    is_large = uo.tensor(np.float32([1, 0, 1])) > 0.5
    assert_close(ops.mean(is_large), 2 / 3, 1e-7)
    assert_exactly(ops.sum(is_large), 2, "int64")
    assert_exactly(ops.sum(uo.tensor(np.full(3, 2**31 - 1, "int32"))), 3 * (2**31 - 1), "int64")


def test_large_integers_are_exact(backend):
    x = np.array([2**53 + 1, -(2**63), 2**53])
    assert_exactly(ops.max(uo.tensor(x)), x[0], "int64")
    assert_exactly(ops.min(uo.tensor(x)), x[1], "int64")
    assert_exactly(ops.relu(uo.tensor(x)), x.clip(0), "int64")
    assert_exactly(ops.pad(uo.tensor(x), [(1, 0)]), [0, *x], "int64")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_adds_in_float32(backend, dtype):
    """A running sum of ones stops at 2048 in float16, and at 256 in bfloat16."""
    bfloat16()
    ones = uo.tensor(np.ones((1, 4096, 2), dtype))
    assert_exactly(ops.sum(ones, 1), [[4096, 4096]], dtype)
    assert_exactly(ops.matmul(ops.transpose(ones[0]), ones[0]), np.full((2, 2), 4096), dtype)
    assert_exactly(ops.conv(ones, ops.reshape(ones, (4096, 2, 1))), [[[8192]]], dtype)
    assert_exactly(ops.attention(ones[:, :1], ones, ones), [[[1, 1]]], dtype)
    assert_exactly(gradient_of(lambda x: ops.mean(ops.square(x)), np.ones(4096), dtype), np.full(4096, 2**-11), dtype)


def test_mixed_dtypes_meet_in_one(backend):
    x, whole = uo.tensor(np.float32([1, 2])), uo.tensor(np.int64([2, 2]))
    assert_exactly(ops.maximum(x, whole), [2, 2], "float32")
    assert_exactly(ops.equal(whole, uo.tensor(np.int32([1, 2]))), [False, True], "bool")
    assert_exactly(ops.matmul(x, uo.tensor([1.0, 0.5])), 2, "float64")
    assert_exactly(ops.concatenate([x > 1, whole]), [0, 1, 2, 2], "int64")
    assert_exactly(ops.where(np.array([1, 0]), whole, 0.5), [2, 0.5], "float32")
    assert_exactly(ops.where(x > 1, x > 0, False), [False, True], "bool")
    assert_exactly(gradient_of(lambda half: ops.matmul(x, half), [0, 0], "float16"), [1, 2], "float16")
    for dtype in x.dtype, np.float32, np.dtype("float32"):
        assert_exactly(ops.cast(whole, dtype), [2, 2], "float32")
    assert_exactly(ops.cast(x, (x > 0).dtype), [True, True], "bool")


@on("jax")
def test_promotion_is_that_of_jax(backend):
    import jax.numpy as jnp

    for pair in itertools.product(set(DTYPES) - {"uint64"}, repeat=2):  # JAX leaves the integers for that one
        assert promote(pair) == jnp.promote_types(*pair).name, pair


@on("jax")
def test_jax_in_its_32_bit_mode(backend):
    import jax

    with jax.enable_x64(False):
        x = uo.tensor(np.float32([1, 3]))
        assert_exactly(ops.argmax(x), 1, "int32")
        assert_exactly(ops.sum(x > 0), 2, "int32")
        with refused(TypeError, "not set up for float64"):
            ops.cast(x, "float64")


def test_complex_values(backend):
    z = np.complex64([3 + 4j, 1j])
    assert_exactly(ops.abs(uo.tensor(z)), [5, 1], "float32")
    assert_exactly(ops.mean(uo.tensor(z)), 1.5 + 2.5j, "complex64")
    assert_exactly(ops.matmul(uo.tensor(z), uo.tensor(np.float32([1, 2]))), 3 + 6j, "complex64")


def test_an_empty_batch(backend):
    x = uo.tensor(np.zeros((0, 4, 2), "float32"))
    kernel, rows = uo.tensor(np.ones((2, 2, 3), "float32")), np.zeros((0, 4), "int32")
    assert_exactly(ops.sum(x, 0), np.zeros((4, 2)), "float32")
    results = ops.conv(x, kernel), ops.max_pool(x, 2), ops.avg_pool(x, 2), ops.max(x, 1), ops.argmax(x, 1)
    assert [tuple(y.shape) for y in results] == [(0, 3, 3), (0, 2, 2), (0, 2, 2), (0, 2), (0, 2)]
    results = ops.layer_norm(x), ops.softmax(x), ops.attention(x, x, x, causal=True), ops.embedding(kernel[0, 0], rows)
    assert [tuple(y.shape) for y in results] == [(0, 4, 2)] * 3 + [(0, 4)]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_query_that_sees_no_key_gives_zeros(backend, dtype):
    """With padding on the left, the first query's only causal key is masked."""
    x = np.asarray([[[[1, 2], [3, 4], [3, 4]]]], dtype)

    def attend(x):
        return ops.attention(x, x, x, mask=[False, True, True], causal=True)

    assert_close(attend(uo.tensor(x)), [[[[0, 0], [3, 4], [3, 4]]]], 1e-6)
    assert_close(gradient_of(attend, x, dtype), [[[[0, 0], [1.5, 1.5], [0.5, 0.5]]]], 1e-4)


def test_ignored_labels(backend):
    assert_close(ops.cross_entropy(uo.tensor(X), [-100, 2], ignore_index=-100), -special.log_softmax(X[1])[2])
    assert_same(ops.cross_entropy(uo.tensor(X), [0, 0], ignore_index=0), 0)
    assert_same(gradient_of(lambda x: ops.cross_entropy(x, [0, 0], ignore_index=0), X), np.zeros((2, 3)))


@on("tensorflow", "jax", "mlx")
def test_a_trace_gives_nan_for_an_index_out_of_range(backend):
    def function(x, ids):
        return ops.cross_entropy(x, ids[:2]), ops.cross_entropy(x, ids[1:]), ops.embedding(x, ids)

    *losses, rows = traced(backend, function)(uo.tensor(X), uo.tensor([-1, 1, 3]))
    assert np.isnan(uo.to_numpy(losses)).all()
    assert_exactly(rows, [[NAN] * 3, X[1], [NAN] * 3], "float64")


@on("tensorflow")
def test_same_padding_is_that_of_tensorflow(backend):
    import tensorflow as tf

    for size, stride in itertools.product([(2, 3), (4, 1)], [(1, 2), (3, 4)]):
        x, kernel = map(uo.tensor, arrays(dtype="float32", x=(2, 6, 7, 2), kernel=(*size, 2, 3)).values())
        assert_close(ops.conv(x, kernel, stride, "same"), tf.nn.conv2d(x, kernel, stride, "SAME").numpy(), 1e-5)
        assert_close(ops.max_pool(x, size, stride, "same"), tf.nn.max_pool2d(x, size, stride, "SAME").numpy(), 0)
        assert_close(ops.avg_pool(x, size, stride, "same"), tf.nn.avg_pool2d(x, size, stride, "SAME").numpy(), 1e-5)


def every_layer(kernel, x, labels):
    """`x` is (batch, length, 2), and the first value of each position is its mask."""
    y = ops.conv(ops.pad(x, [(0, 0), (1, 0), (0, 0)]), kernel)
    y = ops.max_pool(y, 2, 1, "same") + ops.avg_pool(y, 3, 1, "same") * ops.stop_gradient(y)
    y = ops.layer_norm(y, kernel[0, 0], kernel[1, 0])
    y = ops.attention(y, y, ops.gelu(y), mask=x[:, None, :, 0] > 0, causal=True)
    return ops.cross_entropy(y, labels, ignore_index=1) * ops.mean(ops.argmax(x, -1))


def loss_and_gradient(kernel, x, labels):
    pairs = uo.SGD().gradient(every_layer, kernel, x, labels)
    return pairs.loss, pairs.gradients


def assert_as_on_numpy(function):
    kernel, x = arrays(dtype="float32", kernel=(2, 2, 3), x=(2, 4, 2)).values()
    labels = np.int32([[0, 1, 2, 2], [1, 0, 2, 0]])
    loss, gradient = function(uo.variables(kernel), uo.tensor(x), uo.tensor(labels))
    with uo.use_backend("numpy"):
        expected = loss_and_gradient(kernel, x, labels)
    assert_close(loss, expected[0], 1e-5)
    assert_close(gradient, expected[1], 1e-4)


@on("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_a_graph_that_knows_neither_batch_nor_length(backend, xla):
    import tensorflow as tf

    def function(kernel, x, labels):
        signature = tf.TensorSpec((None, None, 2)), tf.TensorSpec((None, None), tf.int32)
        graph = tf.function(lambda *data: loss_and_gradient(kernel, *data), signature, jit_compile=xla)
        return graph(x, labels)

    assert_as_on_numpy(function)


@on("tensorflow")
def test_a_graph_that_does_not_know_the_rank(backend):
    import tensorflow as tf

    graph = tf.function(lambda x: ops.mean(ops.relu(x)), [tf.TensorSpec(None, tf.float64)])
    assert_close(graph(uo.tensor(X)), X.clip(0).mean())


@on("torch")
def test_torch_compiles_them_as_one_graph(backend, monkeypatch):
    import torch

    monkeypatch.delitem(registry.owners, torch.nn.Parameter, raising=False)  # as in a program that has met none
    compiled = torch.compile(every_layer, backend="eager", fullgraph=True)

    def function(kernel, x, labels):
        loss = compiled(kernel, x, labels)
        return loss, *torch.autograd.grad(loss, kernel)

    assert_as_on_numpy(function)


def test_the_defaults_serve_a_third_party_backend(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "backend")
    from unifiedopt_boxed.adapter import BoxedBackend

    boxed = BoxedBackend()
    monkeypatch.setitem(registry.owners, boxed.tensor_types[0], boxed)
    assert_as_on_numpy(lambda *arrays: loss_and_gradient(*map(boxed.tensor, arrays)))


def test_operators_work_on_weights(backend):
    x = uo.variables(POSITIVE)
    assert_close((1 - x) * 0.1 / x + x**2 - (-x), (1 - POSITIVE) * 0.1 / POSITIVE + POSITIVE**2 + POSITIVE, 1e-7)
    assert_same(x > 1, POSITIVE > 1)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_an_index_out_of_range_is_refused_on_a_cpu_and_gives_nan_on_a_gpu(backend, as_on_a_gpu, monkeypatch):
    x = uo.tensor(X)
    if as_on_a_gpu:
        monkeypatch.setattr(type(registry.load(backend)), "is_on_host", lambda *_: False)
    for call, message in [
        (lambda: ops.embedding(x, [2]), r"ids must be in \[0, 2\)"),
        (lambda: ops.embedding(x, uo.tensor([-1])), "ids must be in"),
        (lambda: ops.cross_entropy(x, [0, 3]), "labels must be in"),
        (lambda: ops.cross_entropy(x, [0, -100], ignore_index=-1), "labels must be in"),
    ]:
        if on_cpu() and not as_on_a_gpu:
            with refused(ValueError, message):
                call()
        else:
            assert np.isnan(uo.to_numpy(call())).all()


def test_bad_arguments_of_ops(backend):
    x, images, kernel = map(uo.tensor, (X, np.ones((1, 4, 4, 2)), np.ones((5, 1, 2, 3))))
    cases = [
        (lambda: ops.embedding(x, [0.5]), TypeError, "ids must be integers"),
        (lambda: ops.cross_entropy(x, [[0], [1]]), ValueError, r"labels must have shape \(2,\)"),
        (lambda: ops.cross_entropy(x, uo.tensor(np.ones((2, 1)))), ValueError, r"labels must have shape \(2, 3\)"),
        (lambda: ops.binary_cross_entropy(x, uo.tensor(ROW)), ValueError, "targets must have shape"),
        (lambda: ops.binary_cross_entropy(x, uo.tensor(np.ones((2, 1)))), ValueError, "targets must have shape"),
        (lambda: ops.cross_entropy(x, x, ignore_index=0), ValueError, "ignore_index needs labels that are class"),
        (lambda: ops.cross_entropy(x, [0, 1], ignore_index=0.5), TypeError, "ignore_index must be an integer"),
        (lambda: ops.sum(x, 2), ValueError, "axis 2 is out of range"),
        (lambda: ops.sum(x, (1, -1)), ValueError, "twice"),
        (lambda: ops.argmax(x, (0, 1)), TypeError, "axis must be an integer"),
        (lambda: ops.max(uo.tensor(X[:0])), ValueError, "at least one value"),
        (lambda: ops.matmul(x, x), ValueError, "cannot multiply"),
        (lambda: ops.stack([]), TypeError, "got none"),
        (lambda: ops.cast(x, "flaot32"), ValueError, "did you mean 'float32'"),
        (lambda: ops.pad(x, [(1, 1)]), ValueError, "widths must be 2 pairs"),
        (lambda: ops.pad(x, [(0, 0), (-1, 0)]), ValueError, "at least 0"),
        (lambda: ops.pad(x > 0, [(0, 0), (1, 0)], 0.5), ValueError, "cannot be padded"),
        (lambda: ops.layer_norm(x, x), ValueError, r"scale must have shape \(3,\)"),
        (lambda: ops.layer_norm(x, epsilon=-1), ValueError, "epsilon"),
        (lambda: ops.conv(x, x), ValueError, "1 to 3 axes of space"),
        (lambda: ops.conv(images, kernel[:, :, :1]), ValueError, "then 2 inputs"),
        (lambda: ops.conv(images, kernel), ValueError, "does not fit"),
        (lambda: ops.conv(images, kernel, padding="full"), ValueError, "unknown padding"),
        (lambda: ops.conv(images, kernel, (1, 1, 1), "same"), ValueError, "stride must be"),
        (lambda: ops.max_pool(images, 0), ValueError, "size must be"),
        (lambda: ops.attention(x, x, x[:1]), ValueError, "attention takes"),
        (lambda: ops.attention(x, x, x, mask=np.ones((2, 2), "float32")), TypeError, "mask must be bool"),
        (lambda: ops.attention(x, x, x, mask=x > 0), ValueError, r"broadcast to shape \(2, 2\)"),
        (lambda: ops.exp([1.0]), TypeError, "uo.tensor"),
    ]
    if backend != "numpy":
        cases.append((lambda: ops.matmul(x, MATRIX), TypeError, "tensors of one backend"))
    for call, kind, message in cases:
        with refused(kind, message):
            call()
