"""Attention and recurrent layers, whose arrays each framework divides in its own way."""

import contextlib
import functools
import warnings

import numpy as np
import pytest
from crossing_models import Model, X, adam, assert_goes_on, attention, cell, encoder, recurrent
from crossing_nets import as_without_newer_fields, suggested

import unifiedopt as uo

pytestmark = [
    pytest.mark.backend("torch", "tensorflow", "paddle", "jax"),
    pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning"),
]


def saved(path, model, opt=None, steps=2):
    """The optimizer, and the model's output at the save."""
    opt = opt or adam()
    output = model.randomised().train(opt, steps)
    uo.save(path, opt, model.weights)
    return opt, output


def with_one_bias(model, kind):
    """torch's second bias is held at 0, but for the part that a GRU needs."""
    for name, bias in model.weights.named_parameters():
        if name.startswith("bias_hh") and kind != "GRU":
            bias.requires_grad_(False).zero_()
    return model


def test_attention_crosses_with_its_state(path):
    route = "torch", "keras", "nnx", "paddle", "linen", "equinox", "torch"
    assert_goes_on(path, attention, route, lambda: adam(accumulate_steps=2, ema_decay=0.5, global_clip_norm=0.1))


def test_transformer_layers_cross_with_their_state(path):
    assert_goes_on(path, encoder, ("paddle", "torch", "keras", "nnx", "torch"))


def test_a_whole_transformer_and_attention_to_other_sizes_cross(path):
    def make(framework):
        nn = __import__(framework).nn
        if framework == "torch":
            both = nn.MultiheadAttention(4, 2, kdim=2, vdim=2, batch_first=True), nn.Transformer(4, 2, 1, 1, 4, 0.0)
            return Model(
                framework,
                list(both),
                lambda m, x: m[1](*[m[0](x, x[..., :2], x[..., 2:])[0].transpose(0, 1)] * 2).transpose(0, 1),
            )
        both = nn.MultiHeadAttention(4, 2, kdim=2, vdim=2), nn.Transformer(4, 2, 1, 1, 4, 0.0)
        both[1].encoder.norm, both[1].decoder.norm = nn.LayerNorm(4), nn.LayerNorm(4)
        return Model(framework, list(both), lambda m, x: m[1](*[m[0](x, x[..., :2], x[..., 2:])] * 2))

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of torch's nested tensors
        assert_goes_on(path, make, ("torch", "paddle"))


def test_a_gru_with_both_biases_goes_on_exactly(path):
    assert_goes_on(path, functools.partial(recurrent, "GRU"), ("torch", "keras", "nnx", "paddle", "torch"))


@pytest.mark.parametrize("kind", ["RNN", "LSTM"])
def test_cells_with_one_bias_go_on_exactly(path, kind):
    def make(framework):
        model = recurrent(kind, framework)
        return with_one_bias(model, kind) if framework == "torch" else model

    assert_goes_on(path, make, ("keras", "torch", "nnx") if kind == "LSTM" else ("keras", "torch", "keras"))


@pytest.mark.parametrize(
    ("kind", "route"),
    [("LSTM", ("nnx Optimized", "linen", "equinox")), ("GRU", ("linen", "equinox")), ("RNN", ("nnx", "linen"))],
)
def test_the_cells_of_flax_and_equinox(path, kind, route):
    assert_goes_on(path, functools.partial(cell, kind), route)
    _, output = saved(path, cell(kind, "torch"))
    with pytest.warns(uo.UnifiedOptWarning, match="sum of two biases"):
        (new := cell(kind, route[-1])).load(path)
    np.testing.assert_allclose(new.output(), output, atol=1e-6)


@pytest.mark.parametrize("is_older", [False, True])
def test_two_biases_become_one_and_the_load_says_so(path, is_older):
    old, new = recurrent("LSTM", "torch"), recurrent("LSTM", "keras")
    old_opt, output = saved(path, old, adam(ema_decay=0.5))
    if is_older:
        as_without_newer_fields(path)
    with pytest.warns(uo.UnifiedOptWarning, match="not go on exactly.*bias.*sum of two biases"):
        opt = new.load(path)
    np.testing.assert_allclose(new.output(), output, atol=1e-6)
    before, after = old_opt.state(), list(opt.state().values())[2]
    np.testing.assert_array_equal(after["m"], before["bias_ih_l0"]["m"])
    np.testing.assert_array_equal(after["average"], before["bias_ih_l0"]["average"] + before["bias_hh_l0"]["average"])

    uo.save(path, opt, new.weights)
    with pytest.warns(uo.UnifiedOptWarning, match="bias_hh_l0.*second biases"):
        state = (back := recurrent("LSTM", "torch")).load(path).state()
    np.testing.assert_allclose(back.output(), output, atol=1e-6)
    np.testing.assert_array_equal(state["bias_hh_l0"]["v"], before["bias_ih_l0"]["v"])
    assert not state["bias_hh_l0"]["average"].any()


