"""The drop-in against TensorLayerX's own optimizers and schedulers."""

import inspect

import numpy as np
import pytest

import unifiedopt as uo
import unifiedopt.dropin.tensorlayerx as optimizers


def on(backend):
    return pytest.mark.parametrize("tlx", [pytest.param(backend, marks=pytest.mark.backend(backend))], indirect=True)


RANDOM = np.random.default_rng(0)
START = [RANDOM.normal(size=shape).astype(np.float32) * 0.05 for shape in ((3, 2), (2,))]
GRADIENTS = [[RANDOM.normal(size=w.shape).astype(np.float32) * 0.02 for w in START] for _ in range(6)]
ARGUMENTS = {  # by position, up to weight_decay; ε is as large as the gradients, so that its place shows
    "SGD": (0.7,),
    "Momentum": (0.8, True),
    "Adagrad": (1e-3, 1e-2),
    "Adadelta": (0.8, 1e-3),
    "RMSprop": (0.8, 0.5, 1e-3, True),
    "Adam": (0.8, 0.9, 1e-2),
    "Adamax": (0.8, 0.9, 1e-2),
    "Nadam": (0.8, 0.9, 1e-2),
    "Ftrl": (-0.6, 0.01, 0.002, 0.1, 0.05, 0.03),
}
CLIPS = {
    "none": lambda ops: None,
    "value": lambda ops: ops.ClipGradByValue(-0.01, 0.025),
    "norm": lambda ops: ops.ClipGradByNorm(0.04),
    "global": lambda ops: ops.ClipByGlobalNorm(0.05),
}


def moved(optimizer, weights, scheduler=None):
    optimizer.engine = "ops"  # compiling a kernel for each case would take a minute
    for gradients in GRADIENTS:
        optimizer.apply_gradients(zip(map(uo.tensor, gradients), weights))
        if scheduler:
            scheduler.step()
    return displacement(weights)


def displacement(weights):
    return np.concatenate([(uo.to_numpy(weight) - start).ravel() for weight, start in zip(weights, START)])


def assert_same_move(ours, theirs):
    assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()


def arguments(function):
    return [(name, one.default, one.kind) for name, one in inspect.signature(function).parameters.items()]


@on("tensorflow")
def test_every_class_has_its_signature(tlx):
    assert set(tlx.optimizers.__all__) == {*ARGUMENTS, "Lamb", "LARS"} <= set(optimizers.__all__)
    assert sorted(optimizers.lr.__all__) == sorted(tlx.optimizers.lr.tensorflow_lr.__all__)
    clips = "ClipGradByValue", "ClipGradByNorm", "ClipByGlobalNorm"
    for ours, theirs, names in [
        (optimizers, tlx.optimizers, ARGUMENTS),
        (optimizers, tlx.ops, clips),
        (optimizers.lr, tlx.optimizers.lr, optimizers.lr.__all__),
    ]:
        for name in names:
            assert arguments(getattr(ours, name)) == arguments(getattr(theirs, name)), name


@on("tensorflow")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_steps_are_its_own(tlx, name):
    uo.set_backend("tensorflow")

    def run(module, ops, lr, clip):
        scheduler = lr.ExponentialDecay(0.1, 0.7)
        optimizer = getattr(module, name)(scheduler, *ARGUMENTS[name], 0.5, clip(ops))
        return moved(optimizer, uo.variables(START), scheduler)

    for clip in CLIPS.values() if name == "Momentum" else [CLIPS["global"]]:
        theirs = run(tlx.optimizers, tlx.ops, tlx.optimizers.lr, clip)
        assert_same_move(run(optimizers, optimizers, optimizers.lr, clip), theirs)
        if name == "Momentum":
            assert_same_move(run(optimizers, tlx.ops, tlx.optimizers.lr, clip), theirs)
    plain = [moved(getattr(module, name)(1.0), uo.variables(START)) for module in (optimizers, tlx.optimizers)]
    assert_same_move(*plain)


@on("tensorflow")
@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "Adam"])
def test_sparse_gradients_take_its_steps(tlx, name):
    import tensorflow as tf

    def run(module):
        optimizer, table = getattr(module, name)(0.1, *ARGUMENTS[name]), tf.Variable(START[0])
        optimizer.engine = "ops"
        for step, (values, _) in enumerate(GRADIENTS):
            rows = tf.IndexedSlices(tf.constant(values[:1]), tf.constant([step % 3]), tf.constant([3, 2]))
            optimizer.apply_gradients([(rows, table)])
        return displacement([table])

    assert_same_move(run(optimizers), run(tlx.optimizers))


