"""Which weights are orthogonalised, and as which matrices."""

import re
from collections.abc import Mapping
from typing import Any

from unifiedopt.adapters.layout import Matrix
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.options import Check
from unifiedopt.patterns import Pattern, check_patterns, matches
from unifiedopt.rules.matrices import View
from unifiedopt.rules.parts import axis_order

FIRST_BY_REST = "first by rest"


def by_pattern(check: Check) -> Check:
    """For a dict from patterns to values. Its plain form is a tuple of pairs."""

    def checked(name: str, value: Any) -> tuple[tuple[Pattern, Any], ...]:
        pairs = list(value.items()) if isinstance(value, Mapping) else () if value is None else value
        if not (isinstance(pairs, list | tuple) and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)):
            raise InvalidTypeError(f"{name} must be a dict from patterns to values, got {value!r}")
        return tuple((pattern, check(name, own)) for key, own in pairs for pattern in check_patterns(name, key))

    return checked


def check_axes(name: str, value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch("[ois]+", value) and {"o", "i"} <= set(value)):
        raise InvalidValueError(
            f"{name} needs a letter for each axis: o for outputs, i for inputs, and s for a stack, "
            f"as in 'iiio' or 'soi'; got {value!r}"
        )
    return value


def route(name: str, matrix: Matrix | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """`axes` is "" for AdamW, and is left out where the rank decides."""

    def picked(option: str) -> Any:
        return next((value for pattern, value in options[option] if matches([pattern], name)), None)

    matrix = matrix if options["routing"] == "model" else None
    found: dict[str, Any] = {"width": matrix.width, "axes": matrix.axes if matrix.hidden else ""} if matrix else {}
    if matches(options["adam_weights"], name):
        return found | {"axes": ""}
    axes, parts = picked("matrix_axes"), picked("split")
    if axes or parts or matches(options["matrix_weights"], name):
        found |= {"axes": axes or (matrix and matrix.axes) or FIRST_BY_REST, "parts": parts or 1}
    return found


def view_of(h: Any) -> View | None:
    """None for a weight that is not orthogonalised."""
    axes, rank = getattr(h, "axes", None), len(h.shape)
    if axes == "" or rank < 2 or 0 in h.shape or (axes is None and rank > 2 and h.other_ranks == "adam"):
        return None
    axes = "o".ljust(rank, "i") if axes in (None, FIRST_BY_REST) else axes
    if len(axes) == rank:  # the letters go by the order that the axes had before any checkpoint moved them
        axes = "".join(axes[axis_order(h).index(axis)] for axis in range(rank))
    return View(tuple(h.shape), axes, getattr(h, "parts", 1))
