"""All of a board's logic that needs no LiteX: the chip, its FIFOs, the host's link, and LEDs."""

from collections.abc import Mapping
from typing import Any

from amaranth import ClockDomain, ClockSignal, DomainRenamer, Module, ResetSignal, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer, PulseSynchronizer
from amaranth.lib.wiring import In, Out, connect, flipped

from rtl.board._decoder import CsrBus, Decoder, DramPort
from rtl.board._gearbox import ToBeats, ToBytes
from rtl.board._link import HostLink
from rtl.board._mac_ports import CheckedFrames, WithMacPorts
from rtl.board._memory_guard import MemoryGuard
from rtl.chip.merged import MergedChip
from rtl.common._checks import Checks
from rtl.common.buses import Axi, Frames
from rtl.common.register_file import RegisterFile
from rtl.spec._board import BOARD_IDENTITY, BoardRegisters, EthernetStatus
from rtl.spec.config import ChipConfig
from rtl.spec.registers import Register

LEDS = ("alive", "dram_ready", "link_up", "traffic", "dropped", "ended")
_GIGABIT = 2
_RESET_CYCLES = 1024  # long enough for the DRAM to finish what the chip had asked of it
_FLASH_BIT = 22  # of the cycle counter: about 50 ms
_HEARTBEAT_BIT = 25


