"""Flax NNX, Linen and Equinox models as weights, against their own ways of training."""

import numpy as np
import pytest

import unifiedopt as uo

pytestmark = pytest.mark.backend("jax")

X = np.random.default_rng(0).normal(3, 1, (16, 3)).astype("float32")


def nnx_model(seed=0, **base):
    from flax import nnx

    class Model(nnx.Module, **base):
        def __init__(self, rngs):
            self.first = nnx.Linear(3, 3, use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
            self.drop = nnx.Dropout(0.3, rngs=rngs)
            self.last = nnx.Linear(3, 3, rngs=rngs)
            self.last.kernel = self.first.kernel
            self.activation = nnx.tanh

        def __call__(self, x):
            return self.last(self.drop(self.activation(self.norm(self.first(x)))))

    return Model(nnx.Rngs(seed))


def loss(model, x):
    return ((model(x) - 1) ** 2).mean()


def arrays(model):
    import jax
    from flax import nnx

    leaves = jax.tree.leaves(nnx.state(model) if isinstance(model, nnx.Module) else model)
    return [np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x) for x in leaves if hasattr(x, "dtype")]


def assert_same(a, b, tolerance=2e-5):
    for x, y in zip(arrays(a), arrays(b), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def trained_by_nnx(model, steps):
    import optax
    from flax import nnx

    optimizer = nnx.Optimizer(model, optax.adamw(0.05, eps=1e-3, weight_decay=0.1), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(loss)(model, X)))
    for _ in range(steps):
        step(model, optimizer)
    return optimizer


def ours(**options):
    return uo.AdamW(0.05, epsilon=1e-3, weight_decay=0.1, **options)


@pytest.mark.parametrize(
    "way, mode, base",
    [
        ("two calls", "train", {}),
        ("jitted loss", "train", {}),
        ("jitted loss", "eval", {}),
        ("jitted loss", "train", {"pytree": False}),
        ("compile", "train", {}),
        ("compile", "eval", {"pytree": False}),
        ("nnx.jit", "train", {}),
        ("nnx.grad", "train", {}),
    ],
)
def test_nnx_trains_as_with_its_own_optimizer(way, mode, base):
    import jax
    from flax import nnx

    theirs, model, opt = nnx_model(**base), nnx_model(**base), ours()
    getattr(theirs, mode)(), getattr(model, mode)()
    trained_by_nnx(theirs, 3)
    function = jax.jit(loss) if way == "jitted loss" else loss

    @nnx.jit
    def jitted(opt, model):
        opt.apply_gradients(opt.gradient(loss, model, X))
        return opt

    step = opt.compile(loss)
    for _ in range(3):
        if way == "compile":
            assert step(model, X)[0] is model
        elif way == "nnx.jit":
            opt = jitted(opt, model)
        elif way == "nnx.grad":
            assert opt.apply_gradients(nnx.grad(loss)(model, X), model) is model
        else:
            assert opt.apply_gradients(opt.gradient(function, model, X)) is model
    assert_same(model, theirs)
    assert sorted(opt.state()) == ["first/kernel/value", "last/bias/value", "norm/bias/value", "norm/scale/value"]


