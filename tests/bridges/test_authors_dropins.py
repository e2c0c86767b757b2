"""The drop-ins for the classes of `schedulefree`, `prodigyopt`, SOAP and AdEMAMix, and taking the first two over."""

import importlib
import inspect

import pytest
from torch_support import assert_same, network, through_a_file, train, train_directly

import unifiedopt as uo

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore:.*schedule-free")]

FREE = {"lr": 0.05, "weight_decay": 0.1, "warmup_steps": 5, "r": 0.7, "weight_lr_power": 1.5}
CASES = [
    ("schedulefree", "AdamWScheduleFree", FREE | {"betas": (0.8, 0.9), "eps": 1e-3}),
    ("schedulefree", "SGDScheduleFree", FREE | {"momentum": 0.7, "foreach": False}),
    ("prodigyopt", "Prodigy", {}),
    ("prodigyopt", "Prodigy", {"d0": 0.01, "betas": (0.0, 0.9), "beta3": 0.8, "weight_decay": 0.1, "decouple": False}),
    ("prodigyopt", "Prodigy", {"use_bias_correction": True, "safeguard_warmup": True, "growth_rate": 1.5, "d_coef": 3}),
]


def started(module, name, arguments, **more):
    model = network()
    model[2].bias.data.zero_()  # prodigyopt stores such a start as a scalar
    groups = [{"params": model[0].parameters(), "weight_decay": 0.0}, {"params": model[2].parameters()}]
    optimizer = getattr(importlib.import_module(module), name)(groups, **arguments, **more)
    getattr(optimizer, "train", bool)()
    return model, optimizer


def ours(name, arguments):
    return started("unifiedopt.dropin.torch", name, arguments, engine="ops")


@pytest.mark.parametrize(("module", "name", "arguments"), CASES)
def test_a_drop_in_is_its_authors_class(module, name, arguments):
    (expected, theirs), (model, optimizer) = started(module, name, arguments), ours(name, arguments)
    defaults = [
        [(p.name, p.default) for p in inspect.signature(type(o)).parameters.values()] for o in (theirs, optimizer)
    ]
    assert defaults[0] == defaults[1]
    assert_same(train(model, optimizer, range(8)), train(expected, theirs, range(8)), 1e-11)
    for got, wanted in zip(optimizer.param_groups, theirs.param_groups):
        for key in wanted.keys() - {"params", "d_hat", "d_denom"}:
            assert got[key] == wanted[key] or got[key] == pytest.approx(wanted[key], rel=1e-7), key


@pytest.mark.parametrize(("module", "name", "arguments"), CASES)
@pytest.mark.parametrize("stop", [0, 1, 4])
def test_their_run_goes_on(module, name, arguments, stop):
    expected, (model, theirs) = train(*started(module, name, arguments), range(8)), started(module, name, arguments)
    train(model, theirs, range(stop))
    opt, taken = uo.from_native(theirs, model, engine="ops"), through_a_file(model.state_dict())
    getattr(theirs, "eval", bool)()
    resumed, optimizer = ours(name, {})
    optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    resumed.load_state_dict(model.state_dict())
    optimizer.train()
    assert_same(train(resumed, optimizer, range(stop, 8)), expected, 1e-11)
    model.load_state_dict(taken)
    assert_same(train_directly(model, opt, range(stop, 8)), expected, 1e-11)
    assert opt.step_count == optimizer.unified.step_count == 8


