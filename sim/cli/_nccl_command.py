"""Lets a command take what is left of a command line of nccl-tests."""

import argparse
import re
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from sim.jobs._nccl_flags import NCCL_FLAGS

EPILOG = (
    f"These options of nccl-tests are understood too: {' '.join(f.short for f in NCCL_FLAGS)}, "
    "and their long forms. Each is accepted, or says what to use instead."
)
_LAUNCHERS = {"mpirun", "mpiexec", "srun"}
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")


class NcclTestsCommand(TyperCommand):
    """Takes `NCCL_FLAGS` out of the arguments before Typer reads them, for `flags_given`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and _ASSIGNMENT.match(args[0]):
            ctx.fail("leave out the environment variables, as NCCL's settings have no effect here")
        if args and Path(args[0]).name in _LAUNCHERS:
            ctx.fail(
                "leave out the launcher and its options, and give the number of ranks as --ranks, "
                "as in: mtia bench all_reduce_perf --ranks 16 -b 8 -e 1M -f 2 -g 1"
            )
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for flag in NCCL_FLAGS:
            parser.add_argument(flag.short, flag.long, dest=flag.short, default=argparse.SUPPRESS)
        try:
            flags, args = parser.parse_known_args(args)
            ctx.meta[__name__] = vars(flags)
        except argparse.ArgumentError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, args)


def flags_given(context: typer.Context | None) -> dict[str, str]:
    """By short name. A call from Python has no context, and so no flags."""
    return dict(context.meta.get(__name__, {})) if context else {}
