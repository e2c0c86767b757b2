"""The file: its format, atomic saves, and the refusal of anything that is not as it was written."""

import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import threading
import tracemalloc
import zlib

import numpy as np
import pytest
import safetensors
from checkpoint_runs import arrays, assert_identical, busy_adam, start, train
from safetensors.numpy import load_file, save_file

import unifiedopt as uo
from unifiedopt.checkpoint.file import DTYPES, read, write


@pytest.fixture
def path(tmp_path):
    opt = busy_adam()
    uo.save(tmp_path / "run.safetensors", opt, train(opt, start(), range(4)))
    return tmp_path / "run.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def assert_refused(path, message):
    weights = start(seed=5)
    with pytest.raises(uo.InvalidValueError, match=message):
        uo.load(path, into=weights)
    assert_identical(weights, arrays(5))


def test_safetensors_alone_reads_the_documented_format(path):
    opt, weights = uo.load(path)
    tensors, metadata = load_file(path), metadata_of(path)
    run = json.loads(metadata["run"])
    assert (metadata["format"], metadata["version"]) == ("unifiedopt-checkpoint", "1")
    assert int(metadata["run_crc32"]) == zlib.crc32(metadata["run"].encode())
    assert (run["step"], run["pending"], run["settings"]) == (1, 1, opt.to_config())
    assert run["tensors"]["weights/kernel"] == {
        "dtype": "float64",
        "shape": [4, 3],
        "crc32": zlib.crc32(weights["kernel"].tobytes()),
    }
    np.testing.assert_array_equal(tensors["weights/kernel"], weights["kernel"])
    np.testing.assert_array_equal(tensors["state/m/kernel"], opt.state()["kernel"]["m"])


def test_a_truncated_or_extended_file_is_refused(path):
    whole = path.read_bytes()
    for length in [*range(12), *range(12, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated")
    path.write_bytes(whole + b"\0")
    assert_refused(path, "damaged")


def test_a_flipped_bit_anywhere_is_refused(tmp_path):
    path, opt = tmp_path / "small.safetensors", uo.Momentum(engine="reference")
    weights = opt.apply_gradients([np.ones(2, "float32")], [np.ones(2, "float32")])
    uo.save(path, opt, weights)
    whole, before = path.read_bytes(), weights[0].copy()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(uo.InvalidValueError, match=r"damaged|not a unifiedopt checkpoint|newer"):
            uo.load(path, into=weights)
    np.testing.assert_array_equal(weights[0], before)


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda t, m: t.update({"state/m/bias": -t["state/m/bias"]}), "checksum fails for 'state/m/bias'"),
        (lambda t, m: t.update({"weights/kernel": t["weights/kernel"].reshape(3, 4)}), "fails for 'weights/kernel'"),
        (lambda t, m: t.update({"weights/bias": t["weights/bias"].view("int64")}), "fails for 'weights/bias'"),
        (lambda t, m: t.pop("state/v/bias"), "altered.*'state/v/bias'"),
        (lambda t, m: t.update(extra=np.ones(1)), "altered.*'extra'"),
        (lambda t, m: m.update(run=m["run"].replace('"step": 1', '"step": 2')), "altered.*counters"),
        (lambda t, m: m.update(version="2"), "version 2, which is newer.*upgrade"),
        (lambda t, m: m.clear(), "not a unifiedopt checkpoint"),
        (lambda t, m: m.update(run="[]", run_crc32=str(zlib.crc32(b"[]"))), "malformed"),
    ],
)
def test_a_file_that_was_rewritten_is_refused(path, alter, message):
    tensors, metadata = load_file(path), metadata_of(path)
    alter(tensors, metadata)
    save_file(tensors, path, metadata or None)
    assert_refused(path, message)


