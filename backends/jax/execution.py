"""Steps under `jax.jit` and JAX's other transformations, and the eager steps between them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unifiedopt.adapters.capabilities import Execution
from unifiedopt.adapters.math import Mixed, Tensor
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from . import distributed, pytree
from .compiler import JaxCompiler
from .math import MATH

_device_count = functools.cache(jax.device_count)


class JaxExecution(Execution):
    xp = Mixed(MATH, jnp.asarray)
    largest_count = 2**31 - 1
    keeps_steady = True
    compiler = JaxCompiler()
    enrol = staticmethod(pytree.enrol)
    is_tracing = staticmethod(pytree.is_tracing)

    def run(self, stepper: Stepper, tree: Tree, gradients: list[Any]) -> Any:
        if stepper.is_compiling:
            return distributed.traced_step(stepper, tree, gradients)
        if pytree.is_tracing():
            pytree.check_is_carried(stepper)
            stepper.state.count_in_cells(tree.backend())
            stepper.forget_plans()
            updated = stepper.step(tree, gradients)
            pytree.note_step(stepper)
            return updated
        if stepper.state.traced:
            self.settle(stepper)
        return distributed.step(stepper, tree, gradients) if _device_count() > 1 else stepper.step(tree, gradients)

    def settle(self, stepper: Stepper) -> None:
        if stepper.state.traced and not pytree.is_tracing():
            stepper.state.count_on_host()
            for entry in stepper.state.entries.values():  # eager steps reuse the memory, which other pytrees may share
                entry.slots = {name: jnp.array(slot) for name, slot in entry.slots.items()}

    def counter(self, value: Any) -> Tensor:
        array = np.asarray(value)
        if array.dtype.kind == "i":
            return np.asarray(np.minimum(array, self.largest_count), np.int32)
        return array.astype(jnp.result_type(float))