@pytest.mark.parametrize(("module", "name", "arguments"), CASES[:2])
def test_schedulefree_takes_our_state_dict(module, name, arguments):
    (model, optimizer), (resumed, theirs) = ours(name, arguments), started(module, name, arguments)
    train(model, optimizer, range(3))
    optimizer.eval()
    resumed.load_state_dict(model.state_dict())
    theirs.load_state_dict(through_a_file(optimizer.state_dict()))
    theirs.train()
    assert_same(train(resumed, theirs, range(3, 8)), train(*started(module, name, arguments), range(8)))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        (
            "SOAP",
            (0.05, (0.8, 0.9), 0.7, 1e-3, 0.1, 2, 3, False, True),
            {"shampoo_beta": 0.7, "precondition_frequency": 2, "max_precondition_dim": 3, "precondition_1d": True},
        ),
        ("AdEMAMix", (0.05, (0.8, 0.9, 0.99), 3.0, 4, 4, 1e-3, 0.1), {"beta_3": 0.99, "alpha": 3, "warmup_steps": 4}),
    ],
)
def test_each_argument_reaches_its_option(name, arguments, options):
    import unifiedopt.dropin.torch as optim

    def make(model):
        return getattr(optim, name)(model.parameters(), *arguments, cautious=True, engine="ops")

    rule = getattr(uo, name)(0.05, 0.8, 0.9, 1e-3, weight_decay=0.1, cautious=True, engine="ops", **options)
    first = make(model := network())
    train(model, first, range(3))
    (second := make(model)).load_state_dict(through_a_file(first.state_dict()))
    assert_same(train(model, second, range(3, 6)), train_directly(network(), rule, range(6)), 0)


def test_torchs_classes_take_cautious():
    import unifiedopt.dropin.torch as optim

    model, rule = network(), uo.AdamW(0.1, like="torch", cautious=True, engine="ops")
    optimizer = optim.AdamW(model.parameters(), 0.1, cautious=True, engine="ops")
    assert_same(train(model, optimizer, range(4)), train_directly(network(), rule, range(4)), 0)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Prodigy", "slice_p", 11),
        ("Prodigy", "fsdp_in_use", True),
        ("SOAP", "merge_dims", True),
        ("SOAP", "normalize_grads", True),
        ("SOAP", "correct_bias", False),
        ("AdEMAMix", "alpha_warmup", 10),
    ],
)
def test_an_argument_that_cannot_be_followed_is_refused(name, key, value):
    with pytest.raises(uo.UnsupportedError, match=key):
        ours(name, {key: value})
    _, optimizer = ours(name, {})
    optimizer.param_groups[1][key] = value
    with pytest.raises(uo.UnsupportedError, match=key):
        optimizer.step()


def test_a_run_that_cannot_be_carried_is_refused():
    model, theirs = started("schedulefree", "AdamWScheduleFree", {})
    train(model, theirs, range(2))
    with pytest.raises(uo.InvalidValueError, match=r"dropin\.torch\.AdamWScheduleFree"):
        uo.ScheduleFreeAdamW().as_torch([{"params": model[0]}, {"params": model[2]}]).load_state_dict(
            theirs.state_dict()
        )
    theirs.eval()
    with pytest.raises(uo.UnsupportedError, match="eval mode"):
        uo.from_native(theirs)
    with pytest.raises(uo.UnsupportedError, match="no such rule"):
        uo.from_native(started("schedulefree", "RAdamScheduleFree", {})[1])
    for module, name, arguments, message in [
        ("prodigyopt", "Prodigy", {"slice_p": 2}, "slice_p"),
        ("pytorch_optimizer", "SOAP", {}, "another optimizer"),
    ]:
        model, theirs = started(module, name, arguments)
        train(model, theirs, range(2))
        with pytest.raises(uo.UnifiedOptError, match=message):
            ours(name, {})[1].load_state_dict(theirs.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_zero_redundancy_is_refused_where_a_rule_needs_all_weights():
    import torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import unifiedopt.dropin.torch as optim

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        ZeroRedundancyOptimizer(network().parameters(), optim.AdEMAMix)
        for kind in optim.Prodigy, optim.SGDScheduleFree:
            with pytest.raises(uo.UnsupportedError, match="some of the weights"):
                ZeroRedundancyOptimizer(network().parameters(), kind)
    finally:
        dist.destroy_process_group()
