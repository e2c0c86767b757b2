"""What the printed comparison and the printed explanation share."""

import io
from typing import Any

from rich import box
from rich.console import Console

RULED = box.SIMPLE_HEAD


def plain_text(renderable: Any) -> str:
    text = io.StringIO()
    Console(file=text, width=110, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
