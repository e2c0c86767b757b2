"""What is particular to JAX: immutable arrays, pytrees, jit and the 32-bit mode."""

import dataclasses
import warnings

import numpy as np
import pytest
from core_support import adam_each, advance, arrays, assert_close, assert_same, gradients_like, refused, tensors, train

import unifiedopt as uo

pytestmark = pytest.mark.backend("jax")
START = arrays(a=3, b=3)
GRADIENTS = gradients_like(START, 3)


@pytest.fixture(autouse=True)
def jax():
    import jax

    uo.set_backend("jax")
    return jax


@pytest.mark.parametrize("engine", ["auto", "native", "ops"])
def test_arrays_that_the_caller_holds_never_change(engine):
    opt, history = uo.Adam(0.1, engine=engine, ema_decay=0.5, ema_start_step=1), [uo.variables(START)]
    averages = []
    for gradient in GRADIENTS:
        history.append(advance(opt, history[-1], [gradient]))
        averages.append(opt.averages())
    for steps, weights in enumerate(history):
        assert_close(weights, adam_each(START, GRADIENTS[:steps], 0.1))
    assert_close(averages[0], {name: (START[name] + w) / 2 for name, w in uo.to_numpy(history[1]).items()})


@pytest.mark.parametrize("window", [1, 2])
def test_weights_from_before_the_last_update_are_refused(window, tmp_path):
    opt, weights = uo.Adam(0.1, accumulate_steps=window), uo.variables(START)
    for gradient in GRADIENTS[:1] * window:
        result = advance(opt, weights, [gradient])
    with refused(ValueError, "weights = opt.apply_gradients", opt, weights):
        advance(opt, weights, GRADIENTS[1:2])
    with refused(ValueError, "before the last update", opt, weights):
        uo.save(tmp_path / "run", opt, weights)
    assert_close(advance(opt, result, GRADIENTS[1:2] * window), adam_each(START, GRADIENTS[:2], 0.1))


def test_a_deliberate_rollback_passes_copies(jax):
    opt, weights = uo.SGD(), uo.variables(START)
    trial = advance(opt, weights, GRADIENTS[:1])
    assert_same(advance(opt, jax.tree.map(jax.numpy.copy, weights), GRADIENTS[:1]), uo.to_numpy(trial))


def test_a_list_that_would_mix_up_states_is_refused():
    opt, gradients = uo.Adam(), list(tensors(GRADIENTS[0]).values())
    weights = opt.apply_gradients(gradients, list(uo.variables(START).values()))
    for mixed in weights[::-1], weights[1:], [weights[1] + 0]:
        with refused(ValueError, "state follows names", opt, weights):
            opt.apply_gradients(gradients[: len(mixed)], mixed)


def test_two_models_under_the_same_names_are_refused():
    opt = uo.Adam()
    first, second = (advance(opt, uo.variables(START), GRADIENTS[:1]) for _ in range(2))
    with refused(ValueError, "take turns", opt, [first, second]):
        advance(opt, first, GRADIENTS[:1])


@pytest.mark.parametrize("size", [1, 12, 100])
@pytest.mark.parametrize("edit", [lambda w: w.clip(-3, 3), lambda w: w + 0], ids=["clip", "copy"])
def test_two_models_are_told_apart_when_both_are_edited(size, edit):
    opt, models = uo.Adam(0.1), [uo.tensor(arrays(seed, w=size)["w"]) for seed in range(2)]
    with pytest.raises(uo.InvalidValueError, match="take turns"):
        for turn in 0, 1, 0:
            models[turn] = edit(opt.apply_gradients(uo.tensor(np.ones(size)), models[turn]))
    opt.reset(models[0])
    assert_close(advance(opt, models[0], [np.ones(size)]), np.asarray(models[0]) - 0.1, 1e-8)


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    "edit", [lambda w: w.clip(-0.01, 0.01), lambda w: w / (w * w).sum() ** 0.5, lambda w: (8 * w).round() / 8]
)
def test_one_model_may_be_projected_after_every_step(size, edit):
    def run():
        opt, weight = uo.Adam(0.1), uo.variables(arrays(w=size)["w"])
        for gradient in gradients_like({"w": np.zeros(size)}, 30):
            weight = edit(advance(opt, weight, [gradient["w"]]))
        return opt.state()["weight"]["m"]

    with uo.use_backend("numpy"):
        expected = run()
    assert_close(run(), expected)


