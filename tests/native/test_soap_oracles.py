"""SOAP against that of pytorch_optimizer where the two must agree, and against itself under rounding."""

import numpy as np
import pytest
from authors_optimizers import arguments, arrays, train
from native_problem import Problem, falling_rate, rate_from_zero

import unifiedopt as uo

HARSH = {"beta_1": 0.8, "beta_2": 0.9, "epsilon": 3e-3, "weight_decay": 0.3}
SHAPES = (("tall", (6, 4)), ("wide", (3, 5)), ("vector", (4,)), ("cube", (2, 4, 3)))


def theirs(options, problem, refresh=None):
    """The other SOAP, started as ours is: at the identity, and with a step for the first gradient.

    It decays after the step, so here the decay is done before. `refresh(optimizer, state)` replaces its own.
    """
    import pytorch_optimizer
    import torch

    class Started(pytorch_optimizer.SOAP):
        def step(self):
            [group] = self.param_groups
            if not self.state:
                self.decay, group["weight_decay"] = group["weight_decay"], 0.0
                self.init_group(group)
                group["step"] = 1
                for state in self.state.values():
                    state["Q"] = [torch.eye(len(one), dtype=one.dtype) if len(one) else [] for one in state["GG"]]
                    state["GG"] = [0 * one if len(one) else [] for one in state["GG"]]
                    state["precondition_frequency"] = 10**9
            for weight in group["params"]:
                weight.data *= 1 - group["lr"] * self.decay
            super().step()
            for state in self.state.values() if refresh else ():
                refresh(self, state)

    given = arguments(options, betas={"beta_1": 0.95, "beta_2": 0.95})
    return train(lambda weights: Started(weights.values(), **given), options, problem)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("options", [{}, HARSH | {"learning_rate": rate_from_zero}], ids=["defaults", "harsh"])
def test_without_a_preconditioned_axis(options):
    options, problem = options | {"max_precondition_dim": 1}, Problem(1e-2, shapes=SHAPES, zeros=(0, 9))
    ours = problem.run(uo.SOAP(engine="reference", **options))
    assert problem.error(ours, arrays(theirs(options, problem)[0])) < 1e-10


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "options",
    [
        {},
        HARSH | {"learning_rate": rate_from_zero, "shampoo_beta": 0.6, "precondition_frequency": 4},
        HARSH | {"learning_rate": falling_rate, "max_precondition_dim": 4, "precondition_1d": True},
    ],
    ids=["defaults", "frequency", "some axes"],
)
def test_with_our_bases_the_steps_and_statistics_are_theirs(options):
    """Their momentum is never rotated, so this also shows that ours moves to each new basis."""
    import torch

    problem, opt, states = Problem(1e-2, shapes=SHAPES), uo.SOAP(engine="reference", **options), []
    ours = problem.run(opt, before_step=lambda step: states.append(opt.state()))
    supplied = (slots for state in (*states[1:], opt.state()) for slots in map(state.get, dict(SHAPES)))

    def refresh(optimizer, state):
        slots = next(supplied)
        for axis, statistics in enumerate(state["GG"]):
            assert (f"basis_{axis}" in slots) == bool(len(statistics))
            if len(statistics):
                np.testing.assert_allclose(slots[f"statistics_{axis}"], statistics, rtol=0, atol=1e-16)
                state["Q"][axis] = torch.tensor(slots[f"basis_{axis}"])

    assert problem.error(ours, arrays(theirs(options, problem, refresh)[0])) < 1e-10


@pytest.mark.backend("torch")
def test_a_refresh_is_theirs_from_the_same_state():
    """Without a shift, and with eigenvalues in order, so that their sorting does nothing. Their QR is float32."""
    import pytorch_optimizer
    import torch

    opt, weight = uo.SOAP(shift=1e-12, engine="reference"), {"w": np.zeros((4, 4))}
    random, scales, states = np.random.default_rng(0), np.array([27.0, 9.0, 3.0, 1.0]), []
    for _ in range(10):
        opt.apply_gradients({"w": np.outer(scales, scales) * random.normal(size=(4, 4))}, weight)
        states.append(opt.state()["w"])
    state = {
        "GG": [torch.tensor(states[9][f"statistics_{axis}"]) for axis in (0, 1)],
        "Q": [torch.tensor(states[8][f"basis_{axis}"]) for axis in (0, 1)],
        "exp_avg_sq": torch.tensor(states[9]["v"]),
    }
    bases = pytorch_optimizer.SOAP([torch.ones(1)]).get_orthogonal_matrix_qr(state)
    assert np.array_equal(state["exp_avg_sq"], states[9]["v"])
    for axis, basis in enumerate(bases):
        name = f"basis_{axis}"
        assert np.array_equal(states[8][name], states[2][name])
        assert np.abs(np.abs(states[9][name].T @ basis.numpy()) - np.eye(4)).max() < 1e-5
        assert np.abs(np.abs(states[8][name].T @ basis.numpy()) - np.eye(4)).max() > 1e-2


def test_the_bases_become_the_eigenvectors():
    gradient = np.random.default_rng(0).normal(size=(3, 5)) * [[4.0], [2.0], [1.0]]
    opt, weight = uo.SOAP(precondition_frequency=1, engine="reference"), {"w": np.zeros((3, 5))}
    for _ in range(80):
        opt.apply_gradients({"w": gradient}, weight)
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    state = opt.state()["w"]
    for found, expected in (state["basis_0"], left), (state["basis_1"][:, :3], right.T):
        np.testing.assert_allclose(np.abs(found.T @ expected), np.eye(3), atol=1e-9)


def displacement(shape, kind, noise=0.0, dtype="float64"):
    random, rounding = np.random.default_rng(1), np.random.default_rng(2)
    opt, weight = uo.SOAP(engine="reference"), np.zeros(shape, dtype)
    for step in range(40):
        g = random.normal(size=shape) * (kind != "zeros first" or step > 3)
        g = np.outer(g[:, 0], g[0]) if kind == "rank one" else g
        opt.apply_gradients((g * (1 + noise * rounding.normal(size=shape))).astype(dtype), weight)
    return weight


@pytest.mark.parametrize("kind", ["full rank", "zeros first", "rank one"])
@pytest.mark.parametrize("shape", [(8, 20), (64, 256), (1, 30)], ids=str)
def test_a_run_repeats_under_rounding(shape, kind):
    exact = displacement(shape, kind)
    size = np.abs(exact).max()
    assert np.abs(displacement(shape, kind, noise=2e-16) - exact).max() < 1e-10 * size
    if kind != "rank one":  # there Adam magnifies the rounding of values that are nearly 0 in the bases
        assert np.abs(displacement(shape, kind, dtype="float32") - exact).max() < 1e-4 * size


def test_zero_gradients_leave_the_bases_and_the_weight():
    opt, weight = uo.SOAP(weight_decay=0.0, engine="reference"), {"w": np.ones((3, 5), np.float32)}
    for _ in range(3):
        opt.apply_gradients({"w": np.zeros((3, 5), np.float32)}, weight)
    assert np.array_equal(weight["w"], np.ones((3, 5)))
    assert np.array_equal(np.abs(opt.state()["w"]["basis_1"]), np.eye(5))
