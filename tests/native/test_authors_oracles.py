"""Schedule-free, Prodigy, AdEMAMix and cautious updates against the torch packages that have them."""

import numpy as np
import pytest
from authors_optimizers import AUTHORS, arguments, arrays, timm, train
from native_problem import Problem, falling_rate, rate_from_zero

import unifiedopt as uo
from unifiedopt import rules

pytestmark = pytest.mark.backend("torch")

AVERAGING = [{"warmup_steps": 7}, {"r": 1.5, "weight_lr_power": 0.7}, {"warmup_steps": 5, "weight_lr_power": 0.0}]
ADAM = {"beta_1": 0.8, "beta_2": 0.95, "epsilon": 3e-3}
OPTIONS = {
    "ScheduleFreeSGD": [{"momentum": 0.6} | own for own in AVERAGING],
    "ScheduleFreeAdamW": [ADAM | own for own in AVERAGING],
    "Prodigy": [
        ADAM | {"d0": 0.01, "d_coef": 3.0} | own
        for own in (
            {},
            {"beta_3": 0.7, "d_coef": 5.0},
            {"growth_rate": 1.03},
            {"bias_correction": True, "d_coef": 6.0},
            {"safeguard_warmup": True, "d_coef": 30.0},
            {"weight_decay_mode": "l2"},
            {"beta_1": 0.0},
        )
    ],
    "AdEMAMix": [
        ADAM | {"beta_3": 0.99, "alpha": 3.0} | own
        for own in ({}, {"warmup_steps": 25}, {"weight_decay_mode": "l2"}, {"beta_3": 0.0}, {"alpha": 0.0})
    ],
}
RUNS = {
    "falling": (falling_rate, Problem(1e-2)),
    "from zero": (rate_from_zero, Problem(1e-2)),
    "zero gradients": (falling_rate, Problem(1e-2, zeros=(0, 1, 9))),
}


def cases():
    for name, variants in OPTIONS.items():
        yield pytest.param(name, {}, Problem(), id=f"{name}-defaults")
        for index, options in enumerate(variants):
            for label, (rate, problem) in RUNS.items():
                if name == "Prodigy":  # whose rate is a factor near 1
                    rate = lambda step, rate=rate: 20 * rate(step)  # noqa: E731
                harsh = options | {"learning_rate": rate, "weight_decay": 0.3}
                yield pytest.param(name, harsh, problem, id=f"{name}-{index}-{label}")


@pytest.mark.parametrize(("name", "options", "problem"), list(cases()))
def test_a_rule_follows_its_package(name, options, problem):
    opt = rules.find(name)(engine="reference", **options)
    ours = problem.run(opt)
    weights, theirs = AUTHORS[name](name, options, problem)
    assert problem.error(ours, arrays(weights)) < 1e-10
    if opt.evaluation:
        theirs.eval()
        with opt.averaged(ours) as averaged:
            assert problem.error(averaged, arrays(weights)) < 1e-10
    if name == "Prodigy":
        assert theirs.param_groups[0]["d"] > 1.5 * opt.d0, "the run does not try the estimate"


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("ScheduleFreeSGD", {"warmup_from_zero": True}),
        ("ScheduleFreeAdamW", {"decays_z": False}),
        ("Prodigy", {"special_cases": False}),
        ("AdEMAMix", {"warmup_steps": 1000}),
    ],
)
def test_the_comparison_notices_another_formula(name, wrong):
    options, problem = OPTIONS[name][0] | {"learning_rate": rate_from_zero, "weight_decay": 0.3}, Problem(1e-2)
    ours = problem.run(rules.find(name)(engine="reference", **options | wrong))
    assert problem.error(ours, arrays(AUTHORS[name](name, options, problem)[0])) > 1e-3


def test_prodigy_shares_its_estimate_with_a_weight_that_misses_steps():
    options, problem = ADAM | {"d0": 0.01, "d_coef": 3.0, "bias_correction": True}, Problem(1e-2, gaps=True)
    weights, _ = AUTHORS["Prodigy"]("Prodigy", options, problem)
    assert problem.error(problem.run(uo.Prodigy(engine="reference", **options)), arrays(weights)) < 1e-10


CAUTIOUS = {
    "AdamW": ("adamw", "AdamWLegacy", ADAM),
    "Lion": ("lion", "Lion", {"beta_1": 0.7, "beta_2": 0.9}),
    "Momentum": ("sgdw", "SGDW", {"momentum": 0.7, "nesterov": True}),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("name", CAUTIOUS)
def test_cautious_updates_follow_timm(name, run):
    (module, kind, options), (rate, problem) = CAUTIOUS[name], RUNS[run]
    options = options | {"learning_rate": rate, "weight_decay": 0.3, "cautious": True}
    given = arguments(options, betas={name: None for name in ("beta_1", "beta_2") if name in options})
    weights, _ = train(lambda weights: getattr(timm(module), kind)(weights.values(), **given), options, problem)

    def error(**changes):
        opt = rules.find(name)(engine="reference", weight_decay_mode="decoupled", **options | changes)
        return problem.error(problem.run(opt), arrays(weights))

    assert error() < 1e-10 < 1e-3 < error(cautious=False)


def test_a_cautious_step_grows_a_thousandfold_at_most_as_in_timm():
    class Turning(Problem):
        def gradients(self):
            return [{"long": np.ones(4000)}, {"long": np.where(np.arange(4000) < 2, 1.0, -0.01)}]

    problem = Turning(shapes=(("long", (4000,)),))
    weights, _ = train(lambda weights: timm("adamw").AdamWLegacy(weights.values(), caution=True), {}, problem)
    assert problem.error(problem.run(uo.AdamW(cautious=True, engine="reference")), arrays(weights)) < 1e-10
