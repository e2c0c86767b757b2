"""Every `like=` of every rule against the optimizer that it names."""

from dataclasses import replace

import numpy as np
import pytest
from live_optimizers import LIVE
from native_problem import Problem, falling_rate, rate_from_zero

from unifiedopt import rules

BETAS = {"beta_1": 0.8, "beta_2": 0.95, "epsilon": 3e-3}
HARSH = {
    "SGD": [{}, {"momentum": 0.7}, {"momentum": 0.7, "dampening": 0.4}],
    "ASGD": [{"lambd": 0.3, "alpha": 0.6, "t0": 3.0}],
    "Rprop": [{"eta_minus": 0.3, "eta_plus": 1.5, "min_step_size": 0.004, "max_step_size": 0.1}],
    "Momentum": [{"nesterov": True}],
    "Adagrad": [{"epsilon": 3e-3, "initial_accumulator_value": 1e-4}, {"lr_decay": 0.2}],
    "Adadelta": [{"epsilon": 1e-4, "rho": 0.8}],
    "RMSprop": [
        {"epsilon": 3e-3, "rho": 0.8} | flags
        for flags in ({}, {"momentum": 0.7}, {"centered": True}, {"momentum": 0.7, "centered": True})
    ],
    "Adam": [BETAS, BETAS | {"amsgrad": True}],
    "AdamW": [BETAS, BETAS | {"amsgrad": True}],
    "Adamax": [BETAS],
    "Nadam": [BETAS, BETAS | {"momentum_decay": 0.3}],
    "RAdam": [BETAS],
    "Ftrl": [
        {"l1": 0.01, "l2": 0.3, "initial_accumulator_value": 1e-4} | flags
        for flags in ({}, {"learning_rate_power": -0.75}, {"l2_shrinkage": 0.01, "beta": 0.02})
    ],
    "Lamb": [BETAS, BETAS | {"weight_decay": 0.0}],
    "LARS": [
        {"momentum": 0.7, "trust_coefficient": 0.2, "epsilon": 0.01} | flags
        for flags in ({}, {"nesterov": True}, {"weight_decay": 0.0})
    ],
    "Lion": [{"beta_1": 0.7, "beta_2": 0.9}],
    "Adafactor": [
        {"clip_threshold": 1.1},
        {"epsilon_1": 1e-4},
        {"epsilon_1": 3e-3, "epsilon_2": 0.5, "beta_2_decay": -0.6, "learning_rate": 0.5},
    ],
    "Muon": [
        {"momentum": 0.8, "ns_steps": 3, "nesterov": False},
        {"epsilon": 0.1},
        {"adam_beta_1": 0.8, "adam_beta_2": 0.95, "adam_weight_decay": 0.1},
        {"adam_epsilon": 3e-3},
    ],
    # With a warm-up, optax takes no schedule, and computes the rate in float32.
    "ScheduleFreeSGD": [{"momentum": 0.6}, {"learning_rate": 2**-4, "warmup_steps": 8, "weight_lr_power": 0.7}],
    "ScheduleFreeAdamW": [BETAS, BETAS | {"learning_rate": 2**-4, "warmup_steps": 8}],
    "Prodigy": [
        BETAS | {"d0": 0.01, "d_coef": 30.0, "beta_3": 0.7},
        BETAS
        | {"d0": 0.01, "d_coef": 3000.0, "beta_1": 0.0, "safeguard_warmup": True, "learning_rate": rate_from_zero},
    ],
    "AdEMAMix": [BETAS | {"beta_3": 0.99, "alpha": 3.0, "learning_rate": rate_from_zero}],
}
"""Options that bring out where ε, the decay and the rate enter. Each also gets strong decay and a falling rate."""

LACKS = {
    ("torch", "Muon"): {"adam_beta_1", "adam_epsilon"},
    ("keras", "Nadam"): {"momentum_decay"},
    ("keras", "Muon"): {"epsilon"},
    ("paddle", "Ftrl"): {"l2_shrinkage"},
    ("paddle", "LARS"): {"nesterov"},
    ("optax", "AdamW"): {"amsgrad"},
    ("optax", "Nadam"): {"momentum_decay"},
    ("optax", "Adafactor"): {"epsilon_2"},
    ("optax", "Muon"): {"adam_epsilon"},
    ("mlx", "Adagrad"): {"lr_decay"},
    ("mlx", "RMSprop"): {"momentum", "centered"},
    ("mlx", "Adam"): {"amsgrad"},
    ("mlx", "AdamW"): {"amsgrad"},
    ("mlx", "Muon"): {"epsilon", "adam_beta_1", "adam_epsilon"},
    ("tf1", "Adam"): {"amsgrad"},
    ("djl", "AdamW"): {"amsgrad"},
}
"""Options that a framework's optimizer does not have."""

MLX_ALONE = {"Adam": [BETAS | {"bias_correction": True}], "Muon": [{"momentum": 0.8}]}
MLX_DECAYS = ("SGD", "Momentum", "AdamW", "Lion", "Adafactor", "Muon")

CONVENTIONS = [(like, rule.__name__) for rule in rules.RULES.values() for like in rule.conventions]


