"""The receive port: classifies and checks frames at the rate of the wire."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.aligner import lane_bits
from rtl.common.buses import Frames
from rtl.nic import headers
from rtl.nic._conditions import within_frame
from rtl.nic.egress import Neighbour
from rtl.nic.headers import (
    ARP_FRAME,
    ETHERNET_BYTES,
    ICRC_BYTES,
    MAX_HEADER_BYTES,
    MIN_HEADER_BYTES,
    PFC_FRAME,
    ROCE_FRAME,
    byte_range,
    swap_bytes,
)
from rtl.nic.icrc import Icrc, lanes_to_bits, residue
from rtl.nic.pipeline import capture, delayed, lanes_through, view
from rtl.nic.receive_buffer import arrival
from rtl.nic.records import Port, Records, clear_valid_when_ready, counts
from rtl.spec.layout import size_in_bytes

_SHORTEST_FRAME = size_in_bytes(ARP_FRAME)  # some links do not pad
_LENGTH_AT = byte_range(ROCE_FRAME, "ip", "length").start
_TRAILER_BYTES = 4  # lets a MAC leave the FCS on


class _Classification(data.Struct):
    """What the headers say about a frame. It is valid at the frame's last beat."""

    runt: 1
    to_our_mac: 1
    to_our_ip: 1
    roce: 1
    length_is_legal: 1
    broadcast: 1
    arp_request: 1
    asks_for_us: 1
    to_pfc: 1
    pause: 1


