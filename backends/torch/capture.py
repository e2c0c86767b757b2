"""A step inside a CUDA graph. It counts on the device, so that each replay is the next step."""

from typing import Any

from unifiedopt.errors import UnsupportedError
from unifiedopt.step import interrupts
from unifiedopt.step.counting import spread_all
from unifiedopt.step.stepper import Stepper
from unifiedopt.weights.tree import Tree

from . import streams


class Graphs:
    """The `Stepper.on_change` of an optimizer whose steps have been captured."""

    def __init__(self) -> None:
        self.plans: list[Any] = []
        """A graph holds no tensor alive, and nothing tells when it is gone. So these are kept for good."""

    def __call__(self, option: str) -> None:
        if not all([plan.numbers.follow() for plan in self.plans]):  # noqa: C419  (each must follow)
            raise UnsupportedError(
                f"this change of {option} cannot reach the steps that a CUDA graph has captured; after a capture, "
                "the learning rate can be set to a number, and another number to any value on the same side of 0"
            )


def captured_step(stepper: Stepper, tree: Tree, gradients: list[Any]) -> None:
    from unifiedopt.step.placement import count_on_device  # the engines are slow to import

    pairs = zip(tree.names, tree.leaves, gradients)
    if name := next((n for n, weight, g in pairs if g is not None and not streams.is_on_current_gpu(weight)), None):
        raise UnsupportedError(
            f"weight {name!r} is not on the device of the CUDA graph, so replays would not update it"
        )
    graphs = stepper.on_change or Graphs()
    if not isinstance(graphs, Graphs):
        raise UnsupportedError("this trainer keeps its counts on the host, so its step cannot be in a CUDA graph")
    with stepper.turns.taken(), interrupts.held(), streams.relaxed():
        if not stepper.state.traced:
            spread_all(stepper.state, stepper.recipes)
        count_on_device(stepper, tree)
        stepper.on_change = graphs
        try:
            stepper.step(tree, gradients)
            graphs.plans.append(stepper.plan)
        finally:
            if not graphs.plans:  # a refused capture leaves the optimizer free
                stepper.on_change = None
