"""What the fitted logs cover, and so where the baseline extrapolates."""

import csv
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from hccl_compiler.collective import Collective, Kind
from sim.inputs.sizes import format_size, size_of

COVERAGE_FILE = Path(__file__).with_name("coverage.csv")
SIZE_SLACK = 0.01
"""nccl-tests rounds each rank's share down, so one nominal size differs a little between runs."""


class Covered(NamedTuple):
    """The sizes that the logs hold of one collective on one shape of cluster."""

    collective: str
    nodes: int
    node_gpus: int
    least_bytes: int
    most_bytes: int


@cache
def load_coverage() -> tuple[Covered, ...]:
    _, *rows = csv.reader(COVERAGE_FILE.read_text().splitlines())
    return tuple(Covered(name, *map(int, numbers)) for name, *numbers in rows)


def extrapolations(name: str, collective: Collective, nodes: Sequence[int]) -> tuple[str, ...]:
    """A sentence for each way in which `collective` lies outside the logs of the baseline `name`.

    `nodes` says how many members each node has. What lies between two logs counts as covered.
    """
    gaps = _gaps(collective, nodes)
    return tuple(f"The {name} baseline is extrapolated: {gap}." for gap in gaps)


def _gaps(collective: Collective, nodes: Sequence[int]) -> list[str]:
    kind, several = collective.kind, len(nodes) > 1
    if kind is Kind.ALL_TO_ALL_V and _is_even(collective):
        kind = Kind.ALL_TO_ALL
    logs = [log for log in load_coverage() if log.collective == kind]
    if not logs:
        return [f"it was fitted to no log of {kind}"]
    # One node uses NVLink alone, so its logs say nothing about several nodes, nor theirs about it.
    where = "on several nodes" if several else "in one node"
    if not (logs := [log for log in logs if (log.nodes > 1) == several]):
        return [f"it was fitted to no log of {kind} {where}"]

    gaps, gpus = list[str](), max(nodes)
    if min(nodes) < gpus:
        gaps.append(f"its logs have equal nodes, and these have {min(nodes)} to {gpus} ranks")
    if len(nodes) > (most_nodes := max(log.nodes for log in logs)):
        gaps.append(f"its logs have at most {most_nodes} nodes, not {len(nodes):,}")
    fewest, most = min(log.node_gpus for log in logs), max(log.node_gpus for log in logs)
    if not fewest <= gpus <= most:
        gaps.append(f"its logs have {fewest} to {most} GPUs in a node, not {gpus:,}")

    # Latency grows with the cluster, so only a log of one at least as large vouches for a size.
    logs = [log for log in logs if log.nodes >= len(nodes) and log.node_gpus >= gpus] or logs
    least, largest = min(log.least_bytes for log in logs), max(log.most_bytes for log in logs)
    size, logged = size_of(collective), "logged for such a group"
    if size < least * (1 - SIZE_SLACK):
        gaps.append(f"the size is below {format_size(least)}, the smallest {kind} {logged}")
    if size > largest * (1 + SIZE_SLACK):
        gaps.append(f"the size is above {format_size(largest)}, the largest {kind} {logged}")
    return gaps


def _is_even(collective: Collective) -> bool:
    return len({count for row in collective.splits or () for count in row}) == 1
