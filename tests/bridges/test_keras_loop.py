"""A custom loop on a Keras model, beside `fit` with Keras's own optimizers, on the framework that Keras runs on."""

import copy
import pickle

import numpy as np
import pytest
from keras_runs import FRAMEWORK, assert_same, in_default_precision, only_on  # noqa: F401  (a fixture)

import unifiedopt as uo

pytestmark = [pytest.mark.backend(FRAMEWORK), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

X, Y = (np.random.default_rng(seed).normal(size=(8, 3)).astype("float32") for seed in (0, 1))
NAMES = ["dense/kernel", "batch_normalization/gamma", "batch_normalization/beta", "dense.1/kernel"]


@pytest.fixture(autouse=True)
def _import_keras():
    global keras
    import keras

    uo.set_backend(FRAMEWORK)


def network(seed=0):
    """It has statistics, a random generator, a constraint and a regularizer."""
    layers, random = keras.layers, np.random.default_rng(seed)
    first = layers.Dense(3, use_bias=False, kernel_initializer="ones", kernel_constraint="non_neg")
    last = layers.Dense(3, use_bias=False, kernel_initializer="ones", kernel_regularizer="l2")
    model = keras.Sequential(
        [keras.Input((3,)), first, layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3, seed=1), last]
    )
    for layer in first, last:
        layer.kernel.assign(random.uniform(0, 1, (3, 3)))
    return model


def loss_of(model, x, y):
    return keras.ops.mean((model(x, training=True) - y) ** 2) + sum(model.losses)


def batch():
    return uo.tensor(X), uo.tensor(Y)


def momentum(**options):
    return uo.Momentum(0.3, 0.8, like="keras", **options)


def train(opt, model, steps):
    for _ in range(steps):
        opt.apply_gradients(opt.gradient(loss_of, model, *batch()))
    return model


def fitted(optimizer, steps, model=None, **arguments):
    model = model or network()
    model.compile(optimizer, "mse")
    model.fit(np.tile(X, (steps, 1)), np.tile(Y, (steps, 1)), batch_size=8, shuffle=False, verbose=0, **arguments)
    return model


@pytest.fixture(scope="module")
def oracle():
    """Keras's own four steps, made once."""
    made = []
    return lambda: made[0] if made else made.append(fitted(keras.optimizers.SGD(0.3, 0.8), 4)) or made[0]


@pytest.mark.parametrize("form", ["model", "variables", "zip", "compiled", "compiled variables"])
def test_statistics_seeds_constraints_and_regularizers_are_as_in_fit(form, oracle):
    model, opt = network(), momentum()
    weights = model if form in ("model", "compiled") else model.trainable_variables

    def loss(_, x, y):
        return loss_of(model, x, y)

    step = opt.compile(loss)
    for _ in range(4):
        if "compiled" in form:
            returned, _ = step(weights, *batch())
        elif form == "zip":
            opt.apply_gradients(zip(opt.gradient(loss, weights, *batch()).gradients, weights))
            returned = weights
        else:
            returned = opt.apply_gradients(opt.gradient(loss, weights, *batch()))
        assert returned is weights
    assert_same(model, oracle())
    assert model.get_weights()[0].min() == 0
    assert [name.partition("/")[2] for name in opt.state()] == NAMES


def test_state_follows_the_variables_when_names_shift_or_repeat():
    """Freezing the first Dense gives the second its name, and two models have the same names."""
    opt, natives, (ours, theirs) = momentum(), {}, ([network(0), network(1)] for _ in "ab")
    for trainable in True, False, True:
        for own, twin in zip(ours, theirs):
            own.layers[0].trainable = twin.layers[0].trainable = trainable
            train(opt, own, 1)
            for variable, (_, gradient) in zip(twin.trainable_variables, uo.SGD().gradient(loss_of, twin, *batch())):
                natives.setdefault(id(variable), keras.optimizers.SGD(0.3, 0.8)).apply([gradient], [variable])
    for own, twin in zip(ours, theirs):
        assert_same(own, twin)


def test_averages_checkpoints_and_copies(tmp_path):
    opt, model, history = momentum(ema_decay=0.5, ema_covers="model"), network(), []
    expected = model.get_weights()
    for _ in range(2):
        history.append(train(opt, model, 1).get_weights())
        expected = [(old + new) / 2 for old, new in zip(expected, history[-1])]
    with opt.averaged(model) as averaged:
        assert averaged is model
        np.testing.assert_allclose(model.get_weights()[-1], expected[-1], 1e-5)
        assert not np.allclose(model.get_weights()[3], history[-1][3])  # the moving mean
    np.testing.assert_array_equal(model.get_weights()[3], history[-1][3])

    uo.save(tmp_path / "run", opt, model)
    twin = network(5)
    loaded, returned = uo.load(tmp_path / "run", into=twin)
    assert returned is twin
    twin.layers[2].seed_generator.state.assign(model.layers[2].seed_generator.state.numpy())
    assert_same(train(loaded, twin, 1), train(copy.copy(opt), model, 1), 0)
    np.testing.assert_equal(pickle.loads(pickle.dumps(opt)).state(), opt.state())


