"""The command line of `make mutants`."""

import os
from typing import Annotated

import typer

from hccl_compiler._names import choose_name
from sim.cli import main
from sim.make._block_runs import REPOSITORY, collect_runs
from sim.make._mutants import report
from sim.make._mutants.blocks import BLOCKS
from sim.make._mutants.campaign import prepare
from sim.make._mutants.explanations import FILE, read_explanations
from sim.tools.process import announce

_SHARE = 25
"""Of the 100 mutants, for each block."""


def _mutate(block: str, seed: int) -> report.Outcome:
    announce(f"mutating {block}")
    explanations = read_explanations(FILE, seed, block)
    runs = collect_runs(f"tests/{block}")
    with prepare(BLOCKS[block], runs, seed, sources=REPOSITORY / "rtl") as campaign:
        results = campaign.results(_SHARE, explanations)
        return report.Outcome(block, len(campaign.trials), results, explanations)


def mutants(blocks: Annotated[list[str] | None, typer.Argument()] = None, seed: int = 1) -> None:
    """Seeds faults in each of BLOCKS, or in all four, and counts those that its tests catch."""
    outcomes: list[report.Outcome] = []
    for block in dict.fromkeys([choose_name("block", name, BLOCKS) for name in blocks or BLOCKS]):
        outcomes.append(_mutate(block, seed))
        print(*report.details(outcomes[-1]), sep="\n\n", end="\n\n", flush=True)
    print(report.summary(outcomes), end="\n\n")
    for outcome in outcomes:
        for warning in report.stale_explanations(outcome):
            print(f"Warning: {warning}")
    targets = report.targets(outcomes)
    for target, is_met in targets.items():
        print(f"{target}: {'met' if is_met else 'MISSED'}")
    print(f"Explanations are in {FILE.relative_to(REPOSITORY)}, under [{seed}.BLOCK.KEY].")
    print(f"{sum(os.times()[:4]) / 60:.1f} CPU minutes")
    raise typer.Exit(not all(targets.values()))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(mutants)
    main(app)
