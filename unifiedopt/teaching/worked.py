"""The first steps of an optimizer on a small quadratic, with every number that its rule computes."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.data import variables
from unifiedopt.step.recoding import without_codes

STEPS = 3
RATE = 0.1  # large enough for each step to show in four digits


def example(kind: Any) -> tuple[str, Array, Array]:
    """The loss ½ Σ c·w² in words, its start and its c. Rules that work along axes get a matrix."""
    if kind.uses_shape:
        words = "½(w₁₁² + 2w₁₂² + 3w₂₁² + 4w₂₂²)"
        return words, np.array([[1.0, -2.0], [0.5, 1.0]]), np.array([[1.0, 2.0], [3.0, 4.0]])
    return "½(w₁² + 4w₂²)", np.array([1.0, -2.0]), np.array([1.0, 4.0])


def work_out(kind: Any, settings: dict[str, Any]) -> list[dict[str, Array]]:
    """For each step: the weight, the gradient, the state, the rule's local variables and the new weight."""
    _, start, curvature = example(kind)
    optimizer = kind(**settings, engine="reference")
    steps = []
    with registry.use_backend("numpy"):
        weights = variables({"w": start})
        for _ in range(STEPS):
            before = weights["w"].copy()
            gradient = curvature * before
            inner = _locals_of(kind.update, optimizer.apply_gradients, {"w": gradient}, weights)
            steps.append(
                {"w": before, "g": gradient}
                | without_codes(optimizer.state().get("w", {}))
                | {f"{name} (local)": value for name, value in inner.items()}
                | {"change": weights["w"] - before, "new w": weights["w"].copy()}
            )
    return steps


def _locals_of(rule: Any, call: Callable[..., Any], *arguments: Any) -> dict[str, Array]:
    """Make a call and read the numbers that `rule` holds as it returns, so that no formula is written twice."""
    code, found = rule.__code__, {}
    parameters = code.co_varnames[: code.co_argcount]

    def watch(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code is code:
            for name, value in frame.f_locals.items():
                if name not in (*parameters, "_") and isinstance(value, float | np.ndarray | np.floating):
                    found[name] = np.array(value)

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        call(*arguments)
    finally:
        sys.setprofile(previous)
    return found
