"""Reads text files as editors and spreadsheets save them."""

import codecs
from os import PathLike
from pathlib import Path

from hccl_compiler.errors import HcclError

_BYTE_ORDER_MARKS = (  # UTF-32's comes first, as UTF-16's is a prefix of it
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BYTE_ORDER_MARK, _NO_BREAK_SPACE, _DOS_END_OF_FILE = "\ufeff", "\xa0", "\x1a"


def read_text(path: str | PathLike[str], *, max_bytes: int) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with lines ended by "\\n"."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise HcclError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > max_bytes:
        raise HcclError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    text = _decode(raw)
    if text is None or "\0" in text:
        raise HcclError(f"{path} is not a text file; save it as UTF-8 text")
    text = text.lstrip(_BYTE_ORDER_MARK).rstrip(_DOS_END_OF_FILE).replace(_NO_BREAK_SPACE, " ")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> str | None:
    encodings = [name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)][:1]
    if not encodings and raw[:2].count(0) == 1:  # UTF-16 without a mark
        encodings = ["utf-16-le" if raw[0] else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
