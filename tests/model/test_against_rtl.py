"""Fails when the model and the RTL drift apart. `make calibrate` follows a change to the RTL."""

import numpy as np
import pytest

from hccl_compiler import Collective, Kind, ProgramBuilder, compile_program
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import Flow, Opcode
from sim.host.diagnosis import DeviceFault
from sim.make.accuracy import MEAN_LIMIT, WORST_LIMIT, _check_graphs, rtl_cycles
from sim.make.calibrate import measure
from sim.model.engine import run_model
from sim.model.microbenchmarks import _splits_of, microbenchmarks
from sim.native.session import RtlOptions, RtlSession
from sim.run import run_program
from tests.model.support import program_of


def moments(result):
    tasks = [] if result.task_cycles is None else result.task_cycles[:, 2:].T
    return np.concatenate([*result.timeline, *tasks])


def test_the_constants_still_fit_the_microbenchmarks():
    for name, rtl in measure(microbenchmarks(SLICE)).items():
        model = run_model(rtl.program, trace=True, splits=_splits_of(rtl.program))
        assert model.cycles == pytest.approx(rtl.cycles, rel=0.03, abs=40), (
            f"{name}: make calibrate"
        )
        apart = np.abs(moments(model) - moments(rtl)).mean()
        assert apart < max(0.04 * rtl.cycles, 40), f"{name}: make calibrate"


def test_collectives_take_as_long_as_on_the_rtl():
    slow_memory = {"memory.hbm.gb_per_s": 150}
    programs = [
        program_of(Kind.ALL_REDUCE, 3, 6000),
        program_of(Kind.ALL_REDUCE, 3, 600_000),
        compile_program(Collective.of_size(Kind.REDUCE_SCATTER, 3, 90_000, dtype="bf16"), SLICE),
        program_of(Kind.GATHER, 3, 900_000),
        program_of(Kind.ALL_TO_ALL, 3, 150_000, triggered=True),
        program_of(Kind.ALL_REDUCE, 2, 500_000, changes=slow_memory),
    ]
    errors = [
        abs(run_model(program).cycles / cycles - 1)
        for program, cycles in zip(programs, rtl_cycles(programs), strict=True)
    ]
    assert np.mean(errors) <= MEAN_LIMIT and max(errors) <= WORST_LIMIT, errors


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        (Kind.REDUCE_SCATTER, 2, {"memory.hbm.latency_ns": 1000}),  # outlasts the read buffers
        (Kind.GATHER, 4, {"memory.hbm.gb_per_s": 60}),  # the receiver pauses the switch
    ],
)
def test_slow_memory_costs_as_much_as_on_the_rtl(kind, ranks, changes):
    model, rtl = both(program_of(kind, ranks, 512 << 10, changes=changes))
    assert model.cycles == pytest.approx(rtl.cycles, rel=WORST_LIMIT) and not model.warnings


@pytest.mark.parametrize("memory", ["sram", "hbm"])
def test_many_operands_wait_for_distant_memory_as_on_the_rtl(memory):
    builder = ProgramBuilder(override_system(SLICE, {"memory.hbm.latency_ns": 1000}), 1)
    own, others = builder.buffer("own", 1 << 16), builder.buffer("others", 1 << 20, memory=memory)
    addresses = (own.address, own.address, others.address)
    builder.subgraph(0).reduce(*addresses, own.bytes, count=16, stride=own.bytes)
    model, rtl = both(builder.build())
    assert model.cycles == pytest.approx(rtl.cycles, rel=MEAN_LIMIT)


def test_skewed_launches_take_as_long_as_on_the_rtl():
    program = program_of(Kind.ALL_REDUCE, 3, 6000)
    model, rtl = (
        run_program(program, engine=each, repeat=6, skew_us=2) for each in ("model", "rtl")
    )
    assert model.time_us == pytest.approx(rtl.time_us, rel=MEAN_LIMIT)


def test_graphs_take_as_long_as_on_the_rtl():
    assert _check_graphs([2, 19, 25])


def test_tasks_that_one_packet_releases_reach_the_grid_in_the_rtls_order():
    builder = ProgramBuilder(SLICE, 1)
    packets = [(2, []), (0, [0]), (1, [0]), (2, []), (3, [0]), (1, [3]), (0, [3]), (3, [1, 3])]
    for packet, (stream, after) in enumerate(packets):
        task = builder.task(f"task {packet}", cycles=100)
        builder.packet(0, packet, stream=stream, after=after, task=task)
    model, rtl = both(builder.build())
    assert model.task_cycles[:, 1].tolist() == rtl.task_cycles[:, 1].tolist()


def both(program):
    with RtlSession(program.system, program.ranks) as session:
        return run_model(program, trace=True), session.run(program, trace=True)


