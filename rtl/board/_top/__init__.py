"""A board's top module, which joins `BoardCore` to LiteX's UART, LiteEth, LiteDRAM and the pins.

It is written in Migen, as they are. `BoardCore` is in Amaranth, and enters as a Verilog module.
"""

# Migen makes a module's `comb`, `sync` and `specials` on first use, which no checker can follow.
# pyright: reportOperatorIssue=false

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from liteeth.mac.core import LiteEthMACCore
from liteeth.phy.ecp5rgmii import LiteEthPHYRGMII
from litex.build.generic_platform import IOStandard
from litex.build.lattice import LatticeECP5Platform
from litex.build.lattice.common import LatticeECP5Tristate
from litex.gen import LiteXModule
from litex.soc.cores.uart import RS232PHY
from migen import Cat, ClockDomainsRenamer, ClockSignal, Instance, ResetSignal, Signal
from migen.fhdl.specials import Tristate

from rtl.board._core import BoardCore
from rtl.board._description import Board
from rtl.board._top.clocks import Clocks
from rtl.board._top.dram import Dram
from rtl.export.ports import standard_ports
from rtl.spec._board import BAUD
from rtl.spec.config import ChipConfig

TOP_MODULE, CORE_MODULE = "mtia_board", "mtia_board_core"
RGMII_HZ = 125_000_000
_ROUND_TRIP_BYTES = 1000
"""8 us of a gigabit link, for two PHYs, two MACs and 100 m of cable, there and back."""
_MAC_FIFO_BYTES = 16
_STREAM = ("valid", "data", "last")
_BURST = ("id", "addr", "len", "size", "burst")
_AXI = {
    "ar": _BURST,
    "aw": _BURST,
    "r": ("id", "data", "resp", "last"),
    "w": ("data", "strb", "last"),
    "b": ("id", "resp"),
}


@dataclass(frozen=True)
class Design:
    top: str
    """The Verilog of `TOP_MODULE`."""
    core: BoardCore
    """Yet to be converted, as `CORE_MODULE`."""
    constraints: str
    """Every pin and both input clocks, as an LPF file."""
    device: tuple[str, ...]
    """The arguments that name the FPGA to nextpnr."""


def design(
    board: Board, config: ChipConfig, *, baud: int = BAUD, for_verilator: bool = False
) -> Design:
    """Verilator misreads combinational blocks that set several signals, so it gets one for each."""
    platform = LatticeECP5Platform(board.device, list(board.pins), toolchain="trellis")
    top = _Top(platform, board, config, baud)
    output = platform.get_verilog(
        top.get_fragment(),
        name=TOP_MODULE,
        regular_comb=not for_verilator,
        special_overrides={Tristate: LatticeECP5Tristate},  # the default declares no `inout`
    )
    ports, _ = platform.resolve_signals(output.ns)
    clocks = {"oscillator": board.oscillator_hz, "eth_clocks_rx": RGMII_HZ}
    lines = [f'FREQUENCY PORT "{port}" {hz / 1e6:g} MHz;' for port, hz in clocks.items()]
    tools: Any = platform.toolchain
    family, size, speed, package = tools.nextpnr_ecp5_parse_device(board.device)
    architecture = tools.nextpnr_ecp5_architectures[f"{family}-{size}"]
    return Design(
        # The comments have the date, which would make every build differ from the last.
        top=re.sub(r"^//.*\n", "", output.main_source, flags=re.MULTILINE),
        core=top.board_core,
        constraints="\n".join([*lines, *_pin_constraints(ports), ""]),
        device=(f"--{architecture}", "--speed", speed, "--package", package),
    )


def _pin_constraints(ports: Any) -> Iterator[str]:
    for port, sites, settings, _ in ports:
        words = [f"IO_TYPE={s.name}" if isinstance(s, IOStandard) else s.misc for s in settings]
        for bit, site in enumerate(sites):
            name = f"{port}[{bit}]" if len(sites) > 1 else port
            yield f'LOCATE COMP "{name}" SITE "{site}";'
            yield f'IOBUF PORT "{name}" {" ".join(words)};'


