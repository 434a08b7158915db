"""The half of context RAM that holds prefetched WQEs: a ring for each slot."""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.ram import plain_ram
from rtl.spec.config import CONTROL_WIDTH, EngineConfig
from rtl.spec.firmware import Entry
from rtl.spec.wqe import WQE_BYTES

BEATS_PER_WQE = WQE_BYTES // CONTROL_WIDTH


def bank_address(config: EngineConfig) -> data.StructLayout:
    """Assigning a WQE's index to `position` truncates it, which makes the ring wrap."""
    slot = data.Layout.cast(Entry)["slot"].shape
    return data.StructLayout(
        {"beat": range(BEATS_PER_WQE), "position": range(config.prefetch_wqes), "slot": slot}
    )


def bank_fill(config: EngineConfig) -> stream.Signature:
    beat = data.StructLayout({"address": bank_address(config), "data": 8 * CONTROL_WIDTH})
    return stream.Signature(beat, always_ready=True)


class ReadPort(wiring.Signature):
    """`data` comes the cycle after `enable`."""

    def __init__(self, address: data.StructLayout | int, width: int) -> None:
        super().__init__({"enable": Out(1), "address": Out(address), "data": In(width)})


class WqeBank(wiring.Component):
    """Keeps a copy of each WQE's first word, so that core and dispatcher never contend."""

    def __init__(self, config: EngineConfig) -> None:
        self._wqes = config.subgraph_slots * config.prefetch_wqes
        super().__init__(
            {
                "fill": In(bank_fill(config)),
                "beats": In(ReadPort(bank_address(config), 8 * CONTROL_WIDTH)),
                "headers": In(ReadPort(16, 32)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        depth = self._wqes * BEATS_PER_WQE
        m.submodules.beat_ram = beats = plain_ram(8 * CONTROL_WIDTH, depth)
        m.submodules.header_ram = headers = plain_ram(32, self._wqes)
        fill = self.fill.payload
        wqe_number = fill.address.as_value()[len(fill.address.beat) :]

        # Addresses lose the slot bits that this engine does not have; headers, the high data bits.
        for ram, port, address, wanted in (
            (beats, self.beats, fill.address, 1),
            (headers, self.headers, wqe_number, fill.address.beat == 0),
        ):
            write, read = ram.write_port(), ram.read_port()
            m.d.comb += [
                write.en.eq(self.fill.valid & wanted),
                write.addr.eq(address),
                write.data.eq(fill.data),
                read.en.eq(port.enable),
                read.addr.eq(port.address),
                port.data.eq(read.data),
            ]
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        """Every load reads a header, used or not. So the sequencer states that RAM's rule."""
        # A WQE is torn from its first new beat to its last, though memory may pause between them.
        fill, read = self.fill.p.address, self.beats.address
        is_torn = Signal()
        latest = Signal.like(fill, reset_less=True)
        with checks.m.If(self.fill.valid):
            checks.m.d.sync += [is_torn.eq(fill.beat != BEATS_PER_WQE - 1), latest.eq(fill)]
        written = data.View(fill.shape(), Mux(self.fill.valid, fill, latest))
        checks.expect(
            "no WQE is posted while a fetch overwrites it",
            (read.slot != written.slot) | (read.position != written.position),
            when=self.beats.enable & (self.fill.valid | is_torn),
        )

    def _header_collides(self) -> Value:
        """High while the header that is being read is also being written."""
        place = self.fill.p.address
        same = self.headers.address == Cat(place.position, place.slot)
        return self.headers.enable & self.fill.valid & (place.beat == 0) & same
