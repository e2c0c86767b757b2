"""Model Garden's YAML, dicts and dataclasses."""

import dataclasses

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.config.garden.fields import OPTIMIZERS
from unifiedopt.errors import InvalidValueError, UnifiedOptWarning

pytestmark = pytest.mark.filterwarnings("error::unifiedopt.errors.UnifiedOptWarning")

EXPERIMENT = """\
task:
  shape: !!python/tuple [1, 2]  # размер
  made: !!python/object/apply:pathlib.Path.touch [ran]
  date: 2020-13-45
  shared: &shared {beta_1: 0.5, beta_2: 0.5}
trainer:
  optimizer_config:
    optimizer:
      type: adam
      adam:
        <<: *shared
        beta_2: 0.75
        epsilon: 1e-4
        clipnorm: null
      sgd: {momentum: 0.9}
    learning_rate:
      type: stepwise
      stepwise: {boundaries: !!python/tuple [1.0e1], values: [1, 5e-1]}
    warmup: {type: null, linear: {warmup_steps: 5}}
    ema: null
"""


def choice(kind, **fields):
    return {"type": kind, kind: fields}


def config(kind="sgd", **fields):
    return {"optimizer": choice(kind, **fields), "learning_rate": choice("constant", learning_rate=1)}


def stepped(opt, gradients, start=1.0):
    opt.engine = "reference"
    weights = {name: np.full(1, start) for name in gradients}
    weights = opt.apply_gradients({name: np.full(1, float(g)) for name, g in gradients.items()}, weights)
    return pytest.approx([weight[0] for weight in weights.values()], abs=1e-5)


@pytest.mark.parametrize("content", [EXPERIMENT.encode(), EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_whole_experiment(content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "params.YML").write_bytes(content)
    opt = uo.from_config("params.YML")
    assert (opt.beta_1, opt.beta_2, opt.epsilon, opt.ema_decay) == (0.5, 0.75, 1e-4, None)
    assert [opt.learning_rate_at(step) for step in (0, 10, 11)] == [1, 1, 0.5]
    assert [path.name for path in tmp_path.iterdir()] == ["params.YML"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epsilon", "epsilom", "line 13: unknown field 'epsilom'.*'epsilon'"),
        ("momentum", "momentun", "line 15: unknown field 'momentun'.*'momentum'"),
        ("warmup:", "warm_up:", "line 19: unknown field 'warm_up'.*'warmup'"),
        ("type: adam", "type: Adam", "line 9: unknown optimizer.type 'Adam'.*'adam'"),
        ("type: adam", "type: slide", "placeholder"),
        ("1e-4", "!!python/name:math.pi ''", "line 13: .*got a value tagged !!python/name"),
        ("1e-4", "null", "epsilon must be a finite number, got null"),
        ("1e-4", "true", "epsilon must be a finite number"),
        ("1e-4", ".inf", "epsilon must be a finite number"),
        ("[1, 5e-1]", "1", "values must be a list"),
        ("[1, 5e-1]", "[1]", "line 18: .*one more entry"),
        ("ema: null", "ema: 0.9", "ema must be a section"),
        ("    ema", "\tema", "line 20: not valid YAML"),
        ("type: null, ", "", "lacks warmup.type"),
    ],
)
def test_refused_files(old, new, message, tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(EXPERIMENT.replace(old, new), encoding="utf-8")
    with pytest.raises(InvalidValueError, match=f"params.yaml.*{message}"):
        uo.from_config(path)


def test_base_supplies_what_the_experiment_would():
    overlay = {"trainer": {"optimizer_config": {"learning_rate": choice("cosine", initial_learning_rate=2)}}}
    with pytest.raises(InvalidValueError, match=r"lacks optimizer.type, learning_rate.cosine.decay_steps\. "):
        uo.from_config(overlay)
    base = config(momentum=0.5) | {"learning_rate": choice("cosine", initial_learning_rate=9, decay_steps=4)}
    opt = uo.from_config(overlay, base=base)
    assert (opt.momentum, opt.learning_rate_at(2)) == (0.5, 1)
    assert uo.from_config({"learning_rate": choice("constant")}, base=uo.AdamConfig(beta_1=0.5)).beta_1 == 0.5


def test_the_rate_may_be_inside_the_optimizer():
    inside = choice("sgd", learning_rate="1e-2")
    assert uo.from_config(inside).learning_rate == 0.01
    assert (
        uo.from_config({"optimizer": inside, "warmup": choice("linear", warmup_steps=2)}).learning_rate_at(1) == 0.005
    )
    assert uo.from_config({"optimizer_config": config(learning_rate=0.01)}).learning_rate == 1
    with pytest.raises(InvalidValueError, match="lacks learning_rate.type"):
        uo.from_config(choice("sgd"))


FIRST = {"initial_learning_rate": 1}


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (choice("constant"), {5: 0.1}),
        (choice("stepwise", boundaries=[2], values=[1, 2], offset=3), {0: 1, 5: 1, 6: 2}),
        (
            choice("exponential", **FIRST, decay_steps=2, decay_rate=0.25, staircase=None, offset=1),
            {0: 2, 2: 0.5},
        ),
        (choice("polynomial", **FIRST, decay_steps=2), {9: 1e-4}),
        (choice("cosine", **FIRST, decay_steps=4, alpha=0.5, offset=2), {0: 0.75, 2: 1, 9: 0.5}),
        (choice("power", **FIRST), {0: 1, 4: 0.5}),
        (
            choice("power_linear", **FIRST, total_decay_steps=20, linear_decay_fraction=0.4, offset=1),
            {0: 1, 17: 0.125, 30: 0},
        ),
        (choice("power_linear", **FIRST, total_decay_steps=20, linear_decay_fraction=0), {100: 0.1}),
        (choice("power_with_offset", **FIRST, offset=3, pre_offset_learning_rate=2), {3: 2, 4: 1, 7: 0.5}),
        (choice("power_with_offset", **FIRST, pre_offset_learning_rate=0.6), {0: 0.6, 2: 0.6, 4: 0.5}),
        (choice("step_cosine_with_offset", boundaries=[0, 4], values=[1, 0.5], offset=1), {3: 0.75, 9: 0.5}),
    ],
)
def test_rates(rate, expected):
    opt = uo.from_config(config() | {"learning_rate": rate})
    assert {step: opt.learning_rate_at(step) for step in expected} == pytest.approx(expected)