def test_a_compiled_step_follows_rates_other_models_and_metrics():
    def run(compile):
        opt, model, teacher, seen = momentum(), network(), network(1), keras.metrics.Sum()

        def loss(model, x):
            seen.update_state(1.0)
            return loss_of(model, x, teacher(x)), teacher.layers[-1].kernel

        step = compile(opt, loss)
        for rate in 0.3, 0.1, 0.2:
            opt.learning_rate = rate
            teacher.layers[-1].kernel.assign(np.full((3, 3), rate))
            np.testing.assert_allclose(uo.to_numpy(step(model, uo.tensor(X))[2]), rate, 1e-6)
        assert float(seen.result()) == opt.step_count == 3
        return train(opt, model, 1)

    def two_calls(opt, loss):
        def step(model, x):
            pairs = opt.gradient(loss, model, x, has_aux=True)
            return opt.apply_gradients(pairs), pairs.loss, pairs.aux

        return step

    assert_same(run(lambda opt, loss: opt.compile(loss, has_aux=True)), run(two_calls))


def test_portable_operations_take_variables():
    def loss(w):
        return uo.ops.sum(uo.ops.matmul(uo.tensor(X), uo.ops.transpose(w))) + uo.ops.sum(uo.ops.stack([w, w]))

    [(_, gradient)] = uo.SGD().gradient(loss, keras.Variable(Y))
    np.testing.assert_allclose(uo.to_numpy(gradient), np.tile(X.sum(0) + 2, (8, 1)), 1e-5)


@only_on("jax", "torch")
def test_stateless_apply_is_pure_and_skips_an_overflow():
    variable, bridge = keras.Variable(X.copy()), momentum(accumulate_steps=2, skip_nonfinite=True).as_keras()
    bridge.build([variable])
    weights, state = [variable.value], [own.value for own in bridge.variables]
    for gradient in X, Y, X * np.inf, Y, Y, Y:
        weights, state = bridge.stateless_apply(state, [uo.tensor(gradient)], weights)
    np.testing.assert_array_equal(variable.numpy(), X)
    assert (bridge.unified.step_count, bridge.unified.skipped_steps) == (0, 0)
    assert not bridge.unified.state()["variable"]["b"].any()

    result, native = uo.to_numpy(weights[0]), keras.optimizers.SGD(0.3, 0.8)
    for mean in (X + Y) / 2, Y:
        native.apply([uo.tensor(mean)], [variable])
    np.testing.assert_allclose(result, variable.numpy(), atol=1e-6)


@only_on("jax")
def test_a_jitted_function_that_would_lose_the_step_is_refused():
    import jax

    opt, model = momentum(), network()
    weights, before = model.trainable_variables, model.get_weights()
    for function in lambda: train(opt, model, 1), lambda: opt.apply_gradients([w.value for w in weights], weights):
        with pytest.raises(uo.UnsupportedError, match="opt.compile"):
            jax.jit(function)()
    with pytest.raises(uo.UnsupportedError, match="would not see a variable"):
        uo.SGD(keras.Variable(0.1)).as_keras().build(weights)
    np.testing.assert_equal(model.get_weights(), before)


@only_on("torch")
def test_a_list_of_variables_is_not_taken_for_torchs_own_layout(tmp_path):
    import torch

    kernel, linear = network().layers[0].kernel, torch.nn.Linear(3, 3, bias=False)
    uo.save(tmp_path / "run", momentum(), {"weight": kernel})
    with pytest.raises(uo.InvalidValueError, match="laid out differently"):
        uo.load(tmp_path / "run", into=linear)


@only_on("torch")
def test_a_checkpoint_holds_the_buffers_of_a_wrapped_torch_module(tmp_path):
    import torch

    model, twin = (keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3)) for _ in "ab")
    uo.save(tmp_path / "run", opt := momentum(), train(opt, model, 1))
    uo.load(tmp_path / "run", into=twin)
    assert model.module.running_mean.any()
    torch.testing.assert_close(twin.module.state_dict(), model.module.state_dict())


def test_a_compiled_step_follows_a_frozen_second_model_and_a_new_dropout_rate():
    def through(model, critic):
        return loss_of(critic, model(X, training=True), keras.ops.convert_to_tensor(Y))

    (model, critic), (twin, twin_critic) = ((network(), network(1)) for _ in "ab")
    step, opt = uo.SGD(0.1).compile(through), uo.SGD(0.1)
    for index in range(3):
        critic.trainable = twin_critic.trainable = index == 0
        model.layers[2].rate = twin.layers[2].rate = 0.3 if index < 2 else 0.0
        step(model, critic)
        opt.apply_gradients(opt.gradient(through, twin, twin_critic))
    assert_same(model, twin)
    assert_same(critic, twin_critic)


def test_the_optimizer_is_read_and_set_in_the_middle_of_an_epoch():
    """On JAX, `fit` holds the variables' values until someone asks the model for them. It comes last, since
    it clears JAX's caches."""

    def start():
        return uo.SGD(0.3, groups=[uo.Group("gamma", learning_rate=0.1)], skip_nonfinite=True)

    def change(opt, step):
        assert opt.step_count == step + 1
        if step == 1:
            opt.set_group(0, learning_rate=0.02)
            opt.learning_rate = 0.05

    opt, direct, expected = start(), start(), network()
    callback = keras.callbacks.Callback()
    callback.on_train_batch_end = lambda step, logs: change(opt, step)
    model = fitted(opt.as_keras(), 3, callbacks=[callback])
    for step in range(3):
        train(direct, expected, 1)
        change(direct, step)
    assert_same(model, expected)
    assert FRAMEWORK != "torch" or (opt.kernels_in_use == ["numba"]) == model.weights[0].value.is_cpu
