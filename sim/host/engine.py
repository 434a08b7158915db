"""Looks inside a message engine, and replaces its firmware."""

from dataclasses import dataclass

from rtl.spec.config import MAX_WINDOW, ChipConfig
from rtl.spec.engine_registers import COUNTERS, CoreCommand, EngineRegisters, QueuedSubgraph
from rtl.spec.firmware import (
    AWAITED,
    REGION_BYTES,
    SLOT_BYTES,
    STATE_OFFSET,
    Hold,
    Region,
    SubgraphState,
    region_ram_bytes,
)
from rtl.spec.layout import size_in_bytes, unpack
from rtl.spec.packet import STREAM_SHIFT
from rtl.spec.registers import WORD_BYTES, RegisterWrite
from rtl.spec.wqe import Opcode
from sim.host.bus import Block

_REASONS = {
    Hold.NONE: "waits for the core",
    Hold.ADMISSION: "waits for a slot and credits",
    Hold.FETCH: "waits for its WQEs to be fetched",
    Hold.WINDOW: "is held by its window",
    Hold.WQE_SYNC: "is held by wqe_sync",
    Hold.SYNC: "is held by sync",
    Hold.RX_SYNC: "is held by rx_sync",
    Hold.FENCE: "is held by a fence",
    Hold.WAIT: "is held by a WAIT",
    Hold.NMC_ROOM: "waits for room in the NMC",
    Hold.FINISHING: "has issued all its WQEs",
    Hold.FAILED: "has failed",
}


@dataclass(frozen=True)
class InFlight:
    index: int
    opcode: Opcode | None
    """None if the WQE has no valid one."""

    def __str__(self) -> str:
        return f"WQE {self.index}" + (f" ({self.opcode.name})" if self.opcode else "")


@dataclass(frozen=True)
class Waiting:
    """Where a subgraph stands."""

    packet: int
    """The packet's place in its stream."""
    subgraph: int
    wqe: int
    """The first WQE that has not issued."""
    reason: Hold
    oldest: InFlight | None = None
    """The oldest WQE in flight."""
    awaited: InFlight | None = None
    """The WQE that it waits for, if that is one in particular."""
    stream: int = 0

    def __str__(self) -> str:
        text = f"packet {self.packet}, subgraph {self.subgraph} {_REASONS[self.reason]}"
        if self.stream:
            text = f"stream {self.stream}, {text}"
        if self.reason not in (Hold.ADMISSION, Hold.FINISHING, Hold.FAILED):
            text += f" at WQE {self.wqe}"
        if self.awaited:
            text += f", waiting for {self.awaited}"
        if self.oldest and self.oldest != self.awaited:
            text += f"; the oldest in flight is {self.oldest}"
        return text


async def read_waiting(block: Block, config: ChipConfig) -> list[Waiting]:
    """Every subgraph that the engine holds, in order. Halts the core meanwhile, and resumes it."""
    await block.apply(halt())
    newest = await block.read(EngineRegisters.PACKET)
    live = await block.read(EngineRegisters.LIVE_SLOTS)
    queued = unpack(QueuedSubgraph, await block.read(EngineRegisters.QUEUED))
    found = [
        waiting
        for slot in range(config.engine.subgraph_slots)
        if live >> slot & 1 and (waiting := await _read_slot(block, newest, slot))
    ]
    if queued["valid"]:
        stream, packet, subgraph = await _locate(block, newest, queued["number"])
        found.append(Waiting(packet, subgraph, 0, Hold.ADMISSION, stream=stream))
    await block.apply(resume())
    return sorted(found, key=lambda waiting: (waiting.stream, waiting.subgraph))


async def _locate(block: Block, newest: int, number: int) -> tuple[int, int, int]:
    """The stream, packet and place of a subgraph's `number`. `newest` is the register PACKET."""
    stream, subgraph = divmod(number, 1 << STREAM_SHIFT)
    newest_stream, packet = divmod(newest, 1 << STREAM_SHIFT)
    if stream != newest_stream:
        packets = await block.read(EngineRegisters.STREAM_PACKETS)
        packet = packets >> 8 * WORD_BYTES * stream & (1 << STREAM_SHIFT) - 1
    return stream, packet, subgraph


async def _read_slot(block: Block, newest: int, slot: int) -> Waiting | None:
    """Gives nothing if the slot's state makes no sense, as other firmware may leave it."""
    base = Region.DATA * REGION_BYTES + slot * SLOT_BYTES
    raw = await read_ram(block, base + STATE_OFFSET, size_in_bytes(SubgraphState))
    state = unpack(SubgraphState, int.from_bytes(raw, "little"))
    if state["held"] not in _REASONS:
        return None
    issued = state["next"]
    marks = await read_ram(block, base, min(issued, MAX_WINDOW))
    opcodes = {opcode.value: opcode for opcode in Opcode}
    oldest = awaited = None
    for index in range(issued - len(marks), issued):
        if mark := marks[index % MAX_WINDOW]:
            wqe = InFlight(index, opcodes.get(mark & ~AWAITED))
            oldest = oldest or wqe
            awaited = wqe if mark & AWAITED else awaited
    stream, packet, subgraph = await _locate(block, newest, state["number"])
    return Waiting(packet, subgraph, issued, Hold(state["held"]), oldest, awaited, stream)


async def read_counters(block: Block) -> dict[str, int]:
    """Totals since reset. Read them between runs, as each takes two accesses."""
    return {counter.name.lower(): await block.read(counter) for counter in COUNTERS}


async def read_ram(block: Block, address: int, length: int) -> bytes:
    """Reads the firmware's code or data, from a word-aligned address as the core sees it."""
    words = []
    for at in range(address, address + length, WORD_BYTES):
        await block.apply(EngineRegisters.RAM_READ.writes(at))
        words.append(await block.read(EngineRegisters.RAM_DATA))
    return b"".join(word.to_bytes(WORD_BYTES, "little") for word in words)[:length]


def halt() -> list[RegisterWrite]:
    return EngineRegisters.CORE.writes(CoreCommand.HALT)


def resume() -> list[RegisterWrite]:
    return EngineRegisters.CORE.writes(CoreCommand.RESUME)


def load_firmware(config: ChipConfig, code: bytes, data: bytes = b"") -> list[RegisterWrite]:
    """Starts other firmware on an idle engine. It stays, through resets, until it is replaced."""
    writes = halt()
    limit = region_ram_bytes(config.engine)
    for region, image in ((Region.CODE, code), (Region.DATA, data)):
        if len(image) > limit:
            raise ValueError(f"{len(image)} bytes of {region.name.lower()} do not fit in {limit}")
        for offset in range(0, len(image), WORD_BYTES):
            writes += EngineRegisters.RAM_WRITE.writes(
                address=region * REGION_BYTES + offset,
                word=int.from_bytes(image[offset : offset + WORD_BYTES], "little"),
            )
    return writes + EngineRegisters.CORE.writes(CoreCommand.RESTART)
