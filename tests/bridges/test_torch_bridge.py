"""`as_torch` beside torch's own optimizers, driven by the same torch code."""

import collections
import copy
import io
import pickle

import numpy as np
import pytest

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, schedulers
    import torch
    import torch.optim.lr_scheduler as schedulers


def network(dtype="float64"):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).to(getattr(torch, dtype))


def loss_of(model, step):
    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
    return (model(x.to(next(model.parameters()).dtype)) - 1).square().mean()


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
    return model


def train_directly(model, optimizer, steps):
    for step in steps:
        optimizer.apply_gradients(optimizer.gradient(loss_of, model, step))
    return model


def assert_same(a, b, tolerance=1e-12):
    torch.testing.assert_close(list(a.parameters()), list(b.parameters()), rtol=tolerance, atol=tolerance)


def through_a_file(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def two_groups(model):
    return [{"params": model[0].parameters(), "lr": 0.02, "weight_decay": 0.0}, {"params": model[2].parameters()}]


def elaborate(**options):
    groups = [uo.Group("2.bias", frozen=True), uo.Group("^0.w", uo.Momentum(0.05), learning_rate_multiplier=2)]
    rate = uo.schedules.Warmup(uo.schedules.Exponential(0.1, 2, 0.5), 3)
    return uo.AdamW(
        rate, exclude_from_weight_decay="bias", groups=groups, ema_decay=0.8, global_clip_norm=0.5, **options
    )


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

        options = checkpoint.StateDictOptions(strict=False)  # the frozen weight has no state
        saved = through_a_file(checkpoint.get_optimizer_state_dict(model, bridge))
        checkpoint.set_optimizer_state_dict(twin, twin_bridge, saved, options=options)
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
    train(model, bridge, range(3), scheduler := SCHEDULERS["warm-up from 0"](bridge))
    uo.save(tmp_path / "run", bridge.unified, model)
    resumed = uo.load(tmp_path / "run", into=twin)[0].as_torch(twin)
    (twin_scheduler := SCHEDULERS["warm-up from 0"](resumed)).load_state_dict(scheduler.state_dict())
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
