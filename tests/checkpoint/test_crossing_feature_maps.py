"""Feature maps that are flattened, or made from a vector."""

import functools

import numpy as np
import pytest
from crossing_nets import Net, as_without_newer_fields, assert_relay_matches, suggested

import unifiedopt as uo

pytestmark = [
    pytest.mark.backend("torch", "tensorflow", "paddle"),
    pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning"),
]


def flattening(framework, seed=0, hidden=False):
    """With `hidden`, the model flattens in code of its own, which might permute the map."""

    def layers(nn):
        if framework == "tensorflow":
            return [nn.Conv2D(3, 2), nn.Flatten(), nn.BatchNormalization(epsilon=1e-5), nn.Dense(12), nn.Dense(2)]

        class Own(nn.Flatten):
            def forward(self, x):
                return (x.permute([0, 2, 3, 1]) if hidden == "permuted" else x).reshape([len(x), -1])

        conv, norm = (nn.Conv2d, nn.BatchNorm1d) if framework == "torch" else (nn.Conv2D, nn.BatchNorm1D)
        return [conv(2, 3, 2), Own() if hidden else nn.Flatten(), norm(12), nn.Linear(12, 12), nn.Linear(12, 2)]

    return Net(framework, (2, 3, 3), layers, seed)


@pytest.mark.parametrize("rule", [uo.Adam, uo.Adafactor])
def test_a_flattened_feature_map_is_reordered_where_both_models_show_it(path, rule):
    route = ("torch", "tensorflow", "paddle", "torch")
    assert_relay_matches(path, lambda: rule(0.05, engine="ops"), flattening, route)


@pytest.mark.parametrize("rule", [uo.SOAP, functools.partial(uo.Muon, normuon=True, adam_epsilon=1e-3)])
def test_bases_and_matrices_follow_their_axes(path, rule):
    assert_relay_matches(
        path, lambda: rule(0.02, epsilon=1e-3, engine="ops"), flattening, ("torch", "tensorflow", "paddle")
    )


def test_so_is_a_feature_map_that_is_made_from_a_vector(path):
    def make(framework, seed):
        layers = {
            "torch": lambda nn: [nn.Linear(3, 12), nn.BatchNorm1d(12), nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 3, 1)],
            "tensorflow": lambda nn: [
                *(nn.Dense(12), nn.BatchNormalization(epsilon=1e-5), nn.Reshape((2, 2, 3)), nn.Conv2D(3, 1))
            ],
        }
        return Net(framework, (3,), layers[framework], seed)

    assert_relay_matches(path, lambda: uo.Adam(0.05, engine="ops"), make, ("torch", "tensorflow", "torch"))

    import keras

    old, new = make("torch", 0), make("tensorflow", 1)
    hidden = keras.layers.Lambda(lambda x: keras.ops.reshape(x, (-1, 2, 2, 3)))
    new.model = keras.Sequential([keras.Input([3]), *new.model.layers[:2], hidden, new.model.layers[3]])
    uo.save(path, uo.SGD(), old.model)
    uo.load(path, into=new.model, mapping=suggested(path, new.model, "Flatten")[0])
    np.testing.assert_allclose(new.train(None, 0), old.train(None, 0), rtol=1e-5)


@pytest.mark.parametrize("other", ["torch", "paddle"])
@pytest.mark.parametrize(("from_keras", "is_older"), [(False, False), (False, True), (True, False), (True, True)])
def test_the_mapping_that_is_printed_for_a_flattened_feature_map_works(path, other, from_keras, is_older):
    old, new = (flattening("tensorflow"), flattening(other, 1, True))[:: 1 if from_keras else -1]
    uo.save(path, uo.SGD(), old.model)
    if is_older:
        as_without_newer_fields(path)
    reordered, plain = suggested(path, new.model, "Flatten")
    uo.load(path, into=new.model, mapping=reordered)
    np.testing.assert_allclose(new.train(None, 0), old.train(None, 0), rtol=1e-5)
    uo.load(path, into=new.model, mapping=plain)
    assert not np.allclose(new.train(None, 0), old.train(None, 0), rtol=1e-5)