def test_weights_may_be_edited_between_steps():
    opt, weights = uo.Adam(0.1), list(uo.variables(START).values())
    for gradient in GRADIENTS:
        weights = [w + 0 for w in opt.apply_gradients(list(tensors(gradient).values()), weights)]
    assert_close(dict(zip(START, weights)), adam_each(START, GRADIENTS, 0.1))


def test_a_jitted_loss_is_traced_once_and_leaves_unused_weights_out(jax):
    traces = []

    @jax.jit
    def loss(w, factor):
        traces.append(None)
        return (w["a"] * factor).sum(), w["b"] * 2

    opt, weights = uo.Adam(0.1), uo.variables(START)
    for gradient in GRADIENTS:
        pairs = opt.gradient(loss, weights, gradient["a"], has_aux=True)
        assert pairs.gradients["b"] is None
        weights = opt.apply_gradients(pairs)
    assert len(traces) == 1
    assert_close(pairs.aux, 2 * START["b"])
    assert_close(weights, adam_each(START, GRADIENTS, 0.1) | {"b": START["b"]})


def test_a_jitted_loss_with_static_arguments_or_closed_over_weights(jax):
    opt, weights = uo.SGD(), uo.variables(START)
    loss = jax.jit(lambda w, name, power: (w[name] ** power).sum(), static_argnums=(1, 2))
    for name, other in "ab", "ba":
        gradients = opt.gradient(loss, weights, name, 2).gradients
        assert_close(gradients[name], 2 * START[name])
        assert gradients[other] is None
    with refused(ValueError, "closes over"):
        opt.gradient(jax.jit(lambda ignored: weights["a"].sum()), weights)


def test_an_optimizer_that_a_traced_function_closes_over_is_refused(jax):
    opt, gradient = uo.Adam(0.1), tensors(GRADIENTS[0])
    weights = advance(opt, uo.variables(START), GRADIENTS[:1])
    attempts = [
        lambda: jax.jit(opt.apply_gradients)(gradient, weights),
        lambda: jax.jit(lambda: opt.apply_gradients(gradient, weights))(),
        lambda: jax.jit(lambda w: opt.apply_gradients(opt.gradient(lambda w: w["a"].sum(), w)))(weights),
        lambda: jax.grad(lambda w: opt.apply_gradients(gradient, w)["a"].sum())(weights),
        lambda: jax.lax.fori_loop(0, 2, lambda i, w: opt.apply_gradients(gradient, w), weights),
    ]
    for attempt in attempts:
        with refused(RuntimeError, "pass it in and return it", opt, weights):
            attempt()
    assert_close(advance(opt, weights, GRADIENTS[1:]), adam_each(START, GRADIENTS, 0.1))


def test_gradient_alone_runs_under_jit(jax):
    opt = uo.SGD()
    gradients = jax.jit(lambda w: opt.gradient(lambda w: (w["a"] * w["b"]).sum(), w).gradients)(uo.variables(START))
    assert_close(gradients, {"a": START["b"], "b": START["a"]})


def test_a_registered_pytree_serves_as_weights(jax):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        a: object
        b: object

    opt, model = uo.SGD(1.0, groups=[uo.Group("^b$", frozen=True)]), Model(**uo.variables(START))
    model = opt.apply_gradients(opt.gradient(lambda m: (m.a * m.b).sum(), model))
    model = opt.apply_gradients(jax.grad(lambda m: (m.a * m.b).sum())(model), model)
    assert_close(vars(model), {"a": START["a"] - 2 * START["b"], "b": START["b"]})


def test_32_bit_mode_narrows_only_integers_that_fit(jax):
    with jax.enable_x64(False):
        assert uo.tensor(np.arange(3)).dtype == "int32"
        with refused(ValueError, "JAX_ENABLE_X64"):
            uo.tensor(np.array([2**40]))
        with refused(TypeError, "JAX_ENABLE_X64"):
            uo.variables(START)
        assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("engine", ["auto", "native", "ops"])
def test_training_in_32_bit_mode(jax, engine):
    start = arrays(dtype="float32", table=(6, 3), bias=3)
    gradients = [g | {"table": uo.SparseRows([4, 1, 4], g["table"][:3])} for g in gradients_like(start, 4)]
    options = {"lazy": "table", "global_clip_norm": 1, "ema_decay": 0.5, "skip_nonfinite": True, "accumulate_steps": 2}
    with uo.use_backend("numpy"):
        expected = train(uo.AdamW(0.1, engine="reference", **options), start, gradients)
    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        trained = train(uo.AdamW(0.1, engine=engine, **options), start, gradients)
    assert_close(trained, expected, 1e-6)
    assert trained["bias"].dtype == "float32"
