"""Finds out whether a wave file was written whole, which Verilator's writer does not report."""

from pathlib import Path

from sim.tools.cache import cached

_HIERARCHY_BLOCKS = {4, 6, 7}  # by gzip, by LZ4, and by LZ4 twice
_LENGTH_BYTES = 8

CUT_SHORT = "it was cut short, as by a full disk"

_NO_ABORT = """
#if __has_include("fstcpp/fstcpp_assertion.h")
#include "fstcpp/fstcpp_assertion.h"
#undef FST_CHECK_EQ
#define FST_CHECK_EQ(a, b)
#endif
"""


def header_against_aborts() -> Path:
    """To include ahead of Verilator's runtime.

    After a failed write, the writer checks its place in the file and aborts the process, which
    would lose the run's figures. Without that check it carries on, and `is_whole` finds the damage.
    """
    folder = cached("fst-header", [_NO_ABORT], lambda into: (into / "fst.h").write_text(_NO_ABORT))
    return folder / "fst.h"


def is_whole(path: Path) -> bool:
    """An FST file is a chain of blocks, and the one that names the signals is written last.

    Each block is a type byte, and then a big-endian length that counts itself.
    """
    if not path.is_file():
        return False
    size, kinds = path.stat().st_size, set[int]()
    with path.open("rb") as file:
        while file.tell() < size:
            kinds.add(file.read(1)[0])
            length = int.from_bytes(file.read(_LENGTH_BYTES), "big")
            if not _LENGTH_BYTES <= length <= size:
                return False
            file.seek(length - _LENGTH_BYTES, 1)
        return file.tell() == size and bool(kinds & _HIERARCHY_BLOCKS)
