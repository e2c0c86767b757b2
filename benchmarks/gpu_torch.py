"""The cases of gpu.py on torch. Each checks our step against torch's own, on the tensors that it then times."""

import functools
import importlib.util
import itertools
import math
import warnings
from collections.abc import Callable, Iterator

import torch
from gpu_report import CHECKED_STEPS, Report, require
from gpu_shapes import hidden_matrices
from harness import Shapes, duration

import unifiedopt as uo

RATE = 1e-3
MEGABYTE = 1e6
device = "cuda"
"""gpu.py sets this. torch's default device would slow every call on the host, and move its optimizers' counts."""


def normal(shapes: Shapes, seed: int, scale: float) -> Iterator[torch.Tensor]:
    """Values that bfloat16 holds exactly, so that runs in either dtype start alike."""
    random = torch.Generator(device).manual_seed(seed)
    for shape in shapes:
        yield (scale * torch.randn(shape, generator=random, device=device)).bfloat16().float()


def start_of(shapes: Shapes) -> Iterator[torch.Tensor]:
    return normal(shapes, 0, 0.02)


def parameters(shapes: Shapes, gradients: list[torch.Tensor], dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    weights = [torch.nn.Parameter(value.to(dtype)) for value in start_of(shapes)]
    for weight, gradient in zip(weights, gradients):
        weight.grad = gradient.to(dtype)
    return weights


def gap(ours: list[torch.Tensor], theirs: list[torch.Tensor], starts: Iterator[torch.Tensor]) -> float:
    """The worst weight's distance from its peer, as a share of how far that has moved."""
    with torch.no_grad():
        shares = [(a.float() - b).norm() / (b - start).norm() for a, b, start in zip(ours, theirs, starts)]
    return float(torch.stack(shares).max())


class Duel:
    """Our optimizer and torch's, on equal weights."""

    def __init__(self, shapes: Shapes, optimizer: uo.Optimizer, peer: Callable, dtype: torch.dtype = torch.float32):
        self._shapes, self.gradients = shapes, list(normal(shapes, 1, 0.01))
        self._weights, self._twins = parameters(shapes, self.gradients, dtype), parameters(shapes, self.gradients)
        self._own_gradients = [weight.grad for weight in self._weights]
        self.ours = functools.partial(optimizer.apply_gradients, self._own_gradients, self._weights)
        self.theirs = peer(self._twins).step

    def check(self, bound: float) -> str:
        for number in range(CHECKED_STEPS):
            for own, other, new in zip(self._own_gradients, self.gradients, normal(self._shapes, 2 + number, 0.01)):
                own.copy_(new)
                other.copy_(new)
            self.ours()
            self.theirs()
        return require(gap(self._weights, self._twins, start_of(self._shapes)), bound, "a weight's change")


def fused_adamw(weights: list[torch.Tensor], rate: float = RATE) -> torch.optim.Optimizer:
    return torch.optim.AdamW(weights, rate, fused=True)


def _dense(report: Report, shapes: Shapes, model: str, optimizer: uo.Optimizer, peer: Callable) -> None:
    duel = Duel(shapes, optimizer, peer)
    check = f"{duel.check(1e-3)}, {'+'.join(optimizer.kernels_in_use)}"
    goal = 1.2 if model in ("gpt2", "llama1b") else 2
    report.ratios(check, report.race({"ours": duel.ours, "fused": duel.theirs}), {"fused": goal})


def adamw(report: Report, shapes: Shapes, model: str) -> None:
    _dense(report, shapes, model, uo.AdamW(RATE), fused_adamw)


def momentum(report: Report, shapes: Shapes, model: str) -> None:
    _dense(
        report, shapes, model, uo.Momentum(0.1), lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, fused=True)
    )


def host(report: Report, shapes: Shapes, model: str) -> None:
    """How long a step keeps the host busy, also where it decides whether to skip."""
    for options in ({}, {"skip_nonfinite": True}):
        duel = Duel(shapes, uo.AdamW(RATE, **options), fused_adamw)
        check = duel.check(1e-3)
        time = report.race({"ours": duel.ours}, host_only=True)["ours"]
        if not options:
            report.figure("host time", duration(time), "35 µs", time <= 35e-6, check)
        elif report.on_card:
            waits = count_waits(duel.ours)
            report.figure(f"{duration(time)} with skip_nonfinite", f"{waits} waits", "none", not waits, check)


def muon(report: Report, shapes: Shapes, model: str) -> None:
    duel = Duel(hidden_matrices(shapes), uo.Muon(0.02), lambda weights: torch.optim.Muon(weights, 0.02))
    check = duel.check(5e-2)  # torch's products are in bfloat16
    times = report.race({"ours": duel.ours, "torch": duel.theirs})
    report.ratios(check, times, {"torch": 4 if model == "gpt2" else 2})


def adafactor(report: Report, shapes: Shapes, model: str) -> None:
    optimizer = uo.Adafactor(0.01, like="torch")
    duel = Duel(shapes, optimizer, lambda weights: torch.optim.Adafactor(weights, 0.01, foreach=True))
    check = duel.check(2e-3)
    report.ratios(check, report.race({"ours": duel.ours, "foreach": duel.theirs}), {"foreach": 3})
    if report.on_card:
        extra, least = peak_bytes(duel.ours), 4 * min(math.prod(shape) for shape in shapes if len(shape) == 2)
        goal = f"under a matrix's {least / MEGABYTE:.1f} MB"
        report.figure("temporaries", f"{extra / MEGABYTE:.1f} MB", goal, extra < least)


