"""The account of simulated communication that ends a job."""

import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.system import System
from sim.inputs.sizes import size_of
from sim.torch_backend._calls import SEND, Call


class Tally:
    """The calls that one rank has simulated, summed by kind and group, and by who reduced."""

    def __init__(self) -> None:
        self._sums = defaultdict[tuple[str, tuple[int, ...], bool], Counter[str]](Counter)
        self._left_to_host: set[str] = set()
        self._first_failure: str | None = None
        self._lock = threading.Lock()

    def add(self, call: Call, collectives: Sequence[Collective], cycles: int) -> None:
        first = collectives[0]
        kind = first.kind.value if call.kind == Kind.ALL_TO_ALL else str(call.kind)
        with self._lock:
            sums = self._sums[kind, first.group, call.host_reduces]
            sums.update(calls=1, bytes=sum(map(size_of, collectives)), cycles=cycles)
            if call.host_reduces:
                what = "sparse tensors" if call.sparse else call.dtype
                self._left_to_host.add(f"{what} by {call.op}")

    def add_failure(self, error: BaseException | None) -> None:
        """If nobody waits for the call, the report is all that tells of it."""
        if error and not self._first_failure:
            self._first_failure = str(error).removesuffix(".")

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"collective": kind, "group": group, "host_reduced": host_reduced, **sums}
            for (kind, group, host_reduced), sums in self._sums.items()
        ]

    def warnings(self) -> list[str]:
        warnings = [
            f"The chips cannot reduce {what}, so they gathered the operands and the host reduced "
            "them. The host's time is not counted."
            for what in sorted(self._left_to_host)
        ]
        if self._first_failure:
            warnings.append(f"A call failed, and is not counted: {self._first_failure}.")
        return warnings


def make_report(
    shares: Sequence[Mapping[str, Any] | None], system: System, engine: str
) -> dict[str, Any]:
    """`shares` has each rank's rows, warnings and count of programs, or None if it gave none."""

    def microseconds(cycles: int) -> float | None:
        return None if engine == "reference" else cycles / system.chip.clock_hz * 1e6

    rows = [dict(row) for share in shares if share for row in share["rows"]]
    rows.sort(key=lambda row: (row["collective"], row["group"], row["host_reduced"]))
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
            f"{_listed(missing)}, nor from sends to such a rank."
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
            row["collective"] + " (host)" * row["host_reduced"],
            f"{row['calls']:,}",
            f"{row['bytes']:,}",
            "-" if row["time_us"] is None else f"{row['time_us']:,.2f}",
            _members(row, report["ranks"]),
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


def _members(row: Mapping[str, Any], ranks: int) -> str:
    if row["collective"] == SEND:
        return "{} to {}".format(*row["group"])
    return "all" if list(row["group"]) == [*range(ranks)] else _listed(row["group"])


def _listed(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks))
