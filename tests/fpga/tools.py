"""Outside tools, run on exported files as a user would run them."""

import re
import subprocess
import sys

from sim.tools.conda import conda_programs
from sim.tools.process import run_logged
from sim.tools.verilator import find_verilator
from sim.tools.yosys import yosys_programs


def mtia(*arguments):
    command = [sys.executable, "-c", "from sim.cli import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def export(folder, *options):
    result = mtia("verilog", "-o", folder, *options)
    assert result.returncode == 0, result.stderr
    return folder


def icarus_programs():
    return conda_programs("icarus", "iverilog")


def check_with_every_tool(folder, top):
    """Lint, compilation, and no latch, loop, undriven wire or empty module."""
    verilator = find_verilator()
    lint = ["--lint-only", "--top-module", top, f"{top}.vlt", "-f", f"{top}.f"]
    run_logged([verilator.program, *lint], log=folder / "lint.log", env=verilator.env)
    compile_ = ["-g2005", "-s", top, "-t", "null", "-f", f"{top}.f"]
    run_logged([icarus_programs() / "iverilog", *compile_], log=folder / "icarus.log")

    # Loops are left to Verilator, whose UNOPTFLAT is not waived and sees through the hierarchy.
    sources = (folder / f"{top}.f").read_text().split()
    script = f"hierarchy -check -top {top}; proc -noopt; select -assert-none t:*latch* t:$sr"
    run_logged([yosys_programs() / "yosys", "-p", script, *sources], log=folder / "yosys.log")
    for source in sources:
        text = (folder / source).read_text()
        for name, body in re.findall(r"^module (\w+)(.*?)^endmodule", text, re.M | re.S):
            assert re.search(r"^  (assign|always|\w+ +\S+ +\($)", body, re.M), f"{name} is empty"
