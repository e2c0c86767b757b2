"""The Numba source of a program's kernel.

A kernel takes one argument, a *job*, and any number of threads may run it at once: each claims *items*
until none is left. An item is some passes over one chunk of one weight. Items are claimed in order, and wait
for their weight's previous pass. Chunks depend only on the weight's size, and their sums are added in a fixed
order, so the result is the same for any number of threads.
"""

import re
from dataclasses import dataclass

from unifiedopt.engines.loops.expressions import EXPRESSIONS, expression, indented
from unifiedopt.engines.loops.passes import BOTH, COLUMN, ROW, SUMS, Axes, Pass, Passes, split
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import Level, Node, trace

JOB = (
    "next_item", "item_count", "items", "table", "weight_count", "scalars", "scalar_stride", "partials", "finished",
    "indices", "height", "width",
)  # fmt: skip
"""The 64-bit words of a job. `table` holds each array's address for each weight, `partials` each chunk's
sums, and `finished` each weight's count of finished items. The last three serve rows and sums along an axis.
`scalars` holds 1, the global norm and the program's scalars: once for all weights or, `scalar_stride` apart, for
each. A weight that has 0 in place of that 1 is left alone."""

ITEM = ("weight", "first_pass", "last_pass", "start", "stop", "first_chunk", "chunk", "chunks")

LANES = 256
"""A sum is spread over this many accumulators, which lets it be vectorised without being reordered."""
PREFETCH_DISTANCE = 8
"""Scattered rows are requested this many rows ahead."""

FUNCTIONS = {"where": "select", "abs": "fabs"} | {name: name for name in ("sqrt", "exp", "log", "power")}


@dataclass
class Source:
    text: str
    arrays: list[str]
    """The rows of the table: inputs by name, and `<index>_sum` for the scratch space of each sum along an axis."""
    scratch: dict[str, Axes]
    passes: int
    totals: int
    """Sums over a whole weight. The last is the output, if the program has one that is not an array."""


@cached_by_task
def source_of(task: Task) -> Source | None:
    passes = split(task)
    known = {*EXPRESSIONS, *SUMS, "input", "scalar"}
    return _Writer(task, passes).source() if passes and trace(task).operations <= known else None


