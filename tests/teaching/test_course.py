"""The course's own commands, checked against the theory and the claims in its text."""

import argparse
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.cli import compare as command
from unifiedopt.teaching import PROBLEMS

DOCS = Path(__file__).parents[2] / "docs"
COURSE = (DOCS / "course.md").read_text("utf-8")
COMMANDS = {
    words[-1]: words for words in map(shlex.split, re.findall(r"^unifiedopt compare (.*)$", COURSE, re.MULTILINE))
}


def lesson(picture, *more, **changes):
    """The ranked runs of the command that draws this picture. The sweep is left out where it chooses nothing."""
    parser = argparse.ArgumentParser()
    command.configure(parser)
    options = vars(parser.parse_args(COMMANDS[picture])) | {"out": (), "rates": []} | changes
    comparison = uo.compare(*options.pop("entries"), *more, **options)
    return [result.chosen for result in comparison.results.values()]


def factor(run, first, last):
    """By how much the distance to the minimum shrinks in a step."""
    steps = np.arange(first, last)
    return np.exp(np.polyfit(steps, np.log(run.curve[steps]), 1)[0] / 2)


def table(heading):
    """The numbers in each row of the table that has this in its header, by rule."""
    rows = COURSE[COURSE.index(heading) :].split("\n\n")[0].splitlines()[2:]
    cells = [[cell.split()[0].replace(",", "") for cell in row.strip("|").split("|")] for row in rows]
    return {name: [float(number) for number in numbers] for name, *numbers in cells}


def test_each_lesson_has_its_picture():
    assert re.findall(r"\(images/(.*)\)", COURSE) == list(COMMANDS)
    assert len(COMMANDS) == 9
    assert all((DOCS / "images" / picture).is_file() for picture in COMMANDS)


def test_the_manual_lists_each_problem_with_its_lesson():
    manual = (DOCS / "compare.md").read_text("utf-8")
    for name, problem in PROBLEMS.items():
        assert f"| `{name}` | {problem.lesson} |" in manual


def test_gradient_descent_is_stable_below_two_over_l():
    slow, zigzag, unstable, below, above = lesson("limit.png", "sgd:lr=0.01999", "sgd:lr=0.02001")
    for run in (slow, zigzag):
        expected = np.array(PROBLEMS["bowl"].start) * (1 - run.rate * np.array([1, 100])) ** run.steps[:, None]
        np.testing.assert_allclose(run.tracked[0], expected, rtol=1e-10)
    assert unstable.diverged_at is not None
    assert abs(below.tracked[0, -1, 1]) < PROBLEMS["bowl"].start[1] < abs(above.tracked[0, -1, 1])


def test_momentum_reaches_the_square_root_of_the_condition_number():
    descent, optimal, ringing, too_little = lesson("momentum.png", "momentum:lr=0.03,momentum=0.55")
    assert factor(descent, 50, 200) == pytest.approx(99 / 101, abs=1e-4)
    assert factor(optimal, 50, 200) == pytest.approx(9 / 11, abs=5e-3)
    assert factor(ringing, 50, 200) == pytest.approx(0.9**0.5, abs=2e-3)
    assert factor(too_little, 50, 200) > 0.9


def test_adaptive_rules_never_visit_the_saddle():
    sgd, momentum, *adaptive, fast = lesson("saddle.png", "sgd:lr=0.69")
    assert np.abs(sgd.tracked[0, -1]).max() < 0.01
    assert np.linalg.norm(momentum.tracked[0], axis=1).min() < 0.1
    assert momentum.final_loss < 1e-3
    for run in adaptive:
        assert np.linalg.norm(run.tracked[0], axis=1).min() > 0.9
    assert all(run.final_loss < 1e-6 for run in (*adaptive, fast))


def test_the_noise_floor_is_the_stationary_loss_of_sgd():
    high, low, falling = lesson("noise.png")
    for run, quoted, tolerance in [(high, 0.139, 0.1), (low, 0.0103, 0.25)]:
        floor = sum(run.rate / (2 * (2 - run.rate * curvature)) for curvature in (1, 4))
        assert floor == pytest.approx(quoted, rel=5e-3)
        assert run.curve[250:].mean() == pytest.approx(floor, rel=tolerance)
    assert falling.curve[30] < low.curve[30]
    assert falling.final_loss < low.final_loss


