"""`unifiedopt conform`, with real worker processes."""

import copy
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from unifiedopt.cli import main
from unifiedopt.conformance import record
from unifiedopt.conformance.observe import Place
from unifiedopt.conformance.selection import ENGINES

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "backend"
SMALL = ["--optimizers", "sgd", "--cases", "float64", "--engines", "ops,native"]
SGD_ALONE = ["--backends", "numpy", *SMALL]


@pytest.fixture
def conform(capsys):
    def run(*arguments):
        try:
            status = main(["conform", *map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "new folder" / "numpy.json"
    assert main(["conform", *SGD_ALONE, "--json", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def with_example(tmp_path_factory):
    """Runs the command in an environment where the example backend is installed."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")  # a build writes into its source
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)

    def run(*arguments):
        command = [sys.executable, "-m", "unifiedopt", "conform", *map(str, arguments)]
        paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")

    return run


def edited(saved, tmp_path, edit):
    [changed] = copy.deepcopy(record.read([saved]))
    edit(changed)
    path = tmp_path / "edited.json"
    path.write_text(record.to_json([changed]))
    return path


def test_the_example_backend_installs_and_passes(with_example, tmp_path):
    result = with_example("--backends", "boxed", "--json", tmp_path / "boxed.json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stderr.startswith("Checking boxed.")
    assert "boxed: starting\nboxed: 10%\n" in result.stderr
    assert "ops, native" in result.stdout
    [found] = record.read([tmp_path / "boxed.json"])
    assert {run.engine for run in found.runs} == set(ENGINES)
    assert {"model", "recipe", "sparse", "half"} < {run.case for run in found.runs}


def test_processes_that_run_together_start_apart_and_record_in_order(with_example, tmp_path):
    """Otherwise both would compile each kernel."""
    note = "import sys\nfrom unifiedopt.conformance import trial\nreal = trial.checkpoints\n"
    note += f"log = open({str(tmp_path)!r} + '/' + sys.argv[1], 'w', 1)\n"
    note += "trial.checkpoints = lambda steps: print(steps, file=log) or real(steps)"
    chosen = ["--optimizers", "sgd", "--cases", "float64,recipe", "--engines", "ops", "--jobs", 2, "--setup", note]
    assert with_example("--backends", "numpy,boxed", *chosen, "--json", tmp_path / "both.json").returncode == 0
    assert [(tmp_path / name).read_text().split() for name in ("numpy", "boxed")] == [["14", "15"], ["15", "14"]]
    assert [[run.steps for run in one.runs] for one in record.read([tmp_path / "both.json"])] == [[14, 15]] * 2


def test_a_crash_costs_one_column(with_example):
    crash = "import os, sys\nif 'boxed' in sys.argv:\n"
    crash += "    from unifiedopt_boxed import framework\n    framework.descend = lambda *a: os.kill(os.getpid(), 9)"
    result = with_example("--backends", "boxed,numpy", *SMALL, "--setup", crash)
    assert result.returncode == 1
    assert "ended by signal 9" in result.stdout
    assert "during sgd float64 on the native engine" in result.stdout
    assert "--backends boxed --optimizers sgd --cases float64 --engines native" in result.stdout
    assert "1 failure in 3 runs" in result.stdout


def test_a_hang_is_ended(conform):
    status, out, _ = conform(*SGD_ALONE, "--timeout", "0.5", "--setup", "import time; time.sleep(3600)")
    assert status == 1
    assert "gave no answer for 0.5 s" in out


def test_a_backend_that_is_missing_fails(conform, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('not here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, out, _ = conform("--backends", "PyTorch")
    assert status == 1
    assert 'the torch backend cannot be imported (not here); run pip install ".[torch]"' in out


def test_a_failure_says_where_and_its_command_repeats_it(conform, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
    setup = "import conformance_faults as f; f.install(f.late_drift_in_v); print('noise', flush=True)"
    chosen = ["--optimizers", "Adam", "--cases", "float32,float64", "--engines", "ops,native"]
    status, out, _ = conform("--backends", "numpy", *chosen, "--setup", setup)
    finding = "after step 13, in weight 'plain', slot 'v'"
    assert (status, "FAILED native" in out, finding in out, "1 failure in 4 runs" in out) == (1, True, True, True)
    program, _, *arguments = shlex.split(out.split("Repeat it: ")[1].splitlines()[0])
    status, out, _ = conform(*arguments)
    assert (program, status, finding in out, "1 failure in 1 run " in out) == ("unifiedopt", 1, True, True)


@pytest.mark.backend("jax")
def test_jax_gets_64_bits_in_its_own_process_only(conform, monkeypatch):
    monkeypatch.delenv("JAX_ENABLE_X64")
    monkeypatch.setenv("UNIFIEDOPT_BACKEND", "numpy")
    assert conform("--backends", "jax", *SMALL[:4], "--engines", "reference")[0] == 0
    assert "JAX_ENABLE_X64" not in os.environ


def test_equal_records_agree(conform, saved):
    status, out, _ = conform("--compare", saved, saved)
    assert status == 0
    assert "PASSED: 4 runs on numpy, numpy#2" in out


@pytest.mark.parametrize(
    ("since", "when"), [(1, "1"), (2, "2"), (7, "10 (they agree after step 2, and none between is on record)")]
)
def test_records_that_each_pass_can_still_disagree(conform, saved, tmp_path, since, when):
    def shift(changed):
        for run in changed.runs:
            for step, snapshot in run.snapshots.items():
                snapshot[Place("plain", "weight")] *= 1 + 1e-8 * (step >= since)

    other = edited(saved, tmp_path, shift)
    assert conform("--compare", other)[0] == 0
    status, out, _ = conform("--compare", saved, other, "--junit", tmp_path / "junit.xml")
    assert status == 1
    assert f"first differ after step {when}, in weight 'plain', slot 'weight': error 1.0e-08, bound 1e-10" in out
    failed = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert [test.get("name") for test in failed] == ["numpy against numpy#2"]


def test_reports_keep_a_backends_words_as_text(conform, saved, tmp_path):
    words = "<script>[bold]a & b\x1b[2J\x00"
    other = edited(saved, tmp_path, lambda changed: setattr(changed.runs[0], "failure", words))
    paths = {name: tmp_path / name for name in ("json", "html", "junit", "markdown")}
    status, out, _ = conform("--compare", other, *(word for name in paths for word in (f"--{name}", paths[name])))
    texts = {name: path.read_text("utf-8") for name, path in paths.items()}
    assert status == 1
    assert "<script>[bold]a & b" in out and "\x1b[2J" not in out
    assert "&lt;script&gt;" in texts["html"] and "<script" not in texts["html"]
    assert "| sgd | 0 FAILED ops |" in texts["markdown"]
    suite = ElementTree.fromstring(texts["junit"]).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert suite.find("testcase[@name='sgd float64 ops']/failure").get("message").startswith("<script>")
    data = json.loads(texts["json"], parse_constant=pytest.fail)
    assert (data["agrees"], data["failures"][0]["message"]) == (False, words)


@pytest.mark.parametrize(
    ("field", "message"), [("digest", "different forms of the case sgd float64"), ("case", "no case in common")]
)
def test_records_of_other_cases_are_refused(conform, saved, tmp_path, field, message):
    other = edited(saved, tmp_path, lambda changed: [setattr(run, field, "other") for run in changed.runs])
    status, _, err = conform("--compare", saved, other)
    assert (status, message in err) == (2, True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: text.replace("conformance-2", "conformance-0"),
        lambda text: text.replace("[4, 3]", "[4, 300]"),
        lambda text: text.replace('"runs": [', '"runs": [], "others": ['),
        lambda text: text.replace('"snapshots": {', '"snapshots": {}, "others": {'),
        lambda text: text.replace('"14": [', '"13": ['),
    ],
)
def test_a_damaged_record_is_refused(conform, saved, tmp_path, damage):
    (tmp_path / "bad.json").write_text(damage(saved.read_text()))
    status, _, err = conform("--compare", saved, tmp_path / "bad.json")
    assert (status, "bad.json was not written by" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backends mxnet", "unknown backend 'mxnet'"),
        ("--backends numpy,", "names joined by commas"),
        ("--optimizers adamm", "did you mean 'adam'"),
        ("--cases dense", "unknown case 'dense'"),
        ("--engines auto", "unknown engine 'auto'"),
        ("--wide --full", "not allowed with"),
        ("--jobs 0", "--jobs must be"),
        ("--timeout nan", "--timeout must be"),
        ("--setup 'import ('", "--setup must be Python"),
        ("--json .", "--json needs a file that can be written"),
        ("--json a --html ./a", "named twice"),
        ("--compare a --json a", "named twice"),
        ("--compare a --full --jobs 1", "takes no --full, --jobs"),
        ("--compare absent.json", "absent.json"),
    ],
)
def test_misuse_is_status_2_and_writes_nothing(conform, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = conform(*shlex.split(arguments))
    assert (status, out, message in err, list(tmp_path.iterdir())) == (2, "", True, [])
