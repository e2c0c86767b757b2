"""A torch.nn.Module as the weights. Patterns see the names of `named_parameters()`."""

import torch

import unifiedopt as uo

torch.manual_seed(0)
x = torch.randn(256, 4)
y = x[:, :1] * x[:, 1:2]
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def loss(model, x, y):
    return torch.nn.functional.mse_loss(model(x), y)


opt = uo.AdamW(0.03, exclude_from_weight_decay="bias")
for step in range(101):
    pairs = opt.gradient(loss, model, x, y)  # no zero_grad is needed
    opt.apply_gradients(pairs)
    if step % 25 == 0:
        print(f"step {step:3}  loss {pairs.loss.item():.4f}")
