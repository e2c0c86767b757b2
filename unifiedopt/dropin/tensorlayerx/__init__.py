"""`tensorlayerx.optimizers` on every backend: `import unifiedopt.dropin.tensorlayerx as optimizers`.

The signatures, defaults and formulas are those of TensorLayerX on TensorFlow. Neither it nor a framework is imported.
"""

from unifiedopt.dropin.tensorlayerx import lr
from unifiedopt.dropin.tensorlayerx.clipping import ClipByGlobalNorm, ClipGradByNorm, ClipGradByValue
from unifiedopt.dropin.tensorlayerx.signatures import (
    LARS,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    Ftrl,
    Lamb,
    Momentum,
    Nadam,
    RMSprop,
)

__all__ = [
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Adamax",
    "ClipByGlobalNorm",
    "ClipGradByNorm",
    "ClipGradByValue",
    "Ftrl",
    "Lamb",
    "Momentum",
    "Nadam",
    "RMSprop",
    "lr",
]
