"""A private interface that is missing, or a setting of Numba's, costs speed and gives one warning."""

import os
import subprocess
import sys

import pytest

from unifiedopt.engines.cpu import kernels

STEPS = """
import warnings
import numpy as np
{damage}
import unifiedopt as uo
uo.set_backend({backend!r})
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for rule in uo.Momentum, uo.LARS:
        opt = rule(1.0, momentum=0.5, **dict(always_adapt=False) if rule is uo.LARS else {{}})
        weight = uo.variables(np.zeros(3, "float32"))
        for _ in range(2):
            weight = opt.apply_gradients(opt.gradient(uo.ops.sum, weight))
        assert uo.to_numpy(weight).tolist() == [-2.5] * 3
print(sum(warning.category is uo.UnifiedOptWarning for warning in caught), *opt.kernels_in_use)
"""


def outcome(backend, damage="", **variables):
    program = STEPS.format(backend=backend, damage=damage)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} | variables
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("setting", [{"NUMBA_DISABLE_JIT": "1"}, {"NUMBA_OPT": "0"}], ids=str)
def test_numbas_own_settings(setting):
    assert outcome("numpy") == "0 numba"  # so the cache has these kernels, from other settings
    assert outcome("numpy", **setting) == "1 ops"


def test_the_cache_tells_settings_apart(tmp_path):
    for level in "23":
        assert outcome("numpy", **{kernels.CACHE_VARIABLE: str(tmp_path), "NUMBA_OPT": level}) == "0 numba"
    assert len(list(tmp_path.iterdir())) == 4


DAMAGES = [
    ("numpy", "import unifiedopt.adapters.memory as m; m._DATA_OFFSET += 8", "numba"),
    ("torch", "import torch; del torch._C._dynamo.guards.TensorGuards", "ops"),
    ("torch", "import torch; del torch._C._has_storage", "ops"),
    ("paddle", "import paddle; paddle.Tensor._bump_inplace_version = None", "ops"),
    ("jax", "import jax, jaxlib.xla_client as client; del client.batched_block_until_ready", "xla"),
    ("tensorflow", "from tensorflow.python import pywrap_tfe; del pywrap_tfe.TFE_ToDlpackCapsule", "xla"),
]


@pytest.mark.parametrize(
    ("name", "damage", "kernel"), [pytest.param(*case, marks=pytest.mark.backend(case[0])) for case in DAMAGES]
)
def test_a_private_interface_that_is_missing(name, damage, kernel):
    assert outcome(name, damage) == f"1 {kernel}"
