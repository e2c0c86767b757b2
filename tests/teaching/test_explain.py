import inspect
import sys

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.cli import main
from unifiedopt.rules import RULES
from unifiedopt.teaching import explain

HEADINGS = ["Equation", "Paper", "Source", "Hyperparameters", "State", "How the frameworks differ", "first three steps"]


@pytest.mark.parametrize("name", RULES)
def test_every_rule_is_explained(name):
    kind, explanation = RULES[name], explain(name)
    text = repr(explanation)
    assert all(part in text for part in (*HEADINGS, *kind.equation.splitlines(), kind.paper, *kind.conventions))
    assert inspect.getsource(kind.update).splitlines()[-1].strip() in explanation.source
    first, second, _ = explanation.steps
    np.testing.assert_array_equal(first["new w"], second["w"])
    assert np.sum(first["change"] * first["g"]) < 0


def test_adams_first_step_by_hand():
    step = explain("adam", lr=0.5).steps[0]
    expected = {"g": [1, -8], "m": [0.1, -0.8], "v": [0.001, 0.064], "v_hat (local)": [1, 64], "new w": [0.5, -1.5]}
    for name, values in expected.items():
        np.testing.assert_allclose(step[name], values, rtol=1e-7)
    assert sys.getprofile() is None


@pytest.mark.backend("torch")
def test_the_worked_steps_are_torchs():
    import torch

    weight = torch.tensor([1.0, -2.0], dtype=torch.float64)
    native = torch.optim.NAdam([weight], lr=0.1)
    for step in explain("nadam").steps:
        weight.grad = torch.tensor([1.0, 4.0], dtype=torch.float64) * weight
        native.step()
        np.testing.assert_allclose(step["new w"], weight.numpy(), rtol=1e-7)
        np.testing.assert_allclose(step["v"], native.state[weight]["exp_avg_sq"].numpy(), rtol=1e-7)


def test_prodigys_steps_show_d_and_where_it_comes_from():
    explanation = explain("prodigy")
    first, second, _ = explanation.steps
    moved, beta_3 = first["w"] - second["w"], 0.999**0.5
    by_hand = second["g"] @ moved / np.abs(beta_3 * first["g"] + second["g"]).sum()
    assert (first["d"], second["d"]) == pytest.approx((0.01, by_hand))
    assert by_hand > 0.015
    assert "def totals(" in explanation.source
    assert all(part in repr(explanation) for part in ("d: one number for all weights", "η = 1 and d0 = 0.01"))


def test_schedule_frees_x_is_the_mean_of_z():
    steps = explain("schedulefreesgd").steps
    np.testing.assert_allclose(steps[2]["new x"], np.mean([step["z"] for step in steps], 0))
    assert [step["points"] for step in steps] == [1, 2, 3]


def test_soaps_bases_are_shown_as_matrices_over_an_axis():
    explanation = explain("soap")
    basis = explanation.steps[0]["basis_1"]
    np.testing.assert_allclose(basis.T @ basis, np.eye(2), atol=1e-12)
    assert abs(basis[0, 1]) > 0.1
    assert "basis_1: an n × n matrix" in repr(explanation)
    assert "rotated (local)" in explanation.steps[0] and "gram (local)" not in explanation.steps[0]


def test_a_split_weight_is_explained():
    assert "row_variance: one array for each weight, smaller" in repr(explain("muon", normuon=True, split={"w": 2}))


def test_the_source_includes_the_helpers():
    assert "s.m = average(s.m, g, h.beta_1)" in explain("nadam").source


@pytest.mark.parametrize(
    ("entry", "shown"),
    [
        ("amsgrad", "v_max ← max(v_max, v)"),
        ("sgd:momentum=0.5", "b ← μb + g"),
        ("sgd:momentum=0.5,nesterov=true", "η(g + μb)"),
        ("rmsprop:like=torch", "With epsilon_mode=outside_root"),
        ("rmsprop:momentum=0.5", "With momentum=0.5"),
        ("lion:cautious=true", "With cautious=True"),
        ("muon:normuon=true", "With normuon=True"),
        ("adam:weight_decay=0.1", "With weight_decay=0.1"),
    ],
)
def test_the_equation_follows_the_settings(entry, shown):
    assert shown in explain(entry).equation


def test_another_value_for_a_symbol_leaves_the_equation_alone():
    assert explain(uo.Adam(0.3, beta_1=0.5)).equation == uo.Adam.equation


def test_the_command_takes_settings(capsys):
    assert main(["explain", "SGD", "lr=0.125"]) == 0
    last = capsys.readouterr().out.strip().splitlines()[-1]
    assert last.split() == ["new", "w", "0.875", "-1", "0.7656", "-0.5", "0.6699", "-0.25"]


@pytest.mark.parametrize(
    ("words", "message"),
    [(["nadm"], "did you mean 'nadam'"), (["adam", "backend=torch"], "backend"), (["adam", "engine=fused"], "engine")],
)
def test_the_command_refuses_what_it_cannot_use(words, message, capsys):
    assert main(["explain", *words]) == 2
    assert message in capsys.readouterr().err
