"""The Numba source of a program's kernel.

A kernel takes one argument, a *job*, and any number of threads may run it at once: each claims *items*
until none is left. An item is some passes over one chunk of one weight. Items are claimed in order, and wait
for their weight's previous pass. Chunks depend only on the weight's size, and their sums are added in a fixed
order, so the result is the same for any number of threads.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from unifiedopt.adapters.math import BLOCK
from unifiedopt.engines.loops.expressions import EXPRESSIONS, expression, indented
from unifiedopt.engines.loops.passes import (
    BOTH,
    COLUMN,
    ROW,
    SUMS,
    Axes,
    Pass,
    Passes,
    dtypes,
    needed,
    per_block,
    split,
)
from unifiedopt.program.nodes import Level, Node
from unifiedopt.program.task import Task, array_dtype, cached_by_task
from unifiedopt.program.tracing import BLOCK_OPERATIONS, WHOLE_SUMS, trace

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

OPERATIONS = {
    *EXPRESSIONS,
    *SUMS,
    *BLOCK_OPERATIONS,
    "input",
    "scalar",
    "cast",
    "identical",
    "floor",
    "binade",
    "lanes",
}
SHAPED = {"spread": 1, "lanes": 0}
"""Operations whose last argument only gives a shape, and how many come before it."""
FUNCTIONS = {"where": "select", "abs": "fabs"} | {
    name: name for name in ("sqrt", "exp", "expm1", "log", "power", "tanh")
}


@dataclass
class Source:
    text: str
    arrays: list[str]
    """The rows of the table: inputs by name, and `<index>_sum` for the scratch space of each sum along an axis."""
    scratch: dict[str, Axes]
    passes: int
    totals: list[int]
    """The indices of the nodes that sum over a whole weight."""


@cached_by_task
def source_of(task: Task) -> Source | None:
    passes = split(task)
    takes = passes and trace(task).operations <= OPERATIONS and None not in dtypes(task).values()
    return _Writer(task, passes).source() if passes and takes else None


class _Writer:
    def __init__(self, task: Task, passes: Passes) -> None:
        self.task, self.program = task, trace(task)
        self.passes, self.axes = passes.passes, passes.axes
        nodes = self.program.nodes
        self.totals = [node.index for node in nodes if node.op in WHOLE_SUMS]
        self.scratch = {f"{node.index}_sum": self.axes[node.index] for node in nodes if node.op == "sum"}
        arrays = [node.detail for node in nodes if node.op == "input" and node.level == Level.ARRAY]
        arrays += [name for one in self.passes for name in one.stores | one.numbers if name not in arrays]
        self.array_axes = {name: passes.input_axes[name] for name in arrays} | self.scratch
        self.arrays = list(self.array_axes)
        self.dtypes, self.per_block = dtypes(task), per_block(task)
        self.scales = {name for name, node in self.program.outputs.items() if node.index in self.per_block}
        self.scales |= {node.detail for node in nodes if node.op == "input" and node.index in self.per_block}
        self.buffers = 0
        """Arrays on the stack that hold values from before a block's maximum until after it."""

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
        head += [f"held{k} = zeroed_lanes(zero)" for k in range(self.buffers)]
        lines = ["def kernel(job):", *indented([*head, "while True:", *indented(body), "return 0"])]
        text = renumbered("\n".join(lines) + "\n")
        return Source(text, self.arrays, self.scratch, len(self.passes), self.totals)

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
                return f"n{node.index} = {self.cell(loads[node.index], inner in self.axes[node.index])}"
            if node.op in WHOLE_SUMS:
                start = f"doubles(partials, first_chunk * {len(self.totals)} + {self.totals.index(node.index)})"
                total = f"add_strided({start}, chunks, {len(self.totals)})"
                return f"n{node.index} = real({f'sqrt({total})' if node.op == 'norm' else total})"
            return f"n{node.index} = {value(self.task, node)}"

        if one.numbers:
            stores = [f"reals(at_{name}, 0)[0] = n{node.index}" for name, node in one.numbers.items()]
            return ["if chunk == first_chunk:", *indented([*map(statement, nodes), *stores])]
        inside = [node for node in nodes if inner in self.axes[node.index]]
        opening, element, closing = self.around_maxima(one, inside, loads, statement)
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
        segment = [f"p_{name} = {self.pointer(name, self.offset(name))}" for name in used]
        if self.task.form == "rows":
            ahead = f"words(indices, min(r + {PREFETCH_DISTANCE}, stop - 1))[0] * width"
            segment += [f"prefetch({self.pointer(name, ahead)}, width)" for name in used if name != "gradient"]
        segment += [statement(n) for n in nodes if n.level == Level.ARRAY and inner not in self.axes[n.index]]
        segment += [f"large{k} = zero" for k in guarded]
        if along or opening:
            size = BLOCK if opening else LANES
            lanes = ["for lane in range(count):", *indented(["i = block + lane", *element])]
            block = [f"count = min({size}, {length} - block)", *opening, *lanes, *closing]
            segment += [f"for block in range(0, {length}, {size}):", *indented(block)]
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

    def around_maxima(
        self, one: Pass, nodes: list[Node], loads: dict[int, str], statement: Callable[[Node], str]
    ) -> tuple[list[str], list[str], list[str]]:
        """What comes once before a block's values, for each of them, and once after.

        Codes need their block's maximum, so they are made in a second loop, from values that the first has held.
        """
        maxima = [node for node in nodes if node.op == "block_max" and node.index not in loads]
        waiting = {node.index for node in maxima}
        for node in nodes:
            waiting |= {node.index for arg in node.args if arg.index in waiting and node.index not in loads}
        roots = [n.args[0] for n in (*maxima, *one.sums)] + [n for n in one.stores.values() if n.index not in waiting]
        first = {node.index for node in needed(roots, one.stored)} | loads.keys()

        def part(is_first: bool, is_block: bool) -> tuple[list[Node], list[str]]:
            own = [n for n in nodes if (n.index in first) == is_first and (n.index in self.per_block) == is_block]
            indices = {node.index for node in own}
            return own, [
                f"{self.cell(name)} = n{node.index}" for name, node in one.stores.items() if node.index in indices
            ]

        (before, _), (early, early_stores) = part(True, True), part(True, False)
        (between, scale_stores), (late, late_stores) = part(False, True), part(False, False)
        read_later = {arg.index for node in (*maxima, *late) for arg in node.args[: SHAPED.get(node.op)]}
        held = {node.index: f"held{k}" for k, node in enumerate(n for n in early if n.index in read_later)}
        self.buffers = max(self.buffers, len(held))
        element = [*map(statement, early), *early_stores, *(f"{name}[lane] = n{index}" for index, name in held.items())]
        closing = [
            f"n{node.index} = largest({held[node.args[0].index]}, count)" if node.op == "block_max" else statement(node)
            for node in between
        ]
        if late:
            again = [f"n{k} = {name}[lane]" + " != zero" * (self.dtypes[k] == "bool") for k, name in held.items()]
            body = ["i = block + lane", *again, *map(statement, late), *late_stores]
            closing += [*scale_stores, "for lane in range(count):", *indented(body)]
        return list(map(statement, before)) or ["pass"] * bool(closing), element, closing

    def pointer(self, array: str, offset: str) -> str:
        dtype = array_dtype(self.task, array)
        offset = f"({offset}) // {BLOCK}" if array in self.scales else offset
        return f"{'real' if dtype == self.task.dtype else dtype}s(at_{array}, {offset})"

    def cell(self, array: str, varies: bool = True) -> str:
        return f"p_{array}[{f'block // {BLOCK}' if array in self.scales else 'i' if varies else 0}]"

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


def value(task: Task, node: Node) -> str:
    first, *others = (f"n{arg.index}" for arg in node.args)
    match node.op:
        case "cast" if dtypes(task)[node.args[0].index] == node.detail:
            return first
        case "cast" if node.detail == task.dtype:
            return f"from_{dtypes(task)[node.args[0].index]}({first}, zero)"
        case "cast":
            is_rounded = node.detail == "bfloat16" and any(arg.op == "binade" for arg in node.args[0].args)
            return f"upper_half({first})" if is_rounded else f"to_{node.detail}({first})"
        case "divide" if node.args[1].op == "binade":
            return f"{first} * inverse_of_binade({others[0]})"
    forms = {"identical": "{0} == {1}", "floor": "floor({0})", "spread": "{0}", "lanes": "lane_of(i, zero)"}
    forms["binade"] = f"binade({{0}}, real({node.detail}))"
    return forms[node.op].format(first, *others) if node.op in forms else expression(node, FUNCTIONS)


def renumbered(text: str) -> str:
    """Values named in order of appearance, so that programs which differ only on the host share one kernel."""
    names: dict[str, str] = {}
    return re.sub(r"\bn\d+", lambda match: names.setdefault(match[0], f"n{len(names)}"), text)
