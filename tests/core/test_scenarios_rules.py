"""Faults that other optimizers have had in their formulas. Each expected value is worked out here."""

import itertools

import numpy as np
import pytest
from core_support import adam_each, advance, arrays, assert_close, assert_same, dense, gradients_like, train

import unifiedopt as uo
from unifiedopt.rules import RULES

START = arrays()


def test_adam_puts_epsilon_where_each_framework_does(backend):
    gradients = gradients_like(START, 4, scale=1e-3)
    after = adam_each(START, gradients, 0.1, epsilon=1e-3)
    before = {}
    for name, w in START.items():
        m = v = 0.0
        for t, g in enumerate((g[name] for g in gradients), 1):
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            w = w - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)
        before[name] = w
    assert np.abs(after["kernel"] - before["kernel"]).max() > 0.05
    for like, expected in {"torch": after, "paddle": after, "optax": after, "keras": before, "tf1": before}.items():
        assert_close(train(uo.Adam(0.1, epsilon=1e-3, like=like), START, gradients), expected)


@pytest.mark.parametrize("epsilon", [1e-3, 1.0])
def test_rmsprop_puts_epsilon_where_each_framework_does(backend, epsilon):
    g = gradients_like(START, 1, scale=0.1)[0]
    divisors = {
        "torch": lambda g: np.sqrt(0.1 * g**2) + epsilon,
        "keras": lambda g: np.sqrt(0.1 * g**2 + epsilon),
        "tf1": lambda g: np.sqrt(0.9 + 0.1 * g**2 + epsilon),
    }
    results = []
    for like, divisor in divisors.items():
        results.append(train(uo.RMSprop(1.0, rho=0.9, epsilon=epsilon, like=like), START, [g]))
        assert_close(results[-1], {name: w - g[name] / divisor(g[name]) for name, w in START.items()})
    assert all(np.abs(a["kernel"] - b["kernel"]).max() > 1e-3 for a, b in itertools.combinations(results, 2))


@pytest.mark.parametrize(
    ("like", "steps"), [(None, [1, 1.9, 0.271, 0.3439]), ("keras", [1, 1.9, 1.81, 1.729])], ids=["outside", "inside"]
)
def test_momentum_across_a_drop_of_the_rate(backend, like, steps):
    opt = uo.SGD(lambda step: 1.0 if step < 2 else 0.1, momentum=0.9, like=like)
    assert_close(train(opt, np.zeros(2), [np.ones(2)] * 4), np.full(2, -sum(steps)))


@pytest.mark.parametrize("like", [None, "optax"])
def test_amsgrad_takes_the_maximum_before_or_after_correction(backend, like):
    gradients = [10.0, 0.1, 0.1, 0.1]
    w = m = v = peak = 0.0
    for t, g in enumerate(gradients, 1):
        m, v, correction = 0.9 * m + 0.1 * g, 0.9 * v + 0.1 * g**2, 1 - 0.9**t
        peak = max(peak, v / correction if like else v)
        w -= 0.1 * m / correction / (np.sqrt(peak if like else peak / correction) + 1e-8)
    opt = uo.Adam(0.1, beta_2=0.9, amsgrad=True, like=like)
    assert_close(train(opt, np.array(0.0), map(np.array, gradients)), w)


def nadam_steps(gradients, momentum):
    m = v = 0.0
    product = 1.0
    for t, g in enumerate(gradients, 1):
        m, v, product = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, product * momentum(t)
        ahead = momentum(t + 1) * m / (1 - product * momentum(t + 1)) + (1 - momentum(t)) * g / (1 - product)
        yield -0.01 * ahead / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


NADAM_MOMENTA = {
    "torch": lambda t: 0.9 * (1 - 0.5 * 0.96 ** (0.004 * t)),
    "keras": lambda t: 0.9 * (1 - 0.5 * 0.96**t),
    "optax": lambda t: 0.9,
}


@pytest.mark.parametrize("like", NADAM_MOMENTA)
def test_nadam_follows_its_schedule_from_step_1_to_past_3000(backend, like):
    values = [0.5, 1.0, -0.25, 2.0]
    gradients = [uo.tensor(np.float32([value])) for value in values]
    expected = np.cumsum(list(nadam_steps(values * 775, NADAM_MOMENTA[like])))
    opt, weight = uo.Nadam(0.01, epsilon=1e-8, like=like), uo.variables(np.zeros(1, "float32"))
    for step, position in enumerate(expected):
        weight = opt.apply_gradients(gradients[step % 4], weight)
        if step < 10 or step % 100 == 99:
            np.testing.assert_allclose(uo.to_numpy(weight), [position], rtol=2e-5)


