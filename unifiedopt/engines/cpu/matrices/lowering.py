"""A program as a list of kernel calls for one weight.

Transposes and reshapes are views. A value is stored only if a product needs it, or several loops do; all else is
computed inside the loop that uses it. An output goes straight to its array if nothing reads the old one later.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from unifiedopt.adapters.math import BLOCK, Lengths
from unifiedopt.adapters.memory import CACHE_LINE, row_major
from unifiedopt.engines.cpu.matrices.calls import BYTES, CONSTANTS, NUMBERS, Buffer, Call, View, dense
from unifiedopt.engines.cpu.matrices.loops import Loop, copying
from unifiedopt.engines.cpu.matrices.products import Products
from unifiedopt.engines.cpu.source import OPERATIONS, value
from unifiedopt.engines.loops.passes import SUMS, dtypes
from unifiedopt.engines.replay import branches
from unifiedopt.program.nodes import Node, ancestors
from unifiedopt.program.slots import Slot
from unifiedopt.program.task import Task, array_dtype, cached_by_task, stored_slots
from unifiedopt.program.tracing import BLOCK_OPERATIONS, BY_KEYWORDS, PRODUCTS, trace

ON_VIEWS = frozenset({*PRODUCTS, *BLOCK_OPERATIONS, "transpose", "reshape", "qr", "add_to_diagonal", "lanes"})
"""These take their arguments from memory."""
Guard = tuple[View, bool] | None
"""A call is made only if that number's truth is this one."""


@dataclass
class Lowered:
    calls: list[tuple[Call, Guard]]
    arrays: list[str]
    constants: list[float]
    places: dict[Buffer, int]
    """In the scratch space, in bytes."""
    scratch: int


@cached_by_task
def lowered(task: Task, order: Lengths, threads: int) -> Lowered | None:
    """`order` is the weight's `memory_order`, which all arrays of its shape share. `threads` share each call."""
    if not task.shape or 0 in task.shape or task.form != "dense" or task.measures or task.is_complex:
        return None
    program = trace(task)
    if not program.operations <= OPERATIONS | ON_VIEWS or None in dtypes(task).values():
        return None
    # What does not fit would be read past its end. The framework's operations report it.
    fits = all(_is_plain(node, task.dtype) for node in program.nodes if node.op in BY_KEYWORDS)
    return _Lowering(task, order, threads).result() if fits else None


def _is_plain(node: Node, dtype: str) -> bool:
    if node.op == "add_to_diagonal":
        fits = node.ndim > 1
    else:
        ends = [(c, node.shape[-c.ndim :]) for c in node.args[2:]]
        fits = all(c.is_array and c.shape == end and min(arg.ndim for arg in node.args[:2]) > 1 for c, end in ends)
    return fits and dict(node.detail).get("dtype") == dtype


