"""A memory-mapped window, onto plain files, and a chip that has no board around it."""

import pytest

from hccl_compiler import Collective, compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.system import FPGA
from rtl.spec.control_registers import ControlRegisters
from sim.hardware import Board, BoardSession, MappedBoard, self_test
from sim.host.bus import Block
from tests.hardware.mock_boards import MockBoards


@pytest.fixture
def files(tmp_path):
    paths = tmp_path / "registers", tmp_path / "memory"
    paths[0].write_bytes(bytes(8 + (1 << 20)))
    paths[1].write_bytes(b"." * 10_000)
    return paths


def test_registers_and_memory_lie_at_their_offsets(files):
    with MappedBoard(*files, register_offset=8, memory_offset=4092) as board:
        board.write(ControlRegisters.RUN_ADDRESS.writes(0x1122_3344_5566_7788))
        assert board.read(0, ControlRegisters.RUN_ADDRESS) == [0x1122_3344_5566_7788]
        board.store(3, b"across a page")
        assert board.load(2, 15) == b".across a page."
    assert files[0].read_bytes()[4:20].hex() == "00000000" + "8877665544332211" + "00000000"
    assert files[1].read_bytes() == b"." * 4095 + b"across a page".ljust(10_000 - 4095, b".")


def test_memory_beyond_the_window_is_refused(files):
    with (
        MappedBoard(*files) as board,
        pytest.raises(HcclError, match="cannot map 8 bytes at 0x270c"),
    ):
        board.store(9996, bytes(8))
    assert files[1].read_bytes() == b"." * 10_000


def test_a_window_that_cannot_be_had_is_refused(files):
    registers, memory = files
    with pytest.raises(HcclError, match="cannot map 1,048,576 bytes"):
        MappedBoard(memory, memory)
    with pytest.raises(HcclError, match=r"cannot open .*absent: No such file"):
        MappedBoard(registers, memory.with_name("absent"))
    with pytest.raises(HcclError, match="multiple of 4"):
        MappedBoard(registers, memory, memory_offset=2)


class PlainBoard(Board):
    """Has only what a window has: registers and memory."""

    def __init__(self, bench, rank):
        super().__init__(f"chip {rank}", bench)
        self._cluster, self._rank, self._bus = bench.cluster, rank, bench.cluster.bus(rank)

    def read_words(self, addresses):
        return [self._cluster.run(self._bus.read(address)) for address in addresses]

    def post(self, writes):
        self._cluster.run(Block(self._bus).apply(writes))

    def store_aligned(self, address, data):
        self._cluster.store(self._rank, address, data)

    def load_aligned(self, address, length):
        return self._cluster.load(self._rank, address, length).tobytes()


def test_registers_and_memory_are_all_that_the_driver_needs():
    program = compile_program(Collective.of_size("all_gather", 3, 3003, dtype="uint8"), FPGA)
    with MockBoards(3, FPGA) as bench:
        boards = [PlainBoard(bench, rank) for rank in range(3)]
        assert self_test(boards[2], FPGA).passed
        with BoardSession(FPGA, boards, generation=1) as session:
            assert session.run(program, repeat=2).wrong == 0
