"""A refused call names its cause, and changes no weight, state or count."""

import math

import numpy as np
import pytest
from core_support import adam_each, advance, arrays, assert_close, gradients_like, on, refused, tensors

import unifiedopt as uo
from unifiedopt.rules import RULES

START = arrays()
GRADIENTS = gradients_like(START, 4)


@pytest.mark.parametrize("rule", list(RULES.values()))
def test_every_number_is_checked_when_given_and_when_set(rule):
    opt = rule()

    def optional(name):
        return "None:" in rule.options[name].doc

    numbers = [name for name, value in opt.settings().items() if type(value) in (int, float)]
    for name in [*numbers, "clip_value", "clip_norm", "global_clip_norm", "ema_decay"]:
        out_of_range = 1 if name in ("learning_rate_power", "beta_2_decay") else -1
        bad = [math.nan, math.inf, -math.inf, "0.1", True, 1j, 10**400] + [None] * (
            name in numbers and not optional(name)
        )
        for value in [*bad, out_of_range]:
            with refused((TypeError, ValueError), name):
                rule(**{name: value})
            with refused((TypeError, ValueError), name, opt):
                setattr(opt, name, value)


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: uo.Adam(beta_1=1), ValueError, r"beta_1 must be a number in \[0, 1\), got 1"),
        (lambda: uo.SGD(momentum=1.5), ValueError, "momentum"),
        (lambda: uo.SGD(clip_norm=0), ValueError, "clip_norm"),
        (lambda: uo.SGD(accumulate_steps=1.5), TypeError, "accumulate_steps must be an integer"),
        (lambda: uo.SGD(nesterov="no"), TypeError, "nesterov must be True or False"),
        (lambda: uo.Adam(lr=0.1), TypeError, "'lr'; use learning_rate"),
        (lambda: uo.Adam(eps=0.1), TypeError, "'eps'; use epsilon"),
        (lambda: uo.Adam(betas=(0.9, 0.99)), TypeError, "use beta_1 and beta_2"),
        (lambda: uo.Adam(wieght_decay=0.1), TypeError, "use weight_decay"),
        (lambda: setattr(uo.Adam(), "lr", 0.1), TypeError, "use learning_rate"),
        (lambda: uo.Adam([np.ones(2)], learning_rate=0.1), TypeError, "learning_rate"),
        (lambda: uo.Adam(iter([np.ones(2)]), lr=0.1), TypeError, "learning_rate"),
        (lambda: uo.Adam(uo.schedules.Cosine), TypeError, "learning_rate"),
        (lambda: uo.Adam(lambda: 0.1), TypeError, r"function of \(step\)"),
        (lambda: uo.SGD(0.1, 0.9, False, True), TypeError, "at most 3 positional"),
        (lambda: uo.Adam(like="mxnet"), ValueError, "like must be one of 'torch'"),
        (lambda: uo.Lamb(like="torch"), ValueError, "has no Lamb"),
        (lambda: uo.Adam(engine="cuda"), ValueError, "engine must be one of"),
        (lambda: uo.Adam(exclude_from_weight_decay="*bias"), ValueError, "not a regular expression"),
        (lambda: uo.Adam(exclude_from_weight_decay="a{99999999999}"), ValueError, "not a regular expression"),
        (lambda: uo.Adam(lazy=1), TypeError, "lazy"),
        (lambda: uo.Adam(ema_warmup=True), ValueError, "needs ema_decay"),
        (lambda: uo.Adam().averages(), RuntimeError, "ema_decay"),
        (lambda: uo.Adam().learning_rate_at(-1), ValueError, "step"),
        (lambda: uo.Adam(groups=["bias"]), TypeError, "uo.Group"),
        (lambda: uo.Adam(groups=[uo.Group("a", lr=0.1)]), TypeError, "use learning_rate"),
        (lambda: uo.Adam(groups=[uo.Group("a", global_clip_norm=1)]), ValueError, "spans all groups"),
        (lambda: uo.Adam(groups=[uo.Group("a", uo.SGD(ema_decay=0.9))]), ValueError, "spans all groups"),
        (lambda: uo.Adam().set_group(0, learning_rate=0.1), ValueError, "index .* 0 groups"),
        (lambda: uo.Group("a", frozen=True, learning_rate=0.1), ValueError, "frozen"),
        (lambda: uo.variables(np.arange(3)), TypeError, "int64"),
        (lambda: uo.tensor(["a"]), TypeError, "array of numbers"),
        (lambda: uo.tensor([[1], [1, 2]]), TypeError, "array of numbers"),
    ],
)
def test_bad_arguments(make, kind, message):
    with refused(kind, message):
        make()


