"""Reads the numbers of a table, whose digits may be grouped and whose decimal mark may be a comma.

`1,048,576`, `1 024` and `3,0` can each be read in only one way. `1.024` and `1,024` can be read in
two, so they are refused unless other cells of the same table show what the mark means.
"""

import re
from collections.abc import Iterable
from decimal import Decimal

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError

_LONGEST = 64  # characters; np.savetxt writes 24

_TWO_READINGS = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_UNGROUPED = re.compile(r"[+-]?(?:[0-9]+([.,])?[0-9]*|([.])[0-9]+)(?:[eE][+-]?[0-9]{1,3})?")
_GROUPED = re.compile(
    r"[1-9][0-9]{0,2}(?P<group>[.,'_ \u2019\u2009\u202f])[0-9]{3}(?:(?P=group)[0-9]{3})*"
    r"(?:(?!(?P=group))[.,][0-9]+)?"
)
_SHORTENED = re.compile(r"[1-9][.,](?P<decimals>[0-9]+[1-9])[eE]\+(?P<power>[0-9]{2})")


def rounding_doubt(cells: Iterable[object]) -> str | None:
    """Names the first cell that seems to have lost digits.

    Excel may save 1048576 as 1.05E+06, and pandas prints 16777216.0 as 1.677722e+07.
    """
    for cell in cells:
        match = isinstance(cell, str) and _SHORTENED.fullmatch(cell)
        if match and int(match["power"]) > len(match["decimals"]):
            return f"{quoted(cell)} may have been rounded when it was saved; write all its digits"
    return None


def is_number(cell: str) -> bool:
    return len(cell) <= _LONGEST and bool(_UNGROUPED.fullmatch(cell) or _GROUPED.fullmatch(cell))


class Notation:
    """What a point and a comma mean in the numbers of one table."""

    def __init__(self, cells: Iterable[str], *, whole_between_commas: Iterable[str] = ()) -> None:
        """Learns from `cells`, of which any may be no number.

        `whole_between_commas` are the cells of a comma-separated table that must be whole numbers.
        There, a quoted "4,096" shows that commas group digits.
        """
        self._grouping: set[str] = set()
        self._decimal: set[str] = set()
        for cell in cells:
            if len(cell) > _LONGEST or _TWO_READINGS.fullmatch(cell):
                continue
            if match := _UNGROUPED.fullmatch(cell):
                self._decimal.add(match[1] or match[2] or "")
            elif match := _GROUPED.fullmatch(cell):
                self._grouping.add(match["group"])
        for cell in whole_between_commas:
            if "," in cell and _TWO_READINGS.fullmatch(cell) and not cell.endswith("000"):
                self._grouping.add(",")

    def read(self, cell: str) -> Decimal | None:
        """The value of `cell`, or None if it is no number. Raises `HcclError` if it has two."""
        if len(cell) > _LONGEST:
            return None
        if match := _TWO_READINGS.fullmatch(cell):
            mark = match[1]
            grouped, decimal = cell.replace(mark, ""), cell.replace(mark, ".")
            if (mark in self._grouping) == (mark in self._decimal):
                raise HcclError(
                    f"{quoted(cell)} is ambiguous, as it could be {grouped} or "
                    f"{Decimal(decimal).normalize():f}; write it with no separators"
                )
            return Decimal(grouped if mark in self._grouping else decimal)
        if _UNGROUPED.fullmatch(cell):
            return Decimal(cell.replace(",", "."))
        if match := _GROUPED.fullmatch(cell):
            return Decimal(cell.replace(match["group"], "").replace(",", "."))
        return None
