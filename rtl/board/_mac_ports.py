"""Puts frame FIFOs between a design's NICs and their MACs."""

import math
from typing import Any

from amaranth import ClockDomain, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out, connect, flipped

from rtl.board._frame_fifo import SPARE_BEATS, FrameFifo
from rtl.board._wrapping import forward
from rtl.common._checks import Checks
from rtl.common.buses import Frames
from rtl.spec._board import FIFO_SLACK_BEATS
from rtl.spec.config import NicConfig
from rtl.spec.wire import FRAMING_BYTES, MAX_PACKET_OVERHEAD_BYTES, PAYLOAD_ALIGNMENT

_DROPS = {"rx_bad": Out(1), "rx_overflow": Out(1)}
_CLOCKS = {name: In(1) for name in ("tx_clk", "tx_rst", "rx_clk", "rx_rst")}


class CheckedFrames(Frames):
    """Frames from a MAC, which raises `tuser` with the last beat of one that is bad."""

    def __init__(self, width: int) -> None:
        self.width = width
        members = dict(Frames(width, back_pressure=False).members)
        wiring.Signature.__init__(self, members | {"tuser": Out(1)})


def _frame_beats(config: NicConfig) -> int:
    return math.ceil((config.mtu + MAX_PACKET_OVERHEAD_BYTES) / config.width)


def _pause_levels(config: NicConfig) -> tuple[int, int]:
    """The beats at which the receive FIFO releases the link, and at which it pauses it."""
    release = _frame_beats(config) + FIFO_SLACK_BEATS
    return release, release + FIFO_SLACK_BEATS


def transmit_beats(config: NicConfig) -> int:
    """As few as keep the link busy, since a pause that the NIC sends must wait behind them."""
    return _frame_beats(config) + FIFO_SLACK_BEATS


def receive_beats(config: NicConfig, round_trip_bytes: float) -> int:
    """Enough for all that arrives until a pause acts, even if the NIC took none of it."""
    width = config.width
    # A frame takes whole beats, so one that just spills into a second costs most.
    expansion = max(1, 2 * width / (width + PAYLOAD_ALIGNMENT + FRAMING_BYTES))
    # At each end, the NIC finishes a frame and the transmit FIFO empties.
    queued = 2 * (_frame_beats(config) + transmit_beats(config))
    needed = _pause_levels(config)[1] + queued + math.ceil(expansion * round_trip_bytes / width)
    return (1 << (needed + SPARE_BEATS - 1).bit_length()) - SPARE_BEATS


class WithMacPorts(wiring.Component):
    """`block`, which is a chip or a NIC, with bad frames dropped before they reach it.

    With `round_trip_bytes`, which is what the link carries while a pause goes out and acts, each
    link also crosses to its MAC's clocks, and `block` must have been made with `pause_input`.
    """

    def __init__(
        self, block: Any, config: NicConfig, *, round_trip_bytes: float | None = None
    ) -> None:
        self._block, self._config = block, config
        self._round_trip_bytes = round_trip_bytes
        mac = _DROPS if round_trip_bytes is None else _CLOCKS | _DROPS
        changed = {"rx": In(CheckedFrames(config.width)), "mac": Out(wiring.Signature(mac))}

        def link(members: Any) -> dict[str, Any]:
            return {name: each for name, each in members.items() if name != "rx_pause"} | changed

        members = dict(block.signature.members)
        if nics := members.get("nic"):
            outer = wiring.Signature(link(nics.signature.members))
            super().__init__(members | {"nic": Out(outer).array(*nics.dimensions)})
        else:
            super().__init__(link(members))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.block = block = self._block
        links = [(block, self)]
        if "nic" in self.signature.members:
            forward(m, block, self, but=["nic"])
            links = zip(block.nic, self.nic, strict=True)
        for index, (inside, outside) in enumerate(links):
            forward(m, inside, outside, but=["tx", "rx", "rx_pause"])
            m.submodules[f"fifos{index}"] = fifos = Module()
            if self._round_trip_bytes is None:
                connect(fifos, inside.tx, flipped(outside.tx))
                _ = self._receive(fifos, inside, outside, transmit_beats(self._config), "sync")
            else:
                self._cross(fifos, platform, inside, outside, self._round_trip_bytes)
        return m

    def _cross(
        self, m: Module, platform: object, inside: Any, outside: Any, round_trip_bytes: float
    ) -> None:
        config, mac = self._config, outside.mac
        # Unless they are local, Amaranth renames those of several NICs, and loses one on the way.
        m.domains.mac_tx = mac_tx = ClockDomain(local=True)
        m.domains.mac_rx = mac_rx = ClockDomain(local=True)
        m.d.comb += [mac_tx.clk.eq(mac.tx_clk), mac_tx.rst.eq(mac.tx_rst)]
        m.d.comb += [mac_rx.clk.eq(mac.rx_clk), mac_rx.rst.eq(mac.rx_rst)]

        m.submodules.transmit = transmit = FrameFifo(
            config.width, capacity=transmit_beats(config), lossy=False, reader="mac_tx"
        )
        connect(m, inside.tx, transmit.i)
        connect(m, transmit.o, flipped(outside.tx))

        capacity = receive_beats(config, round_trip_bytes)
        level = self._receive(m, inside, outside, capacity, "mac_rx").level
        release, pause = _pause_levels(config)
        congested = Signal()
        m.d.mac_rx += congested.eq((level >= pause) | congested & (level > release))
        m.submodules.congested = FFSynchronizer(congested, inside.rx_pause)

        checks = Checks(m, platform, domain="mac_rx")
        before, was_congested = checks.past(level), checks.past(congested)
        checks.guarantee("a FIFO that fills pauses the link", congested, when=before >= pause)
        checks.guarantee("a FIFO that drains releases the link", ~congested, when=before <= release)
        checks.cover("frames go on arriving under a pause", congested & outside.rx.tvalid)
        checks.cover("a pause lasts while the FIFO drains", congested & (before < pause))
        checks.cover("a pause ends", was_congested & ~congested)

    def _receive(
        self, m: Module, inside: Any, outside: Any, capacity: int, domain: str
    ) -> FrameFifo:
        m.submodules.receive = fifo = FrameFifo(
            self._config.width, capacity=capacity, lossy=True, writer=domain
        )
        for name in inside.rx.signature.members:
            m.d.comb += getattr(fifo.i, name).eq(getattr(outside.rx, name))
            m.d.comb += getattr(inside.rx, name).eq(getattr(fifo.o, name))
        m.d.comb += [
            fifo.error.eq(outside.rx.tuser),
            fifo.o.tready.eq(1),
            outside.mac.rx_bad.eq(fifo.bad),
            outside.mac.rx_overflow.eq(fifo.overflow),
        ]
        return fifo
