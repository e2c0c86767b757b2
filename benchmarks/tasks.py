"""Two small training tasks, on data that comes with Python and scikit-learn."""

import pydoc_data.topics
from dataclasses import dataclass

import torch
from torch import nn

WIDTH, LENGTH = 64, 32


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        block = {"dim_feedforward": 4 * WIDTH, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, **block) for _ in range(2))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows):
        x = self.tokens(windows[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(LENGTH, dtype=x.dtype), is_causal=True)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), windows[:, 1:].flatten())


class Digits(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, stride):
            return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU()

        self.features = nn.Sequential(*block(1, 16, 1), *block(16, 32, 2), *block(32, 32, 1), *block(32, 64, 2))
        self.classifier = nn.Linear(64, 10)

    def forward(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.classifier(self.features(images).mean((2, 3))), labels)


@dataclass
class Task:
    model: type
    batch: object
    """Makes a random training batch."""
    validation: object
    """For choosing rates."""
    test: object
    """For the figures."""


def transformer(batch_size=64):
    """The next character in the text of Python's own `help()`."""
    text = torch.tensor(list("\n".join(dict.fromkeys(pydoc_data.topics.topics.values())).encode()))
    train, held_out = (part.unfold(0, LENGTH + 1, 1) for part in text.split(len(text) * 9 // 10))
    held_out = held_out[::LENGTH]
    return Task(Characters, lambda: train[torch.randint(len(train), (batch_size,))], held_out[::2], held_out[1::2])


def convnet(batch_size=64):
    """scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI), each at a random place in a noisy 16 × 16 image."""
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    padded = nn.functional.pad(images.float().reshape(-1, 8, 8) / 16, (8, 8, 8, 8))
    windows = padded.unfold(1, 16, 1).unfold(2, 16, 1)

    def placed(rows):
        top, left = torch.randint(9, (2, len(rows)))
        return windows[rows, top, left][:, None] + 0.2 * torch.randn(len(rows), 1, 16, 16), labels[rows]

    torch.manual_seed(0)
    train, validation, test = torch.randperm(len(labels)).split([len(labels) - 600, 300, 300])
    held_out = placed(validation.repeat(4)), placed(test.repeat(4))
    return Task(Digits, lambda: placed(train[torch.randint(len(train), (batch_size,))]), *held_out)


TASKS = {"transformer": transformer, "convnet": convnet}
