"""Shapes, nestings and hyperparameters that no fixed case has."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unifiedopt as uo
from unifiedopt.conformance.case import Case, GradientSource, Weight
from unifiedopt.conformance.observe import error
from unifiedopt.conformance.record import BOUNDS
from unifiedopt.conformance.settings import own_options, telling_numbers
from unifiedopt.conformance.trial import try_case
from unifiedopt.conformance.variants import axes, variants
from unifiedopt.engines.cpu.job import CHUNK
from unifiedopt.options import BELOW_ONE, UP_TO_ONE
from unifiedopt.rules import RULES
from unifiedopt.shared_options import DECAY_MODES

STEPS = 4
ENGINES = ["ops", "fused", "native"]
ODD_SHAPES = [(), (0,), (0, 3), (3, 0), (1,), (1, 1), (1, 5), (5, 1), (2, 1, 3)]
LARGE_SHAPES = [(2 * CHUNK + 77,), (3, CHUNK // 200, 257)]

rules = st.sampled_from(list(RULES.values()))
shapes = st.lists(st.sampled_from([2, 1, 3, 0, 7]), max_size=4).map(tuple)


def examples(backend, on_numpy, elsewhere):
    """Each example costs TensorFlow and JAX a compilation."""
    return settings(max_examples=on_numpy if backend == "numpy" else elsewhere)


def failures(backend, rule, options, some_shapes, engines=ENGINES, seed=0):
    weights = tuple(Weight(f"{n}:{shape}", GradientSource(shape, seed=seed + n)) for n, shape in enumerate(some_shapes))
    runs = try_case(Case("drawn", rule, options, weights, STEPS), backend, engines)
    return [f"{run.engine}: {run.failure}" for run in runs if run.failure]


@pytest.mark.parametrize("rule", [uo.Adam, uo.Lamb, uo.Adafactor])
def test_scalars_empty_weights_and_axes_of_one(backend, rule):
    assert failures(backend, rule, variants(rule)[0].options, ODD_SHAPES) == []


@pytest.mark.parametrize("rule", [uo.Lamb, uo.Adafactor])
def test_weights_of_several_chunks(backend, rule):
    assert failures(backend, rule, variants(rule)[0].options, LARGE_SHAPES, ["fused"]) == []


def test_any_shapes(backend):
    @examples(backend, 40, 3)
    @given(rules, st.lists(shapes, min_size=1, max_size=3), st.integers(0, 99))
    def check(rule, some_shapes, seed):
        assert failures(backend, rule, variants(rule)[0].options, some_shapes, seed=seed) == []

    check()


@st.composite
def hyperparameters(draw):
    rule = draw(rules)
    options = dict(variants(rule)[0].options)
    for name, value in telling_numbers(rule).items():
        is_decay = own_options(rule)[name].check in (BELOW_ONE, UP_TO_ONE)
        factors = st.floats(1 if name == "eta_plus" else 0.1, 2)
        options[name] = draw(st.just(0.0) | st.floats(0.05, 0.99) if is_decay else factors.map(value.__mul__))
    for name, values in axes(rule).items():
        if name not in telling_numbers(rule) or not draw(st.booleans()):
            options[name] = draw(st.sampled_from(values))
    options["weight_decay"] = draw(st.just(0.0) | st.floats(0.01, 0.3))
    options["weight_decay_mode"] = draw(st.sampled_from([rule.options["weight_decay_mode"].default, *DECAY_MODES]))
    for name in draw(st.sets(st.sampled_from(["clip_value", "clip_norm", "global_clip_norm"]))):
        options[name] = draw(st.floats(0.02, 0.2))
    return rule, options


def test_any_hyperparameters(backend):
    """Each example would need a kernel of its own, so the compiled engines have the next test."""

    @examples(backend, 100, 25)
    @given(hyperparameters())
    def check(drawn):
        assert failures(backend, *drawn, [(4, 3)], ["ops"]) == []

    check()


def test_any_hyperparameters_compiled(backend):
    @examples(backend, 5, 5)
    @given(hyperparameters())
    def check(drawn):
        assert failures(backend, *drawn, [(4, 3)], ["fused", "native"]) == []

    check()


nestings = st.recursive(
    st.integers(0, 1000),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3)
        | st.lists(inner, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["b", "a", "0", "a/b", "é"]), inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)


def mapped(function, tree):
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    return type(tree)(mapped(function, item) for item in tree) if isinstance(tree, list | tuple) else function(tree)


def test_a_weight_moves_in_any_nesting_as_it_does_alone(backend):
    options = variants(uo.Adam)[0].options

    def trained(tree, engine):
        opt, weights = uo.Adam(**options, engine=engine), uo.variables(mapped(initial, tree))
        for step in range(STEPS):
            gradients = mapped(lambda seed, step=step: uo.tensor(GradientSource(seed=seed).gradient(step)), tree)
            weights = opt.apply_gradients(gradients, weights)
        return uo.to_numpy(weights)

    def initial(seed):
        return Weight("w", GradientSource(seed=seed)).initial()

    @examples(backend, 40, 6)
    @given(nestings)
    def check(tree):
        result = trained(tree, "auto")
        assert mapped(np.shape, result) == mapped(lambda seed: GradientSource().shape, tree)
        for seed, weight in zip(leaves(tree), leaves(result)):
            with uo.use_backend("numpy"):
                assert error(weight - initial(seed), trained(seed, "reference") - initial(seed)) <= BOUNDS["float64"]

    check()


def leaves(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, list | tuple) else [tree]
