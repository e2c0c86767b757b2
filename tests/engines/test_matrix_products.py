"""Rules that multiply matrices: the precision of the products, and matrices of one shape in one stack."""

import collections
import weakref

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines import stacking
from unifiedopt.optimizer import Slot

HALF_ERROR = 4e-3
"""Of the update's norm, after five iterations. torch's own Muon, in bfloat16, is 1e-2 from exact."""
RECIPE = {"clip_norm": 3.0, "global_clip_norm": 4.0, "ema_decay": 0.9, "track_norms": True}


def orthogonalised(x, steps=5):
    """The iteration, on the singular values alone."""
    u, s, vt = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(steps):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt * max(1, x.shape[0] / x.shape[1]) ** 0.5


def matrix(shape, seed=0, decades=2):
    """Rows of falling size, as real gradients have."""
    values = np.random.default_rng(seed).standard_normal(shape)
    return (values * np.logspace(0, -decades, shape[0])[:, None]).astype("float32")


def errors(gradients, steps=5, **options):
    optimizer = uo.Muon(1.0, weight_decay=0.0, ns_steps=steps, **options)
    weights = uo.variables([np.zeros_like(g) for g in gradients])
    moved = uo.to_numpy(optimizer.apply_gradients(list(map(uo.tensor, gradients)), weights))
    wanted = [orthogonalised(g.astype("float64"), steps) for g in gradients]
    return np.array([np.linalg.norm(w + exact) / np.linalg.norm(exact) for w, exact in zip(moved, wanted)])


def train(rule, shapes, dtype="float64", **options):
    random, optimizer = np.random.default_rng(0), rule(0.1, **options)
    weights = uo.variables([random.standard_normal(shape).astype(dtype) for shape in shapes])
    for _ in range(3):
        gradients = [uo.tensor(random.standard_normal(shape).astype(dtype)) for shape in shapes]
        weights = optimizer.apply_gradients(gradients, weights)
    return [*uo.to_numpy(weights), *(slot for own in optimizer.state().values() for _, slot in sorted(own.items()))]


def assert_matches_reference(rule, shapes, engine="auto", **options):
    results = train(rule, shapes, engine=engine, **options)
    with uo.use_backend("numpy"):
        for got, wanted in zip(results, train(rule, shapes, engine="reference", **options), strict=True):
            np.testing.assert_allclose(got.astype("float64"), wanted.astype("float64"), rtol=0, atol=1e-11)


def test_float16_is_close_to_exact_for_gradients_of_any_size(backend):
    sizes = zip([(96, 32), (96, 32), (24, 24)], [1e-12, 1e12, 1.0])
    options = {"matmul_precision": "float16", "epsilon": 1e-30, "engine": "ops" if backend == "mlx" else "auto"}
    found = errors([size * matrix(shape) for shape, size in sizes], **options)
    assert (found < HALF_ERROR).all(), found
    assert (found > 1e-4).all() == (backend != "tensorflow" or xla_rounds_products()), found


def xla_rounds_products():
    """XLA may keep float32 between float16 operations, and that of TensorFlow 2.16 does on a CPU."""
    import tensorflow as tf

    def square(x):
        return tf.cast(tf.matmul(*[tf.cast(x, tf.float16)] * 2), tf.float32)

    found = tf.function(square, jit_compile=True)(tf.constant(matrix((24, 24)))).numpy()
    return bool((found == found.astype("float16")).all())


