"""Turns the bytes of a user's file into text."""

import json
import logging

from hccl_compiler.errors import HcclError

# The library would log that it replaced bytes, where we refuse the file.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def decode(raw: bytes, name: object) -> str:
    """The text of `raw`, which is in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    from bs4 import UnicodeDammit  # slow to import, and a run on a preset reads no file

    if not raw:
        return ""
    # json names the form of Unicode, even of UTF-16 that has no byte-order mark. Libraries that
    # guess from statistics misread short files, such as a matrix or a line with one "€".
    encodings = [json.detect_encoding(raw), "windows-1252"]
    decoded = UnicodeDammit(raw, user_encodings=encodings)
    text = decoded.unicode_markup
    # When none of them fits, the library makes do with a guess, which we do not accept.
    fits = decoded.original_encoding in (*encodings, decoded.detector.sniffed_encoding)
    if text is None or not fits or decoded.contains_replacement_characters or "\0" in text:
        raise HcclError(f"{name} is not a text file; save it as UTF-8 text")
    return text
