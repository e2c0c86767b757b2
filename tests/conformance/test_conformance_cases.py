"""The cases follow from the rules, and exercise what they claim to."""

import dataclasses
import itertools

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.conformance.case import WEIGHT_SIZE, GradientSource, Weight
from unifiedopt.conformance.catalogue import CASES, make_case, usual_cases
from unifiedopt.conformance.observe import COMPILED, WHOLE, Place, errors, observe
from unifiedopt.conformance.selection import Selection
from unifiedopt.conformance.trial import try_case
from unifiedopt.conformance.variants import axes, variants
from unifiedopt.engines.cpu.source import source_of
from unifiedopt.optimizer import Slot
from unifiedopt.options import BELOW_ONE, flag, one_of, option
from unifiedopt.rules import RULES

each_rule = pytest.mark.parametrize("rule", list(RULES.values()), ids=list(RULES))


def final(case):
    return observe(case, "numpy", "reference", [case.steps]).snapshots[case.steps]


@each_rule
def test_every_value_of_every_option_is_in_a_variant(rule):
    found = variants(rule)
    assert len({variant.name for variant in found}) == len(found)
    for name, values in axes(rule).items():
        assert {rule.resolved(variant.options)[name] for variant in found} == set(values), name


@each_rule
def test_no_change_is_tiny_beside_its_weight(rule):
    case = make_case(rule, "float32", "wide")
    snapshots = observe(case, "numpy", "reference", [1, 2]).snapshots.values()
    for weight in case.weights:
        first, second = (np.abs(then[Place(weight.name, "weight")]).max() for then in snapshots)
        assert (first or second) > 5e-3 * WEIGHT_SIZE  # a warm-up from 0 starts with no change, which is exact


def idle_features(case):
    """The options, and the arguments of groups, that the case's result does not depend on."""

    def without(options, key):
        dependents = ("ema_warmup", "ema_start_step", "ema_init") if key == "ema_decay" else ()
        return {other: value for other, value in options.items() if other not in (key, *dependents)}

    features = case.options.keys() - variants(case.rule)[0].options
    lessened = {key: dataclasses.replace(case, options=without(case.options, key)) for key in features}
    for place, weight in enumerate(case.weights):
        for key in weight.group:
            weights = list(case.weights)
            weights[place] = dataclasses.replace(weight, group=without(weight.group, key))
            lessened[weight.name, key] = dataclasses.replace(case, weights=tuple(weights))
    expected = final(case)
    return {key for key, less in lessened.items() if max(errors(final(less), expected).values()) < 1e-3}


@pytest.mark.parametrize("name", ["recipe", "sparse", "half", "cautious"])
def test_every_feature_of_a_case_changes_its_result(name):
    """For one of two rules, because a decay mode changes nothing where it is the default."""
    assert set.intersection(*(idle_features(make_case(rule, name, "wide")) for rule in (uo.Adam, uo.AdamW))) == set()


def test_every_route_and_option_of_the_views_changes_their_result():
    assert idle_features(make_case(uo.Muon, "views", "wide")) == set()


@pytest.mark.parametrize("name", ["float64", "float32", "recipe", "half"])
def test_prodigys_estimate_grows_and_does_not_run_away(name):
    case = make_case(uo.Prodigy, name, "wide")
    assert 1.2 < final(case)[Place(case.weights[0].name, "d")] / case.options["d0"] < 10


def test_what_all_of_prodigys_groups_share_changes_the_result():
    case = make_case(uo.Prodigy, "float64", "wide")
    assert case.options.keys() == set(uo.Prodigy.common_options)
    for name in ("beta_3", "growth_rate"):
        without = dataclasses.replace(case, options=case.options | {name: None})
        assert max(errors(final(without), final(case)).values()) > 1e-3


def test_the_exclusion_from_the_trust_ratio_changes_the_result():
    case = make_case(uo.Lamb, "half", "wide")
    assert "exclude_from_layer_adaptation" in case.options.keys() - idle_features(case)


