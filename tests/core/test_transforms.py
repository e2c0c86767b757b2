"""Rates, clipping, decay patterns, groups, averages, accumulation and skipping."""

import warnings

import numpy as np
import pytest
from core_support import (
    adam,
    adam_each,
    advance,
    arrays,
    assert_close,
    assert_same,
    gradients_like,
    refused,
    tensors,
    train,
)

import unifiedopt as uo

START = arrays()


def norm(gradients):
    return np.sqrt(sum((g**2).sum() for g in gradients.values()))


def test_the_first_update_reads_the_rate_at_step_0(backend):
    for rate in uo.schedules.Exponential(1.0, 1, 0.5), lambda step: 0.5**step:
        opt = uo.SGD(rate)
        assert_same(train(opt, np.zeros(1), [np.ones(1)] * 3), [-1.75])
        assert (opt.step_count, opt.learning_rate_at(3)) == (3, 0.125)


def test_a_rate_for_each_weight(backend):
    opt = uo.SGD(lambda name, step: (step + 1) * {"kernel": 1.0, "bias": 10.0}[name])
    ones = {name: np.ones_like(w) for name, w in START.items()}
    assert_close(train(opt, START, [ones] * 2), {"kernel": START["kernel"] - 3, "bias": START["bias"] - 30})
    assert opt.learning_rate_at(2, "bias") == 30


def test_transforms_run_in_their_stated_order_and_leave_the_gradients_alone(backend):
    g = gradients_like(START, 1)[0]
    limited = {name: np.clip(3 * value, -2, 2) for name, value in g.items()}
    limited = {name: value * min(1, 4 / np.linalg.norm(value)) for name, value in limited.items()}
    assert norm(limited) > 2 and np.linalg.norm(limited["bias"]) < 4 - 1e-9 < np.linalg.norm(limited["kernel"])
    expected = {name: w - 0.1 * (limited[name] * 2 / norm(limited) + 0.5 * w) for name, w in START.items()}
    for engine in "auto", "native", "reference":
        options = {"gradient_scale": 3, "clip_value": 2, "clip_norm": 4, "global_clip_norm": 2, "ema_decay": 0.75}
        opt, given = uo.SGD(0.1, weight_decay=0.5, engine=engine, **options), tensors(g)
        assert_close(opt.apply_gradients(given, uo.variables(START)), expected)
        assert_close(opt.averages(), {name: 0.75 * w + 0.25 * expected[name] for name, w in START.items()})
        assert opt.global_norm == pytest.approx(norm(limited), rel=1e-12)
        assert_same(given, g)


def test_the_global_norm_is_measured_only_on_request(backend):
    gradients = gradients_like(START, 2)
    plain, tracking = uo.SGD(), uo.SGD(track_global_norm=True)
    assert tracking.global_norm is None
    assert_same(train(tracking, START, gradients), train(plain, START, gradients))
    assert plain.global_norm is None and tracking.global_norm == pytest.approx(norm(gradients[1]), rel=1e-12)


@pytest.mark.parametrize(
    ("options", "decayed"),
    [
        ({}, "ab ac bc"),
        ({"exclude_from_weight_decay": "ab"}, "ac bc"),
        ({"exclude_from_weight_decay": ["^b", lambda name: name == "ab"]}, "ac"),
        ({"include_in_weight_decay": "^a"}, "ab ac"),
        ({"include_in_weight_decay": "ac", "exclude_from_weight_decay": "^a"}, "ac bc"),
    ],
)
def test_patterns_choose_what_decays(options, decayed):
    start = dict.fromkeys(["ab", "ac", "bc"], np.ones(1))
    trained = train(uo.SGD(1.0, weight_decay=0.5, **options), start, [dict.fromkeys(start, np.zeros(1))])
    assert_same(trained, {name: [0.5 if name in decayed else 1.0] for name in start})


@pytest.mark.parametrize("accumulate_steps", [1, 2])
@pytest.mark.parametrize(
    "options",
    [{name: "gamma"} for name in ("exclude_from_weight_decay", "exclude_from_layer_adaptation", "lazy")]
    + [{"groups": [uo.Group("gamma", frozen=True)]}],
)
def test_a_pattern_that_matches_nothing_warns_once(options, accumulate_steps):
    opt = uo.Lamb(engine="ops", accumulate_steps=accumulate_steps, **options)
    with pytest.warns(uo.UnifiedOptWarning, match="'gamma' matches no weight.*'kernel', 'bias'") as caught:
        train(opt, START, gradients_like(START, 4))
    assert [warning.filename.endswith("core_support.py") for warning in caught] == [True]


def test_a_pattern_that_matches_does_not_warn():
    with warnings.catch_warnings(action="error"):
        train(uo.AdamW(exclude_from_weight_decay="bias"), START, gradients_like(START, 1))


