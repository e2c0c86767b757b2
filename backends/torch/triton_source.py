"""The Triton source of a program: one kernel for each pass over memory.

A kernel's instance takes one *block* of one weight. Its arguments:

job        each array's address for each weight
owners     each block's weight
bounds     each weight's first block, and after the last weight the number of blocks; then each weight's size
partials   for each sum, each block's part. It is added in float64, where squares cannot overflow
totals     for each sum, each weight's whole, added up between the passes
norm       the global norm, in float64

The numbers of weights and blocks follow, and then the `scalar_parameters`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from unifiedopt.adapters.math import BLOCK as LANES
from unifiedopt.engines.loops.expressions import EXPRESSIONS, expression, indented
from unifiedopt.engines.loops.passes import Pass, dtypes, split
from unifiedopt.program.nodes import Level, Node
from unifiedopt.program.task import Task, array_dtype, cached_by_task, stored_slots
from unifiedopt.program.tracing import WHOLE_SUMS, trace

from . import triton_compact

BLOCK, WARPS = 1024, 8
"""Four values for each thread. Twice that takes so many registers that a multiprocessor holds only one block."""
VECTOR_BYTES = 16
_INTEGERS = {"tl.float32": "tl.int32", "tl.float64": "tl.int64"}
OPERATIONS = {*EXPRESSIONS, *triton_compact.OPERATIONS, *WHOLE_SUMS, "cast", "identical", "input", "scalar"}
OPERATIONS -= {"exp", "expm1", "log", "power", "tanh"}
"""Triton's own exponentials are approximate."""

Access = tuple[str, str | None]
"""The offsets of a load or store, and its mask."""


@dataclass(frozen=True)
class Source:
    passes: tuple[tuple[str, tuple[int, ...]], ...]
    """The text of each kernel, and the places of its sums that a later one needs."""
    arrays: tuple[str, ...]
    sums: int
    warps: int
    blocks: int | None = None
    """Each weight's, if they do not follow from its size."""
    instances: tuple[int, ...] | None = None
    """For each kernel, those of one weight, if they are not its blocks."""
    lengths: dict[str, int] = field(default_factory=dict)
    """Rows of the table that hold this number for every weight, and no address."""
    scratch: dict[tuple[str, ...], int] = field(default_factory=dict)
    """Rows of the table that point to one scratch space, and its size for one weight."""


@cached_by_task
def source_of(task: Task) -> Source | None:
    passes = split(task) if is_dense(task) and trace(task).operations <= OPERATIONS else None
    return Writer(task).source(passes.passes) if passes else None


def is_dense(task: Task) -> bool:
    """Whether the gradient is a whole array, of one dtype in every step."""
    return task.form == "dense" and bool(task.gradient_dtype or "gradient" not in trace(task).inputs)