class BoardCore(wiring.Component):
    """`constants` are the values of those `BoardRegisters` that describe the DRAM.

    `chip_reset` must reset whatever serves `memory`, but not the DRAM's controller. `eth_clk`
    clocks `tx`, `rx` and `eth_status`.
    """

    def __init__(
        self, config: ChipConfig, constants: Mapping[Register, int], *, round_trip_bytes: float
    ) -> None:
        if config.nics != 1:
            raise ValueError(f"a board has one NIC, not {config.nics}")
        self._constants = {
            BoardRegisters.IDENTITY: BOARD_IDENTITY,
            BoardRegisters.CLOCK_HZ: config.clock_hz,
            **constants,
        }
        self._chip = WithMacPorts(
            MergedChip(config, pause_input=True), config.nic, round_trip_bytes=round_trip_bytes
        )
        self._width = len(self._chip.memory.write.w.p.strb)
        super().__init__(
            {
                "uart_rx": In(stream.Signature(8, always_ready=True)),
                "uart_tx": Out(stream.Signature(8)),
                "memory": Out(Axi(self._width)),
                "host_memory": Out(DramPort(self._width)),
                "csr": Out(CsrBus()),
                "chip_reset": Out(1),
                "eth_clk": In(1),
                "eth_rst": In(1),
                "eth_status": In(EthernetStatus),
                "tx": Out(Frames(1)),
                "rx": In(CheckedFrames(1)),
                "led": Out(wiring.Signature({name: Out(1) for name in LEDS})),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        chip = self._chip
        size = self._constants[BoardRegisters.MEMORY_BYTES]
        m.submodules.link = link = HostLink()
        m.submodules.decoder = decoder = Decoder(memory_bytes=size, memory_width=self._width)
        m.submodules.registers = registers = RegisterFile(BoardRegisters)
        guard = MemoryGuard(self._width, size=size)
        self._add_chip_domain(m, registers)
        m.submodules.chip = DomainRenamer("chip")(chip)
        m.submodules.guard = DomainRenamer("chip")(guard)

        connect(m, flipped(self.uart_rx), link.rx)
        connect(m, link.tx, flipped(self.uart_tx))
        connect(m, link.bus, decoder.bus)
        connect(m, decoder.memory, flipped(self.host_memory))
        connect(m, decoder.chip, chip.host)
        connect(m, decoder.board, registers.bus)
        connect(m, decoder.dram, flipped(self.csr))
        connect(m, chip.memory, guard.i)
        connect(m, guard.o, flipped(self.memory))
        self._connect_mac(m)
        m.d.comb += guard.ready.eq(registers[BoardRegisters.DRAM_READY])
        m.d.comb += [registers[name].eq(value) for name, value in self._constants.items()]
        self._report(m, registers, link.lost)
        self._check(Checks(m, platform), registers)
        return m

    def _check(self, checks: Checks, registers: RegisterFile) -> None:
        host = self._chip.host
        checks.guarantee(
            "the host reaches the chip only when it is out of reset",
            ~(host.aw.valid | host.w.valid | host.ar.valid),
            when=self.chip_reset,
        )
        checks.guarantee(
            "RESET_CHIP is answered only when the reset is over",
            ~registers.bus.response_valid,
            when=self.chip_reset,
        )
        checks.cover("the host resets the chip", registers.written(BoardRegisters.RESET_CHIP))

    def _add_chip_domain(self, m: Module, registers: RegisterFile) -> None:
        left = Signal(range(_RESET_CYCLES))
        resetting = Signal(init=1, reset_less=True)
        with m.If(registers.written(BoardRegisters.RESET_CHIP) | left.any()):
            m.d.sync += left.eq(left - 1)  # from 0, it wraps to its largest
        m.d.sync += resetting.eq(ResetSignal() | left.any())
        m.domains.chip = domain = ClockDomain()
        m.d.comb += [
            domain.clk.eq(ClockSignal()),
            domain.rst.eq(resetting),
            self.chip_reset.eq(resetting),
            registers.busy.eq(resetting),
        ]

    def _connect_mac(self, m: Module) -> None:
        (nic,) = self._chip.nic
        m.domains.eth = eth = ClockDomain()
        m.d.comb += [clk.eq(self.eth_clk) for clk in (eth.clk, nic.mac.tx_clk, nic.mac.rx_clk)]
        m.d.comb += [rst.eq(self.eth_rst) for rst in (eth.rst, nic.mac.tx_rst, nic.mac.rx_rst)]
        to_bytes, to_beats = ToBytes(len(nic.tx.tkeep)), ToBeats(len(nic.rx.tkeep))
        m.submodules.to_bytes = DomainRenamer("eth")(to_bytes)
        m.submodules.to_beats = DomainRenamer("eth")(to_beats)
        connect(m, nic.tx, to_bytes.i)
        connect(m, to_bytes.o, flipped(self.tx))
        connect(m, flipped(self.rx), to_beats.i)
        connect(m, to_beats.o, nic.rx)

    def _report(self, m: Module, registers: RegisterFile, lost_request: Value) -> None:
        (nic,) = self._chip.nic

        def crossed(name: str, pulse: Value) -> Value:
            crossing: Any = PulseSynchronizer("eth", "sync")
            m.submodules[name] = crossing
            m.d.comb += crossing.i.eq(pulse)
            return crossing.o

        bad, overflow = crossed("bad", nic.mac.rx_bad), crossed("overflow", nic.mac.rx_overflow)
        arrived = crossed("arrived", nic.rx.tvalid & nic.rx.tlast)
        for counter, event in {
            BoardRegisters.CYCLES: 1,
            BoardRegisters.BAD_FRAMES: bad,
            BoardRegisters.OVERFLOWS: overflow,
            BoardRegisters.LOST_REQUESTS: lost_request,
        }.items():
            m.d.sync += registers[counter].eq(registers[counter] + event)  # it wraps
        ethernet, cycles = registers[BoardRegisters.ETHERNET], registers[BoardRegisters.CYCLES]
        m.submodules.ethernet = FFSynchronizer(self.eth_status, ethernet)

        m.d.sync += [
            self.led.alive.eq(cycles[_HEARTBEAT_BIT]),
            self.led.dram_ready.eq(registers[BoardRegisters.DRAM_READY]),
            self.led.link_up.eq(ethernet.up & (ethernet.speed == _GIGABIT)),
            self.led.ended.eq(self._chip.irq),
        ]
        _flash(m, self.led.traffic, arrived, cycles)
        _flash(m, self.led.dropped, bad | overflow, cycles)


def _flash(m: Module, led: Signal, event: Value, cycles: Any) -> None:
    """Lights `led` for long enough to be seen."""
    pending = Signal(name=f"{led.name}_pending")
    with m.If(cycles[:_FLASH_BIT] == 0):
        m.d.sync += [led.eq(pending), pending.eq(0)]
    with m.If(event):
        m.d.sync += pending.eq(1)
