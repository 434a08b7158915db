"""Starts a simulator and imports a module of tests once, then forks it for each test.

To start Python, cocotb and scapy takes longer than most tests do. Each fork also finds the design
as it powered up, so a test's result does not depend on which tests ran before it.
"""

import ctypes
import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cocotb_tools.config
import find_libpython
from cocotb.regression import RegressionManager, Test

from sim.testbench.launcher import _PARAMETERS
from sim.tools.process import ToolError

_CPU_SECONDS = 600
"""A process that takes longer is stuck outside simulated time. That is never a catch."""

_CONNECTION = "MTIA_MUTANTS_CONNECTION"
_ENTRY_POINTS = (
    "cocotb.logging:_configure",
    "cocotb._init:init_package_from_simulation",
    f"{__name__}:serve",
    "cocotb.regression:_run_regression",
)


class ForkingSimulator:
    """Each test leaves test.log in `folder`, and results.xml too if it comes to its end."""

    def __init__(
        self,
        command: Sequence[str | Path],
        module: str,
        tests: str | None,
        parameters: Mapping[str, Any],
        folder: Path,
    ) -> None:
        self.log, self.results = folder / "test.log", folder / "results.xml"
        self._connection, theirs = Pipe()
        python = f"{find_libpython.find_libpython()};{cocotb_tools.config.pygpi_entry_point()}"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("COCOTB_")} | {
            "GPI_USERS": python,
            "PYGPI_USERS": ",".join(_ENTRY_POINTS),
            "PYGPI_PYTHON_BIN": sys.executable,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTHONHASHSEED": "0",
            "COCOTB_TOPLEVEL": Path(command[0]).name,
            "COCOTB_TEST_MODULES": module,
            "COCOTB_TEST_FILTER": tests or "",
            "COCOTB_RANDOM_SEED": "1",
            "COCOTB_RESULTS_FILE": str(self.results),
            "COCOTB_REWRITE_ASSERTION_FILES": "",
            "COCOTB_TRUST_INERTIAL_WRITES": "1",
            _PARAMETERS: json.dumps(dict(parameters)),
            _CONNECTION: str(theirs.fileno()),
        }
        with theirs, self.log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.tests: list[str]
        self.imported: list[str]
        """The file of each Python module that the tests have loaded."""
        self.tests, self.imported = self._receive()

    def run(self, test: str, plusargs: Sequence[str]) -> None:
        self.results.unlink(missing_ok=True)
        self._connection.send((test, plusargs, self.log))
        self._receive()

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except EOFError:
            raise ToolError(f"the simulator has stopped:\n{self.log.read_text()}") from None


class _Lister(RegressionManager):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def register_test(self, test: Test) -> None:
        super().register_test(test)
        wanted = os.environ["COCOTB_TEST_FILTER"]
        if re.search(wanted, test.fullname) if wanted else not test.skip:  # as cocotb chooses
            self.names.append(test.fullname)


def serve() -> None:
    """Runs in the simulator, and returns only in a fork, for cocotb to run one test."""
    connection = Connection(int(os.environ[_CONNECTION]))
    lister = _Lister()
    lister.discover_tests(*os.environ["COCOTB_TEST_MODULES"].split(","))
    files = (vars(module).get("__file__") for module in list(sys.modules.values()))
    connection.send((lister.names, sorted(filter(None, files))))
    while True:
        test, plusargs, log = connection.recv()
        if child := os.fork():
            connection.send(os.waitpid(child, 0))
        else:
            return _begin_test(test, plusargs, log)


def _begin_test(test: str, plusargs: Sequence[str], log: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["COCOTB_TEST_FILTER"] = f"^{re.escape(test)}$"
    arguments = (ctypes.c_char_p * len(plusargs))(*map(os.fsencode, plusargs))
    ctypes.CDLL(None).begin_test(len(plusargs), arguments)
