"""`as_keras` in `fit`, beside Keras's own optimizers and the direct call, on the framework that Keras runs on."""

import numpy as np
import pytest
from keras_runs import FRAMEWORK, assert_same, in_default_precision, only_on  # noqa: F401  (a fixture)

import unifiedopt as uo

pytestmark = [pytest.mark.backend(FRAMEWORK), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

ROUNDING = 2e-7 if FRAMEWORK == "jax" else 1e-12
"""JAX runs as it does by default, in 32 bits, and so keeps the rate in float32."""
RANDOM = np.random.default_rng(0)
IDS = np.array([[0, 1], [2, 3], [4, 1], [5, 0], [3, 2], [1, 4]])  # Keras's Adam goes wrong on repeats in a batch
TARGETS = RANDOM.normal(size=(6, 2, 2)).astype("float32")
BATCHES = [(IDS[start : start + 2], TARGETS[start : start + 2]) for start in (0, 2, 4)]


@pytest.fixture(autouse=True)
def _import_keras():
    global keras, tf
    import keras

    if FRAMEWORK == "tensorflow":
        import tensorflow as tf


def network(optimizer=None, dtype=None, constraint=None, **arguments):
    """The embedding makes one gradient sparse."""
    table = keras.layers.Embedding(7, 3, keras.initializers.RandomNormal(0, 1, seed=0), name="table")
    head = keras.layers.Dense(
        2, kernel_initializer=keras.initializers.GlorotNormal(1), kernel_constraint=constraint, dtype=dtype
    )
    model = keras.Sequential([keras.Input((2,), dtype="int32"), table, head])
    if optimizer:
        model.compile(optimizer, "mse", **arguments)
    return model


def fit(model, epochs=2, **arguments):
    model.fit(IDS, TARGETS, batch_size=2, epochs=epochs, shuffle=False, verbose=0, **arguments)
    return model


def loss_of(model, ids, targets):
    return keras.ops.mean(keras.ops.subtract(model(ids), targets) ** 2)


def train_directly(optimizer, epochs):
    model = network()
    for batch in BATCHES * epochs:
        optimizer.apply_gradients(optimizer.gradient(loss_of, model, *batch))
    return model


def elaborate(**options):
    groups = [uo.Group("bias", frozen=True), uo.Group("kernel", uo.Momentum(0.05), learning_rate_multiplier=2)]
    rate = uo.schedules.Warmup(uo.schedules.Exponential(0.1, 2, 0.5), 2)
    return uo.AdamW(
        rate, groups=groups, lazy="table", ema_decay=0.8, accumulate_steps=2, global_clip_norm=0.5, **options
    )


@pytest.mark.parametrize("jit_compile", {"tensorflow": [False, True], "jax": [True], "torch": [False]}[FRAMEWORK])
def test_fit_with_rate_callbacks_and_a_constraint(jit_compile):
    def run(optimizer):
        callbacks = [
            keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=9.0),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.5),
        ]
        model = network(optimizer, constraint=keras.constraints.MaxNorm(0.5), jit_compile=jit_compile)
        return fit(model, 3, callbacks=callbacks)

    settings = uo.AdamW(0.05, weight_decay=0.3, exclude_from_weight_decay="bias", like="keras")
    native = keras.optimizers.AdamW(0.05, weight_decay=0.3)
    native.exclude_from_weight_decay(var_names=["bias"])
    ours, theirs = run(settings.as_keras()), run(native)
    assert_same(ours, theirs)
    np.testing.assert_allclose(ours.history.history["learning_rate"], theirs.history.history["learning_rate"], 1e-6)
    assert settings.step_count == int(ours.optimizer.iterations) == 9


def test_our_options_survive_save_and_load(tmp_path):
    model = fit(network(elaborate().as_keras()), 1)
    model.save(tmp_path / "half.keras")
    model.save_weights(tmp_path / "half.weights.h5")
    uo.save(tmp_path / "half", model.optimizer.unified, model)
    fit(model)
    direct = elaborate(engine="reference")
    assert_same(model, train_directly(direct, 3))

    by_weights, by_checkpoint = network(elaborate().as_keras()), network()
    by_weights.optimizer.build(by_weights.trainable_variables)
    by_weights.load_weights(tmp_path / "half.weights.h5")
    by_checkpoint.compile(uo.load(tmp_path / "half", into=by_checkpoint)[0].as_keras(), "mse")
    for resumed in keras.saving.load_model(tmp_path / "half.keras"), by_weights, by_checkpoint:
        assert_same(fit(resumed), model, 0)
        averages = list(resumed.optimizer.unified.averages().values())
        for average, expected in zip(averages, direct.averages().values(), strict=True):
            np.testing.assert_allclose(average, expected, atol=1e-5)
        assert float(resumed.optimizer.learning_rate) == pytest.approx(direct.learning_rate_at(4), rel=ROUNDING)


