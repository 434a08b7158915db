"""Runs Yosys on a netlist, and remembers the result."""

from pathlib import Path

from sim.make._mutants.netlist import Netlist
from sim.tools.cache import cached
from sim.tools.process import run_logged
from sim.tools.yosys import yosys_programs


def run_on_netlist(netlist: Netlist, script: str) -> Path:
    """Gives the folder in which `script` ran."""
    program = yosys_programs() / "yosys"

    def run(folder: Path) -> None:
        (folder / "netlist.il").write_text(netlist.rtlil)
        (folder / "script.ys").write_text(f"read_rtlil netlist.il\n{script}\n")
        run_logged([program, "-s", "script.ys"], log=folder / "yosys.log")

    return cached("mutant-netlist", [str(program), netlist.rtlil, script], run)
