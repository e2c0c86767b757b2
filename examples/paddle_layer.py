"""A paddle.nn.Layer as the weights. Patterns see the names of `named_parameters()`."""

import paddle

import unifiedopt as uo

paddle.seed(0)
x = paddle.randn([256, 4])
y = x[:, :1] * x[:, 1:2]
model = paddle.nn.Sequential(paddle.nn.Linear(4, 32), paddle.nn.Tanh(), paddle.nn.Linear(32, 1))


def loss(model, x, y):
    return paddle.nn.functional.mse_loss(model(x), y)


opt = uo.AdamW(0.03, exclude_from_weight_decay="bias")
for step in range(101):
    pairs = opt.gradient(loss, model, x, y)  # no clear_grad is needed
    opt.apply_gradients(pairs)
    if step % 25 == 0:
        print(f"step {step:3}  loss {pairs.loss.item():.4f}")
