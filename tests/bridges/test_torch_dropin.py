"""`unifiedopt.dropin.torch` in the place of `torch.optim`, and what torch's ecosystem does to an optimizer."""

import copy
import inspect
import pickle

import pytest
from torch_support import assert_same, network, through_a_file, train

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, optim
    import torch

    import unifiedopt.dropin.torch as optim


def test_every_name_of_torch_is_there_with_its_signature():
    for name in torch.optim.__all__:
        ours, theirs = getattr(optim, name), getattr(torch.optim, name)
        if ours is not theirs:
            assert (ours.__name__, inspect.signature(ours)) == (name, inspect.signature(theirs))
            assert issubclass(ours, theirs)
    assert issubclass(optim.AdamW, optim.Adam)
    assert (optim.LBFGS, optim.lr_scheduler) == (torch.optim.LBFGS, torch.optim.lr_scheduler)
    assert type(optim.Adam(network().parameters(), differentiable=True)) is torch.optim.Adam


def test_our_rules_and_options():
    rate, options = uo.schedules.Cosine(0.1, 9), {"global_clip_norm": 0.1, "exclude_from_weight_decay": "bias"}
    for name in "Lamb", "AdamW":
        ours, direct = network(), network()
        optimizer = getattr(optim, name)(ours.named_parameters(), lr=rate, betas=(0.5, 0.9), **options)
        ours, optimizer = pickle.loads(pickle.dumps((train(ours, optimizer, range(2)), optimizer)))
        settings = getattr(uo, name)(rate, beta_1=0.5, beta_2=0.9, **options)
        assert_same(train(ours, optimizer, range(2, 4)), train(direct, settings.as_torch(direct), range(4)))
    with pytest.raises(TypeError, match="written betas"):
        optim.Adam(network().parameters(), beta_1=0.5)
    with pytest.raises(TypeError, match="unifiedopt.dropin.torch"):
        uo.AdamW(network().parameters(), lr=0.1)


@pytest.mark.parametrize("name", ["SGD", "RMSprop"])
def test_a_momentum_that_passes_through_zero_keeps_its_buffer(name):
    def run(module):
        optimizer = getattr(module, name)((model := network()).parameters(), 0.01)
        for step, momentum in enumerate([0.9, 0.9, 0, 0, 0.9, 0.9]):
            optimizer.param_groups[0]["momentum"] = momentum
            train(model, optimizer, [step])
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        return model

    assert_same(run(optim), run(torch.optim))


def test_a_tensor_rate_and_a_fused_grad_scaler():
    def run(module):
        model, rate, scaler = network("float32"), torch.tensor(0.5), torch.amp.GradScaler("cpu")
        optimizer = module.SGD(model.parameters(), rate, 0.9, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(3)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            rate *= 0.5
        return model

    assert_same(run(optim), run(torch.optim), 1e-5)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "SGD"])
def test_as_torch_loads_torchs_state_dict(name):
    theirs, options = network(), {} if name == "AdamW" else {"momentum": 0.5}
    native = getattr(torch.optim, name)(theirs.parameters(), 0.01, **options)
    ours = copy.deepcopy(train(theirs, native, range(3)))
    (bridge := getattr(uo, name)().as_torch(ours)).load_state_dict(through_a_file(native.state_dict()))
    assert_same(train(ours, bridge, range(3, 6)), train(theirs, native, range(3, 6)))


