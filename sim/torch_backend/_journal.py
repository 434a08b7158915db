"""Keeps what the chips ran, so that a job can save itself as a workload for `mtia replay`."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hccl_compiler.collective import Collective
from sim.torch_backend._calls import RECV, SEND
from sim.torch_backend._post import Meeting
from sim.workloads import WorkloadBuilder, save_workload

_Entry = dict[str, Any]
_NO_COMPUTE = "a job on the mtia backend saved these calls, without the compute between them"


class Journal:
    """The calls that one rank has simulated. Its entries travel as JSON."""

    def __init__(self, rank: int, *, is_kept: bool) -> None:
        self.entries: list[_Entry] = []
        self._rank, self._is_kept = rank, is_kept
        self._received: list[str] = []

    def waited_for(self, meeting: Meeting) -> None:
        if self._is_kept and not meeting.is_collective and meeting.leader == self._rank:
            self._received.append(_id_of(meeting))

    def mark(self, kind: str) -> tuple[int, list[str]]:
        """When a call is made, and the messages that this rank has waited for since its last."""
        if kind == RECV:  # it has no row, so its sender alone gives the send its place
            return 0, []
        received, self._received = self._received, []
        return time.monotonic_ns(), received  # all ranks share one machine, and so one clock

    def add(
        self, meeting: Meeting, kind: str, collectives: Sequence[Collective], marks: Sequence[Any]
    ) -> None:
        if self._is_kept:
            self.entries.append(
                {
                    "id": _id_of(meeting),
                    "kind": kind,
                    "made": max(made for made, _ in marks),
                    "after": [message for _, received in marks for message in received],
                    "collectives": [_fields_of(each) for each in collectives],
                }
            )


def save_journals(journals: Sequence[list[_Entry] | None], path: Path) -> None:
    """`journals` has each rank's entries, or None if it gave none."""
    entries = [entry for journal in journals for entry in journal or ()]
    builder, sends = WorkloadBuilder(path.stem, ranks=len(journals)), dict[str, Any]()
    for number, entry in enumerate(sorted(entries, key=lambda entry: entry["made"]), 1):
        name = f"{entry['kind']} {number}"
        after = [sends[message] for message in entry["after"] if message in sends]
        for fields in entry["collectives"]:
            if entry["kind"] != SEND:
                builder.collective(name=name, after=after, **fields)
            elif size := fields.get("splits", [[0, 0]])[0][1]:
                sender, receiver = fields["group"]
                sends[entry["id"]] = builder.send(
                    size, where=sender, to=receiver, dtype="uint8", name=name, after=after
                )
    warnings = [
        f"Rank {rank} left without giving its calls, so those that it simulated are missing."
        for rank, journal in enumerate(journals)
        if journal is None
    ]
    save_workload(replace(builder.build(), notes=(_NO_COMPUTE,), warnings=tuple(warnings)), path)


def _id_of(meeting: Meeting) -> str:
    return f"{meeting.channel}/{meeting.number}"


def _fields_of(collective: Collective) -> _Entry:
    """As `WorkloadBuilder.collective` takes them."""
    size = {"splits": collective.splits} if collective.splits else {"count": collective.count}
    return {
        "kind": collective.kind,
        "group": collective.group,
        "dtype": collective.dtype.name.lower(),
        "op": collective.op.name.lower(),
        "root": collective.root,
        **size,
    }
