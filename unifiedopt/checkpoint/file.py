"""A state dict as one safetensors file: written atomically, and read only if every byte is as it was written.

A safetensors file is the length of its header in 8 bytes, the header as JSON, and the arrays end to end. The library
of that name is not used here: it cannot checksum what it writes, and it panics or aborts when memory runs out.
"""

import contextlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from unifiedopt.adapters.base import Array, bfloat16, dtype_name
from unifiedopt.adapters.memory import aligned_empty
from unifiedopt.checkpoint.snapshot import FORMAT, VERSION, check_version
from unifiedopt.errors import FileAccessError, InvalidTypeError, InvalidValueError, MissingFileError
from unifiedopt.weights.tree import listed

DTYPES = {"bool": ("BOOL", 1), "bfloat16": ("BF16", 2), "complex64": ("C64", 8)}
"""For each dtype that a file can hold, its name in the header and its size in bytes."""
DTYPES |= {f"float{8 * size}": (f"F{8 * size}", size) for size in (2, 4, 8)}
DTYPES |= {f"{kind}{8 * n}": (f"{kind[0].upper()}{8 * n}", n) for kind in ("int", "uint") for n in (1, 2, 4, 8)}
DTYPES["complex128"] = "F64", 16  # the format has no such type, so the header shows pairs along one more axis
METADATA = {"format", "version", "run", "run_crc32"}
HEADER_LIMIT = 100_000_000
"""The longest header that safetensors reads."""
RUN = "run"
"""The key of the run's description: in the metadata or, if it is too long for the header, among the arrays."""
PIECE = 1 << 18
"""Bytes that are copied and checksummed together, few enough to stay in the cache."""
WRITE_BEHIND = 1 << 23
"""Bytes after which the disk is told to start writing, so that it works while the rest is checksummed."""