class Writer:
    """Takes each weight as one run of values. Subclasses go through it in other ways, with `place` and `loop`."""

    def __init__(self, task: Task) -> None:
        program = trace(task)
        names = dict.fromkeys([*program.inputs, *(() if task.measures else program.outputs)])
        self.arrays = tuple(name for name in names if name != "global_norm")
        self.sums = [node.index for node in program.nodes if node.op in WHOLE_SUMS]
        self.scalars = [node.index for node in program.scalar_nodes]
        self.real = f"tl.{task.dtype}"
        self.dtypes = {name: array_dtype(task, name) for name in self.arrays}
        self.scales = {
            name for name in self.arrays if name in stored_slots(task) and stored_slots(task)[name].per_block
        }
        self.node_dtypes, self.is_compact = dtypes(task), "lanes" in program.operations
        self.uses = Counter(arg.index for node in program.nodes for arg in node.args)
        self.uses.update(node.index for node in program.outputs.values())
        # A constant in the text needs no register. But one that follows from a shape would give each shape a kernel.
        self.spells_constants = self.is_compact and task.shape is None
        # In float32, plain `sqrt` and `/` can be two units off. Compact state is far coarser, and needs their speed.
        self.rounds_exactly = task.dtype == "float32" and not self.is_compact
        self.functions = {
            "where": "tl.where",
            "abs": "tl.abs",
            "sqrt": "tl.sqrt_rn" if self.rounds_exactly else "tl.sqrt",
        }

    def source(self, passes: list[Pass]) -> Source:
        kernels = [(self.kernel(one), () if one is passes[-1] else self.norms(one)) for one in passes]
        return Source(tuple(kernels), self.arrays, len(self.sums), triton_compact.WARPS if self.is_compact else WARPS)

    def norms(self, one: Pass) -> tuple[int, ...]:
        return tuple(self.sums.index(node.index) for node in one.sums if node.op in WHOLE_SUMS)

    def kernel(self, one: Pass) -> str:
        nodes = one.nodes()
        loads = {node.index: name for node in nodes if (name := self.loaded_from(node, one))}
        used = list(dict.fromkeys([*loads.values(), *one.stores, *one.numbers]))
        lines = [f"at_{name} = {self.word(name)}" for name in used]
        lines += [f"n{node.index} = {self.value(node)}" for node in nodes if node.level == Level.TENSOR]
        for name, node in one.numbers.items():
            is_first = "(part == 0) & takes_part"
            lines.append(f"tl.store(at_{name}.to(tl.pointer_type({self.real})), n{node.index}, mask={is_first})")
        if arrays := [node for node in nodes if node.level == Level.ARRAY]:
            lines += self.loop(one, arrays, loads, used)
        return self.function(lines)

    def function(self, body: list[str]) -> str:
        lines = [
            "block = tl.program_id(0).to(tl.int64)",
            *self.place(),
            f"takes_part = {scalar(0, self.real)} != 0",
            f"zero = tl.full((), 0, {self.real})",
            f"one = tl.full((), 1, {self.real})",
        ]
        scalars = scalar_parameters(len(self.scalars), self.real)
        head = f"def kernel(job, owners, bounds, partials, totals, norm, weight_count, block_count, {scalars}):"
        return "\n".join([head, *indented(lines + body)]) + "\n"

    def place(self) -> list[str]:
        """Sets this block's `weight`, and which `part` of it the block is."""
        return ["weight = tl.load(owners + block)", "part = block - tl.load(bounds + weight)"]

    def word(self, name: str) -> str:
        """This weight's entry in a row of the table."""
        return f"tl.load(job + {self.arrays.index(name)} * weight_count + weight)"

    def loop(self, one: Pass, nodes: list[Node], loads: dict[int, str], used: list[str]) -> list[str]:
        in_groups = f"tl.arange(0, {BLOCK // LANES})[:, None]"
        # Only a whole, aligned block can be moved in vectors.
        return [
            f"start = part * {BLOCK}",
            "length = tl.where(takes_part, tl.load(bounds + weight_count + 1 + weight) - start, 0)",
            *([f"group = {in_groups}", f"c = tl.arange(0, {LANES})[None, :]"] if self.is_compact else []),
            f"i = group * {LANES} + c" if self.is_compact else f"i = tl.arange(0, {BLOCK})",
            f"if (length >= {BLOCK}) & ({are_aligned(used)}):",
            *indented(self.block(one, nodes, loads, used, True)),
            "else:",
            *indented(self.block(one, nodes, loads, used, False)),
        ]

    def block(self, one: Pass, nodes: list[Node], loads: dict[int, str], used: list[str], whole: bool) -> list[str]:
        def access(name: str) -> Access:
            if name in self.scales:
                return "group", None if whole else f"group * {LANES} < length"
            return "i", inside

        inside = None if whole else "i < length"
        lines = [
            self.pointer(name, whole, f" + start // {LANES}" if name in self.scales else " + start") for name in used
        ]
        lines += self.statements(nodes, loads, one.stores, access, inside)
        return lines + [self.store_partial(node, summands(node, inside)) for node in one.sums]

    def statements(
        self,
        nodes: list[Node],
        loads: dict[int, str],
        stores: dict[str, Node],
        access: Callable[[str], Access],
        inside: str | None,
    ) -> list[str]:
        """`inside` masks the values that belong to the weight."""
        lines = []
        for node in nodes:
            if node.index in loads:
                offset, mask = access(loads[node.index])
                lines.append(f"n{node.index} = tl.load(p_{loads[node.index]} + {offset}, mask={mask})")
            else:
                lines.append(f"n{node.index} = {self.value(node, inside)}")
        for name, node in stores.items():
            offset, mask = access(name)
            lines.append(f"tl.store(p_{name} + {offset}, n{node.index}, mask={mask})")
        return lines

    def pointer(self, name: str, is_aligned: bool, offset: str = "") -> str:
        pointer = f"at_{name}.to(tl.pointer_type(tl.{self.dtypes[name]})){offset}"
        return f"p_{name} = {f'tl.multiple_of({pointer}, {VECTOR_BYTES})' if is_aligned else pointer}"

    def store_partial(self, norm: Node, terms: str) -> str:
        return f"tl.store(partials + {self.sums.index(norm.index)} * block_count + block, tl.sum({terms}))"

    def loaded_from(self, node: Node, one: Pass) -> str | None:
        if node.level < Level.ARRAY:
            return None
        return one.stored.get(node.index, node.detail if node.op == "input" else None)

    def value(self, node: Node, inside: str | None = None) -> str:
        if special := triton_compact.expression(node, self.real, inside):
            return special
        if self.is_compact and self.real == "tl.float32" and (shorter := triton_compact.shortcut(node, self.uses)):
            return shorter
        args = [f"n{arg.index}" for arg in node.args]
        match node.op:
            case "divide" if self.rounds_exactly:
                return f"tl.div_rn({', '.join(args)})"
            case "input":
                return f"tl.load(norm).to({self.real})"
            case "scalar" if self.spells_constants and node.args[0].op == "constant":
                return f'tl.full((), float("{node.args[0].detail!r}"), {self.real})'
            case "scalar":
                return scalar(1 + self.scalars.index(node.index), self.real)
            case "norm" | "total":
                total = f"tl.load(totals + {self.sums.index(node.index)} * weight_count + weight)"
                return f"{f'tl.sqrt({total})' if node.op == 'norm' else total}.to({self.real})"
            case "cast" if {node.detail, self.node_dtypes[node.args[0].index]} == {"bfloat16", "float64"}:
                return f"{args[0]}.to(tl.float32).to(tl.{node.detail})"  # Triton has no direct way everywhere
            case "cast":
                return f"{args[0]}.to(tl.{node.detail})"
            case "identical":
                return " == ".join(f"{arg}.to(tl.int16, bitcast=True)" for arg in args)
        return expression(node, self.functions)


