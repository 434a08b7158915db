"""`mtia verilog`, `mtia image` and `mtia firmware`."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sim.cli import options as o

if TYPE_CHECKING:
    from hccl_compiler.system import System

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
            help="One memory port, or one for each unit. "
            "[default: the system's chip.merged_memory_ports; unset, merged for fpga's chip]",
            show_default=False,
        ),
    ] = None,
    extended: Annotated[
        bool,
        typer.Option(
            "--extended",
            help="Give the block the wider ports that launch flags and many operands need.",
        ),
    ] = False,
    grid: Annotated[
        bool, typer.Option("--grid", help="Give the chip a port that hands out compute tasks.")
    ] = False,
    mac_error: Annotated[
        bool, typer.Option("--mac-error", help="Give each NIC an input that drops a bad frame.")
    ] = False,
    frame_fifos: Annotated[
        bool,
        typer.Option(
            "--frame-fifos", help="As --mac-error, with FIFOs that cross to the MAC's clocks."
        ),
    ] = False,
    full_axi: Annotated[
        bool, typer.Option("--full-axi", help="Add AXI's lock, cache, prot, qos and region.")
    ] = False,
    bench: Annotated[
        bool, typer.Option("--bench", help="Add an example cocotb testbench of two chips.")
    ] = False,
    firmware: o.Firmware = None,
    trace_instructions: Annotated[
        bool,
        typer.Option("--trace-instructions", help="In simulation, log what each core executes."),
    ] = False,
) -> None:
    """Export Verilog, with a file list, a C header, a FuseSoC core and a clock constraint."""
    from hccl_compiler.errors import HcclError
    from hccl_compiler.system_file import load_system
    from sim.fpga._firmware import with_firmware
    from sim.fpga._tracer import with_tracer
    from sim.fpga.bundle import _bench_files, bundle
    from sim.host._firmware.build import read_firmware, standard_firmware
    from sim.host._firmware.listing import debug_files

    def files() -> dict[str, bytes]:
        chosen = load_system(system)
        if (firmware or trace_instructions) and block in ("nmc", "nic"):
            raise HcclError(f"the {block} runs no firmware; only the chip and the engine do")
        executable = read_firmware(chosen.chip, firmware) if firmware else None
        if block is None and merged is None:
            _warn_of_unchosen_ports(chosen)
        options: dict[str, Any] = {"merged": merged, "extended": extended, "grid": grid}
        options |= {"mac_error": mac_error, "frame_fifos": frame_fifos, "full_axi": full_axi}
        others = _bench_files(chosen, block, **options) if bench else {}
        texts = bundle(chosen, block, **options)
        if executable:
            texts = with_firmware(texts, executable)
            others |= debug_files(executable)
        if trace_instructions:
            texts = with_tracer(texts, executable or standard_firmware(chosen.chip))
        if frame_fifos and not chosen.network.frame_fifos:
            print(
                "warning: set network.frame_fifos = true in the system file, or the NIC will ask "
                "for a pause too late to allow for what the FIFOs hold.",
                file=sys.stderr,
            )
        return {name: text.encode() for name, text in texts.items()} | others

    _save(output, files)


def image(
    path: Annotated[Path, typer.Argument(metavar="F.hccl", show_default=False)],
    output: _Folder,
    rank: Annotated[int, o.option("RANK", "Whose image.", "--rank")],
    generation: Annotated[
        int,
        o.option(
            "N",
            "Give all ranks a new one for each new set-up, so that they ignore the packets of "
            "earlier ones. [default: 0]",
        ),
    ] = 0,
    system: Annotated[
        str | None,
        o.option("NAME|FILE", "Has the network's addresses and timers. [default: the program's]"),
    ] = None,
    firmware: o.Firmware = None,
) -> None:
    """Export one rank's memory image and register writes, for a real host."""
    from hccl_compiler.program_file import load_program
    from hccl_compiler.system_file import load_system
    from sim.fpga.image import rank_files

    site = None if system is None else load_system(system)
    _save(output, lambda: rank_files(load_program(path, system=site), rank, generation, firmware))


def firmware(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[F.c|F.elf]", help="[default: the standard firmware]", show_default=False
        ),
    ] = None,
    output: Annotated[
        Path | None, o.option("DIR", "Save firmware.elf and firmware.lst here.", "--output", "-o")
    ] = None,
    system: Annotated[
        str, o.option("NAME|FILE", "The system that it is for. [default: slice]")
    ] = "slice",
    pc: Annotated[
        str | None, o.option("ADDRESS", "Name the function and the line of this, such as 0x1c4.")
    ] = None,
) -> None:
    """Compile an engine's firmware, and list it or look up an address."""
    from hccl_compiler.system_file import load_system
    from sim.host._firmware.build import read_firmware, standard_firmware
    from sim.host._firmware.listing import debug_files, describe_address, listing

    chip = load_system(system).chip
    executable = read_firmware(chip, path) if path else standard_firmware(chip)
    if pc is not None:
        print(describe_address(executable, pc))
    if output:
        _save(output, lambda: debug_files(executable))
    elif pc is None:
        print(listing(executable), end="")


def _warn_of_unchosen_ports(system: "System") -> None:
    """A file that is based on `fpga` loses the merged port once it changes the chip."""
    from hccl_compiler.system import PRESETS
    from sim.fpga.bundle import merged_by_default

    chip = system.chip
    is_a_preset = any(chip == preset.chip for preset in PRESETS.values())
    if chip.merged_memory_ports is None and not is_a_preset and not merged_by_default(system):
        print(
            "warning: each unit of this chip has its own memory port, because only fpga's own chip "
            "is merged by default. For one port, set chip.merged_memory_ports = true in the system "
            "file, or pass --merged. Set it to false, or pass --separate, to keep them apart.",
            file=sys.stderr,
        )


def _save(folder: Path, make: Callable[[], Mapping[str, bytes]]) -> None:
    """No file is replaced until all are written. Other files in the folder are left alone."""
    from hccl_compiler._printable import printable
    from hccl_compiler.errors import HcclError
    from sim.tools.files import replacing

    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):  # before the slow part
        culprit = "it" if nearest == folder else nearest
        fault = "may not be written" if nearest.is_dir() else "is not a folder"
        raise HcclError(f"cannot write into {folder}: {culprit} {fault}")
    files = make()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name, contents in files.items():
            with drafts.enter_context(replacing(folder / name)).open("wb") as draft:
                draft.write(contents)
                draft.flush()
                os.fsync(draft.fileno())  # a full disk must show before any file is replaced
    print(*(printable(str(folder / name)) for name in files), sep="\n")
    if (earlier := folder / "firmware.elf").exists() and earlier.name not in files:
        shown = printable(str(earlier))
        print(f"warning: {shown} is from an earlier export, and not this one", file=sys.stderr)
