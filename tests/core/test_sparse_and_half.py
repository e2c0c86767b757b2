"""Sparse gradients, lazy rows and half precision."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from core_support import adam, advance, arrays, assert_close, assert_same, dense, on, refused, train

import unifiedopt as uo

TABLE = arrays(table=(6, 3))["table"]
REPEATED = uo.SparseRows([4, 1, 4, 0, 4, 4], arrays(1, values=(6, 3))["values"])
HALVES = [np.float16, ml_dtypes.bfloat16]


def rows(*indices, value=1.0):
    return uo.SparseRows(list(indices), np.full((len(indices), 3), value))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("clip", ["clip_value", "clip_norm", "global_clip_norm"])
def test_repeated_rows_are_summed_before_clipping(backend, clip, lazy):
    total = dense(REPEATED, 6)
    clipped = np.clip(total, -0.5, 0.5) if clip == "clip_value" else total * 0.5 / np.linalg.norm(total)
    assert_close(train(uo.SGD(1.0, lazy=lazy, **{clip: 0.5}), TABLE, [REPEATED]), TABLE - clipped)


def native_sparse(backend, table, kind):
    """REPEATED, as the framework's own object."""
    if backend == "torch":
        import torch

        coo = torch.sparse_coo_tensor([REPEATED.indices], REPEATED.values, (6, 3), check_invariants=True)
        return coo if kind == "rows" else coo.to_dense().to_sparse()
    if backend == "tensorflow":
        import tensorflow as tf

        slices = tf.IndexedSlices(tf.constant(REPEATED.values), tf.constant(REPEATED.indices), tf.constant([6, 3]))
        return slices if kind == "rows" else tf.sparse.from_dense(dense(REPEATED, 6))
    import paddle

    if kind != "rows":
        return uo.tensor(dense(REPEATED, 6)).to_sparse_coo(2)
    looked_up = paddle.nn.functional.embedding(uo.tensor(REPEATED.indices), table, sparse=True)
    (looked_up * uo.tensor(REPEATED.values)).sum().backward()
    assert table.grad.is_selected_rows()
    return table.grad


@on("torch", "tensorflow", "paddle")
@pytest.mark.parametrize("kind", ["rows", "elements"])
@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"accumulate_steps": 2}], ids=str)
def test_a_framework_sparse_gradient_acts_as_the_dense_one(backend, kind, options):
    opt, table = uo.Adam(0.1, epsilon=0.1, **options), uo.variables(TABLE)
    gradient = native_sparse(backend, table, kind)
    for _ in range(2 * options.get("accumulate_steps", 1)):
        opt.apply_gradients([(gradient, table)])
    assert_close(table, adam(TABLE, [dense(REPEATED, 6)] * 2, 0.1, epsilon=0.1))
    assert_close(gradient, dense(REPEATED, 6))


@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 3, 2)])
def test_the_gradient_of_a_sparse_lookup_can_be_read_mapped_and_applied(backend, shape):
    opt, table, ids = uo.SGD(1.0, lazy=True), uo.variables(np.zeros(shape)), np.array([[4, 1], [4, 4]])
    counts = (np.zeros(shape).T + [0, 1, 0, 0, 3, 0]).T
    pairs = opt.gradient(lambda table: uo.ops.sum(uo.ops.embedding(table, ids, sparse=True)), table)
    opt.gradient(lambda table: uo.ops.sum(2 * uo.ops.embedding(table, ids, sparse=True)), table)  # it stays valid
    assert_same(pairs.gradients, counts)
    assert_same(opt.apply_gradients(pairs.map(lambda g: g * g)), -(counts**2))


@on("torch", "tensorflow", "paddle")
def test_map_can_keep_gradients_sparse(backend):
    pairs = uo.SGD().gradient(lambda t: uo.ops.sum(uo.ops.embedding(t, [1], sparse=True)), uo.variables(TABLE))
    assert pairs.map(lambda g: g, sparse=True).gradients is pairs.gradients


