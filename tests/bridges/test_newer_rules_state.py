"""The state of SOAP, schedule-free, Prodigy, AdEMAMix and Muon on every way through the torch and Paddle bridges."""

import copy
import math
import pickle

import numpy as np
import pytest
from torch_support import assert_same, loss_of, network, through_a_file, train, train_directly

import unifiedopt as uo

pytestmark = pytest.mark.filterwarnings("ignore:.*schedule-free:unifiedopt.UnifiedOptWarning")

RULES = {
    "soap": lambda: uo.SOAP(0.05, precondition_frequency=2, engine="ops"),
    "free-adamw": lambda: uo.ScheduleFreeAdamW(0.05, warmup_steps=2, r=0.5, weight_decay=0.1, engine="ops"),
    "free-sgd": lambda: uo.ScheduleFreeSGD(0.1, cautious=True, engine="ops"),
    "prodigy": lambda: uo.Prodigy(d0=0.01, bias_correction=True, engine="ops"),
    "ademamix": lambda: uo.AdEMAMix(0.05, warmup_steps=4, engine="ops"),
    "normuon": lambda: uo.Muon(0.05, normuon=True, engine="ops"),
}
each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)


@pytest.mark.backend("torch")
@each_rule
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_torch_run_resumes_exactly(make, dtype):
    expected, model = train_directly(network(dtype), make(), range(7)), network(dtype)
    bridge = make().as_torch(model)
    train(model, bridge, range(4))
    resumed, saved = network(dtype), through_a_file([model.state_dict(), bridge.state_dict()])
    loaded = make().as_torch(resumed)
    resumed.load_state_dict(saved[0])
    loaded.load_state_dict(saved[1])
    for one, optimizer in (
        (resumed, loaded),
        copy.deepcopy((model, bridge)),
        pickle.loads(pickle.dumps((model, bridge))),
    ):
        assert_same(train(one, optimizer, range(4, 7)), expected, 0)


@pytest.mark.backend("torch")
@pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")
@each_rule
@pytest.mark.parametrize("stop", [0, 3])
def test_a_distributed_checkpoint_resumes_exactly(make, stop, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, resumed = network(), network()
    bridge, loaded = make().as_torch(model), make().as_torch(resumed)
    train(model, bridge, range(stop))
    bridge.eval()
    dcp.save(dict(zip("mo", get_state_dict(model, bridge))), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(resumed, loaded)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(resumed, loaded, model_state_dict=state["m"], optim_state_dict=state["o"])
    loaded.train()
    assert_same(train(resumed, loaded, range(stop, 6)), train_directly(network(), make(), range(6)), 0)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", ["prodigy", "free-adamw"])
def test_weights_that_are_loaded_after_the_state_was_made_are_the_start(name):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = network()
    model[0].weight.data.zero_()
    bridge = RULES[name]().as_torch(model)
    get_state_dict(model, bridge)
    model.load_state_dict(network().state_dict())
    assert_same(train(model, bridge, range(4)), train_directly(network(), RULES[name](), range(4)), 0)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("name", ["prodigy", "free-adamw"])
def test_torchs_loader_does_not_round_the_running_numbers(name):
    import torch

    model = network("float32")
    bridge = RULES[name]().as_torch(model)
    train(model, bridge, range(3))
    other = torch.optim.SGD(model.parameters())
    other.load_state_dict(bridge.state_dict())  # it casts every tensor to its weight's dtype
    bridge.load_state_dict(other.state_dict())
    assert_same(train(model, bridge, range(3, 6)), train_directly(network("float32"), RULES[name](), range(6)), 0)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_diverged_run_is_saved_and_loaded(bad, tmp_path):
    model = network()
    bridge = RULES["prodigy"]().as_torch(model)
    train(model, bridge, range(2))
    for weight in model.parameters():
        weight.grad.fill_(bad)
    bridge.step()
    for weight in model.parameters():
        bridge.state[weight]["d_max"] = bad
    loaded = RULES["prodigy"]().as_torch(network())
    loaded.load_state_dict(through_a_file(bridge.state_dict()))
    uo.save(tmp_path / "run", bridge.unified, model)
    for opt in loaded.unified, uo.load(tmp_path / "run")[0]:
        np.testing.assert_equal(opt.running_numbers(), bridge.unified.running_numbers() | {"d_max": bad})


@pytest.mark.backend("torch")
def test_prodigys_d_is_shown_as_by_prodigyopt():
    import prodigyopt

    ours, theirs = network(), network()
    bridge, native = uo.Prodigy(engine="ops").as_torch(ours), prodigyopt.Prodigy(theirs.parameters())
    assert bridge.param_groups[0]["d"] == 1e-6
    for step in range(8):
        train(ours, bridge, [step])
        train(theirs, native, [step])
        d = pytest.approx(native.param_groups[0]["d"], rel=1e-7)
        assert dict(bridge.param_groups[0])["d"] == bridge.unified.running_numbers()["d"] == d
    assert native.param_groups[0]["d"] > 1e-5
    loaded = uo.Prodigy().as_torch(network())
    loaded.load_state_dict(bridge.state_dict())
    assert loaded.param_groups[0]["d"] == d
    with pytest.raises(uo.UnsupportedError, match="only shows 'd'"):
        bridge.param_groups[0]["d"] = 1.0


@pytest.mark.backend("torch")
def test_prodigys_d_is_shown_under_a_loss_scaler():
    import torch

    model, scaler = network("float32"), torch.amp.GradScaler("cpu")
    bridge, plain = RULES["prodigy"]().as_torch(model), RULES["prodigy"]()
    for step in range(5):
        bridge.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        scaler.step(bridge)
        scaler.update()
    train_directly(network("float32"), plain, range(5))
    assert bridge.param_groups[0]["d"] == pytest.approx(plain.running_numbers()["d"], rel=1e-5)
    assert bridge.param_groups[0]["d"] > 0.011


@pytest.mark.backend("paddle")
@each_rule
def test_a_paddle_run_resumes_exactly(make, tmp_path):
    import paddle
    from paddle_support import loss_of, network, train, values

    expected, opt, model, resumed = network(), make(), network(), network(1)
    for step in range(6):
        opt.apply_gradients(opt.gradient(loss_of, expected, step))
    bridge, loaded = make().as_paddle(model), make().as_paddle(resumed)
    train(model, bridge, range(3))
    bridge.eval()
    paddle.save(model.state_dict(), str(tmp_path / "model"))
    paddle.save(bridge.state_dict(), str(tmp_path / "optimizer"))
    resumed.set_state_dict(paddle.load(str(tmp_path / "model")))
    loaded.set_state_dict(paddle.load(str(tmp_path / "optimizer")))
    loaded.train()
    np.testing.assert_equal(values(train(resumed, loaded, range(3, 6))), values(expected))
