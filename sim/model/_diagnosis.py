"""Turns the tables of a run that did not finish into the error that the RTL's driver raises."""

from typing import Any

import numpy as np

from hccl_compiler.program import Program
from rtl.spec.firmware import AWAITED, Hold
from rtl.spec.work import Status
from rtl.spec.wqe import Opcode
from sim.host.control import Fault
from sim.host.diagnosis import DeviceFault, Stall, explain
from sim.host.engine import InFlight, Waiting
from sim.model._records import NONE
from sim.model._tables import State
from sim.model._words import initial_values


def diagnose(program: Program, m: State) -> DeviceFault:
    def word_at(rank: int, address: int) -> int:
        wanted = np.array([address], np.uint64).view(np.int64)
        followed = m.words[rank, m.addresses == wanted]["value"]
        return int((followed if len(followed) else initial_values(program, wanted))[0])

    launches = dict(enumerate(m.ranks["number"].tolist()))
    places = _places(m)
    engines = program.subgraphs["engine"]
    if status := m.run[0]["fault"]:
        wqe = int(m.run[0]["faulty_wqe"])
        row = m.subgraph_of[wqe]
        packet, number = places[row].tolist()
        fault = Fault(
            status=Status(status),
            packet=packet,
            subgraph=number,
            engine=int(engines[row]),
            wqe=wqe - int(m.subgraphs[row]["first"]),
        )
        return explain(program, {int(m.subgraphs[row]["rank"]): fault}, [], word_at, launches)
    stalls = [
        Stall(
            int(m.subgraphs[row]["rank"]),
            int(engines[row]),
            _waiting(m, row, *places[row].tolist()),
        )
        for row in np.flatnonzero(m.subgraphs["held"] != NONE).tolist()
    ]
    stalls.sort(key=lambda stall: (stall.rank, stall.engine))
    return explain(program, {}, stalls, word_at, launches)


def _places(m: State) -> Any:
    """Each subgraph's packet and number, as a chip counts: over only the packets of its stream."""
    places = np.zeros((len(m.subgraphs), 2), np.int64)
    for row, packet in enumerate(m.packets):
        first, end = packet["first_subgraph"], packet["end_subgraph"]
        places[first:end, 0] = row - m.streams[packet["stream"]]["first_packet"]
        places[first:end, 1] = np.arange(end - first)
    return places


def _waiting(m: State, row: int, packet: int, number: int) -> Waiting:
    subgraph = m.subgraphs[row]
    marks = m.marks[subgraph["first"] : subgraph["next_wqe"]]

    def oldest(among: Any) -> InFlight | None:
        for index in np.flatnonzero(among)[:1].tolist():
            return InFlight(index, Opcode(int(marks[index]) & ~AWAITED))
        return None

    hold = Hold(int(subgraph["held"]))
    return Waiting(packet, number, len(marks), hold, oldest(marks), oldest(marks & AWAITED))
