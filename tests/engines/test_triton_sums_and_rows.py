"""Sums along an axis, lazy rows and compact state on the Triton kernels. Without a GPU they are interpreted."""

# ruff: noqa: F811

import numpy as np
import pytest
from test_cuda_graphs import Twins, card  # noqa: F401
from test_triton_kernels import RECIPE, assert_matches_reference, device, runner, torch, train  # noqa: F401

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.optimizer import Slot

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


class Centred(uo.Optimizer, enrol=False):
    """Uses sums as Adafactor does not: whole-matrix ones, norms of them, and beside a slot of the weight's shape."""

    uses_shape = True

    @staticmethod
    def slots(h):
        return {"m": Slot(), "height": Slot(shape=(*h.shape[:-2], 1, h.shape[-1]))}

    @staticmethod
    def update(xp, w, g, s, h):
        rows, columns = (xp.sum(g, axis=len(h.shape) - k, keepdims=True) for k in (1, 2))
        s.height = 0.5 * s.height + columns / xp.norm(columns)
        s.m = 0.5 * s.m + g - 0.01 * xp.sum(s.height, axis=len(h.shape) - 1, keepdims=True)
        return w - h.lr * (s.m - rows / xp.norm(rows))


@pytest.mark.parametrize("shapes", [[(130, 129)], [(5, 12), (5, 12), (7,), ()], [(70, 3, 3)], [(2, 1030)], [(1030, 2)]])
def test_adafactor(device, shapes):
    assert_matches_reference(uo.Adafactor, {}, device, shapes=shapes, steps=2)


def test_adafactor_with_the_whole_recipe_in_half_precision(device):
    how = {"shapes": [(20, 24)] * 2, "dtype": "bfloat16", "steps": 2}
    assert_matches_reference(uo.Adafactor, RECIPE | {"track_norms": True}, device, 2**-7, **how)


def test_any_rule_with_sums(device):
    assert_matches_reference(Centred, {}, device, shapes=[(2, 9, 130)], steps=2)


def test_sums_of_many_parts(device, monkeypatch):
    from unifiedopt_backends.torch import triton_sums

    monkeypatch.setattr(triton_sums, "TILE_STEPS", 1)
    monkeypatch.setattr(triton_sums, "ADDED_AT_ONCE", 2)
    assert_matches_reference(uo.Adafactor, {}, device, shapes=[(1100, 3)], steps=1, dtype="float32", tolerance=1e-5)


def test_matrices_that_sit_steps_out(device, torch):
    def run(device, engine):
        torch.manual_seed(0)
        weights, optimizer = [w.to(device) for w in torch.randn(3, 4, 6).double()], uo.Adafactor(0.1, engine=engine)
        for step in range(1, 8):
            gradients = [g.to(device) if step >> k & 1 else None for k, g in enumerate(torch.randn(3, 4, 6).double())]
            optimizer.apply_gradients(gradients, weights)
        return optimizer.kernels_in_use, uo.to_numpy(weights)

    kernels, got = run(device, "auto")
    assert kernels == ["triton"]
    np.testing.assert_allclose(got, run("cpu", "reference")[1], 1e-11)


def test_adafactor_on_a_llama_takes_few_launches_and_little_memory(device, runner, torch):
    optimizer = uo.Adafactor()
    train(optimizer, device, "float32", shapes=[(4, 4)], steps=1)
    task = optimizer._stepper.plan.batches[0].task
    for shape in (128256, 2048), (2048, 2048), (512, 2048), (8192, 2048), (2048, 8192):
        source = runner.tiled_source_of(task._replace(shape=shape))
        assert sum(1 + len(norms) for _, norms in source.passes) <= 9
        assert sum(source.scratch.values()) < np.prod(shape) / 50


# Rows


@pytest.fixture
def ids_stay(device, torch, monkeypatch):
    """Integer tensors count as being on a device, and may not leave it."""
    backend = registry.load("torch")
    to_numpy = backend.to_numpy

    def floats_to_numpy(tensor):
        assert tensor.dtype not in (torch.int32, torch.int64)
        return to_numpy(tensor)

    monkeypatch.setattr(backend, "is_on_host", lambda tensor: tensor.is_cpu and tensor.is_floating_point())
    monkeypatch.setattr(backend, "to_numpy", floats_to_numpy)


def zipf(random, count, height):
    return random.permutation(height)[np.minimum(random.zipf(1.3, count), height) - 1]


