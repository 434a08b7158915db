"""The command line of `make timing`."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from hccl_compiler._names import choose_name
from hccl_compiler._tabulate import render_table
from hccl_compiler.errors import HcclError
from rtl.spec.config import MTIA300
from sim.cli import main
from sim.make._timing.blocks import BLOCKS, Block
from sim.make._timing.flow import time_module
from sim.make._timing.liberty import load_library
from sim.make._timing.report import Result
from sim.tools.files import replacing
from sim.tools.process import ToolError
from sim.tools.sources import verilog_files

_COLUMNS = ("Block", "Count", "GHz", "Slack, ps", "Logic, um2", "Flip-flops", "RAM bits")


def _row(block: Block, result: Result) -> tuple[object, ...]:
    gigahertz = int(100 * result.gigahertz) / 100  # down, so that no miss reads as the target
    sizes = (f"{size:,.0f}" for size in (result.area_um2, result.flip_flops, result.ram_bits))
    return block.title, block.copies, f"{gigahertz:.2f}", f"{result.slack_ps:.0f}", *sizes


def time_blocks(
    blocks: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(BLOCKS)}.")] = None,
    liberty: Annotated[str, typer.Option(help="The folder of ASAP7's Liberty files.")] = "",
    output: Annotated[Path, typer.Option(help="The folder for reports.")] = Path("build/timing"),
) -> None:
    """Maps the blocks of mtia300 to ASAP7 and times them. Fails if one is slower than its clock."""
    names = dict.fromkeys(choose_name("block", name, BLOCKS) for name in blocks or BLOCKS)
    if not liberty:
        raise HcclError("name the folder of ASAP7's Liberty files: make timing LIBERTY=FOLDER")
    library = load_library(Path(liberty).expanduser())
    output.mkdir(parents=True, exist_ok=True)

    results: dict[str, Result] = {}
    for name in names:
        block = BLOCKS[name]
        files = verilog_files(block.design(), block.module, plain=True)
        results[name] = result = time_module(files, block.module, library, without=block.without)
        with replacing(report := output / f"{name}.txt") as draft:
            draft.write_text(result.report)
        print(f"{block.title}: {result.late_ends:,} late ends; the whole report is in {report}")
        print(result.critical_path, end="\n\n", flush=True)
        gc.collect()

    rows = [_row(BLOCKS[name], result) for name, result in results.items()]
    print(render_table(_COLUMNS, rows, right=range(1, len(_COLUMNS))))
    if slow := [name for name, result in results.items() if result.slack_ps < 0]:
        raise ToolError(f"slower than {MTIA300.clock_hz / 1e9:g} GHz: {', '.join(slow)}")


if __name__ == "__main__":
    gc.disable()  # a block is millions of small objects, and searching them doubles the time
    app = typer.Typer(add_completion=False)
    app.command()(time_blocks)
    main(app)
