"""`opt.compile` as one graph, which XLA compiles whole where that is faster and changes no result."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from unifiedopt.adapters.capabilities import Compiler
from unifiedopt.adapters.math import Tensor

from .compiled import concrete
from .variables import plain_variable

DIFFERENT_IN_XLA = re.compile("Random|TruncatedNormal|Multinomial|Assert|Check|Print|Summary|Scatter|Segment|Sparse")
"""XLA draws other numbers, leaves checks out, and passes over an index that is out of range."""
SLOWER_IN_XLA = re.compile("Conv|Pool|While|Resize")
"""On a CPU."""


class TensorFlowCompiler(Compiler):
    def compile(self, function: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
        # AutoGraph converts what the loss calls only under a function that has it on.
        traced = tf.function(lambda *inputs: function((), None, (), list(inputs[:-1]), inputs[-1])[-1])
        programs: dict[Any, Callable[[list[Tensor]], Any]] = {}

        def program_for(arrays: list[Any], numbers: Tensor) -> tuple[Callable[[list[Tensor]], Any], list[Tensor]]:
            tensors = [*(tf.constant(x) if isinstance(x, np.ndarray | np.generic) else x for x in arrays), numbers]
            key = tuple([(*x.shape, x.dtype) if isinstance(x, tf.Tensor) else None for x in tensors])
            if key not in programs:
                graph = traced.get_concrete_function(*tensors)
                # Variables and ragged or sparse tensors need TensorFlow's own matching of arguments.
                programs[key] = (lambda tensors: traced(*tensors)) if None in key else _Program(graph, tensors)
            return programs[key], tensors

        def call(*inputs: Any) -> Any:
            program, tensors = program_for(*inputs[3:])
            return (), (), [()], program(tensors)

        program_for(*given[3:])
        return call

    def can_start(self) -> bool:
        return tf.executing_eagerly() and not tf.distribute.has_strategy()

    def is_array(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic) or tf.is_tensor(value)

    def number(self, value: float, like: Tensor) -> Tensor:
        return tf.constant(value, like.dtype if type(value) is float else None)

    def numbers(self, values: list[float]) -> Tensor:
        return tf.constant(values, tf.float64)

    def own(self, cell: Tensor) -> Tensor:
        return plain_variable(cell) if type(cell) is np.ndarray else cell


class _Program:
    """A graph that takes and gives flat lists. Matching nested ones takes longer than a small model's step."""

    def __init__(self, graph: Any, examples: list[Tensor]) -> None:
        def flat(*tensors: Tensor) -> Any:
            found = [x for x in tf.nest.flatten(graph(*tensors), expand_composites=True) if x is not None]
            return found if self._has_aux else found[0]

        self._results, self._has_aux = graph.structured_outputs, graph.structured_outputs[1] is not None
        self._has_run = not _suits_xla(graph.graph.as_graph_def())
        self._call = concrete(flat, examples, jit_compile=not self._has_run)
        self._flat = flat

    def __call__(self, tensors: list[Tensor]) -> Any:
        try:
            found = self._call(tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if self._has_run:
                raise
            # XLA lacks an operation, and has run nothing.
            self._call, self._has_run = concrete(self._flat, tensors, jit_compile=False), True
            found = self._call(tensors)
        self._has_run = True
        if not self._has_aux:
            return found, *self._results[1:]
        values, template = iter(found), tf.nest.flatten(self._results, expand_composites=True)
        return tf.nest.pack_sequence_as(self._results, [x if x is None else next(values) for x in template], True)


def _suits_xla(graph: Any) -> bool:
    """The update is compiled by XLA in any case, so only what is outside it counts."""
    others = (function for function in graph.library.function if not function.attr["_XlaMustCompile"].b)
    nodes = [*graph.node, *(node for function in others for node in function.node_def)]
    constants, on_cpu = {node.name for node in nodes if node.op == "Const"}, not tf.config.list_logical_devices("GPU")
    return not any(
        DIFFERENT_IN_XLA.search(node.op)
        or (on_cpu and SLOWER_IN_XLA.search(node.op))
        or ("Gather" in node.op and node.input[1].partition(":")[0] not in constants)
        for node in nodes
    )
