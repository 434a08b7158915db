from dataclasses import replace

import pytest

from hccl_compiler import Kind, ProgramBuilder
from hccl_compiler.errors import HcclError
from hccl_compiler.system import FPGA, MTIA300, SLICE
from rtl.spec.work import Status
from rtl.spec.wqe import Compare, Flow, Opcode
from sim.host.diagnosis import DeviceFault
from sim.model import grid
from sim.model.engine import run_model, simulate
from sim.model.overlap import overlap
from sim.run import run_program
from tests.model.support import MIB, program_of

HBM = SLICE.memory.hbm.base


def test_what_the_model_cannot_know_is_none():
    result = run_program(program_of(Kind.ALL_REDUCE, 4, MIB), engine="model")
    assert (result.wrong, result.outputs, result.retransmits, result.timeline) == (None,) * 4
    assert result.cycles and result.bottleneck == "scale-up links"


@pytest.mark.parametrize("kind", [Kind.GATHER, Kind.SCATTER])
def test_a_link_that_is_full_in_either_direction_is_the_bottleneck(kind):
    result = run_model(program_of(kind, 16, 1 << 30, MTIA300))
    assert result.bottleneck.endswith("links") and result.utilisation[result.bottleneck] > 0.9


def test_inputs_are_refused():
    with pytest.raises(HcclError, match="moves no data"):
        run_program(program_of(Kind.BARRIER, 2, 0), [], engine="model")


def test_buffers_need_no_room_on_the_host():
    program = program_of(Kind.SEND_RECV, 4, 64 << 30)
    assert 97 < run_program(program, engine="model").busbw < 98.04


def test_a_narrow_chip_is_bound_by_its_own_link():
    assert 0.5 < run_model(program_of(Kind.SEND_RECV, 2, 4 * MIB, FPGA)).busbw < 0.579


@pytest.mark.parametrize(
    ("compare", "value", "holds"),
    [
        *((Compare.EQ, 7, True), (Compare.EQ, 6, False), (Compare.NE, 0, True)),
        *((Compare.GE, 7, True), (Compare.GE, 8, False), (Compare.LT, 0, False)),
    ],
)
def test_a_flags_value_follows_sets_copies_and_sends(compare, value, holds):
    builder = ProgramBuilder(SLICE, 2)
    words = builder.buffer("words", 64, initial=b"").address
    near, far = builder.connect(0, 1)
    sender = builder.subgraph(0)
    sender.set(words, 7, flow=Flow.FENCE)
    sender.copy(words + 4, words, 4, flow=Flow.FENCE)
    sender.send(near, words, 8)
    builder.subgraph(1).recv(far, words + 16, 8)
    builder.subgraph(1).wait(words + 20, value, compare)
    if holds:
        issued, completed = run_model(builder.build(), trace=True).timeline
        assert completed[-1] > issued[2] + SLICE.cycles(1000)
    else:
        with pytest.raises(DeviceFault, match=f"rank 1, engine 0.*now 7, is {compare.name}"):
            run_model(builder.build())


def test_rx_sync_waits_for_receives_alone():
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 8 * MIB).address
    near, far = builder.connect(0, 1)
    wqes = builder.subgraph(0)
    wqes.recv(near, data, 64)
    wqes.copy(data + MIB, data + 4 * MIB, 2 * MIB)
    wqes.nop(flow=Flow.RX_SYNC)
    builder.subgraph(1).send(far, data, 64)
    issued, completed = run_model(builder.build(), trace=True).timeline
    assert completed[0] < issued[2] < completed[1]


def test_a_compiled_program_with_a_lost_flag_deadlocks():
    program = program_of(Kind.ALL_REDUCE, 32, MIB, MTIA300)
    wqes = program.wqes.copy()
    wait = (wqes["opcode"] == Opcode.WAIT).argmax()
    wqes["source"][wait], wqes["count"][wait] = program.launch_counter + 8, 1
    with pytest.raises(
        DeviceFault, match=r"(?s)rank 0, engine 0: .* held by a WAIT.*raises the launch flag.*more"
    ):
        run_model(replace(program, wqes=wqes))


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (Status.BAD_WQE, {"opcode": 200}),
        (Status.BAD_WQE, {"opcode": Opcode.NOP, "wqe_sync": 2}),
        (Status.BAD_WQE, {"opcode": Opcode.WAIT, "source": HBM + 1}),
        (Status.MEMORY_ERROR, {"opcode": Opcode.REDUCE, "length": 4096}),
        (Status.MEMORY_ERROR, {"opcode": Opcode.WAIT, "source": 2**64 - 4}),
        (Status.LOCAL_QP_ERROR, {"opcode": Opcode.SEND, "qp": 100}),
        (Status.REMOTE_ACCESS_ERROR, {"opcode": Opcode.WRITE, "source": HBM, "length": 8}),
    ],
)
def test_a_bad_wqe_is_a_named_fault(status, fields):
    builder = ProgramBuilder(SLICE, 2)
    builder.connect(0, 1)
    wqes = builder.subgraph(1)
    wqes.nop()
    wqes.add(**fields)
    with pytest.raises(DeviceFault, match=f"rank 1: {status.name} at .* WQE 1"):
        run_model(builder.build())


