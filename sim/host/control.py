"""Runs work packets: `prepare`, `launch`, wait for the interrupt, `read_result`, `acknowledge`.

After a fault, read what the engines wait for, move the QPs to ERROR, and then `abort`.
"""

from dataclasses import dataclass

from rtl.spec.control_registers import (
    STREAM_REGISTERS,
    ControlRegisters,
    FaultReport,
    RunState,
    StreamReport,
    StreamState,
)
from rtl.spec.layout import unpack
from rtl.spec.packet import PACKET_ENTRY_BYTES
from rtl.spec.registers import RegisterWrite
from rtl.spec.work import Status
from sim.host.bus import Block


@dataclass(frozen=True)
class Fault:
    """The first fault of a run. What does not apply to it is None."""

    status: Status
    packet: int
    subgraph: int | None = None
    engine: int | None = None
    wqe: int | None = None
    nic: int | None = None
    qp: int | None = None
    pc: int | None = None
    stream: int | None = None
    """Only a run that has started a second stream names one. `packet` counts within it, and
    otherwise within stream 0."""
    source: str | None = None
    """Where `pc` is in the firmware, if that is known, as in "in run at main.c:12"."""

    def __str__(self) -> str:
        stream = "" if self.stream is None else f"stream {self.stream}, "
        return self._text(f"{stream}packet {self.packet}")

    def _text(self, packet: str | None) -> str:
        """With these words for its packet, if any."""
        places = {
            "subgraph": self.subgraph,
            "engine": self.engine,
            "WQE": self.wqe,
            "NIC": self.nic,
            "QP": self.qp,
            "PC": None if self.pc is None else f"{self.pc:#x} {self.source or ''}".rstrip(),
        }
        named = (f"{name} {value}" for name, value in places.items() if value is not None)
        where = ", ".join(filter(None, [packet, *named]))
        return self.status.name + (f" at {where}" if where else "")


@dataclass(frozen=True)
class Stream:
    """How a stream stands, or stood at the fault."""

    number: int
    state: StreamState
    semaphore: int
    """The packets that it has completed, and so the place of the one that it is in."""
    awaited: int | None = None
    """The stream whose semaphore it waits for."""
    count: int | None = None
    """What that semaphore must reach."""


@dataclass(frozen=True)
class Result:
    state: RunState
    cycles: int
    """From the launch to the interrupt; so far, if the run is not over."""
    fault: Fault | None
    draining: bool
    """An abort has not finished: some work that was outstanding has yet to complete."""


def prepare(address: int, length: int, watchdog_cycles: int = 0) -> list[RegisterWrite]:
    """Names `length` bytes of packets. The watchdog must outlast the longest single WQE."""
    if address % PACKET_ENTRY_BYTES or length % PACKET_ENTRY_BYTES:
        raise ValueError(
            f"a run's address ({address:#x}) and length ({length}) "
            f"must be multiples of {PACKET_ENTRY_BYTES}"
        )
    return [
        *ControlRegisters.RUN_ADDRESS.writes(address),
        *ControlRegisters.RUN_BYTES.writes(length),
        *ControlRegisters.WATCHDOG.writes(watchdog_cycles),
    ]


def launch() -> list[RegisterWrite]:
    return ControlRegisters.LAUNCH.writes(1)


def acknowledge() -> list[RegisterWrite]:
    return ControlRegisters.ACKNOWLEDGE.writes(1)


def abort() -> list[RegisterWrite]:
    """Also lowers the interrupt. The write is answered when the engines have drained.

    If that takes more than ABORT_WAIT_CYCLES, it is answered then, with `Result.draining` set.
    A launch waits for the drain in any case.
    """
    return ControlRegisters.ABORT.writes(1)


async def read_result(block: Block) -> Result:
    state = RunState(await block.read(ControlRegisters.STATE))
    return Result(
        state=state,
        cycles=await block.read(ControlRegisters.CYCLES),
        fault=await _read_fault(block) if state is RunState.FAULTED else None,
        draining=bool(await block.read(ControlRegisters.DRAINING)),
    )


async def read_streams(block: Block) -> list[Stream]:
    """Every stream of the chip. During a run, one may move on between the reads of its words."""
    streams = []
    for number in range(await block.read(ControlRegisters.STREAMS)):
        report = unpack(StreamReport, await block.read(STREAM_REGISTERS[number]))
        state = StreamState(report["state"])
        wait = (report["awaited"], report["count"]) if state is StreamState.AWAITING else ()
        streams.append(Stream(number, state, report["semaphore"], *wait))
    return streams


async def _read_fault(block: Block) -> Fault:
    report = unpack(FaultReport, await block.read(ControlRegisters.FAULT))

    def field(name: str, flag: str) -> int | None:
        return report[name] if report[flag] else None

    return Fault(
        status=Status(report["status"]),
        packet=await block.read(ControlRegisters.PACKET),
        subgraph=field("subgraph", "has_subgraph"),
        engine=field("engine", "has_engine"),
        wqe=field("wqe_or_pc", "has_wqe"),
        nic=field("nic", "has_qp"),
        qp=field("qp", "has_qp"),
        pc=field("wqe_or_pc", "has_pc"),
        stream=field("stream", "has_stream"),
    )
