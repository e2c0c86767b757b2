"""Each rule without `like=`, and each mode of weight decay, against an implementation that is not ours."""

from dataclasses import replace

import numpy as np
import pytest
from authors_optimizers import AUTHORS
from live_optimizers import LIVE, make_optax, run_tf1, run_torch, run_transformation
from native_problem import Problem, falling_rate

import unifiedopt as uo
from unifiedopt import rules

ADAM = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-8}
SAME_FORMULA = {
    "SGD": ("torch", 1e-10, {}),
    "Momentum": ("torch", 1e-10, {"momentum": 0.9}),
    "ASGD": ("torch", 1e-10, {}),
    "Rprop": ("torch", 1e-10, {}),
    "Adagrad": ("torch", 1e-10, {"initial_accumulator_value": 0.0, "epsilon": 1e-6}),
    "Adadelta": ("torch", 1e-10, {"rho": 0.95, "epsilon": 1e-6}),
    "RMSprop": ("optax", 1e-10, {"rho": 0.95, "epsilon": 1e-6}),
    "Adam": ("torch", 1e-10, ADAM),
    "AdamW": ("torch", 1e-10, ADAM | {"weight_decay": 0.01}),
    "Adamax": ("torch", 1e-10, ADAM),
    "Nadam": ("torch", 1e-10, ADAM | {"momentum_decay": 0.004}),
    "RAdam": ("torch", 1e-10, ADAM),
    "Ftrl": ("tf1", 2e-5, {"learning_rate_power": -0.5, "initial_accumulator_value": 0.1}),
    "Lamb": ("optax", 1e-10, ADAM | {"epsilon": 1e-6, "weight_decay": 0.01}),
    "LARS": ("paddle", 2e-5, {"momentum": 0.9, "trust_coefficient": 0.001, "weight_decay": 1e-30}),
    "Lion": ("optax", 1e-10, {"beta_1": 0.9, "beta_2": 0.99, "weight_decay": 0.0}),
    "Adafactor": ("torch", 1e-10, {}),
    "Muon": ("torch", 2e-2, {"weight_decay": 0.1, "momentum": 0.95}),
}
"""Whose optimizer has the rule's own formula, the bound, and the documented defaults that it must be given."""

BRINGS_OUT = {
    "SGD": {"momentum": 0.7, "nesterov": True},
    "ASGD": {"learning_rate": 0.05, "lambd": 0.3},  # torch follows a change of the rate one step late
    "RMSprop": {"momentum": 0.7, "centered": True},
    "Adam": {"amsgrad": True},
    "AdamW": {"amsgrad": True},
    "Ftrl": {"l1": 1e-6, "l2": 0.3, "l2_shrinkage": 1e-4, "beta": 0.02},
}


def rule_cases():
    for rule in rules.RULES.values():
        name = rule.__name__
        if name in (*AUTHORS, "SOAP"):  # no framework has their own formula, so they have files of their own
            continue
        if rule.__module__.startswith(rules.__name__):  # not one that another test has defined
            yield pytest.param(name, marks=pytest.mark.backend(LIVE[SAME_FORMULA[name][0]][0]))


@pytest.mark.parametrize("harsh", [False, True], ids=["defaults", "harsh"])
@pytest.mark.parametrize("name", list(rule_cases()))
def test_a_rules_own_formula(name, harsh):
    like, bound, defaults = SAME_FORMULA[name]
    problem, options = Problem(), {}
    if harsh:
        problem = Problem(1e-6, weight_scale=1e-3)
        options = {"learning_rate": falling_rate} | ({} if name in ("Ftrl", "Rprop") else {"weight_decay": 0.003})
        options |= BRINGS_OUT.get(name, {})
    if name == "Muon":
        problem = replace(problem, shapes=problem.shapes[:2], steps=10)
    expected = LIVE[like][1](name, {"learning_rate": 0.001} | defaults | options, problem)
    assert problem.error(problem.run(rules.find(name)(engine="reference", **options)), expected) < bound


@pytest.mark.backend("torch")
def test_muon_gives_other_ranks_adamw():
    problem = Problem(1e-6, shapes=Problem.shapes[2:])
    expected = run_torch("AdamW", {"learning_rate": falling_rate, "weight_decay": 0.1}, problem)
    assert problem.error(problem.run(uo.Muon(falling_rate, engine="reference")), expected) < 1e-10


class Scattered(Problem):
    """A vector whose gradient is 0 outside two coordinates."""

    def gradients(self):
        steps = [step["vector"] for step in Problem(shapes=self.shapes, sparse=True).gradients()]
        return [{"vector": np.bincount(rows.indices, rows.values, 8)} for rows in steps]


@pytest.mark.backend("tensorflow")
def test_ftrl_leaves_a_zero_gradient_alone_as_the_sparse_kernel_does():
    shapes, options = (("vector", (8,)),), {"learning_rate": falling_rate, "l1": 0.1, "l2": 0.3}
    problem = Scattered(shapes=shapes)
    expected = run_tf1("Ftrl", options, Problem(shapes=shapes, sparse=True))
    assert problem.error(problem.run(uo.Ftrl(engine="reference", **options)), expected) < 2e-5
    moving = uo.Ftrl(engine="reference", skip_zero_gradients=False, **options)
    assert problem.error(problem.run(moving), expected) > 1e-3


@pytest.mark.backend("jax")
@pytest.mark.parametrize("mode", ["l2", "decoupled", "unscaled"])
@pytest.mark.parametrize("name", ["Momentum", "Adam"])
def test_weight_decay_modes(name, mode):
    import optax

    problem, strength = Problem(1e-2), 0.05
    rule = make_optax(name, {"learning_rate": falling_rate})
    decay = optax.add_decayed_weights(strength)
    unit_rate = make_optax(name, {"learning_rate": 1.0})
    chain = {
        "l2": [decay, rule],
        "decoupled": [unit_rate, optax.scale(-1), decay, optax.scale_by_learning_rate(lambda t: falling_rate(int(t)))],
        "unscaled": [rule, optax.scale(-1), decay, optax.scale(-1)],
    }[mode]
    opt = rules.find(name)(falling_rate, weight_decay=strength, weight_decay_mode=mode, engine="reference")
    assert problem.error(problem.run(opt), run_transformation(optax.chain(*chain), problem)) < 1e-10
