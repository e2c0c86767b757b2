"""Tables as lines of text."""

from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def aligned(rows: Rows) -> list[str]:
    """Indented, with each column as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def markdown(header: Sequence[str], rows: Rows) -> str:
    """The cells are Markdown already, but for their vertical bars."""

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])
