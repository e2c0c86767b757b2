"""What `compare` computes: the runs, the tuning, the problems and the refusals."""

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.rules import RULES
from unifiedopt.teaching import PROBLEMS, Entry
from unifiedopt.teaching.problems.base import Surface
from unifiedopt.teaching.race.calm import calmed

SURFACES = [name for name, problem in PROBLEMS.items() if isinstance(problem, Surface)]


def chosen(comparison):
    return [result.chosen for result in comparison.results.values()]


def rosenbrock_descent(rate, steps):
    x, y = PROBLEMS["rosenbrock"].start
    path = [(x, y)]
    for _ in range(steps):
        x, y = x - rate * (2 * (x - 1) - 400 * x * (y - x * x)), y - rate * 200 * (y - x * x)
        path.append((x, y))
    return np.array(path)


def test_runs_side_by_side_do_not_disturb_each_other():
    result = uo.compare("sgd", "lamb:global_clip_norm=1", steps=20, rates=[1e-4, 1e-3, 10]).results["SGD"]
    for rate in (1e-4, 1e-3):
        np.testing.assert_allclose(result.at(rate).tracked[0], rosenbrock_descent(rate, 20), rtol=1e-12)
    assert result.at(10).diverged_at == 1


def test_every_optimizer_goes_downhill():
    comparison = uo.compare(list(RULES), problem="bowl", steps=10, rates=[0.001, 0.1])
    assert len(comparison.ranking) == len(RULES)
    for run in chosen(comparison):
        assert run.final_loss < run.curve[0]


def test_each_backend_lies_on_the_same_path(backend):
    comparison = uo.compare("adam:backend=numpy", "adam", problem="plateau", steps=15, learning_rate=0.2, rates=[])
    assert [result.competitor.backend for result in comparison.results.values()] == ["numpy", backend]
    first, second = chosen(comparison)
    np.testing.assert_allclose(first.tracked, second.tracked, atol=1e-11)
    assert [standing.rank for standing in comparison.ranking] == [1, 1]
    assert comparison.ranking[1].notes[0].startswith("same path as Adam (on numpy)")


@pytest.mark.parametrize(
    ("problem", "start"),
    [("reddi", None), ("sparse", None), ("digits", None), ("matrix", None), ("maximum(x, 1)*exp(2) + y^2", (2, 1))],
)
def test_the_other_problems_agree_between_backends(backend, problem, start):
    entries = ["sgd:backend=numpy,engine=reference", "sgd:engine=reference"]
    seeds = 1 if problem in ("sparse", "digits", "matrix") else None
    comparison = uo.compare(entries, problem=problem, start=start, steps=2, seeds=seeds, learning_rate=0.5, rates=[])
    first, second = chosen(comparison)
    assert first.curve[-1] != first.curve[0]
    np.testing.assert_allclose(first.losses, second.losses, rtol=1e-9, atol=1e-12)


@pytest.mark.backend("jax")
def test_jax_without_64_bits_puts_every_entry_in_float32():
    import jax

    with jax.enable_x64(False):
        comparison = uo.compare("sgd:backend=jax", "sgd", steps=5, learning_rate=1e-3, rates=[])
    assert "float32" in comparison.method
    for run in chosen(comparison):
        np.testing.assert_allclose(run.tracked[0], rosenbrock_descent(1e-3, 5), rtol=1e-5)


@pytest.mark.backend("torch")
def test_a_convention_follows_the_framework_itself():
    import torch

    point = torch.tensor(PROBLEMS["plateau"].start, dtype=torch.float64, requires_grad=True)
    native = torch.optim.RMSprop([point], lr=0.02)
    for _ in range(20):
        native.zero_grad()
        (1 - torch.exp(-0.5 * point[0] ** 2 - point[1] ** 2)).backward()
        native.step()
    entries = "rmsprop:like=torch", "rmsprop:like=keras"
    as_torch, as_keras = chosen(uo.compare(*entries, problem="plateau", steps=20, learning_rate=0.02, rates=[]))
    np.testing.assert_allclose(as_torch.tracked[0, -1], point.detach().numpy(), rtol=1e-10)
    assert np.abs(as_keras.tracked[0, -1] - as_torch.tracked[0, -1]).max() > 0.5


def test_each_entry_is_tuned_on_the_same_budget():
    comparison = uo.compare("sgd", "adam", "adagrad:lr=0.25", problem="beale", steps=30)
    sgd, adam, fixed = comparison.results.values()
    assert len({run.rate for run in sgd.runs}) == len({run.rate for run in adam.runs}) == 19
    assert "same budget: 19 rates from 0.0001 to 1000, 30 steps" in comparison.method
    for result in (sgd, adam):
        assert result.chosen.final_loss == np.nanmin([run.final_loss for run in result.runs])
    assert sgd.chosen.rate < adam.chosen.rate
    assert (fixed.tuned, fixed.chosen.rate) == (False, 0.25)
    losses = [standing.final_loss for standing in comparison.ranking]
    assert losses == sorted(losses)


