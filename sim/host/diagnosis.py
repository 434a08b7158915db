"""Says why a run did not finish, from the chips' registers and the program."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from hccl_compiler.program import Program
from rtl.spec.registers import engine_base
from rtl.spec.work import Status
from rtl.spec.wqe import (
    FLAG_BYTES,
    LAUNCH_FLAG_BYTES,
    NETWORK_OPCODES,
    Compare,
    Mode,
    Opcode,
)
from sim.errors import SimulationError
from sim.host import engine as engine_driver
from sim.host.bus import Block
from sim.host.cluster import Cluster
from sim.host.control import Fault
from sim.host.setup import connections_of

_WordAt = Callable[[int, int], int]
_LINES_SHOWN = 24
_FLAGS_SHOWN = 8
_HINTS = {
    Status.RETRY_EXCEEDED: "the peer never answered; is the link down?",
    Status.REMOTE_ACCESS_ERROR: "the peer refused the key or the address",
    Status.REMOTE_INVALID_REQUEST: "the peer refused the message; is its RECV too short?",
    Status.LOCAL_LENGTH_ERROR: "the message is longer than this RECV",
    Status.MEMORY_ERROR: "memory answered with an error; is the address mapped?",
    Status.REMOTE_OPERATION_ERROR: "the peer could not store the message",
}
_RESPONDER_HINTS = {
    Status.MEMORY_ERROR: "memory answered with an error when the peer's data was stored",
    Status.REMOTE_ACCESS_ERROR: "the peer wrote with a wrong key, or outside its region",
    Status.LOCAL_QP_ERROR: "the peer sent an invalid request",
}
"""For a fault that names a QP and no WQE."""
_NAK_STATUSES = (
    Status.REMOTE_INVALID_REQUEST,
    Status.REMOTE_ACCESS_ERROR,
    Status.REMOTE_OPERATION_ERROR,
)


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
    cluster: Cluster,
    program: Program,
    faults: Mapping[int, Fault],
    unfinished: Collection[int],
    launches: Mapping[int, int] | None = None,
) -> DeviceFault:
    """With no `faults`, or only time-outs, the error lists what `unfinished` ranks wait for."""
    stalls: list[Stall] = []
    if _is_stuck(faults):
        ranks = sorted({*faults, *unfinished})
        for found in await cluster.together(_stalls(cluster, rank) for rank in ranks):
            stalls += found

    def word_at(rank: int, address: int) -> int:
        return int(cluster.load(rank, address, FLAG_BYTES).view("<u4")[0])

    return explain(program, faults, stalls, word_at, launches)


def explain(
    program: Program,
    faults: Mapping[int, Fault],
    stalls: list[Stall],
    word_at: _WordAt,
    launches: Mapping[int, int] | None = None,
) -> DeviceFault:
    """The error that any timed engine raises. `word_at` takes a rank and an address.

    `launches` has the number of the launch that each rank is in, which is otherwise the first.
    """

    def launch_of(rank: int) -> int:
        return (launches or {}).get(rank, 1)

    lines = ["the run has stopped making progress"] if _is_stuck(faults) else []
    lines += [
        _fault_line(word_at, program, rank, launch_of(rank), fault)
        for rank, fault in faults.items()
    ]
    total = len(lines) + len(stalls)
    lines += [
        _stall_line(word_at, program, launch_of(stall.rank), stall)
        for stall in stalls[:_LINES_SHOWN]
    ]
    if total > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"and {total - _LINES_SHOWN} more"]
    return DeviceFault("\n  ".join(lines), faults, stalls)


def _other_ends(program: Program, faults: Mapping[int, Fault]) -> set[int]:
    """The ranks that have yet to report their end of a QP that a NAK has failed at both ends."""
    peers = {
        _peer(program, rank, fault.nic, fault.qp)
        for rank, fault in faults.items()
        if fault.status in _NAK_STATUSES or (fault.wqe is None and fault.status in _RESPONDER_HINTS)
    }
    return {peer for peer in peers if peer is not None and peer not in faults}


def _peer(program: Program, rank: int, nic: int | None, qp: int | None) -> int | None:
    ends = connections_of(program, rank)
    peers = ends["peer"][(ends["nic"] == nic) & (ends["qp"] == qp)]
    return int(peers[0]) if len(peers) else None


def _connection(program: Program, rank: int, nic: int | None, qp: int | None) -> str:
    peer = _peer(program, rank, nic, qp)
    return f"QP {qp} of NIC {nic}, connected to {'nothing' if peer is None else f'rank {peer}'}"


def _is_stuck(faults: Mapping[int, Fault]) -> bool:
    return all(fault.status is Status.TIMED_OUT for fault in faults.values())


async def _stalls(cluster: Cluster, rank: int) -> list[Stall]:
    chip, bus = cluster.system.chip, cluster.bus(rank)
    return [
        Stall(rank, engine, waiting)
        for engine in range(chip.engines)
        for waiting in await engine_driver.read_waiting(Block(bus, engine_base(engine)), chip)
    ]


def _fault_line(word_at: _WordAt, program: Program, rank: int, launch: int, fault: Fault) -> str:
    line = f"{_rank_name(rank, launch)}: {fault}"
    hints = _HINTS
    if fault.subgraph is not None and fault.wqe is not None:
        line += _describe(word_at, program, rank, launch, (fault.packet, fault.subgraph, fault.wqe))
    elif fault.qp is not None:
        line += f" [{_connection(program, rank, fault.nic, fault.qp)}]"
        hints = _HINTS | _RESPONDER_HINTS
    return line + (f": {hints[fault.status]}" if fault.status in hints else "")


def _stall_line(word_at: _WordAt, program: Program, launch: int, stall: Stall) -> str:
    waiting = stall.waiting
    line = f"{_rank_name(stall.rank, launch)}, engine {stall.engine}: {waiting}"
    if wqe := waiting.oldest or waiting.awaited:
        line += _describe(
            word_at, program, stall.rank, launch, (waiting.packet, waiting.subgraph, wqe.index)
        )
    return line


def _rank_name(rank: int, launch: int) -> str:
    return f"rank {rank}" + (f" in launch {launch}" if launch > 1 else "")


def find_wqe(program: Program, rank: int, packet: int, subgraph: int, index: int) -> np.void | None:
    """The WQE at a place as the chip counts: over only the packets that this rank has."""
    own = program.subgraphs[program.subgraphs["rank"] == rank]
    packets = np.unique(own["packet"])
    peers = own[own["packet"] == packets[packet]] if packet < len(packets) else own[:0]
    if subgraph >= len(peers) or index >= peers[subgraph]["count"]:
        return None
    return program.wqes[int(peers[subgraph]["first"]) + index]


def _describe(
    word_at: _WordAt, program: Program, rank: int, launch: int, place: tuple[int, int, int]
) -> str:
    wqe = find_wqe(program, rank, *place)
    if wqe is None:
        return ""
    signals = int(wqe["mode"]) & Mode.SIGNAL
    if wqe["opcode"] in NETWORK_OPCODES:
        connection = _connection(program, rank, int(wqe["nic"]), int(wqe["qp"]))
        flag = f" and the launch flag at {wqe['operand']:#x}" if signals else ""
        return f" [{Opcode(wqe['opcode']).name} of {wqe['length']:,} B{flag} on {connection}]"
    if wqe["opcode"] == Opcode.WAIT and signals:
        return _missing_flags(word_at, rank, launch, int(wqe["source"]), int(wqe["count"]))
    if wqe["opcode"] == Opcode.WAIT and wqe["compare"] in list(Compare):
        word = word_at(rank, int(wqe["source"]))
        return (
            f" [until the word at {wqe['source']:#x}, now {word}, "
            f"is {Compare(wqe['compare']).name} {wqe['value']}]"
        )
    return ""


def _missing_flags(word_at: _WordAt, rank: int, launch: int, first: int, count: int) -> str:
    word = first + FLAG_BYTES * (launch % 2 == 0)
    missing = [
        str(flag)
        for flag in range(count)
        if word_at(rank, word + flag * LAUNCH_FLAG_BYTES) != launch % (1 << 8 * FLAG_BYTES)
    ]
    if len(missing) > _FLAGS_SHOWN:
        missing[_FLAGS_SHOWN:] = [f"and {len(missing) - _FLAGS_SHOWN} more"]
    flags = "the launch flag" if count == 1 else f"the {count} launch flags"
    which = f"; missing: {', '.join(missing) or 'none'}" if count > 1 or not missing else ""
    return f" [until launch {launch} raises {flags} at {first:#x}{which}]"