def test_sparse_and_dense_gradients_alternate(backend):
    gradients = [REPEATED, dense(rows(2), 6), rows(), rows(5, 5)]
    expected = adam(TABLE, [dense(REPEATED, 6), gradients[1], 0 * TABLE, dense(gradients[3], 6)], 0.1)
    assert_close(train(uo.Adam(0.1), TABLE, gradients), expected)


def test_indices_have_any_shape_and_integer_type(backend):
    ids, values = np.array([[1, 4], [4, 0]]), np.ones((2, 2, 3))
    for indices in ids.tolist(), ids.astype("uint8"), uo.tensor(ids.astype("int32")):
        trained = train(uo.SGD(1.0), TABLE, [uo.SparseRows(indices, values)])
        assert_close(trained, TABLE - np.array([[1, 1, 0, 0, 2, 0]]).T)


@pytest.mark.parametrize("as_dense", [False, True])
def test_a_row_touched_once_keeps_moving_unless_it_is_lazy(backend, as_dense):
    gradients = [dense(g, 6) if as_dense else g for g in (rows(0, 1), rows(1), rows(1, 2))]
    one, zero = np.ones(3), np.zeros(3)
    assert_close(train(uo.Adam(0.1), TABLE, gradients)[0], adam(TABLE[0], [one, zero, zero], 0.1))

    opt = uo.Adam(0.1, lazy=True)
    table = advance(opt, uo.variables(TABLE), gradients[:1])
    first, state = uo.to_numpy(table), opt.state()["weight"]
    last = uo.to_numpy(advance(opt, table, gradients[1:]))
    assert_same(last[[0, 3, 4, 5]], first[[0, 3, 4, 5]])
    assert_same({k: v[0] for k, v in opt.state()["weight"].items()}, {k: v[0] for k, v in state.items()})
    assert_close(last[1:3], [adam(TABLE[1], [one] * 3, 0.1), adam(TABLE[2], [zero, zero, one], 0.1)])


@pytest.mark.parametrize(("counting", "idle"), [("per_weight", 0), ("shared", 2)])
def test_a_lazy_weight_counts_its_own_steps_or_the_optimizers(backend, counting, idle):
    trained = train(uo.Adam(0.1, lazy=True, step_counting=counting), TABLE, [rows(), rows(), rows(3)])
    assert_close(trained[3], adam(TABLE[3], [0.0] * idle + [1.0], 0.1))


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_only_touched_rows_of_a_lazy_weight_decay_but_all_are_averaged(backend, accumulate_steps):
    options = {"weight_decay": 0.5, "weight_decay_mode": "unscaled", "ema_decay": 0.5, "ema_init": "zero"}
    opt = uo.SGD(1.0, lazy="lazy", accumulate_steps=accumulate_steps, **options)
    gradients = [{"lazy": rows(2), "plain": rows(2)}] * accumulate_steps
    expected = {"lazy": TABLE.copy(), "plain": TABLE / 2 - dense(rows(2), 6)}
    expected["lazy"][2] = expected["plain"][2]
    assert_close(train(opt, {"lazy": TABLE, "plain": TABLE}, gradients), expected)
    assert_close(opt.averages(), {name: w / 2 for name, w in expected.items()})


def test_a_lazy_step_allocates_nothing_of_the_size_of_the_table():
    opt, table = uo.Adam(lazy=True, global_clip_norm=1), np.zeros((200_000, 3))
    advance(opt, table, [rows(1, 7, 7)])
    tracemalloc.start()
    advance(opt, table, [rows(5, 7, 7, 199_999)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(table) / 4 and np.count_nonzero(table[:, 0]) == 4


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"accumulate_steps": 2}], ids=str)
def test_a_bad_sparse_gradient_is_refused_before_anything_is_written(backend, options):
    opt, good = uo.Adam(0.1, **options), {"first": rows(0), "table": rows(1)}
    weights = advance(opt, uo.variables({"first": TABLE, "table": TABLE}), [good])
    cases = [
        (rows(1, 6), IndexError, "'table' has row 6, outside its 6 rows"),
        (rows(-1), IndexError, "row -1"),
        (rows(1.0), TypeError, "indices .*'table' must be integers"),
        (rows(True), TypeError, "must be integers"),
        (rows("a"), TypeError, "must be integers"),
        (uo.SparseRows(None, np.ones((1, 3))), TypeError, "must be integers"),
        (uo.SparseRows([[1], [1, 2]], np.ones((2, 3))), TypeError, "must be integers"),
        (uo.SparseRows([1, 2], np.ones((1, 3))), ValueError, r"shape \(2, 3\), got \(1, 3\)"),
        (uo.SparseRows([1], np.ones((1, 3), "float32")), TypeError, "dtype float64"),
    ]
    for gradient, kind, message in cases:
        with refused(kind, message, opt, weights):
            advance(opt, weights, [good | {"table": gradient}])


