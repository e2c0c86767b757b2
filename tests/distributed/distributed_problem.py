"""One small model for every distributed test, and what one process makes of it on the whole batch."""

import functools

import numpy as np

import unifiedopt as uo

STEPS, BATCH = 5, 8
# Odd lengths give uneven shards, and "w" and "b" leave the second worker with none at all.
SHAPES = {"table": (11, 4), "w": (1, 5), "b": (1,), "hidden.w": (5, 4), "hidden.b": (5,)}

CASES = {
    "adamw": lambda **more: uo.AdamW(0.05, weight_decay=0.1, **more),
    "global_clip": lambda **more: uo.Momentum(0.1, global_clip_norm=0.3, ema_decay=0.5, **more),
    "clip_norm": lambda **more: uo.SGD(0.1, clip_norm=0.2, global_clip_norm=0.3, **more),
    "lamb": lambda **more: uo.Lamb(uo.schedules.Cosine(0.1, 10), exclude_from_layer_adaptation=["hidden.b"], **more),
    "lars": lambda **more: uo.LARS(0.5, trust_coefficient=0.1, weight_decay=0.1, global_clip_norm=0.3, **more),
    "adafactor": lambda **more: uo.Adafactor(0.05, **more),
    "muon": lambda **more: uo.Muon(0.05, routing="rank", global_clip_norm=0.3, **more),
    "normuon": lambda **more: uo.Muon(0.05, normuon=True, routing="rank", cautious=True, **more),
    "soap": lambda **more: uo.SOAP(0.05, precondition_frequency=5, precondition_1d=True, epsilon=1e-3, **more),
    "prodigy": lambda **more: uo.Prodigy(d0=0.01, weight_decay=0.1, global_clip_norm=0.3, **more),
    "cautious": lambda **more: uo.Prodigy(d0=0.05, cautious=True, clip_norm=0.2, **more),
    "schedule_free": lambda **more: uo.ScheduleFreeAdamW(0.05, warmup_steps=2, **more),
    "accumulate": lambda **more: uo.Lamb(0.1, accumulate_steps=2, ema_decay=0.5, **more),
    "lazy": lambda **more: uo.Adam(0.05, lazy=["table"], **more),
    "skip": lambda **more: uo.Momentum(0.1, global_clip_norm=0.3, ema_decay=0.5, skip_nonfinite=True, **more),
}
NEWER = "normuon", "soap", "prodigy", "cautious", "schedule_free"
POISONED_STEP = 2
"""In the case "skip", the last example of this batch has an infinite target. Only the second worker sees it."""


def initial(dtype=np.float64):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.7, shape).astype(dtype) for name, shape in SHAPES.items()}


def batch(step, rank=None, case=None):
    """Row numbers and targets: one worker's half, or all."""
    random = np.random.default_rng(step + 1)
    ids, targets = random.integers(0, SHAPES["table"][0], BATCH), random.normal(size=(BATCH, 1))
    if case == "skip" and step == POISONED_STEP:
        targets[-1] = np.inf
    own = slice(None) if rank is None else slice(rank * BATCH // 2, (rank + 1) * BATCH // 2)
    return ids[own], targets[own]


def hidden(x, w, b):
    return uo.ops.tanh(uo.ops.matmul(x, uo.ops.transpose(w, (1, 0))) + b)


def error(h, w, b, targets):
    return uo.ops.mean((uo.ops.matmul(h, uo.ops.transpose(w, (1, 0))) + b - targets) ** 2)


def loss(p, ids, targets, sparse=False):
    rows = uo.ops.embedding(p["table"], ids, sparse=sparse)
    return error(hidden(rows, p["hidden.w"], p["hidden.b"]), p["w"], p["b"], targets)


def train(opt, weights, steps, case=None):
    for step in steps:
        with np.errstate(invalid="ignore"):
            weights = opt.apply_gradients(opt.gradient(loss, weights, *map(uo.tensor, batch(step, case=case))))
    return weights


def outcome(opt, weights):
    return {
        "weights": uo.to_numpy(weights),
        "state": opt.state(),
        "counts": (opt.step_count, opt.skipped_steps),
        "global_norm": opt.global_norm,
    } | _evaluated(opt, weights)


def _evaluated(opt, weights):
    if not isinstance(opt, uo.ScheduleFreeAdamW):
        return {}
    with opt.averaged(weights) as averaged:
        return {"averaged": uo.to_numpy(averaged)}


@functools.cache
def expected(case, steps=STEPS):
    uo.set_backend("numpy")
    opt = CASES[case](engine="reference")
    result = outcome(opt, train(opt, uo.variables(initial()), range(steps), case))
    uo.set_backend(None)
    return result


def assert_matches(result, case, steps=STEPS, tolerance=1e-10):
    wanted = expected(case, steps)
    assert result["counts"] == wanted["counts"]
    assert result["weights"].keys() == wanted["weights"].keys()
    for name, start in initial().items():
        moved = wanted["weights"][name] - start
        assert np.abs(result["weights"][name] - start - moved).max() <= tolerance * np.abs(moved).max(), name
        if "averaged" in wanted:
            np.testing.assert_allclose(result["averaged"][name], wanted["averaged"][name], atol=tolerance, rtol=0)
        assert result["state"][name].keys() == wanted["state"][name].keys()
        for slot, value in wanted["state"][name].items():
            np.testing.assert_allclose(result["state"][name][slot], value, atol=tolerance * np.abs(value).max(), rtol=0)
    if wanted["global_norm"] is not None:
        np.testing.assert_allclose(result["global_norm"], wanted["global_norm"], rtol=tolerance)


def assert_resumes_on_one(path, case, saved_after):
    uo.set_backend("numpy")
    opt, weights = uo.load(path, engine="reference")
    assert_matches(outcome(opt, train(opt, weights, range(saved_after, STEPS), case)), case)


def refusal(call):
    """The class and message of the error that `call` must raise."""
    try:
        call()
    except uo.UnifiedOptError as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was refused"
