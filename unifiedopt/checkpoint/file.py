"""A state dict as one safetensors file: written atomically, and read only if every byte is as it was written."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from unifiedopt.adapters.base import Array, bfloat16
from unifiedopt.checkpoint.snapshot import FORMAT, VERSION, check_version
from unifiedopt.errors import FileAccessError, InvalidTypeError, InvalidValueError, MissingFileError
from unifiedopt.weights.checks import WORKING_DTYPES
from unifiedopt.weights.tree import listed

STORABLE = {*WORKING_DTYPES, "bool", "complex64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))}
METADATA = {"format", "version", "run", "run_crc32"}
WORTH_A_THREAD = 1 << 18
"""Bytes."""


def write(path: Path, data: dict[str, Any]) -> None:
    arrays: dict[str, Array] = {}

    def set_aside(key: str, array: Array) -> str:
        if array.dtype.name not in STORABLE:
            raise InvalidTypeError(f"a checkpoint cannot hold {key!r}, whose dtype is {array.dtype}")
        # safetensors takes the memory as it lies, whatever the strides.
        arrays[key] = np.asarray(array, array.dtype.name, order="C")
        return key

    data = _map_arrays(data, set_aside)
    with ThreadPoolExecutor() as pool:
        fingerprints = {key: _fingerprint(pool, array) for key, array in arrays.items()}
    run = json.dumps(data | {"tensors": {key: one.result() for key, one in fingerprints.items()}})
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
    if not path.is_file():
        kind, problem = (FileAccessError, "it is not a file") if path.exists() else (MissingFileError, "no such file")
        raise kind(f"cannot read the checkpoint {path}: {problem}")
    try:
        with safe_open(path, framework="np") as file:
            data = _run(path, file.metadata() or {})
            arrays = _arrays(path, file, data.pop("tensors"))
        return _map_arrays(data, lambda _, key: arrays[key])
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
    if any(file.get_slice(key).get_dtype() == "BF16" for key in expected):
        bfloat16()  # safetensors asks NumPy for it by name
    arrays, fingerprints = {}, {}
    with ThreadPoolExecutor() as pool:  # one array is checked while the next is read
        for key in expected:
            arrays[key] = file.get_tensor(key)
            fingerprints[key] = _fingerprint(pool, arrays[key])
    if changed := [key for key, one in fingerprints.items() if one.result() != expected[key]]:
        raise InvalidValueError(f"{path} was altered or damaged: the checksum fails for {listed(changed)}")
    return arrays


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


def _fingerprint(pool: ThreadPoolExecutor, array: Array) -> Future[dict[str, Any]]:
    def compute() -> dict[str, Any]:
        crc32 = zlib.crc32(array.reshape(-1).view(np.uint8).data)
        return {"dtype": array.dtype.name, "shape": list(array.shape), "crc32": crc32}

    if array.nbytes >= WORTH_A_THREAD:
        return pool.submit(compute)
    done: Future[dict[str, Any]] = Future()
    done.set_result(compute())
    return done


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))
