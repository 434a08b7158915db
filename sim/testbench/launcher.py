"""Builds a design and runs cocotb tests on it."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cocotb_tools.config
from amaranth.lib import wiring
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from rtl.export.ports import standard_ports
from sim.testbench._power_up import NO_INITIAL_VALUES, without_initial_values
from sim.tools import verilator
from sim.tools.sources import verilog_files

__all__ = [
    "BenchFailure",
    "build_testbench",
    "build_verilog_testbench",
    "parameters",
    "run_testbench",
]

_PARAMETERS = "MTIA_TESTBENCH_PARAMETERS"


class BenchFailure(AssertionError):
    """A cocotb test failed, or none ran."""


def parameters() -> dict[str, Any]:
    """Inside a cocotb test: the `parameters` given to `run_testbench`."""
    return json.loads(os.environ.get(_PARAMETERS, "{}"))


def build_testbench(
    design: wiring.Component,
    name: str,
    *,
    waves: bool = False,
    hierarchical: Sequence[str] = (),
    _initial_values: bool = True,
) -> Path:
    """Builds the simulator of `design`, in which tests see its ports and nothing else."""
    files, arguments = _sources(design, name, hierarchical, initial_values=_initial_values)
    return build_verilog_testbench(name, files, [*arguments, *(["--trace-fst"] if waves else [])])


def _sources(
    design: wiring.Component, name: str, hierarchical: Sequence[str] = (), *, initial_values: bool
) -> tuple[dict[str, str], list[str]]:
    """The Verilog and Verilator's control file, by name, and the arguments that they need."""
    ports = ["clk", "rst", *(port.name for port in standard_ports(design))]
    # Opening every signal to cocotb would make the simulation several times slower.
    directives = [f'public_flat_rw -module "{name}" -var "{port}"' for port in ports]
    directives += verilator.hierarchy_directives(hierarchical)
    files = verilog_files(design, name)
    if not initial_values:
        files = without_initial_values(files)
    lane_directives, arguments = verilator._lane_sharing(files)
    arguments += [] if initial_values else NO_INITIAL_VALUES
    arguments += ["--hierarchical"] if hierarchical else []
    files["control.vlt"] = verilator.control_file(*directives, *lane_directives)
    return files, arguments


def build_verilog_testbench(
    top: str, files: Mapping[str, str], arguments: Sequence[str] = ()
) -> Path:
    """Builds the simulator of Verilog `files`, among which a .vlt file opens signals to tests."""
    libraries = cocotb_tools.config.libs_dir
    main = cocotb_tools.config.share_dir / "lib" / "verilator" / "verilator.cpp"
    vpi = ("--vpi", "-LDFLAGS", f"-Wl,-rpath,{libraries} -L{libraries} -lcocotbvpi_verilator")
    files = {**files, "main.cpp": main.read_text()}
    return verilator.build(top, files, [*vpi, *arguments], output=top)


def _files_with_asserts(test_module: str) -> str:
    """Left to itself, cocotb would spend seconds on those of NumPy and every other library."""
    modules = (f"{name.strip().rpartition('.')[2]}.py" for name in test_module.split(","))
    return " ".join([*modules, "tests/*.py", "testbench/*.py"])


def run_testbench(
    design: wiring.Component | Path,
    test_module: str,
    *,
    name: str = "dut",
    tests: str | None = None,
    seed: int = 1,
    parameters: Mapping[str, Any] | None = None,
    waves: Path | None = None,
    plusargs: Sequence[str] = (),
) -> int:
    """Runs the cocotb tests of `test_module`, and returns how many ran.

    `design` is a component, or a simulator from `build_testbench`. `tests` is a regular expression
    that selects tests, as is the variable COCOTB_TEST_FILTER. `waves` names an FST file to write.
    `plusargs` are passed to the simulator.
    Raises `BenchFailure` unless at least one test ran and all passed.
    """
    if not isinstance(design, Path):
        design = build_testbench(design, name, waves=waves is not None)
    with tempfile.TemporaryDirectory(prefix="mtia-") as folder:
        results = Path(folder) / "results.xml"
        sys.stdout.flush()
        try:
            get_runner("verilator").test(
                test_module=test_module,
                hdl_toplevel=design.name,
                hdl_toplevel_lang="verilog",
                build_dir=design.parent,
                test_dir=folder,
                results_xml=str(results),
                test_filter=tests,
                seed=seed,
                plusargs=plusargs,
                extra_env={
                    _PARAMETERS: json.dumps(dict(parameters or {})),
                    "COCOTB_REWRITE_ASSERTION_FILES": _files_with_asserts(test_module),
                },
                test_args=["--trace", "--trace-file", str(waves.absolute())] if waves else [],
            )
            ran, failed = get_results(results)
        except (SystemExit, RuntimeError) as error:  # how cocotb reports failures and crashes
            raise BenchFailure(f"{test_module} failed; cocotb's log says where") from error
    if failed or not ran:
        raise BenchFailure(f"{failed} of the {ran} tests that ran in {test_module} failed")
    return ran
