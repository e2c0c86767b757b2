"""Whole models within one framework: untrained state, frozen layers and generated names."""

import numpy as np
import pytest
from checkpoint_runs import assert_identical

import unifiedopt as uo

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


def build(backend, width=3):
    """A frozen layer, batch norm, and two trained layers."""
    if backend == "tensorflow":
        import keras

        nn = keras.layers
        layers = [nn.Dense(3, trainable=False), nn.BatchNormalization(), nn.Dense(width), nn.Dense(3)]
        return keras.Sequential([keras.Input([3]), *layers])
    nn = __import__(backend).nn
    norm = nn.BatchNorm1d(3) if backend == "torch" else nn.BatchNorm1D(3)
    model = nn.Sequential(nn.Linear(3, 3), norm, nn.Linear(3, width), nn.Linear(width, 3))
    for weight in model[0].parameters():
        setattr(weight, *(("requires_grad", False) if backend == "torch" else ("stop_gradient", True)))
    return model


def everything(model):
    """By the framework's own account."""
    values = model.get_weights() if uo.backend() == "tensorflow" else uo.to_numpy(list(model.state_dict().values()))
    return dict(enumerate(values))


def train(opt, model, steps):
    mode = {"training": True} if uo.backend() == "tensorflow" else {}
    for _ in range(steps):
        opt.apply_gradients(opt.gradient(lambda model: uo.ops.mean((model(uo.tensor(X), **mode) - 1) ** 2), model))
    return everything(model)


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.backend(name)) for name in ("torch", "tensorflow", "paddle")]
)
def run(request, tmp_path):
    """The framework, and an optimizer and a model that are saved at the path after three steps."""
    uo.set_backend(request.param)
    opt, model = uo.Adam(0.05, engine="ops"), build(request.param)
    train(opt, model, 3)
    uo.save(tmp_path / "run.safetensors", opt, model)
    return request.param, opt, model, tmp_path / "run.safetensors"


def test_a_second_build_takes_over_with_statistics_and_frozen_layers(run):
    backend, opt, model, path = run
    second = build(backend)
    loaded, returned = uo.load(path, into=second)
    assert returned is second
    assert_identical(everything(second), everything(model))
    assert_identical(train(loaded, second, 3), train(opt, model, 3))


@pytest.mark.parametrize("saved_with_model", [False, True])
@pytest.mark.parametrize("loaded_with_model", [False, True])
def test_state_dicts_find_their_layers(run, saved_with_model, loaded_with_model):
    backend, opt, model, path = run
    other, second = uo.Adam(engine="ops"), uo.load(path, into=build(backend))[1]
    other.load_state_dict(opt.state_dict(model if saved_with_model else None), second if loaded_with_model else None)
    assert_identical(train(other, second, 2), train(opt, model, 2))


def test_a_real_mismatch_names_the_weight_and_changes_nothing(run):
    backend, _, _, path = run
    wider = build(backend, width=4)
    before = everything(wider)
    name = "dense.1/kernel" if backend == "tensorflow" else "2.weight"
    with pytest.raises(uo.InvalidValueError, match=f"{name}' has shape"):
        uo.load(path, into=wider)
    assert_identical(everything(wider), before)


def test_a_layer_that_was_frozen_later_keeps_its_state(run):
    backend, opt, model, path = run

    def set_trained(model, trained):
        if backend == "tensorflow":
            model.layers[2].trainable = trained
        for weight in () if backend == "tensorflow" else model[2].parameters():
            setattr(weight, *(("requires_grad", trained) if backend == "torch" else ("stop_gradient", not trained)))

    second = build(backend)
    for one in (model, second):
        set_trained(one, False)
    uo.save(path, opt, model)
    loaded, _ = uo.load(path, into=second)
    for one in (model, second):
        set_trained(one, True)
    assert_identical(train(loaded, second, 2), train(opt, model, 2))


