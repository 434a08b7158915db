"""A chip's places become the program's packets and names."""

import dataclasses

import pytest

from hccl_compiler import Collective, ProgramBuilder
from hccl_compiler.system import SLICE
from rtl.spec.control_registers import StreamState
from rtl.spec.firmware import Hold
from rtl.spec.work import Status
from rtl.spec.wqe import DType, Mode, Opcode
from sim.host.control import Fault, Stream
from sim.host.diagnosis import Stall, explain
from sim.host.engine import InFlight, Waiting

COUNTS, RECEIVED = 0x100, 0x200
TIMED_OUT = Fault(Status.TIMED_OUT, packet=1)


@pytest.fixture(scope="module")
def program():
    """No rank has a packet in stream 0."""
    builder = ProgramBuilder(SLICE, 3)
    exchange = Collective(kind="all_to_all_v", group=(2, 0, 1), capacity=2100, dtype=DType.FP32)
    builder.operation(exchange, 0, 0, counts=COUNTS, received=RECEIVED)
    route = builder.task("route", cycles=10)
    for rank in range(3):
        builder.packet(rank, 3, stream=2)
        builder.packet(rank, 5, stream=2, task=route)
        builder.packet(rank, 7, stream=1, after=[5], operation=0)
        builder.subgraph(rank, packet=7).wait(COUNTS, 9)
        wqes = builder.subgraph(rank, packet=7)
        for address in (COUNTS, RECEIVED + 4):
            sizing = {"count_address": address, "skipped_granules": 2, "mode": Mode.CAPPED}
            wqes.copy(0, 0, 208, dtype=DType.FP32, **sizing)
    built = builder.build()
    named = dataclasses.replace(built.operations[0], name="dispatch")
    return dataclasses.replace(built, operations=(named,), streams=("main", "comm", "compute"))


def lines(program, faults, stalls=(), streams=None, word=0):
    error = explain(program, faults, list(stalls), lambda rank, address: word, streams=streams)
    return str(error).split("\n  ")


def test_a_stuck_run_says_what_each_stream_waits_for(program):
    added, absent = Stream(0, StreamState.ENDED, 1), Stream(3, StreamState.NOT_STARTED, 0)
    streams = {
        0: [added, Stream(1, StreamState.RUNNING, 0), Stream(2, StreamState.ENDED, 2), absent],
        1: [Stream(1, StreamState.AWAITING, 0, 2, 2), Stream(2, StreamState.COMPUTING, 1)],
    }
    wait = InFlight(0, Opcode.WAIT)
    stall = Stall(0, 0, Waiting(0, 0, 1, Hold.WAIT, wait, wait, stream=1))
    assert lines(program, {1: TIMED_OUT}, [stall], streams) == [
        "the run has stopped making progress",
        "rank 1: TIMED_OUT",
        "rank 0, stream 1 'comm', semaphore 0: packet 7 (all_to_all_v 'dispatch') is running",
        "rank 0, stream 2 'compute', semaphore 2: has ended",
        "rank 0, engine 0: stream 1 'comm', packet 7 (all_to_all_v 'dispatch'), subgraph 0 is held "
        f"by a WAIT at WQE 1, waiting for WQE 0 (WAIT) [until the word at {COUNTS:#x}, now 0, "
        "is GE 9]",
        "rank 1, stream 1 'comm', semaphore 0: packet 7 (all_to_all_v 'dispatch') waits for the "
        "semaphore of stream 2 'compute', now 1, to reach 2 at the end of packet 5 (task 'route')",
        "rank 1, stream 2 'compute', semaphore 1: packet 5 (task 'route') waits for its task",
    ]


@pytest.mark.parametrize(
    ("wqe", "word", "cause"),
    [
        (0, 2101, f"from rank 1 to rank 2 at {COUNTS:#x} is 2,101 elements"),
        (
            1,
            2**32 - 5,
            f"from rank 0 to rank 1 at {RECEIVED + 4:#x} is 4,294,967,291 elements "
            "(-5 as an int32)",
        ),
    ],
)
def test_a_count_over_capacity_comes_before_the_peers_that_waited_for_it(program, wqe, word, cause):
    fault = Fault(Status.OVER_CAPACITY, 0, subgraph=1, engine=0, wqe=wqe, stream=1)
    assert lines(program, {0: TIMED_OUT, 1: fault}, word=word) == [
        "rank 1: OVER_CAPACITY at stream 1 'comm', packet 7 (all_to_all_v 'dispatch'), subgraph 1, "
        f"engine 0, WQE {wqe}: the count {cause}, but there is room for 2,100",
        "rank 0: TIMED_OUT",
    ]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (Fault(Status.NO_GRID, 1, stream=2), "packet 5 (task 'route'): the chip has no grid port"),
        (Fault(Status.TASK_FAILED, 1, stream=2), "packet 5 (task 'route'): the grid reported"),
        (Fault(Status.BAD_PACKET, 0, stream=0), "'main', the packet that starts the others"),
    ],
)
def test_a_fault_names_its_packet_and_task(program, fault, text):
    assert text in lines(program, {0: fault})[0]
