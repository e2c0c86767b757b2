"""Nestings, models, names, and which state belongs to which weight."""

import collections
import copy
import pickle

import numpy as np
import pytest
from core_support import (
    adam,
    adam_each,
    advance,
    arrays,
    assert_close,
    assert_same,
    gradients_like,
    on,
    refused,
    tensors,
    train,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import unifiedopt as uo

START = arrays(a=(2, 3), b=(2, 3))
GRADIENTS = gradients_like(START, 6)
Point = collections.namedtuple("Point", "x y")
in_place = on("numpy", "torch", "tensorflow", "paddle")


def test_a_nesting_comes_back_as_it_went_in(backend):
    x, y, z, w = uo.variables([np.full(2, float(i)) for i in range(4)])
    weights = {"z": [Point(x, y), None], "a": collections.OrderedDict(t=(z,), u=w), "empty": {}}
    opt = uo.SGD(1.0)
    pairs = opt.gradient(lambda w: uo.ops.sum(w["z"][0].y + w["a"]["t"][0]), weights)
    assert pairs.names == ["z/0/x", "z/0/y", "a/t/0", "a/u"]
    result = opt.apply_gradients(pairs.gradients, weights)
    assert list(result) == list(weights) and type(result["a"]) is collections.OrderedDict
    assert (result is weights) == (backend not in ("jax", "mlx"))
    expected = {"z": [Point([0, 0], [0, 0]), None], "a": {"t": ([1, 1],), "u": [3, 3]}, "empty": {}}
    np.testing.assert_equal(uo.to_numpy(result), expected)
    assert_same(y, [1, 1] if backend in ("jax", "mlx") else [0, 0])


shapes = st.lists(st.integers(0, 3), max_size=3).map(lambda shape: np.ones(shape))
nestings = st.recursive(
    shapes,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["a", "b", "a/b", 0, "0"]), inner, min_size=1, max_size=3)
    ),
    max_leaves=5,
)


def mapped(function, node):
    if isinstance(node, dict):
        return {key: mapped(function, value) for key, value in node.items()}
    return type(node)(mapped(function, item) for item in node) if isinstance(node, list | tuple) else function(node)


@settings(max_examples=10)
@given(nestings, st.floats(0, 1), st.floats(0, 1))
def test_any_nesting_of_any_shapes(backend, ones, rate, momentum):
    scales = iter(range(1, 1000))
    gradients = mapped(lambda x: np.asarray(x * next(scales)), ones)
    opt, weights = uo.SGD(rate, momentum), uo.variables(ones)
    for _ in range(2):
        weights = opt.apply_gradients(mapped(uo.tensor, gradients), weights)
    actual, expected = [], []
    assert mapped(actual.append, weights) == mapped(expected.append, gradients)
    for weight, gradient in zip(actual, expected):
        assert_close(weight, 1 - rate * (2 + momentum) * gradient)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8", "bool"])
def test_data_is_copied_in_and_out_with_its_dtype(backend, dtype):
    import ml_dtypes

    array = np.arange(6).reshape(2, 3).T[::-1].astype(getattr(ml_dtypes, dtype, dtype))
    original, made = array.copy(), [uo.tensor(array)] + ([uo.variables(array)] if "float" in dtype else [])
    array[...] = 0
    for tensor in made:
        uo.to_numpy(tensor)[...] = 0
        np.testing.assert_array_equal(uo.to_numpy(tensor), original, strict=True)


@in_place
@pytest.mark.parametrize("engine", ["auto", "native"])
def test_state_follows_the_weight_through_filtered_and_reordered_lists(backend, engine):
    opt, weights, calls = uo.Adam(0.1, engine=engine), uo.variables(START), ["ab", "b", "ba", "ab", "a", "ab"]
    for names, gradient in zip(calls, GRADIENTS):
        opt.apply_gradients([uo.tensor(gradient[name]) for name in names], [weights[name] for name in names])
    seen = {name: [g[name] for names, g in zip(calls, GRADIENTS) if name in names] for name in START}
    assert_close(weights, {name: adam(START[name], seen[name], 0.1) for name in START})


def test_state_follows_the_weight_through_filtered_and_reordered_dicts(backend):
    opt, weights, calls = uo.Adam(0.1), uo.variables(START), ["ab", "b", "ba", "ab", "a", "ab"]
    for names, gradient in zip(calls, GRADIENTS):
        weights |= advance(opt, {name: weights[name] for name in names}, [{n: gradient[n] for n in sorted(names)}])
    seen = {name: [g[name] for names, g in zip(calls, GRADIENTS) if name in names] for name in START}
    assert_close(weights, {name: adam(START[name], seen[name], 0.1) for name in START})