class _Lowering:
    def __init__(self, task: Task, order: Lengths, threads: int) -> None:
        self.order = order
        self.task, self.program, self.dtypes = task, trace(task), dtypes(task)
        self.constants: list[float] = []
        self.constant_buffer, self.numbers = Buffer(task.dtype, name=CONSTANTS), Buffer("float64", name=NUMBERS)
        self.products = Products(task.dtype, BYTES[task.dtype], self.constant, threads)
        self.views: dict[Node, View] = {}
        self.steps: list[tuple[Call | Loop, Guard]] = []
        self.polynomials: dict[Node, Node | None] = {}
        """Polynomials in a symmetric matrix, and that matrix. They commute, so their products are symmetric too."""

    def result(self) -> Lowered:
        arms = {
            node: (branch.args[0], side == 0)
            for branch, both in branches(self.program).items()
            for side, arm in enumerate(both)
            for node in arm
        }
        flags, stored = {}, self.worth_storing()
        for node in self.program.nodes:
            if node.op in ("input", "scalar"):
                self.views[node] = self.given(node)
        for condition, _ in arms.values():
            if condition not in flags:
                flags[condition] = dense((), self.task.dtype)
                self.steps.append((self.loop(condition, flags[condition]), None))
        for node in self.program.nodes:
            if node in stored and node not in self.views:
                guard = (flags[arms[node][0]], arms[node][1]) if node in arms else None
                self.steps += [(step, guard) for step in self.computed(node)]
        self.write_outputs()
        calls = [(step.call(self.task.dtype) if isinstance(step, Loop) else step, guard) for step, guard in self.steps]
        arrays = sorted({*self.program.inputs, *self.program.outputs} - {"global_norm"})
        return Lowered(calls, arrays, self.constants, *_placed(calls))

    def worth_storing(self) -> set[Node]:
        stored = set(self.program.outputs.values())
        users: dict[Node, set[Node]] = {node: set() for node in self.program.nodes}
        for node in reversed(self.program.nodes):
            shapes = {user.args[0].shape if user.op in SUMS else user.shape for user in users[node]}
            is_repeated = len(users[node]) > 1 or shapes - {node.shape}
            if node.op in (*ON_VIEWS, *SUMS) or (is_repeated and node.is_array and self.dtypes[node.index] != "bool"):
                stored.add(node)
            if node.op in ON_VIEWS:
                stored.update(node.args)
            for arg in () if node.op == "scalar" else node.args:
                users[arg] |= {node} if node in stored else users[node]
        return stored

    def given(self, node: Node) -> View:
        if node.op == "scalar":
            return View(self.numbers, offset=2 + [one.index for one in self.program.scalar_nodes].index(node.index))
        return View(self.numbers, offset=1) if node.detail == "global_norm" else self.array(node.detail)

    def array(self, name: str) -> View:
        shape = stored_slots(self.task).get(name, Slot()).shape_beside(self.task.shape or ())
        return self.like_weight(dense(shape, str(array_dtype(self.task, name)), name))

    def like_weight(self, view: View) -> View:
        if not self.order or view.shape != self.task.shape:
            return view
        strides = row_major(view.transposed(self.order).shape)
        return view._replace(strides=tuple(strides[self.order.index(axis)] for axis in range(len(strides))))

    def constant(self, number: float) -> View:
        self.constants += [number] * (number not in self.constants)
        return View(self.constant_buffer, offset=self.constants.index(number))

    def loop(self, root: Node, target: View, reduction: str | None = None) -> Loop:
        """`root`, from the stored values that it rests on. A truth is stored as 0 or 1."""
        loop = Loop(root.shape if reduction else target.shape, target, f"n{root.index}", {}, [], reduction)
        for node in ancestors([root], stop=self.views.__contains__):
            name = f"n{node.index}"
            if node not in self.views:
                if node.op == "where" and self.dtypes[node.args[0].index] != "bool":
                    loop.statements.append(f"{name} = select(n{node.args[0].index} != zero, {_names(node.args[1:])})")
                else:
                    loop.statements.append(f"{name} = {value(self.task, node)}")
            elif self.dtypes[node.index] == "bool":
                loop.reads[f"{name}_stored"] = self.views[node]
                loop.statements.append(f"{name} = {name}_stored != zero")
            else:
                loop.reads[name] = self.views[node]
        if self.dtypes[root.index] == "bool":
            loop.result = f"select({loop.result}, one, zero)"
        return loop

    def computed(self, node: Node) -> Iterator[Call | Loop]:
        dtype = str(self.dtypes[node.index])
        out = dense(node.shape, dtype if dtype in BYTES else self.task.dtype)
        x, *others = [self.views[arg] for arg in node.args] if node.op in ON_VIEWS else [out]
        if node.op in ("reshape", *BLOCK_OPERATIONS):
            shape = node.shape if node.op == "reshape" else (math.prod(x.shape),)
            if not (view := x.reshaped(shape)) or (node.op == "block_max" and view.strides != (1,)):
                yield copying(copy := dense(x.shape, x.buffer.dtype), x)
                view = dense(shape, x.buffer.dtype)._replace(buffer=copy.buffer)
            x = view
        match node.op:
            case "reshape" | "transpose":
                out = x if node.op == "reshape" else x.transposed(node.detail)
            case "gemm" | "matmul":
                yield from self.product(node, out, x, *others)
            case "qr":
                for one, own in zip(out.each(2), x.each(2)):
                    yield from self.products.factor(one, own)
            case "add_to_diagonal":
                yield copying(out, x)
                shape, strides = (*out.shape[:-2], min(out.shape[-2:])), (*out.strides[:-2], out.shape[-1] + 1)
                diagonal, number = View(out.buffer, shape, strides), self.constant(dict(node.detail)["value"])
                yield Loop(shape, diagonal, "x + y", {"x": diagonal, "y": number})
                self.polynomials[node] = self.polynomials.get(node.args[0])
            case "block_max" | "spread" | "lanes":
                yield from _by_blocks(node.op, out, x)
            case "sum" | "norm" | "total":
                yield self.loop(node.args[0], out, "norm" if node.op == "norm" else "sum")
            case _:
                yield self.loop(node, out := self.like_weight(out))
        self.views[node] = out

    def product(self, node: Node, out: View, a: View, b: View, c: View | None = None) -> Iterator[Call]:
        if len(b.shape) == 1:
            b, out = (view._replace(shape=(*view.shape, 1), strides=(*view.strides, 1)) for view in (b, out))
        if len(a.shape) == 1:
            a, out = (view.broadcast((1, *view.shape)) for view in (a, out))
            out = out.transposed((*range(1, len(out.shape) - 1), 0, len(out.shape) - 1))
        bases = {self.polynomials.get(arg) for arg in node.args}
        base = node if b == a.T and c is None else bases.pop() if len(bases) == 1 else None
        self.polynomials[node] = base
        factors = {name: number for name, number in node.detail or () if name != "dtype"}
        return self.products.multiply(out, a, b, c, **factors, symmetric=base is not None)

    def write_outputs(self) -> None:
        copies = []
        for name, node in self.program.outputs.items():
            array, view = self.array(name), self.views[node]
            if view.buffer.name == name and view[1:] == array[1:]:
                continue
            if view.buffer.name:  # another of the arrays, which may itself be overwritten
                self.steps.append((copying(copy := dense(array.shape, array.buffer.dtype), view), None))
                view = copy
            copies.append((array, view))
        for array, view in copies:
            if not view.buffer.name and view[1:] == array[1:] and self.can_replace(view.buffer, array):
                view.buffer.name = array.buffer.name
            else:
                self.steps.append((copying(array, view), None))

    def can_replace(self, new: Buffer, array: View) -> bool:
        """Whether `new` can be computed in the array: the old values are read no later, and then only in place."""
        first = next(place for place, (step, _) in enumerate(self.steps) if any(v.buffer is new for v in _views(step)))
        (step, _), *later = self.steps[first:]
        if isinstance(step, Loop) and not step.reduction and step.target[1:] == array[1:]:
            others = {
                name: view
                for name, view in step.reads.items()
                if view.buffer.name != array.buffer.name or view[1:] != array[1:]
            }
            reads = {name: others.get(name, step.target) for name in step.reads}
            checked, replaced = dataclasses.replace(step, reads=others), dataclasses.replace(step, reads=reads)
        else:
            checked = replaced = step  # type: ignore[assignment]
        steps = checked, *(one for one, _ in later)
        if any(view.buffer.name == array.buffer.name for one in steps for view in _views(one)):
            return False
        self.steps[first] = replaced, None
        return True


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(f"n{node.index}" for node in nodes)


