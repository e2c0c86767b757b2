"""One optimizer interface that gives the same weights on NumPy, PyTorch, TensorFlow, PaddlePaddle and JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from unifiedopt import ops, schedules
from unifiedopt.adapters.registry import backend, set_backend, use_backend
from unifiedopt.data import tensor, to_numpy, variables
from unifiedopt.errors import (
    FileAccessError,
    InvalidTypeError,
    InvalidValueError,
    MissingDependencyError,
    MissingFileError,
    RowIndexError,
    RuleError,
    UnifiedOptError,
    UnifiedOptWarning,
    UnsupportedError,
)
from unifiedopt.groups import Group
from unifiedopt.optimizer import Optimizer
from unifiedopt.rules import (
    ASGD,
    LARS,
    SGD,
    SOAP,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    AdEMAMix,
    Ftrl,
    Lamb,
    Lion,
    Momentum,
    Muon,
    Nadam,
    Prodigy,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
    ScheduleFreeSGD,
)
from unifiedopt.weights.pairs import Pairs
from unifiedopt.weights.sparse import SparseRows

if TYPE_CHECKING:
    from unifiedopt.checkpoint import load, save
    from unifiedopt.config import (
        AdamConfig,
        AdamWeightDecayConfig,
        LAMBConfig,
        RMSPropConfig,
        SGDConfig,
        from_config,
    )
    from unifiedopt.diagnosis import diff
    from unifiedopt.interop.takeover import from_native
    from unifiedopt.teaching import compare

__version__ = "0.1.0"

__all__ = [
    "LARS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamConfig", "AdamW", "AdamWeightDecayConfig",
    "Adamax", "FileAccessError", "Ftrl", "Group", "InvalidTypeError", "InvalidValueError", "LAMBConfig", "Lamb",
    "Lion", "MissingDependencyError", "MissingFileError", "Momentum", "Muon", "Nadam", "Optimizer", "Pairs", "RAdam",
    "RMSPropConfig", "RMSprop", "RowIndexError", "SGDConfig", "SparseRows", "UnifiedOptError", "UnifiedOptWarning",
    "UnsupportedError", "ASGD", "Rprop", "SOAP", "AdEMAMix", "Prodigy", "ScheduleFreeAdamW", "ScheduleFreeSGD",
    "RuleError",
    "backend", "compare", "diff", "from_config", "from_native", "load", "ops", "save", "schedules", "set_backend",
    "tensor", "to_numpy", "use_backend", "variables",
]  # fmt: skip

# Most programs use none of these, so they are imported when first asked for.
_ON_DEMAND = {
    "load": "checkpoint",
    "save": "checkpoint",
    "diff": "diagnosis",
    "from_native": "interop.takeover",
    "compare": "teaching",
} | {name: "config" for name in __all__ if name.lower().endswith("config")}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "config":
            return importlib.import_module("unifiedopt.config")
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'unifiedopt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"unifiedopt.{_ON_DEMAND[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
