"""The reports name the worst run, pair each error with its engine, and mark what is over its bound."""

import copy
import io
import json
import re

import conformance_faults as faults
import pytest
from rich.console import Console

from unifiedopt.adapters.registry import BUILT_IN
from unifiedopt.conformance import record, reports
from unifiedopt.conformance.catalogue import make_case
from unifiedopt.conformance.observe import Place
from unifiedopt.conformance.selection import Selection
from unifiedopt.conformance.trial import try_case
from unifiedopt.conformance.verdict import Verdict
from unifiedopt.rules import RULES

ENGINES = ["reference", "ops", "native"]


@pytest.fixture(scope="module")
def sound():
    cases = [make_case(RULES[name], case, "short") for name in ("sgd", "adam") for case in ("float64", "float32")]
    with pytest.MonkeyPatch.context() as patch:
        faults.install(faults.faultless, assign=patch.setattr)
        return [run for case in cases for run in try_case(case, "numpy", ENGINES)]


def column(runs, label="numpy", **changes):
    """`changes` are by optimizer, case and engine."""
    runs = copy.deepcopy(runs)
    for run in runs:
        vars(run).update({"error": 0.0} | changes.get(f"{run.optimizer}_{run.case}_{run.engine}", {}))
    return record.BackendRecord(label, Selection(), runs=runs)


def terminal(verdict):
    reports.show(verdict, Console(file=(text := io.StringIO()), width=80))
    return text.getvalue()


def html_table(verdict, title):
    """Rows of cells by heading, with "!" before one that is coloured as a failure."""
    section = reports.as_html(verdict).split(f"<h2>{title}")[1].split("</table>")[0]
    rows = [re.findall(r"<t[hd]( class)?[^>]*>(.*?)</t[hd]>", row) for row in section.split("<tr>")[1:]]
    header, *rows = [["!" * bool(failed) + text for failed, text in row] for row in rows]
    assert all(header)
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_report_starts_with_the_run_that_is_nearest_its_bound(sound):
    nearest = column(sound, "torch", adam_float64_ops={"error": 3e-11})
    largest = column(sound, sgd_float32_native={"error": 2e-5})
    verdict = Verdict([largest, nearest])
    line = "Worst: backend torch, optimizer adam, case float64, engine ops, error 3.0e-11, bound 1e-10"
    assert terminal(verdict).splitlines()[0] == reports.as_markdown(verdict).splitlines()[0] == line
    assert f"</style>\n<h1>{line}</h1>" in reports.as_html(verdict)
    worst = json.loads(reports.as_json(verdict))["worst"]
    assert (worst["labels"], worst["where"], worst["error"]) == (["torch"], ["adam", "float64", "ops"], 3e-11)


def test_each_error_has_the_engine_that_made_it(sound):
    errors = {"adam_float64_ops": 3e-15, "adam_float64_native": 1e-15, "adam_float32_native": 4e-7}
    verdict = Verdict([column(sound, **{run: {"error": error} for run, error in errors.items()})])
    cells = [html_table(verdict, dtype)[1]["numpy<br>error engine"] for dtype in ("float64", "float32")]
    assert cells == ["3e-15 ops", "4e-07 native"]


def test_the_page_lists_every_run_and_marks_each_that_is_over(sound):
    over = {"sgd_float64_ops": {"error": 1.2e-10}, "sgd_float64_native": {"error": 1e-3}}
    verdict = Verdict([column(sound, **over, adam_float32_ops={"error": 9e-5})])
    rows = html_table(verdict, "Every run")
    assert sorted((row["optimizer"], row["case"], row["engine"]) for row in rows) == sorted(
        (run.optimizer, run.case, run.engine) for run in sound
    )
    assert [(row["engine"], row["error"], row["bound"]) for row in rows[:3]] == [
        ("native", "!1.0e-03 FAILED", "1e-10"),
        ("ops", "!1.2e-10 FAILED", "1e-10"),
        ("ops", "9.0e-05", "1e-04"),
    ]
    assert html_table(verdict, "float32")[0]["numpy<br>error engine"] == "0 reference"
    assert "1.0e-03 FAILED native" in terminal(verdict) and len(verdict.failures) == 2


@pytest.mark.parametrize("is_known", [False, True])
def test_a_difference_over_its_bound_is_marked_even_if_one_run_explains_it(sound, is_known):
    other = column(sound, "jax", sgd_float64_ops={"error": 1e-8, "failure": "wrong"} if is_known else {})
    other.runs[1].snapshots[14][Place("plain", "weight")] *= 1 + 1e-8
    verdict = Verdict([column(sound), other])
    figures = {(row["arithmetic"], row["backend"]): row["jax"] for row in html_table(verdict, "Against each other")}
    assert (figures["float64", "numpy"], figures["float32", "numpy"]) == ("!1.0e-08 FAILED", "0")
    who, engine = ("jax", "ops") if is_known else ("numpy against jax", "reference against ops")
    assert terminal(verdict).startswith(f"Worst: backend {who}, optimizer sgd, case float64, engine {engine}, error 1")


def test_a_wider_bound_on_one_weight_does_not_hide_another(sound):
    run = copy.deepcopy(sound[0])
    expected, (first, second, *_) = run.snapshots[14], [p for p in run.snapshots[14] if p.slot == "weight"]
    actual = expected | {first: expected[first] * (1 + 1e-6), second: expected[second] * (1 + 1e-9)}
    assert run.worst(actual, expected, [first.weight]) == (pytest.approx(10, 1e-3), pytest.approx(1e-9), second.weight)


@pytest.mark.parametrize("weight", ["plain", ""], ids=["named", "not on record"])
def test_a_kernel_that_rounds_is_shown_with_its_own_bound(sound, weight):
    verdict = Verdict([column(sound, sgd_float64_native={"error": 6e-8, "rounded": ["plain"], "weight": weight})])
    text = terminal(verdict)
    assert verdict.agrees and "error 6.0e-08, bound 2e-05\n" in text and "6e-08* native" in text


def test_a_process_that_stopped_is_worse_than_runs_that_pass(sound):
    missing = record.BackendRecord("jax", Selection(), failure="it is missing")
    for records in [missing], [column(sound), missing]:
        assert terminal(Verdict(records)).startswith("Worst: backend jax, stopped without a result\n")
        assert "it is missing" in reports.as_html(Verdict(records))


def test_six_backends_fit_80_columns_without_a_broken_word(sound):
    text = terminal(Verdict([column(sound, name) for name in BUILT_IN]))
    assert set(re.findall(r"\b(?:ref|tens)\w*", text)) == {"reference", "tensorflow"}