def test_adam_goes_to_the_worst_point_and_amsgrad_to_the_best():
    adam, amsgrad, long_memory = (run.tracked[0, :, 0] for run in lesson("reddi.png", "adam:beta_2=0.999", rates=None))
    assert adam[-1] > 0.99
    assert amsgrad[-1] < -0.98
    assert long_memory[-1] < -0.98


def test_lamb_leads_with_a_large_batch():
    """At the rates that the full search chose, which is too long for a test."""
    entries = ["momentum:lr=0.32", "lars:lr=22", "adam:lr=0.047", "lamb:lr=0.1"]
    momentum, lars, adam, lamb = lesson("large-batch.png", entries=entries)
    assert lamb.final_loss < adam.final_loss < momentum.final_loss
    assert lars.final_loss == pytest.approx(momentum.final_loss, rel=0.1)
    assert all(lamb.tracked[:, -1].mean() > run.tracked[:, -1].mean() for run in (momentum, lars, adam))


def test_a_rotation_costs_adam_its_lead_and_muon_nothing():
    """At the rates that the full search chose. Muon magnifies rounding, so its loss differs between machines."""
    quoted, runs = table("Best rate, aligned"), {}
    for picture, column in [("aligned.png", 0), ("matrix.png", 2)]:
        runs[picture] = lesson(picture, entries=[f"{name}:lr={row[column]}" for name, row in quoted.items()])
        for run, (name, row) in zip(runs[picture], quoted.items(), strict=True):
            assert run.final_loss == pytest.approx(row[column + 1], rel=0.35 if name == "Muon" else 0.1)
    (momentum, adam, muon, _), (turned_momentum, turned_adam, turned_muon, turned_soap) = runs.values()
    assert (momentum.tracked[:, -1] == 12).all()
    assert (adam.tracked[:, -1] == 16).all()
    np.testing.assert_allclose(turned_momentum.losses, momentum.losses, rtol=1e-8)
    np.testing.assert_allclose(turned_muon.losses[:, :3], muon.losses[:, :3], rtol=1e-8)
    assert turned_adam.final_loss > turned_momentum.final_loss
    assert turned_adam.final_loss / turned_soap.final_loss == pytest.approx(50, rel=0.1)


def test_the_layer_has_the_stated_curvatures_and_reports_its_expected_loss():
    problem = replace(PROBLEMS["matrix"], batch_size=20_000)
    inputs, targets = problem.batch(np.random.default_rng(0), 0)
    np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(inputs.T)), np.geomspace(1e-4, 1, 16), rtol=0.05)
    best = np.linalg.lstsq(inputs, targets, rcond=None)[0]
    weights = [{"w": share * best} for share in (0.89, 0.91)]
    losses, learnt = problem.observe(weights).T
    np.testing.assert_allclose(losses, [problem.loss(own, inputs, targets) for own in weights], rtol=0.03)
    assert learnt.tolist() == [0, 16]


def test_muon_evens_out_the_singular_values():
    left, right = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 16, 16)))[0]
    gradient = left * np.geomspace(1, 0.01, 16) @ right
    step = -uo.Muon(1.0, engine="reference").apply_gradients(gradient, np.zeros((16, 16)))
    sizes = left.T @ step @ right.T
    np.testing.assert_allclose(sizes, np.diag(sizes.diagonal()), atol=1e-9)
    assert 0.68 < sizes.diagonal().min() < sizes.diagonal().max() < 1.21


def test_the_gain_on_a_network_and_its_price_in_state():
    quoted = table("State for a 32 × 32 matrix")
    runs = lesson("network.png", entries=[f"{name}:lr={rate}" for name, (rate, *_) in quoted.items()])
    for run, (name, (rate, loss, values)) in zip(runs, quoted.items(), strict=True):
        assert run.final_loss == pytest.approx(loss, abs=0.005)
        optimizer = getattr(uo, name)(rate, engine="reference")
        optimizer.apply_gradients({"w": np.eye(32)}, {"w": np.zeros((32, 32))})
        assert sum(slot.size for slot in optimizer.state()["w"].values()) == values
