"""Tables as plain lines of text, the same on a terminal and in a pipe."""

import io
from collections.abc import Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text

from dpojob_api.text import as_message
from dpojob_trainer.runtime.redaction import redact

# Wider than any table, so that no cell is wrapped or cut.
_WIDTH = 2**20


def table(header: Sequence[str], rows: Sequence[Sequence[str]], *, align: JustifyMethod = "left") -> list[str]:
    """The lines of a table. `align` applies to every column but the first. A cell may hold others' text."""
    columns = [Column(Text(name), justify=align if index else "left") for index, name in enumerate(header)]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(as_message(redact(cell))) for cell in row))
    lines = Console(file=io.StringIO(), width=_WIDTH, height=1).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
