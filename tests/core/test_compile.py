"""`opt.compile` on every backend, against the two calls on NumPy's reference engine."""

import copy
import dataclasses
import signal
import threading

import numpy as np
import pytest
from core_support import arrays, on

import unifiedopt as uo

COMPILING = on("tensorflow", "jax", "mlx")
START = arrays(kernel=(4, 3), bias=(3,), unused=(2,), large=(70, 70))
BATCHES = list(np.random.default_rng(2).normal(size=(12, 5, 4)))


def loss(weights, x, scale=1.0):
    hidden = uo.ops.tanh(uo.ops.matmul(x, weights["kernel"]) + weights["bias"])
    return uo.ops.mean(hidden**2) * scale + uo.ops.mean(weights["large"] ** 2)


def counted(function):
    def wrapper(*args):
        wrapper.calls += 1
        return function(*args)

    wrapper.calls = 0
    return wrapper


def run(opt, between=lambda opt, weights, step: weights, function=loss, extra=lambda step: (), steps=8):
    weights, step, losses = uo.variables(START), opt.compile(function), []
    for index, x in enumerate(BATCHES[:steps]):
        weights, value = step(weights, uo.tensor(x), *extra(index))
        losses.append(float(value))
        weights = between(opt, weights, index)
    return uo.to_numpy(weights), losses, opt.step_count, opt.state()


def assert_as_reference(make, **how):
    weights, losses, count, state = run(make(), **how)
    with uo.use_backend("numpy"):
        reference = make()
        reference.engine = "reference"
        wanted = run(reference, **how | {"function": loss})
    np.testing.assert_allclose(losses, wanted[1], rtol=1e-10)
    assert count == wanted[2]
    for name in START:
        np.testing.assert_allclose(weights[name], wanted[0][name], rtol=1e-9, atol=1e-12)
        for slot, value in wanted[3].get(name, {}).items():
            np.testing.assert_allclose(state[name][slot], value, rtol=1e-9, atol=1e-12)


def test_it_is_the_two_calls(backend):
    opt, weights = uo.Adam(0.1), uo.variables(START)
    for x in BATCHES[:8]:
        weights = opt.apply_gradients(opt.gradient(loss, weights, uo.tensor(x)))
    for name, value in run(uo.Adam(0.1))[0].items():
        np.testing.assert_allclose(value, uo.to_numpy(weights[name]), rtol=1e-10)


@COMPILING
def test_a_whole_recipe_is_traced_once(backend):
    def make():
        groups = [uo.Group("bias", learning_rate=lambda name, step: 0.1 / (1 + step), weight_decay=0.0)]
        options = {"global_clip_norm": 0.1, "accumulate_steps": 3, "ema_decay": 0.5, "skip_nonfinite": True}
        return uo.AdamW(uo.schedules.Cosine(0.1, 4), weight_decay=0.1, groups=groups, **options)

    assert_as_reference(make, function=(function := counted(loss)))
    assert function.calls == 1


@COMPILING
def test_numbers_set_by_hand_reach_the_step_and_are_not_compiled_for(backend):
    def between(opt, weights, step):
        opt.learning_rate, opt.weight_decay, opt.beta_1 = 0.1 / (step + 2), 0.2 + step / 10, 0.8 - step / 20
        return weights

    assert_as_reference(lambda: uo.Nadam(0.1, weight_decay=0.1), between=between, function=(function := counted(loss)))
    assert function.calls == 2


@COMPILING
def test_a_change_of_the_formula_reaches_the_step(backend):
    def between(opt, weights, step):
        if step == 1:
            opt.momentum, opt.learning_rate = 0.5, uo.schedules.Cosine(0.1, 4)
            opt.groups = [uo.Group("bias", frozen=True)]
        return weights

    assert_as_reference(lambda: uo.SGD(0.1), between=between, steps=4)


@COMPILING
def test_the_state_stays_the_optimizers(backend, tmp_path):
    def between(opt, weights, step):
        if step == 0:
            uo.save(tmp_path / "run", opt, weights)
        elif step == 2:
            _, weights = uo.load(tmp_path / "run", into=weights, optimizer=opt)
            assert opt.step_count == 1
        elif step == 3:
            weights = opt.apply_gradients(opt.gradient(loss, weights, uo.tensor(BATCHES[0])))
        elif step == 4:
            twin = copy.deepcopy(opt)
            with opt.averaged(weights) as averaged:
                np.testing.assert_array_equal(uo.to_numpy(averaged["bias"]), twin.state()["bias"]["average"])
        return weights

    assert_as_reference(lambda: uo.Adam(0.1, ema_decay=0.5), between=between, function=(function := counted(loss)))
    assert function.calls == 1


@COMPILING
def test_a_python_number_that_keeps_changing_is_passed_in(backend):
    function = counted(loss)
    assert_as_reference(lambda: uo.SGD(0.1), function=function, extra=lambda step: (1 / (step + 1),))
    assert function.calls == 3


