"""The kernels for torch on CUDA. Without a GPU they run on CPU tensors in Triton's interpreter, and are compiled
for an H100."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.adapters import fallback, registry
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.rules import RULES

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # now, since it is read when Triton is imported, and torch may do that

SHAPES = [(70, 61), (4,), (), (2, 1024)]
RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "clip_norm": 30.0, "global_clip_norm": 40.0, "ema_decay": 0.9}
ELEMENTWISE = [name for name, rule in RULES.items() if not rule.uses_shape]


@pytest.fixture
def torch():
    import torch

    uo.set_backend("torch")
    return torch


@pytest.fixture
def runner(torch, monkeypatch):
    from unifiedopt_backends.torch import triton_engine

    monkeypatch.setattr(fallback, "_failed", set())
    yield triton_engine
    triton_engine._try_out.cache_clear()


@pytest.fixture
def device(torch, runner, monkeypatch):
    if torch.cuda.is_available():
        return "cuda"
    backend = registry.load("torch")
    monkeypatch.setattr(backend, "device_memory", backend.memory)
    on_cuda = backend.engines("cuda")
    monkeypatch.setattr(backend, "engines", lambda device: on_cuda)
    monkeypatch.setattr(NUMBA, "takes", lambda *_: False)
    return "cpu"


def train(optimizer, device, dtype="float64", weight=lambda w: w, gradient=lambda g: g, shapes=SHAPES, steps=7):
    import torch

    def draw():
        return [torch.tensor(random.standard_normal(shape)).to(device, getattr(torch, dtype)) for shape in shapes]

    random = np.random.default_rng(0)
    weights = list(map(weight, draw()))
    for _ in range(steps):
        optimizer.apply_gradients(list(map(gradient, draw())), weights)
    state = [array for slots in optimizer.state().values() for _, array in sorted(slots.items())]
    return [array.astype("float64") for array in uo.to_numpy(weights) + state]


def assert_matches_reference(rule, options, device, tolerance=1e-11, kernels=("triton",), **how):
    optimizer = rule(0.1, engine="fused", **options)
    got, wanted = train(optimizer, device, **how), train(rule(0.1, engine="reference", **options), "cpu", **how)
    assert optimizer.kernels_in_use == list(kernels)
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_rule_with_the_whole_recipe(device, name):
    assert_matches_reference(RULES[name], RECIPE, device, steps=7 if name == "radam" else 2)


@pytest.mark.parametrize("rule", [uo.AdamW, uo.Prodigy, uo.Adafactor])
def test_cautious_updates(device, rule):
    assert_matches_reference(rule, {"cautious": True}, device, shapes=[(70, 61), (4,)], steps=2)


def test_float32(device):
    assert_matches_reference(uo.Lamb, RECIPE, device, 1e-5, dtype="float32", steps=2)


@pytest.mark.parametrize("wide_gradients", [False, True])
@pytest.mark.parametrize(("dtype", "last_place"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_half_precision(device, dtype, last_place, wide_gradients):
    how = {"dtype": dtype, "gradient": lambda g: g.float() if wide_gradients else g, "steps": 3}
    assert_matches_reference(uo.AdamW, RECIPE, device, last_place, **how)


def test_weights_that_share_memory_get_both_updates(device, torch):
    memory, optimizer = torch.zeros(5000, device=device), uo.Lion(1.0)
    weights = [memory[:4000], memory[3999:], torch.zeros(3, device=device)]
    optimizer.apply_gradients(list(map(torch.ones_like, weights)), weights)
    assert (memory[3998:4001].tolist(), optimizer.kernels_in_use) == ([-1, -2, -1], ["ops", "triton"])
    memory.zero_()
    weights = [memory[:4000], memory[4000:]]
    uo.Lion().apply_gradients(list(map(torch.ones_like, weights)), weights)
    assert (memory < 0).all()


def test_layouts(device, torch):
    def off_alignment(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def column_major(tensor):
        return tensor.t().contiguous().t()

    for how in ({"weight": off_alignment}, {"weight": column_major}, {"gradient": column_major}):
        assert_matches_reference(uo.Lamb, {}, device, steps=2, **how)


@pytest.mark.parametrize("rule", [uo.Lion, uo.Adamax, uo.LARS])
def test_nan_spreads_as_in_the_reference(device, rule):
    how = {"gradient": lambda g: g.masked_fill(g > 2, np.nan), "steps": 2}
    assert_matches_reference(rule, {"clip_value": 1.0}, device, **how)


def test_a_sum_over_more_parts_than_one_block_holds(device, torch, runner):
    parts = torch.arange(2 * 5000.0, dtype=torch.float64, device=device)
    totals, bounds = parts.new_zeros(4), torch.tensor([0, 3, 5000], device=device)
    runner.Launch(runner.ADD_UP, 2)(parts, totals, bounds, 1, 2, 5000)
    assert totals.tolist() == [0, 0, sum(range(5000, 5003)), sum(range(5003, 10000))]


@pytest.mark.parametrize(
    ("optimizer", "kernels"),
    [
        (uo.AdamW(), ["triton"]),
        (uo.Momentum(), ["triton"]),
        (uo.AdamW(global_clip_norm=1.0), ["triton"]),
        (uo.AdamW(ema_decay=0.9), ["triton"]),
        (uo.Nadam(), ["triton"]),
        (uo.AdamW(ema_decay=0.9, engine="native"), ["torch.optim.adam"]),
    ],
)
def test_torchs_kernel_is_taken_only_when_asked_for(device, optimizer, kernels):
    train(optimizer, device, steps=1)
    assert optimizer.kernels_in_use == kernels


def test_a_triton_that_fails_costs_only_speed(device, runner, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(runner, "Launch", broken)
    with pytest.warns(UserWarning, match="Triton on .* cannot be used .* no C compiler"):
        assert_matches_reference(uo.Lion, {}, device, kernels=["foreach"], steps=2)


def test_the_kernels_compile_for_an_h100_and_move_vectors(tmp_path):
    # Each with its number of kernels that move no vectors: those that add up, and one for Adafactor's row means.
    cases = {"lamb:bfloat16": 1, "ftrl:float32": 1, "lion:float64": 1}
    cases |= {"adafactor:float32:matrix": 3, "adam:float32:rows": 0, "adamw:bfloat16:compact": 0}
    cases |= {"muon:float32:matrix": 1, "prodigy:float32:cautious": 1}
    command = [sys.executable, Path(__file__).with_name("triton_for_h100.py"), "--numbers", *cases]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [bool(kernel["cubin"]) for kernel in report["numbers"]] == [True, True], done.stderr
    for case, without_vectors in cases.items():
        assert report[case]["kernels"] == ["triton"], done.stderr
        for kernel in report[case]["compiled"]:
            assert kernel["cubin"]
            assert (kernel["spilled"], kernel["is_approximate"]) == (0, "compact" in case), case
        assert [kernel["vectors"] for kernel in report[case]["compiled"]].count(False) == without_vectors, case
    assert len(report["adamw:bfloat16:compact"]["compiled"]) == 1


@pytest.mark.parametrize("rule", [uo.Adam, uo.Lamb])
def test_tracked_norms(device, rule):
    optimizer, reference = (rule(0.1, track_norms=True, engine=engine) for engine in ("fused", "reference"))
    train(optimizer, device, steps=2), train(reference, "cpu", steps=2)
    assert optimizer.kernels_in_use == ["triton"]
    np.testing.assert_allclose(*(list(one.norms().values()) for one in (optimizer, reference)), 1e-10)
