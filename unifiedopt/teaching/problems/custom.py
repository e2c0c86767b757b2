"""Turning the `problem` and `start` that a user gives into a problem."""

import inspect
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Array
from unifiedopt.data import to_numpy, variables
from unifiedopt.errors import InvalidTypeError, InvalidValueError, nearest
from unifiedopt.rules import SGD
from unifiedopt.teaching.problems.base import Point, Problem, Surface, inside, tolerant
from unifiedopt.teaching.problems.catalogue import PROBLEMS
from unifiedopt.teaching.problems.formula import parse_formula

ADVICE = "write it with operators and uo.ops"


@dataclass(frozen=True, kw_only=True)
class OwnLoss(Problem):
    """A function of any number of weights."""

    function: Callable[[Any], Any]
    start: Any

    def initial(self, random: np.random.Generator) -> Any:
        if isinstance(self.start, dict):
            return {name: part.astype(self.dtype) for name, part in self.start.items()}
        return self.start.astype(self.dtype)

    def loss(self, weights: Any, *batch: Any) -> Any:
        return self.function(weights)

    def observe(self, weights: Sequence[Any]) -> Array:
        return np.array([[to_numpy(self.function(own)).item()] for own in weights])


def find_problem(problem: Any, start: Any) -> Problem:
    if callable(problem):
        name = getattr(problem, "__name__", "<lambda>")
        return _from_function(problem, "Your function" if name == "<lambda>" else name, start)
    if not isinstance(problem, str):
        raise InvalidTypeError(f"problem must be a name, a formula or a function, got {problem!r}")
    known = PROBLEMS.get(problem.lower().replace("_", "-"))
    if known is not None:
        if start is None:
            return known
        if not isinstance(known, Surface):
            raise InvalidValueError(f"start applies to functions of x and y, and {known.name} is not one")
        point = _point(start)
        window = known.window if known.window and inside(known.window, *point) else None
        return replace(known, start=point, window=window)
    path, _, name = problem.rpartition(":")
    if path.endswith(".py"):
        function = runpy.run_path(path).get(name)
        if not callable(function):
            raise InvalidValueError(f"{path} defines no function named {name!r}")
        return _from_function(function, name, start)
    if start is None or nearest(problem, PROBLEMS, 0.8):
        raise InvalidValueError(
            f"problem must be one of {', '.join(PROBLEMS)}, or your own function with a start; got {problem!r}"
        )
    return _from_function(parse_formula(problem), problem, start)


def check_start(problem: Problem) -> None:
    """Refuse a function that gives no usable loss or gradient at its start, on the selected backend."""
    if not isinstance(problem, Surface | OwnLoss):
        return
    random = np.random.default_rng(0)
    # Two runs, to catch a function of x and y that is not elementwise.
    weights = [variables(problem.initial(random)) for _ in range(2)]
    optimizers = [SGD(0.0, engine="reference") for _ in weights]
    try:
        with tolerant():
            losses = problem.observe(weights)[:, 0]
            problem.step(optimizers, weights, [problem.batch(random, 0)] * 2)
    except (ArithmeticError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        kind = "elementwise in x and y" if isinstance(problem, Surface) else "to give one number"
        raise InvalidValueError(
            f"problem {problem.title!r} fails at its start on {registry.backend()}; {ADVICE}, {kind}: {error}"
        ) from error
    if not (np.isrealobj(losses) and np.isfinite(losses).all()):
        raise InvalidValueError(f"the loss at start must be a finite number, got {losses[0]}")


def _from_function(function: Callable[..., Any], title: str, start: Any) -> Problem:
    if start is None:
        raise InvalidValueError("start is needed with your own function, for example start=(-1.5, 2)")
    parameters = inspect.signature(function).parameters.values()
    needed = [each for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    if len(needed) == 2:
        return Surface(name="own", title=title, lesson="", function=function, start=_point(start))
    if len(needed) != 1:
        raise InvalidTypeError(f"problem must take (x, y) or (weights), got {len(needed)} arguments")
    arrays = {name: _numbers(part) for name, part in start.items()} if isinstance(start, dict) else _numbers(start)
    return OwnLoss(name="own", title=title, lesson="", function=function, start=arrays, frames=200)


def _numbers(start: Any) -> Array:
    try:
        array = np.array(start, dtype=float)
    except (TypeError, ValueError):
        raise InvalidTypeError(f"start must hold numbers, got {start!r}") from None
    if not array.size or not np.isfinite(array).all():
        raise InvalidValueError(f"start must hold finite numbers, got {start!r}")
    return array


def _point(start: Any) -> Point:
    array = _numbers(start)
    if array.shape != (2,):
        raise InvalidValueError(f"start must be two numbers, x and y, got {start!r}")
    return float(array[0]), float(array[1])