def _views(step: Call | Loop) -> list[View]:
    parts = (step.target, *step.reads.values()) if isinstance(step, Loop) else step.arguments
    return [part for part in parts if isinstance(part, View)]


def _by_blocks(op: str, out: View, x: View) -> Iterator[Loop]:
    """An operation of compact state, on the whole blocks and on the rest. `x` is flat."""
    values, scales = (x, out) if op == "block_max" else (out, x)
    size = math.prod(values.shape)
    for start, shape in (0, (size // BLOCK, BLOCK)), (size // BLOCK, (1, size % BLOCK)):
        if 0 not in shape:
            many = View(values.buffer, shape, (BLOCK, 1), values.offset + start * BLOCK)
            step = scales.strides[0] if op == "spread" else 1
            few = View(scales.buffer, (shape[0], 1), (step, 0), scales.offset + start * step)
            if op == "block_max":
                yield Loop(shape, few, "x", {"x": many}, reduction=op)
            else:
                yield copying(many, few) if op == "spread" else Loop(shape, many, "lane_of(i, zero)", {})


def _placed(calls: list[tuple[Call, Guard]]) -> tuple[dict[Buffer, int], int]:
    """Each scratch buffer takes the first gap that is free while it lives. Also the size of them all."""
    used = [
        [view.buffer for view in (*_views(call), *(guard or ())[:1]) if not view.buffer.name] for call, guard in calls
    ]
    last = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    spans: dict[Buffer, Lengths] = {}
    live: list[Buffer] = []
    for number, buffers in enumerate(used):
        live = [buffer for buffer in live if last[buffer] >= number]
        for buffer in (buffer for buffer in buffers if buffer not in spans):
            start, size = 0, -(-buffer.size * BYTES[buffer.dtype] // CACHE_LINE) * CACHE_LINE
            for begin, end in sorted(spans[other] for other in live):
                start = start if start + size <= begin else max(start, end)
            spans[buffer] = start, start + size
            live.append(buffer)
    return {buffer: start for buffer, (start, _) in spans.items()}, max((end for _, end in spans.values()), default=0)
