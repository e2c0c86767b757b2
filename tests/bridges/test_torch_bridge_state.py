"""The state of `as_torch`: saving, resuming and editing it."""

import collections
import copy
import pickle

import pytest
from torch_support import assert_same, elaborate, network, through_a_file, train, train_directly

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, schedulers
    import torch
    import torch.optim.lr_scheduler as schedulers


def warm_up(optimizer):
    return schedulers.LambdaLR(optimizer, lambda step: step / 4)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle", "distributed checkpoint", "uo.save"])
def test_resuming_is_exact(way, dtype, tmp_path):
    def start():
        model = network(dtype)
        return model, elaborate(accumulate_steps=2).as_torch(model)

    model, bridge = start()
    train(model, bridge, range(5))
    twin, twin_bridge = start()
    twin.load_state_dict(model.state_dict())
    if way == "state_dict":
        twin_bridge.load_state_dict(through_a_file(bridge.state_dict()))
    elif way == "distributed checkpoint":
        from torch.distributed.checkpoint import state_dict as checkpoint

        saved = through_a_file(checkpoint.get_optimizer_state_dict(model, bridge))
        checkpoint.set_optimizer_state_dict(twin, twin_bridge, saved)
    elif way == "uo.save":
        uo.save(tmp_path / "run", bridge.unified, model)
        twin_bridge = uo.load(tmp_path / "run", into=twin)[0].as_torch(twin)
    else:
        twin, twin_bridge = (copy.deepcopy if way == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x)))(
            (model, bridge)
        )
    assert_same(train(twin, twin_bridge, range(5, 12)), train(model, bridge, range(5, 12)), 0)
    torch.testing.assert_close(twin_bridge.unified.averages(), bridge.unified.averages(), rtol=0, atol=0)
    assert twin_bridge.unified.step_count == bridge.unified.step_count == 6


def test_loading_into_the_optimizer_behind_a_live_bridge():
    model, settings = network(), elaborate()
    bridge = settings.as_torch(model)
    saved = settings.state_dict(train(model, bridge, range(3)))
    expected = copy.deepcopy(train(model, bridge, range(3, 6)))
    settings.load_state_dict(saved, model)
    assert_same(train(model, bridge, range(3, 6)), expected)


@pytest.mark.parametrize("rate", [0.1, uo.schedules.Cosine(0.1, 9)])
@pytest.mark.parametrize("change", [{"lr": 0.01}, {"betas": (0.5, 0.9)}, {"maximize": True}])
@pytest.mark.parametrize("groups", [[], [uo.Group("0.weight", learning_rate_multiplier=0.5)]], ids=["plain", "groups"])
def test_our_checkpoint_holds_what_param_groups_set(rate, change, groups, tmp_path):
    model = network()
    named = list(model.named_parameters())
    bridge = uo.AdamW(rate, groups=groups).as_torch([{"params": named[:2]}, {"params": named[2:]}])
    train(model, bridge, range(2))
    bridge.param_groups[-1].update(change)  # a scheduler writes between the last step and the save
    uo.save(path := tmp_path / "run", bridge.unified, model)
    train(model, bridge, range(2, 5))

    direct, bridged = network(), network()
    assert_same(train_directly(direct, uo.load(path, into=direct)[0], range(2, 5)), model)
    assert_same(train(bridged, uo.load(path, into=bridged)[0].as_torch(bridged), range(2, 5)), model)
    bridge.param_groups[-1].update(lr=5.0, betas=(0.1, 0.1))
    uo.load(path, into=model, optimizer=bridge.unified)
    assert_same(train(model, bridge, range(2, 5)), direct)


@pytest.mark.parametrize("rate", [0.1, uo.schedules.Cosine(0.1, 9)])
def test_a_schedulers_rate_is_not_applied_twice_by_both_checkpoints(rate, tmp_path):
    model, twin = network(), network()
    bridge = uo.Adam(rate).as_torch(model)
    train(model, bridge, range(3), scheduler := warm_up(bridge))
    uo.save(tmp_path / "run", bridge.unified, model)
    resumed = uo.load(tmp_path / "run", into=twin)[0].as_torch(twin)
    (twin_scheduler := warm_up(resumed)).load_state_dict(scheduler.state_dict())
    resumed.load_state_dict(through_a_file(bridge.state_dict()))
    assert_same(train(twin, resumed, range(3, 6), twin_scheduler), train(model, bridge, range(3, 6), scheduler))
    assert uo.load(tmp_path / "run", learning_rate=0.5)[0].learning_rate_at(3, "0.weight") == 0.5


