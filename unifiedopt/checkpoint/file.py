"""A state dict as one safetensors file: written atomically, and read only if every byte is as it was written."""

import contextlib
import json
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from unifiedopt.adapters.base import Array, bfloat16, dtype_name
from unifiedopt.adapters.memory import aligned_empty, usable_cores
from unifiedopt.checkpoint.snapshot import FORMAT, VERSION, check_version
from unifiedopt.errors import FileAccessError, InvalidTypeError, InvalidValueError, MissingFileError
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import listed

STORABLE = {*WORKING_DTYPES, "bool", "complex64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
METADATA = {"format", "version", "run", "run_crc32"}
WORTH_A_THREAD = 1 << 18
"""Bytes."""
LARGE, PIECE = 1 << 20, 1 << 17
"""Values. A large array is read in pieces that fit the cache, into memory that gets huge pages, as in a new run."""


def write(path: Path, data: dict[str, Any]) -> None:
    arrays: dict[str, Array] = {}

    def set_aside(key: str, array: Array) -> str:
        if (dtype := dtype_name(array.dtype)) not in STORABLE:
            raise InvalidTypeError(f"a checkpoint cannot hold {key!r}, whose dtype is {array.dtype}")
        # safetensors takes the memory as it lies, whatever the strides.
        arrays[key] = np.asarray(array, dtype, order="C")
        return key

    data = _map_arrays(data, set_aside)
    run = json.dumps(data | {"tensors": _fingerprints(arrays)})
    metadata = {"format": FORMAT, "version": str(VERSION), "run": run, "run_crc32": _checksum(run)}
    try:
        _replace(path.resolve(), lambda new: save_file(arrays, new, metadata))
    except (OSError, SafetensorError) as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        reason = getattr(error, "strerror", None) or error
        raise kind(f"cannot write the checkpoint {path}: {reason}") from error


def _replace(path: Path, fill: Callable[[Path], None]) -> None:
    """The new file takes the name only once all of it is on the disk."""
    if path.exists() and not path.is_file():
        raise OSError("it is a folder or a device, not a file")
    # A folder, because safetensors may make temporary files of its own.
    with tempfile.TemporaryDirectory(".partial", f".{path.name[:50]}.", path.parent) as folder:
        new, blank = Path(folder, "new"), Path(folder, "blank")
        fill(new)
        blank.touch()  # has the permissions that the umask gives
        with new.open("rb+") as file:
            shutil.copymode(path if path.exists() else blank, new)
            os.fsync(file.fileno())
        new.replace(path)
    with contextlib.suppress(OSError):  # not every file system can flush a folder, and the file is in place
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: Path) -> dict[str, Any]:
    """Each array has memory of its own, apart from the file."""
    if not path.is_file():
        kind, problem = (FileAccessError, "it is not a file") if path.exists() else (MissingFileError, "no such file")
        raise kind(f"cannot read the checkpoint {path}: {problem}")
    try:
        with safe_open(path, framework="np") as file:
            data = _run(path, file.metadata() or {})
            arrays = _arrays(path, file, data.pop("tensors"))
        return _map_arrays(data, lambda _, key: arrays.pop(key))
    except InvalidValueError:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot read the checkpoint {path}: {error}") from error
    except SafetensorError as error:
        raise InvalidValueError(f"{path} {_diagnosis(path)} ({error})") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidValueError(f"{path} is damaged: its description of the run is malformed ({error!r})") from None


def _run(path: Path, metadata: dict[str, str]) -> Any:
    version = metadata.get("version", "")
    check_version(str(path), metadata.get("format"), int(version) if version.isdecimal() else version)
    if metadata.keys() != METADATA or _checksum(metadata["run"]) != metadata["run_crc32"]:
        raise InvalidValueError(f"{path} was altered or damaged: its settings and counters fail their checksum")
    return json.loads(metadata["run"])


def _arrays(path: Path, file: Any, expected: dict[str, Any]) -> dict[str, Array]:
    if odd := sorted(expected.keys() ^ set(file.keys())):
        raise InvalidValueError(f"{path} was altered or damaged: {listed(odd)} had not been saved, or is missing")
    arrays = {key: _array(file, key) for key in expected}
    found = _fingerprints(arrays)
    if changed := [key for key in expected if found[key] != expected[key]]:
        raise InvalidValueError(f"{path} was altered or damaged: the checksum fails for {listed(changed)}")
    return arrays


def _array(file: Any, key: str) -> Array:
    stored = file.get_slice(key)
    if stored.get_dtype() == "BF16":
        bfloat16()  # safetensors asks NumPy for it by name
    shape = stored.get_shape()
    if math.prod(shape) < LARGE:
        return file.get_tensor(key)  # type: ignore[no-any-return]
    array: Array = aligned_empty(shape, stored[:1].dtype)
    rows = max(1, PIECE // math.prod(shape[1:]))
    for start in range(0, len(array), rows):
        piece = slice(start, min(start + rows, len(array)))
        array[piece] = stored[piece]
    return array


def _diagnosis(path: Path) -> str:
    """Why safetensors refuses a file. One of its own starts with the length of a JSON object."""
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) == 9 and not start.endswith(b"{"):
        return "is not a unifiedopt checkpoint, or its start is damaged"
    return "is truncated or damaged"


def _map_arrays(data: dict[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    weights = {
        name: record
        | {
            "value": change(f"weights/{name}", record["value"]),
            "slots": {slot: change(f"state/{slot}/{name}", array) for slot, array in record["slots"].items()},
        }
        for name, record in data["weights"].items()
    }
    return data | {"weights": weights}


def _fingerprints(arrays: dict[str, Array]) -> dict[str, dict[str, Any]]:
    large = {key: array for key, array in arrays.items() if array.nbytes >= WORTH_A_THREAD}
    with ThreadPoolExecutor(usable_cores()) as pool:
        found = dict(zip(large, pool.map(_fingerprint, large.values())))
    return {key: found.get(key) or _fingerprint(array) for key, array in arrays.items()}


def _fingerprint(array: Array) -> dict[str, Any]:
    crc32 = zlib.crc32(array.reshape(-1).view(np.uint8).data)
    return {"dtype": dtype_name(array.dtype), "shape": list(array.shape), "crc32": crc32}


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))
