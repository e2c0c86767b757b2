"""The Triton source of a plan's formulas: one instance, in float64, with a lane for each weight."""

from unifiedopt.engines.loops.expressions import EXPRESSIONS, expression, indented
from unifiedopt.program.nodes import OPERATORS, Node, ancestors
from unifiedopt.step.formulas import OfBatch

WARPS = 4
LANES = 32 * WARPS
FUNCTIONS = {name: f"tl.{name}" for name in ("sqrt", "abs", "exp", "log", "where", "floor")}
COMPARISONS = OPERATORS.keys() - {"add", "subtract", "multiply", "divide"}

# In float64, Triton's exp, log and cos are accurate. It has no power and no expm1 that its interpreter runs too.
POWER = """\
{n} = tl.exp({1} * tl.log(tl.abs({0})))
{n} = tl.where({0} < zero, tl.where(tl.floor({1} * 0.5) * 2 == {1}, {n}, -{n}), {n})
{n} = tl.where({1} == zero, one, tl.where({0} == one, one, tl.where({1} == one, {0}, {n})))"""
EXPM1 = """\
{n} = tl.exp({0})
{n} = tl.where(tl.abs({0}) > one, {n} - one, tl.where({n} == one, {0}, ({n} - one) * {0} / tl.log({n})))"""
"""Dividing by the logarithm cancels the rounding error of the exponential."""
STATEMENTS = {
    "power": POWER,
    "expm1": EXPM1,
    "maximum": "{n} = tl.where({1} > {0}, {1}, {0})",
    "minimum": "{n} = tl.where({1} < {0}, {1}, {0})",
    "cos": "{n} = tl.cos({0})",
    "floor": "{n} = tl.floor({0})",
    "where": "{n} = tl.where({0} != zero, {1}, {2})",
}


def source_of(parts: list[OfBatch], counters: dict[str, Node]) -> tuple[str, list[str]]:
    """The kernel, and the names of its tensors. Its first argument is 1, or 0 for a trial, which changes nothing."""
    nodes = ancestors([*counters.values(), *(node for part in parts for node in (*part.scalars, *part.rows.values()))])
    by_weight: set[int] = set()
    for node in nodes:
        if node.op == "row" or any(arg.index in by_weight for arg in node.args):
            by_weight.add(node.index)
    names = ["settings", *counters, *(node.detail for node in nodes if node.op == "tensor")]
    lines = ["zero = tl.full((), 0, tl.float64)", "one = tl.full((), 1, tl.float64)"]
    lines += [line for node in nodes if node.index not in by_weight for line in _statements(node, 0)]
    for place, (batch, _, scalars, rows) in enumerate(parts):
        names += f"scalars{place}", *(f"{name}{place}" for name in (["places", *rows] if rows else ()))
        body = [f"i = start + tl.arange(0, {LANES})", f"live = i < {len(batch.entries)} * is_real"]
        body += [f"at = tl.load(places{place} + i, mask=live, other=0)"] if rows else []
        for node in ancestors([*scalars, *rows.values()]):
            body += _statements(node, place) if node.index in by_weight else ()
        for column, node in enumerate(scalars, 1):
            body.append(f"tl.store(scalars{place} + i * {1 + len(scalars)} + {column}, n{node.index}, mask=live)")
        body += [f"tl.store({name}{place} + at, n{node.index}, mask=live)" for name, node in rows.items()]
        lines += [f"for start in range(0, {len(batch.entries)}, {LANES}):", *indented(body)]
    lines.append("tl.debug_barrier()")  # every thread has read the counters before one of them writes
    lines += [f"tl.store({name}, n{node.index}, mask=is_real != 0)" for name, node in counters.items()]
    names = list(dict.fromkeys(names))
    return "\n".join([f"def kernel(is_real, {', '.join(names)}):", *indented(lines)]) + "\n", names


def _statements(node: Node, place: int) -> list[str]:
    if node.op in STATEMENTS:
        return STATEMENTS[node.op].format(*(f"n{arg.index}" for arg in node.args), n=f"n{node.index}").splitlines()
    if node.op in EXPRESSIONS:
        value = expression(node, FUNCTIONS)
        value = f"tl.where({value}, one, zero)" if node.op in COMPARISONS else value
    else:
        value = {
            "constant": f"tl.full((), float('{node.detail!r}'), tl.float64)",
            "setting": f"tl.load(settings + {node.detail})",
            "tensor": f"tl.load({node.detail}).to(tl.float64)",
            "row": f"tl.load({node.detail}{place} + at, mask=live, other=0)",
        }[node.op]
    return [f"n{node.index} = {value}"]
