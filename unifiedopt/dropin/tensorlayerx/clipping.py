"""The `grad_clip` objects of `tensorlayerx.ops`, and the options that they stand for."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from unifiedopt import ops
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import InvalidTypeError
from unifiedopt.options import POSITIVE
from unifiedopt.shared_options import SharedOptions
from unifiedopt.weights.pairs import Pairs


class ClipGradByValue:
    """Limits each value of each gradient."""

    def __init__(self, clip_min: float = -1, clip_max: float = 1) -> None:
        SharedOptions.options["clip_value"].check("(clip_min, clip_max)", (clip_min, clip_max))
        self.min, self.max = clip_min, clip_max

    def __call__(self, inputs: Tensor) -> Tensor:
        return ops.minimum(ops.maximum(inputs, self.min), self.max)

    def options(self) -> dict[str, Any]:
        return {"clip_value": (self.min, self.max)}

    def of_pairs(self, pairs: Pairs) -> Pairs:
        return pairs.map(self)


class ClipGradByNorm:
    """Limits the norm of each gradient."""

    def __init__(self, clip_norm: float = 0.1) -> None:
        self.clip_norm = POSITIVE("clip_norm", clip_norm)

    def __call__(self, inputs: Tensor) -> Tensor:
        return _limited(inputs, _norm([inputs]), self.clip_norm)

    def options(self) -> dict[str, Any]:
        return {"clip_norm": self.clip_norm}

    def of_pairs(self, pairs: Pairs) -> Pairs:
        return pairs.map(self)


class ClipByGlobalNorm:
    """Limits the norm of all gradients together."""

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = POSITIVE("clip_norm", clip_norm)

    def __call__(self, inputs: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensor]:
        """The clipped gradients, and their norm before."""
        if not isinstance(inputs, list | tuple):
            raise InvalidTypeError(
                "ClipByGlobalNorm takes the list of all gradients, got one; on TensorFlow, "
                "TrainOneStepWithGradientClipping passes that list only to tlx.ops.ClipByGlobalNorm"
            )
        norm = _norm([g for g in inputs if g is not None])
        return [None if g is None else _limited(g, norm, self.clip_norm) for g in inputs], norm

    def options(self) -> dict[str, Any]:
        return {"global_clip_norm": self.clip_norm}

    def of_pairs(self, pairs: Pairs) -> Pairs:
        dense = pairs.map(lambda gradient: gradient)
        norm = _norm(list({id(w): g for w, g in dense if g is not None}.values()))  # a tied weight counts once
        return dense.map(lambda gradient: _limited(gradient, norm, self.clip_norm))


def _norm(gradients: list[Tensor]) -> Tensor:
    """In float32 at least, and in units of the largest value, so that the squares do not overflow."""
    wide = [g if "float64" in str(g.dtype).lower() else ops.cast(g, "float32") for g in gradients if 0 not in g.shape]
    unit = functools.reduce(ops.maximum, [ops.max(ops.abs(g)) for g in wide], 1e-30)
    return unit * ops.sqrt(functools.reduce(operator.add, [ops.sum(ops.square(g / unit)) for g in wide]))


def _limited(gradient: Tensor, norm: Tensor, limit: float) -> Tensor:
    return gradient * ops.cast(limit / ops.maximum(norm, limit), gradient.dtype)


def ours(clip: Any) -> ClipGradByValue | ClipGradByNorm | ClipByGlobalNorm:
    """Our object for one of TensorLayerX's on any backend, or of Paddle's. They are known by name."""
    kind = type(clip).__name__
    if kind == "ClipGradByValue":
        return ClipGradByValue(clip.min, clip.max)
    if kind == "ClipGradByNorm":
        return ClipGradByNorm(clip.clip_norm)
    if kind in ("ClipByGlobalNorm", "ClipGradByGlobalNorm"):
        return ClipByGlobalNorm(clip.clip_norm)
    raise InvalidTypeError(
        f"grad_clip must be a ClipGradByValue, ClipGradByNorm or ClipByGlobalNorm, got {clip!r}; "
        "apply any other function to the gradients before apply_gradients"
    )


def options_of(clip: Any) -> dict[str, Any]:
    return {} if clip is None else ours(clip).options() | {"clip_after_decay": True}
