"""The drop-in without TensorLayerX, on every backend."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import unifiedopt as uo
import unifiedopt.dropin.tensorlayerx as optimizers
from unifiedopt.dropin.tensorlayerx import lr

START = [np.float32([[1, -2], [0.5, 3]]), np.float32([4, -1]), np.float32([7])]


def loss(weights):
    return uo.ops.sum((weights[0] * weights[1] - 1) ** 2)


def trained(optimizer, weights=None, steps=3, **options):
    weights = weights or uo.variables(START)
    for _ in range(steps):
        weights = optimizer.apply_gradients(zip(optimizer.gradient(loss, weights, **options), weights))
        if isinstance(getattr(optimizer, "lr", None), lr.LRScheduler):
            optimizer.lr.step()
    return weights


def assert_close(ours, theirs):
    for a, b in zip(uo.to_numpy(ours), uo.to_numpy(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-6)


@pytest.mark.parametrize("name", [name for name in optimizers.__all__ if name[0].isupper() and name[:4] != "Clip"])
def test_every_backend_gives_the_same_weights(backend, name):
    def run(engine):
        clip, rate = optimizers.ClipByGlobalNorm(2.0), lr.StepDecay(0.1, 1, 0.5)
        return uo.to_numpy(trained(getattr(optimizers, name)(rate, weight_decay=0.5, grad_clip=clip, engine=engine)))

    ours = run("ops")
    uo.set_backend("numpy")
    assert_close(ours, run("reference"))
    assert (ours[0] != START[0]).all() and ours[2] == START[2]


@pytest.mark.parametrize("name", ["Lamb", "LARS"])
def test_the_layerwise_rules_clip_before_their_decay(name):
    ours = getattr(optimizers, name)(0.1, weight_decay=0.5, grad_clip=optimizers.ClipGradByNorm(1.0), engine="ops")
    assert_close(trained(ours), trained(getattr(uo, name)(0.1, weight_decay=0.5, clip_norm=1.0, engine="ops")))


def test_a_plain_optimizer_takes_its_pairs_zipped_with_the_weights(backend):
    opt, same, weights, other = uo.Adam(0.1), uo.Adam(0.1), uo.variables(START), uo.variables(START)
    weights = trained(opt, weights)
    weights = opt.apply_gradients(zip(weights, opt.gradient(loss, weights)))
    for _ in range(4):
        other = same.apply_gradients(same.gradient(loss, other))
    assert_close(weights, other)
    with pytest.raises(ValueError, match="another order"):
        opt.apply_gradients(zip(opt.gradient(loss, weights), weights[::-1]))


@pytest.mark.parametrize(
    "clip", [optimizers.ClipGradByValue(-1, 3), optimizers.ClipGradByNorm(2), optimizers.ClipByGlobalNorm(2)]
)
def test_gradient_can_clip(backend, clip):
    late = optimizers.SGD(0.1, grad_clip=clip, engine="ops")
    assert_close(trained(optimizers.SGD(0.1, engine="ops"), grad_clip=clip), trained(late))


def test_a_compiled_step_follows_the_scheduler(backend):
    optimizer, weights = optimizers.SGD(lr.ExponentialDecay(0.01, 0.5)), uo.variables(START)
    step = optimizer.compile(loss)
    for _ in range(3):
        weights, _ = step(weights)
        optimizer.lr.step()
    assert_close(weights, trained(uo.SGD(lambda step: 0.01 / 2**step, engine="ops")))


def test_the_gradients_that_are_passed_are_applied():
    optimizer, weights = optimizers.SGD(1.0), [np.ones(2)]
    (gradient,) = optimizer.gradient(lambda w: uo.ops.sum(w[0]), weights)
    optimizer.apply_gradients([(3 * gradient, weights[0])])
    assert optimizer.gradient(lambda w: uo.ops.sum(w[0]), weights, return_grad=False) is None
    optimizer.apply_gradients()
    assert weights[0].tolist() == [-3, -3]
    with pytest.raises(ValueError, match="nothing to apply"):
        optimizer.apply_gradients()


@pytest.mark.backend("torch")
def test_a_model_keeps_its_names_and_swapped_pairs_are_refused():
    import torch

    model, optimizer = torch.nn.Linear(2, 2), optimizers.Adam()
    gradients = optimizer.gradient(model(torch.ones(2)).sum(), model)
    with pytest.raises(ValueError, match=r"must be \(gradient, weight\)"):
        optimizer.apply_gradients(zip(model.parameters(), gradients))
    optimizer.apply_gradients(zip(gradients, model.parameters()))
    assert list(optimizer.state()) == ["weight", "bias"]


def test_arguments_are_attributes():
    optimizer = optimizers.Adadelta(1.0, 0.9, 1e-3, grad_clip=optimizers.ClipGradByNorm(2))
    assert (optimizer.lr, optimizer.rho, optimizer.eps, optimizer.grad_clip.clip_norm) == (1.0, 0.9, 1e-3, 2)
    optimizer.eps, optimizer.grad_clip, optimizer.lr = 1e-2, optimizers.ClipGradByValue(), lr.ExponentialDecay(2, 0.5)
    scheduler, unified = optimizer.lr, optimizer.unified
    scheduler.step()
    assert (unified.epsilon, unified.clip_norm, unified.clip_value, unified.learning_rate) == (1e-2, None, 1, 1)
    optimizer.lr = 0.3
    scheduler.step()
    assert optimizer.lr == unified.learning_rate == 0.3


def test_the_keywords_of_its_other_backends_and_of_tensorlayer_3():
    optimizer = optimizers.Adagrad(learning_rate=0.5, initial_accumulator_value=0.2, epsilon=0.1, weight_decay=None)
    assert (optimizer.lr, optimizer.initial_accumulator, optimizer.eps, optimizer.weight_decay) == (0.5, 0.2, 0.1, 0)
    assert optimizers.Lamb(lamb_weight_decay=0.3).weight_decay == 0.3
    assert optimizers.Nadam(like="tf2").momentum_decay == 0.004


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizers.Adam(0.1, learning_rate=0.2), "two values"),
        (lambda: optimizers.SGD(0.1, 0, 0, None, 1), "too many"),
        (lambda: optimizers.SGD(weight_decay=-1), "weight_decay"),
        (lambda: optimizers.SGD(momentun=1), "use momentum"),
        (lambda: optimizers.SGD(grad_clip=1.0), "grad_clip must be"),
        (lambda: optimizers.SGD(grad_clip=optimizers.ClipGradByNorm(), clip_norm=1), "given too"),
        (lambda: optimizers.SGD().apply_gradients([np.ones(2)]), "pairs"),
        (lambda: optimizers.ClipGradByValue(1, -1), "lower limit first"),
        (lambda: optimizers.ClipByGlobalNorm(1)(np.ones(2)), "list of all gradients"),
        (lambda: lr.StepDecay(0.1, 0), "step_size"),
        (lambda: lr.MultiStepDecay(0.1, [3, 2]), "must rise"),
        (lambda: lr.PiecewiseDecay([1, 2], [0.1]), "value"),
        (lambda: lr.LinearWarmup(0.1, 2, 0.2, 0.1), "end_lr"),
        (lambda: lr.LambdaDecay(0.1, lambda epoch: -1), "rate of LambdaDecay"),
        (lambda: lr.ReduceOnPlateau(0.1).step(np.ones(2)), "one number"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(uo.UnifiedOptError, match=message):
        make()


def test_a_scheduler_of_the_users():
    class Halving(lr.LRScheduler):
        def get_lr(self):
            return self.base_lr / 2**self.last_epoch

    assert_close(trained(optimizers.SGD(Halving(0.01))), trained(uo.SGD(lambda step: 0.01 / 2**step)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_follows_its_own_scheduler(duplicate):
    optimizer = optimizers.Adam(lr.ExponentialDecay(0.1, 0.5))
    weights = trained(optimizer)
    other, its_weights = duplicate((optimizer, weights))
    assert_close(trained(other, its_weights), trained(optimizer, weights))


def test_the_position_on_a_plateau_is_saved_and_checked():
    first, second = (optimizers.SGD(lr.ReduceOnPlateau(1.0, patience=1, factor=0.5)) for _ in range(2))
    for metric in float("inf"), 2, 2, 2:
        first.lr.step(metric)
    saved = json.loads(json.dumps(first.state_dict(), allow_nan=False))
    with pytest.raises(ValueError, match="does not fit"):
        optimizers.SGD(lr.StepDecay(1.0, 2)).load_state_dict(saved)
    with pytest.raises(ValueError, match="last_lr"):
        second.load_state_dict(saved | {"scheduler": saved["scheduler"] | {"last_lr": -1}})
    assert second.lr.last_epoch == 0
    second.load_state_dict(saved)
    second.lr.step(2)
    assert (second.lr.last_epoch, second.unified.learning_rate) == (5, 0.25)


def test_a_checkpoint_moves_between_backends_with_its_scheduler(backend, tmp_path):
    def new():
        return optimizers.Adam(lr.ExponentialDecay(0.1, 0.5), engine="ops")

    weights = trained(optimizer := new())
    uo.save(tmp_path / "run", optimizer, weights)
    wanted = uo.to_numpy(trained(optimizer, weights))
    uo.set_backend("numpy")
    assert_close(trained(*uo.load(tmp_path / "run", optimizer=new())), wanted)
    assert uo.load(tmp_path / "run")[0].learning_rate == 0.0125
    assert uo.load(tmp_path / "run", optimizer=new(), learning_rate=0.3)[0].lr == 0.3


def test_it_imports_no_framework():
    frameworks = {"tensorlayerx", "torch", "tensorflow", "keras", "paddle", "jax", "mlx"}
    code = f"import sys, unifiedopt.dropin.tensorlayerx as o; o.Adam(); assert not {frameworks} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
