"""Brings a WQE from the bank into a register, and alternates its addresses on the way."""

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.engine._sizer import GRANULE_BITS, Part
from rtl.engine.checker import _has_mode
from rtl.engine.wqe_bank import BEATS_PER_WQE, ReadPort, bank_address
from rtl.spec.config import CONTROL_WIDTH, EngineConfig
from rtl.spec.wqe import ALTERNATES, Wqe

_BEAT_BITS = 8 * CONTROL_WIDTH


def _beat_of(field: str) -> int:
    return data.Layout.cast(Wqe)[field].offset // _BEAT_BITS


class WqeLoader(wiring.Component):
    """Reads a beat in each cycle of `enable`. `wqe` is whole two cycles after the `last` one.

    The WQE is shifted in from its end. So its `mode` and `alternate` arrive before its addresses,
    which then all pass through one adder. `narrow` turns a whole WQE into that of its `part`.
    """

    def __init__(self, config: EngineConfig) -> None:
        address = bank_address(config)
        super().__init__(
            {
                "slot": In(address["slot"].shape),
                "index": In(32),
                "even_launch": In(1),
                "enable": In(1),
                "narrow": In(1),
                "part": In(Part),
                "last": Out(1),
                "bank": Out(ReadPort(address, _BEAT_BITS)),
                "wqe": Out(Wqe),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        wanted = Signal(range(BEATS_PER_WQE), init=BEATS_PER_WQE - 1)  # wraps back to that
        arrives = Signal()
        arriving = Signal.like(wanted, reset_less=True)
        beats = Signal(data.ArrayLayout(_BEAT_BITS, BEATS_PER_WQE), reset_less=True)
        m.d.comb += [
            self.bank.enable.eq(self.enable),
            self.bank.address.slot.eq(self.slot),
            self.bank.address.position.eq(self.index),
            self.bank.address.beat.eq(wanted),
            self.last.eq(wanted == 0),
            self.wqe.eq(beats),
        ]
        m.d.sync += arrives.eq(self.enable)
        with m.If(self.enable):
            m.d.sync += [arriving.eq(wanted), wanted.eq(wanted - 1)]

        def so_far(beat: int) -> data.View:
            """The WQE as it stands while `beat` arrives. Only its later beats are right."""
            unread = beat + 1
            return data.View(
                Wqe, (beats.as_value() << unread * _BEAT_BITS)[: len(beats.as_value())]
            )

        offset = Signal.like(self.wqe.alternate, reset_less=True)  # for the newest beat
        with m.If(arrives):
            moved = (beats[0] + offset)[:_BEAT_BITS]
            m.d.sync += [beats.eq(Cat(self.bank.data, moved, beats[1:-1])), offset.eq(0)]
            for field, mode in ALTERNATES.items():
                wqe = so_far(_beat_of(field))
                with m.If(self.even_launch & (arriving == _beat_of(field))):
                    m.d.sync += offset.eq(Mux(_has_mode(wqe, mode), wqe.alternate, 0))
        with m.Elif(self.narrow):
            whole = data.View(Wqe, beats.as_value())
            m.d.sync += whole.length.eq(self.part.length)
            for address in (whole.source, whole.target):
                granule = address[GRANULE_BITS:]
                m.d.sync += granule.eq(granule + self.part.granules_before)  # addresses wrap
        return m
