import functools
import os

import numpy as np
import pytest
from takeover_runs import ROUNDED, SHAPES, assert_same_run, draw, take_over

import unifiedopt as uo

FRAMEWORK = os.environ.get("KERAS_BACKEND", "tensorflow")
pytestmark = pytest.mark.backend(FRAMEWORK)


@pytest.fixture(autouse=True)
def keras():
    import keras

    uo.set_backend(FRAMEWORK)
    return keras


class Run:
    def __init__(self, make, start):
        import keras

        self.weights = {name: keras.Variable(value, name=name, dtype=value.dtype) for name, value in start.items()}
        self.native = make(self.weights)

    def step(self, values):
        self.native.apply([uo.tensor(value) for value in values.values()], list(self.weights.values()))

    def hand_over(self, **options):
        return uo.from_native(self.native, self.weights, **options)


def runs(name, **arguments):
    import keras

    return functools.partial(Run, lambda weights: getattr(keras.optimizers, name)(**arguments))


FEW = {"kernel": (6, 4), "bias": (4,)}
MOMENTS = {"learning_rate": 0.02, "beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-3, "weight_decay": 0.1}
PENALTIES = {f"{name}_regularization_strength": 0.02 for name in ("l1", "l2", "l2_shrinkage")}
CASES = [
    ("SGD", {"weight_decay": 0.1, "clipvalue": 0.02, "loss_scale_factor": 2.0}),
    ("SGD", {"learning_rate": 0.1, "momentum": 0.8, "nesterov": True, "clipnorm": 0.05}),
    ("Adagrad", {"epsilon": 1e-3, "initial_accumulator_value": 0.01, "global_clipnorm": 0.05}),
    ("Adadelta", {"learning_rate": 1.0, "rho": 0.8, "epsilon": 1e-4}),
    ("RMSprop", {"rho": 0.8, "epsilon": 1e-3, "momentum": 0.7, "centered": True}),
    ("Adam", MOMENTS | {"amsgrad": True}),
    ("AdamW", {}),
    ("Adamax", MOMENTS),
    ("Nadam", MOMENTS),
    ("Ftrl", {"learning_rate": 0.1, "learning_rate_power": -0.4, "beta": 0.1, **PENALTIES}),
    ("Lamb", MOMENTS),
    ("Lion", {"beta_1": 0.8, "beta_2": 0.9, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_each_rule_continues(name, arguments):
    opt, _ = take_over(runs(name, **arguments), ROUNDED, FEW)
    assert (type(opt).__name__, opt.step_count) == (name, 20)


def test_adafactor_continues_at_every_rank():
    arguments = {"beta_2_decay": -0.5, "epsilon_1": 1e-4, "epsilon_2": 2.0, "clip_threshold": 1.1, "weight_decay": 0.1}
    take_over(runs("Adafactor", learning_rate=0.5, **arguments), ROUNDED)


def test_muon_keeps_its_choice_of_weights_for_adamw():
    shapes = FEW | {"embedding": (5, 3)}
    arguments = {"learning_rate": 0.02, "epsilon": 1e-3, "adam_lr_ratio": 0.5, "adam_weight_decay": 0.2}
    opt, _ = take_over(runs("Muon", weight_decay=0.1, clipnorm=0.1, **arguments), 1e-4, shapes, "float32")
    assert {name: sorted(slots) for name, slots in opt.state().items()} == {
        "kernel": ["b"],
        "bias": ["m", "v"],
        "embedding": ["m", "v"],
    }


@pytest.mark.parametrize("at", [0, 10])
def test_decay_exclusions_and_moving_averages(keras, at):
    def make(weights):
        native = keras.optimizers.SGD(0.1, weight_decay=0.5, use_ema=True, ema_momentum=0.8)
        native.exclude_from_weight_decay(var_list=[weights["filter"]], var_names=["bias"])
        return native

    opt, whole = take_over(functools.partial(Run, make), ROUNDED, at=at)
    expected = dict(zip(SHAPES, uo.to_numpy(list(whole.native._model_variables_moving_average))))
    assert_same_run(uo.to_numpy(opt.averages()), expected, draw(0, SHAPES), ROUNDED)


def test_a_half_finished_accumulation_under_a_schedule(keras):
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
    opt, _ = take_over(runs("Adam", learning_rate=rate, gradient_accumulation_steps=4), ROUNDED, FEW)
    assert opt.step_count == 5


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ExponentialDecay", (0.1, 4, 0.5, True)),
        ("InverseTimeDecay", (0.1, 4, 0.5)),
        ("PiecewiseConstantDecay", ([5, 13], [0.1, 0.05, 0.2])),
        ("PolynomialDecay", (0.1, 8, 0.01, 2.0, True)),
        ("CosineDecay", (0.1, 16, 0.1)),
        ("CosineDecay", (0.01, 6, 0.1, "cosine", 0.1, 12)),
        ("CosineDecayRestarts", (0.1, 5, 1.5, 0.7, 0.1)),
    ],
)
def test_schedules_become_ours(keras, name, arguments):
    rate = getattr(keras.optimizers.schedules, name)(*arguments)
    if FRAMEWORK == "jax" and name == "CosineDecayRestarts":  # Keras's own fails in JAX's 64-bit mode
        import jax

        with jax.enable_x64(False):
            opt, _ = take_over(runs("SGD", learning_rate=rate, momentum=0.8), 1e-4, {"bias": (4,)}, "float32")
    else:
        opt, _ = take_over(runs("SGD", learning_rate=rate, momentum=0.8), ROUNDED, {"bias": (4,)})
    assert isinstance(opt.learning_rate, uo.schedules.Schedule)


def test_a_schedule_of_the_users(keras):
    class Falling(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / keras.ops.cast(step + 1, "float32")

    take_over(runs("SGD", learning_rate=Falling()), ROUNDED, {"bias": (4,)})


def test_a_model_continues_after_fit_in_a_compiled_step(keras):
    x, y = draw(1, {"x": (8, 3), "y": (8, 2)}, "float32").values()
    start = draw(0, {"kernel": (3, 2), "bias": (2,)}, "float32")

    def fitted(epochs):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model.set_weights(list(start.values()))
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 30)), "mse")
        model.fit(np.tile(x, (epochs, 1)), np.tile(y, (epochs, 1)), batch_size=8, shuffle=False, verbose=0)
        return model

    whole, model = fitted(20), fitted(10)
    opt = uo.from_native(model.optimizer)

    step = opt.compile(lambda model, x, y: keras.ops.mean((model(x) - y) ** 2))
    for _ in range(10):
        step(model, uo.tensor(x), uo.tensor(y))
    assert_same_run(dict(zip(start, model.get_weights())), dict(zip(start, whole.get_weights())), start, 1e-4)


