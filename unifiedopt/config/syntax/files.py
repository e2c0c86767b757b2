"""Reads a file into a tree. Its suffix says which format it has."""

import io
import os
from pathlib import Path

from unifiedopt.config.syntax.document import MAX_BYTES, Node, Place
from unifiedopt.errors import FileAccessError, MissingFileError


def read_file(path: str | os.PathLike[str]) -> Node:
    source = os.fsdecode(path)
    text, suffix = _text(source), Path(source).suffix.lower()
    if suffix == ".json":
        from unifiedopt.config.syntax.parse_json import parse
    elif suffix in (".yaml", ".yml"):
        from unifiedopt.config.syntax.parse_yaml import parse
    else:
        from unifiedopt.config.syntax.parse_prototext import parse
    return parse(text, source)


def _text(source: str) -> str:
    if "\n" in source or "\0" in source:
        raise Place("config").error("a string must be the path of a file, got a config's text; save it first")
    try:
        with open(source, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileAccessError
        raise kind(error.errno, error.strerror, source) from None
    if len(content) > MAX_BYTES:
        raise Place(source).error(f"a config file may be at most {MAX_BYTES // 2**20} MiB")
    if b"\0" in content:
        raise Place(source).error("a config must be UTF-8 text, got UTF-16 or a binary file; save it as UTF-8")
    # Everything that is read is ASCII, so a comment in another encoding does no harm.
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace").read()
