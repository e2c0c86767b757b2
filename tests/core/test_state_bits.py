"""State in 16 and 8 bits: unbiased, small, the same on every backend and engine, and resumed bit for bit."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from core_support import advance, arrays, gradients_like, on, tensors, train
from default_device import assert_numba_on_a_cpu, on_cpu

import unifiedopt as uo
from unifiedopt.adapters.math import HOST, Math, Mixed
from unifiedopt.optimizer import Slot
from unifiedopt.program import compact

BITS = pytest.mark.parametrize("bits", [16, 8])
HALVES = pytest.mark.parametrize("half", ["bfloat16", "float16"])
NUMPY = Mixed(Math(np), np.float32)
SHAPES = {"table": (3, 128), "odd": (5, 31), "scalar": ()}


def on_reference(make, start, gradients):
    with uo.use_backend("numpy"):
        opt = make(engine="reference")
        return train(opt, start, gradients), opt.state()


@BITS
def test_a_slow_moment_neither_sticks_nor_drifts(bits):
    """Half of the values get one large gradient, and then all get 5,000 of 1."""
    opt, weight = uo.Adam(1.0, state_bits=bits), np.zeros(4096, np.float32)
    spiked, ones = np.arange(4096) % 2 == 1, np.ones(4096, np.float32)
    opt.apply_gradients(np.where(spiked, 300, ones), weight)
    for _ in range(5000):
        weight[:] = 0
        opt.apply_gradients(ones, weight)
    v = (1 + (300**2 - 1) * 0.001 * 0.999**5000 / (1 - 0.999**5001)) ** -0.5
    np.testing.assert_allclose([-weight[~spiked].mean(), -weight[spiked].mean()], [1.0, v], rtol=0.02)


def test_the_noise_is_uniform_and_forgets_the_last_update():
    draws = np.array([compact._scrambled(HOST, float(t)) for t in range(1, 20_001)])
    cells = np.histogram2d(draws[:-1], draws[1:], 8, [[0, 1]] * 2)[0]
    assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 103  # χ² with 63 degrees, at p = 0.001
    late = np.float32([1, 4097, 2**24 - 1])
    assert compact._scrambled(NUMPY, late).tolist() == [compact._scrambled(HOST, float(t)) for t in late]


@HALVES
@np.errstate(divide="ignore")
def test_a_half_and_its_remainder_are_the_float32(half):
    random, dtype = np.random.default_rng(0), np.dtype(getattr(ml_dtypes, half, half))
    bits = random.integers(0x39000000, 0x47000000, 3000, np.uint32)
    edges = [(bits & 0xFF800000) + offset for offset in np.uint32([0, 1, 0x1000, 0x8000, 0x7FFFFF, 0x7F8000])]
    x = np.concatenate([bits, *edges]).view(np.float32)
    x = np.concatenate([x, -x, [np.float32(0)]])
    weight, remainder = compact.split(NUMPY, x, half)
    np.testing.assert_array_equal(compact.joined(NUMPY, weight, remainder, half), x)
    np.testing.assert_array_equal(*(np.abs(w.astype(np.float32) - x) for w in (weight, x.astype(dtype))))


@HALVES
@pytest.mark.parametrize("engine", ["auto", "ops"])
def test_half_weights_keep_every_digit_and_every_edit(backend, half, engine):
    start = arrays(dtype=np.dtype(getattr(ml_dtypes, half, half)), w=200)
    gradients, opt = gradients_like(start, 6, 2.0**-12), uo.SGD(1.0, state_bits=8, engine=engine)
    weights, exact = advance(opt, uo.variables(start), gradients), start["w"].astype(np.float32)
    for gradient in gradients:
        exact -= gradient["w"].astype(np.float32)
    np.testing.assert_array_equal(
        compact.joined(NUMPY, uo.to_numpy(weights["w"]), opt.state()["w"]["master"], half), exact
    )
    zeros = {"w": np.zeros_like(start["w"])}
    weights = opt.load_state_dict(opt.state_dict(), uo.variables(zeros))
    assert not uo.to_numpy(advance(opt, weights, [zeros]))["w"].any()


@BITS
@pytest.mark.parametrize("engine", ["auto", "ops"])
def test_every_backend_and_engine_rounds_alike(backend, bits, engine):
    def make(engine=engine):
        groups = [uo.Group("odd", optimizer=uo.Lamb(0.1, state_bits=bits))]
        return uo.AdamW(0.1, state_bits=bits, ema_decay=0.5, groups=groups, engine=engine)

    start = arrays(**SHAPES)
    gradients = [
        {k: g * 10.0 ** -(np.arange(g.size) % 6).reshape(g.shape) for k, g in one.items()}
        for one in gradients_like(start, 5)
    ]
    opt, (wanted, state) = make(), on_reference(make, start, gradients)
    for name, weight in train(opt, start, gradients).items():
        np.testing.assert_allclose(weight, wanted[name], rtol=1e-12)
        np.testing.assert_array_equal(opt.state()[name]["v"], state[name]["v"], strict=True)
    assert (opt.kernels_in_use == ["numba" if engine == "auto" else "ops"]) == (engine != "auto" or on_cpu())


@BITS
@pytest.mark.parametrize("rule", uo.rules.RULES.values(), ids=uo.rules.RULES)
def test_every_rule_stays_near_its_exact_run(rule, bits):
    start = arrays(dtype="float32", w=(40, 64))
    gradients = [{"w": g["w"] + np.sign(start["w"])} for g in gradients_like(start, 30)]
    exact, near = (train(rule(0.01, state_bits=b, engine="ops"), start, gradients)["w"] for b in (32, bits))
    assert np.linalg.norm(near - exact) <= {16: 0.02, 8: 0.05}[bits] * np.linalg.norm(exact - start["w"])


@BITS
@HALVES
def test_the_kernels_match_the_reference_on_large_half_weights(backend, bits, half):
    def make(engine="fused"):
        return uo.AdamW(0.01, state_bits=bits, engine=engine, global_clip_norm=1e9)

    start = arrays(dtype=np.dtype(getattr(ml_dtypes, half, half)), w=200_003)
    gradients = gradients_like(start, 3)
    opt, (wanted, state) = make(), on_reference(make, start, gradients)
    assert np.mean(train(opt, start, gradients)["w"] != wanted["w"]) < 1e-3
    assert_numba_on_a_cpu(opt)
    assert np.mean(opt.state()["w"]["m"] != state["w"]["m"]) < 1e-3


@pytest.mark.parametrize("bits, most", [(16, 4.1), (8, 2.2)])
def test_a_run_is_small_and_resumes_bit_for_bit(backend, bits, most, tmp_path):
    start = arrays(dtype=ml_dtypes.bfloat16, w=(300, 257))
    gradients, opt = gradients_like(start, 4), uo.Adam(0.01, state_bits=bits)
    weights = advance(opt, uo.variables(start), gradients[:2])
    uo.save(tmp_path / "run", opt, weights)
    assert (tmp_path / "run").stat().st_size <= (most + 2 + 2) * start["w"].size
    resumed, theirs = uo.load(tmp_path / "run")
    np.testing.assert_equal(*(uo.to_numpy(advance(*run, gradients[2:])) for run in ((opt, weights), (resumed, theirs))))
    np.testing.assert_equal(resumed.state(), opt.state())


def test_the_bits_can_change_in_mid_run(backend, tmp_path):
    start = arrays(dtype=ml_dtypes.bfloat16, **SHAPES)
    gradients, opt, exact = gradients_like(start, 5), uo.Adagrad(0.1, like="torch"), uo.Adagrad(0.1, like="torch")
    weights = uo.variables(start)
    train(exact, start, gradients)
    for bits, gradient in zip((32, 8, 16, 8), gradients):
        opt.state_bits = bits
        weights = advance(opt, weights, [gradient])
    uo.save(tmp_path / "run", opt, weights)
    opt, weights = uo.load(tmp_path / "run", state_bits=32)
    advance(opt, weights, gradients[4:])
    for name, slots in exact.state().items():
        assert opt.state()[name].keys() == slots.keys()
        np.testing.assert_allclose(opt.state()[name]["a"], slots["a"], rtol=0.1)
        np.testing.assert_allclose(opt.state()[name]["master"], slots["master"], atol=5e-3)


@on("numpy", "torch", "tensorflow")
@BITS
@pytest.mark.parametrize("width", [64, 5])
def test_lazy_rows_leave_the_others_alone(backend, bits, width):
    def make(engine="auto"):
        return uo.Adam(0.1, lazy=True, state_bits=bits, engine=engine)

    start, values = arrays(w=(9, width)), arrays(1, rows=(3, 2, width))["rows"]
    gradients = [{"w": uo.SparseRows(np.array(ids), rows)} for ids, rows in zip([[1, 4], [4, 4], [8, 1]], values)]
    weights, exact = train(make(), start, gradients)["w"], train(uo.Adam(0.1, lazy=True), start, gradients)["w"]
    np.testing.assert_array_equal(np.delete(weights, [1, 4, 8], 0), np.delete(start["w"], [1, 4, 8], 0))
    np.testing.assert_allclose(weights, exact, atol=0.01)
    if width == 64:
        np.testing.assert_allclose(weights, on_reference(make, start, gradients)[0]["w"], rtol=1e-12)


@on("tensorflow", "jax")
def test_a_compiled_step_rounds_as_an_eager_one(backend):
    def make(engine="auto"):
        return uo.Adam(0.1, state_bits=8, skip_nonfinite=True, engine=engine)

    start = arrays(w=(2, 70))
    gradients, opt, weights = gradients_like(start, 4), make(), uo.variables(start)
    gradients[1]["w"][0, 0] = np.inf
    step = opt.compile(lambda weights, gradient: uo.ops.sum(weights["w"] * gradient["w"]))
    for gradient in gradients:
        weights, _ = step(weights, tensors(gradient))
    np.testing.assert_allclose(uo.to_numpy(weights["w"]), on_reference(make, start, gradients)[0]["w"], rtol=1e-12)


@pytest.mark.backend("jax")
def test_the_optax_state_is_compact():
    import jax
    import optax

    start = arrays(**SHAPES)
    gradients, tx, weights = gradients_like(start, 3), uo.Adam(0.1, state_bits=8).as_optax(), start
    state = tx.init(start)
    for gradient in gradients:
        updates, state = jax.jit(tx.update)(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    assert state.slots["v"]["table"].dtype == "uint8"
    wanted, _ = on_reference(lambda engine: uo.Adam(0.1, state_bits=8, engine=engine), start, gradients)
    np.testing.assert_allclose(weights["odd"], wanted["odd"], rtol=1e-10)


@pytest.mark.backend("torch")
def test_torchs_state_dict_becomes_compact_and_codes_never_pass_for_its_moments():
    import torch

    import unifiedopt.dropin.torch as optim

    def run(optimizer):
        weight.grad = torch.linspace(1, 2, 100)
        optimizer.step()
        return optimizer

    weight = torch.nn.Parameter(torch.zeros(100))
    ours, again = (optim.Adam([weight], state_bits=8) for _ in "ab")
    ours.load_state_dict(run(torch.optim.Adam([weight])).state_dict())
    again.load_state_dict(run(ours).state_dict())
    run(again)
    np.testing.assert_allclose(weight.detach(), -3e-3, rtol=0.02)
    (theirs := torch.optim.Adam([weight])).load_state_dict(again.state_dict())
    with pytest.raises(KeyError):
        run(theirs)


@BITS
@pytest.mark.parametrize("engine", ["fused", "ops"])
def test_extreme_values_and_a_users_own_rule(bits, engine):
    class Keeping(uo.Optimizer, enrol=False):
        slots = staticmethod(lambda h: {"kept": Slot(), "constant": Slot(), "start": Slot(None)})

        @staticmethod
        def update(xp, w, g, s, h):
            result, s.kept, s.constant = s.kept * s.constant, g, 1.0
            return result

    blocks = np.float32([[1e-25], [-1e30], [0], [np.nan]]) * np.linspace(0.5, 1, 64, dtype="f")
    opt, weight = Keeping(state_bits=bits, engine=engine), np.zeros_like(blocks)
    for _ in range(2):
        opt.apply_gradients(blocks, weight)
    np.testing.assert_allclose(weight, blocks, rtol=0.04)
    assert opt.state()["weight"]["start"].dtype == np.float32


@pytest.mark.backend("torch")
def test_a_fresh_process_and_a_large_weight_know_bfloat16():
    code = "import torch, unifiedopt as uo; uo.Adam(state_bits=16).apply_gradients(*torch.ones(2, 2**20))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_cannot_be_compact_is_refused():
    with pytest.raises(uo.InvalidValueError, match="32, 16 or 8"):
        uo.Adam(state_bits=4)
    with pytest.raises(uo.InvalidTypeError, match="real weights"):
        uo.Adam(state_bits=8).apply_gradients(np.ones(2, complex), np.ones(2, complex))
    opt, weight = uo.Adam(state_bits=8), np.ones(200)
    opt.apply_gradients(np.ones(200), weight)
    for scales in {"m_scale": np.ones(3)}, {}:
        state = opt.state_dict()
        slots = next(iter(state["weights"].values()))["slots"]
        del slots["m_scale"]
        slots |= scales
        with pytest.raises(uo.InvalidValueError, match="m_scale|floats"):
            opt.load_state_dict(state)


@BITS
def test_lessons_show_values_and_not_codes(bits):
    from unifiedopt.teaching import explain
    from unifiedopt.teaching.race.training import _summarise

    exact, rounded = (explain("adam", state_bits=one).steps[-1] for one in (32, bits))
    assert rounded.keys() == exact.keys()
    np.testing.assert_allclose(np.float64(rounded["m"]), exact["m"], rtol=0.1)
    opt = uo.Adam(state_bits=bits)
    opt.apply_gradients(np.ones(5000, "f"), np.ones(5000, "f"))
    np.testing.assert_allclose(_summarise(opt.state())["m (rms)"], 0.1, rtol=0.01)