def compact(report: Report, shapes: Shapes, model: str) -> None:
    """bfloat16 AdamW with `state_bits=8`. The rate is large, so that bfloat16 weights can show the steps."""
    duel = Duel(shapes, uo.AdamW(0.01, state_bits=8), functools.partial(fused_adamw, rate=0.01), torch.bfloat16)
    check = duel.check(0.1)
    goals = {"fused float32": 2, "fused bfloat16": 1.3}
    steps = {"ours": duel.ours, "fused float32": duel.theirs}
    steps["fused bfloat16"] = fused_adamw(parameters(shapes, duel.gradients, torch.bfloat16)).step
    if importlib.util.find_spec("flashoptim") is None:
        report.note("FlashOptim is not installed")
    elif not report.on_card:
        report.note("FlashOptim needs a card")
    else:
        from flashoptim import FlashAdamW

        goals["FlashOptim"] = 2
        steps["FlashOptim"] = FlashAdamW(parameters(shapes, duel.gradients, torch.bfloat16), lr=RATE).step
    report.ratios(check, report.race(steps), goals)


def lazy(report: Report, shapes: Shapes, model: str) -> None:
    """`shapes` are the table's and a batch's. Ids are uniform, or follow Zipf's law with exponent 1."""
    (height, width), (count, _) = shapes
    random, batches = torch.Generator(device).manual_seed(0), []
    for values in normal([(count, width)] * 8, 1, 0.01):  # several, so that a step's rows are not in the cache
        share = torch.rand(1, count, generator=random, dtype=torch.float64, device=device)
        ids = (height**share - 1 if model == "zipf" else height * share).long().clamp(0, height - 1)
        batches.append(torch.sparse_coo_tensor(ids, values, (height, width), check_invariants=False))
    table, twin = (torch.nn.Parameter(*start_of(shapes[:1])) for _ in range(2))
    optimizer = uo.Adam(RATE, lazy=True, epsilon_mode="before_correction")
    peer, our_batches, their_batches = torch.optim.SparseAdam([twin], RATE), *map(itertools.cycle, [batches] * 2)

    def ours() -> None:
        optimizer.apply_gradients(next(our_batches), table)

    def theirs() -> None:
        twin.grad = next(their_batches)
        peer.step()

    for _ in range(CHECKED_STEPS):
        ours()
        theirs()
    check = require(gap([table], [twin], start_of(shapes[:1])), 1e-3, "the table's change")
    report.ratios(check, report.race({"ours": ours, "SparseAdam": theirs}), {"SparseAdam": 2})
    if report.on_card:
        waits = count_waits(ours)
        report.figure("reads of the device", f"{waits} waits", "none", not waits)


def perceptron_loss(weights: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    for kernel, bias in zip(weights[::2], weights[1::2]):
        x = torch.nn.functional.linear(x.tanh(), kernel, bias)
    return (x - 1).square().mean()


def graph(report: Report, shapes: Shapes, model: str) -> None:
    """A whole training step. Replays must follow the schedule, as eager steps do."""
    (x,) = normal([(64, shapes[0][1])], 1, 1.0)
    weights, eager_weights, twins = (parameters(shapes, []) for _ in range(3))
    captured, eager = (
        uo.AdamW(uo.schedules.Cosine(RATE, 24)).compile(perceptron_loss, capture=capture) for capture in (True, False)
    )
    for _ in range(24):
        captured(weights, x)
        eager(eager_weights, x)
    check = require(gap(weights, eager_weights, start_of(shapes)), 1e-3, "a replayed weight's change")
    peer = torch.optim.AdamW(twins, RATE, fused=True, capturable=report.on_card)

    def theirs() -> None:
        peer.zero_grad()
        perceptron_loss(twins, x).backward()
        peer.step()

    name = "fused, in a graph" if report.on_card else "fused, no graph on a CPU"
    steps = {"ours": lambda: captured(weights, x), "ours, eager": lambda: eager(eager_weights, x)}
    steps[name] = replaying(theirs) if report.on_card else theirs
    report.ratios(check, report.race(steps), {"ours, eager": None, name: None})


def backward(report: Report, shapes: Shapes, model: str) -> None:
    """A whole step that updates during the backward pass. The loss is cheap, and keeps no activations."""

    def loss(weights: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack([torch.dot(weight.view(-1), one.view(-1)) for weight, one in zip(weights, inputs)]).sum()

    inputs, weights, twins = list(normal(shapes, 1, 0.01)), parameters(shapes, []), parameters(shapes, [])
    ours = functools.partial(uo.AdamW(RATE).compile(loss, in_backward=True), weights)
    ordinary = functools.partial(uo.AdamW(RATE).compile(loss), twins)
    for _ in range(CHECKED_STEPS):
        ours()
        ordinary()
    check = require(gap(weights, twins, start_of(shapes)), 0, "a weight's change")
    report.ratios(check, report.race({"ours": ours, "ours, ordinary": ordinary}), {"ours, ordinary": None})
    if report.on_card:
        share = peak_bytes(ours) / (4 * sum(map(math.prod, shapes)))
        report.figure("gradients at the peak", f"{share:.0%}", "under half", share < 0.5)


def replaying(step: Callable[[], None]) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        step()
    return recorded.replay


def peak_bytes(step: Callable[[], object]) -> int:
    """What a step allocates beyond what is there before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def count_waits(step: Callable[[], object]) -> int:
    """The times that a step makes the host wait for the card, as torch reports them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
