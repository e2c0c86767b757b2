"""Compiles the kernels of `RULE:DTYPE ...` for an H100, from the arguments that a step would launch them with.

It needs no GPU, but a process of its own: Triton's interpreter changes the language for good.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt_backends.torch import triton_engine

RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "clip_norm": 30.0, "global_clip_norm": 40.0, "ema_decay": 0.9}
compiled = {}


def compile_only(kernel, grid):
    def launch(*args, **options):
        code = kernel.warmup(*args, grid=grid, **options).asm
        compiled[code["ptx"]] = {"cubin": len(code["cubin"]), "vectors": "ld.global.v" in code["ptx"]}

    return launch


target = GPUTarget("cuda", 90, 32)
driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
triton.runtime.driver.set_active(driver)
triton.JITFunction.__getitem__ = compile_only
backend = registry.load("torch")
backend.engines = lambda device: [triton_engine.TRITON]
NUMBA.takes = lambda *_: False
triton_engine.TRITON.device_memory = backend.memory

report = {}
for case in sys.argv[1:]:
    name, dtype = case.split(":")
    optimizer, weights = uo.rules.find(name)(**RECIPE), [torch.ones(n, dtype=getattr(torch, dtype)) for n in (5, 5000)]
    optimizer.apply_gradients([weight.clone() for weight in weights], weights)
    report[case] = {"kernels": optimizer.kernels_in_use, "compiled": list(compiled.values())}
    compiled.clear()
print(json.dumps(report))