def test_a_group_rate_is_absolute_and_a_multiplier_is_not(backend):
    start = arrays(own=3, scaled=3, frozen=3, rest=3)
    gradients = gradients_like(start, 3)
    groups = [
        uo.Group("own", learning_rate=0.3, beta_1=0.5, weight_decay=0),
        uo.Group("scaled", learning_rate_multiplier=0.3, weight_decay=0),
        {"match": "frozen", "frozen": True},
    ]
    opt = uo.Adam(0.1, weight_decay=0.5, weight_decay_mode="unscaled", groups=groups)
    columns = {name: [g[name] for g in gradients] for name in start}
    path = [adam(0.0, columns["rest"][:steps], 0.1) for steps in range(4)]
    expected = {
        "own": adam(start["own"], columns["own"], 0.3, beta_1=0.5),
        "scaled": adam(start["scaled"], columns["scaled"], 0.03),
        "frozen": start["frozen"],
        "rest": start["rest"] / 8 + sum((path[t] - path[t - 1]) * 0.5 ** (3 - t) for t in (1, 2, 3)),
    }
    assert_close(train(opt, start, gradients), expected)
    assert [opt.learning_rate_at(0, name) for name in ("own", "scaled", "rest")] == [0.3, 0.03, 0.1]
    assert "frozen" not in opt.state()


def test_one_norm_and_one_count_span_groups_with_their_own_optimizers(backend):
    gradients = gradients_like(START, 3)
    clipped = [{name: value / norm(g) for name, value in g.items()} for g in gradients]
    opt = uo.Adam(0.1, global_clip_norm=1, groups=[uo.Group("bias", uo.SGD(lambda step: step + 1.0))])
    bias = START["bias"] - sum(rate * g["bias"] for rate, g in enumerate(clipped, 1))
    assert_close(train(opt, START, gradients), adam_each(START, clipped, 0.1) | {"bias": bias})
    assert opt.step_count == 3


@pytest.mark.parametrize(
    ("options", "first", "decays"),
    [
        ({}, 8.0, [0.5] * 4),
        ({"ema_init": "zero"}, 0.0, [0.5] * 4),
        ({"ema_warmup": True}, 8.0, [2 / 11, 3 / 12, 4 / 13, 5 / 14]),
        ({"ema_start_step": 2}, 8.0, [0, 0.5, 0.5, 0.5]),
    ],
)
def test_moving_averages(backend, options, first, decays):
    opt, weight, expected = uo.SGD(1.0, ema_decay=0.5, **options), uo.variables([8.0]), first
    for value, decay in zip([7, 6, 5, 4], decays):
        weight = advance(opt, weight, [np.ones(1)])
        expected = decay * expected + (1 - decay) * value
        assert_close(opt.averages(), {"weight": [expected]})


def test_averages_are_swapped_in_and_always_out(backend):
    opt, gradients = uo.Adam(0.1, ema_decay=0.5), gradients_like(START, 3)
    weights = advance(opt, uo.variables(START), gradients[:1])
    trained, kept = uo.to_numpy(weights), opt.averages()
    halfway = {name: (START[name] + trained[name]) / 2 for name in START}
    with pytest.raises(KeyboardInterrupt), opt.averaged(weights) as averaged:
        assert_close(averaged, halfway)
        if backend not in ("jax", "mlx"):
            with refused(RuntimeError, "hold their averages", opt, weights):
                advance(opt, weights, gradients)
        raise KeyboardInterrupt
    assert_same(weights, trained)
    assert_close(advance(opt, weights, gradients[1:]), adam_each(START, gradients, 0.1))
    assert_close(kept, halfway)


