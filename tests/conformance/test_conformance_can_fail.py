"""The suite catches the faults that optimizers really have, and says where they are."""

import copy
import dataclasses
import functools

import conformance_faults as faults
import numpy as np
import pytest

from unifiedopt.adapters import registry
from unifiedopt.adapters.math import Math
from unifiedopt.conformance import record, reports
from unifiedopt.conformance.catalogue import make_case
from unifiedopt.conformance.observe import Place
from unifiedopt.conformance.selection import Selection
from unifiedopt.conformance.settings import telling_numbers
from unifiedopt.conformance.trial import try_case
from unifiedopt.conformance.verdict import Verdict
from unifiedopt.rules import RULES


@pytest.fixture
def failure(monkeypatch):
    """What a case says of a kernel with this fault."""

    def run(fault, optimizer="adam", case="float32", rounds=False, depth="short"):
        faults.install(fault, rounds, monkeypatch.setattr)
        [result] = try_case(make_case(RULES[optimizer], case, depth), "numpy", ["native"])
        assert "raised" not in (result.failure or "")
        return result.failure

    return run


@pytest.mark.parametrize("case", ["float32", "float64", "recipe"])
@pytest.mark.parametrize("optimizer", list(RULES))
def test_the_same_kernel_without_a_fault_passes(failure, optimizer, case):
    assert failure(faults.faultless, optimizer, case) is None


@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "adamw", "nadam", "radam", "lamb"])
def test_epsilon_moved(failure, optimizer):
    assert "slot 'weight'" in failure(faults.epsilon_moved, optimizer)


# Lamb's step is in proportion to the weight, so there the order makes no difference.
@pytest.mark.parametrize("optimizer", [name for name in RULES if name != "lamb"])
def test_decay_order_swapped(failure, optimizer):
    assert "after step 2, in weight 'unscaled'" in failure(faults.decay_swapped, optimizer, "recipe")


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "adamax", "nadam", "radam", "lamb", "adafactor"])
def test_step_off_by_one(failure, optimizer):
    assert "after step 1, in weight 'plain'" in failure(faults.step_off_by_one, optimizer)


@pytest.mark.parametrize("optimizer", list(RULES))
def test_rate_read_one_step_late(failure, optimizer):
    schedule = make_case(RULES[optimizer], "float32", "short").weights[0].group["learning_rate"]

    def fault(xp, arrays, h):
        return faults.faultless(xp, arrays, faults.changed(h, lr=schedule(int(h.step) + 1)))

    assert "after step 1," in failure(fault, optimizer)


NUMBERS = [(name, option) for name, rule in RULES.items() for option in (*telling_numbers(rule), "weight_decay")]


@pytest.mark.parametrize(("optimizer", "option"), [pair for pair in NUMBERS if "accumulator" not in pair[1]])
def test_any_number_off_by_a_hundredth(failure, optimizer, option, monkeypatch):
    monkeypatch.setattr(RULES[optimizer].options[option], "native", True)  # the faulty kernel knows every option

    def fault(xp, arrays, h):
        value = getattr(h, option)
        return faults.faultless(
            xp, arrays, h if isinstance(value, str) else faults.changed(h, **{option: 0.99 * value})
        )

    cases = [("float64", "short"), ("sparse", "short"), ("float64", "wide")]
    assert any(failure(fault, optimizer, case, rounds=True, depth=depth) for case, depth in cases)


def test_the_first_step_weight_and_slot_are_named(failure):
    assert "after step 13, in weight 'plain', slot 'v': error 1.0e-07, bound 1e-10" in failure(
        faults.late_drift_in_v, case="float64"
    )


def test_only_a_kernel_that_declares_rounding_gets_the_wider_bound(failure):
    def rounds_beta(xp, arrays, h):
        return faults.faultless(xp, arrays, faults.changed(h, beta_1=float(np.float32(h.beta_1))))

    assert "bound 1e-10" in failure(rounds_beta, case="float64")
    assert failure(rounds_beta, case="float64", rounds=True) is None
    assert "bound 2e-05" in failure(faults.step_off_by_one, case="float64", rounds=True)


def test_nan_never_passes(failure):
    assert "slot 'weight': error inf" in failure(lambda *args: faults.faultless(*args) | {"weight": np.nan})


def test_a_kernel_that_changes_the_gradient(failure):
    assert "slot 'gradient'" in failure(lambda *args: faults.faultless(*args) | {"gradient": 0.0})