def test_late_and_idle_weights(backend):
    opt = uo.AdamW(0.1, weight_decay=0.5, include_in_weight_decay="idle")
    idle = uo.variables(np.ones(2))
    early = [{"a": g["a"], "idle": None} for g in GRADIENTS[:5]]
    weights = advance(opt, {"a": uo.variables(START["a"]), "idle": idle}, early)
    weights = advance(opt, weights | {"b": uo.variables(START["b"])}, [GRADIENTS[5] | {"idle": None}])
    late = adam(START["b"], [GRADIENTS[5]["b"]], 0.1)
    assert_close(weights, adam_each(START, GRADIENTS, 0.1) | {"b": late, "idle": np.ones(2)})


@pytest.mark.parametrize("window", [1, 2])
def test_a_tensor_listed_twice_gets_one_update(backend, window):
    opt, weight = uo.Adam(0.1, accumulate_steps=window), uo.variables(START["a"])
    weights = [weight, weight]
    for gradient in [GRADIENTS[0]] * window + [GRADIENTS[1]] * window:
        weights = opt.apply_gradients([uo.tensor(gradient["a"]), uo.tensor(gradient["a"])], weights)
    for result in weights:
        assert_close(result, adam_each(START, GRADIENTS[:2], 0.1)["a"])


@in_place
def test_tied_weights_share_their_gradient_and_count_once_in_the_norm(backend):
    opt, weight = uo.SGD(1.0, track_global_norm=True), uo.variables([1.0])
    opt.apply_gradients(opt.gradient(lambda w: uo.ops.sum(w[0] + 2 * w[1]), [weight, weight]))
    assert (uo.to_numpy(weight).item(), opt.global_norm) == (-2, 3)
    with refused(ValueError, "listed twice with different gradients", opt, weight):
        opt.apply_gradients([uo.tensor([1.0]), uo.tensor([2.0])], [weight, weight])


@on("numpy", "torch", "paddle")
@pytest.mark.parametrize("engine", ["auto", "native"])
def test_odd_strides_give_the_result_of_contiguous_ones(backend, engine):
    def turned(array):
        return uo.ops.transpose(uo.tensor(array.T.copy()))

    def repeated(array):
        row = uo.tensor(array[:1])
        return np.broadcast_to(row, (2, 3)) if backend == "numpy" else row.expand([2, 3])

    def gapped(array):
        return uo.tensor(array.repeat(2, axis=1))[:, ::2]

    layouts = [uo.tensor, turned, repeated, gapped, uo.tensor]
    values = [g["a"][[0, 0]] if layout is repeated else g["a"] for layout, g in zip(layouts, GRADIENTS)]
    opt, weights = uo.Adam(0.1, engine=engine), [uo.variables(START["a"]), turned(START["a"]), gapped(START["a"])]
    for layout, value in zip(layouts, values):
        opt.apply_gradients([layout(value)] * 3, weights)
    for weight in weights:
        assert_close(weight, adam(START["a"], values, 0.1))


@on("torch")
@pytest.mark.parametrize("engine", ["auto", "native"])
def test_a_weight_is_rebound_rearranged_and_converted(backend, engine):
    import torch

    start = arrays(w=(2, 3, 4, 5))["w"]
    gradients = [g["w"] for g in gradients_like({"w": start}, 5)]
    opt, weight = uo.Adam(0.1, engine=engine), uo.variables(start)
    edits = [
        torch.detach,
        torch.clone,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        torch.Tensor.contiguous,
    ]
    for edit, gradient in zip(edits, gradients):
        weight.data = edit(weight.data)
        opt.apply_gradients(uo.tensor(gradient).contiguous(memory_format=torch.channels_last), weight)
    assert_close(weight, adam(start, gradients[:4], 0.1))
    weight.data = weight.data.float()
    opt.apply_gradients(uo.tensor(gradients[4]).float(), weight)
    assert_close(weight, adam(start, gradients, 0.1), 1e-6)
    weight.data = torch.ones(2)
    with refused(ValueError, "has shape", opt, weight):
        opt.apply_gradients(torch.ones(2), weight)


@on("paddle")
def test_a_paddle_weight_is_rebound(backend):
    opt, weights = uo.Adam(0.1), uo.variables(START)
    for gradient in GRADIENTS:
        weights["a"].data = weights["a"].detach().clone()
        opt.apply_gradients(tensors(gradient), weights)
    assert_close(weights, adam_each(START, GRADIENTS, 0.1))


def two_layers(backend):
    """A model whose first bias is frozen, its trainable weights, and their names."""
    if backend == "tensorflow":
        import keras

        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(3), keras.layers.Dense(1)])
        model.layers[0].bias.trainable = False
        names = ["sequential/dense/kernel", "sequential/dense.1/kernel", "sequential/dense.1/bias"]
        return model, model.trainable_weights, names
    nn = __import__(backend).nn
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    setattr(model[0].bias, *(("requires_grad", False) if backend == "torch" else ("stop_gradient", True)))
    return model, [model[0].weight, model[1].weight, model[1].bias], ["0.weight", "1.weight", "1.bias"]


