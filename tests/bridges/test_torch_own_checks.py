"""`as_torch` on the inputs, schedulers and errors that torch tests its own optimizers with.

torch installs those, in `optim_db`, but not the test bodies, so the assertions are ours.
"""

import copy
import warnings

import pytest

import unifiedopt as uo
from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("torch")

IN_TORCH = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "Muon", "NAdam", "RAdam", "RMSprop", "SGD"]
WITHOUT_COUNTERPART = {"dampening", "lr_decay", "adjust_lr_fn", "ns_coefficients"}


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    import torch


def info_of(name):
    from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.optim_cls.__name__ == name)


def parameters(dtype="float64"):
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 3), (2, 5), (1, 1)
    return [torch.randn(shape, generator=generator).to(getattr(torch, dtype)).requires_grad_() for shape in shapes]


def bridged(name, params, options):
    """The "ops" engine spares a compilation for each of the hundred inputs."""
    return RULES[name.lower()](like="torch", engine="ops").as_torch([{"params": params, **options}])


def descend(optimizer, steps, schedulers=()):
    params = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := sum((p - 1).square().sum() for p in params)).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[loss.item()] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    return [p.detach() - start.detach() for p, start in zip(params, parameters())]


def assert_same_moves(name, ours, theirs):
    # torch's Muon iterates in bfloat16, and its NAdam keeps a float32 product.
    bound = {"Muon": 5e-2, "NAdam": 2e-5}.get(name, 1e-10)
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).abs().max() <= bound * b.abs().max()


@pytest.mark.parametrize("name", IN_TORCH)
def test_torchs_inputs_give_torchs_weights(name):
    info = info_of(name)
    for case in info.optim_inputs_func(device="cpu", dtype=torch.float64):
        if any(case.kwargs.get(key) for key in WITHOUT_COUNTERPART):
            with pytest.raises(uo.UnsupportedError):
                bridged(name, parameters(), case.kwargs)
            continue
        # In float64, so that torch does not round what it computes from a tensor option.
        options = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, case.kwargs)
        ours, theirs = bridged(name, parameters(), options), info.optim_cls(parameters(), **options)
        assert_same_moves(name, descend(ours, 7), descend(theirs, 7))


@pytest.mark.parametrize("name", IN_TORCH)
def test_torchs_schedulers_give_torchs_weights(name):
    info = info_of(name)
    for makers in info.scheduler_inputs:
        pair = bridged(name, parameters(), {"lr": 0.01}), info.optim_cls(parameters(), lr=0.01)
        assert_same_moves(name, *(descend(o, 12, [make(o) for make in makers]) for o in pair))


@pytest.mark.parametrize("name", IN_TORCH)
def test_what_torch_refuses_is_refused(name):
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum

    for case in info_of(name).optim_error_inputs_func(device="cpu", dtype=torch.float32):
        params, options = case.optimizer_error_input.params, case.optimizer_error_input.kwargs
        if case.error_on is not OptimizerErrorEnum.CONSTRUCTION_ERROR or options.keys() & {"foreach", "fused"}:
            continue  # limits of torch's own kernels
        if "2D" in case.error_regex or "Tensors or both" in case.error_regex or "must be either" in case.error_regex:
            continue  # our Muon takes any rank, and betas can mix numbers and tensors
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if params is None:
                with pytest.raises(uo.UnifiedOptError):
                    bridged(name, parameters(), options)
            elif not options:
                with pytest.raises(case.error_type, match=case.error_regex):
                    RULES[name.lower()]().as_torch(params)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_what_torch_asks_of_every_optimizer(rule):
    def make(params):
        return rule(0.05, engine="ops").as_torch(params)

    def loss(params):
        return sum((p - 1).square().sum() for p in params)

    optimizer = make(params := parameters())
    optimizer.step()  # without gradients
    torch.testing.assert_close(params, parameters(), rtol=0, atol=0)
    assert not optimizer.state
    assert "lr: 0.05" in repr(optimizer)

    descend(optimizer, 10)
    assert loss(params) < loss(parameters())
    gradients = [p.grad.clone() for p in params]
    optimizer.step()
    torch.testing.assert_close([p.grad for p in params], gradients, rtol=0, atol=0)

    saved, twin = optimizer.state_dict(), make(copy.deepcopy(params))
    before = copy.deepcopy(saved)
    twin.load_state_dict(saved)
    moved = descend(twin, 3)
    torch.testing.assert_close(saved["state"], before["state"], rtol=0, atol=0)
    torch.testing.assert_close(descend(optimizer, 3), moved, rtol=0, atol=0)
    assert twin.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert vars(copy.deepcopy(optimizer)).keys() >= {key for key in vars(optimizer) if key[0] != "_"}

    narrow = make(parameters("float32"))
    narrow.load_state_dict(saved)
    assert all(v.dtype == torch.float32 for s in narrow.state.values() for key, v in s.items() if key != "step")

    empty = make([{"params": []}, {"params": [torch.zeros(0, 2, requires_grad=True)]}])
    empty.param_groups[1]["params"][0].grad = torch.zeros(0, 2)
    empty.step()
    assert empty.unified.step_count == 1


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_sparse_gradients(name):
    settings = {
        "SGD": uo.SGD(0.1, engine="ops"),
        "Adagrad": uo.Adagrad(0.1, like="torch", engine="ops"),
        "SparseAdam": uo.Adam(0.1, lazy=True, epsilon_mode="before_correction", engine="ops"),
    }[name]
    moves = []
    for make in settings.as_torch, lambda params: getattr(torch.optim, name)(params, lr=0.1):
        optimizer = make([table := parameters()[0]])
        for ids in [0, 2, 0], [1], [2, 1]:
            optimizer.zero_grad()
            torch.nn.functional.embedding(torch.tensor(ids), table, sparse=True).square().sum().backward()
            optimizer.step()
        moves.append([table.detach() - parameters()[0].detach()])
    assert_same_moves(name, *moves)
