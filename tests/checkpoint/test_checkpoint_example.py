"""The example that a save holds and a load checks."""

import numpy as np
import pytest
from checkpoint_runs import assert_identical
from crossing_nets import Net

import unifiedopt as uo
from unifiedopt.checkpoint.file import read, write

pytestmark = pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning")
X = np.random.default_rng(0).normal(size=(5, 3))
W = np.random.default_rng(1).normal(size=(3, 3)).astype("float32")


def forward(weights, x):
    return uo.ops.matmul(x, weights["w"])


def test_plain_weights_are_checked_through_a_function(path, backend):
    uo.save(path, uo.Adam(), uo.variables({"w": W}), example=X, forward=forward)
    np.testing.assert_array_equal(uo.to_numpy(uo.load(path, forward=forward)[1]["w"]), W)
    weights = uo.variables({"w": 0 * W})
    with pytest.raises(uo.InvalidValueError, match="does not give the output.*differs by"):
        uo.load(path, into=weights, forward=forward, mapping={"w": ("w", (1, 0))})
    with pytest.raises(uo.InvalidValueError, match="does not give the output"):
        uo.load(path, forward=lambda weights, x: 1.001 * forward(weights, x))
    assert not uo.to_numpy(weights["w"]).any()
    with pytest.warns(uo.UnifiedOptWarning, match="example is not checked"):
        uo.load(path, into=weights)
    np.testing.assert_array_equal(uo.to_numpy(uo.load(path, into=weights, check_example=False)[1]["w"]), W)


def test_bad_arguments_are_refused_and_keep_the_previous_file(path):
    weights, random = {"w": W}, np.random.default_rng(0)
    uo.save(path, uo.Adam(), weights)
    before = path.read_bytes()
    for arguments, message in [
        ({"example": X}, "pass forward="),
        ({"forward": forward}, "example=, which is missing"),
        ({"example": X, "forward": 3}, "must be a function"),
        ({"example": {X.shape}, "forward": forward}, "cannot hold the set in the example"),
        ({"example": X.T, "forward": forward}, "cannot run the example"),
        ({"example": X, "forward": lambda weights, x: "text"}, "must be a tensor"),
        ({"example": X, "forward": lambda weights, x: random.normal(x)}, "another output each time"),
    ]:
        with pytest.raises(uo.UnifiedOptError, match=message):
            uo.save(path, uo.Adam(), weights, **arguments)
    assert path.read_bytes() == before
    with pytest.raises(uo.InvalidValueError, match="there is none"):
        uo.load(path, forward=forward)


@pytest.mark.parametrize("change", [{"outputs": 0}, {"calls": [["a", [1.0], None]]}, {"value": {"tensor": 7}}])
def test_a_malformed_example_is_damage(path, change):
    uo.save(path, uo.Adam(), {"w": W}, example=X, forward=forward)
    data = read(path)
    write(path, data | {"example": data["example"] | change})
    with pytest.raises(uo.InvalidValueError, match="damaged"):
        uo.load(path, forward=forward)


