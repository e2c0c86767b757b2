"""The cache of compiled kernels saves time, and can cost nothing else."""

import os
import subprocess
import sys

import numpy as np

import unifiedopt as uo
from unifiedopt.engines.cpu import kernels

STEP = """
import sys, numpy, unifiedopt as uo
print(uo.SGD(0.5).apply_gradients(numpy.ones(1), numpy.ones(1))[0], "numba" in sys.modules)
"""


def step_with_cache(folder):
    environment = os.environ | {kernels.CACHE_VARIABLE: str(folder)}
    result = subprocess.run([sys.executable, "-c", STEP], env=environment, capture_output=True, text=True, check=True)
    weight, compiled = result.stdout.split()
    assert (weight, result.stderr) == ("0.5", "")
    return compiled == "True"


def test_a_kernel_is_compiled_once_and_again_if_damaged(tmp_path):
    assert step_with_cache(tmp_path)
    assert not step_with_cache(tmp_path)
    (file,) = tmp_path.iterdir()
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 0xFF
    file.write_bytes(content)
    assert step_with_cache(tmp_path)
    assert not step_with_cache(tmp_path)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert step_with_cache(tmp_path / "file" / "cache")


def test_new_numbers_need_no_new_kernel():
    weight, optimizer = np.ones(3), uo.AdamW(lambda step: 0.1 / (step + 1))
    optimizer.apply_gradients(np.ones(3), weight)
    loaded, plan = kernels.load.cache_info().misses, optimizer._stepper.plan
    optimizer.beta_1, optimizer.weight_decay = 0.5, 0.3
    optimizer.apply_gradients(np.ones(3), weight)
    uo.AdamW(0.7, 0.1, 0.2, 0.3).apply_gradients(np.ones((2, 5)), np.ones((2, 5)))
    assert kernels.load.cache_info().misses == loaded
    assert optimizer._stepper.plan is plan
