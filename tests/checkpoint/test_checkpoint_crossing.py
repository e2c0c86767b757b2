"""Between native models. The frameworks' own forward and backward passes judge each rearrangement.

Axes have equal lengths wherever they can, so that a wrong transpose would not show in a shape.
"""

import contextlib
import io
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.checkpoint.file import read, write

pytestmark = [
    pytest.mark.backend("torch", "tensorflow", "paddle"),
    pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning"),
]

# The input's shape, channels first, and the layers in torch, Paddle and Keras.
LAYERS = {
    "linear": ((3,), lambda nn: [nn.Linear(3, 3)], lambda nn: [nn.Linear(3, 3)], lambda nn: [nn.Dense(3)]),
    "conv1d": ((3, 5), lambda nn: [nn.Conv1d(3, 3, 3)], lambda nn: [nn.Conv1D(3, 3, 3)], lambda nn: [nn.Conv1D(3, 3)]),
    "conv2d": (
        (3, 4, 4),
        lambda nn: [nn.Conv2d(3, 3, 3)],
        lambda nn: [nn.Conv2D(3, 3, 3)],
        lambda nn: [nn.Conv2D(3, 3)],
    ),
    "conv3d": (
        (2, 3, 3, 3),
        lambda nn: [nn.Conv3d(2, 2, 2)],
        lambda nn: [nn.Conv3D(2, 2, 2)],
        lambda nn: [nn.Conv3D(2, 2)],
    ),
    "transposed": (
        (3, 2, 2),
        lambda nn: [nn.ConvTranspose2d(3, 3, 3)],
        lambda nn: [nn.Conv2DTranspose(3, 3, 3)],
        lambda nn: [nn.Conv2DTranspose(3, 3)],
    ),
    "depthwise": (
        (2, 4, 4),
        lambda nn: [nn.Conv2d(2, 2, 2, groups=2), nn.Conv2d(2, 4, 2, groups=2, bias=False), nn.Conv2d(4, 4, 1)],
        lambda nn: [nn.Conv2D(2, 2, 2, groups=2), nn.Conv2D(2, 4, 2, groups=2, bias_attr=False), nn.Conv2D(4, 4, 1)],
        lambda nn: [nn.DepthwiseConv2D(2), nn.SeparableConv2D(4, 2, depth_multiplier=2)],
    ),
    "norms": (
        (4, 3, 3),
        lambda nn: [nn.BatchNorm2d(4), nn.PReLU(4), nn.GroupNorm(2, 4)],
        lambda nn: [nn.BatchNorm2D(4), nn.PReLU(4), nn.GroupNorm(2, 4)],
        lambda nn: [
            nn.BatchNormalization(epsilon=1e-5),
            nn.PReLU(shared_axes=[1, 2]),
            nn.GroupNormalization(2, epsilon=1e-5),
        ],
    ),
    "embedding": (
        (),
        lambda nn: [nn.Embedding(3, 3), nn.LayerNorm(3), nn.Linear(3, 3)],
        lambda nn: [nn.Embedding(3, 3), nn.LayerNorm(3), nn.Linear(3, 3)],
        lambda nn: [nn.Embedding(3, 3), nn.LayerNormalization(epsilon=1e-5), nn.Dense(3)],
    ),
}
FRAMEWORKS = ("torch", "paddle", "tensorflow")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Net:
    """A model of one framework, with random weights and statistics, seen through channels-first arrays."""

    def __init__(self, framework, shape, layers, seed=0):
        self.framework, random = framework, np.random.default_rng(seed)
        self.x = np.random.default_rng(9).normal(size=(6, *shape)).astype("float32") if shape else np.arange(6) % 3
        self.is_keras = framework == "tensorflow"
        if self.is_keras:
            import keras

            self.x = np.moveaxis(self.x, 1, -1) if shape else self.x
            self.model = keras.Sequential([keras.Input(self.x.shape[1:]), *layers(keras.layers)])
            self.model.set_weights([random.uniform(0.1, 1, w.shape) for w in self.model.weights])
            return
        nn = __import__(framework).nn
        self.model = nn.Sequential(*layers(nn))
        self.model.eval()
        with uo.use_backend(framework):
            shapes = {name: tuple(w.shape) for name, w in self.model.state_dict().items()}
            values = {name: uo.tensor(random.uniform(0.1, 1, s).astype("float32")) for name, s in shapes.items()}
        (self.model.load_state_dict if framework == "torch" else self.model.set_state_dict)(values)

    @classmethod
    def of(cls, framework, name, seed=0):
        shape, *makers = LAYERS[name]
        return cls(framework, shape, makers[FRAMEWORKS.index(framework)], seed)

    def train(self, opt, steps):
        """The outputs afterwards."""

        def loss(model):
            y = model(x)
            shape = (y.shape[0], y.shape[-1], *y.shape[1:-1]) if self.is_keras else tuple(y.shape)
            target = np.random.default_rng(8).normal(size=shape).astype("float32")
            return uo.ops.mean((y - uo.tensor(np.moveaxis(target, 1, -1) if self.is_keras else target)) ** 2)

        with uo.use_backend(self.framework):
            x = uo.tensor(self.x)
            for _ in range(steps):
                opt.apply_gradients(opt.gradient(loss, self.model))
            y = uo.to_numpy(self.model(x))
        return np.moveaxis(y, -1, 1) if self.is_keras else y