def test_warmup_aims_at_the_schedule_and_time_decay_covers_it():
    sections = {
        "learning_rate": choice("power", **FIRST),
        "warmup": choice("polynomial", warmup_steps=4, power=2),
    }
    opt = uo.from_config(config(decay=1) | sections)
    assert [opt.learning_rate_at(step) for step in (0, 2, 4)] == pytest.approx([1 / 32, 1 / 8 / 3, 1 / 2 / 5])


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_first_step_of_every_type(kind):
    sizes = {"sgd": 2, "sgd_experimental": 2, "rmsprop": 10**0.5, "adagrad": 2 / 4.1**0.5, "lars": 0.001}
    assert stepped(uo.from_config(config(kind)), {"w": 2}) == [1 - sizes.get(kind, 1)]


def decayed(**fields):
    opt = uo.from_config(config("adamw", weight_decay_rate=0.5, **fields))
    return stepped(opt, {"a/kernel": 0, "a/bias": 0, "x/y": 0})


def test_adamw_patterns():
    assert decayed(include_in_weight_decay=["kernel"]) == [0.5, 0.5, 0.5]
    assert decayed(include_in_weight_decay=["kernel:0$"], exclude_from_weight_decay=["a/"]) == [0.5, 1, 0.5]
    with pytest.warns(UnifiedOptWarning, match="matches no weight"):
        assert decayed(exclude_from_weight_decay=["bias$"]) == [0.5, 0.5, 0.5]
    with pytest.warns(UnifiedOptWarning, match="each of its characters"):
        assert decayed(exclude_from_weight_decay="bias") == [1, 1, 0.5]
    with pytest.warns(UnifiedOptWarning, match="each of its characters"):
        assert decayed(include_in_weight_decay=".*(kernel)", exclude_from_weight_decay=["bias"]) == [0.5] * 3


def test_supplied_exclusions_are_inherited_like_the_files():
    source = config("lamb", exclude_from_weight_decay=["bias$"], exclude_from_layer_adaptation=[])
    assert stepped(uo.from_config(source), {"bias": 1, "ln": 1}, 4.0) == [3, 0]
    assert stepped(uo.from_config(source, exclude_from_weight_decay="ln"), {"bias": 1, "ln": 1}, 4.0) == [
        0,
        3,
    ]


def limits(source, **experiment):
    opt = uo.from_config({"trainer": {"optimizer_config": source}, **experiment})
    return opt.clip_value, opt.clip_norm, opt.global_clip_norm


def test_clipping():
    assert limits(config(clipvalue=1, clipnorm=2)) == (1, 2, None)
    assert limits(config("adamw")) == limits(config("adamw_experimental")) == (None, None, 1)
    assert limits(config("adamw_experimental", global_clipnorm=None, clipnorm=2)) == (None, 2, None)
    assert limits(config("adamw", global_clipnorm=0.5, clipvalue=3)) == (None, None, 0.5)
    assert limits(config("adamw", gradient_clip_norm=0, clipnorm=0.5)) == (None, 0.5, None)
    assert limits(config(), task={"gradient_clip_norm": 10}) == (None, None, 10)
    with pytest.warns(UnifiedOptWarning, match="float16"):
        assert limits(config("adamw"), runtime={"mixed_precision_dtype": "float16"}) == (None, None, None)
    with pytest.warns(UnifiedOptWarning, match="clipvalue has no effect"):
        assert limits(config("adam_experimental", clipvalue=1, clipnorm=2)) == (None, 2, None)
    with pytest.raises(InvalidValueError, match="beside global_clipnorm"):
        limits(config(clipnorm=1, global_clipnorm=1))
    with pytest.raises(InvalidValueError, match="clips by global norm last"):
        limits(config("adamw", clipnorm=0.5))


