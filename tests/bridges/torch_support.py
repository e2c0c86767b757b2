"""A small torch model, and ways to train and compare it."""

import io

import unifiedopt as uo


def network(dtype="float64"):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers).to(getattr(torch, dtype))


def loss_of(model, step):
    import torch

    x = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
    return (model(x.to(next(model.parameters()).dtype)) - 1).square().mean()


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step(*[1.0] * (type(scheduler).__name__ == "ReduceLROnPlateau"))
    return model


def train_directly(model, optimizer, steps):
    for step in steps:
        optimizer.apply_gradients(optimizer.gradient(loss_of, model, step))
    return model


def assert_same(a, b, tolerance=1e-12):
    import torch

    torch.testing.assert_close(list(a.parameters()), list(b.parameters()), rtol=tolerance, atol=tolerance)


def through_a_file(value):
    import torch

    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def two_groups(model):
    return [{"params": model[0].parameters(), "lr": 0.02, "weight_decay": 0.0}, {"params": model[2].parameters()}]


def elaborate(**options):
    groups = [uo.Group("2.bias", frozen=True), uo.Group("^0.w", uo.Momentum(0.05), learning_rate_multiplier=2)]
    rate = uo.schedules.Warmup(uo.schedules.Exponential(0.1, 2, 0.5), 3)
    return uo.AdamW(
        rate, exclude_from_weight_decay="bias", groups=groups, ema_decay=0.8, global_clip_norm=0.5, **options
    )
