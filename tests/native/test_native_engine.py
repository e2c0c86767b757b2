"""The native engine calls the framework, shares its state with the other engines, and gives way where it must."""

import numpy as np
import pytest
from native_problem import Problem, falling_rate

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.engines.native import Native

TWO = (("tall", (6, 4)), ("zeros", (4,)))


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.backend(name)) for name in registry.BUILT_IN[1:]])
def framework(request):
    return request.param


def native_error(framework, problem, rule, *args, **options):
    expected = problem.run(rule(*args, engine="reference", **options))
    uo.set_backend(framework)
    opt = rule(*args, engine="native", **options)
    return problem.error(problem.run(opt), expected), opt


def test_the_frameworks_kernel_is_what_moves_the_weights(framework, monkeypatch):
    if framework == "jax":
        import optax

        monkeypatch.setattr(
            optax, "scale_by_adam", lambda *a, real=optax.scale_by_adam: optax.chain(real(*a), optax.scale(0))
        )
    elif framework == "mlx":
        monkeypatch.setattr("mlx.optimizers.Adam.apply_single", lambda self, gradient, weight, state: weight)
    else:
        kernel = {
            "torch": "torch._fused_adam_",
            "tensorflow": "tensorflow.raw_ops.ResourceApplyAdam",
            "paddle": "paddle._C_ops.adam_",
        }[framework]
        monkeypatch.setattr(kernel, lambda *args, **kwargs: None)
    uo.set_backend(framework)
    problem = Problem(steps=2, shapes=(("w", (7, 13)),))  # JAX keeps the disabled function for this shape
    assert np.array_equal(problem.run(uo.Adam(engine="native"))["w"], problem.weights()["w"])


@pytest.mark.parametrize("other", ["fused", "ops", "reference"])
def test_engines_hand_over_in_mid_run(framework, other):
    problem, options = Problem(1e-2, steps=12, shapes=TWO), {"epsilon": 3e-3, "like": "keras"}
    expected = problem.run(uo.AdamW(falling_rate, engine="reference", **options))
    uo.set_backend(framework)
    opt, used = uo.AdamW(falling_rate, **options), []

    def switch(step):
        used.append(opt.engine_in_use)
        opt.engine = other if 4 <= step < 8 else "native"

    assert problem.error(problem.run(opt, switch), expected) < 1e-10
    assert used[1:] == ["native"] * 4 + [other] * 4 + ["native"] * 3


def test_numbers_that_change_in_mid_run_reach_the_kernel(framework):
    def run(engine):
        def change(step):
            opt.beta_1, opt.epsilon, opt.weight_decay = 0.9 - 0.05 * step, 1e-3 * (1 + step), 0.1 * (1 + step)

        opt = uo.AdamW(0.05, engine=engine)
        return problem.run(opt, change)

    problem = Problem(1e-2, steps=5, shapes=TWO)
    expected = run("reference")
    uo.set_backend(framework)
    assert problem.error(run("native"), expected) < 1e-10


def test_a_weight_that_misses_steps_keeps_its_own_count(framework):
    error, opt = native_error(framework, Problem(steps=5, gaps=True, shapes=Problem.shapes[:2]), uo.Adam, 0.05)
    assert error < 1e-10
    assert opt.engine_in_use == "native"


def test_a_gap_is_filled_beside_a_kernel(framework):
    groups = [uo.Group("zeros", optimizer=uo.Ftrl(0.05, l1=0.01))]
    error, opt = native_error(framework, Problem(steps=4, shapes=TWO), uo.Adam, 0.05, groups=groups)
    assert error < 1e-10
    assert opt.engine_in_use == "fused+native"


@pytest.mark.parametrize("rule", [uo.Adam, uo.Momentum, uo.Adagrad])
def test_scalar_and_empty_weights(framework, rule):
    uo.set_backend(framework)
    weights = uo.variables({"scalar": np.array(1.0), "empty": np.ones((0, 3))})
    gradients = {"scalar": uo.tensor(np.array(1.0)), "empty": uo.tensor(np.ones((0, 3)))}
    got = uo.to_numpy(rule(0.25, engine="native").apply_gradients(gradients, weights))
    assert (got["scalar"].shape, got["empty"].shape) == ((), (0, 3))
    assert got["scalar"] == pytest.approx(0.75, abs=1e-6)


def test_a_decay_too_near_one_for_float32_does_not_reach_a_kernel_that_rounds(framework):
    problem = Problem(steps=4, dtype="float32", shapes=TWO)
    assert native_error(framework, problem, uo.Adam, 0.05, beta_2=0.99999)[0] < 1e-4


def test_a_weak_decay_is_not_lost_in_float32(framework):
    """1 − ηλ rounds to 1 − 6e-8 here, which is a third too much."""
    uo.set_backend(framework)
    start = np.random.default_rng(0).uniform(1, 2, 4096).astype("float32")
    weight, zero = uo.variables(start), uo.tensor(np.zeros_like(start))
    got = uo.to_numpy(uo.AdamW(1e-3, weight_decay=4e-5, engine="native").apply_gradients(zero, weight))
    assert np.array_equal(got, start - np.float32(4e-8) * start)


@pytest.mark.backend("jax")
@pytest.mark.parametrize("rule", [uo.AdamW, uo.RAdam, uo.Lamb])
def test_jax_without_64_bits(rule):
    import jax

    with jax.enable_x64(False):
        error, opt = native_error("jax", Problem(dtype="float32", shapes=TWO), rule, 0.05)
    assert error < 1e-4
    assert opt.engine_in_use == "native"


