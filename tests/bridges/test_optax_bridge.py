"""`as_optax` beside optax's own transformations and the direct call, and in Flax."""

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("jax")


@pytest.fixture(autouse=True)
def _import_jax():
    global jax, jnp, optax
    import jax
    import jax.numpy as jnp
    import optax


def problem(dtype="float64", steps=8):
    """Parameters, and the gradients of all steps stacked."""
    random, shapes = np.random.default_rng(0), {"dense": {"kernel": (4, 3), "bias": (3,)}, "table": (5, 2), "gain": ()}

    def tree(*lead):
        make = lambda shape: jnp.asarray(random.normal(size=(*lead, *shape)).astype(jnp.dtype(dtype)))  # noqa: E731
        return jax.tree.map(make, shapes, is_leaf=lambda node: isinstance(node, tuple))

    return tree(), tree(steps)


def scanned(transformation, params, gradients):
    def step(carry, gradient):
        updates, state = transformation.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, transformation.init(params)), gradients)[0]


def each(gradients):
    return [jax.tree.map(lambda g: jnp.asarray(np.asarray(g)[i]), gradients) for i in range(len(gradients["gain"]))]  # noqa: B023


def reference(optimizer, params, gradients):
    """The same settings, called directly on NumPy."""
    direct, weights = type(optimizer)(**optimizer.given, engine="reference"), jax.tree.map(np.array, params)
    for gradient in each(gradients):
        direct.apply_gradients(jax.tree.map(np.array, gradient), weights)
    return weights, direct


def assert_close(actual, expected, tolerance=1e-11):
    def check(a, b):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=tolerance, atol=tolerance)

    jax.tree.map(check, actual, expected)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_rule_under_scan_equals_the_direct_call(rule):
    optimizer = rule(uo.schedules.Warmup(0.05, 3), weight_decay=0.1, exclude_from_weight_decay="bias")
    assert_close(scanned(optimizer.as_optax(), *problem())[0], reference(optimizer, *problem())[0])


@pytest.mark.parametrize(("x64", "dtype", "tolerance"), [(True, "float64", 1e-11), (False, "float32", 1e-5)])
def test_groups_accumulation_skipping_lazy_rows_and_averages(x64, dtype, tolerance):
    groups = [uo.Group("gain", frozen=True), uo.Group("kernel", uo.Adafactor(0.05))]
    optimizer = uo.AdamW(
        uo.schedules.Exponential(0.1, 2, 0.5), groups=groups, lazy="table", accumulate_steps=2,
        skip_nonfinite=True, global_clip_norm=1.0, ema_decay=0.8, ema_warmup=True,
    )  # fmt: skip
    with jax.enable_x64(x64):
        params, gradients = problem(dtype, 11)
        gradients["table"] = gradients["table"].at[:, 1].set(0).at[:2].set(0)
        gradients["dense"]["bias"] = gradients["dense"]["bias"].at[4, 0].set(np.nan)
        result, state = scanned(optimizer.as_optax(), params, gradients)
        expected, direct = reference(optimizer, params, gradients)
    assert_close(result, expected, tolerance)
    assert_close(state.slots["average"]["table"], direct.averages()["table"], tolerance)
    assert_close(state.global_norm, direct.global_norm, tolerance)
    assert (state.count, state.pending, state.skipped, state.lazy_counts["table"]) == (4, 1, 1, 3)
    assert optimizer.step_count == 0


