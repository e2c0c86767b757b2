"""TensorLayerX's own models and trainers, on TensorFlow, torch and Paddle."""

import numpy as np
import pytest

import unifiedopt as uo
import unifiedopt.dropin.tensorlayerx as optimizers
from unifiedopt.adapters import registry

RANDOM = np.random.default_rng(0)
X, Y, KERNEL, BIAS = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((5, 3), (5, 2), (3, 2), (2,)))


def network(tlx, name="head"):
    class Network(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = tlx.nn.Linear(2, in_features=3, W_init="constant", name=name)

        def forward(self, x):
            return self.layer(x)

    net = Network()
    for weight, value in zip(net.trainable_weights, (KERNEL, BIAS), strict=True):
        registry.owner(weight).assign(weight, value)
    return net


def loss_of(tlx):
    return lambda output, target: tlx.reduce_mean((output - target) ** 2)


def batch(tlx):
    return tlx.convert_to_tensor(X), tlx.convert_to_tensor(Y)


def one_step(tlx, net, optimizer):
    step = tlx.model.TrainOneStep(tlx.model.WithLoss(net, loss_of(tlx)), optimizer, net.trainable_weights)
    return lambda: step(*batch(tlx))


def by_hand(optimizer, steps):
    """The same training on NumPy, with the gradients written out."""
    weights = {"head/weights": KERNEL.copy(), "head/biases": BIAS.copy()}
    optimizer.engine = "reference"
    for _ in range(steps):
        error = 2 * (X @ weights["head/weights"] + weights["head/biases"] - Y) / Y.size
        optimizer.apply_gradients(dict(zip(weights, [X.T @ error, error.sum(0)])), weights)
    return list(weights.values())


def assert_weights(net, wanted):
    for weight, value in zip(net.trainable_weights, wanted, strict=True):
        np.testing.assert_allclose(uo.to_numpy(weight), value, atol=2e-6)


class NoMetric:
    update = reset = staticmethod(lambda *args: None)
    result = staticmethod(lambda: 0.0)


@pytest.mark.parametrize("trainer", ["TrainOneStep", "Model.train"])
@pytest.mark.parametrize("kind", ["drop-in", "plain"])
def test_its_trainers_take_our_optimizers(tlx, trainer, kind):
    net = network(tlx)
    if kind == "plain":
        optimizer, same = uo.Adam(0.1), uo.Adam(0.1)
    else:
        optimizer = optimizers.Momentum(0.1, 0.9, weight_decay=0.5, grad_clip=tlx.ops.ClipByGlobalNorm(1.0))
        same = uo.Momentum(0.1, weight_decay=0.5, global_clip_norm=1.0, clip_after_decay=True)
    if trainer == "TrainOneStep":
        step = one_step(tlx, net, optimizer)
        step(), step(), step()
    else:
        tlx.model.Model(net, loss_of(tlx), optimizer, NoMetric()).train(3, [batch(tlx)])
    assert_weights(net, by_hand(same, 3))


def test_its_trainer_that_clips_does_so_before_the_decay(tlx):
    net, optimizer = network(tlx), optimizers.SGD(0.1, weight_decay=0.5)
    with_loss, clip = tlx.model.WithLoss(net, loss_of(tlx)), tlx.ops.ClipByGlobalNorm(0.5)
    step = tlx.model.TrainOneStepWithGradientClipping(with_loss, optimizer, net.trainable_weights, clip)
    step(*batch(tlx)), step(*batch(tlx))
    assert_weights(net, by_hand(uo.SGD(0.1, weight_decay=0.5, global_clip_norm=0.5), 2))


def test_its_clips_are_read_on_every_backend(tlx):
    assert optimizers.SGD(grad_clip=tlx.ops.ClipGradByValue(-1, 2)).clip_value == (-1, 2)
    assert optimizers.SGD(grad_clip=tlx.ops.ClipGradByNorm(3)).clip_norm == 3


def test_weights_have_its_names(tlx):
    net, optimizer = network(tlx), optimizers.Adam(0.1, weight_decay=5.0, exclude_from_weight_decay="biases")
    one_step(tlx, net, optimizer)()
    assert list(optimizer.state()) == ["head/weights", "head/biases"]
    assert_weights(net, by_hand(uo.Adam(0.1, epsilon=1e-7, weight_decay=5.0, exclude_from_weight_decay="biases"), 1))


@pytest.mark.parametrize("whose", ["ours", "its own"])
def test_a_run_resumes_with_its_scheduler_and_patterns(tlx, whose, tmp_path):
    lr = optimizers.lr if whose == "ours" else tlx.optimizers.lr

    def start(name):
        scheduler = lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 8), 2, 0.01, 0.1)
        return network(tlx, name), optimizers.Adam(scheduler, weight_decay=5.0, exclude_from_weight_decay="^first/b")

    def train(net, optimizer):
        for _ in range(3):
            optimizer.lr.step()
            one_step(tlx, net, optimizer)()

    net, optimizer = start("first")
    train(net, optimizer)
    uo.save(tmp_path / "run", optimizer, net.all_weights)
    train(net, optimizer)
    other, resumed = start("second")
    assert uo.load(tmp_path / "run", other.all_weights, optimizer=resumed)[0] is resumed
    train(other, resumed)
    assert_weights(other, uo.to_numpy(net.trainable_weights))


@pytest.mark.parametrize("tlx", [pytest.param("tensorflow", marks=pytest.mark.backend("tensorflow"))], indirect=True)
@pytest.mark.parametrize("whose", ["ours", "its own"])
def test_a_scheduler_reaches_a_traced_step(tlx, whose):
    import tensorflow as tf

    scheduler = (optimizers.lr if whose == "ours" else tlx.optimizers.lr).ExponentialDecay(1.0, 0.5)
    optimizer, weight = optimizers.SGD(scheduler), tf.Variable([0.0])
    step = tf.function(lambda: optimizer.apply_gradients([(tf.ones(1), weight)]))
    for _ in range(3):
        step()
        scheduler.step()
    assert weight.numpy() == [-1.75]
