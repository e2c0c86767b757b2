"""No evaluation or checkpoint takes schedule-free's training weights y for its evaluation weights x in silence."""

import copy
import pickle

import numpy as np
import pytest
from torch_support import assert_same, loss_of, network, through_a_file, train, train_directly

import unifiedopt as uo

pytestmark = pytest.mark.filterwarnings("error::unifiedopt.UnifiedOptWarning")
on_torch = pytest.mark.backend("torch")


def free(**options):
    return uo.ScheduleFreeAdamW(0.05, warmup_steps=2, engine="ops", **options)


def trained(steps, dtype="float64", **options):
    """Models that hold y and x after these steps, reached without a bridge."""
    model, opt = network(dtype), free(**options)
    train_directly(model, opt, range(steps))
    with opt.averaged(model):
        x = copy.deepcopy(model)
    return model, x


def begun(steps=4, dtype="float64", **options):
    model = network(dtype)
    bridge = free(**options).as_torch(model)
    return train(model, bridge, range(steps)), bridge


@on_torch
def test_the_modes_are_those_of_the_authors_package():
    import schedulefree
    import torch

    ours, theirs = network(), network()
    pairs = [(ours, free().as_torch(list(ours.parameters())))]
    pairs += [(theirs, schedulefree.AdamWScheduleFree(theirs.parameters(), 0.05, warmup_steps=2))]
    for steps in range(3), range(3, 6):
        for model, optimizer in pairs:
            optimizer.train()
            train(model, optimizer, steps)
            optimizer.eval()
            optimizer.eval()
            assert optimizer.param_groups[0]["train_mode"] is False
        assert_same(ours, theirs)
        with pytest.raises(uo.UnsupportedError, match="eval mode"):
            pairs[0][1].step()
        with pytest.raises(uo.UnsupportedError, match="eval mode"):
            train_directly(ours, pairs[0][1].unified, [0])
        for model, optimizer in pairs:  # an edit of x holds
            with torch.no_grad():
                model[0].weight.mul_(0.5)
            optimizer.train()
        assert_same(ours, theirs)


@on_torch
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("bfloat16", {}),
        ("bfloat16", {"state_bits": 8}),
        ("float64", {"groups": [uo.Group("^0", uo.Adam())]}),
    ],
)
def test_the_models_mode_gives_x_and_changes_no_bit_of_the_run(dtype, options):
    model, bridge = begun(4, dtype, **options)
    y, x = trained(4, dtype, **options)
    assert not (x[2].weight == y[2].weight).all()
    assert_same(model.eval(), x, 0)
    with bridge.unified.averaged(model):
        assert_same(model, x, 0)
    with pytest.raises(uo.UnsupportedError, match="model was evaluated"):
        bridge.step()
    assert_same(train(model.train(), bridge, range(4, 7)), trained(7, dtype, **options)[0], 0)


@on_torch
def test_a_generator_leads_to_its_model_even_after_the_optimizer_is_gone():
    model = network()
    train(model, free().as_torch(model.parameters()), range(4))
    assert_same(model.eval(), trained(4)[1], 0)


@on_torch
def test_a_part_that_stays_in_eval_mode_is_trained():
    model = network()
    bridge = free().as_torch([{"params": model[0].parameters()}, {"params": model[2].parameters()}])
    for step in range(4):
        model.train()[0].eval()
        train(model, bridge, [step])
    assert_same(model.eval(), trained(4)[1], 0)


@on_torch
def test_a_part_that_holds_all_the_weights_is_followed_too():
    import torch

    model = network()
    outer = torch.nn.Sequential(torch.nn.Dropout(), model)
    bridge = free().as_torch(outer)
    for step in range(4):
        train(model.eval().train(), bridge, [step])
    assert (model.state_dict()["0.weight"] == trained(4)[1][0].weight).all()
    assert_same(model.train(), trained(4)[0], 0)
    assert_same(model.eval(), trained(4)[1], 0)
    outer.train()
    assert_same(model, trained(4)[0], 0)


@on_torch
def test_weights_loaded_in_eval_mode_outlast_a_change_of_mode():
    model, _ = begun()
    model.eval().load_state_dict(network().state_dict())
    with pytest.warns(uo.UnifiedOptWarning, match="have changed"):
        assert_same(model.train().eval(), network(), 0)


