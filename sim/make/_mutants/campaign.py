"""Takes a block's mutants in the order of the draw, until enough of them change behaviour."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from sim.make._block_runs import Run
from sim.make._mutants.blocks import Build
from sim.make._mutants.circuit import CAPACITY, Circuit
from sim.make._mutants.explanations import Explanation
from sim.make._mutants.faults import Mutant, draw, find_sites
from sim.make._mutants.netlist import lower
from sim.make._mutants.trials import Ending, Suite, Trial
from sim.tools.cache import cached
from sim.tools.process import ToolError, announce


class Fate(StrEnum):
    CAUGHT = "caught"
    SURVIVED = "survived"
    PROVED = "proved equivalent"
    ARGUED = "argued equivalent"

    @property
    def counts(self) -> bool:
        return self in (Fate.CAUGHT, Fate.SURVIVED)


@dataclass(frozen=True)
class Result:
    mutant: Mutant
    fate: Fate
    evidence: str = ""
    """The test that caught it, or what the tests saw of it."""
    explanation: Explanation | None = None


@dataclass(frozen=True)
class Campaign:
    mutants: Sequence[Mutant]
    """The circuits number them from 1."""
    circuits: Sequence[Circuit]
    trials: Sequence[Trial]

    def results(self, share: int, explanations: Mapping[str, Explanation]) -> list[Result]:
        results: list[Result] = []
        for number, mutant in enumerate(self.mutants, 1):
            results.append(self._settle(number, mutant, explanations.get(mutant.key)))
            announce(f"{mutant.key} at {mutant.site.line}: {results[-1].fate}")
            if sum(result.fate.counts for result in results) == share:
                return results
        raise ToolError(f"fewer than {share} of the {len(results)} mutants change behaviour")

    def _settle(self, number: int, mutant: Mutant, explanation: Explanation | None) -> Result:
        if all(c.is_proved_equivalent(number) for c in self.circuits if number in c.mutants):
            return Result(mutant, Fate.PROVED)

        # After an edit, the test that caught a mutant before is the likeliest to catch it again.
        hint = cached("mutant-hints", [self.circuits[0].netlist.top], lambda _: None) / mutant.key
        likeliest = hint.read_text() if hint.exists() else ""
        trials = [trial for trial in self.trials if number in trial.suite.circuit.mutants]
        endings: Counter[Ending] = Counter()
        for trial in sorted(trials, key=lambda trial: (trial.name != likeliest, trial.cycles)):
            verdict = trial.judge(number)
            if verdict.is_catch:
                hint.write_text(trial.name)
                how = "" if verdict.ending is Ending.FAILED else f": {trial.suite.explain(verdict)}"
                return Result(mutant, Fate.CAUGHT, f"{trial.name.removeprefix('tests.')}{how}")
            endings[verdict.ending] += 1

        seen = f"{endings[Ending.PASSED]} of {len(trials)} tests read a difference, and pass"
        if crashes := endings[Ending.CRASHED]:
            seen += f"; in {crashes} more {Ending.CRASHED}"
        is_argued = explanation is not None and explanation.is_equivalent
        return Result(mutant, Fate.ARGUED if is_argued else Fate.SURVIVED, seen, explanation)


@contextmanager
def prepare(
    builds: Sequence[Build], runs: Sequence[Run], seed: int, *, sources: Path
) -> Iterator[Campaign]:
    """Draws mutants in the files under `sources`, builds them, and runs the tests without them."""
    mutants: list[Mutant] = []
    circuits: list[Circuit] = []
    trials: list[Trial] = []
    with ExitStack() as cleanup:
        for build in builds:
            selected = build.select(runs)
            netlist = lower(selected[0].design, build.top)
            sites = find_sites(netlist, build, sources=sources)
            # With the bare seed, the blocks would all draw the same lines of the parts they share.
            mutants = mutants or draw(sites.values(), f"{seed} {build.top}", CAPACITY)
            options = {number: mutant.options(sites) for number, mutant in enumerate(mutants, 1)}
            if present := {number: how for number, how in options.items() if how}:
                circuits.append(Circuit(netlist, present))
                for run in selected:
                    trials += Suite(circuits[-1], run, cleanup).trials
        yield Campaign(mutants, circuits, trials)
