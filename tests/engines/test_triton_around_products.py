"""Muon on CUDA: generated kernels before and after its products."""

import numpy as np
import pytest
from test_matrix_products import HALF_ERROR, Preconditioned, transformer, watched_step
from test_triton_kernels import RECIPE, assert_matches_reference, device, runner, torch, train  # noqa: F401

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines import stacking

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
# ruff: noqa: F811  (the fixtures are imported)


def test_several_stacks_with_the_whole_recipe(device, monkeypatch):
    monkeypatch.setattr(stacking, "VALUES_ON_HOST", 70)
    monkeypatch.setattr(stacking, "VALUES_ON_ACCELERATOR", 70)
    shapes = [(5, 7)] * 3 + [(7, 5), (4,)]
    assert_matches_reference(uo.Muon, RECIPE | {"accumulate_steps": 2}, device, shapes=shapes, steps=4)


def test_compact_state_and_tracked_norms(device):
    pair = [uo.Muon(0.1, state_bits=8, track_norms=True, engine=engine) for engine in ("fused", "reference")]
    got, wanted = (train(optimizer, device, shapes=[(7, 10)] * 2, steps=2) for optimizer in pair)
    assert pair[0].kernels_in_use == ["triton"]
    for a, b in zip([*got, *pair[0].norms().values()], [*wanted, *pair[1].norms().values()], strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-11)


def test_float16_products(device):
    half, exact = (uo.Muon(1.0, weight_decay=0.0, matmul_precision=precision) for precision in ("float16", "highest"))
    how = {"weight": lambda w: 0 * w, "shapes": [(64, 32)] * 2, "steps": 1}
    got, wanted = (np.stack(train(optimizer, device, "float32", **how)[:2]) for optimizer in (half, exact))
    assert half.kernels_in_use == exact.kernels_in_use == ["triton"]
    assert 1e-4 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < HALF_ERROR


@pytest.mark.parametrize("options", [{"cautious": True}, {"ns_coefficients": "polar_express"}])
def test_other_forms_of_muon(device, options):
    assert_matches_reference(uo.Muon, options, device, shapes=[(5, 7)] * 2, steps=2)


def test_what_cannot_be_cut_in_three_goes_to_other_engines(device):
    assert_matches_reference(
        uo.Muon, {"other_ranks": "flattened"}, device, 1e-11, ["foreach"], shapes=[(4, 2, 3)], steps=1
    )
    for rule, options in (uo.SOAP, {}), (uo.Muon, {"normuon": True}), (uo.Muon, {"split": {"0": 2}}):
        assert_matches_reference(rule, options, device, 1e-11, ["foreach"], shapes=[(4, 3)], steps=4)
    assert_matches_reference(Preconditioned, {}, device, 1e-11, ["foreach"], shapes=[(3, 3)], steps=1)


@pytest.mark.parametrize(
    ("shapes", "launches"),
    [(transformer(12, 768, 3072, 768, False), 74), (transformer(16, 2048, 8192, 512, True), 755)],
    ids=["gpt2", "llama1b"],
)
def test_launches_and_memory_on_public_models(torch, runner, monkeypatch, shapes, launches):
    from unifiedopt_backends.torch import triton_launch
    from unifiedopt_backends.torch.memory import TorchMemory

    backend, memory, ours, starts = registry.load("torch"), TorchMemory("meta"), [], {}
    memory.addresses = lambda tensors: [
        starts.setdefault(x.untyped_storage(), len(starts) + 1 << 32) + x.storage_offset() * x.itemsize for x in tensors
    ]
    on_cuda = backend.engines("cuda")
    monkeypatch.setattr(backend, "engines", lambda device: on_cuda)
    monkeypatch.setattr(backend, "device_memory", memory)
    monkeypatch.setattr(triton_launch.Launch, "__call__", lambda *_: ours.append(None))
    weights, gradients = ([torch.empty(shape, device="meta") for shape in shapes] for _ in "wg")
    optimizer = uo.Muon()
    kernels, peak = watched_step(optimizer, weights, gradients, ours.clear)
    assert optimizer.kernels_in_use == ["triton"]
    assert len(kernels) + len(ours) <= launches
    assert peak <= 8.5 * stacking.VALUES_ON_ACCELERATOR
