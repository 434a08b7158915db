"""The driver runs the RTL through a board's link, and recovers from what boards meet."""

import re
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.system import ECPIX5
from hccl_compiler.system_file import override_system
from rtl.spec._board import Operation
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import nic_base
from rtl.spec.work import Status
from sim.hardware import BoardError, BoardSession, self_test
from sim.host.diagnosis import DeviceFault
from sim.run import run_program
from tests.hardware.mock_boards import SYSTEM, MockBoards

COUNT = 751
INPUTS = [[np.arange(COUNT, dtype=np.int32) * factor for factor in (1, 1000)]]
SUM = np.arange(COUNT) * 1001
HASTY = override_system(SYSTEM, {"network.ack_timeout_us": 60})


def all_reduce(system=SYSTEM):
    collective = Collective(kind="all_reduce", group=range(2), count=COUNT, dtype="int32")
    return compile_program(collective, system)


def assert_sums(outputs):
    assert [np.array_equal(output, SUM) for output in outputs[0]] == [True, True]


@pytest.fixture
def bench():
    with MockBoards(2) as bench:
        yield bench


def test_boards_give_the_sums_and_about_the_cycles_of_the_simulators_driver(bench):
    program = all_reduce()
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        result = session.run(program, INPUTS, repeat=2, warmup=1)
    assert_sums(result.outputs)
    assert (result.wrong, result.engine, result.warnings) == (0, "simulated board", ())
    simulated = run_program(program, INPUTS)
    assert result.launch_cycles == pytest.approx([simulated.cycles] * 2, rel=0.03)
    assert result.counters["nic.tx_payload_bytes"] == 3 * simulated.counters["nic.tx_payload_bytes"]


def test_a_wrong_element_is_counted(bench):
    program, load = all_reduce(), bench.boards[1].load
    output = (program.operations[0].outputs[1], 4 * COUNT)
    bench.boards[1].load = lambda *span: (
        b"\xff" + load(*span)[1:] if span == output else load(*span)
    )
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        assert session.run(program, INPUTS, repeat=2).wrong == 2


def test_what_an_earlier_run_left_in_memory_does_not_pass_for_a_result(bench):
    program = all_reduce()
    idle = replace(program, wqes=program.wqes[:0], subgraphs=program.subgraphs[:0])
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        assert_sums(session.run(program, INPUTS).outputs)
        session.cluster.run(session.driver.load(idle))
        assert not np.equal(session.driver.read_outputs()[0], SUM).any()


def test_an_earlier_launch_on_the_same_inputs_does_not_pass_for_a_later_one(bench):
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        launch, cycles = session._launch, []

        def launch_only_once(*arguments):
            cycles[:] = cycles or launch(*arguments)
            return cycles

        session._launch = launch_only_once
        assert session.run(all_reduce(), INPUTS, repeat=2).wrong == 2 * COUNT


def test_a_board_that_is_launched_late_gives_a_warning_about_the_time(bench):
    post = bench.boards[1].post

    def post_late(writes):
        if writes == ControlRegisters.LAUNCH.writes(1):
            bench.serve()
            bench.sleep(30e-6)
        post(writes)

    bench.boards[1].post = post_late
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        [warning] = session.run(all_reduce()).warnings
    assert re.match(r"The boards' own times differ by \d\d\.\d us", warning)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_boards_may_be_launched_in_any_order_seconds_apart(bench, order):
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        cluster, driver = session.cluster, session.driver
        cluster.run(driver.load(all_reduce()))
        driver.write_inputs(INPUTS)
        cluster.run(driver.start(order[:1]))
        with pytest.raises(HcclError, match=f"start rank {order[1]} before"):
            cluster.run(driver.wait())
        bench.sleep(5)
        cluster.run(driver.start(order[1:]))
        cluster.run(driver.wait())
        assert_sums(driver.read_outputs())


def test_a_board_that_is_reset_in_mid_run_is_named_and_then_set_up_again(bench):
    def reset_once():
        bench.on_sleep = lambda: None
        bench.ports[1].reset()

    def next_psn():
        bench.boards[0].write([(nic_base(0) + NicRegisters.QP_INDEX.offset, 0)])
        return bench.boards[0].read(nic_base(0), NicRegisters.QP_NEXT_PSN)[0]

    with BoardSession(SYSTEM, bench.boards, generation=(1 << 24) - 1) as session:
        cluster, driver = session.cluster, session.driver
        cluster.run(driver.load(all_reduce()))
        old_psn, bench.on_sleep = next_psn(), reset_once
        with pytest.raises(BoardError, match="board 1, which is rank 1, was reset"):
            cluster.run(driver.launch())
        assert_sums(session.run(all_reduce(), INPUTS).outputs)
        assert 1 << 20 < (next_psn() - old_psn) % (1 << 24) < 15 << 20
    assert [len(port.dram.commands) for port in bench.ports] == [146, 2 * 146]


def test_outputs_that_were_read_from_a_board_that_has_been_reset_are_not_given(bench):
    with BoardSession(SYSTEM, bench.boards, generation=1) as session:
        session.run(all_reduce())
        bench.ports[0].reset()
        with pytest.raises(BoardError, match="rank 0, was reset"):
            session.driver.read_outputs()


