"""Eager steps, and `opt.compile` as one function under `mx.compile`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from unifiedopt.adapters.capabilities import Compiler, Execution
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step.compiled import Unsuited
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from .math import DTYPES, MATH
from .transforms import can_compile, is_transforming


def _widest(value: Any) -> Tensor:
    return mx.array(value, DTYPES[MATH.widest(None)])


class MlxCompiler(Compiler):
    def can_start(self) -> bool:
        return not is_transforming() and can_compile()

    def is_array(self, value: Any) -> bool:
        return isinstance(value, mx.array | np.ndarray | np.generic)

    def number(self, value: Any, like: Tensor) -> Tensor:
        """A NumPy array too. float64 is narrowed, as MLX does it, unless the weights have that."""
        is_wide = like.dtype == mx.float64 and np.result_type(value) == np.float64
        return mx.array(value, mx.float64 if is_wide else None)

    def numbers(self, values: list[float]) -> Tensor:
        return list(map(_widest, values))  # to index a vector would be an operation for each

    def own(self, cell: Tensor) -> Tensor:
        return mx.array(cell, DTYPES[cell.dtype.name]) if type(cell) is np.ndarray else cell

    def compile(self, function: Callable[..., Any], given: Sequence[Any]) -> Callable[..., Any]:
        failures: list[Exception] = []

        def compile_anew() -> Any:
            def guarded(*inputs: Any) -> Any:
                try:
                    return function(*inputs)
                except Exception as error:  # to leave by it would leave a placeholder in the random state for good
                    failures.append(error)
                    return ()

            return mx.compile(guarded, inputs=mx.random.state, outputs=mx.random.state)  # or dropout would repeat

        compiled = compile_anew()

        def run(weights: Any, state: Any, others: Any, arrays: Any, numbers: Any) -> Any:
            nonlocal compiled
            arrays = [x if type(x) is mx.array else self.number(x, weights[0]) for x in arrays]
            mx.eval(results := compiled(weights, state, others, arrays, numbers))
            if failures:
                compiled = compile_anew()
                raise failures.pop()
            return results

        def program(*inputs: Any) -> Any:
            asked, results = first.pop() if first else ((), None)
            return results if asked and all(map(operator.is_, asked, inputs)) else run(*inputs)

        first = [(given, run(*given))]  # MLX compiles only by running, and a second run would draw other numbers
        return program


def _check_has_no_branches(stepper: Stepper) -> None:
    """MLX compiles none, so SOAP would refresh its bases in every step."""
    from unifiedopt.engines.replay import branches  # the engines are slow to import
    from unifiedopt.program.tracing import trace

    if any(branches(trace(batch.task)) for batch in stepper.plan.batches):
        raise Unsuited


class MlxExecution(Execution):
    xp = Mixed(MATH, _widest)
    largest_count = 2**31 - 1
    keeps_steady = True
    compiler = MlxCompiler()
    is_tracing = staticmethod(is_transforming)

    def run(self, stepper: Stepper, tree: Tree, gradients: list[Any]) -> Any:
        if is_transforming() and not stepper.is_compiling:
            raise UnsupportedError(
                "a step cannot run inside mx.compile, mx.grad or mx.vmap, which would not carry the optimizer's "
                "state; use step = opt.compile(loss), or compile the gradients alone and apply them outside"
            )
        self.settle(stepper)
        updated = stepper.step(tree, gradients)
        if stepper.is_compiling:
            _check_has_no_branches(stepper)
        else:  # or the graph would grow with every step, until the program looks at a weight
            mx.eval(updated, [entry.slots for entry in stepper.state.entries.values()])
        return updated

    def settle(self, stepper: Stepper) -> None:
        if not stepper.is_compiling:
            stepper.state.count_on_host()

    def counter(self, value: Any) -> Tensor:
        """An integer would become float32 in any product, so counts are float64 where there is that."""
        if np.asarray(value).dtype.kind == "i" and MATH.widest(None) == "float32":
            return mx.array(np.minimum(value, self.largest_count), mx.int32)
        return _widest(np.asarray(value))