@pytest.mark.parametrize(
    ("problem", "start", "wild", "calm"),
    [
        ("bowl", None, 0.0195, 0.01),  # zigzags, although its loss only falls
        ("rosenbrock", None, 0.0032, 0.001),  # climbs the walls
        ("1e-3 * (x^2 + 100 * y^2) / 2", (-430, 80), 19.5, 10),  # the units do not matter
    ],
)
def test_a_calm_run_stands_in_for_a_wild_one(problem, start, wild, calm):
    comparison = uo.compare("sgd", problem=problem, start=start, rates=[calm / 10, calm, wild])
    assert comparison.ranking[0].learning_rate == wild
    assert calmed(comparison.problem, comparison.results["SGD"]).chosen.rate == calm


def test_no_run_counts_as_solved_under_noise():
    quiet, noisy = (uo.compare("sgd:lr=0.01", problem="bowl", steps=5, rates=[], noise=n) for n in (0, 0.5))
    assert "solved" in quiet.method and "solved" not in noisy.method


def test_the_jitter_of_noise_counts_as_calm():
    comparison = uo.compare("sgd", problem="noisy", seeds=1, rates=[0.003, 0.047])
    assert calmed(comparison.problem, comparison.results["SGD"]).chosen.rate == 0.047


def test_a_best_rate_at_the_end_of_the_range_is_noted_and_the_search_stays_inside():
    (result,) = (comparison := uo.compare("sgd", problem="1e-6 * (x^2 + y^2)", start=(1, 1), steps=3)).results.values()
    assert comparison.ranking[0].notes == ("best at the highest rate tried",)
    assert len({run.rate for run in result.runs}) == 19
    assert result.sweep[-1].rate == 1000


def test_solved_runs_rank_by_how_soon():
    comparison = uo.compare("sgd:lr=0.01", "sgd:lr=0.009", problem="bowl", start=(0, 1), steps=30, rates=[])
    # y shrinks by 0 and by 0.1 a step, and 50y² must pass 1e-6.
    assert [standing.solved_at for standing in comparison.ranking] == [1, 4]


def test_a_diverging_run_is_marked_and_the_rest_go_on():
    comparison = uo.compare("sgd:lr=1", "adam:lr=0.1", steps=20, rates=[])
    assert [(each.label, each.diverged_at) for each in comparison.ranking] == [
        ("Adam (lr=0.1)", None),
        ("SGD (lr=1)", 1),
    ]
    assert np.isfinite(chosen(comparison)[1].losses).all()


def test_noise_differs_between_seeds_and_is_the_same_for_every_entry_and_call():
    def run():
        return uo.compare("sgd", "momentum:momentum=0", problem="noisy", steps=10, learning_rate=0.1, rates=[0.3])

    comparison = run()
    first, second = chosen(comparison)
    assert len(set(first.losses[:, -1])) == 5
    np.testing.assert_array_equal(first.tracked, second.tracked)
    np.testing.assert_array_equal(first.tracked, chosen(run())[0].tracked)
    low, high = comparison.ranking[0].spread
    assert low < comparison.ranking[0].final_loss < high


def test_state_is_recorded_at_each_step():
    (run,) = chosen(uo.compare("momentum:lr=0.001", problem="bowl", start=(1, 1), steps=2, rates=[]))
    assert run.states == [{}, {"b": [1, 100]}, {"b": pytest.approx([0.9 + 0.999, 90 + 90])}]


def test_averaging_entries_are_judged_at_their_averages(backend):
    entries = "schedulefreesgd:engine=reference", "sgd:ema_decay=0.5,engine=reference"
    comparison = uo.compare(*entries, problem="x + 0*y", start=(0, 0), steps=4, learning_rate=1, rates=[])
    schedule_free, averaged = chosen(comparison)
    # On a slope of 1 the steps go to -1, -2, -3 and -4, and schedule-free's average is their plain mean.
    np.testing.assert_allclose(schedule_free.tracked[0, :, 0], [0, -1, -1.5, -2, -2.5], atol=1e-12)
    np.testing.assert_allclose(averaged.tracked[0, :, 0], [0, -0.5, -1.25, -2.125, -3.0625])
    np.testing.assert_array_equal(schedule_free.curve, schedule_free.tracked[0, :, 0])
    assert "at the averaged weights: ScheduleFreeSGD" in comparison.method


