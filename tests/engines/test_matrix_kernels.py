"""Programs with products, QR and changes of shape in the Numba kernels, against NumPy's own operations."""

import tracemalloc

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.engines.cpu import threads
from unifiedopt.engines.cpu.matrices import job
from unifiedopt.optimizer import Slot


@pytest.fixture(autouse=True)
def _select():
    uo.set_backend("numpy")


def rule_of(update, **shapes):
    """A rule whose slots have these shapes."""
    slots = {name: Slot(0.5, shape) for name, shape in shapes.items()}
    members = {"uses_shape": True, "update": staticmethod(update), "slots": staticmethod(lambda h: slots)}
    return type("Rule", (uo.Optimizer,), members, enrol=False)


def applied(formula, x):
    """`formula(xp, x)`, which has the shape of `x`."""
    optimizer = rule_of(lambda xp, w, g, s, h: formula(xp, g))(1.0)
    result = optimizer.apply_gradients(x, np.zeros_like(x))
    assert optimizer.kernels_in_use == ["numba"]
    return result


def draw(shape, dtype="float64", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 3e-6), ("float64", 1e-14)])
def test_products_of_any_size_and_layout(dtype, bound):
    """The lengths lie on both sides of a tile's, a part's and a run of terms. Some products are symmetric."""

    def formula(xp, x):
        left, right = x @ x.T, x.T @ x
        return x @ (right @ right) + (x.T @ (left @ left)).T

    lengths = [1, 2, 7, 8, 9, 31, 32, 33, 70, 257, 385, 420]
    for shape in np.random.default_rng(0).choice(lengths, (20, 2)):
        x = draw(shape, dtype)
        wanted = formula(np, x.astype("float64"))
        assert abs(applied(formula, x) - wanted).max() < bound * abs(wanted).max(), shape


def test_symmetric_matrices_that_do_not_commute():
    def formula(xp, x):
        return (x @ x.T) @ (x.T @ x)

    np.testing.assert_allclose(applied(formula, x := draw((40, 40))), formula(np, x), rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (3, 3), (32, 32), (33, 33), (100, 70), (2, 40, 35)])
def test_qr_is_lapacks_with_a_positive_diagonal(shape):
    q, r = np.linalg.qr(x := draw(shape))
    wanted = q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]
    np.testing.assert_allclose(applied(lambda xp, x: xp.qr(x), x), wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
def test_qr_of_any_rank_and_size_is_orthogonal(scale):
    x = (scale * draw((40, 3)) @ draw((3, 40))).astype("float32")
    q = applied(lambda xp, x: xp.qr(x), x).astype("float64")
    np.testing.assert_allclose(q.T @ q, np.eye(40), rtol=0, atol=1e-5)
    assert abs(np.tril(q.T @ x, -1)).max() <= 1e-5 * scale


def everything(xp, w, g, s, h):
    """For weights of 2 × 3 × 4. Slots swap, are transposed in place, and are read after their new values are made."""
    flat = xp.reshape(xp.transpose(g, (1, 0, 2)), (6, 4))
    s.a, s.b, old = xp.transpose(s.b), xp.gemm(flat.T, flat, s.a, dtype=h.dtype, alpha=0.1, beta=0.5), s.a
    s.c = xp.where(h.t % 2 == 0, xp.qr(xp.add_to_diagonal(s.b, dtype=h.dtype, value=2.0)), s.c.T)
    vector = xp.sum(flat, 0)
    by_row = xp.reshape(g @ vector, (2, 3, 1)) + xp.reshape(vector @ xp.transpose(g, (0, 2, 1)), (2, 3, 1))
    signs = xp.where(xp.transpose(xp.transpose(g > 0)), vector, xp.mean(g, (0, 2), keepdims=True))
    return w - h.lr * (xp.gemm(g, s.c @ old, vector, dtype=h.dtype) + by_row * signs) / xp.norm(flat)


Everything = rule_of(everything, a=(4, 4), b=(4, 4), c=(4, 4))


def trained(optimizer, shapes, steps=3, absent=lambda step, place: False):
    weights = [draw(shape, seed=place) for place, shape in enumerate(shapes)]
    for step in range(steps):
        gradients = [None if absent(step, k) else draw(shape, seed=[step, k]) for k, shape in enumerate(shapes)]
        optimizer.apply_gradients(gradients, weights)
    return [*weights, *(slot for own in optimizer.state().values() for _, slot in sorted(own.items()))]


def test_every_operation_for_weights_that_sit_steps_out():
    pair = [Everything(0.1, engine=engine) for engine in ("fused", "reference")]
    results = (trained(one, [(2, 3, 4)] * 4, 8, lambda step, place: (step + 1) >> place & 1) for one in pair)
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-11)
    assert pair[0].kernels_in_use == ["numba"]