def test_a_numpy_bool_is_a_flag():
    assert uo.Adam(lazy=np.True_).lazy is uo.Adam(amsgrad=np.True_).amsgrad is True


def test_numpy_numbers_serve_as_options_and_rates():
    opt = uo.SGD(np.float32(0.5), accumulate_steps=np.int64(2))
    assert (opt.learning_rate, opt.accumulate_steps) == (0.5, 2)
    assert uo.SGD(lambda step: np.where(step < 2, 0.5, 0.25)).learning_rate_at(2) == 0.25


@pytest.mark.parametrize("done", [0, 1, 2])
@pytest.mark.parametrize("window", [1, 2])
def test_bad_gradients_change_nothing(backend, done, window):
    opt = uo.Adam(0.1, accumulate_steps=window)
    calls = [g for g in GRADIENTS for _ in range(window)]
    weights, good = advance(opt, uo.variables(START), calls[:done]), tensors(GRADIENTS[0])
    cases = [
        (good | {"bias": uo.tensor(np.ones(4))}, ValueError, r"'bias' must have shape \(3,\), got \(4,\)"),
        (good | {"bias": uo.tensor(np.ones((1, 3)))}, ValueError, "'bias' must have shape"),
        (good | {"bias": uo.tensor(1.0)}, ValueError, "'bias' must have shape"),
        (good | {"bias": uo.tensor(np.ones(3, "float32"))}, TypeError, "'bias' must have dtype float64, got float32"),
        (good | {"bias": uo.tensor([1, 2, 3])}, TypeError, "'bias' must have dtype"),
        (good | {"bias": [1.0, 2.0, 3.0]}, TypeError, f"'bias' must be a {backend} tensor, got list"),
        (good | {"bias": 1.0}, TypeError, "'bias' must be a"),
        ({"kernel": good["kernel"]}, ValueError, r"missing keys \['bias'\]"),
        (good | {"extra": good["bias"]}, ValueError, r"unknown keys \['extra'\]"),
        (list(good.values()), ValueError, "a dict with the keys"),
        (good["bias"], ValueError, "must match the weights"),
        (None, ValueError, "must match the weights"),
    ]
    if backend != "numpy":
        cases.append((GRADIENTS[0], TypeError, f"'kernel' must be a {backend} tensor, got a numpy tensor"))
    for gradients, kind, message in cases:
        with refused(kind, message, opt, weights):
            opt.apply_gradients(gradients, weights)
    with refused(TypeError, r"apply_gradients\(gradients, weights\)", opt, weights):
        opt.apply_gradients(good)
    assert_close(advance(opt, weights, calls[done:]), adam_each(START, GRADIENTS, 0.1))


@on("torch")
def test_a_gradient_on_another_device_is_refused(backend):
    opt, weights = uo.SGD(), uo.variables(START)
    weights, good = advance(opt, weights, GRADIENTS[:1]), tensors(GRADIENTS[0])
    with refused(ValueError, "'bias' must be on cpu.*got meta", opt, weights):
        opt.apply_gradients(good | {"bias": good["bias"].to("meta")}, weights)


@on("torch", "tensorflow", "paddle")
def test_swapped_arguments_are_refused(backend):
    opt, weights = uo.SGD(), uo.variables(START)
    gradients = tensors(GRADIENTS[0])
    with refused(ValueError, "gradients, weights|not a TensorFlow variable", opt, [weights, gradients]):
        opt.apply_gradients(weights, gradients)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("value", [math.nan, -1.0, None])
def test_a_bad_value_from_a_rate_function_changes_nothing(backend, window, value):
    opt = uo.Adam(lambda step: value if step else 0.1, accumulate_steps=window)
    weights = advance(opt, uo.variables(START), GRADIENTS[: 2 * window - 1])
    with refused((TypeError, ValueError), "learning_rate", opt, weights):
        advance(opt, weights, GRADIENTS[:1])


def test_the_window_cannot_change_while_it_is_open():
    opt = uo.SGD(accumulate_steps=2)
    weights = advance(opt, uo.variables(START), GRADIENTS[:1])
    with refused(RuntimeError, "accumulate_steps", opt, weights):
        opt.accumulate_steps = 3