def train_rows(optimizer, device, shape, dtype="float64", counts=(40, 0, 9), given=None):
    """Without `given`, the gradients are torch's uncoalesced sparse tensors."""
    import torch

    def draw(shape):
        return torch.tensor(random.standard_normal(shape)).to(device, getattr(torch, dtype))

    random = np.random.default_rng(0)
    table = draw(shape)
    for count in counts:
        ids, values = zipf(random, count, shape[0]), draw((count, *shape[1:]))
        on_device = torch.tensor(ids[None], device=device)
        gradient = torch.sparse_coo_tensor(on_device, values, shape, check_invariants=True)
        optimizer.apply_gradients([given(ids, values, gradient) if given else gradient], [table])
    return [table.cpu(), *(slot.cpu() for _, slot in sorted(optimizer._stepper.plan.entries[0].slots.items()))]


def assert_rows_match(rule, options, device, shape, tolerance=1e-11, **how):
    import torch

    optimizer, reference = (rule(0.1, lazy=True, engine=engine, **options) for engine in ("auto", "ops"))
    got = train_rows(optimizer, device, shape, **how)
    assert optimizer.kernels_in_use == ["triton"]
    wanted = train_rows(reference, "cpu", shape, **how | {"given": lambda ids, values, _: uo.SparseRows(ids, values)})
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def test_lazy_adam_is_torchs_sparse_adam(device, ids_stay, torch):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Embedding.from_pretrained(torch.ones(50, 8).double(), False, sparse=True) for _ in "ab")
    optimizer = uo.Adam(0.1, epsilon=1e-30, lazy=True)
    steps = optimizer.as_torch(ours.to(device)), torch.optim.SparseAdam(theirs.parameters(), 0.1, eps=1e-30)
    for ids in torch.randint(50, (3, 4, 5)):
        for table, step in zip((ours, theirs), steps):
            step.zero_grad()
            table(ids.to(table.weight.device)).sin().sum().backward()
            step.step()
    assert optimizer.kernels_in_use == ["triton"]
    torch.testing.assert_close(ours.weight.cpu(), theirs.weight, rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", [(30,), (30, 2, 3), (7, 300)])
def test_rows_of_any_width_with_norms(device, ids_stay, shape):
    assert_rows_match(uo.Lamb, RECIPE | {"clip_norm": 3.0, "global_clip_norm": 2.0}, device, shape, counts=(12, 0, 3))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-7), ("complex64", 1e-5)])
def test_rows_of_other_dtypes(device, ids_stay, dtype, tolerance):
    assert_rows_match(uo.Adam, {}, device, (30, 8), tolerance, dtype=dtype)


def test_rows_whose_ids_are_on_the_host(device):
    assert_rows_match(uo.Adam, {}, device, (30, 4), given=lambda ids, values, _: uo.SparseRows(list(ids), values))
    assert_rows_match(uo.Adam, {}, device, (30, 4), given=lambda ids, values, gradient: gradient.to_dense())
    assert_rows_match(uo.Adam, {"accumulate_steps": 2}, device, (30, 4), counts=(9, 5, 7, 3))


@pytest.mark.parametrize("count", [1, 2, 64, 1500])
@pytest.mark.parametrize("kind", ["zipf", "equal", "distinct"])
def test_repeats_are_summed(device, torch, runner, count, kind):
    random = np.random.default_rng(count)
    ids = {"zipf": zipf(random, count, count), "equal": np.zeros(count, int), "distinct": random.permutation(count)}[
        kind
    ]
    values, wanted = random.integers(-99, 99, (count, 2)).astype("float32"), np.zeros((count, 2))
    np.add.at(wanted, ids, values)
    height = 2**40 if count == 64 else count
    rows = runner.distinct_rows(torch.tensor(values, device=device), torch.tensor(ids, device=device), height, "")
    sums, distinct = (tensor[rows.indices >= 0].tolist() for tensor in rows)
    assert (distinct, sums) == (np.unique(ids).tolist(), wanted[np.unique(ids)].tolist())


@pytest.mark.parametrize("bad", [-1, 6, 2**32 + 1, -(2**32) + 1])
def test_a_row_out_of_range_stops_the_device_and_writes_nothing(device, ids_stay, torch, monkeypatch, bad):
    memory, optimizer = torch.zeros(8, 2, device=device), uo.SGD(1.0, lazy=True)
    table, values, checks = memory[1:7], torch.ones(3, 2, device=device), []
    with pytest.raises(uo.RowIndexError):
        optimizer.apply_gradients([uo.SparseRows([1, bad, 5], values)], [table])
    # As on a GPU, the step goes on, and a failed check would end the process's use of the device.
    monkeypatch.setattr(torch, "_assert_async", lambda holds, message: checks.append((bool(holds), message)))
    optimizer.apply_gradients([uo.SparseRows(torch.tensor([1, bad, 5], device=device), values)], [table])
    assert checks == [(False, "the gradient of '0' has a row outside its weight")]
    assert not memory.any()


