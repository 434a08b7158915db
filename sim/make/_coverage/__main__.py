"""Measures each block, and exits 1 if it misses a target or has a hole with no waiver."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

import typer

from hccl_compiler._tabulate import render_table
from sim.cli import main
from sim.inputs.names import choose
from sim.make._block_runs import collect_runs
from sim.make._coverage.measure import counts_of
from sim.make._coverage.points import Measure, Point
from sim.make._coverage.report import Report
from sim.make._coverage.waivers import read_waivers
from sim.tools.process import usable_cores


@dataclass(frozen=True)
class Block:
    folder: str
    others: str = "(?!)"
    """A pattern for the units in its testbenches that belong to other blocks, or to the tests."""
    aliases: Mapping[str, str] = field(default_factory=dict[str, str])
    """The path within the block of each testbench's top, where that is not the top's own name."""

    def unit(self, module: str) -> str | None:
        """The path of a Verilog module, less the number that Amaranth adds if a name is taken."""
        path = re.sub(r"(?<!__U)__\d+", "", module).replace("__", ".")
        if re.match(self.others, path):
            return None
        top = next((top for top in self.aliases if f"{path}.".startswith(f"{top}.")), "")
        return self.aliases.get(top, "") + path.removeprefix(top)


BLOCKS = {
    "control": Block("tests/control"),
    "engine": Block(
        "tests/engine",
        others=r"engine$|engine\.control|engine\.engine\.nmc|nmc_lane",
        aliases={"engine.engine": "engine", "processor": "engine.sequencer.processor"},
    ),
    "nmc": Block("tests/nmc"),
    "nic": Block("tests/nic"),
    "chip": Block("tests/chip", others=r"glue\.chip\.control"),
    "board": Block(
        "tests/board",
        others=r"board$",
        aliases={"board.core.chip": "board.crossing"},  # the same FIFOs, of other sizes
    ),
}
_COLUMNS = ("Block", "Lines", "Branches", "Cover points", "Waived branches")


def measure(name: str, block: Block, jobs: int) -> Report:
    totals = Counter[Point]()
    for point, count in counts_of(collect_runs(block.folder), jobs):
        if unit := block.unit(point.module):
            totals[replace(point, module=unit)] += count
    return Report(name, totals, read_waivers(block.folder))


def _row(report: Report) -> list[object]:
    reached = map(report.reached, Measure)
    shares = (f"{hit:,} of {of:,} ({1000 * hit // max(of, 1) / 10}%)" for hit, of in reached)
    return [report.block, *shares, len(report.missed) - len(report.holes)]


def coverage(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    jobs: Annotated[int, typer.Option(min=1)] = usable_cores(),
) -> None:
    blocks = {name: choose("block", name, BLOCKS) for name in names or BLOCKS}
    reports = [measure(name, block, jobs) for name, block in blocks.items()]
    faults = [f"{report.block}: {fault}" for report in reports for fault in report.faults()]
    print(*faults, render_table(_COLUMNS, list(map(_row, reports)), right=range(1, 5)), sep="\n")
    raise typer.Exit(bool(faults))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(coverage)
    main(app)