@on_torch
def test_a_copy_of_the_optimizer_tells_that_it_has_no_model():
    with pytest.warns(uo.UnifiedOptWarning, match="copy holds"):
        model, bridge = copy.deepcopy(begun())
    with pytest.warns(uo.UnifiedOptWarning, match="cannot see when"):
        assert_same(train(model, bridge, [4]), trained(5)[0], 0)


@on_torch
def test_what_cannot_be_followed_is_told():
    model = network()
    bridge = free().as_torch(list(model.parameters()))
    with pytest.warns(uo.UnifiedOptWarning, match="cannot see when"):
        train(model, bridge, range(3))
    with pytest.warns(uo.UnifiedOptWarning, match="holds schedule-free's training weights"):
        bridge.state_dict()
    for save in lambda model: model.state_dict(), pickle.dumps:
        with pytest.warns(uo.UnifiedOptWarning, match="holds schedule-free's training weights"):
            save(begun()[0])


@on_torch
def test_weights_from_elsewhere_are_left_alone():
    import torch

    model, _ = begun()
    model.load_state_dict(network().state_dict())
    with pytest.warns(uo.UnifiedOptWarning, match="have changed"):
        assert_same(model.eval(), network(), 0)

    model, _ = begun()
    model.eval().load_state_dict(network().state_dict())
    expected = network()
    for one in model, expected:
        train(one.train(), torch.optim.SGD(one.parameters(), 0.1), range(2))
    with pytest.warns(uo.UnifiedOptWarning, match="have changed"):
        assert_same(model.eval(), expected, 0)


@on_torch
def test_a_copy_of_the_model_is_plain():
    model, _ = begun()
    with pytest.warns(uo.UnifiedOptWarning, match="copy holds schedule-free's training weights"):
        twin = copy.deepcopy(model)
    assert_same(twin.eval(), trained(4)[0], 0)
    assert model.training
    assert not twin.training
    assert b"unifiedopt" not in pickle.dumps(model.eval())


