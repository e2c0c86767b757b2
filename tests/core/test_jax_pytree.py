"""An optimizer as a JAX pytree: the same two calls under jit, scan, vmap and Flax NNX."""

import copy

import numpy as np
import pytest
from core_support import arrays, assert_close, refused

import unifiedopt as uo
from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("jax")
START, DATA = arrays(kernel=(4, 3), bias=3, unused=2), arrays(1, x=(8, 5, 4))["x"]


@pytest.fixture(autouse=True)
def _import_jax():
    global jax, jnp
    import jax
    import jax.numpy as jnp


def loss(w, x):
    return uo.ops.mean(uo.ops.tanh(x @ w["kernel"] + w["bias"]) ** 2)


def step(opt, weights, x):
    return opt, opt.apply_gradients(opt.gradient(loss, weights, x))


def start(values=START):
    return jax.tree.map(jnp.asarray, values)


def run(opt, weights, data, one_step=step):
    for x in data:
        opt, weights = one_step(opt, weights, x)
    return opt, weights


def scan(opt, weights, data):
    return jax.lax.scan(lambda carry, x: (step(*carry, x), None), (opt.init(weights), weights), data)[0]


def reference(opt, data=DATA, values=START):
    return run(type(opt)(**opt.given, engine="reference"), copy.deepcopy(values), data)


def busy(**options):
    groups = [uo.Group("bias", uo.Nadam(0.05), learning_rate_multiplier=0.5)]
    rate = uo.schedules.Cosine(0.1, 10, warmup_steps=2, warmup_learning_rate=0.01)
    settings = {"global_clip_norm": 0.1, "ema_decay": 0.8, "accumulate_steps": 2, "skip_nonfinite": True}
    return uo.AdamW(rate, groups=groups, **settings | options)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_rule_under_scan(rule):
    opt = rule(0.05, weight_decay=0.1)
    assert_close(scan(opt, start(), DATA)[1], reference(opt)[1])


@pytest.mark.parametrize(("x64", "dtype", "tolerance"), [(True, "float64", 1e-11), (False, "float32", 1e-5)])
def test_jitted_and_eager_steps_saves_and_loads_in_turn(x64, dtype, tolerance, tmp_path):
    values, data = jax.tree.map(lambda a: a.astype(dtype), (START, DATA))
    data[2, 0, 0] = np.nan
    twin, expected = reference(busy(), data, values)
    with jax.enable_x64(x64):
        jitted = jax.jit(step, donate_argnums=0)
        opt, weights = run(*run(busy(), start(values), data[:1], jitted), data[1:3])
        opt, weights = run(opt, weights, data[3:5], jitted)
        uo.save(tmp_path / "run", opt, weights)
        opt, weights = run(*uo.load(tmp_path / "run", into=weights), data[5:], jitted)
        assert_close(weights, expected, tolerance)
        assert_close(opt.averages(), twin.averages(), tolerance)
        assert (opt.step_count, opt.skipped_steps) == (3, 1)
        assert opt.global_norm == pytest.approx(twin.global_norm, tolerance)
        assert opt.to_config() == busy().to_config()


def test_numbers_that_are_set_between_steps_compile_nothing():
    traces = []
    jitted = jax.jit(lambda *args: traces.append(None) or step(*args))

    def cycled(opt, weights, one_step):
        for number, x in enumerate(DATA):
            opt.learning_rate, opt.beta_1 = 0.1 * number, 0.95 - 0.05 * number
            opt, weights = one_step(opt, weights, x)
        return weights

    expected = cycled(uo.Nadam(engine="reference"), copy.deepcopy(START), step)
    assert_close(cycled(uo.Nadam().init(start()), start(), jitted), expected)
    assert len(traces) == 1


def test_an_earlier_optimizer_stays_as_it_was():
    opt, weights = run(uo.Adam(0.1), start(), DATA[:2])
    before, (later, later_weights) = opt.state(), jax.jit(step)(opt, weights, DATA[2])
    twin = jax.tree.map(lambda leaf: leaf, later)
    assert_close(opt.state(), before, 0)
    results = [run(*pair, DATA[3:])[1] for pair in ((later, later_weights), (twin, later_weights))]
    for result in *results, run(opt, weights, DATA[2:])[1]:
        assert_close(result, reference(uo.Adam(0.1))[1])


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda x: uo.Adam(x), [0.0, 0.01, 0.1]),
        (lambda x: uo.AdamW(0.1, weight_decay=x), [0.0, 0.5]),
        (lambda x: uo.Adam(0.1, beta_2=x), [0.5, 0.9]),
        (lambda x: uo.Adagrad(0.1, initial_accumulator_value=x), [0.5, 0.9]),
        (lambda x: uo.SGD(0.1, groups=[uo.Group("bias", learning_rate_multiplier=x)]), [0.5, 2.0]),
        (lambda x: uo.SGD(uo.schedules.Cosine(x, 10)), [0.1, 0.5]),
    ],
    ids=["rate", "decay", "beta", "first value", "multiplier", "schedule"],
)
def test_vmap_over_an_option(make, values, tmp_path):
    opts, weights = jax.vmap(lambda value: scan(make(value), start(), DATA[:4]))(jnp.array(values))
    with refused(ValueError, "batch of"):
        opts.state()
    opts, weights = jax.vmap(step, (0, 0, None))(opts, weights, DATA[4])
    for index, value in enumerate(values):
        uo.save(tmp_path / "run", *jax.tree.map(lambda leaf: leaf[index], (opts, weights)))  # noqa: B023
        assert_close(run(*uo.load(tmp_path / "run"), DATA[5:])[1], reference(make(value))[1])


