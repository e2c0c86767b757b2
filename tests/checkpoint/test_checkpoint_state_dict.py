"""`state_dict` and `load_state_dict`: with weights, without them, and into a step that is already traced."""

import copy
import io
import pickle

import numpy as np
import pytest
from checkpoint_runs import arrays, assert_conforms, assert_identical, busy_adam, gradients, outcome, start, train

import unifiedopt as uo


def halfway():
    opt = busy_adam()
    return opt, train(opt, start(), range(7))


def finished(opt, weights):
    return outcome(opt, train(opt, weights, range(7, 13)))


def test_a_state_dict_is_a_copy_that_rolls_the_run_back_any_number_of_times(backend):
    opt, weights = halfway()
    state = opt.state_dict(weights)
    unbroken = finished(opt, weights)
    for _ in range(2):
        weights = opt.load_state_dict(state, weights)
        assert_identical(finished(opt, weights), unbroken)


def test_settings_are_loaded_but_the_engine_stays(backend):
    opt, weights = halfway()
    other = uo.AdamW(5.0, engine="reference")
    other_weights = other.load_state_dict(opt.state_dict(weights), start(seed=5))
    assert other.settings() == opt.settings() | {"engine": "reference"}
    assert_conforms(finished(other, other_weights), finished(opt, weights), arrays(1000))


@pytest.mark.parametrize("way", ["waits", "bound at load", "held already", "saved again", "pickled"])
def test_state_without_the_weights(backend, way):
    opt, weights = halfway()
    state, other = opt.state_dict(), busy_adam()
    other_weights = uo.variables(uo.to_numpy(weights))
    if way == "held already":
        for _ in range(2):
            other.apply_gradients(gradients(99), other_weights)  # only accumulates
    other.load_state_dict(state, other_weights if way == "bound at load" else None)
    for record in state["weights"].values():
        for slot in record["slots"].values():
            slot[...] = np.nan
    if way == "saved again":
        state, other = other.state_dict(), busy_adam()
        other.load_state_dict(state)
    if way == "pickled":
        other = pickle.loads(pickle.dumps(other))
    assert_identical(outcome(other, other_weights), outcome(opt, weights))
    assert_identical(uo.to_numpy(other.averages()), uo.to_numpy(opt.averages()))
    assert_identical(finished(other, other_weights), finished(opt, weights))


def test_unpickling_onto_read_only_memory_leaves_that_as_it_is(backend):
    opt, weight, buffers = uo.Momentum(1.0, 0.5), uo.variables(np.zeros(3)), []
    weight = opt.apply_gradients(uo.tensor(np.ones(3)), weight)
    slots = {id(slot) for entry in opt._stepper.state.entries.values() for slot in entry.slots.values()}
    data = pickle.dumps((opt, weight), 5, buffer_callback=lambda b: id(b.raw().obj) not in slots or buffers.append(b))
    shared = [bytes(buffer) for buffer in buffers]
    for _ in range(2):
        opt, weight = pickle.loads(data, buffers=shared)
        assert uo.to_numpy(opt.apply_gradients(uo.tensor(np.ones(3)), weight)).tolist() == [-2.5] * 3


def test_waiting_state_that_does_not_fit_is_an_error_and_is_not_lost(backend):
    opt, weights = halfway()
    other, values = busy_adam(), uo.to_numpy(weights)
    other.load_state_dict(opt.state_dict())
    renamed = {name.replace("bias", "offset"): value for name, value in values.items()}
    for wrong in (renamed, values | {"bias": np.ones(4)}):
        given = uo.variables(wrong)
        with pytest.raises(uo.InvalidValueError, match="'bias'"):
            other.apply_gradients({name: uo.tensor(value) for name, value in wrong.items()}, given)
        assert_identical(uo.to_numpy(given), wrong)
    assert_identical(finished(other, uo.variables(values)), finished(opt, weights))


