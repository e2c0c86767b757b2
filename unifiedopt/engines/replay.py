"""A program as a Python function that calls a namespace's operations, one after the other."""

import functools
from collections.abc import Callable, Mapping, Sequence

from unifiedopt.adapters.math import Namespace, Tensor
from unifiedopt.program.nodes import Node, ancestors
from unifiedopt.program.tracing import BY_KEYWORDS, PRODUCTS, Program

COSTLY = frozenset({*PRODUCTS, "qr"})
LEAVES = "input", "scalar"


@functools.lru_cache(maxsize=1024)
def replay(program: Program) -> Callable[[Namespace, Mapping[str, Tensor], Sequence[Tensor]], dict[str, Tensor]]:
    """A function of a namespace, the inputs and the scalars. It frees each value after its last use."""
    scalars = {node: place for place, node in enumerate(program.scalar_nodes)}
    arms = branches(program)
    owners = {node: branch for branch, both in arms.items() for arm in both for node in arm}
    last_use = {arg: owners.get(node, node) for node in program.nodes if node.op != "scalar" for arg in node.args}
    results = set(program.outputs.values())

    def is_view(node: Node, of_view: bool = False) -> bool:
        if node.op in ("transpose", "reshape"):
            return is_view(node.args[0], True)
        return any(is_view(arm, of_view) for arm in node.args[1:]) if node in arms else of_view and node.op == "input"

    def statement(node: Node) -> str:
        args = [f"n{arg.index}" for arg in node.args]
        if node.op in LEAVES:
            expression = f"arrays[{node.detail!r}]" if node.op == "input" else f"scalars[{scalars[node]}]"
        elif node in arms:
            expression = f"xp.branch({args[0]}, arm{node.index}_0, arm{node.index}_1)"
        elif node.op == "sum":
            expression = f"xp.sum({args[0]}, axis={node.detail}, keepdims=True)"
        elif node.op in BY_KEYWORDS:
            expression = f"xp.{node.op}({', '.join(args)}, **{dict(node.detail)!r})"
        else:
            expression = f"xp.{node.op}({', '.join(args if node.detail is None else [*args, repr(node.detail)])})"
        return f"n{node.index} = {expression}"

    for node, owner in owners.items():  # an arm runs where its branch is, which may be after other uses
        last_use |= {arg: owner for arg in node.args if last_use[arg].index < owner.index}
    lines = ["def run(xp, arrays, scalars):"]
    for node in (node for node in program.nodes if node not in owners):
        for side, arm in enumerate(arms.get(node, ())):
            lines += [f"    def arm{node.index}_{side}():", *(f"        {statement(one)}" for one in arm)]
            lines.append(f"        return n{node.args[1 + side].index}")
        lines.append(f"    {statement(node)}")
        read = {arg for one in (node, *(one for arm in arms.get(node, ()) for one in arm)) for arg in one.args}
        spent = (arg for arg in read - results if arg not in owners and last_use.get(arg) is node)
        lines += [f"    del n{index}" for index in sorted(arg.index for arg in spent if node.op != "scalar")]
    # A view of an input would change when another output is written, so it is copied.
    outputs = (f"{name!r}: n{node.index}{' * 1' * is_view(node)}" for name, node in program.outputs.items())
    lines.append(f"    return {{{', '.join(outputs)}}}")
    scope: dict[str, Callable[..., dict[str, Tensor]]] = {}
    exec("\n".join(lines), scope)
    return scope["run"]


@functools.lru_cache(maxsize=1024)
def branches(program: Program) -> dict[Node, tuple[list[Node], list[Node]]]:
    """Each `where` that the step's numbers decide and that can skip costly work, with what each arm alone needs."""
    found: dict[Node, tuple[list[Node], list[Node]]] = {}
    taken: set[Node] = set()

    def needed(roots: Sequence[Node], cut: Node | None = None) -> list[Node]:
        return ancestors(roots, stop=lambda node: node is cut or node.op in LEAVES)

    for node in () if program.operations.isdisjoint(COSTLY) else reversed(program.nodes):
        if node.op != "where" or node in taken or any(one.op == "input" for one in needed(node.args[:1])):
            continue
        condition, *sides = node.args
        if not sides[0].lengths == sides[1].lengths == node.lengths:
            continue
        anyway = set(needed([*program.outputs.values(), condition], cut=node))
        first, second = (
            [one for one in needed([side]) if one.op not in LEAVES and one not in anyway.union(needed([other]))]
            for side, other in (sides, sides[::-1])
        )
        if any(one.op in COSTLY for one in first + second):
            found[node] = first, second
            taken.update(first + second)
    return found