@on("torch", "tensorflow", "paddle")
def test_a_model_serves_as_weights_and_has_the_same_names_in_every_build(backend):
    x = uo.tensor(np.ones((4, 2), "float32"))
    for _ in range(2):
        (model, trainable, names), opt = (
            two_layers(backend),
            uo.SGD(1, weight_decay=0.5, exclude_from_weight_decay="bias"),
        )
        before = uo.to_numpy(model)
        pairs = opt.gradient(lambda model: uo.ops.mean(model(x)), model)
        gradients = {name: g for name, g in uo.to_numpy(pairs.gradients).items() if g is not None}
        with refused(TypeError, "learning_rate got a model"):
            uo.SGD(model)
        assert list(gradients) == names and gradients[names[-1]] == 1
        assert opt.apply_gradients(pairs) is model
        stepped = {name: before[name] * (1 if "bias" in name else 0.5) - gradients[name] for name in names}
        assert_close(uo.to_numpy(model), before | stepped, 1e-6)
        assert_close(trainable[-1], stepped[names[-1]], 1e-6)


@on("torch", "paddle")
def test_generators_of_parameters(backend):
    (model, trainable, names), opt = two_layers(backend), uo.SGD(1.0)
    x, bias = uo.tensor(np.ones((4, 2), "float32")), uo.to_numpy(trainable[-1])
    opt.apply_gradients(opt.gradient(model(x).mean(), iter(model.parameters())))
    named = opt.gradient(model(x).mean(), model.named_parameters())
    opt.apply_gradients([g for _, g in named], iter(model.parameters()))
    assert set(names) < set(named.names)
    assert_close(trainable[-1], bias - 2, 1e-6)
    assert len(uo.to_numpy(iter(model.parameters()))) == 4


@on("torch", "paddle")
def test_grads_zipped_with_their_parameters(backend):
    model, trainable, _ = two_layers(backend)
    model(uo.tensor(np.ones((4, 2), "float32"))).mean().backward()
    bias = uo.to_numpy(trainable[-1])
    uo.SGD(1.0).apply_gradients(zip([weight.grad for weight in trainable], trainable))
    assert_close(trainable[-1], bias - 1, 1e-6)


@on("torch", "paddle")
def test_wrappers_add_nothing_to_names(backend):
    (model, _, _), nn = two_layers(backend), __import__(backend).nn
    wrapper = nn.Module() if backend == "torch" else nn.Layer()
    setattr(wrapper, "_orig_mod" if backend == "torch" else "_layers", model)
    wrapper = nn.DataParallel(wrapper) if backend == "torch" else wrapper
    assert list(uo.to_numpy(wrapper)) == ["0.weight", "0.bias", "1.weight", "1.bias"]


@on("tensorflow")
def test_the_usual_keras_loop(backend):
    import tensorflow as tf

    (model, trainable, names), opt = two_layers(backend), uo.Momentum(1.0, 0.5)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(tf.ones([4, 2])))
        opt.apply_gradients(zip(tape.gradient(loss, trainable), trainable))
    assert list(opt.state()) == names
    assert_same(trainable[-1], [-2.5])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@pytest.mark.parametrize("engine", ["auto", "native"])
def test_an_optimizer_is_copied_with_its_weights(backend, duplicate, engine):
    def make():
        groups = [uo.Group("b", uo.Momentum(0.1))]
        rate = uo.schedules.Exponential(0.1, 1, 0.5)
        return uo.Adam(rate, engine=engine, accumulate_steps=2, ema_decay=0.5, global_clip_norm=1, groups=groups)

    whole, opt = make(), make()
    expected = train(whole, START, GRADIENTS)
    weights = advance(opt, uo.variables(START), GRADIENTS[:3])
    for twin, twins in duplicate((opt, weights)), (opt, weights):
        assert_same(advance(twin, twins, GRADIENTS[3:]), expected)
        assert_same(twin.averages(), uo.to_numpy(whole.averages()))
        assert twin.step_count == 3


def test_a_shallow_copy_has_its_own_state_for_the_same_weights(backend):
    opt = uo.SGD(1.0, momentum=0.5)
    weight = advance(opt, uo.variables([0.0]), [np.ones(1)])
    twin = copy.copy(opt)
    twin.learning_rate = 2.0
    assert_same(advance(twin, weight, [np.ones(1)]), [-4])
    assert (opt.step_count, opt.learning_rate, opt.state()["weight"]["b"].item()) == (1, 1, 1)


@on("tensorflow")
def test_containers_that_tensorflow_tracks(backend):
    import tensorflow as tf

    opt, module = uo.SGD(1.0), tf.Module()
    module.weights = uo.variables({"a": np.ones(1), "rest": [np.full(1, 2.0)]})
    pairs = opt.gradient(lambda w: w["a"] * w["rest"][0], module.weights)
    opt.apply_gradients(pairs.gradients, module.weights)
    np.testing.assert_equal(uo.to_numpy(module.weights), {"a": [-1], "rest": [[1]]})
