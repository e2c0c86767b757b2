"""Model sizes, and timing that is fair between contenders."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np

Step = Callable[[], object]
Shapes = list[tuple[int, ...]]


def layers(count: int, width: int) -> Shapes:
    """Kernels and biases of several shapes, `width` squared values a layer on average."""
    spread = (-3, 5, -1, 0, 2, -3)
    widths = [width + spread[i % len(spread)] * max(1, width // 32) for i in range(count + 1)]
    return [shape for fan_in, fan_out in zip(widths, widths[1:]) for shape in ((fan_in, fan_out), (fan_out,))]


SIZES = {"tiny": layers(3, 30), "many": layers(150, 48), "mid": layers(37, 232), "large": layers(50, 895)}


def blocks(count: int, width: int) -> Shapes:
    """A transformer's matrices, with their biases."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [shape for matrix in matrices * count for shape in (matrix, matrix[:1])]


KERNELS = [(32, 16, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3), (128, 64, 3, 3)]
MATRIX_SIZES = {
    "convnet": [shape for kernel in KERNELS for shape in (kernel, kernel[:1])],
    "width64": blocks(2, 64),
    "width256": blocks(2, 256),
    "width768": blocks(1, 768),
}
"""For the rules that multiply matrices, whose time grows faster than the number of values."""


def random_arrays(shapes: Shapes, seed: int, scale: float = 1.0) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [scale * random.standard_normal(shape, np.float32) for shape in shapes]


def race(contenders: Mapping[str, Step], seconds: float, period: int = 1) -> dict[str, float]:
    """The median time of each step. Contenders take turns, so that a slow spell of the machine hits them all.

    Where one step in `period` does more, each sample spans whole periods.
    """
    calls = {}
    for name, step in contenders.items():
        step()
        step()
        calls[name] = period * max(1, min(200, int(0.01 / timed(step, 1))) // period)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(next(iter(samples.values()))) < 5:
        for name, step in contenders.items():
            if calls[name] > 1:
                step()  # the previous contender has taken over the caches
            samples[name].append(timed(step, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def timed(step: Step, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.0f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.1f} ms"
        if seconds < 1
        else f"{seconds:.1f} s"
    )


def row(cells: Iterable[object]) -> None:
    """Print one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: object) -> None:
    print()
    row(cells)
    print("|" + "---|" * len(cells))
