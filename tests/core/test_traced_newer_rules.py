"""Rules with running numbers, totals and branches under every trace, against eager steps of their source on NumPy."""

import functools

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.schedules import Cosine

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SHAPES = {"prodigy": (3,), "prodigy_table": (3, 2), "free": (3,), "free_table": (3, 2), "mix": (3,), "soap": (3,)}
RANDOM = np.random.default_rng(0)
START = {name: RANDOM.normal(size=shape) for name, shape in SHAPES.items()}
GRADIENTS = [{name: w + RANDOM.normal(size=w.shape) / 3 for name, w in START.items()} for _ in range(14)]
GRADIENTS[4]["free"][0] = np.inf
for call, gradients in enumerate(GRADIENTS):  # the tables miss an update, and a row of the others
    for name in "prodigy_table", "free_table":
        gradients[name][slice(None) if call in (6, 7) else call // 2 % 3] = 0


def optimizer(**options):
    """One has all the rules, so that each form is compiled once."""
    groups = [
        uo.Group("free", uo.ScheduleFreeAdamW(0.05, warmup_steps=2, r=0.5, lazy="table")),
        uo.Group("mix", uo.AdEMAMix(0.05, warmup_steps=3, cautious=True)),
        uo.Group("soap", uo.SOAP(0.05, precondition_1d=True, precondition_frequency=5)),
    ]
    recipe = {"skip_nonfinite": True, "accumulate_steps": 2, "global_clip_norm": 2.0, "lazy": "table"}
    return uo.Prodigy(Cosine(1.0, 20), d0=0.01, d_coef=20.0, groups=groups, **recipe, **options)


def seen(opt, weights):
    with opt.averaged(weights) as averaged:
        averages = uo.to_numpy(averaged)
    return uo.to_numpy(weights), averages


def assert_agree(got, make=optimizer, gradients=GRADIENTS):
    opt, weights = make(engine="reference"), {name: START[name].copy() for name in got[0]}
    with uo.use_backend("numpy"):
        for given in gradients:
            weights = opt.apply_gradients({name: given.get(name) for name in weights}, weights)
        wanted = seen(opt, weights) if len(got) == 2 else [weights]
    for ours, theirs in zip(got, wanted, strict=True):
        for name, weight in theirs.items():
            assert np.abs(ours[name] - weight).max() <= 1e-10 * np.abs(weight - START[name]).max(), name


def tensors(arrays):
    return {name: uo.tensor(array) for name, array in arrays.items()}


def loss(weights, gradients):
    return sum(uo.ops.sum(weight * gradients[name]) for name, weight in weights.items())


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.backend(n)) for n in ("jax", "tensorflow")])
def test_compiled_steps_resume_from_a_state_dict(name):
    uo.set_backend(name)
    opt, weights = optimizer(), uo.variables(START)
    step = opt.compile(loss)
    for call, gradients in enumerate(GRADIENTS):
        weights = opt.load_state_dict(opt.state_dict(weights), weights) if call == 9 else weights
        weights, _ = step(weights, tensors(gradients))
    assert_agree(seen(opt, weights))


@pytest.mark.backend("mlx")
def test_mlx_compiles_the_step_unless_that_would_refresh_soap_every_time():
    import mlx.core as mx

    uo.set_backend("mlx")
    for make, runs in (uo.ScheduleFreeSGD, 1), (functools.partial(uo.SOAP, precondition_1d=True), 1 + 3):
        draws, opt, weights = [], make(engine="ops"), tensors({"mix": START["mix"]})
        step = opt.compile(lambda w, g, draws=draws: draws.append(mx.random.normal()) or loss(w, g))
        for gradients in GRADIENTS[:3]:
            weights, _ = step(weights, tensors(gradients))
        assert len(draws) == runs and mx.random.uniform().item() >= 0  # the random state has outlived a failed trace
        assert_agree([uo.to_numpy(weights)], make, GRADIENTS[:3])


@pytest.mark.backend("tensorflow")
def test_two_tf_functions_share_prodigys_estimate():
    import tensorflow as tf

    def prodigy(engine="ops"):
        return uo.Prodigy(d0=0.01, d_coef=20.0, engine=engine)

    uo.set_backend("tensorflow")
    names = ["prodigy", "mix"]
    opt, weights = prodigy(), uo.variables({name: START[name] for name in names})

    def step(gradients):
        opt.apply_gradients({name: gradients.get(name) for name in weights}, weights)

    turns = [{names[call % 2]: gradients[names[call % 2]]} for call, gradients in enumerate(GRADIENTS[:9])]
    traced = tf.function(step, autograph=False)
    for call, gradients in enumerate(turns):
        (step if call < 4 else traced)(tensors(gradients))
    assert_agree([uo.to_numpy(weights)], prodigy, turns)


@pytest.mark.backend("tensorflow")
def test_tensorflow_refreshes_soap_only_in_a_branch():
    import tensorflow as tf

    opt, weight = uo.SOAP(precondition_1d=True, engine="ops"), tf.Variable([1.0, 2.0])
    step = tf.function(lambda: opt.apply_gradients([tf.ones(2)], [weight]) and None, autograph=False)
    graph = step.get_concrete_function().graph.as_graph_def()
    assert "Qr" not in {node.op for node in graph.node}
    assert "Qr" in {node.op for function in graph.library.function for node in function.node_def}


