"""Reads text files as editors and spreadsheets save them."""

from os import PathLike
from pathlib import Path

from hccl_compiler._decoding import decode
from hccl_compiler.errors import HcclError

_BYTE_ORDER_MARK, _NO_BREAK_SPACE, _DOS_END_OF_FILE = "\ufeff", "\xa0", "\x1a"


def read_text(path: str | PathLike[str], *, max_bytes: int) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with lines ended by "\\n"."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise HcclError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # a name that holds a NUL, or that the locale cannot spell
        raise HcclError(f"cannot read {path}: {error}") from None
    if len(raw) > max_bytes:
        raise HcclError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    text = decode(raw, path)
    text = text.lstrip(_BYTE_ORDER_MARK).rstrip(_DOS_END_OF_FILE).replace(_NO_BREAK_SPACE, " ")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