def test_nnx_resumes_with_its_statistics_and_random_keys(tmp_path):
    import jax

    model, opt, function = nnx_model(), ours(ema_decay=0.5), jax.jit(loss)
    for step in range(4):
        if step == 2:
            uo.save(tmp_path / "run", opt, model)
        opt.apply_gradients(opt.gradient(function, model, X))
    other = nnx_model(seed=1)
    resumed, loaded = uo.load(tmp_path / "run", into=other)
    assert loaded is other
    for _ in range(2):
        resumed.apply_gradients(resumed.gradient(function, other, X))
    assert_same(other, model, 0)
    assert_same(resumed.averages(), opt.averages(), 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_average_of_an_nnx_model_covers_its_statistics_and_is_taken_out_again(compiled):
    import jax

    model, opt, means, function = nnx_model(), ours(ema_decay=0.5), [], jax.jit(loss)
    step = opt.compile(loss) if compiled else lambda *args: opt.apply_gradients(opt.gradient(function, *args))
    for _ in range(3):
        step(model, X)
        means.append(np.asarray(model.norm.mean[...]))
    before = arrays(model)
    with opt.averaged(model) as averaged:
        assert averaged is model
        np.testing.assert_allclose(model.norm.mean[...], means[0] / 4 + means[1] / 4 + means[2] / 2, rtol=1e-6)
        np.testing.assert_array_equal(model.last.kernel[...], opt.averages()["first/kernel/value"])
        with pytest.raises(uo.UnsupportedError, match="averages"):
            step(model, X)
    assert_same(model, before, 0)


def test_an_nnx_optimizer_is_taken_over():
    theirs, model = nnx_model(), nnx_model()
    trained_by_nnx(theirs, 4)
    opt = uo.from_native(trained_by_nnx(model, 2), model)
    assert opt.step_count == 2
    for _ in range(2):
        opt.apply_gradients(opt.gradient(loss, model, X))
    assert_same(model, theirs)


def test_of_linens_variables_only_the_parameters_train(tmp_path):
    import jax
    import optax
    from flax import linen

    model = linen.Sequential([linen.Dense(3), linen.BatchNorm(use_running_average=True)])
    start = model.init(jax.random.key(0), X)

    def objective(variables):
        return loss(lambda x: model.apply(variables, x), X)

    tx = optax.adamw(0.05, eps=1e-3, weight_decay=0.1)
    gradients = jax.grad(objective)(start)
    wanted = optax.apply_updates(
        start["params"], tx.update(gradients["params"], tx.init(start["params"]), start["params"])[0]
    )
    opt = ours()
    pairs = opt.gradient(objective, start)
    for variables in (
        opt.apply_gradients(pairs),
        ours().apply_gradients(gradients, start),
        ours().apply_gradients(pairs.gradients, start),
    ):
        assert_same(variables, start | {"params": wanted})
    uo.save(tmp_path / "run", ours(), variables)
    with uo.use_backend("jax"):
        assert jax.tree.structure(uo.load(tmp_path / "run")[1]) == jax.tree.structure(start)
    blank = jax.tree.map(lambda x: x * 0, start)
    assert_same(uo.load(tmp_path / "run", into=blank)[1], variables, 0)


def test_a_dict_that_merely_has_params_trains_whole():
    import jax.numpy as jnp

    opt = uo.SGD(1.0)
    weights = {"params": {"w": jnp.ones(1)}, "head": {"w": jnp.ones(1)}}
    weights = opt.apply_gradients(opt.gradient(lambda p: (p["params"]["w"] + p["head"]["w"]).sum(), weights))
    assert weights["head"]["w"] == weights["params"]["w"] == 0


def test_equinox_trains_as_with_its_own_filters(tmp_path):
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    import optax

    class Model(eqx.Module):
        layers: eqx.nn.MLP
        order: jax.Array
        scale: float

        def __call__(self, x):
            return jax.vmap(self.layers)(x)[:, self.order] * self.scale

    def make(seed):
        return Model(eqx.nn.MLP(3, 3, 4, 1, jax.nn.tanh, key=jax.random.key(seed)), (jnp.arange(3) + seed) % 3, 2.0)

    theirs, model, opt, tx = make(0), make(0), ours(), optax.adamw(0.05, eps=1e-3, weight_decay=0.1)
    state = tx.init(eqx.filter(theirs, eqx.is_inexact_array))
    function, derivative = eqx.filter_jit(loss), eqx.filter_jit(eqx.filter_grad(loss))
    for step in range(4):
        updates, state = tx.update(derivative(theirs, X), state, eqx.filter(theirs, eqx.is_inexact_array))
        theirs = eqx.apply_updates(theirs, updates)
        if step == 1:
            opt = uo.from_native(tx, theirs, state=state)
            uo.save(tmp_path / "run", opt, theirs)
            opt, model = uo.load(tmp_path / "run", into=make(1))
        elif step == 2:
            model = opt.apply_gradients(derivative(model, X), model)
        elif step == 3:
            model, _ = opt.compile(loss)(model, X)
        else:
            model = opt.apply_gradients(opt.gradient(function, model, X))
    assert_same(model, theirs)
    assert model.scale == 2.0 and len(opt.state()) == 4


@pytest.mark.parametrize("how", ["eager", "jitted loss", "compiled"])
def test_nnx_objects_among_the_arguments_move_on_as_under_nnx_grad(how):
    import jax
    from flax import nnx

    def through(weight, others, noise):
        return loss(others["critic"], X * weight + noise.normal(X.shape, "float32"))

    def start():
        return uo.tensor(np.float32(1)), nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0))), nnx.Rngs(1)

    uo.set_backend("jax")
    (weight, critic, noise), (wanted, twin, twin_noise), opt = start(), start(), uo.SGD(0.1)
    step, native = opt.compile(through), nnx.jit(nnx.grad(through))
    function = jax.jit(through) if how == "jitted loss" else through
    for _ in range(2):
        args = weight, {"critic": critic}, noise
        weight = step(*args)[0] if how == "compiled" else opt.apply_gradients(opt.gradient(function, *args))
        wanted -= 0.1 * native(wanted, {"critic": twin}, twin_noise)
    assert_same((weight, critic, noise), (wanted, twin, twin_noise))


def test_a_random_stream_moves_on_if_the_model_holds_it_too():
    from flax import nnx

    def noisy(model, noise):
        return loss(model, X + noise.normal(X.shape, "float32"))

    model, opt = nnx.Linear(3, 1, rngs=nnx.Rngs(0)), uo.SGD(0.1)
    model.noise = nnx.Rngs(1)
    opt.compile(noisy)(model, model.noise)
    opt.apply_gradients(opt.gradient(noisy, model, model.noise))
    assert model.noise.default.count[...] == 2


def test_an_equinox_state_beside_its_model_is_saved_and_not_trained(tmp_path):
    import equinox as eqx
    import jax

    def make():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", momentum=0.5, mode="batch")

    def objective(both, x):
        y, state = jax.vmap(both[0], (0, None), (0, None), axis_name="batch")(x, both[1])
        return ((y - 1) ** 2).mean(), state

    opt = ours()
    (model, untouched), _, state = opt.compile(objective, has_aux=True)(make(), X)
    assert_same(untouched, make()[1], 0)
    assert_same(state, objective(make(), X)[1])
    uo.save(tmp_path / "run", opt, (model, state))
    assert_same(uo.load(tmp_path / "run", into=make())[1], (model, state), 0)
    assert sorted(opt.state()) == ["0/bias", "0/weight"]
