"""Programs that go wrong end in an error that says where, and leave the chips usable."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, Kind, ProgramBuilder, compile_program
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.control_registers import ABORT_WAIT_CYCLES
from rtl.spec.registers import CONTROL_BASE, engine_base, relocate
from rtl.spec.work import Status
from rtl.spec.wqe import Opcode
from sim.host import control, engine
from sim.host.bus import Block, BusError
from sim.host.diagnosis import DeviceFault
from sim.host.driver import Driver, MemoryDamage
from sim.native.session import RtlOptions, RtlSession
from sim.reference.scoreboard import count_wrong, seeded_inputs

GOOD = compile_program(Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=3001), SLICE)


@pytest.fixture
def session():
    with RtlSession(SLICE, 2, options=RtlOptions(patience_cycles=8000)) as session:
        yield session


def fault_of(session, builder):
    with pytest.raises(DeviceFault) as caught:
        session.run(builder.build())
    assert session.run(GOOD).wrong == 0
    return caught.value


def test_a_stuck_run_names_rank_engine_wqe_and_cause(session):
    builder = ProgramBuilder(SLICE, 2)
    flag = builder.buffer("flag", 64, memory="sram", initial=b"\x02")
    end, _ = builder.connect(0, 1)
    receiver = builder.subgraph(0)
    receiver.nop()
    receiver.nop(after=receiver.recv(end, flag.address + 8, 16))
    builder.subgraph(1).wait(flag.address, 5)

    fault = fault_of(session, builder)
    assert [(stall.rank, stall.engine) for stall in fault.stalls] == [(0, 0), (1, 0)]
    first, second = str(fault).splitlines()[1:]
    assert "rank 0, engine 0" in first
    assert "wqe_sync at WQE 2, waiting for WQE 1 (RECV)" in first
    assert "QP 0 of NIC 0, connected to rank 1" in first
    assert f"word at {flag.address:#x}, now 2, is GE 5" in second


def test_the_chip_times_out_by_itself(session):
    builder = ProgramBuilder(SLICE, 2)
    builder.subgraph(1).wait(builder.buffer("flag", 4, initial=b"").address, 1)
    cluster, driver = session.cluster, session.driver
    cluster.run(driver.load(builder.build()))
    driver.patience_cycles = 1 << 30
    with pytest.raises(DeviceFault, match="held by a WAIT") as caught:
        cluster.run(driver.launch())
    assert caught.value.faults[1].status is Status.TIMED_OUT


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (Status.BAD_WQE, {"opcode": 99}),
        (Status.BAD_WQE, {"opcode": Opcode.SEND, "nic": 7}),
        (Status.MEMORY_ERROR, {"opcode": Opcode.SET, "target": 64}),
        (Status.MEMORY_ERROR, {"opcode": Opcode.REDUCE, "length": 4096}),
        (Status.LOCAL_QP_ERROR, {"opcode": Opcode.SEND, "qp": 100}),
        (Status.REMOTE_ACCESS_ERROR, {"opcode": Opcode.WRITE, "source": 1 << 40, "length": 8}),
    ],
)
def test_a_bad_wqe_is_a_named_fault(session, status, fields):
    builder = ProgramBuilder(SLICE, 2)
    builder.connect(0, 1)
    wqes = builder.subgraph(1)
    wqes.nop()
    wqes.add(**fields)
    fault = fault_of(session, builder)
    assert (fault.faults[1].status, fault.faults[1].engine, fault.faults[1].wqe) == (status, 0, 1)
    assert f"rank 1: {status.name}" in str(fault)


def test_an_illegal_instruction_is_a_named_fault(session):
    cluster = session.cluster
    cluster.run(session.driver.load(GOOD))
    nop_then_junk = bytes.fromhex("13000000ffffffff")
    writes = relocate(engine_base(0), engine.load_firmware(SLICE.chip, nop_then_junk))
    cluster.run(Block(cluster.bus(1)).apply(writes))
    with pytest.raises(DeviceFault, match=r"rank 1: ILLEGAL_INSTRUCTION .*PC 0x4") as caught:
        session.run(GOOD)
    assert caught.value.faults[1].source is None  # that code is not the standard firmware's


@pytest.mark.parametrize("offset", [-1, 100])
def test_one_byte_outside_a_buffer_is_noticed(session, offset):
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 100, initial=b"")
    builder.subgraph(1).copy(data.address + offset, data.address + 50, 1)
    with pytest.raises(MemoryDamage, match="rank 1 wrote just outside its buffer data"):
        session.run(builder.build())


def test_the_scoreboard_counts_one_flipped_bit(session):
    inputs = seeded_inputs(GOOD, 1)
    outputs = session.run(GOOD, inputs).outputs
    assert count_wrong(GOOD, inputs, outputs) == 0
    outputs[0][1].view(np.uint32)[17] ^= 1
    assert count_wrong(GOOD, inputs, outputs) == 1


def test_the_host_touches_nothing_between_launch_and_interrupt(session, monkeypatch):
    cluster, driver = session.cluster, session.driver
    inputs = seeded_inputs(GOOD, 1)
    cluster.run(driver.load(GOOD))
    driver.write_inputs(inputs)
    calls, call = [], cluster._call

    def spy(name, *arguments):
        if name in ("access", "copy"):
            calls.append((arguments[0], cluster.cycle, name, arguments[1]))
        call(name, *arguments)

    monkeypatch.setattr(cluster, "_call", spy)
    launch = cluster.run(driver.launch())
    [(launch_register, _)] = relocate(CONTROL_BASE, control.launch())
    for rank, interrupt in launch.interrupts.items():
        before = [touch for touch in calls if touch[0] == rank and touch[1] < interrupt]
        assert before == [(rank, launch.started, "access", launch_register)]
    assert count_wrong(GOOD, inputs, driver.read_outputs()) == 0


def test_an_unmapped_register_is_refused(session):
    for address in (0x1_0000, engine_base(1), 0xFFC):
        with pytest.raises(BusError, match=f"{address:#x}"):
            session.cluster.run(session.cluster.bus(0).read(address))


def test_a_program_for_another_cluster_is_refused(session):
    with pytest.raises(ValueError, match="3 ranks"):
        session.run(replace(GOOD, ranks=3))


def test_stale_data_behind_a_flag_is_neither_done_nor_passed_on():
    """Rank 1's memory refuses the data, yet takes the flag that follows it."""
    builder = ProgramBuilder(SLICE, 3)
    flags = builder.buffer("flags", 8, memory="sram", initial=b"\x01")
    one, flag = flags.address, flags.address + 4
    region = replace(builder.region(flags), address=0, bytes=flags.address + flags.bytes)
    (to_1, _), (to_2, _) = builder.connect(0, 1), builder.connect(1, 2)
    first, middle = builder.subgraph(0), builder.subgraph(1)
    first.write(to_1, one, 64, 4, region)  # no memory is mapped there
    first.write(to_1, one, flag, 4, region)
    middle.wait(flag, 1)
    middle.write(to_2, one, flag, 4, region)
    builder.subgraph(2).wait(flag, 1)

    with RtlSession(SLICE, 3, options=RtlOptions(threads=1)) as session:
        with pytest.raises(DeviceFault, match="when the peer's data was stored") as caught:
            session.run(replace(builder.build(), regions=(region,)))
        assert [session.cluster.load(rank, flag, 1)[0] for rank in (1, 2)] == [1, 0]
    statuses = {rank: fault.status for rank, fault in caught.value.faults.items()}
    assert statuses == {1: Status.MEMORY_ERROR, 0: Status.REMOTE_OPERATION_ERROR}


