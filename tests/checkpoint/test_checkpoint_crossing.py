"""Between native models. The frameworks' own forward and backward passes judge each rearrangement."""

import contextlib
import io
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from crossing_nets import FRAMEWORKS, LAYERS, Net, assert_relay_matches

import unifiedopt as uo

pytestmark = [
    pytest.mark.backend("torch", "tensorflow", "paddle"),
    pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning"),
]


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
