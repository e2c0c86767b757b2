"""`as_torch` beside torch's own optimizers, driven by the same torch code."""

import copy
import pickle

import numpy as np
import pytest
from torch_support import assert_same, elaborate, loss_of, network, train, train_directly, two_groups

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, schedulers
    import torch
    import torch.optim.lr_scheduler as schedulers


SCHEDULERS = {
    "step": lambda o: schedulers.StepLR(o, 2, 0.5),
    "warm-up from 0": lambda o: schedulers.LambdaLR(o, lambda step: step / 4),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 6, eta_min=0.01),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [0.1, 0.2], total_steps=10),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("rule", ["AdamW", "SGD"])
def test_schedulers_and_param_groups(rule, scheduler):
    options = {"weight_decay": 0.3} | ({"momentum": 0.9} if rule == "SGD" else {})
    ours, theirs, settings = network(), network(), getattr(uo, rule)(0.1, **options)
    bridge = settings.as_torch(two_groups(ours))
    native = getattr(torch.optim, rule)(two_groups(theirs), 0.1, **options)
    assert_same(train(ours, bridge, range(8), scheduler(bridge)), train(theirs, native, range(8), scheduler(native)))
    assert (settings.step_count, settings.learning_rate, settings.groups) == (8, 0.1, ())


def test_a_scheduler_moves_our_groups_as_it_moves_torchs():
    ours, theirs = network(), network()
    bridge = uo.AdamW(0.1, groups=[uo.Group(r"^0\.", learning_rate=0.02, weight_decay=0.0)]).as_torch(ours)
    native = torch.optim.AdamW(two_groups(theirs), 0.1)
    cosine = SCHEDULERS["cosine"]
    assert_same(train(ours, bridge, range(5), cosine(bridge)), train(theirs, native, range(5), cosine(native)))
    assert [group["lr"] for group in bridge.param_groups] == [group["lr"] for group in native.param_groups]


@pytest.mark.parametrize("params", [lambda m: m, lambda m: m.named_parameters(), lambda m: dict(m.named_parameters())])
def test_our_schedules_groups_patterns_and_averages(params):
    ours, settings, direct = network(), elaborate(), elaborate()
    bridge = settings.as_torch(params(ours))
    assert_same(train(ours, bridge, range(6)), train_directly(network(), direct, range(6)), 0)
    torch.testing.assert_close(settings.averages(), direct.averages(), rtol=0, atol=0)
    assert bridge.unified is settings
    assert bridge.param_groups[-1]["lr"] == direct.learning_rate_at(6)