def test_damage_to_a_large_array_is_found(tmp_path):
    table = np.arange(1100 * 1000, dtype="float32").reshape(1100, 1000)  # read in pieces, the last one shorter
    uo.save(path := tmp_path / "large.safetensors", uo.SGD(), table)
    assert np.array_equal(uo.load(path)[1], table)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    with pytest.raises(uo.InvalidValueError, match="checksum"):
        uo.load(path)


def test_a_load_holds_the_arrays_once(tmp_path):
    opt, weights = uo.Adam(engine="reference"), [np.ones(10_000) for _ in range(10)]
    uo.save(path := tmp_path / "run.safetensors", opt, opt.apply_gradients(weights, weights))
    uo.load(path)  # imports what it needs
    tracemalloc.start()
    try:
        uo.load(path)
        assert 0.9 < tracemalloc.get_traced_memory()[1] / path.stat().st_size < 1.2
    finally:
        tracemalloc.stop()


def test_other_files_are_refused(path):
    path.write_bytes(pickle.dumps(arrays(0)))
    assert_refused(path, "not a unifiedopt checkpoint")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": np.ones((2, 5))}, r"'table' has shape \(2, 5\), but the checkpoint has \(5, 2\)"),
        ({"table": np.ones((5, 2), "float32")}, "'table' is float32, but the checkpoint has float64"),
        ({"extra": np.ones(1)}, "nothing for 'extra'"),
        ({"table": None}, "has 'table', which the weights lack"),
    ],
)
def test_mismatched_weights_are_refused_and_left_alone(backend, tmp_path, change, message):
    uo.save(path := tmp_path / "run.safetensors", uo.Adam(), start())
    values = {name: value for name, value in (arrays(5) | change).items() if value is not None}
    weights = uo.variables(values)
    with pytest.raises(uo.UnifiedOptError, match=message):
        uo.load(path, into=weights)
    assert_identical(uo.to_numpy(weights), values)


def test_a_read_only_weight_is_refused_before_any_is_written(path):
    weights = start(seed=5)
    weights["scale"].flags.writeable = False
    with pytest.raises(uo.InvalidValueError, match=r"'scale'.*read-only"):
        uo.load(path, into=weights)
    assert_identical(weights, arrays(5))


def test_paths_that_are_not_files(tmp_path):
    for call in (lambda path: uo.save(path, uo.SGD(), start()), uo.load):
        with pytest.raises(FileNotFoundError, match="absent") as missing:
            call(tmp_path / "absent" / "run.safetensors")
        with pytest.raises(OSError, match="not a file") as folder:
            call(tmp_path)
        assert isinstance(missing.value, uo.UnifiedOptError)
        assert isinstance(folder.value, uo.UnifiedOptError)


def test_a_save_keeps_links_and_permissions_and_leaves_nothing_else(path):
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    plain.unlink()
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    uo.save(str(link), uo.SGD(), start())
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert type(uo.load(path)[0]) is uo.SGD
    assert set(path.parent.iterdir()) == {path, link}


def run_python(script, *arguments):
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


KILLED_SAVES = """
import itertools, os, resource, signal, sys
from pathlib import Path
import numpy as np
import unifiedopt as uo

path, new = Path(sys.argv[1]), [np.ones(4000)]
uo.save(path.with_name("warm"), uo.SGD(), new)
old = path.read_bytes()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def attempt(arm):
    path.write_bytes(old)
    if not (child := os.fork()):
        arm()
        uo.save(path, uo.SGD(), new)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(code, "old" if path.read_bytes() == old else "new" if (uo.load(path)[1][0] == 1).all() else "broken")
    return code

def die_at_byte(limit):  # the kernel ends the process in the middle of the write
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

def die_at_call(number):  # just before, or just after, a call to the operating system
    seen = itertools.count()
    def watch(frame, event, function):
        module = getattr(function, "__module__", None) or ""
        if event in ("c_call", "c_return") and module.startswith(("posix", "io", "_io")):
            if function.__name__ != "fspath" and next(seen) == number:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)

for limit in (0, 5, 500, 20000, 32000):
    attempt(lambda: die_at_byte(limit))
for number in itertools.count():
    if not attempt(lambda: die_at_call(number)) < 0:
        break
"""


