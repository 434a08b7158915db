"""Says why a run did not finish, from the chips' registers and the program."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from hccl_compiler.program import Program
from rtl.spec.registers import engine_base
from rtl.spec.work import Status
from rtl.spec.wqe import FLAG_BYTES, NETWORK_OPCODES, Compare, Opcode
from sim.errors import SimulationError
from sim.host import engine as engine_driver
from sim.host.bus import Block
from sim.host.cluster import Cluster
from sim.host.control import Fault
from sim.host.setup import connections_of

_WordAt = Callable[[int, int], int]
_LINES_SHOWN = 24
_HINTS = {
    Status.RETRY_EXCEEDED: "the peer never answered; is the link down?",
    Status.REMOTE_ACCESS_ERROR: "the peer refused the key or the address",
    Status.REMOTE_INVALID_REQUEST: "the peer refused the message; is its RECV too short?",
    Status.LOCAL_LENGTH_ERROR: "the message is longer than this RECV",
    Status.MEMORY_ERROR: "memory answered with an error; is the address mapped?",
}


@dataclass(frozen=True)
class Stall:
    rank: int
    engine: int
    waiting: engine_driver.Waiting


class DeviceFault(SimulationError):
    """A chip reported a fault, or the run stopped making progress. The chips are usable again."""

    def __init__(self, message: str, faults: Mapping[int, Fault], stalls: list[Stall]) -> None:
        super().__init__(message)
        self.faults = faults
        """By rank."""
        self.stalls = stalls


async def diagnose(
    cluster: Cluster, program: Program, faults: Mapping[int, Fault], unfinished: Collection[int]
) -> DeviceFault:
    """With no `faults`, or only time-outs, the error lists what `unfinished` ranks wait for."""
    stalls: list[Stall] = []
    if _is_stuck(faults):
        ranks = sorted({*faults, *unfinished})
        for found in await cluster.together(_stalls(cluster, rank) for rank in ranks):
            stalls += found

    def word_at(rank: int, address: int) -> int:
        return int(cluster.load(rank, address, FLAG_BYTES).view("<u4")[0])

    return explain(program, faults, stalls, word_at)


def explain(
    program: Program, faults: Mapping[int, Fault], stalls: list[Stall], word_at: _WordAt
) -> DeviceFault:
    """The error that any timed engine raises. `word_at` takes a rank and an address."""
    lines = ["the run has stopped making progress"] if _is_stuck(faults) else []
    lines += [_fault_line(word_at, program, rank, fault) for rank, fault in faults.items()]
    total = len(lines) + len(stalls)
    lines += [_stall_line(word_at, program, stall) for stall in stalls[:_LINES_SHOWN]]
    if total > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"and {total - _LINES_SHOWN} more"]
    return DeviceFault("\n  ".join(lines), faults, stalls)


def _is_stuck(faults: Mapping[int, Fault]) -> bool:
    return all(fault.status is Status.TIMED_OUT for fault in faults.values())


async def _stalls(cluster: Cluster, rank: int) -> list[Stall]:
    chip, bus = cluster.system.chip, cluster.bus(rank)
    return [
        Stall(rank, engine, waiting)
        for engine in range(chip.engines)
        for waiting in await engine_driver.read_waiting(Block(bus, engine_base(engine)), chip)
    ]


def _fault_line(word_at: _WordAt, program: Program, rank: int, fault: Fault) -> str:
    line = f"rank {rank}: {fault}"
    if fault.subgraph is not None and fault.wqe is not None:
        line += _describe(word_at, program, rank, (fault.packet, fault.subgraph, fault.wqe))
    return line + (f": {_HINTS[fault.status]}" if fault.status in _HINTS else "")


def _stall_line(word_at: _WordAt, program: Program, stall: Stall) -> str:
    waiting = stall.waiting
    line = f"rank {stall.rank}, engine {stall.engine}: {waiting}"
    if wqe := waiting.oldest or waiting.awaited:
        line += _describe(
            word_at, program, stall.rank, (waiting.packet, waiting.subgraph, wqe.index)
        )
    return line


def find_wqe(program: Program, rank: int, packet: int, subgraph: int, index: int) -> np.void | None:
    """The WQE at a place as the chip counts: over only the packets that this rank has."""
    own = program.subgraphs[program.subgraphs["rank"] == rank]
    packets = np.unique(own["packet"])
    peers = own[own["packet"] == packets[packet]] if packet < len(packets) else own[:0]
    if subgraph >= len(peers) or index >= peers[subgraph]["count"]:
        return None
    return program.wqes[int(peers[subgraph]["first"]) + index]


def _describe(word_at: _WordAt, program: Program, rank: int, place: tuple[int, int, int]) -> str:
    wqe = find_wqe(program, rank, *place)
    if wqe is None:
        return ""
    if wqe["opcode"] in NETWORK_OPCODES:
        ends = connections_of(program, rank)
        peers = ends["peer"][(ends["nic"] == wqe["nic"]) & (ends["qp"] == wqe["qp"])]
        peer = f"rank {peers[0]}" if len(peers) else "nothing"
        return (
            f" [{Opcode(wqe['opcode']).name} of {wqe['length']:,} B on QP {wqe['qp']} "
            f"of NIC {wqe['nic']}, connected to {peer}]"
        )
    if wqe["opcode"] == Opcode.WAIT and wqe["compare"] in list(Compare):
        word = word_at(rank, int(wqe["source"]))
        return (
            f" [until the word at {wqe['source']:#x}, now {word}, "
            f"is {Compare(wqe['compare']).name} {wqe['value']}]"
        )
    return ""
