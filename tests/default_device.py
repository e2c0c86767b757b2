"""For tests whose result depends on where a framework puts new tensors."""

import importlib

import unifiedopt as uo


def on_cpu(backend=None):
    """By the framework's own word. Most prefer a GPU if there is one."""
    name = backend or uo.backend()
    module = importlib.import_module("mlx.core" if name == "mlx" else name)
    return {
        "numpy": lambda: True,
        "torch": lambda: module.get_default_device().type == "cpu",
        "tensorflow": lambda: "CPU" in module.zeros(1).device,
        "paddle": lambda: module.get_device() == "cpu",
        "jax": lambda: module.default_backend() == "cpu",
        "mlx": lambda: module.default_device() == module.cpu,
    }[name]()


def assert_numba_on_a_cpu(optimizer):
    assert (optimizer.kernels_in_use == ["numba"]) == on_cpu(), optimizer.kernels_in_use
