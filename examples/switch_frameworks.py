"""Train in torch, finish in Paddle and in Keras, and end where the unbroken torch run ends."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import paddle
import torch

import unifiedopt as uo

random = np.random.default_rng(0)
images = random.normal(size=(64, 2, 6, 6)).astype("float32")
targets = np.tanh(images[:, :1] * images[:, 1:]).mean(axis=(2, 3))

# The same network three times. The 8 x 8 kernel has one shape in all of them, and two layouts.
torch.manual_seed(0)
nn = torch.nn
torch_model = nn.Sequential(
    nn.Conv2d(2, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
)
nn = paddle.nn
paddle_model = nn.Sequential(
    nn.Conv2D(2, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
)
nn = keras.layers
keras_model = keras.Sequential(
    [
        keras.Input((2, 6, 6)),
        nn.Permute((2, 3, 1)),  # Keras has the channels last
        nn.Conv2D(8, 3, activation="tanh"),
        nn.GlobalAveragePooling2D(),
        nn.Dense(8, "tanh"),
        nn.Dense(1),
    ]
)


def loss(model, x, y):
    return uo.ops.mean((model(x) - y) ** 2)


def train(opt, model, until):
    """Go on from the optimizer's step, and return the model's predictions."""
    x, y = uo.tensor(images), uo.tensor(targets)
    while opt.step_count < until:
        pairs = opt.gradient(loss, model, x, y)
        opt.apply_gradients(pairs)
    print(f"{uo.backend():10}  step {until}  loss {float(uo.to_numpy(pairs.loss)):.6f}")
    return uo.to_numpy(model(x))


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "run.safetensors")
    schedule = uo.schedules.Cosine(0.02, total_steps=30, warmup_steps=5)
    opt = uo.AdamW(schedule, weight_decay=0.1, exclude_from_weight_decay="bias")
    with uo.use_backend("torch"):
        halfway = train(opt, torch_model, until=15)
        uo.save(path, opt, torch_model)
        unbroken = train(opt, torch_model, until=30)

    for backend, model in (("paddle", paddle_model), ("tensorflow", keras_model)):
        with uo.use_backend(backend):
            opt, model = uo.load(path, into=model)
            error = np.abs(train(opt, model, until=30) - unbroken).max() / np.abs(unbroken - halfway).max()
        print(f"{'':10}  differs from the unbroken run by {error:.1e} of what its second half changed")
