"""Tables for people, as plain text."""

import io
from collections.abc import Container, Iterable, Sequence
from itertools import zip_longest

from hccl_compiler._printable import printable

_ANY_WIDTH = 1 << 20


def render_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Container[int] = ()
) -> str:
    """Aligns the cells in columns, to the left but for those whose numbers are in `right`.

    A cell is never read as markup, and a line is never wrapped or cut.
    """
    # Most runs that import this module print no table, and rich is slow to import.
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (
        Column(Text(printable(name)), justify="right" if index in right else "left")
        for index, name in enumerate(header)
    )
    table = Table(*columns, box=None, pad_edge=False)
    # One tall cell for each column looks the same as a cell for each value, and is far quicker.
    if cells := list(zip_longest(*rows, fillvalue="")):
        table.add_row(*(Text("\n".join(map(printable, column))) for column in cells))
    text = io.StringIO()
    Console(file=text, width=_ANY_WIDTH, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
