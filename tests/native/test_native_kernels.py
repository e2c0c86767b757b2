"""Which variants each framework has a kernel for, and that the kernel gives the reference's weights and state."""

import numpy as np
import pytest
from native_problem import Problem, falling_rate

import unifiedopt as uo
from unifiedopt import rules
from unifiedopt.adapters import registry
from unifiedopt.engines.ops import OpsRunner

FRAMEWORKS = TORCH, TF, PADDLE, JAX, MLX = "torch", "tensorflow", "paddle", "jax", "mlx"
ALL_BUT_MLX = FRAMEWORKS[:-1]
L2, DECOUPLED, UNSCALED = ({"weight_decay": 0.05, "weight_decay_mode": m} for m in ("l2", "decoupled", "unscaled"))
EPSILON = {"epsilon": 3e-3}
BETAS = EPSILON | {"beta_1": 0.8, "beta_2": 0.95}
FTRL = {"skip_zero_gradients": False, "l1": 0.01, "l2": 0.3, "beta": 0.02, "initial_accumulator_value": 1e-4}
LARS = {"trust_coefficient": 0.2, "epsilon": 0.01}
ADDED = {"epsilon_mode": "added"}

VARIANTS = [
    ("SGD", L2 | {"nesterov": True}, FRAMEWORKS),
    ("Momentum", DECOUPLED | {"nesterov": True}, FRAMEWORKS),
    ("Momentum", L2 | {"rate_in_buffer": True}, ALL_BUT_MLX),
    ("Momentum", UNSCALED | {"rate_in_buffer": True, "nesterov": True}, ALL_BUT_MLX),
    ("Adagrad", L2 | EPSILON, (TORCH, TF, PADDLE, MLX)),
    ("Adagrad", {"epsilon": 1e-4, "epsilon_mode": "inside_root", "initial_accumulator_value": 1e-4}, ALL_BUT_MLX),
    ("Adadelta", L2 | {"epsilon": 1e-4, "learning_rate": 1.0}, FRAMEWORKS),
    ("RMSprop", DECOUPLED | EPSILON, (TF, PADDLE, JAX)),
    ("RMSprop", EPSILON | {"momentum": 0.7}, (TF, PADDLE, JAX)),
    ("RMSprop", EPSILON | {"momentum": 0.7, "rate_in_buffer": False}, (TF, PADDLE, JAX)),
    ("RMSprop", EPSILON | {"momentum": 0.7, "epsilon_mode": "outside_root"}, (TORCH, JAX)),
    ("RMSprop", L2 | {"momentum": 0.7, "like": "torch"}, (TORCH, JAX)),
    ("RMSprop", EPSILON | {"epsilon_mode": "outside_root"}, (TORCH, JAX, MLX)),
    ("RMSprop", {"centered": True}, ()),
    ("RMSprop", {"centered": True, "like": "torch"}, ()),
    ("Adam", L2 | EPSILON | {"epsilon_mode": "before_correction", "clip_value": 0.01}, FRAMEWORKS),
    ("Adam", UNSCALED | BETAS | {"amsgrad": True, "clip_norm": 0.02}, ALL_BUT_MLX),
    ("AdamW", DECOUPLED | BETAS | {"amsgrad": True, "amsgrad_mode": "corrected"}, ALL_BUT_MLX),
    ("AdamW", {"global_clip_norm": 0.02, "ema_decay": 0.9}, FRAMEWORKS),
    ("Adamax", L2 | BETAS, (TORCH, JAX)),
    ("Adamax", BETAS | {"epsilon_mode": "on_divisor"}, (TF, MLX)),
    ("Adamax", BETAS | {"epsilon_mode": "on_maximum"}, (PADDLE,)),
    ("Nadam", L2 | BETAS | {"momentum_decay": 1.0}, (TORCH, PADDLE)),
    ("Nadam", DECOUPLED | BETAS | {"momentum_warmup": False}, (TORCH, PADDLE, JAX)),
    ("RAdam", DECOUPLED | BETAS, FRAMEWORKS),
    ("RAdam", L2 | BETAS | {"epsilon_mode": "after_correction"}, FRAMEWORKS),
    ("Ftrl", FTRL | {"learning_rate_power": -0.75}, (TF, "paddle float32")),
    ("Ftrl", FTRL | DECOUPLED | {"l2_shrinkage": 0.01}, (TF,)),
    ("Ftrl", {}, ()),
    ("Ftrl", {"skip_zero_gradients": False, "initial_accumulator_value": 0.0}, ()),
    ("Lamb", BETAS | {"weight_decay": 0.3}, (PADDLE, JAX)),
    ("Lamb", BETAS | DECOUPLED, (PADDLE, JAX)),
    ("Lamb", BETAS | {"weight_decay": 0.0, "always_adapt": False}, (PADDLE, JAX)),
    ("Lamb", BETAS | {"weight_decay": 0.3, "exclude_from_layer_adaptation": ["tall", "zeros"]}, (JAX,)),
    ("LARS", LARS | L2, (PADDLE,)),
    ("LARS", LARS | L2 | {"norm_mode": "norm_of_sum", "momentum": 0.0}, (PADDLE, JAX)),
    ("LARS", LARS | L2 | {"exclude_from_layer_adaptation": ["tall", "zeros"]}, (PADDLE, JAX)),
    ("LARS", LARS | DECOUPLED | {"nesterov": True}, (JAX,)),
    ("LARS", LARS | L2 | {"classic_momentum": False}, (JAX,)),
    ("Lion", DECOUPLED, (JAX, MLX)),
    ("Adafactor", L2 | {"epsilon_1": 3e-3, "epsilon_2": 0.5}, (TORCH,)),
    ("Adafactor", DECOUPLED | {"epsilon_2": 0.5}, ("torch float64",)),
    ("Adafactor", DECOUPLED | {"size_after_decay": True, "clip_threshold": 0.7}, (TORCH,)),
    ("Adafactor", DECOUPLED | {"like": "keras", "epsilon_1": 1e-4, "epsilon_2": 0.5}, (JAX, MLX)),
    ("Adafactor", UNSCALED | {"like": "optax"}, (JAX,)),
    ("Muon", {}, ()),
    ("Muon", DECOUPLED | {"like": "optax", "epsilon": 0.1}, (JAX,)),
    ("Muon", {"like": "keras", "epsilon": 0.1}, (JAX,)),
]
"""A rule, its options, and the frameworks that have a kernel for it."""

