"""`unifiedopt inspect`."""

import json
import textwrap

import pytest

import unifiedopt as uo
from unifiedopt.cli import main

PIPELINE = """\
train_config {
  num_steps: 400
  optimizer_config { ftrl_optimizer {
    l1_reg: 10
    learning_rate { manual_step_learning_rate { schedule { step: 50 learning_rate: 0.5 } } } } }
  optimizer_config { adam_optimizer { learning_rate { constant_learning_rate { learning_rate: 0.25 } } } }
  freeze_gradient: "[bold]"
}
"""


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.config").write_text(PIPELINE)

    def run(*arguments):
        return main(["inspect", *arguments]), *capsys.readouterr()

    return run


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_report(inspect):
    status, out, err = inspect("a.config")
    assert status == 0
    assert "warning: a.config, line 7: freeze_gradient has no effect" in err
    for row in (
        "System: EasyRec",
        "Optimizer: ftrl_optimizer, adam_optimizer",
        "l1_reg file, line 4 10.0",
        "l2_reg default 0.0",
        "freeze_gradient file, line 7 ['[bold]']",
        "49 0.002 0.25",
        "50 0.5 0.25",
        "400 0.5 0.25",
    ):
        assert row.split() in rows(out)
    call = textwrap.dedent(out.split("Python\n")[1].split("\n\n")[0])
    assert eval(call, {"uo": uo}).to_config() == json.loads(inspect("a.config", "--json")[1])


def test_json_can_be_inspected_in_turn(inspect, tmp_path):
    (tmp_path / "a.json").write_text(inspect("a.config", "--json", "--plot")[1])
    assert ["50", "0.5", "0.25"] in rows(inspect("a.json")[1])


def test_base_values_are_marked(inspect, tmp_path):
    (tmp_path / "a.yaml").write_text("learning_rate: {type: constant}")
    (tmp_path / "b.yaml").write_text("optimizer: {type: lamb}")
    assert inspect("a.yaml")[0] == 2
    assert ["type", "base,", "line", "1", "'lamb'"] in rows(inspect("a.yaml", "--base", "b.yaml")[1])


def test_frozen_names_the_backbone(inspect, tmp_path):
    (tmp_path / "a.yaml").write_text("task: {freeze_backbone: true}\noptimizer: {type: sgd, sgd: {learning_rate: 1}}")
    assert inspect("a.yaml")[0] == 2
    assert "uo.Group(match=['^trunk'], frozen=True)" in inspect("a.yaml", "--frozen", "^trunk")[1]
    assert inspect("a.yaml", "--frozen")[0] == 0


def test_plot_in_the_terminal(inspect):
    lines = inspect("a.config", "--plot")[1].splitlines()
    assert f"{'0.5':>10} |{' ' * 8}{'*' * 56}" in lines
    assert f"{'0':>10} |{'*' * 8}" in lines


def test_plot_into_a_file(inspect, tmp_path):
    assert inspect("a.config", "--plot", "rate.svg")[0] == 0
    assert "Adam (groups[1])" in (tmp_path / "rate.svg").read_text()
    assert inspect("a.config", "--plot", "a.config")[0] == 2
    assert (tmp_path / "a.config").read_text() == PIPELINE


def test_a_group_that_reads_the_schedule_from_another_origin_has_its_own_column(tmp_path, capsys):
    opt = uo.SGD(uo.schedules.Polynomial(1.0, 10), groups=[uo.Group("b", schedule_origin=3)])
    (tmp_path / "own.json").write_text(json.dumps(opt.to_config()))
    assert main(["inspect", str(tmp_path / "own.json")]) == 0
    assert ["0", "1", "0.7"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("name", "text", "quoted"),
    [("a.yaml", "trainer:\n\tsteps: 1", r"'\tsteps: 1'"), ("a.json", "{\n// rate\n}", "'// rate'")],
)
def test_a_syntax_error_quotes_its_line(tmp_path, capsys, name, text, quoted):
    (tmp_path / name).write_text(text)
    assert main(["inspect", str(tmp_path / name)]) == 2
    message = capsys.readouterr().err
    assert "line 2: not valid" in message and quoted in message
