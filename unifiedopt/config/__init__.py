"""Optimizers from config files, and unifiedopt's own config format."""

from unifiedopt.config.garden.typed import AdamConfig, AdamWeightDecayConfig, LAMBConfig, RMSPropConfig, SGDConfig
from unifiedopt.config.loading import from_config, read_config
from unifiedopt.config.names import TensorFlowName
from unifiedopt.config.own_format import to_config

__all__ = [
    "AdamConfig",
    "AdamWeightDecayConfig",
    "LAMBConfig",
    "RMSPropConfig",
    "SGDConfig",
    "TensorFlowName",
    "from_config",
    "read_config",
    "to_config",
]
