"""`clip_after_decay`, and a `clip_value` with two limits."""

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.engine import NUMBA

START = {"kernel": np.array([[1.0, -2.0], [0.5, 3.0], [-1.0, 1.0]]), "bias": np.array([4.0, -1.0])}
GRADIENTS = {"kernel": np.array([[0.3, -0.1], [0.0, 0.0], [2.0, 0.4]]), "bias": np.array([-3.0, 0.2])}
OPTIONS = {"weight_decay": 0.5, "exclude_from_weight_decay": "bias", "clip_after_decay": True}
CLIPS = {"clip_value": (-0.8, 1.2), "global_clip_norm": 1.0}


def by_hand(steps, rows=1.0):
    weights = dict(START)
    for _ in range(steps):
        decayed = GRADIENTS | {"kernel": rows * (GRADIENTS["kernel"] + 0.5 * weights["kernel"])}
        clipped = {name: np.clip(g, -0.8, 1.2) for name, g in decayed.items()}
        norm = np.sqrt(sum((g**2).sum() for g in clipped.values()))
        weights = {name: weights[name] - 0.5 * clipped[name] / max(norm, 1) for name in weights}
    return weights


def check(opt, wanted, calls=2, wrap=lambda step: step, dtype=np.float32, bound=1e-6):
    weights = uo.variables({name: value.astype(dtype) for name, value in START.items()})
    gradients = {name: uo.tensor(value.astype(dtype)) for name, value in GRADIENTS.items()}
    step = wrap(lambda weights: opt.apply_gradients(gradients, weights))
    for _ in range(calls):
        new = step(weights)
        weights = weights if new is None else new
    for name, value in uo.to_numpy(weights).items():
        np.testing.assert_allclose(value, wanted[name], atol=bound)


@pytest.mark.parametrize("engine", ["fused", "ops", "native", "reference"])
def test_the_decay_is_clipped_and_measured_with_the_gradient(backend, engine):
    check(uo.SGD(0.5, engine=engine, **OPTIONS, **CLIPS), by_hand(2))


def test_only_the_present_rows_of_a_lazy_weight_are_measured(backend):
    check(uo.SGD(0.5, lazy="kernel", **OPTIONS, **CLIPS), by_hand(2, np.array([[1], [0], [1]])))


def test_half_precision_decays_from_the_full_value_once_in_a_window(backend):
    check(uo.SGD(0.5, accumulate_steps=2, **OPTIONS, **CLIPS), by_hand(2), calls=4, dtype=np.float16, bound=3e-3)


@pytest.mark.backend("tensorflow")
def test_inside_tf_function():
    import tensorflow as tf

    uo.set_backend("tensorflow")
    check(uo.SGD(0.5, **OPTIONS, **CLIPS), by_hand(2), wrap=lambda step: tf.function(lambda w: step(w) and None))


@pytest.mark.backend("torch")
def test_on_torchs_lists(monkeypatch):
    from unifiedopt_backends.torch.foreach import ForeachRunner

    monkeypatch.setattr(registry.load("torch"), "engines", lambda device: [ForeachRunner])
    monkeypatch.setattr(NUMBA, "takes", lambda *_: False)
    uo.set_backend("torch")
    check(opt := uo.SGD(0.5, **OPTIONS, **CLIPS), by_hand(2))
    assert opt.kernels_in_use == ["foreach"]


@pytest.mark.parametrize("rule", [uo.LARS, uo.Lamb, uo.AdamW])
def test_the_order_is_nothing_where_no_limit_is_reached(rule):
    def step(**options):
        opt = rule(0.1, weight_decay=0.5, clip_norm=100.0, engine="ops", **options)
        return opt.apply_gradients(GRADIENTS["kernel"], START["kernel"].copy())

    np.testing.assert_allclose(step(clip_after_decay=True), step(), rtol=1e-12)


def test_two_limits_are_checked_and_stored():
    assert uo.SGD(clip_value=[-2, 2]).clip_value == 2
    assert uo.from_config(uo.SGD(clip_value=(0, 2)).to_config()).clip_value == (0, 2)
    for bad in (2, 1), (1, 1), (0, float("inf")), (0, 1, 2), ("a", 1):
        with pytest.raises(uo.UnifiedOptError, match="clip_value"):
            uo.SGD(clip_value=bad)