def assert_relay_matches(path, make_optimizer, make_net, route, calls=3, **load_arguments):
    """Some calls in each framework of the route end as all of them do in the first."""
    opt, net = make_optimizer(), make_net(route[0], 0)
    unbroken_opt, unbroken = make_optimizer(), make_net(route[0], 0)
    before = unbroken.train(unbroken_opt, calls)
    net.train(opt, calls)
    for framework in route[1:]:
        uo.save(path, opt, net.model)
        net = make_net(framework, 1)
        opt, _ = uo.load(path, into=net.model, **load_arguments)
        wanted = unbroken.train(unbroken_opt, calls)
        assert np.abs(net.train(opt, calls) - wanted).max() <= 1e-4 * np.abs(wanted - before).max(), framework
    return opt


@pytest.mark.parametrize("name", LAYERS)
def test_every_known_layer_crosses_with_its_state(path, name):
    def adam():
        return uo.Adam(0.05, epsilon=1e-3, accumulate_steps=2, engine="ops")

    route = ("torch", "tensorflow", "paddle", "torch")
    assert_relay_matches(path, adam, lambda framework, seed: Net.of(framework, name, seed), route)


def test_the_other_way_round_with_averages_and_patterns_for_the_first_names(path):
    def adam():
        groups = [uo.Group("dense.1/kernel", learning_rate=0.01)]
        return uo.AdamW(
            0.05, weight_decay=2.0, exclude_from_weight_decay="kernel", groups=groups, ema_decay=0.0, engine="ops"
        )

    nets = []

    def make(framework, seed):
        linear = LAYERS["linear"][1 + FRAMEWORKS.index(framework)]
        nets.append(Net(framework, (3,), lambda nn: linear(nn) + linear(nn), seed))
        return nets[-1]

    opt = assert_relay_matches(path, adam, make, ("tensorflow", "torch", "paddle"))
    uo.save(path, opt, nets[-1].model)
    opt, model = uo.load(path, into=make("torch", 2).model)
    np.testing.assert_allclose(opt.averages()["1.weight"], model[1].weight.detach(), rtol=1e-6)


def oblong(framework, seed):
    """Here the lengths differ, because the rules look at them."""
    layers = {
        "torch": lambda nn: [nn.Conv2d(2, 5, (3, 2)), nn.Flatten(), nn.Linear(5, 2), nn.Linear(2, 4)],
        "paddle": lambda nn: [nn.Conv2D(2, 5, (3, 2)), nn.Flatten(), nn.Linear(5, 2), nn.Linear(2, 4)],
        "tensorflow": lambda nn: [nn.Conv2D(5, (3, 2)), nn.Flatten(), nn.Dense(2), nn.Dense(4)],
    }
    return Net(framework, (2, 3, 2), layers[framework], seed)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (uo.Adafactor, {"engine": "ops"}),
        (uo.Adafactor, {"engine": "ops", "epsilon_1": 0.1, "factored_axes": "largest"}),
        (uo.Muon, {"engine": "ops", "adam_epsilon": 1e-3}),
    ],
)
def test_rules_that_work_along_axes_go_on_exactly(path, rule, options):
    assert_relay_matches(path, lambda: rule(0.05, **options), oblong, ("torch", "tensorflow", "paddle", "torch"))


