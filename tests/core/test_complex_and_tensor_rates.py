"""Complex weights, whose two parts are two values, and rates that are tensors."""

import numpy as np
import pytest
from core_support import advance, arrays, assert_close, gradients_like, on, refused, train

import unifiedopt as uo

PAIRS = arrays(table=(4, 3, 2), bias=(3, 2))
GRADIENTS = gradients_like(PAIRS, 4)


def joined(tree, dtype="complex128"):
    return {name: (pairs[..., 0] + 1j * pairs[..., 1]).astype(dtype) for name, pairs in tree.items()}


def assert_same_parts(got, pairs, tolerance):
    assert_close({n: np.stack([w.real, w.imag], -1) for n, w in uo.to_numpy(got).items()}, pairs, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex128", 1e-11), ("complex64", 1e-5)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: uo.Adagrad(0.1, 0.5, lazy="table", accumulate_steps=2),
        lambda: uo.Lamb(0.1, global_clip_norm=1.0, ema_decay=0.5, track_norms=True),
    ],
    ids=["adagrad", "lamb"],
)
def test_a_complex_weight_is_a_pair_of_real_ones(backend, make, dtype, tolerance, tmp_path):
    opt, twin, gradients = make(), make(), [joined(gradient, dtype) for gradient in GRADIENTS]
    if (backend, dtype) == ("mlx", "complex128"):
        with refused(TypeError, "MLX has no complex128"):
            uo.variables(joined(PAIRS, dtype))
        return
    uo.save(tmp_path / "run", opt, advance(opt, uo.variables(joined(PAIRS, dtype)), gradients[:1]))
    opt, weights = uo.load(tmp_path / "run")
    assert_same_parts(advance(opt, weights, gradients[1:]), train(twin, PAIRS, GRADIENTS), tolerance)
    if opt.track_norms:
        assert opt.norms()["table"] == pytest.approx(twin.norms()["table"], 10 * tolerance)


def test_the_gradient_of_a_complex_weight_points_uphill(backend):
    dtype = "complex64" if backend == "mlx" else "complex128"
    weight = uo.variables(np.array([3 + 4j], dtype))
    pairs = uo.SGD().gradient(lambda w: uo.ops.sum(abs(w * uo.tensor(np.array([1 + 0j], dtype))) ** 2), weight)
    assert uo.to_numpy(pairs.gradients) == pytest.approx([6 + 8j])
    with refused(TypeError, "complex"):
        uo.Muon().apply_gradients(pairs)


@on("numpy", "torch", "paddle", "tensorflow")
def test_a_tensor_rate_is_read_in_every_step(backend):
    from unifiedopt.adapters import registry

    rate, weight = uo.variables(np.array([0.5])), uo.variables(np.zeros(1))
    opt = uo.SGD(rate)

    def step():
        opt.apply_gradients(uo.tensor(np.ones(1)), weight)

    if backend == "tensorflow":
        import tensorflow as tf

        step = tf.function(step)
    step()
    registry.load(backend).assign(rate, np.array([0.25]))
    step()
    assert uo.to_numpy(weight) == -0.75
    assert uo.from_config(opt.to_config()).learning_rate_at(0) == 0.25


@on("torch", "paddle", "tensorflow")
def test_two_losses_of_one_forward_pass(backend):
    opt, weight = uo.SGD(), uo.variables(np.array([0.5]))
    with opt.record():
        hidden = uo.ops.tanh(weight)
        losses = uo.ops.sum(hidden), uo.ops.sum(3 * hidden)
    first, second = opt.gradient(losses[0], weight, retain_graph=True), opt.gradient(losses[1], weight)
    slope = 1 - np.tanh(0.5) ** 2
    assert_close({1: first.gradients, 3: second.gradients}, {n: np.array([n * slope]) for n in (1, 3)})
