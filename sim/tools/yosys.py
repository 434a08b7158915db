"""Runs conda-forge's Yosys. It is pinned, as cell counts change from one version to the next."""

from collections.abc import Mapping
from pathlib import Path

from sim.tools.cache import cached
from sim.tools.conda import conda_programs
from sim.tools.process import announce, run_logged

_PACKAGE = "yosys=0.69"


def yosys_programs() -> Path:
    return conda_programs("yosys", _PACKAGE)


def run_yosys(files: Mapping[str, str], script: str) -> Path:
    """Reads the Verilog among `files` and runs `script`. Gives the folder that has yosys.log."""
    sources = {name: text for name, text in files.items() if name.endswith(".v")}
    script = f"read_verilog {' '.join(sources)}\n{script}\n"
    program = yosys_programs() / "yosys"

    def run(folder: Path) -> None:
        announce(f"running Yosys in {folder}; the result is cached")
        for name, text in (sources | {"script.ys": script}).items():
            (folder / name).write_text(text)
        run_logged([program, "-s", "script.ys"], log=folder / "yosys.log")

    return cached("synthesis", [_PACKAGE, script, *sources.values()], run)
