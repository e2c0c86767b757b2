"""Which layer is which, where several have one shape."""

import numpy as np
import pytest
from crossing_nets import FRAMEWORKS, LAYERS, Net, as_without_newer_fields, suggested

import unifiedopt as uo

pytestmark = [
    pytest.mark.backend("torch", "tensorflow", "paddle"),
    pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning"),
]
X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


@pytest.mark.parametrize("other", ["paddle", "tensorflow"])
@pytest.mark.parametrize("is_older", [False, True])
def test_layers_of_one_shape_in_an_unknown_order_need_a_mapping(path, other, is_older):
    from torch import nn

    linear = LAYERS["linear"][1 + FRAMEWORKS.index(other)]
    new = Net(other, (3,), lambda nn: linear(nn) + linear(nn))
    old = nn.ModuleDict({"second": nn.Linear(3, 3), "first": nn.Linear(3, 3)})
    uo.save(path, uo.SGD(), new.model)
    suggested(path, old, "only by their order")

    def load_from(model, **arguments):
        uo.save(path, uo.SGD(), model)
        if is_older:
            as_without_newer_fields(path)
        uo.load(path, into=new.model, **arguments)

    load_from(nn.Sequential(old.second, nn.Sequential(old.first)))
    with pytest.raises(uo.InvalidValueError, match="only by their order"):
        load_from(old)
    (by_order,) = suggested(path, new.model, "only by their order")
    saved = list(by_order.values())
    assert saved == ["second.weight", "second.bias", "first.weight", "first.bias"]
    load_from(old, mapping=dict(zip(by_order, saved[2:] + saved[:2])))
    wanted = old.second(old.first(old.first.weight.new_tensor(new.x))).detach()
    np.testing.assert_allclose(new.train(None, 0), wanted, rtol=1e-5)


def test_the_order_is_known_in_a_wrapped_sequential_and_in_a_graph_without_parallel_layers(path):
    import keras
    from torch import nn

    old = nn.ModuleDict({"body": nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))})
    uo.save(path, uo.SGD(), old)
    x, first, second = keras.Input([3]), keras.layers.Dense(3), keras.layers.Dense(3)
    uo.load(path, into=keras.Model(x, second(first(x))))
    np.testing.assert_array_equal(second.kernel.numpy(), old.body[1].weight.detach().T)
    suggested(path, keras.Model(x, [first(x), second(x)]), "only by their order")


def test_layers_pair_by_name_before_order_and_never_against_their_names(path):
    import keras
    import torch

    def keras_model(*names):
        return keras.Sequential([keras.Input([3]), *(keras.layers.Dense(3, name=name) for name in names)])

    model = torch.nn.ModuleDict({"second": torch.nn.Linear(3, 3), "first": torch.nn.Linear(3, 3)})
    uo.save(path, uo.SGD(), model)
    loaded = uo.load(path, into=keras_model("first", "second"))[1]
    np.testing.assert_array_equal(loaded.get_layer("first").kernel.numpy(), model.first.weight.detach().T)
    with pytest.raises(uo.InvalidValueError, match="'first' would get the saved 'second'"):
        uo.load(path, into=keras_model("first", "other"))
    with pytest.raises(uo.InvalidValueError, match="its linear layers are 'second', 'first'"):
        uo.load(path, into=keras_model("only"))


def module(order, **layers):
    """A torch module that defines its layers as given, and uses those of `order` with a tanh after each."""
    import torch

    class Own(torch.nn.ModuleDict):
        def forward(self, x):
            for name in order:
                x = torch.tanh(self[name](x))
            return x

    return Own({name: torch.nn.Linear(*sizes) for name, sizes in layers.items()})


def keras_chain(*sizes, names=()):
    import keras

    names = names or [None] * len(sizes)
    return keras.Sequential([keras.Input([3]), *(keras.layers.Dense(n, "tanh", name=x) for n, x in zip(sizes, names))])


def assert_same_function(old, new):
    np.testing.assert_allclose(new(X), old(next(old.parameters()).new_tensor(X)).detach(), atol=1e-6)


def test_layers_of_different_shapes_find_each_other_in_any_order(path):
    old = module("ab", b=(4, 2), a=(3, 4))
    uo.save(path, uo.SGD(), old)
    assert_same_function(old, uo.load(path, into=keras_chain(4, 2))[1])


