"""The Numba kernels write through raw addresses. These tests hold them to what the reference engine does."""

import tracemalloc

import numpy as np
import pytest
from default_device import assert_numba_on_a_cpu

import unifiedopt as uo
from unifiedopt.adapters.memory import WEIGHTS_PER_CALL
from unifiedopt.engines.cpu.job import CHUNK
from unifiedopt.engines.loops.passes import split
from unifiedopt.rules import RULES

RECIPE = {"weight_decay": 0.1, "clip_norm": 50.0, "global_clip_norm": 60.0, "ema_decay": 0.9}
SEVERAL_CHUNKS = [(CHUNK // 100, 777), (5,), (40, 30, 31, 7), (3 * CHUNK + 1,)]


def arrays(shapes, seed, dtype="float32"):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def train(optimizer, shapes, dtype="float32", steps=3):
    weights = uo.variables(arrays(shapes, 0, dtype))
    for step in range(steps):
        weights = optimizer.apply_gradients([uo.tensor(g) for g in arrays(shapes, step + 1, dtype)], weights)
    return uo.to_numpy(weights)


@pytest.mark.parametrize("rule", [uo.AdamW, uo.Lamb, uo.LARS, uo.Adafactor])
def test_large_weights_match_the_reference(backend, rule):
    fused = train(rule(0.01, **RECIPE), SEVERAL_CHUNKS, "float64")
    for got, wanted in zip(fused, train(rule(0.01, engine="reference", **RECIPE), SEVERAL_CHUNKS, "float64")):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-13)


def test_more_weights_than_one_call_takes(backend):
    shapes, lazy = [(3, 2), (2,), ()] * (WEIGHTS_PER_CALL // 2), [f"^{WEIGHTS_PER_CALL + 1}$", "^3$"]
    fused = train(uo.Adam(0.01, lazy=lazy, exclude_from_weight_decay="7", **RECIPE), shapes, "float64")
    with uo.use_backend("numpy"):
        reference = uo.Adam(0.01, lazy=lazy, exclude_from_weight_decay="7", engine="reference", **RECIPE)
        for got, wanted in zip(fused, train(reference, shapes, "float64")):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-13)


@pytest.mark.parametrize("name", RULES)
def test_every_rule_is_compiled(name):
    optimizer = RULES[name](**RECIPE)
    train(optimizer, [(4, 3), (3,)], steps=1)
    assert (optimizer.engine_in_use, optimizer.kernels_in_use) == ("fused", ["numba"])


@pytest.mark.parametrize(
    ("optimizer", "passes"),
    [
        (uo.AdamW(global_clip_norm=1.0, clip_value=1.0, ema_decay=0.9), 1),
        (uo.Adam(clip_norm=1.0), 2),
        (uo.Lamb(ema_decay=0.9), 2),
        (uo.LARS(weight_decay=0.1), 2),
    ],
)
def test_passes_over_memory(optimizer, passes):
    train(optimizer, [(4, 3)], steps=1)
    assert len(split(optimizer._stepper.plan.batches[0].task).passes) == passes


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", RULES)
def test_nan_and_infinity_spread_as_in_the_reference(name, poison):
    def run(**options):
        weights, gradients = uo.variables(arrays([(5, 9), (9,)], 0)), arrays([(5, 9), (9,)], 1)
        gradients[0][2, 3] = poison
        return RULES[name](0.1, **options).apply_gradients(gradients, weights)

    for options in ({}, RECIPE):
        for got, wanted in zip(run(**options), run(engine="reference", **options)):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("engine", ["fused", "ops", "native"])
def test_maximum_and_sign_keep_nan(backend, engine):
    for optimizer in (uo.Lion(engine=engine), uo.SGD(clip_value=1.0, engine=engine)):
        weight = optimizer.apply_gradients(uo.tensor(np.float32([np.nan, 2.0])), uo.variables(np.float32([1, 1])))
        assert np.isnan(uo.to_numpy(weight)).tolist() == [True, False]


def test_a_step_allocates_under_a_hundredth_of_the_model():
    weights, gradients = arrays(SEVERAL_CHUNKS, 0), arrays(SEVERAL_CHUNKS, 1)
    optimizer = uo.Lamb(**RECIPE)
    optimizer.apply_gradients(gradients, weights)
    tracemalloc.start()
    optimizer.apply_gradients(gradients, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.01 * sum(weight.nbytes for weight in weights)


VIEWS = {
    "column-major": np.asfortranarray,
    "every other column": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": lambda a: np.frombuffer(bytearray(b"\0" + a.tobytes()), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("rule", [uo.Lamb, uo.Adafactor])
def test_layouts_that_change_between_steps(rule, view):
    def run(weight_view, gradient_views):
        weight, optimizer = weight_view(arrays([(6, 4)], 0)[0]), rule(0.1)
        for gradient, gradient_view in zip(arrays([(6, 4)] * 3, 1), gradient_views):
            optimizer.apply_gradients(gradient_view(gradient), weight)
        return weight

    plain, odd = np.array, VIEWS[view]
    for weight_view in (plain, odd):
        np.testing.assert_allclose(run(weight_view, [plain, odd, plain]), run(plain, [plain] * 3), atol=1e-6)


@pytest.mark.parametrize("engine", ["fused", "ops", "reference"])
def test_a_gradient_that_is_another_weight_is_read_first(engine):
    a, b = np.full(3, 1.0), np.full(3, 10.0)
    uo.SGD(0.5, engine=engine).apply_gradients([b, a], [a, b])
    assert (a.tolist(), b.tolist()) == ([-4.0] * 3, [9.5] * 3)


def test_weights_that_overlap_get_both_updates():
    memory = np.zeros(12 * CHUNK, np.float32)
    weights = [memory[: 8 * CHUNK], memory[CHUNK // 2 :]]
    uo.SGD(1.0).apply_gradients([np.ones_like(weight) for weight in weights], weights)
    assert np.array_equal(memory, np.repeat(np.float32([-1, -2, -1]), [CHUNK // 2, 15 * CHUNK // 2, 4 * CHUNK]))


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.backend(name)) for name in ("torch", "paddle")])
def test_a_graph_from_before_the_step_is_refused(name):
    uo.set_backend(name)
    weight, optimizer = uo.variables(np.ones(3, np.float32)), uo.Adam()
    stale = (weight * weight).sum()
    optimizer.apply_gradients(uo.tensor(np.ones(3, np.float32)), weight)
    assert_numba_on_a_cpu(optimizer)
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.backend("torch")
class TestTorchTensors:
    @pytest.fixture
    def torch(self):
        import torch

        return torch

    def test_storage_that_moves_is_followed(self, torch):
        weight, optimizer = torch.nn.Parameter(torch.zeros(4, 3)), uo.Momentum(1.0, 0.5)
        optimizer.apply_gradients(torch.ones(4, 3), weight)
        left_behind = weight.data
        weight.data = weight.data.clone()
        optimizer.apply_gradients(torch.ones(4, 3), weight)
        weight.data = weight.data.double().t().contiguous().t()
        optimizer.apply_gradients(torch.ones(4, 3, dtype=torch.float64), weight)
        assert (left_behind == -1).all()
        assert (weight == -(1 + 1.5 + 1.75)).all()

    @pytest.mark.parametrize("move", ["share", "rebind", "rearrange"])
    def test_slots_whose_storage_moves_are_followed(self, torch, move):
        weight = torch.nn.Parameter(torch.zeros(40, 30))
        optimizer = uo.Momentum(1.0, 0.5).as_torch([weight])
        weight.grad = torch.arange(1200.0).reshape(40, 30)
        optimizer.step()
        slot = optimizer.state[weight]["b"]
        optimizer.step()  # the slot is held across a step, as by a process that writes checkpoints
        if move == "share":
            slot.share_memory_()
        else:
            slot.data = slot.data.clone() if move == "rebind" else slot.data.t().contiguous().t()
        bystanders = [torch.ones(40, 30) for _ in range(4)]
        optimizer.step()
        assert torch.equal(weight, -(1 + 1.5 + 1.75) * weight.grad)
        assert torch.equal(optimizer.state[weight]["b"], 1.75 * weight.grad)
        assert all((bystander == 1).all() for bystander in bystanders)

    def test_a_negated_view_keeps_its_sign(self, torch):
        weight, optimizer = torch.nn.Parameter(torch.zeros(3)), uo.SGD(1.0)
        optimizer.apply_gradients(torch.ones(3), weight)
        optimizer.apply_gradients(torch.ones(3)._neg_view(), weight)
        assert (weight == 0).all()

    def test_a_subclass_takes_torchs_operations(self, torch):
        class Tagged(torch.Tensor):
            pass

        weight, optimizer = torch.zeros(3).as_subclass(Tagged), uo.SGD(1.0)
        optimizer.apply_gradients(torch.ones(3), weight)
        assert (optimizer.kernels_in_use, weight.tolist()) == (["ops"], [-1.0] * 3)

    def test_freed_storage_is_refused(self, torch):
        weight, optimizer = torch.nn.Parameter(torch.zeros(3)), uo.SGD(1.0)
        optimizer.apply_gradients(torch.ones(3), weight)
        weight.untyped_storage().resize_(0)
        with pytest.raises(uo.UnifiedOptError, match="no memory"):
            optimizer.apply_gradients(torch.ones(3), weight)