def test_an_empty_ema_section_turns_it_on():
    opt = uo.from_config(config() | {"ema": {}})
    assert stepped(opt, {"w": -10}) == [11]
    assert opt.averages()["w"][0] == pytest.approx(9)
    assert uo.from_config(config() | {"ema": {}}, ema_decay=None).ema_decay is None


def test_sections_at_the_wrong_level():
    with pytest.raises(InvalidValueError, match="'ema' belongs inside optimizer_config"):
        uo.from_config({"trainer": {"optimizer_config": config(), "ema": {}}})
    opt = uo.from_config(config(momentum=0.5) | {"task": {"gradient_clip_norm": 2}}, base=config())
    assert (opt.momentum, opt.global_clip_norm) == (0.5, 2)


def test_differential_privacy_is_refused_until_it_is_set_to_null():
    private = config() | {"task": {"differential_privacy_config": {"clipping_norm": 1, "noise_multiplier": 1}}}
    for source, base in ((private, None), (config(), private)):
        with pytest.raises(InvalidValueError, match="not be differentially private.*set it to null"):
            uo.from_config(source, base=base)
    opt = uo.from_config({"task": {"differential_privacy_config": None}}, base=private)
    assert stepped(opt, {"w": 2}) == [-1]


@pytest.mark.parametrize("task", [{"freeze_backbone": True}, {"model": {"backbone_trainable": False}}])
def test_a_frozen_backbone_needs_its_names(task):
    source, gradients = config() | {"task": task}, {"backbone/w": 1, "head/w": 1}
    with pytest.raises(InvalidValueError, match="freezes the backbone.*frozen="):
        uo.from_config(source)
    assert stepped(uo.from_config(source, frozen="^backbone"), gradients) == [1, 0]
    assert stepped(uo.from_config(source, frozen=[]), gradients) == [0, 0]
    assert stepped(uo.from_config(config() | {"task": {"freeze_backbone": False}}), gradients) == [0, 0]


@pytest.mark.parametrize("name", ["freeze_backbon", "differential_privacy_confg", "gradient_clipnorm"])
def test_a_misspelt_setting_of_the_task_is_refused(name):
    with pytest.raises(InvalidValueError, match=f"unknown field '{name}'; did you mean"):
        uo.from_config(config() | {"task": {name: 1}})


@pytest.mark.parametrize("rest", [{}, {"anchor": {"num_scales": 3}, "type": "retinanet"}])
@pytest.mark.parametrize("section", ["train", "model"])
def test_the_legacy_layout_is_refused_as_such(section, rest):
    with pytest.raises(InvalidValueError, match="older layout.*trainer.optimizer_config"):
        uo.from_config(rest | {section: {"optimizer": {"type": "momentum"}}})


@pytest.mark.parametrize(
    ("name", "rule", "expected"),
    [
        ("SGDConfig", "SGD", {"learning_rate": 0.01, "momentum": 0, "rate_in_buffer": True}),
        ("RMSPropConfig", "RMSprop", {"learning_rate": 0.001, "rho": 0.9, "epsilon": 1e-7}),
        (
            "AdamConfig",
            "Adam",
            {"learning_rate": 0.001, "epsilon": 1e-7, "epsilon_mode": "before_correction"},
        ),
        ("AdamWeightDecayConfig", "AdamW", {"weight_decay": 0, "global_clip_norm": 1, "epsilon": 1e-7}),
        ("LAMBConfig", "Lamb", {"weight_decay": 0, "epsilon": 1e-6, "step_counting": "shared"}),
    ],
)
def test_dataclass_defaults(name, rule, expected):
    typed = getattr(uo, name)()
    opt = uo.from_config(typed)
    assert type(opt).__name__ == rule
    assert {name: getattr(opt, name) for name in expected} == expected
    with pytest.raises(dataclasses.FrozenInstanceError):
        typed.learning_rate = 1


def test_dataclasses_are_checked_values():
    typed = uo.LAMBConfig(learning_rate=uo.schedules.Power(1), exclude_from_weight_decay="bias")
    assert {typed, dataclasses.replace(typed, exclude_from_weight_decay=["bias"])} == {typed}
    opt = uo.from_config({"optimizer": typed, "warmup": choice("linear", warmup_steps=4)})
    assert (opt.learning_rate_at(2), opt.exclude_from_layer_adaptation) == (0.25, ("bias",))
    with pytest.raises(InvalidValueError, match="SGDConfig: momentum must be a finite number"):
        uo.SGDConfig(momentum=None)
