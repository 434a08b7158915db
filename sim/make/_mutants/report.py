"""Prints what became of the mutants, and judges it."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hccl_compiler._tabulate import render_table
from sim.make._mutants.campaign import Fate, Result
from sim.make._mutants.explanations import Explanation

_PERCENT_TO_CATCH = 90


@dataclass(frozen=True)
class Outcome:
    block: str
    tests: int
    results: Sequence[Result]
    explanations: Mapping[str, Explanation]


def details(outcome: Outcome) -> Iterator[str]:
    """A row for each mutant, and then a paragraph for each that was neither caught nor proved."""
    rows = [
        (r.mutant.key, r.mutant.site.line, r.mutant.signal, r.mutant.fault, r.fate, r.evidence)
        for r in outcome.results
    ]
    yield render_table((outcome.block, "Line", "Signal", "Fault", "Fate", "Evidence"), rows)
    for result in outcome.results:
        if result.fate in (Fate.SURVIVED, Fate.ARGUED):
            mutant, line = result.mutant, result.mutant.site.line
            reason = result.explanation.reason if result.explanation else "It has no explanation."
            yield "\n".join(
                [
                    f"{mutant.key}, {result.fate}: {mutant.signal}, {mutant.fault}",
                    f"    {line}: {line.text}",
                    textwrap.indent(textwrap.fill(reason, 96), "    "),
                ]
            )


def summary(outcomes: Sequence[Outcome]) -> str:
    def row(name: str, some: Sequence[Outcome]) -> tuple[object, ...]:
        fates = _fates(some)
        return name, sum(each.tests for each in some), fates.total(), *(fates[f] for f in Fate)

    header = ("Block", "Tests", "Drawn", *(fate.capitalize() for fate in Fate))
    rows = [*(row(each.block, [each]) for each in outcomes), row("all", outcomes)]
    return render_table(header, rows, right=range(1, len(header)))


def stale_explanations(outcome: Outcome) -> Iterator[str]:
    results = {result.mutant.key: result for result in outcome.results}
    for key, explanation in outcome.explanations.items():
        if key not in results or results[key].explanation is None:
            why = results[key].fate if key in results else "no longer drawn"
            yield f"the explanation of {key} ({explanation.mutant}) is stale: it is {why}"


def targets(outcomes: Sequence[Outcome]) -> dict[str, bool]:
    """Whether each is met, by a sentence that states it."""
    fates = _fates(outcomes)
    caught, counted = fates[Fate.CAUGHT], fates[Fate.CAUGHT] + fates[Fate.SURVIVED]
    unexplained = sum(
        result.fate is Fate.SURVIVED and result.explanation is None
        for outcome in outcomes
        for result in outcome.results
    )
    score = f"The tests catch {caught} of {counted} mutants that change behaviour"
    return {
        f"{score} (at least {_PERCENT_TO_CATCH}%)": 100 * caught >= _PERCENT_TO_CATCH * counted,
        f"Survivors with no explanation: {unexplained} (none)": unexplained == 0,
    }


def _fates(outcomes: Sequence[Outcome]) -> Counter[Fate]:
    return Counter(result.fate for outcome in outcomes for result in outcome.results)
