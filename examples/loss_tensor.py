"""Differentiate a loss that is already computed. This works on torch, TensorFlow and Paddle.

UNIFIEDOPT_BACKEND=tensorflow python examples/loss_tensor.py    # torch, if unset
"""

import os

import numpy as np

import unifiedopt as uo

uo.set_backend(os.environ.get("UNIFIEDOPT_BACKEND") or "torch")
x = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")
x, y = uo.tensor(x), uo.tensor(x @ np.float32([1, -2, 3]))
weight = uo.variables(np.zeros(3, "float32"))

opt = uo.Momentum(0.05, momentum=0.5)
for step in range(41):
    with opt.record():  # TensorFlow needs this; elsewhere it does nothing
        loss = uo.ops.mean((uo.ops.matmul(x, weight) - y) ** 2)
    opt.apply_gradients(opt.gradient(loss, weight))
    if step % 10 == 0:
        print(f"step {step:2}  loss {uo.to_numpy(loss):.4f}")