def test_bad_weights(backend):
    opt, good, gradient = uo.Adam(), uo.variables(np.ones(3)), uo.tensor(np.ones(3))
    cases = [(uo.tensor([1, 2, 3]), TypeError, "'bad' must be float16.*got int64"), (1.0, TypeError, "'bad'.*float")]
    if backend == "numpy":
        cases += [(np.broadcast_to(1.0, 3), ValueError, "'bad'.*read-only"), (np.float64(1), ValueError, "scalar")]
    else:
        cases.append((np.ones(3), TypeError, f"'bad' must be a {backend} tensor, got a numpy tensor"))
    if backend in ("torch", "paddle"):
        cases.append((good * 2, ValueError, "'bad'.*computed from other tensors"))
    if backend == "tensorflow":
        cases.append((gradient, ValueError, "'bad'.*not a TensorFlow variable"))
    for bad, kind, message in cases:
        with refused(kind, message, opt, good):
            opt.apply_gradients({"good": gradient, "bad": gradient}, {"good": good, "bad": bad})
        with refused(kind, message, opt, good):
            opt.gradient(lambda w: uo.ops.sum(w["good"]), {"good": good, "bad": bad})


def test_an_array_that_turns_read_only_is_refused():
    opt = uo.Adam()
    weights = advance(opt, uo.variables(START), GRADIENTS[:2])
    weights["bias"].flags.writeable = False
    with refused(ValueError, "'bias'.*read-only", opt, weights):
        advance(opt, weights, GRADIENTS[:1])


def test_things_that_are_not_weights():
    endless = []
    endless.append(endless)
    cases = [([], ValueError, "no weights"), (iter(()), ValueError, "only once"), (endless, ValueError, "themselves")]
    for weights, kind, message in [*cases, ("w", TypeError, "got str"), ({1}, TypeError, "no order")]:
        with refused(kind, message):
            uo.SGD().gradient(uo.ops.sum, weights)
    with refused(ValueError, "themselves"):
        uo.variables(endless)


def test_bad_losses(backend):
    opt, weights, constant = uo.Adam(), uo.variables(START), uo.tensor(np.ones(3))
    cases = [
        (lambda w: w["bias"] * 2, ValueError, r"must be a scalar, got shape \(3,\)"),
        (lambda w: (uo.ops.sum(w["bias"]), 1), TypeError, "has_aux=True"),
        (lambda w: None, TypeError, "the loss must be .* got NoneType"),
        (lambda w: uo.tensor(1), TypeError, "floating-point"),
        (lambda w: 1.0, ValueError, "depends on no trainable weight"),
        (lambda w: uo.ops.sum(constant), ValueError, "depends on no trainable weight"),
        ("mse", TypeError, "the loss must be"),
    ]
    for loss, kind, message in cases:
        with refused(kind, message, opt, weights):
            opt.gradient(loss, weights)
    with refused(TypeError, r"\(loss, aux\)", opt, weights):
        opt.gradient(lambda w: uo.ops.sum(w["bias"]), weights, has_aux=True)


@on("numpy", "jax")
def test_closed_over_weights_and_computed_losses_are_refused(backend):
    opt, weights = uo.Adam(), uo.variables(START)
    with refused(ValueError, "closes over", opt, weights):
        opt.gradient(lambda ignored: uo.ops.sum(weights["bias"] ** 2), weights)
    with refused(TypeError, "lambda weights:", opt, weights):
        opt.gradient(uo.ops.sum(weights["bias"] ** 2), weights)


def test_a_group_cannot_be_edited_behind_its_optimizer():
    opt = uo.SGD(groups=[uo.Group("wide", uo.Ftrl(0.1))])
    (group,) = opt.groups
    for owner, name in (group, "frozen"), (group, "learning_rate"), (group.optimizer, "learning_rate"):
        with refused(TypeError, f"set_group.index, {name}=", opt):
            setattr(owner, name, 1)
    with pytest.raises(TypeError):
        group.options["learning_rate"] = 1
    assert opt.learning_rate_at(0, "wide") == 0.1


@pytest.mark.parametrize("axes", [(0, 3), (0, -3), (0, 0), (0,)])
def test_transpose_does_not_wrap_its_axes(axes):
    with refused(ValueError, "each of the 2 axes"):
        uo.ops.transpose(np.ones((2, 3)), axes)
