"""Muon behind the torch and Paddle bridges: by the model, or by the groups of its authors' MuonWithAuxAdam."""

import numpy as np
import pytest
from torch_support import assert_same, through_a_file

import unifiedopt as uo

on_torch = pytest.mark.backend("torch")
HIDDEN = ["conv.weight", "mix.weight"]


def language_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = {"embed": nn.Embedding(9, 4), "conv": nn.Conv1d(4, 4, 2), "mix": nn.Linear(4, 4), "out": nn.Linear(4, 9)}
    return nn.ModuleDict(layers).double()


def train(model, optimizers, steps, schedulers=()):
    import torch

    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in model.parameters():
            weight.grad = weight.detach() + torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
        for one in *optimizers, *schedulers:
            one.step()
    return model


def muon(rate=0.02, **options):
    return uo.Muon(rate, engine="ops", **options)


def orthogonalised(model, bridge):
    train(model, [bridge], [0])
    return [name for name, weight in model.named_parameters() if {"b", "momentum_buffer"} & {*bridge.state[weight]}]


def split(model):
    named = dict(model.named_parameters())
    return [named.pop(name) for name in HIDDEN], list(named.values())


@on_torch
@pytest.mark.parametrize(
    "given",
    [
        lambda model: model,
        lambda model: model.parameters(),
        lambda model: model.named_parameters(),
        lambda model: dict(model.items()),
        lambda model: [{"params": layer.parameters()} for layer in model.values()],
    ],
)
def test_the_model_decides_wherever_it_is_known(given):
    model = language_model()
    assert orthogonalised(model, muon().as_torch(given(model))) == HIDDEN


@on_torch
def test_otherwise_the_rank_decides():
    import unifiedopt.dropin.torch as optim

    matrices = ["embed.weight", "mix.weight", "out.weight"]
    for make in (
        lambda model: muon().as_torch(list(model.parameters())),
        lambda model: muon().as_torch(
            [{"params": model.mix.parameters()}, {"params": [model.embed.weight, model.out.weight]}]
        ),
        lambda model: muon(like="torch").as_torch(model),
    ):
        model = language_model()
        assert orthogonalised(model, make(model)) == matrices
    del model["conv"], model.mix.bias, model.out.bias
    assert orthogonalised(model, optim.Muon(model, engine="ops")) == matrices


@on_torch
@pytest.mark.parametrize(("options", "share"), [({}, 1.0), ({"adam_rate_multiplier": 0.1}, 0.1)])
def test_one_cycle_moves_both_rates(options, share):
    import torch
    from torch.optim.lr_scheduler import OneCycleLR

    model, expected = language_model(), language_model()
    bridge = muon(**options).as_torch(model)
    scheduler = OneCycleLR(bridge, 0.1, total_steps=8)
    hidden, others = split(expected)
    parts = muon(matrix_weights="").as_torch(hidden), torch.optim.AdamW(others, weight_decay=0.1)
    schedulers = OneCycleLR(parts[0], 0.1, 8), OneCycleLR(parts[1], 0.1 * share, 8, cycle_momentum=False)
    assert_same(train(model, [bridge], range(6), [scheduler]), train(expected, parts, range(6), schedulers))
    assert scheduler.get_last_lr() == schedulers[0].get_last_lr()


@on_torch
@pytest.mark.parametrize(("given", "rate"), [({"lr": 0.003}, 0.003), ({}, 0.005)])
def test_the_groups_of_muon_with_aux_adam(given, rate, tmp_path):
    import torch

    def make(model):
        hidden, others = split(model)
        adam = {"params": others, "use_muon": False, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, **given}
        return muon(adam_rate_multiplier=0.25).as_torch([adam, {"params": hidden, "use_muon": True, "momentum": 0.8}])

    model, resumed, expected = language_model(), language_model(), language_model()
    hidden, others = split(expected)
    parts = (
        muon(momentum=0.8, matrix_weights="").as_torch(hidden),
        torch.optim.AdamW(others, rate, (0.5, 0.6), 0.1, 0.3),
    )
    bridge, loaded = make(model), make(resumed)
    assert [group["lr"] for group in bridge.param_groups] == [rate, 0.02]
    resumed.load_state_dict(train(model, [bridge], range(2)).state_dict())
    loaded.load_state_dict(through_a_file(bridge.state_dict()))
    uo.save(tmp_path / "run", bridge.unified, model)
    opt, from_file = uo.load(tmp_path / "run", language_model())
    train(expected, parts, range(5))
    for one, optimizer in (model, bridge), (resumed, loaded), (from_file, opt.as_torch(from_file)):
        assert_same(train(one, [optimizer], range(2, 5)), expected)


@on_torch
@pytest.mark.parametrize("saves_model", [True, False])
def test_a_state_dict_keeps_its_routing(saves_model):
    model, resumed = language_model(), language_model()
    bridge = muon().as_torch(model if saves_model else list(model.parameters()))
    loaded = muon().as_torch(list(resumed.parameters()) if saves_model else resumed)
    resumed.load_state_dict(train(model, [bridge], range(2)).state_dict())
    loaded.load_state_dict(through_a_file(bridge.state_dict()))
    assert_same(train(resumed, [loaded], range(2, 4)), train(model, [bridge], range(2, 4)), 0)


@pytest.mark.backend("paddle")
def test_paddles_layer_decides():
    from paddle_support import network, train

    for given, wanted in [
        (lambda layer: layer, ["0.b"]),
        (lambda layer: layer.named_parameters(), ["0.b"]),
        (lambda layer: layer.parameters(), ["0.b", "2.b"]),
    ]:
        bridge = muon().as_paddle(given(layer := network()))
        train(layer, bridge, [0])
        np.testing.assert_equal([key for key in bridge.state_dict() if key.endswith(".b")], wanted)
