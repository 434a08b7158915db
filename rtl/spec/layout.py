"""Lets software use the layouts that the hardware is built from."""

from typing import Any

import numpy as np
from amaranth.lib import data


def size_in_bytes(layout: Any) -> int:
    return data.Layout.cast(layout).size // 8


def numpy_dtype(layout: Any) -> np.dtype[np.void]:
    """The record type with the bytes of `layout`, whose fields must be 8, 16, 32 or 64 bits."""
    fields = data.Layout.cast(layout)
    return np.dtype([(str(name), f"<u{field.width // 8}") for name, field in fields])


def pack(layout: Any, **fields: Any) -> int:
    """The bits of `layout` with these field values, and zero elsewhere.

    Unlike Amaranth's own constants, a value too wide for its field is an error.
    """
    members = data.Layout.cast(layout)
    bits = 0
    for name, value in fields.items():
        field = members[name]
        number = pack(field.shape, **value) if isinstance(value, dict) else int(value)
        if not 0 <= number < 1 << field.width:
            raise ValueError(f"{name} = {number} does not fit in {field.width} bits")
        bits |= number << field.offset
    return bits


def unpack(layout: Any, bits: int) -> dict[str, int]:
    """The value of each top-level field of `layout`."""
    return {
        str(name): bits >> field.offset & (1 << field.width) - 1
        for name, field in data.Layout.cast(layout)
    }
