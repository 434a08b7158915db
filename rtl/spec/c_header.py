"""Writes enums, layouts and register maps as C, so that C code repeats none of them."""

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from amaranth.lib import data

from rtl.spec.registers import RegisterMap


def c_header(
    name: str,
    declarations: Sequence[Any],
    constants: Mapping[str, int] = {},
    *,
    prefix: str = "",
    layouts: Mapping[str, data.Layout] = {},
) -> str:
    """The text of the header `name`.h. Every name in it starts with `prefix`.

    | Declaration                | C                                                           |
    |----------------------------|-------------------------------------------------------------|
    | enum `ReduceOp`            | `enum reduce_op`, with `REDUCE_OP_SUM` and so on            |
    | `data.Struct` `Event`      | `EVENT_KIND_SHIFT` and `EVENT_KIND_WIDTH`, in bits; also    |
    |                            | `struct event` if every field is an aligned C integer       |
    | `RegisterMap` `NicRegisters` | `NIC_REGISTERS_MAC` and so on: byte offsets               |

    `layouts` are declared as structs are, under the names that it gives them.
    """
    guard = f"{prefix}{name}_h".upper()
    sections = [
        ["/* Generated from rtl/spec. Do not edit. */", f"#ifndef {guard}", f"#define {guard}"],
        ["#include <stdint.h>"],
        [f"#define {(prefix + key).upper()} {value:#x}u" for key, value in constants.items()],
        *(list(_declare(prefix + _snake_case(item.__name__), item)) for item in declarations),
        *(list(_layout(prefix + key, layout)) for key, layout in layouts.items()),
        ["#endif"],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _declare(name: str, item: Any) -> Iterator[str]:
    if issubclass(item, enum.Enum):
        yield f"enum {name} {{"
        for key, member in item.__members__.items():
            yield f"    {name.upper()}_{key} = {member.value},"
        yield "};"
    elif issubclass(item, RegisterMap):
        for register in item.registers():
            comment = f"/* {register.access.value}, {register.width} bits. {register.doc} */"
            yield f"#define {name.upper()}_{register.name} {register.offset:#05x}u {comment}"
    elif issubclass(item, data.Struct):
        yield from _layout(name, data.Layout.cast(item))
    else:
        raise TypeError(f"{item.__name__} is not an enum, a register map or a struct")


def _layout(name: str, layout: data.Layout) -> Iterator[str]:
    for key, field in layout:
        yield f"#define {name.upper()}_{str(key).upper()}_SHIFT {field.offset}"
        yield f"#define {name.upper()}_{str(key).upper()}_WIDTH {field.width}"
    if all(f.width in (8, 16, 32, 64) and f.offset % f.width == 0 for _, f in layout):
        yield f"struct {name} {{"
        yield from (f"    uint{field.width}_t {key};" for key, field in layout)
        yield "};"
