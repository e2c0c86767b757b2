"""Rules that users write: their slots, and what a compiled step could not follow."""

import random

import numpy as np
import pytest
from core_support import assert_close, refused, train

import unifiedopt as uo
from unifiedopt.optimizer import Slot


def rule(slots, update):
    members = {"slots": staticmethod(lambda h: slots), "update": staticmethod(update)}
    return type("Custom", (uo.Optimizer,), members, enrol=False)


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
