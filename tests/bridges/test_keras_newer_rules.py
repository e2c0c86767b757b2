"""`as_keras` with rules that keep running numbers, have two sets of weights, or are routed by the model."""

import numpy as np
import pytest
from keras_runs import FRAMEWORK, in_default_precision  # noqa: F401  (a fixture)

import unifiedopt as uo

pytestmark = [
    pytest.mark.backend(FRAMEWORK),
    pytest.mark.filterwarnings("error:Skipping variable loading", "error::unifiedopt.errors.UnifiedOptWarning"),
]

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(8, 3)).astype("float32"), RANDOM.normal(size=(8, 2)).astype("float32")
START = [RANDOM.normal(size=shape).astype("float32") for shape in [(3, 4), (4,), (4, 2), (2,)]]
NAMES = ["hidden/kernel", "hidden/bias", "last/kernel", "last/bias"]
ENGINE = "ops" if FRAMEWORK == "torch" else "auto"  # the others compile the step anyway
FIT = {"batch_size": 2, "shuffle": False, "verbose": 0}


def network(optimizer=None):
    import keras

    layers = [keras.layers.Dense(4, name="hidden"), keras.layers.Dense(2, name="last")]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    model.set_weights(START)
    if optimizer:
        model.compile(optimizer.as_keras(), "mse")
    return model


def variables(model):
    return [variable.numpy() for variable in model.weights]


def loss_at(weights):
    a, b, c, d = weights
    return np.mean(((X @ a + b) @ c + d - Y) ** 2)


def on_numpy(opt, epochs):
    """The weights to evaluate with after each epoch, from eager steps on gradients that are worked out by hand."""
    weights, found = dict(zip(NAMES, map(np.float64, START))), []
    with uo.use_backend("numpy"):
        for _ in range(epochs):
            for x, y in zip(np.split(X, 4), np.split(Y, 4)):
                a, b, c, d = weights.values()
                error = ((hidden := x @ a + b) @ c + d - y) / 2
                gradients = x.T @ error @ c.T, (error @ c.T).sum(0), hidden.T @ error, error.sum(0)
                weights = opt.apply_gradients(dict(zip(NAMES, gradients)), weights)
            if opt.evaluation:
                with opt.averaged(weights) as averaged:
                    found.append([w.copy() for w in averaged.values()])
            else:
                found.append([w.copy() for w in weights.values()])
    return found


def assert_close(got, wanted):
    """Within the conformance bound for float32, as a share of how far each weight has moved."""
    for a, b, start in zip(got, wanted, START, strict=True):
        assert np.abs(a - b).max() <= 1e-4 * np.abs(b - start).max()


def assert_identical(got, wanted):
    assert [a.tobytes() for a in got] == [b.tobytes() for b in wanted]


def test_prodigy_and_muon_follow_their_eager_steps_and_resume_exactly(tmp_path):
    """The hidden kernel is Muon's and the last one its AdamW's only if the bridge has found the model."""
    import keras

    def optimizer(engine, **routing):
        muon = uo.Muon(0.05, ns_steps=1, adam_rate_multiplier=0.5, **routing)
        recipe = {"global_clip_norm": 5.0, "accumulate_steps": 2, "groups": [uo.Group("kernel", muon)]}
        return uo.Prodigy(uo.schedules.Cosine(1.0, 20), d0=0.05, d_coef=5.0, engine=engine, **recipe)

    model = network(optimizer(ENGINE))
    model.fit(X, Y, epochs=2, **FIT)
    model.save(tmp_path / "run.keras")
    model.fit(X, Y, **FIT)
    by_hand = optimizer("reference", adam_weights="last", matrix_axes={"hidden": "io"})
    assert_close(variables(model), on_numpy(by_hand, 3)[-1])

    resumed = keras.saving.load_model(tmp_path / "run.keras")
    resumed.fit(X, Y, **FIT)
    assert_identical(variables(resumed), variables(model))


def test_schedule_free_is_evaluated_and_saved_at_its_average_and_trained_beside_it(tmp_path):
    import keras

    def optimizer(engine):
        return uo.ScheduleFreeSGD(0.05, warmup_steps=3, engine=engine)

    wanted, model = on_numpy(optimizer("reference"), 3), network(opt := optimizer(ENGINE))
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights.h5", save_weights_only=True, save_freq=4),
    ]
    seen = []
    callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(variables(model))))
    history = model.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=callbacks, **FIT).history
    assert_close(seen[0], wanted[0])
    model.reset_metrics()
    assert history["val_loss"] == pytest.approx([loss_at(weights) for weights in wanted[:2]], rel=1e-5)
    assert_close(variables(model), wanted[1])
    assert_close(variables(keras.saving.load_model(tmp_path / "1.keras", compile=False)), wanted[0])
    with opt.averaged(model):
        assert_close(variables(model), wanted[1])
    with pytest.raises(uo.errors.UnsupportedError, match=r"train\(\)"):
        model.optimizer.apply(START, model.trainable_variables)
    uo.save(tmp_path / "run.safetensors", opt, model)
    uo.load(tmp_path / "run.safetensors", into=(blank := network()), evaluation=True)
    assert_close(variables(blank), wanted[1])
    blank.compile(uo.load(tmp_path / "run.safetensors", into=blank, evaluation=False)[0].as_keras(), "mse")
    blank.save(tmp_path / "unbuilt.keras")
    assert_close(variables(blank := keras.saving.load_model(tmp_path / "unbuilt.keras")), wanted[1])
    assert blank.optimizer.unified.step_count == 8

    model.fit(X, Y, **FIT)
    assert_close(final := variables(model), wanted[2])
    model.load_weights(tmp_path / "1.weights.h5")
    assert_close(variables(model), wanted[0])
    model.fit(X, Y, epochs=2, **FIT)
    assert_identical(variables(model), final)

    model.load_weights(tmp_path / "1.weights.h5")
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
    model.fit(X, Y, epochs=2, callbacks=[stopping], **FIT)
    assert_close(variables(model), wanted[1])

    resumed = keras.saving.load_model(tmp_path / "2.keras")
    assert_close(variables(resumed), wanted[1])
    for x, y in zip(np.split(X, 4), np.split(Y, 4)):
        resumed.train_on_batch(x, y)
    assert loss_at(variables(resumed)) != pytest.approx(loss_at(final), rel=1e-3)
    with pytest.warns(uo.errors.UnifiedOptWarning, match="training weights"):
        keras.saving.save_model(resumed, tmp_path / "training.keras")
    assert np.mean((resumed.predict_on_batch(X) - Y) ** 2) == pytest.approx(loss_at(final), rel=1e-5)
    resumed.compile(keras.optimizers.SGD(0.0), "mse")
    assert_identical(variables(resumed), final)


@pytest.mark.parametrize("rule", [uo.ScheduleFreeSGD, uo.Prodigy])
def test_weights_that_are_set_after_the_build_are_where_the_run_starts(rule):
    model = network(opt := rule(0.1))
    model.set_weights([weight + 1 for weight in START])
    model.optimizer.build(model.trainable_variables)
    model.set_weights(START)
    assert_identical([slots.get("z", slots.get("w0")) for slots in uo.to_numpy(opt.state()).values()], START)
