"""What runs on a GPU. Without one, the same code runs on the CPU for its values, and on torch's meta device,
which has no values, to show that a step never reads one."""

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.rules import RULES

SHAPES = [(6, 4), (6, 4), (4,), (2, 3, 5), ()]
RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "clip_norm": 3.0, "global_clip_norm": 4.0, "ema_decay": 0.9}


def train(name, to_device=lambda tensor: tensor, **options):
    random = np.random.default_rng(0)
    weights = [to_device(uo.variables(random.standard_normal(shape))) for shape in SHAPES]
    optimizer = RULES[name](lambda step: 0.1 / (1 + step), **options)
    for _ in range(7):
        gradients = [to_device(uo.tensor(random.standard_normal(shape))) for shape in SHAPES]
        weights = optimizer.apply_gradients(gradients, weights)
    return optimizer, weights


def assert_matches_reference(name, weights, **options):
    with uo.use_backend("numpy"):
        expected = train(name, engine="reference", **options)[1]
    for got, wanted in zip(uo.to_numpy(weights), expected):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-11)


@pytest.mark.backend("torch")
class TestTorch:
    @pytest.fixture(autouse=True)
    def _select(self):
        uo.set_backend("torch")

    @pytest.mark.parametrize("engine", ["auto", "ops"])
    @pytest.mark.parametrize("name", [name for name in RULES if name != "prodigy"])  # it reads its two sums
    def test_a_step_never_reads_the_device(self, name, engine):
        optimizer, weights = train(
            name, lambda tensor: tensor.detach().to("meta"), engine=engine, accumulate_steps=3, **RECIPE
        )
        slots = [slot for entry in optimizer._stepper.state.entries.values() for slot in entry.slots.values()]
        assert optimizer.step_count == 2
        assert all(tensor.is_meta for tensor in (*weights, *slots))

    @pytest.mark.parametrize("name", RULES)
    def test_on_every_device_present(self, name):
        import torch

        for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
            _, weights = train(name, lambda tensor, device=device: tensor.detach().to(device), **RECIPE)
            assert {str(weight.device) for weight in weights} == {device}
            assert_matches_reference(name, weights, **RECIPE)


@pytest.mark.backend("torch")
def test_a_cuda_graph_refuses_weights_that_it_would_not_update(monkeypatch):
    import torch

    uo.set_backend("torch")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(uo.UnifiedOptError, match="CUDA graph"):
        train("adam")


@pytest.mark.backend("torch")
def test_torchs_where_gets_no_scalar_that_it_would_copy_to_the_device(monkeypatch):
    import torch

    uo.set_backend("torch")
    where, devices = torch.where, set()
    monkeypatch.setattr(torch, "where", lambda *parts: devices.update(x.device.type for x in parts) or where(*parts))
    for name in ("ftrl", "lamb", "radam"):
        train(name, lambda tensor: tensor.detach().to("meta"), engine="ops")
    assert devices == {"meta"}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("framework", [pytest.param(f, marks=pytest.mark.backend(f)) for f in ("jax", "tensorflow")])
def test_under_xla(monkeypatch, framework, name):
    """These frameworks take a GPU by themselves, so this runs on one if there is one."""
    uo.set_backend(framework)
    monkeypatch.setattr(NUMBA, "takes", lambda *_: False)
    optimizer, weights = train(name, **RECIPE)
    assert optimizer.kernels_in_use == ["xla"]
    assert_matches_reference(name, weights, **RECIPE)


@pytest.mark.backend("paddle")
@pytest.mark.parametrize("name", RULES)
def test_paddle_on_every_device_present(name):
    import paddle

    uo.set_backend("paddle")
    for place in [paddle.CPUPlace(), *map(paddle.CUDAPlace, range(paddle.device.cuda.device_count()))]:
        _, weights = train(name, lambda tensor, place=place: tensor.detach().to(place), **RECIPE)
        assert {str(weight.place) for weight in weights} == {str(place)}
        assert_matches_reference(name, weights, **RECIPE)
