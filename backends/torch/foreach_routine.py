"""A traced program, rewritten for torch's multi-tensor operations so that it passes over memory less often."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from unifiedopt.program.nodes import Level, Node, ancestors
from unifiedopt.program.tracer import Tracer
from unifiedopt.program.tracing import Program

COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
SIGNS = {"add": 1.0, "subtract": -1.0}
FUSED = {"multiply": "add_product", "divide": "add_quotient"}


class Step(NamedTuple):
    node: Node
    """A "scalar" has its place among the program's as `detail`. A fused sum has a factor as its last argument,
    and that factor's sign as `detail`."""
    spent: frozenset[int]
    """The indices of the arguments that nothing needs afterwards."""
    cells: frozenset[str]
    """The weight and slots that may hold the result, once their old values are spent."""


class Routine(NamedTuple):
    steps: list[Step]
    outputs: dict[str, Node]


def routine(program: Program, scalars: Sequence[float]) -> Routine:
    """The routine for a step with these scalars. They decide each `where` whose condition is on the host."""
    return _routine(program, tuple(scalars[a] != scalars[b] for a, b in _host_conditions(program).values()))


@functools.lru_cache(maxsize=1024)
def _host_conditions(program: Program) -> dict[Node, tuple[int, ...]]:
    places = {node: place for place, node in enumerate(program.scalar_nodes)}
    return {
        node: tuple(places[arg] for arg in node.args)
        for node in program.nodes
        if node.op == "not_equal" and all(arg.op == "scalar" for arg in node.args)
    }


@functools.lru_cache(maxsize=1024)
def _routine(program: Program, truths: tuple[bool, ...]) -> Routine:
    outputs = _fused(_lowered(program, dict(zip(_host_conditions(program), truths))))
    nodes = ancestors(outputs.values())
    after_weight: set[Node] = set()
    for node in nodes:
        if _is_input(node, "weight") or not after_weight.isdisjoint(node.args):
            after_weight.add(node)
    # A gradient can be a view of its weight, so the weight changes only after the gradient's last use.
    nodes.sort(key=after_weight.__contains__)
    last_use = {arg: place for place, node in enumerate(nodes) for arg in node.args}
    gradient_end = max((place for arg, place in last_use.items() if _is_input(arg, "gradient")), default=0)
    steps, results = [], set(outputs.values())
    for place, node in enumerate(nodes):
        spent = {arg.index for arg in node.args if last_use[arg] == place and arg not in results}
        cells = {name for name, output in outputs.items() if output is node or node not in results} - {"gradient"}
        steps.append(Step(node, frozenset(spent), frozenset(cells - {"weight"} if place < gradient_end else cells)))
    return Routine(steps, outputs)


def _is_input(node: Node, name: str) -> bool:
    return node.op == "input" and node.detail == name


def _lowered(program: Program, truths: dict[Node, bool]) -> dict[str, Node]:
    """The outputs, from operations whose arguments are in the order that torch takes."""
    tracer = Tracer()
    places = {node: place for place, node in enumerate(program.scalar_nodes)}
    zero, one = (tracer.node("constant", (), value, Level.HOST) for value in (0.0, 1.0))

    def apply(op: str, *args: Node) -> Node:
        return tracer.node(op, args, None, args[0].level)

    def lower(node: Node) -> Node:
        if node.op == "scalar":
            return tracer.node("scalar", (), places[node], Level.HOST)
        args = [new[arg] for arg in node.args]
        if node.op == "where" and node.args[0] in truths:
            chosen = args[1 if truths[node.args[0]] else 2]
            if chosen.level == node.level:
                return chosen
        if node.op == "sign":  # torch's is 0 for NaN
            return apply("add", apply("sign", *args), apply("minimum", apply("abs", *args), zero))
        if node.op == "divide" and args[0].level < args[1].level == Level.ARRAY:
            return apply("multiply", apply("reciprocal", args[1]), args[0])
        if node.op in COMMUTATIVE:
            args.sort(key=lambda arg: -arg.level)
        return tracer.node(node.op, tuple(args), node.detail, node.level)

    new: dict[Node, Node] = {}
    for node in program.nodes:
        new[node] = lower(node)
    outputs = {name: new[node] for name, node in program.outputs.items()}
    # An old value that moves to another cell must be copied before its own is written.
    return {
        name: apply("multiply", node, one) if node.op == "input" and node.detail != name else node
        for name, node in outputs.items()
    }


def _fused(outputs: dict[str, Node]) -> dict[str, Node]:
    """x ± cy, x ± cyz and x ± cy/z as one operation each, for a number c on the host."""
    tracer, nodes = Tracer(), ancestors(outputs.values())
    uses = Counter([*outputs.values(), *(arg for node in nodes for arg in node.args)])
    one = tracer.node("constant", (), 1.0, Level.HOST)
    new = {one: one}

    def unscaled(node: Node) -> tuple[Node, Node]:
        is_scaled = node.op == "multiply" and uses[node] == 1 and node.args[1].level == Level.HOST
        return (node.args[0], node.args[1]) if is_scaled else (node, one)

    def fuse(x: Node, term: Node) -> tuple[str, Sequence[Node]] | None:
        y, factor = unscaled(term)
        if y.op in FUSED and uses[y] == 1 and all(arg.level == Level.ARRAY for arg in y.args):
            first, factor = unscaled(y.args[0]) if factor is one else (y.args[0], factor)
            return FUSED[y.op], (x, first, y.args[1], factor)
        return None if factor is one else ("add_scaled", (x, y, factor))

    for node in nodes:
        found = None
        if node.op in SIGNS and all(arg.level == Level.ARRAY for arg in node.args):
            found = fuse(*node.args) or (fuse(*node.args[::-1]) if node.op == "add" else None)
        op, args = found or (node.op, node.args)
        detail = SIGNS[node.op] if found else node.detail
        new[node] = tracer.node(op, tuple(new[arg] for arg in args), detail, node.level)
    return {name: new[node] for name, node in outputs.items()}
