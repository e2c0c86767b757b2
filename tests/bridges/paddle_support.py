"""A small Paddle model, and ways to train and read it."""

import numpy as np


def network(seed=0):
    import paddle

    paddle.seed(seed)
    layers = paddle.nn.Linear(3, 4), paddle.nn.Tanh(), paddle.nn.Linear(4, 2)
    return paddle.nn.Sequential(*layers).to(dtype="float64")


def loss_of(model, step):
    import paddle

    return (model(paddle.to_tensor(np.random.default_rng(step).normal(size=(5, 3)))) - 1).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.clear_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return model


def values(model):
    return [weight.numpy() for weight in model.parameters()]
