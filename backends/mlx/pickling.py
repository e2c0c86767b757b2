"""MLX's own pickle turns float64 into float32, which would cost a pickled run its precision."""

import pkgutil
from typing import Any

import mlx.core as mx
import numpy as np


class _Float64:
    """A dtype cannot be pickled. This loads as one, and without unifiedopt."""

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, ("mlx.core:float64",)


def reduce_array(array: Any) -> Any:
    return (mx.array, (np.array(array), _Float64())) if array.dtype == mx.float64 else array.__reduce_ex__(2)
