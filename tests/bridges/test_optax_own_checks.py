"""`as_optax` put through the tests that optax installs for its own optimizers."""

import functools
import os
import subprocess
import sys
import unittest

import pytest

from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("jax")

RATES = {"sgd": 0.01, "momentum": 0.001, "adagrad": 1.0, "adadelta": 1.0, "ftrl": 1.0, "lars": 1.0, "adam": 0.1}
RATES["prodigy"] = 1.0  # a factor on the step size that it finds


def unparameterized(case, name):
    return next(test for key, test in vars(case).items() if key.startswith(name)).__wrapped__


@pytest.mark.parametrize("name", RULES)
def test_optaxs_checks_of_every_optimizer(name, monkeypatch, request):
    import jax
    import jax.numpy as jnp
    from optax._src import alias_test

    # One check writes back the mode that it finds, which would leave the whole process in 32 bits.
    request.addfinalizer(functools.partial(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64))
    optimizer = RULES[name]()
    monkeypatch.setattr(alias_test, "_get_opt", lambda *_: optimizer.as_optax)
    case = alias_test.AliasTest()
    checks = {"test_optimization": {"target": alias_test._setup_parabola, "dtype": jnp.float32}}
    if name in ("adamw", "ftrl"):  # these concern the bridge more than the rule; only Ftrl is no `w - step`
        checks |= {
            "test_optimizers_accept_extra_args": {},
            "test_optimizers_can_be_wrapped_in_inject_hyperparams": {},
            "test_preserve_dtype": {"dtype": "bfloat16"},
            "test_state_shape_dtype_shard_stability": {"dtype": jnp.bfloat16},
            "test_gradient_accumulation": {"dtype": "bfloat16"},
        }
    with jax.enable_x64(False):
        for check, arguments in checks.items():
            try:
                unparameterized(type(case), check)(case, "ours", {"learning_rate": RATES.get(name, 0.01)}, **arguments)
            except unittest.SkipTest as skipped:
                pytest.fail(f"{check} did not run: {skipped}")


def check_sharding_and_mixed_dtypes():
    import jax
    import optax
    from optax._src import float64_test, sharding_test  # the second asks for 8 devices

    import unifiedopt as uo

    elaborate = uo.AdamW(ema_decay=0.9, accumulate_steps=2, skip_nonfinite=True, global_clip_norm=1.0)
    for optimizer in elaborate, uo.Adafactor():
        for check in "init_with_abstract_input", "state_sharding_type_init_match", "state_sharding_type_preserved":
            case = sharding_test.ShardingTest()
            case.skipTest = lambda reason: None  # optax 0.2.8 compares versions as text, so JAX 0.10 seems too old
            unparameterized(type(case), f"test_{check}")(case, optimizer.as_optax())

    params = {"kernel": jax.numpy.ones((2, 2)), "bias": jax.numpy.ones(2)}
    state = elaborate.as_optax().init(params)
    specs = optax.tree.map_params(elaborate.as_optax(), lambda _, spec: spec, state, {"kernel": "x", "bias": "y"})
    assert specs.slots == {slot: {"kernel": "x", "bias": "y"} for slot in ("accumulated", "average", "m", "v")}

    case = float64_test.Float64Test()
    unparameterized(type(case), "test_mixed_dtype")(case, elaborate.as_optax, {})


def test_optaxs_checks_of_sharding_and_mixed_dtypes():
    """In a process of their own, since they change JAX's devices and flags."""
    environment = os.environ | {"JAX_ENABLE_X64": "0", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    check_sharding_and_mixed_dtypes()
