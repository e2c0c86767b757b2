"""Changing the form in which slots are stored: after a load, or a change of `state_bits`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unifiedopt.adapters.base import Array, Backend, Spec, dtype_name
from unifiedopt.adapters.math import Math, Mixed, Tensor
from unifiedopt.program import compact, stages
from unifiedopt.program.slots import COMPACT_DTYPES, LEVELS, MASTER, Slot, scale_of
from unifiedopt.weights.checks import WORKING_DTYPES

_NUMPY = Math(np)


def dtype_of(backend: Backend | None, cell: Tensor) -> str:
    return dtype_name(cell.dtype) if isinstance(cell, np.ndarray) or not backend else backend.describe(cell).dtype


def stored_as(backend: Backend, cell: Tensor) -> str | None:
    """As `Slot.dtype`."""
    return dtype if (dtype := dtype_of(backend, cell)) in COMPACT_DTYPES else None


def without_codes(slots: Mapping[str, Array]) -> dict[str, Array]:
    """With floats in place of 8-bit codes and their scales, so that each value can move by itself."""
    coded = {name: array.dtype.name for name, array in slots.items() if array.dtype.name in LEVELS}
    values = {
        n: compact.decoded(_NUMPY, slots, n, stored, slots[scale_of(n)].dtype.name) for n, stored in coded.items()
    }
    return {name: array for name, array in (dict(slots) | values).items() if name not in map(scale_of, coded)}


@np.errstate(all="ignore")
def recoded(
    backend: Backend, weight: Tensor, spec: Spec, cells: Mapping[str, Tensor], wanted: Mapping[str, Slot]
) -> Any:
    """`cells`, with each that is wanted in another form rounded to the nearest in that. None if there is none."""
    forms = {name: stored_as(backend, cell) for name, cell in cells.items() if name in wanted}
    if not (names := [name for name, form in forms.items() if form != wanted[name].dtype]):
        return None
    # A trace would repeat a write to a cell in every step, and has no values to take to the host.
    dtype, on_host = WORKING_DTYPES[spec.dtype], backend.in_place or not backend.execution.is_tracing()
    read = backend.to_numpy if on_host else backend.read
    xp = (
        Mixed(_NUMPY, np.dtype(dtype).type)
        if on_host
        else Mixed(backend.math, lambda x: backend.scalar(x, dtype, weight))
    )
    result = dict(cells)
    for name in names:
        arrays = {own: read(result.pop(own)) for own in (name, scale_of(name)) if own in cells}
        if name == MASTER:
            arrays["weight"] = read(weight)
            h = stages.Hyper(dtype=dtype, stored_dtype=spec.dtype, state_bits=16 if forms[name] == "int16" else 32)
            new = {name: stages.full_precision(xp, arrays, h)}
            if wanted[name].dtype:
                nearest, remainder = compact.split(xp, new[name], spec.dtype)
                new[name] = remainder * xp.cast(xp.identical(nearest, arrays["weight"]), "int16")
        else:
            values = xp.cast(compact.decoded(xp, arrays, name, forms[name], dtype), dtype)
            new = compact.encoded(xp, name, values, wanted[name].dtype, 0.5)
        for own, array in new.items():
            kind = wanted[own].dtype or dtype  # NumPy 1 widens what has no axes
            result[own] = backend.new_slot(weight, np.asarray(array, kind), kind, array.shape) if on_host else array
    return result
