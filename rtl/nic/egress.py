"""The transmit port, which RoCE packets share with PFC frames and ARP replies."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.buses import Frames
from rtl.common.streams import SkidBuffer, fires
from rtl.nic import headers
from rtl.nic._conditions import stalls, within_frame
from rtl.nic.headers import ARP_FRAME, MIN_FRAME_BYTES, PFC_FRAME, swap_bytes
from rtl.nic.pipeline import lanes_through
from rtl.nic.records import Port, Records, counts


class Neighbour(data.Struct):
    """Who has asked for our address."""

    mac: 48
    ip: 32


class Egress(wiring.Component):
    """Between frames, sends a PFC frame if one waits, else an ARP reply, else a RoCE packet.

    `paused` holds back only the packets. Every output to the link is a register.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._width = width = records.config.width
        super().__init__(
            {
                "port": In(Port),
                "priority": In(3),
                "paused": In(1),
                "pause": In(stream.Signature(16)),
                "arp": In(stream.Signature(Neighbour)),
                "packets": In(stream.Signature(records.frame_beat)),
                "tx": Out(Frames(width)),
                "counts": Out(counts("tx_busy_cycles", "arp_replies_sent")),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        width, tx = self._width, self.tx
        m.submodules.out = out = SkidBuffer(
            data.StructLayout({"data": 8 * width, "keep": width, "last": 1})
        )
        m.d.comb += [
            tx.tvalid.eq(out.o.valid),
            tx.tdata.eq(out.o.p.data),
            tx.tkeep.eq(out.o.p.keep),
            tx.tlast.eq(out.o.p.last),
            out.o.ready.eq(tx.tready),
            self.counts.tx_busy_cycles.eq(tx.tvalid),
            self.counts.arp_replies_sent.eq(fires(self.arp)),
        ]

        beat = Signal(self._records.frame_beat)
        m.d.comb += [
            out.i.p.data.eq(beat.data),
            out.i.p.last.eq(beat.last),
            out.i.p.keep.eq(Mux(beat.last, lanes_through(beat.last_lane, width), -1)),
        ]
        short_frames = {
            "pause": (self.pause, self._pause_frame(m)),
            "arp": (self.arp, self._arp_frame(m)),
        }
        in_packet = Signal()
        with m.FSM():
            with m.State("packets"):
                m.d.comb += beat.eq(self.packets.p)
                with m.If(~in_packet & self.pause.valid):
                    m.next = "pause"
                with m.Elif(~in_packet & self.arp.valid):
                    m.next = "arp"
                with m.Elif(in_packet | ~self.paused):
                    m.d.comb += [
                        out.i.valid.eq(self.packets.valid),
                        self.packets.ready.eq(out.i.ready),
                    ]
                    with m.If(fires(self.packets)):
                        m.d.sync += in_packet.eq(~beat.last)
            for state, (request, frame) in short_frames.items():
                with m.State(state):
                    self._send_short_frame(m, frame, beat, out.i)
                    with m.If(out.i.ready & beat.last):
                        m.d.comb += request.ready.eq(1)
                        m.next = "packets"
        self._check(Checks(m, platform), out.i)
        return m

    def _send_short_frame(self, m: Module, frame: Any, beat: Any, out: Any) -> None:
        width = self._width
        last_beat, last_lane = divmod(MIN_FRAME_BYTES - 1, width)
        index = Signal(range(max(last_beat + 1, 2)))
        m.d.comb += [
            out.valid.eq(1),
            beat.last.eq(index == last_beat),
            beat.last_lane.eq(last_lane),
        ]
        with m.Switch(index):
            for number, start in enumerate(range(0, len(frame), 8 * width)):
                with m.Case(number):
                    m.d.comb += beat.data.eq(frame[start : start + 8 * width])
        with m.If(out.ready):
            m.d.sync += index.eq(Mux(beat.last, 0, index + 1))

    def _pause_frame(self, m: Module) -> Any:
        frame = Signal(PFC_FRAME)
        times = (Mux(self.priority == n, self.pause.p, 0) for n in reversed(range(8)))
        m.d.comb += [
            frame.ethernet.destination.eq(headers.PFC_MAC),
            frame.ethernet.source.eq(self.port.mac),
            frame.ethernet.type.eq(headers.ETHERTYPE_MAC_CONTROL),
            frame.opcode.eq(headers.PFC_OPCODE),
            frame.enabled.eq(1 << self.priority),
            frame.times_from_last.eq(Cat(times)),
        ]
        return swap_bytes(frame)

    def _arp_frame(self, m: Module) -> Any:
        frame = Signal(ARP_FRAME)
        m.d.comb += [
            frame.ethernet.destination.eq(self.arp.p.mac),
            frame.ethernet.source.eq(self.port.mac),
            frame.ethernet.type.eq(headers.ETHERTYPE_ARP),
            frame.format.eq(headers.ARP_FOR_IPV4_ON_ETHERNET),
            frame.operation.eq(headers.ARP_REPLY),
            frame.sender_mac.eq(self.port.mac),
            frame.sender_ip.eq(self.port.ip),
            frame.target_mac.eq(self.arp.p.mac),
            frame.target_ip.eq(self.arp.p.ip),
        ]
        return swap_bytes(frame)

    def _check(self, checks: Checks, out: Any) -> None:
        packets, pause, arp = self.packets, self.pause, self.arp
        in_packet = within_frame(checks, fires(packets), packets.p.last)
        in_frame = within_frame(checks, fires(out), out.p.last)
        starts = fires(packets) & ~in_packet
        for name in ("pause", "arp"):
            checks.expect_stable(name, getattr(self, name))
        checks.expect("a packet has no gap", packets.valid, when=in_packet)
        checks.guarantee("no packet starts while the link has paused us", ~self.paused, when=starts)
        checks.guarantee("no packet starts while a PFC frame waits", ~pause.valid, when=starts)
        checks.guarantee("no packet starts within another frame", ~in_frame, when=starts)
        checks.guarantee(
            "nothing else is sent within a packet", fires(packets) == fires(out), when=in_packet
        )

        checks.cover("a pause holds a packet back", self.paused & stalls(packets) & ~in_packet)
        checks.cover("a packet that has begun goes on under a pause", self.paused & in_packet)
        checks.cover("a PFC frame is sent under a pause", self.paused & fires(pause))
        checks.cover("a PFC frame waits for the end of a packet", pause.valid & in_packet)
        checks.cover("an ARP reply waits for the end of a packet", arp.valid & in_packet)
        checks.cover("a PFC frame goes ahead of an ARP reply", fires(pause) & arp.valid)