def test_counts_are_saved_in_the_order_of_the_weights_after_unfreezing(tmp_path):
    def counts(optimizer):
        return [record["count"] for record in optimizer.state_dict(model)["weights"].values()]

    def build(optimizer):
        bridge = optimizer.as_keras()
        bridge.build(model.trainable_variables)
        return bridge

    model, optimizer = network(), uo.Adam(engine="ops")
    head = model.trainable_variables[1:]
    optimizer.apply_gradients([keras.ops.ones(w.shape) for w in head], head)
    optimizer.as_keras().build(head)
    bridge = build(optimizer)
    optimizer.apply_gradients([keras.ops.ones(head[1].shape)], head[1:])
    store = {}
    bridge.save_own_variables(store)
    loads = [lambda b: b.load_own_variables(store)]
    if FRAMEWORK == "tensorflow":
        path = tf.train.Checkpoint(bridge=bridge).save(tmp_path / "run")
        loads.append(lambda b: tf.train.Checkpoint(bridge=b).restore(path))

    for load in loads:
        optimizer.apply_gradients([keras.ops.ones(head[1].shape)], head[1:])
        for receiver in bridge, build(uo.Adam()):
            load(receiver)
            assert counts(receiver.unified) == [0, 1, 2]


def test_mixed_precision_with_an_overflow_and_a_reload(tmp_path):
    def scaled(optimizer):
        return network(keras.optimizers.LossScaleOptimizer(optimizer, 2.0**19), "mixed_float16")

    ours = fit(scaled(uo.Momentum(0.05, like="keras").as_keras()))
    ours.optimizer.learning_rate = 0.02
    ours.save(tmp_path / "half.keras")
    ours, theirs = fit(keras.saving.load_model(tmp_path / "half.keras")), fit(scaled(keras.optimizers.SGD(0.05, 0.9)))
    theirs.optimizer.learning_rate = 0.02
    assert_same(ours, fit(theirs))
    assert 6 < ours.optimizer.inner_optimizer.unified.step_count == int(theirs.optimizer.iterations) < 12


def test_an_eager_loop_where_a_rate_set_by_hand_scales_schedule_and_groups():
    def settings(scale, **options):
        groups = [uo.Group("bias", learning_rate=scale / 8)]
        return uo.SGD(uo.schedules.Exponential(0.1 * scale, 1, 0.5), groups=groups, **options)

    model, bridge = network(), settings(1).as_keras()
    bridge.learning_rate = 0.2
    for batch in BATCHES:
        pairs = uo.SGD().gradient(loss_of, model, *batch)
        bridge.apply([gradient for _, gradient in pairs], model.trainable_variables)
    assert_same(model, train_directly(settings(2, engine="reference"), 1))
    loaded = uo.SGD()
    loaded.load_state_dict(bridge.unified.state_dict())
    assert [loaded.learning_rate_at(3, name) for name in ("kernel", "bias")] == pytest.approx([0.2 / 8, 0.25])
    assert float(loaded.as_keras().learning_rate) == pytest.approx(0.2 / 8)


@pytest.mark.parametrize("rate", [0.1, uo.schedules.Cosine(0.1, 20)])
def test_our_checkpoint_holds_a_rate_that_a_callback_has_set(rate, tmp_path):
    groups = [uo.Group("bias", learning_rate=0.02), uo.Group("kernel", learning_rate_multiplier=0.5)]
    model = fit(network(uo.Momentum(rate, groups=groups).as_keras()), 1)
    model.optimizer.learning_rate = 0.03
    uo.save(tmp_path / "run", model.optimizer.unified, model)
    model.save_weights(tmp_path / "run.weights.h5")
    resumed, twice = network(), network()
    for twin in resumed, twice:
        twin.compile(uo.load(tmp_path / "run", into=twin)[0].as_keras(), "mse")
    twice.optimizer.build(twice.trainable_variables)
    twice.load_weights(tmp_path / "run.weights.h5")  # the same rate again must not be applied on top
    fit(model, 1)
    for twin in resumed, twice:
        assert_same(fit(twin, 1), model, 1e-7)