def test_pfc_holds_up_a_bystander_as_on_the_rtl():
    """Rank 1 also writes to rank 3, whose port is idle, but is paused for its part in an incast."""
    builder = ProgramBuilder(override_system(SLICE, {"network.switch_buffer_bytes": 250_000}), 4)
    data = builder.buffer("data", 1 << 20)
    region = builder.region(data)
    for rank, peer in ((1, 3), (1, 0), (2, 0), (3, 0)):
        end, _ = builder.connect(rank, peer)
        builder.subgraph(rank).write(end, data.address, data.address, data.bytes, region)
    model, rtl = both(builder.build())
    unhindered = 2 * data.bytes / 51.6 + 5000
    assert rtl.timeline[1][0] > 1.1 * unhindered
    assert model.timeline[1][0] == pytest.approx(rtl.timeline[1][0], rel=WORST_LIMIT)
    assert model.cycles == pytest.approx(rtl.cycles, rel=WORST_LIMIT)


def test_a_late_recv_costs_a_back_off_as_on_the_rtl():
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 256).address
    near, far = builder.connect(0, 1)
    builder.subgraph(0).send(near, data, 256)
    receiver = builder.subgraph(1)
    for _ in range(40):
        receiver.nop(flow=Flow.FENCE)
    receiver.recv(far, data, 256)
    model, rtl = both(builder.build())
    assert rtl.cycles > SLICE.cycles(10_000)
    assert model.cycles == pytest.approx(rtl.cycles, rel=WORST_LIMIT)


def messages(program, repeat=1):
    with pytest.raises(DeviceFault) as model:
        run_model(program, delays=np.zeros((repeat, 2)))
    options = RtlOptions(patience_cycles=8000)
    with RtlSession(SLICE, 2, options=options) as session, pytest.raises(DeviceFault) as rtl:
        session.run(program, repeat=repeat)
    return str(model.value), str(rtl.value)


def test_a_deadlock_is_reported_in_the_drivers_words():
    builder = ProgramBuilder(SLICE, 2)
    flag = builder.buffer("flag", 64, memory="sram", initial=b"\x02").address
    end, _ = builder.connect(0, 1)
    builder.subgraph(0, packet=2).nop()
    receiver = builder.subgraph(0, packet=5)
    receiver.nop()
    receiver.nop(after=receiver.recv(end, flag + 8, 16))
    for _ in range(7):  # one more than has credits
        builder.subgraph(1, window=256).wait(flag, 5)
    model, rtl = messages(builder.build())
    assert model == rtl
    assert "rank 0, engine 0: packet 1, subgraph 0 is held by wqe_sync at WQE 2" in model
    assert "subgraph 6 waits for a slot and credits" in model


def test_a_missing_launch_flag_is_reported_in_the_drivers_words():
    """Flag 1 starts as launch 1 would leave it, and nothing raises it."""
    builder = ProgramBuilder(SLICE, 2)
    flags = builder.buffer("flags", 24, memory="sram", initial=bytes(8) + b"\x01").address
    for rank in range(2):
        wqes = builder.subgraph(rank)
        for flag in (builder.launch_counter(), flags, flags + 16):
            wqes.signal(flag)
        wqes.wait_for_signals(flags, 3, flow=Flow.SYNC)
    model, rtl = messages(builder.build(), repeat=2)
    assert model == rtl
    assert "until launch 2 raises the 3 launch flags" in model and "missing: 1]" in model


def test_a_fault_is_reported_in_the_drivers_words():
    builder = ProgramBuilder(SLICE, 2)
    wqes = builder.subgraph(1)
    wqes.nop()
    wqes.add(Opcode.SET, target=64)
    model, rtl = messages(builder.build())
    assert model == rtl
    assert "rank 1: MEMORY_ERROR" in model


@pytest.mark.parametrize("is_fault", [False, True])
def test_streams_are_reported_in_the_drivers_words(is_fault):
    builder = ProgramBuilder(SLICE, 2)
    flag = builder.buffer("flag", 64, memory="sram", initial=b"").address
    builder.packet(0, 1, stream=3, task=builder.task("quick", cycles=10))
    builder.packet(0, 2, stream=3)
    builder.packet(0, 4, stream=1, after=[1, 2])
    builder.packet(0, 5, stream=2)
    builder.subgraph(0, packet=2).nop()
    wqes = builder.subgraph(0, packet=2)
    wqes.add(Opcode.SET, target=64) if is_fault else wqes.wait(flag, 1)
    model, rtl = messages(builder.build())
    assert model == rtl
    assert "waits for the semaphore of stream 3, now 1, to reach 2" in model
