"""Puts firmware on a chip's engines, and finds where in it their cores stand."""

from dataclasses import replace

from rtl.spec.config import ChipConfig
from rtl.spec.engine_registers import EngineRegisters, QueuedSubgraph
from rtl.spec.layout import unpack
from rtl.spec.registers import WORD_BYTES, RegisterWrite, engine_base, relocate
from sim.host import engine
from sim.host._firmware.build import standard_firmware
from sim.host._firmware.executable import Executable
from sim.host.bus import Block, Bus
from sim.host.control import Fault


def firmware_writes(config: ChipConfig, firmware: Executable) -> list[RegisterWrite]:
    writes = engine.load_firmware(config, firmware.code, firmware.data)
    return [write for n in range(config.engines) for write in relocate(engine_base(n), writes)]


async def with_source(
    bus: Bus, config: ChipConfig, fault: Fault, firmware: Executable | None
) -> Fault:
    """Says where a fault's PC is in `firmware`, or else in the standard one.

    A host may have loaded any code by itself, so nothing is said unless the engine holds just that.
    """
    if fault.pc is None or fault.engine is None:
        return fault
    firmware, block = firmware or standard_firmware(config), Block(bus, engine_base(fault.engine))
    for at in range(0, len(firmware.code), WORD_BYTES):
        expected = firmware.code[at : at + WORD_BYTES]
        if await engine.read_ram(block, at, len(expected)) != expected:
            return fault
    return replace(fault, source=firmware.describe(fault.pc))


async def read_busy_cores(bus: Bus, config: ChipConfig) -> dict[int, int]:
    """The PC of each engine that holds a subgraph or has one waiting."""
    found = {}
    for number in range(config.engines):
        block = Block(bus, engine_base(number))
        await block.apply(engine.halt())
        queued = unpack(QueuedSubgraph, await block.read(EngineRegisters.QUEUED))
        if queued["valid"] or await block.read(EngineRegisters.LIVE_SLOTS):
            found[number] = await block.read(EngineRegisters.PC)
        await block.apply(engine.resume())
    return found
