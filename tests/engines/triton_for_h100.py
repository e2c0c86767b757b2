"""Compiles the kernels of `RULE:DTYPE[:KIND] ...` for an H100, from the arguments that a step would launch them with.

It needs no GPU, but a process of its own: Triton's interpreter changes the language for good.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import unifiedopt as uo
from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt_backends.torch import streams, triton_engine
from unifiedopt_backends.torch.around_products import AroundProducts

RECIPE = {"weight_decay": 0.1, "clip_value": 1.5, "clip_norm": 30.0, "global_clip_norm": 40.0, "ema_decay": 0.9}
KINDS = {"": RECIPE, "matrix": {}, "rows": {"lazy": True}, "compact": {"state_bits": 8}}
KINDS["cautious"] = {"cautious": True}
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
compiled, names = {}, {}


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin), file.flush()
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_only(kernel, grid):
    def launch(*args, **options):
        code = kernel.warmup(*args, grid=grid, **options).asm
        names[code["ptx"]] = kernel.arg_names
        found = {"vectors": "ld.global.v" in code["ptx"], "is_approximate": "div.full" in code["ptx"]}
        compiled[code["ptx"]] = found | {"cubin": len(code["cubin"]), "spilled": spilled_bytes(code["cubin"])}

    return launch


target = GPUTarget("cuda", 90, 32)
driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
triton.runtime.driver.set_active(driver)
triton.JITFunction.__getitem__ = compile_only
backend = registry.load("torch")
backend.engines = lambda device: [triton_engine.TRITON, AroundProducts(triton_engine.TRITON)]
backend.math.on_accelerator = lambda like: True
NUMBA.takes = lambda *_: False
backend.device_memory = backend.memory
triton_engine.try_summing = torch._assert_async = lambda *_: True  # these read what a kernel has written

report = {}
for case in (word for word in sys.argv[1:] if word != "--numbers"):
    name, dtype, kind = (*case.split(":"), "")[:3]
    shapes = {"matrix": [(256, 512)], "rows": [(100, 64)]}.get(kind, (5, 5000))
    optimizer = uo.rules.find(name)(**KINDS[kind])
    weights = [torch.ones(shape, dtype=getattr(torch, dtype)) for shape in shapes]
    optimizer.apply_gradients([weight.clone() for weight in weights], weights)
    report[case] = {"kernels": optimizer.kernels_in_use, "compiled": list(compiled.values())}
    compiled.clear()
if "--numbers" in sys.argv:
    streams.is_on_gpu = torch.is_tensor
    rate = uo.schedules.Warmup(uo.schedules.Cosine(0.1, 100), 10)
    optimizer, weights = uo.Nadam(rate, skip_nonfinite=True, **RECIPE), [torch.ones(5), torch.ones(5).double()]
    optimizer.apply_gradients([weight.clone() for weight in weights], weights)
    report["numbers"] = [code for ptx, code in compiled.items() if "is_real" in names[ptx]]
print(json.dumps(report))