@pytest.mark.parametrize("engine", ["fused", "ops", "reference"])
def test_slots_that_become_views_of_each_other(engine):
    def update(xp, w, g, s, h):
        s.a, s.b = s.b.T, xp.reshape(xp.transpose(xp.reshape(s.a, (1, 4))), (2, 2))
        return w - g

    optimizer = rule_of(update, a=(2, 2), b=(2, 2))(1.0, engine=engine)
    optimizer.apply_gradients(np.ones(3), weight := np.ones(3))
    (slots,) = (entry.slots for entry in optimizer._stepper.state.entries.values())
    slots["a"][:], slots["b"][:] = [[1, 2], [3, 4]], [[5, 6], [7, 8]]
    optimizer.apply_gradients(np.ones(3), weight)
    assert (slots["a"].tolist(), slots["b"].tolist()) == ([[5, 7], [6, 8]], [[1, 2], [3, 4]])


def test_what_does_not_fit_is_refused_and_changes_nothing():
    def wrong_slot(xp, w, g, s, h):
        s.a = g @ g.T
        return w - g

    def wrong_sum(xp, w, g, s, h):
        return xp.gemm(g, g.T @ g, s.a, dtype=h.dtype)

    for update in wrong_slot, wrong_sum:
        with pytest.raises((ValueError, uo.UnifiedOptError), match="shape"):
            rule_of(update, a=(5, 5))(1.0).apply_gradients(draw((2, 3)), weight := np.zeros((2, 3)))
        assert not weight.any()


def test_a_sum_along_the_axis_of_a_vector():
    assert applied(lambda xp, x: x - xp.mean(x, 0, keepdims=True), np.arange(3.0)).tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("rule", "options", "shape"), [(uo.SOAP, {}, (8, 8)), (uo.Muon, {"matrix_weights": "^[01]$"}, (9, 8, 3, 3))]
)
def test_weights_in_any_memory_order(rule, options, shape):
    results = []
    for engine in "reference", "fused":
        optimizer, permuted = rule(0.1, engine=engine, **options), np.moveaxis(draw((*shape[1:], shape[0])), -1, 0)
        weights = [draw(shape), permuted, np.asfortranarray(draw((2, 3, 4)[: len(shape) - 1]))]
        for step in range(2):
            optimizer.apply_gradients([draw(w.shape, seed=step + 1) for w in weights], weights)
        results.append(weights)
    assert optimizer.kernels_in_use == ["numba"]
    for wanted, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-11)


def test_threads_apart_or_together_give_the_same_bits(monkeypatch):
    counts, run, results = [], threads.run, []
    monkeypatch.setattr(threads, "run", lambda kernel, job, n, team: (counts.append(n), run(kernel, job, n, team)))
    monkeypatch.setattr(job, "WORK_PER_THREAD", 1)
    for count, most_apart in (1, 1 << 24), (3, 1 << 24), (3, 0):
        monkeypatch.setattr("unifiedopt.adapters.memory.Memory.threads", lambda _, count=count: count)
        monkeypatch.setattr(job, "MOST_SCRATCH_APART", most_apart)
        results.append(trained(uo.SOAP(0.1), [(400, 90), (40, 20), (40, 20)], 2))
    assert counts == [3] * 6
    for alone, apart, together in zip(*results, strict=True):
        assert alone.tobytes() == apart.tobytes() == together.tobytes()


def test_a_refresh_that_is_not_due_makes_no_call():
    optimizer, weight = uo.SOAP(0.1), draw((40, 20))
    for _ in range(3):
        optimizer.apply_gradients(weight.copy(), weight)
    job._kept.space[:] = 255  # NaN, in either dtype
    written = []
    for _ in range(4, 11):
        optimizer.apply_gradients(weight.copy(), weight)
        written.append(np.count_nonzero(job._kept.space.view(np.int64) != -1))
    assert np.isfinite(weight).all()
    assert written[0] == written[-2] < written[-1] - 40 * 40


def test_scratch_space_does_not_grow_with_the_weights_and_a_large_one_is_not_kept(monkeypatch):
    monkeypatch.setattr(job, "MOST_SCRATCH_KEPT", 0)
    monkeypatch.setattr(job._kept, "space", None, raising=False)
    monkeypatch.setattr("unifiedopt.adapters.memory.Memory.threads", lambda _: 1)
    optimizer, (weights, gradients) = uo.Muon(), ([draw((64, 256)) for _ in range(40)] for _ in "wg")
    optimizer.apply_gradients(gradients, weights)
    tracemalloc.start()
    optimizer.apply_gradients(gradients, weights)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < weights[0].nbytes / 4
    assert peak < job.OWN_BYTES + 4 * weights[0].nbytes


@pytest.mark.parametrize("coefficients", [uo.Muon().ns_coefficients, "polar_express"], ids=["muon", "polar_express"])
def test_the_gram_matrix_keeps_float32_accurate_for_singular_values_of_many_sizes(coefficients):
    left, right = (np.linalg.qr(draw((length, 128)))[0] for length in (512, 128))
    gradient = (left * np.logspace(0, -4, 128) @ right).astype("float32")
    got, wanted = (
        uo.Muon(1.0, ns_coefficients=coefficients, engine=engine).apply_gradients(g, np.zeros_like(g))
        for g, engine in ((gradient, "fused"), (gradient.astype("float64"), "reference"))
    )
    assert abs(got - wanted).max() < 5e-5 * abs(wanted).max()
