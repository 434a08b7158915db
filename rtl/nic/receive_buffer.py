"""Stores each packet until it is known to be good, and then until memory can take it."""

from amaranth import Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.ram import plain_ram
from rtl.common.streams import SkidBuffer, chain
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
        return m