MLX_ALONE = [
    ("Momentum", L2 | {"dampening": 0.4}),
    ("Momentum", {"dampening": 0.4, "like": "mlx"}),
    ("AdamW", BETAS | {"like": "mlx"}),
    ("Adamax", BETAS | {"like": "mlx"}),
    ("Adafactor", {"like": "mlx", "weight_decay": 0.3, "epsilon_1": 1e-4, "epsilon_2": 0.5}),
    ("Muon", {"like": "mlx", "epsilon": 0.1}),
]
"""With options that the other frameworks' kernels are never asked about."""


def cases(with_kernel):
    alone = [(name, options, (MLX,)) for name, options in MLX_ALONE if with_kernel]
    for index, (name, options, frameworks) in enumerate(VARIANTS + alone):
        for framework in FRAMEWORKS:
            for dtype in ("float64", "float32"):
                if (framework in frameworks or f"{framework} {dtype}" in frameworks) == with_kernel:
                    marks, label = pytest.mark.backend(framework), f"{framework}-{name}-{index}-{dtype}"
                    yield pytest.param(framework, name, options, dtype, marks=marks, id=label)


def rate_with_a_pause(step):
    return 0.0 if step == 7 else falling_rate(step)


def small_problem(name, dtype, steps=12):
    shapes = (("tall", (6, 4)), ("wide", (3, 5))) if name == "Muon" else (("tall", (6, 4)), ("zeros", (4,)))
    return Problem(1e-2, steps=steps, dtype=dtype, shapes=shapes)


@pytest.fixture
def steps_given_away(monkeypatch):
    """The update numbers at which the framework's plain operations ran in place of a kernel."""
    seen, update = set(), OpsRunner.prepare

    def watched(self, *args):
        if self.engine == "native":
            seen.add(int(self.batches[0].hyper().t))
        return update(self, *args)

    monkeypatch.setattr(OpsRunner, "prepare", watched)
    return seen


@pytest.mark.parametrize(("framework", "name", "options", "dtype"), list(cases(with_kernel=True)))
def test_a_kernel_gives_the_references_weights_and_state(framework, name, options, dtype, steps_given_away):
    problem, options = small_problem(name, dtype), {"learning_rate": rate_with_a_pause} | options
    reference, native = (rules.find(name)(engine=engine, **options) for engine in ("reference", "native"))
    expected = problem.run(reference)
    uo.set_backend(framework)
    got = problem.run(native)

    runners = native._stepper.plan.runners
    assert {runner.engine for runner in runners} == {"native"}
    assert steps_given_away <= ({1, 2, 3, 4, 5} if name == "RAdam" else {8} if name in ("Ftrl", "RMSprop") else set())
    bound = 1e-4 if dtype == "float32" else 2e-5 if runners[0].rounds_hyperparameters else 1e-10
    assert problem.error(got, expected) < bound
    state = native.state()
    for weight, slots in reference.state().items():
        assert state[weight].keys() == slots.keys()
        for slot, value in slots.items():
            assert np.abs(state[weight][slot] - value).max() <= bound * np.abs(value).max(), (weight, slot)


@pytest.mark.parametrize(("framework", "name", "options", "dtype"), list(cases(with_kernel=False)))
def test_a_variant_that_does_not_map_gets_no_kernel(framework, name, options, dtype):
    opt, problem = rules.find(name)(engine="reference", **options), small_problem(name, dtype, steps=1)
    problem.run(opt)
    backend = registry.load(framework)
    assert backend.native(opt._stepper.plan.batches[0].hyper(), [backend.variable(problem.weights()["tall"])]) is None
