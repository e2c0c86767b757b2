"""What `apply_gradients` asks of JAX on an accelerator, where the runner keeps the slots between steps."""

import copy

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.engines.cpu.engine import NUMBA

pytestmark = pytest.mark.backend("jax")

SHAPES = {"kernel": (65, 64), "bias": (64,), "scale": (3,), "shift": (3,)}
OPTIONS = {"global_clip_norm": 1.0, "exclude_from_weight_decay": "bias"}


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    uo.set_backend("jax")
    monkeypatch.setattr(NUMBA, "takes", lambda *_: False)


def arrays(seed):
    random = np.random.default_rng(seed)
    return {name: uo.tensor(random.standard_normal(shape)) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("as_pairs", [False, True])
def test_a_step_is_one_call_with_one_transfer_and_no_wait(monkeypatch, as_pairs):
    import jax

    from unifiedopt_backends.jax import compiler

    optimizer, gradients, calls = uo.AdamW(0.1, **OPTIONS), arrays(1), []

    def step(weights):
        if as_pairs:
            return dict(zip(weights, optimizer.apply_gradients(zip(gradients.values(), weights.values()))))
        return optimizer.apply_gradients(gradients, weights)

    weights = step(optimizer.apply_gradients(gradients, arrays(0)))
    [runner] = optimizer._stepper.plan.runners
    update = runner._borrowing_update
    monkeypatch.setattr(runner, "_borrowing_update", lambda *call: calls.append(call) or update(*call))
    for owner, name in (runner, "norm_of"), (compiler, "_joined"), (compiler, "_split"):
        monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(type(weights["bias"]), "_value", property(lambda _: pytest.fail("the step waited")))
    step(weights)
    [passed] = map(jax.tree.leaves, calls)
    assert sum(not isinstance(x, jax.Array) for x in passed) == 1
    # Weights and gradients, the kernel's two slots, all other slots together, and the numbers.
    assert len(passed) == 2 * len(SHAPES) + 2 + 1 + 1


def test_whatever_comes_between_steps_finds_the_state():
    import jax

    def run(engine):
        optimizer, weights, seen = uo.AdamW(0.1, engine=engine, **OPTIONS), arrays(0), []

        def steps(**gradients):
            nonlocal weights
            for seed in 1, 2:
                weights = optimizer.apply_gradients(arrays(seed) | gradients, weights)

        steps()
        seen += [optimizer.global_norm, optimizer.state()]
        steps()
        seen.append(copy.deepcopy(optimizer).state())
        steps()
        seen.append(jax.jit(lambda: optimizer.state()["bias"]["m"])())
        steps()
        optimizer.load_state_dict(optimizer.state_dict())
        steps()
        optimizer.beta_1 = 0.5
        steps()
        steps(scale=None)
        steps()
        return jax.tree.leaves([seen, weights, optimizer.state()])

    for got, wanted in zip(run("auto"), run("reference"), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-12)


def test_direct_and_compiled_steps_take_turns():
    def loss(weights):
        return (weights**2).sum()

    results = []
    for compiles in True, False:
        optimizer, weights = uo.Adam(0.1), arrays(0)["scale"]
        step = optimizer.compile(loss)
        for turn in range(5):
            weights = (
                step(weights)[0] if compiles and turn % 3 == 1 else optimizer.apply_gradients(2 * weights, weights)
            )
        results.append(weights)
    np.testing.assert_allclose(*results, rtol=0, atol=1e-12)


def test_a_call_that_only_accumulates_copies_no_weight():
    weights = arrays(0)
    assert uo.SGD(accumulate_steps=2).apply_gradients(arrays(1), weights)["kernel"] is weights["kernel"]
