"""A small run with given gradients, so that any two ways of doing it can be compared."""

import ml_dtypes  # noqa: F401
import numpy as np

import unifiedopt as uo

SHAPES = {"kernel": (4, 3), "bias": (3,), "table": (5, 2), "scale": ()}


def arrays(seed, dtype="float64", size=1.0):
    random = np.random.default_rng(seed)
    return {name: np.asarray(size * random.normal(size=shape)).astype(dtype) for name, shape in SHAPES.items()}


def start(dtype="float64", seed=1000):
    return uo.variables(arrays(seed, dtype))


def gradients(step, dtype="float64"):
    return {name: uo.tensor(value) for name, value in arrays(step, dtype, 0.1).items()}


def train(opt, weights, steps, dtype="float64"):
    for step in steps:
        weights = opt.apply_gradients(gradients(step, dtype), weights)
    return weights


def busy_adam(engine="ops", **options):
    """Uses every kind of state: a schedule, groups, patterns, averages and accumulation."""
    return uo.AdamW(
        **{
            "learning_rate": uo.schedules.Cosine(0.1, 8, warmup_steps=2, warmup_learning_rate=0.01),
            "epsilon": 1e-3,
            "weight_decay": 0.3,
            "exclude_from_weight_decay": "bias",
            "global_clip_norm": 0.3,
            "ema_decay": 0.8,
            "accumulate_steps": 3,
            "groups": [uo.Group("table", uo.Adagrad(0.2))],
            "engine": engine,
        }
        | options
    )


def outcome(opt, weights):
    """All that a run has come to, as arrays by name."""
    state = {f"{name}:{slot}": v for name, slots in opt.state().items() for slot, v in slots.items()}
    counters = {"counters": np.array([opt.step_count, opt.skipped_steps])}
    return (
        {name: v for name, v in state.items() if not name.endswith(":accumulated") or v.any()}
        | counters
        | uo.to_numpy(weights)
    )


def assert_identical(got, wanted):
    assert got.keys() == wanted.keys()
    for name, value in wanted.items():
        assert (got[name].dtype, got[name].shape) == (value.dtype, value.shape), name
        assert got[name].tobytes() == value.tobytes(), name


def assert_conforms(got, wanted, first, bound=1e-10):
    """The conformance bound: the error as a share of how far the weight has moved."""
    for name, value in first.items():
        moved = np.abs(wanted[name] - value).max()
        assert np.abs(got[name] - wanted[name]).max() <= bound * moved, name
