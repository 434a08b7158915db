"""The host's link, and the start of the DRAM."""

import itertools
import random

import pytest

from hccl_compiler.errors import HcclError
from rtl.spec.control_registers import ControlRegisters
from sim.hardware import BoardError, LinkedBoard
from sim.host.bus import BusError
from tests.hardware.mock_boards import MODES, MockBoards


@pytest.fixture
def bench():
    with MockBoards(1) as bench:
        yield bench


def test_stores_of_any_alignment_change_only_their_own_bytes(bench):
    (board,), rng = bench.boards, random.Random(1)
    right = bytearray(rng.randbytes(20_000))
    board.store(0, bytes(right))
    for length in (0, 1, 2, 3, 5, 1023, 1024, 1025, 9001):
        for address in range(4000, 4004):
            data = bytes(rng.choices(b"\xc0\xdb\xdc\xdd\x00", k=length))  # SLIP's own bytes
            right[address : address + length] = data
            board.store(address, data)
            assert board.load(address, length) == data
            assert bench.cluster.load(0, 0, len(right)).tobytes() == right


def test_clearing_memory_sends_few_bytes(bench):
    bench.boards[0].store(0, b"\1" * 65536)
    bench.boards[0].store(0, bytes(65536))
    assert bench.ports[0].bytes_written < 2200
    assert not bench.cluster.load(0, 0, 65536).any()


@pytest.mark.parametrize("direction", ["request", "reply"])
def test_memory_accesses_survive_damaged_packets(bench, direction):
    (board,), numbers, data = bench.boards, itertools.count(), random.Random(2).randbytes(30_000)
    bench.ports[0].spoils = lambda way, _: way == direction and next(numbers) % 7 == 1
    board.store(8, data)
    assert board.load(8, len(data)) == data
    assert next(numbers) > 2 * 30


@pytest.mark.parametrize("direction", ["request", "reply"])
def test_a_lost_register_write_is_reported_and_never_repeated(bench, direction):
    (board,), seen = bench.boards, []
    bench.ports[0].spoils = lambda way, packet: way == direction and not seen.append(packet)
    with pytest.raises(BoardError, match="write to register 0x6c, which cannot safely be repeated"):
        board.write(ControlRegisters.SCRATCH.writes(7))
    assert len(seen) == 1
    bench.ports[0].spoils = lambda *_: False
    assert board.read(0, ControlRegisters.SCRATCH) == [7 if direction == "reply" else 0]


def test_noise_and_the_replies_to_an_earlier_host_are_ignored(bench):
    (port,) = bench.ports
    bench.boards[0].store(0, bytes(range(256)) * 8)
    bench.boards[0].post(ControlRegisters.SCRATCH.writes(9))  # and that host dies
    port.replies = b"\xdb\x01 login: "
    assert LinkedBoard(port, clock=bench).load(4, 4) == b"\4\5\6\7"


def test_a_silent_board_is_given_up_after_three_timeouts_whatever_the_size(bench):
    bench.ports[0].spoils = lambda *_: True
    with pytest.raises(BoardError, match="board 0 does not answer"):
        bench.boards[0].load(0, 1 << 20)
    assert bench.monotonic() == pytest.approx(1.5, abs=0.01)


def test_a_device_that_never_stops_talking_is_given_up_too(bench):
    bench.ports[0].replies = b"$"  # more is always waiting
    bench.ports[0].read = lambda _: bench.sleep(0.1) or b"$GPGGA,"
    with pytest.raises(BoardError, match="does not answer"):
        bench.boards[0].load(0, 4)


def test_accesses_beyond_the_memory_are_refused(bench):
    with pytest.raises(BusError, match="board 0 refused a read of memory at 0x20000000"):
        bench.boards[0].load((1 << 29) - 1024, 2048)
    with pytest.raises(HcclError, match="no memory for 4 bytes at 0x80000010"):
        bench.boards[0].store(0x8000_0010, b"\1\0\0\0")  # on the link, that is LAUNCH


def test_the_dram_gets_jedecs_start_up_and_each_lane_the_middle_of_its_widest_eye(bench):
    (board,), (port,) = bench.boards, bench.ports
    port.dram.strobeless = {(0, delay) for delay in range(1, 8)}
    assert "lane 0 reads at bit slip 1 and delay 3, of 2 to 4" in board.start_memory()
    modes = [("MRS", number, MODES[number]) for number in (2, 3, 1, 0)]
    assert port.dram.commands[:6] == [("PRE", 0, 0x400), *modes, ("ZQ", 0, 0x400)]
    assert port.dram.settings == [[1, 3], [2, 5]]
    assert port.dram.read(0) == port.registers[0x14] == 1
    assert bench.monotonic() > 700e-6
    assert board.start_memory() is None


def test_a_lane_that_never_reads_right_is_named(bench):
    bench.ports[0].dram.eyes[1] = set()
    with pytest.raises(BoardError, match="lane 1 of the DRAM of board 0 reads right at no"):
        bench.boards[0].start_memory()
    assert bench.ports[0].registers[0x14] == 0


@pytest.mark.parametrize("bit", [2, 15, 28])
def test_a_dead_address_line_is_found(bench, bit):
    bench.ports[0].dead_address_bits = 1 << bit
    with pytest.raises(BoardError, match="the DRAM of board 0 gave"):
        bench.boards[0].start_memory()
    assert bench.ports[0].registers[0x14] == 0
