"""`mtia verilog` and `mtia image`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o

_Folder = Annotated[Path, o.option("DIR", "The folder to write into.", "--output", "-o")]


def verilog(
    output: _Folder,
    system: Annotated[
        str, o.option("NAME|FILE", "slice, mtia300, fpga, or a TOML file. [default: slice]")
    ] = "slice",
    block: Annotated[
        str | None, o.option("NAME", "nmc, engine or nic, alone. [default: the chip]")
    ] = None,
    merged: Annotated[
        bool | None,
        typer.Option(
            "--merged/--separate",
            help="One memory port, or one for each unit. [default: merged for fpga's chip]",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Export Verilog, with a file list, a C header, a FuseSoC core and a clock constraint."""
    from hccl_compiler.system_file import load_system
    from sim.fpga.bundle import bundle

    def files() -> dict[str, bytes]:
        texts = bundle(load_system(system), block, merged=merged)
        return {name: text.encode() for name, text in texts.items()}

    _save(output, files)


def image(
    path: Annotated[Path, typer.Argument(metavar="F.hccl", show_default=False)],
    output: _Folder,
    rank: Annotated[int, o.option("RANK", "Whose image.", "--rank")],
) -> None:
    """Export one rank's memory image and register writes, for a real host."""
    from hccl_compiler.program_file import load_program
    from sim.fpga.image import rank_files

    _save(output, lambda: rank_files(load_program(path), rank))


def _save(folder: Path, make: Callable[[], Mapping[str, bytes]]) -> None:
    """No file is replaced until all are written. Other files in the folder are left alone."""
    from hccl_compiler.errors import HcclError
    from sim.tools.files import replacing

    if folder.exists() and not folder.is_dir():  # before the slow part
        raise HcclError(f"cannot write into {folder}: it is not a folder")
    files = make()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name, contents in files.items():
            drafts.enter_context(replacing(folder / name)).write_bytes(contents)
    print(*(folder / name for name in files), sep="\n")
