"""Precompile the header of MLX's CPU kernels into MLX_CPU_CACHE_DIR, where g++ finds it beside their sources.

The tests make hundreds of kernels, and parsing the header is four fifths of the time that each takes.
"""

import os
import subprocess
from pathlib import Path

import mlx.core

HEADER = "mlx/backend/cpu/compiled_preamble.h"
include = Path(mlx.core.__file__).with_name("include")
target = Path(os.environ["MLX_CPU_CACHE_DIR"], f"{HEADER}.gch")
target.parent.mkdir(parents=True, exist_ok=True)
flags = ["-std=c++17", "-O3", "-fPIC", "-w", "-x", "c++-header", f"-I{include}"]
subprocess.run(["g++", *flags, include / HEADER, "-o", target], check=True)
