"""`to_config` and `from_config` undo each other."""

import json

import numpy as np
import pytest
import yaml

import unifiedopt as uo
from unifiedopt.config import TensorFlowName
from unifiedopt.config.describe import python_call
from unifiedopt.errors import InvalidValueError, UnsupportedError
from unifiedopt.rules import RULES

BUILT_IN = [rule for rule in RULES.values() if rule.__module__.startswith("unifiedopt.")]


def everything():
    return uo.Adam(
        uo.schedules.Warmup(uo.schedules.Join([0.1, uo.schedules.Cosine(0.1, 9)], [2]), 1, 0.01),
        epsilon=1e-8,
        weight_decay=0.1,
        exclude_from_weight_decay=[TensorFlowName("a:0$")],
        gradient_scale=1e-6,
        ema_decay=0.5,
        lazy="b",
        engine="reference",
        groups=[
            uo.Group("a", learning_rate_multiplier=np.float32(2), beta_1=0.5),
            uo.Group("b", like="keras"),
            uo.Group("c", uo.SGD(1e3)),
            uo.Group("d", uo.SGD(0.1, gradient_scale=1)),
            uo.Group("e", uo.RMSprop(rho=0.95), like="torch"),
            uo.Group("f", frozen=True),
        ],
    )


def trained(opt):
    weights = {name: np.ones((2, 2)) for name in "abcdefg"}
    for step in range(4):
        weights = opt.apply_gradients({name: np.eye(2) + step for name in weights}, weights)
    return np.array([*weights.values(), *opt.averages().values()])


@pytest.mark.parametrize("rule", BUILT_IN)
def test_every_rule_and_convention_round_trips(rule):
    for like in (None, *rule.conventions):
        opt = rule(like=like)
        config = opt.to_config()
        assert config["options"].keys() == rule.options.keys()
        copy = uo.from_config(json.loads(json.dumps(config)))
        assert (type(copy), copy.settings()) == (rule, opt.settings())
        assert copy.given == ({"like": like} if like else {})


@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.yaml", yaml.safe_dump)])
def test_schedules_groups_and_patterns_round_trip(name, dump, tmp_path):
    config = everything().to_config()
    (tmp_path / name).write_text(dump(config))
    copy = uo.from_config(tmp_path / name)
    assert copy.to_config() == config
    np.testing.assert_array_equal(trained(copy), trained(everything()))


def test_a_groups_optimizer_still_inherits_only_what_it_did():
    def make():
        opt = everything()
        opt.groups = opt.groups[2:4]
        return opt

    np.testing.assert_array_equal(trained(uo.from_config(make().to_config())), trained(make()))


def test_the_python_call_makes_the_same_optimizer():
    assert eval(python_call(everything()), {"uo": uo}).to_config() == everything().to_config()


def test_a_stored_config_outlasts_changed_defaults(monkeypatch):
    config = uo.Adam(like="keras").to_config()
    monkeypatch.setattr(uo.Adam.options["beta_1"], "default", 0.5)
    monkeypatch.setitem(uo.Adam.conventions["keras"], "epsilon", 1.0)
    opt = uo.from_config(config)
    assert (opt.beta_1, opt.epsilon) == (0.9, 1e-7)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"learning_rate": lambda step: 0.1}, "learning_rate"),
        ({"exclude_from_weight_decay": str.isupper}, "exclude_from_weight_decay"),
        ({"groups": [{"match": str.isupper}]}, "a group's match"),
    ],
)
def test_functions_cannot_be_stored(options, name):
    with pytest.raises(UnsupportedError, match=f"{name} is a Python function"):
        uo.SGD(**options).to_config()


WRITTEN = """\
format: unifiedopt
version: 1
optimizer: Adam
options:
  epsilon: 1e-3
  learning_rate:
    type: Cosine
    learning_rate: 1
    total_steps: 4
  groups:
    - match: bias
      options: {beta_1: 0}
"""


def test_a_number_past_the_range_of_floats_is_refused():
    with pytest.raises(InvalidValueError, match="epsilon must be .* too large for a float"):
        uo.from_config({"format": "unifiedopt", "version": 1, "optimizer": "Adam", "options": {"epsilon": 10**400}})


def test_a_written_file_may_leave_out_defaults(tmp_path):
    (tmp_path / "a.yaml").write_text(WRITTEN)
    opt = uo.from_config(tmp_path / "a.yaml", beta_2=0.5)
    assert (opt.epsilon, opt.beta_2, opt.learning_rate_at(2), opt.groups[0].options) == (
        1e-3,
        0.5,
        0.5,
        {"beta_1": 0},
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "line 2: this unifiedopt reads config version 1, got 2"),
        ("version: 1\n", "", "needs version"),
        ("format: unifiedopt", "format: other", "line 1: format must be 'unifiedopt'"),
        ("Adam", "Adan", "line 3: unknown optimizer 'Adan'.*'Adam'"),
        ("epsilon", "epsilom", "line 5: unknown field 'epsilom'.*'epsilon'"),
        ("1e-3", "-1", "line 5: Adam: epsilon must be"),
        ("1e-3", "{a: 1}", "line 5: Adam: epsilon must be"),
        ("total_steps", "total_step", "line 9: unknown field 'total_step'.*'total_steps'"),
        ("Cosine", "Cosin", "did you mean 'Cosine'"),
        ("match", "matches", "line 11: unknown field 'matches'"),
        ("beta_1: 0", "engine: fused", "spans all groups"),
        ("beta_1: 0", "groups: []", "spans all groups"),
    ],
)
def test_refused_files(old, new, message, tmp_path):
    (tmp_path / "a.yaml").write_text(WRITTEN.replace(old, new))
    with pytest.raises(InvalidValueError, match=f"a.yaml.*{message}"):
        uo.from_config(tmp_path / "a.yaml")