@pytest.mark.parametrize("scheduler", ["step", "warm-up from 0"])
def test_a_scheduler_scales_our_schedule(scheduler):
    schedule, ours = uo.schedules.Warmup(0.1, 3), network()
    factor = {"step": lambda step: 0.5 ** (step // 2), "warm-up from 0": lambda step: step / 4}[scheduler]
    bridge = uo.SGD(schedule).as_torch(ours)
    train(ours, bridge, range(7), SCHEDULERS[scheduler](bridge))
    assert_same(ours, train_directly(network(), uo.SGD(lambda step: schedule(step) * factor(step)), range(7)))


def test_a_rate_set_by_hand_is_the_next_one_and_the_schedule_goes_on_from_it():
    ours, rates = network(), [0.1, 0.05, 0.2, 0.1]
    bridge = uo.SGD(uo.schedules.Exponential(0.1, 1, 0.5)).as_torch(ours)
    train(ours, bridge, range(2))
    bridge.param_groups[0]["lr"] = 0.2
    expected = network()
    train(expected, uo.SGD(lambda step: rates[step]).as_torch(expected), range(4))
    assert_same(train(ours, bridge, range(2, 4)), expected)


def test_options_set_on_the_optimizer_reach_the_groups_without_their_own():
    ours, theirs, settings = network(), network(), uo.AdamW(0.1)
    bridge, native = settings.as_torch(two_groups(ours)), torch.optim.AdamW(two_groups(theirs), 0.1)
    train(ours, bridge, range(2)), train(theirs, native, range(2))
    settings.learning_rate, settings.weight_decay = 0.3, 0.5
    native.param_groups[1].update(lr=0.3, weight_decay=0.5)
    assert_same(train(ours, bridge, range(2, 4)), train(theirs, native, range(2, 4)))


def test_add_param_group_closures_and_tensor_options():
    def run(make):
        model = network()
        optimizer = make(model[0].parameters())
        train(model, optimizer, range(3))
        rate, beta = torch.tensor(0.25, dtype=torch.float64), torch.tensor(0.75, dtype=torch.float64)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": rate, "betas": (beta, beta), "eps": 0.1})

        def closure():
            model.zero_grad()
            (loss := loss_of(model, 7)).backward()
            return loss

        losses = []
        for _ in range(3):
            with torch.no_grad():
                losses.append(optimizer.step(closure))
                rate *= 0.5
                beta -= 0.125
        return model, losses

    (ours, our_losses), (theirs, losses) = run(uo.Adam(0.1).as_torch), run(lambda p: torch.optim.Adam(p, 0.1))
    assert_same(ours, theirs)
    torch.testing.assert_close(our_losses, losses)


def test_grad_scaler_skips_an_overflow():
    def run(make):
        model, scaler = network("float32"), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer = make(model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (np.inf if step == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return model

    settings = uo.Adam(0.1)
    assert_same(run(settings.as_torch), run(lambda params: torch.optim.Adam(params, 0.1)), 1e-5)
    assert settings.step_count == 5


def test_a_pattern_is_refused_where_weights_have_only_numbers():
    model = network()
    bridge = uo.SGD(1.0, groups=[uo.Group("bias", frozen=True)]).as_torch(model.parameters())
    with pytest.raises(uo.InvalidValueError, match="named_parameters"):
        train(model, bridge, range(1))
    assert_same(model, network(), 0)


def test_numbers_that_change_in_every_step():
    def run(make):
        model = network()
        optimizer = make(model)
        for step, decay in enumerate([0.3, np.float64(0.2), 0.0, 0.4, 0.5]):
            for group in optimizer.param_groups:
                group["betas"] = 0.1 * step, 0.9
            optimizer.param_groups[0]["weight_decay"] = decay
            train(model, optimizer, [step])
        return model, optimizer

    def torchs(model):
        kernels, biases = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
        return torch.optim.AdamW([{"params": kernels}, {"params": biases, "weight_decay": 0.0}], 0.1)

    model, bridge = run(uo.AdamW(0.1, exclude_from_weight_decay="bias").as_torch)
    assert_same(model, run(torchs)[0])
    bridge.param_groups[0]["betas"] = 1.5, 0.9
    with pytest.raises(uo.InvalidValueError, match="beta_1"):
        bridge.step()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr": -1.0}, "lr must be"),
        ({"lr": lambda step: 0.1}, "uo.Group"),
        ({"betas": (0.9, 1.0)}, "beta_2"),
        ({"betas": 0.9}, "beta_1, beta_2"),
        ({"epsilon": 0.1}, "written eps"),
        ({"dampening": 0.5}, "does not read"),
        ({"use_muon": False}, "does not read"),
        ({"weight_decy": 0.1}, "use weight_decay"),
        ({"global_clip_norm": 1.0}, "spans all groups"),
    ],
)
def test_a_bad_param_group_is_refused_whole(keys, message):
    model, expected = network(), network()
    bridge = uo.Adam(0.1).as_torch(model[0])
    with pytest.raises(uo.UnifiedOptError, match=message):
        bridge.add_param_group({"params": model[2], **keys})
    assert_same(
        train(model, bridge, range(2)), train(expected, torch.optim.Adam(expected[0].parameters(), 0.1), range(2))
    )
    bridge.param_groups[0].update(keys)
    with pytest.raises(uo.UnifiedOptError, match=message):
        bridge.step()
    assert_same(model, expected)


def test_a_refused_bridge_claims_nothing():
    settings = uo.Adam()
    with pytest.raises(uo.InvalidValueError, match="lr must be"):
        settings.as_torch([{"params": network(), "lr": -1.0}])
    assert settings.as_torch(network()).unified is settings


def test_state_that_waits_for_its_weights_reaches_several_param_groups():
    def named_groups(model):
        named = list(model.named_parameters())
        return [{"params": named[:2]}, {"params": named[2:]}]

    direct, loaded = uo.Adam(0.1), uo.Adam()
    expected = train_directly(network(), direct, range(2))
    model = copy.deepcopy(expected)
    loaded.load_state_dict(direct.state_dict())
    bridge = loaded.as_torch(named_groups(model))
    assert_same(train(model, bridge, range(2, 4)), train_directly(expected, direct, range(2, 4)), 0)


def test_two_models_do_not_share_a_schedule_or_names():
    settings, models = uo.Adam(uo.schedules.Exponential(0.1, 1, 0.5)), [network(), network()]
    bridges = [settings.as_torch(model) for model in models]
    for model, bridge in zip(models, bridges):
        train(model, bridge, range(3))
    assert_same(*models, 0)

    ours, theirs = network(), network()
    bridge = uo.SGD(0.1).as_torch([{"params": ours[0], "lr": 0.02}, {"params": ours[2]}])  # each has a "weight"
    assert_same(train(ours, bridge, range(2)), train(theirs, torch.optim.SGD(two_groups(theirs), 0.1), range(2)))


def test_a_compiled_model_and_a_compiled_step():
    model = network()
    compiled = torch.compile(model, backend="aot_eager")
    settings = uo.AdamW(0.1, weight_decay=0.5, exclude_from_weight_decay=r"^\d\.bias$")
    direct = uo.AdamW(**settings.given)
    bridge = settings.as_torch(compiled.named_parameters())
    train(compiled, bridge, range(2))
    bridge.step = torch.compile(bridge.step, backend="aot_eager")
    assert_same(train(compiled, bridge, range(2, 4)), train_directly(network(), direct, range(4)))


def test_hooks_and_the_profiler_see_each_step_once():
    model, calls = network(), []
    bridge = uo.SGD(0.1).as_torch(model)
    with torch.profiler.profile() as profile:
        train(model, bridge, range(2))
    assert sum(event.name.startswith("Optimizer.step#") for event in profile.events()) == 2

    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        bridge.step()
    bridge.register_step_pre_hook(lambda *_: calls.append("step"))
    bridge.register_state_dict_post_hook(lambda _, state: state | {"note": "kept"})
    bridge.register_load_state_dict_pre_hook(lambda _, state: calls.append((state["note"], len(state["state"]))))
    bridge.register_load_state_dict_post_hook(lambda optimizer: calls.append(len(optimizer.state)))
    bridge.step()
    bridge.load_state_dict(bridge.state_dict())
    assert calls == ["global", "step", ("kept", 4), 4]


@pytest.mark.parametrize(("key", "value"), [("frozen", True), ("learning_rate_multiplier", 0.0)])
def test_arguments_that_only_our_groups_have_are_refused(key, value):
    with pytest.raises(uo.UnifiedOptError, match=key):
        uo.SGD().as_torch([{"params": [torch.ones(2, requires_grad=True)], key: value}])


def test_a_bridge_can_be_pickled_after_a_save(tmp_path):
    model, settings = network(), uo.Adam(0.1)
    train(model, bridge := settings.as_torch(model), range(2))
    uo.save(tmp_path / "run", settings, model)
    twin, twins_bridge = pickle.loads(pickle.dumps((model, bridge)))
    assert_same(train(twin, twins_bridge, range(2, 4)), train(model, bridge, range(2, 4)))