def harsh_options(like, name):
    has_decay = like not in ("tf1", "tf2") and (like, name) not in (("paddle", "Ftrl"), ("torch", "Rprop"))
    has_decay = has_decay and (like != "mlx" or name in MLX_DECAYS)
    for options in HARSH[name] + (MLX_ALONE.get(name, []) if like == "mlx" else []):
        if LACKS.get((like, name), set()).isdisjoint(options):
            if like not in ("torch", "mlx") and options.keys() & {"dampening", "lr_decay"}:
                continue
            given = {"learning_rate": falling_rate} | ({"weight_decay": 0.3} if has_decay else {}) | options
            if (like, name) == ("mlx", "Adafactor"):
                given["relative_step"] = False  # otherwise it reads no rate
            lacking = ("tf1", "Adagrad", "epsilon"), ("mlx", "Adagrad", "initial_accumulator_value")
            yield {key: value for key, value in given.items() if (like, name, key) not in lacking}


def cases():
    for like, name in CONVENTIONS:
        settings = {"defaults": ({}, Problem()), "small gradients": ({}, Problem(1e-6, weight_scale=1e-3))}
        for index, options in enumerate(harsh_options(like, name)):
            settings[f"harsh {index}"] = options, Problem(1e-2, gaps=like != "optax")
        for label, (options, problem) in settings.items():
            marks = pytest.mark.backend(LIVE[like][0])
            yield pytest.param(like, name, options, problem, marks=marks, id=f"{like}-{name}-{label}")


def bound(like, name):
    if (like, name) == ("torch", "Muon"):
        return 2e-2  # bfloat16
    if (like, name) == ("paddle", "Ftrl"):
        return 1e-4  # float32
    if like == "mlx" and name not in ("Adam", "Adafactor"):  # those two compute some factors in float32
        return 1e-10
    return 1e-10 if like in ("torch", "optax") and (like, name) != ("optax", "Adafactor") else 2e-5


def error(like, name, options, problem, **ours):
    if (like, name) == ("torch", "Muon"):
        problem = replace(problem, shapes=problem.shapes[:2])
    if LIVE[like][0] == "tensorflow" or name == "Muon":
        problem = replace(problem, steps=10)  # these steps are slow
    if (like, name) == ("paddle", "Ftrl"):
        problem = replace(problem, dtype="float32")
    if (like, name) == ("mlx", "Muon"):  # mx.addmm rounds this one factor, and L2 decay magnifies that
        ours["ns_coefficients"] = 3.4445, -4.775, float(np.float32(2.0315))
    got = problem.run(rules.find(name)(like=like, engine="reference", **options | ours))
    return problem.error(got, LIVE[like][1](name, options, problem))


@pytest.mark.parametrize(("like", "name", "options", "problem"), list(cases()))
def test_like_follows_the_live_optimizer(like, name, options, problem):
    assert error(like, name, options, problem) < bound(like, name)


@pytest.mark.backend("jax")
def test_optax_factors_the_two_largest_axes_from_128():
    shapes = ("cube", (130, 2, 128)), ("narrow", (127, 130))
    assert error("optax", "Adafactor", {"learning_rate": 0.01}, Problem(shapes=shapes, steps=5)) < 2e-5


def sparse_cases():
    for like, name in CONVENTIONS:
        for options in harsh_options(like, name) if like in ("tf1", "tf2") else ():
            # Not reproduced: legacy Nadam ages every row's moments but moves only the rows that have a gradient.
            if (like, name) != ("tf2", "Nadam"):
                yield like, name, options


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize(("like", "name", "options"), list(sparse_cases()))
def test_sparse_gradients_move_the_same_rows(like, name, options):
    assert error(like, name, options, Problem(1e-2, sparse=True, shapes=(("tall", (6, 4)),))) < 2e-5


@pytest.mark.parametrize(
    ("like", "name", "wrong"),
    [
        pytest.param(like, name, wrong, marks=pytest.mark.backend(LIVE[like][0]))
        for like, name, wrong in [
            ("torch", "Adam", {"epsilon_mode": "before_correction"}),
            ("torch", "AdamW", {"weight_decay_mode": "l2"}),
            ("torch", "Adam", {"step_counting": "shared"}),
            ("torch", "Muon", {"step_scale": "columns_over_rows"}),
            ("keras", "Momentum", {"rate_in_buffer": False}),
            ("keras", "Adam", {"amsgrad": True}),
            ("keras", "Muon", {"adam_weight_decay": None}),
            ("paddle", "Adamax", {"epsilon_mode": "on_gradient"}),
            ("paddle", "SGD", {"schedule_origin": 1}),
            ("mlx", "AdamW", {"bias_correction": True}),
            ("mlx", "Adamax", {"epsilon_mode": "on_gradient"}),
            ("mlx", "Adafactor", {"relative_decay": False}),
            ("mlx", "Muon", {"weight_decay_mode": "decoupled"}),
            ("optax", "LARS", {"norm_mode": "sum_of_norms"}),
            ("optax", "Prodigy", {"bias_correction": False}),
            ("keras", "ScheduleFreeAdamW", {"decays_z": True}),
        ]
    ],
)
def test_the_comparison_notices_a_wrong_convention(like, name, wrong):
    options = next(harsh_options(like, name))
    assert error(like, name, options, Problem(1e-2, gaps=like != "optax"), **wrong) > 2 * bound(like, name)