class TestOnNumpy:
    @pytest.fixture(autouse=True)
    def _select(self):
        uo.set_backend("numpy")

    @pytest.mark.parametrize("steps", [1, 2, 3, 6, 10])
    def test_any_number_of_iterations_on_the_gram_matrix(self, steps):
        assert errors([matrix((64, 256))], steps, matmul_precision="float16") < HALF_ERROR * max(1, steps / 5)

    def test_a_gradient_of_low_rank_stays_bounded(self):
        for rank in 1, 32:
            gradient = matrix((64, rank), 1, 0) @ matrix((rank, 256), 2, 0)
            weight = uo.Muon(1.0, matmul_precision="float16").apply_gradients(gradient, np.zeros_like(gradient))
            assert np.linalg.norm(weight, 2) < 1.25

    def test_a_momentum_far_below_epsilon_is_not_lost(self):
        gradient = 1e-10 * matrix((32, 96))
        half, exact = (
            uo.Muon(1.0, matmul_precision=precision).apply_gradients(gradient, np.zeros_like(gradient))
            for precision in ("float16", "highest")
        )
        assert np.linalg.norm(half - exact) < HALF_ERROR * np.linalg.norm(exact)

    @pytest.mark.parametrize("on_accelerator", [False, True])
    def test_the_device_decides_unless_the_option_or_float64_does(self, monkeypatch, on_accelerator):
        monkeypatch.setattr(registry.current().math, "on_accelerator", lambda like: on_accelerator)
        gradient = matrix((8, 16))
        assert (errors([gradient]) > 1e-4) == on_accelerator
        assert errors([gradient], matmul_precision="highest") < 1e-5
        assert errors([gradient.astype("float64")], matmul_precision="float16") < 1e-13

    def test_a_config_from_before_the_option_keeps_exact_products(self):
        config = uo.Muon(groups=[uo.Group("a", uo.Muon())]).to_config()
        assert uo.from_config(config).matmul_precision == "auto"
        for own in config, config["options"]["groups"][0]["optimizer"]:
            del own["options"]["matmul_precision"]
        earlier = uo.from_config(config)
        assert earlier.matmul_precision == earlier.groups[0].optimizer.matmul_precision == "highest"

    def test_stacks_are_bounded(self, monkeypatch):
        xp, sizes = registry.current().math, collections.Counter()
        monkeypatch.setattr(stacking, "VALUES_ON_HOST", 3 * 24)
        monkeypatch.setattr(xp, "matmul", lambda a, b: sizes.update([a.shape[:-2]]) or a @ b)
        train(uo.Muon, [(6, 4)] * 7, engine="ops")
        assert sizes == {(3,): 2 * 3 * 15, (): 3 * 15}

    def test_weights_that_share_memory_are_updated_in_turn(self):
        results = []
        for engine in "auto", "reference":
            memory, gradients = np.ones((3, 4)), [matrix((2, 4), seed).astype("float64") for seed in (0, 1)]
            uo.Muon(0.1, engine=engine).apply_gradients(gradients, [memory[:2], memory[1:]])
            results.append(memory)
        np.testing.assert_allclose(*results, rtol=0, atol=1e-14)


class Preconditioned(uo.Optimizer, enrol=False):
    """Has what later rules will: a square slot, a vector, a sum along an axis, and the step's number."""

    uses_shape = True

    @staticmethod
    def slots(h):
        return {"left": Slot(shape=(h.shape[0],) * 2), "scale": Slot(1.0, shape=h.shape[1:])}

    @staticmethod
    def update(xp, w, g, s, h):
        s.left = xp.gemm(g, xp.transpose(g, (1, 0)), s.left, dtype=h.dtype, alpha=0.1, beta=0.9)
        s.scale = s.scale + xp.reshape(xp.sum(g * g, axis=0, keepdims=True), h.shape[1:])
        return w - h.lr / h.t * xp.matmul(s.left, g) / (s.scale * xp.norm(s.left))


def test_stacks_of_any_rule(backend):
    assert_matches_reference(Preconditioned, [(3, 3)] * 3, "ops" if backend == "mlx" else "auto", **RECIPE)


def test_stacks_with_compact_state(backend):
    assert_matches_reference(
        uo.Muon, [(8, 16), (8, 16), (7, 10), (7, 10)], "auto" if backend == "jax" else "ops", state_bits=8, ns_steps=1
    )


@pytest.mark.backend("jax")
def test_stacked_weights_keep_their_own_counts_under_a_trace():
    import jax

    uo.set_backend("jax")
    results, gradients = [], [uo.tensor(matrix((3, 3), seed).astype("float64")) for seed in range(3)]
    for wrap in jax.jit, lambda function: function:
        optimizer = Preconditioned(0.1)
        weights = optimizer.apply_gradients([gradients[0], None, gradients[2]], [g + 1 for g in gradients])
        results.append(wrap(lambda opt, w: (opt.apply_gradients(gradients, w), opt))(optimizer, weights)[0])
    np.testing.assert_allclose(*results, rtol=0, atol=1e-13)


