"""`as_torch` in Lightning and in the Hugging Face Trainer: a run that is stopped and resumed equals torch's own."""

import pytest

import unifiedopt as uo

pytestmark = pytest.mark.backend("torch")


def decay_groups(model):
    named = list(model.named_parameters())
    return [
        {"params": [p for name, p in named if "bias" not in name]},
        {"params": [p for name, p in named if "bias" in name], "weight_decay": 0.0},
    ]


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning(tmp_path):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.make = torch.nn.Linear(3, 2).double(), make

        def training_step(self, batch):
            return (self.layer(batch) - 1).square().mean()

        def configure_optimizers(self):
            optimizer = self.make(self)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    batches = torch.utils.data.DataLoader(torch.linspace(-1, 2, 24).double().reshape(8, 3), batch_size=2)

    def fit(make, epochs, resume=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(
            max_epochs=epochs, accelerator="cpu", gradient_clip_val=0.5, accumulate_grad_batches=2, **quiet
        )
        trainer.fit(Module(make), batches, ckpt_path=resume, weights_only=True)
        return trainer

    def settings():
        return uo.AdamW(weight_decay=0.3, exclude_from_weight_decay="bias", ema_decay=0.5)

    fit(settings().as_torch, 2).save_checkpoint(tmp_path / "half.ckpt")
    resumed, unbroken = settings(), settings()
    ours = fit(resumed.as_torch, 4, tmp_path / "half.ckpt")
    theirs = fit(lambda module: torch.optim.AdamW(decay_groups(module), weight_decay=0.3), 4)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-11, atol=1e-11)
    fit(unbroken.as_torch, 4)
    torch.testing.assert_close(resumed.averages(), unbroken.averages(), rtol=0, atol=0)
    assert resumed.step_count == 8


def test_hugging_face_trainer(tmp_path):
    import torch
    import transformers

    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    logs = {}
    texts = torch.randint(16, (12, 6), generator=torch.Generator().manual_seed(0))

    def train(make, folder, resume=None, **arguments):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).double()
        arguments = transformers.TrainingArguments(
            tmp_path / folder, max_steps=6, per_device_train_batch_size=2, save_steps=3, logging_steps=1,
            use_cpu=True, report_to=[], disable_tqdm=True, **arguments,
        )  # fmt: skip
        data = [{"input_ids": text, "labels": text} for text in texts]
        given = {"optimizer_cls_and_kwargs": make} if type(make) is tuple else {"optimizers": (make(model), None)}
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **given)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-3"))
        logs[folder] = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
        return model.state_dict()

    def ours(rate):
        return uo.AdamW(rate, epsilon=1e-4, weight_decay=0.3, exclude_from_weight_decay="bias").as_torch

    expected = train(
        lambda model: torch.optim.AdamW(decay_groups(model), 0.02, eps=1e-4, weight_decay=0.3), "native", warmup_steps=2
    )
    runs = [
        train(ours(0.02), "first", warmup_steps=2),
        train(ours(0.02), "second", "first", warmup_steps=2),
        train(ours(lambda step: 0.02 * min(step / 2, (6 - step) / 4)), "scheduled", lr_scheduler_type="constant"),
        train(
            ours(lambda step: 0.02 * min(step / 2, (6 - step) / 4)), "again", "scheduled", lr_scheduler_type="constant"
        ),
    ]
    for weights in runs:
        torch.testing.assert_close(weights, expected, rtol=1e-7, atol=1e-7)  # the model's loss is float32

    schedule = uo.schedules.Cosine(0.02, 6, warmup_steps=2)
    train(ours(schedule), "logged", lr_scheduler_type="constant")
    assert logs["logged"] == pytest.approx(schedule(range(6)))

    import unifiedopt.dropin.torch as optim

    theirs, drop_in = ((module.AdamW, {"lr": 0.02, "eps": 1e-4}) for module in (torch.optim, optim))
    expected = train(theirs, "torch")
    for weights in train(drop_in, "resumed", "torch"), train(drop_in, "drop-in"), train(theirs, "back", "drop-in"):
        torch.testing.assert_close(weights, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_lightnings_command_line_makes_the_drop_in(name):
    import torch
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    arguments = [f"--optimizer=unifiedopt.dropin.torch.{name}", "--optimizer.lr=0.5", "--optimizer.betas=[0.5,0.75]"]
    optimizer = LightningCLI(BoringModel, run=False, args=arguments).model.configure_optimizers()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert (type(optimizer.unified).__name__, optimizer.unified.learning_rate, optimizer.unified.beta_2) == (
        name,
        0.5,
        0.75,
    )
