"""What a model's arrays mean, in terms that every framework shares."""

from typing import NamedTuple

from unifiedopt.adapters.math import Tensor


class Layout(NamedTuple):
    """One array of one layer. Between frameworks, arrays are paired by `kind` and `role`, and turned by `axes`."""

    framework: str
    layer: str
    """The layer's dotted path in its model."""
    kind: str
    """Such as "linear" or "conv"; "other" for a layer that the adapter does not know."""
    role: str
    """Such as "kernel", "bias" or "mean"; in an unknown layer, the array's own name."""
    axes: tuple[str, ...] | None = None
    """The meaning of each axis, if it is known. "a*b" is two axes merged into one, of which b varies faster."""
    optional: bool = False
    """Bookkeeping that takes no part in the model's output, and that other frameworks may lack."""
    caveat: str | None = None
    """Why turning by `axes` may not be enough."""


class Part(NamedTuple):
    """Anything that a model must get back to be the same model: a weight, trained or not, or a statistic."""

    name: str
    tensor: Tensor
    trained: bool
    layout: Layout | None = None


def spatial_axes(count: int) -> tuple[str, ...]:
    return ("depth", "height", "width")[3 - count :]