def test_vmap_over_seeds_and_over_stacked_optimizers():
    seeds, rates = [arrays(seed, kernel=(4, 3), bias=3) for seed in range(2)], [0.1, 0.01]
    weights = jax.tree.map(lambda *leaves: jnp.stack(leaves), *seeds)
    opts = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(uo.Lamb, rates))
    for opt, axis, used in (uo.Lamb(0.1), None, [0.1, 0.1]), (opts, 0, rates):
        _, results = jax.vmap(scan, (axis, 0, None))(opt, weights, DATA)
        for index, (seed, rate) in enumerate(zip(seeds, used)):
            assert_close({name: w[index] for name, w in results.items()}, reference(uo.Lamb(rate), DATA, seed)[1])


def test_the_gradient_of_a_run_by_its_rate():
    def final(rate):
        return loss(scan(uo.Momentum(rate), start(), DATA)[1], DATA[0])

    difference = float(final(0.1 + 1e-6) - final(0.1 - 1e-6))
    assert float(jax.grad(final)(0.1)) == pytest.approx(difference / 2e-6, 1e-5)


def test_flax_nnx_jit():
    from flax import nnx

    def train(wrap):
        @wrap
        def one_step(opt, model, x):
            return opt, opt.apply_gradients(opt.gradient(lambda model: jnp.mean(model(x) ** 2), model))

        opt, model = run(uo.AdamW(0.1), nnx.Linear(4, 3, param_dtype="float64", rngs=nnx.Rngs(0)), DATA, one_step)
        assert opt.step_count == len(DATA)
        return np.asarray(model.kernel[...])

    assert_close(train(nnx.jit), train(lambda function: function))


def test_state_that_would_be_lost_is_an_error(tmp_path):
    forgets = jax.jit(lambda *args: step(*args)[1])
    for opt, weights in (uo.Adam(), start()), jax.jit(step)(uo.Adam(), start(), DATA[0]):
        weights = forgets(opt, weights, DATA[0])
        with refused(RuntimeError, "go on with the one that comes back"):
            uo.save(tmp_path / "run", opt, weights)
        with refused(RuntimeError, "not returned it"):
            forgets(opt, weights, DATA[1])

    for function in jax.jit(lambda *args: step(*args)), jax.jit(lambda opt, w, x: scan(opt, w, x[None])):
        _, weights = function(opt := uo.Adam(), start(), DATA[0])
        with refused(RuntimeError, "go on with the one that comes back"):
            uo.save(tmp_path / "run", opt, weights)


@pytest.mark.parametrize("way", ["nnx.jit", "scan in jit"])
def test_a_dropped_optimizer_is_noticed_through_flax_and_nested_wrappers(way):
    from flax import nnx

    forgets = nnx.jit(lambda *a: step(*a)[1]) if way == "nnx.jit" else jax.jit(lambda o, w, x: scan(o, w, x[None])[1])
    opt, weights = jax.jit(step)(uo.Adam(), start(), DATA[0])
    weights = forgets(opt, weights, DATA[1])
    with refused(RuntimeError, "not returned it"):
        forgets(opt, weights, DATA[2])


def test_a_copy_may_be_dropped_and_may_step_under_grad():
    def look_ahead(weights, opt):
        return loss(step(copy.copy(opt), weights, DATA[1])[1], DATA[0])

    opt, weights = jax.jit(step)(uo.Momentum(0.1), start(), DATA[0])
    eager, jitted = (function(weights, opt) for function in (jax.grad(look_ahead), jax.jit(jax.grad(look_ahead))))
    assert_close(jitted, uo.to_numpy(eager))
    assert_close(run(opt, weights, DATA[1:], jax.jit(step))[1], reference(uo.Momentum(0.1))[1])
    assert "no arrays" in repr(jax.eval_shape(lambda: opt))


def test_a_run_with_an_injected_rate_is_saved(tmp_path):
    import optax

    tx = optax.inject_hyperparams((opt := uo.Adam()).as_optax)(learning_rate=0.1)
    updates, state = tx.update(jax.grad(loss)(start(), DATA[0]), tx.init(start()), start())
    uo.save(tmp_path / "run", opt, optax.apply_updates(start(), updates), state=state.inner_state)
    assert_close(run(*uo.load(tmp_path / "run", learning_rate=0.1), DATA[1:])[1], reference(uo.Adam(0.1))[1])


def test_a_loop_says_that_it_needs_init():
    with pytest.raises(TypeError, match=r"opt\.init\(weights\)"):
        jax.lax.scan(lambda carry, x: (step(*carry, x), None), (uo.Adam(), start()), DATA)


def test_loaded_state_under_other_names_is_refused_under_jit_too():
    opt, weights = run(uo.Adam(), start(), DATA[:1])
    (loaded := uo.Adam()).load_state_dict(opt.state_dict())
    with refused(ValueError, "belongs to none"):
        jax.jit(lambda opt, w: (opt, opt.apply_gradients(w, w)))(loaded, {"params": weights})
    assert_close(run(loaded, weights, DATA[1:], jax.jit(step))[1], reference(uo.Adam())[1])


def test_an_optimizer_of_other_weights_passes_through_unchanged():
    opt, _ = reference(uo.Adam())
    assert jax.tree.map(lambda leaf: 1 / 0, {"opt": opt})["opt"] is opt