@pytest.mark.backend("torch")
def test_running_it_leaves_no_trace_in_a_torch_model(path):
    import torch
    from torch import nn

    class Counting(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.scale = scale

        def forward(self, x):
            self.calls += 1
            torch.rand(1)
            return x.mul_(self.scale)

    def make(scale):
        model = nn.Sequential(Counting(scale), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
        model[4].eval()
        return model

    def traces(model):
        modes = {"modes": np.array([one.training for one in model.modules()]), "random": torch.get_rng_state().numpy()}
        return modes | {name: value.numpy().copy() for name, value in model.state_dict().items()}

    old, other, same, opt = make(2.0), make(3.0), make(2.0), uo.Adam(0.5)
    before = traces(old), traces(other)
    uo.save(path, uo.Adam(), old, example=X)
    with pytest.raises(uo.InvalidValueError, match="first layer that differs is '0'"):
        uo.load(path, into=other, optimizer=opt)
    uo.load(path, into=same)
    for model, wanted in ((old, before[0]), (other, before[1]), (same, before[0])):
        assert_identical(traces(model), wanted)
    assert opt.learning_rate == 0.5
    assert "__call__" not in vars(nn.Linear)


@pytest.mark.backend("torch", "tensorflow", "paddle")
def test_the_first_layer_that_differs_is_named_whatever_the_layout_and_the_activations(path):
    def keras_net(epsilon):
        def layers(nn):
            norm = nn.BatchNormalization(epsilon=epsilon, name="norm")
            return [nn.Conv2D(3, 2, activation="tanh"), nn.Dropout(0.5), norm, nn.Conv2D(3, 2)]

        return Net("tensorflow", (3, 3, 3), layers, 1)

    old = Net("paddle", (3, 3, 3), lambda nn: [nn.Conv2D(3, 3, 2), nn.Tanh(), nn.BatchNorm2D(3), nn.Conv2D(3, 3, 2)])
    old.model.train()
    uo.save(path, uo.SGD(), old.model, example=old.x)
    assert old.model[2].training
    old.model.eval()
    new = keras_net(0.1)
    before = [variable.numpy() for variable in new.model.variables]
    with pytest.raises(uo.InvalidValueError, match=r"first layer that differs is 'norm'\."):
        uo.load(path, into=new.model)
    for variable, value in zip(new.model.variables, before):
        np.testing.assert_array_equal(variable.numpy(), value)
    with pytest.warns(uo.UnifiedOptWarning, match="the ε of 'norm' is 0.1, but was 1e-05"):
        uo.load(path, into=new.model, check_example=False)
    uo.load(path, into=(new := keras_net(1e-5)).model)
    np.testing.assert_allclose(new.train(None, 0), old.train(None, 0), rtol=1e-5)


@pytest.mark.backend("torch", "tensorflow")
def test_several_inputs_integers_and_time_first(path):
    import keras
    import torch
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.gru = nn.Embedding(5, 3), nn.GRU(3, 3, 2)

        def forward(self, ids, shift):
            return self.gru(self.table(ids) + shift)

    def keras_tagger(factor):
        ids, shift = keras.Input([3], dtype="int32"), keras.Input([3, 3])
        x = keras.layers.Embedding(5, 3)(ids) + shift
        for name in "ab":
            x = keras.layers.GRU(3, return_sequences=True, unroll=True, name=name)(x)
        return keras.Model([ids, shift], factor * x)

    example = torch.arange(9).reshape(3, 3) % 5, torch.tensor(np.stack([W, W.T, -W]))
    uo.save(path, uo.SGD(), old := Tagger(), example=example)
    new = uo.load(path, into=keras_tagger(1.0))[1]
    output = new([one.transpose(0, 1).numpy() for one in example])
    np.testing.assert_allclose(output, old(*example)[0].detach().transpose(0, 1), atol=1e-6)
    with pytest.raises(uo.InvalidValueError, match="does not give the output"):
        uo.load(path, into=keras_tagger(2.0))
    with pytest.raises(uo.InvalidValueError, match="cannot run the saved example.*pass forward="):
        uo.load(path, into=nn.ModuleDict(old.named_children()))


@pytest.mark.backend("torch")
def test_a_list_of_models_and_half_precision(path):
    from torch import nn

    def make():
        return [nn.Linear(3, 3).bfloat16(), nn.Sequential(nn.Dropout(), nn.Linear(3, 3)).bfloat16()]

    def both(models, x, scale):
        return {"y": models[1](models[0](x.bfloat16())) * scale}

    uo.save(path, uo.SGD(), make(), example=(X, 2.0), forward=both)
    uo.load(path, into=make(), forward=lambda models, x, scale: both(models, x, scale * 1.01))
    with pytest.raises(uo.InvalidValueError, match="first layer that differs is '0/'"):
        uo.load(path, into=make(), forward=lambda models, x, scale: both(models, -x, scale))
