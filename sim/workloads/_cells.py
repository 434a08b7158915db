"""The columns of a workload table, and the numbers in their cells."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from hccl_compiler._numbers import Notation, rounding_doubt
from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from sim.inputs.sizes import parse_size
from sim.workloads._columns import Cells, Row
from sim.workloads._limits import MAX_STEP_BYTES

TOTALS = tuple(
    f"{side}_{which}_kB" for side in ("input", "output") for which in ("min", "mean", "max")
)
LIST_COLUMNS = (
    *("name", "collective", "size", "dtype", "op", "root", "ranks", "group", "splits"),
    *("repeat", "algorithm", *TOTALS),
)
"""Those of a plain list of collectives, as it was first released."""
WORK_COLUMNS = ("time_us", "flops", "memory_bytes")
GRAPH_COLUMNS = ("stream", "after", "where", "to", "recorded_us")
"""A cell in any of these makes the table a graph."""
LATER_COLUMNS = (*GRAPH_COLUMNS, *WORK_COLUMNS, "skew", "block_bytes", "chunk_bytes")

_WHOLE_COLUMNS = ("size", "root", "ranks", "repeat", "block_bytes", "chunk_bytes")
_FRACTIONAL_COLUMNS = ("time_us", "recorded_us", "skew")
_GROUPED_WITH_UNIT = re.compile(r"([0-9]+[,' ][0-9][0-9,.' ]*+)([KMGTB][IB]{0,2})", re.IGNORECASE)
_PREFIXES = "KMGTP"
_FLOPS = re.compile(rf"(.*[0-9]) ?([{_PREFIXES}])(?:FLOPs?)?", re.IGNORECASE)


class Numbers:
    """Reads numbers in the notation that the table as a whole shows."""

    def __init__(self, rows: Sequence[Row], delimiter: str) -> None:
        self._rows = rows
        whole, totals = set(self._cells(_WHOLE_COLUMNS)), set(self._cells(TOTALS))
        between_commas = whole if delimiter == "," else ()
        self._sizes = Notation(whole | totals, whole_between_commas=between_commas)

        others = set(self._cells((*WORK_COLUMNS, *_FRACTIONAL_COLUMNS)))
        # A time such as 12.345 is a fraction, unless the table could be one with decimal commas.
        if delimiter == "," or (delimiter != ";" and not any("," in cell for cell in others)):
            others.add("0.5")
        self._others = Notation(whole | totals | others, whole_between_commas=between_commas)

    def warnings(self) -> Iterator[str]:
        if doubt := rounding_doubt(self._cells(_WHOLE_COLUMNS)):
            yield f"The number {doubt}."

    def size(self, cells: Cells, column: str, most: int = MAX_STEP_BYTES) -> int:
        text = cells[column]
        if not text.startswith("-") and self._read(column, text) is not None:
            read = self.whole if column in _WHOLE_COLUMNS else self.number
            return int(read(cells, column, 0, most))
        match = _GROUPED_WITH_UNIT.fullmatch(text)  # such as "1,024 KiB" or "1,5M"
        if match and (number := self._read(column, match[1].strip())) is not None:
            text = f"{number:f}{match[2]}"
        return parse_size(text)

    def flops(self, cells: Cells, most: int) -> Decimal:
        if match := _FLOPS.fullmatch(cells["flops"]):
            scale = 1000 ** (_PREFIXES.index(match[2].upper()) + 1)
            return scale * self.number({"flops": match[1]}, "flops", 0, most)
        return self.number(cells, "flops", 0, most)

    def whole(self, cells: Cells, column: str, least: int, most: int) -> int:
        if (number := self.number(cells, column, least, most)) != int(number):
            raise HcclError(f"{column} must be a whole number, not {cells[column]!r}")
        return int(number)

    def number(self, cells: Cells, column: str, least: int, most: int) -> Decimal:
        number = self._read(column, cells[column])
        if number is None or not least <= number <= most:
            raise HcclError(
                f"{column} must be a number from {least} to {most:,}, not {quoted(cells[column])}"
            )
        return number

    def _read(self, column: str, text: str) -> Decimal | None:
        notation = self._sizes if column in _WHOLE_COLUMNS or column in TOTALS else self._others
        try:
            return notation.read(text)
        except HcclError as error:
            raise HcclError(f"{column} {error}") from None

    def _cells(self, columns: Sequence[str]) -> Iterator[str]:
        return (row.cells[name] for row in self._rows for name in columns if name in row.cells)