def test_the_recipe_accumulates_and_skips():
    case = make_case(uo.Adam, "recipe", "wide")
    result = final(case)
    assert result[Place(WHOLE, "skipped_steps")] == 1
    assert result[Place(WHOLE, "step_count")] == case.steps // 2 - 1
    assert result[Place("decoupled", "accumulated")].any()


def test_a_full_run_takes_every_case_over_200_steps_and_a_short_one_is_a_part_of_it():
    for name in CASES:
        short, full = make_case(uo.Muon, name, "short"), make_case(uo.Muon, name, "full")
        assert short.steps < 200 <= full.steps
        assert repr(short.weights) == repr(full.weights[: len(short.weights)])


def test_a_compiler_that_numba_hides_gets_the_typical_rules_and_in_a_full_run_all():
    def compiled(depth, hidden=True):
        return [name for name in RULES if COMPILED in Selection(depth=depth).engines_for(name, hidden)]

    assert compiled("short") == compiled("wide") == ["adam", "lamb"]
    assert (compiled("full"), compiled("full", hidden=False)) == (list(RULES), [])


class Smoothed(uo.Optimizer, enrol=False):
    """`lookahead` and `blend` do nothing until `smoothing` is on, and `blend` nothing without `lookahead`."""

    smoothing: float = option(BELOW_ONE, "", default=0.0)
    lookahead: bool = option(flag, "", default=False, kw_only=True)
    blend: str = option(one_of("mean", "larger"), "", default="mean", kw_only=True)

    @staticmethod
    def slots(h):
        return {"m": Slot()} if h.smoothing else {}

    @staticmethod
    def update(xp, w, g, s, h):
        if not h.smoothing:
            return w - h.lr * g
        s.m = h.smoothing * s.m + (1 - h.smoothing) * g
        if not h.lookahead:
            return w - h.lr * s.m
        return w - h.lr * ((s.m + g) / 2 if h.blend == "mean" else xp.maximum(s.m, g))


def test_a_new_rule_gets_every_branch_tried_with_no_entry_anywhere():
    def branch(options):
        return options["smoothing"] > 0 and (options["blend"] if options["lookahead"] else True)

    assert {branch(variant.options) for variant in variants(Smoothed)} == {False, True, "mean", "larger"}
    cases = [make_case(Smoothed, name, "short") for name in usual_cases(Smoothed, "wide")]
    assert [run.failure for case in cases for run in try_case(case, "numpy", ["ops"])] == [None] * 5


def test_a_digest_changes_with_the_case_and_only_then():
    case = make_case(uo.Adam, "recipe", "wide")
    assert case.digest() == make_case(uo.Adam, "recipe", "wide").digest()
    assert " at 0x" not in repr((case.options, case.weights))
    changes = [{}, {"steps": 3}, {"rule": uo.AdamW}, {"options": {}}, {"weights": (Weight("w", GradientSource()),)}]
    for a, b in itertools.combinations(changes, 2):
        assert dataclasses.replace(case, **a).digest() != dataclasses.replace(case, **b).digest()


def test_a_digest_is_the_one_in_stored_records():
    assert make_case(uo.Adam, "sparse", "short").digest() == "13553265655da17f"
    assert make_case(uo.Muon, "float64", "short").digest() == "af960c4266f2144d"


def test_decays_that_differ_only_on_the_host_share_a_kernel():
    def source(mode):
        opt = uo.SGD(weight_decay=0.1, weight_decay_mode=mode, engine="ops")
        opt.apply_gradients([np.ones(2)], [np.ones(2)])
        return source_of(opt._stepper.plan.batches[0].task).text

    assert source("decoupled") == source("unscaled") != source("l2")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["recipe", "sparse"])
def test_values_that_are_discarded_raise_no_numpy_warning(name):
    [run] = try_case(make_case(uo.Lamb, name, "wide"), "numpy", ["ops"])
    assert run.failure is None
