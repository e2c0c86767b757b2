"""`opt.gradient`, and the pairs that it returns."""

import gc
import weakref

import numpy as np
import pytest
from core_support import advance, arrays, assert_close, assert_same, on, refused, tensors

import unifiedopt as uo

START = arrays(a=3, b=3, unused=2)


def product(w, scale=1.0):
    return scale * uo.ops.sum(w["a"] * w["b"])


def derivative(scale=1.0):
    return {"a": scale * START["b"], "b": scale * START["a"]}


def used(pairs):
    gradients = dict(pairs.gradients)
    assert gradients.pop("unused") is None
    return gradients


def test_pairs_hold_the_weights_their_gradients_and_the_loss(backend):
    weights = uo.variables(START)
    pairs = uo.SGD().gradient(product, weights, 2.0)
    assert (pairs.names, len(pairs)) == (list(START), 3)
    assert all(weight is weights[name] for name, (weight, _) in zip(START, pairs))
    assert_close(pairs[1][1], 2 * START["a"])
    assert_close(used(pairs), derivative(2))
    assert float(pairs.loss) == pytest.approx(2 * START["a"] @ START["b"], rel=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradients_have_the_dtype_and_shape_of_their_weights(backend, dtype):
    weights = uo.variables([np.array(3, dtype), np.ones((1, 1), dtype)])
    opt = uo.SGD(0.5)
    pairs = opt.gradient(lambda w: w[0] * w[1], weights)
    assert [(g.dtype.name, g.shape) for g in uo.to_numpy(pairs.gradients)] == [(dtype, ()), (dtype, (1, 1))]
    assert [w.item() for w in uo.to_numpy(opt.apply_gradients(pairs))] == [2.5, -0.5]


def test_an_unused_weight_is_not_decayed_but_one_with_a_zero_gradient_is(backend):
    opt = uo.SGD(1.0, weight_decay=0.5)
    weights = opt.apply_gradients(opt.gradient(product, uo.variables(START), 0.0))
    assert_same(weights, {"a": START["a"] / 2, "b": START["b"] / 2, "unused": START["unused"]})


def test_each_call_gives_the_gradients_of_its_own_loss_and_leaves_earlier_ones_alone(backend):
    opt, weights = uo.SGD(), uo.variables(START)
    earlier = opt.gradient(lambda w: product(w) + uo.ops.sum(w["unused"]), weights)
    later = opt.gradient(product, weights, 3.0)
    assert_close(earlier.gradients, derivative() | {"unused": np.ones(2)})
    assert_close(used(later), derivative(3))


@on("numpy", "torch")
def test_gradients_share_no_memory(backend):
    pairs = uo.SGD().gradient(lambda w: uo.ops.sum((w["a"] + w["b"]) ** 2), uo.variables(START))
    pairs.gradients["a"][...] = 0
    assert_close(pairs.gradients["b"], 2 * (START["a"] + START["b"]))


@on("torch", "paddle")
def test_tensors_that_are_not_trainable_are_named_as_the_cause(backend):
    with refused(ValueError, "none of the weights as trainable"):
        uo.SGD().gradient(product, tensors(START))


def test_two_players_take_their_gradients_before_either_moves(backend):
    a, b = uo.variables([START["a"], START["b"]])
    of_a = uo.SGD().gradient(lambda a: product({"a": a, "b": b}), a)
    of_b = uo.SGD().gradient(lambda b: product({"a": a, "b": b}, -5.0), b)
    assert_close(of_a.gradients, START["b"])
    assert_close(of_b.gradients, -5 * START["a"])


@on("torch", "paddle")
def test_a_stale_grad_does_not_leak_in(backend):
    weights = uo.variables(START)
    for loss in product, product(weights):
        (product(weights, 7.0) + weights["unused"].sum()).backward()
        assert_close(used(uo.SGD().gradient(loss, weights)), derivative())


@on("torch", "paddle")
def test_grad_stays_readable_for_logging(backend):
    weights = uo.variables(START)
    uo.SGD().gradient(product, weights)
    assert_close(weights["a"].grad, START["b"])


@on("numpy", "torch", "tensorflow", "paddle")
def test_weights_are_freed_with_their_optimizer(backend):
    opt, weights = uo.SGD(engine="ops"), uo.variables(START)
    opt.apply_gradients(opt.gradient(product, weights))
    alive = weakref.ref(weights["a"])
    del opt, weights
    gc.collect()
    assert alive() is None


@on("torch", "tensorflow", "paddle")
def test_a_computed_loss(backend):
    opt, weights = uo.SGD(), uo.variables(START)
    for scale in 1.0, 2.0:
        with opt.record():
            loss = product(weights, scale)
        assert_close(used(opt.gradient(loss, weights)), derivative(scale))
    with refused(TypeError, "extra arguments"):
        opt.gradient(loss, weights, 1.0)
    with refused(ValueError, "depends on no trainable weight"):
        opt.gradient(uo.tensor(1.0), weights)


@on("tensorflow")
def test_a_loss_that_was_not_recorded_is_refused(backend):
    opt, weights = uo.SGD(), uo.variables(START)
    with refused(ValueError, r"with opt.record\(\)"):
        opt.gradient(product(weights), weights)
    with opt.record():
        loss = product(weights)
    with refused(ValueError, "all of it inside"):
        opt.gradient(2 * loss, weights)


@on("tensorflow")
def test_two_losses_are_recorded_together_or_apart(backend):
    first, second, weights = uo.SGD(), uo.SGD(), uo.variables(START)
    with first.record():
        one, two = product(weights), product(weights, 2.0)
    with second.record():
        part = product(weights)
        with uo.SGD().record():
            three = 3 * part
    for scale, (opt, loss) in enumerate([(first, one), (first, two), (second, three)], 1):
        assert_close(used(opt.gradient(loss, weights)), derivative(scale))


def test_record_is_harmless_around_a_callable(backend):
    opt = uo.SGD()
    with opt.record():
        assert_close(used(opt.gradient(product, uo.variables(START))), derivative())


def test_an_auxiliary_output(backend):
    def loss(w):
        return product(w), {"sum": w["a"] + w["b"], "side": w["unused"] * 2, "label": "text"}

    pairs = uo.SGD().gradient(loss, uo.variables(START), has_aux=True).map(lambda g: g * 2)
    assert pairs.aux["label"] == "text"
    assert_close(pairs.aux["sum"], START["a"] + START["b"])
    assert_close(used(pairs), derivative(2))


def test_map_keeps_names_and_structure(backend):
    opt = uo.SGD(1.0, groups=[uo.Group("^b$", frozen=True)])
    weights = opt.apply_gradients(opt.gradient(product, uo.variables(START)).map(lambda g: -g))
    assert_close(weights, START | {"a": START["a"] + START["b"]})


def test_exactly_the_gradients_given_are_applied(backend):
    opt, weights, given = uo.SGD(1.0), uo.variables(START), arrays(5, a=3, b=3, unused=2)
    opt.gradient(product, weights)
    assert_close(advance(opt, weights, [given]), {name: START[name] - given[name] for name in START})


@pytest.mark.parametrize("order", [1, -1])
def test_pairs_come_in_either_order(backend, order):
    opt, weights = uo.SGD(1.0, momentum=0.5), uo.variables([np.array([1.0]), np.array([2.0])])
    for _ in range(2):
        gradients = opt.gradient(lambda w: uo.ops.sum(w[0] + 2 * w[1]), weights).gradients
        weights = opt.apply_gradients(zip(*[weights, gradients][::order]))
    weights = opt.apply_gradients(zip(*[weights, gradients][::order]))
    assert [w.item() for w in uo.to_numpy(weights)] == [1 - 4.25, 2 - 8.5]


@pytest.mark.parametrize("order", [1, -1])
def test_new_pairs_are_taken_only_when_their_order_is_certain(backend, order):
    opt, weight, gradient = uo.SGD(1.0), uo.variables([1.0]), uo.tensor([3.0])
    pairs = [(weight, gradient)[::order]]
    if backend in ("numpy", "jax", "mlx"):
        with refused(ValueError, r"apply_gradients\(gradients, weights\)", opt, pairs):
            opt.apply_gradients(pairs)
    else:
        assert_same(opt.apply_gradients(pairs)[0], [-2])


def test_pairs_in_mixed_order_and_used_up_pairs_are_refused(backend):
    opt, weights = uo.SGD(1.0), uo.variables(START)
    (a, of_a), (b, of_b), _ = opt.gradient(product, weights)
    with refused(ValueError, "not all in one order", opt, weights):
        opt.apply_gradients([(a, of_a), (of_b, b)])
    with refused(ValueError, "only once", opt, weights):
        opt.apply_gradients(zip([], []))


def test_filtered_pairs_keep_their_names(backend):
    opt, weights = uo.SGD(1.0, groups=[uo.Group("^b$", learning_rate=2.0)]), uo.variables(START)
    pairs = [(w, g) for w, g in opt.gradient(product, weights) if g is not None]
    b, a = opt.apply_gradients(pairs[::-1])
    assert_close({"a": a, "b": b}, {"a": START["a"] - START["b"], "b": START["b"] - 2 * START["a"]})


def test_a_gradient_that_is_a_weight_is_read_before_the_update(backend):
    for engine in "auto", "native", "ops":
        a, b = uo.variables([START["a"], START["b"]])
        a, b = uo.SGD(0.5, engine=engine).apply_gradients([b, a], [a, b])
        assert_close({"a": a, "b": b}, {name: START[name] - derivative(0.5)[name] for name in "ab"})


@on("torch", "paddle")
def test_a_step_between_forward_and_backward_is_noticed(backend):
    opt, weights = uo.SGD(), uo.variables(START)
    loss = product(weights)
    opt.apply_gradients(tensors(START), weights)
    with pytest.raises(RuntimeError, match="inplace"):
        opt.gradient(loss, weights)


@on("torch")
def test_torch_modes_do_not_change_the_result(backend):
    import torch

    for mode in torch.no_grad(), torch.autocast("cpu"):
        opt, weights = uo.SGD(1.0), uo.variables(START)
        with mode:
            opt.apply_gradients(opt.gradient(product, weights))
        assert_close(weights, START | {name: START[name] - derivative()[name] for name in "ab"})
