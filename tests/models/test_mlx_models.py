"""MLX's modules, lazy graph and transformations, beside its own optimizers."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from default_device import assert_numba_on_a_cpu

import unifiedopt as uo

pytestmark = pytest.mark.backend("mlx")
X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")


@pytest.fixture(autouse=True)
def _imports():
    global mx, nn, optimizers, tree_flatten
    import mlx.core as mx
    from mlx import nn, optimizers
    from mlx.utils import tree_flatten


def network(seed=0):
    mx.random.seed(seed)
    layers = nn.Linear(4, 6, bias=False), nn.BatchNorm(6), nn.Dropout(0.3), nn.Linear(6, 5), nn.Linear(5, 4)
    model = nn.Sequential(*layers)
    model.layers[3].freeze(keys="weight")
    return model


def loss(model, x=X):
    return mx.mean((model(mx.array(x)) - mx.array(Y)) ** 2)


def values(model):
    return {name: np.array(array) for name, array in tree_flatten(model.parameters())}


def assert_same_model(model, other, tolerance=2e-5):
    got, wanted = values(model), values(other)
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=tolerance, atol=tolerance, err_msg=name)


def train_natively(model, optimizer, steps):
    for _ in range(steps):
        optimizer.update(model, nn.value_and_grad(model, loss)(model)[1])
        mx.eval(model, optimizer.state)
    return model


def train(model, opt, steps):
    for _ in range(steps):
        assert opt.apply_gradients(opt.gradient(loss, model)) is model
    return model


@pytest.mark.parametrize("way", ["pairs", "mlx's gradients", "compiled gradients", "opt.compile"])
def test_a_model_trains_as_under_its_own_optimizer(way):
    """With statistics that move, a weight that is frozen, and the same dropout, until the model stops training."""
    native = optimizers.AdamW(0.01)
    expected = train_natively(train_natively(network(), native, 3).eval(), native, 2)
    model, opt = network(), uo.AdamW(0.01, like="mlx")
    derivative, step, state = nn.value_and_grad(model, lambda: loss(model)), opt.compile(loss), [model, mx.random.state]
    for index in range(5):
        model.train(index < 3)
        if way == "compiled gradients" and index in (0, 3):
            compiled = mx.compile(lambda: opt.gradient(loss, model).gradients, state, state)
        if way == "pairs":
            train(model, opt, 1)
        elif way == "opt.compile":
            assert step(model, X)[0] is model
        else:
            opt.apply_gradients(compiled() if way == "compiled gradients" else derivative()[1], model)
    assert_same_model(model, expected)
    assert (
        list(opt.state())
        == list(uo.to_numpy(model))
        == [name for name, _ in tree_flatten(model.trainable_parameters())]
    )


def test_a_layer_that_is_used_twice_gets_both_gradients_in_one_update():
    layer = nn.Linear(4, 4)
    gradient = mx.grad(lambda w: loss(lambda x: (x @ w.T + layer.bias) @ w.T + layer.bias))(before := layer.weight)
    opt = uo.SGD(0.1)
    assert opt.gradient(loss, model := nn.Sequential(layer, layer)).names == ["layers.0.weight", "layers.0.bias"]
    train(model, opt, 1)
    np.testing.assert_allclose(layer.weight, before - 0.1 * gradient, rtol=1e-6)


def test_only_what_the_loss_uses_is_trained():
    model = nn.Linear(4, 4)
    model.spare, model.flat, model._private, model.calls = mx.ones(2), mx.ones(2), mx.ones(2), mx.array(0)

    def counting(model):
        model.calls += 1
        return loss(model) + 0 * model.flat.sum() + model._private.sum() + mx.stop_gradient(model.spare).sum()

    opt = uo.AdamW(0.5, weight_decay=1.0)
    pairs = opt.gradient(counting, model)
    assert [name for name, g in pairs.gradients.items() if g is not None] == ["weight", "bias", "flat"]
    opt.apply_gradients(pairs)
    assert [model[name].tolist() for name in ("spare", "flat", "_private", "calls")] == [[1, 1], [0.5, 0.5], [1, 1], 1]


def test_adapters_train_beside_quantised_layers(tmp_path):
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 32), nn.QuantizedLinear(32, 4, group_size=32))
    before, opt = values(model), uo.SGD(0.1)
    after = values(train(model, opt, 2))
    assert [name for name in before if (before[name] != after[name]).any()] == ["layers.0.weight", "layers.0.bias"]
    uo.save(tmp_path / "run", opt, model)
    other = nn.Sequential(nn.Linear(4, 32), nn.QuantizedLinear(32, 4, group_size=32))
    assert_same_model(uo.load(tmp_path / "run", into=other)[1], model, 0)


def test_a_loss_that_fails_leaves_the_model_as_it_was():
    model = network()
    with pytest.raises(ZeroDivisionError):
        uo.SGD().gradient(lambda model: loss(model) * (1 // 0), model)
    assert_same_model(model, network(), 0)


def test_a_run_resumes_in_another_model_with_its_statistics_and_averages(tmp_path):
    model, opt = network(), uo.Adam(0.01, ema_decay=0.5)
    uo.save(tmp_path / "run", opt, train(model, opt, 2))
    resumed, other = uo.load(tmp_path / "run", into=network(1))
    for one, its_opt in (model, opt), (other, resumed):
        mx.random.seed(2)
        train(one, its_opt, 2)
    assert_same_model(other, model, 0)
    trained = values(model)
    with opt.averaged(model), resumed.averaged(other):
        assert_same_model(other, model, 0)
        assert not np.array_equal(values(model)["layers.1.running_mean"], trained["layers.1.running_mean"])
    np.testing.assert_equal(values(model), trained)


@pytest.mark.parametrize("engine", ["auto", "native", "ops"])
def test_the_graph_does_not_grow(engine):
    """Nothing here evaluates an array, and the losses are kept, as a portable script would."""
    model, opt, losses, used = network(), uo.Adam(engine=engine, accumulate_steps=2), [], []
    for _ in range(2):
        for _ in range(20):
            opt.apply_gradients(pairs := opt.gradient(loss, model))
            losses.append(pairs.loss)
        gc.collect(), mx.synchronize()
        used.append(mx.get_active_memory())
    assert used[1] - used[0] <= 20 * 16


@pytest.mark.parametrize("transform", ["compile", "grad", "vmap"])
def test_a_step_inside_a_transformation_is_refused(transform):
    """Even on arrays that the function closes over, where it would run once and seem to work."""
    opt, weight = uo.Adam(), mx.ones(2)
    function = getattr(mx, transform)(lambda x: (opt.apply_gradients(mx.ones(2), weight) * x).sum())
    with pytest.raises(uo.UnsupportedError, match=r"opt\.compile"):
        function(mx.ones(2))
    assert (opt.step_count, opt.state()) == (0, {})


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_no_array_that_the_user_holds_changes(size):
    """Large weights reuse the memory of earlier ones, unless a handle, a view or a lazy result still needs it."""
    opt, weight, kept = uo.SGD(1.0), mx.zeros(size), []
    keepers = [mx.array, np.asarray, np.from_dlpack, lambda x: x + 0, lambda x: x[1:], lambda x: x, lambda x: None]
    for keep in keepers + keepers[::-1]:
        kept.append(keep(weight))
        weight = opt.apply_gradients(-mx.ones(size), weight)
    assert_numba_on_a_cpu(opt)
    for step, array in enumerate([*kept, weight]):
        assert array is None or (np.array(array) == step).all()


def test_views_as_weights_and_gradients_at_any_step():
    views = [mx.contiguous, lambda x: mx.contiguous(x.T).T, lambda x: mx.repeat(x, 2, 1)[:, ::2]]
    opt, weight, table = uo.SGD(0.5, global_clip_norm=1e9), mx.zeros((3, 4)), mx.arange(12.0).reshape(3, 4)
    for view in views + views[:1]:
        for gradient in *(other(table) for other in views), mx.broadcast_to(table[1], (3, 4)):
            expected = np.array(weight) - 0.5 * np.array(gradient)
            weight = opt.apply_gradients(gradient, view(weight))
            assert np.array_equal(weight, expected)
            assert opt.global_norm == pytest.approx(np.linalg.norm(gradient))


@pytest.mark.parametrize("compiles", [False, True])
def test_the_path_of_a_gpu(compiles, monkeypatch):
    """No Numba, and no float64 for the counts and rates."""
    options = {"global_clip_norm": 0.5, "accumulate_steps": 2, "skip_nonfinite": True}
    expected = train(network(), uo.AdamW(uo.schedules.Cosine(0.01, 4), engine="reference", **options), 6)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    model, opt = network(), uo.AdamW(uo.schedules.Cosine(0.01, 4), **options)
    step = opt.compile(loss) if compiles else lambda model: train(model, opt, 1)
    for _ in range(6):
        step(model)
    assert compiles or opt.kernels_in_use == ["mx.compile"]
    assert_same_model(model, expected)
    assert opt.step_count == 3


def test_a_compiled_step_goes_on_while_compiling_is_off():
    opt, weight = uo.Momentum(1.0, 0.5), mx.zeros(2)
    step = opt.compile(mx.sum)
    try:
        for switch in mx.enable_compile, mx.disable_compile, mx.enable_compile:
            switch()
            weight, _ = step(weight)
    finally:
        mx.enable_compile()
    assert weight.tolist() == [-1 - 1.5 - 1.75] * 2


def test_without_a_cpp_compiler_there_is_one_warning_and_the_same_result():
    program = (
        "import mlx.core as mx, unifiedopt as uo; mx.set_default_device(mx.cpu); opt = uo.SGD(0.25)\n"
        "step = opt.compile(lambda w: w.real.sum())  # Numba takes no complex weights\n"
        "print(step(step(mx.ones(1, mx.complex64))[0])[0].item().real, *opt.kernels_in_use)"
    )
    run = subprocess.run([sys.executable, "-c", program], env=os.environ | {"PATH": ""}, capture_output=True, text=True)
    assert (run.stdout.split(), run.stderr.count("mx.compile cannot be used")) == (["0.5", "ops"], 1)


NATIVES = [
    "SGD(0.05, 0.8, 0.1, dampening=0.3)",
    "Adagrad(0.05, 1e-3)",
    "AdaDelta(0.5, 0.8, 1e-3)",
    "RMSprop(0.01, 0.8, 1e-3)",
    "Adam(cosine_decay(0.05, 6), (0.8, 0.9), 1e-3, bias_correction=True)",
    "AdamW(0.01, weight_decay=0.3)",
    "Adamax(0.05, eps=1e-3)",
    "Lion(0.01, weight_decay=0.3)",
    "Adafactor(0.5, weight_decay=0.3)",
    "Adafactor(0.05, relative_step=False)",
    "Muon(0.01)",
]


@pytest.mark.parametrize("call", NATIVES)
@pytest.mark.parametrize("before", [0, 3])
def test_a_run_is_taken_over(call, before):
    expected = train_natively(network(), eval(call, vars(optimizers).copy()), 6)
    native = eval(call, vars(optimizers).copy())
    model = train_natively(network(), native, before)
    opt = uo.from_native(native, model, engine="ops")
    assert opt.step_count == before
    assert_same_model(train(model, opt, 6 - before), expected)


def test_what_cannot_be_taken_over_is_refused():
    model, native = network(), optimizers.Adam(0.1)
    train_natively(model, native, 1)
    with pytest.raises(uo.InvalidValueError, match="knows no weights"):
        uo.from_native(native)
    with pytest.raises(uo.InvalidValueError, match="has state for 'layers"):
        uo.from_native(native, model.layers[0])
    for other in optimizers.Adafactor(beta_1=0.9), optimizers.MultiOptimizer([native]):
        with pytest.raises(uo.UnsupportedError, match="cannot take over"):
            uo.from_native(other, model)


def test_a_model_among_the_arguments_keeps_its_statistics_even_if_it_holds_the_weights():
    def of_whole(part, whole):
        return loss(whole)

    twin, native = network(), optimizers.SGD(0.1)
    for _ in range(2):
        native.update(twin.layers[4], nn.value_and_grad(twin.layers[4], lambda: loss(twin))()[1])
    model, opt = network(), uo.SGD(0.1)
    opt.compile(of_whole)(model.layers[4], model)
    opt.apply_gradients(opt.gradient(of_whole, model.layers[4], model))
    assert_same_model(model, twin)


def test_mlx_gradients_fit_a_module_with_an_attribute_named_params():
    model = nn.Module()
    model.params = [mx.ones(2), mx.ones(1)]
    _, gradients = nn.value_and_grad(model, lambda: (model.params[0] * model.params[1]).sum())()
    uo.SGD(0.5).apply_gradients(gradients, model)
    assert [array.tolist() for array in model.params] == [[0.5, 0.5], [0]]
