"""What `state_bits` saves and costs on torch: memory, the step's time, and a small transformer's loss.

python benchmarks/compact.py speed
python benchmarks/compact.py loss     # fails if a loss is more than 1% from float32's
"""

import argparse
import pydoc_data.topics
import sys

import torch
from harness import SIZES, duration, header, race, random_arrays, row
from torch import nn

import unifiedopt as uo

FORMS = [(dtype, bits) for dtype in (torch.float32, torch.bfloat16) for bits in (32, 16, 8)]
WIDTH, LENGTH, BATCH, STEPS, SEEDS = 64, 32, 64, 400, (0, 1)


def name(dtype):
    return str(dtype).removeprefix("torch.")


def speed():
    def tensors(size, seed, dtype):
        return [torch.tensor(array).to(dtype) for array in random_arrays(SIZES[size], seed, 0.1)]

    header("weights", "`state_bits`", "bytes of state a value", *SIZES)
    for dtype, bits in FORMS:
        cells = []
        for size in SIZES:
            ours, weights, gradients = uo.AdamW(state_bits=bits), tensors(size, 0, dtype), tensors(size, 1, dtype)
            theirs = [weight.requires_grad_() for weight in tensors(size, 0, torch.float32)]
            for weight, gradient in zip(theirs, tensors(size, 1, torch.float32)):
                weight.grad = gradient
            fused = torch.optim.AdamW(theirs, fused=True)
            times = race({"ours": lambda: ours.apply_gradients(gradients, weights), "torch": fused.step}, 1.0)  # noqa: B023
            cells.append(f"{times['torch'] / times['ours']:.2f}× ({duration(times['ours'])})")
        stored = sum(slot.nbytes for slots in ours.state().values() for slot in slots.values())
        row([name(dtype), bits, f"{stored / sum(weight.numel() for weight in weights):.2f}", *cells])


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


def held_out_loss(dtype, bits, seed):
    """On the text of Python's own `help()`."""
    text = torch.tensor(list("\n".join(dict.fromkeys(pydoc_data.topics.topics.values())).encode()))
    train, held_out = (part.unfold(0, LENGTH + 1, 1) for part in text.split(len(text) * 9 // 10))
    torch.manual_seed(seed)
    model = Characters().to(dtype)
    opt = uo.AdamW(uo.schedules.Cosine(0.01, STEPS, warmup_steps=STEPS // 10), state_bits=bits)
    for rows in torch.randint(len(train), (STEPS, BATCH)):
        opt.apply_gradients(opt.gradient(model(train[rows]), model))
    with torch.no_grad():
        return float(model(held_out[::LENGTH]))


def loss():
    header("weights", "`state_bits`", *(f"held-out loss, seed {seed}" for seed in SEEDS))
    exact, worst = None, 0.0
    for dtype, bits in FORMS:
        losses = [held_out_loss(dtype, bits, seed) for seed in SEEDS]
        exact = exact or losses
        gaps = [value / wanted - 1 for value, wanted in zip(losses, exact)]
        worst = max(worst, *map(abs, gaps))
        row([name(dtype), bits, *(f"{value:.3f} ({gap:+.2%})" for value, gap in zip(losses, gaps))])
    sys.exit(worst > 0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("speed", "loss"))
    {"speed": speed, "loss": loss}[parser.parse_args().what]()