def test_a_schedule_free_rule_is_spared_the_schedule_of_the_problem():
    entries = "adam", "schedulefreeadamw", "schedulefreeadamw:schedule=cosine"
    runs = chosen(uo.compare(*entries, problem="matrix", steps=2, seeds=1, learning_rate=0.1, rates=[]))
    assert [run.rates[-1] for run in runs] == pytest.approx([0.05, 0.1, 0.05])


def test_prodigy_keeps_its_factor_beside_the_rates_of_others():
    def rates(*entries, **arguments):
        results = uo.compare(*entries, steps=2, **arguments).results.values()
        return [[run.rate for run in result.runs] for result in results]

    assert rates("prodigy", "prodigy:lr=0.5", "sgd", learning_rate=0.01, rates=[0.1]) == [[1], [0.5], [0.01, 0.1]]
    assert rates("prodigy") == rates("prodigy:accumulate_steps=2", rates=[]) == [[1]]
    assert rates("prodigy", rates=[0.5, 2]) == rates("prodigy", learning_rate=0.5, rates=[2]) == [[0.5, 2]]


def test_prodigy_finds_a_step_size_in_proportion_to_the_distance():
    near, far = (uo.compare("prodigy", problem="x^2 + y^2", start=(size, size)) for size in (0.01, 100))
    for comparison, size in [(near, 0.01), (far, 100)]:
        (run,) = chosen(comparison)
        assert run.final_loss < 1e-4 * run.curve[0]
        assert 0.05 * size < run.states[-1]["d"][0] < size
        assert comparison.ranking[0].notes == (f"found the step size {run.states[-1]['d'][0]:.2g}",)


def test_a_long_run_records_a_thousand_steps():
    (run,) = chosen(uo.compare("sgd:lr=0.001", problem="x^2/2", start=(1, 0), steps=1500, rates=[]))
    assert (len(run.steps), run.steps[-1]) == (1001, 1500)
    np.testing.assert_allclose(run.tracked[0, :, 0], 0.999**run.steps)


@pytest.mark.parametrize("name", SURFACES)
def test_the_marked_minima_have_no_loss(name):
    problem = PROBLEMS[name]
    np.testing.assert_allclose(problem.heights(*np.array(problem.minima, float).T), 0, atol=1e-9)


def test_himmelblau_leads_to_more_than_one_minimum():
    runs = chosen(uo.compare("sgd", "momentum", problem="himmelblau", learning_rate=0.015, rates=[]))
    assert [run.tracked[0, -1].round().tolist() for run in runs] == [[3, 2], [-3, 3]]


def test_only_ftrl_with_l1_gives_exact_zeros_and_keeps_the_accuracy():
    entries = "ftrl:lr=1.5", "ftrl:lr=1.5,l1=0", "adagrad:lr=0.32"
    comparison = uo.compare(*entries, problem="sparse", seeds=1, rates=[])
    with_l1, without, adagrad = chosen(comparison)
    assert with_l1.tracked[0, -1, 0] > 75
    assert without.tracked[0, -1, 0] == adagrad.tracked[0, -1, 0] == 0
    assert with_l1.final_loss < adagrad.final_loss
    assert "Ftrl defaults to l1=0.5" in comparison.method


def test_the_digits_network_learns():
    assert uo.compare("adam:lr=0.01", problem="digits", seeds=1, rates=[]).ranking[0].tracked[0] > 92


def test_entries_in_every_form(tmp_path):
    forms = {
        "text": "adam:lr=0.1,beta_1=0.5,exclude_from_weight_decay=['w','w']",
        "entry": Entry("Adam", lr=0.1, beta_1=0.5),
        "optimizer": uo.Adam(0.1, 0.5),
        "schedule": uo.Adam(uo.schedules.Constant(0.1), 0.5),
    }
    comparison = uo.compare(forms, steps=5, rates=[0.3], out=[tmp_path / "a.html", tmp_path / "a.csv"])
    assert list(comparison.results) == list(forms)
    assert [standing.rank for standing in comparison.ranking] == [1] * 4
    assert forms["optimizer"].step_count == 0


def test_labels_describe_the_entry_and_never_repeat():
    entries = "sgd", "sgd", "rmsprop:like=keras,rho=0.5", "nesterov:schedule=cosine", "sgd:label=1e3, or so,lr=1"
    assert list(uo.compare(*entries, steps=1, rates=[1e-4]).results) == [
        "SGD",
        "SGD #2",
        "RMSprop (like keras, rho=0.5)",
        "Nesterov (cosine)",
        "1e3, or so",
    ]