@pytest.mark.parametrize(
    ("table", "field", "value", "cause"),
    [
        ("subgraphs", "window", 0, "window 0"),
        ("subgraphs", "engine", 1, "engine 1"),
        ("subgraphs", "count", 999, "tile"),
        ("connections", "peer", 9, "does not join"),
        ("connections", "peer_qp", 9, "no other end"),
    ],
)
def test_a_damaged_table_is_refused(table, field, value, cause):
    program = program_of(Kind.ALL_REDUCE, 2, 4096)
    rows = getattr(program, table).copy()
    rows[field][0] = value
    with pytest.raises(HcclError, match=cause):
        run_model(replace(program, **{table: rows}))


@pytest.mark.parametrize(
    ("kernel", "cycles"),
    [
        (grid.gemm(), 2 * 256 * 256 * 64 / 2048),
        (grid.vector_add(), 72 * 3 * 65536 / (6100 * 0.91 / 1.9)),
    ],
)
def test_a_kernel_alone_runs_at_its_roofline(kernel, cycles):
    run = simulate(ProgramBuilder(MTIA300, 1).build(), kernel=kernel, kernel_cycles=1e6)
    assert run.step_cycles == pytest.approx(cycles, rel=0.01)


def test_only_contention_for_memory_slows_a_kernel():
    def slowdown(kernel, changes=None):
        program = program_of(Kind.ALL_REDUCE, 4, 256 * MIB, MTIA300, changes)
        return overlap(program, kernel, train_packets=8).kernel_slowdown

    assert abs(slowdown(grid.gemm())) < 0.005
    assert slowdown(grid.vector_add()) > 0.15
    assert slowdown(grid.gemm(cached=False)) > 0.05
    assert abs(slowdown(grid.vector_add(), {"memory.hbm.gb_per_s": 1e5})) < 0.005


def test_a_deadlock_is_found_beside_a_kernel():
    builder = ProgramBuilder(SLICE, 1)
    builder.subgraph(0).wait(builder.buffer("flag", 4, initial=b"").address, 1)
    with pytest.raises(DeviceFault, match="held by a WAIT"):
        simulate(builder.build(), kernel=grid.gemm())


def test_a_kernel_must_move_data():
    with pytest.raises(HcclError, match="read or write"):
        grid.Kernel(name="idle", compute_cycles=100)


def test_all_gather_on_128_ranks_reaches_the_published_bandwidth():
    assert run_model(program_of(Kind.ALL_GATHER, 128, 2 << 30, MTIA300)).busbw >= 838


def test_all_reduce_on_uneven_racks_takes_at_most_6_ms():
    assert run_model(program_of(Kind.ALL_REDUCE, 40, 1_574_000_000, MTIA300)).time_us <= 6000


@pytest.mark.parametrize("shape", [{"size": 0}, {"size": 64}, {"depth": 8192}])
def test_a_gemms_tile_must_fit_in_its_matrices(shape):
    with pytest.raises(HcclError, match="from 1 to its size"):
        grid.gemm(**shape)


@pytest.mark.parametrize("cycles", [float("inf"), float("nan")])
def test_a_kernel_that_would_never_stop_is_refused(cycles):
    with pytest.raises(HcclError, match="kernel_cycles"):
        simulate(ProgramBuilder(SLICE, 1).build(), kernel=grid.gemm(), kernel_cycles=cycles)


def test_a_program_shorter_than_a_tile_gives_no_slowdown_to_report():
    builder = ProgramBuilder(SLICE, 1)
    builder.subgraph(0).nop()
    with pytest.raises(HcclError, match=r"before GEMM .* has moved one tile"):
        overlap(builder.build(), grid.gemm())