def test_what_would_be_lost_is_refused(keras):
    o, weights = keras.optimizers, [keras.Variable(np.ones((2, 2)))]
    for native, message in [
        (o.Adam(use_ema=True, ema_overwrite_frequency=5), "ema_overwrite_frequency"),
        (o.Adam(use_ema=True, gradient_accumulation_steps=2), "use_ema with gradient_accumulation_steps"),
        (o.Adam(lambda: 0.1), "function of nothing"),
        (o.LossScaleOptimizer(o.Adam()), "no such rule"),
        (o.Muon(muon_a=3.0), "muon_a=3.0"),
        (o.Muon(rms_rate=0.3), "rms_rate=0.3"),
    ]:
        with pytest.raises(uo.UnsupportedError, match=message):
            uo.from_native(native, weights)
    with pytest.raises(uo.InvalidValueError, match="not built"):
        uo.from_native(o.Adam())

    nadam = o.Nadam()
    nadam.build(weights)
    nadam.iterations.assign(5)  # as after loading a saved model, which leaves the product out
    record, *_ = uo.from_native(nadam).state_dict()["weights"].values()
    assert record["products"] == {"mu_product": 1.0}


def test_a_constraint_holds_as_under_keras(keras):
    theirs, ours = (keras.Variable(np.ones((2, 2))) for _ in range(2))
    theirs.constraint = ours.constraint = keras.constraints.MinMaxNorm(0.1, 0.5, rate=0.5)
    native = keras.optimizers.SGD(0.25)
    opt = uo.from_native(native, [ours])
    for gradient in map(keras.ops.convert_to_tensor, np.arange(8.0).reshape(2, 2, 2)):
        native.apply([gradient], [theirs])
        opt.apply_gradients([gradient], [ours])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-12)


def test_a_half_finished_window_is_unscaled_once():
    import keras

    native, weight = (
        keras.optimizers.SGD(1.0, gradient_accumulation_steps=4, loss_scale_factor=128.0),
        keras.Variable([0.0], dtype="float64"),
    )
    for _ in range(3):
        native.apply([uo.tensor(np.float64([128]))], [weight])
    uo.from_native(native, [weight]).apply_gradients([uo.tensor(np.float64([128]))], [weight])
    assert weight.numpy() == -1
