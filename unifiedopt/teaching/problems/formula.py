"""A function of x and y from text such as `x**2 + sin(3*y)`. The text is interpreted, never executed."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from unifiedopt import ops
from unifiedopt.errors import InvalidValueError

MAX_LENGTH = 400
CONSTANTS = {"pi": math.pi, "e": math.e}
ARITY = dict.fromkeys(["exp", "log", "sqrt", "sin", "cos", "tanh", "abs", "relu", "sigmoid", "softplus"], 1)
ARITY |= {"maximum": 2, "minimum": 2}
OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: lambda value: value,
}

Function = Callable[[Any, Any], Any]


def parse_formula(text: str) -> Function:
    if len(text) > MAX_LENGTH:
        raise InvalidValueError(f"a formula can have {MAX_LENGTH} characters, got {len(text)}")
    try:
        return _build(ast.parse(text.strip().replace("^", "**"), mode="eval").body)
    except SyntaxError as error:
        raise InvalidValueError(f"problem {text!r} is not a formula in x and y: {error.msg}") from None


def _build(node: ast.expr) -> Function:
    match node:
        case ast.Name("x"):
            return lambda x, y: x
        case ast.Name("y"):
            return lambda x, y: y
        case ast.Name(name) if name in CONSTANTS:
            return lambda x, y: CONSTANTS[name]
        case ast.Constant(int() | float() as number):
            return lambda x, y: float(number)  # powers of whole numbers could run for ever
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            inner = _build(operand)
            return lambda x, y: OPERATORS[type(sign)](inner(x, y))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            first, second = _build(left), _build(right)
            return lambda x, y: OPERATORS[type(sign)](first(x, y), second(x, y))
        case ast.Call(ast.Name(name), arguments, []) if ARITY.get(name) == len(arguments):
            parts = [_build(argument) for argument in arguments]
            # Adding 0·x turns a plain number into a tensor, which the frameworks' functions need.
            return lambda x, y: getattr(ops, name)(*(part(x, y) + 0 * x for part in parts))
    raise InvalidValueError(
        f"a formula can hold x, y, numbers, pi, e, + - * / ** and {', '.join(ARITY)}; got {ast.unparse(node)!r}"
    )
