"""Takes each of the host's accesses to the DRAM, the chip, or one of the board's two blocks."""

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.board._link import WordBus, check_word_bus
from rtl.common._bus_checks import check_axi_lite, check_register_bus
from rtl.common._checks import Checks
from rtl.common.buses import AxiLite, AxiResponse, RegisterBus
from rtl.spec._board import BOARD_BASE, CHIP_BASE, DRAM_BASE, MEMORY_BASE, DramRegisters
from rtl.spec.registers import ADDRESS_BITS, BLOCK_BYTES, WORD_BYTES

_DRAM_REGISTER_BYTES = max(each.addresses.stop for each in DramRegisters.registers())


class DramPort(wiring.Signature):
    """A native port of LiteDRAM, on which one beat of `width` bytes is under way at a time."""

    def __init__(self, width: int) -> None:
        super().__init__(
            {
                "valid": Out(1),
                "ready": In(1),
                "write": Out(1),
                "beat": Out(32),
                "write_data": Out(8 * width),
                "write_mask": Out(width),
                "read_data": In(8 * width),
                "done": In(1),
            }
        )


class CsrBus(wiring.Signature):
    """LiteX's register bus. `read_data` follows `index` by a cycle."""

    def __init__(self) -> None:
        index = range(BLOCK_BYTES // WORD_BYTES)
        super().__init__(
            {"index": Out(index), "write": Out(1), "write_data": Out(32), "read_data": In(32)}
        )


class Decoder(wiring.Component):
    """An address that belongs to nothing gets an error."""

    def __init__(self, *, memory_bytes: int, memory_width: int) -> None:
        self._memory_bytes, self._width = memory_bytes, memory_width
        super().__init__(
            {
                "bus": In(WordBus()),
                "memory": Out(DramPort(memory_width)),
                "chip": Out(AxiLite()),
                "board": Out(RegisterBus()),
                "dram": Out(CsrBus()),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus = self.bus
        m.d.sync += bus.response_valid.eq(0)
        targets = [
            (MEMORY_BASE, self._memory_bytes, self._to_memory),
            (CHIP_BASE, 1 << ADDRESS_BITS, self._to_chip),
            (BOARD_BASE, BLOCK_BYTES, self._to_board),
            (DRAM_BASE, _DRAM_REGISTER_BYTES, self._to_dram),
        ]
        asked, starts = Signal(), Signal(len(targets))
        m.d.sync += asked.eq(bus.request_valid)
        for start, (base, size, serve) in zip(starts, targets, strict=True):
            bits = (size - 1).bit_length()
            is_inside = (bus.address[bits:] == base >> bits) & (bus.address[:bits] < size)
            m.d.sync += start.eq(bus.request_valid & is_inside)
            serve(m, start)
        with m.If(asked & ~starts.any()):
            self._answer(m, bus.response.data, error=1)
        self._check(Checks(m, platform), asked, starts)
        return m

    def _check(self, checks: Checks, asked: Signal, starts: Signal) -> None:
        bus, port = self.bus, self.memory
        check_word_bus(checks, bus, master=False)
        check_axi_lite(checks, "the chip", self.chip)
        check_register_bus(checks, "the board's registers", self.board)
        checks.guarantee("an access goes to one place at most", starts & (starts - 1) == 0)

        command = Cat(port.write, port.beat, port.write_data, port.write_mask)
        under_way = checks.count("under_way", 1, up=port.valid & port.ready, down=port.done)
        stalled = checks.past(port.valid & ~port.ready)
        checks.guarantee("the DRAM's command stays on offer", port.valid, when=stalled)
        checks.guarantee("the DRAM has one command at a time", ~port.valid, when=under_way)
        checks.guarantee(
            "the DRAM's command and data hold until it is done",
            command == checks.past(command),
            when=stalled | under_way,
        )
        checks.expect("the DRAM ends only a command that it has taken", under_way, when=port.done)

        places = ("the DRAM", "the chip", "the board's registers", "the DRAM's registers")
        for place, start in zip(places, starts, strict=True):
            checks.cover(f"a read goes to {place}", start & ~bus.write)
            checks.cover(f"a write goes to {place}", start & bus.write)
        checks.cover("an address belongs to nothing", asked & ~starts.any())
        checks.cover("the DRAM makes a command wait", stalled)
        for name, answer in (("read", self.chip.r), ("write", self.chip.b)):
            is_error = answer.p.resp != AxiResponse.OKAY
            checks.cover(f"the chip refuses a {name}", answer.valid & is_error)

    def _answer(self, m: Module, word: Value, *, error: Value | int = 0) -> None:
        bus = self.bus
        m.d.sync += [
            bus.response_valid.eq(1),
            bus.response.data.eq(word),
            bus.response.error.eq(error),
        ]

    def _to_memory(self, m: Module, start: Value) -> None:
        bus, port = self.bus, self.memory
        lane_bits = (self._width - 1).bit_length()
        word = bus.address[2:lane_bits]
        m.d.comb += [
            port.write.eq(bus.write),
            port.beat.eq(bus.address[lane_bits:]),
            port.write_data.eq(bus.data.replicate(self._width // WORD_BYTES)),
        ]
        m.d.sync += [
            port.valid.eq(start | port.valid & ~port.ready),
            port.write_mask.eq(0b1111 << WORD_BYTES * word),
        ]
        with m.If(port.done):
            self._answer(m, port.read_data.word_select(word, 32))

    def _to_chip(self, m: Module, start: Value) -> None:
        bus, chip = self.bus, self.chip
        offset = bus.address[:ADDRESS_BITS]
        m.d.comb += [chip.aw.p.addr.eq(offset), chip.ar.p.addr.eq(offset)]
        m.d.comb += [chip.w.p.data.eq(bus.data), chip.w.p.strb.eq(0b1111)]
        for channel, used in ((chip.aw, bus.write), (chip.w, bus.write), (chip.ar, ~bus.write)):
            m.d.sync += channel.valid.eq(start & used | channel.valid & ~channel.ready)
        for channel in (chip.b, chip.r):
            m.d.comb += channel.ready.eq(1)
            with m.If(channel.valid):
                self._answer(m, chip.r.p.data, error=channel.p.resp != AxiResponse.OKAY)

    def _to_board(self, m: Module, start: Value) -> None:
        bus, board = self.bus, self.board
        m.d.comb += [
            board.request_valid.eq(start),
            board.request.address.eq(bus.address[:ADDRESS_BITS]),
            board.request.write.eq(bus.write),
            board.request.data.eq(bus.data),
        ]
        with m.If(board.response_valid):
            self._answer(m, board.response.data, error=board.response.error)

    def _to_dram(self, m: Module, start: Value) -> None:
        """Every signal is a register, as a write can drive the DRAM's command pins at once."""
        bus, dram = self.bus, self.dram
        sent, arrived = Signal(), Signal()
        m.d.sync += [sent.eq(start), arrived.eq(sent), dram.write.eq(start & bus.write)]
        with m.If(start):
            m.d.sync += [
                dram.index.eq(bus.address[2 : 2 + len(dram.index)]),
                dram.write_data.eq(bus.data),
            ]
        with m.If(arrived):
            self._answer(m, dram.read_data)