@on_torch
@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("way", ["optimizer", "model", "block", "model alone"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_was_saved_with_x_resumes_exactly(way, model_first, dtype):
    import contextlib

    model, bridge = begun(4, dtype)
    {"optimizer": bridge.eval, "model": model.eval}.get(way, bool)()
    with contextlib.nullcontext() if way in ("optimizer", "model") else bridge.unified.averaged(model):
        saved = through_a_file([model.state_dict(), bridge.state_dict()])
    saved[1] = through_a_file(bridge.state_dict()) if way == "model alone" else saved[1]
    assert (saved[0]["0.weight"] == trained(4, dtype)[1][0].weight).all()

    model, bridge = begun(1, dtype)
    loads = list(zip((model, bridge), saved))
    for part, state in loads if model_first else reversed(loads):
        part.load_state_dict(state)
    if way == "optimizer" or not model_first:
        with pytest.raises(uo.UnsupportedError, match=r"train\(\)"):
            train(model, bridge, [4])
        bridge.train()
    assert_same(train(model, bridge, range(4, 7)), trained(7, dtype)[0], 0)


@on_torch
def test_other_rules_have_modes_that_do_nothing():
    model, expected = network(), network()
    bridge = uo.AdamW(0.1, ema_decay=0.5, engine="ops").as_torch(model)
    train(model, bridge, range(2))
    bridge.eval()
    assert "train" not in vars(model)
    assert_same(train(model, bridge, [2]), train_directly(expected, uo.AdamW(0.1, engine="ops"), range(3)), 0)


@on_torch
def test_uo_save_holds_y_in_both_modes(tmp_path):
    import torch

    model, bridge = begun()
    bridge.eval()
    uo.save(tmp_path / "run", bridge.unified, model, example=torch.ones(1, 3).double())
    assert_same(model, trained(4)[1], 0)
    opt, resumed = uo.load(tmp_path / "run", network(), evaluation=False)
    assert_same(train(resumed, opt.as_torch(resumed), range(4, 7)), trained(7)[0], 0)
    assert_same(uo.load(tmp_path / "run", network(), evaluation=True)[1], trained(4)[1], 0)
    with pytest.raises(uo.UnsupportedError, match="eval mode"):
        uo.load(tmp_path / "run", model, optimizer=bridge.unified)


def two_steps(opt):
    """With a rate of 1, z goes 0, -1, -3, so x is -2 and y is -2.1."""
    weights = uo.variables({name: np.zeros(2, "float32") for name in "ab"})
    for size in 1, 2:
        weights = opt.apply_gradients({name: uo.tensor(np.full(2, size, "float32")) for name in "ab"}, weights)
    return weights


def firsts(weights):
    return pytest.approx([float(one[0]) for one in uo.to_numpy(weights).values()])


def test_uo_load_says_which_weights_it_gives(backend, tmp_path):
    opt, path = uo.ScheduleFreeSGD(engine="ops"), tmp_path / "run"
    weights = two_steps(opt)
    with opt.averaged(weights) as averaged:
        if averaged["a"] is weights["a"]:
            with pytest.raises(uo.UnsupportedError, match="evaluation=True"):
                uo.save(path, opt, averaged)
    uo.save(path, opt, weights)
    with pytest.warns(uo.UnifiedOptWarning, match="training weights"):
        assert firsts(uo.load(path)[1]) == [-2.1, -2.1]
    assert firsts(uo.load(path, optimizer=uo.ScheduleFreeSGD())[1]) == [-2.1, -2.1]
    loaded, x = uo.load(path, evaluation=True)
    assert firsts(x) == [-2, -2]
    with loaded.averaged(x) as again:
        assert firsts(again) == [-2, -2]
    with pytest.raises(uo.InvalidValueError, match="set momentum after"):
        uo.load(path, evaluation=True, momentum=0.5)


def test_uo_load_gives_a_moving_average_too(tmp_path):
    for opt in uo.SGD(1.0, ema_decay=0.5, engine="ops"), uo.SGD(1.0, engine="ops"):
        uo.save(tmp_path / str(opt.ema_decay), opt, two_steps(opt))
    assert firsts(uo.load(tmp_path / "0.5", evaluation=True)[1]) == [-1.75, -1.75]
    with pytest.raises(uo.UnsupportedError, match="no moving averages"):
        uo.load(tmp_path / "None", evaluation=True)


def test_blocks_nest_over_other_weights():
    opt = uo.ScheduleFreeSGD(engine="ops")
    weights = two_steps(opt)
    opt.state_bits = 16
    with opt.averaged({"a": weights["a"]}):
        assert firsts(weights) == [-2, -2.1]
        with opt.averaged(weights), opt.averaged(weights):
            assert firsts(weights) == [-2, -2]
        assert firsts(weights) == [-2, -2.1]
    assert firsts(weights) == [-2.1, -2.1]


@on_torch
@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
@pytest.mark.parametrize("validates", [True, False])
def test_lightning_validates_and_saves_x(validates, tmp_path):
    import lightning
    import torch

    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return loss_of(self.net, self.global_step)

        def validation_step(self, batch):
            seen.append(copy.deepcopy(self.net))

        def configure_optimizers(self):
            return free().as_torch(list(self.parameters()))

    def fit(epochs, resume=None):
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", accumulate_grad_batches=2, logger=False, enable_progress_bar=False,
            enable_model_summary=False, num_sanity_val_steps=0, limit_val_batches=int(validates),
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / str(epochs)),
        )  # fmt: skip
        batches = torch.utils.data.DataLoader(range(6))
        trainer.fit(Module(), batches, batches, ckpt_path=resume, weights_only=True)
        return trainer.checkpoint_callback.best_model_path

    path = fit(3, fit(2))
    assert_same(Module.load_from_checkpoint(path, weights_only=True).net, trained(9)[1], 0)
    assert len(seen) == 3 * validates
    for epoch, model in enumerate(seen, 1):
        assert_same(model, trained(3 * epoch)[1], 0)


