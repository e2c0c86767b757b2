"""The operations of `program.compact` in Triton.

The values that share a scale are a *group*, and lie along the second axis of a kernel's tile. `c` is a value's column.
Such a kernel moves so few bytes that its instructions count, above all conversions, which a GPU has few units for.
"""

import struct
from collections import Counter

from unifiedopt.adapters.math import BLOCK, EXPONENT_BITS, LARGEST_BINADE
from unifiedopt.program.nodes import Node
from unifiedopt.program.slots import LEVELS

OPERATIONS = {"floor", "binade", "lanes", "block_max", "spread"}
WARPS = 4
"""Eight values for each thread, which makes a full vector of bfloat16."""
WHOLE_NUMBERS = 1.5 * 2**23
"""Added to a small whole float32, this leaves that number in the lowest bits."""


def expression(node: Node, real: str, inside: str | None) -> str | None:
    """None for any other operation. `inside` masks the values that belong to the weight."""
    x = f"n{node.args[0].index}" if node.args else ""
    match node.op:
        case "floor":
            return f"tl.floor({x})"
        case "spread":
            return x
        case "lanes":
            return f"(c & {BLOCK - 1}).to(tl.int32).to({real})"
        case "binade":  # positive floats are ordered as their bits are
            exponent = f"tl.maximum({_bits(x)} & {EXPONENT_BITS}, {_bits_of(node.detail)})"
            return _from_bits(f"tl.minimum({exponent}, {_bits_of(LARGEST_BINADE)})", real)
        case "divide" if node.args[1].op == "binade":  # which must be exact
            return f"{x} * " + _from_bits(f"{2 * _bits_of(1.0)} - {_bits(f'n{node.args[1].index}')}", real)
        case "block_max":  # and NaN's are above them all
            size = f"tl.abs({x}).to(tl.int{real[-2:]}, bitcast=True)"
            return (
                f"tl.max({f'tl.where({inside}, {size}, 0)' if inside else size}, 1)[:, None].to({real}, bitcast=True)"
            )
        case "cast" if node.detail in LEVELS:
            return f"{_bits(f'({x}.to(tl.float32) + {WHOLE_NUMBERS})')}.to(tl.{node.detail})"
    return None


def shortcut(node: Node, uses: Counter[int]) -> str | None:
    """Fewer instructions for the same value, or for one that is rounded once less.

    The compiler is not left to fuse, because it could do so differently for arrays that are not aligned.
    """
    names = [f"n{arg.index}" for arg in node.args]
    if node.op == "sign" and node.args[0].op == "sqrt":
        return f"tl.where({names[0]} > zero, one, {names[0]})"
    for place, term in enumerate(node.args if node.op in ("add", "subtract") else ()):
        if term.op == "multiply" and term.is_array and uses[term.index] == 1:
            a, b, other = *(f"n{arg.index}" for arg in term.args), names[1 - place]
            if node.op == "add":
                return f"tl.fma({a}, {b}, {other})"
            return f"tl.fma({a} * -1.0, {b}, {other})" if place else f"tl.fma({a}, {b}, {other} * -1.0)"
    return None


def _bits(x: str) -> str:
    return f"{x}.to(tl.float32).to(tl.int32, bitcast=True)"


def _from_bits(bits: str, real: str) -> str:
    return f"({bits}).to(tl.float32, bitcast=True).to({real})"


def _bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
