"""Runs whose description does not fit safetensors' header, and the permissions of a new file."""

import json
import os

import numpy as np
import pytest
from checkpoint_runs import assert_identical, busy_adam, start, train
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

import unifiedopt as uo
from unifiedopt.checkpoint import file


def header_length(path):
    with path.open("rb") as stream:
        return int.from_bytes(stream.read(8), "little")


def test_the_limit_is_that_of_safetensors(tmp_path):
    path = tmp_path / "padded.safetensors"
    path.write_bytes(file.HEADER_LIMIT.to_bytes(8, "little") + b"{}".ljust(file.HEADER_LIMIT))
    assert load_file(path) == {}
    with path.open("r+b") as stream:
        stream.write((file.HEADER_LIMIT + 1).to_bytes(8, "little"))
    with pytest.raises(SafetensorError, match="(?i)too ?large"):
        load_file(path)
    path.unlink()


def test_a_description_that_is_too_long_becomes_an_array(tmp_path, monkeypatch):
    opt, path = busy_adam(), tmp_path / "run.safetensors"
    weights = train(opt, start(), range(4))
    uo.save(path, opt, weights)
    usual, limit = load_file(path), header_length(path) - 1
    monkeypatch.setattr(file, "HEADER_LIMIT", limit)
    uo.save(path, opt, weights)
    assert header_length(path) < limit / 2

    tensors = load_file(path)
    with safe_open(path, "np") as opened:
        save_file(tensors, tmp_path / "rewritten.safetensors", opened.metadata())
    assert json.loads(tensors.pop("run").tobytes())["settings"] == opt.to_config()
    assert_identical(tensors, usual)
    unbroken = train(opt, weights, range(4, 9))
    for one in tmp_path.iterdir():
        assert_identical(train(*uo.load(one), range(4, 9)), unbroken)


def test_a_flipped_bit_in_such_a_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "HEADER_LIMIT", 300)
    uo.save(path := tmp_path / "run.safetensors", uo.SGD(), [np.ones(2)])
    assert "run" in load_file(path)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(uo.InvalidValueError, match=r"damaged|not a unifiedopt checkpoint|newer"):
            uo.load(path)


def test_too_many_arrays_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    uo.save(path := tmp_path / "run.safetensors", uo.SGD(), start())
    before = path.read_bytes()
    monkeypatch.setattr(file, "HEADER_LIMIT", 1000)
    monkeypatch.delattr(file, "_replacing")
    with pytest.raises(uo.InvalidValueError, match="its 50 arrays need a header of .* allows 1,000"):
        uo.save(path, uo.SGD(), [np.ones(1) for _ in range(50)])
    assert path.read_bytes() == before


def test_a_file_is_made_in_its_own_folder_with_the_usual_permissions(tmp_path, monkeypatch):
    """On Windows it would otherwise keep the access list of the folder that it was made in."""
    seen, flush = [], os.fsync

    def look(descriptor):
        seen.append([one.stat().st_mode for one in tmp_path.glob(".*")])
        flush(descriptor)

    (tmp_path / "plain").touch()
    monkeypatch.setattr(os, "fsync", look)
    uo.save(tmp_path / "run.safetensors", uo.SGD(), start())
    assert seen[0] == [(tmp_path / "plain").stat().st_mode]
