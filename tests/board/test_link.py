"""The board's end of the host link, from the UART's bytes to all that the host can reach."""

import struct

import cocotb
import pytest

from rtl.spec._board import BoardRegisters
from tests.board.parts import MEMORY_BYTES, run
from tests.board.surroundings import (
    BOARD,
    CHIP,
    DRAM_CONTROLLER,
    END,
    ESC,
    FILL,
    MALFORMED,
    OKAY,
    READ,
    REFUSED,
    WRITE,
    ChipRegisters,
    Dram,
    DramController,
    Host,
    board_bench,
    framed,
    request,
)


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "each_address")])
def test_link(power_up, tests):
    run(__name__, tests=tests, power_up=power_up)


class Rig:
    def __init__(self, dut, stall=0.3):
        self.bench, self._stall = board_bench(dut), stall
        self.attach()

    def attach(self):
        bench, stall = self.bench, self._stall
        self.host, self.dram = Host(bench, stall), Dram(bench, stall)
        self.chip, self.controller = ChipRegisters(bench, stall), DramController(bench)

    async def start(self):
        await self.bench.start()
        return self

    async def expect(self, sent, *replies):
        heard = await self.host.exchange(b"".join(sent), len(replies))
        assert heard == b"".join(map(framed, replies))


@cocotb.test
@cocotb.parametrize(stall=[0, 0.6])
async def words_are_stored_filled_and_read_back_with_their_escapes(dut, stall):
    rig = await Rig(dut, stall).start()
    words = b"\xc0\xdb\xdc\xdd\x01\x02\x03\x04"
    sent = (
        request(0xC0, WRITE, 2, 0, words),
        request(2, FILL, 3, 8, b"fill"),
        request(3, READ, 5, 0),
    )
    await rig.expect(sent, b"\xc0" + OKAY, b"\2" + OKAY, b"\3" + words + 3 * b"fill" + OKAY)
    assert rig.dram.contents.rstrip(b"\0") == words + 3 * b"fill"
    assert await rig.host.read(BoardRegisters.LOST_REQUESTS) == 0


@cocotb.test
async def a_crc_is_escaped_like_any_other_byte(dut):
    rig = await Rig(dut).start()
    for tag in map(bytes, zip(range(256))):
        sent = request(tag[0], FILL, 1, 0, b"word")
        if ESC in sent[-5:] + framed(tag + OKAY):
            await rig.expect([sent], tag + OKAY)


@cocotb.test
async def each_address_reaches_its_own_place_and_no_other(dut):
    rig = await Rig(dut).start()
    words = rig.bench.random.randbytes(8)
    for address in (MEMORY_BYTES - 8, CHIP + 0xF_FFF8, DRAM_CONTROLLER + 0x58):
        sent = request(1, WRITE, 2, address, words), request(2, READ, 2, address)
        await rig.expect(sent, b"\1" + OKAY, b"\2" + words + OKAY)
    identity = struct.pack("<III", 0x42524431, 80_000_000, MEMORY_BYTES)
    await rig.expect([request(3, READ, 3, BOARD)], b"\3" + identity + OKAY)

    for address in (MEMORY_BYTES, CHIP - 4, BOARD + 0xFFC, DRAM_CONTROLLER + 0x60, 0xFFFF_FFFC):
        sent = request(4, READ, 1, address), request(5, FILL, 1, address, b"none")
        await rig.expect(sent, b"\4" + REFUSED, b"\5" + REFUSED)
    first, second = struct.unpack("<II", words)
    assert rig.dram.contents == bytes(MEMORY_BYTES - 8) + words
    assert rig.chip.words == {0xF_FFF8: first, 0xF_FFFC: second}
    assert rig.controller.words == {0x16: first, 0x17: second}


@cocotb.test
async def the_boards_registers_can_be_read_and_only_its_settings_written(dut):
    rig = await Rig(dut).start()
    for register in BoardRegisters.registers():
        await rig.host.read(register)
        is_writable = register in (BoardRegisters.RESET_CHIP, BoardRegisters.DRAM_READY)
        sent = request(1, WRITE, 1, BOARD + register.offset, b"\1\0\0\0")
        await rig.expect([sent], b"\1" + (OKAY if is_writable else REFUSED))
    assert await rig.host.read(BoardRegisters.DRAM_READY) == 1


