"""Rules that users write: their slots, and what a compiled step could not follow."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from core_support import assert_close, refused, train

import unifiedopt as uo
from unifiedopt.adapters.math import Math
from unifiedopt.optimizer import Slot
from unifiedopt.program.tracer import Tracer


def rule(slots, update, **more):
    members = {"slots": staticmethod(lambda h: slots), "update": staticmethod(update)}
    return type("Custom", (uo.Optimizer,), members | more, enrol=False)


@pytest.mark.parametrize("name", ["average", "master", "accumulated", "weight", "gradient", "step", "two words"])
def test_a_slot_cannot_take_a_name_that_the_step_uses(name):
    opt, weight = rule({name: Slot()}, lambda xp, w, g, s, h: w - g)(), np.ones(2)
    with refused(ValueError, f"cannot call a slot '{name}'", opt, weight):
        opt.apply_gradients(np.ones(2), weight)


@pytest.mark.parametrize("engine", ["auto", "ops", "reference"])
@pytest.mark.parametrize("shape", [(), None])
def test_a_slot_that_holds_one_number(backend, engine, shape):
    def update(xp, w, g, s, h):
        s.total, s.last, s.number = s.total + xp.norm(g), w, h.t
        return w - g / s.total

    opt = rule({"total": Slot(1.0, shape), "last": Slot(), "number": Slot(shape=shape)}, update)(engine=engine)
    gradient = np.array([3.0, 4.0])
    assert_close(train(opt, np.zeros(2), [gradient] * 2), -gradient / 6 - gradient / 11)
    filled = np.ones(2 if shape is None else ())
    assert_close(opt.state()["weight"], {"total": 11 * filled, "last": -gradient / 6, "number": 2 * filled})


def test_a_slot_that_is_not_declared_or_gets_another_shape():
    def update(xp, w, g, s, h):
        s.m = g
        return w - g

    for slots, message in ({}, "does not declare"), ({"m": Slot(shape=())}, "shape"):
        weight = np.ones(2)
        with refused(ValueError, message, None, weight):
            rule(slots, update)().apply_gradients(np.ones(2), weight)


@pytest.mark.parametrize("noise", [random.random, lambda: np.random.random(2)], ids=["number", "array"])
def test_noise_is_refused_where_it_would_be_frozen_and_fresh_on_the_reference_engine(noise):
    noisy, weight = rule({}, lambda xp, w, g, s, h: g + noise()), np.zeros(2)
    with pytest.raises(uo.UnifiedOptError, match="engine='reference'"):
        noisy().apply_gradients(np.zeros(2), weight)
    opt = noisy(engine="reference")
    assert len({opt.apply_gradients(np.zeros(2), weight)[0] for _ in range(3)}) == 3


def by_value(xp, w, g, s, h):
    powers = g**2 + g**3 + abs(g) ** 0.5 + (1 + g * g) ** -1 + abs(g) ** 1.5 + 2**g + 0.5**h.t
    whole = xp.floor(20 * g) % 7 + xp.floor(20 * g) // -3 + h.t % 2 + (h.t * 49) // 49
    masks = (g > 0) * g + ((g > 0) & (w < 0.5)) * 2.0 + ((g > 1) | (h.t == 2)) * 3.0 + (h.t > 1) * g
    sums = xp.mean(g) + xp.sum(xp.square(g)) + xp.mean(g > 0)
    return w - h.lr * (powers + whole + masks + sums + xp.tanh(g) + xp.expm1(g) + xp.clip(g, -0.5, None))


def on_matrices(xp, w, g, s, h):
    blocks = xp.reshape(g, (2, -1, g.shape[-1]))
    means = xp.reshape(blocks - xp.mean(blocks, (0, -1), keepdims=True), h.shape) + xp.sum(g, 0) + xp.mean(g)
    return w - h.lr * xp.where(h.t % 2 == 0, xp.qr(g @ g.T + w @ xp.transpose(g)) @ g, means)


class PlainNumpy:
    """NumPy itself, but for the signs that `xp.qr` promises."""

    def __getattr__(self, name):
        return getattr(np, name)

    def qr(self, x):
        q, r = np.linalg.qr(x)
        return q * np.sign(np.diag(r))


@pytest.mark.parametrize("engine", ["auto", "ops"])
@pytest.mark.parametrize("update", [by_value, on_matrices])
def test_operations_mean_what_they_do_in_numpy(backend, engine, update):
    gradients = np.random.default_rng(0).normal(size=(4, 4, 5))
    start, *gradients = gradients
    expected = start
    for t, g in enumerate(gradients, 1):
        expected = update(PlainNumpy(), expected, g, None, type("h", (), {"t": t, "lr": 0.1, "shape": g.shape}))
    opt = rule({}, update, uses_shape=update is on_matrices)(0.1, engine=engine)
    assert_close(train(opt, start, gradients), expected)


def test_an_arm_that_is_not_chosen_does_not_run(monkeypatch):
    calls, qr = [], Math.qr
    monkeypatch.setattr(Math, "qr", lambda xp, x: calls.append(x) or qr(xp, x))
    train(rule({}, on_matrices, uses_shape=True)(engine="ops"), np.eye(4), [np.eye(4)] * 5)
    assert len(calls) == 2


@pytest.mark.parametrize("engine", ["auto", "ops", "reference"])
def test_a_lazy_weights_mean_spans_the_rows_that_have_a_gradient(engine):
    for more in {}, {"n": Slot(shape=())}:  # the second passes over the whole table
        opt = rule(more, lambda xp, w, g, s, h: w - xp.mean(g + 1) * g)(lazy=True, engine=engine)
        new = opt.apply_gradients(uo.SparseRows(np.array([1]), np.array([[1.0, 3.0]])), np.zeros((3, 2)))
        assert new.tolist() == [[0, 0], [-3, -9], [0, 0]]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda xp, g, h: xp.sqr(g), "did you mean xp.sqrt"),
        (lambda xp, g, h: xp.linalg.svd(g), "no xp.linalg; docs/writing-a-rule.md"),
        (lambda xp, g, h: g.mean(), r"write xp.mean\(x\)"),
        (lambda xp, g, h: g[0], "cannot index"),
        (lambda xp, g, h: g * math.sqrt(h.t), "in place of math's"),
        (lambda xp, g, h: np.sqrt(g), "writing-a-rule"),
        (lambda xp, g, h: np.mean(g), "xp"),
        (lambda xp, g, h: g if h.t > 1 else -g, "cannot branch"),
        (lambda xp, g, h: g * max(h.t, 2), "cannot branch"),
        (lambda xp, g, h: g * ~(g > 0), "no ~"),
        (lambda xp, g, h: g.T, "uses_shape"),
        (lambda xp, g, h: xp.mean(g, 0), "uses_shape"),
        (lambda xp, g, h: xp.maximum(g), "takes 2"),
        (lambda xp, g, h: xp.norm(g, axis=1), "axis"),
        (lambda xp, g, h: h.betta * g, "h.betta"),
    ],
)
def test_what_a_rule_cannot_use_is_named(formula, message):
    weight = np.ones((2, 3))
    with refused(uo.RuleError, message, None, weight):
        rule({}, lambda xp, w, g, s, h: w - formula(xp, g, h))().apply_gradients(np.ones((2, 3)), weight)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda xp, w, g: w - g @ g, r"matmul does not fit the shapes \(2, 3\), \(2, 3\)"),
        (lambda xp, w, g: w - xp.reshape(g, (4, -1)), "reshape does not fit"),
        (lambda xp, w, g: w - g.T, "subtract does not fit"),
        (lambda xp, w, g: w - xp.sum(g, 2), "axis 2"),
        (lambda xp, w, g: g.T, r"weight the shape \(3, 2\)"),
        (lambda xp, w, g: None, "must return the new weight"),
    ],
)
def test_a_shape_that_does_not_fit_is_refused(formula, message):
    weight = np.ones((2, 3))
    with refused(uo.UnifiedOptError, message, None, weight):
        rule({}, lambda xp, w, g, s, h: formula(xp, w, g), uses_shape=True)().apply_gradients(np.ones((2, 3)), weight)


def test_the_page_lists_every_function():
    page = (Path(__file__).parents[2] / "docs" / "writing-a-rule.md").read_text("utf-8")
    assert [name for name in Tracer.OFFERED if f"`xp.{name}" not in page] == []