def through_a_distributed_checkpoint(model, optimizer, make, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    checkpoint.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder)
    twin = copy.deepcopy(model)
    state = dict(zip("mo", get_state_dict(twin, resumed := make(twin))))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(twin, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    return twin, resumed


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_distributed_checkpoint_goes_both_ways(name, tmp_path):
    def maker(module):
        return lambda model: getattr(module, name)(model.parameters(), 0.1)

    ours, theirs = maker(optim), maker(torch.optim)
    model, expected = network(), network()
    optimizer = theirs(model)
    for index, make in enumerate([ours, theirs, ours]):
        train(model, optimizer, range(2 * index, 2 * index + 2)).zero_grad()
        model, optimizer = through_a_distributed_checkpoint(model, optimizer, make, tmp_path / str(index))
    assert_same(train(model, optimizer, range(6, 8)), train(expected, theirs(expected), range(8)))


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("calls", [0, 1, 4, 5])
def test_a_distributed_checkpoint_changes_nothing_at_any_point_of_a_window(calls, tmp_path):
    def make(model):
        options = {"weight_decay": 0.01, "weight_decay_mode": "unscaled", "accumulate_steps": 2, "ema_decay": 0.5}
        return uo.Nadam(uo.schedules.Cosine(0.1, 9), **options).as_torch(model)

    def run(model, optimizer, steps):
        for step in steps:
            optimizer.param_groups[0]["betas"] = 0.9 - 0.1 * (step // 2), 0.99
            train(model, optimizer, [step]).zero_grad()
        return model

    model, expected = (torch.nn.Sequential(network(), torch.nn.BatchNorm1d(2).double()) for _ in range(2))
    run(model, optimizer := make(model), range(calls))
    twin, resumed = through_a_distributed_checkpoint(model, optimizer, make, tmp_path)
    run(expected, unbroken := make(expected), range(8))
    for one, its in (model, optimizer), (twin, resumed):
        assert_same(run(one, its, range(calls, 8)), expected)
        torch.testing.assert_close(its.unified.averages(), unbroken.unified.averages())
        assert its.unified.step_count == 4
    assert "1.running_var" in unbroken.unified.averages()


@pytest.mark.parametrize("make", [lambda p: optim.RMSprop(p, 0.1), lambda p: uo.RMSprop(0.1, like="torch").as_torch(p)])
def test_a_wrapper_keeps_its_keys_in_the_state(make):
    from schedulefree import ScheduleFreeWrapper

    def wrapped(make, model):
        (wrapper := ScheduleFreeWrapper(make(model.parameters()))).train()
        return wrapper

    model, expected = network(), network()
    train(model, first := wrapped(make, model), range(3))
    (resumed := wrapped(make, model)).load_state_dict(through_a_file(first.state_dict()))

    def torchs(params):  # it makes its state only for a weight whose dict is empty
        native = torch.optim.RMSprop(params, 0.1)
        for weight in native.param_groups[0]["params"]:
            native.state[weight] = {"step": torch.tensor(0.0), "square_avg": torch.zeros_like(weight)}
        return native

    assert_same(train(model, resumed, range(3, 6)), train(expected, wrapped(torchs, expected), range(6)))


@pytest.mark.parametrize("kind", ["LambdaLR", "ExponentialLR"])
def test_a_schedulers_last_rate_is_the_real_one(kind):
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = optim.SGD([weight], schedule := uo.schedules.Cosine(0.1, 9, warmup_steps=2))
    scheduler = getattr(optim.lr_scheduler, kind)(optimizer, 0.5 if kind == "ExponentialLR" else lambda step: 0.5**step)
    for step in range(6):
        logged, before, weight.grad = scheduler.get_last_lr()[0], weight.item(), torch.ones_like(weight)
        optimizer.step()
        scheduler.step()
        assert [logged, before - weight.item()] == pytest.approx([schedule(step) * 0.5**step] * 2)


def test_two_models_with_one_trunk_keep_their_own_counts():
    trunk, settings = network(), uo.Adam()
    models = [torch.nn.Sequential(trunk, torch.nn.Linear(2, 2).double()) for _ in range(2)]
    bridges = list(map(settings.as_torch, models))
    for model, bridge in zip(models, bridges):
        train(model, bridge, range(3))
    assert [bridge.unified.step_count for bridge in bridges] == [3, 3]

    assert settings.as_torch(trunk).unified is settings  # as when a run goes on with part of its model
    with pytest.raises(uo.UnsupportedError, match="share one step count"):
        bridges[0].step()


def test_both_calls_run_under_torch_compile():
    model, expected, opt, x = network(), network(), uo.AdamW(0.1), torch.ones(2, 3, dtype=torch.float64)

    @torch.compile(backend="aot_eager")
    def step(computed):
        pairs = opt.gradient(model(x).square().mean() if computed else lambda m: m(x).square().mean(), model)
        opt.apply_gradients(pairs)
        return 2 * pairs.loss

    native = torch.optim.AdamW(expected.parameters(), 0.1)
    torch._dynamo.utils.counters.clear()
    for computed in True, False, True:
        native.zero_grad()
        (loss := expected(x).square().mean()).backward()
        native.step()
        assert step(computed).item() == pytest.approx(2 * loss.item())
    assert torch._dynamo.utils.counters["frames"]["total"] < 30  # none of them inside the step
    assert_same(model, expected)


def test_from_native_says_that_there_is_nothing_to_convert():
    model = network()
    for optimizer in optim.AdamW(model.parameters()), uo.Lamb().as_torch(model):
        with pytest.raises(uo.InvalidTypeError, match=r"already runs on unifiedopt.*use optimizer\.unified"):
            uo.from_native(optimizer, model)
        with pytest.raises(uo.InvalidTypeError, match="is a unifiedopt optimizer already"):
            uo.from_native(optimizer.unified, model)
