"""From Verilog to a timing report."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from sim.make._timing import assumptions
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

    programs = [Path(find_sta()[0][-1]), *sorted(Path(__file__).parent.glob("*.py"))]
    settings = [assumptions.PERIOD_PS, yosys_programs(), *library.files, top, *without]
    key = [*(path.read_bytes() for path in programs), *map(str, settings), *files.values()]
    folder = cached("timing", key, run)
    return Result(**json.loads((folder / "result.json").read_text()))