def test_every_way_to_set_a_constant_rate():
    dtype = np.float32 if FRAMEWORK == "jax" else np.float64
    weight, settings = keras.Variable(dtype(0), dtype=dtype), uo.SGD(0.0)
    bridge = settings.as_keras()
    for rate, set_rate in [
        (0.1, lambda rate: setattr(settings, "learning_rate", rate)),
        (0.2, lambda rate: setattr(bridge, "learning_rate", rate)),
        (0.3, bridge.learning_rate.assign),
        (0.1, lambda rate: setattr(settings, "learning_rate", rate)),
    ]:
        set_rate(rate)
        weight.assign(0)
        bridge.apply([np.ones((), dtype)], [weight])
        assert -weight.numpy() == float(bridge.learning_rate) == dtype(rate)
        assert settings.learning_rate_at(0) == rate


def test_a_layer_that_is_unfrozen_starts_its_own_count():
    settings, direct, model, expected = uo.Adam(0.1), uo.Adam(0.1, engine="reference"), network(), network()
    for trainable in False, True:
        model.layers[0].trainable = expected.layers[0].trainable = trainable
        model.compile(settings.as_keras(), "mse")
        fit(model, 1)
        for batch in BATCHES:
            direct.apply_gradients(direct.gradient(loss_of, expected, *batch))
    assert_same(model, expected)


@only_on("tensorflow")
def test_a_tensorflow_checkpoint_carries_the_state(tmp_path):
    def start():
        weight, bridge = tf.Variable([1.0, 2.0]), uo.Adam(0.1, engine="ops").as_keras()
        bridge.build([weight])
        return weight, bridge, tf.train.Checkpoint(weight=weight, optimizer=bridge)

    (weight, bridge, checkpoint), (twin, twin_bridge, twin_checkpoint) = start(), start()
    bridge.learning_rate = 0.3
    bridge.apply([tf.constant([3.0, -1.0])])
    twin_checkpoint.restore(checkpoint.save(str(tmp_path / "run"))).assert_consumed()
    for optimizer in bridge, twin_bridge:
        optimizer.apply([tf.constant([-1.0, 0.5])])
    np.testing.assert_array_equal(twin, weight)


def test_averages_for_evaluation():
    settings = uo.SGD(0.1, ema_decay=0.5)
    model = fit(
        network(settings.as_keras()), 1, validation_data=BATCHES[0], callbacks=[keras.callbacks.SwapEMAWeights()]
    )
    assert_same(model, train_directly(uo.SGD(0.1, engine="reference"), 1))
    with settings.averaged(model):
        np.testing.assert_allclose(model.history.history["val_loss"], uo.to_numpy(loss_of(model, *BATCHES[0])), 1e-5)
    assert model.history.history["val_loss"] != pytest.approx([uo.to_numpy(loss_of(model, *BATCHES[0])).item()], 1e-3)


def test_refusals():
    weights = [keras.Variable([1.0])]
    clipped, built = uo.SGD().as_keras(), uo.SGD().as_keras()
    clipped.clipnorm = 1.0
    built.build(weights)
    for call, message in [
        (lambda: uo.SGD(lambda step: 0.1).as_keras().build(weights), "uo.schedules"),
        (lambda: clipped.apply([keras.ops.ones(1)], weights), "clip_norm"),
        (lambda: built.exclude_from_weight_decay(var_names=["bias"]), "patterns"),
        (lambda: setattr(built, "learning_rate", -1.0), "learning_rate must be"),
        (lambda: setattr(built, "learning_rate", keras.optimizers.schedules.CosineDecay(0.1, 5)), "uo.schedules"),
        (lambda: setattr(built.unified, "momentum", 0.9), "cannot reach"),
        (lambda: setattr(uo.SGD(uo.schedules.Warmup(0.1, 2)).as_keras(), "learning_rate", 0.1), "0 at this step"),
    ]:
        with pytest.raises(uo.UnifiedOptError, match=message):
            call()
    assert weights[0].numpy() == 1