@pytest.mark.parametrize("engine", ["fused", "native"])
def test_transposed_axes_hold_on_the_other_engines(path, engine):
    assert_relay_matches(path, lambda: uo.Adafactor(0.05, engine="ops"), oblong, ("tensorflow", "torch"), engine=engine)


def test_a_rearrangement_that_would_change_the_arithmetic_is_refused(path):
    for name, opt, message in [
        ("depthwise", uo.Adafactor(engine="ops"), "Adafactor works along its axes"),
        ("linear", uo.Adam(lazy=True, engine="ops"), "lazy"),
    ]:
        net = Net.of("torch", name)
        net.train(opt, 1)
        uo.save(path, opt, net.model)
        with pytest.raises(uo.UnsupportedError, match=message):
            uo.load(path, into=Net.of("tensorflow", name).model)


def test_recurrent_and_bilinear_layers_and_a_wide_layer_norm_cross_between_torch_and_paddle(path):
    def make(framework, seed):
        def layers(nn):
            is_torch = framework == "torch"

            class Mixed(nn.Module if is_torch else nn.Layer):
                def __init__(self):
                    super().__init__()
                    self.norm, self.mix = (
                        nn.LayerNorm([3, 3]),
                        nn.Bilinear(3, 3, 3, **({"bias": False} if is_torch else {"bias_attr": False})),
                    )
                    self.lstm, self.gru = nn.LSTM(3, 3, **({"batch_first": True} if is_torch else {})), nn.GRUCell(3, 3)

                def forward(self, x):
                    x = self.lstm(self.norm(x))[0]
                    state = self.gru(x[:, 2])
                    return self.mix(state if is_torch else state[0], x[:, 1])

            return [Mixed()]

        net = Net(framework, (3, 3), layers, seed)
        net.model.train()
        return net

    assert_relay_matches(path, lambda: uo.Adam(0.05, epsilon=1e-3, engine="ops"), make, ("torch", "paddle", "torch"))


def test_layouts_survive_a_stay_in_plain_arrays(path):
    net, opt = Net.of("torch", "linear"), uo.Adam(0.05, engine="ops")
    net.train(opt, 2)
    uo.save(path, opt, net.model)
    with uo.use_backend("tensorflow"):
        uo.save(path, *uo.load(path))
        uo.save(path, *uo.load(path, into=uo.load(path)[1]))
    other = Net.of("paddle", "linear", 1)
    np.testing.assert_allclose(other.train(uo.load(path, other.model)[0], 2), net.train(opt, 2), atol=1e-5)


def own_layer(framework, seed):
    """x @ w in torch, x @ w.T in Paddle."""

    def layers(nn):
        class Own(nn.Module if framework == "torch" else nn.Layer):
            def forward(self, x):
                return x @ (self.w if framework == "torch" else self.w.T)

        with uo.use_backend(framework):
            own = Own()
            own.w = uo.variables(np.zeros((3, 3), "float32"))
        return [own]

    return Net(framework, (3,), layers, seed)


def test_an_unknown_layer_needs_its_axes(path):
    def relay(**arguments):
        assert_relay_matches(path, lambda: uo.Adam(0.05, engine="ops"), own_layer, ("torch", "paddle"), **arguments)

    for mapping in (None, {"0.w": "0.w"}):
        with pytest.raises(uo.InvalidValueError, match=r"'0.w' comes from torch.*give its axes"):
            relay(mapping=mapping)
    relay(mapping={"0.w": ("0.w", (1, 0))})
    with pytest.raises(AssertionError):
        relay(mapping={"0.w": ("0.w", (0, 1))})


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("0.w", "must be a dict"),
        ({"w": "0.w"}, "names the weight 'w'"),
        ({"0.w": "w"}, "names the saved 'w'"),
        ({"0.w": "0.w", None: "0.w"}, "twice"),
        ({"0.w": 3}, "must be a saved name"),
        ({"0.w": ("0.w", (0, 0))}, "each of its 2 axes once"),
        ({"0.w": ("0.w", "T")}, "an order of axes"),
        ({"0.w": ("0.w", lambda a: 2 * a)}, "only move the values"),
        ({"0.w": ("0.w", np.ravel)}, r"has shape \(3, 3\).*\(9,\)"),
    ],
)
def test_a_bad_mapping_is_refused(path, mapping, message):
    uo.save(path, uo.Adam(), own_layer("torch", 0).model)
    with pytest.raises(uo.UnifiedOptError, match=message):
        uo.load(path, into=own_layer("paddle", 0).model, mapping=mapping)


