"""From Verilog to a timing report."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from sim.make._timing.comparison import compare
from sim.make._timing.extraction import extract
from sim.make._timing.fanout import buffer_and_size
from sim.make._timing.liberty import Library
from sim.make._timing.mapping import map_to_gates
from sim.make._timing.report import Result, groups_of_ends, summarize
from sim.make._timing.sta import analyse, find_sta
from sim.make._timing.synthesis import synthesize
from sim.tools.cache import cached
from sim.tools.yosys import yosys_programs


def time_module(
    files: Mapping[str, str], top: str, library: Library, *, without: Sequence[str] = ()
) -> Result:
    """The ports of any instances of the modules in `without` are timed as ports of `top` are."""

    def run(folder: Path) -> None:
        logic = extract(synthesize(files, top, without), without)
        netlist = buffer_and_size(*map_to_gates(logic, library))
        names = compare(netlist)
        analysis = analyse(netlist, library, groups_of_ends(logic), folder)
        (folder / "result.json").write_text(json.dumps(asdict(summarize(netlist, analysis, names))))

    tools = [*find_sta()[0], yosys_programs(), *library.files]
    flow = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    folder = cached("timing", [top, *without, *files.values(), *map(str, tools), *flow], run)
    return Result(**json.loads((folder / "result.json").read_text()))
