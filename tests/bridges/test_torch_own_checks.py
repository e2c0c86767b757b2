"""The drop-in and `as_torch` on the inputs, schedulers and errors that torch tests its own optimizers with.

torch installs those, in `optim_db`, but not the test bodies, so the assertions are ours.
"""

import copy
import warnings

import pytest

import unifiedopt as uo
from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("torch")

IN_TORCH = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Muon", "NAdam", "RAdam"]
IN_TORCH += ["RMSprop", "Rprop", "SGD", "SparseAdam"]


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, optim
    import torch

    import unifiedopt.dropin.torch as optim


def info_of(name):
    from torch.testing._internal.common_optimizers import optim_db

    return next(info for info in optim_db if info.optim_cls.__name__ == name)


def parameters(dtype="float64"):
    generator, shapes = torch.Generator().manual_seed(0), ((4, 3), (2, 5), (1, 1))
    drawn = torch.complex128 if "complex" in dtype else torch.float32
    return [torch.randn(s, generator=generator, dtype=drawn).to(getattr(torch, dtype)).requires_grad_() for s in shapes]


def ours(name, params, **options):
    """The "ops" engine spares a compilation for each of the hundred inputs."""
    return getattr(optim, name)(params, **options, engine="ops")


def descend(optimizer, steps, schedulers=()):
    params = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := sum((p - 1).abs().square().sum() for p in params)).backward()
        for p in params if type(optimizer).__name__ == "SparseAdam" else ():
            p.grad = p.grad.to_sparse()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step(*[loss.item()] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    return [p.detach() - start.detach() for p, start in zip(params, parameters(str(params[0].dtype)[6:]))]


def assert_same_moves(name, ours, theirs):
    # torch's Muon iterates in bfloat16, and its NAdam and ASGD keep numbers in float32.
    bound = {"Muon": 5e-2, "NAdam": 2e-5, "ASGD": 2e-5}.get(name, 1e-10)
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).abs().max() <= bound * b.abs().max()


@pytest.mark.parametrize("name", IN_TORCH)
def test_torchs_inputs_give_torchs_weights_and_state_dicts(name):
    info = info_of(name)
    for dtype in ["float64", "complex128"][: 1 + info.supports_complex]:
        for case in info.optim_inputs_func(device="cpu", dtype=torch.float64):
            # In float64, so that torch does not round what it computes from a tensor option.
            options = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.double, case.kwargs)
            pair = ours(name, parameters(dtype), **options), info.optim_cls(parameters(dtype), **options)
            assert_same_moves(name, *(descend(optimizer, 4) for optimizer in pair))
            saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in pair]
            assert saved[0]["param_groups"] == saved[1]["param_groups"]
            assert pair[0].defaults == pair[1].defaults
            loosely = {"rtol": 0.1, "atol": 0.01} if name == "Muon" else {"rtol": 1e-6, "atol": 1e-7}
            torch.testing.assert_close(saved[0]["state"], saved[1]["state"], check_dtype=False, **loosely)
            for optimizer, state in zip(pair, reversed(saved)):
                optimizer.load_state_dict(state)
            assert_same_moves(name, *(descend(optimizer, 3) for optimizer in pair))


@pytest.mark.parametrize("name", IN_TORCH)
def test_torchs_schedulers_give_torchs_weights(name):
    info = info_of(name)
    for makers in info.scheduler_inputs:
        pair = ours(name, parameters(), lr=0.01), info.optim_cls(parameters(), lr=0.01)
        assert_same_moves(name, *(descend(o, 12, [make(o) for make in makers]) for o in pair))


@pytest.mark.parametrize("name", IN_TORCH)
def test_what_torch_refuses_is_refused_in_its_words(name):
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum

    for case in info_of(name).optim_error_inputs_func(device="cpu", dtype=torch.float32):
        params, options = case.optimizer_error_input.params, case.optimizer_error_input.kwargs
        params = parameters("float32") if params is None else params
        if case.error_on is OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
                warnings.simplefilter("error")
                ours(name, params, **options)
        else:  # Adafactor and Muon on complex weights
            with pytest.raises(uo.InvalidTypeError, match="complex"):
                ours(name, params, **options).step()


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
    slots = {slot for own in narrow.unified.state().values() for slot in own}  # running numbers stay Python's floats
    assert all(state[slot].dtype == torch.float32 for state in narrow.state.values() for slot in slots & state.keys())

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
