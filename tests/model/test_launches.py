"""Launch flags, alternating addresses, REDUCEs of many operands, and launch after launch."""

import numpy as np
import pytest

from hccl_compiler import ProgramBuilder
from hccl_compiler.errors import HcclError
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wire import ACK_BYTES, PACKET_OVERHEAD_BYTES, RETH_BYTES
from rtl.spec.work import Status
from rtl.spec.wqe import DType, Mode, Opcode, ReduceOp
from sim.host.diagnosis import DeviceFault
from sim.model.engine import run_model, simulate

HBM = SLICE.memory.hbm.base
LATE = 50_000


def gather(ranks, size=0, *, raises_counter=True, awaited=None):
    """Every other rank signals rank 0, which waits for all of them, and then signals back."""
    builder = ProgramBuilder(SLICE, ranks)
    flags, data = builder.launch_flags("flags", ranks), builder.buffer("data", max(size, 64))
    region, flag_region = builder.region(data), builder.region(flags)
    subgraphs = [builder.subgraph(rank) for rank in range(ranks)]
    subgraphs[0].wait_for_signals(flags.address + 8, awaited or ranks - 1)
    for rank in range(1, ranks):
        near, far = builder.connect(0, rank)
        at, flag = data.address, flags.address
        subgraphs[rank].write_and_signal(far, at, at, size, region, flag + 8 * rank, flag_region)
        subgraphs[rank].wait_for_signals(flag)
        subgraphs[0].write_and_signal(near, at, at, 0, region, flag, flag_region)
    counter = builder.launch_counter()
    for subgraph in subgraphs if raises_counter else ():
        subgraph.signal(counter)
    return builder.build()


@pytest.mark.parametrize(("size", "train"), [(0, 1), (4, 1), (3 * 4096, 1), (3 * 4096, 2)])
def test_a_write_that_signals_has_one_more_packet_and_one_ack(size, train):
    run = simulate(gather(2, size), train_packets=train)
    data = size + -(-size // 4096) * PACKET_OVERHEAD_BYTES + (RETH_BYTES if size else 0)
    flag = 4 + PACKET_OVERHEAD_BYTES + RETH_BYTES
    assert run.wire_bytes[0].sum(axis=1).tolist() == [flag + ACK_BYTES, data + flag + ACK_BYTES]


@pytest.mark.parametrize("launch", range(4))
@pytest.mark.parametrize("late", [1, 2, 4])
def test_a_wait_for_many_ends_with_the_last_flag_of_its_own_launch(launch, late):
    program, delays = gather(5), np.zeros((4, 5), np.int64)
    prompt = simulate(program, delays=delays).interrupts
    delays[launch, late] = LATE
    moved = simulate(program, delays=delays).interrupts - prompt
    assert not moved[:launch].any()
    assert moved[launch:] == pytest.approx(LATE, abs=500)


def test_a_launch_takes_as_long_as_the_one_before():
    builder = ProgramBuilder(SLICE, 2)
    for rank in range(2):
        for packet in range(2):
            wqes = builder.subgraph(rank, packet=packet)
            for _ in range(37):
                wqes.nop()
        wqes.signal(builder.launch_counter())
    program, delays = builder.build(), np.array([[0, 5], [700, 0], [0, 1 << 30]])
    run = simulate(program, delays=delays, trace=True)
    lengths = np.diff(run.interrupts, axis=0, prepend=0) - delays
    assert lengths == pytest.approx(run_model(program).cycles, abs=1)
    assert run.result.cycles == run.interrupts.max()
    assert run.result.timeline[0].min() > run.interrupts[1, 0]


def test_a_launch_takes_its_number_from_the_counter():
    """If the counter stays as it is, the flags of the first launch satisfy the second."""
    run = simulate(gather(2, raises_counter=False), delays=[[0, 0], [0, LATE]])
    assert run.interrupts[1, 0] < LATE


def test_a_flag_that_nobody_raises_is_a_deadlock():
    with pytest.raises(
        DeviceFault, match=r"rank 0, .* launch 1 raises the 3 launch flags .* missing: 2]"
    ):
        run_model(gather(3, awaited=3))


def test_only_an_even_launch_alternates():
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 64)
    wqes, at = builder.subgraph(0), data.address
    end, _ = builder.connect(0, 1)
    wqes.write(end, at, at, 64, builder.region(data), mode=Mode.ALTERNATE_TARGET, alternate=64)
    wqes.signal(builder.launch_counter())
    assert run_model(builder.build()).cycles
    with pytest.raises(DeviceFault, match="rank 0 in launch 2: REMOTE_ACCESS_ERROR"):
        run_model(builder.build(), delays=np.zeros((2, 2)))


def reduction(size, count, dtype=DType.FP32, op=ReduceOp.SUM, place=0, system=SLICE):
    builder = ProgramBuilder(system, 1)
    own = builder.buffer("own", size).address
    others = builder.buffer("others", max(count, 2) * size, memory="sram").address
    fields = {"count": count, "place": place, "stride": size}
    builder.subgraph(0).reduce(others, own, others, size, dtype, op, **fields)
    return run_model(builder.build())