@cocotb.test
async def a_request_stops_at_the_first_word_that_is_refused(dut):
    rig = await Rig(dut).start()
    for address in (MEMORY_BYTES - 4, CHIP + rig.chip.missing - 4):
        sent = request(1, WRITE, 3, address, b"lastovermore"), request(2, READ, 2, address)
        await rig.expect(sent, b"\1" + REFUSED, b"\2last" + REFUSED)
    assert rig.dram.contents.lstrip(b"\0") == b"last" and max(rig.chip.words) == rig.chip.missing


@cocotb.test
async def a_malformed_request_is_named(dut):
    rig = await Rig(dut).start()
    malformed = [
        request(0, 3, 1, 0),
        request(1, READ, 0, 0),
        request(2, READ, 1, 2),
        request(3, READ, 1, 0, b"more"),
        request(4, WRITE, 1, 0, b"odd"),
        request(5, FILL, 2, 0, b"two words"),
        framed(b"\6"),
        request(7, WRITE, 2, 0, b"only"),
        request(8, WRITE, 1, 0),
    ]
    await rig.expect(malformed, *(bytes([tag]) + MALFORMED for tag in range(len(malformed))))
    assert not any(rig.dram.contents)


@cocotb.test
async def a_damaged_request_does_nothing_and_the_next_is_served(dut):
    rig = await Rig(dut).start()
    whole = request(1, WRITE, 1, 0, b"oops")
    head, tail = whole[:10], whole[11:]
    damaged = [head + b"k" + tail, head + tail, head + ESC + b"o" + tail, head + ESC + END]
    too_short = [b"x", END + b"xy"]
    await rig.expect([*too_short, *damaged, request(2, FILL, 1, 4, b"good")], b"\2" + OKAY)
    assert rig.dram.contents.rstrip(b"\0") == b"\0\0\0\0good"
    assert await rig.host.read(BoardRegisters.LOST_REQUESTS) == len(damaged)


@cocotb.test
async def noise_on_the_line_does_nothing(dut):
    rig = await Rig(dut).start()
    noise = bytes(rig.bench.random.choices(END + ESC + b"\xdc\xdd\0\1\2\4", k=500))
    await rig.expect([noise, request(1, READ, 1, 0)], b"\1\0\0\0\0" + OKAY)
    assert not any(rig.dram.contents)


@cocotb.test
async def there_is_room_for_4000_bytes_of_requests_and_more_are_counted_as_lost(dut):
    bench = board_bench(dut)
    host, dram = Host(bench, stall=1), Dram(bench, stall=0)
    await bench.start()
    words = bench.random.randbytes(4000 - 2 * 8)
    sent = request(1, READ, 1, 0) + request(2, WRITE, len(words) // 4, 0, words)
    assert await host.exchange(sent + request(3, WRITE, 4, 0, 4 * b"lost"), replies=0) == b""
    await bench.cycles(10)
    host.line.stall = 0
    assert await host.exchange(b"", replies=2) == framed(b"\1\0\0\0\0" + OKAY) + framed(
        b"\2" + OKAY
    )
    await host.exchange(request(4, WRITE, 1000, 0, 1000 * b"long"), replies=0)
    assert await host.read(BoardRegisters.LOST_REQUESTS) == 2
    assert dram.contents == words.ljust(MEMORY_BYTES, b"\0")


@cocotb.test
async def a_reset_in_the_middle_of_requests_leaves_nothing_behind(dut):
    rig = await Rig(dut).start()
    random = rig.bench.random
    for _ in range(20):
        for address in random.sample([0, CHIP, DRAM_CONTROLLER], k=3):
            rig.host.unsent += request(1, WRITE, 3, address, random.randbytes(12))
            rig.host.unsent += request(2, READ, 3, address)
        await rig.bench.cycles(random.randint(5, 250))
        await rig.bench.reset(cycles=2)
        rig.attach()
        await rig.expect([request(3, READ, 1, 0)], b"\3\0\0\0\0" + OKAY)
        assert not (any(rig.dram.contents) or rig.chip.words or rig.controller.words)
