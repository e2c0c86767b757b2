"""Models with forward passes of their own: tied heads, tables of positions, several inputs."""

import dataclasses

import numpy as np
import pytest
from crossing_nets import suggested

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch", "tensorflow")
X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")


def torch_model(forward, **members):
    import torch

    model = type("Own", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def test_a_tied_table_crosses_as_the_embedding_even_if_the_head_comes_first(path):
    import keras
    from torch import nn

    old = torch_model(None, head=nn.Linear(3, 7, bias=False), table=nn.Embedding(7, 3))
    old.head.weight = old.table.weight
    uo.save(path, uo.SGD(), old)
    _, new = uo.load(path, into=keras.Sequential([keras.Input([5]), keras.layers.Embedding(7, 3)]))
    np.testing.assert_array_equal(new.get_weights()[0], old.table.weight.detach())


@pytest.mark.parametrize("shape", [(1, 5, 3), (3, 3)])
def test_an_array_of_an_unknown_layer_needs_a_mapping_or_an_example_and_one_possible_layout(path, shape):
    import keras
    import torch

    class Own(keras.Layer):
        def call(self, x):
            return x[:, : shape[-2]] + self.table

    new = Own(name="own")
    new.table = new.add_weight(shape, name="table")
    old = torch_model(lambda self, x: x[:, : shape[-2]] + self.table, table=torch.nn.Parameter(torch.randn(shape)))
    mapping = {new.table.path: "table"}
    uo.save(path, uo.SGD(), old)
    mappings = suggested(path, new, "give its axes", mapping=mapping)
    assert len(mappings) == (2 if shape == (3, 3) else 1)
    uo.save(path, uo.SGD(), old, example=X)
    if shape == (3, 3):
        mapping = suggested(path, new, "give its axes", mapping=mapping)[0]
    uo.load(path, into=new, mapping=mapping)
    np.testing.assert_array_equal(new.table.numpy(), old.table.detach())


def test_an_example_of_several_inputs_suits_a_list_and_several_arguments(path):
    import keras
    import torch

    class Own(keras.Model):
        def call(self, inputs, training):
            return dropout(self.dense(inputs[0]), training=training) + inputs[1]

    output = dataclasses.make_dataclass("Output", ["logits"])
    old = torch_model(lambda self, x, y: output(self.dense(x) + y), dense=torch.nn.Linear(3, 3))
    new = Own()
    new.dense, dropout = keras.layers.Dense(3), keras.layers.Dropout(0.5)
    new([X, X], training=False)
    uo.save(path, uo.SGD(), old, example=(X, -X))
    uo.load(path, into=new)
    new.dense.bias.assign([1, 2, 3])
    uo.save(path, uo.SGD(), new, example=[X, -X])
    assert uo.load(path, into=old)[1].dense.bias.tolist() == [1, 2, 3]


def test_a_lazy_torch_layer_must_be_called_first(path):
    from torch import nn

    uo.save(path, uo.SGD(), nn.Linear(3, 2))
    with pytest.raises(uo.InvalidValueError, match="call the model once"):
        uo.load(path, into=nn.LazyLinear(2))


def test_a_map_is_found_although_it_is_as_long_as_the_convolution_defined_last_is_wide(path):
    import keras
    import torch
    from torch import nn

    class Own(keras.Model):
        def call(self, x):
            return self.head(keras.ops.reshape(self.last(self.first(x)), (-1, 12)))

    layers = {"last": nn.Conv1d(12, 4, 2), "first": nn.Conv1d(3, 12, 2), "head": nn.Linear(12, 2)}
    old, new = torch_model(lambda self, x: self.head(self.last(self.first(x)).flatten(1)), **layers), Own()
    new.first, new.last, new.head = keras.layers.Conv1D(12, 2), keras.layers.Conv1D(4, 2), keras.layers.Dense(2)
    new(X)
    uo.save(path, uo.SGD(), old)
    uo.load(path, into=new, mapping=suggested(path, new, "feature map")[0])
    np.testing.assert_allclose(new(X), old(torch.tensor(X).mT).detach(), atol=1e-6)


def test_an_example_goes_into_a_keras_sequential_only_with_the_declared_axes(path):
    import keras
    from torch import nn

    uo.save(path, uo.SGD(), nn.Sequential(nn.Flatten(), nn.Linear(15, 2)), example=X)
    same, other = (
        keras.Sequential([keras.Input(s), keras.layers.Flatten(), keras.layers.Dense(2)]) for s in ((5, 3), (3, 5))
    )
    uo.load(path, into=same)
    with pytest.raises(uo.InvalidValueError, match="does not give the output"):
        uo.load(path, into=other)
