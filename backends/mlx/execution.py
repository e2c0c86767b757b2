"""When MLX's lazy graph is evaluated, and steps inside its transformations."""

import functools
from typing import Any

import mlx.core as mx

from unifiedopt.adapters.capabilities import Execution
from unifiedopt.adapters.math import Tensor
from unifiedopt.errors import UnsupportedError
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree


def evaluate(arrays: Any) -> bool:
    """Compute the arrays in any nesting. False if they are placeholders of `mx.compile` or `mx.vmap`."""
    try:
        mx.eval(arrays)
    except ValueError:
        if not is_transforming():
            raise
        return False
    return True


@functools.cache
def _placeholder() -> Tensor:
    leaked = []
    mx.vmap(lambda x: leaked.append(x) or x)(mx.zeros(1))  # type: ignore[func-returns-value]
    return leaked[0]


def is_transforming() -> bool:
    """MLX has no call for this, but it refuses to evaluate a placeholder with another error in a transformation."""
    try:
        mx.async_eval(_placeholder())
    except RuntimeError:
        return False
    except ValueError:
        pass
    return True


class MlxExecution(Execution):
    def run(self, stepper: Stepper, tree: Tree, gradients: list[Any]) -> Any:
        if is_transforming():
            raise UnsupportedError(
                "a step cannot run inside mx.compile, mx.grad or mx.vmap, which would not carry the optimizer's "
                "state; use step = opt.compile(loss), or compile the gradients alone and apply them outside"
            )
        updated = stepper.step(tree, gradients)
        # Otherwise the graph would grow with every step, until the program looks at a weight.
        mx.eval(updated, [entry.slots for entry in stepper.state.entries.values()])
        return updated
