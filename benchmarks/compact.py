"""What `state_bits` saves and costs on torch: memory, the step's time, and a small transformer's loss.

python benchmarks/compact.py speed
python benchmarks/compact.py loss     # fails if a loss is more than 1% from float32's
"""

import argparse
import sys

import torch
from harness import SIZES, duration, header, race, random_arrays, row
from tasks import transformer

import unifiedopt as uo

FORMS = [(dtype, bits) for dtype in (torch.float32, torch.bfloat16) for bits in (32, 16, 8)]
STEPS, SEEDS = 400, (0, 1)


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


def held_out_loss(dtype, bits, seed):
    task = transformer()
    torch.manual_seed(seed)
    model = task.model().to(dtype)
    opt = uo.AdamW(uo.schedules.Cosine(0.01, STEPS, warmup_steps=STEPS // 10), state_bits=bits)
    for _ in range(STEPS):
        opt.apply_gradients(opt.gradient(model(task.batch()), model))
    with torch.no_grad():
        return float(model(torch.cat([task.validation, task.test])))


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