def test_a_new_rate_at_load_reaches_every_param_group_in_proportion(tmp_path):
    model = network()
    bridge = uo.SGD(0.5).as_torch([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.05}])
    uo.save(tmp_path / "run", bridge.unified, list(train(model, bridge, range(1)).parameters()))
    loaded = uo.load(tmp_path / "run", learning_rate=0.01)[0]
    assert [loaded.learning_rate_at(1, name) for name in "02"] == pytest.approx([0.01, 0.001])


@pytest.mark.parametrize("way", ["unbroken", "state_dict", "uo.save", "from_native"])
def test_nadam_under_a_cycled_momentum(way, tmp_path, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)  # torch keeps the product of momenta in this dtype

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.param_groups[0]["betas"] = 0.95 - 0.05 * step, 0.999
            train(model, optimizer, [step])
        return model

    ours, theirs = network(), network()
    bridge, native = uo.Nadam(0.1, like="torch").as_torch(ours), torch.optim.NAdam(theirs.parameters(), 0.1)
    run(ours, bridge, range(3)), run(theirs, native, range(3))
    if way == "state_dict":
        saved, bridge = through_a_file(bridge.state_dict()), uo.Nadam(like="torch").as_torch(ours)
        bridge.load_state_dict(saved)
    elif way == "uo.save":
        uo.save(tmp_path / "run", bridge.unified, ours)
        bridge = uo.load(tmp_path / "run", into=ours)[0].as_torch(ours)
    elif way == "from_native":
        ours, copied = copy.deepcopy((theirs, native))
        bridge = uo.from_native(copied, ours).as_torch(ours)
    assert_same(run(ours, bridge, range(3, 7)), run(theirs, native, range(3, 7)))


def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, expected, other = network(), network(), network()
    bridge = uo.Adam(0.1).as_torch(model)
    train(model, bridge, range(2))
    wrong_shape = copy.deepcopy(bridge.state_dict())
    wrong_shape["state"][3]["m"] = torch.zeros(1)
    wrong_shape["param_groups"][0]["lr"] = 5.0
    train(other, stepped_adamax := torch.optim.Adamax(other.parameters()), range(1))
    stepped_adamax.param_groups[0]["amsgrad"] = False
    for state, message in [
        (wrong_shape, "'m' of weight '2.bias' must have shape"),
        (stepped_adamax.state_dict(), "another optimizer"),
        (uo.SGD().as_torch(other).state_dict(), "another optimizer"),
        (uo.Adam().as_torch(other[0]).state_dict(), "doesn't match the size"),
    ]:
        with pytest.raises(ValueError, match=message):
            bridge.load_state_dict(state)
    assert_same(
        train(model, bridge, range(2, 4)), train(expected, torch.optim.Adam(expected.parameters(), 0.1), range(4))
    )


def grow(optimizer, model, names):
    """Replace a weight by a wider one, and carry its state over."""
    old = model[2].bias
    state = optimizer.state.get(old)
    del optimizer.state[old]
    model[2].bias = optimizer.param_groups[0]["params"][-1] = torch.nn.Parameter(old.detach().repeat(5, 1))
    state.update({name: state[name].repeat(5, 1) for name in names})
    optimizer.state[model[2].bias] = state


EDITS = {
    "clear": lambda o, model, names: o.state.clear(),
    "replace": lambda o, model, names: setattr(o, "state", collections.defaultdict(dict)),
    "in place": lambda o, model, names: [
        state[name].mul_(2) for state in o.state.values() for name in ("step", *names)
    ],
    "assign": lambda o, model, names: o.state[model[0].bias].update({names[0]: torch.ones_like(model[0].bias)}),
    "grow": grow,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_of_the_state_take_effect(edit):
    ours, theirs = network(), network()
    bridge, native = uo.Adam(0.1).as_torch(ours), torch.optim.Adam(theirs.parameters(), 0.1)
    assert not bridge.state
    edit(bridge, train(ours, bridge, range(3)), ["m", "v"])
    edit(native, train(theirs, native, range(3)), ["exp_avg", "exp_avg_sq"])
    assert_same(train(ours, bridge, range(3, 6)), train(theirs, native, range(3, 6)))
    assert len(bridge.unified.state()) == len(bridge.state) == 4
