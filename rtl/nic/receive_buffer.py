"""Stores each packet until it is known to be good, and then until memory can take it."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.ram import _collides, plain_ram
from rtl.common.streams import SkidBuffer, chain, fires
from rtl.nic.records import Records, counts

_MARGIN_BEATS = 4  # `full` is two cycles old


def arrival(records: Records) -> data.StructLayout:
    """A beat from the ingress, with what to do about it."""
    return data.StructLayout(
        {
            "beat": records.beat,
            "store": 1,  # the beat is part of the packet, not of a trailer
            "closes": 1,  # the frame ends here
            "keep": 1,  # with `closes`: the packet is good
        }
    )


class ReceiveBuffer(wiring.Component):
    """A ring of beats that gives out only whole, good packets.

    It takes a beat in every cycle. A packet that does not fit is dropped whole, and counted.
    Packets of any size share it, so nothing else can fill up before it does.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        super().__init__(
            {
                "i": In(stream.Signature(arrival(records), always_ready=True)),
                "o": Out(stream.Signature(records.beat)),
                "buffered_bytes": Out(range(records.config.rx_buffer_bytes)),
                "counts": Out(counts("rx_packets", "rx_overflows")),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config, layout, arriving = self._records.config, self._records.beat, self.i.p
        depth = config.rx_buffer_bytes // config.width
        m.submodules.ring = ring = plain_ram(layout.size, depth)
        write, read = ring.write_port(), ring.read_port()
        write_pointer = Signal(range(depth))
        commit_pointer = Signal(range(depth))  # the end of the last good packet; reads stop here
        read_pointer = Signal(range(depth))
        level = Signal(range(depth))
        full = Signal()
        overflowed = Signal()
        dropping = Signal()
        m.d.sync += [
            level.eq(write_pointer - read_pointer),
            full.eq(level >= depth - _MARGIN_BEATS),
        ]
        m.d.comb += [
            self.buffered_bytes.eq(level.shift_left(config.width.bit_length() - 1)),
            dropping.eq(overflowed | arriving.store & full),
            write.en.eq(self.i.valid & arriving.store & ~dropping),
            write.addr.eq(write_pointer),
            write.data.eq(arriving.beat),
        ]

        with m.If(self.i.valid):
            following = write_pointer + write.en
            m.d.sync += [write_pointer.eq(following), overflowed.eq(dropping & ~arriving.closes)]
            with m.If(arriving.closes & arriving.keep & ~dropping):
                m.d.sync += commit_pointer.eq(following)
                m.d.comb += self.counts.rx_packets.eq(1)
            with m.Elif(arriving.closes):
                m.d.sync += write_pointer.eq(commit_pointer)
                m.d.comb += self.counts.rx_overflows.eq(arriving.keep)

        m.submodules.out = out = SkidBuffer(layout)
        chain(m, out.o, self.o)
        advances = out.i.ready | ~out.i.valid
        m.d.comb += [
            read.en.eq(advances & (read_pointer != commit_pointer)),
            read.addr.eq(read_pointer),
            out.i.p.eq(read.data),
        ]
        with m.If(advances):
            m.d.sync += out.i.valid.eq(read.en)
        with m.If(read.en):
            m.d.sync += read_pointer.eq(read_pointer + 1)

        checks = Checks(m, platform)
        self._check_ring(checks, write, read, commit_pointer)
        self._check_packets(checks, depth)
        return m

    def _check_ring(self, checks: Checks, write: Any, read: Any, commit_pointer: Any) -> None:
        used = (write.addr - read.addr)[: len(read.addr)]
        committed = (commit_pointer - read.addr)[: len(read.addr)]
        checks.guarantee("a write never catches up with the reads", ~used.all(), when=write.en)
        checks.guarantee("the good packets lie between the reads and the writes", committed <= used)
        checks.guarantee("no word is read while it is written", ~_collides(write, read))
        checks.cover("a packet wraps round the ring", read.en & read.addr.all())

    def _check_packets(self, checks: Checks, depth: int) -> None:
        arrives, arriving, counted = self.i.valid, self.i.p, self.counts
        ended = Signal()  # the frame's packet has had its last beat
        ends = arriving.store & arriving.beat.last
        with checks.m.If(arrives):
            checks.m.d.sync += ended.eq((ended | ends) & ~arriving.closes)
        checks.expect(
            "nothing is stored after a packet's end", ~arriving.store, when=arrives & ended
        )
        checks.expect(
            "a packet is kept only when its frame closes, and only if it has ended",
            arriving.closes & (ended | ends),
            when=arrives & arriving.keep,
        )
        leaves = fires(self.o) & self.o.p.last
        held = checks.count("held", depth.bit_length() + 1, up=counted.rx_packets, down=leaves)
        checks.guarantee("only packets that were kept come out", held != 0, when=self.o.valid)

        checks.cover("a good packet does not fit", counted.rx_overflows)
        checks.cover(
            "a bad frame is dropped behind good packets",
            arrives & arriving.closes & ~arriving.keep & (held > 1),
        )
