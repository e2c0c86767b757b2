"""Muon's views of a weight, its coefficients and NorMuon, against optax, timm and pytorch_optimizer."""

import numpy as np
import pytest
from authors_optimizers import arrays, in_float64, timm, train
from live_optimizers import run_transformation
from native_problem import Problem, falling_rate, rate_from_zero

import unifiedopt as uo

SHAPES = (("tall", (6, 4)), ("wide", (3, 5)), ("kernel", (4, 3, 2, 2)), ("table", (5, 3)), ("zeros", (4,)))


@pytest.mark.backend("jax")
@pytest.mark.parametrize("step_scale", ["rows_over_columns", "match_adamw"])
def test_axes_and_a_rate_for_adam_follow_optax(step_scale):
    import jax
    import optax

    numbers = optax.contrib.MuonDimensionNumbers
    views = {
        "kernel": ((2, 3, 4), "iio", numbers((0, 1), 2)),
        "experts": ((2, 3, 4), "osi", numbers(2, 0)),
        "table": ((5, 3), None, None),
    }
    problem = Problem(1e-2, steps=5, zeros=(0,), shapes=tuple((name, view[0]) for name, view in views.items()))
    coefficients = [(4.0848, -6.8946, 2.927), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037)]
    shared = {"weight_decay": 0.3, "adam_weight_decay": 0.2, "ns_steps": 3}
    theirs = optax.contrib.muon(
        lambda count: rate_from_zero(int(count)),
        coefficients,
        eps=0.01,
        adam_learning_rate=lambda count: 0.4 * rate_from_zero(int(count)),
        muon_weight_dimension_numbers={name: view[2] for name, view in views.items()},
        consistent_rms=0.2 if step_scale == "match_adamw" else None,
        **shared,
    )
    ours = uo.Muon(
        rate_from_zero,
        like="optax",
        epsilon=0.01,
        ns_coefficients=coefficients,
        step_scale=step_scale,
        adam_rate_multiplier=0.4,
        matrix_axes={name: view[1] for name, view in views.items() if view[1]},
        adam_weights="table",
        engine="reference",
        **shared,
    )
    with jax.disable_jit():  # its loop would be compiled anew in every step
        assert problem.error(problem.run(ours), run_transformation(theirs, problem)) < 1e-10


def normuon(options, problem, **given):
    """pytorch_optimizer's, with AdamW for the table and the vector at 0.4 of the rate."""
    import pytorch_optimizer

    def make(weights):
        adam = [weight for name, weight in weights.items() if name in ("table", "zeros")]
        groups = [
            {"params": [w for w in weights.values() if not any(w is other for other in adam)], "use_muon": True},
            {"params": adam, "use_muon": False, "multiplier": 0.4},
        ]
        return pytorch_optimizer.NorMuon(groups, adamw_betas=(0.9, 0.999), adamw_eps=1e-8, foreach=False, **given)

    with in_float64("pytorch_optimizer.optimizer.muon.normuon", "zero_power_via_newton_schulz_5"):
        return arrays(train(make, options, problem)[0])


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({"learning_rate": falling_rate}, {}),
        (
            {"learning_rate": rate_from_zero, "row_beta": 0.7, "momentum": 0.8, "nesterov": False},
            {"beta2": 0.7, "momentum": 0.8, "nesterov": False},
        ),
        ({"learning_rate": falling_rate, "step_scale": "match_adamw"}, {"use_adjusted_lr": True}),
    ],
)
def test_normuon_follows_pytorch_optimizer(options, given):
    problem = Problem(1e-2, shapes=SHAPES, zeros=(0, 9))
    routes = {"matrix_weights": "kernel", "adam_weights": "table", "adam_rate_multiplier": 0.4}
    expected = normuon(options, problem, weight_decay=0.3, adamw_wd=0.3, **given)

    def error(normuon):
        opt = uo.Muon(normuon=normuon, weight_decay=0.3, engine="reference", **routes, **options)
        return problem.error(problem.run(opt), expected)

    assert error(True) < 1e-10 < 1e-3 < error(False)


@pytest.mark.backend("torch")
def test_a_split_weight_moves_as_its_parts_would():
    fused, options = Problem(1e-2, shapes=(("qkv", (12, 3)),)), {"learning_rate": falling_rate}

    def cut(arrays):
        return dict(zip("qkv", np.split(arrays["qkv"], 3)))

    class Apart(Problem):
        def weights(self):
            return cut(fused.weights())

        def gradients(self):
            return list(map(cut, fused.gradients()))

    ours = fused.run(uo.Muon(normuon=True, split={"qkv": 3}, weight_decay=0.0, engine="reference", **options))
    assert Apart().error(cut(ours), normuon(options, Apart())) < 1e-10


@pytest.mark.backend("torch")
@pytest.mark.parametrize(("as_list", "ns_steps"), [(True, 5), (True, 10), (False, 12)])
def test_polar_express_follows_timm(as_list, ns_steps):
    """Ours are the paper's coefficients, and timm's those of the authors' later code. They meet once both converge."""
    problem, module = Problem(1e-2, shapes=(("tall", (6, 4)), ("wide", (4, 7)))), timm("muon")
    given = {"ns_steps": ns_steps, "ns_coefficients": "polar_express", "nesterov": True}

    def make(weights):
        return module.Muon(weights.values(), 0.02, 0.1, adjust_lr_fn="original", **given)

    with in_float64(module.__name__, "zeropower_via_newtonschulz"):
        expected = arrays(train(make, {}, problem)[0])
    given |= {"ns_coefficients": module._COEFFICIENTS["polar_express"]} if as_list else {}
    assert problem.error(problem.run(uo.Muon(0.02, engine="reference", **given)), expected) < 1e-10


@pytest.mark.parametrize(("ns_steps", "bound"), [(5, 0.16), (8, 1e-5), (12, 1e-12)])
def test_polar_express_nears_the_polar_factor(ns_steps, bound):
    """For singular values from 1e-3 of the norm upwards, which is the range that it is made for."""
    random, values = np.random.default_rng(0), np.geomspace(1.3e-3, 1, 12)
    left, right = (np.linalg.qr(random.normal(size=(length, 12)))[0] for length in (12, 20))
    opt = uo.Muon(1.0, ns_coefficients="polar_express", ns_steps=ns_steps, engine="reference")
    step = -opt.apply_gradients(left * values @ right.T, np.zeros((12, 20)))
    assert np.linalg.norm(step - left @ right.T, 2) < bound