def test_a_square_kernel_without_its_model_never_passes_untransposed(path):
    torch_net, paddle_net = Net.of("torch", "linear"), Net.of("paddle", "linear")
    forms = (lambda model: model, lambda model: dict(model.named_parameters()))
    for source, target in ((torch_net, paddle_net), (paddle_net, torch_net)):
        opt = uo.Adam(engine="ops")
        source.train(opt, 1)
        for saved_as, loaded_as in ((0, 1), (1, 0), (1, 1)):
            uo.save(path, opt, forms[saved_as](source.model))
            with pytest.raises(uo.InvalidValueError, match="save and load whole models"):
                uo.load(path, into=forms[loaded_as](target.model))
        other = uo.Adam(engine="ops")
        other.load_state_dict(opt.state_dict())
        with pytest.raises(uo.InvalidValueError, match="lay their weights out differently"):
            target.train(other, 1)


def test_a_flattened_feature_map_is_refused_until_it_is_mapped(path):
    def make(framework, seed):
        if framework == "torch":
            return Net(framework, (2, 3, 3), lambda nn: [nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2)], seed)
        return Net(framework, (2, 3, 3), lambda nn: [nn.Conv2D(3, 2), nn.Flatten(), nn.Dense(2)], seed)

    def channels_last(kernel):
        return kernel.reshape(2, 3, 2, 2).transpose(2, 3, 1, 0).reshape(12, 2)

    mapping = {"sequential/dense/kernel": ("2.weight", channels_last)}
    assert_relay_matches(path, lambda: uo.Adam(0.05, engine="ops"), make, ("torch", "tensorflow"), mapping=mapping)
    with pytest.raises(uo.InvalidValueError, match="dense/kernel.*Flatten"):
        uo.load(path, into=make("tensorflow", 1).model)


def suggested(path, model, match):
    """The mappings that the refusal prints."""
    with pytest.raises(uo.InvalidValueError, match=match) as refusal:
        uo.load(path, into=model)
    return [eval(text, {"CHANNELS": 3}) for text in re.findall(r"mapping=(\{.*?\})", str(refusal.value))]


def as_without_newer_fields(path):
    """Version 1 lets a file lack these."""
    data = read(path)
    for record in data["weights"].values():
        del record["layout"]["sequence"], record["layout"]["channels"]
    write(path, data)


def flattening(framework, seed=0):
    layers = {
        "torch": lambda nn: [nn.Conv2d(2, 3, 2), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 12), nn.Linear(12, 2)],
        "paddle": lambda nn: [
            nn.Conv2D(2, 3, 2),
            nn.Flatten(),
            nn.BatchNorm1D(12),
            nn.Linear(12, 12),
            nn.Linear(12, 2),
        ],
        "tensorflow": lambda nn: [
            *(nn.Conv2D(3, 2), nn.Flatten(), nn.BatchNormalization(epsilon=1e-5), nn.Dense(12), nn.Dense(2))
        ],
    }
    return Net(framework, (2, 3, 3), layers[framework], seed)


@pytest.mark.parametrize("other", ["torch", "paddle"])
@pytest.mark.parametrize(("from_keras", "is_older"), [(False, False), (False, True), (True, False), (True, True)])
def test_the_mapping_that_is_printed_for_a_flattened_feature_map_works(path, other, from_keras, is_older):
    old, new = (flattening("tensorflow"), flattening(other, 1))[:: 1 if from_keras else -1]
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


def test_other_sizes_and_a_missing_bias_are_refused(path):
    uo.save(path, uo.SGD(), Net("torch", (2,), lambda nn: [nn.Linear(2, 3, bias=False)]).model)
    for layers, message in [
        (lambda nn: [nn.Linear(3, 2, bias_attr=False)], r"'0.weight' has shape \(3, 2\)"),  # the shape that was saved
        (lambda nn: [nn.Linear(2, 3)], "nothing for '0.bias'"),
        (lambda nn: [nn.Embedding(3, 2)], "types of its layers"),
    ]:
        with pytest.raises(uo.InvalidValueError, match=message):
            uo.load(path, into=Net("paddle", (2,), layers).model)


def test_the_example_matches_the_unbroken_run():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "switch_frameworks.py"))
    errors = list(map(float, re.findall(r"by (\S+) of", printed.getvalue())))
    assert len(errors) == 2
    assert max(errors) < 1e-4
