"""A program cut at its matrix products, so that generated kernels can do all that comes before and after those."""

from collections.abc import Iterable
from typing import NamedTuple

from unifiedopt.program.nodes import Node, ancestors
from unifiedopt.program.slots import OPERAND
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import BY_KEYWORDS, trace

ON_MATRICES = frozenset({*BY_KEYWORDS, "transpose"})


class Section(NamedTuple):
    """The first section writes the array `OPERAND`, the second replaces it, and the third reads it."""

    place: int
    dtype: str
    """That of `OPERAND`."""

    def cut(self, outputs: dict[str, Node]) -> dict[str, Node]:
        """This section's outputs, from those of a fresh trace. The node that it starts from becomes an input."""
        if not (ends := _ends(outputs.values())):  # as in the task's measuring stage
            return outputs
        first, last = ends
        later = {name: node for name, node in outputs.items() if last in set(ancestors([node]))}
        if self.place == 0:
            return {name: node for name, node in outputs.items() if name not in later} | {OPERAND: first}
        start = ends[self.place - 1]
        start.op, start.args, start.detail = "input", (), OPERAND
        return {OPERAND: last} if self.place == 1 else later


@cached_by_task
def sections(task: Task) -> tuple[Task, ...]:
    """The three, or none unless the products make one array of the weight's shape from another."""
    program = trace(task)
    ends = (
        _ends(program.outputs.values()) if program.operations.isdisjoint({"sum", "reshape", "matmul", "qr"}) else None
    )
    dtypes = {dict(node.detail)["dtype"] for node in program.nodes if node.op == "gemm"}
    if not ends or len(dtypes) != 1 or len(task.shape or ()) != 2:
        return ()
    before, middle, after = (task._replace(section=Section(place, *dtypes)) for place in range(3))
    reads_overwritten = (trace(before).outputs.keys() & trace(after).inputs) - {OPERAND}
    return () if reads_overwritten or ends[1].lengths != task.shape else (before, middle, after)


def _ends(outputs: Iterable[Node]) -> tuple[Node, Node] | None:
    """The one node that goes into the operations on matrices, and the one that comes out."""
    roots = list(outputs)
    nodes = ancestors(roots)
    inner = {node for node in nodes if node.op in ON_MATRICES}
    entering = {arg for node in inner for arg in node.args} - inner
    leaving = inner & {*roots, *(arg for node in nodes if node not in inner for arg in node.args)}
    return (entering.pop(), leaving.pop()) if len(entering) == len(leaving) == 1 else None
