"""The step inside `tf.function`, with and without XLA, against the reference engine on NumPy."""

import copy
import pickle

import numpy as np
import pytest
from core_support import adam_each, advance, arrays, assert_close, assert_same, gradients_like, refused, tensors, train

import unifiedopt as uo
from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("tensorflow")
either = pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
START = arrays(table=(6, 3), bias=3)
GRADIENTS = gradients_like(START, 6)
RATE = uo.schedules.Cosine(0.1, total_steps=8, warmup_steps=2, warmup_learning_rate=0.01)


@pytest.fixture
def tf():
    import tensorflow

    uo.set_backend("tensorflow")
    return tensorflow


def traced(tf, opt, weights, xla):
    return tf.function(lambda g: opt.apply_gradients(g, weights) and None, jit_compile=xla, autograph=False)


def assert_as_reference(opt, weights, start, gradients, tolerance=1e-11):
    with uo.use_backend("numpy"):
        twin = type(opt)(**opt.given | {"engine": "reference"})
        assert_close(weights, train(twin, start, gradients), tolerance)
    assert (opt.step_count, opt.skipped_steps) == (twin.step_count, twin.skipped_steps)
    assert opt.global_norm == (twin.global_norm and pytest.approx(twin.global_norm, rel=tolerance))
    if opt.ema_decay:
        assert_close(opt.averages(), twin.averages(), tolerance)


@either
def test_every_rule_follows_a_schedule_in_one_trace(tf, xla):
    start = arrays(**dict.fromkeys(RULES, (3, 2)))
    groups = [uo.Group(f"^{name}$", rule(RATE, weight_decay=0.1)) for name, rule in RULES.items()]
    opt, weights, gradients = uo.SGD(groups=groups), uo.variables(start), gradients_like(start, 7)
    step = traced(tf, opt, weights, xla)
    for gradient in gradients:
        step(tensors(gradient))
    assert step.experimental_get_tracing_count() <= 2  # TensorFlow traces twice when the first trace makes variables
    assert_as_reference(opt, weights, start, gradients)


@either
@pytest.mark.parametrize(
    "options",
    [
        {"clip_value": 1, "clip_norm": 2, "global_clip_norm": 2, "ema_decay": 0.9, "ema_warmup": True},
        {"skip_nonfinite": True, "ema_decay": 0.5, "ema_start_step": 2},
        {"accumulate_steps": 2, "skip_nonfinite": True, "global_clip_norm": 1, "ema_decay": 0.5},
    ],
    ids=["clip", "skip", "accumulate"],
)
def test_transforms_and_eager_steps_in_between(tf, xla, options):
    gradients = gradients_like(START, 10)
    if "skip_nonfinite" in options:
        gradients[2]["bias"][0] = gradients[6]["table"][0, 0] = np.nan
    opt, weights = uo.AdamW(RATE, **options), uo.variables(START)
    step = traced(tf, opt, weights, xla)
    for number, gradient in enumerate(map(tensors, gradients)):
        opt.apply_gradients(gradient, weights) if number in (0, 5, 6) else step(gradient)
    assert_as_reference(opt, weights, START, gradients)


@either
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, "float64"),
        ({"lazy": True, "ema_decay": 0.5}, "float64"),
        ({"lazy": "table", "accumulate_steps": 2}, "float64"),
        ({"lazy": True}, "float16"),
    ],
)
def test_sparse_and_lazy(tf, xla, options, dtype):
    start = {"table": START["table"].astype(dtype)}
    opt, weights = uo.AdamW(RATE, global_clip_norm=1, **options), uo.variables(start)

    @tf.function(jit_compile=xla, autograph=False)
    def step(ids, values):
        loss = lambda w: uo.ops.sum(uo.ops.embedding(w["table"], ids) * values)  # noqa: E731
        opt.apply_gradients(opt.gradient(loss, weights))

    ids, values = [[4, 1, 4], [0, 0, 0], [5, 2, 1], [1, 1, 2]], arrays(dtype=dtype, v=(4, 3, 3))["v"]
    for batch in zip(ids, values):
        step(*map(uo.tensor, batch))
    gradients = [{"table": uo.SparseRows(*batch)} for batch in zip(ids, values)]
    assert_as_reference(opt, weights, start, gradients, 1e-11 if dtype == "float64" else 1e-3)


@either
@pytest.mark.parametrize("options", [{"lazy": True}, {"accumulate_steps": 2}], ids=str)
def test_a_row_out_of_range_changes_nothing(tf, xla, options):
    opt, weights = uo.SGD(1.0, **options), uo.variables(START)

    def step(ids):
        opt.apply_gradients(tensors(GRADIENTS[0]) | {"table": uo.SparseRows(ids, uo.tensor(np.ones((2, 3))))}, weights)

    compiled = tf.function(step, jit_compile=xla, autograph=False)
    for _ in range(2):
        if xla:  # it cannot raise
            compiled(tf.constant([1, 6]))
        else:
            with pytest.raises(tf.errors.InvalidArgumentError, match="outside"):
                compiled(tf.constant([1, 6]))
    with refused(IndexError, "row 6", opt, weights):
        step(tf.constant([1, 6]))
    assert_same(weights, START)
    assert (opt.step_count, opt.skipped_steps) == (0, 2 if xla else 0)


