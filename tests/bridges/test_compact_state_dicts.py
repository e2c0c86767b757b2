"""State in 16 and 8 bits through the state dicts of torch's bridges."""

import copy

import pytest

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


def started(name, bits, steps=0):
    import torch

    import unifiedopt.dropin.torch as optim

    weight = torch.nn.Parameter(torch.ones(5, 31))
    options = {"state_bits": bits, "engine": "ops"} | ({"momentum": 0.9} if name == "SGD" else {})
    if name == "as_torch":
        with uo.use_backend("torch"):
            optimizer = uo.AdamW(0.01, **options).as_torch([weight])
    else:
        optimizer = getattr(optim, name)([weight], lr=0.01, **options)
    advance(weight, optimizer, range(steps))
    return weight, optimizer


def advance(weight, optimizer, steps):
    import torch

    for step in steps:
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        optimizer.step()
    return weight.detach()


def resumed(name, bits, weight, optimizer):
    twin, new = started(name, bits)
    twin.data.copy_(weight)
    new.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return advance(twin, new, range(3, 6))


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("name", ["SGD", "Muon", "AdamW", "as_torch"])
def test_a_state_dict_resumes_bit_for_bit(name, bits):
    assert resumed(name, bits, *started(name, bits, 3)).equal(started(name, bits, 6)[0])


@pytest.mark.parametrize("bits", [32, 16])
@pytest.mark.parametrize("name", ["AdamW", "as_torch"])
def test_codes_load_into_another_form_as_they_change_in_mid_run(name, bits):
    weight, optimizer = started(name, 8, 3)
    before = resumed(name, bits, weight, optimizer)
    optimizer.unified.state_bits = bits
    after = resumed(name, bits, weight, optimizer)
    assert advance(weight, optimizer, range(3, 6)).equal(before) and after.equal(before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["Lion", "as_torch"])
def test_a_distributed_checkpoint_never_copies_codes_into_values(name, tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save(started(name, 8, 1)[1].state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(checkpoint.CheckpointException, match=r"Missing key.*state\.0\.m\b"):
        checkpoint.load(started(name, 32, 1)[1].state_dict(), checkpoint_id=tmp_path, no_dist=True)
