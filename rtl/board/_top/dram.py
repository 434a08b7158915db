"""LiteDRAM, with a port for the chip, a port for the host, and the registers that start it."""

# Migen makes a module's `comb`, `sync` and `specials` on first use, which no checker can follow.
# pyright: reportOperatorIssue=false, reportCallIssue=false

from typing import Any

from litedram.core import ControllerSettings, LiteDRAMCore
from litedram.frontend.axi import LiteDRAMAXI2NativeR, LiteDRAMAXI2NativeW, LiteDRAMAXIPort
from litedram.init import get_sdram_phy_init_sequence
from litedram.phy import ECP5DDRPHY
from litex.gen import LiteXModule
from litex.soc.interconnect import csr_bus, stream
from migen import If, Module, ResetInserter, Signal

from rtl.spec._board import BoardRegisters, DramPhases, DramRegisters
from rtl.spec.registers import Register

_TURN_CYCLES = 64
"""How long reads may keep writes waiting, and writes reads. Each turn idles the data pins."""
_READ_BEATS, _WRITE_BEATS = 32, 16
_MODE_REGISTERS = (
    *(BoardRegisters.DRAM_MR0, BoardRegisters.DRAM_MR1),
    *(BoardRegisters.DRAM_MR2, BoardRegisters.DRAM_MR3),
)


class Dram(LiteXModule):
    """`axi_reset` resets `axi` alone, so that the DRAM keeps its contents."""

    def __init__(self, pads: Any, chip: Any, clock_hz: int) -> None:
        self.phy = phy = ECP5DDRPHY(pads, sys_clk_freq=clock_hz)
        module = chip(clock_hz, "1:2")
        self.core = core = LiteDRAMCore(
            phy,
            module.geom_settings,
            module.timing_settings,
            clock_hz,
            controller_settings=ControllerSettings(read_time=_TURN_CYCLES, write_time=_TURN_CYCLES),
        )
        self.host = host = core.crossbar.get_port()
        self.csr = csr_bus.Interface(data_width=32)
        self.bank = csr_bus.CSRBank(self._registers(), bus=self.csr, ordering="little")

        size = host.data_width // 8 << host.address_width
        self.constants = {BoardRegisters.MEMORY_BYTES: size} | self._start_up_words(module)
        self.axi = LiteDRAMAXIPort(data_width=host.data_width, address_width=size.bit_length() - 1)
        self.axi_reset = Signal()
        # With a port each, reads and writes can open their rows while the other has the pins.
        self._serve(LiteDRAMAXI2NativeR, _READ_BEATS)
        self._serve(LiteDRAMAXI2NativeW, _WRITE_BEATS)

    def _serve(self, half: Any, beats: int) -> None:
        inner = self.core.crossbar.get_port()
        outer = type(inner)("both", inner.address_width, inner.data_width)
        front = ResetInserter()(Module())
        front.submodules.axi = axi = half(self.axi, outer, beats, base_address=0)
        front.submodules.commands = commands = stream.Buffer(inner.cmd.description, pipe_ready=True)
        self.submodules += front
        self.comb += [
            front.reset.eq(self.axi_reset),
            axi.cmd_grant.eq(1),
            outer.cmd.connect(commands.sink),
            commands.source.connect(inner.cmd),
            outer.wdata.connect(inner.wdata),
            inner.rdata.connect(outer.rdata),
            # The controller still carries out the writes that it has accepted, whose data is gone.
            If(self.axi_reset, inner.wdata.we.eq(0)),
        ]

    def _registers(self) -> list[Any]:
        """LiteDRAM's registers, checked against the addresses at which the driver expects them."""
        found = [*self.core.dfii.get_csrs(sort=True), *self.phy.get_csrs(sort=True)]
        words = [-(-register.size // 32) for register in found]
        expected = [len(each.addresses) for each in DramRegisters.registers()]
        if words != expected:
            raise ValueError(f"LiteDRAM's registers have {words} words, not {expected}")
        return found

    def _start_up_words(self, module: Any) -> dict[Register, int]:
        settings = self.phy.settings
        steps, _ = get_sdram_phy_init_sequence(settings, module.timing_settings)
        words = {
            _MODE_REGISTERS[bank]: word
            for title, word, bank, *_ in steps
            if title.startswith("Load Mode Register")
        }
        phases = DramPhases.const({"read": settings.rdphase, "write": settings.wrphase})
        return words | {BoardRegisters.DRAM_PHASES: phases.as_bits()}
