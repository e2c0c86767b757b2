"""torch's multi-tensor form, run on the CPU: its values, and what it would launch on a GPU."""

import numpy as np
import pytest
from test_matrix_kernels import Everything

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt.optimizer import Slot
from unifiedopt.rules import RULES

pytestmark = pytest.mark.backend("torch")

SHAPES = [(6, 4), (6, 4), (300,), (2, 3, 5), (), (0, 3)]
RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "clip_norm": 3.0, "global_clip_norm": 4.0, "ema_decay": 0.9}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    from unifiedopt_backends.torch import foreach

    uo.set_backend("torch")
    monkeypatch.setattr(NUMBA, "takes", lambda *_: False)
    monkeypatch.setattr(registry.load("torch"), "engines", lambda device: [foreach.ForeachRunner])


def tensors(seed, shapes=SHAPES, convert=lambda tensor: tensor):
    random = np.random.default_rng(seed)
    return [convert(uo.tensor(random.standard_normal(shape))) for shape in shapes]


def assert_matches_reference(rule, steps=7, gradients=None, atol=1e-11, convert=lambda x: x, shapes=SHAPES, **options):
    results = []
    for engine in ("fused", "reference"):
        optimizer = rule(lambda step: 0.1 / (1 + step) if step != 2 else 0.0, engine=engine, **options)
        weights = tensors(99, shapes, convert)
        for step in range(steps):
            given = gradients(step, weights) if gradients else tensors(step, shapes, convert)
            optimizer.apply_gradients(given, weights)
        state = [slot for slots in optimizer.state().values() for _, slot in sorted(slots.items())]
        results.append([weight.double().numpy() for weight in weights] + state)
        assert engine == "reference" or optimizer.kernels_in_use == ["foreach"]
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=atol)


def launches(optimizer, shapes, convert):
    """The kernels of one step. Each must be one that CUDA runs for a whole list at once, with no transfer."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.__name__
            assert not name.startswith(("_local_scalar_dense", "scalar_tensor"))
            if name.startswith("_foreach"):
                lists = [
                    [(t.shape, t.stride(), t.dtype) for t in arg if t.numel()] for arg in args if type(arg) is list
                ]
                assert all(other == lists[0] for other in lists), name
                assert all((t.ndim, t.dtype) == (0, args[0][0].dtype) for t in args if isinstance(t, torch.Tensor))
            if not function.is_view:
                names.append(name)
            return function(*args, **(kwargs or {}))

    weights, gradients = tensors(0, shapes, convert), tensors(1, shapes, convert)
    optimizer.apply_gradients(gradients, weights)
    with Watch():
        optimizer.apply_gradients(gradients, weights)
    return names


@pytest.mark.parametrize("name", RULES)
def test_values(monkeypatch, name):
    from unifiedopt_backends.torch import foreach

    monkeypatch.setattr(foreach, "VALUES_AT_ONCE", 340)
    assert_matches_reference(RULES[name], **RECIPE)


@pytest.mark.parametrize("name", RULES)
def test_launches_do_not_grow_with_the_number_of_weights(name):
    options = RECIPE | {"global_clip_norm": None} if name == "prodigy" else RECIPE  # its sums need the norm on the host
    few, many = (launches(RULES[name](**options), [(6, 4), (4,)] * count, lambda t: t.half()) for count in (2, 5))
    assert few == many


@pytest.mark.parametrize("rule", [uo.AdamW, uo.Prodigy, uo.Muon])
def test_cautious_updates(rule):
    assert_matches_reference(rule, 3, shapes=SHAPES[:-1], cautious=True)
    few, many = (launches(rule(cautious=True), [(6, 4), (4,)] * count, lambda t: t) for count in (2, 5))
    assert few == many


def test_muon_on_kernels_experts_and_parts():
    options = {"matrix_axes": {"^3$": "soi"}, "split": {"^0$": 3}, "matrix_weights": "^[01]$"}
    assert_matches_reference(uo.Muon, 2, normuon=True, ns_coefficients="polar_express", **options)


@pytest.mark.parametrize("count", [1, 3])
def test_arrays_of_several_ranks(count):
    assert_matches_reference(Everything, 5, shapes=[(2, 3, 4)] * count)


def test_adamw_makes_one_temporary_and_copies_nothing():
    names = launches(uo.AdamW(), SHAPES, lambda tensor: tensor)
    assert [name for name in names if "_." not in name or "copy" in name] == ["_foreach_mul.Scalar"]


def test_packed_arrays_keep_the_memory_order_of_their_weights():
    def column_major(tensor):
        return tensor.t().contiguous().t() if tensor.ndim == 2 else tensor

    assert "index_select.default" in launches(uo.Lamb(), SHAPES, column_major)
    assert_matches_reference(uo.Lamb, steps=2, convert=column_major)


def test_half_precision():
    assert_matches_reference(uo.Lamb, steps=2, atol=1e-5, convert=lambda tensor: tensor.bfloat16())


def test_a_gradient_that_is_a_view_of_its_weight():
    options = {"weight_decay": 0.5, "weight_decay_mode": "decoupled"}
    assert_matches_reference(uo.SGD, 2, lambda step, weights: [weight.detach() for weight in weights], **options)


def test_a_decay_of_some_rows():
    def gradients(step, weights):
        rows = [uo.SparseRows([step], weight[:1] + 1) for weight in weights[:4]]
        return [*rows, None, None]

    assert_matches_reference(uo.AdamW, 2, gradients, weight_decay=0.5, sparse_update="lazy_decay")


def test_the_sign_of_nan_is_nan():
    weight = uo.Lion(1.0).apply_gradients(uo.tensor([np.nan, np.inf, -2.0, 0.0]), uo.tensor(np.zeros(4)))
    np.testing.assert_array_equal(weight, [np.nan, -1, 1, 0])


def test_a_rule_that_moves_old_values_between_its_cells():
    class Lookback(uo.Optimizer, enrol=False):
        @staticmethod
        def slots(h):
            return {"last": Slot(), "before": Slot()}

        @staticmethod
        def update(xp, w, g, s, h):
            new = w - h.lr * g + 0.5 * (1 - s.before)
            s.last, s.before = 1.0 * w, s.last
            return new

    assert_matches_reference(Lookback, steps=4)


@pytest.mark.parametrize("rule", [uo.Adam, uo.Lamb, uo.Adafactor])
def test_tracked_norms(rule):
    pair = [rule(0.1, track_norms=True, engine=engine) for engine in ("fused", "reference")]
    for optimizer in pair:
        optimizer.apply_gradients(tensors(0), tensors(1))
    assert pair[0].kernels_in_use == ["foreach"]
    np.testing.assert_allclose(*(list(one.norms().values()) for one in pair), 1e-10)
