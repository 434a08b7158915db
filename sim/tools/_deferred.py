"""Lets a command save its other outputs before it reports one that it could not write."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hccl_compiler._files import WriteError


@contextmanager
def deferring(failures: list[WriteError]) -> Iterator[None]:
    """Adds the block's failure to write to `failures`, so that other outputs are still saved."""
    try:
        yield
    except WriteError as failure:
        failures.append(failure)


def raise_deferred(failures: Sequence[WriteError]) -> None:
    """Raises the first of `failures`, if there is one, with a note for each of the others."""
    if failures:
        for other in failures[1:]:
            failures[0].add_note(str(other))
        raise failures[0]