class Ingress(wiring.Component):
    """Takes a beat in every cycle, and passes each frame to the receive buffer 6 cycles later.

    With the last beat it says whether to keep the frame: only a whole RoCE packet for this port,
    with a right ICRC, is kept. The packet's end is taken from its IP header. PFC frames and ARP
    requests are served from here, so they never wait behind data.
    """

    def __init__(self, records: Records) -> None:
        self._config = config = records.config
        longest = config.mtu + MAX_HEADER_BYTES + ICRC_BYTES + _TRAILER_BYTES
        self._most_beats = -(-longest // config.width)
        super().__init__(
            {
                "port": In(Port),
                "priority": In(3),
                "rx": In(Frames(config.width, back_pressure=False)),
                "o": Out(stream.Signature(arrival(records), always_ready=True)),
                "pause": Out(stream.Signature(16, always_ready=True)),
                "arp": Out(stream.Signature(Neighbour)),
                "counts": Out(counts("rx_bad_icrc", "rx_bad_length", "rx_other_frames")),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        width, rx = self._config.width, self.rx
        number = Signal(range(self._most_beats + 1))  # of the next beat; it stops when oversize
        raw = Signal(
            data.StructLayout({"data": 8 * width, "keep": width, "last": 1, "number": len(number)})
        )
        m.d.comb += [
            raw.data.eq(rx.tdata),
            raw.keep.eq(rx.tkeep),
            raw.last.eq(rx.tlast),
            raw.number.eq(number),
        ]
        with m.If(rx.tvalid):
            m.d.sync += number.eq(Mux(rx.tlast, 0, number + (number != self._most_beats)))
        valid, beat = delayed(m, rx.tvalid, raw)

        # The header's registers run one stage behind, so they are whole at the last beat.
        header = capture(m, valid, beat.number, beat.data, _SHORTEST_FRAME)
        packet_last = Signal(17, reset_less=True)
        with m.If(valid & (beat.number == _LENGTH_AT // width)):
            ip_length = swap_bytes(beat.data.bit_select(8 * (_LENGTH_AT % width), 16))
            m.d.sync += packet_last.eq(ip_length + (ETHERNET_BYTES - 1))
        valid, beat = delayed(m, valid, beat)

        kind = Signal(_Classification, reset_less=True)
        neighbour = Signal(Neighbour, reset_less=True)
        with m.If(valid & beat.last):
            self._classify(m, beat, header, kind, neighbour)
        valid, beat = self._find_end(m, valid, beat, packet_last)
        self._check_icrc(m, valid, beat, self._dispatch(m, valid, beat, kind, neighbour))
        self._check(Checks(m, platform), kind, ends=valid & beat.last)
        return m

    def _classify(self, m: Module, beat: Any, header: Any, kind: Any, neighbour: Any) -> None:
        roce, arp, pfc = (view(m, layout, header) for layout in (ROCE_FRAME, ARP_FRAME, PFC_FRAME))
        ethernet, ip = roce.ethernet, roce.ip
        shortest_beat, shortest_lane = divmod(_SHORTEST_FRAME - 1, self._config.width)
        overhead = ICRC_BYTES - ETHERNET_BYTES
        m.d.sync += [
            # The frame ends before the shortest one's last beat, or in it without that lane.
            kind.runt.eq(Cat(beat.keep[shortest_lane], beat.number) <= 2 * shortest_beat),
            kind.to_our_mac.eq(ethernet.destination == self.port.mac),
            kind.to_our_ip.eq(ip.destination == self.port.ip),
            kind.roce.eq(
                (ethernet.type == headers.ETHERTYPE_IPV4)
                & (ip.version == headers.IPV4_WITHOUT_OPTIONS)
                & (ip.fragment == 0)
                & (ip.protocol == headers.PROTOCOL_UDP)
                & (roce.udp.destination == headers.ROCE_PORT)
            ),
            kind.length_is_legal.eq(
                (ip.length >= MIN_HEADER_BYTES + overhead)
                & (ip.length <= MAX_HEADER_BYTES + self._config.mtu + overhead)
                & (ip.length[:2] == 0)  # the pad makes every packet a whole number of words
                & (beat.number != self._most_beats)
            ),
            kind.broadcast.eq(ethernet.destination == headers.BROADCAST_MAC),
            kind.arp_request.eq(
                (ethernet.type == headers.ETHERTYPE_ARP)
                & (arp.format == headers.ARP_FOR_IPV4_ON_ETHERNET)
                & (arp.operation == headers.ARP_REQUEST)
            ),
            kind.asks_for_us.eq(arp.target_ip == self.port.ip),
            neighbour.mac.eq(arp.sender_mac),
            neighbour.ip.eq(arp.sender_ip),
            kind.to_pfc.eq(ethernet.destination == headers.PFC_MAC),
            kind.pause.eq(
                (ethernet.type == headers.ETHERTYPE_MAC_CONTROL)
                & (pfc.opcode == headers.PFC_OPCODE)
                & pfc.enabled.bit_select(self.priority, 1)
            ),
            self.pause.p.eq(pfc.times_from_last[~self.priority]),
        ]

    def _find_end(self, m: Module, valid: Any, beat: Any, packet_last: Any) -> tuple[Any, Any]:
        """Marks the beats and the lanes that belong to the IP packet."""
        width, lane = self._config.width, lane_bits(self._config.width)
        fields = {"data": 8 * width, "keep": width, "last": 1, "lanes": width, "end_lane": lane}
        marked = Signal(data.StructLayout(fields | {"inside": 1, "ends": 1}))
        ended = Signal()
        # Until then, `packet_last` is that of the frame before.
        knows_length = beat.number >= _LENGTH_AT // width if width <= _LENGTH_AT else 1
        m.d.comb += [
            marked.data.eq(beat.data),
            marked.keep.eq(beat.keep),
            marked.last.eq(beat.last),
            marked.inside.eq(~ended),
            marked.ends.eq(knows_length & ~ended & (beat.number == packet_last[lane:])),
            marked.end_lane.eq(packet_last[:lane]),
            marked.lanes.eq(Mux(marked.ends, lanes_through(marked.end_lane, width), -1)),
        ]
        with m.If(valid):
            m.d.sync += ended.eq((ended | marked.ends) & ~beat.last)
        return delayed(m, valid, marked)

    def _dispatch(self, m: Module, valid: Any, beat: Any, kind: Any, neighbour: Any) -> Any:
        """Returns whether the frame is a whole RoCE packet, and serves or counts any other."""
        whole = Signal()
        is_packet = Signal()
        m.d.comb += whole.eq(~beat.inside | beat.ends & ~(beat.lanes & ~beat.keep).any())
        clear_valid_when_ready(m, self.arp)
        for_us = kind.to_our_mac | kind.broadcast
        with m.If(valid & beat.last):
            with m.If(kind.runt):
                m.d.comb += self.counts.rx_bad_length.eq(1)
            with m.Elif(kind.roce & kind.to_our_mac & kind.to_our_ip):
                m.d.comb += [
                    is_packet.eq(kind.length_is_legal & whole),
                    self.counts.rx_bad_length.eq(~is_packet),
                ]
            with m.Elif(kind.pause & kind.to_pfc):
                m.d.comb += self.pause.valid.eq(1)
            with m.Elif(kind.arp_request & kind.asks_for_us & for_us & ~self.arp.valid):
                m.d.sync += [self.arp.valid.eq(1), self.arp.p.eq(neighbour)]
            with m.Else():
                m.d.comb += self.counts.rx_other_frames.eq(1)
        return is_packet

    def _check_icrc(self, m: Module, valid: Any, beat: Any, is_packet: Any) -> None:
        """After a right ICRC, the CRC register depends only on how many zeros fill the beat."""
        width = self._config.width
        m.submodules.icrc = icrc = Icrc(width)
        pending = Signal(
            data.StructLayout({"arrival": self.o.p.shape(), "end_lane": len(beat.end_lane)})
        )
        m.d.comb += [
            icrc.valid.eq(valid),
            icrc.data.eq(beat.data & lanes_to_bits(beat.lanes)),
            icrc.covered.eq(beat.inside),
            icrc.last.eq(beat.last),
            pending.arrival.beat.data.eq(beat.data),
            pending.arrival.beat.last.eq(beat.ends),
            pending.arrival.store.eq(beat.inside),
            pending.arrival.closes.eq(beat.last),
            pending.arrival.keep.eq(is_packet),
            pending.end_lane.eq(beat.end_lane),
        ]
        valid, pending = delayed(m, valid, pending, Icrc.LATENCY - 1)

        expected = Signal(32, reset_less=True)
        with m.If(valid), m.Switch(pending.end_lane[2:]):
            for word, end_lane in enumerate(range(1, width, ICRC_BYTES)):
                with m.Case(word):
                    m.d.sync += expected.eq(residue(width - 1 - end_lane))
        valid, unchecked = delayed(m, valid, pending.arrival)

        right = Signal()
        m.d.sync += right.eq(icrc.register == expected)
        valid, checked = delayed(m, valid, unchecked)
        m.d.comb += [
            self.o.valid.eq(valid),
            self.o.p.eq(checked),
            self.o.p.keep.eq(checked.keep & right),
            self.counts.rx_bad_icrc.eq(valid & checked.keep & ~right),
        ]

    def _check(self, checks: Checks, kind: Any, *, ends: Any) -> None:
        """`kind` describes a frame in the cycle in which that `ends`."""
        rx, out, counted = self.rx, self.o.p, self.counts
        checks.guarantee_stable("arp", self.arp)
        stored = Signal(range(self._most_beats + 1))
        with checks.m.If(self.o.valid):
            checks.m.d.sync += stored.eq(Mux(out.closes, 0, stored + out.store))
        checks.guarantee(
            "a packet that is kept is no longer than the largest MTU allows",
            stored + out.store <= self._most_beats,
            when=self.o.valid & out.keep,
        )

        in_frame = within_frame(checks, rx.tvalid, rx.tlast)
        bad_packet = counted.rx_bad_length & ~kind.runt
        other = counted.rx_other_frames
        for text, condition in {
            "a frame follows another at once": rx.tvalid & checks.past(rx.tvalid & rx.tlast),
            "a frame has a gap": in_frame & ~rx.tvalid,
            "a packet has a trailer in a beat of its own": self.o.valid & out.keep & ~out.store,
            "a packet has a wrong ICRC": counted.rx_bad_icrc,
            "a frame is a runt": ends & kind.runt,
            "a packet is cut short": bad_packet & kind.length_is_legal,
            "a packet has an illegal length": bad_packet & ~kind.length_is_legal,
            "a packet is for another MAC address": other & kind.roce & ~kind.to_our_mac,
            "a packet is for another IP address": other & kind.roce & ~kind.to_our_ip,
            "a frame is of another protocol": other & kind.to_our_mac & ~kind.roce,
            "a PFC frame is for our priority": self.pause.valid,
            "a PFC frame is for another priority": other & kind.to_pfc & ~kind.pause,
            "an ARP request is answered": self.arp.valid,
            "an ARP request is for another host": other & kind.arp_request & ~kind.asks_for_us,
            "an ARP request comes while a reply waits": (
                other & kind.arp_request & kind.asks_for_us & self.arp.valid
            ),
        }.items():
            checks.cover(text, condition)
