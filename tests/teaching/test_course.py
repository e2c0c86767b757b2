"""The course's own commands, checked against the theory and the claims in its text."""

import argparse
import re
import shlex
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


def test_each_lesson_has_its_picture():
    assert re.findall(r"\(images/(.*)\)", COURSE) == list(COMMANDS)
    assert len(COMMANDS) == 6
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