@pytest.mark.parametrize(
    ("count", "dtype", "op", "cycles_a_beat"),
    [
        (0, DType.BF16, ReduceOp.SUM, 1),
        (2, DType.BF16, ReduceOp.SUM, 1),
        (9, DType.FP32, ReduceOp.SUM, 8),
        (9, DType.BF16, ReduceOp.SUM, 16),
        (3, DType.FP16, ReduceOp.SUM, 4),
        (9, DType.BF16, ReduceOp.MAX, 8),
        (9, DType.BF16, ReduceOp.COPY, 1),
    ],
)
def test_a_reduce_takes_a_pass_for_each_operand_but_the_first(count, dtype, op, cycles_a_beat):
    short, long = (reduction(size, count, dtype, op).cycles for size in (1 << 18, 1 << 19))
    assert long - short == pytest.approx((1 << 18) / SLICE.chip.nmc.width * cycles_a_beat, rel=0.03)


@pytest.mark.parametrize("place", [0, 1, 4])
def test_each_operand_loads_its_own_tier(place):
    result, memory = reduction(1 << 16, 5, place=place), SLICE.memory
    for name, tier, operands in (
        ("HBM", memory.hbm, 1),
        ("SRAM", memory.sram, 5 - memory.sram.duplex),
    ):
        moved = result.utilisation[name] * result.time_us * tier.gb_per_s * 1000
        assert moved == pytest.approx(operands << 16)


def test_a_chip_refuses_more_operands_than_it_has():
    with pytest.raises(DeviceFault, match="BAD_WQE"):
        reduction(64, 3, system=override_system(SLICE, {"chip.nmc.operands": 2}))


WAIT = {"opcode": Opcode.WAIT, "mode": Mode.SIGNAL, "source": HBM, "count": 1}
WRITE = {"opcode": Opcode.WRITE, "mode": Mode.SIGNAL, "operand": HBM}
REDUCE = {"opcode": Opcode.REDUCE, "source": HBM, "operand": HBM, "target": HBM, "length": 4}


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (Status.BAD_WQE, {"opcode": Opcode.NOP, "spare1": 1}),
        (Status.BAD_WQE, {"opcode": Opcode.SEND, "mode": Mode.SIGNAL}),
        (Status.BAD_WQE, {"opcode": Opcode.SET, "mode": Mode.SIGNAL, "target": HBM + 4}),
        (Status.BAD_WQE, WAIT | {"count": 0}),
        (Status.BAD_WQE, WAIT | {"count": 129}),
        (Status.BAD_WQE, WAIT | {"source": HBM + 4}),
        (Status.BAD_WQE, WAIT | {"source": HBM + 4088, "count": 2}),
        (Status.BAD_WQE, WRITE | {"operand": HBM + 4}),
        (Status.BAD_WQE, WRITE | {"mode": Mode.ALTERNATE_OPERAND}),
        (Status.BAD_WQE, REDUCE | {"mode": 64}),
        (Status.BAD_WQE, REDUCE | {"mode": Mode.CAPPED}),
        (Status.BAD_WQE, REDUCE | {"mode": Mode.ALTERNATE_SOURCE, "alternate": 32}),
        (Status.BAD_WQE, REDUCE | {"count": 1}),
        (Status.BAD_WQE, REDUCE | {"count": 33}),
        (Status.BAD_WQE, REDUCE | {"count": 3, "place": 3}),
        (Status.BAD_WQE, REDUCE | {"count": 3, "value": 2}),
        (Status.MEMORY_ERROR, WAIT | {"source": 2**64 - 8}),
        (
            Status.MEMORY_ERROR,
            REDUCE | {"count": 3, "value": 4, "operand": SLICE.memory.hbm.end - 4},
        ),
        (Status.REMOTE_ACCESS_ERROR, WRITE),
    ],
)
def test_bad_fields_are_a_named_fault(status, fields):
    builder = ProgramBuilder(SLICE, 2)
    builder.connect(0, 1)
    builder.launch_counter()
    builder.subgraph(1).add(**fields)
    with pytest.raises(DeviceFault, match=f"rank 1: {status.name} at .* WQE 0"):
        run_model(builder.build())


def test_a_program_with_no_counter_has_no_mode_and_one_launch():
    builder = ProgramBuilder(SLICE, 1)
    builder.subgraph(0).signal(builder.launch_flags("flag", 1).address)
    with pytest.raises(DeviceFault, match="BAD_WQE"):
        run_model(builder.build())
    with pytest.raises(HcclError, match="no launch counter"):
        run_model(builder.build(), delays=[[0], [0]])


@pytest.mark.parametrize(
    "delays",
    [[0, 0], [[0]], np.zeros((0, 2)), [[0, -1]], [[0, np.nan]], [[0, 2**48]], [[0, 0], [0]], "x"],
)
def test_bad_delays_are_refused(delays):
    with pytest.raises(HcclError, match="delays must"):
        run_model(gather(2), delays=delays)
