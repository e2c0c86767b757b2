"""`diff` by the names of frameworks, which needs none of them."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.cli import main
from unifiedopt.optimizer import RULES


def options(causes):
    return [cause.option for cause in causes]


def test_causes_are_ranked_by_what_they_measure():
    result = uo.diff("rmsprop", "torch", "keras")
    assert options(result.causes) == ["epsilon_mode", "learning_rate", "epsilon", "rho"]
    assert "rate_in_buffer" in options(result.dormant)
    assert result.causes[1].effect.ordinary == pytest.approx(0.9)  # a tenth of the rate goes a tenth of the way
    assert "rate_in_buffer" in options(uo.diff("rmsprop", "torch", "keras", momentum=0.9).causes)


def test_the_rate_inside_the_buffer_shows_only_when_the_rate_changes():
    result = uo.diff("momentum", "torch", "keras", lr=0.1)
    assert (options(result.causes), result.drift.steady, result.drift.where.halving) == (["rate_in_buffer"], 0, True)
    assert "while the rate is steady" in str(result)
    assert uo.diff("sgd", "torch", "keras", lr=0.1, weight_decay=0.1).agree  # no buffer, so no difference


def test_a_cause_that_another_hides_on_one_side_is_found_on_the_other():
    result = uo.diff("adam", "torch", "keras", epsilon=0.0, **{"keras.weight_decay": 0.1})
    assert sorted(options(result.causes)) == ["weight_decay", "weight_decay_mode"]


def test_a_new_rule_is_diagnosed_from_its_own_options(monkeypatch):
    class Bent(uo.SGD, enrol=False):
        conventions = {"torch": {"momentum": 0.5, "nesterov": True}, "keras": {"momentum": 0.5, "lazy": True}}

    monkeypatch.setitem(RULES, "bent", Bent)
    result = uo.diff("bent", "torch", "keras")
    assert options(result.causes) == ["nesterov"]
    assert "lazy" in options(result.dormant)


def test_the_conventions_of_schedule_free():
    assert uo.diff("schedulefreeadamw", "schedulefree", "optax").agree
    assert options(uo.diff("schedulefreeadamw", "uo", "optax", warmup_steps=5).causes) == ["warmup_from_zero"]
    assert options(uo.diff("schedulefreeadamw", "uo", "keras", weight_decay=0.1).causes) == ["decays_z"]


def test_each_trial_has_an_estimate_of_its_own():
    """Without ε Prodigy is blind to the size of the gradients. It would not be if the three sizes shared one d."""
    result = uo.diff("prodigy", "prodigyopt", "uo", epsilon=0.0, **{"b.d_coef": 3.0})
    steady = [drift for trial, drift in result.drift.by_trial.items() if not trial.halving]
    assert options(result.causes) == ["d_coef"]
    assert steady == pytest.approx([result.drift.ordinary] * 3)


def test_live_muons_differ_where_they_route_a_weight_differently():
    def met(**routes):
        return uo.Muon(**routes).init({"table": np.ones((4, 3)), "qkv": np.ones((6, 2)), "bias": np.ones(3)})

    result = uo.diff(met(), met(adam_weights="table", split={"qkv": 3}))
    causes = {one.weights: options(one.causes) for one in (result, *result.others)}
    assert causes == {("table",): ["adam_weights"], ("qkv",): ["split"], ("bias",): []}
    with pytest.raises(uo.errors.InvalidTypeError, match="diff takes no split"):
        uo.diff("muon", "torch", "uo", split={"qkv": 3})


def test_a_rate_without_a_default_is_no_difference():
    assert uo.diff("adamax", "torch", "optax").agree
    assert options(uo.diff("adamax", "torch", "optax", **{"b.lr": 0.1}).causes) == ["learning_rate"]


def test_the_other_direction_is_offered_where_only_it_has_a_match():
    result = uo.diff("rmsprop", "optax", "torch")
    assert (result.match.exact, result.match.remaining) == (False, ("epsilon_mode",))
    assert "eps_in_sqrt=False" in result.reverse_match.call
    assert result.reverse_match.call in str(result)


def test_the_printed_calls_make_each_side():
    result = uo.diff("adamw", "tensorflow", "unifiedopt", beta_1=0.8, clipnorm=0.5)
    assert result.match is None
    for side, like in ((result.a, "keras"), (result.b, None)):
        expected = uo.AdamW(beta_1=0.8, clip_norm=0.5, like=like).settings()
        assert eval(side.call).settings() == side.optimizer().settings() == expected


def test_a_printed_call_with_a_schedule_runs():
    rate = uo.schedules.Warmup(uo.schedules.Cosine(0.1, 100), 5)
    assert eval(uo.diff("sgd", "torch", "paddle", learning_rate=rate).a.call).learning_rate == rate


def test_a_setting_for_one_side_is_read_in_that_sides_spelling():
    result = uo.diff("adafactor", "torch", "optax", **{"optax.eps": 1e-20, "a.eps": (1e-10, 0.5)})
    epsilons = [(side.settings["epsilon_1"], side.settings["epsilon_2"]) for side in (result.a, result.b)]
    assert epsilons == [(1e-10, 0.5), (1e-20, 1e-3)]


def test_averages_and_accumulation_count():
    assert options(uo.diff(uo.SGD(ema_decay=0.9), uo.SGD()).causes) == ["ema_decay"]
    assert options(uo.diff(uo.SGD(ema_decay=0.9, ema_warmup=True), uo.SGD()).causes) == ["ema_decay", "ema_warmup"]
    assert options(uo.diff(uo.SGD(accumulate_steps=5), uo.SGD()).causes) == ["accumulate_steps"]


def test_schedules_that_part_long_after_the_trials_end():
    def stepped(boundary):
        return uo.SGD(uo.schedules.ManualSteps([boundary], [0.1, 0.01]))

    assert options(uo.diff(stepped(90_000), uo.SGD(0.1)).causes) == ["learning_rate"]
    assert uo.diff(stepped(90_000), stepped(90_000)).agree


def test_different_rules_are_one_cause():
    assert options(uo.diff(uo.Adam(), uo.Lion()).causes) == ["rule"]
    assert uo.diff(uo.Adam(), uo.AdamW(weight_decay=0)).agree


def test_groups_are_compared_weight_by_weight():
    def stepped(opt, **sizes):
        weights = {name: np.ones(size) for name, size in sizes.items()}
        opt.apply_gradients({name: np.ones(size) for name, size in sizes.items()}, weights)
        return opt

    settings = {"learning_rate": uo.schedules.Cosine(0.1, 50), "engine": "reference", "weight_decay": 0.1}
    a = stepped(uo.SGD(exclude_from_weight_decay="bias", **settings), kernel=6, bias=2)
    b = uo.SGD(groups=uo.Group("b", weight_decay=0, learning_rate_multiplier=2), **settings)
    with pytest.raises(uo.InvalidValueError, match="has met none"):
        uo.diff(a, b)
    result = uo.diff(a, stepped(b, b=2, w=6))
    assert (result.weights, options(result.causes), result.drift.ordinary) == (
        ("bias",),
        ["learning_rate"],
        pytest.approx(0.5),
    )
    assert [(other.weights, other.agree) for other in result.others] == [(("kernel",), True)]
    with pytest.raises(uo.InvalidValueError, match="do not correspond"):
        uo.diff(a, stepped(b, b=2, w=6, extra=3))


@pytest.mark.parametrize(
    ("line", "code", "text"),
    [
        ("adam torch paddle", 0, "torch and paddle agree"),
        ("Adam pytorch keras betas=(0.8,0.9) keras.epsilon=1e-8", 1, "beta_2=0.9, epsilon=1e-08"),
        ("adam tf1 tf2", 1, "No native call of tf2 is known"),
        ("adam torch torch b.eps=1e-3", 1, "To make B (torch) match A (torch)"),
        ("adm torch keras", 2, "did you mean 'adam'"),
        ("adam torch keras betas=0.9,0.9,0.9", 2, "betas cannot be"),
        ("adam torch mxnet", 2, "unknown framework 'mxnet'"),
        ("lamb torch keras", 2, "like='torch' has no Lamb"),
        ("adam torch keras rho=0.9", 2, "no option 'rho'"),
        ("adam torch keras beta_1=2", 2, "beta_1 must be"),
        ("adam torch keras betas=0.9", 2, "stands for beta_1 and beta_2"),
        ("adam torch keras paddle.epsilon=1", 2, "one of the two sides"),
        ("adam torch keras exclude_from_weight_decay=bias", 2, "weights of its own"),
        ("adam torch keras accumulate_steps=1000", 2, "up to 100"),
        ("adam torch keras 0.1", 2, "name=value"),
    ],
)
def test_the_command(capsys, line, code, text):
    assert main(["diff", *line.split()]) == code
    captured = capsys.readouterr()
    assert text in (captured.err if code == 2 else captured.out)


def test_wrong_calls_from_python():
    with pytest.raises(uo.InvalidTypeError, match=r"three names .* got \(str, Adam\)"):
        uo.diff("torch", uo.Adam())
    with pytest.raises(uo.InvalidTypeError, match="takes no epsilon"):
        uo.diff(uo.Adam(), uo.Adam(), epsilon=0.1)
    with pytest.raises(uo.InvalidTypeError, match="got int"):
        uo.diff(uo.Adam(), 3)


def test_the_command_imports_no_framework_and_no_compiler():
    code = (
        "import sys; from unifiedopt.cli import main; main(['diff', 'rmsprop', 'torch', 'keras']);"
        "print({'torch', 'tensorflow', 'keras', 'paddle', 'jax', 'optax', 'numba'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8", check=True).stdout
    assert "differ" in output and output.endswith("set()\n")


def test_the_tables_in_the_docs_are_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_differences.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page.count("\n| Optimizer |") == 2
    assert script["page"]() == page, "run python docs/make_differences.py"
