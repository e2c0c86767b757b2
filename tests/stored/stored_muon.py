"""Muon behind the bridges, routed by the rank alone. Running this file as write_stored.py says wrote its files."""

import sys
from pathlib import Path

import numpy as np
from stored_support import values
from stored_trainers import KerasBridge, OptaxFlax, WholeKerasModel

import unifiedopt as uo

LINEN = {"Conv_0": {"kernel": (2, 2, 3), "bias": (3,)}, "Dense_0": {"kernel": (3, 4)}, "Dense_1": {"kernel": (4, 2)}}


def muon():
    return uo.Muon(0.05)


class LinenMuon(OptaxFlax):
    def __init__(self):
        super().__init__("optax-muon-flax.msgpack", 3, muon, {})

    def drawn(self, seed):
        return {
            layer: {name: values(f"{layer}/{name}", seed, shape) for name, shape in own.items()}
            for layer, own in LINEN.items()
        }

    def build(self, seed):
        super().build(seed)
        self.tree = {"params": self.drawn(seed), "state": muon().as_optax().init(self.drawn(seed))}

    def step(self, call):
        self.tree = self.update(self.drawn(call), **self.tree)

    def outcome(self):
        layers = self.tree["params"].items()
        return {"weights": {f"{layer}/{name}": np.asarray(x) for layer, own in layers for name, x in own.items()}}


OPTAX = LinenMuon()
KERAS = [WholeKerasModel("muon.keras", 3, muon), KerasBridge("muon.weights.h5", 3, muon)]

if __name__ == "__main__":
    import jax
    from write_stored import write

    jax.config.update("jax_enable_x64", True)
    (folder := Path(sys.argv[1]) / "expected").mkdir(parents=True)
    for backend, run in [("jax", OPTAX), *(("tensorflow", run) for run in KERAS)]:
        uo.set_backend(backend)
        write(run, folder.parent)