def test_both_ends_of_a_refused_write_name_the_cause(session):
    builder = ProgramBuilder(SLICE, 2)
    flag = builder.buffer("flag", 4, initial=b"").address
    end, _ = builder.connect(0, 1)
    builder.subgraph(0).add(Opcode.WRITE, qp=end.qp, source=flag, target=flag, length=4)
    builder.subgraph(1).wait(flag, 1)
    faults = fault_of(session, builder).faults
    assert [(faults[rank].status, faults[rank].qp, faults[rank].wqe) for rank in (0, 1)] == [
        (Status.REMOTE_ACCESS_ERROR, 0, 0),
        (Status.REMOTE_ACCESS_ERROR, 0, None),
    ]


def test_a_failed_recv_is_named_by_its_wqe(session):
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 10_000).address
    sender, receiver = builder.connect(0, 1)
    builder.subgraph(0).send(sender, data, 10_000)
    wqes = builder.subgraph(1)
    wqes.nop()
    wqes.recv(receiver, 64, 10_000)  # its first packet fails, long before it could complete
    fault = fault_of(session, builder).faults[1]
    assert (fault.status, fault.wqe) == (Status.MEMORY_ERROR, 1)


@pytest.mark.parametrize("new_driver", [False, True])
def test_an_abandoned_run_does_not_pass_for_the_next(session, new_driver):
    cluster, driver = session.cluster, session.driver
    cluster.run(driver.load(GOOD))
    driver.write_inputs(seeded_inputs(GOOD, 1))
    cluster.run(driver.start([0]))
    cluster.run(cluster.idle(1500))  # its packets are on their way
    with pytest.raises(ValueError, match="the last run is RUNNING on rank 0"):
        cluster.run(driver.launch())

    inputs = seeded_inputs(GOOD, 2)
    outputs, _ = cluster.run((Driver(cluster) if new_driver else driver).run(GOOD, inputs))
    assert count_wrong(GOOD, inputs, outputs) == 0


def test_nothing_of_a_failed_run_lands_after_its_error_is_raised():
    """The copy outlasts the time for which an abort holds the host's bus."""
    system = override_system(SLICE, {"memory.hbm.gb_per_s": 10})
    builder = ProgramBuilder(system, 1)
    size = 128 << 10
    source = builder.buffer("source", size, initial=b"\x07" * size).address
    target = builder.buffer("target", size, initial=b"").address
    wqes = builder.subgraph(0)
    wqes.copy(target, source, size)
    wqes.add(99)
    with RtlSession(system, 1, options=RtlOptions(threads=1)) as session:
        with pytest.raises(DeviceFault, match="BAD_WQE"):
            session.run(builder.build())
        assert session.cluster.cycle > 1.2 * ABORT_WAIT_CYCLES
        assert (session.cluster.load(0, target, size) == 7).all()