def test_own_functions_in_every_form(tmp_path):
    (tmp_path / "mine.py").write_text("def valley(x, y, a=100):\n    return (1 - x)**2 + a * (y - x**2)**2\n")
    x, y = start = PROBLEMS["rosenbrock"].start
    end_x, end_y = rosenbrock_descent(1e-3, 8)[-1]
    for problem, first in [
        (f"{tmp_path / 'mine.py'}:valley", start),
        ("(1 - x)^2 + 100*(y - x**2)^2", start),
        (lambda w: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2, start),
        (lambda p: uo.ops.sum((1 - p["x"]) ** 2 + 100 * (p["y"] - p["x"] ** 2) ** 2), {"x": [x], "y": [y]}),
    ]:
        (run,) = chosen(uo.compare("sgd:lr=0.001", problem=problem, start=first, steps=8, rates=[]))
        assert run.curve[-1] == pytest.approx((1 - end_x) ** 2 + 100 * (end_y - end_x**2) ** 2)


def test_an_origin_shifts_a_rate_under_a_schedule_once():
    entry = Entry("sgd", lr=lambda step: 1e-4 * step, schedule="inverse_sqrt", schedule_origin=3)
    (run,) = chosen(uo.compare(entry, problem="x + 0*y", start=(0, 0), steps=1, rates=[]))
    assert run.tracked[0, -1, 0] == pytest.approx(-3e-4 / 2)


@pytest.mark.parametrize(
    ("entry", "arguments", "message"),
    [
        ("adma", {}, "did you mean 'adam'"),
        ("amsgard", {}, "did you mean 'amsgrad'"),
        ("adam:beta1=0.5", {}, "use beta_1"),
        ("adam:beta_1={[]}", {}, "beta_1 must be"),
        ("adam:beta_1", {}, "name=value"),
        ("adam:lr=-1", {}, "learning_rate must be"),
        ("adam:lr=1,learning_rate=2", {}, "give one"),
        ("adam:backend=abacus", {}, "abacus"),
        ("adam:backend=0", {}, "backend must be"),
        ("adam:schedule=fast", {}, "schedule must be"),
        ("adam:label=\x1b[2J", {}, "printable"),
        ("lamb:like=torch", {}, "has no Lamb"),
        (3, {}, "an entry must be"),
        ([], {}, "empty"),
        (["sgd"] * 25, {}, "24 entries"),
        ("sgd", {"problem": "rosenbrok"}, "one of bowl, rosenbrock"),
        ("sgd", {"problem": "rosenbrok", "start": (1, 1)}, "one of bowl, rosenbrock"),
        ("sgd", {"problem": 3}, "problem must be"),
        ("schedulefreesgd", {"problem": "reddi"}, "could not clip"),
        ("sgd", {"steps": 0}, "steps must be"),
        ("sgd", {"steps": 10**9}, "steps must be"),
        ("sgd", {"seeds": 3}, "no noise"),
        ("sgd", {"calm": "no"}, "calm must be"),
        ("sgd", {"noise": -1}, "noise must be"),
        ("sgd", {"noise": 1, "problem": "reddi"}, "noise applies"),
        ("sgd", {"start": (1, 1), "problem": "reddi"}, "start applies"),
        ("sgd", {"start": (1, 2, 3)}, "two numbers"),
        ("sgd", {"start": (np.nan, 2)}, "finite"),
        ("sgd", {"rates": [0]}, r"rates\[0\] must be a finite number > 0"),
        ("sgd", {"rates": []}, "needs a learning_rate"),
        ("sgd", {"out": "page.doc"}, "must end in"),
        ("sgd", {"out": "no/such/folder.csv"}, "folder that exists"),
        ("sgd", {"problem": lambda x, y: x}, "start is needed"),
        ("sgd", {"problem": lambda x, y, z: x, "start": (1, 1)}, "3 arguments"),
        ("sgd", {"problem": lambda x, y: uo.ops.sum(x * y), "start": (1, 1)}, "elementwise"),
        ("sgd", {"problem": lambda x, y: x if x > 0 else y, "start": (1, 1)}, "elementwise"),
        ("sgd", {"problem": lambda w: w, "start": (1, 1)}, "one number"),
        ("sgd", {"problem": "log(x)", "start": (-1, 1)}, "finite number"),
        ("sgd", {"problem": "x + 9**9**9", "start": (1, 1)}, "fails at its start"),
        ("sgd", {"problem": "x +", "start": (1, 1)}, "not a formula"),
        ("sgd", {"problem": "x + z", "start": (1, 1)}, "got 'z'"),
        ("sgd", {"problem": "print(x)", "start": (1, 1)}, "a formula can hold"),
        ("sgd", {"problem": "x+" * 300 + "y", "start": (1, 1)}, "400 characters"),
    ],
)
def test_bad_input_is_refused_by_name(entry, arguments, message):
    with pytest.raises(uo.UnifiedOptError, match=message):
        uo.compare(entry, **arguments)
