"""Turns the tables of a run that did not finish into the error that the RTL's driver raises."""

from typing import Any

import numpy as np

from hccl_compiler.program import Program
from rtl.spec.control_registers import StreamState
from rtl.spec.firmware import AWAITED, Hold
from rtl.spec.work import Status
from rtl.spec.wqe import Opcode
from sim.host.control import Fault, Stream
from sim.host.diagnosis import DeviceFault, Stall, explain
from sim.host.engine import InFlight, Waiting
from sim.model._records import NONE
from sim.model._tables import State, Stop
from sim.model._words import initial_values


def diagnose(program: Program, m: State) -> DeviceFault:
    def word_at(rank: int, address: int) -> int:
        wanted = np.array([address], np.uint64).view(np.int64)
        followed = m.words[rank, m.addresses == wanted]["value"]
        return int((followed if len(followed) else initial_values(program, wanted))[0])

    def streams_of(ranks: list[int]) -> dict[int, list[Stream]]:
        if not program.tasks and m.config[0]["streams"] == 1:
            return {}
        numbers = range(program.system.chip.streams)
        return {rank: [_stream(m, rank, number) for number in numbers] for rank in ranks}

    launches = dict(enumerate(m.ranks["number"].tolist()))
    places = _places(m)
    engines = program.subgraphs["engine"]
    if status := m.run[0]["fault"]:
        wqe = int(m.run[0]["faulty_wqe"])
        row = m.subgraph_of[wqe]
        rank, (stream, packet, number) = int(m.subgraphs[row]["rank"]), places[row].tolist()
        fault = Fault(
            status=Status(status),
            packet=packet,
            subgraph=number,
            engine=int(engines[row]),
            wqe=wqe - int(m.subgraphs[row]["first"]),
            stream=stream if _has_side_streams(m, rank) else None,
        )
        return explain(program, {rank: fault}, [], word_at, launches, streams_of([rank]))
    stalls = [
        Stall(
            int(m.subgraphs[row]["rank"]),
            int(engines[row]),
            _waiting(m, row, *places[row].tolist()),
        )
        for row in np.flatnonzero(m.subgraphs["held"] != NONE).tolist()
    ]
    stalls.sort(key=lambda stall: (stall.rank, stall.engine))
    streams = streams_of(np.flatnonzero(m.ranks["running"]).tolist())
    return explain(program, {}, stalls, word_at, launches, streams)


def _has_side_streams(m: State, rank: int) -> bool:
    others = m.streams.reshape(len(m.ranks), -1)[rank, 1:]
    return bool((others["first_packet"] != others["end_packet"]).any())


def _stream(m: State, rank: int, number: int) -> Stream:
    """As the control block's registers would show it."""
    per_rank = int(m.config[0]["streams"])
    stream = m.streams[rank * per_rank + number] if number < per_rank else None
    if stream is None or stream["first_packet"] == stream["end_packet"]:
        return Stream(number, StreamState.NOT_STARTED, 0)
    semaphore = int(stream["packet"] - stream["first_packet"])
    if stream["stop"] == Stop.SEMAPHORE:
        awaited = m.awaits[stream["next_await"]]
        other = int(m.packets[awaited]["stream"])
        count = int(awaited - m.streams[other]["first_packet"]) + 1
        return Stream(number, StreamState.AWAITING, semaphore, other % per_rank, count)
    state = StreamState.ENDED if stream["stop"] == Stop.IDLE else StreamState.RUNNING
    if stream["stop"] == Stop.BARRIER and _is_computing(m, rank, stream):
        state = StreamState.COMPUTING
    return Stream(number, state, semaphore)


def _is_computing(m: State, rank: int, stream: Any) -> bool:
    row = m.grids[rank]["packet_first"]
    while row not in (NONE, stream["packet"]):
        row = m.packets[row]["next"]
    return bool(row != NONE or stream["offers_task"])


def _places(m: State) -> Any:
    """Each subgraph's stream, packet and number, as a chip counts: over only what it has."""
    streams, sizes = m.packets["stream"], m.packets["end_subgraph"] - m.packets["first_subgraph"]
    order = np.argsort(m.packets["first_subgraph"], kind="stable")
    rows = np.repeat(order, sizes[order])
    columns = (
        streams[rows] % m.config[0]["streams"],
        rows - m.streams["first_packet"][streams[rows]],
        np.arange(len(rows)) - m.packets["first_subgraph"][rows],
    )
    return np.stack(columns, axis=1)


def _waiting(m: State, row: int, stream: int, packet: int, number: int) -> Waiting:
    subgraph = m.subgraphs[row]
    marks = m.marks[subgraph["first"] : subgraph["next_wqe"]]

    def oldest(among: Any) -> InFlight | None:
        for index in np.flatnonzero(among)[:1].tolist():
            return InFlight(index, Opcode(int(marks[index]) & ~AWAITED))
        return None

    hold = Hold(int(subgraph["held"]))
    return Waiting(packet, number, len(marks), hold, oldest(marks), oldest(marks & AWAITED), stream)