def test_an_exception_fails_its_own_run_only(monkeypatch):
    faults.install(lambda *args: 1 / 0, assign=monkeypatch.setattr)
    broken, sound = try_case(make_case(RULES["sgd"], "float64", "short"), "numpy", ["native", "ops"])
    assert broken.failure.startswith("raised ZeroDivisionError")
    assert sound.failure is None


def test_a_native_kernel_runs_although_fused_has_just_passed(monkeypatch):
    faults.install(faults.step_off_by_one, assign=monkeypatch.setattr)
    fused, native = try_case(make_case(RULES["adam"], "float32", "short"), "numpy", ["fused", "native"])
    assert fused.failure is None
    assert "after step 1" in native.failure


def bfloat16_products(xp, a, b):
    return (a.astype("bfloat16").astype("float32") @ b.astype("bfloat16").astype("float32")).astype("float32")


def tf32_products(xp, a, b):
    return np.matmul(*((x.view("int32") & -(1 << 13)).view("float32") for x in (a, b)))


def units_twice_as_fine(xp, x, least):
    return Math.binade(xp, x, least) / 2


def blocks_in_reverse(xp, of_blocks, like):
    return Math.spread(xp, of_blocks[::-1], like)


def noise_alike_in_every_lane(xp, like, dtype):
    return np.zeros(like.shape, dtype)


@pytest.mark.parametrize(
    ("optimizer", "case", "operation", "fault", "bound"),
    [
        ("muon", "exact_products", "matmul", tf32_products, "1e-04"),
        ("muon", "half_products", "half_product", bfloat16_products, "2e-02 (each product"),
        ("adam", "compact", "lanes", noise_alike_in_every_lane, "1e-10"),
        ("adam", "half_16_bits", "binade", units_twice_as_fine, "2e-02 (a slot"),
        ("adam", "half_8_bits", "spread", blocks_in_reverse, "7e-02 (a slot"),
    ],
)
def test_faults_in_products_and_compact_state(monkeypatch, optimizer, case, operation, fault, bound):
    xp, case = registry.load("numpy").math, make_case(RULES[optimizer], case, "short")
    [sound] = try_case(case, "numpy", ["ops"])
    monkeypatch.setattr(xp, operation, functools.partial(fault, xp))
    [faulty] = try_case(case, "numpy", ["ops"])
    assert sound.failure is None
    assert f"bound {bound}" in faulty.failure


def reshapes_by_columns(xp, x, shape):
    return np.reshape(x, shape, order="F")


@pytest.mark.parametrize(
    ("optimizer", "case", "operation", "fault", "where"),
    [
        ("adam", "cautious", "maximum", lambda xp, share, least: np.maximum(share, 1), "slot 'weight'"),
        ("muon", "views", "reshape", reshapes_by_columns, "weight 'fused'"),
        ("soap", "float32", "qr", Math.any_qr, "slot 'basis_0'"),
        ("prodigy", "float32", "abs", lambda xp, x: 0.5 * np.abs(x), "slot 'd'"),
    ],
)
def test_faults_in_caution_views_bases_and_totals(monkeypatch, optimizer, case, operation, fault, where):
    xp, case = registry.load("numpy").math, make_case(RULES[optimizer], case, "short")
    [sound] = try_case(case, "numpy", ["ops"])
    monkeypatch.setattr(xp, operation, functools.partial(fault, xp))
    [faulty] = try_case(case, "numpy", ["ops"])
    assert sound.failure is None
    assert where in faulty.failure


def test_the_wrong_weights_for_evaluation(monkeypatch):
    rule = RULES["schedulefreesgd"]
    case, right = make_case(rule, "float32", "short"), rule.evaluation

    def evaluation(xp, w, s, h):
        return right(xp, w, s, h) if h.engine == "reference" else w

    monkeypatch.setattr(rule, "evaluation", staticmethod(evaluation))
    [run] = try_case(case, "numpy", ["ops"])
    assert "after step 2, in weight 'plain', slot 'evaluated'" in run.failure


def test_records_are_compared_within_the_bound_of_their_case(tmp_path):
    [run] = try_case(make_case(RULES["muon"], "half_products", "short"), "numpy", ["ops"])

    def verdict(factor):
        other = dataclasses.replace(run, snapshots=copy.deepcopy(run.snapshots))
        other.snapshots[run.steps][Place("tall", "weight")] *= factor
        records = [record.BackendRecord("numpy", Selection(), runs=[one]) for one in (run, other)]
        (tmp_path / "both.json").write_text(record.to_json(records))
        return Verdict(record.read([tmp_path / "both.json"]))

    assert verdict(1.01).agrees and not verdict(1.03).agrees
    assert run.bound.reason in reports.as_html(verdict(1.0))
