"""Stands in for a GPU: CPU tensors, Triton's interpreter, and graphs that record a step and replay just that.

As on a card, nothing that is recorded takes effect before a replay, no Python of the step runs in one, a value cannot
be read meanwhile, and a graph keeps alive only the tensors that were made inside it.
"""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

from unifiedopt.adapters import registry
from unifiedopt.engines.cpu.engine import NUMBA
from unifiedopt_backends.torch import streams, triton_launch
from unifiedopt_backends.torch.math import TorchMath

READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default)


class Watcher(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        card, kwargs = self.card, kwargs or {}
        if op in READS:
            card.read()
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        if card.graph is None or is_view or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op._schema.is_mutable or not op._schema.returns:
            card.graph.work.append(lambda: op(*args, **kwargs))
            written = [value for value, one in zip(args, op._schema.arguments) if one.alias_info]
            return kwargs.get("out", written and written[0]) if op._schema.returns else None
        result = op(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        card.graph.made.update({id(x): x for x in outputs})
        card.graph.work.append(lambda: [a.data.copy_(b) for a, b in zip(outputs, tree_leaves(op(*args, **kwargs)))])
        return result


class Graph:
    def __init__(self):
        self.work, self.made = [], {}

    @torch.no_grad()
    def replay(self):
        for action in self.work:
            action()


class Card:
    """Counts the `launches` of kernels, the `copies` to the device and, while `watching`, the `waits`."""

    device = "cpu"

    def __init__(self, monkeypatch):
        self.graph, self.launches, self.copies, self.waits, self.captures = None, 0, 0, 0, 0
        backend, launch, from_numpy = registry.load("torch"), triton_launch.Launch.__call__, torch.from_numpy
        on_cuda = backend.engines("cuda")

        def launched(kernel, *args):
            self.launches += 1
            graph = self.graph
            held = [weakref.ref(x) if torch.is_tensor(x) and graph and id(x) not in graph.made else x for x in args]

            def run():
                with torch._C._DisableTorchDispatch():
                    launch(kernel, *(x() if isinstance(x, weakref.ref) else x for x in held))

            return graph.work.append(run) if graph else run()

        def copied(array):
            self.copies += 1
            return from_numpy(array)

        def reading(function):
            return lambda *args: self.read() or function(*args)

        replaced = {
            streams: {
                "is_on_gpu": torch.is_tensor, "is_on_current_gpu": torch.is_tensor, "relaxed": contextlib.nullcontext,
                "is_capturing": lambda: self.graph is not None, "outside_capture": self.outside,
                "aside": contextlib.nullcontext, "captured": self.capture,
            },
            triton_launch.Launch: {"__call__": launched},
            backend: {"device_memory": backend.memory,
                "engines": lambda device: on_cuda, "is_on_host": lambda tensor: False,
                "to_numpy": reading(backend.to_numpy), "peek": reading(backend.peek),
            },
            torch: {"from_numpy": copied},
            NUMBA: {"takes": lambda *_: False},
            TorchMath: {"is_known": lambda self, x: False},
        }  # fmt: skip
        for owner, members in replaced.items():
            for name, value in members.items():
                monkeypatch.setattr(owner, name, value)

    def read(self):
        assert self.graph is None, "a value was read during a capture"
        self.waits += 1

    def watching(self):
        return contextlib.nullcontext() if is_in_torch_dispatch_mode() else Watcher(self)

    @contextlib.contextmanager
    def outside(self):
        graph, self.graph = self.graph, None
        try:
            yield
        finally:
            self.graph = graph

    @contextlib.contextmanager
    def capture(self):
        self.graph, self.captures = Graph(), self.captures + 1
        try:
            with self.watching():
                yield self.graph
        finally:
            self.graph = None


class RealCard:
    device = "cuda"
    capture, watching = staticmethod(streams.captured), contextlib.nullcontext
