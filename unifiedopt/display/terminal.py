"""Tables that fit the terminal's width, and progress bars."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress, ProgressColumn
from rich.table import Table
from rich.text import Text


def ruled_table(header: Iterable[str], rows: Iterable[Iterable[str | Text]], **layout: Any) -> Table:
    """No cell is read as markup, and none is cut short."""
    table = Table(box=box.SIMPLE_HEAD, **layout)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def fitted_table(header: Sequence[str], rows: Sequence[Sequence[Text]], width: int) -> Table:
    """Cells break at their spaces to fit, where rich would narrow all columns alike and break names."""
    columns = [[name, *(cell.plain for cell in cells)] for name, *cells in zip(header, *rows)]
    least = [max(len(word) for text in column for word in ("", *text.split())) for column in columns]
    most = [max(len(line) for text in column for line in text.split("\n")) for column in columns]
    gap = 2 if sum(least) + 2 * (len(least) - 1) <= width else 1
    table = ruled_table(header, rows, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    if fitting := [widths for widths in (most, least) if sum(widths) + gap * (len(widths) - 1) <= width]:
        for column, own in zip(table.columns, fitting[0]):
            column.width = own
    return table


def progress_bars(*columns: ProgressColumn, wanted: bool = True) -> Progress:
    """On standard error, and gone when the work is done. They are disabled unless that is a terminal."""
    console = Console(stderr=True, force_jupyter=False)
    # A notebook's kernel claims to be a terminal, but would keep the bar, on the red ground of an error.
    shown = wanted and console.is_terminal and not Console().is_jupyter
    return Progress(*columns, console=console, transient=True, disable=not shown)


def plain_text(renderable: Any) -> str:
    text = io.StringIO()
    Console(file=text, width=110, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