@pytest.mark.backend("tensorflow")
def test_tensorflow_never_gives_float32_to_a_product_that_would_take_tf32(monkeypatch):
    uo.set_backend("tensorflow")
    xp, dtypes = registry.current().math, set()
    monkeypatch.setattr(xp, "on_accelerator", lambda like: True)
    monkeypatch.setattr(xp, "matmul", lambda a, b: dtypes.add(a.dtype.name) or a @ b)
    assert errors([matrix((8, 16))], matmul_precision="highest", engine="ops") < 1e-5
    assert dtypes == {"float64"}


def transformer(layers, width, hidden, kv, gated):
    """The matrices of its blocks."""
    attention = [(width, width), (kv, width), (kv, width), (width, width)]
    return [*attention, *[(hidden, width)] * (1 + gated), (width, hidden)] * layers


def watched_step(optimizer, weights, gradients, before=lambda: None):
    """The kernels of a step with the dtype of each one's result, and the peak of its temporary bytes."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    kernels, live, peak = [], weakref.WeakKeyDictionary(), [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            tensors = [x for x in (result if type(result) is list else [result]) if isinstance(x, torch.Tensor)]
            if not (function.is_view or "empty" in function.__name__):
                kernels.append((function.__name__.split(".")[0], tensors[0].dtype if tensors else None))
            if not (function.is_view or function._schema.is_mutable):
                live.update({x.untyped_storage(): x.untyped_storage().nbytes() for x in tensors})
                peak[0] = max(peak[0], sum(live.values()))
            return result

    optimizer.apply_gradients(gradients, weights)
    with Watch():
        optimizer.apply_gradients(gradients, weights)  # under a dispatch mode, the step is planned anew
        kernels.clear(), before()
        optimizer.apply_gradients(gradients, weights)
    return kernels, peak[0]


@pytest.mark.backend("torch")
class TestOnTorch:
    @pytest.fixture(autouse=True)
    def _select(self):
        uo.set_backend("torch")

    @pytest.fixture
    def _foreach(self, monkeypatch):
        from unifiedopt_backends.torch.foreach import ForeachRunner

        monkeypatch.setattr(registry.current(), "engines", lambda device: [ForeachRunner])

    @pytest.mark.usefixtures("_foreach")
    def test_the_values_of_the_accelerators_engine(self):
        gradients = [matrix(shape, seed) for shape in [(32, 96), (96, 32), (24, 24)] for seed in (0, 1)]
        assert (errors(gradients, matmul_precision="float16") < HALF_ERROR).all()
        assert_matches_reference(uo.Muon, [(4, 2, 3)] * 2, other_ranks="flattened", **RECIPE)

    @pytest.mark.parametrize(
        ("shapes", "launches"),
        [(transformer(12, 768, 3072, 768, False), 107), (transformer(16, 2048, 8192, 512, True), 1074)],
        ids=["gpt2", "llama1b"],
    )
    def test_launches_and_memory_on_public_models(self, shapes, launches):
        import torch

        weights, gradients = ([torch.empty(shape, device="meta") for shape in shapes] for _ in "wg")
        kernels, peak = watched_step(uo.Muon(), weights, gradients)
        assert {dtype for name, dtype in kernels if "mm" in name} == {torch.float16}
        assert len(kernels) <= launches
        assert peak <= 16.1 * stacking.VALUES_ON_ACCELERATOR

    def test_exact_products_ignore_the_global_precision_and_autocast(self):
        import torch

        def dtypes():
            kernels, _ = watched_step(uo.Muon(engine="ops"), [torch.ones(4, 4)], [torch.ones(4, 4)])
            return {dtype for name, dtype in kernels if "mm" in name}

        with torch.autocast("cpu"):
            assert dtypes() == {torch.float32}
        torch.set_float32_matmul_precision("high")
        try:
            assert dtypes() == {torch.float64}
        finally:
            torch.set_float32_matmul_precision("highest")

    def test_a_bridge_state_from_before_the_option_keeps_exact_products(self):
        import torch

        from unifiedopt_backends.torch.bridge_groups import COUNTERS

        def loaded(state):
            bridge = uo.Muon().as_torch([torch.nn.Parameter(torch.ones(2, 2))])
            bridge.load_state_dict(state)
            return bridge

        state = uo.Muon().as_torch([torch.nn.Parameter(torch.ones(2, 2))]).state_dict()
        assert "matmul_precision" not in loaded(state).param_groups[0]
        state["param_groups"][0][COUNTERS] = state["param_groups"][0][COUNTERS][:3]
        assert loaded(loaded(state).state_dict()).param_groups[0]["matmul_precision"] == "highest"
