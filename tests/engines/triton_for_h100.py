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
from unifiedopt_backends.torch import streams, triton_engine

RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "clip_norm": 30.0, "global_clip_norm": 40.0, "ema_decay": 0.9}
compiled, names = {}, {}


def compile_only(kernel, grid):
    def launch(*args, **options):
        code = kernel.warmup(*args, grid=grid, **options).asm
        names[code["ptx"]] = kernel.arg_names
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
for case in (word for word in sys.argv[1:] if word != "--numbers"):
    name, dtype = case.split(":")
    optimizer, weights = uo.rules.find(name)(**RECIPE), [torch.ones(n, dtype=getattr(torch, dtype)) for n in (5, 5000)]
    optimizer.apply_gradients([weight.clone() for weight in weights], weights)
    report[case] = {"kernels": optimizer.kernels_in_use, "compiled": list(compiled.values())}
    compiled.clear()
if "--numbers" in sys.argv:
    streams.is_on_gpu = torch.is_tensor
    rate = uo.schedules.Warmup(uo.schedules.Cosine(0.1, 100), 10)
    optimizer, weights = uo.Nadam(rate, skip_nonfinite=True, **RECIPE), [torch.ones(5)]
    optimizer.apply_gradients([torch.ones(5)], weights)
    report["numbers"] = [code for ptx, code in compiled.items() if "is_real" in names[ptx]]
print(json.dumps(report))
