import functools

import pytest
from takeover_runs import EXACT, ROUNDED, SHAPES, draw, take_over

import unifiedopt as uo

pytestmark = pytest.mark.backend("jax")

FEW = {"kernel": (6, 4), "bias": (4,)}  # not in the alphabetical order that JAX flattens them in
KERNEL_ONLY = {"kernel": True, "bias": False}


@pytest.fixture(autouse=True)
def optax():
    import optax

    uo.set_backend("jax")
    return optax


class Run:
    def __init__(self, tx, update, start):
        self.tx, self.update, self.weights = tx, update, uo.variables(start)
        self.state = tx.init(self.weights)

    def step(self, values):
        updates, self.state = self.update({k: uo.tensor(v) for k, v in values.items()}, self.state, self.weights)
        self.weights = {name: weight + updates[name] for name, weight in self.weights.items()}

    def hand_over(self, **options):
        return uo.from_native(self.tx, self.weights, state=self.state, **options)


def runs(tx, jit=False):
    import jax

    return functools.partial(Run, tx, jax.jit(tx.update) if jit else tx.update)


MOMENTS = {"b1": 0.8, "b2": 0.95, "eps": 1e-3}
DECAYING = MOMENTS | {"weight_decay": 0.1, "mask": KERNEL_ONLY}
CASES = [
    ("sgd", {}, uo.SGD),
    ("sgd", {"momentum": 0.8, "nesterov": True}, uo.SGD),
    ("adagrad", {"eps": 1e-3, "initial_accumulator_value": 0.01}, uo.Adagrad),
    ("adadelta", {"rho": 0.8, "eps": 1e-4, "weight_decay": 0.1}, uo.Adadelta),
    ("rmsprop", {"eps": 1e-3, "eps_in_sqrt": False, "initial_scale": 1.0}, uo.RMSprop),
    ("rmsprop", {"decay": 0.8, "eps": 1e-3, "momentum": 0.7, "centered": True}, uo.RMSprop),
    ("adam", MOMENTS, uo.Adam),
    ("adamw", DECAYING, uo.AdamW),
    ("amsgrad", MOMENTS, uo.Adam),
    ("adamax", MOMENTS, uo.Adamax),
    ("adamaxw", DECAYING, uo.Adamax),
    ("nadam", MOMENTS, uo.Nadam),
    ("nadamw", DECAYING, uo.Nadam),
    ("radam", MOMENTS, uo.RAdam),
    ("lamb", DECAYING, uo.Lamb),
    ("lars", {"weight_decay": 0.1, "trust_ratio_mask": KERNEL_ONLY, "eps": 1e-3, "nesterov": True}, uo.LARS),
    ("lion", {"b1": 0.8, "b2": 0.9, "mask": lambda weights: {k: w.ndim > 1 for k, w in weights.items()}}, uo.Lion),
]


