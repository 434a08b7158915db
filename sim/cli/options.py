"""The options that several commands share. All are text here, and `request` gives them meaning."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **limits)


Collective = Annotated[
    str | None,
    typer.Argument(
        metavar="COLLECTIVE",
        help="all_reduce, reduce_scatter, all_gather, all_to_all, all_to_all_v, broadcast, "
        "reduce, gather, scatter, send_recv or barrier.",
        show_default=False,
    ),
]
Firmware = Annotated[
    Path | None, option("F.c|F.elf", "What the engines run. [default: the standard firmware]")
]
Ranks = Annotated[int | None, option("N", "Chips that take part. [default: 4]")]
Size = Annotated[
    str | None, option("BYTES", "As in nccl-tests: 4M is binary, 4MB decimal. [default: 1M]")
]
DType = Annotated[
    str | None,
    option(
        "TYPE",
        "fp32, bf16, fp16, int32; or to move: fp8_e4m3, fp8_e5m2, uint8. [default: fp32]",
        "--dtype",
        "-d",
    ),
]
Op = Annotated[str | None, option("OP", "sum, min or max. [default: sum]", "--op")]
Root = Annotated[int | None, option("RANK", "For broadcast, reduce, gather and scatter.")]
Splits = Annotated[
    Path | None, option("FILE", "For all_to_all_v: a matrix of element counts, row = sender.")
]
Algorithm = Annotated[
    str | None, option("NAME|F.py:NAME", "ring, direct, ..., or your own. [default: auto]")
]
System = Annotated[
    str | None, option("NAME|FILE", "slice, mtia300, fpga, ecpix5, h100, or TOML. [default: slice]")
]
RackSize = Annotated[int | None, option("N", "Ranks in a rack, in place of the system's.")]
Memory = Annotated[str | None, option("hbm|sram", "Where the buffers are. [default: hbm]")]
Chunk = Annotated[str | None, option("BYTES", "The size of a pipeline step. [default: auto]")]
InPlace = Annotated[bool, typer.Option("--in-place", help="Input and output share a buffer.")]
Triggered = Annotated[
    bool, typer.Option("--triggered", help="Wait for a word in device memory, and set another.")
]
Dynamic = Annotated[
    bool,
    typer.Option(
        "--dynamic", help="For all_to_all_v: the device reads the counts. The size is the room."
    ),
]
Functions = Annotated[Path | None, option("F.py", "For --program: the functions of its tasks.")]
Msccl = Annotated[Path | None, option("F.xml", "Take the algorithm from an MSCCL file.")]
Program = Annotated[Path | None, option("F.hccl", "Run a compiled program.")]
Engine = Annotated[str | None, option("NAME", "rtl, reference or model. [default: rtl]")]
Seed = Annotated[
    int, option("S", "Seeds the data, the skew and the losses. [default: 1]", min=0, max=2**63)
]
Skew = Annotated[
    float, option("US", "Each rank starts each launch late by a seeded time up to this.")
]
Loss = Annotated[float, option("P", "The probability that the network drops a frame.")]
Threads = Annotated[
    int | None, option("N", "Results do not depend on it. [default: all cores]", min=1, max=1024)
]
Plot = Annotated[Path | None, option("F.png", "Save a plot, as PNG, SVG or PDF.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, not text.")]
