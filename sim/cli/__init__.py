"""The `mtia` command. Commands import their work when they run, so that --help is quick."""

import os
import signal
import sys
from typing import NoReturn

import typer

from sim.cli import bench, export, programs, replay, reproduce, run, sweep

EXIT_WRONG = 1
EXIT_BAD_INPUT = 2

app = typer.Typer(
    help="Compile collectives, and run them on an open MTIA 300.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.run)
app.command("bench")(bench.bench)
app.command("replay")(replay.replay)
app.command("sweep")(sweep.sweep)
app.command("reproduce")(reproduce.reproduce)
app.command("compile")(programs.compile_)
app.command("show")(programs.show)
app.command("verilog")(export.verilog)
app.command("image")(export.image)


def main(command: typer.Typer = app) -> None:
    """Runs `command`, and turns each error that has a cause to name into one line and a status."""
    # Unwinds as Ctrl-C does, so that no half-written file stays behind.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command()
    except BrokenPipeError:  # as in `mtia show ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except MemoryError:
        _fail("this machine ran out of memory; try a smaller size", EXIT_BAD_INPUT)
    except Exception as error:
        from hccl_compiler.errors import HcclError
        from sim.errors import SimulationError

        if isinstance(error, HcclError | OSError):
            _fail(str(error), EXIT_BAD_INPUT)
        if isinstance(error, SimulationError):
            _fail(str(error), EXIT_WRONG)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> NoReturn:
    print(f"mtia: error: {message}", file=sys.stderr)
    sys.exit(status)