class _Top(LiteXModule):
    def __init__(self, platform: Any, board: Board, config: ChipConfig, baud: int) -> None:
        self.dram = dram = Dram(platform.request("ddram"), board.dram, config.clock_hz)
        oscillator = platform.request("oscillator")
        self.clocks = Clocks(oscillator, board.oscillator_hz, config.clock_hz, dram.phy.init)
        self.board_core = BoardCore(config, dram.constants, round_trip_bytes=_ROUND_TRIP_BYTES)
        wires = {
            **self._uart(platform.request("serial"), config.clock_hz, baud),
            **self._ethernet(platform, board),
            **self._chip_memory(),
            **self._host_memory(),
            **self._leds(platform.request("leds"), board),
        }
        connections = {"i_clk": ClockSignal(), "i_rst": ResetSignal()}
        for port in standard_ports(self.board_core):
            if port.is_input:
                connections[f"i_{port.name}"] = wires.pop(port.name)
                continue
            # A wire as wide as the port, as LiteX's own signals may be narrower.
            output = Signal(len(cast(Any, port.value)), name=port.name)
            connections[f"o_{port.name}"] = output
            if port.name in wires:
                self.comb += wires.pop(port.name).eq(output)
        if wires:
            raise ValueError(f"{CORE_MODULE} has no port {', '.join(wires)}")
        self.specials += Instance(CORE_MODULE, name="core", **connections)

    def _uart(self, pads: Any, clock_hz: int, baud: int) -> dict[str, Any]:
        self.uart = uart = RS232PHY(pads, clock_hz, baud)
        return {
            "uart_rx_valid": uart.source.valid,
            "uart_rx_payload": uart.source.data,
            "uart_tx_valid": uart.sink.valid,
            "uart_tx_ready": uart.sink.ready,
            "uart_tx_payload": uart.sink.data,
        }

    def _ethernet(self, platform: Any, board: Board) -> dict[str, Any]:
        self.eth_phy = phy = LiteEthPHYRGMII(
            platform.request("eth_clocks"),
            platform.request("eth"),
            tx_delay=board.rgmii_tx_delay_ns * 1e-9,
            rx_delay=board.rgmii_rx_delay_ns * 1e-9,
        )
        # The MAC's own crossing holds no whole frame, and a frame that runs dry is lost. So all of
        # the MAC runs on the PHY's clock, and the core's frame FIFOs do the crossing.
        self.mac = mac = ClockDomainsRenamer("eth_rx")(
            LiteEthMACCore(
                phy,
                dw=8,
                tx_cdc_depth=_MAC_FIFO_BYTES,
                rx_cdc_depth=_MAC_FIFO_BYTES,
                tx_cdc_buffered=True,
                rx_cdc_buffered=True,
            )
        )
        self.comb += mac.source.ready.eq(1)
        # A MAC of 8 bits does not derive `last_be`, and without it would pass every FCS as good.
        self.comb += [stream.last_be.eq(stream.last) for stream in (mac.sink, phy.source)]
        status = phy.rx.inband_status.fields
        return {
            "eth_clk": ClockSignal("eth_rx"),
            "eth_rst": ResetSignal("eth_rx"),
            "eth_status": Cat(status.link_status, status.clock_speed, status.duplex_status),
            "m_axis_tx_tready": mac.sink.ready,
            "s_axis_rx_tkeep": 1,
            "s_axis_rx_tuser": mac.source.error,
            **{f"m_axis_tx_t{name}": getattr(mac.sink, name) for name in _STREAM},
            **{f"s_axis_rx_t{name}": getattr(mac.source, name) for name in _STREAM},
        }

    def _chip_memory(self) -> dict[str, Any]:
        wires = {"chip_reset": self.dram.axi_reset}
        for channel, fields in _AXI.items():
            endpoint = getattr(self.dram.axi, channel)
            for field in ("valid", "ready", *fields):
                wires[f"m_axi_memory_{channel}{field}"] = getattr(endpoint, field)
        return wires

    def _host_memory(self) -> dict[str, Any]:
        port, csr = self.dram.host, self.dram.csr
        return {
            "host_memory_valid": port.cmd.valid,
            "host_memory_ready": port.cmd.ready,
            "host_memory_write": port.cmd.we,
            "host_memory_beat": port.cmd.addr,
            "host_memory_write_data": port.wdata.data,
            "host_memory_write_mask": port.wdata.we,
            "host_memory_read_data": port.rdata.data,
            "host_memory_done": port.wdata.ready | port.rdata.valid,
            "csr_index": csr.adr,
            "csr_write": csr.we,
            "csr_write_data": csr.dat_w,
            "csr_read_data": csr.dat_r,
        }

    def _leds(self, pads: Signal, board: Board) -> dict[str, Any]:
        lit = [Signal(name=f"lit{pin}") for pin in range(len(pads))]
        self.comb += pads.eq(~Cat(lit))
        return {f"led_{name}": lit[pin] for name, pin in board.leds.items()}
