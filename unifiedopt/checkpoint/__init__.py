"""A run as backend-neutral data: in memory as a state dict, or in one safetensors file."""

from unifiedopt.checkpoint.api import load, load_state_dict, save, state_dict

__all__ = ["load", "load_state_dict", "save", "state_dict"]
