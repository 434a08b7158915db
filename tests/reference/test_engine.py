import numpy as np
import pytest

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.system import FPGA, SLICE
from rtl.spec.wqe import Compare, DType, Flow, Opcode
from sim.reference.engine import ProgramFaultError, run_on_memories, run_reference
from sim.reference.memory import RankMemory

POISONED = 0xFFFF_FFFF


class Bench:
    """Two connected ranks, each with the words 1, 2, 3, 4 at `data`."""

    def __init__(self, system=SLICE):
        self.builder = ProgramBuilder(system, 2)
        self.data = self.builder.buffer("data", 16, initial=np.arange(1, 5, dtype="<u4").tobytes())
        self.data = self.data.address
        out = self.builder.buffer("out", 16)
        self.out, self.region = out.address, self.builder.region(out)
        self.flag = self.builder.buffer("flag", 4, initial=b"").address
        self.near, self.far = self.builder.connect(0, 1)
        self.first, self.second = self.builder.subgraph(0), self.builder.subgraph(1)

    def outcomes(self, rank, words=1, seeds=range(60)):
        """Every content of `out` that some schedule gives."""
        program, seen = self.builder.build(), set()
        for seed in [None, *seeds]:
            memories = [RankMemory(program) for _ in range(2)]
            run_on_memories(program, memories, seed=seed)
            seen.add(tuple(memories[rank].read(self.out, 4 * words).view("<u4").tolist()))
        return seen


def test_messages_match_receives_in_order_and_leave_the_rest_of_the_buffer():
    b = Bench()
    b.first.send(b.near, b.data + 8, 4)
    b.first.write(b.near, b.data, b.out + 12, 4, b.region, immediate=9)
    b.first.send(b.near, b.data + 4, 4)
    b.second.recv(b.far, b.out, 8)
    b.second.recv(b.far, b.out, 4)
    b.second.recv(b.far, b.out + 8, 4)
    assert b.outcomes(1, 4) == {(3, POISONED, 2, 1)}


@pytest.mark.parametrize(
    ("on_receive", "on_copy", "window", "ordered"),
    [
        ({}, {}, 16, False),
        ({}, {}, 2, False),
        ({}, {}, 1, True),
        ({"flow": Flow.FENCE}, {}, 16, True),
        ({}, {"flow": Flow.SYNC}, 16, True),
        ({}, {"flow": Flow.RX_SYNC}, 16, True),
        ({}, {"wqe_sync": 1}, 16, True),
    ],
)
def test_only_flow_control_orders_a_copy_after_a_receive(on_receive, on_copy, window, ordered):
    b = Bench()
    b.first.send(b.near, b.data, 4)
    wqes = b.builder.subgraph(1, window=window)
    wqes.recv(b.far, b.out + 4, 4, **on_receive)
    wqes.copy(b.out, b.out + 4, 4, **on_copy)
    assert b.outcomes(1) == ({(1,)} if ordered else {(1,), (POISONED,)})


def test_a_source_may_be_read_until_its_send_completes():
    b = Bench()
    b.first.send(b.near, b.data, 4)
    b.first.set(b.data, 7)
    b.second.recv(b.far, b.out, 4)
    assert b.outcomes(1) == {(1,), (7,)}


def test_two_reductions_in_flight_can_lose_an_update():
    b = Bench()
    b.first.set(b.out, 0, flow=Flow.FENCE)
    b.first.reduce(b.out, b.out, b.data, 4, DType.INT32)
    b.first.reduce(b.out, b.out, b.data + 4, 4, DType.INT32)
    assert b.outcomes(0, seeds=range(200)) == {(1,), (2,), (3,)}


@pytest.mark.parametrize("same_qp", [True, False])
def test_a_flag_follows_data_only_on_the_same_qp(same_qp):
    b = Bench()
    flags = b.builder.buffer("flags", 4, initial=b"")
    b.first.write(b.near, b.data + 4, b.out + 4, 4, b.region)
    end = b.near if same_qp else b.builder.connect(0, 1)[0]
    b.first.write(end, b.data, flags.address, 4, b.builder.region(flags))
    b.second.wait(flags.address, 0, Compare.NE)
    b.second.copy(b.out, b.out + 4, 4)
    assert b.outcomes(1, seeds=range(200)) == ({(2,)} if same_qp else {(2,), (POISONED,)})


