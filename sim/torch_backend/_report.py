"""The account of simulated communication that ends a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from hccl_compiler.collective import Collective
from hccl_compiler.system import System
from sim.inputs.sizes import size_of


class Tally:
    """The collectives that one rank has simulated, summed by kind and group."""

    def __init__(self) -> None:
        self._sums = defaultdict[tuple[str, tuple[int, ...]], Counter[str]](Counter)

    def add(self, collective: Collective, cycles: int | None) -> None:
        sums = self._sums[collective.kind.value, collective.group]
        sums.update(calls=1, bytes=size_of(collective), cycles=cycles or 0)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"collective": kind, "group": group, **sums}
            for (kind, group), sums in sorted(self._sums.items())
        ]


def make_report(
    shares: Sequence[Mapping[str, Any] | None], system: System, engine: str
) -> dict[str, Any]:
    """`shares` has each rank's rows, warnings and count of programs, or None if it gave none."""

    def microseconds(cycles: int) -> float | None:
        return None if engine == "reference" else cycles / system.chip.clock_hz * 1e6

    rows = [dict(row) for share in shares if share for row in share["rows"]]
    busiest = max(
        sum(row["cycles"] for row in rows if rank in row["group"]) for rank in range(len(shares))
    )
    for row in rows:
        row["time_us"] = microseconds(row.pop("cycles"))
    missing = [rank for rank, share in enumerate(shares) if not share]
    warnings = [warning for share in shares if share for warning in share["warnings"]]
    if missing:
        warnings.append(
            "The report is incomplete: it has no figures from groups whose first rank is "
            f"{_listed(missing)}."
        )
    return {
        "system": system.name,
        "engine": engine,
        "ranks": len(shares),
        "time_us": microseconds(busiest),
        "programs_compiled": sum(share["compiled"] for share in shares if share),
        "missing_ranks": missing,
        "collectives": rows,
        "warnings": list(dict.fromkeys(warnings)),
    }


def format_report(report: Mapping[str, Any]) -> str:
    rows = report["collectives"]
    cells = [
        (
            row["collective"],
            f"{row['calls']:,}",
            f"{row['bytes']:,}",
            "-" if row["time_us"] is None else f"{row['time_us']:,.2f}",
            "all" if len(row["group"]) == report["ranks"] else _listed(row["group"]),
        )
        for row in rows
    ]
    lines = [
        f"mtia: {sum(row['calls'] for row in rows):,} collectives on {report['ranks']} x "
        f"{printable(report['system'])}, {report['engine']} engine, "
        f"{report['programs_compiled']:,} programs compiled",
        render_table(
            ("collective", "calls", "bytes", "time (us)", "ranks"), cells, right=(1, 2, 3)
        ),
    ]
    if report["time_us"] is None:
        lines.append("the reference engine keeps no time")
    else:
        lines.append(f"simulated communication: {report['time_us']:,.2f} us on the busiest rank")
    lines += [f"warning: {printable(warning)}" for warning in report["warnings"]]
    return "\n".join(lines)


def _listed(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks))