def changed(state, *path_and_value):
    *path, key, value = path_and_value
    node = state = copy.deepcopy(state)
    for step in path:
        node = node[step]
    if value is KeyError:
        del node[key]
    else:
        node[key] = value
    return state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("version", 2), "newer"),
        (("format", KeyError), "not a unifiedopt checkpoint"),
        (("step", -1), "step"),
        (("pending", 3), "accumulate_steps=3"),
        (("weights", KeyError), "'weights' is missing"),
        (("settings", "optimizer", "Adam"), "saved by Adam"),
        (("weights", "scale", KeyError), "nothing for 'scale'"),
        (("weights", "scale", "value", None), "'scale' is missing"),
        (("weights", "scale", "value", np.float32(1)), "'scale' is float64.*float32"),
        (("weights", "table", "value", np.ones(3)), "value of 'table'"),
        (("weights", "table", "count", 1.5), "count of 'table'"),
        (("weights", "table", "axis_order", [0, 0]), "axis_order"),
        (("weights", "table", "slots", "a", np.ones((5, 1))), r"'a' of weight 'table' must have shape \(5, 2\)"),
        (("weights", "table", "slots", "average", np.ones(1)), "'average' of weight 'table'"),
        (("weights", "table", "slots", "a", np.ones((5, 2), int)), "floats"),
        (("weights", "table", "slots", "a", "text"), "must be an array"),
        (("weights", "table", "slots", "accumulated", KeyError), "'accumulated' is missing"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    opt, weights = halfway()
    state = changed(opt.state_dict(weights), *change)
    other = busy_adam(beta_1=0.5)
    other_weights = train(other, start(seed=5), range(4))
    before, settings = outcome(other, other_weights), other.settings()
    with pytest.raises(uo.UnifiedOptError, match=message):
        other.load_state_dict(state, other_weights)
    assert_identical(outcome(other, other_weights), before)
    assert other.settings() == settings


def test_a_slot_that_was_idle_at_load_is_checked_when_it_comes_into_use():
    opt = uo.Adam(engine="reference")
    weights = train(opt, start(), range(2))
    opt.load_state_dict(changed(opt.state_dict(), "weights", "table", "slots", "v_max", np.ones(1)))
    opt.amsgrad = True
    with pytest.raises(uo.InvalidValueError, match="'v_max' of weight 'table'"):
        train(opt, weights, [2])


@pytest.mark.backend("torch")
def test_survives_torch_save_as_tensors_with_weights_only():
    import torch

    uo.set_backend("torch")
    opt, weights = halfway()
    state = torch.utils._pytree.tree_map_only(np.ndarray, torch.from_numpy, opt.state_dict(weights))
    torch.save(state, buffer := io.BytesIO())
    buffer.seek(0)
    other = busy_adam()
    other_weights = other.load_state_dict(torch.load(buffer, weights_only=True), start(seed=5))
    assert_identical(finished(other, other_weights), finished(opt, weights))


@pytest.mark.backend("tensorflow")
def test_a_traced_step_follows_what_is_loaded(tmp_path):
    import tensorflow as tf

    uo.set_backend("tensorflow")
    opt, weights = busy_adam(), start()
    untrained = opt.state_dict(weights)
    step = tf.function(lambda given: opt.apply_gradients(given, weights) and None)

    def run(numbers):
        for number in numbers:
            step(gradients(number))
        return outcome(opt, weights)

    run(range(7))
    uo.save(path := tmp_path / "run.safetensors", opt, weights)
    state_alone = opt.state_dict()
    unbroken = run(range(7, 13))
    traces = step.experimental_get_tracing_count()

    uo.load(path, into=weights, optimizer=opt)
    assert_identical(run(range(7, 13)), unbroken)
    uo.load(path, into=weights)  # the weights alone, as far as `opt` goes
    opt.load_state_dict(state_alone)
    assert_identical(run(range(7, 13)), unbroken)
    opt.load_state_dict(untrained, weights)
    assert_identical(run(range(13)), unbroken)
    assert step.experimental_get_tracing_count() == traces

    with pytest.raises(uo.UnsupportedError, match="traced"):
        uo.load(path, into=weights, optimizer=opt, beta_1=0.5)
    assert_identical(outcome(opt, weights), unbroken)
    assert_conforms(finished(*uo.load(path)), unbroken, arrays(1000))


@pytest.mark.backend("tensorflow")
def test_waiting_state_is_taken_up_by_a_first_trace_and_a_saved_rate_reaches_it():
    import tensorflow as tf

    uo.set_backend("tensorflow")
    opt = uo.Momentum(0.1, engine="ops")
    weights = train(opt, start(), range(3))
    other, other_weights = uo.Momentum(engine="ops"), uo.variables(uo.to_numpy(weights))
    other.load_state_dict(opt.state_dict())
    step = tf.function(lambda given: other.apply_gradients(given, other_weights) and None)
    for number, rate in ((3, 0.5), (4, 0.2)):
        step(gradients(number))
        assert_conforms(uo.to_numpy(other_weights), uo.to_numpy(train(opt, weights, [number])), arrays(1000))
        opt.learning_rate = rate
        other.load_state_dict(opt.state_dict())
