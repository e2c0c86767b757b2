"""What `diff` says, checked on the frameworks themselves."""

import importlib

import pytest

import unifiedopt as uo
from unifiedopt.diagnosis.sides import Side
from unifiedopt.diagnosis.trials import HALVING_STEPS, Bench, Trial
from unifiedopt.interop.takeover.natives import NATIVES, has_default_rate

BACKENDS = {"torch": "torch", "keras": "tensorflow", "paddle": "paddle", "optax": "jax", "mlx": "mlx"}
ROUNDED = 2e-5


def falling(step):
    return 0.5 ** (5 + step // 7)


def needing(*likes):
    return pytest.mark.backend(*(BACKENDS[like] for like in likes))


def build(like, call, arrays):
    """The optimizer that the source `call` makes, and its weights."""
    module = importlib.import_module(like)
    if like == "mlx":
        importlib.import_module("mlx.optimizers")
    with uo.use_backend(BACKENDS[like]):
        params = uo.variables(list(arrays))
    return eval(call, {like: module, "params": params, "schedule": falling}), params


def run_natively(like, call, bench, trial, before_each_step=None, window=1):
    """The weights' changes that the framework itself gives in one of the trials."""
    opt, params = build(like, call, bench.weights)
    state = opt.init(params) if like == "optax" else None
    with uo.use_backend(BACKENDS[like]):
        for step, arrays in enumerate(bench.gradients):
            gradients = [uo.tensor(trial.gradient_size * array) for array in arrays]
            factor = 0.5 if trial.halving and step and step % (window * HALVING_STEPS) == 0 else 1.0
            if before_each_step:
                exec(before_each_step, {"opt": opt, "t": step + 1})
            if like == "optax":
                assert not trial.halving
                updates, state = opt.update(gradients, state, params)
                params = [weight + update for weight, update in zip(params, updates)]
            elif like == "mlx":
                if factor != 1:
                    opt.learning_rate = opt.learning_rate * factor
                params = opt.apply_gradients({"w": gradients}, {"w": params})["w"]
            elif like == "keras":
                opt.learning_rate.assign(opt.learning_rate * factor)
                opt.apply(gradients, params)
            elif like == "paddle":
                opt.set_lr(opt.get_lr() * factor)
                opt.clear_grad()
                sum((weight * gradient).sum() for weight, gradient in zip(params, gradients)).backward()
                opt.step()
            else:
                opt.param_groups[0]["lr"] *= factor
                for weight, gradient in zip(params, gradients):
                    weight.grad = gradient
                opt.step()
        return [end - start for end, start in zip(uo.to_numpy(params), bench.weights)]


def distance(bench, first, second):
    return max(map(bench.distance, first, second))


SMALL = Trial(1e-3, halving=False)
LARGE_EPSILON = {"epsilon": 1e-4}
MATCHES = [
    ("keras", "torch", "adagrad", LARGE_EPSILON | {"initial_accumulator_value": 1e-4}),
    ("keras", "torch", "nadam", {"weight_decay": 0.1}),
    ("optax", "torch", "nadam", LARGE_EPSILON),
    ("optax", "torch", "adamw", {"beta_1": 0.8}),
    ("keras", "torch", "adadelta", {}),
    ("torch", "keras", "adadelta", {"clip_value": 1e-3, "gradient_scale": 2.0}),
    ("paddle", "keras", "rmsprop", {"momentum": 0.9, "centered": True, "accumulate_steps": 2}),
    ("optax", "keras", "lion", {}),
    ("torch", "keras", "momentum", {"nesterov": True}),
    ("keras", "paddle", "lamb", {}),
    ("keras", "paddle", "rmsprop", {"global_clip_norm": 2e-3}),
    ("optax", "paddle", "lars", {"learning_rate": 1.0}),
    ("keras", "paddle", "sgd", {"weight_decay": 0.1}),
    ("optax", "paddle", "adagrad", LARGE_EPSILON | {"initial_accumulator_value": 1e-4}),
    ("torch", "optax", "rmsprop", LARGE_EPSILON | {"weight_decay": 1e-3, "clip_value": 1e-3}),
    ("keras", "optax", "momentum", {"weight_decay": 0.1}),
    ("keras", "optax", "momentum", {"learning_rate": falling, "nesterov": True}),
    ("torch", "optax", "rmsprop", {"learning_rate": falling, "momentum": 0.9}),
    ("paddle", "optax", "lamb", {}),
    ("torch", "optax", "adamw", {}),
    ("keras", "optax", "adagrad", {"weight_decay": 0.1}),
    ("torch", "mlx", "adamw", {"beta_2": 0.9}),
    ("optax", "mlx", "adadelta", {"learning_rate": 0.5, "rho": 0.8, "a.epsilon": 1e-4}),
    ("paddle", "mlx", "adagrad", {}),
    ("optax", "mlx", "lion", {}),
]


@pytest.mark.parametrize(("a", "b", "rule", "settings"), [pytest.param(*c, marks=needing(c[1])) for c in MATCHES])
def test_the_native_call_does_match(a, b, rule, settings):
    result = uo.diff(rule, a, b, **settings)
    bench, trial = Bench(result.a), Trial(1e-3, halving=result.match.exact and b != "optax")
    assert not result.agree and result.match.drift.steady == 0
    native = run_natively(b, result.match.call, bench, trial, window=settings.get("accumulate_steps", 1))
    assert distance(bench, bench.weight_changes(result.a)[trial], native) < ROUNDED


@needing("torch")
@pytest.mark.parametrize(("a", "rule"), [("keras", "adam"), ("optax", "radam")])
def test_the_statement_before_each_step_closes_the_gap(a, rule):
    result = uo.diff(rule, a, "torch", epsilon=1e-4)
    bench, match = Bench(result.a), result.match
    target = bench.weight_changes(result.a)[SMALL]
    left = distance(bench, target, run_natively("torch", match.call, bench, SMALL))
    assert left == pytest.approx(match.drift.by_trial[SMALL]) and left > 0.1
    assert distance(bench, target, run_natively("torch", match.call, bench, SMALL, match.before_each_step)) == 0


@needing("mlx")
def test_no_rate_is_offered_to_an_optimizer_that_would_not_read_it():
    result = uo.diff("adafactor", "keras", "mlx", **{"keras.learning_rate": 0.05})
    bench = Bench(result.a)
    native = run_natively("mlx", result.match.call, bench, SMALL)
    left = distance(bench, bench.weight_changes(result.a)[SMALL], native)
    assert not result.match.exact and left == pytest.approx(result.match.drift.by_trial[SMALL], rel=1e-4)


def plain_call(native):
    weights = {"torch": ["params"], "paddle": ["parameters=params"]}.get(native.like, [])
    weights = ["parameter_list=params"] if native.rule is uo.LARS and weights else weights
    return f"{native.path}({', '.join([*weights, *(f'{name}={native.defaults()[name]}' for name in native.required)])})"


@pytest.mark.parametrize("like", [pytest.param(like, marks=needing(like)) for like in NATIVES])
def test_the_defaults_are_those_of_the_live_classes(like):
    """This is what lets `diff` by name stand for the framework."""
    for native in NATIVES[like].values():
        live, _ = build(like, plain_call(native), Bench(Side(uo.SGD, uo.SGD().settings())).weights)
        result = uo.diff(live, native.rule(like=like, **native.fixed))
        assert result.agree, result
        if like == "paddle" and not has_default_rate(like, native.rule):
            with pytest.raises(TypeError, match="learning_rate"):
                eval(native.path + "()", {like: importlib.import_module(like)})


LIVE = [
    (
        "torch",
        "torch.optim.RMSprop(params)",
        "keras",
        "keras.optimizers.RMSprop(0.01, 0.99, epsilon=1e-8)",
        "epsilon_mode",
    ),
    ("torch", "torch.optim.Adam(params, amsgrad=True)", "optax", "optax.amsgrad(0.001)", "amsgrad_mode"),
    (
        "keras",
        "keras.optimizers.Lamb(epsilon=1e-6)",
        "paddle",
        "paddle.optimizer.Lamb(1e-3, 0.0, parameters=params)",
        "always_adapt",
    ),
    ("torch", "torch.optim.Adam(params, weight_decay=0.01)", "torch", "torch.optim.AdamW(params)", "weight_decay_mode"),
]


@pytest.mark.parametrize(
    ("a", "call_a", "b", "call_b", "cause"), [pytest.param(*c, marks=needing(c[0], c[2])) for c in LIVE]
)
def test_two_live_optimizers_drift_as_reported(a, call_a, b, call_b, cause):
    bench = Bench(Side(uo.SGD, uo.SGD().settings()))
    result = uo.diff(build(a, call_a, bench.weights)[0], build(b, call_b, bench.weights)[0])
    measured = distance(bench, run_natively(a, call_a, bench, SMALL), run_natively(b, call_b, bench, SMALL))
    assert [found.option for found in result.causes] == [cause]
    assert result.drift.by_trial[SMALL] == pytest.approx(measured, abs=ROUNDED) and measured > 0.01


@needing("torch", "keras")
def test_a_forgotten_decay_exclusion_is_found():
    import keras
    import torch

    linear = torch.nn.Linear(3, 2)
    groups = [{"params": [("weight", linear.weight)]}, {"params": [("bias", linear.bias)], "weight_decay": 0.0}]
    result = uo.diff(torch.optim.AdamW(groups, eps=0.0), keras.optimizers.AdamW(weight_decay=0.01, epsilon=0.0))
    assert (result.weights, [cause.option for cause in result.causes]) == (("bias",), ["weight_decay"])
    assert result.others[0].agree


@needing("torch")
def test_live_optimizers_need_not_be_of_the_selected_backend():
    import torch

    uo.set_backend("numpy")
    assert uo.diff(torch.optim.Adam([torch.ones(2)]), uo.Adam()).agree
    uo.set_backend("torch")
    assert uo.diff("adam", "torch", "paddle").agree and uo.backend() == "torch"


@needing("optax")
def test_a_mask_is_not_judged_without_its_weights():
    import jax.numpy as jnp
    import optax

    weights = {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}
    for mask in ({"kernel": True, "bias": False}, lambda tree: {name: name != "bias" for name in tree}):
        masked = optax.adamw(0.1, mask=mask)
        with pytest.raises(uo.InvalidValueError, match="tied to its weights"):
            uo.diff(masked, optax.adamw(0.1))
        assert uo.diff(uo.from_native(masked, weights, state=masked.init(weights)), optax.adamw(0.1)).weights == (
            "bias",
        )