def test_without_a_check_on_the_device_rows_go_by_the_host(device, runner, torch, monkeypatch):
    monkeypatch.delattr(torch, "_assert_async")
    runner.try_summing.cache_clear()
    optimizer, table = uo.SGD(1.0, lazy=True), torch.zeros(3, 2, device=device)
    with pytest.warns(UserWarning, match="Summing rows on .* cannot be used"):
        optimizer.apply_gradients([uo.SparseRows(torch.tensor([1, 1], device=device), table[:2] + 1)], [table])
    assert table[:, 0].tolist() == [0, -2, 0]


def test_rows_in_a_graph(torch, card):
    optimizer, reference = (uo.Adam(0.1, lazy=True, skip_nonfinite=True, engine=e) for e in ("auto", "reference"))
    table, wanted = torch.ones(9, 4, dtype=torch.float64, device=card.device), np.ones((9, 4))
    ids, values = torch.zeros(5, dtype=torch.int64, device=card.device), torch.ones_like(table[:5])
    with card.capture() as graph:
        optimizer.apply_gradients([uo.SparseRows(ids, values)], [table])
    random = np.random.default_rng(0)
    for factor in 1, np.nan, 1:
        given = random.integers(9, size=5), factor * random.standard_normal((5, 4))
        ids.copy_(torch.tensor(given[0])), values.copy_(torch.tensor(given[1]))
        graph.replay()
        with uo.use_backend("numpy"):
            [wanted] = reference.apply_gradients([uo.SparseRows(*given)], [wanted])
    assert (optimizer.step_count, optimizer.skipped_steps, optimizer.kernels_in_use) == (2, 1, ["triton"])
    np.testing.assert_allclose(uo.to_numpy(table), wanted, 1e-11)


def test_skipping_rows_does_not_wait_and_counts_only_updates_that_had_rows(torch, card):
    optimizer, table = uo.Adam(0.1, lazy=True, skip_nonfinite=True), torch.zeros(9, 4, device=card.device)
    ids, values = torch.arange(9, device=card.device), torch.ones_like(table)
    with card.watching():
        optimizer.apply_gradients([uo.SparseRows(ids, values)], [table])
        waits = getattr(card, "waits", 0)
        optimizer.apply_gradients([uo.SparseRows(ids, values)], [table])
    assert getattr(card, "waits", 0) == waits
    for count in 0, 9:
        optimizer.apply_gradients([uo.SparseRows(ids[:count], values[:count])], [table])
    np.testing.assert_allclose(uo.to_numpy(table), -0.3, 1e-5)  # under a steady gradient Adam moves by its rate


def test_sums_and_compact_state_in_a_graph(torch, card):
    twins = Twins(torch, card, uo.Adafactor, state_bits=8, skip_nonfinite=True)
    twins.capture()
    twins.run(1, np.inf, 1)
    twins.assert_agree()
    assert twins.ours.kernels_in_use == ["triton"]


# Compact state


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_compact_state(device, dtype, bits):
    optimizer, ops = (uo.AdamW(0.1, state_bits=bits, engine=engine) for engine in ("auto", "ops"))
    got, wanted = (train(one, device, dtype, shapes=[(1100,), (3, 128), ()], steps=2) for one in (optimizer, ops))
    assert optimizer.kernels_in_use == ["triton"]
    names = ["weight"] * 3 + [name for slots in ops.state().values() for name in sorted(slots)]
    for name, a, b in zip(names, got, wanted, strict=True):
        scale = 2**24 if name == "master" else np.abs(b)  # a remainder's unit is 2⁻²³ of its weight, or less
        assert np.mean(np.abs(a - b) > 1e-5 * scale) < 0.01  # a value near its threshold can round the other way


def test_compact_state_with_norms(device):
    assert_matches_reference(uo.Lamb, RECIPE | {"state_bits": 8}, device, shapes=[(1100,)], steps=2)


@pytest.mark.parametrize(("bits", "width"), [(8, 128), (16, 64)])
def test_compact_rows(device, ids_stay, bits, width):
    assert_rows_match(uo.Adam, {"state_bits": bits}, device, (30, width), counts=(20, 9))


def test_nan_stays_in_its_block(device, torch):
    weight, optimizer = torch.ones(150, device=device), uo.Adam(state_bits=8)
    for value in np.nan, 1.0:
        optimizer.apply_gradients(
            [torch.ones_like(weight).index_fill(0, torch.tensor(70, device=device), value)], [weight]
        )
    assert optimizer.kernels_in_use == ["triton"]
    assert weight.isnan().nonzero().flatten().tolist() == list(range(64, 128))
