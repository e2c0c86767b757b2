"""The update as a change of the weight, for interfaces that add it themselves."""

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.program.stages import Arrays, Hyper, update
from unifiedopt.program.tracing import Node


def weight_change(xp: Namespace, arrays: Arrays, h: Hyper) -> dict[str, Tensor]:
    """The stage `update`, with the weight's change in place of the weight. `xp` must be a tracer.

    Rules end in `w - step`. Subtracting `w` from that would round the step to the weight's last digit, so
    `w` is cancelled in the formula instead. Then a rule that reads `w` nowhere else does not need it.
    """
    new, weight = update(xp, arrays, h), arrays["weight"]

    def change(node: Node) -> Tensor:
        """`node - weight` as a node or 0.0, or None where the weight does not cancel."""
        if node is weight:
            return 0.0
        if node.op == "where":
            return xp.where(node.args[0], *map(change_or_difference, node.args[1:]))
        if node.op not in ("add", "subtract") or (first := change(node.args[0])) is None:
            return None
        if isinstance(first, Node):
            return xp.apply(node.op, first, node.args[1])
        return node.args[1] if node.op == "add" else -node.args[1]

    def change_or_difference(node: Node) -> Tensor:
        cancelled = change(node)
        return node - weight if cancelled is None else cancelled

    return new | {"weight": change_or_difference(new["weight"])}