@pytest.mark.backend("jax")
def test_optax_reuses_the_states_memory_and_not_the_callers():
    uo.set_backend("jax")
    opt, first = uo.Adam(engine="native"), uo.variables(np.ones(3))
    second = opt.apply_gradients(first, first)
    (entry,) = opt._stepper.state.entries.values()
    moment = entry.slots["m"]
    opt.apply_gradients(second, second)
    assert moment.is_deleted()
    assert not first.is_deleted()
    assert not second.is_deleted()


@pytest.mark.backend("paddle")
def test_paddles_nadam_goes_on_warming_up_after_its_power_underflows():
    problem = Problem(steps=3, dtype="float32", shapes=TWO)

    def run(engine):
        def jump(step):
            if step == 1:
                for entry in opt._stepper.state.entries.values():
                    entry.count = 3000
                opt._stepper.forget_plans()

        opt = uo.Nadam(0.05, engine=engine)
        return problem.run(opt, jump)

    expected = run("reference")
    uo.set_backend("paddle")
    assert problem.error(run("native"), expected) < 1e-4


@pytest.mark.backend("paddle")
@pytest.mark.parametrize(("dtype", "engine"), [("float32", "native"), ("float64", "fused")])
def test_auto_takes_a_kernel_that_rounds_for_float32_alone(dtype, engine, monkeypatch):
    monkeypatch.setattr(type(registry.load("paddle")), "engines", lambda self, device: [Native()])
    monkeypatch.setattr(NUMBA, "takes", lambda *_: False)  # as on a GPU, which Numba does not reach
    uo.set_backend("paddle")
    opt = uo.Momentum()
    Problem(steps=1, dtype=dtype, shapes=TWO).run(opt)
    assert opt.engine_in_use == engine


LAYOUTS = {
    "plain": lambda tensor: tensor(np.arange(1.0, 13).reshape(3, 4)),
    "transposed": lambda tensor: tensor(np.arange(1.0, 13).reshape(4, 3)).T,
    "gapped": lambda tensor: tensor(np.arange(1.0, 25).reshape(3, 8))[:, ::2],
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.backend(n)) for n in ("torch", "paddle")])
@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("gradient_layout", LAYOUTS)
@pytest.mark.parametrize(
    ("rule", "options"),
    [(uo.Momentum, {"nesterov": True}), (uo.Momentum, {}), (uo.Adagrad, {"weight_decay": 0.1}), (uo.AdamW, {})],
)
def test_any_strides_and_the_gradients_stay(name, weight_layout, gradient_layout, rule, options):
    def run(engine):
        weight, gradient = LAYOUTS[weight_layout](uo.tensor), LAYOUTS[gradient_layout](uo.tensor)
        before, opt = uo.to_numpy(LAYOUTS[gradient_layout](uo.tensor)), rule(0.05, engine=engine, **options)
        for _ in range(2):
            opt.apply_gradients(gradient, weight)
        assert gradient.is_contiguous() == (gradient_layout == "plain")
        assert np.array_equal(uo.to_numpy(gradient), before)
        assert weight.grad is None
        return uo.to_numpy(weight)

    uo.set_backend(name)
    np.testing.assert_allclose(run("native"), run("reference"), atol=2e-6 if name == "paddle" else 1e-12)


@pytest.mark.backend("torch")
def test_torch_gradients_that_are_not_what_their_memory_holds():
    import torch

    ones = torch.ones(4, dtype=torch.float64)
    for gradient in torch.ones((), dtype=torch.float64).expand(4), torch._neg_view(-ones):
        weight = torch.nn.Parameter(ones.clone())
        uo.SGD(0.25, engine="native").apply_gradients(gradient, weight)
        assert weight.tolist() == [0.75] * 4


@pytest.mark.backend("torch")
@pytest.mark.parametrize("rule", [uo.Momentum, uo.RMSprop, uo.AdamW, uo.Nadam, uo.RAdam, uo.Adamax])
def test_torch_reads_no_value_of_a_weight_on_the_host(rule):
    """On an accelerator that would wait for it. Step counters are float64 here, and the weights are not."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            assert "_local_scalar_dense" not in function.__name__ or args[0].dtype is torch.float64
            return function(*args, **kwargs or {})

    called, weights = [], [torch.ones(3), torch.ones(2, 2)]
    opt = rule(like="torch", engine="native", clip_norm=1.0, weight_decay=0.1)
    opt.apply_gradients([w.clone() for w in weights], weights)
    with Watch():
        opt.apply_gradients([w.clone() for w in weights], weights)
    assert any(name.startswith("_foreach_norm") for name in called)
    assert any(name.startswith("_fused") for name in called) == (rule in (uo.Momentum, uo.AdamW))


@pytest.mark.backend("torch")
def test_torch_subclasses_get_no_kernel():
    import torch

    class Tagged(torch.Tensor):
        pass

    weight, opt = torch.ones(4).as_subclass(Tagged).detach(), uo.SGD(0.25, engine="native")
    opt.apply_gradients(torch.ones(4), weight)
    assert (opt.engine_in_use, weight.tolist()) == ("fused", [0.75] * 4)


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.backend(n)) for n in ("torch", "paddle")])
def test_a_graph_from_before_the_step_is_refused(name):
    uo.set_backend(name)
    weight = uo.variables(np.ones(3))
    loss = (weight * weight).sum()
    uo.Adam(engine="native").apply_gradients(uo.tensor(np.ones(3)), weight)
    with pytest.raises(Exception, match=r"(?i)inplace"):
        loss.backward()