def test_other_arguments_mean_what_they_do_in_python(backend):
    def objective(weights, batch, rows, name):
        return uo.ops.sum(uo.ops.reshape(batch["x"], (rows, -1))[0] * weights[name]), {"rows": batch["x"] + rows}

    opt, weights = uo.SGD(1.0), uo.variables({"w": np.zeros(1)})
    step = opt.compile(objective, has_aux=True)
    for rows in 1, 2, 3, 6:
        weights, _, aux = step(weights, {"x": uo.tensor(np.ones(6))}, rows, "w")
    assert uo.to_numpy(weights["w"]) == -(6 + 3 + 2 + 1)
    assert uo.to_numpy(aux["rows"]).tolist() == [7] * 6


@COMPILING
def test_two_losses_share_one_optimizer(backend):
    opt, first, second = uo.Adam(0.1), counted(lambda w: uo.ops.sum(w["a"])), counted(lambda w: uo.ops.sum(w["b"]))
    steps, weights = [opt.compile(first), opt.compile(second)], uo.variables({"a": np.zeros(1), "b": np.zeros(1)})
    for turn in 0, 1, 0, 0, 1:
        weights, _ = steps[turn](weights)
    np.testing.assert_allclose([uo.to_numpy(weights[name])[0] for name in "ab"], [-0.3, -0.2], rtol=1e-6)
    assert (first.calls, second.calls, opt.step_count) == (1, 1, 5)


def test_a_loss_that_fails_changes_nothing(backend):
    opt, weights, x = uo.Adam(0.1), uo.variables(START), uo.tensor(BATCHES[0])
    weights, _ = opt.compile(loss)(weights, x)
    before = opt.state()
    with pytest.raises(uo.InvalidValueError, match="single number|scalar"):
        opt.compile(lambda weights, x: weights["bias"])(weights, x)
    np.testing.assert_equal(opt.state(), before)
    assert opt.step_count == 1
    with pytest.raises(uo.InvalidTypeError, match="function"):
        opt.compile(x)


@on("jax", "mlx")
def test_the_callers_arrays_stay_valid_and_stale_ones_are_refused(backend):
    opt, start, x = uo.Adam(0.1), uo.variables(START), uo.tensor(BATCHES[0])
    step = opt.compile(loss)
    step(start, x)
    np.testing.assert_equal(uo.to_numpy(start), START)
    with pytest.raises(uo.InvalidValueError, match="before the last update"):
        step(start, x)


@COMPILING
def test_saves_and_interrupts_find_whole_steps(backend, tmp_path):
    opt, x, held = uo.SGD(1.0, momentum=1e-30), uo.tensor(np.ones(1)), [uo.variables({"w": np.zeros(1)})]
    step, stop, states = opt.compile(lambda w, x: uo.ops.sum(w["w"] * x)), threading.Event(), []
    held[0], _ = step(held[0], x)

    def read():
        while not stop.wait(0.01):
            states.append(opt.state()["w"]["b"])

    reader, previous = threading.Thread(target=read), signal.signal(signal.SIGALRM, signal.default_int_handler)
    reader.start()
    try:
        for turn in range(40):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + turn * 1e-4)
                while True:
                    held[0], _ = step(held[0], x)
            assert uo.to_numpy(held[0]["w"]) == -opt.step_count
    finally:
        stop.set(), reader.join(), signal.signal(signal.SIGALRM, previous)
    assert states and all(state == 1 for state in states)


@dataclasses.dataclass(frozen=True)
class Record:
    values: object
    name: str = "train"


def test_a_batch_can_be_a_dataclass_and_aux_can_hold_anything(backend):
    @counted
    def function(weight, batch):
        total = uo.ops.sum(weight * uo.ops.sum(batch.values))
        return total, {"size": int(batch.values.shape[0]), 0: None, "record": Record([total], batch.name)}

    weight, step = uo.variables(np.float32(1)), uo.SGD(0.5).compile(function, has_aux=True)
    for size, value, wanted in (2, 1, 2), (3, 2, 0), (2, 3, -18):
        weight, _, aux = step(weight, Record(uo.tensor(np.full(size, value, "float32"))))
        assert list(aux) == ["size", 0, "record"] and aux[0] is None and aux["record"].name == "train"
        assert type(aux["size"]) is int and aux["size"] == size
        assert uo.to_numpy(aux["record"].values[0]) == wanted
    assert function.calls == (2 if uo.backend() in ("tensorflow", "jax", "mlx") else 3)


@COMPILING
def test_a_weight_that_is_alone_in_its_batch_keeps_its_running_product(backend):
    assert_as_reference(lambda: uo.Nadam(0.1, groups=[uo.Group("bias", beta_1=0.5)]), steps=3)


@on("tensorflow")
def test_tensorflow_keeps_its_checks_and_the_operations_that_xla_lacks(backend):
    import tensorflow as tf

    def train(function, *args):
        weight = tf.Variable([1.0, 2.0])
        return uo.SGD(1.0).compile(function)(weight, *args)[0].numpy().tolist()

    assert train(lambda w, text: tf.reduce_sum(w) * tf.strings.to_number(text), tf.constant("2")) == [-1, 0]
    assert train(lambda w, rows: tf.reduce_sum(w) * tf.reduce_sum(rows), tf.ragged.constant([[1.0], []])) == [0, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        train(lambda w, place: tf.reduce_sum(w) * tf.gather([1.0, 2.0], place), tf.constant(5))
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        train(lambda w, x: tf.reduce_sum(w) * tf.debugging.check_numerics(x, "bad"), tf.constant(np.nan))