@pytest.mark.parametrize("dtype", HALVES)
def test_a_zero_gradient_leaves_half_precision_weights_alone(backend, dtype):
    opt, start = uo.Adam(), TABLE.astype(dtype)
    trained = train(opt, start, [np.zeros_like(start)] * 2)
    assert trained.dtype == dtype and trained.tobytes() == start.tobytes()
    assert {slot.dtype.name for slot in opt.state()["weight"].values()} == {"float32"}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"accumulate_steps": 2}], ids=str)
def test_tiny_updates_of_half_precision_weights_add_up(backend, dtype, options):
    ones = np.ones((2, 3), dtype)
    assert dtype(1 - 2.0**-13) == 1
    calls = 32 * options.get("accumulate_steps", 1)
    trained = train(uo.SGD(2.0**-13, **options), ones, [uo.SparseRows([1], ones[:1])] * calls)
    assert_same(trained, [[1] * 3, [1 - 2.0**-8] * 3])


@pytest.mark.parametrize("dtype", HALVES)
def test_an_edit_of_a_half_precision_weight_holds(backend, dtype):
    opt, gradient = uo.SGD(2.0**-13), np.ones(2, dtype)
    weight = advance(opt, uo.variables(np.ones(2, dtype)), [gradient] * 2)
    edited = uo.tensor(np.array([1, 0.75], dtype))
    if backend in ("jax", "mlx"):
        weight = edited
    elif backend == "numpy":
        weight[...] = edited
    elif backend == "torch":
        weight.data.copy_(edited)
    else:
        (weight.assign if backend == "tensorflow" else weight.set_value)(edited)
    weight = advance(opt, weight, [gradient] * 30)
    expected = [1 - 32 * 2.0**-13, 0.75 - 30 * 2.0**-13]
    assert_same(opt.state()["weight"]["master"], expected)
    assert_same(weight, np.array(expected, dtype).astype(float))


def test_mixed_dtypes_share_one_global_norm(backend):
    dtypes = [*HALVES, np.float32, np.float64]
    start = {np.dtype(dtype).name: np.ones(1, dtype) for dtype in dtypes}
    gradients = {name: (w * 1024).astype(w.dtype) for name, w in start.items()}  # squares that overflow float16
    opt = uo.SGD(1.0, global_clip_norm=1, ema_decay=0.5)
    weights = advance(opt, uo.variables(start), [gradients])
    assert_same(weights, dict.fromkeys(start, [0.5]))
    assert opt.global_norm == 2048
    with opt.averaged(weights) as averaged:
        assert_same(averaged, dict.fromkeys(start, [0.75]))
        assert [w.dtype.name for w in uo.to_numpy(averaged).values()] == list(start)


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("strength", [0.0, 0.5])
@pytest.mark.parametrize("rule", [uo.Adam, uo.AdamW, uo.Lamb, uo.LARS])
def test_a_lazy_decay_spares_the_rows_without_a_gradient(rule, strength, engine):
    table = TABLE.copy()
    rule(0.1, weight_decay=strength, sparse_update="lazy_decay", engine=engine).apply_gradients(rows(1), table)
    assert np.flatnonzero((table != TABLE).any(axis=1)).tolist() == [1]
