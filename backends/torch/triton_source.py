"""The Triton source of a program: one kernel for each pass over memory.

A kernel's instance takes one *block* of one weight. Its arguments:

job        each array's address for each weight; the distance between the weights' scalars, 0 if they share
           them; and those scalars, after a 1. A weight that has 0 in its place is left alone
owners     each block's weight
bounds     each weight's first block, and after the last weight the number of blocks; then each weight's size
partials   for each sum, each block's part. Squares are added in float64, where they cannot overflow
totals     for each sum, each weight's whole, added up between the passes
norm       the global norm
"""

from dataclasses import dataclass

from unifiedopt.engines.loops.expressions import EXPRESSIONS, expression, indented
from unifiedopt.engines.loops.passes import Pass, split
from unifiedopt.program.task import Task, cached_by_task
from unifiedopt.program.tracing import Level, Node, trace

BLOCK = 1024
"""Four values for each thread. Twice that takes so many registers that a multiprocessor holds only one block."""
VECTOR_BYTES = 16
OPERATIONS = {*EXPRESSIONS, "norm", "cast", "identical", "input", "scalar"} - {"exp", "log", "power"}
"""Triton's own exponentials are approximate."""


@dataclass(frozen=True)
class Source:
    passes: tuple[tuple[str, tuple[int, ...]], ...]
    """The text of each kernel, and the places of its sums that a later one needs."""
    arrays: tuple[str, ...]
    sums: int


@cached_by_task
def source_of(task: Task) -> Source | None:
    is_plain = task.form == "dense" and (task.gradient_dtype or "gradient" not in trace(task).inputs)
    passes = split(task) if is_plain and trace(task).operations <= OPERATIONS else None
    if passes is None:
        return None
    writer = _Writer(task)
    *earlier, last = passes.passes
    kernels = [(writer.kernel(one), tuple(writer.sums.index(node.index) for node in one.sums)) for one in earlier]
    return Source((*kernels, (writer.kernel(last), ())), writer.arrays, len(writer.sums))


class _Writer:
    def __init__(self, task: Task) -> None:
        program = trace(task)
        names = dict.fromkeys([*program.inputs, *program.outputs])
        self.arrays = tuple(name for name in names if name not in ("global_norm", "norm"))
        self.sums = [node.index for node in program.nodes if node.op == "norm"]
        self.scalars = [node.index for node in program.scalar_nodes]
        self.real = f"tl.{task.dtype}"
        own = {"weight": task.stored_dtype, "gradient": task.gradient_dtype}
        self.dtypes = dict.fromkeys(self.arrays, task.dtype) | own
        # In float32, plain `sqrt` is approximate.
        root = "tl.sqrt_rn" if task.dtype == "float32" else "tl.sqrt"
        self.functions = {"where": "tl.where", "abs": "tl.abs", "sqrt": root}

    def kernel(self, one: Pass) -> str:
        nodes = one.nodes()
        loads = {n.index: one.stored.get(n.index, n.detail) for n in nodes if self.is_loaded(n, one)}
        used = list(dict.fromkeys([*loads.values(), *one.stores, *one.numbers]))
        lines = [
            "block = tl.program_id(0).to(tl.int64)",
            "weight = tl.load(owners + block)",
            f"start = (block - tl.load(bounds + weight)) * {BLOCK}",
            f"after_table = job + {len(self.arrays)} * weight_count",
            f"scalars = (after_table + 1).to(tl.pointer_type({self.real})) + weight * tl.load(after_table)",
            "length = tl.where(tl.load(scalars) != 0, tl.load(bounds + weight_count + 1 + weight) - start, 0)",
            f"zero = tl.full((), 0, {self.real})",
            f"one = tl.full((), 1, {self.real})",
            f"i = tl.arange(0, {BLOCK})",
        ]
        lines += [f"at_{name} = tl.load(job + {self.arrays.index(name)} * weight_count + weight)" for name in used]
        lines += [f"n{node.index} = {self.value(node)}" for node in nodes if node.level == Level.TENSOR]
        for name, node in one.numbers.items():
            is_first = "(start == 0) & (tl.load(scalars) != 0)"
            lines.append(f"tl.store(at_{name}.to(tl.pointer_type({self.real})), n{node.index}, mask={is_first})")
        if arrays := [node for node in nodes if node.level == Level.ARRAY]:
            # Only a whole, aligned block can be moved in vectors.
            aligned = f"({' | '.join(f'at_{name}' for name in used)}) % {VECTOR_BYTES} == 0"
            lines += [f"if (length >= {BLOCK}) & ({aligned}):", *indented(self.block(one, arrays, loads, used, True))]
            lines += ["else:", *indented(self.block(one, arrays, loads, used, False))]
        head = "def kernel(job, owners, bounds, partials, totals, norm, weight_count, block_count):"
        return "\n".join([head, *indented(lines)]) + "\n"

    def block(self, one: Pass, nodes: list[Node], loads: dict[int, str], used: list[str], whole: bool) -> list[str]:
        lines, mask = [], "" if whole else ", mask=i < length"
        for name in used:
            pointer = f"at_{name}.to(tl.pointer_type(tl.{self.dtypes[name]})) + start"
            lines.append(f"p_{name} = {f'tl.multiple_of({pointer}, {VECTOR_BYTES})' if whole else pointer}")
        for node in nodes:
            value = f"tl.load(p_{loads[node.index]} + i{mask})" if node.index in loads else self.value(node)
            lines.append(f"n{node.index} = {value}")
        lines += [f"tl.store(p_{name} + i, n{node.index}{mask})" for name, node in one.stores.items()]
        for node in one.sums:
            square = " * ".join([f"n{node.args[0].index}.to(tl.float64)"] * 2)
            terms = square if whole else f"tl.where(i < length, {square}, 0.0)"
            lines.append(f"tl.store(partials + {self.sums.index(node.index)} * block_count + block, tl.sum({terms}))")
        return lines

    @staticmethod
    def is_loaded(node: Node, one: Pass) -> bool:
        return node.level == Level.ARRAY and (node.op == "input" or node.index in one.stored)

    def value(self, node: Node) -> str:
        args = [f"n{arg.index}" for arg in node.args]
        match node.op:
            case "input":
                return "tl.load(norm)"
            case "scalar":
                return f"tl.load(scalars + {1 + self.scalars.index(node.index)})"
            case "norm":
                return (
                    f"tl.sqrt(tl.load(totals + {self.sums.index(node.index)} * weight_count + weight)).to({self.real})"
                )
            case "cast":
                return f"{args[0]}.to(tl.{node.detail})"
            case "identical":
                return " == ".join(f"{arg}.to(tl.int16, bitcast=True)" for arg in args)
        return expression(node, self.functions)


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
