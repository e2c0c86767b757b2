"""The files, the terminal and the notebook forms of a comparison."""

import csv
import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.cli import main
from unifiedopt.teaching.drawing.scene import COLOURS

LABELS = ["=1+1", "_$\\nope{$ [bold]<b>&"]


@pytest.fixture(scope="module")
def comparison():
    entries = dict(zip(LABELS, ["adam", "sgd:lr=1"]))
    return uo.compare(entries, problem="bowl", steps=6, rates=[0.01, 0.1], title="$\\nope{$")


def count_pixels(image, colour):
    wanted = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)
    return int((np.abs(np.asarray(image.convert("RGB"), int) - wanted).max(axis=2) < 25).sum())


def test_the_command_prints_a_ranking_and_writes_each_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "compare sgd:lr=1 adam --problem bowl --start -1 0.5 --steps 5 --out a.html --out b.SVG --out c.pdf"
    assert main(words.split()) == 0
    printed = capsys.readouterr()
    assert printed.out.index("Adam") < printed.out.index("SGD") < printed.out.index("diverged at step")
    assert "same budget" in printed.out
    assert printed.err == ""
    assert (tmp_path / "a.html").read_text("utf-8").startswith("<!doctype html>")
    assert ElementTree.parse(tmp_path / "b.SVG").getroot().tag.endswith("svg")
    assert (tmp_path / "c.pdf").read_bytes().startswith(b"%PDF")


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    uo.compare("sgd", "adam:lr=0.5", steps=4)
    bar = capsys.readouterr().err
    assert "35 runs" in bar
    assert "100%" in bar


def test_the_command_reports_bad_input_in_one_line(capsys):
    assert main(["compare", "adam", "--problem", "bowel"]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_missing_package_is_named_before_any_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(uo.MissingDependencyError, match=r'pip install "\.\[plot\]"'):
        uo.compare("sgd", problem=lambda x, y: pytest.fail("ran"), start=(0, 0), out=tmp_path / "a.png")


def test_csv_holds_the_runs_and_keeps_labels_as_text(comparison):
    rows = list(csv.DictReader(io.StringIO(comparison.csv())))
    adam = [row for row in rows if row["label"] == "'=1+1"]
    run = comparison.results["=1+1"].chosen
    assert [float(row["loss"]) for row in adam] == run.curve.tolist()
    assert [[float(row["x"]), float(row["y"])] for row in adam] == run.tracked[0].tolist()
    assert [(row["step"], row["diverged"]) for row in rows if row["label"] == LABELS[1]] == [
        ("0", "0"),
        ("1", "0"),
        ("2", "1"),
    ]


def test_the_table_keeps_labels_as_text(comparison):
    assert all(label in repr(comparison) for label in LABELS)


def test_the_picture_has_labelled_axes_and_the_real_paths(comparison):
    from PIL import Image

    figure = comparison.figure()
    paths, curves, sweep = figure.axes[:3]
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in (paths, curves)] == [("x", "y"), ("step", "loss")]
    assert sweep.get_xlabel().startswith("learning rate")
    np.testing.assert_array_equal(paths.lines[0].get_xydata(), comparison.results["=1+1"].chosen.tracked[0])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "=1+1, rate 0.1",
        f"{LABELS[1]}, rate 1: diverged at step 2",
    ]
    image = Image.open(io.BytesIO(comparison._repr_png_()))
    assert all(count_pixels(image, colour) > 100 for colour in COLOURS[:2])


def test_the_picture_shows_calm_runs_and_ranks_the_best():
    arguments = {"steps": 120, "rates": [0.001, 0.0032]}
    calm, wild = (uo.compare("momentum", "lars:lr=40", calm=flag, **arguments) for flag in (True, False))
    assert calm.ranking == wild.ranking
    for comparison, rate, caption in [(calm, 0.001, "rate 0.001 (#1 at 0.0032)"), (wild, 0.0032, "rate 0.0032")]:
        figure, run = comparison.figure(), comparison.results["Momentum"].at(rate)
        np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), run.curve)
        assert figure.legends[0].get_texts()[0].get_text() == f"Momentum, {caption}"
        assert "rate" not in figure.legends[0].get_texts()[1].get_text()  # a fixed one stays, however wild


@pytest.mark.parametrize("rates", [[1e-5, 1.3e-5], [0.0011, 0.006], [0.0011, 0.06]])
def test_the_labels_of_a_short_logarithmic_axis_stay_apart(rates):
    figure = uo.compare("adam", problem="bowl", steps=9, rates=rates).figure()
    figure.draw_without_rendering()
    for axis in (figure.axes[1].yaxis, figure.axes[2].xaxis, figure.axes[2].yaxis):
        low, high = axis.get_view_interval()
        ticks = [tick for tick in axis.get_major_ticks() + axis.get_minor_ticks() if low <= tick.get_loc() <= high]
        boxes = [tick.label1.get_window_extent() for tick in ticks if tick.label1.get_text()]
        assert len(boxes) >= 2
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_prodigy_is_a_level_among_the_rates_of_others():
    comparison = uo.compare("prodigy", "sgd", steps=3, rates=[1e-4, 1e-3])
    level = comparison.figure().axes[2].lines[0]
    assert list(level.get_ydata()) == [comparison.results["Prodigy"].chosen.final_loss] * 2


def test_the_film_draws_the_paths_step_by_step(comparison, tmp_path):
    from PIL import Image, ImageSequence

    comparison.save(tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        drawn = [count_pixels(frame, COLOURS[0]) for frame in ImageSequence.Iterator(film)]
    assert len(drawn) == 7
    assert drawn[0] < drawn[3] < drawn[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arguments",
    [
        {"problem": "rosenbrock", "learning_rate": 1e9, "rates": [1e8]},
        {"problem": "bowl", "start": (0, 0), "learning_rate": 0, "rates": []},
        {"problem": "x^2 - y^2 + sqrt(x + 1)", "start": (-0.9, 0.1), "noise": 0.5, "rates": [0.01, 1]},
        {"problem": "sparse", "seeds": 2, "rates": [1]},
        {"problem": lambda w: uo.ops.sum(w**2), "start": [1, 2, 3], "rates": [0.1, 0.5]},
    ],
    ids=["all diverge", "no move", "negative and partly undefined", "model", "no map"],
)
def test_awkward_results_can_be_drawn(arguments):
    comparison = uo.compare("sgd", steps=3, **arguments)
    assert comparison._repr_png_().startswith(b"\x89PNG")
    assert '"label":"SGD"' in comparison.html()