def test_a_pulled_cable_is_a_fault_that_says_so_and_the_next_run_is_right(bench):
    with BoardSession(HASTY, bench.boards, generation=1) as session:
        bench.cluster.set_link(1, 0, up=False)
        bench.ports[1].registers[0x18] = 0
        with pytest.raises(DeviceFault, match="the peer never answered") as raised:
            session.run(all_reduce(), INPUTS)
        assert {fault.status for fault in raised.value.faults.values()} == {Status.RETRY_EXCEEDED}
        assert raised.value.__notes__ == ["the Ethernet link of board 1 is down"]
        bench.cluster.set_link(1, 0, up=True)
        bench.ports[1].registers[0x18] = 0b1101
        assert_sums(session.run(all_reduce(), INPUTS).outputs)


def test_a_new_session_takes_over_from_a_host_that_died_in_mid_run(bench):
    dead = BoardSession(SYSTEM, bench.boards, generation=1)
    dead.cluster.run(dead.driver.load(all_reduce()))
    dead.cluster.run(dead.driver.start([0]))
    bench.sleep(1e-3)
    with BoardSession(SYSTEM, bench.boards, generation=2) as session:
        assert_sums(session.run(all_reduce(), INPUTS).outputs)


def test_a_host_may_launch_long_before_another_has_set_its_board_up(bench):
    program = all_reduce()
    early, late = (
        BoardSession(HASTY, {rank: bench.boards[rank]}, ranks=2, generation=9) for rank in (1, 0)
    )
    early.cluster.run(early.driver.load(program))
    early.driver.write_inputs(INPUTS)
    early.cluster.run(early.driver.start([1]))
    bench.cluster.run(bench.cluster.idle(60_000))
    assert bench.boards[1].read(nic_base(0), NicRegisters.TIMEOUTS)[0] > 8
    result = late.run(program, INPUTS)
    assert (result.wrong, result.outputs) == (0, None)
    assert "Only 1 of the 2 ranks" in result.warnings[0]
    early.cluster.run(early.driver.wait())
    assert np.array_equal(early.driver._memory.outputs_of(1)[0, 1], SUM)


def test_a_peer_that_never_comes_ends_in_a_time_out_that_says_what_waits(bench):
    system = override_system(SYSTEM, {"network.watchdog_ms": 0.1})
    with (
        BoardSession(system, {0: bench.boards[0]}, ranks=2, generation=9) as session,
        pytest.raises(DeviceFault, match=r"(?s)TIMED_OUT.*rank 0, engine 0: packet 0"),
    ):
        session.run(all_reduce())


@pytest.mark.parametrize(
    ("system", "complaint"),
    [
        (ECPIX5, "board 0 has the chip of fpga at 80 MHz, .* but system ecpix5 has one at 75 MHz"),
        (override_system(SYSTEM, {"memory.hbm.base": 1 << 29}), "ends at 0x20000000"),
    ],
)
def test_a_program_that_does_not_suit_the_bitstream_changes_no_board(bench, system, complaint):
    with BoardSession(system, bench.boards) as session, pytest.raises(HcclError, match=complaint):
        session.run(all_reduce(system))
    assert not bench.ports[0].dram.commands


def test_a_board_passes_its_self_test_with_no_cable():
    with MockBoards(1) as bench:
        bench.cluster.set_link(0, 0, up=False)
        bench.ports[0].registers[0x18] = 0b1011
        found = self_test(bench.boards[0], SYSTEM)
        assert found.passed, found.summary()
        assert len(found.checks) == 5
        assert "runs at 100 Mb/s and full duplex" in found.warnings[0]
        assert bench.boards[0].read(
            nic_base(0), NicRegisters.LOOPBACK, NicRegisters.TX_PACKETS
        ) == [
            0,
            6,
        ]


def test_the_self_test_names_the_first_part_that_fails():
    with MockBoards(1) as bench:
        bench.ports[0].dram.eyes[0] = set()
        found = self_test(bench.boards[0], SYSTEM)
    assert not found.passed
    assert [check.passed for check in found.checks] == [True, True, False]
    assert "DRAM      FAILED  lane 0" in found.summary()


def reset_board(port):
    port.reset()


def lose_the_next_store(port):
    def spoil_once(_, packet):
        if is_store := packet[1] != Operation.READ:
            port.spoils = lambda *_: False
        return is_store

    port.spoils = spoil_once


@pytest.mark.parametrize("harm", [reset_board, lose_the_next_store])
def test_harm_at_any_moment_gives_an_error_or_the_right_sums(bench, harm):
    port, program, errors = bench.ports[1], all_reduce(), 0
    write, writes_left = port.write, -1

    def write_and_harm(data):
        nonlocal writes_left
        if (writes_left := writes_left - 1) == 0:
            harm(port)
        write(data)

    port.write = write_and_harm
    with BoardSession(HASTY, bench.boards, generation=1) as session:
        session.run(program)
        writes_left = 0
        session.run(program)
        for moment in range(1, -writes_left, 11):
            writes_left = moment
            try:
                assert_sums(session.run(program, INPUTS).outputs)
            except BoardError:
                errors += 1
        writes_left, port.spoils = 0, lambda *_: False
        assert_sums(session.run(program, INPUTS).outputs)
    assert errors
