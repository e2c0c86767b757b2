"""What a torch module gives in `get_extra_state`."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def layer(extra):
    import torch

    class Layer(torch.nn.Linear):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            if extra == "refused":
                raise RuntimeError("not this one")
            self.extra, self.bias_seen = extra, self.bias.detach().clone()

    made = Layer(3, 3)
    made.extra = extra
    return made


def model_of(*extras):
    import torch

    return torch.nn.Sequential(*map(layer, extras))


@pytest.mark.parametrize("in_memory", [False, True])
def test_tensors_and_plain_data_come_back_after_the_weights(path, in_memory):
    import torch

    extra = {
        "plain": [None, True, 2**70, 0.1, float("nan"), -float("inf"), 1j, "é", (), np.float32(2), {"tensor": 0}],
        (1, "key"): (torch.arange(6).reshape(2, 3).T, {2: torch.tensor(1.5, dtype=torch.bfloat16)}),
    }
    old, new = model_of(extra, None), model_of(0, 0)
    if in_memory:
        uo.SGD().load_state_dict(uo.SGD().state_dict(old), new)
    else:
        uo.save(path, uo.SGD(), torch.nn.DataParallel(old))
        uo.load(path, into=new)
    assert repr([one.extra for one in new]) == repr([extra, None])
    assert torch.equal(new[0].bias_seen, old[0].bias)


def test_anything_else_is_refused_and_the_previous_file_stays(path):
    import torch

    uo.save(path, uo.SGD(), model_of(1))
    before, loop = path.read_bytes(), []
    loop.append(loop)
    for extra in (len, [{1}], {"a": OrderedDict()}, loop, torch.eye(2).to_sparse(), np.ones(1)):
        with pytest.raises(uo.InvalidTypeError, match=r"cannot hold.*0\._extra_state"):
            uo.save(path, uo.SGD(), model_of(extra))
    assert path.read_bytes() == before


def test_a_state_that_its_module_refuses_changes_nothing(path):
    uo.save(path, uo.SGD(0.5), model_of("new", "refused"))
    opt, model = uo.SGD(0.1), model_of("a", "b")
    weights, config = uo.to_numpy(list(model.parameters())), opt.to_config()
    with pytest.raises(RuntimeError, match="not this one"):
        uo.load(path, into=model, optimizer=opt)
    assert ([one.extra for one in model], opt.to_config()) == (["a", "b"], config)
    np.testing.assert_equal(uo.to_numpy(list(model.parameters())), weights)


def test_a_state_without_its_module_needs_a_mapping(path):
    from torch import nn

    uo.save(path, uo.SGD(), nn.Sequential(layer(5), nn.Linear(3, 3)))
    assert list(uo.load(path)[1]) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    model = nn.Sequential(nn.Linear(3, 3), layer(0))
    with pytest.raises(uo.InvalidValueError, match=r"it has '0\._extra_state'"):
        uo.load(path, into=model)
    with pytest.raises(uo.InvalidValueError, match="only one is extra state"):
        uo.load(path, into=model, mapping={"0.bias": "0._extra_state", "1._extra_state": "0.bias"})
    assert uo.load(path, into=model, mapping={None: "0._extra_state"})[1][1].extra == 0
    assert uo.load(path, into=model, mapping={"1._extra_state": "0._extra_state"})[1][1].extra == 5


def test_a_module_keeps_its_own_if_the_file_has_none():
    from torch import nn

    model = nn.Sequential(layer("own"), nn.BatchNorm1d(3)).double()
    uo.load(Path(__file__).with_name("version_1.safetensors"), into=model)
    assert (model[0].extra, model[1].running_mean.tolist()) == ("own", [1, 2, 3])
