"""Warnings for people, where many results may each have their own."""

from collections.abc import Iterator, Sequence

from hccl_compiler._printable import printable

_MOST_SHOWN = 20


def warning_lines(warnings: Sequence[str]) -> Iterator[str]:
    yield from (f"warning: {printable(warning)}" for warning in warnings[:_MOST_SHOWN])
    if (more := len(warnings) - _MOST_SHOWN) > 0:
        yield f"warning: There are {more:,} more warnings, which --json lists."
