"""Says why a run did not finish, from the chips' registers and the program."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from hccl_compiler._binding import COUNT_BYTES
from hccl_compiler.program import NONE, Program
from rtl.spec.control_registers import StreamState
from rtl.spec.registers import CONTROL_BASE, engine_base
from rtl.spec.work import Status
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    FLAG_BYTES,
    GRANULE_BYTES,
    LAUNCH_FLAG_BYTES,
    NETWORK_OPCODES,
    SIZING_FIELDS,
    Compare,
    DType,
    Mode,
    Opcode,
)
from sim.errors import SimulationError
from sim.host import engine as engine_driver
from sim.host._firmware.engines import read_busy_cores, with_source
from sim.host._firmware.executable import Executable
from sim.host._places import Places, has_names
from sim.host.bus import Block
from sim.host.cluster import Cluster
from sim.host.control import Fault, Stream, read_streams
from sim.host.setup import connections_of

_WordAt = Callable[[int, int], int]
_Streams = Mapping[int, Sequence[Stream]]
_LINES_SHOWN = 24
_FLAGS_SHOWN = 8
_HINTS = {
    Status.RETRY_EXCEEDED: "the peer never answered; is the link down?",
    Status.REMOTE_ACCESS_ERROR: "the peer refused the key or the address",
    Status.REMOTE_INVALID_REQUEST: "the peer refused the message; is its RECV too short?",
    Status.LOCAL_LENGTH_ERROR: "the message is longer than this RECV",
    Status.MEMORY_ERROR: "memory answered with an error; is the address mapped?",
    Status.REMOTE_OPERATION_ERROR: "the peer could not store the message",
    Status.NO_GRID: "the chip has no grid port for tasks; `mtia verilog --grid` gives it one",
    Status.TASK_FAILED: "the grid reported that the task failed",
}
_CAUSES = (Status.OVER_CAPACITY, Status.NO_GRID, Status.TASK_FAILED)
"""No peer can have led to these, so they come first."""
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
    """A chip reported a fault, or the run stopped making progress. The chips are usable again.

    The attributes count packets as a chip does, within their streams.
    """

    def __init__(
        self,
        message: str,
        faults: Mapping[int, Fault],
        stalls: list[Stall],
        streams: _Streams | None = None,
    ) -> None:
        super().__init__(message)
        self.faults = faults
        """By rank."""
        self.stalls = stalls
        self.streams = streams or {}
        """By rank, if the program has several streams, or tasks."""


async def diagnose(
    cluster: Cluster,
    program: Program,
    faults: Mapping[int, Fault],
    unfinished: Collection[int],
    launches: Mapping[int, int] | None = None,
    firmware: Executable | None = None,
) -> DeviceFault:
    """With no `faults`, or only time-outs, the error lists what `unfinished` ranks wait for.

    `firmware` is what the engines run, unless that is the standard one.
    """
    stalls: list[Stall] = []
    streams: _Streams = {}
    ranks = sorted({*faults, *unfinished} if _is_stuck(faults) else faults)
    if program.tasks or program.packets["stream"].any():
        reads = (read_streams(Block(cluster.bus(rank), CONTROL_BASE)) for rank in ranks)
        streams = dict(zip(ranks, await cluster.together(reads), strict=True))
    cores = await _core_lines(cluster, ranks, firmware) if firmware and _is_stuck(faults) else []
    if _is_stuck(faults) and (not firmware or firmware.keeps_slots):
        for found in await cluster.together(_stalls(cluster, rank) for rank in ranks):
            stalls += found
    chip = cluster.system.chip
    located = (with_source(cluster.bus(r), chip, fault, firmware) for r, fault in faults.items())
    faults = dict(zip(faults, await cluster.together(located), strict=True))

    def word_at(rank: int, address: int) -> int:
        return int(cluster.load(rank, address, FLAG_BYTES).view("<u4")[0])

    return explain(program, faults, stalls, word_at, launches, streams, cores)


def explain(
    program: Program,
    faults: Mapping[int, Fault],
    stalls: list[Stall],
    word_at: _WordAt,
    launches: Mapping[int, int] | None = None,
    streams: _Streams | None = None,
    cores: Sequence[str] = (),
) -> DeviceFault:
    """The error that any timed engine raises. `word_at` takes a rank and an address.

    `launches` has the number of the launch that each rank is in, which is otherwise the first.
    `streams` says how the streams of some ranks stand. `cores` has lines about the firmware.
    """
    places = cache(partial(Places, program))

    def launch_of(rank: int) -> int:
        return (launches or {}).get(rank, 1)

    faults = dict(sorted(faults.items(), key=lambda item: item[1].status not in _CAUSES))
    lines = ["the run has stopped making progress"] if _is_stuck(faults) else []
    lines += [
        _fault_line(word_at, places(rank), launch_of(rank), fault) for rank, fault in faults.items()
    ]
    lines += cores
    details: list[tuple[int, Stream | Stall]] = [
        (rank, stream)
        for rank, its_streams in (streams or {}).items()
        for stream in its_streams
        if stream.number in places(rank).streams
    ]
    details += [(stall.rank, stall) for stall in stalls]
    if streams:
        details.sort(key=lambda detail: detail[0])
    total = len(lines) + len(details)
    lines += [
        _stall_line(word_at, places(rank), launch_of(rank), detail)
        if isinstance(detail, Stall)
        else _stream_line(places(rank), launch_of(rank), detail, (streams or {})[rank])
        for rank, detail in details[:_LINES_SHOWN]
    ]
    if total > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"and {total - _LINES_SHOWN} more"]
    return DeviceFault("\n  ".join(lines), faults, stalls, streams)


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


async def _core_lines(cluster: Cluster, ranks: Sequence[int], firmware: Executable) -> list[str]:
    """One for each PC at which the core of a busy engine stands."""
    reads = (read_busy_cores(cluster.bus(rank), cluster.system.chip) for rank in ranks)
    engines_at: dict[int, list[str]] = {}
    for rank, cores in zip(ranks, await cluster.together(reads), strict=True):
        for engine, pc in cores.items():
            engines_at.setdefault(pc, []).append(f"rank {rank}, engine {engine}")
    return [
        first
        + (f" and {len(others)} more" if others else "")
        + f": the core is at PC {pc:#x} {firmware.describe(pc)}"
        for pc, (first, *others) in engines_at.items()
    ]


def _fault_line(word_at: _WordAt, places: Places, launch: int, fault: Fault) -> str:
    program, rank, stream = places.program, places.rank, fault.stream or 0
    text = fault._text(f"packet {fault.packet}")
    if has_names(program):
        is_in_a_packet = fault.stream is not None or not any(places.streams)
        packet = _full_name(places, stream, fault.packet)
        text = fault._text(packet if is_in_a_packet or fault.subgraph is not None else None)
    line = f"{_rank_name(rank, launch)}: {text}"
    hints = _HINTS
    if fault.subgraph is not None and fault.wqe is not None:
        wqe = places.wqe(stream, fault.packet, fault.subgraph, fault.wqe)
        if wqe is not None and fault.status is Status.OVER_CAPACITY:
            return f"{line}: {_excess(word_at, places, places.packet(stream, fault.packet), wqe)}"
        line += _describe(word_at, program, rank, launch, wqe)
    elif fault.qp is not None:
        line += f" [{_connection(program, rank, fault.nic, fault.qp)}]"
        hints = _HINTS | _RESPONDER_HINTS
    return line + (f": {hints[fault.status]}" if fault.status in hints else "")


def _excess(word_at: _WordAt, places: Places, packet: np.void | None, wqe: np.void) -> str:
    address = int(wqe[SIZING_FIELDS["count_address"]])
    count = word_at(places.rank, address)
    skipped = int(wqe[SIZING_FIELDS["skipped_granules"]]) * GRANULE_BYTES
    room = (skipped + int(wqe["length"])) // ELEMENT_BYTES[DType(int(wqe["dtype"]))]
    signed = f" ({count - (1 << 32):,} as an int32)" if count >> 31 else ""
    operation = NONE if packet is None else int(packet["operation"])
    return (
        f"the count{_pair(places, operation, address)} at {address:#x} is {count:,} elements"
        f"{signed}, but there is room for {room:,}"
    )


def _pair(places: Places, known: int, address: int) -> str:
    """Whose count lies at `address`. One operation's `received` may be another's `counts`."""
    operations, rank = places.program.operations, places.rank
    for index in range(len(operations)) if known == NONE else [known]:
        operation = operations[index]
        group = operation.collective.group
        for first, sends in ((operation.counts, True), (operation.received, False)):
            if first is not None and 0 <= address - first < len(group) * COUNT_BYTES:
                peer = group[(address - first) // COUNT_BYTES]
                sender, receiver = (rank, peer) if sends else (peer, rank)
                owner = f" of {places.operation_name(index)}" if known == NONE else ""
                return f"{owner} from rank {sender} to rank {receiver}"
    return ""


def _stall_line(word_at: _WordAt, places: Places, launch: int, stall: Stall) -> str:
    waiting = stall.waiting
    text = str(waiting)
    if has_names(places.program):
        rest = text[text.index(", subgraph") :]
        text = _full_name(places, waiting.stream, waiting.packet) + rest
    line = f"{_rank_name(stall.rank, launch)}, engine {stall.engine}: {text}"
    if held := waiting.oldest or waiting.awaited:
        wqe = places.wqe(waiting.stream, waiting.packet, waiting.subgraph, held.index)
        line += _describe(word_at, places.program, stall.rank, launch, wqe)
    return line


def _stream_line(places: Places, launch: int, stream: Stream, streams: Sequence[Stream]) -> str:
    packet = places.packet_name(stream.number, stream.semaphore)
    if stream.awaited is not None and stream.count is not None:
        now = next(other.semaphore for other in streams if other.number == stream.awaited)
        text = (
            f"{packet} waits for the semaphore of {places.stream_name(stream.awaited)}, now {now}, "
            f"to reach {stream.count} at the end of "
            f"{places.packet_name(stream.awaited, stream.count - 1)}"
        )
    elif stream.state is StreamState.COMPUTING:
        text = f"{packet} waits for its task"
    elif stream.state is StreamState.RUNNING:
        text = f"{packet} is running"
    else:
        text = "has ended" if stream.state is StreamState.ENDED else "has not started"
    name = f"{_rank_name(places.rank, launch)}, {places.stream_name(stream.number)}"
    return f"{name}, semaphore {stream.semaphore}: {text}"


def _full_name(places: Places, stream: int, place: int) -> str:
    packet = places.packet_name(stream, place)
    return f"{places.stream_name(stream)}, {packet}" if any(places.streams) else packet


def _rank_name(rank: int, launch: int) -> str:
    return f"rank {rank}" + (f" in launch {launch}" if launch > 1 else "")


def find_wqe(
    program: Program, rank: int, packet: int, subgraph: int, index: int, stream: int = 0
) -> np.void | None:
    """The WQE at a place as the chip counts: over only the packets of this rank's `stream`."""
    return Places(program, rank).wqe(stream, packet, subgraph, index)


def _describe(
    word_at: _WordAt, program: Program, rank: int, launch: int, wqe: np.void | None
) -> str:
    if wqe is None:
        return ""
    signals = int(wqe["mode"]) & Mode.SIGNAL
    if wqe["opcode"] in NETWORK_OPCODES:
        connection = _connection(program, rank, int(wqe["nic"]), int(wqe["qp"]))
        flag = f" and the launch flag at {wqe['operand']:#x}" if signals else ""
        size = f"{'up to ' if int(wqe['mode']) & Mode.SIZED else ''}{wqe['length']:,} B"
        return f" [{Opcode(wqe['opcode']).name} of {size}{flag} on {connection}]"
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