def test_an_example_shows_the_order_of_use_even_against_the_names(path):
    old = module("cab", a=(3, 3), b=(3, 3), c=(3, 3))
    uo.save(path, uo.SGD(), old, example=X)
    for names in ((), "abc"):
        assert_same_function(old, uo.load(path, into=keras_chain(3, 3, 3, names=names))[1])


def test_an_example_settles_nothing_for_layers_that_it_does_not_run(path):
    import paddle

    class Other(paddle.nn.LayerDict):
        def forward(self, x):
            return paddle.tanh(self["x"](x))

    uo.save(path, uo.SGD(), module("a", a=(3, 3), b=(3, 3), c=(3, 3)), example=X)
    assert suggested(path, Other({name: paddle.nn.Linear(3, 3) for name in "xyz"}), "does not show the order")


def test_two_sequentials_whose_names_and_order_disagree_need_a_mapping(path):
    from collections import OrderedDict

    from torch import nn

    old = nn.Sequential(OrderedDict(a=nn.Linear(3, 3), f=nn.Tanh(), b=nn.Linear(3, 3), g=nn.Tanh()))
    uo.save(path, uo.SGD(), old)
    new = keras_chain(3, 3, names="ba")
    (by_order,) = suggested(path, new, "'b' would get the saved 'a'")
    assert_same_function(old, uo.load(path, into=new, mapping=by_order)[1])


def test_unnamed_keras_layers_go_by_their_attributes_and_blocks_by_their_sequence(path):
    import keras
    from torch import nn

    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.Dense(3, "tanh"), keras.layers.Dense(3, "tanh")

        def call(self, x):
            return self.second(self.first(x))

    old = nn.Sequential(*(module(("first", "second"), second=(3, 3), first=(3, 3)) for _ in range(2)))
    uo.save(path, uo.SGD(), old)
    assert_same_function(old, uo.load(path, into=keras.Sequential([keras.Input([3]), Block(), Block()]))[1])


def test_only_a_subclass_with_its_own_forward_pass_hides_the_order(path):
    from torch import nn

    class Base(nn.Module):  # as torch's Module is behind each layer of Keras on torch
        def forward(self, x):
            raise NotImplementedError

    class Plain(nn.Sequential, Base):
        pass

    class Backwards(nn.Sequential):
        def forward(self, x):
            return self[0](self[1](x))

    uo.save(path, uo.SGD(), old := Plain(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh()))
    assert_same_function(old, uo.load(path, into=keras_chain(3, 3))[1])
    uo.save(path, uo.SGD(), Backwards(nn.Linear(3, 3), nn.Linear(3, 3)))
    assert suggested(path, keras_chain(3, 3), "only by their order")


def attention_like(framework, names, calls):
    """Two layers side by side, which it calls in this order. `gain` says how much their result matters."""
    nn = __import__(framework).nn

    class Own(nn.Module if framework == "torch" else nn.Layer):
        gain = 1.0

        def forward(self, x):
            made = {name: getattr(self, name)(x) for name in calls}
            return x + self.gain * made[names[0]] * made[names[1]].tanh()

    model = Own()
    for name in names:
        setattr(model, name, nn.Linear(3, 3))
    return model


@pytest.mark.parametrize("calls", ["xy", "yx"])
def test_an_example_pairs_parallel_layers_only_if_its_output_tells_them_apart(path, calls):
    old, new = attention_like("torch", "ab", "ab"), attention_like("paddle", "xy", calls)
    old.gain = new.gain = 0.0  # as behind a layer that starts at zero
    uo.save(path, uo.SGD(), old, example=X)
    (by_calls,) = suggested(path, new, "whichever way")
    assert by_calls[f"{calls[0]}.weight"] == "a.weight"
    uo.load(path, into=new, mapping=by_calls)

    old.gain = new.gain = 1.0
    uo.save(path, uo.SGD(), old, example=X)
    if calls == "xy":
        uo.load(path, into=new)
    else:
        uo.load(path, into=new, mapping=suggested(path, new, r"check_example=False\. Perhaps layers")[0])
    np.testing.assert_array_equal(new.x.weight.numpy(), old.a.weight.detach().T)


def test_the_names_in_a_file_without_sequences_show_a_keras_sequential(path):
    from torch import nn

    uo.save(path, uo.SGD(), old := keras_chain(3, 3))
    as_without_newer_fields(path)
    assert_same_function(
        uo.load(path, into=nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh()))[1], old
    )
