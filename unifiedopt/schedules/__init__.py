"""Learning-rate schedules: small values that print, compare, serialise and compose."""

from unifiedopt.schedules.base import Schedule
from unifiedopt.schedules.composers import Join, Offset, Product, Warmup
from unifiedopt.schedules.decay import Constant, Cosine, Exponential, InverseTime, Polynomial, Power, Transformer
from unifiedopt.schedules.phases import CosineRestarts, CosineSteps, ManualSteps, OneCycle, WarmupStableDecay
from unifiedopt.schedules.reading import from_config

__all__ = [
    "Constant",
    "Cosine",
    "CosineRestarts",
    "CosineSteps",
    "Exponential",
    "InverseTime",
    "Join",
    "ManualSteps",
    "Offset",
    "OneCycle",
    "Polynomial",
    "Power",
    "Product",
    "Schedule",
    "Transformer",
    "Warmup",
    "WarmupStableDecay",
    "from_config",
]
