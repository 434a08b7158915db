"""Runs a program on the RTL, and draws each WQE of rank 0 from its issue to its completion.

python draw_timeline.py PROGRAM.hccl PICTURE.svg
"""

import sys

import matplotlib
from matplotlib.figure import Figure

from hccl_compiler import Opcode, Program, load_program
from sim import Result, run_program

COLOURS = {"WRITE": "#1f6fb4", "WAIT": "#b0b0b0", "REDUCE": "#e07b1a"}


def draw(program: Program, result: Result) -> Figure:
    # The WQEs are sorted by rank, so those of rank 0 come first.
    count = program.subgraphs["count"][program.subgraphs["rank"] == 0].sum()
    kinds = [Opcode(wqe["opcode"]).name for wqe in program.wqes[:count]]
    cycles_per_us = program.system.chip.clock_hz / 1e6
    issued, completed = (cycles[:count] / cycles_per_us for cycles in result.timeline)

    figure = Figure(figsize=(8, 1.2 + 0.25 * count), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [f"{kind}  {index:2}" for index, kind in enumerate(kinds)],
        completed - issued,
        left=issued,
        color=[COLOURS.get(kind, "black") for kind in kinds],
    )
    axes.axvline(result.time_us, color="black", linestyle="--", linewidth=1)
    axes.text(result.time_us, 0, "interrupt ", horizontalalignment="right", va="center")
    axes.set(
        title=f"The WQEs of rank 0, from issue to completion ({result.cycles:,} cycles in all)",
        xlabel="time since the launch (µs)",
        xlim=0,
        ylim=(count - 0.4, -0.6),
        axisbelow=True,
    )
    axes.grid(axis="x", alpha=0.3)
    return figure


if __name__ == "__main__":
    program_path, picture_path = sys.argv[1:]
    program = load_program(program_path)
    # Text stays text, and the same run gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "timeline"})
    figure = draw(program, run_program(program, trace=True))
    figure.savefig(picture_path, metadata={"Date": None})
