"""What all stored runs share: their numbers, their outline, and the measure that they are held to."""

import json
import math
import zlib
from pathlib import Path

import numpy as np

import unifiedopt as uo

FILES = Path(__file__).with_name("files")
BOUNDS = {"float64": 1e-12, "float32": 1e-6}
BEGUN, BLANK = -1, -2
"""The seeds of the weights that a run begins with, and of those that a file is loaded into."""


def values(name, seed, shape, dtype="float64"):
    """Odd multiples of 1/128 within ±1, which are the same on every machine and exact in every dtype."""
    drawn = [zlib.crc32(f"{name} {seed} {place}".encode()) % 127 for place in range(math.prod(shape))]
    return np.array([(2 * number - 127) / 128 for number in drawn], dtype).reshape(shape)


def write_json(path, data):
    def encode(array):
        return {"array": array.ravel().tolist(), "dtype": array.dtype.name, "shape": array.shape}

    path.write_text(json.dumps(data, default=encode, separators=(",", ":")) + "\n")


def read_json(path):
    def decode(item):
        return np.array(item["array"], item["dtype"]).reshape(item["shape"]) if "array" in item else item

    import ml_dtypes  # noqa: F401  (lets NumPy find bfloat16 by name)

    return json.loads(path.read_text(), object_hook=decode)


class Run:
    """A run that is stored in `file` after `stop` calls, and goes on for `more`.

    A subclass has `begin()`, `step(call)`, `store(path)`, `open(path)` and `outcome()`.
    """

    more = 6

    def __init__(self, file, stop):
        self.file, self.stop = file, stop

    def __str__(self):
        return self.file

    def go_on(self):
        opened = self.outcome()
        for call in range(self.stop, self.stop + self.more):
            self.step(call)
        return {"opened": opened, "reached": self.outcome()}

    def expected_in(self, folder):
        return folder / "expected" / f"{self}.json"

    def check(self, **options):
        self.open(FILES / self.file, **options)
        assert_same(self.go_on(), read_json(self.expected_in(FILES)))


def outcome_of(opt, weights):
    """What a user sees of a run. The rule's slots are left out: they show in the weights, however they are kept."""
    state = opt.state()
    return {
        "weights": weights,
        "masters": {name: uo.to_numpy(slots["master"]) for name, slots in state.items() if "master" in slots},
        "averages": uo.to_numpy(opt.averages()) if opt.ema_decay else {},
        "step_count": int(opt.step_count),
        "skipped_steps": int(opt.skipped_steps),
    }


def assert_same(got, wanted, where=""):
    """An array's error is relative to its largest value. Half precision is held to its master copy."""
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), where
        for key in wanted:
            assert_same(got[key], wanted[key], f"{where}/{key}")
        for name, master in got.get("masters", {}).items():
            weight = got["weights"][name]
            assert weight.tobytes() == master.astype(weight.dtype).tobytes(), f"{where}: {name} is not its master"
    elif isinstance(wanted, np.ndarray):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
        if wanted.dtype.name in BOUNDS:
            error, bound = np.abs(got - wanted).max(), BOUNDS[wanted.dtype.name] * np.abs(wanted).max()
            assert error <= bound, f"{where}: error {error:.1e}, bound {bound:.1e}"
        elif wanted.dtype.kind == "i" or where.startswith("/opened"):
            assert got.tobytes() == wanted.tobytes(), where
    else:
        assert got == wanted, f"{where}: {got!r}, not {wanted!r}"


def early_nadam(learning_rate, **options):
    """Its momentum warms up fast, so that a wrong count or product of momenta shows."""
    return uo.Nadam(learning_rate, momentum_decay=0.5, epsilon=1e-3, **options)
