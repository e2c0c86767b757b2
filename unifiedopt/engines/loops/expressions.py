"""A program's elementwise operations as source text. Each kernel language gives its names for the functions."""

from unifiedopt.program.nodes import OPERATORS, Node

EXPRESSIONS = {op: f"{{0}} {symbol} {{1}}" for op, symbol in OPERATORS.items()} | {
    "sqrt": "{sqrt}({0})",
    "abs": "{abs}({0})",
    "exp": "{exp}({0})",
    "log": "{log}({0})",
    "expm1": "{expm1}({0})",
    "tanh": "{tanh}({0})",
    "power": "{power}({0}, {1})",
    "where": "{where}({0}, {1}, {2})",
    # NaN wins, as in NumPy.
    "maximum": "{where}(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "{where}(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sign": "{where}({0} > zero, one, {where}({0} < zero, -one, {0}))",
}
"""`zero` and `one` are variables of the kernel, in its dtype."""


def expression(node: Node, functions: dict[str, str]) -> str:
    return EXPRESSIONS[node.op].format(*(f"n{arg.index}" for arg in node.args), **functions)


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
