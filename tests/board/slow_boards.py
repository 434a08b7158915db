"""`make sim-board`: the board's top module, driven through its UART by the driver of real ones."""

import random

import numpy as np
import pytest

from hccl_compiler import Collective, compile_program
from hccl_compiler.system import ECPIX5
from hccl_compiler.system_file import override_system
from rtl.spec._board import BoardRegisters, DramRegisters
from rtl.spec.registers import relocate
from sim.board import SimulatedBoards, linked_boards
from sim.errors import SimulationError
from sim.hardware import BoardError, BoardSession, self_test
from sim.hardware._dram import BOARD_BLOCK, DRAM_BLOCK, _initialise
from sim.host.bus import BusError

SIZE = 256 * 1024
CEILING_BYTES_PER_S = 125e6 * 1024 / (1024 + 58 + 4 + 20)
"""A packet has 58 bytes of headers and ICRC, 4 of FCS, and 20 of preamble and gap."""


def all_reduce(size=SIZE, system=ECPIX5):
    return compile_program(Collective.of_size("all_reduce", 2, size), system)


def random_inputs(seed, size=SIZE):
    return [list(np.random.default_rng(seed).standard_normal((2, size // 4), np.float32))]


def run_and_check(session, program, seed, size=SIZE):
    inputs = random_inputs(seed, size)
    result = session.run(program, inputs)
    right = (inputs[0][0] + inputs[0][1]).tobytes()
    assert [output.tobytes() == right for output in result.outputs[0]] == [True, True]
    return result


@pytest.fixture(scope="module")
def lone():
    with SimulatedBoards(1) as bench:
        yield bench, *linked_boards(bench, back_door=False)


@pytest.fixture(scope="module")
def pair():
    with SimulatedBoards(2) as bench:
        yield bench, linked_boards(bench)


def test_one_board_passes_its_self_test(lone):
    bench, board = lone
    assert "dram_ready" not in bench[0].lit_leds
    report = self_test(board)
    print(f"\n{report.summary()}")
    assert report.passed and not report.warnings
    assert {"dram_ready", "link_up"} <= bench[0].lit_leds
    assert bench[0].take_frames() == []  # loopback sends nothing to the cable


def test_4_kib_cross_the_link_each_way_and_are_where_the_model_has_them(lone):
    bench, board = lone
    board.start_memory()
    there, back = (random.Random(seed).randbytes(4096) for seed in (1, 2))
    board.store(0x1234_5404, there)
    assert bench[0].read_dram(0x1234_5404, 4096) == there
    bench[0].write_dram((512 << 20) - 4096, back)
    assert board.load((512 << 20) - 4096, 4096) == back
    with pytest.raises(BusError):
        board.load(512 << 20, 4)


def test_the_dram_keeps_its_contents_when_only_the_chip_is_reset(lone):
    _, board = lone
    board.start_memory()
    board.store(0x4000, b"kept")
    board.write(relocate(BOARD_BLOCK, BoardRegisters.RESET_CHIP.writes(1)))
    assert board.load(0x4000, 4) == b"kept"


def test_repeated_all_reduces_fill_the_link(pair):
    _, boards = pair
    with BoardSession(ECPIX5, boards, generation=1) as session:
        result = session.run(all_reduce(), repeat=3)
        # Each of two ranks sends as many bytes as the tensor has.
        shares = [SIZE / (us / 1e6) / CEILING_BYTES_PER_S for us in result.launch_times_us]
        print(f"\n{result.launch_cycles} cycles: {', '.join(f'{s:.1%}' for s in shares)}")
        assert result.wrong == 0 and result.counters["nic.retransmits"] == 0
        assert len(shares) == 3 and min(shares) >= 0.85
        run_and_check(session, all_reduce(), seed=1)


def test_bad_frames_are_dropped_and_sent_again(pair):
    bench, boards = pair
    # The default timeout suits a peer that answers in software, and would take long to simulate.
    system = override_system(ECPIX5, {"network.ack_timeout_us": 500})
    with BoardSession(system, boards, generation=100) as session:
        bench.spoil_frames(0.02)
        try:
            result = run_and_check(session, all_reduce(system=system), seed=2)
        finally:
            bench.spoil_frames(0)
    spoilt = sum(board.spoilt_frames for board in bench)
    print(f"\n{spoilt} frames were spoilt, and {result.counters['nic.retransmits']} sent again")
    assert result.counters["board.bad_frames"] == spoilt > 5
    assert result.counters["nic.retransmits"] > 0


@pytest.mark.parametrize("what", ["board", "chip"])
def test_a_reset_in_mid_run_is_reported_and_the_next_run_is_right(pair, what):
    bench, boards = pair
    with BoardSession(ECPIX5, boards, generation=200 + 100 * (what == "chip")) as session:
        cluster, driver = session.cluster, session.driver
        cluster.run(driver.load(all_reduce()))
        driver.write_inputs(random_inputs(3))
        cluster.run(driver.start([0, 1]))
        bench.sleep(0.7e-3)
        assert "ended" not in bench[0].lit_leds | bench[1].lit_leds
        if what == "board":
            bench[1].reset()
        else:
            boards[1].write(relocate(BOARD_BLOCK, BoardRegisters.RESET_CHIP.writes(1)))
        with pytest.raises(BoardError, match="was reset"):
            cluster.run(driver.wait())
        run_and_check(session, all_reduce(), seed=4)


def test_the_drams_model_objects_to_a_forbidden_command():
    with SimulatedBoards(1) as bench:
        (board,) = linked_boards(bench)
        _initialise(board)
        activate = DramRegisters.P0_COMMAND.writes(cs=1, ras=1) + DramRegisters.P0_ISSUE.writes(1)
        board.write(relocate(DRAM_BLOCK, activate))
        with pytest.raises(SimulationError, match="a bank that was open was activated"):
            board.write(relocate(DRAM_BLOCK, activate))


def test_a_bench_refuses_what_it_cannot_do(pair):
    bench, _ = pair
    with pytest.raises(SimulationError, match="1 or 2 boards"):
        SimulatedBoards(3)
    with pytest.raises(SimulationError, match="no outside peer"):
        bench[0].send_frame(bytes(60))
    with pytest.raises(SimulationError, match="the DRAM has no 8 bytes"):
        bench[0].read_dram((512 << 20) - 4, 8)