@either
def test_a_rate_set_by_hand_reaches_the_trace(tf, xla):
    opt = uo.SGD(1.0, groups=[uo.Group("a", learning_rate=2.0), uo.Group("b", learning_rate_multiplier=0.5)])
    weights, ones = uo.variables(dict.fromkeys("abc", [0.0])), tensors(dict.fromkeys("abc", [1.0]))
    step = traced(tf, opt, weights, xla)
    step(ones)
    traces = step.experimental_get_tracing_count()
    opt.learning_rate = 10.0
    step(ones)
    opt.set_group(0, learning_rate=100.0)
    opt.learning_rate = 1.0
    step(ones)
    assert_same(weights, {"a": [-104], "b": [-6], "c": [-12]})
    assert step.experimental_get_tracing_count() == traces


def test_a_change_that_cannot_reach_the_trace_is_refused(tf):
    opt, weights = uo.Adam(0.1), uo.variables(START)
    step = traced(tf, opt, weights, False)
    step(tensors(GRADIENTS[0]))
    for name, value in {"learning_rate": RATE, "beta_1": 0.5, "amsgrad": True, "accumulate_steps": 2}.items():
        with refused(RuntimeError, name, opt, weights):
            setattr(opt, name, value)
    opt.learning_rate = 0.0
    step(tensors(GRADIENTS[1]))
    assert_close(weights, adam_each(START, GRADIENTS[:1], 0.1))


def test_a_rate_cannot_be_set_from_inside_a_trace(tf):
    opt, weights = uo.SGD(1.0), uo.variables(START)
    with refused(TypeError, "learning_rate", opt, weights):
        tf.function(lambda rate: setattr(opt, "learning_rate", rate), autograph=False)(tf.constant(0.5))


@pytest.mark.parametrize("autograph", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": lambda step: 0.1}, "uo.schedules"),
        ({"learning_rate": lambda step: 0.1, "accumulate_steps": 2}, "uo.schedules"),
        ({"engine": "reference"}, "cannot be traced"),
    ],
)
def test_what_cannot_be_traced_is_refused_and_still_runs_eagerly(tf, options, message, autograph):
    opt, weights = uo.Adam(**{"learning_rate": 0.1} | options), uo.variables(START)
    with refused(RuntimeError, message, opt, weights):
        tf.function(lambda g: opt.apply_gradients(g, weights), autograph=autograph)(tensors(GRADIENTS[0]))
    advance(opt, weights, GRADIENTS[:1] * opt.accumulate_steps)
    assert_close(weights, adam_each(START, GRADIENTS[:1], 0.1))


@either
def test_a_whole_loop_with_autograph_and_a_recorded_loss(tf, xla):
    opt, weights = uo.Adam(0.1), uo.variables(START)

    @tf.function(jit_compile=xla)
    def loop(factors):
        for step in tf.range(len(GRADIENTS)):
            with opt.record():
                loss = sum(tf.reduce_sum(weights[name] * factors[name][step]) for name in START)
            opt.apply_gradients(opt.gradient(loss, weights))

    loop({name: tf.constant(np.stack([g[name] for g in GRADIENTS])) for name in START})
    assert_close(weights, adam_each(START, GRADIENTS, 0.1))


def test_autograph_converts_the_loss_function(tf):
    def loss(weight):
        if weight > 0:
            return weight * weight
        return -weight

    opt, weight = uo.SGD(1.0), uo.variables(3.0)
    step = tf.function(lambda: opt.apply_gradients(opt.gradient(loss, weight)))
    assert [float(step()) for _ in range(2)] == [-3, -2]


def test_two_traces_share_one_optimizer_and_open_shapes_are_checked(tf):
    opt, weights = uo.Adam(0.1), uo.variables(START)
    steps = {
        name: tf.function(lambda g, w=w: opt.apply_gradients(g, w), [tf.TensorSpec(None, tf.float64)], autograph=False)
        for name, w in weights.items()
    }
    for gradient in GRADIENTS:
        for name, step in steps.items():
            step(gradient[name])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Shape"):
        steps["bias"](np.ones(1))
    assert_close(weights, adam_each(START, GRADIENTS, 0.1))


def test_traces_that_accumulate_for_different_weights_are_refused(tf):
    opt, weights = uo.SGD(accumulate_steps=2), uo.variables(START)
    step = traced(tf, opt, weights, False)
    step(tensors(GRADIENTS[0] | {"bias": None}))
    with refused(RuntimeError, "same weights in every call", opt, weights):
        step(tensors(GRADIENTS[0]))


def test_a_trace_reads_the_count_and_the_norm(tf):
    opt, weight = uo.SGD(global_clip_norm=1), uo.variables([0.0, 0.0])

    @tf.function(autograph=False)
    def step(gradient):
        opt.apply_gradients(gradient, weight)
        return opt.step_count, opt.skipped_steps, opt.global_norm

    step.get_concrete_function(uo.tensor([3.0, 4.0]))
    assert opt.global_norm is None
    assert [[float(x) for x in step(uo.tensor([3.0 * k, 4 * k]))] for k in (1, 2)] == [[1, 0, 5], [2, 0, 10]]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_traced_optimizer_is_copied(tf, duplicate):
    opt, weights = uo.Adam(0.1), uo.variables(START)
    traced(tf, opt, weights, False)(tensors(GRADIENTS[0]))
    for twin, twins in duplicate((opt, weights)), (opt, weights):
        assert_close(advance(twin, twins, GRADIENTS[1:3]), adam_each(START, GRADIENTS[:3], 0.1))