@on("paddle")
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_lamb_is_its_own_on_paddle(tlx, decay):
    import paddle

    assert arguments(optimizers.Lamb) == arguments(tlx.optimizers.Lamb)

    def run(module):
        weights = [paddle.create_parameter(w.shape, "float32", attr=paddle.nn.initializer.Assign(w)) for w in START]
        optimizer = module.Lamb(0.1, 0.8, 0.9, 1e-2, decay, tlx.ops.ClipByGlobalNorm(0.05))
        optimizer.engine = "ops"
        for gradients in GRADIENTS:
            loss = sum((w * paddle.to_tensor(g)).sum() for w, g in zip(weights, gradients))
            optimizer.apply_gradients(zip(optimizer.gradient(loss, weights), weights))
        return displacement(weights)

    assert_same_move(run(optimizers), run(tlx.optimizers))


SCHEDULERS = {
    "step": lambda lr: lr.StepDecay(0.5, 3, 0.5),
    "step, resumed": lambda lr: lr.StepDecay(0.5, 3, 0.5, 4),
    "milestones": lambda lr: lr.MultiStepDecay(0.5, [2, 5], 0.3),
    "pieces": lambda lr: lr.PiecewiseDecay([2, 5], [0.3, 0.2, 0.05]),
    "exponential": lambda lr: lr.ExponentialDecay(0.5, 0.9),
    "natural": lambda lr: lr.NaturalExpDecay(0.5, 0.2),
    "inverse": lambda lr: lr.InverseTimeDecay(0.5, 0.2),
    "polynomial": lambda lr: lr.PolynomialDecay(0.5, 5, 0.01, 2.0),
    "cycles": lambda lr: lr.PolynomialDecay(0.5, 5, 0.01, 0.5, True),
    "cosine": lambda lr: lr.CosineAnnealingDecay(0.5, 5, 0.01),
    "noam": lambda lr: lr.NoamDecay(16, 4, 2.0),
    "lambda": lambda lr: lr.LambdaDecay(0.5, lambda epoch: 1 / (2 + epoch)),
    "warm-up": lambda lr: lr.LinearWarmup(0.3, 4, 0.0, 0.5),
    "warm-up, then decay": lambda lr: lr.LinearWarmup(lr.ExponentialDecay(0.5, 0.9), 4, 0.1, 0.5),
}


@on("tensorflow")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_its_rates(tlx, name):
    ours, theirs = SCHEDULERS[name](optimizers.lr), SCHEDULERS[name](tlx.optimizers.lr)
    for epoch in [None] * 17 + ([] if name == "warm-up, then decay" else [3, 11, None, None]):
        assert (ours(), ours.last_epoch) == (pytest.approx(float(theirs()), rel=1e-5), theirs.last_epoch)
        ours.step(epoch), theirs.step(epoch)


@on("tensorflow")
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_a_plateau_is_found_where_it_finds_one(tlx, mode, threshold_mode):
    settings = 1.0, mode, 0.5, 1, 0.2, threshold_mode, 2, 0.01
    ours, theirs = optimizers.lr.ReduceOnPlateau(*settings), tlx.optimizers.lr.ReduceOnPlateau(*settings)
    for metric in 5 + np.cumsum(np.random.default_rng(1).normal(size=60)):
        ours.step(metric), theirs.step(metric)
        assert ours() == pytest.approx(float(theirs()))
    assert ours() == 0.01


@on("tensorflow")
@pytest.mark.parametrize("kind", ["value", "norm", "global"])
def test_a_clip_can_be_called_as_its_own(tlx, kind):
    uo.set_backend("tensorflow")
    gradients = [uo.tensor(gradient * 3) for gradient in GRADIENTS[0]]
    ours, theirs = (CLIPS[kind](ops)(gradients if kind == "global" else gradients[0]) for ops in (optimizers, tlx.ops))
    for a, b in zip([*ours[0], ours[1]], [*theirs[0], theirs[1]]) if kind == "global" else [(ours, theirs)]:
        np.testing.assert_allclose(a, b, rtol=1e-6)