class _Writer:
    def __init__(self, task: Task, passes: Passes) -> None:
        self.task, self.program = task, trace(task)
        self.passes, self.axes = passes.passes, passes.axes
        nodes = self.program.nodes
        self.totals = [node.index for node in nodes if node.op == "norm"]
        self.scratch = {f"{node.index}_sum": self.axes[node.index] for node in nodes if node.op == "sum"}
        arrays = [node.detail for node in nodes if node.op == "input" and node.level == Level.ARRAY]
        arrays += [name for one in self.passes for name in one.stores | one.numbers if name not in arrays]
        self.array_axes = {name: passes.input_axes[name] for name in arrays} | self.scratch
        self.arrays = list(self.array_axes)

    def source(self) -> Source:
        head = [f"{name} = job[{place}]" for place, name in enumerate(JOB) if place]
        head += ["zero = real(0)", "one = real(1)"]
        head += [f"lanes{k} = zeroed_lanes(zero)" for k in range(max(len(one.sums) for one in self.passes))]
        body = ["number = add_atomically(job)", "if number >= item_count:", "    break"]
        body += [f"item = words(items, number * {len(ITEM)})"]
        body += [f"{name} = item[{place}]" for place, name in enumerate(ITEM)]
        body += ["numbers = doubles(scalars, weight * scalar_stride)", "if numbers[0] == 0:", "    continue"]
        body += [f"n{node.index} = real(numbers[1])" for node in self.program.nodes if node.detail == "global_norm"]
        body += [f"n{n.index} = real(numbers[{place}])" for place, n in enumerate(self.program.scalar_nodes, 2)]
        body += [f"at_{name} = words(table, {k} * weight_count)[weight]" for k, name in enumerate(self.arrays)]
        if len(self.passes) == 1:
            body += self.one_pass(self.passes[0])
        else:
            body += ["while load_atomically(words(finished, weight)) < first_pass * chunks:", "    pass"]
            for number, one in enumerate(self.passes):
                body += [f"if (first_pass <= {number}) & ({number} <= last_pass):", *indented(self.one_pass(one))]
            body += ["add_atomically(words(finished, weight))"]
        lines = ["def kernel(job):", *indented([*head, "while True:", *indented(body), "return 0"])]
        text = _renumbered("\n".join(lines) + "\n")
        return Source(text, self.arrays, self.scratch, len(self.passes), len(self.totals))

    def one_pass(self, one: Pass) -> list[str]:
        """Outer loops around a *segment*: a run of elements that is contiguous in every array."""
        inner = COLUMN if COLUMN in one.axes else ROW
        nodes = [node for node in one.nodes() if node.op != "scalar" and node.detail != "global_norm"]
        loads = {node.index: name for node in nodes if (name := self.loaded_from(node, one))}
        across = [node for node in one.sums if node.op == "sum" and inner in self.axes[node.index]]
        along = [node for node in one.sums if node.index not in {other.index for other in across}]
        used = list(dict.fromkeys([*loads.values(), *one.stores, *(f"{node.index}_sum" for node in across)]))

        def statement(node: Node) -> str:
            if node.index in loads:
                return f"n{node.index} = p_{loads[node.index]}[{'i' if inner in self.axes[node.index] else 0}]"
            if node.op == "norm":
                start = f"doubles(partials, first_chunk * {len(self.totals)} + {self.totals.index(node.index)})"
                return f"n{node.index} = real(sqrt(add_strided({start}, chunks, {len(self.totals)})))"
            return f"n{node.index} = {expression(node, FUNCTIONS)}"

        if one.numbers:
            stores = [f"reals(at_{name}, 0)[0] = n{node.index}" for name, node in one.numbers.items()]
            return ["if chunk == first_chunk:", *indented([*map(statement, nodes), *stores])]
        element = [statement(node) for node in nodes if inner in self.axes[node.index]]
        element += [f"p_{name}[i] = n{node.index}" for name, node in one.stores.items()]
        element += [
            f"p_{n.index}_sum[i] = select(r > 0, p_{n.index}_sum[i], zero) + n{n.args[0].index}" for n in across
        ]
        # float32 squares overflow above 1.8e19, so large values are also summed apart, scaled down.
        guarded = [k for k, node in enumerate(along) if node.op == "norm" and self.task.dtype == "float32"]
        for k, node in enumerate(along):
            term = f"n{node.args[0].index}"
            element.append(f"lanes{k}[lane] += " + (f"{term} * {term}" if node.op == "norm" else term))
            element += [f"large{k} = add_large_square(large{k}, {term})"] * (k in guarded)

        loops, length = self.loops(one.axes)
        segment = [f"p_{name} = reals(at_{name}, {self.offset(name)})" for name in used]
        if self.task.form == "rows":
            ahead = f"words(indices, min(r + {PREFETCH_DISTANCE}, stop - 1))[0] * width"
            segment += [f"prefetch(reals(at_{name}, {ahead}), width)" for name in used if name != "gradient"]
        segment += [statement(n) for n in nodes if n.level == Level.ARRAY and inner not in self.axes[n.index]]
        segment += [f"large{k} = zero" for k in guarded]
        if along:
            lanes = [f"for lane in range(min({LANES}, {length} - block)):", *indented(["i = block + lane", *element])]
            segment += [f"for block in range(0, {length}, {LANES}):", *indented(lanes)]
        else:
            segment += [f"for i in range({length}):", *indented(element)]
        before = ["r = 0", *(statement(node) for node in nodes if node.level == Level.TENSOR)]
        after = []
        for k, node in enumerate(along):
            drained = f"drain(lanes{k}, min({LANES}, {length}))"
            if node.op == "sum":
                segment.append(f"reals(at_{node.index}_sum, {self.offset(f'{node.index}_sum')})[0] = {drained}")
            else:
                before.append(f"total{k} = 0.0")
                segment.append(f"total{k} += " + (f"squares({drained}, large{k})" if k in guarded else drained))
                after.append(
                    f"doubles(partials, chunk * {len(self.totals)})[{self.totals.index(node.index)}] = total{k}"
                )
        for loop in reversed(loops):
            segment = [loop, *indented(segment)]
        return before + segment + after

    def loaded_from(self, node: Node, one: Pass) -> str | None:
        if node.index in one.stored:
            return one.stored[node.index]
        return node.detail if node.op == "input" else f"{node.index}_sum" if node.op == "sum" else None

    def loops(self, axes: Axes) -> tuple[list[str], str]:
        """The outer loops, and the length of a segment. An item's range counts matrices, rows or elements."""
        if self.scratch:
            rows = ["for r in range(height):"] if axes == BOTH else []
            return ["for matrix in range(start, stop):", *rows], "width" if COLUMN in axes else "height"
        if self.task.form == "rows":
            return ["for r in range(start, stop):"], "width"
        return [], "(stop - start)"

    def offset(self, array: str) -> str:
        if self.scratch:
            axes = self.array_axes[array]
            row = "(matrix * height + r)" if ROW in axes else "matrix"
            return f"{row} * width" if COLUMN in axes else row
        if self.task.form == "rows":
            return "r * width" if array == "gradient" else "words(indices, r)[0] * width"
        return "start"


def _renumbered(text: str) -> str:
    """Values named in order of appearance, so that programs which differ only on the host share one kernel."""
    names: dict[str, str] = {}
    return re.sub(r"\bn\d+\b", lambda match: names.setdefault(match[0], f"n{len(names)}"), text)
