"""Losses of logits, as means."""

import math
from typing import Any

from unifiedopt.adapters.math import Math, Tensor
from unifiedopt.errors import InvalidTypeError, InvalidValueError
from unifiedopt.ops import reductions
from unifiedopt.ops.arguments import as_axis, as_indices, as_tensor, check_shape, in_range, is_whole
from unifiedopt.ops.dispatch import FLOATS, backend_of, call, dtype_of, shape_of
from unifiedopt.ops.elementwise import cast, equal, maximum, softplus, where


def cross_entropy(logits: Tensor, labels: Any, ignore_index: int | None = None) -> Tensor:
    """The mean over examples. Classes are the last axis; `labels` are class numbers, or probabilities.

    Examples with the label `ignore_index` do not count. If none is left, the loss is 0.
    """
    shape = shape_of(logits)
    as_axis(-1, len(shape))
    if ignore_index is not None and not is_whole(ignore_index):
        raise InvalidTypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    if len(getattr(labels, "shape", ())) == len(shape) and dtype_of(labels) in FLOATS:
        check_shape("labels", labels, shape)
        if ignore_index is not None:
            raise InvalidValueError("ignore_index needs labels that are class numbers, got probabilities")
        return call(_of_probabilities, logits, labels)
    labels = as_tensor(labels, logits)
    check_shape("labels", labels, shape[:-1])
    return call(_of_classes, logits, floating=True, labels=as_indices("labels", labels), ignore_index=ignore_index)


def _of_probabilities(xp: Math, logits: Tensor, labels: Tensor) -> Tensor:
    log_p = reductions.log_softmax(logits)
    ruled_out = xp.logical_and(equal(labels, 0.0), equal(log_p, -math.inf))  # their product would be NaN
    return -reductions.mean(reductions.sum(labels * where(ruled_out, 0.0, log_p), axis=-1))


def _of_classes(xp: Math, logits: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    counts = None if ignore_index is None else xp.logical_not(equal(labels, int(ignore_index)))
    labels, valid = in_range("labels", labels if counts is None else where(counts, labels, 0), logits.shape[-1])
    losses = xp.cross_entropy(logits, labels)
    if valid is not None:
        losses = where(valid, losses, math.nan)
    if counts is None:
        return reductions.mean(losses)
    return reductions.sum(where(counts, losses, 0.0)) / cast(maximum(reductions.sum(counts), 1), dtype_of(losses))


def binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over all values. `targets` are in [0, 1], with the shape of `logits`."""
    backend_of(logits, targets)
    check_shape("targets", targets, shape_of(logits))

    def compute(xp: Math, logits: Tensor) -> Tensor:
        return reductions.mean(softplus(logits) - logits * cast(targets, dtype_of(logits)))

    return call(compute, logits, floating=True)
