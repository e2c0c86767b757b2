"""How an operation reaches its backend, and in which dtype. The frameworks' own rules for that all differ."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from unifiedopt.adapters import registry
from unifiedopt.adapters.base import Backend
from unifiedopt.adapters.math import NUMBER_TYPES, Tensor
from unifiedopt.errors import InvalidTypeError

INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
FLOATS = ("bfloat16", "float16", "float32", "float64")
INEXACT = (*FLOATS, "complex64", "complex128")
DTYPES = ("bool", *INTEGERS, *INEXACT)
"""In the order of promotion."""

_COMPUTED_IN = dict.fromkeys(DTYPES[:5], "int32") | dict.fromkeys(FLOATS[:2], "float32")
"""Frameworks lack kernels for the narrow dtypes, or round every partial result."""
NUMBERS = tuple(NUMBER_TYPES)
"""This package keeps to lists and tuples, since the compiler of torch 2.7 cannot trace sets of objects, or `map`."""


def backend_of(*values: Any) -> Backend:
    found = [registry.owner(value) for value in values if type(value) not in NUMBERS]
    if not found or found[0] is None or [one for one in found if one is not found[0]]:
        kinds = " and ".join(f"{type(v).__module__.partition('.')[0]}.{type(v).__name__}" for v in values)
        raise InvalidTypeError(f"uo.ops takes tensors of one backend, got {kinds or 'none'}; make them with uo.tensor")
    return found[0]


def dtype_of(x: Tensor) -> str:
    return backend_of(x).describe(x).dtype


def shape_of(x: Tensor) -> tuple[Any, ...]:
    """Under a trace a length can be None."""
    backend_of(x)
    return tuple(x.shape)


def promote(dtypes: Iterable[str]) -> str:
    """The widest dtype of the highest kind, or the next one if that cannot hold another of its kind."""
    first, *others = dtypes
    for other in others:
        if other == first:
            continue
        if other not in DTYPES or first not in DTYPES:
            raise InvalidTypeError(f"uo.ops cannot mix {first} and {other}; use uo.ops.cast")
        low, first = sorted((first, other), key=DTYPES.index)
        if (low, first) in (("bfloat16", "float16"), ("float64", "complex64")):
            first = DTYPES[DTYPES.index(first) + 1]
        elif low in INTEGERS and first in INTEGERS:
            first = np.promote_types(low, first).name.replace("float", "int")  # uint64 with a sign would be a float
    return first


def call(
    function: str | Callable[..., Tensor], *values: Any, floating: bool = False, rounds: bool = True, **options: Any
) -> Tensor:
    """Run a method of `Math`, or a function that takes the `Math` first, on `values` in their common dtype.

    A value is a tensor, a Python number or None. With `floating`, integers and booleans become float32. Narrow dtypes
    are widened for the call, and the result is rounded back, unless `rounds` says that it has a dtype of its own.
    """
    backend = backend_of(*[value for value in values if value is not None])
    xp = backend.math
    dtypes = {i: backend.describe(x).dtype for i, x in enumerate(values) if isinstance(x, backend.tensor_types)}
    first, kinds = next(iter(dtypes)), [type(value) for value in values]
    dtype = promote(dtypes.values())
    if dtype not in INEXACT and (floating or float in kinds):
        dtype = "float32"
    elif dtype == "bool" and int in kinds:
        dtype = xp.held_as("int64")
    is_taken = dtype in FLOATS[:2] and isinstance(function, str) and xp.takes_half(function, values[first])
    wide = dtype if is_taken else _COMPUTED_IN.get(dtype, dtype)
    given = [x if dtypes.get(i, wide) == wide else xp.cast(x, wide) for i, x in enumerate(values)]
    given = [xp.constant(x + 0, given[first]) if type(x) in NUMBERS else x for x in given]  # + 0: True is 1
    result = getattr(xp, function)(*given, **options) if isinstance(function, str) else function(xp, *given, **options)
    return xp.cast(result, dtype) if rounds and wide != dtype else result