def scalar_parameters(count: int, real: str) -> str:
    """A kernel's last parameters. A weight's scalars are a 1, or 0 if it is left alone, and then the program's `count`.

    They lie in `scalars`, `distance` apart. If that is negative, all weights share those whose bits follow.
    """
    return ", ".join(["scalars", "distance", *(f"bits{place}: {_INTEGERS[real]}" for place in range(1 + count))])


def scalar(place: int, real: str) -> str:
    """One of the scalars of this block's `weight`."""
    given = f"bits{place}.to({_INTEGERS[real]}).to({real}, bitcast=True)"
    return f"tl.load(scalars + weight * distance + {place}, mask=distance >= 0, other={given})"


def power_of_two(length: int) -> int:
    """The least that is not below `length`."""
    return 1 << max(length - 1, 0).bit_length()


def vector_length(width: int) -> int:
    """What the start of every row is a multiple of, as far as that matters to a vector of half-precision values."""
    return math.gcd(width, VECTOR_BYTES // 2)


def are_aligned(arrays: list[str]) -> str:
    return f"({' | '.join(f'at_{name}' for name in arrays)}) % {VECTOR_BYTES} == 0"


def summands(node: Node, mask: str | None) -> str:
    """Those of a norm or a total."""
    term = " * ".join([f"n{node.args[0].index}.to(tl.float64)"] * (2 if node.op == "norm" else 1))
    return f"tl.where({mask}, {term}, 0.0)" if mask else term


ADD_UP = f"""\
def kernel(partials, totals, bounds, place, weight_count, block_count):
    weight = tl.program_id(0)
    start = tl.load(bounds + weight)
    stop = tl.load(bounds + weight + 1)
    total = tl.zeros(({BLOCK},), totals.dtype.element_ty)
    while start < stop:
        i = start + tl.arange(0, {BLOCK})
        total += tl.load(partials + place * block_count + i, mask=i < stop, other=0)
        start += {BLOCK}
    tl.store(totals + place * weight_count + weight, tl.sum(total))
"""
"""One sum of each weight, from its blocks' parts. The order is fixed, so runs repeat."""
