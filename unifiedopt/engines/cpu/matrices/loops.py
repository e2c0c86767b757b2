"""The source of a loop over strided views. Lengths and strides are arguments, so all shapes share a kernel."""

import math
from dataclasses import dataclass, field

from unifiedopt.adapters.math import Lengths
from unifiedopt.engines.cpu.matrices.calls import Argument, Call, View, merged_axes, unpacked
from unifiedopt.engines.cpu.source import LANES, renumbered
from unifiedopt.engines.loops.expressions import indented

VALUES_IN_PART = 1 << 15
WORK_OF_VALUE = 8
SHORTEST_RUN = 8
"""An innermost loop shorter than this costs more to start than strided reads do."""


@dataclass
class Loop:
    """For each index of `shape`: load the `reads`, run the `statements`, and put `result` into `target`."""

    shape: Lengths
    target: View
    result: str
    reads: dict[str, View]
    """By the name of their variable."""
    statements: list[str] = field(default_factory=list)
    """These and `result` may use `i`, the index along the innermost axis."""
    reduction: str | None = None
    """How the results along the axes that `target` lacks are joined: "sum", "norm" or "block_max"."""

    def call(self, dtype: str) -> Call:
        reads = {name: view.broadcast(self.shape) for name, view in self.reads.items()}
        # An array that is updated in place has one pointer. With two, the loop would not be vectorised.
        views = list(dict.fromkeys([self.target.broadcast(self.shape), *reads.values()]))
        leading = max(views, key=lambda view: sum(map(bool, view.strides)))  # it is gone through in its memory's order
        order = sorted(range(len(self.shape)), key=lambda axis: -leading.strides[axis])
        axes = merged_axes([view.transposed(order) for view in views]) or [(1, (0,) * len(views))]
        if axes[-1][0] < SHORTEST_RUN and self.reduction != "block_max":
            axes.sort(key=lambda axis: axis[0])
        *outer, (length, steps) = axes
        size, first = math.prod(self.shape), axes[0][0]
        can_divide = axes[0][1][0] != 0  # else the parts would add to the same sums
        share = max(1, first * VALUES_IN_PART // size) if can_divide else first

        arguments: dict[str, Argument] = {"share": share, **{f"length{a}": axis[0] for a, axis in enumerate(axes)}}
        pointers, cells = [], []
        for k, view in enumerate(views):
            moves = {f"stride{k}_{a}": (a, strides[k]) for a, (_, strides) in enumerate(outer) if strides[k]}
            arguments[f"at{k}"] = view
            arguments |= {name: stride for name, (_, stride) in moves.items()}
            arguments |= {f"step{k}": steps[k]} if steps[k] > 1 else {}
            kind = {dtype: "real", "float64": "double"}.get(view.buffer.dtype, view.buffer.dtype)
            offset = " + ".join(f"i{a} * {name}" for name, (a, _) in moves.items()) or "0"
            pointers.append(f"p{k} = {kind}s(at{k}, {offset})")
            cell = f"p{k}[{f'i * step{k}' if steps[k] > 1 else 'i' if steps[k] else 0}]"
            cells.append(f"real({cell})" if k and kind == "double" else cell)

        def loads(vary: bool) -> list[str]:
            places = {name: views.index(view) for name, view in reads.items()}
            return [f"{name} = {cells[k]}" for name, k in places.items() if bool(steps[k]) == vary]

        spans = ["part * share, min(length0, (part + 1) * share)", *(f"length{a}" for a in range(1, len(axes)))]
        is_first = " & ".join(f"(i{a} == 0)" for a, (_, strides) in enumerate(outer) if not strides[0])
        so_far = f"select({is_first}, zero, {cells[0]}) + " if is_first else ""
        element, head, tail = [*loads(True), *self.statements], [], []
        if self.reduction == "block_max":
            run = [f"{cells[0]} = largest(p1, length{len(outer)})"]
        elif not self.reduction or steps[0]:
            run = [f"for i in range({spans[-1]}):", *indented([*element, f"{cells[0]} = {so_far}{self.result}"])]
        else:
            head, run = ["lanes = zeroed_lanes(zero)"], self._summed(element, f"length{len(outer)}", dtype)
            if any(strides[0] for _, strides in outer):
                run = ["total = 0.0", *run, f"{cells[0]} = {so_far}real(total)"]
            else:
                head.append("total = 0.0")
                tail.append(f"reals(at0, 0)[0] = real({'sqrt(total)' if self.reduction == 'norm' else 'total'})")
        body = [*pointers, *loads(False), *run]
        for a in reversed(range(len(outer))):
            body = [f"for i{a} in range({spans[a]}):", *indented(body)]
        body = [*unpacked(list(arguments)), "zero = real(0)", "one = real(1)", *head, *body, *tail, "return 0"]
        text = renumbered("\n".join(["def kernel(frame):", *indented(body), ""]))
        return Call(text, list(arguments.values()), -(-first // share), WORK_OF_VALUE * size)

    def _summed(self, element: list[str], length: str, dtype: str) -> list[str]:
        """Add a run's results to `total`, as `source` does it."""
        term, drained, large = self.result, f"drain(lanes, min({LANES}, {length}))", []
        if self.reduction == "norm" and dtype == "float32":
            drained, large = f"squares({drained}, large)", [f"large = add_large_square(large, {term})"]
        added = f"lanes[lane] += {term}" + f" * {term}" * (self.reduction == "norm")
        lanes = [f"for lane in range(min({LANES}, {length} - block)):"]
        lanes += indented(["i = block + lane", *element, added, *large])
        return ["large = zero", f"for block in range(0, {length}, {LANES}):", *indented(lanes), f"total += {drained}"]


def copying(target: View, source: View) -> Loop:
    return Loop(target.shape, target, "x", {"x": source})