@on_torch
def test_the_hugging_face_trainer_saves_x(tmp_path):
    import torch
    import transformers
    from safetensors.torch import load_file

    import unifiedopt.dropin.torch as optim

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            return {"loss": (self.net(x) - labels).square().mean()}

    data = [{"x": x, "labels": x[:2]} for x in torch.linspace(-1, 2, 36).double().reshape(12, 3)]

    def run(folder, resume=None, drop_in=None, **more):
        arguments = transformers.TrainingArguments(
            tmp_path / folder, max_steps=6, per_device_train_batch_size=2, use_cpu=True, report_to=[],
            disable_tqdm=True, lr_scheduler_type="constant", save_steps=3, **more,
        )  # fmt: skip
        model = Model()
        given = (
            {"optimizer_cls_and_kwargs": drop_in}
            if drop_in
            else {"optimizers": (free().as_torch([*model.parameters()]), None)}
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, **given)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-3"))
        if drop_in and drop_in[0] is not optim.AdamWScheduleFree:
            trainer.optimizer.eval()
        trainer.save_model()
        return load_file(tmp_path / folder / "model.safetensors")

    import schedulefree

    arguments = {"lr": 0.05, "warmup_steps": 2}
    expected, first = run("theirs", drop_in=(schedulefree.AdamWScheduleFree, arguments)), run("first")
    torch.testing.assert_close(first, expected, rtol=1e-12, atol=1e-12)
    for other in run("resumed", "first"), run("evaluated", eval_strategy="steps", eval_steps=2, save_strategy="no"):
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    drop_in = optim.AdamWScheduleFree, arguments | {"engine": "ops"}
    torch.testing.assert_close(run("drop-in", "theirs", drop_in), expected, rtol=1e-12, atol=1e-12)


@on_torch
def test_accelerate_resumes_from_eval_mode(tmp_path):
    import accelerate

    def prepared():
        accelerator, model = accelerate.Accelerator(cpu=True), network()
        return accelerator, *accelerator.prepare(model, free().as_torch(model))

    accelerator, model, optimizer = prepared()
    train(model, optimizer, range(4))
    optimizer.eval()
    accelerator.save_state(tmp_path)
    accelerator, model, optimizer = prepared()
    accelerator.load_state(tmp_path)
    assert_same(model, trained(4)[1], 0)
    optimizer.train()
    assert_same(train(model, optimizer, range(4, 7)), trained(7)[0], 0)


@pytest.mark.backend("paddle")
@pytest.mark.parametrize("evaluates", [True, False])
def test_paddles_fit_evaluates_and_saves_x(evaluates, tmp_path):
    import paddle
    from paddle_support import network, values

    data = paddle.io.TensorDataset(
        [paddle.linspace(-1, 2, 18, "float64").reshape([6, 3]), paddle.ones([6, 2], "float64")]
    )

    def fit(epochs, resume=None):
        model = paddle.Model(layer := network())
        model.prepare(free().as_paddle(layer), paddle.nn.MSELoss())
        if resume:
            model.load(resume)
        model.fit(data, data if evaluates else None, 2, epochs, shuffle=False, verbose=0, save_dir=str(tmp_path))
        return model

    expected, opt = network(), free()
    for x, y in [(data.tensors[0][i : i + 2], data.tensors[1][i : i + 2]) for i in (0, 2, 4)] * 3:
        opt.apply_gradients(opt.gradient((expected(x) - y).square().mean(), expected))
    fit(2)
    model = fit(1, str(tmp_path / "final"))
    with opt.averaged(expected):
        saved = [weight.numpy() for weight in paddle.load(str(tmp_path / "final.pdparams")).values()]
        for got, wanted in zip(saved, values(expected)):
            np.testing.assert_allclose(got, wanted, 1e-12)
        loss = float((expected(data.tensors[0]) - 1).square().mean())
    model.network.train()
    assert model.evaluate(data, 6, verbose=0)["loss"] == pytest.approx([loss], rel=1e-6)


@pytest.mark.backend("paddle")
def test_paddles_export_of_y_is_told(tmp_path):
    import paddle
    from paddle_support import network, train

    train(layer := network(), free().as_paddle(layer), range(3))
    with pytest.warns(uo.UnifiedOptWarning, match="holds schedule-free's training weights"):
        paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([1, 3], "float64")])
