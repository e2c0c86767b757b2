"""Kernels as machine code: compiled by Numba once, then loaded from a per-user cache.

Numba's own cache needs Numba imported and initialised, which alone takes longer than a warm start may, and it
does not notice a damaged file. So the object code is kept here with a checksum, and loaded by llvmlite.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CACHE_VARIABLE = "UNIFIEDOPT_CACHE_DIR"
_CHECKSUM_BYTES = 32
_NUMBA_SETTING = re.compile("NUMBA_(?!NUM_THREADS|CACHE_DIR)")


@dataclass(frozen=True)
class Kernel:
    address: int
    call: Callable[[int], None]
    """Takes a job's address, and releases the GIL."""
    owner: Any
    """Keeps the code in memory."""


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("unifiedopt"))


@functools.cache
def load(text: str, dtype: str) -> Kernel:
    from llvmlite import binding as llvm

    key = hashlib.sha256("\n".join([_toolchain(), dtype, text]).encode()).hexdigest()
    path = cache_folder() / f"{key}.kernel"
    payload = _read(path)
    if payload is None:
        from unifiedopt.engines.cpu.primitives import compile_kernel

        symbol, code = compile_kernel(text, dtype, _target_machine(), tile_shape(dtype))
        payload = symbol.encode() + b"\0" + code
        _write(path, payload)
    name, _, machine_code = payload.partition(b"\0")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    address = engine.get_function_address(name.decode())
    return Kernel(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)


@functools.cache
def _processor() -> tuple[str, str]:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def converts_float16() -> bool:
    """An x86 without F16C would need functions of the compiler's runtime, which kernels cannot call."""
    return "-f16c" not in _processor()[1].split(",")


def tile_shape(dtype: str) -> tuple[int, int]:
    """The rows and columns of a product that the processor's vector registers can sum at once."""
    features = _processor()[1].split(",")
    rows, row_bytes = (8, 128) if "+avx512f" in features else (6, 64 if {"+avx", "+neon"} & {*features} else 32)
    return rows, row_bytes // (4 if dtype == "float32" else 8)


@functools.cache
def _toolchain() -> str:
    """Everything but its source that decides a kernel's code."""
    import llvmlite

    primitives = [Path(__file__).with_name(name).read_text("utf-8") for name in ("primitives.py", "vectors.py")]
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if _NUMBA_SETTING.match(name)]
    settings += [path.read_text("utf-8") for path in [Path(".numba_config.yaml")] if path.is_file()]
    return "\n".join([llvmlite.__version__, *_processor(), *primitives, *settings])


def _target_machine() -> Any:
    from llvmlite import binding as llvm

    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:_CHECKSUM_BYTES] == _checksum(path, content[_CHECKSUM_BYTES:]):
            return content[_CHECKSUM_BYTES:]
    return None


def _write(path: Path, payload: bytes) -> None:
    with contextlib.suppress(OSError):  # without a cache, the next process compiles again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(path, payload) + payload)
        os.replace(file.name, path)
