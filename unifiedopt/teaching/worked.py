"""The first steps of an optimizer on a small quadratic, with every number that its rule computes."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.data import variables
from unifiedopt.optimizer import Optimizer, stepper_of
from unifiedopt.step.recoding import without_codes

STEPS = 3
RATE = 0.1  # large enough for each step to show in four digits


def example_settings(kind: Any) -> dict[str, float]:
    """Prodigy's rate is a factor on d, and its usual d₀ would not show."""
    return {"learning_rate": 1.0, "d0": 0.01} if "d0" in kind.options else {"learning_rate": RATE}


def example(kind: Any) -> tuple[str, Array, Array]:
    """The loss ½ Σ c·w² in words, its start and its c. Rules that work along axes get a matrix."""
    if kind.uses_shape:
        words = "½(w₁₁² + 2w₁₂² + 3w₂₁² + 4w₂₂²)"
        return words, np.array([[1.0, -2.0], [0.5, 1.0]]), np.array([[1.0, 2.0], [3.0, 4.0]])
    return "½(w₁² + 4w₂²)", np.array([1.0, -2.0]), np.array([1.0, 4.0])


def work_out(kind: Any, settings: dict[str, Any]) -> list[dict[str, Array]]:
    """For each step: the weight, the gradient, the state, the rule's local variables, the new weight and, where
    that is another, the weight to evaluate with."""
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
                | _running_numbers(optimizer)
                | {f"{name} (local)": value for name, value in inner.items()}
                | {"change": weights["w"] - before, "new w": weights["w"].copy()}
            )
            if kind.evaluation and optimizer.ema_decay is None:
                with optimizer.averaged(weights) as averaged:
                    steps[-1]["new x"] = averaged["w"].copy()
    return steps


def _running_numbers(optimizer: Optimizer) -> dict[str, Array]:
    """Those that do not follow from the count. The last of the shared ones only dates the others."""
    stepper = stepper_of(optimizer)
    recipe, entry = stepper.recipes.of("w"), stepper.state.by_name().get("w")
    if not (recipe and entry):
        return {}
    return {name: np.array(x) for name, x in entry.running.items() if name in {*recipe.kept} - {*recipe.shared[-1:]}}


def _set_in_loops(rule: Any) -> set[str]:
    """Only their last value could be shown, which would mislead."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(rule)))
    nodes = (node for loop in ast.walk(tree) if isinstance(loop, ast.For) for node in ast.walk(loop))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _locals_of(rule: Any, call: Callable[..., Any], *arguments: Any) -> dict[str, Array]:
    """Make a call and read the numbers that `rule` holds as it returns, so that no formula is written twice."""
    code, found = rule.__code__, {}
    hidden = {*code.co_varnames[: code.co_argcount], "_", *_set_in_loops(rule)}

    def watch(frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and frame.f_code is code:
            for name, value in frame.f_locals.items():
                if name not in hidden and isinstance(value, float | np.ndarray | np.floating):
                    found[name] = np.array(value)

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        call(*arguments)
    finally:
        sys.setprofile(previous)
    return found