def write(path: Path, data: dict[str, Any]) -> None:
    arrays: dict[str, Array] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def set_aside(key: str, array: Array) -> str:
        if (dtype := dtype_name(array.dtype)) not in DTYPES:
            raise InvalidTypeError(f"a checkpoint cannot hold {key!r}, whose dtype is {array.dtype}")
        arrays[key], tensors[key] = array, {"dtype": dtype, "shape": list(array.shape), "crc32": 2**32 - 1}
        return key

    run = json.dumps(_map_arrays(data, set_aside))
    order = sorted(arrays, key=lambda key: -arrays[key].itemsize)  # widest first keeps all aligned
    # The header holds the checksums, so it is written last. Until then they have their longest value, to measure it.
    longest = _described(run, tensors)
    for apart in ({}, {RUN: {"dtype": "uint8", "shape": [len(longest)]}}):
        entries = json.dumps(_index(tensors | apart, [*order, *apart]), separators=(",", ":"))
        if (room := (len(_header(longest, entries, bool(apart))) + len(str(2**32))) // 8 * 8 + 8) <= HEADER_LIMIT:
            break
    else:
        raise InvalidValueError(
            f"cannot write the checkpoint {path}: its {len(arrays):,} arrays need a header of {room:,} bytes, and "
            f"safetensors allows {HEADER_LIMIT:,}; stack small weights into larger ones, or shorten their names"
        )
    try:
        with _replacing(path.resolve()) as file:
            sent = file.seek(8 + room)
            for key in order:
                crc32 = 0
                for piece in _pieces(np.asarray(arrays[key], tensors[key]["dtype"], order="C")):
                    copy = bytes(piece)  # another thread or process may change the array between checksum and write
                    crc32 = zlib.crc32(copy, crc32)
                    file.write(copy)
                    if len(copy) == PIECE and file.tell() - sent >= WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                        os.posix_fadvise(file.fileno(), sent, 0, os.POSIX_FADV_DONTNEED)
                        sent = file.tell()
                tensors[key]["crc32"] = crc32
            text = _described(run, tensors)
            if apart:
                file.write((text := text.ljust(len(longest))).encode())
            file.seek(0)
            file.write(room.to_bytes(8, "little") + _header(text, entries, bool(apart)).ljust(room))
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(f"cannot write the checkpoint {path}: {error.strerror or error}") from error


def _described(run: str, tensors: dict[str, Any]) -> str:
    """`run` is a JSON object that is already encoded, which is slow if there are many arrays."""
    return f'{run[:-1]}, "tensors": {json.dumps(tensors)}}}'


def _header(text: str, entries: str, is_apart: bool) -> bytes:
    metadata = {"format": FORMAT, "version": str(VERSION), RUN: "" if is_apart else text, "run_crc32": _checksum(text)}
    return f'{{"__metadata__":{json.dumps(metadata, separators=(",", ":"))},{entries[1:]}'.encode()


def _index(tensors: dict[str, Any], order: list[str]) -> dict[str, Any]:
    """The header's entry for each array, if they lie end to end in this order."""
    index, end = {}, 0
    for key in order:
        (dtype, size), shape = DTYPES[tensors[key]["dtype"]], tensors[key]["shape"]
        start, end = end, end + size * math.prod(shape)
        index[key] = {"dtype": dtype, "shape": shape + [2] * (size == 16), "data_offsets": [start, end]}
    return index


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the name `path` only once all of it is on the disk.

    It is made in the same folder, and not by `tempfile`: a rename keeps the permissions that a file started with.
    """
    if path.exists() and not path.is_file():
        raise OSError("it is a folder or a device, not a file")
    new = path.with_name(f".{path.name[:50]}.{os.urandom(8).hex()}.partial")
    try:
        with new.open("xb") as file:
            if path.exists():
                shutil.copymode(path, new)
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can flush a folder, and the file is in place
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: Path) -> dict[str, Any]:
    """The state dict in the file. Its arrays are new, so they outlive the file and may be changed."""
    if not path.is_file():
        kind, problem = (FileAccessError, "it is not a file") if path.exists() else (MissingFileError, "no such file")
        raise kind(f"cannot read the checkpoint {path}: {problem}")
    try:
        with path.open("rb") as file:
            run, index = _read_header(path, file)
            arrays = _read_arrays(path, file, index, run.pop("tensors"))
        return _map_arrays(run, lambda _, key: arrays.pop(key))
    except InvalidValueError:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot read the checkpoint {path}: {error}") from error
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidValueError(f"{path} is damaged: its header is malformed ({error!r:.200})") from None


def _read_header(path: Path, file: BinaryIO) -> tuple[Any, dict[str, Any]]:
    """The description of the run, and the header's entry for each array."""
    start, size = file.read(9), os.fstat(file.fileno()).st_size
    if start[8:] not in (b"", b"{"):
        raise InvalidValueError(f"{path} is not a unifiedopt checkpoint, or its start is damaged")
    if (length := int.from_bytes(start[:8], "little")) > size - 8 or not length:
        raise InvalidValueError(f"{path} is truncated or damaged: it ends within its header")
    index = json.loads(start[8:] + file.read(length - 1))
    metadata = index.pop("__metadata__", {})
    version = metadata.get("version", "")
    check_version(str(path), metadata.get("format"), int(version) if version.isdecimal() else version)
    if (end := 8 + length + max((entry["data_offsets"][1] for entry in index.values()), default=0)) != size:
        raise InvalidValueError(f"{path} is truncated or damaged: it has {size} bytes, and its header says {end}")
    text, apart = metadata.get(RUN), {}
    if text == "" and RUN in index:
        first, last = index[RUN]["data_offsets"]
        file.seek(8 + length + first)
        text = file.read(last - first).decode()
        file.seek(8 + length)
        apart[RUN] = {"dtype": "uint8", "shape": [len(text)], "crc32": int(_checksum(text))}
    if metadata.keys() != METADATA or _checksum(text) != metadata["run_crc32"]:
        raise InvalidValueError(f"{path} was altered or damaged: its settings and counters fail their checksum")
    run = json.loads(text)
    run["tensors"] |= apart
    return run, index


def _read_arrays(path: Path, file: Any, index: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Array]:
    if odd := sorted(tensors.keys() ^ index.keys()):
        raise InvalidValueError(f"{path} was altered or damaged: {listed(odd)} had not been saved, or is missing")
    expected = _index(tensors, sorted(index, key=lambda key: index[key]["data_offsets"]))
    # Shapes are compared first, so that a damaged one is never allocated and reported as a lack of memory.
    changed, arrays = [key for key in index if index[key] != expected[key]], {}
    for key in () if changed else expected:
        dtype, crc32 = tensors[key]["dtype"], 0
        arrays[key] = aligned_empty(tensors[key]["shape"], bfloat16() if dtype == "bfloat16" else dtype)
        for piece in _pieces(arrays[key]):
            file.readinto(piece)
            crc32 = zlib.crc32(piece, crc32)
        if crc32 != tensors[key]["crc32"]:
            changed.append(key)
    if changed:
        raise InvalidValueError(f"{path} was altered or damaged: the checksum fails for {listed(changed)}")
    return arrays


def _map_arrays(data: dict[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """The state dict with `change(key in the file, array)` in place of each array."""
    weights = {
        name: record
        | {
            "value": change(f"weights/{name}", record["value"]),
            "slots": {slot: change(f"state/{slot}/{name}", array) for slot, array in record["slots"].items()},
        }
        for name, record in data["weights"].items()
    }
    extra_state = {
        name: state | {"arrays": [change(f"extra/{i}/{name}", array) for i, array in enumerate(state["arrays"])]}
        for name, state in data.get("extra_state", {}).items()
    }
    changed = data | {"weights": weights, "extra_state": extra_state}
    if example := data.get("example"):
        arrays = [change(f"example/{index}", array) for index, array in enumerate(example["arrays"])]
        changed["example"] = example | {"arrays": arrays}
    return changed


def _pieces(array: Array) -> Iterator[memoryview]:
    """Views of the bytes of a row-major array."""
    memory = array.reshape(-1).view(np.uint8).data
    return (memory[start : start + PIECE] for start in range(0, len(memory), PIECE))


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))
