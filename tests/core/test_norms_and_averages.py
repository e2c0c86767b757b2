"""What a step records beside the update: each weight's norms, and averages of what has no gradient."""

import numpy as np
import pytest
from core_support import advance, arrays, assert_close, gradients_like, on, refused, tensors
from default_device import assert_numba_on_a_cpu

import unifiedopt as uo

START = arrays(kernel=(300, 250), bias=3, scale=0.1)
GRADIENTS = gradients_like(START, 3)
norm = np.linalg.norm


@pytest.mark.parametrize("engine", ["auto", "native", "ops", "reference"])
@pytest.mark.parametrize("rule", [uo.Lamb, uo.Adafactor])
def test_norms(backend, rule, engine):
    options = {"weight_decay": 0.0, "gradient_scale": 2.0, "clip_norm": 0.5}
    opt, weights = rule(0.1, track_norms=True, engine=engine, **options), uo.variables(START)
    assert opt.init(weights).norms() == {}
    before = uo.to_numpy(weights := advance(opt, weights, GRADIENTS[:1]))
    after = uo.to_numpy(advance(opt, weights, GRADIENTS[1:2]))
    assert_close(after, uo.to_numpy(advance(rule(0.1, **options), uo.variables(START), GRADIENTS[:2])))
    for name, own in opt.state().items():
        ratio = 1.0
        if rule is uo.Lamb:
            ratio = norm(before[name]) / norm(own["m"] / 0.19 / (np.sqrt(own["v"] / (1 - 0.999**2)) + 1e-6))
        expected = 2 * norm(GRADIENTS[1][name]), norm(after[name] - before[name]), norm(after[name]), ratio
        assert opt.norms()[name] == pytest.approx(expected, 1e-9)
    if engine == "auto":
        assert_numba_on_a_cpu(opt)


def test_norms_can_be_turned_on_in_mid_run_and_are_not_saved(tmp_path):
    opt, weights = uo.SGD(0.5), uo.variables(START)
    with refused(RuntimeError, "track_norms"):
        opt.norms()
    opt.track_norms = advance(opt, weights, GRADIENTS[:1]) is weights
    uo.save(tmp_path / "run", opt, advance(opt, weights, GRADIENTS[1:2]))
    assert opt.norms()["bias"].update == pytest.approx(0.5 * norm(GRADIENTS[1]["bias"]))
    assert uo.load(tmp_path / "run")[0].norms() == {}


def traced(backend, opt):
    """A step of (opt, weights, gradients) under the framework's compiler."""
    if backend == "jax":
        import jax

        return jax.jit(lambda opt, weights, gradients: (opt, opt.apply_gradients(gradients, weights)))
    import tensorflow as tf

    def step(weights, gradients):
        opt.apply_gradients(gradients, weights)

    compiled = tf.function(step, jit_compile=True)
    return lambda opt, weights, gradients: compiled(weights, gradients) or (opt, weights)


@on("jax", "tensorflow")
def test_norms_and_idle_averages_under_a_trace(backend):
    options, gradients = {"track_norms": True, "ema_decay": 0.5, "skip_nonfinite": True}, [*GRADIENTS]
    gradients[1:] = [gradient | {"bias": None} for gradient in gradients[1:]]
    opt, twin, weights = uo.LARS(0.1, **options), uo.LARS(0.1, **options), uo.variables(START)
    step = traced(backend, opt)
    for gradient in gradients:
        opt, weights = step(opt, weights, tensors(gradient))
    advance(twin, uo.variables(START), gradients)
    assert_close(opt.averages(), uo.to_numpy(twin.averages()))
    for name, own in twin.norms().items():
        assert opt.norms()[name] == pytest.approx(own, 1e-9)


@pytest.mark.parametrize("options", [{}, {"ema_covers": "updated"}, {"like": "tf1"}], ids=str)
def test_the_average_of_a_weight_without_a_gradient(backend, options):
    start, rng = arrays(a=3, b=3, c=3), np.random.default_rng(0)
    opt, weights, expected = uo.SGD(0.1, ema_decay=0.5, **options), uo.variables(start), {}
    for step, gradient in enumerate(gradients_like(start, 14)):
        given = {name: g if rng.random() < 0.5 else None for name, g in gradient.items()}
        if step == 11:
            opt.groups = [uo.Group("a", frozen=True)]
        weights = advance(opt, weights, [given])
        for name, value in uo.to_numpy(weights).items():
            if (given[name] is not None and (step < 11 or name != "a")) or (name in expected and not options):
                expected[name] = (expected.get(name, start[name]) + value) / 2
    assert_close(opt.averages(), expected)


def normalised_model(backend):
    """A model with batch norm, a training pass of it, and its running mean."""
    if backend == "tensorflow":
        import keras

        model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.5)])
        return model, lambda x: model(x, training=True), lambda: model.layers[0].moving_mean
    if backend == "paddle":
        import paddle

        model = paddle.nn.Sequential(paddle.nn.BatchNorm1D(3, momentum=0.5))
        return model, model, lambda: model[0]._mean
    import torch

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=0.5))
    model.register_buffer("mask", torch.tensor([0.0, -np.inf]))
    return model, model, lambda: model[0].running_mean


@on("torch", "paddle", "tensorflow")
@pytest.mark.parametrize("window", [1, 2])
def test_the_average_covers_running_statistics(backend, window, tmp_path):
    opt, expected = uo.SGD(0.1, ema_decay=0.5, accumulate_steps=window), None
    model, forward, mean = normalised_model(backend)
    for step, x in enumerate(arrays(dtype="float32", x=(8, 5, 3))["x"]):
        if step == 5:
            uo.save(tmp_path / "run", opt, model)
            model, forward, mean = normalised_model(backend)
            opt = uo.load(tmp_path / "run", into=model)[0]
        opt.apply_gradients(opt.gradient(lambda _, x, f: uo.ops.mean(f(x) ** 3), model, uo.tensor(x), forward))
        live = uo.to_numpy(mean())
        if (step + 1) % window == 0:
            expected = live if expected is None else (expected + live) / 2
    with opt.averaged(model):
        assert_close(mean(), expected, 1e-5)
        assert backend != "torch" or model.mask.tolist() == [0, -np.inf]
    assert_close(mean(), live, 0)


@pytest.mark.backend("torch")
def test_averages_of_statistics_that_were_loaded_alone_are_claimed_by_a_call_that_only_accumulates():
    import torch

    def train(opt, calls):
        for _ in range(calls):
            opt.apply_gradients(opt.gradient(model(torch.arange(8.0).reshape(4, 2)).pow(3).sum(), model))

    model, (opt, resumed) = torch.nn.BatchNorm1d(2), (uo.Adam(ema_decay=0.5, accumulate_steps=2) for _ in "ab")
    train(opt, 2)
    resumed.load_state_dict(opt.state_dict())
    train(resumed, 1)
    assert torch.equal(resumed.averages()["running_mean"], opt.averages()["running_mean"])
