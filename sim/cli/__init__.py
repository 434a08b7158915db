"""The `mtia` command. Commands import their work when they run, so that --help is quick."""

import sys

import typer

from sim.cli import _cache, bench, board, export, programs, replay, reproduce, run, sweep
from sim.cli._ending import EXIT_BAD_INPUT, EXIT_WRONG, report_error
from sim.cli._nccl_command import EPILOG, NcclTestsCommand
from sim.cli._signals import stopping_on_signals
from sim.cli._streams import guarded_streams

app = typer.Typer(
    help="Compile collectives, and run them on an open MTIA 300.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("run")(run.run)
app.command("bench", cls=NcclTestsCommand, epilog=EPILOG)(bench.bench)
app.command("replay")(replay.replay)
app.command("sweep")(sweep.sweep)
app.command("reproduce")(reproduce.reproduce)
app.command("compile")(programs.compile_)
app.command("show")(programs.show)
app.command("verilog")(export.verilog)
app.command("image")(export.image)
app.command("firmware")(export.firmware)
app.add_typer(board.app, name="board")
app.command("cache")(_cache.cache)


def main(command: typer.Typer = app) -> None:
    """Runs `command`, and turns each error that has a cause to name into one line and a status."""
    with stopping_on_signals(), guarded_streams() as output:
        status = _status_of(command)
        if output.failure and not output.reader_left:
            report_error(f"cannot write standard output: {output.failure.strerror}")
            status = status or EXIT_BAD_INPUT
    sys.exit(status)


def _status_of(command: typer.Typer) -> int | str | None:
    try:
        command()
    except SystemExit as ended:
        return ended.code
    except MemoryError:
        report_error("this machine ran out of memory; try a smaller size")
        return EXIT_BAD_INPUT
    except Exception as error:
        from hccl_compiler.errors import HcclError
        from sim.errors import SimulationError

        if not isinstance(error, HcclError | OSError | SimulationError):
            raise
        for message in (str(error), *getattr(error, "__notes__", ())):
            report_error(message)
        return EXIT_WRONG if isinstance(error, SimulationError) else EXIT_BAD_INPUT
    return 0