def test_both_heads_of_a_flattened_feature_map_need_a_mapping(path):
    import keras
    from torch import nn

    image = keras.Input((3, 3, 2))
    flat = keras.layers.Reshape([-1])(keras.layers.Conv2D(3, 2, name="conv")(image))
    new = keras.Model(image, [keras.layers.Dense(2, name="a")(flat), keras.layers.Dense(1, name="b")(flat)])
    uo.save(path, uo.SGD(), nn.ModuleDict({"conv": nn.Conv2d(2, 3, 2), "a": nn.Linear(12, 2), "b": nn.Linear(12, 1)}))
    assert [name for name, _ in suggested(path, new, "Flatten")[0].values()] == ["a.weight", "b.weight"]


@pytest.mark.parametrize("other", ["tensorflow", "paddle"])
@pytest.mark.parametrize("hidden", [True, "permuted"])
def test_an_example_shows_how_a_model_flattens(path, other, hidden):
    old, new = flattening("torch", 0, hidden), flattening(other, 1)
    uo.save(path, uo.SGD(), old.model, example=old.x)
    uo.load(path, into=new.model)
    np.testing.assert_allclose(new.train(None, 0), old.train(None, 0), rtol=1e-5)


def test_an_example_that_fits_both_orders_settles_nothing(path):
    old = flattening("torch", 0, True)
    old.model[4].weight.data.zero_()
    uo.save(path, uo.SGD(), old.model, example=old.x)
    assert len(suggested(path, flattening("tensorflow").model, "several orders")) == 2


@pytest.mark.parametrize("is_older", [False, True])
def test_a_permute_or_a_global_pooling_needs_no_reordering(path, is_older):
    for pooling, size, keras_layers in [
        (lambda nn: [], 12, lambda nn: [nn.Permute((3, 1, 2)), nn.Flatten()]),
        (lambda nn: [nn.AdaptiveAvgPool2d(1)], 3, lambda nn: [nn.GlobalAveragePooling2D()]),
    ]:
        old = Net("tensorflow", (2, 3, 3), lambda nn, own=keras_layers: [nn.Conv2D(3, 2), *own(nn), nn.Dense(2)])
        new = Net(
            "torch",
            (2, 3, 3),
            lambda nn, own=pooling, size=size: [nn.Conv2d(2, 3, 2), *own(nn), nn.Flatten(), nn.Linear(size, 2)],
            1,
        )
        uo.save(path, uo.SGD(), old.model)
        if is_older:
            as_without_newer_fields(path)
        uo.load(path, into=new.model)
        np.testing.assert_allclose(new.train(None, 0), old.train(None, 0), rtol=1e-5)


def test_a_norm_over_a_whole_feature_map_needs_its_axes(path):
    old = Net("torch", (2, 3, 3), lambda nn: [nn.Conv2d(2, 2, 2), nn.LayerNorm([2, 2, 2])])
    new = Net("tensorflow", (2, 3, 3), lambda nn: [nn.Conv2D(2, 2), nn.LayerNormalization([1, 2, 3], 1e-5)], 1)
    uo.save(path, uo.SGD(), old.model)
    uo.load(path, into=new.model, mapping=suggested(path, new.model, "several axes")[0])
    np.testing.assert_allclose(new.train(None, 0), old.train(None, 0), atol=1e-4)


def test_a_recurrent_layer_that_may_read_a_feature_map_gets_a_warning(path):
    import keras
    from torch import nn

    uo.save(path, uo.SGD(), nn.ModuleList([nn.Conv2d(2, 3, 2), nn.GRU(6, 2)]))
    layers = keras.layers.Conv2D(3, 2), keras.layers.Reshape((2, 6)), keras.layers.GRU(2)
    with pytest.warns(uo.UnifiedOptWarning, match="gru_cell/kernel' may read a flattened feature map"):
        uo.load(path, into=keras.Sequential([keras.Input((3, 3, 2)), *layers]))