@pytest.mark.parametrize(("name", "arguments", "rule"), CASES)
def test_each_rule_continues_under_a_schedule(optax, name, arguments, rule):
    tx = getattr(optax, name)(lambda step: 0.5 ** (4 + step // 6), **arguments)
    opt, _ = take_over(runs(tx), EXACT, FEW)
    assert (type(opt), opt.step_count) == (rule, 20)


def test_adafactor_continues_whichever_axis_is_longest(optax):
    tx = optax.adafactor(0.05, 3, 0.6, clipping_threshold=1.1, weight_decay_rate=0.01, eps=1e-5)
    take_over(runs(tx, jit=True), ROUNDED, SHAPES | {"wide": (3, 5), "thin": (2, 5)})


@pytest.mark.parametrize("rms", [None, 0.2])
def test_muon_continues_with_nadam_for_the_other_ranks(optax, rms):
    tx = optax.contrib.muon(0.02, beta=0.9, eps=1e-3, weight_decay=0.1, adam_weight_decay=0.2, consistent_rms=rms)
    opt, _ = take_over(runs(tx, jit=True), 1e-9, FEW | {"wide": (3, 5)})
    assert (type(opt), type(opt.groups[0].optimizer)) == (uo.Muon, uo.Nadam)


def chains():
    import optax as o

    return {
        "clipped": o.chain(o.scale(2.0), o.clip(0.05), o.clip_by_global_norm(0.1), o.adam(0.02, **MOMENTS)),
        "l2": o.chain(o.add_decayed_weights(0.1, KERNEL_ONLY), o.adam(0.02)),
        "by hand": o.chain(o.scale_by_adam(), o.scale_by_schedule(o.linear_schedule(0.1, 0.01, 15)), o.scale(-1)),
        "rate in the buffer": o.chain(o.scale_by_learning_rate(o.linear_schedule(0.1, 0.01, 15)), o.trace(0.8)),
        "unscaled decay": o.chain(o.rmsprop(0.01), o.add_decayed_weights(-0.01)),
        "two rules": o.partition({"a": o.adam(0.02), "b": o.sgd(0.1, 0.8)}, {"kernel": "a", "bias": "b"}),
        "frozen": o.partition({"a": o.set_to_zero(), "b": o.adamw(0.02)}, {"kernel": "a", "bias": "b"}),
        "injected": o.inject_hyperparams(o.adamw)(o.linear_schedule(0.1, 0.01, 15), weight_decay=0.1),
        "accumulating": o.MultiSteps(o.adam(o.linear_schedule(0.1, 0.01, 5), **MOMENTS), 4),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "clipped",
        "l2",
        "by hand",
        "rate in the buffer",
        "unscaled decay",
        "two rules",
        "frozen",
        "injected",
        "accumulating",
    ],
)
def test_chains(kind):
    take_over(runs(chains()[kind], jit=kind == "accumulating"), ROUNDED, FEW)


def test_the_default_engine_goes_on_in_float32(optax):
    take_over(runs(optax.adamw(0.02, **DECAYING)), 1e-4, FEW, "float32", engine="auto")


def test_schedules_become_ours(optax):
    weights = uo.variables(draw(0, FEW))
    for theirs in [
        optax.constant_schedule(0.1),
        optax.linear_schedule(0.1, 0.0, 0),
        optax.polynomial_schedule(0.1, 0.01, 2, 10, 5),
        optax.exponential_decay(0.1, 4, 0.5, 3, True, 0.01),
        optax.piecewise_constant_schedule(0.1, {13: 0.5, 5: 0.2}),
        optax.warmup_cosine_decay_schedule(0.0, 0.1, 5, 18, 0.01),
    ]:
        tx = optax.sgd(theirs)
        ours = uo.from_native(tx, weights, state=tx.init(weights)).learning_rate
        assert uo.schedules.from_config(ours.to_config()) == ours
        assert ours(range(25)) == pytest.approx([float(theirs(step)) for step in range(25)], rel=1e-6)


def test_any_other_schedule_can_still_be_traced(optax):
    import jax

    theirs, weights = optax.cosine_decay_schedule(0.1, 10, exponent=2.0), uo.variables(draw(0, FEW))
    ours = uo.from_native(optax.sgd(theirs), weights, state=optax.sgd(theirs).init(weights)).learning_rate
    assert float(jax.jit(lambda step: ours.rate(jax.numpy, step))(4.0)) == pytest.approx(float(theirs(4)))


def test_what_would_be_lost_is_refused(optax):
    o, weights = optax, uo.variables(draw(0, FEW))
    clipped = o.chain(o.clip_by_global_norm(1.0), o.adam(0.1))
    for tx, message in [
        (o.adabelief(0.1), "at scale_by_belief"),
        (o.chain(o.adam(0.1), o.ema(0.9)), "at ema"),
        (o.chain(o.adam(0.1), o.clip(0.1)), "at clip"),
        (o.chain(o.GradientTransformation(lambda p: (), lambda g, s, p: (g, s)), o.sgd(0.1)), "at your own"),
        (o.apply_if_finite(o.adam(0.1), 3), "at apply_if_finite"),
        (o.scale_by_adam(), "ascends"),
        (o.masked(o.adam(0.1), KERNEL_ONLY), "ascends"),
        (o.adam(0.1, eps_root=1e-8), "eps_root=1e-08"),
        (o.radam(0.1, nesterov=True), "nesterov=True"),
        (o.rmsprop(0.1, momentum=0.9, nesterov=True), "nesterov=True"),
        (o.rmsprop(0.1, bias_correction=True), "bias_correction=True"),
        (o.adafactor(0.1, momentum=0.9), "at ema"),
        (o.adamw(0.1, weight_decay=lambda step: 0.1), "fixed strength"),
        (o.chain(o.add_decayed_weights(0.1), o.adamw(0.1)), "one decay"),
        (o.chain(o.adam(0.1), o.add_decayed_weights(0.1)), "grow"),
        (o.inject_hyperparams(o.adam)(0.1, b1=lambda step: 0.9), "schedule of b1"),
        (o.MultiSteps(o.adam(0.1), lambda step: 2), "fixed number"),
        (o.partition({"a": clipped, "b": clipped}, {"kernel": "a", "bias": "b"}), "spans exactly"),
    ]:
        with pytest.raises(uo.UnsupportedError, match=message):
            uo.from_native(tx, weights, state=tx.init(weights))


def test_wrong_arguments_are_named(optax):
    tx, weights = optax.adam(0.1), uo.variables(draw(0, FEW))
    with pytest.raises(uo.InvalidTypeError, match="needs both"):
        uo.from_native(tx, weights)
    with pytest.raises(uo.InvalidTypeError, match="holds no settings"):
        uo.from_native(tx.init(weights), weights)
    with pytest.raises(uo.InvalidValueError, match="not what this transformation keeps"):
        uo.from_native(tx, weights, state=optax.sgd(0.1).init(weights))
    with pytest.raises(uo.InvalidValueError, match=r"'kernel' must have shape \(4, 6\)"):
        uo.from_native(tx, weights | {"kernel": weights["kernel"].T}, state=tx.init(weights))


def test_state_in_fewer_bits_is_refused():
    import jax.numpy as jnp
    import optax

    params = {"w": jnp.ones(2, jnp.float32)}
    for tx in optax.adamw(0.1, mu_dtype=jnp.bfloat16), optax.sgd(0.1, 0.9, accumulator_dtype=jnp.bfloat16):
        with pytest.raises(uo.UnsupportedError, match="mu_dtype"):
            uo.from_native(tx, params, state=tx.init(params))
