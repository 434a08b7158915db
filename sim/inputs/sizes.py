"""Sizes and bandwidths, with the meanings that nccl-tests gives them."""

import re
from dataclasses import replace
from fractions import Fraction

from hccl_compiler._kinds import UNDIVIDED, count_for_size, seeded_splits
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError

__all__ = ["bus_factor", "count_for_size", "format_size", "parse_size", "seeded_splits", "size_of"]

_PREFIXES = "KMGT"


def parse_size(text: str) -> int:
    """Bytes. `4M` and `4MiB` are binary, and `4MB` is decimal."""
    match = re.fullmatch(
        r"([0-9]{1,30}(?:\.[0-9]{1,30})?) *(?:([KMGT])(IB?|B)?|B)?", text.strip().upper()
    )
    if not match:
        raise HcclError(f"{text!r} is not a size; write it as 4096, 64K, 4MiB or 1.5GB")
    base = 1000 if match[3] == "B" else 1024
    return int(Fraction(match[1]) * base ** (_PREFIXES.index(match[2]) + 1 if match[2] else 0))


def format_size(size: int) -> str:
    """Exact: in the largest binary unit that divides it."""
    for power, prefix in reversed(list(enumerate(_PREFIXES, 1))):
        if size and size % 1024**power == 0:
            return f"{size // 1024**power} {prefix}iB"
    return f"{size:,} B"


def size_of(collective: Collective) -> int:
    """The bytes of the largest input or output. Given splits, a slot counts as far as filled."""
    if collective.capacity is not None and collective.splits is not None:
        collective = replace(collective, capacity=None)
    members = range(collective.members)
    counts = [*map(collective.input_count, members), *map(collective.output_count, members)]
    return max(counts) * collective.element_bytes


def bus_factor(collective: Collective) -> float:
    """Bus bandwidth over algorithm bandwidth."""
    others = (collective.members - 1) / collective.members
    if collective.kind is Kind.ALL_REDUCE:
        return 2 * others
    return 1 if collective.kind in UNDIVIDED else others
