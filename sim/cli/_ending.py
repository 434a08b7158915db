"""How a command ends once it has printed its figures."""

import sys
from collections.abc import Sequence

import typer

EXIT_WRONG = 1
EXIT_BAD_INPUT = 2


def report_error(error: object) -> None:
    from hccl_compiler._printable import printable

    print(f"mtia: error: {printable(error, keep_newlines=True)}", file=sys.stderr)


def end(unsaved: Sequence[OSError], *, wrong: bool = False) -> None:
    """Names each file that could not be saved. A wrong result comes first for the exit status."""
    for failure in unsaved:
        report_error(failure)
    if wrong or unsaved:
        raise typer.Exit(EXIT_WRONG if wrong else EXIT_BAD_INPUT)
