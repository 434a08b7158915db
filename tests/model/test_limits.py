"""Extreme systems and jobs give a result or a refusal, and can always be stopped."""

import signal
import time

import pytest

from hccl_compiler import Kind, ProgramBuilder
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import Flow
from sim.model import grid
from sim.model.engine import run_model, simulate
from sim.model.overlap import overlap
from tests.model.support import MIB, program_of

A_SECOND_AWAY = {"network.scale_up_latency_ns": 1e9}


def writes(changes, count, size, flow=0):
    builder = ProgramBuilder(override_system(SLICE, changes), 2)
    data = builder.buffer("data", size)
    region, (end, _), wqes = builder.region(data), builder.connect(0, 1), builder.subgraph(0)
    for _ in range(count):
        wqes.write(end, data.address, data.address, size, region, flow=flow)
    return builder.build()


def test_a_long_link_adds_its_round_trips_and_nothing_else():
    near, far = (run_model(writes(each, 1000, 64, flow=Flow.FENCE)) for each in ({}, A_SECOND_AWAY))
    assert far.cycles - near.cycles == pytest.approx(1000 * 2 * SLICE.cycles(1e9 - 1000), abs=1000)
    assert far.warnings


def test_events_that_are_far_apart_keep_their_order():
    """Each packet takes longer than a turn of the timing wheel."""
    changes = {"network.link_gbit_per_s": 0.008}
    slow = run_model(program_of(Kind.GATHER, 9, 9 * MIB, changes=changes))
    assert slow.time_us == pytest.approx(8 * MIB * (4096 + 82) / 4096, rel=0.01)
    _, completed = run_model(writes(changes, 200, 4096), trace=True).timeline
    assert completed.tolist() == sorted(completed)


@pytest.mark.parametrize(
    "field",
    [
        *("network.link_gbit_per_s", "network.scale_up_latency_ns"),
        *("memory.sram.gb_per_s", "memory.sram.latency_ns"),
        *("memory.hbm.gb_per_s", "memory.hbm.latency_ns"),
    ],
)
def test_an_extreme_field_gives_a_result_on_the_right_side(field):
    least, usual, greatest = (
        run_model(program_of(Kind.ALL_REDUCE, 3, 65536, changes=changes, algorithm="ring")).cycles
        for changes in ({field: 0.001}, {}, {field: 1e9})
    )
    quick, slow = (least, greatest) if field.endswith("_ns") else (greatest, least)
    assert quick <= 1.01 * usual and slow > 5 * usual


def test_a_run_too_long_to_count_is_refused():
    with pytest.raises(HcclError, match="the most that the model can count"):
        run_model(writes({"network.link_gbit_per_s": 0.001}, 100, 1 << 31))


def test_a_job_of_too_many_steps_is_refused():
    with pytest.raises(HcclError, match=r"too large for the model: it sends 21,475 GB"):
        run_model(writes({"network.switch_buffer_bytes": 8192}, 10_000, 1 << 31))


def test_a_kernel_beside_an_endless_run_is_refused():
    with pytest.raises(HcclError, match="runs a kernel for"):
        overlap(writes(A_SECOND_AWAY, 1, 64), grid.gemm())
    with pytest.raises(HcclError, match="runs a kernel for"):
        simulate(ProgramBuilder(SLICE, 1).build(), kernel=grid.gemm(), kernel_cycles=1e15)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("MAX_TABLE_BYTES", "different flags"), ("MAX_PENDING_EVENTS", "under way at once")],
)
def test_tables_do_not_grow_past_their_limits(monkeypatch, limit, cause):
    monkeypatch.setattr(f"sim.model._limits.{limit}", 2000)
    with pytest.raises(HcclError, match=cause):
        run_model(program_of(Kind.ALL_TO_ALL, 16, 64 * MIB, changes=A_SECOND_AWAY))


def test_a_signal_stops_a_long_run():
    """Counts the processor's time, so that a busy machine makes no difference."""
    program = program_of(Kind.SEND_RECV, 16, 64 << 30, MTIA300)
    run_model(program_of(Kind.BARRIER, 2, 0))  # loads the loop
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    began = time.process_time()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            simulate(program, train_packets=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert time.process_time() - began < 2.5
