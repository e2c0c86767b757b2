"""The runs that need no framework: checkpoints, state dicts and configs.

The stored files were written from these definitions, so a change to one needs a new file under a new name.
"""

import json

import ml_dtypes
import numpy as np
from stored_support import BEGUN, Run, early_nadam, outcome_of, read_json, values, write_json

import unifiedopt as uo
from unifiedopt import schedules

MATRIX, VECTOR = (3, 2), (2,)
CONFORM = ["--backends", "numpy", "--optimizers", "nadam", "--cases", "float64,recipe", "--engines", "ops"]


def arrays(dtype="float64", **shapes):
    return {name: values(name, BEGUN, shape, dtype) for name, shape in shapes.items()}


def mapped(function, tree, name=""):
    """The same nesting, with `function(name, leaf)` for each leaf."""
    if isinstance(tree, dict):
        return {key: mapped(function, item, f"{name}/{key}" if name else key) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(mapped(function, item, f"{name}/{place}") for place, item in enumerate(tree))
    return function(name, tree)


def dense(name, call, gradient):
    return uo.tensor(gradient)


class Checkpoint(Run):
    """`uo.save` of plain weights. `gradient(name, call, array)` makes what is passed for one weight."""

    def __init__(self, file, stop, optimizer=None, arrays=None, gradient=dense, **functions):
        super().__init__(file, stop)
        self.optimizer, self.arrays, self.gradient, self.functions = optimizer, arrays, gradient, functions

    def begin(self):
        self.opt, self.weights = self.optimizer(), uo.variables(self.arrays)

    def step(self, call):
        def gradient(name, weight):
            dtype = "float64" if weight.dtype == np.float64 else "float32"
            return self.gradient(name, call, values(name, call, weight.shape, dtype))

        self.weights = self.opt.apply_gradients(mapped(gradient, uo.to_numpy(self.weights)), self.weights)

    def store(self, path):
        uo.save(path, self.opt, self.weights)

    def open(self, path, **options):
        self.opt, self.weights = uo.load(path, **self.functions, **options)

    def outcome(self):
        flat = {}
        mapped(flat.__setitem__, uo.to_numpy(self.weights))
        norm = self.opt.global_norm
        dtype = "float64" if all(weight.dtype == np.float64 for weight in flat.values()) else "float32"
        return outcome_of(self.opt, flat) | {
            "global_norm": None if norm is None or not np.isfinite(norm) else np.array(norm, dtype),
            "nesting": {key: repr(mapped(lambda *_: None, item)) for key, item in self.weights.items()},
        }


class ModelAsPlainWeights(Checkpoint):
    """A model's checkpoint, opened without the model. What the model did not train gets gradients too."""

    def __init__(self, run):
        super().__init__(run.file, run.stop)

    def __str__(self):
        return f"{self.file}-plain"


class StateDict(Checkpoint):
    """`opt.state_dict()` without weights, which a new optimizer gives to the first weights that it gets."""

    def store(self, path):
        write_json(path, {"optimizer": self.opt.state_dict(), "weights": uo.to_numpy(self.weights)})

    def open(self, path):
        stored = read_json(path)
        self.opt, self.weights = uo.Nadam(), uo.variables(stored["weights"])
        self.opt.load_state_dict(stored["optimizer"])

    def go_on(self):
        for call in range(self.stop, self.stop + self.more):
            self.step(call)
        return {"reached": self.outcome()}


class Config(Checkpoint):
    """`opt.to_config()` as JSON, from which a run starts."""

    more = 12

    def __init__(self, file, optimizer, arrays):
        super().__init__(file, 0, optimizer, arrays)

    def store(self, path):
        path.write_text(json.dumps(self.opt.to_config()) + "\n")

    def open(self, path, **options):
        self.opt, self.weights = uo.from_config(path, **options), uo.variables(self.arrays)


def each_rule():
    """With the options that give it all of its slots."""
    return {
        "sgd": uo.SGD(0.1, weight_decay=0.1),
        "momentum": uo.Momentum(schedules.Polynomial(0.1, 20), 0.8, True, like="keras"),
        "adagrad": uo.Adagrad(0.1, like="keras"),
        "adadelta": uo.Adadelta(1.0, 1e-3, 0.9),
        "rmsprop": uo.RMSprop(0.02, 0.9, 1e-3, momentum=0.7, centered=True),
        "adam": uo.Adam(0.1, 0.8, 0.6, 1e-3, amsgrad=True),
        "adamw": uo.AdamW(0.1, 0.8, 0.6, 1e-3, amsgrad=True, weight_decay=0.2, like="optax"),
        "adamax": uo.Adamax(0.1, epsilon=1e-3, like="paddle"),
        "nadam": early_nadam(schedules.Warmup(0.1, 5, 0.01)),
        "radam": uo.RAdam(0.1, epsilon=1e-3, beta_2=0.9),
        "ftrl": uo.Ftrl(0.1, l1=0.01, l2=0.1, l2_shrinkage=0.05, beta=0.5),
        "lamb": uo.Lamb(0.1, 0.1, exclude_from_layer_adaptation="bias"),
        "lars": uo.LARS(0.5, trust_coefficient=0.1, weight_decay=0.1),
        "lion": uo.Lion(0.03, 0.83, 0.71, weight_decay=0.1),
        "adafactor": uo.Adafactor(0.1, weight_decay=0.1),
        "muon": uo.Muon(0.1),
    }


def rules():
    return uo.SGD(groups=[uo.Group(f"^{name}/", rule) for name, rule in each_rule().items()])


RULE_WEIGHTS = {
    name: arrays(kernel=MATRIX, bias=VECTOR) if name in ("lamb", "adafactor", "muon") else arrays(kernel=MATRIX)
    for name in each_rule()
}

SCHEDULES = {
    "constant": schedules.Constant(0.1),
    "exponential": schedules.Exponential(0.1, 2, 0.5, True, 0.02, 3, 0.01, "ramp"),
    "manual": schedules.ManualSteps([4, 6], [0.01, 0.1, 0.05], warmup=True, switch="after"),
    "cosine": schedules.Cosine(0.1, 7, 3, 0.01, 1, 0.1, rebound=True),
    "cosine_steps": schedules.CosineSteps([0, 4, 8], [0.1, 0.05, 0.02]),
    "restarts": schedules.CosineRestarts(0.1, 2, 2.0, 0.8, 0.1),
    "polynomial": schedules.Polynomial(0.1, 5, 0.01, 2.0, cycle=True),
    "inverse_time": schedules.InverseTime(0.1, 2, 0.5, staircase=True),
    "power": schedules.Power(0.1, -0.7, 0.05, 10, 0.5),
    "transformer": schedules.Transformer(0.5, 16, 4, 2.0),
    "one_cycle": schedules.OneCycle(0.1, 14, 0.25, 10.0, 100.0, "linear", three_phase=True),
    "stable": schedules.WarmupStableDecay(0.1, 10, 3, 5, "sqrt", 0.01, 0.1),
    "warmup": schedules.Warmup(0.1, 5, 0.01, 2.0, skip_zero=True),
    "offset": schedules.Offset(schedules.Exponential(0.1, 4, 0.5), 4, hold=False),
    "join": schedules.Join([0.1, schedules.Polynomial(0.1, 12)], [4], restart=False),
    "product": schedules.Product([0.5, schedules.Cosine(0.2, 12)]),
}
SCHEDULE_WEIGHTS = arrays(**dict.fromkeys(SCHEDULES, VECTOR))


def scheduled():
    return uo.SGD(schedule_origin=1, groups=[uo.Group(f"^{n}$", learning_rate=rate) for n, rate in SCHEDULES.items()])


def recipe():
    return uo.AdamW(
        schedules.Cosine(0.1, 12, warmup_steps=2, warmup_learning_rate=0.01),
        epsilon=1e-3,
        weight_decay=0.3,
        exclude_from_weight_decay=["bias", "scale"],
        include_in_weight_decay="head/bias",
        gradient_scale=2.0,
        clip_value=1.0,
        clip_norm=1.5,
        global_clip_norm=2.0,
        accumulate_steps=3,
        ema_decay=0.3,
        ema_warmup=True,
        ema_start_step=1,
        groups=[
            uo.Group("^stem", frozen=True),
            uo.Group("^body/0", learning_rate_multiplier=0.5),
            uo.Group(["^head", "scale"], learning_rate=0.03, beta_1=0.5),
            uo.Group("^wide", uo.Adagrad(0.2)),
        ],
    )


def recipe_weights(dtype):
    layer = arrays(dtype, kernel=MATRIX, bias=VECTOR)
    nested = {"body": [mapped(lambda _, w: w / 2, layer), (-layer["kernel"],)], "head": layer}
    return nested | arrays(dtype, stem=MATRIX, wide=MATRIX, scale=())


def tables():
    groups = [uo.Group("by_kind", sparse_update="lazy"), uo.Group("by_decay", sparse_update="lazy_decay")]
    return uo.AdamW(0.1, epsilon=1e-3, weight_decay=0.3, lazy="lazy", accumulate_steps=3, groups=groups)


def rows(name, call, gradient):
    """Repeated and absent rows. The window that is stored gets nothing more for one table, and never row 2."""
    if call == 5 and name == "by_kind":
        return None
    indices = [[0, 1, 2], [2, 2, 0], [1], [0, 0], [0], [1]][call % 6]
    return uo.SparseRows(indices, uo.tensor(gradient[: len(indices)]))


def overflowing(*calls):
    return lambda name, call, gradient: uo.tensor(gradient * (np.inf if call in calls and name == "bias" else 1))


def irregular(name, call, gradient):
    """Each weight has had another number of updates by the fourth call, and one has had none."""
    absent = {"often": [1], "seldom": [0, 1, 3, 5], "shared": [0, 2], "late": range(6)}
    return None if call in absent.get(name, ()) else uo.tensor(gradient)


def own_rate(step):
    return 0.1 / (1 + step)


LAYER = arrays(kernel=MATRIX, bias=VECTOR)
RULES = Checkpoint("rules.safetensors", 3, rules, RULE_WEIGHTS)
CHECKPOINTS = [
    Checkpoint("schedules.safetensors", 2, scheduled, SCHEDULE_WEIGHTS),
    Checkpoint("recipe.safetensors", 8, recipe, recipe_weights("float64")),
    Checkpoint("recipe-float32.safetensors", 7, recipe, recipe_weights("float32")),
    Checkpoint(
        "sparse-window.safetensors",
        5,
        tables,
        arrays(lazy=MATRIX, by_kind=MATRIX, by_decay=MATRIX, plain=MATRIX),
        rows,
    ),
    Checkpoint("skipped.safetensors", 5, lambda: early_nadam(0.1, skip_nonfinite=True), LAYER, overflowing(1, 3, 6)),
    Checkpoint(
        "overflow-in-window.safetensors",
        5,
        lambda: early_nadam(0.1, skip_nonfinite=True, accumulate_steps=2),
        LAYER,
        overflowing(0, 4),
    ),
    Checkpoint(
        "half.safetensors",
        5,
        lambda: uo.AdamW(0.03, epsilon=1e-3, accumulate_steps=2, ema_decay=0.8, ema_init="zero"),
        arrays(ml_dtypes.bfloat16, kernel=MATRIX) | arrays("float16", gate=MATRIX) | arrays("float32", bias=VECTOR),
    ),
    Checkpoint(
        "counts.safetensors",
        4,
        lambda: early_nadam(0.1, groups=[uo.Group("shared", step_counting="shared")]),
        arrays(always=VECTOR, often=VECTOR, seldom=VECTOR, shared=VECTOR, late=VECTOR),
        irregular,
    ),
    Checkpoint("own-rate.safetensors", 3, lambda: early_nadam(own_rate), LAYER, learning_rate=own_rate),
]
STATE_DICT = StateDict(
    "state-dict.json",
    5,
    lambda: early_nadam(schedules.Cosine(0.1, 10), accumulate_steps=2, ema_decay=0.8),
    arrays(always=MATRIX, seldom=VECTOR),
    irregular,
)
CONFIGS = [
    Config("config-rules.json", rules, RULE_WEIGHTS),
    Config("config-schedules.json", scheduled, SCHEDULE_WEIGHTS),
    Config("config-recipe.json", recipe, recipe_weights("float64")),
]
