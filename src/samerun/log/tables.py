"""Columns of plain text."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def table(widths: Sequence[int], rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines. A column is at least as wide as its width says, and a negative one is aligned to the left."""
    columns = [Column(min_width=abs(w), justify="left" if w < 0 else "right", no_wrap=True) for w in widths]
    grid, text = Table.grid(*columns, padding=0), io.StringIO()
    for row in rows:
        grid.add_row(*row)
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]