@pytest.mark.parametrize("beta_1", [0.9, 0.0])
@pytest.mark.parametrize("mode", ["l2", "decoupled", "unscaled"])
def test_decay_comes_before_the_step(backend, mode, beta_1):
    gradients = gradients_like(START, 3)

    def expected(name):
        w, m, v = START[name], 0.0, 0.0
        for t, g in enumerate((g[name] for g in gradients), 1):
            g = g + 0.5 * w if mode == "l2" else g
            m, v = beta_1 * m + (1 - beta_1) * g, 0.999 * v + 0.001 * g**2
            kept = {"l2": 1, "decoupled": 1 - 0.1 * 0.5, "unscaled": 1 - 0.5}[mode]
            w = kept * w - 0.1 * m / (1 - beta_1**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        return w

    opt = uo.Adam(0.1, beta_1, weight_decay=0.5, weight_decay_mode=mode)
    assert_close(train(opt, START, gradients), {name: expected(name) for name in START})


def test_decay_and_trust_ratio_are_excluded_separately(backend):
    start = arrays(kernel=3, bias=3, norm=3)
    g = gradients_like(start, 1)[0]
    patterns = {"exclude_from_weight_decay": ["bias"], "exclude_from_layer_adaptation": lambda name: name == "norm"}
    lamb, lars = {}, {}
    for name, w in start.items():
        decay, size = 0.0 if name == "bias" else 0.5, np.linalg.norm(w)
        u = g[name] / (np.abs(g[name]) + 1e-6) + decay * w
        lamb[name] = w - 0.1 * u * (1 if name == "norm" else size / np.linalg.norm(u))
        trust = 1 if name == "norm" else 0.001 * size / (np.linalg.norm(g[name]) + decay * size)
        lars[name] = w - 0.1 * trust * (g[name] + decay * w)
    assert_close(train(uo.Lamb(0.1, weight_decay=0.5, engine="ops", **patterns), start, [g]), lamb)
    assert_close(train(uo.LARS(0.1, weight_decay=0.5, engine="ops", **patterns), start, [g]), lars)


def test_a_trust_ratio_survives_zero_norms(backend):
    zero, one = np.zeros(3), np.ones(3)
    assert_close(train(uo.Lamb(0.1), zero, [one]), -0.1 * one / (1 + 1e-6))
    assert_close(train(uo.LARS(0.1, weight_decay=0.5), zero, [one, zero]), -(0.1 + 0.09 - 0.005) * one)
    for opt in uo.Lamb(0.1, weight_decay=0), uo.LARS(0.1):
        assert_same(train(opt, {"a": one, "b": zero}, [{"a": zero, "b": zero}]), {"a": one, "b": zero})


@pytest.mark.parametrize("sparse", [False, True])
def test_ftrl_keeps_pretrained_rows_that_have_had_no_gradient(backend, sparse):
    table, rows = START["kernel"], uo.SparseRows([1], np.ones((1, 3)))
    trained = train(uo.Ftrl(0.1, l1=0.01), table, [rows if sparse else dense(rows, 4)])
    assert_same(trained[[0, 2, 3]], table[[0, 2, 3]])
    z = 1 - (np.sqrt(1.1) - np.sqrt(0.1)) / 0.1 * table[1]
    assert_close(trained[1], (0.01 * np.sign(z) - z) * 0.1 / np.sqrt(1.1))


@pytest.mark.parametrize("name", list(RULES))
def test_a_warmup_from_rate_0_starts_by_changing_nothing(backend, name):
    engine = "auto" if name == "ftrl" else "ops"  # only Ftrl divides by the rate, and compiling all is slow
    opt = RULES[name](uo.schedules.Cosine(0.1, total_steps=9, warmup_steps=2), weight_decay=0.1, engine=engine)
    gradients = gradients_like(START, 2)
    weights = advance(opt, uo.variables(START), gradients[:1])
    assert_same(weights, START)
    moved = uo.to_numpy(advance(opt, weights, gradients[1:]))
    assert all(np.isfinite(moved[k]).all() and (moved[k] != START[k]).all() for k in START)


def test_unscaled_decay_acts_at_rate_0(backend):
    opt = uo.Adam(0.0, weight_decay=0.5, weight_decay_mode="unscaled")
    assert_same(train(opt, START, gradients_like(START, 1)), {name: w / 2 for name, w in START.items()})


def test_centered_rmsprop_survives_a_constant_gradient(backend):
    gradient = np.linspace(1, 300, 64, dtype="float32")
    trained = train(uo.RMSprop(0.001, rho=0.9, centered=True), np.zeros(64, "float32"), [gradient] * 500)
    assert np.isfinite(trained).all() and (trained < 0).all()