def test_three_batches_of_4_equal_one_of_12(backend):
    data = arrays(x=(3, 12, 4), y=(3, 12, 3))

    def loss(w, x, y):
        return uo.ops.mean((uo.ops.matmul(x, w["kernel"]) + w["bias"] - y) ** 2)

    def run(parts):
        rate = uo.schedules.Exponential(0.1, 1, 0.5)
        opt = uo.AdamW(rate, epsilon=0.1, weight_decay=0.5, global_clip_norm=1, ema_decay=0.5, accumulate_steps=parts)
        weights = uo.variables(START)
        for x, y in zip(data["x"].reshape(-1, 12 // parts, 4), data["y"].reshape(-1, 12 // parts, 3)):
            weights = opt.apply_gradients(opt.gradient(loss, weights, uo.tensor(x), uo.tensor(y)))
        return uo.to_numpy({"w": weights, "mean": opt.averages(), "norm": opt.global_norm, "steps": opt.step_count})

    assert_close(run(3), run(1))


def test_accumulation_moves_nothing_in_between_and_counts_none_as_zero(backend):
    opt, (a, b) = uo.SGD(1.0, accumulate_steps=2), gradients_like(START, 2)
    weights = advance(opt, uo.variables(START), [a])
    assert_same(weights, START)
    assert opt.step_count == 0
    weights = advance(opt, weights, [b | {"bias": None}])
    expected = {"kernel": START["kernel"] - (a["kernel"] + b["kernel"]) / 2, "bias": START["bias"] - a["bias"] / 2}
    assert_close(weights, expected)


def test_a_weight_that_the_last_call_of_a_window_leaves_out_is_not_forgotten(backend):
    opt, (a, b) = uo.SGD(1.0, accumulate_steps=2), gradients_like(START, 2)
    weights = advance(opt, uo.variables(START), [a])
    if backend in ("jax", "mlx"):
        with refused(ValueError, "'bias' has accumulated gradients", opt, weights):
            advance(opt, {"kernel": weights["kernel"]}, [{"kernel": b["kernel"]}])
    else:
        advance(opt, {"kernel": weights["kernel"]}, [{"kernel": b["kernel"]}])
        assert_close(weights["bias"], START["bias"] - a["bias"] / 2)


@pytest.mark.parametrize("options", [{}, {"clip_value": 50, "clip_norm": 50}, {"accumulate_steps": 2}], ids=str)
def test_a_nonfinite_update_is_skipped_and_counted(backend, options):
    gradients, repeats = gradients_like(START, 4), options.get("accumulate_steps", 1)
    gradients[1]["bias"][0], gradients[3]["kernel"][0, 0] = np.nan, np.inf
    opt = uo.Adam(0.1, skip_nonfinite=True, **options)
    trained = train(opt, START, [g for g in gradients for _ in range(repeats)])
    assert_close(trained, adam_each(START, gradients[::2], 0.1))
    assert (opt.step_count, opt.skipped_steps) == (2, 2)


def test_without_skipping_a_nan_is_not_hidden(backend):
    for options in {}, {"clip_value": 1}, {"clip_norm": 1}, {"global_clip_norm": 1}:
        assert np.isnan(train(uo.SGD(0.1, **options), np.ones(2), [np.array([np.nan, 1])])[0])


def test_a_large_finite_float32_gradient_is_clipped(backend):
    opt = uo.SGD(1.0, global_clip_norm=5, skip_nonfinite=True)
    assert_close(train(opt, np.zeros(2, "float32"), [np.float32([3e18, 4e18])]), [-3, -4], 1e-6)
    assert opt.skipped_steps == 0


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_options_change_in_mid_run(backend, engine):
    opt, weight = uo.SGD(1.0, engine=engine), uo.variables([0.0])
    changes = [
        ({}, -1.0),
        ({"learning_rate": 0.5}, -1.5),
        ({"momentum": 0.5}, -2.0),  # b = 1
        ({"momentum": 0.25, "learning_rate": lambda step: step - 1.0}, -4.5),  # b = 1.25
        ({"weight_decay": 0.5, "learning_rate": 1.0}, -3.5625),  # b = 0.3125 + 1 − 2.25
        ({"weight_decay": 0.0, "clip_value": 0.5, "engine": "reference"}, -3.828125),  # b = −0.234375 + 0.5
        ({"groups": [uo.Group("weight", frozen=True)]}, -3.828125),
        ({"groups": [], "momentum": 0.0, "accumulate_steps": 2, "engine": engine}, -3.828125),
        ({}, -4.328125),
    ]
    for options, expected in changes:
        for name, value in options.items():
            setattr(opt, name, value)
        weight = advance(opt, weight, [np.ones(1)])
        assert_close(weight, [expected])


def test_a_group_changes_in_mid_run(backend):
    opt, ones = uo.SGD(1.0, groups=[uo.Group("a", learning_rate=2.0)]), dict.fromkeys("ab", np.ones(1))
    weights = advance(opt, uo.variables({"a": [0.0], "b": [0.0]}), [ones])
    opt.learning_rate = 10.0
    weights = advance(opt, weights, [ones])
    opt.set_group(0, learning_rate=100.0)
    assert_same(advance(opt, weights, [ones]), {"a": [-104], "b": [-21]})


def test_state_that_an_option_no_longer_needs_does_not_come_back(backend):
    opt, one = uo.SGD(1.0, momentum=0.5, ema_decay=0.5), [np.ones(1)]
    weight = advance(opt, uo.variables([0.0]), one)
    opt.momentum, opt.ema_decay = 0.0, None
    weight = advance(opt, weight, one)
    opt.momentum, opt.ema_decay = 0.5, 0.5
    assert_same(advance(opt, weight, one), [-3])
    assert_same(opt.averages(), {"weight": [-2.5]})


def test_the_rate_of_a_frozen_weight_is_0_and_a_built_in_serves_as_a_rate():
    opt = uo.SGD([0.5, 0.25].__getitem__, groups=[uo.Group("stem", frozen=True)])
    assert [opt.learning_rate_at(1, name) for name in (None, "head", "stem")] == [0.25, 0.25, 0]