@pytest.mark.backend("jax")
def test_the_pytree_in_a_scan_refreshes_soap_only_in_a_branch():
    import jax

    def run(opt, weights, gradients):
        carry = jax.lax.scan(lambda c, g: ((c[0], c[0].apply_gradients(g, c[1])), None), (opt, weights), gradients)[0]
        with carry[0].averaged(carry[1]) as averaged:
            return *carry, averaged

    def always_run(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in () if equation.primitive.name == "cond" else equation.params.values():
                yield from always_run(inner.jaxpr) if hasattr(inner, "jaxpr") else ()

    uo.set_backend("jax")
    weights = tensors(START)
    given = optimizer().init(weights), weights, jax.tree.map(lambda *each: np.stack(each), *GRADIENTS)
    traced = jax.jit(run).trace(*given)
    assert "qr" in str(traced.jaxpr) and "qr" not in always_run(traced.jaxpr.jaxpr)
    assert_agree([uo.to_numpy(weights) for weights in traced.lower().compile()(*given)[1:]])


@pytest.mark.backend("jax")
def test_optax_in_a_chain_resumes_through_flax_and_a_checkpoint(tmp_path):
    import jax
    import optax
    from flax import serialization

    uo.set_backend("jax")
    opt, params = optimizer(), tensors(START)
    tx = optax.chain(optax.identity(), opt.as_optax())
    state, update = tx.init(params), jax.jit(tx.update)
    for call, gradients in enumerate(GRADIENTS):
        if call == 5:
            state = serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
        if call == 9:
            uo.save(tmp_path / "run", opt, params, state=state[1])
            loaded, params = uo.load(tmp_path / "run", evaluation=False)
            state = state[0], loaded.as_optax().init(params)
        updates, state = update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    assert_agree([uo.to_numpy(params), uo.to_numpy(opt.as_optax().eval_params(state, params))])

    with pytest.raises(AttributeError, match="eval_params"):
        optax.contrib.schedule_free_eval_params(state[1], params)
    with pytest.raises(uo.UnsupportedError, match="eval_params"), opt.averaged(params):
        pass
    specs = optax.tree.map_params(opt.as_optax(), lambda _: "spec", state[1])
    assert (specs.running, specs.factors) == (state[1].running, state[1].factors) and specs.slots["z"]["free"] == "spec"
    tx = uo.Prodigy().as_optax()
    with pytest.raises(uo.errors.InvalidValueError, match="reads the weights"):
        tx.update(params["mix"], tx.init(params["mix"]))


@pytest.mark.backend("jax")
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_every_form_routes_muon_by_the_model(library):
    import equinox
    import jax
    from flax import linen, nnx

    if library == "linen":
        net = linen.Sequential([linen.Embed(5, 4), linen.Conv(3, (2,)), linen.Dense(2)])
        params = model = jax.eval_shape(net.init, jax.random.key(0), np.zeros((1, 2), int))
    elif library == "nnx":
        rngs = nnx.Rngs
        model = nnx.eval_shape(
            lambda: nnx.Sequential(
                nnx.Embed(5, 4, rngs=rngs(0)), nnx.Conv(4, 3, (2,), rngs=rngs(0)), nnx.Linear(3, 2, rngs=rngs(0))
            )
        )
        params = nnx.state(model, nnx.Param)
    else:
        nn, key = equinox.nn, jax.random.key(0)
        params = model = jax.eval_shape(
            lambda: nn.Sequential([nn.Embedding(5, 4, key=key), nn.Conv1d(4, 3, 2, key=key), nn.Linear(3, 2, key=key)])
        )
    params, model = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, x.dtype)), (params, model))

    def orthogonalised(slots):
        return [slot.size for slot in jax.tree.leaves(slots)]

    tx = uo.Muon(ns_steps=1).as_optax()
    state = jax.eval_shape(lambda params: tx.update(params, tx.init(params), params)[1], params)
    assert orthogonalised(state.slots["b"]) == [2 * 4 * 3]

    def traced(opt, model):
        opt.apply_gradients(opt.gradient(lambda m: sum(x.sum() for x in jax.tree.leaves(m)), model))
        return opt

    stepped = jax.eval_shape(traced, uo.Muon(ns_steps=1), model)
    assert orthogonalised(stepped).count(2 * 4 * 3) == 1 and orthogonalised(stepped).count(5 * 4) == 2


@pytest.mark.backend("jax")
def test_an_nnx_optimizer_keeps_the_running_numbers():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.mix = nnx.Param(uo.tensor(START["mix"]))

    uo.set_backend("jax")
    model, tx = Model(), uo.ScheduleFreeSGD().as_optax()
    trainer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for gradients in GRADIENTS[:3]:
        trainer.update(model, nnx.State({"mix": nnx.Param(uo.tensor(gradients["mix"]))}))
    averaged = tx.eval_params(trainer.opt_state, nnx.state(model))
    assert_agree([{"mix": np.asarray(own.mix[...])} for own in (model, averaged)], uo.ScheduleFreeSGD, GRADIENTS[:3])
