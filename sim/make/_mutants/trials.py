"""Runs tests against mutants, and remembers each verdict for as long as it must hold."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path

from cocotb_tools.check_results import get_results

from hccl_compiler._files import write_whole
from sim.make._block_runs import REPOSITORY, Run
from sim.make._mutants.circuit import Circuit
from sim.make._mutants.forking import ForkingSimulator
from sim.tools.cache import cached
from sim.tools.process import ToolError, announce

_SPARE_CYCLES = 200_000
"""A test hangs if it takes twice its usual cycles and these, which outlast its own time-outs."""
_LOG_LINES_SHOWN = 30


class Ending(StrEnum):
    UNSEEN = "the test reads nothing that differs"
    PASSED = "the test passes"
    FAILED = "the test fails"
    ASSERTION = "an assertion fails"
    HUNG = "the test hangs"
    CRASHED = "the simulator crashes"


@dataclass(frozen=True)
class Verdict:
    ending: Ending
    number: int = 0
    """The assertion that failed, or the cycles that the test took."""

    @property
    def is_catch(self) -> bool:
        return self.ending in (Ending.FAILED, Ending.ASSERTION, Ending.HUNG)


@dataclass(frozen=True)
class Trial:
    """One cocotb test, with what it did on the circuit when no mutant was switched on."""

    suite: "Suite"
    name: str
    cycles: int
    recording: Path

    def judge(self, mutant: int) -> Verdict:
        return self.suite.judge(self, mutant)


class Suite:
    """The tests of one `Run`. To make it checks that they pass without any mutant."""

    def __init__(self, circuit: Circuit, run: Run, cleanup: ExitStack) -> None:
        self.circuit = circuit
        self._command = [str(circuit.simulator), *run.plusargs]
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mtia-")))
        self._simulator = ForkingSimulator(
            self._command, run.module, run.tests, run.parameters, scratch
        )
        cleanup.callback(self._simulator.close)
        if not self._simulator.tests:
            raise ToolError(f"no test of {run.module} matches {run.tests}")

        key = [*self._command, json.dumps(run.parameters), *self._simulator.tests, *self._sources()]
        folder = cached("mutant-trials", key, self._record)
        cycles = json.loads((folder / "cycles.json").read_text())
        self.trials = [
            Trial(self, name, cycles[name], folder / f"{index}.pins")
            for index, name in enumerate(self._simulator.tests)
        ]
        self._file = folder / "verdicts.json"
        self._verdicts = json.loads(self._file.read_text())
        cleanup.callback(lambda: write_whole(self._file, [json.dumps(self._verdicts).encode()]))

    def judge(self, trial: Trial, mutant: int) -> Verdict:
        """A replay can only spare the test a run. Every catch is made by the test itself."""
        key = f"{mutant} {trial.name}"
        if key in self._verdicts:
            ending, number = self._verdicts[key]
            return Verdict(Ending[ending], number)
        if self._replays_alike(trial.recording, mutant):
            verdict = Verdict(Ending.UNSEEN)
        else:
            limit = 2 * trial.cycles + _SPARE_CYCLES
            verdict = self._run(trial.name, f"+mutant={mutant}", f"+cycle_limit={limit}")
        if verdict.ending is not Ending.CRASHED:
            self._verdicts[key] = verdict.ending.name, verdict.number
        return verdict

    def _sources(self) -> Iterator[str | bytes]:
        """Our Python that the tests load, the data beside them, and the firmware's sources."""
        yield from (sys.version, version("cocotb"), Path(__file__).read_bytes())
        ours = [
            file
            for file in map(Path, self._simulator.imported)
            if file.is_relative_to(REPOSITORY) and not file.is_relative_to(sys.prefix)
        ]
        folders = {file.parent for file in ours if file.name.startswith("test_")}
        folders.add(REPOSITORY / "rtl")
        data = (file for folder in folders for file in folder.rglob("*.*") if file.is_file())
        for file in (*ours, *sorted(f for f in data if f.suffix not in (".py", ".pyc"))):
            yield file.read_bytes()

    def _record(self, folder: Path) -> None:
        announce(f"running {len(self._simulator.tests)} tests with no mutant; the result is cached")
        cycles: dict[str, int] = {}
        for index, test in enumerate(self._simulator.tests):
            recording = folder / f"{index}.pins"
            verdict = self._run(test, f"+record={recording}")
            if verdict.ending is not Ending.PASSED:
                lines = self._simulator.log.read_text(errors="replace").splitlines()
                cause = "\n".join([*lines[-_LOG_LINES_SHOWN:], self.explain(verdict)])
                raise ToolError(f"{test} does not pass even with no mutant:\n{cause}")
            if not self._replays_alike(recording, 0):
                raise ToolError(f"the replay of {test} differs even with no mutant")
            cycles[test] = verdict.number
        (folder / "cycles.json").write_text(json.dumps(cycles))
        (folder / "verdicts.json").write_text("{}")

    def explain(self, verdict: Verdict) -> str:
        if verdict.ending is Ending.ASSERTION:
            return f"{verdict.ending}: {self.circuit.netlist.assertions[verdict.number]}"
        return verdict.ending

    def _replays_alike(self, recording: Path, mutant: int) -> bool:
        command = [*self._command, f"+mutant={mutant}", f"+replay={recording}"]
        done = subprocess.run(command, capture_output=True, text=True)
        return _last_word(done.stdout)[0] == "same"

    def _run(self, test: str, *plusargs: str) -> Verdict:
        self._simulator.run(test, plusargs)
        word, number = _last_word(self._simulator.log.read_text(errors="replace"))
        if word == "ended" and self._simulator.results.exists():
            ran, failed = get_results(self._simulator.results)
            if ran == 1:
                return Verdict(Ending.FAILED if failed else Ending.PASSED, number)
        endings = {"assertion": Ending.ASSERTION, "overran": Ending.HUNG}
        return Verdict(endings.get(word, Ending.CRASHED), number)


def _last_word(output: str) -> tuple[str, int]:
    """How the harness says that it ended. If it crashed, it says nothing."""
    found = re.search(r"\n(\w+) (\d+)\n\Z", output[-100:])
    return (found[1], int(found[2])) if found else ("", 0)
