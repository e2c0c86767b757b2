"""Tables that fit the terminal's width, and progress bars."""

import io
from collections.abc import Iterable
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


def progress_bars(*columns: ProgressColumn, wanted: bool = True) -> Progress:
    """On standard error, and gone when the work is done. They are disabled unless that is a terminal."""
    console = Console(stderr=True, force_jupyter=False)
    return Progress(*columns, console=console, transient=True, disable=not (wanted and console.is_terminal))


def plain_text(renderable: Any) -> str:
    text = io.StringIO()
    Console(file=text, width=110, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