WRAPPERS = {
    "chain": lambda t: optax.chain(optax.clip_by_global_norm(0.5), t, optax.scale(0.5)),
    "masked": lambda t: optax.masked(t, {"dense": True, "table": False, "gain": True}),
    "partition": lambda t: optax.multi_transform({0: t, 1: optax.sgd(0.1)}, {"dense": 0, "table": 1, "gain": 0}),
    "multi-steps": lambda t: optax.MultiSteps(t, 2),
    "if finite": lambda t: optax.apply_if_finite(t, 3),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_optax_wrappers(wrap):
    schedule = optax.linear_schedule(0.125, 0.0, 8)
    ours = uo.AdamW(like="optax", weight_decay=0.2).as_optax(learning_rate=schedule)
    assert_close(
        scanned(wrap(ours), *problem())[0], scanned(wrap(optax.adamw(schedule, weight_decay=0.2)), *problem())[0]
    )


def test_tiny_updates_keep_their_digits():
    params, gradients = problem("float32", 1)
    ours, theirs = uo.AdamW(1e-9, like="optax", weight_decay=0.5).as_optax(), optax.adamw(1e-9, weight_decay=0.5)
    a, b = (t.update(each(gradients)[0], t.init(params), params)[0] for t in (ours, theirs))
    assert_close(*jax.tree.map(lambda update: update * 1e9, (a, b)), 2e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_tiny_updates_of_half_precision_weights_add_up(dtype):
    params, steps = {"w": jnp.linspace(1, 3, 200).astype(dtype)}, 1000
    result, state = scanned(uo.SGD(2**-16).as_optax(), params, {"w": jnp.full((steps, 200), 0.75, dtype)})
    exact = np.asarray(params["w"], np.float32) - np.float32(steps * 0.75 * 2**-16)
    np.testing.assert_array_equal(state.masters["w"], exact)
    np.testing.assert_array_equal(result["w"], exact.astype(jnp.dtype(dtype)))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_params_are_needed_only_by_rules_that_read_them(dtype):
    params, gradients = problem(dtype, 1)
    gradient, ours = each(gradients)[0], uo.Adam(0.125).as_optax()
    updates, _ = ours.update(gradient, ours.init(params))
    assert_close(updates, jax.tree.map(lambda g: -0.125 * np.sign(np.asarray(g, float)), gradient), 1e-5)
    assert updates["table"].dtype == dtype
    for optimizer in uo.AdamW(), uo.Lamb(weight_decay=0), uo.Adam(ema_decay=0.9):
        with pytest.raises(uo.InvalidValueError, match=r"update\(gradients, state, params\)"):
            optimizer.as_optax().update(gradient, optimizer.as_optax().init(params))


def test_missing_and_narrow_gradients():
    params, ours = {"a": jnp.ones(2), "b": jnp.ones(2), "c": None}, uo.AdamW(0.5, weight_decay=1.0).as_optax()
    updates, _ = ours.update({"a": jnp.ones(2, "bfloat16"), "b": None, "c": None}, ours.init(params), params)
    assert_close(updates, {"a": -np.ones(2), "b": np.zeros(2), "c": None}, 1e-7)


def test_settings_are_those_at_the_call_and_buffers_can_be_donated():
    optimizer, params = uo.SGD(0.5, momentum=0.5, ema_decay=0.5), {"w": jnp.ones(3)}
    first = optimizer.as_optax()
    optimizer.learning_rate = 0.25
    for transformation, rate in (first, 0.5), (optimizer.as_optax(), 0.25):
        step = jax.jit(transformation.update, donate_argnums=1)
        assert_close(step(params, transformation.init(params), params)[0], {"w": np.full(3, -rate)})


def test_frozen_integers_and_an_optimizer_that_has_trained():
    params, optimizer = {"w": jnp.ones(2), "ids": jnp.arange(2)}, uo.SGD(0.5, groups=[uo.Group("ids", frozen=True)])
    gradients = jax.grad(lambda p: jnp.sum(p["w"] * p["ids"]), allow_int=True)(params)
    updates, _ = optimizer.as_optax().update(gradients, optimizer.as_optax().init(params), params)
    assert_close(optax.apply_updates(params, updates), {"w": np.array([1, 0.5]), "ids": np.arange(2)})

    trained = uo.SGD()
    trained.apply_gradients(np.ones(1), np.ones(1))
    with pytest.raises(uo.InvalidTypeError, match="holds state for numpy"):
        trained.as_optax().init(jnp.ones(1))


def elaborate():
    groups = [uo.Group("gain", frozen=True), uo.Group("kernel", uo.Adafactor(0.05))]
    options = {"lazy": "table", "accumulate_steps": 2, "global_clip_norm": 1.0, "ema_decay": 0.8}
    return uo.Nadam(uo.schedules.Exponential(0.1, 2, 0.5), groups=groups, **options)


@pytest.mark.parametrize("rate", [None, 0.03])
def test_a_run_moves_between_optax_a_checkpoint_and_direct_calls(rate, tmp_path):
    (params, gradients), optimizer, path = problem(steps=9), elaborate(), tmp_path / "run"
    gradients["table"] = gradients["table"].at[:2].set(0)  # so that its count differs from the others'
    expected = scanned(elaborate().as_optax(rate), params, gradients)[0]

    chain = optax.chain(optax.scale(1.0), optimizer.as_optax(rate))
    params, state = scanned(chain, params, jax.tree.map(lambda g: g[:3], gradients))
    with pytest.raises(uo.UnsupportedError, match="state=state"):
        uo.save(path, optimizer, params)
    uo.save(path, optimizer, params, state=state)
    loaded, params = uo.load(path, into=params)
    assert loaded.step_count == 1
    for gradient in each(gradients)[3:6]:
        params = loaded.apply_gradients(gradient, params)
    assert_close(scanned(loaded.as_optax(), params, jax.tree.map(lambda g: g[6:], gradients))[0], expected)


def test_state_that_a_checkpoint_or_init_would_lose_is_refused(tmp_path):
    params, optimizer = {"w": jnp.ones(2)}, uo.Adam()
    chain = optax.chain(optax.trace(0.9), optimizer.as_optax())
    with pytest.raises(uo.InvalidTypeError, match="other transformations"):
        uo.save(tmp_path / "run", optimizer, params, state=chain.init(params))
    optimizer.apply_gradients(params, params)
    with pytest.raises(uo.InvalidValueError, match="has state for 'w'"):
        optimizer.as_optax().init({"params": params})


def test_counts_stop_at_their_limit_as_optaxs_do():
    params, count = {"w": jnp.ones(1)}, jnp.int32(2**31 - 2)
    ours, theirs = uo.Adam(0.1).as_optax(), optax.adam(0.1)
    state, (moments, rest) = ours.init(params)._replace(count=count), theirs.init(params)
    their_state = moments._replace(count=count), rest
    for _ in range(3):
        (update, state), (expected, their_state) = ours.update(params, state), theirs.update(params, their_state)
    assert state.count == 2**31 - 1
    assert_close(update, expected)


def test_refusals():
    params, ours = {"w": jnp.ones(3)}, uo.Adam().as_optax()
    state = ours.init(params)
    wider, by_function = {"w": jnp.ones((2, 3))}, uo.Adam(lambda step: 0.1).as_optax()
    for call, message in [
        (lambda: ours.update({"x": params["w"]}, state, params), "gradients must match"),
        (lambda: ours.update(wider, state, params), "must have shape"),
        (lambda: ours.update(wider, state, wider), "no 'm' that fits"),
        (lambda: ours.update(params, uo.SGD().as_optax().init(params), params), "no 'm' that fits"),
        (lambda: ours.update(params, optax.adam(0.1).init(params), params), "what init or update returned"),
        (lambda: by_function.update(params, state, params), "uo.schedules"),
        (lambda: uo.Adam().as_optax(learning_rate=-1), "learning_rate must be"),
        (lambda: uo.Adam(engine="reference").as_optax().init(params), "cannot be traced"),
        (lambda: ours.init({"w": jnp.ones(3, "int32")}), "int32"),
    ]:
        with pytest.raises(uo.UnifiedOptError, match=message):
            call()


def test_flax_train_state_with_a_checkpoint():
    from flax import linen, serialization
    from flax.training.train_state import TrainState

    model, x = linen.Dense(2, param_dtype="float64", bias_init=linen.initializers.ones), jnp.arange(12.0).reshape(4, 3)
    params = jax.jit(model.init)(jax.random.key(0), x)

    @jax.jit
    def step(state):
        return state.apply_gradients(grads=jax.grad(lambda p: jnp.mean(model.apply(p, x) ** 2))(state.params))

    def run(transformation):
        fresh = TrainState.create(apply_fn=model.apply, params=params, tx=transformation)
        return step(step(serialization.from_bytes(fresh, serialization.to_bytes(step(step(fresh)))))).params

    ours = uo.AdamW(0.1, weight_decay=0.5, exclude_from_weight_decay="bias$").as_optax()
    assert_close(run(ours), run(optax.adamw(0.1, weight_decay=0.5, mask={"params": {"kernel": True, "bias": False}})))


def test_flax_nnx():
    from flax import nnx

    def run(transformation):
        model = nnx.Linear(3, 2, param_dtype="float64", bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(jnp.eye(3)) ** 2))(model))

        for _ in range(3):
            step(model, optimizer)
        return model.kernel[...], model.bias[...]

    ours = uo.AdamW(0.1, weight_decay=0.5, exclude_from_weight_decay="bias").as_optax()
    matrices = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)  # noqa: E731
    assert_close(run(ours), run(optax.adamw(0.1, weight_decay=0.5, mask=matrices)))
