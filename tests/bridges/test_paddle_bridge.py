"""`as_paddle` beside Paddle's own optimizers, in a plain loop and in `paddle.Model.fit`."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import unifiedopt as uo

pytestmark = pytest.mark.backend("paddle")

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


@pytest.fixture(autouse=True)
def _import_paddle():
    global paddle
    import paddle


def network(**attributes):
    paddle.seed(0)
    first = paddle.nn.Linear(3, 4, weight_attr=paddle.ParamAttr(**attributes))
    return paddle.nn.Sequential(first, paddle.nn.Tanh(), paddle.nn.Linear(4, 2))


def loss_of(model):
    return (model(paddle.to_tensor(X)) - 1).square().mean()


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        optimizer.clear_grad()
        if scheduler:
            scheduler.step()
    return model


def assert_same(a, b, tolerance=1e-5):
    for ours, theirs in zip(a.parameters(), b.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance)


def elaborate(**options):
    groups = [uo.Group("2.bias", frozen=True), uo.Group("^0.w", uo.Momentum(0.05), learning_rate_multiplier=2)]
    rate = uo.schedules.Warmup(uo.schedules.Exponential(0.1, 2, 0.5), 3)
    return uo.AdamW(rate, exclude_from_weight_decay="bias", groups=groups, ema_decay=0.8, **options)


def test_groups_schedulers_and_set_lr():
    def run(make):
        model = network()
        own = {"params": model[0].parameters(), "learning_rate": 0.25, "weight_decay": 0.0, "beta1": 0.5}
        optimizer = make([own, {"params": model[2].parameters(), "beta1": 0.9}])
        train(model, optimizer, 2)
        optimizer.set_lr(0.03)
        train(model, optimizer, 2)
        optimizer.set_lr_scheduler(scheduler := paddle.optimizer.lr.StepDecay(0.2, 1, 0.5))
        return train(model, optimizer, 3, scheduler), optimizer.get_lr()

    ours, rate = run(uo.AdamW(0.1, weight_decay=0.3, like="paddle").as_paddle)
    theirs, their_rate = run(lambda groups: paddle.optimizer.AdamW(0.1, parameters=groups, weight_decay=0.3))
    assert_same(ours, theirs)
    assert rate == their_rate


def test_param_attr_rates_and_regularizers():
    ours, theirs = (network(learning_rate=0.5, regularizer=paddle.regularizer.L2Decay(0.4)) for _ in range(2))
    ours[2].bias.stop_gradient = theirs[2].bias.stop_gradient = True
    native = paddle.optimizer.Momentum(0.1, parameters=theirs.parameters(), weight_decay=0.1)
    bridge = uo.Momentum(0.1, weight_decay=0.1).as_paddle(ours.parameters())
    assert_same(train(ours, bridge, 4), train(theirs, native, 4))
    assert isinstance(bridge, paddle.optimizer.Optimizer)


@pytest.mark.parametrize("params", [lambda model: model, lambda model: model.named_parameters()])
def test_our_schedules_groups_patterns_and_averages(params):
    ours, expected, settings, direct = network(), network(), elaborate(), elaborate()
    bridge = settings.as_paddle(params(ours))
    for _ in range(6):
        direct.apply_gradients(direct.gradient(loss_of, expected))
    assert_same(train(ours, bridge, 6), expected, 0)
    np.testing.assert_equal(uo.to_numpy(settings.averages()), uo.to_numpy(direct.averages()))
    assert bridge.get_lr() == direct.learning_rate_at(6)


def test_chained_named_parameters_that_repeat_names_are_all_trained():
    ours, theirs = network(), network()
    bridge = uo.SGD(0.1).as_paddle(itertools.chain(ours[0].named_parameters(), ours[2].named_parameters()))
    assert_same(train(ours, bridge, 2), train(theirs, paddle.optimizer.SGD(0.1, theirs.parameters()), 2))


def test_a_rate_set_by_hand_scales_our_schedule_and_groups():
    def settings(scale):
        return uo.SGD(uo.schedules.Exponential(0.1 * scale, 1, 0.5), groups=[uo.Group("bias", learning_rate=scale / 8)])

    ours, expected = network(), network()
    bridge = settings(1).as_paddle(ours)
    bridge.set_lr(0.2)
    assert_same(train(ours, bridge, 3), train(expected, settings(2).as_paddle(expected), 3), 0)


@pytest.mark.parametrize("rates", list(itertools.permutations([0.1, uo.schedules.Cosine(0.1, 9)])))
def test_a_rate_set_by_hand_is_in_the_state_dict(rates):
    bridge, resumed, other = (uo.SGD(rate).as_paddle(network()) for rate in (rates[0], *rates))
    bridge.unified.state_dict()
    bridge.set_lr(0.03)
    loaded = uo.SGD()
    loaded.load_state_dict(bridge.unified.state_dict())
    assert loaded.learning_rate_at(0) == loaded.as_paddle(network()).get_lr() == pytest.approx(0.03)
    resumed.set_state_dict(bridge.state_dict())
    assert resumed.get_lr() == pytest.approx(0.03)
    with pytest.raises(uo.InvalidValueError, match="have a schedule,"):
        other.set_state_dict(bridge.state_dict())


def test_a_rate_set_on_the_optimizer_itself():
    ours, theirs, settings = network(), network(), uo.SGD(0.1)
    bridge = settings.as_paddle(ours)
    settings.learning_rate = 0.3
    assert_same(train(ours, bridge, 2), train(theirs, paddle.optimizer.SGD(0.3, theirs.parameters()), 2))


@pytest.mark.parametrize("method", ["step", "minimize"])
def test_grad_scaler_skips_an_overflow(method, monkeypatch):
    # Paddle turns its scaler off on the CPU, though it has the kernels.
    tracer = SimpleNamespace(_expected_place=SimpleNamespace(is_gpu_place=lambda: True))
    monkeypatch.setattr(paddle.amp.grad_scaler, "_dygraph_tracer", lambda: tracer)
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")
    ours, theirs, settings = network(), network(), uo.Adam(0.1)
    bridge, scaler = settings.as_paddle(ours), paddle.amp.GradScaler(decr_every_n_nan_or_inf=2)
    for step in range(4):
        (scaled := scaler.scale(loss_of(ours) * (np.inf if step == 1 else 1))).backward()
        if method == "step":
            scaler.step(bridge)
            scaler.update()
        else:
            scaler.minimize(bridge, scaled)
        bridge.clear_grad()
    assert_same(ours, train(theirs, paddle.optimizer.Adam(0.1, parameters=theirs.parameters()), 3))
    assert settings.step_count == 3


def test_sparse_embedding():
    def run(make):
        paddle.seed(0)
        table = paddle.nn.Embedding(5, 2, sparse=True)
        optimizer = make(table.parameters())
        for ids in [0, 2, 0], [1]:
            table(paddle.to_tensor(ids)).square().sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return table

    assert_same(run(uo.SGD(0.1).as_paddle), run(lambda params: paddle.optimizer.SGD(0.1, params)))


def fitted(make, epochs, resume=None, callbacks=None):
    model = paddle.Model(network())
    model.prepare(make(model.network), paddle.nn.MSELoss())
    if resume:
        model.load(str(resume))
    data = paddle.io.TensorDataset([paddle.to_tensor(X), paddle.ones([8, 2])])
    model.fit(data, callbacks and data, batch_size=3, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return model


def test_fit_save_and_load_with_paddles_scheduler(tmp_path):
    def ours(network):
        bridge = uo.Adam().as_paddle(network)
        bridge.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.1, 2, 0.5))
        return bridge

    fitted(ours, 1).save(str(tmp_path / "half"))
    theirs = fitted(
        lambda n: paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.1, 2, 0.5), parameters=n.parameters()), 2
    )
    assert_same(fitted(ours, 1, tmp_path / "half"), theirs)


def test_fit_resumes_exactly_in_the_middle_of_an_accumulation(tmp_path):
    fitted(elaborate(accumulate_steps=2).as_paddle, 1).save(str(tmp_path / "half"))
    resumed, unbroken = elaborate(accumulate_steps=2), elaborate(accumulate_steps=2)
    assert_same(fitted(resumed.as_paddle, 2, tmp_path / "half"), fitted(unbroken.as_paddle, 3), 0)
    np.testing.assert_equal(uo.to_numpy(resumed.averages()), uo.to_numpy(unbroken.averages()))


def test_reduce_lr_on_plateau():
    callback = paddle.callbacks.ReduceLROnPlateau(patience=1, min_delta=9.0, verbose=0)
    ours = fitted(uo.SGD(0.1).as_paddle, 4, callbacks=[callback])
    # Paddle's own optimizers miss what this callback sets, so they get the same rates from a scheduler.
    rates = paddle.optimizer.lr.PiecewiseDecay([6, 9], [0.1, 0.01, 0.001])
    assert_same(ours, fitted(lambda network: paddle.optimizer.SGD(rates, network.parameters()), 4))


def test_refusals_change_nothing():
    model, expected = network(), network()
    bridge = uo.Adam(0.1).as_paddle(model)
    train(model, bridge, 2)
    misshapen = bridge.state_dict() | {"3.m": paddle.zeros([1])}
    misshapen["unifiedopt"]["counters"] = [9, 0, 0]
    for call, message in [
        (lambda: bridge.set_state_dict(misshapen), "must have shape"),
        (lambda: bridge.set_state_dict(uo.SGD().as_paddle(network()).state_dict()), "SGD over 4 weights"),
        (lambda: bridge.set_state_dict({"linear_0.w_0_moment1_0": paddle.zeros([1])}), "from_native"),
        (lambda: bridge.set_lr(-1.0), "learning rate must be"),
        (lambda: elaborate().as_paddle(network()).set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.1, 2)), "already"),
        (lambda: uo.SGD().as_paddle(network(regularizer=paddle.regularizer.L1Decay(0.1))), "regularizer"),
        (lambda: uo.SGD(global_clip_norm=1.0).as_paddle(network(need_clip=False)), "need_clip"),
        (lambda: uo.SGD().as_paddle([{"params": network(), "grad_clip": 1.0}]), "clip_norm"),
        (lambda: uo.SGD().as_paddle([{"params": expected}, {"params": expected[0]}]), "more than one"),
        (lambda: uo.SGD().as_paddle(None), "params must be"),
    ]:
        with pytest.raises(uo.UnifiedOptError, match=message):
            call()
    native = paddle.optimizer.Adam(0.1, parameters=expected.parameters())
    assert_same(train(model, bridge, 2), train(expected, native, 4))
    assert bridge.unified.step_count == 4


def test_lazy_mode_leaves_dense_gradients_alone_and_a_groups_multiplier_counts():
    def run(make, **rate):
        weight = paddle.create_parameter([2], "float32", default_initializer=paddle.nn.initializer.Constant(0.0))
        optimizer = make([{"params": [weight], "lazy_mode": True, **rate}])
        for gradient in [1.0, 1.0], [1.0, 0.0]:
            (weight * paddle.to_tensor(gradient)).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return weight.numpy()

    ours = run(uo.Adam(0.1).as_paddle, learning_rate_multiplier=0.5)
    np.testing.assert_allclose(ours, run(lambda g: paddle.optimizer.Adam(0.1, parameters=g), learning_rate=0.5), 1e-4)


@pytest.mark.parametrize("where", ["ParamAttr", "group"])
def test_a_multiplier_is_applied_once_however_often_the_run_is_resumed(where, tmp_path):
    attribute = paddle.ParamAttr(learning_rate=0.25 if where == "ParamAttr" else 1.0)
    layer, opt = paddle.nn.Linear(1, 1, attribute, bias_attr=False), uo.SGD(1.0)
    for _ in range(3):
        bridge = opt.as_paddle(layer if where == "ParamAttr" else [{"params": layer, "learning_rate": 0.25}])
        before = layer.weight.item()
        bridge.clear_grad()
        layer.weight.sum().backward()
        bridge.step()
        assert before - layer.weight.item() == pytest.approx(0.25, 1e-5)
        uo.save(tmp_path / "run", bridge.unified, layer)
        opt = uo.load(tmp_path / "run", into=layer)[0]


@pytest.mark.parametrize("bridged", [False, True])
def test_gradients_that_fleet_moves_to_main_grad(bridged):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

    layer, opt = paddle.nn.Linear(2, 1), uo.SGD(0.5)
    wrapped, start = MixPrecisionLayer(layer, "float16"), layer.weight.numpy().copy()
    if bridged:
        wrapped(paddle.full([1, 2], 2.0)).sum().backward()
        opt.as_paddle(layer).step()
    for _ in range(0 if bridged else 2):
        opt.apply_gradients(opt.gradient(wrapped(paddle.ones([1, 2])).sum(), layer))
    np.testing.assert_allclose(layer.weight.numpy(), start - 1, atol=1e-6)


def test_the_state_dict_has_the_averages_of_running_statistics():
    layer, twin = paddle.nn.BatchNorm1D(2), paddle.nn.BatchNorm1D(2)
    bridge, resumed = (uo.SGD(ema_decay=0.5).as_paddle(one) for one in (layer, twin))
    for scale in 1.0, 2.0:
        layer(scale * paddle.arange(6.0, dtype="float32").reshape([3, 2])).sum().backward()
        bridge.step()
    resumed.set_state_dict(bridge.state_dict())
    np.testing.assert_equal(*(uo.to_numpy(one.unified.averages()) for one in (resumed, bridge)))
    assert "_mean" in resumed.unified.averages()


def test_a_slot_that_the_state_dict_has_lent_can_get_other_memory():
    models = network(), network()
    bridges = [uo.Adam(0.1).as_paddle(model) for model in models]
    for model, bridge in zip(models, bridges):
        train(model, bridge, 2)
    slot = bridges[0].state_dict()["0.m"]
    slot.data = paddle.zeros_like(slot)
    bridges[1].state_dict()["0.m"].zero_()
    assert_same(*(train(model, bridge, 2) for model, bridge in zip(models, bridges)), tolerance=0)