def test_a_save_that_is_killed_at_any_point_leaves_a_whole_file(path):
    words = run_python(KILLED_SAVES, path)
    codes, files = list(map(int, words[::2])), words[1::2]
    assert codes == [-signal.SIGXFSZ] * 5 + [-signal.SIGKILL] * (len(codes) - 6) + [0]
    switch = files.index("new")
    assert files == ["old"] * switch + ["new"] * (len(files) - switch)
    assert 15 < switch < len(files) - 1


FULL_DISK = """
import resource, sys
import numpy as np
import unifiedopt as uo

save = uo.save
resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))  # writes fail from here on, as on a full disk
try:
    save(sys.argv[1], uo.SGD(), np.ones(4000))
except OSError as error:
    print(isinstance(error, uo.UnifiedOptError), error)
"""


def test_a_save_that_runs_out_of_room_leaves_the_previous_file(path):
    before = path.read_bytes()
    assert " ".join(run_python(FULL_DISK, path)).startswith(f"True cannot write the checkpoint {path}")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_disk_that_is_found_full_only_when_flushing(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        uo.save(path, uo.SGD(), start())
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_save_of_arrays_that_another_thread_changes_can_be_loaded(path):
    weight, stop = np.zeros(1 << 20), threading.Event()

    def count():
        while not stop.is_set():
            np.add(weight, 1, out=weight)

    (thread := threading.Thread(target=count)).start()
    try:
        for _ in range(5):
            least = weight.min()
            uo.save(path, uo.SGD(), weight)
            loaded = uo.load(path)[1]
            assert least <= loaded.min() <= loaded.max() <= weight.max()
    finally:
        stop.set()
        thread.join()


def test_a_save_does_not_copy_the_run(path):
    weight = np.ones(1 << 20)
    tracemalloc.start()
    try:
        uo.save(path, uo.SGD(), weight)
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 8
    finally:
        tracemalloc.stop()


def test_safetensors_reads_every_dtype_that_a_file_can_hold(path):
    values = {name: np.arange(3).astype(name) for name in DTYPES} | {"empty": np.ones((0, 2))}
    write(path, {"weights": {name: {"value": value, "slots": {}} for name, value in values.items()}})
    pairs = {"complex128": values["complex128"].view("float64").reshape(3, 2)}
    assert_identical({key.removeprefix("weights/"): value for key, value in load_file(path).items()}, values | pairs)
    assert_identical({name: record["value"] for name, record in read(path)["weights"].items()}, values)


LITTLE_MEMORY = """
import resource, sys
from pathlib import Path
import numpy as np
import unifiedopt as uo

path, weight = Path(sys.argv[1]), np.ones((3000, 2000))
uo.save(path, uo.SGD(), weight)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 4_000_000, resource.RLIM_INFINITY))
for call in (uo.load, lambda path: uo.save(path, uo.SGD(), weight), lambda path: uo.save(path, uo.SGD(), weight.T)):
    try:
        print(call(path))
    except MemoryError:
        print("MemoryError")
"""


def test_a_lack_of_memory_is_a_memory_error_and_leaves_the_previous_file(path):
    assert run_python(LITTLE_MEMORY, path) == ["MemoryError", "None", "MemoryError"]
    np.testing.assert_array_equal(uo.load(path)[1], np.ones((3000, 2000)))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(12, "Cannot allocate memory"), MemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"), MemoryError),
    ],
)
def test_a_save_that_is_cut_short_leaves_the_previous_file_and_no_thread(path, monkeypatch, error, raised):
    def fail(descriptor):
        raise error

    before, threads = path.read_bytes(), threading.enumerate()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        uo.save(path, uo.SGD(), np.ones(1 << 20))
    assert (path.read_bytes(), threading.enumerate(), list(path.parent.iterdir())) == (before, threads, [path])