def test_a_gru_without_a_bias_in_its_reset_gate_takes_only_zeros(path):
    _, output = saved(path, cell("GRU", "nnx"))
    for framework in ("linen", "torch"):
        with pytest.warns(uo.UnifiedOptWarning, match="not go on exactly"):
            opt = (new := cell("GRU", framework)).load(path)
        np.testing.assert_allclose(new.output(), output, atol=1e-6)
        uo.save(path, opt, new.weights)
        with pytest.warns(uo.UnifiedOptWarning, match="not go on exactly"):
            opt = (back := cell("GRU", "nnx")).load(path)
        np.testing.assert_allclose(back.output(), output, atol=1e-6)
        uo.save(path, opt, back.weights)
    saved(path, new)
    with pytest.raises(uo.InvalidValueError, match="no bias inside its reset gate"):
        back.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (lambda: recurrent("GRU", "torch"), lambda: recurrent("GRU", "keras", reset_after=False), "reset_after=False"),
        (lambda: recurrent("RNN", "torch", nonlinearity="relu"), lambda: recurrent("RNN", "paddle"), "'tanh'.*'relu'"),
        (lambda: attention("torch"), lambda: attention("paddle", heads=4), "number of heads is 4"),
        (lambda: recurrent("GRU", "torch"), lambda: recurrent("LSTM", "keras"), "does not match"),
        (lambda: recurrent("GRU", "torch", bias=False), lambda: recurrent("GRU", "paddle"), "nothing for 'bias_ih_l0'"),
    ],
)
def test_layers_that_cannot_give_the_same_outputs_are_refused(path, old, new, message):
    uo.save(path, adam(), old().weights)
    with pytest.raises(uo.InvalidValueError, match=message):
        new().load(path)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (uo.Lamb, {}, "Lamb takes the norm"),
        (uo.Adam, {"clip_norm": 0.1}, "Adam takes the norm"),
        (uo.Adafactor, {}, "Adafactor works along their axes; its state starts anew"),
        (uo.Muon, {}, "Muon works along their axes"),
        (uo.Adam, {"groups": [uo.Group("k_proj", learning_rate=0.1)]}, "different settings"),
        (uo.Adam, {"track_norms": True}, None),
    ],
)
def test_rules_that_take_a_weight_as_a_whole_say_so_and_keep_the_outputs(path, rule, options, message):
    _, output = saved(path, attention("paddle"), rule(0.02, engine="reference", **options))
    with pytest.warns(uo.UnifiedOptWarning, match=message) if message else contextlib.nullcontext():
        opt = (new := attention("torch")).load(path)
    np.testing.assert_allclose(new.output(), output, atol=1e-6)
    with warnings.catch_warnings(action="ignore"):  # the pattern matches no name now
        assert 0 < np.abs(new.train(opt, 1) - output).max() < 0.5


def test_gates_in_another_order_do_not_disturb_a_rule_that_works_along_axes(path):
    def make(framework):
        return recurrent("GRU", framework, **{"torch": {"bias": False}, "keras": {"use_bias": False}}[framework])

    assert_goes_on(path, make, ("torch", "keras"), lambda: uo.Adafactor(0.05, engine="reference"))


def test_cells_in_an_unknown_order_are_paired_by_naming_one_array_of_each(path):
    import keras
    from torch import nn

    layers = nn.ModuleDict({name: nn.GRU(4, 4, batch_first=True) for name in ("late", "early")})
    _, output = saved(path, Model("torch", layers, lambda m, x: m.late(m.early(x)[0])[0]))
    chain = [keras.layers.GRU(4, return_sequences=True, unroll=True) for _ in range(2)]
    new = Model("keras", keras.Sequential([keras.Input(X.shape[1:]), *chain]), lambda m, x: m(x))
    (by_order,) = suggested(path, new.weights, "only by their order")
    assert list(by_order.values()) == ["late.weight_ih_l0", "early.weight_ih_l0"]
    new.load(path, mapping=dict(zip(by_order, reversed(by_order.values()))))
    np.testing.assert_allclose(new.output(), output, atol=1e-6)


@pytest.mark.backend("mlx")
def test_the_layers_of_mlx(path):
    assert_goes_on(path, attention, ("torch", "mlx", "paddle"))
    for kind in ("RNN", "LSTM", "GRU"):
        _, output = saved(path, cell(kind, "torch"))
        with pytest.warns(uo.UnifiedOptWarning, match="sum of two biases"):
            (new := cell(kind, "mlx")).load(path)
        np.testing.assert_allclose(new.output(), output, atol=1e-6)
