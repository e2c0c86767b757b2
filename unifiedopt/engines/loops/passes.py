"""Splitting a program into as few passes over memory as its sums allow."""

from dataclasses import dataclass, field

from unifiedopt.program.nodes import Level, Node, ancestors
from unifiedopt.program.slots import NORMS
from unifiedopt.program.task import Task, array_dtype, cached_by_task, slots_with_own_shape, stored_slots
from unifiedopt.program.tracing import BY_KEYWORDS, WHOLE_SUMS, trace

Axes = frozenset[str]
"""Which of a weight's last two axes a value runs along. Without sums along an axis, that is always both."""

ROW, COLUMN = "row", "column"
BOTH = frozenset({ROW, COLUMN})
SUMS = ("sum", *WHOLE_SUMS)
TESTS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "identical")


@dataclass
class Pass:
    axes: Axes
    sums: list[Node]
    stores: dict[str, Node]
    stored: dict[int, str]
    """Values that an earlier pass has stored, which are loaded instead of computed again."""
    numbers: dict[str, Node] = field(default_factory=dict)
    """Slots of one number for each weight. Their pass comes last, and touches no array."""

    def nodes(self) -> list[Node]:
        return needed([*(node.args[0] for node in self.sums), *(self.stores | self.numbers).values()], self.stored)


@dataclass
class Passes:
    passes: list[Pass]
    axes: dict[int, Axes]
    """Of each array node, by its index."""
    input_axes: dict[str, Axes]


def needed(roots: list[Node], stored: dict[int, str]) -> list[Node]:
    return ancestors(roots, stop=lambda node: node.op in (*SUMS, "scalar") or node.index in stored)


@cached_by_task
def dtypes(task: Task) -> dict[int, str | None]:
    """That of each node, by its index. Only casts, `where` and `identical` meet any but the task's own."""
    found: dict[int, str | None] = {}
    for node in trace(task).nodes:
        if node.op in ("input", "cast"):
            found[node.index] = array_dtype(task, node.detail) if node.op == "input" else node.detail
        else:
            found[node.index] = (
                found[node.args[1].index] if node.op == "where" else "bool" if node.op in TESTS else task.dtype
            )
    return found


@cached_by_task
def per_block(task: Task) -> frozenset[int]:
    """The indices of the nodes that have one value for each block: scales, and what is computed from those alone."""
    scales, found = {name for name, slot in stored_slots(task).items() if slot.per_block}, set()
    for node in trace(task).nodes:
        follows = node.op != "spread" and any(arg.index in found for arg in node.args)
        if follows or node.op == "block_max" or (node.op == "input" and node.detail in scales):
            found.add(node.index)
    return frozenset(found)


@cached_by_task
def split(task: Task) -> Passes | None:
    """None if the program does more than a loop over the weight's elements can."""
    program = trace(task)
    found = (
        _axes(task) if program.operations.isdisjoint({"matmul", "transpose", "reshape", "qr", *BY_KEYWORDS}) else None
    )
    if found is None:
        return None
    axes, input_axes = found
    depth: dict[int, int] = {}
    for node in program.nodes:
        below = [] if node.op == "scalar" else [depth[arg.index] for arg in node.args]
        depth[node.index] = max(below, default=0) + (node.op in SUMS)

    sums = [node for node in program.nodes if node.op in SUMS]
    stores = {name: node for name, node in program.outputs.items() if node.level == Level.ARRAY}
    stored: dict[int, str] = {}
    passes = []
    # One level more, for a row or column whose old value the last pass over the weight still reads.
    for level in range(max(depth.values()) + 2):
        for along in (frozenset({ROW}), frozenset({COLUMN}), BOTH):
            now = [node for node in sums if depth[node.index] == level + 1 and axes[node.args[0].index] == along]
            sums = [node for node in sums if node.index not in {done.index for done in now}]
            ready = {name: n for name, n in stores.items() if depth[n.index] <= level and axes[n.index] == along}
            ready = _safe_to_store(ready, stores, sums, stored)
            if now or ready:
                passes.append(Pass(along, now, ready, dict(stored)))
                stored |= {node.index: name for name, node in ready.items()}
                stores = {name: node for name, node in stores.items() if name not in ready}
    if numbers := {name: node for name, node in program.outputs.items() if name in NORMS}:
        passes.append(Pass(BOTH, [], {}, stored, numbers))
    return None if sums or stores else Passes(passes, axes, input_axes)


def _safe_to_store(
    ready: dict[str, Node], stores: dict[str, Node], later_sums: list[Node], stored: dict[int, str]
) -> dict[str, Node]:
    """Those of `ready` whose old value no later pass reads."""
    while True:
        later = [node.args[0] for node in later_sums] + [node for name, node in stores.items() if name not in ready]
        loaded = stored | {node.index: name for name, node in ready.items()}
        read = {node.detail for node in needed(later, loaded) if node.op == "input" and node.index not in loaded}
        if read.isdisjoint(ready):
            return ready
        ready = {name: node for name, node in ready.items() if name not in read}


def _axes(task: Task) -> tuple[dict[int, Axes], dict[str, Axes]] | None:
    program, shape = trace(task), task.shape or ()
    names = {len(shape) - 2: ROW, len(shape) - 1: COLUMN}
    input_axes = dict.fromkeys([*program.inputs, *program.outputs], BOTH)
    has_sums = "sum" in program.operations
    if has_sums and ("spread" in program.operations or len(shape) < 2):
        return None
    if has_sums and (1 in shape[-2:] or any(node.op == "sum" and node.detail not in names for node in program.nodes)):
        return None
    for name, slot in slots_with_own_shape(task).items():
        if name in input_axes:
            if not has_sums or slot.shape not in ((*shape[:-1], 1), (*shape[:-2], 1, shape[-1]), (*shape[:-2], 1, 1)):
                return None
            input_axes[name] = frozenset(names[axis] for axis in names if slot.shape[axis] != 1)
    axes: dict[int, Axes] = {}
    for node in program.nodes:
        if node.level < Level.ARRAY:
            axes[node.index] = frozenset()
        elif node.op == "input":
            axes[node.index] = input_axes[node.detail]
        else:
            along = frozenset().union(*(axes[arg.index] for arg in node.args))
            axes[node.index] = along - {names[node.detail]} if node.op == "sum" else along
    return axes, input_axes