def test_packets_run_in_order():
    b = Bench()
    b.first.set(b.out, 1)
    b.builder.subgraph(0, packet=1).set(b.out, 2)
    assert b.outcomes(0) == {(2,)}


@pytest.mark.parametrize(("waiters", "window", "hangs"), [(7, 1, 0), (8, 1, 1), (2, 128, 1)])
def test_a_subgraph_needs_a_slot_and_credits(waiters, window, hangs):
    b = Bench(FPGA)
    for _ in range(waiters):
        b.builder.subgraph(0, window=window).wait(b.flag, 1)
    b.builder.subgraph(0, window=1).set(b.flag, 1)
    if hangs:
        with pytest.raises(ProgramFaultError, match=f"subgraph {waiters} waits for a slot"):
            b.outcomes(0)
    else:
        assert b.outcomes(0) == {(POISONED,)}


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda b: b.first.add(0), "unknown opcode"),
        (lambda b: b.first.nop(flow=8), "unknown flow-control"),
        (lambda b: b.first.nop(spare1=1), "spare"),
        (lambda b: b.first.nop(wqe_sync=2), "reaches before"),
        (lambda b: b.first.set(b.flag + 1, 0), "misaligned"),
        (lambda b: b.first.wait(b.flag, 0, 4), "unknown comparison"),
        (lambda b: b.first.reduce(b.out, b.data, b.data, 6), "whole elements"),
        (lambda b: b.first.reduce(b.out + 2, b.data, b.data, 4), "misaligned"),
        (lambda b: b.first.reduce(b.out, b.data, b.data, 4, DType.UINT8), "UINT8"),
        (lambda b: b.first.copy(b.out, b.out + 1, 4), "overlaps"),
        (lambda b: b.first.copy(b.out, b.data + 1, 16), "reads out of bounds"),
        (lambda b: b.first.copy(b.out - 1, b.data, 4), "writes out of bounds"),
        (lambda b: b.first.send(b.near, b.data, 2**31 + 1), "above the limit"),
        (lambda b: b.first.add(Opcode.SEND, nic=1), "no QP 0 on NIC 1"),
        (lambda b: b.first.add(Opcode.SEND, qp=1), "not connected"),
        (lambda b: b.first.write(b.near, b.data, b.data, 4, b.region), "not in a region"),
        (lambda b: b.first.send(b.near, b.data, 4), "waits for a RECV from rank 1"),
        (lambda b: b.first.recv(b.near, b.out, 4), "waits for a message from rank 1"),
        (lambda b: b.first.wait(b.flag, 3), "now 0, to be GE 3"),
        (lambda b: (b.first.recv(b.near, b.out, 3), b.second.send(b.far, b.data, 4)), "room for 3"),
    ],
)
def test_a_fault_names_the_rank_engine_and_wqe(add, message):
    b = Bench()
    b.first.nop()
    add(b)
    with pytest.raises(ProgramFaultError, match=f"rank 0, engine 0, .*WQE 1.*{message}"):
        b.outcomes(0)


@pytest.mark.parametrize("waits", [True, False])
def test_input_arrives_with_the_trigger_and_the_callers_copy_is_left_alone(waits):
    b = Bench()
    collective = Collective(kind=Kind.ALL_REDUCE, group=(0,), count=4, dtype=DType.INT32)
    b.builder.operation(collective, b.out, b.data, trigger=b.flag)
    if waits:
        b.first.wait(b.flag, 0, Compare.NE)
    b.first.copy(b.data, b.out, 16, flow=Flow.FENCE)
    b.first.set(b.out, 0)
    given = np.array([5, 6, 7, 8], np.int32)
    [[output]] = run_reference(b.builder.build(), [[given]])
    assert output.tolist() == ([5, 6, 7, 8] if waits else [-1] * 4)
    assert given.tolist() == [5, 6, 7, 8]
    assert given.flags.writeable


def test_memory_that_nothing_wrote_is_poison_in_whatever_order_it_is_touched():
    builder = ProgramBuilder(SLICE, 1)
    start = builder.buffer("scratch", 100).address
    memory = RankMemory(builder.build())
    memory.write(start + 40, b"ab")
    memory.write(start + 10, b"c")
    expected = b"\xff" * 10 + b"c" + b"\xff" * 29 + b"ab" + b"\xff" * 58
    assert memory.read(start, 100).tobytes() == expected
