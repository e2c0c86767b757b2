"""Sequential models in torch, Paddle and Keras, and a run that moves between them.

Axes have equal lengths wherever they can, so that a wrong transpose would not show in a shape.
"""

import re

import numpy as np
import pytest

import unifiedopt as uo
from unifiedopt.checkpoint.file import read, write

# The input's shape, channels first, and the layers in torch, Paddle and Keras.
LAYERS = {
    "linear": ((3,), lambda nn: [nn.Linear(3, 3)], lambda nn: [nn.Linear(3, 3)], lambda nn: [nn.Dense(3)]),
    "conv1d": ((3, 5), lambda nn: [nn.Conv1d(3, 3, 3)], lambda nn: [nn.Conv1D(3, 3, 3)], lambda nn: [nn.Conv1D(3, 3)]),
    "conv2d": (
        (3, 4, 4),
        lambda nn: [nn.Conv2d(3, 3, 3)],
        lambda nn: [nn.Conv2D(3, 3, 3)],
        lambda nn: [nn.Conv2D(3, 3)],
    ),
    "conv3d": (
        (2, 3, 3, 3),
        lambda nn: [nn.Conv3d(2, 2, 2)],
        lambda nn: [nn.Conv3D(2, 2, 2)],
        lambda nn: [nn.Conv3D(2, 2)],
    ),
    "transposed": (
        (3, 2, 2),
        lambda nn: [nn.ConvTranspose2d(3, 3, 3)],
        lambda nn: [nn.Conv2DTranspose(3, 3, 3)],
        lambda nn: [nn.Conv2DTranspose(3, 3)],
    ),
    "depthwise": (
        (2, 4, 4),
        lambda nn: [nn.Conv2d(2, 2, 2, groups=2), nn.Conv2d(2, 4, 2, groups=2, bias=False), nn.Conv2d(4, 4, 1)],
        lambda nn: [nn.Conv2D(2, 2, 2, groups=2), nn.Conv2D(2, 4, 2, groups=2, bias_attr=False), nn.Conv2D(4, 4, 1)],
        lambda nn: [nn.DepthwiseConv2D(2), nn.SeparableConv2D(4, 2, depth_multiplier=2)],
    ),
    "norms": (
        (4, 3, 3),
        lambda nn: [nn.BatchNorm2d(4), nn.PReLU(4), nn.GroupNorm(2, 4)],
        lambda nn: [nn.BatchNorm2D(4), nn.PReLU(4), nn.GroupNorm(2, 4)],
        lambda nn: [
            nn.BatchNormalization(epsilon=1e-5),
            nn.PReLU(shared_axes=[1, 2]),
            nn.GroupNormalization(2, epsilon=1e-5),
        ],
    ),
    "embedding": (
        (),
        lambda nn: [nn.Embedding(3, 3), nn.LayerNorm(3), nn.Linear(3, 3)],
        lambda nn: [nn.Embedding(3, 3), nn.LayerNorm(3), nn.Linear(3, 3)],
        lambda nn: [nn.Embedding(3, 3), nn.LayerNormalization(epsilon=1e-5), nn.Dense(3)],
    ),
}
FRAMEWORKS = ("torch", "paddle", "tensorflow")


class Net:
    """A model of one framework, with random weights and statistics, seen through channels-first arrays."""

    def __init__(self, framework, shape, layers, seed=0):
        self.framework, random = framework, np.random.default_rng(seed)
        self.x = np.random.default_rng(9).normal(size=(6, *shape)).astype("float32") if shape else np.arange(6) % 3
        self.is_keras = framework == "tensorflow"
        if self.is_keras:
            import keras

            self.x = np.moveaxis(self.x, 1, -1) if shape else self.x
            self.model = keras.Sequential([keras.Input(self.x.shape[1:]), *layers(keras.layers)])
            self.model.set_weights([random.uniform(0.1, 1, w.shape) for w in self.model.weights])
            return
        nn = __import__(framework).nn
        self.model = nn.Sequential(*layers(nn))
        self.model.eval()
        with uo.use_backend(framework):
            shapes = {name: tuple(w.shape) for name, w in self.model.state_dict().items()}
            values = {name: uo.tensor(random.uniform(0.1, 1, s).astype("float32")) for name, s in shapes.items()}
        (self.model.load_state_dict if framework == "torch" else self.model.set_state_dict)(values)

    @classmethod
    def of(cls, framework, name, seed=0):
        shape, *makers = LAYERS[name]
        return cls(framework, shape, makers[FRAMEWORKS.index(framework)], seed)

    def train(self, opt, steps):
        """The outputs afterwards."""

        def loss(model):
            y = model(x)
            shape = (y.shape[0], y.shape[-1], *y.shape[1:-1]) if self.is_keras else tuple(y.shape)
            target = np.random.default_rng(8).normal(size=shape).astype("float32")
            return uo.ops.mean((y - uo.tensor(np.moveaxis(target, 1, -1) if self.is_keras else target)) ** 2)

        with uo.use_backend(self.framework):
            x = uo.tensor(self.x)
            for _ in range(steps):
                opt.apply_gradients(opt.gradient(loss, self.model))
            y = uo.to_numpy(self.model(x))
        return np.moveaxis(y, -1, 1) if self.is_keras else y


def assert_relay_matches(path, make_optimizer, make_net, route, calls=3, **load_arguments):
    """Some calls in each framework of the route end as all of them do in the first."""
    opt, net = make_optimizer(), make_net(route[0], 0)
    unbroken_opt, unbroken = make_optimizer(), make_net(route[0], 0)
    before = unbroken.train(unbroken_opt, calls)
    net.train(opt, calls)
    for framework in route[1:]:
        uo.save(path, opt, net.model)
        net = make_net(framework, 1)
        opt, _ = uo.load(path, into=net.model, **load_arguments)
        wanted = unbroken.train(unbroken_opt, calls)
        assert np.abs(net.train(opt, calls) - wanted).max() <= 1e-4 * np.abs(wanted - before).max(), framework
    return opt


def suggested(path, model, match, **arguments):
    """The mappings that the refusal prints."""
    with pytest.raises(uo.InvalidValueError, match=match) as refusal:
        uo.load(path, into=model, **arguments)
    return [eval(text, {"CHANNELS": 3}) for text in re.findall(r"mapping=(\{.*?\})", str(refusal.value))]


def as_without_newer_fields(path):
    """Version 1 lets a file lack these."""
    data = read(path)
    for record in data["weights"].values():
        for field in ("sequence", "channels", "inputs", "outputs", "settings", "composite"):
            del record["layout"][field]
    write(path, data)
