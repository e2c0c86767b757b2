"""`GradScaler` leaves the unscaling and the skipping to the bridge, except where other code counts on its own."""

import math

import pytest
from torch_support import assert_same, loss_of, network

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(autouse=True)
def _import_torch():
    global torch
    import torch


def scaled_run(make, before_step=lambda scaler, optimizer, model: None, wrap=lambda optimizer: optimizer):
    model, scaler = network("float32"), torch.amp.GradScaler("cpu", growth_interval=1)
    optimizer = wrap(make(model.parameters()))
    for step in range(7):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * (math.inf if step == 3 else 1)).backward()
        before_step(scaler, optimizer, model)
        scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize("engine", ["auto", "native", "ops", "reference"])
def test_a_scale_that_changes_within_a_window(engine):
    options = {"accumulate_steps": 2, "global_clip_norm": 0.5, "engine": engine}
    settings, plain, wanted = uo.Momentum(0.1, **options), uo.Momentum(0.1, **options), network("float32")
    model = scaled_run(settings.as_torch)
    for step in 0, 1, 2, 4, 5, 6:
        plain.apply_gradients(plain.gradient(loss_of, wanted, step))
    assert_same(model, wanted, 1e-6)
    assert (settings.step_count, settings.skipped_steps) == (3, 1)
    assert settings.global_norm == pytest.approx(plain.global_norm)


def test_the_drop_in_takes_the_scale_under_a_scheduler():
    from unifiedopt.dropin import torch as dropin

    def scheduled(optimizer):
        made.append(torch.optim.lr_scheduler.StepLR(optimizer, 1))
        return optimizer

    made = []
    ours, theirs = (scaled_run(module.SGD, wrap=scheduled) for module in (dropin, torch.optim))
    assert_same(ours, theirs, 1e-6)
    assert made[0].optimizer.unified.skipped_steps == 1


def test_after_the_users_own_unscaling():
    def clip(scaler, optimizer, model):
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    assert_same(scaled_run(uo.SGD(0.1).as_torch, clip), scaled_run(lambda p: torch.optim.SGD(p, 0.1), clip), 1e-6)


def test_hooks_and_wrappers_see_unscaled_gradients():
    class Forwarding:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def __getattr__(self, name):
            return getattr(self.optimizer, name)

    def hooked(optimizer):
        weights = optimizer.param_groups[0]["params"]
        optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(weights, 0.1))
        return optimizer

    for wrap in Forwarding, hooked:
        ours, theirs = (
            scaled_run(make, wrap=wrap) for make in (uo.SGD(0.1).as_torch, lambda p: torch.optim.SGD(p, 0.1))
        )
        assert_same(ours, theirs, 1e-6)


def test_accelerate_still_learns_of_an_overflow():
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    def run(make):
        model, scaler, skipped = network("float32"), torch.amp.GradScaler("cpu"), []
        optimizer = AcceleratedOptimizer(make(model.parameters()), False, scaler)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (math.inf if step == 1 else 1)).backward()
            optimizer.step()
            skipped.append(optimizer.step_was_skipped)
        assert skipped == [False, True, False]
        return model

    Accelerator(cpu=True)
    assert_same(run(uo.SGD(0.1).as_torch), run(lambda p: torch.optim.SGD(p, 0.1)), 1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_still_clips():
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Module(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            self.model, self.make = network("float32"), make

        def training_step(self, step):
            with torch.autocast("cpu", enabled=False):
                return loss_of(self.model, int(step)) * (math.inf if step == 1 else 1)

        def configure_optimizers(self):
            return self.make(self.parameters())

    def fit(make):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        plugin, module = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")), Module(make)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, plugins=plugin, gradient_clip_val=0.3, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(range(4)))
        return module

    settings = uo.SGD(0.1)
    assert_same(fit(settings.as_torch), fit(lambda p: torch.optim.SGD(p, 0.1)), 1e-6)
    assert (settings.step_count, settings.skipped_steps) == (3, 1)