def test_a_model_passes_through_plain_arrays_and_what_was_untrained_stays_so(run):
    backend, _, model, path = run
    with uo.use_backend("numpy"):
        for into in (False, True):
            opt, weights = uo.load(path, into=uo.load(path)[1] if into else None)
            before = uo.to_numpy(weights)
            opt.apply_gradients({name: np.ones_like(value) for name, value in weights.items()}, weights)
            moved = [not np.array_equal(weights[name], before[name]) for name in weights]
            assert moved == [False] * 2 + [True] * 2 + [False] * 2 + [True] * 4
            uo.save(path, opt, weights)
    after = everything(uo.load(path, into=build(backend))[1])
    assert_identical(dict(enumerate(v for v in after.values() if v.ndim)), dict(enumerate(weights.values())))


def test_trained_weights_alone_cannot_take_a_model_s_checkpoint(run):
    backend, _, model, path = run
    trained = model.trainable_variables if backend == "tensorflow" else dict(list(model.named_parameters())[2:])
    with pytest.raises(uo.InvalidValueError, match="which the weights lack"):
        uo.load(path, into=trained)


def test_a_mapping_keeps_a_new_head_and_leaves_out_the_old(run):
    backend, _, model, path = run
    second = build(backend)
    head, fresh = list(uo.load(path)[1])[-2:], list(everything(second).values())[-2:]
    opt, _ = uo.load(path, into=second, mapping=dict.fromkeys(head) | {None: head})
    wanted = [*list(everything(model).values())[:-2], *fresh]
    assert_identical(everything(second), dict(enumerate(wanted)))
    assert len(opt.state()) == 4


@pytest.mark.backend("torch")
def test_wrappers_ties_buffers_and_channels_last(tmp_path):
    import torch

    def make():
        model = torch.nn.ModuleDict({name: torch.nn.Conv2d(2, 2, 2) for name in "ab"})
        model.b.weight = model.a.weight
        model.register_buffer("mask", torch.rand(9) > 0.5)
        model.register_buffer("cache", torch.rand(9), persistent=False)
        return model

    opt, model, second = uo.Momentum(engine="ops"), make().to(memory_format=torch.channels_last), make()
    opt.apply_gradients([torch.randn_like(weight) for weight in model.parameters()], model)
    uo.save(tmp_path / "run", opt, torch.nn.DataParallel(model))
    loaded, _ = uo.load(tmp_path / "run", into=second)
    assert_identical(uo.to_numpy(dict(second.state_dict())), uo.to_numpy(dict(model.state_dict())))
    assert_identical(loaded.state()["a.weight"], opt.state()["a.weight"])
    assert not torch.equal(second.cache, model.cache)
    assert model.a.bias.untyped_storage().resizable()


@pytest.mark.backend("torch")
def test_a_scripted_module(tmp_path):
    import torch

    old, new = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(2))
    uo.save(tmp_path / "run", uo.SGD(), torch.jit.script(old))
    assert torch.equal(uo.load(tmp_path / "run", into=new)[1][0].weight, old[0].weight)


@pytest.mark.backend("tensorflow")
def test_a_tf_module(tmp_path):
    import tensorflow as tf

    def make(value):
        module = tf.Module()
        module.seen, module.w = tf.Variable(int(value), trainable=False), tf.Variable([value])
        return module

    uo.save(tmp_path / "run", uo.SGD(), make(3.0))
    module = uo.load(tmp_path / "run", into=make(0.0))[1]
    assert (module.seen.numpy(), module.w.numpy()) == (3, [3.0])


@pytest.mark.backend("jax")
def test_a_registered_pytree(tmp_path):
    import dataclasses

    import jax

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        w: jax.Array

    opt, ones = uo.Momentum(0.5, engine="ops"), jax.numpy.ones(2)
    uo.save(tmp_path / "run", opt, model := opt.apply_gradients(Model(ones), Model(3 * ones)))
    loaded, back = uo.load(tmp_path / "run", into=Model(0 * ones))
    np.testing.assert_array_equal(
        loaded.apply_gradients(Model(ones), back).w, opt.apply_gradients(Model(ones), model).w
    )
